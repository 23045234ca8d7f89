// The part of CUDA that the kernels use, on the host.
#pragma once

#include <math.h>

#include <bit>

#include "scheduler.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define UNROLL
#define NO_UNROLL

#define AS_TEXT(line) #line
#define PLACE(line) __FILE__ ":" AS_TEXT(line)
#define __syncthreads() emulator::barrier(PLACE(__LINE__))

inline float* shared_memory() { return static_cast<float*>(emulator::shared_memory()); }

// A real read, so that a prefetch outside its tensor is reported.
inline void prefetch(const void* address) { (void)*static_cast<const volatile char*>(address); }

inline int __popc(unsigned bits) { return std::popcount(bits); }

// Every lane must take part, as the kernels' masks say; the scheduler checks that.
inline float __shfl_sync(unsigned, float value, int lane) {
  return std::bit_cast<float>(emulator::exchange(std::bit_cast<uint32_t>(value))[lane]);
}

inline float __shfl_xor_sync(unsigned mask, float value, int bits) {
  return __shfl_sync(mask, value, (threadIdx.x % 32) ^ bits);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  const uint32_t* votes = emulator::exchange(vote);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= votes[lane] << lane;
  return ballot;
}

using cudaError_t = const char*;
using cudaStream_t = void*;
constexpr cudaError_t cudaSuccess = nullptr;
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t error) { return error; }

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = emulator::settings.multiprocessors;
  return cudaSuccess;
}

template <class... Arguments>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)(Arguments...)) {
  return cudaSuccess;
}

template <class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Arguments...),
                               Arguments... arguments) {
  return emulator::run_grid(config->gridDim.x, config->blockDim.x, config->dynamicSmemBytes,
                            [&] { kernel(arguments...); });
}
