# Driven by setup.py, which passes TORCH_FOLDER, SOURCE_DIGEST and where Python and pybind11 are.
cmake_minimum_required(VERSION 3.25)
project(refseg_fast LANGUAGES CXX)

set(CMAKE_BUILD_TYPE Release)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_SHARED_MODULE_PREFIX "")
# The libraries bind to the torch that the process has loaded, not to the one they were built beside.
set(CMAKE_SKIP_RPATH ON)

option(SANITIZE "Build with AddressSanitizer" OFF)
if(SANITIZE)
  add_compile_options(-fsanitize=address -g1 -O1)
  add_link_options(-fsanitize=address)
  # The same checks as calls. Inline, they make the unrolled kernels take three times as long to compile.
  set(OUTLINED_CHECKS --param=asan-instrumentation-with-call-threshold=0)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
include_directories(csrc)

# Torch's stable ABI: one binary runs on torch 2.11 and later.
find_library(TORCH_CPU_LIBRARY torch_cpu PATHS "${TORCH_FOLDER}/lib" NO_DEFAULT_PATH REQUIRED)
add_library(stable_torch INTERFACE)
target_include_directories(stable_torch SYSTEM INTERFACE "${TORCH_FOLDER}/include")
target_compile_definitions(stable_torch INTERFACE TORCH_TARGET_VERSION=0x020b000000000000)
target_link_libraries(stable_torch INTERFACE "${TORCH_CPU_LIBRARY}")

add_subdirectory(csrc/cpu)

# The tests' build: kernels that AddressSanitizer can watch, and nothing that needs Python or nvcc.
if(SANITIZE)
  add_subdirectory(tests/cuda/emulator)
  return()
endif()

# CUDA_ABSENT says why there is no CUDA library, for the user; it is empty when there is one.
include(csrc/cuda/toolkit.cmake)
find_cuda_toolkit()
if(NOT CUDA_ABSENT)
  add_subdirectory(csrc/cuda)
endif()
add_subdirectory(csrc/python)
