// Gaussian filtering on a lattice: splat every pixel, blur, slice every pixel.
#pragma once

#include <algorithm>
#include <cmath>

#include "crf/bundle.h"
#include "crf/lattice.h"

namespace refseg::crf {
namespace {

// Slicing reads the last blur while splatting collects for the next, so one sweep of the image can do both.
template <int D, int Masks>
class Filter {
 public:
  using Value = Bundle<Masks>;

  explicit Filter(const Lattice<D>& lattice)
      : lattice_(lattice), splatted_(lattice.vertices, Value{}), blurred_(lattice.vertices) {}

  INLINE void splat(int64_t pixel, const Value value) {
    const auto& simplex = lattice_.simplices[pixel];
    Value* const splatted = splatted_.data();
    UNROLL for (int j = 0; j <= D; ++j) {
      Value& corner = splatted[simplex.corners[j]];
      corner = corner + value * simplex.weights[j];
    }
  }

  // By [½ 1 ½] along each axis: the paper's kernel, but for a factor that normalising cancels.
  void blur() {
    for (const auto& along : lattice_.neighbors) {
      const Value* source = splatted_.data();
      Value* target = blurred_.data();
      for (size_t vertex = 0, end = along.size(); vertex < end; ++vertex) {
        // Bundles outgrow the cache; single values mostly do not.
        if constexpr (Masks > 1) {
          constexpr size_t kLookAhead = 96;
          const auto& soon = along[std::min(vertex + kLookAhead, end - 1)];
          __builtin_prefetch(source + soon.before);
          __builtin_prefetch(source + soon.after);
        }
        target[vertex] = source[vertex] + (source[along[vertex].before] + source[along[vertex].after]) * 0.5f;
      }
      splatted_.swap(blurred_);
    }
    splatted_.swap(blurred_);
    std::fill(splatted_.begin(), splatted_.end(), Value{});
  }

  INLINE Value slice(int64_t pixel) const {
    const auto& simplex = lattice_.simplices[pixel];
    Value sum = blurred_[simplex.corners[0]] * simplex.weights[0];
    UNROLL for (int j = 1; j <= D; ++j) sum = sum + blurred_[simplex.corners[j]] * simplex.weights[j];
    return sum;
  }

 private:
  const Lattice<D>& lattice_;
  Buffer<Value> splatted_, blurred_;
};

// Turns the lattice's filter K into diag(K·1)^-½ K diag(K·1)^-½, at no cost to later filtering.
template <int D>
Lattice<D> normalized(Lattice<D> lattice) {
  Filter<D, 1> filter(lattice);
  for (int64_t pixel = 0; pixel < lattice.pixels; ++pixel) filter.splat(pixel, {1.f});
  filter.blur();
  for (int64_t pixel = 0; pixel < lattice.pixels; ++pixel) {
    // Never zero: a pixel's own term is included.
    const float factor = 1 / std::sqrt(filter.slice(pixel).parts[0]);
    for (float& weight : lattice.simplices[pixel].weights) weight *= factor;
  }
  return lattice;
}

}  // namespace
}  // namespace refseg::crf
