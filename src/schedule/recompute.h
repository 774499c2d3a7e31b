#ifndef TN_RECOMPUTE_H
#define TN_RECOMPUTE_H

#include "schedule/scheduler.h"

/* Between the passes: gives some of the values that would be saved a snapshot which computes them again, and which is
 * not placed yet. */
bool tn_choose_recomputed(tn_scheduler *s);

#endif
