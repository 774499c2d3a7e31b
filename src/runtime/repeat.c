/* Following the loops of a plan. */
#include "runtime/repeat.h"

#include "backend/builtin.h"

enum { MAX_WEIGHT = 1 << 20 };

const tn_repetition *tn_repetition_of(const tn_action *jump) {
  return &((const tn_runtime_call *)jump->step->call->payload)->repetition;
}

void tn_link_loops(tn_plan *plan) {
  tn_action *actions = plan->actions.at;
  /* While a loop is open, its `partner` is the loop around it. */
  for (int i = 0, open = -1, weight = 1; i < plan->actions.count; i++) {
    actions[i].weight = weight;
    if (actions[i].kind == TN_ACTION_LOOP) {
      int64_t most = TN_MIN(TN_MAX(plan->scalars.at[actions[i].first_scalar]->hi, 1), MAX_WEIGHT);
      weight = (int)TN_MIN(weight * most, MAX_WEIGHT);
      actions[i].partner = open;
      open = i;
    } else if (actions[i].kind == TN_ACTION_REPEAT) {
      tn_action *loop = &actions[actions[i].partner = open];
      open = loop->partner;
      loop->partner = i;
      weight = loop->weight;
    }
  }
}

static tin_status read_flag(const tn_device *device, tin_memory memory, bool *flag) {
  uint8_t byte;
  if (device->target.host_memory)
    byte = *(const uint8_t *)tn_host_address(memory);
  else
    TN_TRY(device->backend->download(device->handle, &byte, memory, 1));
  *flag = byte != 0;
  return TIN_OK;
}

tin_status tn_jump(const tn_plan *plan, const tin_launch *launches, tin_scalar *scalars, tn_trips *trips,
                   int *position) {
  const tn_action *action = &plan->actions.at[*position];
  int first = TN_MIN(*position, action->partner), last = TN_MAX(*position, action->partner);
  const tn_repetition *repetition = tn_repetition_of(action);
  int64_t trip = trips[first].current = *position == first ? 0 : trips[first].current + 1;
  int64_t n_trips = launches[first].scalars[0].i;
  bool goes_on = trip < n_trips;
  if (goes_on && repetition->is_tested) {
    TN_TRY(read_flag(action->source, launches[first].buffers[0], &goes_on));
    goes_on ^= repetition->is_negated;
  }
  *position = 1 + (goes_on ? first : last);
  if (!goes_on) return TIN_OK;

  trips[first].total++;
  for (int i = plan->actions.at[first].first_scalar; i < plan->actions.at[last].first_scalar; i++)
    if (plan->scalars.at[i]->op == TIN_OP_AXIS) scalars[i].i = repetition->is_reversed ? n_trips - 1 - trip : trip;
  return TIN_OK;
}
