#include "cpu/runtime.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>

namespace refseg::cpu {

int64_t thread_count() { return torch::stable::get_num_threads(); }

void run_tasks(int64_t count, bool threaded, void (*task)(const void*, int64_t), const void* context) {
  const int64_t threads = threaded ? std::min(count, thread_count()) : 1;
  if (threads <= 1) {
    for (int64_t index = 0; index < count; ++index) task(context, index);
    return;
  }
  // Each thread starts on its own share, which its cache may still hold, and then helps the others.
  struct alignas(64) Share {
    std::atomic<int64_t> taken{0};
  };
  const auto shares = std::make_unique<Share[]>(threads);
  torch::stable::parallel_for(0, threads, 1, [&](int64_t thread, int64_t) {
    for (int64_t step = 0; step < threads; ++step) {
      const int64_t owner = (thread + step) % threads;
      const int64_t first = count * owner / threads, end = count * (owner + 1) / threads;
      for (int64_t index; (index = first + shares[owner].taken++) < end;) task(context, index);
    }
  });
}

constexpr std::align_val_t kCacheLine{64};

void* allocate(int64_t bytes) { return ::operator new(bytes, kCacheLine); }

void release(void* memory) { ::operator delete(memory, kCacheLine); }

}  // namespace refseg::cpu
