# What takes no tensor. Built without torch, whose own copy of pybind11 refuses the stable ABI before 2.13.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

add_subdirectory(../crf crf)

pybind11_add_module(_refseg_fast NO_EXTRAS module.cpp)
target_link_libraries(_refseg_fast PRIVATE crf)
set_target_properties(_refseg_fast PROPERTIES SUFFIX .so)
set_source_files_properties(module.cpp PROPERTIES COMPILE_DEFINITIONS
  "SOURCE_DIGEST=\"${SOURCE_DIGEST}\";CUDA_ABSENT=\"${CUDA_ABSENT}\";COMPILER=\"${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}\"")
