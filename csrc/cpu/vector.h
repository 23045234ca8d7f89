// Vectors of float32, as wide as the instruction set that this file is compiled for.
#pragma once

#include <cstdint>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace refseg::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t HalfBits __attribute__((vector_size(2 * kLanes)));
typedef float Quad __attribute__((vector_size(16)));

constexpr float kInfinity = __builtin_inff();

template <class T>
INLINE T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
INLINE T max(T a, T b) {
  return a > b ? a : b;
}
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

INLINE Vec splat(float value) { return value - Vec{}; }

// Lane i of the result is lane pick(i) of a and b laid end to end.
template <class Pick, int... Lane>
INLINE Vec shuffle(Vec a, Vec b, Pick, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick{}(Lane)...);
#else
  return __builtin_shuffle(a, b, Ints{Pick{}(Lane)...});
#endif
}
template <class Pick>
INLINE Vec shuffle(Vec a, Vec b, Pick pick) {
  return shuffle(a, b, pick, std::make_integer_sequence<int, kLanes>{});
}

// All ones in the first `count` lanes.
INLINE Ints first_lanes(int64_t count) {
  Ints lanes;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes < static_cast<int32_t>(min<int64_t>(count, kLanes));
}

// These touch `count` values, at most kLanes. Missing lanes load as zero.
INLINE Vec load(const float* source, int count = kLanes) {
  Vec value{};
  if (__builtin_constant_p(count) && count == kLanes) {
    __builtin_memcpy(&value, source, sizeof value);
    return value;
  }
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << count) - 1, source);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(source, (__m256i)first_lanes(count));
#else
  UNROLL for (int lane = 0; lane < kLanes; ++lane) value[lane] = lane < count ? source[lane] : 0;
  return value;
#endif
}

INLINE void store(float* target, Vec value, int count = kLanes) {
  if (__builtin_constant_p(count) && count == kLanes) {
    __builtin_memcpy(target, &value, sizeof value);
    return;
  }
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(target, (1u << count) - 1, value);
#else
  UNROLL for (int lane = 0; lane < kLanes; ++lane) if (lane < count) target[lane] = value[lane];
#endif
}

// Calls body(offset, count) over `length` values; count is the constant kLanes in all but the last call.
template <class Body>
INLINE void for_vectors(int64_t length, Body body) {
  int64_t offset = 0;
  for (; offset + kLanes <= length; offset += kLanes) body(offset, kLanes);
  if (offset < length) body(offset, static_cast<int>(length - offset));
}

// Every lane gets the fold of the lanes that are a multiple of `Step` away from it.
template <int Step, class Combine>
INLINE Vec fold(Vec value, Combine combine) {
  if constexpr (Step >= kLanes) {
    return value;
  } else {
    return fold<2 * Step>(combine(value, shuffle(value, value, [](int i) { return i ^ Step; })), combine);
  }
}
INLINE Vec add(Vec a, Vec b) { return a + b; }
INLINE float sum_lanes(Vec value) { return fold<1>(value, add)[0]; }
INLINE float max_lanes(Vec value) { return fold<1>(value, max<Vec>)[0]; }

// The lane sums of four vectors, for about the price of one.
INLINE Quad sum_lanes(Vec a, Vec b, Vec c, Vec d) {
  const auto pairs = [](Vec x, Vec y) INLINE_LAMBDA {
    return shuffle(x, y, [](int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * kLanes; }) +
           shuffle(x, y, [](int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * kLanes + 2; });
  };
  const Vec ab = pairs(a, b), cd = pairs(c, d);
  const Vec quads = shuffle(ab, cd, [](int i) { return i / 4 * 4 + i % 2 + i % 4 / 2 * kLanes; }) +
                    shuffle(ab, cd, [](int i) { return i / 4 * 4 + i % 2 + i % 4 / 2 * kLanes + 2; });
  const Vec sums = fold<4>(quads, add);
  return Quad{sums[0], sums[1], sums[2], sums[3]};
}

INLINE void transpose(Vec (&rows)[kLanes]) {
  UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Vec zipped[kLanes];
    UNROLL for (int row = 0; row < kLanes / 2; ++row) {
      const Vec a = rows[row], b = rows[row + kLanes / 2];
      zipped[2 * row] = shuffle(a, b, [](int i) { return i / 2 + i % 2 * kLanes; });
      zipped[2 * row + 1] = shuffle(a, b, [](int i) { return i / 2 + i % 2 * kLanes + kLanes / 2; });
    }
    UNROLL for (int row = 0; row < kLanes; ++row) rows[row] = zipped[row];
  }
}

// e^x = power · (1 + fraction), for x from -87 to 88: x = k·ln 2 + r, and a series in |r| ≤ ½ ln 2.
struct Exponential {
  INLINE explicit Exponential(Vec x) {
    constexpr float kRoundToInteger = 12582912.f;  // 1.5·2²³
    const Vec shifted = x * 1.44269504f + kRoundToInteger, k = shifted - kRoundToInteger;
    const Vec r = x - k * 0.693359375f + k * 2.12194440e-4f;  // ln 2 in two parts keeps r exact.
    Vec series = r * (1.f / 5040) + 1.f / 720;
    series = series * r + 1.f / 120;
    series = series * r + 1.f / 24;
    series = series * r + 1.f / 6;
    series = series * r + 0.5f;
    fraction = series * r * r + r;
    power = (Vec)(((Bits)shifted + 127) << 23);
  }
  Vec power, fraction;
};

// For x ≤ 88. NaN stays NaN, and what would be subnormal is zero.
INLINE Vec exp(Vec x) {
  const Exponential e(x);
  return x < -87.f ? Vec{} : e.power * e.fraction + e.power;
}
INLINE float exp(float x) { return exp(splat(x))[0]; }

// The argument order lets NaN through.
INLINE Vec clamp(Vec x, float bound) { return max(splat(-bound), min(splat(bound), x)); }

// From e^2x - 1, formed without cancellation, so that small values keep their precision.
INLINE Vec tanh(Vec x) {
  const Exponential e(clamp(x + x, 20));
  const Vec above_one = e.power * e.fraction + (e.power - 1);
  return above_one / (above_one + 2);
}

INLINE Vec sigmoid(Vec x) {
  const Exponential e(clamp(-x, 80));
  return 1 / (e.power * e.fraction + (e.power + 1));
}

}  // namespace
}  // namespace refseg::cpu
