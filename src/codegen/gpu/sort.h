/* Sorts rows of unsigned keys, stably, for the schedules of sorts and scatters. */
#ifndef TN_GPU_SORT_H
#define TN_GPU_SORT_H

#include "codegen/gpu/writer.h"

typedef struct tn_sorter {
  tn_space rows, inner;
  tin_dtype key_dtype;
  /* The key at a point, where the kept axes that are not among `rows` are zero. */
  const char *(*key)(tn_writer *writer, tn_frame *frame);
  bool stores_result;           /* the last pass runs the kernel's stores, and leaves nothing in scratch memory */
  const char *keys, *positions; /* else the result, in scratch memory as (row, place) */
} tn_sorter;

/* Writes the passes. The rows must not be empty. */
void tn_gpu_sort_rows(tn_writer *writer, tn_sorter *s);

#endif
