# Decides whether the CUDA library can be built. Torch's own detection is bypassed: it would insist on the
# toolkit that torch was built with.
include(CheckLanguage)
include(${CMAKE_CURRENT_LIST_DIR}/architectures.cmake)

# Sets CUDA_ABSENT to the reason why not; or else to nothing, with CMAKE_CUDA_ARCHITECTURES and the compiler.
function(find_cuda_toolkit)
  macro(give_up reason)
    message(WARNING "No CUDA kernels, so Triton will serve the GPU: ${reason}")
    set(CUDA_ABSENT "the CUDA kernels were not compiled: ${reason}" PARENT_SCOPE)
    return()
  endmacro()

  if("$ENV{REFSEG_FAST_NO_CUDA}" STREQUAL "1")
    give_up("REFSEG_FAST_NO_CUDA was set")
  endif()
  find_library(TORCH_CUDA_LIBRARY torch_cuda PATHS "${TORCH_FOLDER}/lib" NO_DEFAULT_PATH)
  if(NOT TORCH_CUDA_LIBRARY)
    give_up("the build ran beside a torch without CUDA")
  endif()
  if(DEFINED ENV{CUDACXX})
    find_program(NVCC "$ENV{CUDACXX}")
  else()
    find_program(NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
  endif()
  if(NOT NVCC)
    give_up("the build found no nvcc (set CUDA_HOME or CUDACXX, and install again)")
  endif()

  # Fails for a toolkit that is older than 12, incomplete, or at odds with the host compiler.
  set(probe "${CMAKE_BINARY_DIR}/probe")
  file(WRITE "${probe}.cu" [[
    #include <cuda_bf16.h>
    #include <cuda_fp16.h>
    #include <algorithm>
    #include <string>
    __global__ void probe(__nv_bfloat16* x) { *x = 1.0f; }
    int main() { probe<<<1, 1>>>(nullptr); }
  ]])
  if(DEFINED ENV{CUDAHOSTCXX})
    set(host_compiler -ccbin "$ENV{CUDAHOSTCXX}")
  endif()
  execute_process(COMMAND "${NVCC}" ${host_compiler} -std=c++20 -arch=sm_75 "${probe}.cu" -o "${probe}"
                  RESULT_VARIABLE failed OUTPUT_VARIABLE report ERROR_VARIABLE report)
  if(failed)
    message(STATUS "${NVCC} said: ${report}")
    give_up("nvcc failed on a small C++20 program (it takes CUDA 12 or later, and pip install -v shows the error)")
  endif()

  execute_process(COMMAND "${NVCC}" --list-gpu-arch OUTPUT_VARIABLE offered)
  string(REGEX MATCHALL "[0-9]+" offered "${offered}")
  choose_cuda_architectures(architectures "${offered}" "$ENV{TORCH_CUDA_ARCH_LIST}")
  if(NOT architectures)
    give_up("TORCH_CUDA_ARCH_LIST names nothing from 7.5 up that this nvcc compiles")
  endif()

  # enable_language would end the whole build where CMake cannot drive this nvcc.
  set(ENV{CUDACXX} "${NVCC}")
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    give_up("CMake could not use nvcc")
  endif()
  set(CMAKE_CUDA_ARCHITECTURES "${architectures}" PARENT_SCOPE)
  set(CUDA_ABSENT "" PARENT_SCOPE)
endfunction()
