/* Before a run: finds the kept results of the plan's setup, computes those that are missing and fit, and picks the plan
 * that does the rest. The setup is only a saving, so if anything about it fails the whole plan runs.
 *
 * Where all that a plan reads is constant, its results are too. Such a plan is run for the sake of running it, as in
 * a benchmark, so only the maps and the packing that prepare its operands count as setup. */
#include "runtime/constants.h"

#include <string.h>

enum {
  N_MAIN_PLANS = 4,
  RUNS_ON_TRUST = 64,       /* after which a choice is made anew, since there may be room for more by then */
  BYTES_AT_ONCE = 16 << 20, /* that are packed before their sources give up their memory */
};

typedef struct main_plan {
  tn_digest choice; /* of the actions whose results are kept */
  tn_plan *plan;
  uint8_t *uses; /* of each slot */
} main_plan;

typedef struct tn_bindings {
  tn_digest options;
  uint8_t *uses;                 /* of each slot, by the whole plan */
  tn_packed_launch **launches;   /* for each action, with a reference, or NULL */
  main_plan mains[N_MAIN_PLANS]; /* the latest first */
  bool has_failed;

  /* The latest choice, which holds for the same constants while no kept result has gone. */
  tn_digest constants;
  int64_t epoch;
  int runs_left;
  TN_LIST(tn_kept *) kept;
} tn_bindings;

static void free_main(main_plan *main) {
  tn_unref(main->plan);
  tn_free(main->uses);
}

void tn_plan_forget_bindings(tn_plan *plan) {
  tn_bindings *known = plan->bindings;
  if (!known) return;
  for (int i = 0; known->launches && i < plan->actions.count; i++) tn_unref(known->launches[i]);
  for (int i = 0; i < N_MAIN_PLANS; i++) free_main(&known->mains[i]);
  tn_free(known->uses);
  tn_free(known->launches);
  tn_free(known->kept.at);
  tn_free(known);
  plan->bindings = NULL;
}

static tin_status start_bindings(tn_plan *plan) {
  if (plan->bindings) return TIN_OK;
  tn_bindings *known = plan->bindings = TN_NEW(tn_bindings, 1);
  if (!known) return TIN_ERR_MEMORY;
  known->uses = TN_NEW(uint8_t, plan->n_slots);
  known->launches = TN_NEW(tn_packed_launch *, plan->actions.count);
  if (!known->uses || !known->launches) {
    tn_plan_forget_bindings(plan);
    return TIN_ERR_MEMORY;
  }
  tn_digest_options(&known->options);
  tn_find_slot_uses(plan, known->uses);
  return TIN_OK;
}

void tn_plan_forgo_setup(tn_plan *plan) { plan->forgoes_setup = true; }

/* Choosing what to keep. */

typedef struct choice {
  tn_binding *binding;
  tn_setup setup;
  tn_buffer **slots; /* the binding's, and then the values of each kept result or NULL; those are in the pool */
  bool *is_missing;  /* for each action */
  size_t promised;   /* the bytes of those that count against the cap */
} choice;

/* The buffers that the results of an action come from, in the pool. */
static tn_buffer **find_sources(const choice *c, int action, int *count) {
  int n_slots = c->setup.plan->n_slots;
  bool *is_source = TN_SCRATCH(bool, n_slots);
  tn_buffer **sources = TN_SCRATCH(tn_buffer *, n_slots);
  if (!is_source || !sources || !tn_setup_sources(&c->setup, action, is_source)) return NULL;
  *count = 0;
  for (int slot = 0; slot < n_slots; slot++)
    if (is_source[slot]) sources[(*count)++] = c->slots[slot];
  return sources;
}

/* The packing of an action, if it holds all the values of one slot. */
static const tn_packing *whole_copy(const choice *c, int a) {
  const tn_plan *plan = c->setup.plan;
  const tn_packed_launch *launch = c->setup.actions[a].packed;
  if (!launch || launch->packing.source < 0) return NULL;
  const tn_location *place = &plan->locations.at[plan->actions.at[a].first_location + launch->packing.source];
  size_t bytes = (size_t)(launch->kernels[0].buffers[launch->packing.source].size * launch->packing.element_bytes);
  return !place->temporary && bytes == c->slots[place->slot]->bytes ? &launch->packing : NULL;
}

static bool keep_values(choice *c, int action, tn_buffer *values) {
  c->setup.actions[action].kept = c->setup.n_kept;
  c->slots[c->setup.plan->n_slots + c->setup.n_kept++] = values;
  return !values || tn_to_pool(tn_ref(values));
}

/* Results with no source would never be freed, and those that two actions share are computed by the first. */
static bool consider(void *context, int a) {
  choice *c = context;
  tn_setup_action *actions = c->setup.actions;
  tn_kept *kept = tn_kept_find(actions[a].key);
  if (kept) {
    tn_kept_touch(kept);
    return keep_values(c, a, kept->values);
  }
  for (int i = 0; i < c->setup.plan->actions.count; i++)
    if (c->is_missing[i] && tn_digest_equal(actions[i].key, actions[a].key)) {
      actions[a].kept = actions[i].kept;
      return true;
    }
  tn_entry entry = tn_enter();
  int n_sources;
  tn_buffer **sources = find_sources(c, a, &n_sources);
  if (sources && n_sources > 0) {
    bool is_free = whole_copy(c, a) && tn_may_replace(sources[0]);
    c->is_missing[a] = is_free || tn_kept_make_room(c->promised + actions[a].bytes, sources[0]);
    if (c->is_missing[a] && !is_free) c->promised += actions[a].bytes;
  }
  tn_leave(entry);
  return sources && (!c->is_missing[a] || keep_values(c, a, NULL));
}

/* The plan that runs the rest, which becomes the first of `mains`. */
static main_plan *find_main(const tn_setup *setup) {
  tn_digest digest = {0};
  for (int a = 0; a < setup->plan->actions.count; a++) {
    const tn_setup_action *action = &setup->actions[a];
    int kind = action->packed ? 1 + action->packed->operands : action->is_constant;
    tn_digest_int(&digest, action->kept < 0 ? action->is_constant : (uint64_t)(action->kept + 1) << 3 | kind);
  }
  main_plan *mains = setup->plan->bindings->mains;
  int i = 0;
  while (i < N_MAIN_PLANS - 1 && !(mains[i].plan && tn_digest_equal(mains[i].choice, digest))) i++;
  main_plan found = mains[i];
  if (!found.plan || !tn_digest_equal(found.choice, digest)) {
    tn_plan *plan = tn_setup_plan(setup, NULL);
    uint8_t *uses = plan ? TN_NEW(uint8_t, plan->n_slots) : NULL;
    if (!uses) return NULL;
    tn_find_slot_uses(plan, uses);
    free_main(&found);
    found = (main_plan){digest, tn_ref(plan), uses};
  }
  for (; i > 0; i--) mains[i] = mains[i - 1];
  mains[0] = found;
  setup->plan->bindings->runs_left = 0;
  return mains;
}

/* Running the setup. */

static tin_status restore_used(tn_buffer *const *slots, const uint8_t *uses, int n_slots) {
  for (int i = 0; i < n_slots; i++)
    if (slots[i] && uses[i]) TN_TRY(tn_buffer_restore(slots[i]));
  return TIN_OK;
}

static tin_status run_part(const choice *c, tn_plan *part) {
  const tn_binding *binding = c->binding;
  uint8_t *uses = TN_SCRATCH(uint8_t, part->n_slots);
  tn_buffer **slots = TN_SCRATCH(tn_buffer *, part->n_slots);
  if (!uses || !slots) return TIN_ERR_MEMORY;
  tn_find_slot_uses(part, uses);
  TN_TRY(restore_used(c->slots, uses, part->n_slots));
  for (int i = 0; i < part->n_slots; i++) /* without a loan each slot needs a buffer, even one that is ignored */
    slots[i] = c->slots[i] || binding->loan ? c->slots[i] : c->slots[0];
  tn_binding bound = {part,         slots,         binding->scalars, binding->loan, .compiles_all = binding->loan,
                      .plan = part, .slots = slots};
  TN_TRY(tn_binding_prepare(&bound));
  if (!binding->loan) return tn_binding_run(&bound, false);
  /* The device's own stream may still use a new block, and any of the caller's may read the results. */
  TN_TRY(tn_device_wait_for_streams(part->actions.at[0].device));
  TN_TRY(tn_binding_run_lent(&bound));
  return tn_device_wait_for_streams(part->actions.at[0].device);
}

/* Another thread may have been quicker, or have shared a source meanwhile, whose values then have no stamp. */
static bool add_to_cache(const choice *c, int a, const uint8_t *main_uses) {
  const tn_setup_action *action = &c->setup.actions[a];
  int n_sources, n_slots = c->setup.plan->n_slots;
  tn_buffer **sources = find_sources(c, a, &n_sources);
  if (!sources) return false;
  if (tn_kept_find(action->key)) return true;
  tn_kept *kept = tn_kept_add(action->key, c->slots[n_slots + action->kept], sources, n_sources, whole_copy(c, a));
  if (!kept) return false;
  for (int slot = 0; kept->packing && slot < n_slots; slot++)
    if (c->slots[slot] == sources[0] && main_uses[slot]) tn_note_direct_use(sources[0]);
  tn_kept_replace_source(kept);
  return true;
}

/* Computes the missing results from action `*next` on, or as many as may replace their sources at once. */
static tin_status compute_some(choice *c, int *next, const uint8_t *main_uses) {
  const tn_plan *plan = c->setup.plan;
  bool *wanted = TN_SCRATCH(bool, plan->actions.count);
  if (!wanted) return TIN_ERR_MEMORY;
  int first = *next;
  size_t bytes = 0, copied = 0;
  for (int a = first; a < plan->actions.count && copied < BYTES_AT_ONCE; *next = ++a) {
    const tn_setup_action *action = &c->setup.actions[a];
    if (!(wanted[a] = c->is_missing[a])) continue;
    int device = 0;
    while (tn_devices[device] != plan->actions.at[a].device) device++;
    tn_buffer *values = c->slots[plan->n_slots + action->kept] = tn_to_pool(tn_buffer_new(device, action->bytes));
    if (!values) return TIN_ERR_MEMORY;
    values->constancy.is_on_stream = c->binding->loan && tn_devices[device]->streams;
    bytes += action->bytes;
    copied += whole_copy(c, a) ? action->bytes : 0;
  }
  if (bytes == 0) return TIN_OK;
  tn_entry entry = tn_enter();
  tn_plan *part = tn_setup_plan(&c->setup, wanted);
  tin_status status = part ? run_part(c, part) : TIN_ERR_MEMORY;
  for (int a = first; a < *next && status == TIN_OK; a++)
    if (wanted[a] && !add_to_cache(c, a, main_uses)) status = TIN_ERR_MEMORY;
  tn_leave(entry);
  return status;
}

/* Compiles both parts in one batch. Nothing but compiled code knows of packed operands. */
static tin_status compile_parts(tn_plan *const parts[2], bool compile_all) {
  int count = 0, most = parts[0]->programs.count + parts[1]->programs.count;
  tn_program **programs = TN_SCRATCH(tn_program *, most);
  int *uses = TN_SCRATCH(int, most);
  if (!programs || !uses) return TIN_ERR_MEMORY;
  for (int part = 0; part < 2; part++)
    for (int i = 0; i < parts[part]->programs.count; i++) {
      programs[count] = parts[part]->programs.at[i];
      uses[count++] = parts[part]->uses.at[i];
    }
  TN_TRY(tn_programs_prepare(programs, uses, count, compile_all, NULL));
  for (int i = 0; i < count; i++)
    if (!programs[i]->compiled && !programs[i]->may_interpret) return TIN_ERR_COMPILE;
  return TIN_OK;
}

/* Binding. */

static bool take_main(tn_binding *binding, const main_plan *main) {
  binding->uses = TN_SCRATCH(uint8_t, main->plan->n_slots);
  if (!binding->uses || !(binding->plan = tn_to_pool(tn_ref(main->plan)))) return false;
  memcpy(binding->uses, main->uses, (size_t)main->plan->n_slots);
  return true;
}

/* The choice holds for the next run too, if all its results are in the cache. */
static void remember(const choice *c, tn_digest constants) {
  tn_bindings *known = c->setup.plan->bindings;
  known->runs_left = known->kept.count = 0;
  if (c->setup.n_kept > 0 && known->mains[0].plan != c->binding->plan) return;
  for (int i = 0; i < c->setup.n_kept; i++)
    if (!TN_PUSH(&known->kept, NULL)) return;
  for (int a = 0; a < c->setup.plan->actions.count; a++) {
    const tn_setup_action *action = &c->setup.actions[a];
    if (action->kept >= 0 && !(known->kept.at[action->kept] = tn_kept_find(action->key))) return;
  }
  known->constants = constants;
  known->epoch = tn_kept_epoch();
  known->runs_left = RUNS_ON_TRUST;
}

static tin_status bind_anew(tn_binding *binding, const uint64_t *stamps, tn_digest constants) {
  tn_plan *plan = binding->whole;
  bool is_all_constant = true;
  for (int i = 0; i < plan->n_slots; i++) is_all_constant &= stamps[i] || !(plan->bindings->uses[i] & TN_READ);
  choice c = {binding,
              {plan, stamps},
              TN_SCRATCH(tn_buffer *, plan->n_slots + plan->actions.count),
              TN_SCRATCH(bool, plan->actions.count)};
  if (!c.slots || !c.is_missing) return TIN_ERR_MEMORY;
  memcpy(c.slots, binding->given, (size_t)plan->n_slots * sizeof(tn_buffer *));
  if (!tn_setup_find(&c.setup, plan->bindings->launches, is_all_constant) || !tn_setup_choose(&c.setup, consider, &c))
    return TIN_ERR_MEMORY;
  if (c.setup.n_kept > 0) {
    const main_plan *main = find_main(&c.setup);
    if (!main || !take_main(binding, main)) return TIN_ERR_MEMORY;
    tn_plan *parts[] = {binding->plan, tn_setup_plan(&c.setup, c.is_missing)};
    TN_TRY(parts[1] ? compile_parts(parts, binding->compiles_all) : TIN_ERR_MEMORY);
    for (int next = 0; next < plan->actions.count;) TN_TRY(compute_some(&c, &next, binding->uses));
    binding->slots = c.slots;
  }
  remember(&c, constants);
  return TIN_OK;
}

static tin_status bind_as_before(tn_binding *binding) {
  const tn_plan *plan = binding->whole;
  tn_bindings *known = plan->bindings;
  known->runs_left--;
  if (known->kept.count == 0) return TIN_OK;
  tn_buffer **slots = TN_SCRATCH(tn_buffer *, plan->n_slots + known->kept.count);
  if (!slots || !take_main(binding, known->mains)) return TIN_ERR_MEMORY;
  memcpy(slots, binding->given, (size_t)plan->n_slots * sizeof(tn_buffer *));
  for (int i = 0; i < known->kept.count; i++) {
    tn_kept_touch(known->kept.at[i]);
    if (!(slots[plan->n_slots + i] = tn_to_pool(tn_ref(known->kept.at[i]->values)))) return TIN_ERR_MEMORY;
  }
  binding->slots = slots;
  return TIN_OK;
}

/* Sources that were needed for a while may have ceased to be. */
static void replace_sources(const tn_binding *binding, const uint64_t *stamps) {
  const tn_bindings *known = binding->whole->bindings;
  if (known->runs_left != RUNS_ON_TRUST) return;
  for (int slot = 0; slot < binding->whole->n_slots; slot++)
    if (stamps[slot] && binding->uses[slot]) tn_note_direct_use(binding->given[slot]);
  for (int i = 0; i < known->kept.count && known->epoch == tn_kept_epoch(); i++)
    tn_kept_replace_source(known->kept.at[i]);
}

static tin_status bind_constants(tn_binding *binding) {
  const tn_plan *plan = binding->whole;
  tn_bindings *known = plan->bindings;
  uint64_t *stamps = TN_SCRATCH(uint64_t, plan->n_slots), any = 0;
  if (!stamps) return TIN_ERR_MEMORY;
  tn_digest constants = {0}, options = {0};
  for (int i = 0; i < plan->n_slots; i++) {
    if (binding->given[i] && (known->uses[i] & (TN_READ | TN_WRITTEN)) == TN_READ)
      any |= stamps[i] =
          binding->loan ? tn_note_promised_read(binding->given[i]) : tn_note_read(binding->given[i], plan);
    tn_digest_int(&constants, stamps[i]);
  }
  if (!any) return TIN_OK;
  if (known->runs_left > 0 && known->epoch == tn_kept_epoch() && tn_digest_equal(known->constants, constants))
    return bind_as_before(binding);
  tn_digest_options(&options);
  if (!tn_digest_equal(options, known->options)) return TIN_OK; /* new kernels would not match the plan's own */
  TN_TRY(bind_anew(binding, stamps, constants));
  replace_sources(binding, stamps);
  return TIN_OK;
}

static void bind_whole(tn_binding *binding) {
  binding->plan = binding->whole;
  binding->slots = binding->given;
  binding->uses = binding->whole->bindings->uses;
}

static tin_status bind(tn_binding *binding) {
  tn_plan *plan = binding->whole;
  TN_TRY(start_bindings(plan));
  tn_bindings *known = plan->bindings;
  tn_constants_tick();
  for (int i = 0; i < plan->n_slots; i++) {
    if (binding->given[i] && known->uses[i] & TN_WRITTEN) TN_TRY(tn_buffer_changes(binding->given[i]));
    if (binding->given[i] && known->uses[i] & TN_READ_DIRECTLY) tn_note_direct_use(binding->given[i]);
  }
  bind_whole(binding);
  bool forgoes_setup = binding->forgoes_setup || plan->forgoes_setup || plan->brief || known->has_failed;
  if (!forgoes_setup && tn_option(TN_OPTION_CONSTANTS_MB) > 0) {
    bool was_muted = tn_mute_errors(true);
    tin_status status = bind_constants(binding);
    tn_mute_errors(was_muted);
    if (status != TIN_OK) bind_whole(binding);
    known->has_failed = status != TIN_OK && status != TIN_ERR_MEMORY;
  }
  TN_TRY(restore_used(binding->given, binding->uses, plan->n_slots));
  return tn_binding_prepare(binding);
}

static void pin(const tn_binding *binding, int change) {
  for (int i = 0; i < binding->whole->n_slots; i++)
    if (binding->given[i]) binding->given[i]->constancy.pins += change;
}

tin_status tn_plan_bind(tn_binding *binding) {
  pin(binding, 1);
  return bind(binding);
}

void tn_plan_unbind(const tn_binding *binding) { pin(binding, -1); }
