// Winograd's method for 3×3 filters at stride 1: 36 multiplications for a tile of 4×4 pixels, and not 144.
#pragma once

#include "cpu/convolution/operands.h"
#include "cpu/convolution/transforms.h"

namespace refseg::cpu {
namespace {

// With a dilation, a tile's pixels lie that far apart.
template <class Points>
class Winograd {
  static constexpr int N = Points::kPoints, kInputStep = Points::kInputStep,
                       kResultStep = Points::kResultStep;

 public:
  // bfloat16 has too few digits for the transforms, so the products are always in float32.
  static constexpr bool kPaired = false;
  static constexpr int64_t kProducts = N * N, kWeightSquares = 9;
  static constexpr Blocking kBlocking{.depth = 128, .side = 128};

  explicit Winograd(const Convolution& p)
      : p_(p), down_(tiles_along(p.out_height)), across_(tiles_along(p.out_width)) {}

  int64_t tiles() const { return p_.batch * down_ * across_; }
  int64_t depth() const { return p_.in_channels; }
  const float* rows_in_place() const { return nullptr; }

  template <bool>
  void pack_inputs(RowSet tiles, RowSet inputs, Packed out) const {
    with_type(p_.dtype, p_.image, [&](const auto* image) {
      for (int64_t t = 0; t < tiles.count; ++t) {
        int64_t pixels[kInputStep + 2][kInputStep + 2];
        locate(tiles[t], kInputStep, p_.height, p_.width, pixels);
        pack_tile<Points::pixels>(image, p_.in_channels, pixels, inputs, out.from(0, t));
      }
    });
  }

  void pack_gradients(RowSet tiles, RowSet outputs, Packed out) const {
    with_type(p_.dtype, p_.result, [&](const auto* gradients) {
      for (int64_t t = 0; t < tiles.count; ++t) {
        int64_t pixels[kResultStep][kResultStep];
        locate(tiles[t], kResultStep, p_.out_height, p_.out_width, pixels);
        pack_tile<Points::result_gradients>(gradients, p_.out_channels, pixels, outputs, out.from(0, t));
      }
    });
  }

  INLINE WeightSquare weight_square(const ConvolutionForward& p, int tap, int64_t input,
                                    int64_t output) const {
    const int64_t tap_stride = p.mirrored ? p.out_channels : p.in_channels;
    const float* matrix = p.weight + (p.mirrored ? 8 - tap : tap) * tap_stride;
    return {matrix, 9 * tap_stride, p.mirrored, {input, p.in_channels}, {output, p.out_channels}};
  }

  void pack_weights(const Vec (&taps)[9][kLanes], Packed out) const {
    for (int i = 0; i < kLanes; ++i) {
      transform_square<Points::taps, 3, N>([&](int y, int x) INLINE_LAMBDA { return taps[3 * y + x][i]; },
                                           [&](int y, int x, Vec value)
                                               INLINE_LAMBDA { store(out.at(N * x + y, i), value); });
    }
  }

  void unpack_results(const ConvolutionForward& p, RowSet tiles, RowSet outputs, Packed sums) const {
    constexpr int kSide = kResultStep;
    for (int64_t t = 0; t < tiles.count; ++t) {
      int64_t pixels[kSide][kSide];
      locate(tiles[t], kSide, p_.out_height, p_.out_width, pixels);
      for (int64_t c = 0; c < outputs.count; c += kLanes) {
        Vec square[kSide][kSide];
        transform_square<Points::results, N, kSide>(
            [&](int x, int y) INLINE_LAMBDA { return load(sums.at(N * x + y, t) + c); },
            [&](int x, int y, Vec value) INLINE_LAMBDA { square[y][x] = value; });
        with_type(p.dtype, p.result, [&]<class T>(T*) INLINE_LAMBDA {
          for_vectors(min<int64_t>(kLanes, outputs.count - c), [&](int64_t, int n) INLINE_LAMBDA {
            const Finisher<T> finisher(p, outputs.first + c, n);
            NO_UNROLL for (int i = 0; i < kSide * kSide; ++i) {
              const int y = i / kSide, x = i % kSide;
              if (pixels[y][x] >= 0) finisher.write(pixels[y][x], square[y][x]);
            }
          });
        });
      }
    }
  }

  void unpack_weights(float* grad_weight, RowSet outputs, RowSet inputs, Packed sums) const {
    const int64_t C = p_.in_channels;
    for (int64_t o = 0; o < outputs.count; ++o) {
      float* row = grad_weight + outputs[o] * 9 * C + inputs.first;
      for_vectors(inputs.count, [&](int64_t c, int n) INLINE_LAMBDA {
        transform_square<Points::tap_gradients, N, 3>(
            [&](int x, int y) INLINE_LAMBDA { return load(sums.at(N * x + y, o) + c); },
            [&](int x, int y, Vec value) INLINE_LAMBDA { store(row + (3 * y + x) * C + c, value, n); });
      });
    }
  }

 private:
  int64_t tiles_along(int64_t length) const {
    const int64_t span = kResultStep * p_.dilation;
    return length / span * p_.dilation + min(length % span, p_.dilation);
  }

  // The numbers of a square of pixels around the tile's own, and -1 outside the image.
  template <int Side>
  INLINE void locate(int64_t tile, int step, int64_t height, int64_t width,
                     int64_t (&pixels)[Side][Side]) const {
    const int64_t d = p_.dilation, border = (Side - step) / 2;
    const int64_t image = tile / (down_ * across_), i = tile / across_ % down_, j = tile % across_;
    const int64_t top = i % d + (i / d * step - border) * d, left = j % d + (j / d * step - border) * d;
    for (int row = 0; row < Side; ++row) {
      for (int column = 0; column < Side; ++column) {
        const int64_t y = top + row * d, x = left + column * d;
        const bool inside = y >= 0 && y < height && x >= 0 && x < width;
        pixels[row][column] = inside ? (image * height + y) * width + x : -1;
      }
    }
  }

  template <auto transform, int Side, class T>
  INLINE static void pack_tile(const T* image, int64_t stride, const int64_t (&pixels)[Side][Side],
                               RowSet channels, Packed out) {
    const T* rows[Side * Side];
    for (int i = 0; i < Side * Side; ++i) {
      const int64_t pixel = pixels[i / Side][i % Side];
      rows[i] = pixel < 0 ? kZeros<T> : image + pixel * stride + channels.first;
    }
    int64_t c = 0;
    const auto write = [&](int y, int x, Vec value) INLINE_LAMBDA { store(out.at(N * x + y) + c, value); };
    for (; c + kLanes <= channels.count; c += kLanes) {
      transform_square<transform, Side, N>(
          [&](int y, int x) INLINE_LAMBDA { return load(rows[y * Side + x] + c); }, write);
    }
    if (c == channels.count) return;
    Vec rest[Side * Side];
    NO_UNROLL for (int i = 0; i < Side * Side; ++i) rest[i] = load(rows[i] + c, channels.count - c);
    pack_rest<transform, Side>(rest, out.from(0, 0, c));
  }

  // Once for all dtypes, as the unrolled transforms take long to compile.
  template <auto transform, int Side>
  __attribute__((noinline)) static void pack_rest(const Vec* square, Packed out) {
    transform_square<transform, Side, N>([&](int y, int x) INLINE_LAMBDA { return square[y * Side + x]; },
                                         [&](int y, int x, Vec value)
                                             INLINE_LAMBDA { store(out.at(N * x + y), value); });
  }

  Convolution p_;
  int64_t down_, across_;
};

}  // namespace
}  // namespace refseg::cpu
