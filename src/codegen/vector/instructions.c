/* The instructions that a microkernel can multiply with. Tiles, packing and costs follow from their rows. */
#include "codegen/vector/quantized.h"

/* The first row serves every CPU and dtype. */
static const tn_matrix_instruction instructions[] = {
    {"fma", 0, TIN_AUTO, TIN_AUTO, .m = 1, .n = 1, .k = 1, .cycles = 1},
    {"vdpbf16ps", TN_CPU_BF16_DOT, TIN_BFLOAT16, TIN_FLOAT32, .m = 1, .n = 1, .k = 2, .layout = "pair_bf16",
     .cycles = 1},
    {0},
};

/* The first row serves every CPU and any codes. */
static const tn_matrix_instruction byte_instructions[] = {
    {"pmaddwd", 0, TIN_INT8, TIN_INT32, 1, 1, 4, .cycles = 3, .columns = TIN_UINT8, .column_bits = 8},
    {"vpmaddubsw", TN_CPU_BYTE_PAIRS, TIN_INT8, TIN_INT32, 1, 1, 4, .cycles = 2, .columns = TIN_UINT8,
     .column_bits = 7},
    {"vpdpbusd", TN_CPU_VNNI, TIN_INT8, TIN_INT32, 1, 1, 4, .cycles = 1, .columns = TIN_UINT8, .column_bits = 8},
    {"sdot", TN_CPU_NEON_DOT, TIN_INT8, TIN_INT32, 1, 1, 4, .cycles = 1, .columns = TIN_INT8, .column_bits = 8},
    {0},
};

const tn_matrix_instruction *tn_choose_byte_instruction(const tn_cpu *cpu, tn_code_range columns) {
  const tn_matrix_instruction *best = byte_instructions;
  for (const tn_matrix_instruction *row = best; row->helper; row++) {
    bool fits = row->column_bits == 8 || (columns.lo >= 0 && columns.hi >> row->column_bits == 0);
    if (fits && !(row->features & ~cpu->features) && tn_is_quicker(row, best)) best = row;
  }
  return best;
}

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
