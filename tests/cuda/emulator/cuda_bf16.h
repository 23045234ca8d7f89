#pragma once

#include <torch/headeronly/util/BFloat16.h>

#include <array>

using __nv_bfloat16 = c10::BFloat16;

inline std::array<__nv_bfloat16, 2> __floats2bfloat162_rn(float low, float high) { return {low, high}; }
