// Every operator multiplies a few words with a tile of pixels or queries, in one of three ways:
//   dots     table[t][n]  = words[t] · tile[n]
//   collect  words[t]    += Σₙ table[t][n] · tile[n]
//   spread   tile[n]      = Σₜ table[t][n] · words[t]
// Channels lie in the vector lanes, so a short sentence wastes none. Words and tiles are of one element type.
// Tables and sums are float32, and a table is rounded to that type as it enters a product.
#pragma once

#include <type_traits>

#include "cpu/lanes.h"
#include "cpu/rows.h"

namespace refseg::cpu {
namespace {

// Rows per tile: at 1000 channels a tile stays in L2 between its products.
constexpr int64_t kTile = 48;

// Blocks whose sums fill three quarters of the registers.
constexpr int kDotWords = kRegisters == 32 ? 6 : 3;
constexpr int kCombineRows = 6, kCombineVectors = kRegisters == 32 ? 4 : 2;

// Rows of a few kilobytes end before the processor's own prefetcher has got going.
template <class E>
INLINE void prefetch(const E* place, int64_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(place) + sizeof(E) * ahead), 0,
                     2);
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

// Shares the next tile between `dots` and the product after it. `dots` is the busier with loads, and takes
// its half only for a sentence so short that memory sets the pace.
struct NextTile {
  NextTile(Ahead all, int64_t word_count)
      : early(word_count <= kCombineRows ? all.part(0, 2) : Ahead{}),
        late(word_count <= kCombineRows ? all.part(1, 2) : all) {}
  Ahead early, late;
};

// Fetches an `Ahead` evenly over a product's steps, so that memory and arithmetic work at the same time.
class Fetcher {
 public:
  Fetcher(Ahead ahead, int64_t steps) {
    next_ = ahead.bytes ? ahead.start : reinterpret_cast<uintptr_t>(this);
    pace_ = ceil_div(ahead.bytes, max<int64_t>(steps, 1) * kLines);
  }
  INLINE void step() {
    UNROLL for (int line = 0; line < kLines; ++line, next_ += pace_) {
      __builtin_prefetch(reinterpret_cast<const void*>(next_), 0, 2);
    }
  }

 private:
  static constexpr int kLines = kLanes == 16 ? 2 : 1;
  uintptr_t next_, pace_;
};

template <int Words, class E>
INLINE void dot_block(RowsOf<E> words, const E* const (&tile)[4], int64_t channels, Rows table,
                      Fetcher& fetcher) {
  constexpr int kStep = kLanes * kPerLane<E>;
  Vec sums[Words][4] = {};
  const auto step = [&](int64_t c, int n) INLINE_LAMBDA {
    Vec word[Words];
    UNROLL for (int t = 0; t < Words; ++t) word[t] = load_lanes(words[t] + c, n);
    UNROLL for (int j = 0; j < 4; ++j) {
      const Vec row = load_lanes(tile[j] + c, n);
      UNROLL for (int t = 0; t < Words; ++t) sums[t][j] = multiply_add(words.data, sums[t][j], word[t], row);
    }
    fetcher.step();
  };
  int64_t c = 0;
  for (; c + kStep <= channels; c += kStep) step(c, kStep);
  if (c < channels) step(c, channels - c);
  UNROLL for (int t = 0; t < Words; ++t) {
    const Quad four = sum_lanes(sums[t][0], sums[t][1], sums[t][2], sums[t][3]);
    __builtin_memcpy(table[t], &four, sizeof four);
  }
}

// target[i] (+)= Σₖ weights[i·target_step + k·source_step] · source[k]
// Unless the source is float32, a weight is a `Pair`. It then goes with a row of pairs, or two of bfloat16.
template <class Source, class Target>
struct Combination {
  const float* weights;
  int64_t target_step, source_step;
  RowsOf<Source> source;
  int64_t source_rows, channels;
  RowsOf<Target> target;
  bool accumulate;
};

// A block of `Height` rows and `Width` loads from each source row, of which the last has `last_count` values.
template <int Height, int Width, class Source, class Target>
INLINE void combine_block(const Combination<Source, Target>& p, int64_t first, int64_t column, int last_count,
                          Fetcher& fetcher) {
  constexpr int kDepth = kPerLane<Source>, kLoad = kDepth * kLanes;
  const auto count = [&](int v) INLINE_LAMBDA { return v == Width - 1 ? last_count : kLoad; };
  Vec sums[Height][Width * kDepth] = {};
  const float* weights = p.weights + first * p.target_step;
  const Source* source = p.source.data + column;
  const auto step = [&]([[maybe_unused]] bool whole) INLINE_LAMBDA {
    Vec values[Width * kDepth];
    UNROLL for (int v = 0; v < Width; ++v) {
      const Source* place = source + v * kLoad;
      values[v * kDepth] = load_lanes(place, count(v));
      if constexpr (kDepth == 2) {
        zip(values[2 * v], whole ? load_lanes(place + p.source.stride, count(v)) : Vec{}, values + 2 * v);
      }
    }
    UNROLL for (int i = 0; i < Height; ++i) {
      const Vec weight = broadcast(weights + i * p.target_step);
      UNROLL for (int v = 0; v < Width * kDepth; ++v) sums[i][v] =
          multiply_add(source, sums[i][v], weight, values[v]);
    }
    fetcher.step();
    weights += p.source_step;
    source += kDepth * p.source.stride;
  };
  for (int64_t k = p.source_rows / kDepth; k > 0; --k) step(true);
  if (p.source_rows % kDepth) step(false);

  Target* row = p.target[first] + column;
  UNROLL for (int i = 0; i < Height; ++i, row += p.target.stride) {
    asm("" : "+r"(row));  // Or gcc keeps an address for every vector, on the stack.
    UNROLL for (int v = 0; v < Width; ++v) {
      auto* const results = sums[i] + v * kDepth;
      if constexpr (kDepth == 2) unzip(results);
      if constexpr (kPerLane<Target> == 2) {
        prefetch(row + v * kLoad, Height * p.target.stride);
        store_lanes(row + v * kLoad, results, count(v));
      } else {
        UNROLL for (int half = 0; half < kDepth; ++half) {
          float* const target = row + v * kLoad + half * kLanes;
          const int n = kDepth == 1 ? count(v) : max(0, min(kLanes, count(v) - half * kLanes));
          prefetch(target, Height * p.target.stride);
          store(target, p.accumulate ? results[half] + load(target, n) : results[half], n);
        }
      }
    }
  }
}

template <int Height, class Source, class Target>
__attribute__((noinline)) Fetcher combine_rows(const Combination<Source, Target> p, int64_t first,
                                               Fetcher fetcher) {
  constexpr int kPanel = kCombineVectors * kLanes, kLoad = kPerLane<Source> * kLanes;
  int64_t column = 0;
  for (; column + kPanel <= p.channels; column += kPanel)
    combine_block<Height, kPanel / kLoad>(p, first, column, kLoad, fetcher);
  if (column == p.channels) return fetcher;
  with_constant<kPanel / kLoad>(ceil_div(p.channels - column, kLoad), [&]<int Width>() INLINE_LAMBDA {
    combine_block<Height, Width>(p, first, column, p.channels - column - (Width - 1) * kLoad, fetcher);
  });
  return fetcher;
}

template <class Source = float, class Target = float>
void combine(const Combination<Source, Target>& p, int64_t target_rows, Ahead ahead = {}) {
  Fetcher fetcher(ahead, ceil_div(target_rows, kCombineRows) *
                             ceil_div(p.channels, kCombineVectors * kLanes) *
                             ceil_div(p.source_rows, kPerLane<Source>));
  for_blocks<kCombineRows>(target_rows, [&]<int Height>(int64_t first) INLINE_LAMBDA {
    fetcher = combine_rows<Height>(p, first, fetcher);
  });
}

// The most lanes in a row for which `dots` may turn the tile.
constexpr int64_t kNarrow = 64;

// The table's rows need room for kTile values.
template <class E>
void dots(RowsOf<E> words, int64_t word_count, RowsOf<E> tile, int64_t tile_rows, int64_t channels,
          Rows table, Ahead ahead = {}) {
  constexpr int kDepth = kPerLane<E>;
  // With few channels for so many words, turning the tile costs less than the horizontal sums would.
  if (channels / kDepth <= min(kNarrow, 2 * word_count) &&
      (channels | words.stride | tile.stride) % kDepth == 0) {
    using Lane = std::conditional_t<kDepth == 2, Pair, float>;
    alignas(64) float turned[kNarrow * kTile];
    Matrix::copy_transposed({turned, kTile}, reinterpret_cast<const float*>(tile.data), tile.stride / kDepth,
                            channels / kDepth, tile_rows);
    return combine<Lane, float>({reinterpret_cast<const float*>(words.data),
                                 words.stride / kDepth,
                                 1,
                                 {reinterpret_cast<Lane*>(turned), kTile},
                                 channels / kDepth,
                                 tile_rows,
                                 table,
                                 false},
                                word_count, ahead);
  }
  Fetcher fetcher(
      ahead, ceil_div(tile_rows, 4) * ceil_div(word_count, kDotWords) * ceil_div(channels, kDepth * kLanes));
  for_blocks<kDotWords>(word_count, [&]<int Words>(int64_t t) INLINE_LAMBDA {
    for (int64_t n = 0, last = tile_rows - 1; n <= last; n += 4) {
      const E* const rows[4] = {tile[n], tile[min(n + 1, last)], tile[min(n + 2, last)],
                                tile[min(n + 3, last)]};
      dot_block<Words>(words.from(t), rows, channels, {table[t] + n, table.stride}, fetcher);
    }
  });
}

INLINE void collect(Rows table, int64_t word_count, Rows tile, int64_t tile_rows, int64_t channels,
                    Rows words, bool accumulate, Ahead ahead = {}) {
  combine({table.data, table.stride, 1, tile, tile_rows, channels, words, accumulate}, word_count, ahead);
}

INLINE void spread(Rows table, int64_t word_count, Rows words, int64_t tile_rows, int64_t channels, Rows tile,
                   Ahead ahead = {}) {
  combine({table.data, 1, table.stride, words, word_count, channels, tile, false}, tile_rows, ahead);
}

#ifdef __AVX512BF16__
// Room for a table that is rounded to pairs. A sentence's fits on the stack.
class PairTable {
 public:
  explicit PairTable(int64_t word_count)
      : many_((word_count + 1) * kTile / 2), data(word_count < kFew ? few_ : many_.get()) {}

 private:
  static constexpr int64_t kFew = 64;
  alignas(64) float few_[kFew * kTile / 2];
  Buffer<float> many_;

 public:
  float* const data;
};

// Only float32 sums can accumulate.
template <class Sum>
void collect(Rows table, int64_t word_count, RowsOf<BFloat16> tile, int64_t tile_rows, int64_t channels,
             RowsOf<Sum> words, bool accumulate, Ahead ahead = {}) {
  const PairTable pairs(word_count);
  const RowsOf<BFloat16> rounded{reinterpret_cast<BFloat16*>(pairs.data), kTile};
  for (int64_t t = 0; t < word_count; ++t) {
    for_vectors(tile_rows,
                [&](int64_t i, int n) INLINE_LAMBDA { store(rounded[t] + i, load(table[t] + i, n)); });
  }
  Combination<BFloat16, Sum> p{pairs.data, kTile / 2, 1, tile, tile_rows, channels, words, accumulate};
  // Rows that are a multiple of 2 KB apart share a few sets of L1. For many words it pays to copy them.
  constexpr int64_t kSlab = 256;
  if (tile.stride % 1024 || channels % kSlab || word_count <= 3 * kCombineRows)
    return combine(p, word_count, ahead);
  alignas(64) BFloat16 slab[kTile * kSlab];
  p.source = {slab, kSlab};
  p.channels = kSlab;
  for (int64_t c = 0; c < channels; c += kSlab, p.target.data += kSlab) {
    for (int64_t n = 0; n < tile_rows; ++n)
      __builtin_memcpy(p.source[n], tile[n] + c, kSlab * sizeof(BFloat16));
    combine(p, word_count, ahead.part(c / kSlab, channels / kSlab));
  }
}

void spread(Rows table, int64_t word_count, RowsOf<BFloat16> words, int64_t tile_rows, int64_t channels,
            RowsOf<BFloat16> tile, Ahead ahead = {}) {
  const PairTable pairs(word_count);
  for (int64_t t = 0; t < word_count; t += 2) {
    for_vectors(tile_rows, [&](int64_t i, int n) INLINE_LAMBDA {
      const Vec second = t + 1 < word_count ? load(table[t + 1] + i, n) : Vec{};
      store(pairs.data + t / 2 * kTile + i, round_to_pairs(load(table[t] + i, n), second));
    });
  }
  combine<BFloat16, BFloat16>({pairs.data, 1, kTile, words, word_count, channels, tile, false}, tile_rows,
                              ahead);
}
#endif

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
