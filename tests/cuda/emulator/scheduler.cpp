// One warp runs all the way to its barrier before the next starts, so warps are as far apart as the barriers
// let them be, and the two orders put each pair of them both ways round.
#include "scheduler.h"

#include <ucontext.h>

#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>
#include <utility>

dim3 threadIdx, blockIdx, blockDim;

namespace emulator {

Settings settings;

namespace {

constexpr unsigned kWarp = 32, kMaxThreads = 1024, kMaxSharedBytes = 48 * 1024, kStackBytes = 128 * 1024;

enum class Wait { warp, barrier, next_block };

// The compiler's own jumps: swapcontext makes a system call, and AddressSanitizer intercepts longjmp.
using Context = void* [5];

struct Fiber {
  Context context;
  char* stack;
  Wait wait;
  const char* barrier;
  unsigned exchanges;
};

Fiber fibers[kMaxThreads];
Context scheduler;
const std::function<void()>* running_kernel;
void* shared;
// Two sets, since a lane may offer its next value before the others have read this one.
uint32_t offers[2][kWarp];
std::string launches;

// noipa: callers must assume that every scratch register changes.
[[gnu::noipa]] void jump(Context to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void switch_context(Context from, Context to) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

void wait_for(Wait wait) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.wait = wait;
  switch_context(fiber.context, scheduler);
}

void fiber_main() {
  for (;;) {
    fibers[threadIdx.x].exchanges = 0;
    (*running_kernel)();
    wait_for(Wait::next_block);
  }
}

[[gnu::noipa]] void start(Fiber& fiber) {
  static ucontext_t entry;
  getcontext(&entry);
  fiber.stack = static_cast<char*>(malloc(kStackBytes));
  entry.uc_stack = {.ss_sp = fiber.stack, .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&entry, fiber_main, 0);
  if (__builtin_setjmp(scheduler) == 0) setcontext(&entry);
}

void resume(unsigned thread) {
  threadIdx = thread;
  if (fibers[thread].stack) return switch_context(scheduler, fibers[thread].context);
  start(fibers[thread]);
}

unsigned in_order(unsigned turn, unsigned count) { return settings.reversed ? count - 1 - turn : turn; }

bool wait_alike(const Fiber* group, unsigned count) {
  for (unsigned index = 1; index < count; ++index) {
    if (group[index].wait != group->wait) return false;
    if (group->wait == Wait::barrier && group[index].barrier != group->barrier) return false;
  }
  return true;
}

const char* run_block() {
  do {
    for (unsigned turn = 0; turn < blockDim.x / kWarp; ++turn) {
      const unsigned first = in_order(turn, blockDim.x / kWarp) * kWarp;
      do {
        for (unsigned lane = 0; lane < kWarp; ++lane) resume(first + in_order(lane, kWarp));
        if (!wait_alike(fibers + first, kWarp)) return "some lanes missed a warp operation or a barrier";
      } while (fibers[first].wait == Wait::warp);
    }
    if (!wait_alike(fibers, blockDim.x)) return "some warps missed a barrier";
  } while (fibers->wait == Wait::barrier);
  return nullptr;
}

void abandon_fibers() {
  // The stacks are not reused, as AddressSanitizer still has their frames marked.
  for (Fiber& fiber : fibers) fiber.stack = nullptr;
}

}  // namespace

const char* run_grid(unsigned blocks, unsigned threads, size_t shared_bytes,
                     const std::function<void()>& kernel) {
  if (blocks == 0 || threads == 0 || threads > kMaxThreads || threads % kWarp) return "invalid launch shape";
  shared_bytes -= settings.missing_shared_bytes;
  if (shared_bytes > kMaxSharedBytes) return "too much shared memory";
  launches += std::to_string(blocks) + " ";
  running_kernel = &kernel;
  blockDim = threads;
  shared = malloc(shared_bytes);
  const char* fault = nullptr;
  for (unsigned turn = 0; turn < blocks && !fault; ++turn) {
    blockIdx = in_order(turn, blocks);
    memset(shared, 0xff, shared_bytes);  // NaN as a float, -1 as an index.
    fault = run_block();
  }
  if (fault) abandon_fibers();
  free(shared);
  return fault;
}

const char* take_launches() {
  static std::string taken;
  taken = std::exchange(launches, "");
  return taken.c_str();
}

void* shared_memory() { return shared; }

void barrier(const char* place) {
  if (*settings.dropped_barrier && std::string_view(place).ends_with(settings.dropped_barrier)) return;
  fibers[threadIdx.x].barrier = place;
  wait_for(Wait::barrier);
  fibers[threadIdx.x].exchanges = 0;
}

const uint32_t* exchange(uint32_t value) {
  uint32_t* values = offers[fibers[threadIdx.x].exchanges++ % 2];
  values[threadIdx.x % kWarp] = value;
  wait_for(Wait::warp);
  return values;
}

}  // namespace emulator
