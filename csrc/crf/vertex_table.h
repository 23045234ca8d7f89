// Numbers the lattice's vertices in the order they are met, so that nearby pixels touch nearby memory.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "crf/buffer.h"

namespace refseg::crf {

// A key's top bits choose its slot, so keys must come scrambled.
using Key = uint64_t;
using Vertex = uint32_t;

// Stands for every vertex that no pixel touches. Its value is always zero, so blurring needs no branch.
constexpr Vertex kAbsent = 0;

class VertexTable {
 public:
  // One more than the highest vertex.
  Vertex size() const { return size_; }
  Key key(Vertex vertex) const { return keys_[vertex]; }

  // Must precede insertions, which check nothing.
  void make_room(size_t insertions) {
    const size_t needed = size_ + insertions;
    if (needed <= keys_.size()) return;
    keys_.resize(std::bit_ceil(needed));
    keys_[kAbsent] = 0;  // Read, and then ignored.
    slots_.assign(keys_.size() * kSlotsPerKey, kAbsent);
    shift_ = 64 - std::countr_zero(slots_.size());
    for (Vertex vertex = kAbsent + 1; vertex < size_; ++vertex) slots_[slot_of(keys_[vertex])] = vertex;
  }

  Vertex find(Key key) const { return slots_[slot_of(key)]; }
  void prefetch(Key key) const { __builtin_prefetch(&slots_[key >> shift_]); }

  // Whether a key is new cannot be predicted, hence arithmetic in place of a branch.
  Vertex insert(Key key) {
    Vertex& slot = slots_[slot_of(key)];
    const Vertex next = size_, is_new = slot == kAbsent, vertex = slot | (next & -is_new);
    keys_[next] = key;
    size_ = next + is_new;
    return slot = vertex;
  }

 private:
  static constexpr size_t kSlotsPerKey = 4;

  // The slot that holds the key, or else the free one that would.
  size_t slot_of(Key key) const {
    size_t slot = key >> shift_;
    // "Taken, and by another key" as one comparison: the two apart are unpredictable.
    while (std::min<Key>(slots_[slot], keys_[slots_[slot]] ^ key) != 0)
      slot = (slot + 1) & (slots_.size() - 1);
    return slot;
  }

  Buffer<Vertex> slots_;
  Buffer<Key> keys_;
  size_t size_ = kAbsent + 1, shift_ = 0;
};

}  // namespace refseg::crf
