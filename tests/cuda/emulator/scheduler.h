// Runs a grid on the host. Each thread of a block is a fiber, which runs until it has to wait for others.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

struct dim3 {
  unsigned x;
  dim3(unsigned size = 0) : x(size) {}
};

extern dim3 threadIdx, blockIdx, blockDim;

namespace emulator {

struct Settings {
  // Blocks, warps and lanes all take their turns last to first.
  bool reversed = false;
  int multiprocessors = 1;
  // Planted faults: the barrier at this "file:line" does nothing, and shared memory is this much too short.
  char dropped_barrier[128] = "";
  int missing_shared_bytes = 0;
};
extern Settings settings;

// Null, or what the kernel did that a GPU does not allow.
const char* run_grid(unsigned blocks, unsigned threads, size_t shared_bytes,
                     const std::function<void()>& kernel);

// The blocks of the launches since the last call, as text.
const char* take_launches();

void* shared_memory();
void barrier(const char* place);
// Waits for the whole warp, and returns each lane's value.
const uint32_t* exchange(uint32_t value);

}  // namespace emulator
