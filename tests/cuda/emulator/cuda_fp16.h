#pragma once

#include <torch/headeronly/util/Half.h>

#include <array>

using __half = c10::Half;

inline std::array<__half, 2> __floats2half2_rn(float low, float high) { return {low, high}; }
