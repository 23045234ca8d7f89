# The CUDA kernels as plain C++: this folder's headers stand in for the toolkit's.
file(GLOB kernels "${PROJECT_SOURCE_DIR}/csrc/cuda/*.cu")
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
# A GPU faults on a misaligned load, and has no rule against viewing memory as another type.
set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS
  "-fno-strict-aliasing;-fsanitize=alignment,shift;-fsanitize-undefined-trap-on-error")
set_source_files_properties(library.cpp PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(scheduler.cpp PROPERTIES COMPILE_OPTIONS "-fno-sanitize=address;-fcf-protection=none")

add_library(emulated_cuda MODULE library.cpp scheduler.cpp ${kernels})
target_include_directories(emulated_cuda PRIVATE .)
target_link_libraries(emulated_cuda PRIVATE stable_torch)
