// Arrays for the lattice, whose speed is that of scattered reads from tens of fresh megabytes.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <new>
#include <vector>

namespace refseg::crf {

// Asks for huge pages, which spare most page faults and address translations.
template <class T>
struct HugePageAllocator {
  using value_type = T;

  T* allocate(size_t count) {
    const size_t unit = alignment(count), bytes = (count * sizeof(T) + unit - 1) / unit * unit;
    void* memory = ::operator new(bytes, std::align_val_t{unit});
#ifdef MADV_HUGEPAGE
    if (unit == kHugePage) madvise(memory, bytes, MADV_HUGEPAGE);  // A hint: refusal is harmless.
#endif
    return static_cast<T*>(memory);
  }
  void deallocate(T* memory, size_t count) { ::operator delete(memory, std::align_val_t{alignment(count)}); }

  // Leaves an element unset unless it is given a value.
  void construct(T* element) { ::new (element) T; }

  bool operator==(const HugePageAllocator&) const = default;

 private:
  static constexpr size_t kCacheLine = 64, kHugePage = 2 << 20;

  static size_t alignment(size_t count) { return count * sizeof(T) < kHugePage / 4 ? kCacheLine : kHugePage; }
};

template <class T>
using Buffer = std::vector<T, HugePageAllocator<T>>;

}  // namespace refseg::crf
