// The gradients of a convolution's weight and bias: sums over every tile.
#pragma once

#include "cpu/convolution/operands.h"

namespace refseg::cpu {
namespace {

// Makes each two rows one row of pairs, in place.
INLINE void pair_rows(Packed matrix, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; row += 2) {
    for (int64_t c = 0; c < columns; c += kLanes) {
      const Vec second = row + 1 < rows ? load(matrix.at(0, row + 1) + c) : Vec{};
      store(matrix.at(0, row / 2) + c, round_to_pairs(load(matrix.at(0, row) + c), second));
    }
  }
}

// A task's work: some tiles' share of one block of the gradient.
template <class Method>
void sum_block(const Method& method, float* grad_weight, RowSet tiles, RowSet outputs, RowSet channels) {
  constexpr int64_t P = Method::kProducts, kStep = Method::kPaired ? 256 : 128;
  const int64_t step = ceil_div(tiles.count, ceil_div(tiles.count, kStep)),
                panels = ceil_div(channels.count, kPanel);
  const int64_t gradient_row = odd_lines(outputs.count), gradient_floats = odd_lines(step * gradient_row);
  const int64_t input_floats = odd_lines(step * kPanel + kLanes),
                sum_floats = odd_lines(outputs.count * kPanel);
  float* memory = thread_scratch(P * (gradient_floats + panels * (input_floats + sum_floats)));
  const Packed gradients{memory, gradient_floats, gradient_row},
      inputs{gradients.at(P), input_floats, kPanel};
  const Packed sums{inputs.at(panels * P), sum_floats, kPanel};
  const auto panel = [&](int64_t k) {
    return channels.slice(k * kPanel, min(kPanel, channels.count - k * kPanel));
  };

  Upcoming nothing;
  for (int64_t first = 0; first < tiles.count; first += step) {
    const RowSet some = tiles.slice(first, min(step, tiles.count - first));
    method.pack_gradients(some, outputs, gradients);
    // A few tiles at a time, so that a pixel's channels are read together.
    for (int64_t t = 0; t < some.count; t += 4) {
      for (int64_t k = 0; k < panels; ++k) {
        method.template pack_inputs<false>(some.slice(t, min<int64_t>(4, some.count - t)), panel(k),
                                           inputs.from(k * P, t));
      }
    }
    if constexpr (Method::kPaired) {
      pair_rows(gradients, some.count, outputs.count);
      for (int64_t k = 0; k < panels; ++k) pair_rows(inputs.from(k), some.count, panel(k).count);
    }
    const int64_t cells = Method::kPaired ? ceil_div(some.count, 2) : some.count;
    for (int64_t product = 0; product < P; ++product) {
      for (int64_t k = 0; k < panels; ++k) {
        multiply_panel<Method::kPaired>(
            {outputs.count, panel(k).count, cells, gradients.at(product), 1, gradient_row,
             inputs.at(k * P + product), sums.at(k * P + product), first > 0},
            nothing);
      }
    }
  }
  for (int64_t o = 0; o < outputs.count; o += 4) {
    for (int64_t k = 0; k < panels; ++k) {
      method.unpack_weights(grad_weight, outputs.slice(o, min<int64_t>(4, outputs.count - o)), panel(k),
                            sums.from(k * P, o));
    }
  }
}

// total [columns] = or += the rows of a contiguous matrix. Partial sums keep the rounding small.
template <class T>
void add_rows(float* total, bool adds, const T* matrix, int64_t rows, int64_t columns) {
  const int64_t threads = threads_for(8 * rows * columns), parts = min(threads, ceil_div(columns, 64));
  for_tasks(parts, threads, [&](int64_t part) {
    const RowSet own = share(columns, 64, parts, part);
    for (int64_t first = 0; first < rows; first += 16) {
      for_vectors(own.count, [&](int64_t c, int n) INLINE_LAMBDA {
        Vec sum{};
        for (int64_t row = first; row < min(first + 16, rows); ++row)
          sum += load(matrix + row * columns + own.first + c, n);
        store(total + own.first + c, adds || first ? sum + load(total + own.first + c, n) : sum, n);
      });
    }
  });
}

template <class Method>
void weight_gradient_by(const Method& method, const WeightGradient& p) {
  const int64_t tiles = method.tiles(), depth = method.depth(), width = p.out_channels;
  const int64_t threads = threads_for(Method::kProducts * (tiles + kPanelRows) * depth * width);
  const int64_t across = ceil_div(depth, Method::kBlocking.side),
                least_down = ceil_div(width, Method::kBlocking.side);
  // A layer with too few blocks for the threads shares out its tiles too, and adds the shares in order.
  const int64_t parts = max<int64_t>(1, min(threads / (across * least_down), tiles / 64));
  const int64_t down =
      min(ceil_div(width, kPanelRows), round_up(parts * across * least_down, threads) / (parts * across));
  const int64_t size = width * p.size * p.size * p.in_channels;
  Buffer<float> buffer((parts - 1) * size);
  float* shares = parts > 1 ? buffer.get() : nullptr;
  for_tasks(parts * across * down, threads, [&](int64_t task) {
    const int64_t part = task / (across * down);
    sum_block(method, part ? shares + (part - 1) * size : p.grad_weight, share(tiles, 1, parts, part),
              share(width, kPanelRows, down, task % down),
              share(depth, kPanel, across, task / down % across));
  });
  if (parts > 1) add_rows(p.grad_weight, true, shares, parts - 1, size);
}

}  // namespace
}  // namespace refseg::cpu
