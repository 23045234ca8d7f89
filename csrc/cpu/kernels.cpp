// Compiled once per instruction set. Everything but the table has internal linkage.
#include "cpu/distribute.h"
#include "cpu/gather.h"
#include "cpu/word_attention.h"

namespace refseg::cpu {

const KernelTable KERNEL_TABLE{
    word_attention, word_attention_backward, gather, gather_backward, distribute, distribute_backward,
};

}  // namespace refseg::cpu
