/* Independent kernels that are too small or too serial to fill the CPU run side by side, as a *wave*. */
#ifndef TN_OVERLAP_H
#define TN_OVERLAP_H

#include "runtime/plan.h"

typedef struct tn_waves {
  int *order;   /* the action that runs in the place of each */
  int *lengths; /* of the wave that starts at each place, or 0 */
  int threads;
} tn_waves;

/* For a plan whose programs are all compiled. The two arrays have an entry for each action. */
void tn_find_waves(const tn_plan *plan, tn_waves *waves);

#endif
