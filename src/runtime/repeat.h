/* Loops in a plan. The actions of a body lie between a LOOP and a REPEAT, which both have the arguments of its call:
 * the most trips as the first scalar, and for a loop that is tested its flag as the first buffer. In the plan's
 * scalars, an AXIS stands for the row of the innermost loop. */
#ifndef TN_REPEAT_H
#define TN_REPEAT_H

#include "runtime/call.h"
#include "runtime/plan.h"

/* Where one loop of a running plan stands. */
typedef struct tn_trips {
  int64_t current;
  int64_t total; /* in this run, of all the times that the loop was reached */
} tn_trips;

static inline bool tn_is_jump(const tn_action *action) {
  return action->kind == TN_ACTION_LOOP || action->kind == TN_ACTION_REPEAT;
}
const tn_repetition *tn_repetition_of(const tn_action *jump);

/* Sets the `partner` and the `weight` of a plan's actions. */
void tn_link_loops(tn_plan *plan);

/* Carries out the LOOP or REPEAT at `*position`, and moves on to the action that is next. `launches` and `trips` have
 * an entry for each action. Needs no lock, and waits for the flag's device. */
tin_status tn_jump(const tn_plan *plan, const tin_launch *launches, tin_scalar *scalars, tn_trips *trips,
                   int *position);

/* All the trips of a loop as one list of launches, which a device can take as a batch. Starts as {0}. */
typedef struct tn_unrolled {
  TN_LIST(tin_launch) launches;
  TN_LIST(tin_scalar) scalars;
} tn_unrolled;

/* Fills `unrolled` and counts the trips, if the action at `position` starts a loop that is not tested, not too long,
 * and only launches kernels on its own device, which has batches. Needs no lock. */
bool tn_unroll(const tn_plan *plan, const tin_launch *launches, tn_trips *trips, int position, tn_unrolled *unrolled);

#endif
