// Winograd's F(4×4, 3×3) (Lavin and Gray 2016): 36 multiplications for a tile of 16 pixels, and not 144.
#pragma once

#include "cpu/convolution/operands.h"

namespace refseg::cpu {
namespace {

// The transforms along one axis, at the points 0, ±a, ±b and ∞. These round less than the usual ±1 and ±2.
namespace winograd {

constexpr float a = 0.625f, b = 1.5f, aa = a * a, bb = b * b;
// Lagrange's denominators, which belong to the taps, are cheaper to apply to the results.
constexpr float at_0 = 1 / (aa * bb), at_a = 1 / (2 * aa * (aa - bb)), at_b = 1 / (2 * bb * (bb - aa));

struct Pixels {
  static constexpr int kIn = 6, kOut = 6;
  INLINE static void apply(const Vec (&d)[6], Vec (&v)[6]) {
    const Vec even_a = d[4] - bb * d[2], odd_a = d[3] - bb * d[1];
    const Vec even_b = d[4] - aa * d[2], odd_b = d[3] - aa * d[1];
    v[0] = d[4] + aa * bb * d[0] - (aa + bb) * d[2];
    v[1] = even_a + a * odd_a;
    v[2] = even_a - a * odd_a;
    v[3] = even_b + b * odd_b;
    v[4] = even_b - b * odd_b;
    v[5] = d[5] + aa * bb * d[1] - (aa + bb) * d[3];
  }
};

struct Taps {
  static constexpr int kIn = 3, kOut = 6;
  INLINE static void apply(const Vec (&g)[3], Vec (&u)[6]) {
    const Vec even_a = g[0] + aa * g[2], even_b = g[0] + bb * g[2];
    u[0] = g[0];
    u[1] = even_a + a * g[1];
    u[2] = even_a - a * g[1];
    u[3] = even_b + b * g[1];
    u[4] = even_b - b * g[1];
    u[5] = g[2];
  }
};

struct Results {
  static constexpr int kIn = 6, kOut = 4;
  INLINE static void apply(const Vec (&m)[6], Vec (&y)[4]) {
    const Vec even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    y[0] = at_0 * m[0] + at_a * even_a + at_b * even_b;
    y[1] = at_a * a * odd_a + at_b * b * odd_b;
    y[2] = at_a * aa * even_a + at_b * bb * even_b;
    y[3] = m[5] + at_a * a * aa * odd_a + at_b * b * bb * odd_b;
  }
};

// The transpose of Results.
struct ResultGradients {
  static constexpr int kIn = 4, kOut = 6;
  INLINE static void apply(const Vec (&y)[4], Vec (&m)[6]) {
    const Vec even_a = at_a * (y[0] + aa * y[2]), odd_a = y[1] + aa * y[3];
    const Vec even_b = at_b * (y[0] + bb * y[2]), odd_b = y[1] + bb * y[3];
    m[0] = at_0 * y[0];
    m[1] = even_a + at_a * a * odd_a;
    m[2] = even_a - at_a * a * odd_a;
    m[3] = even_b + at_b * b * odd_b;
    m[4] = even_b - at_b * b * odd_b;
    m[5] = y[3];
  }
};

// The transpose of Taps.
struct TapGradients {
  static constexpr int kIn = 6, kOut = 3;
  INLINE static void apply(const Vec (&u)[6], Vec (&g)[3]) {
    const Vec even_a = u[1] + u[2], even_b = u[3] + u[4];
    g[0] = u[0] + even_a + even_b;
    g[1] = a * (u[1] - u[2]) + b * (u[3] - u[4]);
    g[2] = u[5] + aa * even_a + bb * even_b;
  }
};

}  // namespace winograd

// Transforms a square of vectors along both axes, from read(row, column) to write(row, column, value).
template <class Transform, class Read, class Write>
INLINE void transform_square(Read read, Write write) {
  constexpr int kIn = Transform::kIn, kOut = Transform::kOut;
  Vec half[kIn][kOut], in[kIn], out[kOut];
  UNROLL for (int row = 0; row < kIn; ++row) {
    UNROLL for (int column = 0; column < kIn; ++column) in[column] = read(row, column);
    Transform::apply(in, half[row]);
  }
  UNROLL for (int column = 0; column < kOut; ++column) {
    UNROLL for (int row = 0; row < kIn; ++row) in[row] = half[row][column];
    Transform::apply(in, out);
    UNROLL for (int row = 0; row < kOut; ++row) write(row, column, out[row]);
  }
}

// For 3×3 filters at stride 1. With a dilation, a tile's pixels lie that far apart.
class Winograd {
 public:
  // bfloat16 has too few digits for the transforms, so the products are always in float32.
  static constexpr bool kPaired = false;
  static constexpr int64_t kProducts = 36, kWeightSquares = 9;
  static constexpr Blocking kBlocking{.depth = 128, .floats = 1 << 21, .side = 128};

  explicit Winograd(const Convolution& p)
      : p_(p), down_(tiles_along(p.height)), across_(tiles_along(p.width)) {}

  int64_t tiles() const { return p_.batch * down_ * across_; }
  int64_t depth() const { return p_.in_channels; }
  const float* rows_in_place() const { return nullptr; }

  template <bool>
  void pack_inputs(RowSet tiles, RowSet inputs, Packed out) const {
    with_type(p_.dtype, p_.image, [&](const auto* image) {
      pack_tiles<winograd::Pixels>(image, p_.in_channels, -1, tiles, inputs, out);
    });
  }

  void pack_gradients(RowSet tiles, RowSet outputs, Packed out) const {
    with_type(p_.dtype, p_.result, [&](const auto* gradients) {
      pack_tiles<winograd::ResultGradients>(gradients, p_.out_channels, 0, tiles, outputs, out);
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
      transform_square<winograd::Taps>([&](int y, int x) INLINE_LAMBDA { return taps[3 * y + x][i]; },
                                       [&](int y, int x, Vec value)
                                           INLINE_LAMBDA { store(out.at(6 * x + y, i), value); });
    }
  }

  void unpack_results(const ConvolutionForward& p, RowSet tiles, RowSet outputs, Packed sums) const {
    for (int64_t t = 0; t < tiles.count; ++t) {
      int64_t pixels[4][4];
      locate(tiles[t], 0, pixels);
      for (int64_t c = 0; c < outputs.count; c += kLanes) {
        Vec square[4][4];
        transform_square<winograd::Results>(
            [&](int x, int y) INLINE_LAMBDA { return load(sums.at(6 * x + y, t) + c); },
            [&](int x, int y, Vec value) INLINE_LAMBDA { square[y][x] = value; });
        with_type(p.dtype, p.result, [&]<class T>(T*) INLINE_LAMBDA {
          for_vectors(min<int64_t>(kLanes, outputs.count - c), [&](int64_t, int n) INLINE_LAMBDA {
            const Finisher<T> finisher(p, outputs.first + c, n);
            _Pragma("GCC unroll 1") for (int i = 0; i < 16; ++i) {
              if (pixels[i / 4][i % 4] >= 0) finisher.write(pixels[i / 4][i % 4], square[i / 4][i % 4]);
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
        transform_square<winograd::TapGradients>(
            [&](int x, int y) INLINE_LAMBDA { return load(sums.at(6 * x + y, o) + c); },
            [&](int x, int y, Vec value) INLINE_LAMBDA { store(row + (3 * y + x) * C + c, value, n); });
      });
    }
  }

 private:
  int64_t tiles_along(int64_t length) const {
    const int64_t span = 4 * p_.dilation;
    return length / span * p_.dilation + min(length % span, p_.dilation);
  }

  // The numbers of the pixels from `offset` steps before the tile's corner on, and -1 outside the image.
  template <int Side>
  INLINE void locate(int64_t tile, int offset, int64_t (&pixels)[Side][Side]) const {
    const int64_t d = p_.dilation, image = tile / (down_ * across_), i = tile / across_ % down_,
                  j = tile % across_;
    const int64_t top = i % d + (i / d * 4 + offset) * d, left = j % d + (j / d * 4 + offset) * d;
    for (int row = 0; row < Side; ++row) {
      for (int column = 0; column < Side; ++column) {
        const int64_t y = top + row * d, x = left + column * d;
        const bool inside = y >= 0 && y < p_.height && x >= 0 && x < p_.width;
        pixels[row][column] = inside ? (image * p_.height + y) * p_.width + x : -1;
      }
    }
  }

  template <class Transform, class T>
  void pack_tiles(const T* image, int64_t stride, int offset, RowSet tiles, RowSet channels,
                  Packed out) const {
    constexpr int kSide = Transform::kIn;
    const T* first = image + channels.first;
    for (int64_t t = 0; t < tiles.count; ++t) {
      int64_t pixels[kSide][kSide];
      locate(tiles[t], offset, pixels);
      const T* rows[kSide][kSide];
      for (int y = 0; y < kSide; ++y) {
        for (int x = 0; x < kSide; ++x)
          rows[y][x] = pixels[y][x] < 0 ? kZeros<T> : first + pixels[y][x] * stride;
      }
      int64_t c = 0;
      const auto pack = [&](auto read) INLINE_LAMBDA {
        transform_square<Transform>(
            read, [&](int y, int x, Vec value) INLINE_LAMBDA { store(out.at(6 * x + y, t) + c, value); });
      };
      for (; c + kLanes <= channels.count; c += kLanes)
        pack([&](int y, int x) INLINE_LAMBDA { return load(rows[y][x] + c); });
      if (c == channels.count) continue;
      // Unrolled, the partial loads would take long to compile.
      Vec rest[kSide * kSide];
      _Pragma("GCC unroll 1") for (int i = 0; i < kSide * kSide; ++i) rest[i] =
          load(rows[i / kSide][i % kSide] + c, channels.count - c);
      pack([&](int y, int x) INLINE_LAMBDA { return rest[y * kSide + x]; });
    }
  }

  Convolution p_;
  int64_t down_, across_;
};

}  // namespace
}  // namespace refseg::cpu
