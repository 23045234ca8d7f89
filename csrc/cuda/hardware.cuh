// Warps, shared memory and prefetching.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#define DEVICE __device__ __forceinline__
#define HOST_DEVICE __host__ __device__ __forceinline__

namespace refseg::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;

// The tests' emulator has its own version of these, which C++ cannot express.
#ifdef __CUDACC__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

DEVICE float* shared_memory() {
  extern __shared__ float4 memory[];
  return reinterpret_cast<float*>(memory);
}

DEVICE void prefetch(const void* address) { asm volatile("prefetch.L2 [%0];" ::"l"(address)); }
#endif

HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

DEVICE int lane() { return threadIdx.x % kWarp; }
DEVICE int warp() { return threadIdx.x / kWarp; }
DEVICE int warp_count() { return blockDim.x / kWarp; }

// Over the lanes whose numbers differ only in the bits from kLow up to, but without, kHigh.
template <int kLow = 1, int kHigh = kWarp>
DEVICE float lane_sum(float value) {
  UNROLL for (int bit = kLow; bit < kHigh; bit *= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
  return value;
}

template <int kLow = 1, int kHigh = kWarp>
DEVICE float lane_max(float value) {
  UNROLL for (int bit = kLow; bit < kHigh; bit *= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, bit));
  }
  return value;
}

}  // namespace refseg::cuda
