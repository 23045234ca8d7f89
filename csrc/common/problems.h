// What a kernel is given. Plain data only: this header is compiled per instruction set and by nvcc.
#pragma once

#include <cstdint>

namespace refseg {

enum class DType : int { float32, bfloat16, float16 };

// A batch of matrices, with strides in elements. Inputs have any strides; outputs are contiguous and
// uninitialised. `data` is null for a gradient that was not given, which counts as zeros.
struct Matrices {
  void* data;
  DType dtype;
  int64_t batch_stride, head_stride, row_stride, column_stride;
};

// One value per word, [B,T]. A null mask means that every word is real.
template <class Value>
struct PerWord {
  const Value* data;
  int64_t batch_stride, word_stride;
};

// query_attention; or propagate, where `parents` is set, there is one head and the queries are words too.
struct WordAttention {
  int64_t batch, heads, query_count, word_count, channels, value_channels;
  Matrices queries, keys, values;
  PerWord<bool> word_mask;
  PerWord<int64_t> parents;
  float scale, alpha;
};
struct WordAttentionForward : WordAttention {
  Matrices output, weights;
};
struct WordAttentionBackward : WordAttention {
  Matrices grad_output, grad_weights;
  Matrices grad_queries, grad_keys, grad_values;
  Matrices weights;  // The forward's, if they were kept. A kernel may compute them again instead.
};

// Below, `attention` and its gradient are float32 whatever the other tensors are.
struct WordsAndPixels {
  int64_t batch, word_count, pixel_count, channels;
  PerWord<bool> word_mask;
};

struct Gather : WordsAndPixels {
  Matrices words, pixels;
  float scale;
};
struct GatherForward : Gather {
  Matrices nodes, attention;
};
struct GatherBackward : Gather {
  Matrices grad_nodes, grad_attention, nodes, attention;
  Matrices grad_words, grad_pixels;
};

constexpr float kSmallestNorm = 1e-6f;

struct Distribute : WordsAndPixels {
  Matrices attention, nodes;
  bool normalize;
};
struct DistributeForward : Distribute {
  Matrices pixels;
};
struct DistributeBackward : Distribute {
  Matrices grad_pixels;
  Matrices grad_attention, grad_nodes;
};

}  // namespace refseg
