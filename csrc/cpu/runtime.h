// The boundary between the kernels, compiled once per instruction set, and the rest, compiled once.
// The kernels' side uses no torch header and no standard container: of an inline function that several
// builds share, the linker may keep the AVX-512 copy.
#pragma once

#include "common/problems.h"
#include "cpu/convolution/problems.h"
#include "cpu/problems.h"

namespace refseg::cpu {

struct KernelTable {
  void (*word_attention)(const WordAttentionForward&);
  void (*word_attention_backward)(const WordAttentionBackward&);
  void (*gather)(const GatherForward&);
  void (*gather_backward)(const GatherBackward&);
  void (*distribute)(const DistributeForward&);
  void (*distribute_backward)(const DistributeBackward&);
  void (*mutan)(const MutanForward&);
  void (*mutan_backward)(const MutanBackward&);
  void (*conv_lstm_cell)(const ConvLstmCellForward&);
  void (*conv_lstm_cell_backward)(const ConvLstmCellBackward&);
  void (*sum_taps)(const SumTapsForward&);
  void (*sum_taps_backward)(const SumTapsBackward&);
  void (*word_linear)(const WeightProducts&);
  void (*frozen_norm)(const FrozenNorm&);
  void (*batch_norm)(const BatchNormForward&);
  void (*batch_norm_backward)(const BatchNormBackward&);
  void (*convolve)(const ConvolutionForward&);
  void (*convolve_weight_gradient)(const WeightGradient&);
};

extern const KernelTable baseline_kernels, avx2_kernels, avx512_kernels, avx512_bf16_kernels;

int64_t thread_count();

// Runs task(context, 0 … count-1), on torch's threads if `threaded`. A free thread takes the next task,
// as sentences differ in length.
void run_tasks(int64_t count, bool threaded, void (*task)(const void*, int64_t), const void* context);

// Aligned to a cache line.
void* allocate(int64_t bytes);
void release(void* memory);

// This thread's, until it asks again. It is kept, as fresh pages would cost more than the work on them.
float* thread_scratch(int64_t floats);

}  // namespace refseg::cpu
