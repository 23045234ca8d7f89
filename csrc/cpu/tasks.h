// How work is shared among threads. Results never depend on which thread took which task.
#pragma once

#include "cpu/products.h"

namespace refseg::cpu {
namespace {

// Below this many multiplications, waking a thread costs more than it saves.
constexpr int64_t kWorthThreads = 200'000;

// Cuts each sample's rows (pixels or queries) into chunks, so that a small batch fills every thread too.
class Chunks {
 public:
  Chunks(int64_t samples, int64_t rows, int64_t work_per_row, int64_t tasks_per_thread = 4)
      : samples_(samples), rows_(rows), threaded_(samples * rows * work_per_row >= kWorthThreads) {
    const int64_t threads = threaded_ ? thread_count() : 1;
    const int64_t wanted =
        threads == 1 ? 1 : min(ceil_div(tasks_per_thread * threads, samples), ceil_div(rows, kTile));
    size_ = round_up(ceil_div(rows, wanted), 16);
    per_sample = ceil_div(rows, size_);
  }

  // Calls body(sample, chunk, rows).
  template <class Body>
  void run(Body body) const {
    for_each(samples_ * per_sample, [&](int64_t task) {
      const int64_t chunk = task % per_sample;
      body(task / per_sample, chunk, RowSet{chunk * size_, min(size_, rows_ - chunk * size_)});
    });
  }

  template <class Body>
  void for_each(int64_t count, Body body) const {
    run_tasks(
        count, threaded_,
        [](const void* context, int64_t task) { (*static_cast<const Body*>(context))(task); }, &body);
  }

  int64_t samples() const { return samples_; }
  int64_t per_sample;

 private:
  int64_t samples_, rows_, size_;
  bool threaded_;
};

// For products with words. Each chunk copies the words and has its own sums, so there are few.
INLINE Chunks word_chunks(int64_t samples, int64_t rows, int64_t work_per_row) {
  return Chunks(samples, rows, work_per_row, 2);
}

// Calls body(tile, whether it is not the first).
template <class Body>
INLINE void for_tiles(RowSet rows, Body body, int64_t height = kTile) {
  for (int64_t first = 0; first < rows.count; first += height) {
    body(rows.slice(first, min(height, rows.count - first)), first > 0);
  }
}

// A [B,heads,T,C] result with one row per word, each a sum over all chunks of its sample.
class WordSums {
 public:
  WordSums(const Chunks& chunks, const Matrices& result, PerWord<bool> word_mask, int64_t word_count,
           int64_t channels, int64_t heads = 1)
      : chunks_(chunks),
        result_(result),
        word_mask_(word_mask),
        word_count_(word_count),
        channels_(channels),
        heads_(heads),
        buffer_(chunks.samples() * chunks.per_sample * word_count, channels),
        partials_(split() ? buffer_.get() : Rows{}) {}

  // Where a chunk sums its share: one row for each real word. Sums over more than one tile must be float32.
  template <class Sum>
  RowsOf<Sum> begin(int64_t sample, int64_t chunk, RowSet words, RowBufferOf<Sum>& scratch) const {
    if constexpr (std::is_same_v<Sum, float>) {
      if (split()) return partial(sample, chunk);
    }
    return matrix(sample).place(words, scratch);
  }

  template <class Sum = float>
  void end(int64_t sample, RowSet words, RowsOf<Sum> sums) const {
    if (split()) return;
    matrix(sample).commit(words, sums);
    matrix(sample).zero_other_rows(words, word_count_);
  }

  // Adds the chunks' shares in order, each times weight(sample, chunk, real word).
  template <class Weight>
  void merge(Weight weight) const {
    if (!split()) return;
    const int64_t lanes = min(word_count_, ceil_div(thread_count(), chunks_.samples()));
    chunks_.for_each(chunks_.samples() * lanes, [&](int64_t task) {
      const int64_t sample = task / lanes;
      const RealWords real(word_mask_, sample / heads_, word_count_);
      for (int64_t t = task % lanes; t < real.rows().count; t += lanes) {
        const Rows total = partial(sample, 0).from(t);
        multiply(total.data, weight(sample, 0, t), channels_);
        for (int64_t chunk = 1; chunk < chunks_.per_sample; ++chunk) {
          add_multiple(total.data, partial(sample, chunk)[t], weight(sample, chunk, t), channels_);
        }
        matrix(sample).write(real.rows().slice(t, 1), total);
      }
      if (task % lanes == 0) matrix(sample).zero_other_rows(real.rows(), word_count_);
    });
  }

  void merge() const {
    merge([](int64_t, int64_t, int64_t) { return 1.f; });
  }

  bool split() const { return chunks_.per_sample > 1; }

 private:
  Matrix matrix(int64_t sample) const { return Matrix(result_, sample / heads_, channels_, sample % heads_); }
  Rows partial(int64_t sample, int64_t chunk) const {
    return partials_.from((sample * chunks_.per_sample + chunk) * word_count_);
  }

  const Chunks& chunks_;
  Matrices result_;
  PerWord<bool> word_mask_;
  int64_t word_count_, channels_, heads_;
  RowBuffer buffer_;
  Rows partials_;
};

}  // namespace
}  // namespace refseg::cpu
