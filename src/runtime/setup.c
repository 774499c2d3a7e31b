/* Splits a finished plan in two. The kernels stay as they were scheduled and the workspace as it was planned, so the
 * results are the same to the bit, whichever part of the setup is kept. Only places change: a temporary that is kept
 * lies in a slot of its own. */
#include "runtime/constants.h"

enum { ALIGNMENT = 256, SEVERAL = -2 };

static size_t aligned(size_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

static size_t within(const tn_location *place) { return place->offset - place->start; }

/* Finding the setup. */

static void find_writers(tn_setup *setup) {
  const tn_plan *plan = setup->plan;
  for (int i = 0; i <= plan->last_temporary; i++) setup->writers[i] = -1;
  for (int a = 0; a < plan->actions.count; a++)
    for (int i = 0; i < tn_count_locations(plan, a); i++) {
      int *writer = &setup->writers[tn_locations_of(plan, a)[i].temporary];
      if (tn_use_of(plan->actions.at[a].step, i) & TN_WRITTEN) *writer = *writer == -1 ? a : SEVERAL;
    }
  setup->writers[0] = SEVERAL;
}

/* The constant action that writes a place, or -1. */
static int constant_writer(const tn_setup *setup, const tn_location *place) {
  int writer = setup->writers[place->temporary];
  return writer >= 0 && setup->actions[writer].is_constant ? writer : -1;
}

/* Where a temporary lies among the results of the action that writes it. For one that it does not, their size. */
static size_t offset_in_results(const tn_plan *plan, int action, int temporary) {
  size_t offset = 0;
  for (int i = 0; i < tn_count_locations(plan, action); i++) {
    const tn_location *place = &tn_locations_of(plan, action)[i];
    if (!(tn_use_of(plan->actions.at[action].step, i) & TN_WRITTEN)) continue;
    if (place->temporary == temporary) break;
    offset += aligned(place->bytes);
  }
  return offset;
}

/* Adds the values at a place to `key`. False if they are no constant. */
static bool digest_values(const tn_setup *setup, const tn_location *place, tn_digest *key) {
  int writer = constant_writer(setup, place);
  if (writer >= 0) {
    tn_digest_bytes(key, &setup->actions[writer].key, sizeof *key);
    tn_digest_int(key, offset_in_results(setup->plan, writer, place->temporary) + within(place));
    return true;
  }
  if (!tn_is_given(setup->plan, place) || !setup->stamps[place->slot]) return false;
  tn_digest_int(key, setup->stamps[place->slot]);
  tn_digest_int(key, place->offset);
  return true;
}

/* Weights are quantized to save memory, which keeping them as floats would undo. */
static bool dequantizes(const tin_kernel *kernel) {
  int64_t codes = 0, written = 0;
  for (const tin_kernel_buffer *buffer = kernel->buffers; buffer < kernel->buffers + kernel->n_buffers; buffer++) {
    if (buffer->written) written += buffer->size * tin_dtype_size(buffer->dtype);
    if (buffer->read && buffer->dtype != TIN_BOOL && tin_dtype_size(buffer->dtype) == 1) codes += buffer->size;
  }
  return codes > 0 && written > codes;
}

/* Calls may have effects that nothing here knows of. */
static bool may_run_once(const tn_action *action, bool is_all_constant) {
  const tin_kernel *kernel = action->step->kernel;
  if (action->step->n_scalars > 0) return false;
  if (action->kind == TN_ACTION_COPY) return true;
  if (action->kind != TN_ACTION_LAUNCH || !kernel || dequantizes(kernel)) return false;
  return kernel->kind == TIN_KERNEL_MAP || !is_all_constant;
}

static bool is_constant(const tn_setup *setup, int a, tn_digest *key) {
  const tn_action *action = &setup->plan->actions.at[a];
  *key = action->program ? action->program->key : (tn_digest){{action->bytes, (uintptr_t)action->device}};
  for (int i = 0; i < action->step->n_buffers; i++) {
    const tn_location *place = &tn_locations_of(setup->plan, a)[i];
    int use = tn_use_of(action->step, i);
    if (use & TN_WRITTEN && (setup->writers[place->temporary] != a || within(place))) return false;
    if (use & TN_READ && !digest_values(setup, place, key)) return false;
  }
  return true;
}

/* Adds what an operand of a contraction loads to `key`, in the order of its loads. Sets `*is_known` if that is all
 * constant. */
static bool digest_operand(const tn_setup *setup, int a, int operand, tn_digest *key, bool *is_known) {
  const tin_kernel *kernel = setup->plan->actions.at[a].step->kernel;
  bool *reached = TN_SCRATCH(bool, operand + 1);
  if (!reached) return false;
  *is_known = reached[operand] = true;
  for (int i = operand; i >= 0 && *is_known; i--) {
    const tin_expr *expr = &kernel->exprs[i];
    for (int j = 0; reached[i] && j < 3; j++)
      if (expr->src[j] >= 0) reached[expr->src[j]] = true;
    if (reached[i] && expr->op == TIN_OP_LOAD)
      *is_known = digest_values(setup, &tn_locations_of(setup->plan, a)[expr->slot], key);
  }
  return true;
}

static bool plan_packed_launch(const tn_setup *setup, tn_packed_launch **launches, int a, int operands) {
  const tn_action *action = &setup->plan->actions.at[a];
  const tn_packing *known = NULL;
  for (int i = 0; i < a && !known; i++)
    if (launches[i] && launches[i]->plain == action->program && launches[i]->operands == operands)
      known = &launches[i]->packing;
  tn_packed_launch *launch = tn_plan_packed_launch(action, operands, setup->cpu, known);
  if (!launch) return false;
  tn_unref(launches[a]);
  launches[a] = launch;
  return true;
}

static bool find_packing(tn_setup *setup, tn_packed_launch **launches, int a) {
  const tin_contraction *about = &setup->plan->actions.at[a].step->kernel->contraction;
  tn_digest keys[2] = {0};
  int operands = 0;
  for (int side = 0; side < 2; side++) {
    bool is_known;
    if (!digest_operand(setup, a, side ? about->b : about->a, &keys[side], &is_known)) return false;
    operands |= is_known << side;
  }
  if (!operands) return true;
  bool is_planned = launches[a] && launches[a]->operands == operands;
  if (!is_planned && !plan_packed_launch(setup, launches, a, operands)) return false;
  const tn_packing *packing = &launches[a]->packing;
  if (packing->bytes == 0) return true;

  tn_setup_action *found = &setup->actions[a];
  if (!(found->packed = tn_to_pool(tn_ref(launches[a])))) return false;
  found->key = keys[packing->operand == about->b];
  tn_digest_bytes(&found->key, &packing->digest, sizeof packing->digest);
  found->bytes = packing->bytes;
  return true;
}

bool tn_setup_find(tn_setup *setup, tn_packed_launch **launches, bool is_all_constant) {
  const tn_plan *plan = setup->plan;
  setup->actions = TN_SCRATCH(tn_setup_action, plan->actions.count);
  setup->writers = TN_SCRATCH(int, plan->last_temporary + 1);
  if (!setup->actions || !setup->writers) return false;
  find_writers(setup);
  for (int a = 0; a < plan->actions.count; a++) {
    const tn_action *action = &plan->actions.at[a];
    tn_setup_action *found = &setup->actions[a];
    found->kept = -1;
    found->is_constant = may_run_once(action, is_all_constant) && is_constant(setup, a, &found->key);
    if (found->is_constant) found->bytes = offset_in_results(plan, a, 0);
    if (!found->is_constant && tn_might_pack(action) && !find_packing(setup, launches, a)) return false;
  }
  return true;
}

/* Choosing actions. */

/* The step that an action runs in the main plan, or in a plan of the setup. */
static const tn_step *step_in(const tn_setup *setup, int a, bool is_setup) {
  const tn_setup_action *found = &setup->actions[a];
  return found->packed && (is_setup || found->kept >= 0) ? &found->packed->steps[is_setup]
                                                         : setup->plan->actions.at[a].step;
}

/* Marks the constant actions whose results an action reads. */
static void mark_inputs(const tn_setup *setup, int action, bool is_setup, bool *is_read) {
  for (int i = 0; i < tn_count_locations(setup->plan, action); i++) {
    int writer = constant_writer(setup, &tn_locations_of(setup->plan, action)[i]);
    if (writer >= 0 && tn_use_of(step_in(setup, action, is_setup), i) & TN_READ) is_read[writer] = true;
  }
}

/* Packed operands come first. Then each constant action that the main plan would still run is tried, the last first,
 * since keeping its results spares those before it. */
bool tn_setup_choose(tn_setup *setup, bool (*consider)(void *context, int action), void *context) {
  int n_actions = setup->plan->actions.count;
  for (int a = 0; a < n_actions; a++)
    if (setup->actions[a].packed && !consider(context, a)) return false;
  bool *is_read = TN_SCRATCH(bool, n_actions);
  for (int a = n_actions - 1; is_read && a >= 0; a--) {
    const tn_setup_action *action = &setup->actions[a];
    if (action->is_constant && is_read[a] && !consider(context, a)) return false;
    if (!action->is_constant || (is_read[a] && action->kept < 0)) mark_inputs(setup, a, false, is_read);
  }
  return is_read;
}

/* Marks the actions that a plan runs. One of the setup reads no kept result that it does not write, so that each
 * depends on slots alone. */
static bool *select_actions(const tn_setup *setup, const bool *wanted) {
  bool *runs = TN_SCRATCH(bool, setup->plan->actions.count);
  for (int a = setup->plan->actions.count - 1; runs && a >= 0; a--) {
    const tn_setup_action *found = &setup->actions[a];
    runs[a] = wanted ? runs[a] || wanted[a] : !found->is_constant || (runs[a] && found->kept < 0);
    if (runs[a]) mark_inputs(setup, a, wanted, runs);
  }
  return runs;
}

bool tn_setup_sources(const tn_setup *setup, int action, bool *is_source) {
  const tn_plan *plan = setup->plan;
  bool *wanted = TN_SCRATCH(bool, plan->actions.count);
  if (!wanted) return false;
  wanted[action] = true;
  const bool *runs = select_actions(setup, wanted);
  for (int a = 0; runs && a <= action; a++)
    for (int i = 0; runs[a] && i < tn_count_locations(plan, a); i++) {
      const tn_location *place = &tn_locations_of(plan, a)[i];
      if (tn_is_given(plan, place) && tn_use_of(step_in(setup, a, true), i) & TN_READ) is_source[place->slot] = true;
    }
  return runs;
}

/* Making plans. */

static tn_location kept_location(const tn_setup *setup, int action, size_t offset) {
  return (tn_location){.slot = setup->plan->n_slots + setup->actions[action].kept, .offset = offset};
}

/* A buffer that a packed launch does not use gets the packed operand's place, since its own may have no memory. */
static tn_location relocate(const tn_setup *setup, const bool *wanted, int a, const tn_step *step, int i) {
  const tn_plan *plan = setup->plan;
  bool is_packed = step != plan->actions.at[a].step;
  if (is_packed && (i == step->n_buffers - 1 || !tn_use_of(step, i))) return kept_location(setup, a, 0);
  tn_location place = tn_locations_of(plan, a)[i];
  int writer = constant_writer(setup, &place);
  if (writer >= 0 && (wanted ? wanted[writer] : setup->actions[writer].kept >= 0))
    return kept_location(setup, writer, offset_in_results(plan, writer, place.temporary) + within(&place));
  if (place.slot >= plan->n_slots) place.slot += setup->n_kept; /* the fault record */
  return place;
}

static bool add_action(const tn_setup *setup, const bool *wanted, int a, tn_plan *part) {
  const tn_plan *plan = setup->plan;
  tn_action action = plan->actions.at[a];
  const tn_step *step = step_in(setup, a, wanted);
  int n_locations = tn_count_locations(plan, a), first_scalar = action.first_scalar;
  if (step != action.step) {
    tn_packed_launch *launch = setup->actions[a].packed;
    action.step = step;
    n_locations = step->n_buffers;
    if (!tn_plan_hold(part, tn_ref(launch))) return false;
    if (!tn_plan_hold(part, action.program = tn_program_for(launch, step, NULL))) return false;
  }
  if (!tn_plan_begin_action(part, action)) return false;
  for (int i = 0; i < n_locations; i++)
    if (!TN_PUSH(&part->locations, relocate(setup, wanted, a, step, i))) return false;
  for (int i = 0; i < step->n_scalars; i++)
    if (!TN_PUSH(&part->scalars, plan->scalars.at[first_scalar + i])) return false;
  return true;
}

/* A setup that only packs needs no workspace, and the whole plan's is sized for the upper bounds of symbolic sizes. */
static void drop_idle_workspaces(tn_plan *part) {
  for (int i = 0; i < part->locations.count; i++)
    if (part->locations.at[i].slot < 0) return;
  for (int i = 0; i < part->workspaces.count; i++) part->workspaces.at[i].bytes = 0;
}

tn_plan *tn_setup_plan(const tn_setup *setup, const bool *wanted) {
  const tn_plan *plan = setup->plan;
  const bool *runs = select_actions(setup, wanted);
  tn_plan *part = runs ? tn_to_pool(tn_plan_new()) : NULL;
  if (!part) return NULL;
  part->n_slots = plan->n_slots + setup->n_kept;
  part->record_device = wanted ? -1 : plan->record_device;
  bool ok = true;
  for (int i = 0; ok && i < plan->held.count; i++) ok = tn_plan_hold(part, tn_ref(plan->held.at[i]));
  for (int i = 0; ok && i < plan->workspaces.count; i++) ok = TN_PUSH(&part->workspaces, plan->workspaces.at[i]);
  for (int i = 0; ok && !wanted && i < plan->outputs.count; i++) ok = TN_PUSH(&part->outputs, plan->outputs.at[i]);
  for (int a = 0; ok && a < plan->actions.count; a++) ok = !runs[a] || add_action(setup, wanted, a, part);
  if (ok && wanted) drop_idle_workspaces(part);
  return ok && tn_plan_finish(part) ? part : NULL;
}
