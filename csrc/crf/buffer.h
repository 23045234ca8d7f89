// Arrays for the lattice: aligned, so that no bundle straddles two cache lines, and not cleared unless asked.
#pragma once

#include <cstddef>
#include <new>
#include <vector>

namespace refseg::crf {

template <class T>
struct BufferAllocator {
  using value_type = T;
  static constexpr std::align_val_t kCacheLine{64};

  T* allocate(size_t count) { return static_cast<T*>(::operator new(count * sizeof(T), kCacheLine)); }
  void deallocate(T* memory, size_t) { ::operator delete(memory, kCacheLine); }
  void construct(T* element) { ::new (element) T; }

  bool operator==(const BufferAllocator&) const = default;
};

template <class T>
using Buffer = std::vector<T, BufferAllocator<T>>;

}  // namespace refseg::crf
