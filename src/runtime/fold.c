/* Does a plan's setup once and for all. The results are to be stored in the place of their sources, so one is left out
 * where it would only add to what must be stored. */
#include "backend/builtin.h"
#include "runtime/constants.h"

#include <string.h>

enum { SMALL_RESULT = 64 << 10 }; /* bytes */

typedef struct folding {
  tn_setup setup;
  tn_buffer **slots;
  uint8_t *uses; /* of each slot, by the whole plan */
  bool *wanted;  /* for each action */
} folding;

static bool consider(void *context, int a) {
  folding *f = context;
  const tn_plan *plan = f->setup.plan;
  tn_setup_action *actions = f->setup.actions;
  for (int i = 0; i < plan->actions.count; i++)
    if (f->wanted[i] && tn_digest_equal(actions[i].key, actions[a].key)) actions[a].kept = actions[i].kept;
  bool *is_source = TN_SCRATCH(bool, plan->n_slots);
  if (!is_source || !tn_setup_sources(&f->setup, a, is_source)) return false;
  size_t bytes = 0;
  for (int i = 0; i < plan->n_slots; i++) {
    bool stays = actions[a].packed && actions[a].packed->packing.source >= 0 && f->uses[i] & TN_READ_DIRECTLY;
    if (is_source[i] && !stays) bytes += f->slots[i]->bytes;
  }
  if (actions[a].kept >= 0 || actions[a].bytes > bytes + bytes / 2 + SMALL_RESULT) return true;

  tn_buffer *values = tn_to_pool(tn_buffer_new(plan->actions.at[a].step->device, actions[a].bytes));
  if (!values) return false;
  memset(tn_host_address(values->memory), 0, values->bytes); /* what the kernels skip is stored too */
  f->slots[plan->n_slots + (actions[a].kept = f->setup.n_kept++)] = values;
  return f->wanted[a] = true;
}

static tin_status run_setup(const folding *f, const tin_scalar *scalars) {
  tn_plan *part = tn_setup_plan(&f->setup, f->wanted);
  if (!part) return TIN_ERR_MEMORY;
  tin_memory *none = TN_SCRATCH(tin_memory, part->n_slots);
  tn_loan loan = {none, .scalars = scalars};
  tn_binding binding = {part, f->slots, scalars, &loan, .forgoes_setup = true};
  tin_status status = none ? tn_plan_bind(&binding) : TIN_ERR_MEMORY;
  for (int i = 0; status == TIN_OK && i < part->programs.count; i++)
    if (!part->programs.at[i]->compiled && !part->programs.at[i]->may_interpret) status = TIN_ERR_COMPILE;
  if (status == TIN_OK) status = tn_binding_run_lent(&binding);
  if (none) tn_plan_unbind(&binding);
  return status;
}

static tn_plan *fold(folding *f, tn_packed_launch **launches, const tin_scalar *scalars) {
  const tn_plan *plan = f->setup.plan;
  uint64_t *stamps = TN_SCRATCH(uint64_t, plan->n_slots);
  f->setup.stamps = stamps;
  f->uses = TN_SCRATCH(uint8_t, plan->n_slots);
  f->wanted = TN_SCRATCH(bool, plan->actions.count);
  if (!stamps || !f->uses || !f->wanted) return NULL;
  tn_find_slot_uses(plan, f->uses);
  for (int i = 0; i < plan->n_slots; i++) stamps[i] = f->slots[i] ? (uint64_t)i + 1 : 0;
  if (!tn_setup_find(&f->setup, launches, false) || !tn_setup_choose(&f->setup, consider, f)) return NULL;
  return f->setup.n_kept > 0 && run_setup(f, scalars) == TIN_OK ? tn_setup_plan(&f->setup, NULL) : NULL;
}

tn_plan *tn_plan_fold(tn_plan *plan, const tn_cpu *cpu, tn_buffer **slots, const tin_scalar *scalars) {
  for (int i = 0; i < plan->actions.count; i++)
    if (!plan->actions.at[i].device->target.host_memory) return plan;
  bool was_muted = tn_mute_errors(true);
  tn_packed_launch **launches = TN_SCRATCH(tn_packed_launch *, plan->actions.count);
  tn_plan *main =
      launches ? fold(&(folding){{plan, .cpu = cpu, .packs_nothing = !cpu}, slots}, launches, scalars) : NULL;
  for (int i = 0; launches && i < plan->actions.count; i++) tn_unref(launches[i]);
  tn_mute_errors(was_muted);
  return main ? main : plan;
}
