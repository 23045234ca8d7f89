// Registers the CUDA kernels as torch.ops.refseg_fast_cuda.
#include <torch/csrc/stable/accelerator.h>

#include <string>

#include "common/operators.h"
#include "cuda/torch_queue.h"

namespace refseg::cuda {
namespace {

// It sets the driver's current context, which our own copy of the CUDA runtime follows.
using torch::stable::accelerator::DeviceGuard;

struct Gpu {
  template <class Problem>
  static void run(const Problem& p, const Call& call) {
    const DeviceGuard guard(call.device_index());
    void* stream;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(call.device_index(), &stream));
    TorchQueue queue(call, stream);
    enqueue(p, queue);
  }
};

std::string load_failure_on(int64_t device) {
  const DeviceGuard guard(device);
  return load_failure();
}

// In CMake's words: 90-real is a binary, 90-virtual is PTX.
std::string architectures() { return ARCHITECTURES; }

}  // namespace

STABLE_TORCH_LIBRARY(refseg_fast_cuda, library) {
  Operators<Gpu>::define(library);
  library.def("load_failure(int device) -> str");
  library.def("architectures() -> str");
}

STABLE_TORCH_LIBRARY_IMPL(refseg_fast_cuda, CUDA, library) { Operators<Gpu>::implement(library); }

STABLE_TORCH_LIBRARY_IMPL(refseg_fast_cuda, CompositeExplicitAutograd, library) {
  library.impl("load_failure", TORCH_BOX(&load_failure_on));
  library.impl("architectures", TORCH_BOX(&architectures));
}

}  // namespace refseg::cuda
