// The norms of distribute's pixels without the pixels: with nodes Z and a pixel's attention b, the square is
// bᵀ·G·b, where G = Z·Zᵀ. That takes T² multiplications for a pixel, where making it takes T·C.
#pragma once

#include "cpu/tasks.h"

namespace refseg::cpu {
namespace {

template <class E>
class PixelNorms {
 public:
  PixelNorms(RowsOf<E> nodes, int64_t word_count, int64_t channels, int64_t pixel_count)
      : T(word_count),
        C(channels),
        pays_(4 * T <= channels && 2 * T <= pixel_count),
        gram_buffer_(T, round_up(T, kTile)),
        table_buffer_(2 * T, kTile),
        turned_buffer_(kTile, T),
        along_buffer_(T, T) {
    if (!pays_) return;
    gram_ = gram_buffer_.get();
    scaled = table_buffer_.get();
    projected_ = scaled.from(T);
    for_tiles(RowSet{0, T}, [&](RowSet rows, bool) {
      dots(nodes, T, nodes.from(rows.first), rows.count, channels, {gram_.data + rows.first, gram_.stride});
    });
  }

  // Sets `scaled` for a tile. It refuses where nodes cancel, as the norm would magnify the rounding.
  bool measure(Rows attention, int64_t count) {
    if (!pays_) return false;
    collect(gram_, T, attention, T, count, projected_, false);
    Vec refused{};
    for_vectors(count, [&](int64_t i, int n) INLINE_LAMBDA {
      Vec square{}, uncancelled{};
      for (int64_t t = 0; t < T; ++t) {
        const Vec weight = load(attention[t] + i, n);
        square += weight * load(projected_[t] + i, n);
        uncancelled += weight * gram_[t][t] * weight;
      }
      store(squares_ + i, square);
      square = max(splat(kSmallestNorm * kSmallestNorm), square);
      refused = (uncancelled <= 4 * square) & (square < kInfinity) ? refused : splat(1);
      Vec inverse;
      UNROLL for (int lane = 0; lane < kLanes; ++lane) inverse[lane] = __builtin_sqrtf(square[lane]);
      inverse = 1 / inverse;
      store(inverses_ + i, inverse);
      for (int64_t t = 0; t < T; ++t) store(scaled[t] + i, load(attention[t] + i, n) * inverse);
    });
    return sum_lanes(refused) == 0;
  }

  // Turns nodes · the pixels' gradient into the attention's gradient. The nodes' gradient is then
  // `scaled` · the pixels' gradient, less the part along each pixel, which `finish` takes away. It refuses
  // where that part is most of a gradient, as the difference would magnify the rounding.
  bool backward(Rows table, RowsOf<E> gradient, int64_t count) {
    float alongs[kTile];
    for_vectors(count, [&](int64_t i, int n) INLINE_LAMBDA {
      Vec along{};
      for (int64_t t = 0; t < T; ++t) along += load(scaled[t] + i) * load(table[t] + i, n);
      along = load(squares_ + i) < kSmallestNorm * kSmallestNorm ? Vec{} : along;
      store(alongs + i, along);
      const Vec inverse = load(inverses_ + i);
      for (int64_t t = 0; t < T; ++t) {
        store(table[t] + i, (load(table[t] + i, n) - load(projected_[t] + i, n) * inverse * along) * inverse);
        store(projected_[t] + i, load(scaled[t] + i) * -along);
      }
    });
    for (int64_t n = 0; n < count; ++n) {
      if (!square_reaches(gradient[n], alongs[n] * alongs[n] * 1.5f)) return false;
    }
    const Rows turned = turned_buffer_.get();
    Matrix::copy_transposed(turned, projected_.data, projected_.stride, count, T);
    collect(scaled, T, turned, count, T, along_buffer_.get(), unfinished);
    unfinished = true;
    return true;
  }

  void finish(Rows nodes, Rows sums) { collect(along_buffer_.get(), T, nodes, T, C, sums, true); }

  Rows scaled{};  // The attention over each pixel's norm.
  bool unfinished = false;

 private:
  // The first few channels nearly always settle it.
  bool square_reaches(const E* row, float bound) const {
    Vec squares{};
    for (int64_t c = 0; c < C; c += 64) {
      for_vectors(min<int64_t>(64, C - c), [&](int64_t i, int n) INLINE_LAMBDA {
        const Vec value = load(row + c + i, n);
        squares += value * value;
      });
      if (sum_lanes(squares) >= bound) return true;
    }
    return false;
  }

  int64_t T, C;
  bool pays_;
  RowBuffer gram_buffer_, table_buffer_, turned_buffer_, along_buffer_;
  Rows gram_{}, projected_{};
  float squares_[kTile], inverses_[kTile];
};

}  // namespace
}  // namespace refseg::cpu
