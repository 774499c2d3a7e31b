/* What a job tells the JIT whose function this thread is running. With none, nothing is recorded.
 *
 * The JIT observes both the first call of a key and the second, and records the plans of the second. */
#ifndef TN_CAPTURE_H
#define TN_CAPTURE_H

#include "runtime/runtime.h"
#include "tensor/observer.h"

struct tn_job;

/* A job is about to run `plan`, with its results from `first_result_slot` on; and the job has ended. */
bool tn_record_job(const struct tn_job *job, tn_plan *plan);
void tn_record_job_end(const struct tn_job *job, bool succeeded);
/* tn_binding_run, with the observer out of the way of any host function that uses the library. */
tin_status tn_run_unobserved(tn_binding *binding, bool may_stop);
/* tn_materialize, for work that is not the function's. */
tin_status tn_materialize_unobserved(const char *op, tn_node *const *nodes, int n_nodes);

#endif
