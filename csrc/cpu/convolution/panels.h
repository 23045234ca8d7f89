// The innermost loop of every convolution: a few rows of sums, kept in registers.
#pragma once

#include <type_traits>

#include "cpu/lanes.h"

namespace refseg::cpu {
namespace {

constexpr int kPanelRows = 6, kPanelVectors = kRegisters / 8;
// The width of the right factor and of the sums.
constexpr int64_t kPanel = kPanelVectors * kLanes;

#ifndef __AVX512BF16__
// Named only by methods that this instruction set never builds.
INLINE Vec round_to_pairs(Vec, Vec) { __builtin_trap(); }
INLINE Vec round_neighbours(Vec, Vec) { __builtin_trap(); }
#endif

// Weights that will be packed next: `runs` of `length` values, `stride` apart. Fetched a few cache lines at a
// time between other work, and in the order of their addresses, they cost little.
class Upcoming {
 public:
  Upcoming() = default;
  Upcoming(const float* first, int64_t runs, int64_t length, int64_t stride, int64_t calls)
      : run_(first),
        runs_(runs),
        length_(length),
        stride_(stride),
        each_(ceil_div(runs * ceil_div(length, 16), calls)) {}

  // Leaves it to the products' own loops, which take `turns` in all, to fetch as much as they can: at most a
  // line each turn. With few rows, fetching between them would not overlap with their work.
  void leave_to_products(int64_t turns, int64_t calls) {
    if (runs_ != 1) return;
    stream = {run_, min<int64_t>(16, ceil_div(length_, turns))};
    offset_ = min(length_, stream.pace * turns);
    each_ = ceil_div(ceil_div(length_ - offset_, 16), calls);
  }

  struct Stream {
    const float* next = nullptr;
    int64_t pace = 0;
  } stream;

  INLINE void fetch_some() {
    for (int64_t line = 0; line < each_ && runs_ > 0; ++line) {
      __builtin_prefetch(run_ + offset_, 0, 2);
      if ((offset_ += 16) >= length_) offset_ = 0, run_ += stride_, --runs_;
    }
  }

 private:
  const float* run_ = nullptr;
  int64_t runs_ = 0, length_ = 0, stride_ = 0, each_ = 0, offset_ = 0;
};

// sums [rows,kPanel] = left [rows,depth] · right [depth,kPanel], in the first `columns`. Where the factors
// are paired, each 32-bit cell holds two bfloat16 values of the depth.
struct Panel {
  int64_t rows, columns, depth;
  const float* left;  // Its cells are broadcast, so it may lie either way round.
  int64_t row_stride, depth_stride;
  const float* right;
  float* sums;
  bool adds;  // To the sums that are there.
};

template <bool Paired, int Rows, int Vectors>
__attribute__((noinline)) void multiply_rows(const Panel& p, const float* left, float* sums,
                                             Upcoming::Stream stream) {
  constexpr const std::conditional_t<Paired, Pair, float>* kind = nullptr;
  Vec total[Rows][Vectors] = {};
  const float *right = p.right, *end = right + p.depth * kPanel;
  // The left factor's next rows, which follow these or lie beside them.
  const bool is_transposed = p.depth_stride > 1;
  const float* ahead = left + (is_transposed ? 16 + Rows : 2 * Rows * p.row_stride);
  const int64_t pace = is_transposed ? p.depth_stride : Rows;
  do {
    __builtin_prefetch(ahead);
    if constexpr (Paired) __builtin_prefetch(stream.next, 0, 2), stream.next += stream.pace;
    Vec vectors[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) vectors[v] = load(right + v * kLanes);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec spread = broadcast(left + r * p.row_stride);
      UNROLL for (int v = 0; v < Vectors; ++v) total[r][v] =
          multiply_add(kind, total[r][v], spread, vectors[v]);
    }
    left += p.depth_stride;
    right += kPanel;
    ahead += pace;
  } while (right != end);
  const bool adds = p.adds;
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      float* sum = sums + r * kPanel + v * kLanes;
      store(sum, adds ? total[r][v] + load(sum) : total[r][v]);
    }
  }
}

template <bool Paired, int Rows = kPanelRows, int Vectors = kPanelVectors>
INLINE void multiply_some_rows(const Panel& p, int64_t first, int64_t rows, Upcoming::Stream stream) {
  if constexpr (Rows > 1 && Vectors == kPanelVectors) {
    if (rows < Rows) return multiply_some_rows<Paired, Rows - 1>(p, first, rows, stream);
  }
  if constexpr (Vectors > 1) {
    if (p.columns <= (Vectors - 1) * kLanes)
      return multiply_some_rows<Paired, Rows, Vectors - 1>(p, first, rows, stream);
  }
  multiply_rows<Paired, Rows, Vectors>(p, p.left + first * p.row_stride, p.sums + first * kPanel, stream);
}

// A row's sums do not depend on the other rows, so no way of sharing them out changes a bit.
template <bool Paired>
void multiply_panel(const Panel& p, Upcoming& upcoming) {
  for (int64_t row = 0; row < p.rows;) {
    // One or two rows alone would leave the multipliers waiting.
    const int64_t rest = p.rows - row;
    const int64_t count = rest <= kPanelRows ? rest : rest <= kPanelRows + 2 ? 4 : kPanelRows;
    upcoming.fetch_some();
    multiply_some_rows<Paired>(p, row, count, upcoming.stream);
    upcoming.stream.next += upcoming.stream.pace * p.depth;
    row += count;
  }
}

}  // namespace
}  // namespace refseg::cpu
