/* How the clusters of a persistent product share out its *tasks*: tiles of the result over a part of K. In each round
 * every cluster takes one.
 *
 * Where tasks do not fill the last round, the clusters that would idle in it can take the *tails* of its tasks: the
 * last tiles along K. With 96 tasks on 128 clusters, 32 clusters take three tails each, of about a quarter of K. Unlike
 * stream-K, this keeps blocks at the same positions along K, so they go on sharing operands in the cache.
 *
 * The copy engine is slow to fill in zeros for what lies outside a matrix. So a tile that would pass an edge is moved
 * back to end there, and overlaps the one before it. */
#ifndef TN_GPU_TASKS_H
#define TN_GPU_TASKS_H

#include "codegen/gpu/costs.h"

int64_t tn_count_tasks(const tn_product *product, tn_gpu_tiling tiling);
int64_t tn_count_clusters(const tn_writer *w, const tn_product *product, tn_gpu_tiling tiling);
/* In tiles along K; 0 if the tiling has no tails, or if they would not pay. */
int64_t tn_tail_length(const tn_writer *w, const tn_product *product, tn_gpu_tiling tiling);

/* A tail has the number of its task. */
typedef struct tn_gpu_task {
  tn_formula *round, *number;
} tn_gpu_task;

/* Opens the loop over the block's tasks, and moves `product` to the one in hand. */
tn_gpu_task tn_gpu_open_tasks(tn_writer *w, tn_product *product, tn_gpu_tiling tiling);
/* Of the two warps that have the `sums` of a task and of its tail, only one goes on, with both. Needs fix_up.cu. */
void tn_fix_up(tn_writer *w, const tn_product *product, tn_gpu_tiling tiling, tn_formula *task, tn_formula *sums);

#endif
