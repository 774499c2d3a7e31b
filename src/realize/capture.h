/* What the rest of the library tells a JIT that is watching this thread run its function. With none, these do nothing.
 *
 * The JIT watches both the first call of a key and the second, and records the plans of the second. */
#ifndef TN_CAPTURE_H
#define TN_CAPTURE_H

#include "tensor/storage.h"

struct tn_job;

/* A number for the watch in progress, or 0. */
int64_t tn_capture_serial(void);
/* The serial of the first version that was made under it. */
int64_t tn_capture_start(void);

/* The function uses `x`. A handle from outside the function becomes one of its inputs. */
bool tn_capture_touch(tin_tensor *x);
/* The function is about to read x->grad, or to set it. */
bool tn_capture_touch_grad(tin_tensor *x, bool sets);
/* Whether `x` is an argument that the function knows only through its stand-in. */
bool tn_capture_hides(const tin_tensor *x);
/* The function relies on the INDEX node `room` not being negative. */
bool tn_capture_require(tn_node *room);
/* Notes a variable that the function bound itself, and that a replay must not mistake for an input's. */
bool tn_capture_bind(tn_node *variable);
/* Notes a number or an array that the function makes a tensor of, and that a replay would keep. */
bool tn_capture_literal(const void *data, size_t bytes);
/* Fails while recording: a replay could not repeat what the function does with the value. */
tin_status tn_capture_refuse_read(const char *op);

/* A job is about to run `plan`, with its results from `first_result_slot` on; and the job has ended. */
bool tn_capture_record(const struct tn_job *job, tn_plan *plan, int first_result_slot);
void tn_capture_conclude(const struct tn_job *job, bool succeeded);
/* tn_plan_run, with the watch out of the way of any host function that uses the library. */
tin_status tn_run_unwatched(tn_plan *plan, tn_buffer *const *slots, const tin_scalar *scalars, bool may_stop);
/* tn_materialize, for work that is not the function's. */
tin_status tn_materialize_unrecorded(const char *op, tn_node *const *nodes, int n_nodes);

#endif
