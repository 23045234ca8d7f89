// Every operator multiplies a few words with a tile of pixels or queries, in one of three ways:
//   dots     table[t][n]  = words[t] · tile[n]
//   collect  words[t]    += Σₙ table[t][n] · tile[n]
//   spread   tile[n]      = Σₜ table[t][n] · words[t]
// Channels lie in the vector lanes, so a short sentence wastes none.
#pragma once

#include "cpu/rows.h"

namespace refseg::cpu {
namespace {

// Rows per tile: at 1000 channels a tile stays in L2 between its products.
constexpr int64_t kTile = 48;

// Blocks whose sums fill three quarters of the registers.
constexpr int kDotWords = kRegisters == 32 ? 6 : 3;
constexpr int kCombineRows = 6, kCombineVectors = kRegisters == 32 ? 4 : 2;

// Rows of a few kilobytes end before the processor's own prefetcher has got going.
INLINE void prefetch(const float* place, int64_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(place) + 4 * ahead), 0, 2);
}

// Calls body.operator()<count>().
template <int Largest, class Body>
INLINE void with_constant(int64_t count, Body body) {
  if constexpr (Largest > 1) {
    if (count < Largest) return with_constant<Largest - 1>(count, body);
  }
  body.template operator()<Largest>();
}

// Calls body.operator()<size>(first) over `count` rows in blocks of even size: 5+5+5+5, not 6+6+6+2.
template <int Largest, class Body>
INLINE void for_blocks(int64_t count, Body body) {
  for (int64_t first = 0, blocks = ceil_div(count, Largest); blocks > 0; --blocks) {
    const int64_t size = static_cast<uint32_t>(count - first + blocks - 1) / static_cast<uint32_t>(blocks);
    with_constant<Largest>(size, [&]<int Size>() INLINE_LAMBDA { body.template operator()<Size>(first); });
    first += size;
  }
}

template <int Words>
void dot_block(Rows words, const float* const (&tile)[4], int64_t ahead, int64_t channels, Rows table) {
  Vec sums[Words][4] = {};
  for_vectors(channels, [&](int64_t c, int n) INLINE_LAMBDA {
    Vec word[Words];
    UNROLL for (int t = 0; t < Words; ++t) word[t] = load(words[t] + c, n);
    UNROLL for (int j = 0; j < 4; ++j) {
      const Vec row = load(tile[j] + c, n);
      prefetch(tile[j] + c, ahead);
      UNROLL for (int t = 0; t < Words; ++t) sums[t][j] += word[t] * row;
    }
  });
  UNROLL for (int t = 0; t < Words; ++t) {
    const Quad four = sum_lanes(sums[t][0], sums[t][1], sums[t][2], sums[t][3]);
    __builtin_memcpy(table[t], &four, sizeof four);
  }
}

// target[i] (+)= Σₖ weights[i·target_step + k·source_step] · source[k]
struct Combination {
  const float* weights;
  int64_t target_step, source_step;
  Rows source;
  int64_t source_rows, channels;
  Rows target;
  bool accumulate;
};

template <int Height, int Width>
INLINE void combine_block(const Combination& p, int64_t first, int64_t column, int last_lanes) {
  const auto lanes = [&](int v) INLINE_LAMBDA { return v == Width - 1 ? last_lanes : kLanes; };
  Vec sums[Height][Width] = {};
  const float* weights = p.weights + first * p.target_step;
  const float* source = p.source.data + column;
  for (int64_t k = 0; k < p.source_rows; ++k, weights += p.source_step, source += p.source.stride) {
    Vec values[Width];
    UNROLL for (int v = 0; v < Width; ++v) values[v] = load(source + v * kLanes, lanes(v));
    UNROLL for (int i = 0; i < Height; ++i) {
      const Vec weight = splat(weights[i * p.target_step]);
      UNROLL for (int v = 0; v < Width; ++v) sums[i][v] += weight * values[v];
    }
  }
  UNROLL for (int i = 0; i < Height; ++i) {
    UNROLL for (int v = 0; v < Width; ++v) {
      float* target = p.target[first + i] + column + v * kLanes;
      prefetch(target, Height * p.target.stride);
      store(target, p.accumulate ? sums[i][v] + load(target, lanes(v)) : sums[i][v], lanes(v));
    }
  }
}

template <int Height>
__attribute__((noinline)) void combine_rows(const Combination p, int64_t first) {
  constexpr int kPanel = kCombineVectors * kLanes;
  int64_t column = 0;
  for (; column + kPanel <= p.channels; column += kPanel)
    combine_block<Height, kCombineVectors>(p, first, column, kLanes);
  if (column == p.channels) return;
  with_constant<kCombineVectors>(ceil_div(p.channels - column, kLanes), [&]<int Width>() INLINE_LAMBDA {
    combine_block<Height, Width>(p, first, column, p.channels - column - (Width - 1) * kLanes);
  });
}

void combine(const Combination& p, int64_t target_rows) {
  for_blocks<kCombineRows>(target_rows,
                           [&]<int Height>(int64_t first) INLINE_LAMBDA { combine_rows<Height>(p, first); });
}

constexpr int64_t kNarrow = 128;

// The table's rows need room for kTile values.
void dots(Rows words, int64_t word_count, Rows tile, int64_t tile_rows, int64_t channels, Rows table) {
  // With few channels for so many words, turning the tile costs less than the horizontal sums would.
  if (channels <= min(kNarrow, 8 * word_count)) {
    alignas(64) float storage[kNarrow * kTile];
    const Rows turned{storage, kTile};
    Matrix::copy_transposed(turned, tile.data, tile.stride, channels, tile_rows);
    return combine({words.data, words.stride, 1, turned, channels, tile_rows, table, false}, word_count);
  }
  for (int64_t n = 0, last = tile_rows - 1; n <= last; n += 4) {
    const float* const rows[4] = {tile[n], tile[min(n + 1, last)], tile[min(n + 2, last)],
                                  tile[min(n + 3, last)]};
    for_blocks<kDotWords>(word_count, [&]<int Words>(int64_t t) INLINE_LAMBDA {
      dot_block<Words>(words.from(t), rows, 4 * tile.stride, channels, {table[t] + n, table.stride});
    });
  }
}

INLINE void collect(Rows table, int64_t word_count, Rows tile, int64_t tile_rows, int64_t channels,
                    Rows words, bool accumulate) {
  combine({table.data, table.stride, 1, tile, tile_rows, channels, words, accumulate}, word_count);
}

INLINE void spread(Rows table, int64_t word_count, Rows words, int64_t tile_rows, int64_t channels,
                   Rows tile) {
  combine({table.data, 1, table.stride, words, word_count, channels, tile, false}, tile_rows);
}

INLINE float dot(const float* a, const float* b, int64_t length) {
  Vec sums[4] = {};
  int64_t c = 0;
  for (; c + 4 * kLanes <= length; c += 4 * kLanes) {
    UNROLL for (int v = 0; v < 4; ++v) sums[v] += load(a + c + v * kLanes) * load(b + c + v * kLanes);
  }
  for_vectors(length - c,
              [&](int64_t i, int n) INLINE_LAMBDA { sums[0] += load(a + c + i, n) * load(b + c + i, n); });
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

INLINE void multiply(float* row, float factor, int64_t length) {
  for_vectors(length, [&](int64_t c, int n) INLINE_LAMBDA { store(row + c, load(row + c, n) * factor, n); });
}

INLINE void add_multiple(float* row, const float* other, float factor, int64_t length) {
  for_vectors(length, [&](int64_t c, int n) INLINE_LAMBDA {
    store(row + c, load(row + c, n) + load(other + c, n) * factor, n);
  });
}

// What divides a row by max(its norm, kSmallestNorm), given the norm's square.
INLINE float inverse_norm(float square) {
  const float norm = __builtin_sqrtf(square);
  return 1 / (norm < kSmallestNorm ? kSmallestNorm : norm);
}

// Turns the gradient of a normalised row into that of the row itself. `result` may be either input.
INLINE void normalize_backward(float* result, const float* gradient, const float* row, int64_t length) {
  const float square = dot(row, row, length), inverse = inverse_norm(square);
  const float along =
      square < kSmallestNorm * kSmallestNorm ? 0 : dot(row, gradient, length) * inverse * inverse;
  for_vectors(length, [&](int64_t c, int n) INLINE_LAMBDA {
    prefetch(gradient + c, 2 * length);
    store(result + c, (load(gradient + c, n) - load(row + c, n) * along) * inverse, n);
  });
}

}  // namespace
}  // namespace refseg::cpu
