// Softmax over words: query_attention (VLT Eq. 2-3) and, with a tree, propagate (LSCM Eq. 4-8).
#include "cuda/merge.cuh"

namespace refseg::cuda {
namespace {

// The mixing weights are those that multiply the values: with a tree, adjacency + I.
enum Table { kSoftmax, kMixing, kGradScores, kTables };

// One tile of queries. The first warp works on its tables: a lane keeps to one query and every fourth word.
class Queries {
 public:
  DEVICE Queries(const WordAttention& problem, const Block& block, int64_t first)
      : rows(block.tile_rows(first)),
        live{first, rows.present & (problem.parents.data ? unsigned(block.real_words >> first) : ~0u)},
        index(first + lane() % kTile),
        is_live(live.has(lane() % kTile)),
        p(problem),
        block_(block) {}

  // From the scores that `dots` left, to kSoftmax and kMixing. `visit(word, weight)` sees the live weights.
  template <class Visit>
  DEVICE void weigh(Visit visit) const {
    float *softmax = block_.table(kSoftmax), *mixing = block_.table(kMixing);
    float peak = -INFINITY, total = 0;
    for_each_cell([&](int cell, int) {
      softmax[cell] = block_.total(cell) * p.scale;
      peak = fmaxf(peak, softmax[cell]);
    });
    peak = lane_max<kTile>(peak);
    for_each_cell([&](int cell, int) {
      softmax[cell] = expf(softmax[cell] - peak);
      total += softmax[cell];
    });
    const float inverse = 1 / lane_sum<kTile>(total);
    for_each_cell([&](int cell, int word) {
      softmax[cell] = is_live ? softmax[cell] * inverse : 0;
      const float weight = softmax[cell] * tree_weight(word);
      mixing[cell] = p.parents.data && word == index ? weight + 1 : weight;
      if (is_live) visit(word, weight);
    });
  }

  // From the gradient of the mixing weights that `dots` left, to kGradScores.
  template <class Element>
  DEVICE void weigh_backward(const Matrix<Element>& grad_weights) const {
    float *softmax = block_.table(kSoftmax), *gradient = block_.table(kGradScores);
    float delta = 0;
    for_each_cell([&](int cell, int word) {
      gradient[cell] =
          is_live ? (block_.total(cell) + grad_weights.read(index, word)) * tree_weight(word) : 0;
      delta += softmax[cell] * gradient[cell];
    });
    delta = lane_sum<kTile>(delta);
    for_each_cell(
        [&](int cell, int) { gradient[cell] = softmax[cell] * (gradient[cell] - delta) * p.scale; });
  }

  // result = tableᵀ · words. A padded query's row is zero by selection, as a real word may hold NaN.
  template <class Element>
  DEVICE void spread(Table table, const Strip<Element>& words, const Strip<Element>& result) const {
    Tile tile = {};
    if (live.present) block_.spread(block_.table(table), words, tile);
    UNROLL for (int row = 0; row < kTile; ++row) {
      if (!live.has(row)) tile[row] = {};
    }
    result.store(rows, tile);
  }

  // With a tree the queries are words, and the padded ones are not live.
  const TileRows rows, live;
  // This lane's query.
  const int64_t index;
  const bool is_live;

 private:
  template <class Visit>
  DEVICE void for_each_cell(Visit visit) const {
    NO_UNROLL for (int cell = lane(); cell < block_.cells(); cell += kWarp)
        visit(cell, block_.word(cell / kTile));
  }

  DEVICE float tree_weight(int word) const {
    if (!p.parents.data || !is_live) return 1;
    const bool joined =
        of_word(p.parents, block_.sample, index) == word || of_word(p.parents, block_.sample, word) == index;
    return joined && word != index ? 1 : p.alpha;
  }

  const WordAttention& p;
  const Block& block_;
};

template <class Element>
__global__ void __launch_bounds__(kMaxThreads, 1)
    word_attention(const WordAttentionForward p, const Plan plan) {
  const Block block(plan);
  const auto strip = [&](const Matrices& all, int columns) {
    return Strip<Element>(all, block.sample, columns);
  };
  const Matrix<Element> weights(p.weights, block.sample);

  for (int64_t first = block.begin; first < block.end; first += kTile) {
    const Queries queries(p, block, first);
    if (queries.live.present) {
      Tile tile;
      strip(p.queries, p.channels).prefetch_tile(block.tile_rows(first + kTile));
      strip(p.queries, p.channels).load(tile, queries.live);
      block.dots(strip(p.keys, p.channels), tile);
      __syncthreads();
      if (warp() == 0)
        queries.weigh([&](int word, float weight) { weights.write(queries.index, word, weight); });
      __syncthreads();
    }
    queries.spread(kMixing, strip(p.values, p.value_channels), strip(p.output, p.value_channels));
    if (!queries.rows.has(lane() % kTile)) continue;
    for (int word = threadIdx.x / kTile; word < plan.words; word += blockDim.x / kTile) {
      if (!queries.is_live || block.is_padded(word)) weights.write(queries.index, word, 0);
    }
  }
}

template <class Element>
__global__ void __launch_bounds__(kMaxThreads, 1)
    word_attention_backward(const WordAttentionBackward p, const Plan plan, const SumsPlan key_plan,
                            const SumsPlan value_plan) {
  const Block block(plan);
  const auto strip = [&](const Matrices& all, int columns) {
    return Strip<Element>(all, block.sample, columns);
  };
  const WordSums grad_keys(block, key_plan), grad_values(block, value_plan);

  for (int64_t first = block.begin; first < block.end; first += kTile) {
    const Queries queries(p, block, first);
    if (queries.live.present) {
      Tile tile;
      strip(p.grad_output, p.value_channels).prefetch_tile(queries.live);
      strip(p.queries, p.channels).load(tile, queries.live);
      // Recomputed: the stored weights are rounded, and the tree may have zeroed some.
      block.dots(strip(p.keys, p.channels), tile);
      __syncthreads();
      if (warp() == 0) queries.weigh([](int, float) {});
      __syncthreads();
      strip(p.grad_output, p.value_channels).load(tile, queries.live);
      block.dots(strip(p.values, p.value_channels), tile);
      grad_values.collect(block.table(kMixing), tile);
      __syncthreads();
      if (warp() == 0) queries.weigh_backward(Matrix<Element>(p.grad_weights, block.sample));
      __syncthreads();
      // From the cache again: two tiles do not fit in the registers.
      strip(p.queries, p.channels).load(tile, queries.live);
      grad_keys.collect(block.table(kGradScores), tile);
    }
    queries.spread(kGradScores, strip(p.keys, p.channels), strip(p.grad_queries, p.channels));
  }
  grad_keys.finish<Element>();
  grad_values.finish<Element>();
}

Work query_work(const WordAttention& p, int64_t fewest_chunk_rows) {
  return {p.batch,     p.heads, p.word_count,     p.query_count, std::max(p.channels, p.value_channels),
          p.word_mask, kTables, fewest_chunk_rows};
}

}  // namespace

void enqueue(const WordAttentionForward& p, Queue& queue) {
  const Plan plan = make_plan(query_work(p, kTile), queue);
  launch(FOR_DTYPE(word_attention, p.keys.dtype), plan.shape(), queue, p, plan);
}

void enqueue(const WordAttentionBackward& p, Queue& queue) {
  // Up to a sentence's worth of queries stay in one block, so that nothing is left to merge.
  Plan plan = make_plan(query_work(p, kMaxWords), queue);
  const bool merged = plan.chunks > 1;
  const SumsPlan grad_keys = plan_sums(plan, queue, p.grad_keys, p.channels, merged, p.value_channels);
  const SumsPlan grad_values = plan_sums(plan, queue, p.grad_values, p.value_channels, merged);
  launch(FOR_DTYPE(word_attention_backward, p.keys.dtype), plan.shape(), queue, p, plan, grad_keys,
         grad_values);
  enqueue_merge(plan, grad_keys, queue);
  enqueue_merge(plan, grad_values, queue);
}

}  // namespace refseg::cuda
