/* The instructions that a microkernel can multiply with. Tiles, packing and costs follow from their rows. */
#include "codegen/vector/gemm.h"

/* The first row serves every CPU and dtype. */
static const tn_matrix_instruction instructions[] = {
    {"fma", 0, TIN_AUTO, TIN_AUTO, .m = 1, .n = 1, .k = 1, .cycles = 1},
    {"vdpbf16ps", TN_CPU_BF16_DOT, TIN_BFLOAT16, TIN_FLOAT32, .m = 1, .n = 1, .k = 2, .layout = "pair_bf16",
     .cycles = 1},
    {0},
};

const tn_matrix_instruction *tn_choose_instruction(const tn_cpu *cpu, tin_dtype a, tin_dtype b, tin_dtype sum,
                                                   bool packs_both) {
  return tn_quickest_instruction(instructions, cpu->features, a, b, sum, packs_both);
}

void tn_call_microkernel(tn_writer *w, const tn_matrix_instruction *instruction, int rows, int vectors, tn_type type,
                         tn_formula *arguments, const tn_prefetch_queue *queue) {
  tn_formula *prefetching = queue ? SERIES(queue->next, F("($ *)$", CHAR, queue->end), queue->rate) : SERIES(0, 0, 0);
  tn_formula *call = F("microkernel<$, $, $, $, $>($, $)", rows, vectors, instruction->helper,
                       tn_prefetches_each_step(w->cpu), type, arguments, prefetching);
  DO("$", queue ? F("$ = $", queue->next, call) : call);
}
