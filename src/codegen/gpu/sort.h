/* Sorts rows of unsigned keys, stably, for the schedules of sorts and scatters. */
#ifndef TN_GPU_SORT_H
#define TN_GPU_SORT_H

#include "codegen/gpu/pass.h"

typedef struct tn_sorter {
  const tin_kernel *kernel;
  tn_nest rows, inner;
  tn_type key_type;
  /* The key at a point, where the kept axes that are not among `rows` are zero. */
  tn_formula *(*key)(tn_writer *w, tn_iteration *at);
  /* The sorted keys and where they came from, in scratch memory as (row, rank). A SORT kernel stores them instead. */
  tn_formula *keys, *positions;
} tn_sorter;

/* Writes the passes. The rows must not be empty. */
void tn_sort_rows(tn_writer *w, tn_sorter *s);

#endif
