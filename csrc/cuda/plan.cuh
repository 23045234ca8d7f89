// How a problem is cut into blocks, and how a block's shared memory is laid out.
#pragma once

#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/matrix.cuh"

namespace refseg::cuda {

// A thread for every four channels. This many also fill a multiprocessor's registers, at 128 each.
// Kernels ask for one such block in their launch bounds, or the compiler spills to make room for a second.
constexpr int kMaxThreads = kMaxChannels / kQuad;
// What every card grants without being asked.
constexpr int kMaxSharedFloats = 48 * 1024 / sizeof(float);
// Sums over the channels that belong to a row and to no word.
constexpr int kRowSums = 2;

// A block takes one chunk of the rows (pixels or queries) of one sample, at all channels.
// Its shared memory holds the list of real words, the warps' partial sums, the tables, and then word sums.
struct Plan {
  int64_t samples, rows, chunk_rows;
  int heads, chunks, words, threads, shared_floats;
  PerWord<bool> word_mask;

  HOST_DEVICE int table_floats() const { return words * kTile; }
  HOST_DEVICE int partial_floats() const { return (words + kRowSums) * kTile; }
  HOST_DEVICE int partials_offset() const { return kMaxWords; }
  HOST_DEVICE int table_offset(int table) const {
    return partials_offset() + threads / kWarp * partial_floats() + table * table_floats();
  }
  DEVICE Sample sample(unsigned index) const { return {index / heads, index % heads}; }
  LaunchShape shape() const { return {samples * chunks, threads, shared_floats}; }
};

struct Work {
  int64_t batch, heads, words, rows, channels;
  PerWord<bool> word_mask;
  int tables;
  int64_t fewest_chunk_rows = kTile;
};

inline Work pixel_work(const WordsAndPixels& p, int tables) {
  return {p.batch, 1, p.word_count, p.pixel_count, p.channels, p.word_mask, tables};
}

// As many chunks as the chip runs at once and no more, since each one's word sums are traffic.
inline Plan make_plan(const Work& work, const Queue& queue) {
  require(work.words <= kMaxWords && work.channels <= kMaxChannels, "too many words or channels");
  int multiprocessors;
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, queue.device));
  Plan plan;
  plan.samples = work.batch * work.heads;
  plan.heads = work.heads;
  plan.words = work.words;
  plan.word_mask = work.word_mask;
  plan.rows = work.rows;
  plan.threads = ceil_div(work.channels, kQuad * kWarp) * kWarp;
  const int blocks_at_once = multiprocessors * (kMaxThreads / plan.threads);
  const int64_t chunks = std::max<int64_t>(blocks_at_once / plan.samples, 1);
  plan.chunk_rows = std::max(ceil_div(work.rows, chunks * kTile) * kTile, work.fewest_chunk_rows);
  plan.chunks = ceil_div(work.rows, plan.chunk_rows);
  plan.shared_floats = plan.table_offset(work.tables);
  return plan;
}

}  // namespace refseg::cuda
