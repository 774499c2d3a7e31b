/* What the simulated accelerator "CHERRY" has done. docs/cherry.md describes the machine. */
#ifndef TINSMITH_CHERRY_H
#define TINSMITH_CHERRY_H

#include "core.h"

typedef struct tin_cherry_counters {
  /* Instructions by kind. Each takes one cycle. */
  int64_t loads, stores, moves, matmuls, multiply_accumulates, elementwise, reductions;
  int64_t extensions;   /* elementwise instructions that the original machine lacks */
  int64_t instructions; /* all of the above */
  int64_t dma_transfers, dma_bytes;
  int64_t cycles; /* instructions and DMA together; a cycle is a nanosecond */
  /* The products that matmuls and multiply-accumulates formed from loaded values, and the most that they could have.
   * The ratio is the utilization of the tiles. */
  int64_t useful_products, possible_products;
  /* Scalar operations left to the host, addresses aside. Its time is not in `cycles`. */
  int64_t host_integer_ops, host_float_ops;
} tin_cherry_counters;

/** Gets the name of a kernel that has just run on a Cherry device, and what that one launch did. */
typedef void (*tin_cherry_observer)(void *context, const char *kernel, const tin_cherry_counters *counters);

/** Has `observer` called after each launch, on the launching thread, one call at a time. NULL stops that. The observer
 *  must not call the library. */
TIN_API void tin_cherry_observe(tin_cherry_observer observer, void *context);
/** Reads the sums over all launches on all Cherry devices since this was last called, and starts them afresh. */
TIN_API tin_status tin_cherry_take_counters(tin_cherry_counters *counters);

#endif
