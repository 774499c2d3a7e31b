/* Which memory the actions of a plan read and write. */
#include "runtime/uses.h"

#include "runtime/call.h"

const tn_location *tn_locations_of(const tn_plan *plan, int action) {
  return &plan->locations.at[plan->actions.at[action].first_location];
}

int tn_count_locations(const tn_plan *plan, int action) {
  int end = action + 1 < plan->actions.count ? plan->actions.at[action + 1].first_location : plan->locations.count;
  return end - plan->actions.at[action].first_location;
}

/* A place after a step's buffers is its scratch memory. The jumps around a loop
 * have the arguments of its call, and use only its flag. */
int tn_use_of(const tn_step *step, int i) {
  if (i >= step->n_buffers) return 0;
  if (step->kernel)
    return (step->kernel->buffers[i].read ? TN_READ : 0) | (step->kernel->buffers[i].written ? TN_WRITTEN : 0);
  if (step->kind == TN_STEP_COPY) return i == 0 ? TN_WRITTEN : TN_READ;
  if (((const tn_runtime_call *)step->call->payload)->kind == TN_CALL_PRECOMPILED) return i == 0 ? TN_READ : 0;
  return step->operands[i].written ? TN_READ | TN_WRITTEN : TN_READ;
}

bool tn_is_given(const tn_plan *plan, const tn_location *place) {
  return !place->temporary && place->slot >= 0 && place->slot < plan->n_slots;
}

void tn_find_slot_uses(const tn_plan *plan, uint8_t *uses) {
  for (int a = 0; a < plan->actions.count; a++) {
    const tn_step *step = plan->actions.at[a].step;
    bool contracts = step->kernel && step->kernel->kind == TIN_KERNEL_CONTRACTION;
    for (int i = 0; i < tn_count_locations(plan, a); i++) {
      const tn_location *place = &tn_locations_of(plan, a)[i];
      int use = tn_use_of(step, i);
      if (tn_is_given(plan, place)) uses[place->slot] |= use | (use & TN_READ && !contracts ? TN_READ_DIRECTLY : 0);
    }
  }
}

bool tn_plan_writes(const tn_plan *plan, int slot) {
  for (int a = 0; a < plan->actions.count; a++)
    for (int i = 0; i < tn_count_locations(plan, a); i++)
      if (tn_locations_of(plan, a)[i].slot == slot && tn_use_of(plan->actions.at[a].step, i) & TN_WRITTEN) return true;
  return false;
}
