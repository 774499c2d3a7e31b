/* An operand of a contraction that is packed ahead of the launches that read it: what the runtime needs to know. */
#ifndef TN_PACKING_H
#define TN_PACKING_H

#include "base/containers.h"
#include "codegen/vector/cpu.h"
#include "tinsmith/kernel.h"

typedef struct tn_packed_axis {
  int64_t size, block, stride; /* the stride is in the operand's own buffer */
} tn_packed_axis;

/* The packed array is laid out as (batch, block of depth, panel, step, column). */
typedef struct tn_packing {
  size_t bytes;     /* or 0 if packing ahead does not pay */
  int operand;      /* its expression */
  tn_digest digest; /* equal for kernels that pack the same buffers, in the order of their loads, to the same bytes */
  int source;       /* a buffer whose every element the array holds unchanged, or -1 */

  tn_cpu cpu; /* that it was planned for */

  int element_bytes; /* those of 1 byte lie four steps to a column, and have had the bits of `flip` flipped */
  int flip;
  int64_t panel, steps; /* the width and the length of a panel */
  int n_batch, n_columns, n_depth;
  tn_packed_axis axes[TIN_MAX_AXES]; /* in that order */
} tn_packing;

/* Writes the buffer `source` back from the packed array, in host memory. */
void tn_unpack(const tn_packing *packing, void *source, const void *packed);

#endif
