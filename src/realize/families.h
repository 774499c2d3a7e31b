/* One plan for graphs that differ only in their sizes, offsets and constants, which make up a *family*.
 *
 * The first two members get plans of their own. From the third on, once their kernels are worth compiling, they share a
 * *general* plan, which takes those numbers at launch. A member that keeps coming back gets its own plan after all. */
#ifndef TN_FAMILIES_H
#define TN_FAMILIES_H

#include "runtime/runtime.h"

/* A member that a general plan serves. */
typedef struct tn_member tn_member;
struct tn_job;

typedef TN_LIST(tin_scalar) tn_scalars;

/* The general plan that served `key` before, or NULL. It is a temporary of the pool, as is `*member`, and its numbers
 * are added to `scalars`. */
tn_plan *tn_family_find(tn_digest key, tn_scalars *scalars, tn_member **member);
/* A plan for `job`: a general one, which changes the job's scalars and member likewise, or a new one under `key`. */
tn_plan *tn_family_plan(tn_digest key, struct tn_job *job);
/* Likewise for tn_plan_make_passes, whose caller must count the runs itself. */
bool tn_family_passes(const tn_graph *graph, const struct tn_device *device, tn_plan *passes[2], size_t *saved_bytes,
                      tn_scalars *scalars);
/* Counts a further run. False if the member should have its own plan by now, which the next job for it then makes. */
bool tn_member_runs_again(tn_member *member);
void tn_families_forget(void);

#endif
