// The values of several masks at one pixel or vertex, side by side, so that they share each look-up.
#pragma once

#include <type_traits>

#include "cpu/vector.h"

namespace refseg::crf {
namespace {

// Every width does the same arithmetic on each mask, so a mask's result does not depend on its bundle.
template <int Masks>
struct Bundle {
  static_assert(Masks == 1 || Masks % cpu::kLanes == 0);
  using Part = std::conditional_t<Masks == 1, float, cpu::Vec>;
  static constexpr int kParts = Masks == 1 ? 1 : Masks / cpu::kLanes;

  INLINE Bundle operator+(const Bundle& other) const {
    Bundle sum;
    UNROLL for (int part = 0; part < kParts; ++part) sum.parts[part] = parts[part] + other.parts[part];
    return sum;
  }
  INLINE Bundle operator*(float factor) const {
    Bundle product;
    UNROLL for (int part = 0; part < kParts; ++part) product.parts[part] = parts[part] * factor;
    return product;
  }

  Part parts[kParts];
};

}  // namespace
}  // namespace refseg::crf
