/* Makes one launch of *siblings*: short products that share a factor and differ only in their other buffers, as the
 * query, key and value projections of a layer do. Each alone would leave much of a GPU idle.
 *
 * The joined kernel is a batched product whose first axis picks among those buffers, so no weights are copied, and
 * every schedule for products serves it. */
#ifndef TN_SIBLINGS_H
#define TN_SIBLINGS_H

#include "schedule/scheduler.h"

/* Call it once all steps are in order, and before their memory is planned. */
bool tn_join_siblings(tn_scheduler *s);

#endif
