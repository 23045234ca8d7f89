// Four elements at a time, between memory's dtype and float32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <type_traits>

#include "cuda/hardware.cuh"

namespace refseg::cuda {

constexpr int kQuad = 4;

template <class Element>
struct alignas(kQuad * sizeof(Element)) Four {
  Element values[kQuad];
  DEVICE Element& operator[](int index) { return values[index]; }
  DEVICE const Element& operator[](int index) const { return values[index]; }
};
using Quad = Four<float>;

// Four elements as one load brings them. Nothing waits for that load until they are unpacked.
template <class Element>
struct alignas(Four<Element>) Packed {
  uint32_t bits[sizeof(Four<Element>) / sizeof(uint32_t)];
};

template <class To, class From>
DEVICE To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

template <class Element>
DEVICE Quad unpack(Packed<Element> packed) {
  const auto four = same_bits<Four<Element>>(packed);
  return {{float(four[0]), float(four[1]), float(four[2]), float(four[3])}};
}

// Half precision is rounded in pairs, which takes one instruction.
template <class Element>
DEVICE Packed<Element> pack(Quad quad) {
  if constexpr (std::is_same_v<Element, __half>) {
    return {{same_bits<uint32_t>(__floats2half2_rn(quad[0], quad[1])),
             same_bits<uint32_t>(__floats2half2_rn(quad[2], quad[3]))}};
  } else if constexpr (std::is_same_v<Element, __nv_bfloat16>) {
    return {{same_bits<uint32_t>(__floats2bfloat162_rn(quad[0], quad[1])),
             same_bits<uint32_t>(__floats2bfloat162_rn(quad[2], quad[3]))}};
  } else {
    return same_bits<Packed<Element>>(quad);
  }
}

DEVICE float dot(Quad a, Quad b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]; }

DEVICE void multiply(Quad& quad, float factor) { UNROLL for (int k = 0; k < kQuad; ++k) quad[k] *= factor; }

DEVICE void add_product(Quad& sum, float factor, Quad quad) {
  UNROLL for (int k = 0; k < kQuad; ++k) sum[k] += factor * quad[k];
}

}  // namespace refseg::cuda
