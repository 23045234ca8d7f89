// Any convolution as one product. A tile is one pixel, and its row of inputs is its patch.
#pragma once

#include "cpu/convolution/operands.h"

namespace refseg::cpu {
namespace {

// It may write zeros up to a vector past the end.
template <class Target, class Source>
INLINE void copy_values(Target* target, const Source* source, int64_t count) {
  for_vectors(count, [&](int64_t c, int n) INLINE_LAMBDA {
    if constexpr (sizeof(Target) == 2) {
      store_bits(target + c, load_bits(source + c, n), kLanes);
    } else {
      store(target + c, load(source + c, n));
    }
  });
}

// For each tile, the values `inputs` of its patch.
template <class Target, class T>
void pack_patches(const Convolution p, const T* image, RowSet tiles, RowSet inputs, Packed out) {
  const int64_t C = p.in_channels, size = p.size, d = p.dilation, run = size * C;
  const int64_t first_row = inputs.first / run, first_value = inputs.first % run, first_tap = first_value / C;
  int64_t x = tiles.first % p.out_width, y = tiles.first / p.out_width % p.out_height;
  int64_t sample = tiles.first / (p.out_width * p.out_height);
  for (int64_t t = 0; t < tiles.count; ++t) {
    Target* target = reinterpret_cast<Target*>(out.at(0, t));
    const int64_t top = y * p.stride - size / 2 * d, left = x * p.stride - size / 2 * d;
    const int64_t corner = ((sample * p.height + top) * p.width + left) * C;
    // Away from the sides, a whole row of taps is one run of values.
    const bool whole = d == 1 && left >= 0 && left + size <= p.width;
    if (whole && inputs.count == size * run && top >= 0 && top + size <= p.height) {
      for (int64_t row = 0; row < size; ++row)
        copy_values(target + row * run, image + corner + row * p.width * C, run);
    } else {
      const int64_t taps = whole ? size : 1;
      int64_t row = first_row, tap = whole ? 0 : first_tap, skipped = first_value - tap * C;
      for (int64_t done = 0; done < inputs.count; skipped = 0) {
        const int64_t down = top + row * d, across = left + tap * d;
        const int64_t length = min(taps * C - skipped, inputs.count - done);
        const bool inside = down >= 0 && down < p.height && across >= 0 && across < p.width;
        copy_values(target + done,
                    inside ? image + corner + (row * p.width + tap) * d * C + skipped : kZeros<T>, length);
        done += length;
        if ((tap += taps) == size) tap = 0, ++row;
      }
    }
    if (sizeof(Target) == 2 && inputs.count % 2) target[inputs.count] = {};
    if (++x < p.out_width) continue;
    x = 0;
    if (++y == p.out_height) y = 0, ++sample;
  }
}

// Calls body with the data as its own type. Pairs are always bfloat16.
template <bool Paired, class Body>
INLINE void with_values(DType dtype, void* data, Body body) {
  if constexpr (Paired) {
    body(static_cast<BFloat16*>(data));
  } else {
    with_type(dtype, data, body);
  }
}

template <bool Paired>
class Direct {
 public:
  static constexpr bool kPaired = Paired;
  static constexpr int64_t kProducts = 1, kWeightSquares = 1;
  static constexpr Blocking kBlocking{.depth = kPaired ? 1024 : 512, .side = 1024};

  explicit Direct(const Convolution& p) : p_(p) {}

  int64_t tiles() const { return p_.batch * p_.out_height * p_.out_width; }
  int64_t depth() const { return p_.size * p_.size * p_.in_channels; }

  // The rows of inputs where they lie, if they need no packing.
  const float* rows_in_place() const {
    const bool in_cells = kPaired ? depth() % 2 == 0 : p_.dtype == DType::float32;
    return in_cells && p_.size == 1 && p_.stride == 1 ? static_cast<const float*>(p_.image) : nullptr;
  }

  template <bool AsPairs>
  void pack_inputs(RowSet tiles, RowSet inputs, Packed out) const {
    with_values<kPaired>(p_.dtype, p_.image, [&](const auto* image) {
      pack_patches<std::conditional_t<AsPairs, BFloat16, float>>(p_, image, tiles, inputs, out);
    });
  }

  void pack_gradients(RowSet tiles, RowSet outputs, Packed out) const {
    with_values<kPaired>(p_.dtype, p_.result, [&](const auto* gradients) {
      for (int64_t t = 0; t < tiles.count; ++t) {
        copy_values(out.at(0, t), gradients + tiles[t] * p_.out_channels + outputs.first, outputs.count);
      }
    });
  }

  INLINE WeightSquare weight_square(const ConvolutionForward& p, int, int64_t input, int64_t output) const {
    return {p.weight,
            p.mirrored ? p.out_channels : depth(),
            p.mirrored,
            {input, depth()},
            {output, p.out_channels}};
  }

  INLINE void pack_weights(const Vec (&squares)[1][kLanes], Packed out) const {
    if constexpr (kPaired) {
      UNROLL for (int i = 0; i < kLanes / 2; ++i)
          store(out.at(0, i), round_to_pairs(squares[0][2 * i], squares[0][2 * i + 1]));
    } else {
      UNROLL for (int i = 0; i < kLanes; ++i) store(out.at(0, i), squares[0][i]);
    }
  }

  void unpack_results(const ConvolutionForward& p, RowSet tiles, RowSet outputs, Packed sums) const {
    with_values<kPaired>(p.dtype, p.result, [&]<class T>(T*) {
      for (int64_t first = 0; first < tiles.count; first += 16) {
        const int64_t end = min(first + 16, tiles.count);
        for_vectors(outputs.count, [&](int64_t c, int n) INLINE_LAMBDA {
          const Finisher<T> finisher(p, outputs.first + c, n);
          for (int64_t t = first; t < end; ++t) finisher.write(tiles.first + t, load(sums.at(0, t) + c));
        });
      }
    });
  }

  void unpack_weights(float* grad_weight, RowSet outputs, RowSet inputs, Packed sums) const {
    for (int64_t o = 0; o < outputs.count; ++o) {
      float* row = grad_weight + outputs[o] * depth() + inputs.first;
      for_vectors(inputs.count,
                  [&](int64_t c, int n) INLINE_LAMBDA { store(row + c, load(sums.at(0, o) + c), n); });
    }
  }

 private:
  Convolution p_;
};

}  // namespace
}  // namespace refseg::cpu
