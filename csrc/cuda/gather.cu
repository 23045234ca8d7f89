// LSCM Eq. 1-3: one read of the pixels forward, one read and one write backward.
#include <cfloat>

#include "cuda/merge.cuh"

namespace refseg::cuda {
namespace {

// A chunk's softmax so far, for one word: its sums are of exp(score - peak), whose total is `total`.
struct ChunkSoftmax {
  float peak, total;
};

enum ForwardTable { kTerms, kDecay, kPeaks, kTotals, kForwardTables };

// Leaves the raw scores in `attention`, and each chunk's sums and softmax, [sample][word][chunk].
template <class Element>
__global__ void __launch_bounds__(kMaxThreads, 1)
    gather_chunks(const GatherForward p, const Plan plan, const SumsPlan node_plan, ChunkSoftmax* softmaxes) {
  const Block block(plan);
  const Strip<Element> words(p.words, block.sample, p.channels), pixels(p.pixels, block.sample, p.channels);
  const Matrix<float> scores(p.attention, block.sample);
  const WordSums nodes(block, node_plan);
  float *terms = block.table(kTerms), *decay = block.table(kDecay);
  // A cell of these two is only ever touched by one thread.
  float *peaks = block.table(kPeaks), *totals = block.table(kTotals);
  for (int cell = threadIdx.x; cell < block.cells(); cell += blockDim.x) {
    peaks[cell] = -FLT_MAX;  // Finite, or a first tile of -inf scores would give NaN.
    totals[cell] = 0;
  }

  for (int64_t first = block.begin; block.count && first < block.end; first += kTile) {
    const TileRows rows = block.tile_rows(first);
    Tile tile;
    pixels.prefetch_tile(block.tile_rows(first + kTile));
    pixels.load(tile, rows);
    block.dots(words, tile);
    __syncthreads();
    // Whole warps loop, for the shuffles.
    for (int cell = threadIdx.x; cell - lane() < block.cells(); cell += blockDim.x) {
      const bool present = cell < block.cells() && rows.has(cell % kTile);
      const float score = present ? block.total(cell) * p.scale : -INFINITY;
      if (present) scores.write(block.word(cell / kTile), first + cell % kTile, score);
      const float tile_peak = lane_max<1, kTile>(score);
      if (cell >= block.cells()) continue;
      const float peak = fmaxf(peaks[cell], tile_peak);
      const float shrink = expf(peaks[cell] - peak), term = expf(score - peak);
      terms[cell] = term;
      decay[cell] = shrink;
      peaks[cell] = peak;
      totals[cell] = totals[cell] * shrink + term;
    }
    __syncthreads();
    nodes.collect(terms, tile, decay);
  }

  nodes.leave_for_merge();
  for (int cell = threadIdx.x; cell - lane() < block.cells(); cell += blockDim.x) {
    const float total = lane_sum<1, kTile>(cell < block.cells() ? totals[cell] : 0);
    if (cell >= block.cells() || cell % kTile) continue;
    const int64_t line = block.sample.batch * plan.words + block.word(cell / kTile);
    softmaxes[line * plan.chunks + blockIdx.x % plan.chunks] = {peaks[cell], total};
  }
}

// Joins the chunks' softmaxes, merges the nodes under it, and turns the scores into attention.
template <class Element>
__global__ void __launch_bounds__(kMaxMergeThreads)
    gather_merge(const GatherForward p, const Plan plan, const SumsPlan node_plan, ChunkSoftmax* softmaxes) {
  const MergeBlock block(plan, node_plan);
  const ChunkSoftmax* chunks = softmaxes + (block.sample_index * plan.words + block.word) * plan.chunks;
  float peak = -FLT_MAX, total = 0;
  if (block.real) {
    for (int chunk = lane(); chunk < plan.chunks; chunk += kWarp) peak = fmaxf(peak, chunks[chunk].peak);
    peak = lane_max(peak);
    for (int chunk = lane(); chunk < plan.chunks; chunk += kWarp) {
      total += chunks[chunk].total * expf(chunks[chunk].peak - peak);
    }
    total = lane_sum(total);
  }
  const float inverse = 1 / total;
  float* attention = Matrix<float>(p.attention, block.sample).address(block.word, 0);
  for (int64_t n = block.segment * blockDim.x + threadIdx.x; n < plan.rows;
       n += block.segments * blockDim.x) {
    attention[n] = block.real ? expf(attention[n] - peak) * inverse : 0;
  }
  block.merge<Element>([&](int chunk) { return expf(chunks[chunk].peak - peak) * inverse; });
}

constexpr int kDeltaThreads = 256;

// The softmax's δ for one word a block. Both results carry gradients, so it has two terms.
template <class Element>
__global__ void __launch_bounds__(kDeltaThreads) gather_deltas(const GatherBackward p, float* deltas) {
  const Sample sample{blockIdx.x / unsigned(p.word_count), 0};
  const int word = blockIdx.x % unsigned(p.word_count);
  if (!is_real(p.word_mask, sample, word)) return;
  const Matrix<Element> nodes(p.nodes, sample), grad_nodes(p.grad_nodes, sample);
  const Matrix<float> attention(p.attention, sample), grad_attention(p.grad_attention, sample);
  float sum = 0;
  for (int c = threadIdx.x; grad_nodes.given && c < p.channels; c += kDeltaThreads) {
    sum += grad_nodes.read(word, c) * nodes.read(word, c);
  }
  for (int64_t n = threadIdx.x; grad_attention.given && n < p.pixel_count; n += kDeltaThreads) {
    sum += grad_attention.read(word, n) * attention.read(word, n);
  }
  sum = lane_sum(sum);
  float* shares = shared_memory();
  if (lane() == 0) shares[warp()] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int other = 1; other < warp_count(); ++other) sum += shares[other];
  deltas[blockIdx.x] = sum;
}

enum BackwardTable { kAttention, kGradScores, kBackwardTables };

template <class Element>
__global__ void __launch_bounds__(kMaxThreads, 1)
    gather_backward(const GatherBackward p, const Plan plan, const SumsPlan word_plan, float* deltas) {
  const Block block(plan);
  const Strip<Element> words(p.words, block.sample, p.channels), pixels(p.pixels, block.sample, p.channels),
      grad_nodes(p.grad_nodes, block.sample, p.channels),
      grad_pixels(p.grad_pixels, block.sample, p.channels);
  const Matrix<float> attention(p.attention, block.sample), grad_attention(p.grad_attention, block.sample);
  const WordSums grad_words(block, word_plan);
  float *weights = block.table(kAttention), *grad_scores = block.table(kGradScores);

  for (int64_t first = block.begin; first < block.end; first += kTile) {
    const TileRows rows = block.tile_rows(first), next = block.tile_rows(first + kTile);
    Tile tile;
    pixels.prefetch_tile(next);
    pixels.load(tile, rows);
    block.dots(grad_nodes, tile);
    __syncthreads();
    for (int cell = threadIdx.x; cell < block.cells(); cell += blockDim.x) {
      const int word = block.word(cell / kTile), row = cell % kTile;
      float weight = 0, gradient = 0;
      if (rows.has(row)) {
        weight = attention.read(word, first + row);
        gradient = block.total(cell) + grad_attention.read(word, first + row) -
                   deltas[block.sample.batch * plan.words + word];
      }
      if (next.has(row)) {
        prefetch(attention.address(word, next.first + row));
        if (grad_attention.given) prefetch(grad_attention.address(word, next.first + row));
      }
      weights[cell] = weight;
      grad_scores[cell] = weight * gradient * p.scale;
    }
    __syncthreads();
    grad_words.collect(grad_scores, tile);
    Tile result = {};
    block.spread(weights, grad_nodes, result);
    block.spread(grad_scores, words, result);
    grad_pixels.store(rows, result);
  }
  grad_words.finish<Element>();
}

}  // namespace

void enqueue(const GatherForward& p, Queue& queue) {
  Plan plan = make_plan(pixel_work(p, kForwardTables), queue);
  const SumsPlan nodes = plan_sums(plan, queue, p.nodes, p.channels, true);
  auto* softmaxes =
      reinterpret_cast<ChunkSoftmax*>(queue.workspace(2 * p.batch * p.word_count * plan.chunks));
  launch(FOR_DTYPE(gather_chunks, p.words.dtype), plan.shape(), queue, p, plan, nodes, softmaxes);
  launch(FOR_DTYPE(gather_merge, p.words.dtype), MergeBlock::shape(plan, nodes), queue, p, plan, nodes,
         softmaxes);
}

void enqueue(const GatherBackward& p, Queue& queue) {
  Plan plan = make_plan(pixel_work(p, kBackwardTables), queue);
  const SumsPlan grad_words = plan_sums(plan, queue, p.grad_words, p.channels, plan.chunks > 1);
  float* deltas = queue.workspace(p.batch * p.word_count);
  launch(FOR_DTYPE(gather_deltas, p.words.dtype),
         {p.batch * p.word_count, kDeltaThreads, kDeltaThreads / kWarp}, queue, p, deltas);
  launch(FOR_DTYPE(gather_backward, p.words.dtype), plan.shape(), queue, p, plan, grad_words, deltas);
  enqueue_merge(plan, grad_words, queue);
}

}  // namespace refseg::cuda
