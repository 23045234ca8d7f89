// Loads and stores that convert between a tensor's dtype and float32, rounding to nearest even.
#pragma once

#include "common/problems.h"
#include "cpu/vector.h"

namespace refseg::cpu {
namespace {

INLINE HalfBits load_bits(const void* source, int count) {
#ifdef __AVX512F__
  if (!__builtin_constant_p(count)) return (HalfBits)_mm256_maskz_loadu_epi16((1u << count) - 1, source);
#endif
  HalfBits bits{};
  __builtin_memcpy(&bits, source, 2 * count);
  return bits;
}

INLINE void store_bits(void* target, HalfBits bits, int count) {
#ifdef __AVX512F__
  if (!__builtin_constant_p(count)) return _mm256_mask_storeu_epi16(target, (1u << count) - 1, (__m256i)bits);
#endif
  __builtin_memcpy(target, &bits, 2 * count);
}

// gcc splits the generic conversion into halves.
INLINE Bits widen(HalfBits bits) {
#if defined(__AVX512F__)
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)bits);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)bits);
#else
  return __builtin_convertvector(bits, Bits);
#endif
}

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

INLINE Vec load(const BFloat16* source, int count = kLanes) {
  return (Vec)(widen(load_bits(source, count)) << 16);
}

INLINE void store(BFloat16* target, Vec value, int count = kLanes) {
#ifdef __AVX512BF16__
  store_bits(target, (HalfBits)_mm512_cvtneps_pbh(value), count);  // What would be subnormal is zero.
#else
  const Bits bits = (Bits)value, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store_bits(target, __builtin_convertvector(value == value ? rounded : Bits{} + 0x7fc0, HalfBits), count);
#endif
}

INLINE Vec load(const Float16* source, int count = kLanes) {
  const HalfBits half = load_bits(source, count);
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)half);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)half);
#else
  const Bits bits = widen(half), magnitude = bits & 0x7fff;
  const Bits subnormal = (Bits)(__builtin_convertvector((Ints)magnitude, Vec) * 0x1p-24f);
  const Bits normal = (magnitude << 13) + (magnitude >= 0x7c00 ? Bits{} + (224 << 23) : Bits{} + (112 << 23));
  return (Vec)((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
#endif
}

INLINE void store(Float16* target, Vec value, int count = kLanes) {
#if defined(__AVX512F__)
  store_bits(target, (HalfBits)_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT), count);
#elif defined(__AVX2__)
  store_bits(target, (HalfBits)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT), count);
#else
  const Bits magnitude = (Bits)value & 0x7fffffff;
  const Vec size = (Vec)magnitude;
  // Beside 0.5, float32 counts in float16's subnormal steps, so the addition does the rounding.
  const Bits subnormal = (Bits)(size + 0.5f) - 0x3f000000;
  const Bits normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Bits special = value == value ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  const Bits half = size < 0x1p-14f ? subnormal : size < 65536.f ? normal : special;
  store_bits(target, __builtin_convertvector(half | ((Bits)value >> 16 & 0x8000), HalfBits), count);
#endif
}

// Calls body with `data` as a pointer to its own element type.
template <class Body>
INLINE void with_type(DType dtype, void* data, Body body) {
  switch (dtype) {
    case DType::float32:
      return body(static_cast<float*>(data));
    case DType::bfloat16:
      return body(static_cast<BFloat16*>(data));
    case DType::float16:
      return body(static_cast<Float16*>(data));
  }
}

}  // namespace
}  // namespace refseg::cpu
