#include "cuda/merge.cuh"

namespace refseg::cuda {
namespace {

template <class Element>
__global__ void __launch_bounds__(kMaxMergeThreads) merge_chunks(const Plan plan, const SumsPlan sums) {
  MergeBlock(plan, sums).merge<Element>([](int) { return 1.0f; });
}

}  // namespace

void enqueue_merge(const Plan& plan, const SumsPlan& sums, const Queue& queue) {
  if (!sums.merged || sums.columns == 0) return;
  launch(FOR_DTYPE(merge_chunks, sums.result.dtype), MergeBlock::shape(plan, sums), queue, plan, sums);
}

// All the kernels are compiled for the same architectures, so one speaks for them.
const char* load_failure() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, merge_chunks<float>);
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

}  // namespace refseg::cuda
