// A frozen batch norm, its shortcut and its activation, in one pass over contiguous rows.
#pragma once

#include "cpu/tasks.h"

namespace refseg::cpu {
namespace {

INLINE Vec leaky(Vec x, float slope) { return x > 0 ? x : x * slope; }

void frozen_norm(const FrozenNorm& p) {
  const int64_t C = p.channels;
  Buffer<float> buffer(C);
  float* scales = buffer.get();
  for (int64_t c = 0; c < C; ++c) scales[c] = p.weight[c] / __builtin_sqrtf(p.variance[c] + p.eps);
  Chunks(1, p.count, 4 * C).run([&](int64_t, int64_t, RowSet rows) {
    with_type(p.rows.dtype, p.rows.data, [&]<class T>(const T* data) INLINE_LAMBDA {
      const FrozenNorm q = p;  // A copy, which no store can alias.
      const T* shortcut = static_cast<const T*>(q.shortcut.data);
      T* result = static_cast<T*>(q.activated.data);
      for (int64_t at = rows.first * C; at < (rows.first + rows.count) * C; at += C) {
        for_vectors(C, [&](int64_t c, int n) INLINE_LAMBDA {
          const Vec normed =
              (load(data + at + c, n) - load(q.mean + c, n)) * load(scales + c, n) + load(q.bias + c, n);
          const Vec added = shortcut ? load(shortcut + at + c, n) : Vec{};
          store(result + at + c,
                q.shortcut_last ? leaky(normed, q.slope) + added : leaky(normed + added, q.slope), n);
        });
      }
    });
  });
}

}  // namespace
}  // namespace refseg::cpu
