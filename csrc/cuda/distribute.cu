// LSCM Eq. 9: one write of the pixels forward, one read of their gradient backward.
#include "cuda/merge.cuh"

namespace refseg::cuda {
namespace {

enum Table { kAttention, kTables };
enum RowSum { kSquares, kAlongGradient };

DEVICE void load_attention(const Distribute& p, const Block& block, TileRows rows) {
  const Matrix<float> attention(p.attention, block.sample);
  const TileRows next = block.tile_rows(rows.first + kTile);
  for (int cell = threadIdx.x; cell < block.cells(); cell += blockDim.x) {
    const int word = block.word(cell / kTile), row = cell % kTile;
    if (next.has(row)) prefetch(attention.address(word, next.first + row));
    block.table(kAttention)[cell] = rows.has(row) ? attention.read(word, rows.first + row) : 0;
  }
}

// Not fmaxf, which would hide a NaN.
DEVICE float inverse_of_clamped(float norm) { return 1 / (norm < kSmallestNorm ? kSmallestNorm : norm); }

template <class Element>
__global__ void __launch_bounds__(kMaxThreads, 1) distribute(const DistributeForward p, const Plan plan) {
  const Block block(plan);
  const Strip<Element> nodes(p.nodes, block.sample, p.channels), pixels(p.pixels, block.sample, p.channels);
  for (int64_t first = block.begin; first < block.end; first += kTile) {
    const TileRows rows = block.tile_rows(first);
    load_attention(p, block, rows);
    __syncthreads();
    Tile tile = {};
    block.spread(block.table(kAttention), nodes, tile);
    if (p.normalize) block.row_dots(kSquares, tile, tile);
    __syncthreads();
    if (p.normalize) {
      const float inverse = inverse_of_clamped(sqrtf(block.row_total(kSquares)));
      UNROLL for (int row = 0; row < kTile; ++row) multiply(tile[row], __shfl_sync(kAllLanes, inverse, row));
    }
    pixels.store(rows, tile);
  }
}

// From the gradient of the normalised pixels to that of the raw ones, which are recomputed and never stored.
template <class Element>
DEVICE void undo_normalization(const Block& block, const Strip<Element>& nodes, Tile& gradient) {
  Tile raw = {};
  block.spread(block.table(kAttention), nodes, raw);
  block.row_dots(kSquares, raw, raw);
  block.row_dots(kAlongGradient, raw, gradient);
  __syncthreads();
  const float norm = sqrtf(block.row_total(kSquares)), inverse = inverse_of_clamped(norm);
  // Below the smallest norm the divisor is a constant.
  const float along = norm < kSmallestNorm ? 0 : block.row_total(kAlongGradient) * inverse * inverse;
  UNROLL for (int row = 0; row < kTile; ++row) {
    add_product(gradient[row], -__shfl_sync(kAllLanes, along, row), raw[row]);
    multiply(gradient[row], __shfl_sync(kAllLanes, inverse, row));
  }
}

template <class Element>
__global__ void __launch_bounds__(kMaxThreads, 1)
    distribute_backward(const DistributeBackward p, const Plan plan, const SumsPlan node_plan) {
  const Block block(plan);
  const Strip<Element> nodes(p.nodes, block.sample, p.channels),
      grad_pixels(p.grad_pixels, block.sample, p.channels);
  const Matrix<float> grad_attention(p.grad_attention, block.sample);
  const WordSums grad_nodes(block, node_plan);

  for (int64_t first = block.begin; block.count && first < block.end; first += kTile) {
    const TileRows rows = block.tile_rows(first);
    Tile gradient;
    grad_pixels.prefetch_tile(block.tile_rows(first + kTile));
    grad_pixels.load(gradient, rows);
    load_attention(p, block, rows);
    __syncthreads();
    if (p.normalize) undo_normalization(block, nodes, gradient);
    block.dots(nodes, gradient);
    grad_nodes.collect(block.table(kAttention), gradient);
    __syncthreads();
    for (int cell = threadIdx.x; cell < block.cells(); cell += blockDim.x) {
      const int row = cell % kTile;
      if (rows.has(row)) grad_attention.write(block.word(cell / kTile), first + row, block.total(cell));
    }
  }

  grad_nodes.finish<Element>();
  for (int word = 0; word < plan.words; ++word) {
    if (!block.is_padded(word)) continue;
    for (int64_t n = block.begin + threadIdx.x; n < block.end; n += blockDim.x)
      grad_attention.write(word, n, 0);
  }
}

}  // namespace

void enqueue(const DistributeForward& p, Queue& queue) {
  const Plan plan = make_plan(pixel_work(p, kTables), queue);
  launch(FOR_DTYPE(distribute, p.nodes.dtype), plan.shape(), queue, p, plan);
}

void enqueue(const DistributeBackward& p, Queue& queue) {
  Plan plan = make_plan(pixel_work(p, kTables), queue);
  const SumsPlan grad_nodes = plan_sums(plan, queue, p.grad_nodes, p.channels, plan.chunks > 1);
  launch(FOR_DTYPE(distribute_backward, p.nodes.dtype), plan.shape(), queue, p, plan, grad_nodes);
  enqueue_merge(plan, grad_nodes, queue);
}

}  // namespace refseg::cuda
