// The operators without a CUDA kernel as torch sees them, in the manner of common/operators.h.
#pragma once

#include <tuple>

#include "common/operators.h"
#include "cpu/problems.h"

namespace refseg::cpu {

template <class Device>
class CpuOperators : Operators<Device> {
  using Core = Operators<Device>;

  static Tensor attend(Tensor queries, Tensor keys, Tensor values, OptionalTensor word_mask, double scale) {
    const Call call(queries);
    WordAttentionForward p{};
    Core::read(p, call, queries, keys, values, std::nullopt, word_mask, 1, scale);
    Tensor output =
        call.allocate(p.output, typename Core::HeadedSizes(queries, p.query_count, p.value_channels));
    Device::run(p, call);
    return output;
  }

  static std::tuple<Tensor, Tensor, Tensor> attend_backward(Tensor grad_output, Tensor queries, Tensor keys,
                                                            Tensor values, OptionalTensor word_mask,
                                                            double scale) {
    return Core::propagate_backward(grad_output, std::nullopt, queries, keys, values, std::nullopt, word_mask,
                                    1, scale);
  }

  static void read(Mutan& p, const Call& call, const Tensor& vision, const Tensor& language,
                   const Tensor& image_index, double length) {
    STD_TORCH_CHECK(vision.numel() > 0 && language.numel() > 0, "the kernels take no empty tensors");
    p.images = vision.size(0);
    p.pixel_count = vision.size(1);
    p.expressions = language.size(0);
    p.heads = language.size(1);
    p.channels = language.size(2);
    p.vision = call.read(vision, {p.images, p.pixel_count, p.heads * p.channels});
    p.language = call.read(language, {p.expressions, p.heads, p.channels});
    call.check(image_index, {p.expressions}, ScalarType::Long);
    p.image_index = static_cast<const int64_t*>(image_index.const_data_ptr());
    p.index_stride = image_index.stride(0);
    p.length = length;
    for (int64_t expression = 0; expression < p.expressions; ++expression) {
      const int64_t image = p.image_index[expression * p.index_stride];
      STD_TORCH_CHECK(image >= 0 && image < p.images, "image_index holds ", image, " for ", p.images,
                      " images");
    }
  }

  static Tensor mutan(Tensor vision, Tensor language, Tensor image_index, double length) {
    const Call call(vision);
    MutanForward p;
    read(p, call, vision, language, image_index, length);
    Tensor fused = call.allocate(p.fused, {p.expressions, p.pixel_count, p.channels});
    Device::run(p, call);
    return fused;
  }

  static std::tuple<Tensor, Tensor> mutan_backward(Tensor grad_fused, Tensor vision, Tensor language,
                                                   Tensor image_index, double length) {
    const Call call(vision);
    MutanBackward p;
    read(p, call, vision, language, image_index, length);
    p.grad_fused = call.read(grad_fused, {p.expressions, p.pixel_count, p.channels});
    std::tuple results{call.allocate(p.grad_vision, vision.sizes()),
                       call.allocate(p.grad_language, language.sizes())};
    Device::run(p, call);
    return results;
  }

  static void read(ConvLstmCell& p, const Call& call, const Tensor& gates, const Tensor& cell,
                   const Tensor& parameters) {
    STD_TORCH_CHECK(cell.numel() > 0, "the kernels take no empty tensors");
    p.batch = cell.size(0);
    p.pixel_count = cell.size(1);
    p.channels = cell.size(2);
    p.gates = call.read(gates, {p.batch, p.pixel_count, 4 * p.channels});
    p.cell = call.read(cell, {p.batch, p.pixel_count, p.channels});
    p.parameters = call.read_float32(parameters, {1, kCellParameterRows, p.channels});
  }

  static std::tuple<Tensor, Tensor, Tensor> conv_lstm_cell(Tensor gates, Tensor cell, Tensor parameters) {
    const Call call(gates);
    ConvLstmCellForward p;
    read(p, call, gates, cell, parameters);
    std::tuple results{call.allocate(p.hidden, cell.sizes()), call.allocate(p.next_cell, cell.sizes()),
                       call.allocate_floats(p.statistics, {p.batch, 5, 2})};
    Device::run(p, call);
    return results;
  }

  static std::tuple<Tensor, Tensor, Tensor> conv_lstm_cell_backward(OptionalTensor grad_hidden,
                                                                    OptionalTensor grad_next_cell,
                                                                    OptionalTensor, Tensor statistics,
                                                                    Tensor gates, Tensor cell,
                                                                    Tensor parameters) {
    const Call call(gates);
    ConvLstmCellBackward p;
    read(p, call, gates, cell, parameters);
    p.statistics = call.read_floats(statistics, {p.batch, 5, 2});
    p.grad_hidden = call.read(grad_hidden, cell.sizes());
    p.grad_next_cell = call.read(grad_next_cell, cell.sizes());
    std::tuple results{call.allocate(p.grad_gates, gates.sizes()), call.allocate(p.grad_cell, cell.sizes()),
                       call.allocate_float32(p.grad_parameters, parameters.sizes())};
    Device::run(p, call);
    return results;
  }

  static void make_contiguous(std::initializer_list<Tensor*> tensors) {
    for (Tensor* tensor : tensors)
      if (!tensor->is_contiguous()) *tensor = torch::stable::contiguous(*tensor);
  }

  static void read(ChannelNorm& p, const Call& call, Tensor& rows, Tensor& weight, Tensor& bias, double eps,
                   double slope) {
    STD_TORCH_CHECK(rows.dim() == 3 && rows.numel() > 0, "the kernels take no empty tensors");
    make_contiguous({&rows, &weight, &bias});
    p.count = rows.size(0) * rows.size(1);
    p.channels = rows.size(2);
    p.rows = call.read(rows, rows.sizes());
    p.rows.column_stride = 1;  // torch leaves any stride on an axis of one.
    p.weight = call.read_floats(weight, {p.channels});
    p.bias = call.read_floats(bias, {p.channels});
    p.eps = eps;
    p.slope = slope;
  }

  static Tensor frozen_norm(Tensor rows, Tensor mean, Tensor variance, Tensor weight, Tensor bias,
                            OptionalTensor shortcut, double eps, double slope, bool shortcut_last) {
    const Call call(rows);
    FrozenNorm p;
    read(p, call, rows, weight, bias, eps, slope);
    make_contiguous({&mean, &variance, shortcut ? &*shortcut : &rows});
    p.mean = call.read_floats(mean, {p.channels});
    p.variance = call.read_floats(variance, {p.channels});
    p.shortcut = call.read(shortcut, rows.sizes());
    p.shortcut_last = shortcut_last;
    Tensor activated = call.allocate(p.activated, rows.sizes());
    Device::run(p, call);
    return activated;
  }

  static const float* read_readout(const Call& call, Tensor& readout, int64_t channels) {
    make_contiguous({&readout});
    return readout.numel() ? call.read_floats(readout, {channels}) : nullptr;
  }

  static std::tuple<Tensor, Tensor> batch_norm(Tensor rows, Tensor weight, Tensor bias, Tensor readout,
                                               double eps, double slope) {
    const Call call(rows);
    BatchNormForward p;
    read(p, call, rows, weight, bias, eps, slope);
    p.readout = read_readout(call, readout, p.channels);
    std::tuple results{call.allocate(p.activated, {rows.size(0), rows.size(1), p.readout ? 1 : p.channels}),
                       call.allocate_floats(p.statistics, {2, p.channels})};
    Device::run(p, call);
    return results;
  }

  static std::tuple<Tensor, Tensor, Tensor, Tensor> batch_norm_backward(Tensor grad, OptionalTensor,
                                                                        Tensor statistics, Tensor rows,
                                                                        Tensor weight, Tensor bias,
                                                                        Tensor readout, double eps,
                                                                        double slope) {
    const Call call(rows);
    BatchNormBackward p;
    read(p, call, rows, weight, bias, eps, slope);
    make_contiguous({&grad});
    p.readout = read_readout(call, readout, p.channels);
    p.statistics = call.read_floats(statistics, {2, p.channels});
    p.grad_activated = call.read(grad, {rows.size(0), rows.size(1), p.readout ? 1 : p.channels});
    std::tuple results{call.allocate(p.grad_rows, rows.sizes()),
                       call.allocate_floats(p.grad_weight, {p.channels}),
                       call.allocate_floats(p.grad_bias, {p.channels}),
                       call.allocate_floats(p.grad_readout, {readout.numel()})};
    Device::run(p, call);
    return results;
  }

  static Tensor sum_taps(Tensor given) {
    const Tensor taps = torch::stable::contiguous(given);
    const Call call(taps);
    SumTapsForward p{{taps.size(0), taps.size(1), taps.size(2), taps.size(3) / 9, {}, {}}};
    p.taps = call.read(taps, {p.batch, p.height, p.width, 9 * p.channels});
    Tensor pixels = call.allocate(p.pixels, {p.batch, 2 * p.height, 2 * p.width, p.channels});
    if (taps.numel() > 0) Device::run(p, call);
    return pixels;
  }

  static Tensor sum_taps_backward(Tensor given) {
    const Tensor grad = torch::stable::contiguous(given);
    const Call call(grad);
    SumTapsBackward p{{grad.size(0), grad.size(1) / 2, grad.size(2) / 2, grad.size(3), {}, {}}};
    p.pixels = call.read(grad, {p.batch, 2 * p.height, 2 * p.width, p.channels});
    Tensor grad_taps = call.allocate(p.taps, {p.batch, p.height, p.width, 9 * p.channels});
    if (grad.numel() > 0) Device::run(p, call);
    return grad_taps;
  }

  static WeightProducts read_weight(const Call& call, const Tensor& words, const Tensor& weight,
                                    const OptionalTensor& word_mask, bool transposed) {
    STD_TORCH_CHECK(words.numel() > 0 && weight.numel() > 0, "the kernels take no empty tensors");
    WeightProducts p{};
    p.word_count = words.size(1);
    p.rows = weight.size(1);
    p.columns = weight.size(2);
    p.word_mask = call.read_per_word<bool>(word_mask, 1, p.word_count);
    p.weight = call.read(weight, {1, p.rows, p.columns});
    (transposed ? p.by_row : p.by_column) =
        call.read(words, {1, p.word_count, transposed ? p.rows : p.columns});
    return p;
  }

  static Tensor word_linear(Tensor words, Tensor weight, OptionalTensor word_mask, bool transposed) {
    const Call call(words);
    WeightProducts p = read_weight(call, words, weight, word_mask, transposed);
    Tensor result = call.allocate(transposed ? p.collected : p.dotted,
                                  {1, p.word_count, transposed ? p.columns : p.rows});
    Device::run(p, call);
    return result;
  }

  static std::tuple<Tensor, Tensor> word_linear_backward(Tensor grad, Tensor words, Tensor weight,
                                                         OptionalTensor word_mask, bool transposed) {
    const Call call(words);
    WeightProducts p = read_weight(call, words, weight, word_mask, transposed);
    (transposed ? p.by_column : p.by_row) =
        call.read(grad, {1, p.word_count, transposed ? p.columns : p.rows});
    std::tuple results{call.allocate(transposed ? p.dotted : p.collected, words.sizes()),
                       call.allocate(p.spread, weight.sizes())};
    Device::run(p, call);
    return results;
  }

 public:
  static void define(torch::stable::detail::StableLibrary& library) {
    library.def(
        "attend(Tensor queries, Tensor keys, Tensor values, Tensor? word_mask, float scale) -> Tensor");
    library.def(
        "attend_backward(Tensor grad_output, Tensor queries, Tensor keys, Tensor values, Tensor? word_mask, "
        "float scale) -> (Tensor, Tensor, Tensor)");
    library.def(
        "frozen_norm(Tensor rows, Tensor mean, Tensor variance, Tensor weight, Tensor bias, Tensor? shortcut,"
        " float eps, float slope, bool shortcut_last) -> Tensor");
    library.def(
        "batch_norm(Tensor rows, Tensor weight, Tensor bias, Tensor readout, float eps, float slope)"
        " -> (Tensor, Tensor)");
    library.def(
        "batch_norm_backward(Tensor grad, Tensor? grad_statistics, Tensor statistics, Tensor rows,"
        " Tensor weight, Tensor bias, Tensor readout, float eps, float slope)"
        " -> (Tensor, Tensor, Tensor, Tensor)");
    library.def("sum_taps(Tensor taps) -> Tensor");
    library.def("sum_taps_backward(Tensor grad_pixels) -> Tensor");
    library.def("word_linear(Tensor words, Tensor weight, Tensor? word_mask, bool transposed) -> Tensor");
    library.def(
        "word_linear_backward(Tensor grad, Tensor words, Tensor weight, Tensor? word_mask, bool transposed) "
        "-> (Tensor, Tensor)");
    library.def("mutan(Tensor vision, Tensor language, Tensor image_index, float length) -> Tensor");
    library.def(
        "mutan_backward(Tensor grad_fused, Tensor vision, Tensor language, Tensor image_index, float length)"
        " -> (Tensor, Tensor)");
    library.def("conv_lstm_cell(Tensor gates, Tensor cell, Tensor parameters) -> (Tensor, Tensor, Tensor)");
    library.def(
        "conv_lstm_cell_backward(Tensor? grad_hidden, Tensor? grad_next_cell, Tensor? grad_statistics,"
        " Tensor statistics, Tensor gates, Tensor cell, Tensor parameters) -> (Tensor, Tensor, Tensor)");
  }

  static void implement(torch::stable::detail::StableLibrary& library) {
    library.impl("attend", TORCH_BOX(&attend));
    library.impl("attend_backward", TORCH_BOX(&attend_backward));
    library.impl("frozen_norm", TORCH_BOX(&frozen_norm));
    library.impl("batch_norm", TORCH_BOX(&batch_norm));
    library.impl("batch_norm_backward", TORCH_BOX(&batch_norm_backward));
    library.impl("sum_taps", TORCH_BOX(&sum_taps));
    library.impl("sum_taps_backward", TORCH_BOX(&sum_taps_backward));
    library.impl("word_linear", TORCH_BOX(&word_linear));
    library.impl("word_linear_backward", TORCH_BOX(&word_linear_backward));
    library.impl("mutan", TORCH_BOX(&mutan));
    library.impl("mutan_backward", TORCH_BOX(&mutan_backward));
    library.impl("conv_lstm_cell", TORCH_BOX(&conv_lstm_cell));
    library.impl("conv_lstm_cell_backward", TORCH_BOX(&conv_lstm_cell_backward));
  }
};

}  // namespace refseg::cpu
