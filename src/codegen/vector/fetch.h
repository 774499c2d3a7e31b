/* A queue of cache lines that the register tile fetches while it multiplies (see library/algorithms.inc).
 *
 * In the generated code `queue` is the list and `queued` its end, which the caller declares. */
#ifndef TN_VECTOR_FETCH_H
#define TN_VECTOR_FETCH_H

#include "codegen/vector/pack.h"

/* The tile's last three arguments. Its result goes back into `ahead`. */
#define TN_FETCHING "ahead, (char *)queued, pace"

/* Whether a buffer is unlikely to be in the core's cache. */
bool tn_is_large(const tn_writer *writer, int slot);
void tn_declare_queue(tn_writer *writer);
/* Queues the lines of large buffers that tn_pack would read for these arguments. */
void tn_queue_block(tn_writer *writer, const tn_point *task, const tn_side *side, const tn_depth_block *depth,
                    const char *first, const char *end);
/* Queues those that the stores touch at the columns from `n0` to `n1`, for each `row` of the loop `row_loop`. */
void tn_queue_stores(tn_writer *writer, const tn_point *task, const tn_side *rows, const char *row_loop,
                     const tn_side *columns, tin_dtype dtype);
/* Queues `length` elements from the pointer `start`. */
void tn_queue_run(tn_writer *writer, const char *start, const char *length, tin_dtype dtype);
/* Sets a pace at which `steps` steps of tiles get through the queue with a little time to spare. */
void tn_start_fetching(tn_writer *writer, int64_t steps);

#endif
