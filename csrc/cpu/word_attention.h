// Softmax over words: query_attention (VLT Eq. 2-3) and, with a tree, propagate (LSCM Eq. 4-8).
// Tables are [word][query], so the softmax runs down the vector lanes with no horizontal sum.
#pragma once

#include "cpu/tasks.h"

namespace refseg::cpu {
namespace {

// One sentence under one head.
template <class E>
class Sentence {
 public:
  Sentence(const WordAttention& problem, int64_t sample)
      : p(problem),
        batch_(sample / p.heads),
        head_(sample % p.heads),
        real_(p.word_mask, batch_, p.word_count),
        key_buffer_(p.word_count, p.channels),
        value_buffer_(p.word_count, p.value_channels),
        words(real_.rows()),
        keys(matrix(p.keys, p.channels).read_for(p.query_count, words, key_buffer_)),
        values(matrix(p.values, p.value_channels).read_for(p.query_count, words, value_buffer_)) {}

  Matrix matrix(const Matrices& all, int64_t columns) const { return Matrix(all, batch_, columns, head_); }
  bool has_tree() const { return p.parents.data; }

  // The queries of a chunk that have a result. With a tree, they are the real words, in one chunk.
  RowSet live(RowSet chunk) const { return has_tree() || words.count == 0 ? words : chunk; }

  void zero_dead_queries(const Matrices& all, int64_t columns, int64_t chunk) const {
    if (chunk == 0 && (has_tree() || words.count == 0))
      matrix(all, columns).zero_other_rows(words, p.query_count);
  }

  void softmax(RowsOf<E> queries, int64_t count, Rows table, Ahead ahead) const {
    dots(keys, words.count, queries, count, p.channels, table, ahead);
    for_vectors(count, [&](int64_t q, int n) INLINE_LAMBDA {
      Vec peak = splat(-kInfinity), total{};
      for (int64_t t = 0; t < words.count; ++t) {
        const Vec score = load(table[t] + q, n) * p.scale;
        store(table[t] + q, score);
        peak = max(peak, score);
      }
      for (int64_t t = 0; t < words.count; ++t) {
        const Vec term = exp(load(table[t] + q) - peak);
        store(table[t] + q, term);
        total += term;
      }
      const Vec inverse = 1 / total;
      for (int64_t t = 0; t < words.count; ++t) store(table[t] + q, load(table[t] + q) * inverse);
    });
  }

  // target = source ⊙ S, plus `diagonal` times the identity.
  void apply_tree(Rows target, Rows source, RowSet queries, float diagonal) const {
    const auto parent = [&](int64_t word) {
      const int64_t value = p.parents.data[batch_ * p.parents.batch_stride + word * p.parents.word_stride];
      return static_cast<int32_t>(value >= 0 && value < p.word_count ? value : -1);
    };
    for_vectors(queries.count, [&](int64_t q, int n) INLINE_LAMBDA {
      Ints query{}, query_parent{};
      for (int lane = 0; lane < n; ++lane) {
        query[lane] = queries[q + lane];
        query_parent[lane] = parent(queries[q + lane]);
      }
      for (int64_t t = 0; t < words.count; ++t) {
        const int32_t word = words[t];
        const Vec value = load(source[t] + q, n), weak = value * p.alpha;
        const Ints edge = (query_parent == word) | (query == parent(word));
        store(target[t] + q, query == word ? weak + diagonal : edge ? value : weak);
      }
    });
  }

  // Between a table and the tensor's [query][word] layout.
  void write_table(const Matrices& all, RowSet queries, Rows table, RowBuffer& scratch) const {
    const Matrix target = matrix(all, p.word_count);
    const Rows rows = target.place(queries, scratch);
    if (words.count < p.word_count) fill_zero(rows, queries.count, p.word_count);
    if (words.index) {
      for (int64_t q = 0; q < queries.count; ++q)
        for (int64_t t = 0; t < words.count; ++t) rows[q][words[t]] = table[t][q];
    } else {
      Matrix::copy_transposed({rows.data + words.first, rows.stride}, table.data, table.stride, queries.count,
                              words.count);
    }
    target.commit(queries, rows);
  }

  void add_to_table(const Matrices& all, RowSet queries, Rows table, RowBuffer& scratch) const {
    const Rows rows = matrix(all, p.word_count).read(queries, scratch);
    for (int64_t t = 0; t < words.count; ++t)
      for (int64_t q = 0, word = words[t]; q < queries.count; ++q) table[t][q] += rows[q][word];
  }

 private:
  const WordAttention& p;
  int64_t batch_, head_;
  RealWords real_;
  RowBufferOf<E> key_buffer_, value_buffer_;

 public:
  const RowSet words;
  const RowsOf<E> keys, values;
};

Chunks query_chunks(const WordAttention& p) {
  const int64_t work = p.word_count * (p.channels + p.value_channels);
  return p.parents.data ? Chunks(p.batch, 1, p.query_count * work)
                        : word_chunks(p.batch * p.heads, p.query_count, work);
}

template <class E>
void word_attention_on(const WordAttentionForward& p) {
  const int64_t C = p.channels, D = p.value_channels, T = p.word_count;
  query_chunks(p).run([&](int64_t sample, int64_t chunk, RowSet chunk_rows) {
    const Sentence<E> sentence(p, sample);
    RowBufferOf<E> query_buffer(kTile, C), output_buffer(kTile, D);
    RowBuffer table_buffer(2 * T, kTile), weight_buffer(kTile, T);
    const Rows weights = table_buffer.get(), mixing = sentence.has_tree() ? weights.from(T) : weights;
    const Matrix queries = sentence.matrix(p.queries, C), output = sentence.matrix(p.output, D);
    for_tiles(sentence.live(chunk_rows), [&](RowSet rows, bool) {
      const NextTile next(queries.after(rows), sentence.words.count);
      sentence.softmax(queries.read(rows, query_buffer), rows.count, weights, next.early);
      if (sentence.has_tree()) {
        sentence.apply_tree(mixing, weights, rows, 1);
        sentence.apply_tree(weights, weights, rows, 0);
      }
      if (p.weights.data) sentence.write_table(p.weights, rows, weights, weight_buffer);
      const RowsOf<E> result = output.place(rows, output_buffer);
      spread(mixing, sentence.words.count, sentence.values, rows.count, D, result, next.late);
      output.commit(rows, result);
    });
    sentence.zero_dead_queries(p.output, D, chunk);
    if (p.weights.data) sentence.zero_dead_queries(p.weights, T, chunk);
  });
}

template <class E, class Sum>
void word_attention_backward_on(const WordAttentionBackward& p) {
  const int64_t C = p.channels, D = p.value_channels, T = p.word_count;
  const Chunks chunks = query_chunks(p);
  const WordSums grad_keys(chunks, p.grad_keys, p.word_mask, T, C, p.heads);
  const WordSums grad_values(chunks, p.grad_values, p.word_mask, T, D, p.heads);
  chunks.run([&](int64_t sample, int64_t chunk, RowSet chunk_rows) {
    const Sentence<E> sentence(p, sample);
    const RowSet words = sentence.words;
    RowBufferOf<E> query_buffer(kTile, C), output_buffer(kTile, D), result_buffer(kTile, C);
    RowBufferOf<Sum> key_buffer(T, C), value_buffer(T, D);
    RowBuffer weight_buffer(kTile, T), table_buffer(3 * T, kTile);
    const Rows softmax = table_buffer.get(), gradient = softmax.from(T);
    const Rows mixing = sentence.has_tree() ? softmax.from(2 * T) : softmax;
    const RowsOf<Sum> key_sums = grad_keys.begin(sample, chunk, words, key_buffer);
    const RowsOf<Sum> value_sums = grad_values.begin(sample, chunk, words, value_buffer);
    const Matrix grad_queries = sentence.matrix(p.grad_queries, C);
    for_tiles(sentence.live(chunk_rows), [&](RowSet rows, bool later) {
      const RowsOf<E> queries = sentence.matrix(p.queries, C).read(rows, query_buffer);
      const Ahead next_queries = sentence.matrix(p.queries, C).after(rows);
      const NextTile next_gradient(sentence.matrix(p.grad_output, D).after(rows), words.count);
      // Float16 loses small weights.
      if (p.weights.data && p.weights.dtype != DType::float16) {
        sentence.matrix(p.weights, T)
            .transposed(p.query_count)
            .columns(rows.first, rows.count)
            .copy_to(softmax, words);
      } else {
        sentence.softmax(queries, rows.count, softmax, {});
      }
      const RowsOf<E> grad_output = sentence.matrix(p.grad_output, D).read(rows, output_buffer);
      dots(sentence.values, words.count, grad_output, rows.count, D, gradient, next_gradient.early);
      if (p.grad_weights.data) sentence.add_to_table(p.grad_weights, rows, gradient, weight_buffer);
      if (sentence.has_tree()) {
        sentence.apply_tree(mixing, softmax, rows, 1);
        sentence.apply_tree(gradient, gradient, rows, 0);
      }
      collect(mixing, words.count, grad_output, rows.count, D, value_sums, later, next_gradient.late);
      for_vectors(rows.count, [&](int64_t q, int n) INLINE_LAMBDA {
        Vec delta{}, total{};
        for (int64_t t = 0; t < words.count; ++t) {
          delta += load(softmax[t] + q, n) * load(gradient[t] + q, n);
          total += load(softmax[t] + q, n);
        }
        delta /= total;  // Rounded weights do not add up to one, and what the gradients share must cancel.
        for (int64_t t = 0; t < words.count; ++t) {
          store(gradient[t] + q, load(softmax[t] + q, n) * (load(gradient[t] + q, n) - delta) * p.scale);
        }
      });
      collect(gradient, words.count, queries, rows.count, C, key_sums, later, next_queries.part(0, 2));
      const RowsOf<E> result = grad_queries.place(rows, result_buffer);
      spread(gradient, words.count, sentence.keys, rows.count, C, result, next_queries.part(1, 2));
      grad_queries.commit(rows, result);
    });
    sentence.zero_dead_queries(p.grad_queries, C, chunk);
    grad_keys.end(sample, words, key_sums);
    grad_values.end(sample, words, value_sums);
  });
  grad_keys.merge();
  grad_values.merge();
}

void word_attention(const WordAttentionForward& p) {
  with_element(p.queries.dtype, [&]<class E>() { word_attention_on<E>(p); });
}

void word_attention_backward(const WordAttentionBackward& p) {
  with_element(p.queries.dtype, [&]<class E>() {
    p.query_count <= kTile ? word_attention_backward_on<E, E>(p) : word_attention_backward_on<E, float>(p);
  });
}

}  // namespace
}  // namespace refseg::cpu
