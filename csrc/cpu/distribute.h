// LSCM Eq. 9: one write of the pixels forward, one read of their gradient backward.
#pragma once

#include "cpu/pixel_norms.h"

namespace refseg::cpu {
namespace {

// A sentence's nodes: as the products take them, and in float32 once that is asked
// for.
template <class E>
class Nodes {
 public:
  Nodes(const Distribute& p, int64_t sample, RowSet words)
      : matrix_(p.nodes, sample, p.channels),
        words_(words),
        buffer_(words.count, p.channels),
        wide_buffer_(words.count, p.channels),
        rows(matrix_.read_for(p.pixel_count, words, buffer_)) {
    if constexpr (std::is_same_v<E, float>) wide_ = rows;
  }

  Rows wide() {
    if (!wide_.data) wide_ = matrix_.read(words_, wide_buffer_);
    return wide_;
  }

 private:
  Matrix matrix_;
  RowSet words_;
  RowBufferOf<E> buffer_;
  RowBuffer wide_buffer_;
  Rows wide_{};

 public:
  const RowsOf<E> rows;
};

template <class E>
void distribute_on(const DistributeForward& p) {
  const int64_t C = p.channels;
  word_chunks(p.batch, p.pixel_count, p.word_count * C).run([&](int64_t sample, int64_t, RowSet pixels) {
    const RealWords real(p.word_mask, sample, p.word_count);
    const RowSet words = real.rows();
    RowBuffer table_buffer(words.count, kTile), raw_buffer(kTile, C);
    RowBufferOf<E> tile_buffer(kTile, C);
    Nodes<E> nodes(p, sample, words);
    PixelNorms<E> norms(nodes.rows, words.count, C, p.normalize ? pixels.count : -1);
    const Matrix attention(p.attention, sample, p.pixel_count), result(p.pixels, sample, C);
    for_tiles(pixels, [&](RowSet rows, bool) {
      const Rows table = attention.columns(rows.first, rows.count).read(words, table_buffer);
      if (!p.normalize || norms.measure(table, rows.count)) {
        const RowsOf<E> tile = result.place(rows, tile_buffer);
        spread(p.normalize ? norms.scaled : table, words.count, nodes.rows, rows.count, C, tile,
               NextTile(result.after(rows), words.count).late);
        return result.commit(rows, tile);
      }
      const Rows raw = result.place(rows, raw_buffer);
      spread(table, words.count, nodes.wide(), rows.count, C, raw);
      for (int64_t n = 0; n < rows.count; ++n) multiply(raw[n], inverse_norm(dot(raw[n], raw[n], C)), C);
      result.commit(rows, raw);
    });
  });
}

template <class E>
void distribute_backward_on(const DistributeBackward& p) {
  const int64_t C = p.channels, T = p.word_count;
  const Chunks chunks = word_chunks(p.batch, p.pixel_count, T * C);
  const WordSums grad_nodes(chunks, p.grad_nodes, p.word_mask, T, C);
  chunks.run([&](int64_t sample, int64_t chunk, RowSet pixels) {
    const RealWords real(p.word_mask, sample, T);
    const RowSet words = real.rows();
    RowBuffer sum_buffer(words.count, C), wide_buffer(kTile, C), raw_buffer(kTile, C);
    RowBuffer table_buffer(words.count, kTile), result_buffer(words.count, kTile);
    RowBufferOf<E> tile_buffer(kTile, C);
    Nodes<E> nodes(p, sample, words);
    PixelNorms<E> norms(nodes.rows, words.count, C, p.normalize ? pixels.count : -1);
    const Rows sums = grad_nodes.begin(sample, chunk, words, sum_buffer);
    const Matrix attention(p.attention, sample, p.pixel_count), grad_pixels(p.grad_pixels, sample, C),
        grad_attention(p.grad_attention, sample, p.pixel_count);
    for_tiles(words.count ? pixels : RowSet{}, [&](RowSet rows, bool later) {
      const Rows table = attention.columns(rows.first, rows.count).read(words, table_buffer);
      const Matrix results = grad_attention.columns(rows.first, rows.count);
      // `dots` needs the room of a whole tile.
      const bool whole = rows.count == kTile;
      const Rows result = whole ? results.place(words, result_buffer) : result_buffer.get();
      const NextTile next(grad_pixels.after(rows), words.count);
      const auto without_pixels = [&] {
        if (p.normalize && !norms.measure(table, rows.count)) return false;
        const RowsOf<E> gradient = grad_pixels.read(rows, tile_buffer);
        dots(nodes.rows, words.count, gradient, rows.count, C, result, next.early);
        if (p.normalize && !norms.backward(result, gradient, rows.count)) return false;
        collect(p.normalize ? norms.scaled : table, words.count, gradient, rows.count, C, sums, later,
                next.late);
        return true;
      };
      if (!without_pixels()) {
        // Recomputing the pixels is cheaper than reading them back, and nothing large is kept for it.
        const Rows gradient = grad_pixels.read(rows, wide_buffer), raw = raw_buffer.get();
        spread(table, words.count, nodes.wide(), rows.count, C, raw);
        for (int64_t n = 0; n < rows.count; ++n) normalize_backward(raw[n], gradient[n], raw[n], C);
        dots(nodes.wide(), words.count, raw, rows.count, C, result, next.early);
        collect(table, words.count, raw, rows.count, C, sums, later, next.late);
      }
      whole ? results.commit(words, result) : results.write(words, result);
    });
    if (norms.unfinished) norms.finish(nodes.wide(), sums);
    grad_attention.columns(pixels.first, pixels.count).zero_other_rows(words, T);
    grad_nodes.end(sample, words, sums);
  });
  grad_nodes.merge();
}

void distribute(const DistributeForward& p) {
  with_element(p.nodes.dtype, [&]<class E>() { distribute_on<E>(p); });
}

void distribute_backward(const DistributeBackward& p) {
  with_element(p.nodes.dtype, [&]<class E>() { distribute_backward_on<E>(p); });
}

}  // namespace
}  // namespace refseg::cpu
