// What the CPU-only helper operators are given: plain data, as in problems.h.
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
};
struct ConvLstmCellForward : ConvLstmCell {
  Matrices hidden, next_cell;
};
struct ConvLstmCellBackward : ConvLstmCell {
  Matrices grad_hidden, grad_next_cell;
  Matrices grad_gates, grad_cell, grad_parameters;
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
