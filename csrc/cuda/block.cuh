// One block's share of a plan, and the products between its tiles and its sentence.
//
// The real words are numbered by slot, 0 to count - 1, so a padded word is never read and costs nothing.
// A table, in shared memory, has one float for each cell = slot * kTile + row.
#pragma once

#include "cuda/plan.cuh"

namespace refseg::cuda {

class Block {
 public:
  DEVICE explicit Block(const Plan& block_plan)
      : plan(block_plan),
        sample(plan.sample(blockIdx.x / plan.chunks)),
        begin(blockIdx.x % plan.chunks * plan.chunk_rows),
        end(begin + plan.chunk_rows < plan.rows ? begin + plan.chunk_rows : plan.rows) {
    UNROLL for (int first = 0; first < kMaxWords; first += kWarp) {
      const int word = first + lane();
      const bool real = word < plan.words && is_real(plan.word_mask, sample, word);
      const unsigned ballot = __ballot_sync(kAllLanes, real);
      if (real && warp() == 0) word_list()[count + __popc(ballot & ((1u << lane()) - 1))] = word;
      count += __popc(ballot);
      real_words |= uint64_t{ballot} << first;
    }
    __syncthreads();
  }

  DEVICE int word(int slot) const { return word_list()[slot]; }
  DEVICE bool is_padded(int word) const { return !(real_words >> word & 1); }
  DEVICE int cells() const { return count * kTile; }
  DEVICE float* table(int index) const { return shared_memory() + plan.table_offset(index); }

  // No row is present in a tile past the chunk's end.
  DEVICE TileRows tile_rows(int64_t first) const {
    const int64_t left = end - first;
    return {first, left <= 0 ? 0 : (1u << (left < kTile ? left : kTile)) - 1};
  }

  // Each word's dot product with each row. After a barrier, `total(cell)` has them.
  template <class Element>
  DEVICE void dots(const Strip<Element>& words, const Tile& tile) const {
    for_each_word(words, [&](int slot, Quad word) {
      float shares[kTile];
      UNROLL for (int row = 0; row < kTile; ++row) shares[row] = dot(word, tile[row]);
      sum_over_warp(slot, shares);
    });
  }

  DEVICE float total(int cell) const {
    float sum = 0;
    for (int index = 0; index < warp_count(); ++index) sum += partials(index)[cell];
    return sum;
  }

  // The dot products of two tiles, row by row. After a barrier, `row_total(which)` has row `lane() % kTile`.
  DEVICE void row_dots(int which, const Tile& a, const Tile& b) const {
    float shares[kTile];
    UNROLL for (int row = 0; row < kTile; ++row) shares[row] = dot(a[row], b[row]);
    sum_over_warp(plan.words + which, shares);
  }

  DEVICE float row_total(int which) const { return total((plan.words + which) * kTile + lane() % kTile); }

  // tile += tableᵀ · words
  template <class Element>
  DEVICE void spread(const float* table, const Strip<Element>& words, Tile& tile) const {
    for_each_word(words, [&](int slot, Quad word) {
      for_each_weight(table, slot, [&](int row, float weight) { add_product(tile[row], weight, word); });
    });
  }

  // One word's line of a table, in two wide loads that the whole warp shares.
  template <class Visit>
  DEVICE static void for_each_weight(const float* table, int slot, Visit visit) {
    UNROLL for (int first = 0; first < kTile; first += kQuad) {
      const Quad weights = *reinterpret_cast<const Quad*>(table + slot * kTile + first);
      UNROLL for (int k = 0; k < kQuad; ++k) visit(first + k, weights[k]);
    }
  }

  const Plan& plan;
  const Sample sample;
  const int64_t begin, end;
  int count = 0;
  uint64_t real_words = 0;  // A bit for each word.

 private:
  DEVICE static int* word_list() { return reinterpret_cast<int*>(shared_memory()); }
  DEVICE float* partials(int warp_index) const {
    return shared_memory() + plan.partials_offset() + warp_index * plan.partial_floats();
  }

  // The words stay in the cache, as shared memory cannot hold them. Each is fetched a turn ahead.
  template <class Element, class Visit>
  DEVICE void for_each_word(const Strip<Element>& words, Visit visit) const {
    if (count == 0) return;
    Packed<Element> next = words.fetch(word(0));
    NO_UNROLL for (int slot = 0; slot < count; ++slot) {
      const Quad current = unpack(next);
      if (slot + 1 < count) next = words.fetch(word(slot + 1));
      visit(slot, current);
    }
  }

  // Eight sums in 9 shuffles, not 40: at each step a lane hands half of its rows to its partner.
  DEVICE void sum_over_warp(int slot, float (&shares)[kTile]) const {
    constexpr int kLanesPerRow = kWarp / kTile;
    UNROLL for (int half = kTile / 2; half > 0; half /= 2) {
      const bool upper = lane() & half * kLanesPerRow;
      UNROLL for (int row = 0; row < kTile / 2; ++row) {
        if (row >= half) continue;
        const float low = shares[row], high = shares[row + half];
        shares[row] =
            (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, half * kLanesPerRow);
      }
    }
    const float sum = lane_sum<1, kLanesPerRow>(shares[0]);
    if (lane() % kLanesPerRow == 0) partials(warp())[slot * kTile + lane() / kLanesPerRow] = sum;
  }
};

}  // namespace refseg::cuda
