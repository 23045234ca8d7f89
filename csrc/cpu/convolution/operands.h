// What the methods of convolution share.
//
// A method turns a convolution into kProducts independent matrix products, [tiles,depth]·[depth,outputs].
// It says how to pack the two factors, and how to unpack the sums. forward.h and weight_gradient.h do the
// rest.
#pragma once

#include "cpu/convolution/panels.h"
#include "cpu/convolution/problems.h"
#include "cpu/frozen_norm.h"

#define NO_UNROLL _Pragma("GCC unroll 1")

namespace refseg::cpu {
namespace {

// How large a method's pieces of work are.
struct Blocking {
  int64_t depth;  // Of one pass of the forward. At most kLongestRun.
  int64_t side;   // Of a task's block of the weight gradient. At most kLongestRun.
};

constexpr int64_t kLongestRun = 1024;
// What a pixel outside the image holds.
template <class T>
constexpr T kZeros[kLongestRun]{};

// A matrix for each of a method's products.
struct Packed {
  float* data;
  int64_t product_stride, row_stride;
  INLINE float* at(int64_t product, int64_t row = 0) const {
    return data + product * product_stride + row * row_stride;
  }
  INLINE Packed from(int64_t product, int64_t row = 0, int64_t column = 0) const {
    return {at(product, row) + column, product_stride, row_stride};
  }
};

// An odd number of cache lines, so that values at this distance do not compete for one set of the cache.
INLINE int64_t odd_lines(int64_t floats) { return (ceil_div(floats, 16) | 1) * 16; }

// Part `index` of `parts`, of a length that is cut at multiples of `step`.
INLINE RowSet share(int64_t length, int64_t step, int64_t parts, int64_t index) {
  const int64_t steps = ceil_div(length, step), first = steps * index / parts * step;
  return {first, min(length, steps * (index + 1) / parts * step) - first};
}
INLINE int64_t largest_share(int64_t length, int64_t step, int64_t parts) {
  return ceil_div(ceil_div(length, step), parts) * step;
}

INLINE int64_t threads_for(int64_t multiplications) {
  return multiplications < 5 * kWorthThreads ? 1 : thread_count();
}

template <class Body>
void for_tasks(int64_t count, int64_t threads, const Body& body) {
  run_tasks(
      count, threads > 1,
      [](const void* context, int64_t task) { (*static_cast<const Body*>(context))(task); }, &body);
}

// kLanes inputs by kLanes outputs of a matrix of weights.
class WeightSquare {
 public:
  struct Axis {
    int64_t first, end;
  };

  INLINE WeightSquare(const float* matrix, int64_t stride, bool outputs_adjacent, Axis inputs, Axis outputs)
      : stride_(stride), outputs_adjacent_(outputs_adjacent) {
    const Axis rows = outputs_adjacent ? inputs : outputs, columns = outputs_adjacent ? outputs : inputs;
    data_ = matrix + rows.first * stride + columns.first;
    rows_ = min<int64_t>(kLanes, rows.end - rows.first);
    columns_ = min<int64_t>(kLanes, columns.end - columns.first);
  }

  // A vector of outputs for each input. What lies outside the matrix is zero.
  __attribute__((noinline)) void read(Vec (&square)[kLanes]) const {
    if (rows_ == kLanes && columns_ == kLanes) {
      UNROLL for (int row = 0; row < kLanes; ++row) square[row] = load(data_ + row * stride_);
    } else {
      for (int row = 0; row < kLanes; ++row)
        square[row] = row < rows_ ? load(data_ + row * stride_, columns_) : Vec{};
    }
    if (!outputs_adjacent_) transpose(square);
  }

 private:
  const float* data_;
  int64_t stride_;
  bool outputs_adjacent_;
  int rows_, columns_;
};

// What follows the sums of `count` channels from `channel` on.
template <class T>
class Finisher {
 public:
  INLINE Finisher(const ConvolutionForward& p, int64_t channel, int count)
      : scale_(p.scales ? load(p.scales + channel, count) : splat(1)),
        shift_(p.shifts ? load(p.shifts + channel, count) : Vec{}),
        slope_(p.slope),
        shortcut_last_(p.shortcut_last),
        shortcut_(p.shortcut ? static_cast<const T*>(p.shortcut) + channel : nullptr),
        result_(static_cast<T*>(p.result) + channel),
        channels_(p.out_channels),
        count_(count) {}

  INLINE void write(int64_t pixel, Vec sums) const {
    Vec value = sums * scale_ + shift_;
    if (shortcut_) {
      const Vec added = load(shortcut_ + pixel * channels_, count_);
      value = shortcut_last_ ? leaky(value, slope_) + added : leaky(value + added, slope_);
    } else {
      value = leaky(value, slope_);
    }
    store(result_ + pixel * channels_, value, count_);
  }

 private:
  Vec scale_, shift_;
  float slope_;
  bool shortcut_last_;
  const T* shortcut_;
  T* result_;
  int64_t channels_;
  int count_;
};

}  // namespace
}  // namespace refseg::cpu
