// Checked launches.
#pragma once

#include <stdexcept>
#include <string>

#include "cuda/elements.cuh"
#include "cuda/kernels.h"

// The instantiation of a kernel template for a dtype.
#define FOR_DTYPE(kernel, dtype)                         \
  ((dtype) == DType::float32    ? &kernel<float>         \
   : (dtype) == DType::bfloat16 ? &kernel<__nv_bfloat16> \
                                : &kernel<__half>)

namespace refseg::cuda {

inline void require(bool condition, const char* problem) {
  if (!condition) throw std::runtime_error(std::string("refseg_fast's CUDA kernels: ") + problem);
}

inline void check(cudaError_t status) {
  if (status != cudaSuccess) require(false, cudaGetErrorString(status));
}

struct LaunchShape {
  int64_t blocks;
  int threads, shared_floats;
};

template <class... Arguments>
void launch(void (*kernel)(Arguments...), LaunchShape shape, const Queue& queue, Arguments... arguments) {
  require(shape.blocks <= INT32_MAX, "the batch is too large for one launch");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(shape.blocks);
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_floats * sizeof(float);
  config.stream = static_cast<cudaStream_t>(queue.stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace refseg::cuda
