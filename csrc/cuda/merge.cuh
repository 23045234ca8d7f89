// Adds up the chunks' word sums.
#pragma once

#include "cuda/word_sums.cuh"

namespace refseg::cuda {

constexpr int kMaxMergeThreads = 256;

// A block takes one segment, 128 channels, of one word. Its warps share out the chunks.
class MergeBlock {
 public:
  static LaunchShape shape(const Plan& plan, const SumsPlan& sums) {
    const int threads = std::clamp(plan.chunks / 8 * kWarp, kWarp, kMaxMergeThreads);
    return {plan.samples * plan.words * ceil_div(sums.quads, kWarp), threads, threads * kQuad};
  }

  DEVICE MergeBlock(const Plan& plan, const SumsPlan& sums)
      : segments(ceil_div(sums.quads, kWarp)),
        segment(blockIdx.x % segments),
        word(blockIdx.x / segments % plan.words),
        sample_index(blockIdx.x / segments / plan.words),
        sample(plan.sample(sample_index)),
        real(is_real(plan.word_mask, sample, word)),
        plan_(plan),
        sums_(sums) {}

  // Writes the sum of each chunk times `weight(chunk)`, or zero for a padded word.
  template <class Element, class Weight>
  DEVICE void merge(Weight weight) const {
    const int quad = segment * kWarp + lane();
    Quad sum{};
    if (real && quad < sums_.quads) {
      for (int chunk = warp(); chunk < plan_.chunks; chunk += warp_count()) {
        const Quad* partials = sums_.of_block(plan_, sample_index * plan_.chunks + chunk);
        add_product(sum, weight(chunk), partials[word * sums_.quads + quad]);
      }
    }
    Quad* shares = reinterpret_cast<Quad*>(shared_memory());
    shares[threadIdx.x] = sum;
    __syncthreads();
    if (warp() != 0) return;
    for (int other = 1; other < warp_count(); ++other) add_product(sum, 1, shares[other * kWarp + lane()]);
    Strip<Element>(sums_.result, sample, sums_.columns, quad).store(word, sum);
  }

  const int segments, segment, word;
  const int64_t sample_index;
  const Sample sample;
  const bool real;

 private:
  const Plan& plan_;
  const SumsPlan& sums_;
};

// Launches nothing where the blocks wrote the result themselves.
void enqueue_merge(const Plan& plan, const SumsPlan& sums, const Queue& queue);

}  // namespace refseg::cuda
