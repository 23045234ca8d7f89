// Preloaded as libcuda.so.1, this answers the two questions that autograd asks before a backward pass, which
// can then run on fake cuda tensors without a GPU.
#include <cstdint>
#include <cstdlib>

namespace c10::cuda {
// Until the variable is set there must be no card, so that fake tensors install their own device guard.
int8_t device_count() noexcept { return std::getenv("PRETEND_CARD") ? 8 : 0; }
}  // namespace c10::cuda

extern "C" int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) { return *flags = *active = 0; }
