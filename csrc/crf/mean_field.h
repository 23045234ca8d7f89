// Mean-field inference in a fully connected CRF of two labels (Krähenbühl and Koltun 2011).
#pragma once

#include <cstdint>

#include "crf/image.h"

namespace refseg::crf {

struct Settings {
  int steps;
  double smoothness_sigma, smoothness_weight;
  double appearance_sigma, color_sigma, appearance_weight;
};

// `logits` and `refined` are [masks, height, width], contiguous. Calls share no state.
void refine(const Image& image, const float* logits, int64_t masks, const Settings& settings, float* refined);

}  // namespace refseg::crf
