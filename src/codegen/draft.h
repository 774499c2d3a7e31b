/* A kernel that a schedule derives from another, while its expressions are being added. Each function that adds one
 * gives its number, which is that of an equal one if there is any. */
#ifndef TN_DRAFT_H
#define TN_DRAFT_H

#include "codegen/nest.h"

typedef struct tn_draft {
  tn_writer *w;
  tin_kernel *kernel;
  TN_LIST(tin_expr) exprs;
} tn_draft;

/* A copy of `kernel` with no expressions. */
tn_draft tn_draft_like(tn_writer *w, const tin_kernel *kernel);
/* Gives the slot of one more buffer, which is read. */
int tn_draft_buffer(tn_draft *d, tin_dtype dtype, int64_t size);

/* Sets `axes` from the operands. */
int tn_draft_add(tn_draft *d, tin_expr expr);
int tn_draft_constant(tn_draft *d, int64_t value);
int tn_draft_axis(tn_draft *d, int axis);
/* `lo` and `hi` bound an INDEX. */
int tn_draft_binary(tn_draft *d, tin_op op, tin_dtype dtype, int a, int b, int64_t lo, int64_t hi);
/* The INDEX `sum` + `index` * `scale`. */
int tn_draft_add_scaled(tn_draft *d, int sum, int index, int64_t scale);
/* Adds an expression of the `old` kernel that varies along no axis, such as an extent. */
int tn_draft_uniform(tn_draft *d, const tin_kernel *old, int expr);

/* `moved` has the new number of each of the old kernel's extents. */
const tin_kernel *tn_draft_finish(tn_draft *d, const int *moved, const int *stores, int n_stores);

#endif
