// Registers the CPU kernels as torch.ops.refseg_fast_cpu, on the widest instruction set that can run.
#include <cstdlib>
#include <string>
#include <vector>

#include "common/operators.h"
#include "cpu/convolution/operators.h"
#include "cpu/operators.h"
#include "cpu/runtime.h"

namespace refseg::cpu {
namespace {

struct InstructionSet {
  std::string name;
  const KernelTable* kernels;
};

// Narrowest first. The variable that holds torch to a narrower set holds these kernels too.
const std::vector<InstructionSet> supported = [] {
  std::vector<InstructionSet> sets{{"baseline", &baseline_kernels}};
#ifdef __x86_64__
  const char* variable = std::getenv("ATEN_CPU_CAPABILITY");
  const std::string limit = variable ? variable : "";
  if (limit == "default") return sets;
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA has F16C, which older clangs cannot ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.push_back({"avx2", &avx2_kernels});
  if (limit == "avx2" || !__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl"))
    return sets;
  sets.push_back({"avx512", &avx512_kernels});
#ifdef HAS_AVX512_BF16
  if (__builtin_cpu_supports("avx512bf16")) sets.push_back({"avx512_bf16", &avx512_bf16_kernels});
#endif
#endif
  return sets;
}();

const KernelTable* kernels = supported.back().kernels;

std::string instruction_sets() {
  std::string names;
  for (const InstructionSet& set : supported) names += set.name + " ";
  return names;
}

// Lets the tests reach the narrower builds.
void use_instruction_set(std::string name) {
  for (const InstructionSet& set : supported) {
    if (set.name != name) continue;
    kernels = set.kernels;
    return;
  }
  STD_TORCH_CHECK(false, "these instruction sets can be used: ", instruction_sets());
}

struct Cpu {
  static void run(const WordAttentionForward& p, const Call&) { kernels->word_attention(p); }
  static void run(const WordAttentionBackward& p, const Call&) { kernels->word_attention_backward(p); }
  static void run(const GatherForward& p, const Call&) { kernels->gather(p); }
  static void run(const GatherBackward& p, const Call&) { kernels->gather_backward(p); }
  static void run(const DistributeForward& p, const Call&) { kernels->distribute(p); }
  static void run(const DistributeBackward& p, const Call&) { kernels->distribute_backward(p); }
  static void run(const MutanForward& p, const Call&) { kernels->mutan(p); }
  static void run(const MutanBackward& p, const Call&) { kernels->mutan_backward(p); }
  static void run(const ConvLstmCellForward& p, const Call&) { kernels->conv_lstm_cell(p); }
  static void run(const ConvLstmCellBackward& p, const Call&) { kernels->conv_lstm_cell_backward(p); }
  static void run(const SumTapsForward& p, const Call&) { kernels->sum_taps(p); }
  static void run(const SumTapsBackward& p, const Call&) { kernels->sum_taps_backward(p); }
  static void run(const WeightProducts& p, const Call&) { kernels->word_linear(p); }
  static void run(const FrozenNorm& p, const Call&) { kernels->frozen_norm(p); }
  static void run(const BatchNormForward& p, const Call&) { kernels->batch_norm(p); }
  static void run(const BatchNormBackward& p, const Call&) { kernels->batch_norm_backward(p); }
  static void run(const ConvolutionForward& p, const Call&) { kernels->convolve(p); }
  static void run(const WeightGradient& p, const Call&) { kernels->convolve_weight_gradient(p); }
};

}  // namespace

STABLE_TORCH_LIBRARY(refseg_fast_cpu, library) {
  Operators<Cpu>::define(library);
  CpuOperators<Cpu>::define(library);
  ConvolutionOperators<Cpu>::define(library);
  library.def("instruction_sets() -> str");
  library.def("use_instruction_set(str name) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(refseg_fast_cpu, CPU, library) {
  Operators<Cpu>::implement(library);
  CpuOperators<Cpu>::implement(library);
  ConvolutionOperators<Cpu>::implement(library);
}

STABLE_TORCH_LIBRARY_IMPL(refseg_fast_cpu, CompositeExplicitAutograd, library) {
  library.impl("instruction_sets", TORCH_BOX(&instruction_sets));
  library.impl("use_instruction_set", TORCH_BOX(&use_instruction_set));
}

}  // namespace refseg::cpu
