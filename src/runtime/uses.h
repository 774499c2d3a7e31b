#ifndef TN_USES_H
#define TN_USES_H

#include "runtime/plan.h"

const tn_location *tn_locations_of(const tn_plan *plan, int action);
int tn_count_locations(const tn_plan *plan, int action);
/* Whether a location is the buffer of one of the plan's slots, and no temporary. */
bool tn_is_given(const tn_plan *plan, const tn_location *place);

enum { TN_READ = 1, TN_WRITTEN = 2, TN_READ_DIRECTLY = 4 /* by anything but a contraction */ };
/* Adds those bits to `uses[slot]` for each slot of the plan. */
void tn_find_slot_uses(const tn_plan *plan, uint8_t *uses);
/* TN_READ, TN_WRITTEN, both or neither, for a step's location number `i`. */
int tn_use_of(const tn_step *step, int i);

#endif
