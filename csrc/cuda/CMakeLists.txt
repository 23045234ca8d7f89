enable_language(CUDA)

add_library(_refseg_fast_cuda MODULE library.cpp word_attention.cu gather.cu distribute.cu merge.cu)
# With its own copy of the runtime, the library does not care which CUDA torch was built with.
set_target_properties(_refseg_fast_cuda PROPERTIES
  CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
target_link_libraries(_refseg_fast_cuda PRIVATE stable_torch "${TORCH_CUDA_LIBRARY}")
target_link_options(_refseg_fast_cuda PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)

list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
set_source_files_properties(library.cpp PROPERTIES
  COMPILE_DEFINITIONS "USE_CUDA;ARCHITECTURES=\"${architectures}\"")
