/* Following the loops of a plan. */
#include "runtime/repeat.h"

#include "backend/builtin.h"

enum { MAX_WEIGHT = 1 << 20, MAX_UNROLLED = 1 << 15 /* launches */ };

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

/* Sets those of `scalars` that are the row. They are the ones of the loop at `position`, and start with its own. */
static void set_row(const tn_plan *plan, int position, int64_t trip, int64_t n_trips, tin_scalar *scalars) {
  const tn_action *loop = &plan->actions.at[position];
  int64_t row = tn_repetition_of(loop)->is_reversed ? n_trips - 1 - trip : trip;
  for (int i = loop->first_scalar; i < plan->actions.at[loop->partner].first_scalar; i++)
    if (plan->scalars.at[i]->op == TIN_OP_AXIS) scalars[i - loop->first_scalar].i = row;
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
  set_row(plan, first, trip, n_trips, scalars + plan->actions.at[first].first_scalar);
  return TIN_OK;
}

/* One inside another loop would have its batch changed on every trip of that. */
static bool can_unroll(const tn_action *loop, int length, int64_t n_trips) {
  if (!loop->device->backend->launch_batch || tn_repetition_of(loop)->is_tested || loop->weight > 1) return false;
  for (int i = 1; i <= length; i++)
    if (!loop[i].program || loop[i].device != loop->device) return false;
  return length > 0 && n_trips > 1 && n_trips <= MAX_UNROLLED / length;
}

bool tn_unroll(const tn_plan *plan, const tin_launch *launches, tn_trips *trips, int position, tn_unrolled *unrolled) {
  const tn_action *loop = &plan->actions.at[position];
  const tin_scalar *given = launches[position].scalars;
  if (loop->kind != TN_ACTION_LOOP || !can_unroll(loop, loop->partner - position - 1, given[0].i)) return false;
  int n_trips = (int)given[0].i, n_scalars = plan->actions.at[loop->partner].first_scalar - loop->first_scalar;
  unrolled->launches.count = unrolled->scalars.count = 0;
  bool ok = true, was_muted = tn_mute_errors(true); /* without the memory, the loop runs trip by trip */
  for (int i = 0; ok && i < n_trips * n_scalars; i++) ok = TN_PUSH(&unrolled->scalars, given[i % n_scalars]);
  for (int trip = 0; ok && trip < n_trips; trip++) {
    tin_scalar *scalars = unrolled->scalars.at + trip * n_scalars;
    set_row(plan, position, trip, n_trips, scalars);
    for (int i = position + 1; ok && i < loop->partner; i++) {
      tin_launch launch = launches[i];
      launch.scalars = scalars + (launch.scalars - given);
      ok = TN_PUSH(&unrolled->launches, launch);
    }
  }
  tn_mute_errors(was_muted);
  trips[position].total += ok ? n_trips : 0;
  return ok;
}
