// Results of the form [word][channel] that are sums over all rows. Each block sums its own chunk, and a
// second launch merges the chunks in a fixed order: no atomics, so the bits repeat.
#pragma once

#include "cuda/block.cuh"

namespace refseg::cuda {

struct SumsPlan {
  Matrices result;
  int columns, quads;
  // The first `held` slots are summed in shared memory, and the others in place in the workspace.
  int held, shared_offset;
  // Whether the blocks leave their sums in the workspace, for a merge, or write the result themselves.
  bool merged;
  Quad* workspace;  // [block][word][quad]

  DEVICE Quad* of_block(const Plan& plan, int64_t block) const {
    return workspace + block * (plan.words * quads);
  }
};

// Adds to the plan's shared memory. `later_columns` are those of the sums that will be planned after these.
inline SumsPlan plan_sums(Plan& plan, Queue& queue, const Matrices& result, int64_t columns, bool merged,
                          int64_t later_columns = 0) {
  SumsPlan sums{result, int(columns), int(ceil_div(columns, kQuad)), 0, plan.shared_floats, merged, nullptr};
  if (columns == 0) return sums;
  const int word_floats = (sums.quads + ceil_div(later_columns, kQuad)) * kQuad;
  sums.held = std::min(plan.words, (kMaxSharedFloats - plan.shared_floats) / word_floats);
  plan.shared_floats += sums.held * sums.quads * kQuad;
  if (merged || sums.held < plan.words) {
    const int64_t floats = plan.samples * plan.chunks * plan.words * sums.quads * kQuad;
    sums.workspace = reinterpret_cast<Quad*>(queue.workspace(floats));
  }
  return sums;
}

// A thread touches only its own four channels, so nothing here needs a barrier.
class WordSums {
 public:
  DEVICE WordSums(const Block& block, const SumsPlan& sums) : block_(block), sums_(sums) {
    for_each_sum([](int, Quad& sum) { sum = {}; });
  }

  // sums = sums * decay + table · tile, where `decay` is a table too, or null for 1.
  DEVICE void collect(const float* table, const Tile& tile, const float* decay = nullptr) const {
    for_each_sum([&](int slot, Quad& running) {
      const Quad before = running;
      Quad sum{};
      Block::for_each_weight(table, slot,
                             [&](int row, float weight) { add_product(sum, weight, tile[row]); });
      add_product(sum, decay ? decay[slot * kTile] : 1, before);
      running = sum;
    });
  }

  DEVICE void leave_for_merge() const {
    for_each_sum([&](int slot, Quad& sum) {
      if (slot < sums_.held) in_workspace(slot) = sum;
    });
  }

  template <class Element>
  DEVICE void finish() const {
    if (sums_.merged) return leave_for_merge();
    const Strip<Element> result(sums_.result, block_.sample, sums_.columns);
    for_each_sum([&](int slot, Quad sum) { result.store(block_.word(slot), sum); });
    NO_UNROLL for (int word = 0; word < block_.plan.words; ++word) {
      if (block_.is_padded(word)) result.store(word, Quad{});
    }
  }

 private:
  DEVICE Quad& in_workspace(int slot) const {
    return sums_.of_block(block_.plan, blockIdx.x)[block_.word(slot) * sums_.quads + threadIdx.x];
  }

  // Two loops, so that each one's memory space is known when it is compiled.
  template <class Visit>
  DEVICE void for_each_sum(Visit visit) const {
    if (int(threadIdx.x) >= sums_.quads) return;
    Quad* held = reinterpret_cast<Quad*>(shared_memory() + sums_.shared_offset) + threadIdx.x;
    int slot = 0;
    NO_UNROLL for (; slot < block_.count && slot < sums_.held; ++slot) visit(slot, held[slot * sums_.quads]);
    NO_UNROLL for (; slot < block_.count; ++slot) visit(slot, in_workspace(slot));
  }

  const Block& block_;
  const SumsPlan& sums_;
};

}  // namespace refseg::cuda
