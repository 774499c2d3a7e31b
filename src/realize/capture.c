/* Observing a function as it runs, to learn its inputs. record.c notes its plans and what it leaves behind.
 *
 * The function gets a stand-in handle for each argument. Any other handle that it did not make is then a closure, even
 * one that is an argument too. */
#include "realize/capture.h"

#include "realize/recorder.h"
#include "tensor/build.h"
#include "tinsmith/jit.h"

tin_status tn_run_unobserved(tn_binding *binding, bool may_stop) {
  tn_observer *suspended = tn_current_observer;
  tn_current_observer = NULL;
  tin_status status = tn_binding_run(binding, may_stop);
  tn_current_observer = suspended;
  return status;
}

tin_status tn_materialize_unobserved(const char *op, tn_node *const *nodes, int n_nodes) {
  tn_observer *suspended = tn_current_observer;
  tn_current_observer = NULL;
  tin_status status = tn_materialize(op, nodes, n_nodes);
  tn_current_observer = suspended;
  return status;
}

bool tin_jit_is_recording(void) { return tn_current_observer && ((tn_recorder *)tn_current_observer)->records; }

/* Inputs. */

tin_status tn_compute_if_costly(tin_tensor *x) {
  if (!x || !tn_is_pending(tn_version_of(x->storage->node))) return TIN_OK;
  tn_node *node = x->storage->node;
  tn_trace trace = {0};
  bool traced = tn_trace_add(&trace, node), costly = false;
  for (int i = 0; i < trace.order.nodes.count; i++) costly |= tn_is_costly(trace.order.nodes.at[i]);
  bool computable = !trace.obstacle;
  tn_trace_free(&trace);
  if (!traced) return tn_failure("jit");
  return costly && computable ? tn_materialize_unobserved("jit", &node, 1) : TIN_OK;
}

bool tn_trace_input(tn_trace *trace, const tin_tensor *x, tn_node *view) {
  tn_digest_int(&trace->structure, x ? (uint64_t)x->requires_grad + 2 : 0);
  return !x || tn_trace_add(trace, view);
}

static bool note_first_use(tn_recorder *r, tin_tensor *x, tn_first_use *use) {
  int earlier = position_in(&r->input_of_storage, x->storage);
  if (earlier < 0 && tn_compute_if_costly(x) != TIN_OK) return false;
  use->handle = hold(r, x);
  use->storage = hold(r, x->storage);
  use->version = earlier < 0 ? hold(r, x->storage->node) : r->uses.at[earlier].version;
  if (!use->handle || !use->storage || !use->version) return false;
  if (earlier < 0 && !set_position(&r->input_of_storage, x->storage, r->uses.count)) return false;
  return set_position(&r->input_of_handle, x, r->uses.count);
}

/* A run that is not recorded needs only the variables of an input, and a weight has none. */
static bool trace_input(tn_recorder *r, tn_first_use *use) {
  tin_tensor *x = use->handle;
  tn_node *view = tn_peek(x);
  if (!r->records && view && !view->symbolic && tn_is_computed(tn_version_of(use->version))) return true;
  if (x && !(use->form = hold(r, view_form(x)))) return false;
  int leaf = r->inputs.leaves.count;
  if (!tn_trace_input(&r->inputs, x, x ? tn_view_over(use->form, use->version, false) : NULL)) return false;
  for (; leaf < r->inputs.leaves.count; leaf++)
    if (!tn_record_existing(r, tn_version_of(r->inputs.leaves.at[leaf]), leaf)) return false;
  return true;
}

static bool record_input(tn_recorder *r, tn_input input, tin_tensor *x) {
  tn_first_use use = {0};
  input.becomes = input.gradient_becomes = TN_UNCHANGED;
  if (x && !note_first_use(r, x, &use)) return false;
  if (!TN_PUSH(&r->uses, use) || !RECORD(r->recording, inputs, input)) return false;
  if (!trace_input(r, &r->uses.at[r->uses.count - 1])) return false;
  if (x) x->observer = r->observer.number;
  return true;
}

static bool add_input(tn_recorder *r, tn_input input, tin_tensor *x) {
  bool recorded = record_input(r, input, x);
  r->broken |= !recorded;
  return recorded;
}

/* What the function reports. */

static bool on_use(tn_observer *observer, tin_tensor *x) {
  tn_recorder *r = (tn_recorder *)observer;
  if (tn_is_observed(x) || position_in(&r->input_of_handle, x) >= 0) return true;
  if (!TN_PUSH(&r->run->footprint.closures, (uint64_t)x->number)) return false;
  tn_input input = {.kind = TN_INPUT_CLOSURE, .handle = hold_for_replay(r->recording, x)};
  return input.handle && add_input(r, input, x);
}

/* A `grad` is an input too, unless the function sets it before it looks. */
static bool on_grad_access(tn_observer *observer, tin_tensor *x, bool sets) {
  tn_recorder *r = (tn_recorder *)observer;
  if (!on_use(observer, x)) return false;
  int owner = position_in(&r->input_of_handle, x);
  if (owner < 0) return true;
  bool is_first = !r->uses.at[owner].gradient_seen;
  r->uses.at[owner].gradient_seen = true;
  r->uses.at[owner].gradient_set |= sets;
  return sets || !is_first || add_input(r, (tn_input){.kind = TN_INPUT_GRADIENT, .number = owner}, x->grad);
}

static void on_gradient_request(tn_observer *observer, const tin_tensor *x) {
  tn_recorder *r = (tn_recorder *)observer;
  int input = position_in(&r->input_of_storage, x->storage);
  if (input >= 0) r->recording->inputs.at[input].gradient_is_used = true;
}

static bool on_gradient_end(tn_observer *observer, const tn_version *version, bool is_backward) {
  tn_recorder *r = (tn_recorder *)observer;
  int allocation = allocation_of(r, version),
      leaf = allocation < 0 ? -1 : r->recording->allocations.at[allocation].leaf;
  if (leaf < 0) return true;
  r->recording->runs_backward |= is_backward;
  for (int i = 0; i < r->recording->differentiated_leaves.count; i++)
    if (r->recording->differentiated_leaves.at[i] == leaf) return true;
  return RECORD(r->recording, differentiated_leaves, leaf);
}

static bool on_requirement(tn_observer *observer, tn_node *room) {
  tn_recorder *r = (tn_recorder *)observer;
  if (!r->records) return true;
  for (int i = 0; i < r->recording->requirements.count; i++)
    if (r->recording->requirements.at[i] == room) return true;
  return hold(r, room) && RECORD(r->recording, requirements, room);
}

/* A replay must not mistake such a variable for an input's. */
static bool on_binding(tn_observer *observer, tn_node *variable) {
  tn_recorder *r = (tn_recorder *)observer;
  return hold(r, variable) && TN_PUSH(&r->bound, variable);
}

static bool on_literal(tn_observer *observer, const void *data, size_t bytes) {
  tn_digest digest = {0};
  tn_digest_bytes(&digest, data, bytes);
  return TN_PUSH(&((tn_recorder *)observer)->run->footprint.literals, digest.word[0]);
}

/* A found size is a plain integer in any other run, so code may well branch on it. */
static tin_status on_read(tn_observer *observer, const char *op) {
  tn_recorder *r = (tn_recorder *)observer;
  r->is_unrepeatable |= r->found.count > 0;
  if (!r->records || r->found.count > 0) return TIN_OK;
  return tin_fail(TIN_ERR_STATE,
                  "%s: cannot read a value while the JIT is capturing, since a replay does not run the function; "
                  "return the tensor and read it outside",
                  op);
}

static const tn_observer_methods methods = {on_use,         on_grad_access, on_gradient_request, on_gradient_end,
                                            on_requirement, on_binding,     on_literal,          on_read};

/* The call. */

static tin_tensor *make_stand_in(tn_recorder *r, tin_tensor *const *arguments, tin_tensor *const *stand_ins,
                                 int number) {
  tin_tensor *argument = arguments[number];
  for (int earlier = 0; earlier < number; earlier++)
    if (arguments[earlier] == argument) return stand_ins[earlier];
  tin_tensor *stand_in = tn_handle_new(argument->storage, tn_peek(argument));
  if (!stand_in) return NULL;
  stand_in->requires_grad = argument->requires_grad;
  tn_store_grad(stand_in, argument->grad);
  argument->observer = -r->observer.number;
  return add_input(r, (tn_input){.kind = TN_INPUT_ARGUMENT, .number = number}, stand_in) ? stand_in : NULL;
}

/* What the function did to a stand-in, it did to the argument. */
static bool update_arguments(const tn_recorder *r, tin_tensor *const *arguments) {
  for (int i = 0; i < r->uses.count && r->recording->inputs.at[i].kind == TN_INPUT_ARGUMENT; i++) {
    const tn_first_use *use = &r->uses.at[i];
    tin_tensor *argument = arguments[r->recording->inputs.at[i].number];
    if (use->gradient_set) tn_store_grad(argument, use->handle->grad);
    if (argument->storage != use->storage) continue; /* it was replaced as a closure */
    tn_node *view = tn_peek(use->handle);
    if (!view) return false;
    tn_tensor_rebind(argument, use->handle->storage, view);
  }
  return true;
}

/* The function finds these arguments for itself, so it uses their own handles. */
static bool add_reached(tn_recorder *r, int number) {
  tin_tensor *x = r->run->arguments[number];
  if (position_in(&r->input_of_handle, x) >= 0) return true;
  return add_input(r, (tn_input){.kind = TN_INPUT_ARGUMENT, .number = number}, x);
}

static tin_tuple *run_observed(tn_recorder *r) {
  tin_tensor *const *arguments = r->run->arguments;
  int count = r->run->n_arguments - r->run->n_reached;
  tin_tensor **stand_ins = TN_SCRATCH(tin_tensor *, count);
  bool *retained = TN_SCRATCH(bool, count);
  if (!stand_ins || !retained) return NULL;
  for (int i = 0; i < count; i++)
    if (!(stand_ins[i] = make_stand_in(r, arguments, stand_ins, i))) return NULL;
  for (int i = count; i < r->run->n_arguments; i++)
    if (!add_reached(r, i)) return NULL;
  for (int i = 0; i < count; i++)
    if ((retained[i] = arguments[i]->object.retains > 0)) tin_retain(stand_ins[i]);
  tin_tuple *results = tn_run_function("jit", r->run->function, r->run->context, stand_ins, count);
  for (int i = 0; i < count; i++)
    if (retained[i]) tin_release(stand_ins[i]);

  if (!results || !tn_realize_outcomes(r, results)) return NULL;
  if (r->broken)
    return tn_fail(tin_error_kind() == TIN_ERR_MEMORY ? TIN_ERR_MEMORY : TIN_ERR_STATE,
                   "jit: the function went on after a failure, so it cannot be replayed");
  if (r->records && !tn_record_outcomes(r, results)) return NULL;
  if (!update_arguments(r, arguments)) return NULL;
  return r->found.count > 0 ? tn_with_plain_sizes(results) : results;
}

static void destroy_recording(tn_object *object) {
  tn_recording *recording = (tn_recording *)object;
  for (int i = 0; i < recording->held.count; i++) tn_unref(recording->held.at[i]);
  tn_arena_free(&recording->arena);
  tn_free(recording);
}

static void free_recorder(tn_recorder *r) {
  for (int i = 0; i < r->held.count; i++) tn_unref(r->held.at[i]);
  tn_free(r->held.at);
  tn_free(r->uses.at);
  tn_free(r->storages.at);
  tn_free(r->bound.at);
  tn_free(r->found.at);
  tn_trace_free(&r->inputs);
  tn_map *maps[] = {&r->input_of_handle, &r->input_of_storage, &r->record_of_storage, &r->allocation_of_version,
                    &r->placeholders,    &r->spellings,        &r->size_of_spelling};
  for (int i = 0; i < TN_COUNT(maps); i++) tn_map_free(maps[i]);
}

tin_tuple *tn_run_captured(tn_captured_run *run) {
  static const tn_class recording_class = {"recording", destroy_recording};
  static int64_t n_captures;
  tn_recorder r = {.observer = {&methods, ++n_captures, tn_next_serial()}, .run = run, .records = run->records};
  if (!(r.recording = tn_to_pool(tn_object_new(&recording_class, sizeof(tn_recording))))) return NULL;

  tn_current_observer = &r.observer;
  tin_scope scope = tin_scope_begin();
  tin_tuple *results = tin_scope_return(scope, run_observed(&r));
  tn_current_observer = NULL;
  run->recording = r.records && !r.is_unrepeatable ? r.recording : NULL;
  free_recorder(&r);
  return results;
}

tin_tuple *tn_capture_call(tin_function function, void *context, tin_tensor *const *arguments, int n_arguments,
                           tn_recording **recording) {
  tn_captured_run run = {function, context, arguments, n_arguments, .records = recording != NULL};
  tin_tuple *results = tn_run_captured(&run);
  if (recording) *recording = run.recording;
  tn_footprint_free(&run.footprint);
  return results;
}
