// A queue whose workspace comes from torch's allocator.
#pragma once

#include <vector>

#include "common/tensors.h"
#include "cuda/kernels.h"

namespace refseg::cuda {

// The workspace may be freed while the kernels are still queued: torch reuses it only on the same stream.
class TorchQueue : public Queue {
 public:
  TorchQueue(const Call& call, void* current_stream) : call_(call) {
    device = call.device_index();
    stream = current_stream;
  }

  float* workspace(int64_t floats) override {
    Matrices view;
    tensors_.push_back(call_.allocate_float32(view, {1, 1, floats}));
    return static_cast<float*>(view.data);
  }

 private:
  const Call& call_;
  std::vector<Tensor> tensors_;
};

}  // namespace refseg::cuda
