// What the convolution kernels are given. Images are contiguous, [B,H,W,C].
#pragma once

#include "common/problems.h"

namespace refseg::cpu {

// A square filter of odd size, whose padding keeps the image's size at stride 1. With a 3×3 filter, the image
// may be doubled in size first: then the result is larger, and in the image's gradient smaller.
struct Convolution {
  int64_t batch, height, width, in_channels, out_channels, size, stride, dilation, out_height, out_width;
  DType dtype;
  void *image, *result;
};

// result = leaky(convolution · scales + shifts), with the shortcut added before or after the activation.
struct ConvolutionForward : Convolution {
  const float* weight;  // [out,size,size,in]
  // For the image's gradient, at stride 1 and size 1 or 3: the weight is [in,size,size,out], read backwards.
  bool mirrored = false;
  const float *scales = nullptr, *shifts = nullptr;
  const void* shortcut = nullptr;
  bool shortcut_last = false;
  float slope = 1;
};

// `result` is the result's gradient.
struct WeightGradient : Convolution {
  float *grad_weight, *grad_bias;  // The bias's may be null.
};

}  // namespace refseg::cpu
