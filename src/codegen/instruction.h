/* Matrix instructions. Each target has a table of them, in its instructions.c, from which tiling and packing follow. */
#ifndef TN_INSTRUCTION_H
#define TN_INSTRUCTION_H

#include "tinsmith/dtype.h"

/* One instruction adds the products of `k` steps to `m` rows of `n` sums, which on a CPU are vectors. */
typedef struct tn_matrix_instruction {
  const char *helper;      /* in vector/library/ or gpu/tiles.cu; one word */
  uint32_t features;       /* that the target must have */
  tin_dtype operands, sum; /* TIN_AUTO for any */
  int m, n, k;
  const char *layout; /* that its operands must be packed in; on a CPU, the kind of its own microkernel. Or NULL */
  double cycles;
  tin_dtype columns; /* for products of bytes: those of the second operand, which may differ in sign from the first's */
  int column_bits;   /* and how many of their bits may be set */
} tn_matrix_instruction;

static inline bool tn_is_quicker(const tn_matrix_instruction *a, const tn_matrix_instruction *b) {
  return a->cycles * b->m * b->n * b->k < b->cycles * a->m * a->n * a->k;
}

/* The quickest row that a target with `features` has for these dtypes, or NULL. One that has a layout needs both
 * operands packed. A table ends in a row of zeros. */
static inline const tn_matrix_instruction *tn_quickest_instruction(const tn_matrix_instruction *row, uint32_t features,
                                                                   tin_dtype a, tin_dtype b, tin_dtype sum,
                                                                   bool packs_both) {
  const tn_matrix_instruction *best = NULL;
  for (; row->helper; row++) {
    bool fits = (!row->operands || (a == row->operands && b == row->operands)) && (!row->sum || sum == row->sum);
    if (!fits || row->features & ~features || (row->layout && !packs_both)) continue;
    if (!best || tn_is_quicker(row, best)) best = row;
  }
  return best;
}

#endif
