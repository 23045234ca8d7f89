#include "crf/mean_field.h"

#include <algorithm>
#include <cstring>

#include "crf/filter.h"

namespace refseg::crf {
namespace {

using cpu::kLanes, cpu::Vec;

// Pixels handled at a time: their simplices stay in the first-level cache between slicing and splatting.
constexpr int kTile = 128;

// 2·sigmoid(z) − 1: from −1 for background to 1 for the object.
INLINE Vec vote(Vec logits) {
  // The vote is ±1 in float32 well before this, and infinities stay out of the exponential.
  const Vec limit = cpu::splat(30);
  const cpu::Exponential e(cpu::max(cpu::min(logits, limit), -limit));
  const Vec scaled_fraction = e.power * e.fraction;
  return (scaled_fraction + (e.power - 1.f)) / (scaled_fraction + (e.power + 1.f));
}

// A run of pixels, as bundles.
template <int Masks>
class Tile {
 public:
  // From and to `masks` planes, at most Masks, that lie `stride` apart.
  void read(const float* planes, int masks, int64_t stride, int count) {
    for (int mask = 0; mask < masks; ++mask) {
      for (int pixel = 0; pixel < count; ++pixel)
        values_[pixel * Masks + mask] = planes[mask * stride + pixel];
    }
  }
  void write(float* planes, int masks, int64_t stride, int count) const {
    for (int mask = 0; mask < masks; ++mask) {
      for (int pixel = 0; pixel < count; ++pixel)
        planes[mask * stride + pixel] = values_[pixel * Masks + mask];
    }
  }

  INLINE Bundle<Masks> get(int pixel) const {
    Bundle<Masks> bundle;
    std::memcpy(&bundle, values_ + pixel * Masks, sizeof bundle);
    return bundle;
  }
  INLINE void set(int pixel, Bundle<Masks> bundle) {
    std::memcpy(values_ + pixel * Masks, &bundle, sizeof bundle);
  }

  void logits_to_votes() {
    for (int at = 0; at < kTile * Masks; at += kLanes)
      cpu::store(values_ + at, vote(cpu::load(values_ + at)));
  }

 private:
  alignas(64) float values_[kTile * Masks]{};
};

struct Lattices {
  Lattice<2> smoothness;
  Lattice<5> appearance;
};

// Refines as many of `masks` as one bundle holds, and returns how many.
template <int Masks>
int refine_bundle(const Lattices& lattices, const float* logits, int64_t masks, const Settings& settings,
                  float* refined) {
  const int used = std::min<int64_t>(masks, Masks);
  const int64_t pixels = lattices.smoothness.pixels;
  const float smoothness_weight = settings.smoothness_weight, appearance_weight = settings.appearance_weight;
  Filter<2, Masks> smoothness(lattices.smoothness);
  Filter<5, Masks> appearance(lattices.appearance);
  Tile<Masks> tile;
  // A sweep ends one step and begins the next, so nothing per pixel is kept between steps.
  for (int step = 0;; ++step) {
    for (int64_t first = 0; first < pixels; first += kTile) {
      const int count = std::min<int64_t>(kTile, pixels - first);
      tile.read(logits + first, used, pixels, count);
      if (step > 0) {
        for (int pixel = 0; pixel < count; ++pixel) {
          tile.set(pixel, tile.get(pixel) + smoothness.slice(first + pixel) * smoothness_weight +
                              appearance.slice(first + pixel) * appearance_weight);
        }
      }
      if (step == settings.steps) {
        tile.write(refined + first, used, pixels, count);
        continue;
      }
      tile.logits_to_votes();
      for (int pixel = 0; pixel < count; ++pixel) {
        smoothness.splat(first + pixel, tile.get(pixel));
        appearance.splat(first + pixel, tile.get(pixel));
      }
    }
    if (step == settings.steps) return used;
    smoothness.blur();
    appearance.blur();
  }
}

}  // namespace

void refine(const Image& image, const float* logits, int64_t masks, const Settings& settings,
            float* refined) {
  if (masks == 0 || image.pixels() == 0) return;
  const double near = settings.smoothness_sigma, far = settings.appearance_sigma,
               color = settings.color_sigma;
  const Lattices lattices{normalized(Lattice<2>(image, {near, near})),
                          normalized(Lattice<5>(image, {far, far, color, color, color}))};
  for (int64_t done = 0; done < masks;) {
    const int64_t left = masks - done, offset = done * image.pixels();
    const auto narrowest = left == 1        ? refine_bundle<1>
                           : left <= kLanes ? refine_bundle<kLanes>
                                            : refine_bundle<2 * kLanes>;
    done += narrowest(lattices, logits + offset, left, settings, refined + offset);
  }
}

}  // namespace refseg::crf
