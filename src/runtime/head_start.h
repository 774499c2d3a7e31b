/* The first launches of a run, made while its later kernels compile. They can all be undone, so a compile that fails
 * has changed nothing, and no result depends on how far they had come. */
#ifndef TN_HEAD_START_H
#define TN_HEAD_START_H

#include "runtime/plan.h"

typedef struct tn_head_start {
  const tn_binding *binding;
  const tin_launch *launches; /* for each action, with its buffers and scalars */
  int n_done;
  bool has_lost_values; /* the device failed as they were being put back */

  tn_arena arena;
  struct tn_early_code *code; /* for each action */
  struct tn_old_values *latest;
  size_t kept_bytes;
} tn_head_start;

/* Whether the run of a binding is to make one, so that compiling is left to it. */
bool tn_has_head_start(const tn_binding *binding);
/* Under the lock, once every program of the plan that is not in `batch` can run. */
tin_status tn_head_start_begin(tn_head_start *head, tn_program *const *batch, int size);
/* The step of a tn_meanwhile: makes the next launch if it can. */
bool tn_head_start_launch(void *head, void *const *code_of_batch);
void tn_head_start_undo(tn_head_start *head);

#endif
