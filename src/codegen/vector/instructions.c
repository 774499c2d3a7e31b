/* The instructions that a microkernel can multiply with. Tiles, packing and costs follow from their rows. */
#include "codegen/vector/quantized.h"

/* The first row serves every CPU and dtype, and the second any bytes. */
static const tn_matrix_instruction instructions[] = {
    {"fma", 0, TIN_AUTO, TIN_AUTO, 1, 1, 1, .cycles = 1},
    {"pmaddwd", 0, TIN_INT8, TIN_INT32, 1, 1, 4, .cycles = 3, TIN_UINT8, 8},
    {"vpmaddubsw", TN_CPU_BYTE_PAIRS, TIN_INT8, TIN_INT32, 1, 1, 4, .cycles = 2, TIN_UINT8, 7},
    {"vpdpbusd", TN_CPU_VNNI, TIN_INT8, TIN_INT32, 1, 1, 4, .cycles = 1, TIN_UINT8, 8},
    {"tdpbsud", TN_CPU_AMX, TIN_INT8, TIN_INT32, 16, 1, 64, "whole", .cycles = 32, TIN_UINT8, 8},
    {"sdot", TN_CPU_NEON_DOT, TIN_INT8, TIN_INT32, 1, 1, 4, .cycles = 1, TIN_INT8, 8},
    {"smmla", TN_CPU_NEON_I8MM, TIN_INT8, TIN_INT32, 2, 1, 8, "paired", .cycles = 3, TIN_INT8, 8},
    {"vdpbf16ps", TN_CPU_BF16_DOT, TIN_BFLOAT16, TIN_FLOAT32, 1, 1, 2, .cycles = 1},
    {"tdpbf16ps", TN_CPU_AMX, TIN_BFLOAT16, TIN_FLOAT32, 16, 1, 32, "whole", .cycles = 32},
    {"bfdot", TN_CPU_NEON_BF16, TIN_BFLOAT16, TIN_FLOAT32, 1, 1, 2, .cycles = 1},
    {0},
};

/* An instruction on several rows has to be kept busy: a whole tile waits long for its sums. */
static bool suits(const tn_cpu *cpu, const tn_matrix_instruction *row, int64_t rows, int64_t depth) {
  if (row->features & ~cpu->features) return false;
  if (tn_takes_whole_tiles(row)) return rows >= row->m / 2 && depth >= 2 * (int64_t)row->k;
  return row->m == 1 || (rows >= row->m && depth % row->k == 0);
}

const tn_matrix_instruction *tn_choose_instruction(const tn_cpu *cpu, tin_dtype operands, int64_t rows, int64_t depth) {
  const tn_matrix_instruction *best = instructions;
  for (const tn_matrix_instruction *row = best; row->helper; row++)
    if (row->operands == operands && !row->columns && suits(cpu, row, rows, depth) && tn_is_quicker(row, best))
      best = row;
  return best;
}

const tn_matrix_instruction *tn_choose_byte_instruction(const tn_cpu *cpu, tn_code_range columns, int64_t rows,
                                                        int64_t depth) {
  const tn_matrix_instruction *best = instructions + 1;
  for (const tn_matrix_instruction *row = best; row->helper; row++) {
    bool fits = row->column_bits == 8 || (row->columns && columns.lo >= 0 && columns.hi >> row->column_bits == 0);
    if (fits && suits(cpu, row, rows, depth) && tn_is_quicker(row, best)) best = row;
  }
  return best;
}

static tn_formula *prefetching(tn_writer *w, const tn_prefetch_queue *queue) {
  return queue ? SERIES(queue->next, F("($ *)$", CHAR, queue->end), queue->rate) : SERIES(0, 0, 0);
}

void tn_call_microkernel(tn_writer *w, const tn_matrix_instruction *instruction, int rows, int vectors, tn_type type,
                         tn_formula *arguments, const tn_prefetch_queue *queue) {
  tn_formula *call = tn_takes_whole_tiles(instruction)
                         ? F("whole_tile<$, $, $, $>($, $)", rows, vectors, instruction->helper, type, arguments,
                             prefetching(w, queue))
                         : F("microkernel<$, $, $, $, $>($, $)", rows, vectors, instruction->helper,
                             tn_prefetches_each_step(w->cpu), type, arguments, prefetching(w, queue));
  DO("$", queue ? F("$ = $", queue->next, call) : call);
}
