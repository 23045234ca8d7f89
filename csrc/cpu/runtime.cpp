#include "cpu/runtime.h"

#include <torch/csrc/stable/ops.h>

#ifdef __linux__
#include <sys/mman.h>
#endif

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

#ifdef __SANITIZE_ADDRESS__
// No slack, in which an overrun would go unseen.
void* allocate(int64_t bytes) { return ::operator new(bytes, std::align_val_t{64}); }
void release(void* memory) { ::operator delete(memory, std::align_val_t{64}); }
#else
// Aligned by hand: the allocator's own way takes up to a fifth of a short sentence's time.
void* allocate(int64_t bytes) {
  char* const block = static_cast<char*>(::operator new(bytes + 64));
  char* const memory = block + 64 - reinterpret_cast<uintptr_t>(block) % 64;
  reinterpret_cast<char**>(memory)[-1] = block;
  return memory;
}
void release(void* memory) { ::operator delete(static_cast<char**>(memory)[-1]); }
#endif

float* thread_scratch(int64_t floats) {
#ifdef __SANITIZE_ADDRESS__
  constexpr size_t kPage = 64;
  constexpr bool kExact = true;  // So that an overrun shows.
#else
  constexpr size_t kPage = 2 << 20;
  constexpr bool kExact = false;
#endif
  const auto free_pages = [](void* memory) { ::operator delete(memory, std::align_val_t{kPage}); };
  thread_local std::unique_ptr<void, decltype(free_pages)> memory;
  thread_local size_t held = 0;
  const size_t bytes = (floats * sizeof(float) + kPage - 1) / kPage * kPage;
  if (bytes > held || kExact) {
    memory.reset(::operator new(bytes, std::align_val_t{kPage}));
    held = bytes;
#ifdef __linux__
    madvise(memory.get(), bytes, MADV_HUGEPAGE);
#endif
  }
  return static_cast<float*>(memory.get());
}

}  // namespace refseg::cpu
