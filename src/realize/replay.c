/* Replaying a recording: find the inputs, check them against the guard, run the plans, and leave every handle as the
 * function would have. Results get new buffers each time, so one that the caller still holds is never overwritten. */
#include "realize/recording.h"
#include "tensor/build.h"

typedef struct replay {
  const tn_recording *recording;
  tin_tensor **inputs;
  tn_trace trace;
  tn_nodes written;
  tn_buffers allocations, written_buffers; /* `allocations` has a reference to each */
  tin_scalar *values;                      /* of the variables */
  int n_found;                             /* how many of the recording's found sizes are set */
  tn_map variables;                        /* from their SCALARs */
  tn_node **versions;                      /* for each storage record, its new BUFFER node or NULL */
  tn_storage **storages;
  tn_replay_history history;
} replay;

tin_status tn_find_inputs(const tn_recording *recording, tin_tensor *const *arguments, tin_tensor **inputs,
                          tn_trace *trace) {
  for (int i = 0; i < recording->inputs.count; i++) {
    const tn_input *input = &recording->inputs.at[i];
    tin_tensor *x = input->kind == TN_INPUT_ARGUMENT  ? arguments[input->number]
                    : input->kind == TN_INPUT_CLOSURE ? input->handle
                    : inputs[input->number]           ? inputs[input->number]->grad
                                                      : NULL;
    if (x && input->kind == TN_INPUT_GRADIENT && !tn_to_pool(tn_ref(x))) return tn_failure("jit");
    inputs[i] = x;
    TN_TRY(tn_compute_if_costly(x));
  }
  for (int i = 0; i < recording->inputs.count; i++)
    if (!tn_trace_input(trace, inputs[i], tn_peek(inputs[i]))) return tn_failure("jit");
  return TIN_OK;
}

/* Checks those that are due once `n_found` sizes are found. */
static tin_status check_requirements(const replay *r, int n_found) {
  const tn_recording *recording = r->recording;
  const tn_nodes *variables = &r->trace.variables;
  for (int i = tn_first_requirement(recording, n_found); i < tn_first_requirement(recording, n_found + 1); i++) {
    int64_t room;
    TN_TRY(tn_index_evaluate(recording->requirements.at[i], r->values, &room));
    if (room >= 0) continue;
    return tin_fail(TIN_ERR_VALUE, "jit: with %s = %lld%s, a slice or a size in the function is out of range by %lld",
                    n_found ? "a size that depends on values" : tn_variable_name(variables->at[0]),
                    (long long)r->values[n_found ? variables->count + n_found - 1 : 0].i,
                    variables->count + n_found > 1 ? " and the other variables" : "", -(long long)room);
  }
  return TIN_OK;
}

static tin_status bind_variables(replay *r) {
  const tn_nodes *variables = &r->trace.variables;
  int count = variables->count + r->recording->found_sizes.count;
  if (count == 0) return TIN_OK;
  if (!(r->values = TN_SCRATCH(tin_scalar, count))) return tn_failure("jit");
  for (int i = 0; i < variables->count; i++) {
    tn_node *variable = variables->at[i];
    if (!tn_is_bound(variable)) return tn_explain_obstacle("jit", variable);
    r->values[i].i = tn_bound_value(variable);
    tn_node *scalar = tn_scalar_slot(TIN_INDEX, i, variable->args[0], variable->args[1]);
    if (!scalar || !tn_map_set(&r->variables, scalar, variable)) return tn_failure("jit");
  }
  return check_requirements(r, 0);
}

/* Sets the sizes that step `number` has computed. What the replay hands out has them as plain integers. */
static tin_status find_sizes(replay *r, int number) {
  const tn_recording *recording = r->recording;
  while (r->n_found < recording->found_sizes.count && recording->found_sizes.at[r->n_found].step == number) {
    const tn_found_size *found = &recording->found_sizes.at[r->n_found];
    int slot = r->trace.variables.count + r->n_found++;
    TN_TRY(tn_read_size(r->allocations.at[found->allocation], found->most, &r->values[slot].i));
    tn_node *scalar = tn_scalar_slot(TIN_INDEX, slot, 0, found->most), *value = tn_index(r->values[slot].i);
    if (!scalar || !value || !tn_map_set(&r->variables, scalar, value)) return tn_failure("jit");
    TN_TRY(check_requirements(r, r->n_found));
  }
  return TIN_OK;
}

static bool list_memory(replay *r) {
  const tn_recording *recording = r->recording;
  for (int i = 0; i < recording->allocations.count; i++) {
    const tn_allocation_record *allocation = &recording->allocations.at[i];
    tn_buffer *buffer = allocation->fixed;
    if (allocation->leaf >= 0) buffer = tn_version_of(r->trace.leaves.at[allocation->leaf])->buffers[allocation->part];
    if (!TN_PUSH(&r->allocations, buffer)) return false;
    tn_ref(buffer);
  }
  for (int i = 0; i < recording->written_leaves.count; i++) {
    tn_node *leaf = r->trace.leaves.at[recording->written_leaves.at[i]];
    if (!TN_PUSH(&r->written, leaf) || !TN_PUSH(&r->written_buffers, tn_version_of(leaf)->buffers[0])) return false;
  }
  return true;
}

/* A recorded node with this call's variables. */
static tn_node *instance_of(replay *r, tn_node *node) {
  return r->variables.count == 0 || tn_substitute(&node, 1, &r->variables) ? node : NULL;
}

/* Makes the versions that the plans will fill, so that nothing can fail between the last launch and their use. New
 * storages must wait for any found sizes, so this is called again once those are known. */
static bool prepare_storages(replay *r) {
  int count = r->recording->storages.count;
  if (!r->versions) r->versions = TN_SCRATCH(tn_node *, count);
  if (!r->storages) r->storages = TN_SCRATCH(tn_storage *, count);
  if (!r->versions || !r->storages) return false;
  for (int i = 0; i < count; i++) {
    const tn_storage_record *record = &r->recording->storages.at[i];
    if (r->storages[i] || (record->input < 0 && r->n_found < r->recording->found_sizes.count)) continue;
    if (record->form) {
      const tn_node *form = instance_of(r, record->form);
      r->versions[i] = form ? tn_version_blank(form->shape, form->rank, form->dtype, form->placement) : NULL;
      if (!r->versions[i]) return false;
    }
    r->storages[i] =
        tn_to_pool(record->input < 0 ? tn_storage_new(r->versions[i]) : tn_ref(r->inputs[record->input]->storage));
    if (!r->storages[i]) return false;
    r->storages[i]->is_gradient |= record->is_gradient;
  }
  return true;
}

static bool is_in_place(const replay *r, const tn_storage_record *record) {
  return record->allocation >= 0 && r->recording->allocations.at[record->allocation].leaf >= 0;
}

/* Storages that are written in place move on before the first launch, while the lock is still held. Another thread that
 * draws random numbers meanwhile then waits for the new counter, and does not read the old one. */
static void commit_storages(const replay *r, bool in_place) {
  for (int i = 0; in_place && i < r->written.count; i++) {
    tn_version *version = tn_version_of(r->written.at[i]);
    if (version->expression) version->history.cut = TN_CUT_BY_UPDATE;
    tn_version_forget(version);
    tn_version_overwrite(version);
  }
  for (int i = 0; i < r->recording->storages.count; i++) {
    const tn_storage_record *record = &r->recording->storages.at[i];
    if (!record->form || is_in_place(r, record) != in_place) continue;
    tn_version *version = tn_version_of(r->versions[i]);
    if (record->allocation >= 0) tn_version_fill(version, &r->allocations.at[record->allocation], record->stored);
    tn_version_become(version, record->state);
    if (record->input >= 0) tn_storage_advance(r->storages[i], r->versions[i]);
  }
}

static void invalidate_storages(const replay *r) {
  for (int i = 0; i < r->recording->storages.count; i++) {
    if (!r->versions[i] || !is_in_place(r, &r->recording->storages.at[i])) continue;
    tn_version_invalidate(tn_version_of(r->versions[i]));
  }
}

static tin_status run_bound(replay *r, tn_binding *bound, bool *launched) {
  TN_TRY(tn_plan_bind(bound));
  TN_TRY(tn_plan_admit(bound->whole, bound->given));
  if (!*launched) commit_storages(r, true);
  *launched = true;
  tin_status status = tn_binding_run(bound, false);
  if (status != TIN_OK) invalidate_storages(r);
  return status;
}

static tin_status run_step(replay *r, int number, bool *launched) {
  const tn_step_record *step = &r->recording->steps.at[number];
  tn_buffer **slots = TN_SCRATCH(tn_buffer *, step->n_slots);
  tin_scalar *scalars = TN_SCRATCH(tin_scalar, step->n_scalars);
  if (!slots || !scalars) return tn_failure("jit");
  for (int i = 0; i < step->n_slots; i++) {
    const tn_allocation_record *allocation = &r->recording->allocations.at[step->slots[i]];
    tn_buffer **buffer = &r->allocations.at[step->slots[i]];
    int64_t bytes = (int64_t)allocation->bytes;
    if (!*buffer && allocation->size) TN_TRY(tn_index_evaluate(allocation->size, r->values, &bytes));
    if (!*buffer && !(*buffer = tn_buffer_new(allocation->device, (size_t)bytes))) return tn_failure("jit");
    slots[i] = *buffer;
  }
  for (int i = 0; i < step->n_scalars; i++)
    scalars[i] = step->scalars[i].variable < 0 ? step->scalars[i].value : r->values[step->scalars[i].variable];

  tn_binding bound = {step->plan, slots, scalars, .compiles_all = true};
  tin_status status = run_bound(r, &bound, launched);
  tn_plan_unbind(&bound);
  TN_TRY(status);
  TN_TRY(tn_plan_verdict()); /* a fault ends the function here, as it does a plain call */
  for (int i = 0; i < step->n_slots; i++) {
    if (r->recording->allocations.at[step->slots[i]].last_step != number) continue;
    tn_unref(r->allocations.at[step->slots[i]]);
    r->allocations.at[step->slots[i]] = NULL;
  }
  return find_sizes(r, number);
}

static tin_tensor *make_handle(replay *r, int position) {
  const tn_handle_record *record = &r->recording->handles.at[position];
  tn_storage *storage = r->storages[record->storage];
  return tn_note_view(tn_handle_new(storage, tn_view_over(instance_of(r, record->view), storage->node, false)));
}

static bool update_input(replay *r, const tn_input *input, tin_tensor *x) {
  if (input->becomes != TN_UNCHANGED) {
    tin_tensor *other = make_handle(r, input->becomes);
    if (!other) return false;
    tn_tensor_rebind(x, other->storage, tn_peek(other));
  }
  if (input->gradient_becomes == TN_UNCHANGED) return true;
  tin_tensor *gradient = input->gradient_becomes == TN_NO_GRADIENT ? NULL : make_handle(r, input->gradient_becomes);
  tn_store_grad(x, gradient);
  return gradient || input->gradient_becomes == TN_NO_GRADIENT;
}

static tin_tuple *make_handles(replay *r) {
  const tn_recording *recording = r->recording;
  for (int i = 0; i < recording->inputs.count; i++)
    if (!update_input(r, &recording->inputs.at[i], r->inputs[i])) return NULL;
  tin_tensor **results = TN_SCRATCH(tin_tensor *, recording->results.count);
  for (int i = 0; results && i < recording->results.count; i++)
    if (!(results[i] = make_handle(r, recording->results.at[i]))) return NULL;
  return results ? tin_tuple_of(results, recording->results.count) : NULL;
}

static tin_status run_steps(replay *r, tin_tuple **results) {
  tin_status status = prepare_storages(r) ? TIN_OK : tn_failure("jit");
  /* The new gradients can then take the memory of the old. */
  for (int i = 0; status == TIN_OK && i < r->recording->inputs.count; i++)
    if (r->recording->inputs.at[i].gradient_becomes != TN_UNCHANGED) tn_store_grad(r->inputs[i], NULL);
  bool launched = false;
  for (int i = 0; status == TIN_OK && i < r->recording->steps.count; i++) status = run_step(r, i, &launched);
  TN_TRY(status);
  if (r->n_found > 0 && !prepare_storages(r)) return tn_failure("jit");
  if (!launched) commit_storages(r, true);
  commit_storages(r, false);
  tin_scope scope = tin_scope_begin();
  tin_tuple *made = make_handles(r);
  if (made && !tn_replay_history_end(&r->history, r->recording, r->storages, r->versions)) made = NULL;
  *results = tin_scope_return(scope, made);
  return *results ? TIN_OK : tn_failure("jit");
}

/* Sizes that keep coming back get plans of their own, with which the function is then recorded again. */
static bool keeps_its_plans(const tn_recording *recording) {
  bool keeps = true;
  for (int i = 0; i < recording->steps.count; i++)
    keeps &= !recording->steps.at[i].member || tn_member_runs_again(recording->steps.at[i].member);
  return keeps;
}

/* Sets `*again` if the lock was released before the run could start, so that the inputs may have changed. */
static tin_status attempt(replay *r, tin_tensor *const *arguments, tin_tuple **results, bool *again) {
  *again = false;
  if (!(r->inputs = TN_SCRATCH(tin_tensor *, r->recording->inputs.count))) return tn_failure("jit");
  TN_TRY(tn_find_inputs(r->recording, arguments, r->inputs, &r->trace));
  if (!tn_digest_equal(tn_trace_key(&r->trace), r->recording->guard)) return TIN_OK;
  if (!keeps_its_plans(r->recording)) return TIN_OK;
  TN_TRY(bind_variables(r));
  if (!list_memory(r)) return tn_failure("jit");
  TN_TRY(tn_run_readers("jit", &r->written, INT64_MAX, again));
  if (*again) return TIN_OK;
  bool fits;
  if (!tn_replay_history_begin(&r->history, r->recording, r->inputs, &r->trace.leaves, &fits)) return tn_failure("jit");
  if (!fits) return TIN_OK;
  if (!tn_find_ancestors(r->written.at, r->written.count)) return tn_failure("jit"); /* their histories will go */

  bool acquired;
  tn_buffer_lock lock = {.used = &r->allocations, .written = &r->written_buffers};
  TN_TRY(tn_try_lock_buffers("jit", &lock, &acquired));
  *again = !acquired;
  if (*again) return TIN_OK;
  tin_status status = run_steps(r, results);
  tn_unlock_buffers(&lock);
  return status;
}

tin_status tn_replay(tn_recording *recording, tin_tensor *const *arguments, tin_tuple **results) {
  *results = NULL;
  tin_status status = tn_to_pool(tn_ref(recording)) ? TIN_OK : tn_failure("jit");
  for (bool again = true; status == TIN_OK && again;) {
    replay r = {.recording = recording};
    status = attempt(&r, arguments, results, &again);
    for (int i = 0; i < r.allocations.count; i++) tn_unref(r.allocations.at[i]);
    tn_free(r.allocations.at);
    tn_free(r.history.missed.at);
    tn_free(r.written.at);
    tn_free(r.written_buffers.at);
    tn_map_free(&r.variables);
    tn_trace_free(&r.trace);
  }
  return status;
}
