// Batch norm and its activation, over contiguous rows. Each way, one pass takes sums and another writes.
#pragma once

#include "cpu/frozen_norm.h"

namespace refseg::cpu {
namespace {

// Calls body(data, row, c, n, sums) for all rows and channels, and totals the `Count` sums of each channel.
template <int Count, class Body>
void sum_over_rows(const BatchNorm& p, double* totals, Body body) {
  const int64_t C = p.channels;
  const Chunks chunks(1, p.count, 8 * C);
  Buffer<double> buffer(chunks.per_sample * Count * C);
  double* partials = buffer.get();
  __builtin_memset(partials, 0, chunks.per_sample * Count * C * sizeof(double));
  chunks.run([&](int64_t, int64_t chunk, RowSet rows) {
    RowBuffer tile_buffer(Count, C);
    const Rows tile_sums = tile_buffer.get();
    with_type(p.rows.dtype, p.rows.data, [&](const auto* data) INLINE_LAMBDA {
      // float32 would lose digits over all the rows, so it only sums a tile's.
      for_tiles(rows, [&](RowSet tile, bool) {
        fill_zero(tile_sums, Count, round_up(C, kLanes));
        for (int64_t row = tile.first; row < tile.first + tile.count; ++row) {
          for_vectors(C, [&](int64_t c, int n) INLINE_LAMBDA {
            Vec terms[Count] = {};
            body(data, row, c, n, terms);
            UNROLL for (int i = 0; i < Count; ++i) store(tile_sums[i] + c, load(tile_sums[i] + c) + terms[i]);
          });
        }
        for (int i = 0; i < Count; ++i)
          for (int64_t c = 0; c < C; ++c) partials[(chunk * Count + i) * C + c] += tile_sums[i][c];
      });
    });
  });
  for (int64_t at = 0; at < Count * C; ++at) {
    totals[at] = 0;
    for (int64_t chunk = 0; chunk < chunks.per_sample; ++chunk)
      totals[at] += partials[chunk * Count * C + at];
  }
}

// Calls body(data, row) for every row.
template <class Body>
void for_each_row(const BatchNorm& p, Body body) {
  Chunks(1, p.count, 8 * p.channels).run([&](int64_t, int64_t, RowSet rows) {
    with_type(p.rows.dtype, p.rows.data, [&](const auto* data) INLINE_LAMBDA {
      for (int64_t row = rows.first; row < rows.first + rows.count; ++row) body(data, row);
    });
  });
}

// The norm, once its statistics are known.
class Normaliser {
 public:
  explicit Normaliser(const BatchNorm& problem) : p(problem), buffer_(p.channels), inverse(buffer_.get()) {
    for (int64_t c = 0; c < p.channels; ++c)
      inverse[c] = 1 / __builtin_sqrtf(p.statistics[p.channels + c] + p.eps);
  }

  template <class T>
  INLINE Vec standard(const T* data, int64_t row, int64_t c, int n) const {
    return (load(data + row * p.channels + c, n) - load(p.statistics + c, n)) * load(inverse + c, n);
  }
  INLINE Vec normed(Vec standard, int64_t c, int n) const {
    return standard * load(p.weight + c, n) + load(p.bias + c, n);
  }

 private:
  const BatchNorm p;
  Buffer<float> buffer_;

 public:
  float* const inverse;
};

void batch_norm(const BatchNormForward& p) {
  const int64_t C = p.channels;
  Buffer<double> buffer(2 * C);
  double* totals = buffer.get();
  // Counted from the first row, so that a large mean does not cancel.
  sum_over_rows<2>(p, totals, [C](const auto* data, int64_t row, int64_t c, int n, Vec* terms) INLINE_LAMBDA {
    terms[0] = load(data + row * C + c, n) - load(data + c, n);
    terms[1] = terms[0] * terms[0];
  });
  Matrix(p.rows, 0, C).copy_to({p.statistics, C}, {0, 1});
  for (int64_t c = 0; c < C; ++c) {
    const double mean = totals[c] / p.count;
    p.statistics[c] += mean;
    p.statistics[C + c] = max(0.0, totals[C + c] / p.count - mean * mean);
  }

  const Normaliser norm(p);
  for_each_row(p, [&]<class T>(const T* data, int64_t row) INLINE_LAMBDA {
    T* result = static_cast<T*>(p.activated.data);
    const float *readout = p.readout, slope = p.slope;
    Vec sum{};
    for_vectors(C, [&](int64_t c, int n) INLINE_LAMBDA {
      const Vec activated = leaky(norm.normed(norm.standard(data, row, c, n), c, n), slope);
      if (readout) {
        sum += activated * load(readout + c, n);
      } else {
        store(result + row * C + c, activated, n);
      }
    });
    if (readout) store(result + row, splat(sum_lanes(sum)), 1);
  });
}

void batch_norm_backward(const BatchNormBackward& p) {
  const int64_t C = p.channels;
  const Normaliser norm(p);
  // A value's terms in the gradients of the bias, the weight and the readout. It returns x̂.
  const auto terms_of = [&norm, p, C]<class T>(const T* data, int64_t row, int64_t c, int n,
                                               Vec* terms) INLINE_LAMBDA {
    const T* grad = static_cast<const T*>(p.grad_activated.data);
    const Vec standard = norm.standard(data, row, c, n), normed = norm.normed(standard, c, n);
    const Vec given = p.readout ? splat(load(grad + row, 1)[0]) : load(grad + row * C + c, n);
    const Vec gradient = p.readout ? given * load(p.readout + c, n) : given;
    terms[0] = normed > 0 ? gradient : gradient * p.slope;
    terms[1] = terms[0] * standard;
    terms[2] = given * leaky(normed, p.slope);
    return standard;
  };
  Buffer<double> buffer(3 * C);
  double* totals = buffer.get();
  sum_over_rows<3>(p, totals, terms_of);
  for (int64_t c = 0; c < C; ++c) {
    p.grad_bias[c] = totals[c];
    p.grad_weight[c] = totals[C + c];
    if (p.readout) p.grad_readout[c] = totals[2 * C + c];
  }

  const float share = 1.0 / p.count;
  for_each_row(p, [&]<class T>(const T* data, int64_t row) INLINE_LAMBDA {
    T* result = static_cast<T*>(p.grad_rows.data) + row * C;
    for_vectors(C, [&](int64_t c, int n) INLINE_LAMBDA {
      Vec terms[3];
      const Vec standard = terms_of(data, row, c, n, terms);
      const Vec centred =
          terms[0] - (load(p.grad_bias + c, n) + standard * load(p.grad_weight + c, n)) * share;
      store(result + c, centred * load(norm.inverse + c, n) * load(p.weight + c, n), n);
    });
  });
}

}  // namespace
}  // namespace refseg::cpu
