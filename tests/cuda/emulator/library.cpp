// Registers the emulated kernels, for CPU tensors, under the CUDA library's name.
#include <cstdio>
#include <string>

#include "common/operators.h"
#include "cuda/torch_queue.h"
#include "scheduler.h"

namespace refseg::cuda {
namespace {

struct Emulated {
  template <class Problem>
  static void run(const Problem& p, const Call& call) {
    TorchQueue queue(call, nullptr);
    enqueue(p, queue);
  }
};

void configure(bool reversed, int64_t multiprocessors, std::string dropped_barrier,
               int64_t missing_shared_bytes) {
  emulator::Settings& settings = emulator::settings;
  settings.reversed = reversed;
  settings.multiprocessors = multiprocessors;
  snprintf(settings.dropped_barrier, sizeof(settings.dropped_barrier), "%s", dropped_barrier.c_str());
  settings.missing_shared_bytes = missing_shared_bytes;
}

std::string take_launches() { return emulator::take_launches(); }

std::string load_failure_on(std::optional<int64_t>) { return load_failure(); }

}  // namespace

STABLE_TORCH_LIBRARY(refseg_fast_cuda, library) {
  Operators<Emulated>::define(library);
  library.def("load_failure(int? device) -> str");
  library.def(
      "configure(bool reversed, int multiprocessors, str dropped_barrier, int missing_shared_bytes) -> ()");
  library.def("take_launches() -> str");
}

STABLE_TORCH_LIBRARY_IMPL(refseg_fast_cuda, CPU, library) { Operators<Emulated>::implement(library); }

STABLE_TORCH_LIBRARY_IMPL(refseg_fast_cuda, CompositeExplicitAutograd, library) {
  library.impl("load_failure", TORCH_BOX(&load_failure_on));
  library.impl("configure", TORCH_BOX(&configure));
  library.impl("take_launches", TORCH_BOX(&take_launches));
}

}  // namespace refseg::cuda
