// What the operators without a CUDA kernel are given: plain data, as in common/problems.h.
#pragma once

#include "common/problems.h"

namespace refseg::cpu {

struct Mutan {
  int64_t images, expressions, pixel_count, heads, channels;
  Matrices vision, language;
  const int64_t* image_index;
  int64_t index_stride;
  float length;
};
struct MutanForward : Mutan {
  Matrices fused;
};
struct MutanBackward : Mutan {
  Matrices grad_fused;
  Matrices grad_vision, grad_language;
};

// The rows of the float32 `parameters`: five gains, five biases, three peepholes.
constexpr int kCellParameterRows = 13;

struct ConvLstmCell {
  int64_t batch, pixel_count, channels;
  Matrices gates, cell, parameters;
  float* statistics;  // [B,5,2]: each norm's mean and inverse deviation. The backward only reads them.
};
struct ConvLstmCellForward : ConvLstmCell {
  Matrices hidden, next_cell;
};
struct ConvLstmCellBackward : ConvLstmCell {
  Matrices grad_hidden, grad_next_cell;
  Matrices grad_gates, grad_cell, grad_parameters;
};

// `count` contiguous rows, and a float32 value for each channel.
struct ChannelNorm {
  int64_t count, channels;
  Matrices rows;
  const float *weight, *bias;
  float eps, slope;
};
struct FrozenNorm : ChannelNorm {
  const float *mean, *variance;
  Matrices shortcut, activated;
  bool shortcut_last;
};
struct BatchNorm : ChannelNorm {
  const float* readout;  // Or null.
  float* statistics;     // [2,C]: the means and variances. The backward only reads them.
};
struct BatchNormForward : BatchNorm {
  Matrices activated;
};
struct BatchNormBackward : BatchNorm {
  Matrices grad_activated, grad_rows;
  float *grad_weight, *grad_bias, *grad_readout;
};

// Height and width are the input's. In the backward, the two tensors are gradients.
struct SumTaps {
  int64_t batch, height, width, channels;
  Matrices taps, pixels;
};
struct SumTapsForward : SumTaps {};
struct SumTapsBackward : SumTaps {};

// Products of a weight [rows,columns] with the words `by_column` [T,columns] and `by_row` [T,rows]. Those
// results whose data is set are computed.
struct WeightProducts {
  int64_t word_count, rows, columns;
  PerWord<bool> word_mask;
  Matrices weight, by_column, by_row;
  Matrices dotted;     // by_column · weightᵀ
  Matrices collected;  // by_row · weight
  Matrices spread;     // by_rowᵀ · by_column
};

}  // namespace refseg::cpu
