// What a vector's lane holds in a product: one float32 or, where the processor has bfloat16 dot products, two
// bfloat16. One instruction multiplies both and adds them to a float32 sum, which doubles the rate.
#pragma once

#include "cpu/convert.h"

namespace refseg::cpu {
namespace {

// Two bfloat16 that already lie as a lane needs them.
struct Pair {
  uint32_t bits;
};

template <class E>
constexpr int kPerLane = 4 / sizeof(E);

// Bit for bit, as the lane may be a pair.
INLINE Vec broadcast(const float* lane) {
  uint32_t bits;
  __builtin_memcpy(&bits, lane, sizeof bits);
  return (Vec)(Bits{} + bits);
}

INLINE Vec load_lanes(const float* source, int count) { return load(source, count); }
INLINE Vec multiply_add(const float*, Vec sum, Vec a, Vec b) { return sum + a * b; }

#ifdef __AVX512BF16__
INLINE Vec load_lanes(const Pair* source, int count) {
  return load(reinterpret_cast<const float*>(source), count);
}

INLINE Vec load_lanes(const BFloat16* source, int count) {
  if (__builtin_constant_p(count) && count == 2 * kLanes) return (Vec)_mm512_loadu_si512(source);
  return (Vec)_mm512_maskz_loadu_epi16((uint64_t{1} << count) - 1, source);
}

INLINE Vec multiply_add(const void*, Vec sum, Vec a, Vec b) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

// Pairs each bfloat16 of `a` with that of `b`. The cheap shuffles leave runs of four out of order.
INLINE void zip(Vec a, Vec b, Vec* pairs) {
  pairs[0] = (Vec)_mm512_unpacklo_epi16((__m512i)a, (__m512i)b);
  pairs[1] = (Vec)_mm512_unpackhi_epi16((__m512i)a, (__m512i)b);
}

// Puts two vectors of sums over what `zip` gave back in order.
INLINE void unzip(Vec* sums) {
  const Vec a = sums[0], b = sums[1];
  sums[0] = shuffle(a, b, [](int i) { return i % 4 + i / 8 * 4 + i / 4 % 2 * kLanes; });
  sums[1] = shuffle(a, b, [](int i) { return i % 4 + i / 8 * 4 + i / 4 % 2 * kLanes + 8; });
}

INLINE void store_lanes(BFloat16* target, const Vec* values, int count) {
  const __m512i bits = (__m512i)_mm512_cvtne2ps_pbh(values[1], values[0]);
  if (__builtin_constant_p(count) && count == 2 * kLanes) return _mm512_storeu_si512(target, bits);
  _mm512_mask_storeu_epi16(target, (uint64_t{1} << count) - 1, bits);
}

INLINE Vec round_to_pairs(Vec a, Vec b) {
  return (Vec)(widen((HalfBits)_mm512_cvtneps_pbh(a)) | widen((HalfBits)_mm512_cvtneps_pbh(b)) << 16);
}
// Each value with the next, through `first` and then `second`.
INLINE Vec round_neighbours(Vec first, Vec second) { return (Vec)_mm512_cvtne2ps_pbh(second, first); }
#endif

// Calls body.operator()<E>() with the element type that products on this dtype take.
template <class Body>
INLINE void with_element([[maybe_unused]] DType dtype, Body body) {
#ifdef __AVX512BF16__
  // Intel's dot product is reported to be half as fast as its float32 products.
  if (dtype == DType::bfloat16 && !__builtin_cpu_is("intel")) return body.template operator()<BFloat16>();
#endif
  body.template operator()<float>();
}

}  // namespace
}  // namespace refseg::cpu
