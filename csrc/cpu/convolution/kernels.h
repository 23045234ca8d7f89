// Chooses a convolution's method, by the layer alone: a sample's result is the same in any batch.
#pragma once

#include "cpu/convolution/direct.h"
#include "cpu/convolution/forward.h"
#include "cpu/convolution/weight_gradient.h"
#include "cpu/convolution/winograd.h"

namespace refseg::cpu {
namespace {

// With fewer inputs, Winograd's transforms cost more than they save.
constexpr int64_t kLeastWinogradChannels = 8;
// On a smaller image, they lose to products of pairs, which are twice as fast as float32's.
constexpr int64_t kLeastWinogradPixels = 15 * 15;

template <class Body>
void with_method(const Convolution& p, bool mirrored, Body body) {
  if (p.out_height > p.height) return body(Winograd<Upsampling>(p));
  with_element(p.dtype, [&]<class E>() {
    constexpr bool kPaired = kPerLane<E> == 2;
    const bool pays =
        p.in_channels >= kLeastWinogradChannels && (!kPaired || p.height * p.width >= kLeastWinogradPixels);
    p.size == 3 && p.stride == 1 && (pays || mirrored) ? body(Winograd<Plain>(p)) : body(Direct<kPaired>(p));
  });
}

void convolve(const ConvolutionForward& p) {
  if (p.mirrored && p.out_height < p.height) return convolve_by(Winograd<Pooling>(p), p);
  with_method(p, p.mirrored, [&](const auto& method) { convolve_by(method, p); });
}

void convolve_weight_gradient(const WeightGradient& p) {
  with_method(p, false, [&](const auto& method) { weight_gradient_by(method, p); });
  if (!p.grad_bias) return;
  with_type(p.dtype, p.result, [&](const auto* gradients) {
    add_rows(p.grad_bias, false, gradients, p.batch * p.out_height * p.out_width, p.out_channels);
  });
}

}  // namespace
}  // namespace refseg::cpu
