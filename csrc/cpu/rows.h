// Kernels compute on rows of float32, or of bfloat16 (see lanes.h). This file gets those rows from a tensor
// of any dtype and strides, and back, without a copy where the tensor already has that form.
#pragma once

#include "cpu/convert.h"
#include "cpu/runtime.h"

namespace refseg::cpu {
namespace {

// Uninitialised memory, taken on first use.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count) : count_(count) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() {
    if (data_) release(data_);
  }
  T* get() { return data_ ? data_ : data_ = static_cast<T*>(allocate(count_ * sizeof(T))); }

 private:
  int64_t count_;
  T* data_ = nullptr;
};

template <class E>
struct RowsOf {
  E* data;
  int64_t stride;
  E* operator[](int64_t row) const { return data + row * stride; }
  RowsOf from(int64_t row) const { return {(*this)[row], stride}; }
};
using Rows = RowsOf<float>;

// Scratch rows, each starting on a cache line and padded to whole vectors.
template <class E>
class RowBufferOf {
 public:
  RowBufferOf(int64_t rows, int64_t columns) : stride_(stride_for(columns)), buffer_(rows * stride_) {}
  RowsOf<E> get() { return {buffer_.get(), stride_}; }

 private:
  // Rows that are a multiple of a kilobyte apart would compete for a few of the cache's sets.
  static int64_t stride_for(int64_t columns) {
    const int64_t lines = ceil_div(columns * sizeof(E), 64);
    return (lines + (lines % 16 == 0)) * (64 / sizeof(E));
  }

  int64_t stride_;
  Buffer<E> buffer_;
};
using RowBuffer = RowBufferOf<float>;

// Memory that will soon be read, for a product to fetch while it computes. It need not be valid.
struct Ahead {
  uintptr_t start = 0;
  int64_t bytes = 0;
  Ahead part(int64_t which, int64_t parts) const { return {start + which * (bytes / parts), bytes / parts}; }
};

// Some rows of a matrix: `count` from `first` on, or those listed in `index`.
struct RowSet {
  int64_t first, count;
  const int64_t* index = nullptr;
  int64_t operator[](int64_t i) const { return index ? index[i] : first + i; }
  RowSet slice(int64_t begin, int64_t size) const {
    return {first + begin, size, index ? index + begin : nullptr};
  }
};

// The real words of one sentence.
class RealWords {
 public:
  RealWords(PerWord<bool> mask, int64_t sentence, int64_t word_count)
      : index_(word_count), set_{0, word_count} {
    if (!mask.data) return;
    const auto real = [&](int64_t word) {
      return mask.data[sentence * mask.batch_stride + word * mask.word_stride];
    };
    int64_t last = 0;
    set_.count = 0;
    for (int64_t word = 0; word < word_count; ++word) {
      if (!real(word)) continue;
      if (set_.count++ == 0) set_.first = word;
      last = word;
    }
    if (last - set_.first < set_.count || set_.count == 0) return;
    int64_t* next = index_.get();
    set_.index = next;
    for (int64_t word = 0; word < word_count; ++word)
      if (real(word)) *next++ = word;
  }
  const RowSet& rows() const { return set_; }

 private:
  Buffer<int64_t> index_;
  RowSet set_;
};

template <class E = float>
INLINE void fill_zero(RowsOf<E> rows, int64_t count, int64_t columns) {
  for (int64_t row = 0; row < count; ++row) __builtin_memset(rows[row], 0, columns * sizeof(E));
}

// One matrix of a batch, or a range of its columns.
class Matrix {
 public:
  Matrix(const Matrices& all, int64_t batch, int64_t columns, int64_t head = 0)
      : data_(static_cast<char*>(all.data)),
        dtype_(all.dtype),
        row_stride_(all.row_stride),
        column_stride_(all.column_stride),
        columns_(columns) {
    if (data_) data_ += (batch * all.batch_stride + head * all.head_stride) * element_size();
  }

  Matrix columns(int64_t first, int64_t count) const {
    Matrix part = *this;
    if (data_) part.data_ += first * column_stride_ * element_size();
    part.columns_ = count;
    return part;
  }

  Matrix transposed(int64_t row_count) const {
    Matrix other = *this;
    other.row_stride_ = column_stride_;
    other.column_stride_ = row_stride_;
    other.columns_ = row_count;
    return other;
  }

  // The rows where they lie if they are usable there, else the scratch rows.
  template <class E>
  RowsOf<E> place(RowSet set, RowBufferOf<E>& scratch) const {
    return usable<E>(set) ? RowsOf<E>{reinterpret_cast<E*>(data_), row_stride_}.from(set.first)
                          : scratch.get();
  }

  template <class E>
  RowsOf<E> read(RowSet set, RowBufferOf<E>& scratch) const {
    const RowsOf<E> rows = place(set, scratch);
    if (!usable<E>(set)) copy_to(rows, set);
    return rows;
  }

  // Words that meet `row_count` rows. For many, a copy pays: it is aligned, and spaced out in the cache.
  template <class E>
  RowsOf<E> read_for(int64_t row_count, RowSet set, RowBufferOf<E>& scratch) const {
    if (row_count < 100) return read(set, scratch);
    copy_to(scratch.get(), set);
    return scratch.get();
  }

  // Finishes rows that were computed at `place`.
  template <class E = float>
  void commit(RowSet set, RowsOf<E> rows) const {
    if (!usable<E>(set)) write(set, rows);
  }

  // As many rows again after these, even in the next matrix, if they are one stretch of memory.
  Ahead after(RowSet set) const {
    if (!data_ || column_stride_ != 1 || row_stride_ != columns_) return {};
    const int64_t row_bytes = columns_ * element_size();
    return {reinterpret_cast<uintptr_t>(data_) + (set.first + set.count) * row_bytes, set.count * row_bytes};
  }

  template <class E = float>
  void copy_to(RowsOf<E> target, RowSet set) const {
    if (!data_) return fill_zero(target, set.count, columns_);
    with_type(dtype_, data_, [&](auto* data) {
      if (column_stride_ == 1) {
        for (int64_t i = 0; i < set.count; ++i) copy_row(target[i], data + set[i] * row_stride_);
      } else if (row_stride_ == 1 && !set.index) {
        copy_transposed(target, data + set.first, column_stride_, set.count, columns_);
      } else {
        for (int64_t i = 0; i < set.count; ++i) copy_strided(target[i], data + set[i] * row_stride_);
      }
    });
  }

  // Only for results, whose rows are contiguous.
  template <class E = float>
  void write(RowSet set, RowsOf<E> source) const {
    with_type(dtype_, data_, [&](auto* data) {
      for (int64_t i = 0; i < set.count; ++i) copy_row(data + set[i] * row_stride_, source[i]);
    });
  }

  void zero_other_rows(RowSet kept, int64_t row_count) const {
    if (columns_ == 0) return;
    for (int64_t row = 0, next = 0; row < row_count; ++row) {
      if (next < kept.count && kept[next] == row) {
        ++next;
      } else {
        __builtin_memset(data_ + row * row_stride_ * element_size(), 0, columns_ * element_size());
      }
    }
  }

  // target[i][j] = source[j][i], for `rows` × `columns` of the target.
  template <class T, class E = float>
  static void copy_transposed(RowsOf<E> target, const T* source, int64_t source_stride, int64_t rows,
                              int64_t columns) {
    for_vectors(columns, [&](int64_t column, int width) INLINE_LAMBDA {
      for_vectors(rows, [&](int64_t row, int height) INLINE_LAMBDA {
        Vec block[kLanes];
        UNROLL for (int j = 0; j < kLanes; ++j) {
          block[j] = j < width ? load(source + (column + j) * source_stride + row, height) : Vec{};
        }
        transpose(block);
        UNROLL for (int i = 0; i < kLanes; ++i) if (i < height)
            store(target[row + i] + column, block[i], width);
      });
    });
  }

 private:
  int64_t element_size() const { return dtype_ == DType::float32 ? 4 : 2; }
  template <class E>
  bool usable(RowSet set) const {
    return data_ && dtype_ == (sizeof(E) == 4 ? DType::float32 : DType::bfloat16) && column_stride_ == 1 &&
           !set.index;
  }

  template <class Target, class Source>
  INLINE void copy_row(Target* target, const Source* source) const {
    for_vectors(columns_, [&](int64_t c, int n) INLINE_LAMBDA { store(target + c, load(source + c, n), n); });
  }

  template <class E, class T>
  void copy_strided(E* target, const T* source) const {
    if (column_stride_ == 0) {  // The gradient of a sum.
      const Vec value = splat(load(source, 1)[0]);
      return for_vectors(columns_, [&](int64_t c, int n) INLINE_LAMBDA { store(target + c, value, n); });
    }
    for_vectors(columns_, [&](int64_t c, int n) INLINE_LAMBDA {
      T values[kLanes] = {};
      for (int lane = 0; lane < n; ++lane) values[lane] = source[(c + lane) * column_stride_];
      store(target + c, load(values), n);
    });
  }

  char* data_;
  DType dtype_;
  int64_t row_stride_, column_stride_, columns_;
};

}  // namespace
}  // namespace refseg::cpu
