// The four operators as torch sees them, for every native backend: check, allocate, and hand the problem to
// `Device::run(problem, call)`. Only value_channels may be zero: Python keeps other empty inputs away.
#pragma once

#include <tuple>

#include "common/tensors.h"

namespace refseg {

template <class Device>
class Operators {
 protected:
  using Pair = std::tuple<Tensor, Tensor>;
  using Triple = std::tuple<Tensor, Tensor, Tensor>;

  // The sizes of a word attention tensor, with the head axis if the queries have one.
  struct HeadedSizes {
    HeadedSizes(const Tensor& queries, int64_t rows, int64_t columns)
        : rank(queries.dim()), sizes{queries.size(0), queries.size(1)} {
      sizes[rank - 2] = rows;
      sizes[rank - 1] = columns;
    }
    operator Sizes() const { return Sizes(sizes, rank); }
    int64_t rank, sizes[4];
  };

  static void read(WordAttention& p, const Call& call, const Tensor& queries, const Tensor& keys,
                   const Tensor& values, const OptionalTensor& parents, const OptionalTensor& word_mask,
                   double alpha, double scale) {
    const int64_t rank = queries.dim();
    STD_TORCH_CHECK((rank == 3 || (rank == 4 && !parents)) && keys.dim() == rank && values.dim() == rank,
                    "the tensors' ranks do not match");
    STD_TORCH_CHECK(queries.numel() > 0 && keys.numel() > 0, "the kernels take no empty tensors");
    p.batch = queries.size(0);
    p.heads = rank == 4 ? queries.size(1) : 1;
    p.word_count = keys.size(rank - 2);
    p.query_count = parents ? p.word_count : queries.size(rank - 2);
    p.channels = queries.size(rank - 1);
    p.value_channels = values.size(rank - 1);
    p.queries = call.read(queries, HeadedSizes(queries, p.query_count, p.channels));
    p.keys = call.read(keys, HeadedSizes(queries, p.word_count, p.channels));
    p.values = call.read(values, HeadedSizes(queries, p.word_count, p.value_channels));
    p.word_mask = call.read_per_word<bool>(word_mask, p.batch, p.word_count);
    p.parents = call.read_per_word<int64_t>(parents, p.batch, p.word_count);
    p.scale = scale;
    p.alpha = alpha;
  }

  static void read(WordsAndPixels& p, const Call& call, const Tensor& words, int64_t pixel_count,
                   const OptionalTensor& word_mask) {
    STD_TORCH_CHECK(words.dim() == 3, "the tensors' ranks do not match");
    STD_TORCH_CHECK(words.numel() > 0 && pixel_count > 0, "the kernels take no empty tensors");
    p = {words.size(0), words.size(1), pixel_count, words.size(2),
         call.read_per_word<bool>(word_mask, words.size(0), words.size(1))};
  }

  static void read(Gather& p, const Call& call, const Tensor& words, const Tensor& pixels,
                   const OptionalTensor& word_mask, double scale) {
    read(p, call, words, pixels.size(1), word_mask);
    p.words = call.read(words, {p.batch, p.word_count, p.channels});
    p.pixels = call.read(pixels, {p.batch, p.pixel_count, p.channels});
    p.scale = scale;
  }

  static void read(Distribute& p, const Call& call, const Tensor& attention, const Tensor& nodes,
                   const OptionalTensor& word_mask, bool normalize) {
    read(p, call, nodes, attention.size(2), word_mask);
    p.attention = call.read_float32(attention, {p.batch, p.word_count, p.pixel_count});
    p.nodes = call.read(nodes, {p.batch, p.word_count, p.channels});
    p.normalize = normalize;
  }

  // With no parents, this is query_attention.
  static Pair propagate(Tensor queries, Tensor keys, Tensor values, OptionalTensor parents,
                        OptionalTensor word_mask, double alpha, double scale) {
    const Call call(queries);
    WordAttentionForward p;
    read(p, call, queries, keys, values, parents, word_mask, alpha, scale);
    Pair results{call.allocate(p.output, HeadedSizes(queries, p.query_count, p.value_channels)),
                 call.allocate(p.weights, HeadedSizes(queries, p.query_count, p.word_count))};
    Device::run(p, call);
    return results;
  }

  static Triple attention_backward(const OptionalTensor& grad_output, const OptionalTensor& grad_weights,
                                   const OptionalTensor& weights, const Tensor& queries, const Tensor& keys,
                                   const Tensor& values, const OptionalTensor& parents,
                                   const OptionalTensor& word_mask, double alpha, double scale) {
    const Call call(queries);
    WordAttentionBackward p;
    read(p, call, queries, keys, values, parents, word_mask, alpha, scale);
    p.grad_output = call.read(grad_output, HeadedSizes(queries, p.query_count, p.value_channels));
    p.grad_weights = call.read(grad_weights, HeadedSizes(queries, p.query_count, p.word_count));
    p.weights = call.read(weights, HeadedSizes(queries, p.query_count, p.word_count));
    Triple results{call.allocate(p.grad_queries, queries.sizes()), call.allocate(p.grad_keys, keys.sizes()),
                   call.allocate(p.grad_values, values.sizes())};
    Device::run(p, call);
    return results;
  }

  // The adjacency is not kept, as the tree may have zeroed some of the softmax.
  static Triple propagate_backward(OptionalTensor grad_output, OptionalTensor grad_weights, Tensor queries,
                                   Tensor keys, Tensor values, OptionalTensor parents,
                                   OptionalTensor word_mask, double alpha, double scale) {
    return attention_backward(grad_output, grad_weights, std::nullopt, queries, keys, values, parents,
                              word_mask, alpha, scale);
  }

  static Pair query_attention(Tensor queries, Tensor keys, Tensor values, OptionalTensor word_mask,
                              double scale) {
    return propagate(queries, keys, values, std::nullopt, word_mask, 1, scale);
  }

  static Triple query_attention_backward(OptionalTensor grad_output, OptionalTensor grad_weights,
                                         Tensor weights, Tensor queries, Tensor keys, Tensor values,
                                         OptionalTensor word_mask, double scale) {
    return attention_backward(grad_output, grad_weights, weights, queries, keys, values, std::nullopt,
                              word_mask, 1, scale);
  }

  static Pair gather(Tensor words, Tensor pixels, OptionalTensor word_mask, double scale) {
    const Call call(words);
    GatherForward p;
    read(p, call, words, pixels, word_mask, scale);
    Pair results{call.allocate(p.nodes, words.sizes()),
                 call.allocate_float32(p.attention, {p.batch, p.word_count, p.pixel_count})};
    Device::run(p, call);
    return results;
  }

  static Pair gather_backward(OptionalTensor grad_nodes, OptionalTensor grad_attention, Tensor nodes,
                              Tensor attention, Tensor words, Tensor pixels, OptionalTensor word_mask,
                              double scale) {
    const Call call(words);
    GatherBackward p;
    read(p, call, words, pixels, word_mask, scale);
    p.nodes = call.read(nodes, words.sizes());
    p.attention = call.read_float32(attention, {p.batch, p.word_count, p.pixel_count});
    p.grad_nodes = call.read(grad_nodes, words.sizes());
    p.grad_attention = call.read_float32(grad_attention, attention.sizes());
    Pair results{call.allocate(p.grad_words, words.sizes()), call.allocate(p.grad_pixels, pixels.sizes())};
    Device::run(p, call);
    return results;
  }

  static Tensor distribute(Tensor attention, Tensor nodes, OptionalTensor word_mask, bool normalize) {
    const Call call(nodes);
    DistributeForward p;
    read(p, call, attention, nodes, word_mask, normalize);
    Tensor pixels = call.allocate(p.pixels, {p.batch, p.pixel_count, p.channels});
    Device::run(p, call);
    return pixels;
  }

  static Pair distribute_backward(Tensor grad_pixels, Tensor attention, Tensor nodes,
                                  OptionalTensor word_mask, bool normalize) {
    const Call call(nodes);
    DistributeBackward p;
    read(p, call, attention, nodes, word_mask, normalize);
    p.grad_pixels = call.read(grad_pixels, {p.batch, p.pixel_count, p.channels});
    Pair results{call.allocate_float32(p.grad_attention, attention.sizes()),
                 call.allocate(p.grad_nodes, nodes.sizes())};
    Device::run(p, call);
    return results;
  }

 public:
  static void define(torch::stable::detail::StableLibrary& library) {
    library.def(
        "query_attention(Tensor queries, Tensor keys, Tensor values, Tensor? word_mask, float scale)"
        " -> (Tensor, Tensor)");
    library.def(
        "query_attention_backward(Tensor? grad_output, Tensor? grad_weights, Tensor weights, Tensor queries,"
        " Tensor keys, Tensor values, Tensor? word_mask, float scale) -> (Tensor, Tensor, Tensor)");
    library.def(
        "propagate(Tensor queries, Tensor keys, Tensor nodes, Tensor? parents, Tensor? word_mask,"
        " float alpha, float scale) -> (Tensor, Tensor)");
    library.def(
        "propagate_backward(Tensor? grad_mixed, Tensor? grad_adjacency, Tensor queries, Tensor keys,"
        " Tensor nodes, Tensor? parents, Tensor? word_mask, float alpha, float scale)"
        " -> (Tensor, Tensor, Tensor)");
    library.def("gather(Tensor words, Tensor pixels, Tensor? word_mask, float scale) -> (Tensor, Tensor)");
    library.def(
        "gather_backward(Tensor? grad_nodes, Tensor? grad_attention, Tensor nodes, Tensor attention,"
        " Tensor words, Tensor pixels, Tensor? word_mask, float scale) -> (Tensor, Tensor)");
    library.def("distribute(Tensor attention, Tensor nodes, Tensor? word_mask, bool normalize) -> Tensor");
    library.def(
        "distribute_backward(Tensor grad_pixels, Tensor attention, Tensor nodes, Tensor? word_mask,"
        " bool normalize) -> (Tensor, Tensor)");
  }

  static void implement(torch::stable::detail::StableLibrary& library) {
    library.impl("query_attention", TORCH_BOX(&query_attention));
    library.impl("query_attention_backward", TORCH_BOX(&query_attention_backward));
    library.impl("propagate", TORCH_BOX(&propagate));
    library.impl("propagate_backward", TORCH_BOX(&propagate_backward));
    library.impl("gather", TORCH_BOX(&gather));
    library.impl("gather_backward", TORCH_BOX(&gather_backward));
    library.impl("distribute", TORCH_BOX(&distribute));
    library.impl("distribute_backward", TORCH_BOX(&distribute_backward));
  }
};

}  // namespace refseg
