/* SCAN, SORT and SCATTER kernels, which walk their one inner axis in order. Tasks share out the kept points, and
 * vectors, where there are any, lie along a kept axis or along a scan's own. Where the kept points are too few for the
 * threads, each kind has its own way to split a long row into parts. */
#ifndef TN_VECTOR_ORDERED_H
#define TN_VECTOR_ORDERED_H

#include "codegen/vector/phase.h"

/* The nest of the kept axes, cut into tasks. Along the vectors, a task takes at least `least_share` points. */
tn_nest tn_cut_kept(tn_writer *w, const tin_kernel *kernel, tn_vector_choice vectors, int64_t least_share);
/* The parts that the row of each of those tasks is worth cutting into, given the `cost` of the whole kernel. */
int64_t tn_count_row_parts(tn_writer *w, const tin_kernel *kernel, const tn_nest *kept, double cost);

typedef struct tn_row_task {
  tn_simd at;
  tn_formula *block, *part; /* its numbers in the kept nest, and in the row */
} tn_row_task;
/* Opens a phase with a task for each part of each block of `kept`. */
tn_row_task tn_open_row_tasks(tn_writer *w, const tin_kernel *kernel, tn_vector_choice vectors, tn_nest *kept,
                              int64_t n_parts);
/* Opens the loop along one of `n_parts` of the inner axis, and returns its counter. */
tn_formula *tn_open_row(tn_writer *w, tn_simd *at, tn_formula *part, int64_t n_parts);

#endif
