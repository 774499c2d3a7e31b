/* The cost models that choose how a product is cut up for tensor cores.
 *
 * A schedule counts some terms for each tiling, most of them for one multiprocessor, so they scale with what the device
 * has. The time is their weighted sum. tools/fit_gpu_costs.py measures the weights, which are in costs.c. */
#ifndef TN_GPU_COSTS_H
#define TN_GPU_COSTS_H

#include "codegen/gpu/contraction.h"

typedef struct tn_gpu_tiling {
  int tall, wide, parts, cluster;
  bool alternates, has_tails;
} tn_gpu_tiling;

typedef enum tn_cost_model { TN_PERSISTENT_COSTS, TN_WGMMA_COSTS, TN_MMA_COSTS } tn_cost_model;

/* A line is 128 bytes of an operand, and a stage has the lines of one tile along K. */
#define TN_COST_TERMS(X)                                                                                               \
  X(products)      /* of the busiest multiprocessor, in cycles of its tensor cores */                                  \
  X(mean_products) /* of the average one: power limits the clock */                                                    \
  X(stages)                                                                                                            \
  X(lone_stages)   /* of a block that has the multiprocessor to itself */                                              \
  X(paired_stages) /* for which it also waits on the other block of its cluster */                                     \
  X(lines)         /* that it copies */                                                                                \
  X(mean_lines)                                                                                                        \
  X(straddling) /* those of them that do not start a cache line */                                                     \
  X(read_lines) /* from shared memory */                                                                               \
  X(tasks)                                                                                                             \
  X(stored_bytes) /* in epilogues that nothing overlaps */                                                             \
  X(stored_ops)                                                                                                        \
  X(overlapped_ops) /* in the others */                                                                                \
  X(overrun)        /* cycles by which those outlast the products beside them */                                       \
  X(ragged_stores)  /* bytes, of tiles that do not end with a cache line */                                            \
  X(fixed_up)       /* sums of a tile that has a tail */                                                               \
  X(split)                                                                                                             \
  X(partial_sums)

#define TN_COST_FIELD(name) double name;
typedef struct tn_costs {
  TN_COST_TERMS(TN_COST_FIELD)
} tn_costs;

typedef struct tn_tilings {
  tn_cost_model model;
  const tn_product *product;
  /* Counts the terms that depend on the schedule. */
  tn_costs (*count)(const tn_writer *w, const struct tn_tilings *all, tn_gpu_tiling tiling);
  const void *context;
  double epilogue_bytes, epilogue_ops; /* for each sum; set by tn_cheapest_tiling */
  TN_LIST(tn_gpu_tiling) list;
} tn_tilings;

/* Adds `tiling` with each split of K that may pay, given its number of tiles. Tails are a split already. */
void tn_offer_tiling(tn_writer *w, tn_tilings *all, tn_gpu_tiling tiling, int64_t tiles);
/* Or the one that the option GPU_TILING names. */
tn_gpu_tiling tn_cheapest_tiling(tn_writer *w, tn_tilings *all);

/* Whether the lines of `side` start at other places than the cache's. */
bool tn_straddles(const tn_product *product, const tn_side *side);

#endif
