// A linear layer over a few words. The weight is the large tensor here, so its rows are the tiles, read once
// for whichever of the three products the forward or the backward wants.
#pragma once

#include "cpu/tasks.h"

namespace refseg::cpu {
namespace {

template <class E>
void word_linear_on(const WeightProducts& p) {
  const int64_t C = p.columns, T = p.word_count;
  // The chunks are equal, and each costs a set of partial sums.
  const Chunks chunks(1, p.rows, T * C, 1);
  const WordSums collected(chunks, p.collected, p.word_mask, T, C);
  const RealWords real(p.word_mask, 0, T);
  const RowSet words = real.rows();
  RowBufferOf<E> word_buffer(words.count, C);
  const RowsOf<E> by_column = p.by_column.data ? word_buffer.get() : RowsOf<E>{};
  if (p.by_column.data) Matrix(p.by_column, 0, C).copy_to(by_column, words);
  chunks.run([&](int64_t, int64_t chunk, RowSet weight_rows) {
    RowBufferOf<E> tile_buffer(kTile, C);
    RowBuffer sum_buffer(words.count, C), table_buffer(words.count, kTile);
    const Rows sums = p.collected.data ? collected.begin(0, chunk, words, sum_buffer) : Rows{};
    const Rows table = table_buffer.get();
    const Matrix weight(p.weight, 0, C), dotted(p.dotted, 0, p.rows), spread_out(p.spread, 0, C);
    for_tiles(weight_rows, [&](RowSet rows, bool later) {
      const RowsOf<E> tile = weight.read(rows, tile_buffer);
      if (p.dotted.data) {
        dots(by_column, words.count, tile, rows.count, C, table, weight.after(rows));
        dotted.columns(rows.first, rows.count).write(words, table);
      }
      if (p.by_row.data) Matrix(p.by_row, 0, p.rows).columns(rows.first, rows.count).copy_to(table, words);
      if (p.collected.data) collect(table, words.count, tile, rows.count, C, sums, later, weight.after(rows));
      if (p.spread.data) {
        const RowsOf<E> result = spread_out.place(rows, tile_buffer);
        spread(table, words.count, by_column, rows.count, C, result);
        spread_out.commit(rows, result);
      }
    });
    if (p.dotted.data) dotted.columns(weight_rows.first, weight_rows.count).zero_other_rows(words, T);
    if (p.collected.data) collected.end(0, words, sums);
  });
  if (p.collected.data) collected.merge();
}

void word_linear(const WeightProducts& p) {
  with_element(p.weight.dtype, [&]<class E>() { word_linear_on<E>(p); });
}

}  // namespace
}  // namespace refseg::cpu
