// Reading and writing one sample of a tensor, whatever its strides.
#pragma once

#include "common/problems.h"
#include "cuda/elements.cuh"

namespace refseg::cuda {

// Blocks take pixels or queries this many rows at a time. A thread holds four channels of each in registers.
constexpr int kTile = 8;
using Tile = Quad[kTile];

struct TileRows {
  int64_t first;
  unsigned present;  // A bit for each row.
  DEVICE bool has(int row) const { return present >> row & 1; }
  DEVICE bool full() const { return present == (1 << kTile) - 1; }
};

struct Sample {
  int64_t batch, head;
};

template <class Value>
DEVICE Value of_word(const PerWord<Value>& all, Sample sample, int word) {
  return all.data[sample.batch * all.batch_stride + word * all.word_stride];
}

DEVICE bool is_real(const PerWord<bool>& word_mask, Sample sample, int word) {
  return !word_mask.data || of_word(word_mask, sample, word);
}

// Element by element, for the small tensors.
template <class Element>
class Matrix {
 public:
  DEVICE Matrix(const Matrices& all, Sample sample)
      : given(all.data),
        row_stride(all.row_stride),
        column_stride(all.column_stride),
        data_(static_cast<Element*>(all.data) + sample.batch * all.batch_stride +
              sample.head * all.head_stride) {}

  DEVICE Element* address(int64_t row, int64_t column) const {
    return data_ + row * row_stride + column * column_stride;
  }
  DEVICE float read(int64_t row, int64_t column) const { return given ? float(*address(row, column)) : 0; }
  DEVICE void write(int64_t row, int64_t column, float value) const {
    *address(row, column) = Element(value);
  }

  const bool given;
  const int64_t row_stride, column_stride;

 private:
  Element* data_;
};

// The four columns of a matrix that one thread owns. Columns past the last read as zero and are not written.
template <class Element>
class Strip {
 public:
  DEVICE Strip(const Matrices& all, Sample sample, int columns, int quad = threadIdx.x)
      : data_(Matrix<Element>(all, sample).address(0, quad * kQuad)),
        row_stride_(all.row_stride),
        column_stride_(all.column_stride),
        count_(all.data ? columns - quad * kQuad : 0),
        packed_rows_(packs(column_stride_, row_stride_)) {}

  DEVICE Packed<Element> fetch(int64_t row) const {
    const Element* source = data_ + row * row_stride_;
    if (packed_rows_) return *reinterpret_cast<const Packed<Element>*>(source);
    if (count_ <= 0) return {};
    Four<Element> four{};
    UNROLL for (int k = 0; k < kQuad; ++k) {
      if (k < count_) four[k] = source[k * column_stride_];
    }
    return same_bits<Packed<Element>>(four);
  }

  // Absent rows are not read, and come back zero.
  DEVICE void load(Tile& tile, TileRows rows) const {
    if (rows.full() && packs(row_stride_, column_stride_)) {
      load_columns(tile, rows.first);
      return;
    }
    // Every load is under way before the first is awaited.
    Packed<Element> packed[kTile] = {};
    if (rows.full() && packed_rows_) {
      const Element* source = data_ + rows.first * row_stride_;
      UNROLL for (int row = 0; row < kTile; ++row, source += row_stride_) {
        packed[row] = *reinterpret_cast<const Packed<Element>*>(source);
      }
    } else if (count_ > 0) {
      UNROLL for (int row = 0; row < kTile; ++row) {
        if (rows.has(row)) packed[row] = fetch(rows.first + row);
      }
    }
    UNROLL for (int row = 0; row < kTile; ++row) tile[row] = unpack(packed[row]);
  }

  // Starts a tile on its way to L2. Four neighbouring threads share a sector, so they ask for different rows.
  DEVICE void prefetch_tile(TileRows rows) const {
    UNROLL for (int group = 0; group < kTile; group += 4) {
      const int row = group + threadIdx.x % 4;
      if (packed_rows_ && rows.has(row)) prefetch(data_ + (rows.first + row) * row_stride_);
    }
  }

  // Only results are stored to, and they are contiguous.
  DEVICE void store(int64_t row, Quad quad) const {
    Element* target = data_ + row * row_stride_;
    const Packed<Element> packed = pack<Element>(quad);
    if (packed_rows_) {
      *reinterpret_cast<Packed<Element>*>(target) = packed;
    } else if (count_ > 0) {
      const auto four = same_bits<Four<Element>>(packed);
      UNROLL for (int k = 0; k < kQuad; ++k) {
        if (k < count_) target[k] = four[k];
      }
    }
  }

  DEVICE void store(TileRows rows, const Tile& tile) const {
    if (rows.full() && packed_rows_) {
      Element* target = data_ + rows.first * row_stride_;
      UNROLL for (int row = 0; row < kTile; ++row, target += row_stride_) {
        *reinterpret_cast<Packed<Element>*>(target) = pack<Element>(tile[row]);
      }
    } else if (count_ > 0) {
      UNROLL for (int row = 0; row < kTile; ++row) {
        if (rows.has(row)) store(rows.first + row, tile[row]);
      }
    }
  }

 private:
  // Whether one aligned access moves four elements along an axis.
  DEVICE bool packs(int64_t stride, int64_t other_stride) const {
    return count_ >= kQuad && stride == 1 && other_stride % kQuad == 0 &&
           reinterpret_cast<uintptr_t>(data_) % sizeof(Packed<Element>) == 0;
  }

  // For channels-first images, where a channel's pixels are neighbours.
  DEVICE void load_columns(Tile& tile, int64_t first) const {
    UNROLL for (int k = 0; k < kQuad; ++k) {
      const auto* column = reinterpret_cast<const Packed<Element>*>(data_ + k * column_stride_ + first);
      UNROLL for (int group = 0; group < kTile / kQuad; ++group) {
        const Quad quad = unpack(column[group]);
        UNROLL for (int row = 0; row < kQuad; ++row) tile[group * kQuad + row][k] = quad[row];
      }
    }
  }

  Element* data_;
  int64_t row_stride_, column_stride_;
  int count_;
  bool packed_rows_;
};

}  // namespace refseg::cuda
