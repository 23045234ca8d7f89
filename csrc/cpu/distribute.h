// LSCM Eq. 9: one write of the pixels forward, one read of their gradient backward.
#pragma once

#include "cpu/tasks.h"

namespace refseg::cpu {
namespace {

void distribute(const DistributeForward& p) {
  const int64_t C = p.channels;
  Chunks(p.batch, p.pixel_count, p.word_count * C).run([&](int64_t sample, int64_t, RowSet pixels) {
    const RealWords real(p.word_mask, sample, p.word_count);
    const RowSet words = real.rows();
    RowBuffer node_buffer(words.count, C), table_buffer(words.count, kTile), tile_buffer(kTile, C);
    const Rows nodes = node_buffer.get();
    const Matrix attention(p.attention, sample, p.pixel_count), result(p.pixels, sample, C);
    Matrix(p.nodes, sample, C).copy_to(nodes, words);
    for_tiles(pixels, [&](RowSet rows, bool) {
      const Rows tile = result.place(rows, tile_buffer);
      spread(attention.columns(rows.first, rows.count).read(words, table_buffer), words.count, nodes,
             rows.count, C, tile);
      if (p.normalize)
        for (int64_t n = 0; n < rows.count; ++n) multiply(tile[n], inverse_norm(dot(tile[n], tile[n], C)), C);
      result.commit(rows, tile);
    });
  });
}

void distribute_backward(const DistributeBackward& p) {
  const int64_t C = p.channels, T = p.word_count;
  const Chunks chunks(p.batch, p.pixel_count, T * C);
  const WordSums grad_nodes(chunks, p.grad_nodes, p.word_mask, T, C);
  chunks.run([&](int64_t sample, int64_t chunk, RowSet pixels) {
    const RealWords real(p.word_mask, sample, T);
    const RowSet words = real.rows();
    RowBuffer node_buffer(words.count, C), sum_buffer(words.count, C), tile_buffer(kTile, C),
        raw_buffer(kTile, C);
    RowBuffer table_buffer(words.count, kTile), result_buffer(words.count, kTile);
    const Rows nodes = node_buffer.get(), result = result_buffer.get();
    const Rows sums = grad_nodes.begin(sample, chunk, words, sum_buffer);
    const Matrix attention(p.attention, sample, p.pixel_count),
        grad_attention(p.grad_attention, sample, p.pixel_count);
    Matrix(p.nodes, sample, C).copy_to(nodes, words);
    for_tiles(words.count ? pixels : RowSet{}, [&](RowSet rows, bool later) {
      const Rows table = attention.columns(rows.first, rows.count).read(words, table_buffer);
      Rows gradient = Matrix(p.grad_pixels, sample, C).read(rows, tile_buffer);
      if (p.normalize) {
        // Recomputing the pixels is cheaper than reading them back, and nothing large is kept for it.
        const Rows raw = raw_buffer.get();
        spread(table, words.count, nodes, rows.count, C, raw);
        for (int64_t n = 0; n < rows.count; ++n) normalize_backward(raw[n], gradient[n], raw[n], C);
        gradient = raw;
      }
      dots(nodes, words.count, gradient, rows.count, C, result);
      grad_attention.columns(rows.first, rows.count).write(words, result);
      collect(table, words.count, gradient, rows.count, C, sums, later);
    });
    grad_attention.columns(pixels.first, pixels.count).zero_other_rows(words, T);
    grad_nodes.end(sample, words, sums);
  });
  grad_nodes.merge();
}

}  // namespace
}  // namespace refseg::cpu
