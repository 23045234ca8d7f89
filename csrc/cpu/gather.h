// LSCM Eq. 1-3, in one pass over the pixels each way.
#pragma once

#include "cpu/tasks.h"

namespace refseg::cpu {
namespace {

// A softmax seen in pieces: the largest score so far, and the sum of exp(score - peak).
struct RunningSoftmax {
  float peak, total;

  // Turns `scores` into exp(score - peak), and returns the factor that earlier terms now need.
  INLINE float advance(float* scores, int64_t count) {
    Vec peaks = splat(peak);
    for_vectors(count, [&](int64_t i, int n) INLINE_LAMBDA {
      peaks = first_lanes(n) ? max(load(scores + i, n), peaks) : peaks;
    });
    const float next = max_lanes(peaks), shrink = next == peak ? 1 : exp(peak - next);
    Vec totals{};
    for_vectors(count, [&](int64_t i, int n) INLINE_LAMBDA {
      const Vec terms = first_lanes(n) ? exp(load(scores + i, n) - next) : Vec{};
      store(scores + i, terms, n);
      totals += terms;
    });
    peak = next;
    total = total * shrink + sum_lanes(totals);
    return shrink;
  }
};

template <class E>
void gather_on(const GatherForward& p) {
  const int64_t C = p.channels, T = p.word_count;
  const Chunks chunks = word_chunks(p.batch, p.pixel_count, T * C);
  const WordSums nodes(chunks, p.nodes, p.word_mask, T, C);
  Buffer<RunningSoftmax> softmax_buffer(p.batch * chunks.per_sample * T);
  const auto softmax_of = [&, all = softmax_buffer.get()](int64_t sample, int64_t chunk) {
    return all + (sample * chunks.per_sample + chunk) * T;
  };
  const auto attention_of = [&](int64_t sample) {
    return Rows{static_cast<float*>(p.attention.data) + sample * p.attention.batch_stride,
                p.attention.row_stride};
  };

  // The attention holds raw scores until every chunk's share of the softmax is known.
  chunks.run([&](int64_t sample, int64_t chunk, RowSet pixels) {
    const RealWords real(p.word_mask, sample, T);
    const RowSet words = real.rows();
    RowBufferOf<E> word_buffer(words.count, C), tile_buffer(kTile, C);
    RowBuffer sum_buffer(words.count, C), table_buffer(words.count, kTile);
    const Matrix source(p.pixels, sample, C);
    const RowsOf<E> word_rows = Matrix(p.words, sample, C).read_for(pixels.count, words, word_buffer);
    const Rows table = table_buffer.get(), scores = attention_of(sample);
    const Rows sums = nodes.begin(sample, chunk, words, sum_buffer);
    RunningSoftmax* softmax = softmax_of(sample, chunk);
    for (int64_t t = 0; t < words.count; ++t) softmax[t] = {-__FLT_MAX__, 0};
    for_tiles(words.count ? pixels : RowSet{}, [&](RowSet rows, bool later) {
      const RowsOf<E> tile = source.read(rows, tile_buffer);
      const NextTile next(source.after(rows), words.count);
      dots(word_rows, words.count, tile, rows.count, C, table, next.early);
      for (int64_t t = 0; t < words.count; ++t) {
        for_vectors(rows.count, [&](int64_t i, int n) INLINE_LAMBDA {
          const Vec score = load(table[t] + i, n) * p.scale;
          store(table[t] + i, score, n);
          store(scores[words[t]] + rows.first + i, score, n);
        });
        const float shrink = softmax[t].advance(table[t], rows.count);
        if (later && shrink != 1) multiply(sums[t], shrink, C);
      }
      collect(table, words.count, tile, rows.count, C, sums, later, next.late);
    });
    if (!nodes.split())
      for (int64_t t = 0; t < words.count; ++t) multiply(sums[t], 1 / softmax[t].total, C);
    nodes.end(sample, words, sums);
  });

  Buffer<RunningSoftmax> whole_buffer(p.batch * T);
  RunningSoftmax* const wholes = whole_buffer.get();
  const int64_t lanes = min(T, ceil_div(thread_count(), p.batch));
  chunks.for_each(p.batch * lanes, [&](int64_t task) {
    const int64_t sample = task / lanes;
    const RealWords real(p.word_mask, sample, T);
    for (int64_t t = task % lanes; t < real.rows().count; t += lanes) {
      RunningSoftmax whole{-__FLT_MAX__, 0};
      for (int64_t k = 0; k < chunks.per_sample; ++k)
        whole.peak = max(whole.peak, softmax_of(sample, k)[t].peak);
      for (int64_t k = 0; k < chunks.per_sample; ++k) {
        whole.total += softmax_of(sample, k)[t].total * exp(softmax_of(sample, k)[t].peak - whole.peak);
      }
      wholes[sample * T + t] = whole;
      float* row = attention_of(sample)[real.rows()[t]];
      for_vectors(p.pixel_count, [&](int64_t i, int n) INLINE_LAMBDA {
        store(row + i, exp(load(row + i, n) - whole.peak) * (1 / whole.total), n);
      });
    }
    if (task % lanes == 0) Matrix(p.attention, sample, p.pixel_count).zero_other_rows(real.rows(), T);
  });
  nodes.merge([&](int64_t sample, int64_t chunk, int64_t t) {
    const RunningSoftmax whole = wholes[sample * T + t];
    return exp(softmax_of(sample, chunk)[t].peak - whole.peak) / whole.total;
  });
}

template <class E>
void gather_backward_on(const GatherBackward& p) {
  const int64_t C = p.channels, T = p.word_count, N = p.pixel_count;
  const Chunks chunks = word_chunks(p.batch, N, T * C);
  const WordSums grad_words(chunks, p.grad_words, p.word_mask, T, C);

  // The softmax's backward needs Σₙ attention · its whole gradient, which the two results give without
  // a pass over the pixels.
  Buffer<float> delta_buffer(p.batch * T);
  float* const deltas = delta_buffer.get();
  chunks.for_each(p.batch, [&](int64_t sample) {
    const RealWords real(p.word_mask, sample, T);
    RowBuffer first(1, max(C, N)), second(1, max(C, N));
    for (int64_t t = 0; t < real.rows().count; ++t) {
      const auto product = [&](const Matrices& result, const Matrices& gradient, int64_t length) {
        const RowSet row{real.rows()[t], 1};
        return !gradient.data ? 0
                              : dot(Matrix(result, sample, length).read(row, first).data,
                                    Matrix(gradient, sample, length).read(row, second).data, length);
      };
      deltas[sample * T + t] = product(p.nodes, p.grad_nodes, C) + product(p.attention, p.grad_attention, N);
    }
  });

  chunks.run([&](int64_t sample, int64_t chunk, RowSet pixels) {
    const RealWords real(p.word_mask, sample, T);
    const RowSet words = real.rows();
    const int64_t count = words.count;
    // Words over node gradients, and score gradients over attention: one product gives the pixels' gradient.
    RowBufferOf<E> stack_buffer(2 * count, C), tile_buffer(kTile, C), result_buffer(kTile, C);
    RowBuffer table_buffer(2 * count, kTile), given_buffer(count, kTile), sum_buffer(count, C);
    const RowsOf<E> stack = stack_buffer.get(), grad_nodes = stack.from(count);
    const Rows grad_scores = table_buffer.get(), attention = grad_scores.from(count);
    const Rows sums = grad_words.begin(sample, chunk, words, sum_buffer);
    const Matrix source(p.pixels, sample, C), grad_pixels(p.grad_pixels, sample, C);
    Matrix(p.words, sample, C).copy_to(stack, words);
    Matrix(p.grad_nodes, sample, C).copy_to(grad_nodes, words);
    for_tiles(pixels, [&](RowSet rows, bool later) {
      const RowsOf<E> tile = source.read(rows, tile_buffer);
      const NextTile next(source.after(rows), words.count);
      Matrix(p.attention, sample, N).columns(rows.first, rows.count).copy_to(attention, words);
      const Rows given =
          Matrix(p.grad_attention, sample, N).columns(rows.first, rows.count).read(words, given_buffer);
      dots(grad_nodes, count, tile, rows.count, p.grad_nodes.data ? C : 0, grad_scores, next.early);
      for (int64_t t = 0; t < count; ++t) {
        for_vectors(rows.count, [&](int64_t i, int n) INLINE_LAMBDA {
          const Vec centred = load(grad_scores[t] + i, n) + load(given[t] + i, n) - deltas[sample * T + t];
          store(grad_scores[t] + i, load(attention[t] + i, n) * centred * p.scale, n);
        });
      }
      collect(grad_scores, count, tile, rows.count, C, sums, later, next.late);
      const RowsOf<E> result = grad_pixels.place(rows, result_buffer);
      spread(grad_scores, p.grad_nodes.data ? 2 * count : count, stack, rows.count, C, result);
      grad_pixels.commit(rows, result);
    });
    grad_words.end(sample, words, sums);
  });
  grad_words.merge();
}

void gather(const GatherForward& p) {
  with_element(p.pixels.dtype, [&]<class E>() { gather_on<E>(p); });
}

void gather_backward(const GatherBackward& p) {
  with_element(p.pixels.dtype, [&]<class E>() { gather_backward_on<E>(p); });
}

}  // namespace
}  // namespace refseg::cpu
