// The convolutions as torch sees them, in the manner of common/operators.h.
#pragma once

#include <cmath>
#include <tuple>
#include <vector>

#include "common/tensors.h"
#include "cpu/convolution/problems.h"

namespace refseg::cpu {

template <class Device>
class ConvolutionOperators {
  static Tensor& contiguous(Tensor& tensor) {
    if (!tensor.is_contiguous()) tensor = torch::stable::contiguous(tensor);
    return tensor;
  }

  static Convolution read(const Call& call, Tensor& pixels, const Tensor& weight, int64_t stride,
                          int64_t dilation, bool upsample = false) {
    STD_TORCH_CHECK(pixels.dim() == 4 && weight.dim() == 4 && pixels.numel() > 0 && weight.numel() > 0,
                    "the kernels take no empty tensors");
    STD_TORCH_CHECK(weight.size(1) % 2 == 1 && stride > 0 && dilation > 0, "no such convolution");
    STD_TORCH_CHECK(!upsample || (weight.size(1) == 3 && stride == 1 && dilation == 1),
                    "no such convolution");
    const Matrices image = call.read(contiguous(pixels), pixels.sizes());
    const int64_t height = pixels.size(1), width = pixels.size(2);
    return {pixels.size(0),
            height,
            width,
            pixels.size(3),
            weight.size(0),
            weight.size(1),
            stride,
            dilation,
            upsample ? 2 * height : (height - 1) / stride + 1,
            upsample ? 2 * width : (width - 1) / stride + 1,
            image.dtype,
            image.data,
            nullptr};
  }

  static const float* read_weight(const Call& call, Tensor& weight, const Convolution& p) {
    return call.read_floats(contiguous(weight), {p.out_channels, p.size, p.size, p.in_channels});
  }

  static void* read_like_result(const Call& call, Tensor& tensor, const Convolution& p) {
    return call.read(contiguous(tensor), {p.batch, p.out_height, p.out_width, p.out_channels}).data;
  }

  static Tensor run(const Call& call, ConvolutionForward& p) {
    Matrices view;
    Tensor result = call.allocate(view, {p.batch, p.out_height, p.out_width, p.out_channels});
    p.result = view.data;
    Device::run(p, call);
    return result;
  }

  static Tensor convolve(Tensor pixels, Tensor weight, Tensor bias, int64_t stride, int64_t dilation,
                         bool upsample, bool) {
    const Call call(pixels);
    ConvolutionForward p{read(call, pixels, weight, stride, dilation, upsample), nullptr};
    p.weight = read_weight(call, weight, p);
    if (bias.numel()) p.shifts = call.read_floats(contiguous(bias), {p.out_channels});
    return run(call, p);
  }

  static std::tuple<Tensor, Tensor, Tensor> convolve_backward(Tensor grad, Tensor pixels, Tensor weight,
                                                              Tensor bias, int64_t stride, int64_t dilation,
                                                              bool upsample, bool pixels_need_grad) {
    const Call call(pixels);
    WeightGradient p{read(call, pixels, weight, stride, dilation, upsample), nullptr, nullptr};
    const float* weights = read_weight(call, weight, p);
    p.result = read_like_result(call, grad, p);
    Tensor grad_weight = call.allocate_floats(p.grad_weight, weight.sizes());
    Tensor grad_bias = call.allocate_floats(p.grad_bias, {bias.numel() ? p.out_channels : 0});
    if (!bias.numel()) p.grad_bias = nullptr;
    Device::run(p, call);
    Matrices unread;
    if (!pixels_need_grad) return {call.allocate(unread, pixels.sizes()), grad_weight, grad_bias};

    STD_TORCH_CHECK(stride == 1 && p.size <= 3, "the pixels have a gradient for sizes 1 and 3 at stride 1");
    ConvolutionForward back{p, weights, true};
    std::swap(back.in_channels, back.out_channels);
    std::swap(back.height, back.out_height);
    std::swap(back.width, back.out_width);
    back.image = p.result;
    return {run(call, back), grad_weight, grad_bias};
  }

  static Tensor frozen_convolve(Tensor pixels, Tensor weight, Tensor mean, Tensor variance, Tensor gain,
                                Tensor bias, OptionalTensor shortcut, int64_t stride, int64_t dilation,
                                double eps, double slope, bool shortcut_last) {
    const Call call(pixels);
    ConvolutionForward p{read(call, pixels, weight, stride, dilation), nullptr};
    const int64_t C = p.out_channels;
    const auto vector = [&](Tensor& tensor) { return call.read_floats(contiguous(tensor), {C}); };
    const float *means = vector(mean), *variances = vector(variance), *gains = vector(gain),
                *biases = vector(bias);
    std::vector<float> scales(C), shifts(C);
    for (int64_t c = 0; c < C; ++c) {
      scales[c] = gains[c] / std::sqrt(variances[c] + static_cast<float>(eps));
      shifts[c] = biases[c] - means[c] * scales[c];
    }
    p.weight = read_weight(call, weight, p);
    p.scales = scales.data();
    p.shifts = shifts.data();
    if (shortcut) p.shortcut = read_like_result(call, *shortcut, p);
    p.shortcut_last = shortcut_last;
    p.slope = slope;
    return run(call, p);
  }

 public:
  static void define(torch::stable::detail::StableLibrary& library) {
    library.def(
        "convolve(Tensor pixels, Tensor weight, Tensor bias, int stride, int dilation, bool upsample,"
        " bool pixels_need_grad) -> Tensor");
    library.def(
        "convolve_backward(Tensor grad, Tensor pixels, Tensor weight, Tensor bias, int stride, int dilation,"
        " bool upsample, bool pixels_need_grad) -> (Tensor, Tensor, Tensor)");
    library.def(
        "frozen_convolve(Tensor pixels, Tensor weight, Tensor mean, Tensor variance, Tensor gain,"
        " Tensor bias, Tensor? shortcut, int stride, int dilation, float eps, float slope,"
        " bool shortcut_last) -> Tensor");
  }

  static void implement(torch::stable::detail::StableLibrary& library) {
    library.impl("convolve", TORCH_BOX(&convolve));
    library.impl("convolve_backward", TORCH_BOX(&convolve_backward));
    library.impl("frozen_convolve", TORCH_BOX(&frozen_convolve));
  }
};

}  // namespace refseg::cpu
