// Finishes "×2 nearest, then a 3×3 convolution" from the nine taps' products at the low resolution.
// Output pixel o reads, through tap k, upsampled pixel o + k - 1, which is input pixel (o + k - 1) / 2.
#pragma once

#include "cpu/tasks.h"

namespace refseg::cpu {
namespace {

template <int Count, class T>
INLINE void sum_rows(T* target, const T* const (&sources)[Count], int64_t channels) {
  for_vectors(channels, [&](int64_t c, int n) INLINE_LAMBDA {
    Vec sum{};
    UNROLL for (const T* source : sources) if (source) sum += load(source + c, n);
    store(target + c, sum, n);
  });
}

// Calls body(taps of the sample, its pixels, y) for each low-resolution row. Both tensors are contiguous.
template <class Body>
void for_tap_rows(const SumTaps& p, Body body) {
  Chunks(p.batch, p.height, 36 * p.width * p.channels).for_each(p.batch * p.height, [&](int64_t row) {
    with_type(p.taps.dtype, p.taps.data, [&]<class T>(T* taps) INLINE_LAMBDA {
      const int64_t size = row / p.height * p.height * p.width * p.channels;
      body(taps + 9 * size, static_cast<T*>(p.pixels.data) + 4 * size, row % p.height);
    });
  });
}

INLINE bool inside(const SumTaps& p, int64_t y, int64_t x) {
  return y >= 0 && x >= 0 && y < 2 * p.height && x < 2 * p.width;
}

void sum_taps(const SumTapsForward& p) {
  const int64_t C = p.channels;
  for_tap_rows(p, [&]<class T>(const T* taps, T* pixels, int64_t row) {
    for (int64_t x = 0; x < 2 * p.width; ++x) {
      for (int64_t y = 2 * row; y < 2 * row + 2; ++y) {
        const T* sources[9];
        UNROLL for (int tap = 0; tap < 9; ++tap) {
          const int64_t from_y = y + tap / 3 - 1, from_x = x + tap % 3 - 1;
          sources[tap] = inside(p, from_y, from_x)
                             ? taps + ((from_y / 2 * p.width + from_x / 2) * 9 + tap) * C
                             : nullptr;
        }
        sum_rows(pixels + (y * 2 * p.width + x) * C, sources, C);
      }
    }
  });
}

void sum_taps_backward(const SumTapsBackward& p) {
  const int64_t C = p.channels;
  for_tap_rows(p, [&]<class T>(T* grad_taps, const T* grad_pixels, int64_t y) {
    for (int64_t x = 0; x < p.width; ++x) {
      for (int tap = 0; tap < 9; ++tap) {
        const T* sources[4];
        UNROLL for (int copy = 0; copy < 4; ++copy) {
          const int64_t to_y = 2 * y + copy / 2 + 1 - tap / 3, to_x = 2 * x + copy % 2 + 1 - tap % 3;
          sources[copy] = inside(p, to_y, to_x) ? grad_pixels + (to_y * 2 * p.width + to_x) * C : nullptr;
        }
        sum_rows(grad_taps + ((y * p.width + x) * 9 + tap) * C, sources, C);
      }
    }
  });
}

}  // namespace
}  // namespace refseg::cpu
