// The kernels' host interface. It names neither torch nor CUDA, so nvcc never reads torch's headers.
#pragma once

#include "common/problems.h"

namespace refseg::cuda {

// refseg_fast/ops/cuda.py refuses what is past these.
constexpr int kMaxWords = 64, kMaxChannels = 2048;

// Where one call's launches go. Its device is the current one.
struct Queue {
  int device;
  void* stream;
  // Uninitialised device memory, which lasts until the call's launches have run.
  virtual float* workspace(int64_t floats) = 0;
};

// These return once their kernels are queued, and throw if a launch fails.
void enqueue(const WordAttentionForward& p, Queue& queue);
void enqueue(const WordAttentionBackward& p, Queue& queue);
void enqueue(const GatherForward& p, Queue& queue);
void enqueue(const GatherBackward& p, Queue& queue);
void enqueue(const DistributeForward& p, Queue& queue);
void enqueue(const DistributeBackward& p, Queue& queue);

// Why the kernels do not load on the current device; empty when they do.
const char* load_failure();

}  // namespace refseg::cuda
