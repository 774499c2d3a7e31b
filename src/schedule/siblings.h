/* Makes one launch of *siblings*: short products that share a factor and differ only in their other buffers and in
 * their width, as the query, key and value projections of a layer do. Each alone would leave much of a GPU idle.
 *
 * The joined kernel is a batched product whose first axis picks among those buffers, so no weights are copied, and
 * every schedule for products serves it. Unequal siblings are cut into *strips* of one width: products 1024, 256 and
 * 256 wide become a batch of six, of which the first four go to the same buffers. */
#ifndef TN_SIBLINGS_H
#define TN_SIBLINGS_H

#include "schedule/scheduler.h"

/* Call it once all steps are in order, and before their memory is planned. */
bool tn_join_siblings(tn_scheduler *s);

/* sibling_kernel.c. The widest step comes first. If memory runs out, tn_are_alike sets `s->failed`. */
bool tn_are_alike(tn_scheduler *s, const tn_step *const *steps, int count);
bool tn_join_steps(tn_scheduler *s, const tn_step *const *steps, int count, tn_step *joined);

#endif
