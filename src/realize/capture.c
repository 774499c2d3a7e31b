/* Watching a function run, to learn its inputs, its plans and what it leaves behind.
 *
 * The function gets a stand-in handle for each argument. Any other handle that it did not make is then a closure, even
 * one that is an argument too. */
#include "realize/capture.h"

#include "realize/recording.h"
#include "tensor/build.h"

/* An input as it was when the function first used it. */
typedef struct first_use {
  tin_tensor *handle; /* NULL for a gradient that was not there */
  tn_storage *storage;
  tn_node *version; /* the storage's BUFFER node before the function wrote to it */
  tn_node *form;    /* the handle's view, over a PARAM */
  bool gradient_seen, gradient_set;
} first_use;

typedef struct watch {
  tn_captured_run *run;
  int64_t serial, start;
  bool records, broken;
  /* This run must not be replayed: another thread wrote or computed something that it uses, such as the random
   * counter, or it bound a variable to the very value that an input has. */
  bool disturbed;
  tn_nodes bound; /* the variables that the function bound */
  tn_recording *recording;
  tn_trace inputs;
  int n_places_before_results; /* of the job that is running */
  TN_LIST(first_use) uses;     /* one for each input */
  TN_LIST(void *) held;
  tn_map input_of_handle, input_of_storage, record_of_storage; /* positions, plus 1 */
  tn_map place_of_version; /* of its first buffer, plus 1, by the version's serial */
  tn_map placeholders;     /* from each input variable to its SCALAR */
} watch;

static _Thread_local watch *current;

int64_t tn_capture_serial(void) { return current ? current->serial : 0; }

int64_t tn_capture_start(void) { return current ? current->start : 0; }

bool tn_capture_hides(const tin_tensor *x) { return current && x->capture == -current->serial; }

static int position_in(const tn_map *map, const void *key) { return (int)(intptr_t)tn_map_get(map, key) - 1; }

static bool set_position(tn_map *map, const void *key, int position) {
  return tn_map_set(map, key, (void *)(intptr_t)(position + 1));
}

/* Keeps `object` for as long as the watch, or the recording, lives. */
static void *hold(watch *w, void *object) { return object && TN_PUSH(&w->held, object) ? tn_ref(object) : NULL; }

static void *hold_for_replay(tn_recording *recording, void *object) {
  return object && TN_ARENA_PUSH(&recording->arena, &recording->held, object) ? tn_ref(object) : NULL;
}

#define RECORD(recording, list, ...) TN_ARENA_PUSH(&(recording)->arena, &(recording)->list, __VA_ARGS__)

tin_status tn_run_unwatched(tn_plan *plan, tn_buffer *const *slots, const tin_scalar *scalars, bool may_stop) {
  watch *suspended = current;
  current = NULL;
  tin_status status = tn_plan_run(plan, slots, scalars, may_stop);
  current = suspended;
  return status;
}

tin_status tn_materialize_unrecorded(const char *op, tn_node *const *nodes, int n_nodes) {
  watch *suspended = current;
  current = NULL;
  tin_status status = tn_materialize(op, nodes, n_nodes);
  current = suspended;
  return status;
}

tin_status tn_capture_refuse_read(const char *op) {
  if (!current || !current->records) return TIN_OK;
  return tin_fail(TIN_ERR_STATE,
                  "%s: cannot read a value while the JIT is capturing, since a replay does not run the function; "
                  "return the tensor and read it outside",
                  op);
}

/* Inputs. */

tin_status tn_settle_closure(tin_tensor *x) {
  if (!x || !tn_is_pending(tn_version_of(x->storage->node))) return TIN_OK;
  tn_node *node = x->storage->node;
  tn_trace trace = {0};
  bool traced = tn_trace_add(&trace, node), costly = false;
  for (int i = 0; i < trace.order.nodes.count; i++) costly |= tn_is_costly(trace.order.nodes.at[i]);
  bool computable = !trace.obstacle;
  tn_trace_free(&trace);
  if (!traced) return tn_failure("jit");
  return costly && computable ? tn_materialize_unrecorded("jit", &node, 1) : TIN_OK;
}

bool tn_trace_input(tn_trace *trace, const tin_tensor *x, tn_node *view) {
  tn_digest_int(&trace->structure, x ? (uint64_t)x->requires_grad + 2 : 0);
  return !x || tn_trace_add(trace, view);
}

static tn_node *form_of(const tn_node *base) {
  return tn_leaf(TIN_OP_PARAM, 0, base->shape, base->rank, base->dtype, base->placement);
}

static tn_node *view_form(tin_tensor *x) { return tn_view_over(tn_peek(x), form_of(x->storage->node), false); }

static int place_of(const watch *w, const tn_version *version) {
  return position_in(&w->place_of_version, (const void *)(intptr_t)version->serial);
}

static bool set_place(watch *w, const tn_version *version, int place) {
  return set_position(&w->place_of_version, (const void *)(intptr_t)version->serial, place);
}

/* For memory that is there before a replay starts: that of the input trace's `leaf`, or for -1 the same every time. */
static bool add_places(watch *w, const tn_version *version, int leaf) {
  if (!set_place(w, version, w->recording->places.count)) return false;
  w->disturbed |=
      leaf < 0 && version->serial >= w->start && (version->evaluated || !tn_is_own_since(version, w->start));
  for (int part = 0; part < version->n_buffers; part++) {
    tn_place_record place = {.leaf = leaf, .part = part, .last_step = INT32_MAX};
    if (leaf < 0 && !(place.fixed = hold_for_replay(w->recording, version->buffers[part]))) return false;
    if (!RECORD(w->recording, places, place)) return false;
  }
  return true;
}

static bool note_first_use(watch *w, tin_tensor *x, first_use *use) {
  int earlier = position_in(&w->input_of_storage, x->storage);
  if (earlier < 0 && tn_settle_closure(x) != TIN_OK) return false;
  use->handle = hold(w, x);
  use->storage = hold(w, x->storage);
  use->version = earlier < 0 ? hold(w, x->storage->node) : w->uses.at[earlier].version;
  use->form = hold(w, view_form(x));
  if (!use->handle || !use->storage || !use->version || !use->form) return false;
  if (earlier < 0 && !set_position(&w->input_of_storage, x->storage, w->uses.count)) return false;
  return set_position(&w->input_of_handle, x, w->uses.count);
}

static bool add_input(watch *w, tn_input input, tin_tensor *x) {
  first_use use = {0};
  int leaf = w->inputs.leaves.count;
  input.becomes = input.gradient_becomes = TN_UNCHANGED;
  bool ok = (!x || note_first_use(w, x, &use)) && TN_PUSH(&w->uses, use) && RECORD(w->recording, inputs, input) &&
            tn_trace_input(&w->inputs, x, x ? tn_view_over(use.form, use.version, false) : NULL);
  for (; ok && leaf < w->inputs.leaves.count; leaf++)
    ok = add_places(w, tn_version_of(w->inputs.leaves.at[leaf]), leaf);
  if (ok && x) x->capture = w->serial;
  w->broken |= !ok;
  return ok;
}

bool tn_capture_touch(tin_tensor *x) {
  watch *w = current;
  if (!w || x->capture == w->serial || position_in(&w->input_of_handle, x) >= 0) return true;
  tn_input input = {.kind = TN_INPUT_CLOSURE, .handle = hold_for_replay(w->recording, x)};
  return input.handle && add_input(w, input, x);
}

bool tn_capture_touch_grad(tin_tensor *x, bool sets) {
  watch *w = current;
  if (!w || !tn_capture_touch(x)) return !w;
  int owner = position_in(&w->input_of_handle, x);
  if (owner < 0) return true;
  bool is_first = !w->uses.at[owner].gradient_seen;
  w->uses.at[owner].gradient_seen = true;
  w->uses.at[owner].gradient_set |= sets;
  return sets || !is_first || add_input(w, (tn_input){.kind = TN_INPUT_GRADIENT, .number = owner}, x->grad);
}

/* Plans. */

bool tn_capture_require(tn_node *room) {
  watch *w = current;
  if (!w || !w->records) return true;
  for (int i = 0; i < w->recording->requirements.count; i++)
    if (w->recording->requirements.at[i] == room) return true;
  return hold(w, room) && RECORD(w->recording, requirements, room);
}

bool tn_capture_bind(tn_node *variable) {
  watch *w = current;
  return !w || (hold(w, variable) && TN_PUSH(&w->bound, variable));
}

bool tn_capture_literal(const void *data, size_t bytes) {
  if (!current) return true;
  tn_digest digest = {0};
  tn_digest_bytes(&digest, data, bytes);
  return TN_PUSH(&current->run->literals, digest.word[0]);
}

static int position_among(const tn_nodes *nodes, const tn_node *node) {
  for (int i = 0; i < nodes->count; i++)
    if (nodes->at[i] == node) return i;
  return -1;
}

static int variable_number(const watch *w, const tn_node *variable) {
  return position_among(&w->inputs.variables, variable);
}

static void note_variables(watch *w, const tn_trace *trace) {
  for (int i = 0; i < trace->variables.count; i++) {
    const tn_node *variable = trace->variables.at[i];
    bool is_known = variable_number(w, variable) >= 0 || position_among(&w->bound, variable) >= 0;
    w->run->uses_outer_variable |= tn_is_bound(variable) && !is_known;
  }
}

static bool record_slots(watch *w, const tn_job *job, int first_result_slot, int *slots) {
  tn_recording *recording = w->recording;
  int slot = 0;
  for (int i = 0; i < job->trace.leaves.count; i++) {
    tn_version *version = tn_version_of(job->trace.leaves.at[i]);
    if (place_of(w, version) < 0 && !add_places(w, version, -1)) return false;
    for (int part = 0; part < version->n_buffers; part++) slots[slot++] = place_of(w, version) + part;
  }
  w->n_places_before_results = recording->places.count;
  for (slot = first_result_slot; slot < job->slots.count; slot++) {
    const tn_buffer *buffer = job->slots.at[slot];
    slots[slot] = recording->places.count;
    if (!RECORD(recording, places, (tn_place_record){.leaf = -1, .device = buffer->device, .bytes = buffer->bytes}))
      return false;
  }
  for (slot = 0; slot < job->slots.count; slot++) {
    tn_place_record *place = &recording->places.at[slots[slot]];
    place->last_step = TN_MAX(place->last_step, recording->steps.count);
  }
  return true;
}

static bool record_job(watch *w, const tn_job *job, tn_plan *plan, int first_result_slot) {
  tn_recording *recording = w->recording;
  tn_step_record step = {hold_for_replay(recording, plan), job->slots.count, job->scalars.count,
                         TN_ARENA_NEW(&recording->arena, int, job->slots.count),
                         TN_ARENA_NEW(&recording->arena, tn_scalar_record, job->scalars.count)};
  if (!step.plan || !step.slots || !step.scalars || !record_slots(w, job, first_result_slot, step.slots)) return false;
  for (int i = 0; i < step.n_scalars; i++) {
    int variable = i < job->trace.variables.count ? variable_number(w, job->trace.variables.at[i]) : -1;
    step.scalars[i] = (tn_scalar_record){variable, job->scalars.at[i]};
  }
  for (int i = 0; i < job->targets.count; i++) {
    int leaf = recording->places.at[place_of(w, tn_version_of(job->targets.at[i]))].leaf;
    if (leaf >= 0 && !RECORD(recording, written_leaves, leaf)) return false;
  }
  for (int i = 0; i < job->trace.pending.count; i++) {
    const tn_version *version = tn_version_of(job->trace.pending.at[i]);
    w->disturbed |= version->serial >= w->start && !tn_is_own_since(version, w->start);
  }
  return RECORD(recording, steps, step);
}

bool tn_capture_record(const tn_job *job, tn_plan *plan, int first_result_slot) {
  watch *w = current;
  if (w) note_variables(w, &job->trace);
  if (!w || !w->records || record_job(w, job, plan, first_result_slot)) return true;
  w->broken = true;
  return false;
}

void tn_capture_conclude(const tn_job *job, bool succeeded) {
  watch *w = current;
  if (!w || !w->records) return;
  for (int i = 0; succeeded && i < job->effects.count; i++) {
    tn_version *target = tn_version_of(job->targets.at[i]);
    succeeded = set_place(w, tn_version_of(job->effects.at[i]), place_of(w, target));
    /* A replay could not compute an input again from how it came about this time. */
    if (target->serial < w->start) tn_version_forget(target);
  }
  for (int i = 0, place = w->n_places_before_results; succeeded && i < job->results.count; i++) {
    const tn_version *version = tn_version_of(job->results.at[i]);
    succeeded = set_place(w, version, place);
    place += version->n_buffers;
  }
  w->broken |= !succeeded;
}

/* What the function leaves behind. */

static bool was_written(const first_use *use) { return use->storage && use->storage->node != use->version; }

/* A number has no memory for a replay to fill, so it becomes an ordinary tensor. */
static bool add_to_flush(tn_nodes *nodes, tn_storage *storage) {
  if (tn_version_of(storage->node)->constant) {
    tn_node *ordinary = tn_version_pending(storage->node);
    if (!ordinary) return false;
    tn_storage_advance(storage, ordinary);
  }
  return tn_is_lost(tn_version_of(storage->node)) || TN_PUSH(nodes, storage->node);
}

/* A step that changes weights has no use for the gradients that nobody has read, such as its batch's. */
static bool flush_gradient(tn_nodes *nodes, tn_storage *storage, bool trains) {
  tn_version *version = tn_version_of(storage->node);
  if (!storage->is_gradient || tn_storage_is_retained(storage) || !tn_is_pending(version))
    return add_to_flush(nodes, storage);
  if (trains) tn_version_forget(version);
  return add_to_flush(nodes, storage);
}

static bool list_outcomes(watch *w, const tin_tuple *results, tn_nodes *nodes) {
  bool trains = false, ok = true;
  for (int i = 0; i < w->uses.count; i++)
    trains |= was_written(&w->uses.at[i]) && tn_version_of(w->uses.at[i].version)->differentiated;
  for (int i = 0; ok && i < results->count; i++) ok = add_to_flush(nodes, results->at[i]->storage);
  for (int i = 0; ok && i < w->uses.count; i++) {
    const first_use *use = &w->uses.at[i];
    if (was_written(use)) ok = flush_gradient(nodes, use->storage, trains);
    if (ok && use->handle && use->handle->storage != use->storage) ok = add_to_flush(nodes, use->handle->storage);
    if (ok && use->gradient_set && use->handle->grad) ok = flush_gradient(nodes, use->handle->grad->storage, trains);
  }
  return ok;
}

static bool flush(watch *w, const tin_tuple *results) {
  for (int i = 0; i < results->count; i++)
    if (!tn_capture_touch(results->at[i])) return false;
  for (int i = 0; i < w->uses.count; i++)
    if (w->uses.at[i].gradient_set && w->uses.at[i].handle->grad && !tn_capture_touch(w->uses.at[i].handle->grad))
      return false;

  tn_nodes nodes = {0};
  bool ok = list_outcomes(w, results, &nodes);
  for (int i = 0; ok && i < nodes.count; i++) ok = hold(w, nodes.at[i]);
  ok = ok && tn_materialize("jit", nodes.at, nodes.count) == TIN_OK;
  for (int i = 0; ok && i < nodes.count; i++)
    if (tn_version_of(nodes.at[i])->serial >= w->start) tn_end_history(tn_version_of(nodes.at[i]));
  tn_free(nodes.at);
  return ok;
}

/* `node` in terms of the input variables' places, held for replay. */
static tn_node *generalized(watch *w, tn_node *node) {
  tn_trace trace = {0};
  bool traced = node && tn_trace_add(&trace, node);
  note_variables(w, &trace);
  tn_trace_free(&trace);
  return traced && tn_substitute(&node, 1, &w->placeholders) ? hold_for_replay(w->recording, node) : NULL;
}

/* The position of the record for `storage`, or -1 after a failure. */
static int record_storage(watch *w, tn_storage *storage) {
  int position = position_in(&w->record_of_storage, storage), input = position_in(&w->input_of_storage, storage);
  if (position >= 0) return position;
  tn_version *version = tn_version_of(storage->node);
  tn_storage_record record = {input, NULL, -1, version->stored, version->read_only, storage->is_gradient};
  if (input < 0 || was_written(&w->uses.at[input])) {
    if (!(record.form = generalized(w, form_of(storage->node)))) return -1;
    w->disturbed |= tn_is_pending(version);
    if (tn_is_computed(version)) {
      if (place_of(w, version) < 0 && !add_places(w, version, -1)) return -1;
      record.place = place_of(w, version);
      for (int part = 0; part < version->n_buffers; part++)
        w->recording->places.at[record.place + part].last_step = INT32_MAX;
    }
  }
  position = w->recording->storages.count;
  return RECORD(w->recording, storages, record) && set_position(&w->record_of_storage, storage, position) ? position
                                                                                                          : -1;
}

static bool record_handle(watch *w, tin_tensor *x, int *position) {
  tn_handle_record record = {record_storage(w, x->storage), generalized(w, view_form(x))};
  *position = w->recording->handles.count;
  return record.storage >= 0 && record.view && RECORD(w->recording, handles, record);
}

static bool record_input_outcome(watch *w, const first_use *use, tn_input *input) {
  tin_tensor *x = use->handle;
  if (!x) return true;
  if (was_written(use) && record_storage(w, use->storage) < 0) return false;
  tn_node *form = tn_view_over(tn_peek(x), tn_view_base(use->form), false);
  if (x->storage == use->storage && !form) return false;
  if ((x->storage != use->storage || form != use->form) && !record_handle(w, x, &input->becomes)) return false;
  if (use->gradient_set) input->gradient_becomes = TN_NO_GRADIENT;
  return !use->gradient_set || !x->grad || record_handle(w, x->grad, &input->gradient_becomes);
}

static bool record_outcomes(watch *w, const tin_tuple *results) {
  tn_recording *recording = w->recording;
  recording->guard = tn_trace_key(&w->inputs);
  for (int i = 0; i < w->bound.count; i++) w->disturbed |= variable_number(w, w->bound.at[i]) >= 0;
  for (int i = 0; i < w->inputs.variables.count; i++) {
    tn_node *variable = w->inputs.variables.at[i];
    tn_node *scalar = tn_scalar_slot(TIN_INDEX, i, variable->args[0], variable->args[1]);
    if (!scalar || !tn_map_set(&w->placeholders, variable, scalar)) return false;
  }
  for (int i = 0; i < recording->requirements.count; i++)
    if (!(recording->requirements.at[i] = generalized(w, recording->requirements.at[i]))) return false;
  for (int i = 0; i < w->uses.count; i++)
    if (!record_input_outcome(w, &w->uses.at[i], &recording->inputs.at[i])) return false;
  for (int i = 0, position; i < results->count; i++)
    if (!record_handle(w, results->at[i], &position) || !RECORD(recording, results, position)) return false;
  return true;
}

/* The call. */

static tin_tensor *make_stand_in(watch *w, tin_tensor *const *arguments, tin_tensor *const *stand_ins, int number) {
  tin_tensor *argument = arguments[number];
  for (int earlier = 0; earlier < number; earlier++)
    if (arguments[earlier] == argument) return stand_ins[earlier];
  tin_tensor *stand_in = tn_handle_new(argument->storage, tn_peek(argument));
  if (!stand_in) return NULL;
  stand_in->requires_grad = argument->requires_grad;
  tn_store_grad(stand_in, argument->grad);
  argument->capture = -w->serial;
  return add_input(w, (tn_input){.kind = TN_INPUT_ARGUMENT, .number = number}, stand_in) ? stand_in : NULL;
}

/* What the function did to a stand-in, it did to the argument. */
static bool update_arguments(const watch *w, tin_tensor *const *arguments) {
  for (int i = 0; i < w->uses.count && w->recording->inputs.at[i].kind == TN_INPUT_ARGUMENT; i++) {
    const first_use *use = &w->uses.at[i];
    tin_tensor *argument = arguments[w->recording->inputs.at[i].number];
    if (use->gradient_set) tn_store_grad(argument, use->handle->grad);
    if (argument->storage != use->storage) continue; /* it was replaced as a closure */
    tn_node *view = tn_peek(use->handle);
    if (!view) return false;
    tn_tensor_rebind(argument, use->handle->storage, view);
  }
  return true;
}

/* The function finds these arguments for itself, so it uses their own handles. */
static bool add_reached(watch *w, int number) {
  tin_tensor *x = w->run->arguments[number];
  if (position_in(&w->input_of_handle, x) >= 0) return true;
  return add_input(w, (tn_input){.kind = TN_INPUT_ARGUMENT, .number = number}, x);
}

static tin_tuple *run_watched(watch *w) {
  tin_tensor *const *arguments = w->run->arguments;
  int count = w->run->n_arguments - w->run->n_reached;
  tin_tensor **stand_ins = TN_SCRATCH(tin_tensor *, count);
  bool *retained = TN_SCRATCH(bool, count);
  if (!stand_ins || !retained) return NULL;
  for (int i = 0; i < count; i++)
    if (!(stand_ins[i] = make_stand_in(w, arguments, stand_ins, i))) return NULL;
  for (int i = count; i < w->run->n_arguments; i++)
    if (!add_reached(w, i)) return NULL;
  for (int i = 0; i < count; i++)
    if ((retained[i] = arguments[i]->object.retains > 0)) tin_retain(stand_ins[i]);
  tin_tuple *results = tn_run_function("jit", w->run->function, w->run->context, stand_ins, count);
  for (int i = 0; i < count; i++)
    if (retained[i]) tin_release(stand_ins[i]);

  if (!results || !flush(w, results)) return NULL;
  if (w->broken)
    return tn_fail(tin_error_kind() == TIN_ERR_MEMORY ? TIN_ERR_MEMORY : TIN_ERR_STATE,
                   "jit: the function went on after a failure, so it cannot be replayed");
  return (!w->records || record_outcomes(w, results)) && update_arguments(w, arguments) ? results : NULL;
}

static void destroy_recording(tn_object *object) {
  tn_recording *recording = (tn_recording *)object;
  for (int i = 0; i < recording->held.count; i++) tn_unref(recording->held.at[i]);
  tn_arena_free(&recording->arena);
  tn_free(recording);
}

static void free_watch(watch *w) {
  for (int i = 0; i < w->held.count; i++) tn_unref(w->held.at[i]);
  tn_free(w->held.at);
  tn_free(w->uses.at);
  tn_free(w->bound.at);
  tn_trace_free(&w->inputs);
  tn_map *maps[] = {&w->input_of_handle, &w->input_of_storage, &w->record_of_storage, &w->place_of_version,
                    &w->placeholders};
  for (int i = 0; i < TN_COUNT(maps); i++) tn_map_free(maps[i]);
}

tin_tuple *tn_run_captured(tn_captured_run *run) {
  static const tn_class recording_class = {"recording", destroy_recording};
  static int64_t serial;
  watch w = {.run = run, .serial = ++serial, .start = tn_next_serial(), .records = run->records};
  if (!(w.recording = tn_to_pool(tn_object_new(&recording_class, sizeof(tn_recording))))) return NULL;

  current = &w;
  tin_scope scope = tin_scope_begin();
  tin_tuple *results = tin_scope_return(scope, run_watched(&w));
  current = NULL;
  run->recording = w.records && !w.disturbed ? w.recording : NULL;
  free_watch(&w);
  return results;
}

tin_tuple *tn_capture_call(tin_function function, void *context, tin_tensor *const *arguments, int n_arguments,
                           tn_recording **recording) {
  tn_captured_run run = {function, context, arguments, n_arguments, .records = recording != NULL};
  tin_tuple *results = tn_run_captured(&run);
  if (recording) *recording = run.recording;
  tn_free(run.literals.at);
  return results;
}
