// A convolution's forward, and so its image's gradient. Weights are packed as they are needed, and not kept.
#pragma once

#include "cpu/convolution/operands.h"

namespace refseg::cpu {
namespace {

// What a task holds of packed inputs and sums: 8 MB.
constexpr int64_t kTaskFloats = 1 << 21;

// The weights of the panel of outputs from `first` on.
INLINE Upcoming weights_of(const ConvolutionForward& p, int64_t first, int64_t end, int64_t fetches) {
  const int64_t outputs = min(kPanel, end - first), inputs = p.size * p.size * p.in_channels;
  if (outputs <= 0) return {};
  if (p.mirrored) return {p.weight + first, inputs, outputs, p.out_channels, fetches};
  return {p.weight + first * inputs, 1, outputs * inputs, 0, fetches};
}

// kLanes outputs by twice as many inputs. Rounding them to pairs first halves the transposing.
INLINE void pack_pairs(const float* weight, int64_t stride, Packed out) {
  Vec square[kLanes];
  UNROLL for (int row = 0; row < kLanes; ++row) square[row] =
      round_neighbours(load(weight + row * stride), load(weight + row * stride + kLanes));
  transpose(square);
  UNROLL for (int row = 0; row < kLanes; ++row) store(out.at(0, row), square[row]);
}

// A task's work: it packs its tiles once, and then passes through the weights a panel of outputs at a time.
template <class Method>
void convolve_block(const Method& method, const ConvolutionForward& p, RowSet tiles, RowSet outputs) {
  constexpr int64_t P = Method::kProducts, kSquares = Method::kWeightSquares,
                    kPerCell = Method::kPaired ? 2 : 1;
  const int64_t depth = method.depth(),
                step = largest_share(depth, 16, ceil_div(depth, Method::kBlocking.depth));
  const int64_t passes = ceil_div(depth, step), cells = step / kPerCell;
  const float* in_place = passes == 1 ? method.rows_in_place() : nullptr;

  const int64_t weight_floats = odd_lines(cells * kPanel), sum_floats = odd_lines(tiles.count * kPanel);
  const int64_t input_floats = in_place ? 0 : odd_lines(tiles.count * cells + kLanes);
  float* memory = thread_scratch(P * (weight_floats + sum_floats + passes * input_floats));
  const Packed weights{memory, weight_floats, kPanel}, sums{weights.at(P), sum_floats, kPanel};
  const Packed inputs{sums.at(P), input_floats, cells};
  const auto pass_inputs = [&](int64_t pass) { return RowSet{pass * step, min(step, depth - pass * step)}; };
  const int64_t end = outputs.first + outputs.count;

  // A panel fetches the next one's weights before each square that it packs, and each few rows of a product.
  const int64_t fetches =
      kSquares * kPanelVectors * ceil_div(depth, kLanes) + passes * P * ceil_div(tiles.count, kPanelRows);

  weights_of(p, outputs.first, end, 1).fetch_some();
  for (int64_t pass = 0; pass < passes && !in_place; ++pass) {
    method.template pack_inputs<Method::kPaired>(tiles, pass_inputs(pass), inputs.from(pass * P));
  }
  for (int64_t first = outputs.first; first < end; first += kPanel) {
    const int64_t columns = min(kPanel, p.out_channels - first);
    Upcoming upcoming = weights_of(p, first + kPanel, end, fetches);
    if (Method::kPaired)
      upcoming.leave_to_products(ceil_div(tiles.count, kPanelRows) * ceil_div(depth, 2), fetches);
    for (int64_t pass = 0; pass < passes; ++pass) {
      const RowSet range = pass_inputs(pass);
      for (int64_t o = 0; o < columns; o += kLanes) {
        int64_t i = 0;
        if constexpr (Method::kPaired) {
          // With few rows, as in a text encoder, packing is a third of the time.
          for (; !p.mirrored && o + kLanes <= columns && i + 2 * kLanes <= range.count; i += 2 * kLanes) {
            upcoming.fetch_some();
            upcoming.fetch_some();
            pack_pairs(p.weight + (first + o) * depth + range.first + i, depth, weights.from(0, i / 2, o));
          }
        }
        for (; i < range.count; i += kLanes) {
          Vec squares[kSquares][kLanes];
          for (int s = 0; s < kSquares; ++s) {
            upcoming.fetch_some();
            method.weight_square(p, s, range.first + i, first + o).read(squares[s]);
          }
          method.pack_weights(squares, weights.from(0, i / kPerCell, o));
        }
      }
      const int64_t count = ceil_div(range.count, kPerCell);
      for (int64_t product = 0; product < P; ++product) {
        const float* left = in_place ? in_place + tiles.first * count : inputs.at(pass * P + product);
        multiply_panel<Method::kPaired>({tiles.count, columns, count, left, in_place ? count : cells, 1,
                                         weights.at(product), sums.at(product), pass > 0},
                                        upcoming);
      }
    }
    method.unpack_results(p, tiles, {first, columns}, sums);
  }
}

template <class Method>
void convolve_by(const Method& method, const ConvolutionForward& p) {
  constexpr int64_t P = Method::kProducts;
  const int64_t tiles = method.tiles(), depth = method.depth(), width = p.out_channels;
  const int64_t threads = threads_for(P * (tiles + kPanelRows) * depth * width);
  // Many tiles to a task repay the packing of the weights. Few weights are cheap to pack again.
  const int64_t fitting = max<int64_t>(24, kTaskFloats / (P * (depth + kPanel)));
  const int64_t groups = ceil_div(tiles, min<int64_t>(fitting, P * depth * width <= 1 << 17 ? 192 : 1024));

  // Of the ways to cut tiles and outputs so that every thread has as much, the one that packs least again.
  constexpr int64_t kPackingCost = 12;
  int64_t tile_parts = 1, output_parts = 1, least = INT64_MAX;
  for (int64_t across = 1; across <= min(threads, ceil_div(width, kPanel)); ++across) {
    const int64_t down = min(ceil_div(tiles, kPanelRows), round_up(groups * across, threads) / across);
    const int64_t cost = ceil_div(down * across, threads) *
                         (largest_share(tiles, kPanelRows, down) + kPackingCost) *
                         (largest_share(width, kPanel, across) + kPackingCost);
    if (cost < least) least = cost, tile_parts = down, output_parts = across;
  }
  for_tasks(tile_parts * output_parts, threads, [&](int64_t task) {
    convolve_block(method, p, share(tiles, kPanelRows, tile_parts, task / output_parts),
                   share(width, kPanel, output_parts, task % output_parts));
  });
}

}  // namespace
}  // namespace refseg::cpu
