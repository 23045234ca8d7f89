// The transforms of Winograd's F(4×4, 3×3) (Lavin and Gray 2016), along one axis.
#pragma once

#include "cpu/vector.h"

namespace refseg::cpu {
namespace {

// Six products give four results, at the points 0, ±a, ±b and ∞. a and b are in sixteenths.
template <int A, int B>
struct SixPoints {
  static constexpr int kPoints = 6, kInputStep = 4, kResultStep = 4;
  static constexpr float a = A / 16.f, b = B / 16.f, aa = a * a, bb = b * b;
  // Lagrange's denominators, which belong to the taps, are cheaper to apply to the results.
  static constexpr float at_0 = 1 / (aa * bb), at_a = 1 / (2 * aa * (aa - bb)),
                         at_b = 1 / (2 * bb * (bb - aa));

  INLINE static void pixels(const Vec (&d)[6], Vec (&v)[6]) {
    const Vec even_a = d[4] - bb * d[2], odd_a = d[3] - bb * d[1];
    const Vec even_b = d[4] - aa * d[2], odd_b = d[3] - aa * d[1];
    v[0] = d[4] + aa * bb * d[0] - (aa + bb) * d[2];
    v[1] = d[5] + aa * bb * d[1] - (aa + bb) * d[3];
    v[2] = even_b + b * odd_b;
    v[3] = even_b - b * odd_b;
    v[4] = even_a + a * odd_a;
    v[5] = even_a - a * odd_a;
  }

  INLINE static void taps(const Vec (&g)[3], Vec (&u)[6]) {
    const Vec even_a = g[0] + aa * g[2], even_b = g[0] + bb * g[2];
    u[0] = g[0];
    u[1] = g[2];
    u[2] = even_b + b * g[1];
    u[3] = even_b - b * g[1];
    u[4] = even_a + a * g[1];
    u[5] = even_a - a * g[1];
  }

  INLINE static void results(const Vec (&m)[6], Vec (&y)[4]) {
    const Vec even_a = m[4] + m[5], odd_a = m[4] - m[5], even_b = m[2] + m[3], odd_b = m[2] - m[3];
    y[0] = at_0 * m[0] + at_a * even_a + at_b * even_b;
    y[1] = at_a * a * odd_a + at_b * b * odd_b;
    y[2] = at_a * aa * even_a + at_b * bb * even_b;
    y[3] = m[1] + at_a * a * aa * odd_a + at_b * b * bb * odd_b;
  }

  // The transpose of `results`.
  INLINE static void result_gradients(const Vec (&y)[4], Vec (&m)[6]) {
    const Vec even_a = at_a * (y[0] + aa * y[2]), odd_a = y[1] + aa * y[3];
    const Vec even_b = at_b * (y[0] + bb * y[2]), odd_b = y[1] + bb * y[3];
    m[0] = at_0 * y[0];
    m[1] = y[3];
    m[2] = even_b + at_b * b * odd_b;
    m[3] = even_b - at_b * b * odd_b;
    m[4] = even_a + at_a * a * odd_a;
    m[5] = even_a - at_a * a * odd_a;
  }

  // The transpose of `taps`.
  INLINE static void tap_gradients(const Vec (&u)[6], Vec (&g)[3]) {
    const Vec even_a = u[4] + u[5], even_b = u[2] + u[3];
    g[0] = u[0] + even_a + even_b;
    g[1] = a * (u[4] - u[5]) + b * (u[2] - u[3]);
    g[2] = u[1] + aa * even_a + bb * even_b;
  }
};

// ±5/8 and ±3/2 round less than the usual ±1 and ±2.
using Plain = SixPoints<10, 24>;

// With a = 1, the last point is -1. Its product is zero where each input stands twice, and is not needed
// where each two results are added. That leaves 25 products of 36.
struct WithoutLastPoint : SixPoints<16, 9> {
  static constexpr int kPoints = 5;
};

// The convolution of an image that is first doubled in size.
struct Upsampling : WithoutLastPoint {
  static constexpr int kInputStep = 2;
  INLINE static void pixels(const Vec (&d)[4], Vec (&v)[6]) {
    SixPoints::pixels({d[0], d[1], d[1], d[2], d[2], d[3]}, v);
  }
};

// The gradient of that image.
struct Pooling : WithoutLastPoint {
  static constexpr int kResultStep = 2;
  INLINE static void results(const Vec (&m)[6], Vec (&sums)[2]) {
    Vec y[4];
    SixPoints::results(m, y);
    sums[0] = y[0] + y[1];
    sums[1] = y[2] + y[3];
  }
};

template <int Ins, int Outs>
struct TransformShape {
  static constexpr int kIns = Ins, kOuts = Outs;
};
template <int Ins, int Outs>
TransformShape<Ins, Outs> shape_of(void (*)(const Vec (&)[Ins], Vec (&)[Outs]));

// Applies a transform along both axes, from read(row, column) to write(row, column, value). Its inputs from
// `Ins` on are zero, and its outputs from `Outs` on are dropped.
template <auto transform, int Ins, int Outs, class Read, class Write>
INLINE void transform_square(Read read, Write write) {
  using Shape = decltype(shape_of(transform));
  Vec half[Ins][Shape::kOuts], in[Shape::kIns] = {}, out[Shape::kOuts];
  UNROLL for (int row = 0; row < Ins; ++row) {
    UNROLL for (int column = 0; column < Ins; ++column) in[column] = read(row, column);
    transform(in, half[row]);
  }
  UNROLL for (int column = 0; column < Outs; ++column) {
    UNROLL for (int row = 0; row < Ins; ++row) in[row] = half[row][column];
    transform(in, out);
    UNROLL for (int row = 0; row < Outs; ++row) write(row, column, out[row]);
  }
}

}  // namespace
}  // namespace refseg::cpu
