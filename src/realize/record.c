/* Writing a recording: the plans that the function runs, the memory that each uses, and what is left when it returns.
 */
#include "realize/capture.h"
#include "realize/recorder.h"

/* Plans. */

static bool set_allocation(tn_recorder *r, const tn_version *version, int allocation) {
  return set_position(&r->allocation_of_version, (const void *)(intptr_t)version->serial, allocation);
}

bool tn_record_existing(tn_recorder *r, const tn_version *version, int leaf) {
  if (!set_allocation(r, version, r->recording->allocations.count)) return false;
  bool is_new_constant = leaf < 0 && version->serial >= r->observer.start;
  if (is_new_constant) r->is_unrepeatable |= version->was_used || !tn_is_own_since(version, r->observer.start);
  for (int part = 0; part < version->n_buffers; part++) {
    tn_allocation_record allocation = {.leaf = leaf, .part = part, .last_step = INT32_MAX};
    if (leaf < 0 && !(allocation.fixed = hold_for_replay(r->recording, version->buffers[part]))) return false;
    if (!RECORD(r->recording, allocations, allocation)) return false;
  }
  return true;
}

static int position_among(const tn_nodes *nodes, const tn_node *node) {
  for (int i = 0; i < nodes->count; i++)
    if (nodes->at[i] == node) return i;
  return -1;
}

static int variable_number(const tn_recorder *r, const tn_node *variable) {
  return position_among(&r->inputs.variables, variable);
}

/* More inputs may turn up, so until the run ends found size i is numbered -2 - i. */
static int number_for_step(const tn_recorder *r, const tn_node *variable) {
  int found = position_among(&r->found, variable);
  return found >= 0 ? -2 - found : variable_number(r, variable);
}

static void note_variables(tn_recorder *r, const tn_trace *trace) {
  for (int i = 0; i < trace->variables.count; i++) {
    const tn_node *variable = trace->variables.at[i];
    bool is_known = variable_number(r, variable) >= 0 || position_among(&r->bound, variable) >= 0 ||
                    position_among(&r->found, variable) >= 0;
    r->run->uses_outer_variable |= tn_is_bound(variable) && !is_known;
  }
}

static bool record_slots(tn_recorder *r, const tn_job *job, int *slots) {
  tn_recording *recording = r->recording;
  int slot = 0;
  for (int i = 0; i < job->trace.leaves.count; i++) {
    tn_version *version = tn_version_of(job->trace.leaves.at[i]);
    if (allocation_of(r, version) < 0 && !tn_record_existing(r, version, -1)) return false;
    for (int part = 0; part < version->n_buffers; part++) slots[slot++] = allocation_of(r, version) + part;
  }
  r->n_allocations_before_results = recording->allocations.count;
  for (int i = 0; i < job->results.count; i++) {
    const tn_node *node = job->results.at[i];
    tn_node *size = tn_has_symbolic_size(node) ? hold(r, tn_size_in_bytes(node, tn_strong_dtype(node->dtype))) : NULL;
    if (!size && tn_has_symbolic_size(node)) return false;
    for (int part = 0; part < tn_version_of(node)->n_buffers; part++, slot++) {
      const tn_buffer *buffer = job->slots.at[slot];
      tn_allocation_record allocation = {
          .leaf = -1, .device = buffer->device, size ? (size_t)size->hi : buffer->bytes, size};
      slots[slot] = recording->allocations.count;
      if (!RECORD(recording, allocations, allocation)) return false;
    }
  }
  for (slot = 0; slot < job->slots.count; slot++) {
    tn_allocation_record *allocation = &recording->allocations.at[slots[slot]];
    allocation->last_step = TN_MAX(allocation->last_step, recording->steps.count);
  }
  return true;
}

static bool record_job(tn_recorder *r, const tn_job *job, tn_plan *plan) {
  tn_recording *recording = r->recording;
  tn_step_record step = {hold_for_replay(recording, plan), job->slots.count, job->scalars.count,
                         TN_ARENA_NEW(&recording->arena, int, job->slots.count),
                         TN_ARENA_NEW(&recording->arena, tn_scalar_record, job->scalars.count)};
  if (job->member && !(step.member = hold_for_replay(recording, job->member))) return false;
  if (!step.plan || !step.slots || !step.scalars || !record_slots(r, job, step.slots)) return false;
  for (int i = 0; i < step.n_scalars; i++) {
    int variable = i < job->trace.variables.count ? number_for_step(r, job->trace.variables.at[i]) : -1;
    step.scalars[i] = (tn_scalar_record){variable, job->scalars.at[i]};
  }
  for (int i = 0; i < job->targets.count; i++) {
    int leaf = recording->allocations.at[allocation_of(r, tn_version_of(job->targets.at[i]))].leaf;
    if (leaf >= 0 && !RECORD(recording, written_leaves, leaf)) return false;
  }
  for (int i = 0; i < job->trace.pending.count; i++) {
    const tn_version *version = tn_version_of(job->trace.pending.at[i]);
    r->is_unrepeatable |= version->serial >= r->observer.start && !tn_is_own_since(version, r->observer.start);
  }
  return RECORD(recording, steps, step);
}

bool tn_record_job(const tn_job *job, tn_plan *plan) {
  tn_recorder *r = (tn_recorder *)tn_current_observer;
  if (r) note_variables(r, &job->trace);
  if (!r || !r->records || record_job(r, job, plan)) return true;
  r->broken = true;
  return false;
}

void tn_record_job_end(const tn_job *job, bool succeeded) {
  tn_recorder *r = (tn_recorder *)tn_current_observer;
  if (!r || !r->records) return;
  for (int i = 0; succeeded && i < job->effects.count; i++) {
    tn_version *target = tn_version_of(job->targets.at[i]);
    succeeded = set_allocation(r, tn_version_of(job->effects.at[i]), allocation_of(r, target));
    /* A replay could not compute an input again from how it came about this time. */
    if (succeeded && target->serial < r->observer.start)
      succeeded = tn_cut_histories(&target->node, 1, TN_CUT_BY_UPDATE);
  }
  for (int i = 0, allocation = r->n_allocations_before_results; succeeded && i < job->results.count; i++) {
    const tn_version *version = tn_version_of(job->results.at[i]);
    succeeded = set_allocation(r, version, allocation);
    allocation += version->n_buffers;
  }
  r->broken |= !succeeded;
}

/* What the function leaves behind. */

static bool was_written(const tn_first_use *use) { return use->storage && use->storage->node != use->version; }

/* A number has no memory for a replay to fill, so it becomes an ordinary tensor. */
static bool add_outcome(tn_nodes *nodes, tn_storage *storage) {
  if (tn_is_constant(tn_version_of(storage->node))) {
    tn_node *ordinary = tn_version_pending(storage->node);
    if (!ordinary) return false;
    tn_storage_advance(storage, ordinary);
  }
  return tn_is_lost(tn_version_of(storage->node)) || TN_PUSH(nodes, storage->node);
}

/* A step that changes weights has no use for the gradients that nobody has read, such as its batch's. */
static bool add_gradient_outcome(tn_nodes *nodes, tn_storage *storage, bool trains) {
  tn_version *version = tn_version_of(storage->node);
  if (!storage->is_gradient || tn_storage_is_retained(storage) || !tn_is_pending(version))
    return add_outcome(nodes, storage);
  return trains ? tn_cut_histories(&version->node, 1, TN_CUT_BY_UPDATE) : add_outcome(nodes, storage);
}

static tin_tensor *gradient_left(const tn_first_use *use) { return use->gradient_set ? use->handle->grad : NULL; }

static bool list_input_outcomes(const tn_first_use *use, bool trains, tn_nodes *nodes) {
  if (was_written(use) && !add_gradient_outcome(nodes, use->storage, trains)) return false;
  bool was_replaced = use->handle && use->handle->storage != use->storage;
  if (was_replaced && !add_outcome(nodes, use->handle->storage)) return false;
  return !gradient_left(use) || add_gradient_outcome(nodes, gradient_left(use)->storage, trains);
}

static bool list_outcomes(tn_recorder *r, const tin_tuple *results, tn_nodes *nodes) {
  bool trains = false;
  for (int i = 0; i < r->uses.count; i++)
    trains |= was_written(&r->uses.at[i]) && tn_version_of(r->uses.at[i].version)->history.differentiated;
  for (int i = 0; i < results->count; i++)
    if (!add_outcome(nodes, results->at[i]->storage)) return false;
  for (int i = 0; i < r->uses.count; i++)
    if (!list_input_outcomes(&r->uses.at[i], trains, nodes)) return false;
  return true;
}

bool tn_realize_outcomes(tn_recorder *r, const tin_tuple *results) {
  for (int i = 0; i < results->count; i++)
    if (!tn_report_use(results->at[i])) return false;
  for (int i = 0; i < r->uses.count; i++) {
    tin_tensor *gradient = gradient_left(&r->uses.at[i]);
    if (gradient && !tn_report_use(gradient)) return false;
  }

  tn_nodes nodes = {0};
  bool ok = list_outcomes(r, results, &nodes);
  for (int i = 0; ok && i < nodes.count; i++) ok = hold(r, nodes.at[i]);
  ok = ok && tn_materialize("jit", nodes.at, nodes.count) == TIN_OK;
  int n_own = 0;
  for (int i = 0; i < nodes.count; i++) {
    const tn_version *version = tn_version_of(nodes.at[i]);
    if (version->serial >= r->observer.start && tn_is_computed(version)) nodes.at[n_own++] = nodes.at[i];
  }
  ok = ok && tn_cut_at_jit(nodes.at, n_own);
  tn_free(nodes.at);
  return ok;
}

/* `node` in terms of the input variables' positions, held for replay. */
static tn_node *generalized(tn_recorder *r, tn_node *node) {
  tn_trace trace = {0};
  bool traced = node && tn_trace_add(&trace, node);
  note_variables(r, &trace);
  tn_trace_free(&trace);
  return traced && tn_substitute(&node, 1, &r->placeholders) ? hold_for_replay(r->recording, node) : NULL;
}

/* The position of the record for `storage`, or -1 after a failure. */
static int record_storage(tn_recorder *r, tn_storage *storage) {
  int position = position_in(&r->record_of_storage, storage), input = position_in(&r->input_of_storage, storage);
  if (position >= 0) return position;
  tn_version *version = tn_version_of(storage->node);
  tn_storage_record record = {input, NULL, -1, version->stored, version->state, storage->is_gradient};
  if (input < 0 || was_written(&r->uses.at[input])) {
    if (!(record.form = generalized(r, form_of(storage->node)))) return -1;
    r->is_unrepeatable |= tn_is_pending(version);
    if (tn_is_computed(version)) {
      if (allocation_of(r, version) < 0 && !tn_record_existing(r, version, -1)) return -1;
      record.allocation = allocation_of(r, version);
      for (int part = 0; part < version->n_buffers; part++)
        r->recording->allocations.at[record.allocation + part].last_step = INT32_MAX;
    }
  }
  position = r->recording->storages.count;
  if (!TN_PUSH(&r->storages, storage) || !RECORD(r->recording, storages, record)) return -1;
  return set_position(&r->record_of_storage, storage, position) ? position : -1;
}

static bool record_handle(tn_recorder *r, tin_tensor *x, int *position) {
  tn_handle_record record = {record_storage(r, x->storage), generalized(r, view_form(x))};
  *position = r->recording->handles.count;
  return record.storage >= 0 && record.view && RECORD(r->recording, handles, record);
}

static bool record_input_outcome(tn_recorder *r, const tn_first_use *use, tn_input *input) {
  tin_tensor *x = use->handle;
  if (!x) return true;
  if (was_written(use) && record_storage(r, use->storage) < 0) return false;
  tn_node *form = tn_view_over(tn_peek(x), tn_view_base(use->form), false);
  if (x->storage == use->storage && !form) return false;
  if ((x->storage != use->storage || form != use->form) && !record_handle(r, x, &input->becomes)) return false;
  if (use->gradient_set) input->gradient_becomes = TN_NO_GRADIENT;
  return !use->gradient_set || !x->grad || record_handle(r, x->grad, &input->gradient_becomes);
}

static bool record_ancestors(tn_recorder *r) {
  tn_ancestor *inputs = TN_SCRATCH(tn_ancestor, r->uses.count);
  for (int i = 0; inputs && i < r->uses.count; i++)
    inputs[i] = (tn_ancestor){r->uses.at[i].storage, .detach = tn_detach_number(r->uses.at[i].form)};
  return inputs &&
         tn_record_ancestors(r->recording, &(tn_boundary){inputs, r->storages.at, r->uses.count, r->storages.count});
}

static bool number_variables(tn_recorder *r) {
  int n_inputs = r->inputs.variables.count;
  for (int i = 0; i < n_inputs + r->found.count; i++) {
    tn_node *variable = i < n_inputs ? r->inputs.variables.at[i] : r->found.at[i - n_inputs];
    tn_node *scalar = tn_scalar_slot(TIN_INDEX, i, variable->args[0], variable->args[1]);
    if (!scalar || !tn_map_set(&r->placeholders, variable, scalar)) return false;
  }
  for (tn_step_record *step = r->recording->steps.at; step < r->recording->steps.at + r->recording->steps.count; step++)
    for (tn_scalar_record *each = step->scalars; each < step->scalars + step->n_scalars; each++)
      if (each->variable < -1) each->variable = n_inputs - 2 - each->variable;
  return true;
}

bool tn_record_outcomes(tn_recorder *r, const tin_tuple *results) {
  tn_recording *recording = r->recording;
  recording->guard = tn_trace_key(&r->inputs);
  for (int i = 0; i < r->bound.count; i++) r->is_unrepeatable |= variable_number(r, r->bound.at[i]) >= 0;
  if (!number_variables(r)) return false;
  for (int i = 0; i < recording->requirements.count; i++)
    if (!(recording->requirements.at[i] = generalized(r, recording->requirements.at[i]))) return false;
  for (tn_allocation_record *each = recording->allocations.at;
       each < recording->allocations.at + recording->allocations.count; each++)
    if (each->size && !(each->size = generalized(r, each->size))) return false;
  for (int i = 0; i < r->uses.count; i++)
    if (!record_input_outcome(r, &r->uses.at[i], &recording->inputs.at[i])) return false;
  for (int i = 0, position; i < results->count; i++)
    if (!record_handle(r, results->at[i], &position) || !RECORD(recording, results, position)) return false;
  return record_ancestors(r);
}
