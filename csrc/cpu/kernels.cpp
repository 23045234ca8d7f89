// Compiled once per instruction set. Everything but the table has internal linkage.
#include "cpu/convolution/kernels.h"
#include "cpu/batch_norm.h"
#include "cpu/conv_lstm_cell.h"
#include "cpu/distribute.h"
#include "cpu/frozen_norm.h"
#include "cpu/gather.h"
#include "cpu/mutan.h"
#include "cpu/sum_taps.h"
#include "cpu/word_attention.h"
#include "cpu/word_linear.h"

namespace refseg::cpu {

const KernelTable KERNEL_TABLE{
    word_attention, word_attention_backward,
    gather,         gather_backward,
    distribute,     distribute_backward,
    mutan,          mutan_backward,
    conv_lstm_cell, conv_lstm_cell_backward,
    sum_taps,       sum_taps_backward,
    word_linear,    frozen_norm,
    batch_norm,     batch_norm_backward,
    convolve,       convolve_weight_gradient,
};

}  // namespace refseg::cpu
