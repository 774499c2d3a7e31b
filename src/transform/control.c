/* scan, while and cond: running their functions on placeholders, and handing out the results. */
#include "tinsmith/control.h"

#include "tensor/build.h"
#include "tensor/history.h"
#include "tensor/integers.h"
#include "tensor/journal.h"
#include "tensor/write.h"
#include "transform/control.h"
#include "transform/gradient.h"

typedef struct tracer {
  tn_loop_maker maker;
  tn_journal journal;
  int first_state; /* the carries from here on are the tensors from outside that the body writes, then their `grad`s */
  bool is_branch;
  tn_entry entry;
  tin_scope scope;
} tracer;

static void begin(tracer *t, const char *op, tin_dim n_trips, tn_repetition repetition) {
  *t = (tracer){.entry = tn_enter(), .scope = tin_scope_begin()};
  tn_loop_begin(&t->maker, op, n_trips, repetition);
}

static tin_tuple *finish(tracer *t, tin_tuple *results) {
  tn_loop_maker_free(&t->maker);
  tn_free(t->journal.entries.at);
  tn_free(t->journal.grads.at);
  return tn_leave_with(t->entry, tin_scope_return(t->scope, results));
}

static bool check_function(const char *op, tin_function function) {
  return function || tn_fail(TIN_ERR_VALUE, "%s: a function is NULL", op);
}

static bool check_trips(const char *op, tin_dim n_trips) {
  if (!tn_check_dims(op, &n_trips, 1)) return false;
  return tn_require_at_most(op, 0, n_trips);
}

static tn_node *flag_of(const char *op, tin_tensor *x) {
  if (!tn_check_tensor(op, x)) return NULL;
  if (tn_dim_product(x->shape, x->rank) != 1)
    return tn_fail(TIN_ERR_VALUE, "%s: the condition must have one element, not shape %s", op, tn_shape_of(x).text);
  return tn_to_pool(tn_ref(tn_reshaped(tn_node_of(tin_cast(x, TIN_BOOL)), NULL, 0)));
}

/* A tensor of its own, so that what the function writes to it changes nothing else. */
static tin_tensor *as_argument(tn_node *inside) { return tn_tensor_new(inside); }

static const tin_tuple *run_body(tracer *t, tin_function body, void *context, tin_tensor *const *arguments, int count) {
  tn_free(t->journal.entries.at);
  tn_free(t->journal.grads.at);
  tn_journal_begin(&t->journal, t->maker.enclosure.start, t->maker.n_trips != 1);
  t->journal.is_branch = t->is_branch;
  const tin_tuple *results = tn_run_function(t->maker.name, body, context, arguments, count);
  /* A view in the results shows its storage as the body left it. */
  tin_tensor **values = results ? TN_SCRATCH(tin_tensor *, results->count) : NULL;
  for (int i = 0; values && i < results->count; i++) {
    tin_tensor *x = results->at[i];
    values[i] = x->dtype == TIN_WEAKINT && tn_constant_of(x, &(tin_scalar){0}) ? x : tn_tensor_new(tn_node_of(x));
  }
  results = values ? tin_tuple_of(values, results->count) : NULL;
  return tn_journal_end(&t->journal, t->maker.name) ? results : NULL;
}

/* A tensor with no device, such as Tensor(0.0), is folded into what reads it. If the body writes one, that gives it
 * memory, and the body runs again to read it from there. */
static const tin_tuple *run_trip(tracer *t, tin_function body, void *context, tin_tensor *const *arguments, int count) {
  tin_tensor **spares = tn_check_tensors(t->maker.name, arguments, count) ? TN_SCRATCH(tin_tensor *, count) : NULL;
  if (!spares) return NULL;
  for (int i = 0; i < count; i++)
    if (!(spares[i] = as_argument(tn_node_of(arguments[i])))) return NULL;
  const tin_tuple *results = run_body(t, body, context, arguments, count);
  return results && t->journal.read_a_number ? run_body(t, body, context, spares, count) : results;
}

/* A weak integer as `dtype`. One that does not fit is an error, or a fault if only the run can tell. */
static tin_tensor *narrowed(const char *op, const char *what, int number, tin_tensor *x, tin_dtype dtype) {
  tin_scalar value;
  if (!tn_constant_of(x, &value))
    return dtype == TIN_INT32 || tin_dtype_size(dtype) == 8 ? tin_cast(x, dtype)
                                                            : tn_exact_total(op, tin_cast(x, TIN_INT64), dtype);
  tin_tensor *narrow = tin_cast(x, dtype);
  if (!narrow || tn_dtype_holding(x, narrow) == dtype) return narrow;
  return tn_fail(TIN_ERR_VALUE, "%s: %s %d is %s, which cannot hold %lld", op, what, number, tin_dtype_name(dtype),
                 (long long)value.i);
}

/* `x` in the form of `like`, which it must have but for a weak dtype and a missing device. */
static tn_node *conformed(const char *op, const char *what, int number, tin_tensor *x, const tn_node *like) {
  bool converts = tn_is_weak(x->dtype) && tin_dtype_promote(x->dtype, like->dtype) == like->dtype;
  tn_node *node = tn_node_of(x);
  if (!node) return NULL;
  if (!tn_has_shape(node, like->shape, like->rank) || (x->dtype != like->dtype && !converts))
    return tn_fail(x->dtype == like->dtype || converts ? TIN_ERR_VALUE : TIN_ERR_TYPE,
                   "%s: %s %d is %s of shape %s, and then %s of shape %s", op, what, number,
                   tin_dtype_name(like->dtype), tn_shape_text(like->shape, like->rank).text, tin_dtype_name(x->dtype),
                   tn_shape_of(x).text);
  if (node->placement && like->placement && !tn_same_devices(node->placement, like->placement))
    return tn_fail(TIN_ERR_VALUE, "%s: %s %d is on %s, and then on %s", op, what, number,
                   tn_placement_name(like->placement), tn_placement_name(node->placement));
  if (x->dtype == TIN_WEAKINT && tin_dtype_is_int(like->dtype) && !tn_is_weak(like->dtype))
    node = tn_node_of(narrowed(op, what, number, x, like->dtype));
  return tn_to_pool(tn_ref(tn_cast(node, like->dtype)));
}

/* The user's carries are the last so far. */
static bool take_results(tracer *t, const tin_tuple *results, int n_carries) {
  tn_loop_maker *maker = &t->maker;
  if (!results) return false;
  if (results->count < n_carries)
    return tn_fail(TIN_ERR_VALUE, "%s: the body gives %d tensors for %d carries", maker->name, results->count,
                   n_carries);
  tn_loop_operand *carries = maker->carries.at + maker->carries.count - n_carries;
  for (int i = 0; i < n_carries; i++)
    if (!(carries[i].next = conformed(maker->name, "carry", i, results->at[i], carries[i].inside))) return false;
  for (int i = n_carries; i < results->count; i++)
    if (tn_collect(maker, tn_node_of(results->at[i])) < 0) return false;
  return true;
}

static tn_node *values_of(tin_tensor *gradient) {
  bool has_values = gradient && !tn_is_lost(tn_version_of(gradient->storage->node));
  return has_values ? tn_to_pool(tn_ref(tn_node_of(gradient))) : NULL;
}

static bool changes_grad(const tracer *t, const tn_journal_grad *grad) {
  return (grad->is_replaced || grad->is_started) && t->maker.n_trips != 0;
}

static bool may_skip(const tn_loop_maker *maker) {
  return maker->repetition.is_tested || tn_dim_lo(maker->n_trips) < 1;
}

/* Where the run decides whether there is a trip, zeros stand for no `grad`. */
static bool carries_grad(const tracer *t, const tn_journal_grad *grad) {
  if (!changes_grad(t, grad)) return false;
  if (grad->after) return values_of(grad->after);
  return values_of(grad->before) && may_skip(&t->maker);
}

static bool add_grad(tn_loop_maker *maker, const tn_journal_grad *grad) {
  tn_node *before = values_of(grad->before), *after = values_of(grad->after), *like = after ? after : before;
  tn_node *zeros = like ? tn_to_pool(tn_ref(tn_placed(tn_filled_like(like, 0), like->placement))) : NULL;
  if (!zeros) return false;
  bool fits = before && may_skip(maker) && tn_has_shape(before, like->shape, like->rank);
  tn_node *inside = tn_add_carry(maker, fits ? tn_cast(before, like->dtype) : zeros, NULL);
  tn_node *next = !after ? zeros : grad->is_replaced ? after : tn_binary(TIN_OP_ADD, inside, after);
  return inside && (maker->carries.at[maker->carries.count - 1].next = tn_to_pool(tn_ref(next)));
}

static tn_node *make_call(tracer *t) {
  t->first_state = t->maker.carries.count;
  for (int i = 0; i < t->journal.entries.count; i++) {
    const tn_journal_entry *state = &t->journal.entries.at[i];
    if (!tn_add_carry(&t->maker, state->before, state->before)) return NULL;
    t->maker.carries.at[t->first_state + i].next = state->after;
  }
  for (int i = 0; i < t->journal.grads.count; i++)
    if (carries_grad(t, &t->journal.grads.at[i]) && !add_grad(&t->maker, &t->journal.grads.at[i])) return NULL;
  return tn_loop_call(&t->maker);
}

/* To a gradient, each output of a call follows from all its inputs. State outlives the loop, and must not take along
 * the history of weights that it only saw detached. Lowering makes the two calls one again. */
static tn_node *last_state(tn_node *call, int carry) {
  tn_node *output = tn_loop_output(call, carry), **arguments = TN_SCRATCH(tn_node *, call->n_src);
  bool *needed = TN_SCRATCH(bool, call->n_src);
  if (!output || !arguments || !needed) return NULL;
  if (!tn_is_inexact(output->dtype)) return output;
  needed[tn_carry_slot(carry)] = true;
  if (!tn_find_needed_slots(call, tn_gradient_edge, needed)) return NULL;
  for (int slot = 0; slot < call->n_src - 1; slot++) {
    tn_node *x = call->src[1 + slot];
    arguments[slot] = slot < tn_n_loop_inputs(call) && !needed[slot] && tn_is_inexact(x->dtype) ? tn_detached(x) : x;
  }
  return tn_loop_output(tn_call_node(tn_callee_of(call), call->src[0], arguments), carry);
}

static bool set_grads(const tracer *t, tn_node *call) {
  for (int i = 0, carry = t->first_state + t->journal.entries.count; i < t->journal.grads.count; i++) {
    const tn_journal_grad *grad = &t->journal.grads.at[i];
    tin_tensor *last = grad->after;
    if (carries_grad(t, grad)) {
      const tn_storage *like = (grad->after ? grad->after : grad->before)->storage;
      tn_node *values = last_state(call, carry++);
      if (!values || !(last = tn_gradient_tensor(values, values))) return false;
      last->storage->is_gradient = like->is_gradient;
      last->storage->outlasts_update = like->outlasts_update;
    }
    if (changes_grad(t, grad) && !tn_change_grad(grad->x, last, !grad->is_replaced)) return false;
  }
  return true;
}

static bool write_state(const tracer *t, tn_node *call) {
  for (int i = 0; i < t->journal.entries.count; i++) {
    tn_storage *storage = t->journal.entries.at[i].storage;
    if (!tn_write(storage, storage->node, last_state(call, t->first_state + i))) return false;
  }
  return set_grads(t, call);
}

/* Tensors for the last `n_carries` of the user's, and then for what it collects. They are computed together. */
static tin_tensor **outputs_of(const tracer *t, tn_node *call, int n_carries) {
  int count = n_carries + t->maker.collected.count;
  tin_tensor **outputs = call ? TN_SCRATCH(tin_tensor *, count) : NULL;
  for (int i = 0; outputs && i < count; i++) {
    int position = (i < n_carries ? t->first_state : t->maker.carries.count) - n_carries + i;
    if (!(outputs[i] = tn_tensor_new(tn_loop_output(call, position)))) return NULL;
    tn_version_join(tn_version_of(outputs[i]->storage->node), tn_version_of(outputs[0]->storage->node));
  }
  return outputs;
}

static tin_tuple *hand_out(const tracer *t, tn_node *call, int n_carries) {
  tin_tensor **outputs = outputs_of(t, call, n_carries);
  tin_tuple *results = outputs ? tin_tuple_of(outputs, n_carries + t->maker.collected.count) : NULL;
  return results && write_state(t, call) ? results : NULL;
}

/* scan */

static bool find_length(tn_loop_maker *maker, tin_tensor *const *sequences, int count) {
  for (int i = 0; i < count; i++) {
    if (sequences[i]->rank == 0) return tn_fail(TIN_ERR_INDEX, "scan: sequence %d has shape (), so no rows", i);
    if (maker->n_trips == TIN_NONE) maker->n_trips = sequences[i]->shape[0];
    if (maker->n_trips != sequences[i]->shape[0])
      return tn_fail(TIN_ERR_VALUE, "scan: the sequences have different lengths, %s",
                     tn_shape_text(TIN_DIMS(maker->n_trips, sequences[i]->shape[0])).text);
  }
  if (maker->n_trips == TIN_NONE) return tn_fail(TIN_ERR_VALUE, "scan: there is neither a sequence nor a length");
  return check_trips("scan", maker->n_trips);
}

static tin_tuple *scan(tracer *t, tin_function body, void *context, tin_tensor *const *carries, int n_carries,
                       tin_tensor *const *sequences, int n_sequences) {
  if (!check_function("scan", body) || !tn_check_tensors("scan", carries, n_carries) ||
      !tn_check_tensors("scan", sequences, n_sequences) || !find_length(&t->maker, sequences, n_sequences))
    return NULL;
  tin_tensor **arguments = TN_SCRATCH(tin_tensor *, n_carries + n_sequences);
  if (!arguments) return NULL;
  for (int i = 0; i < n_carries; i++) arguments[i] = as_argument(tn_add_carry(&t->maker, tn_node_of(carries[i]), NULL));
  for (int i = 0; i < n_sequences; i++)
    arguments[n_carries + i] = as_argument(tn_add_sequence(&t->maker, tn_node_of(sequences[i]), NULL));
  if (!take_results(t, run_trip(t, body, context, arguments, n_carries + n_sequences), n_carries)) return NULL;
  return hand_out(t, make_call(t), n_carries);
}

tin_tuple *tin_scan_loop(tin_function body, void *context, tin_tensor *const *carries, int n_carries,
                         tin_tensor *const *sequences, int n_sequences, tin_dim n_trips, bool reverse) {
  tracer t;
  begin(&t, "scan", n_trips, (tn_repetition){.is_reversed = reverse});
  return finish(&t, scan(&t, body, context, carries, n_carries, sequences, n_sequences));
}

/* while */

typedef struct while_functions {
  tin_function condition, body;
  void *context;
  const tn_loop_operand *carries; /* the user's */
} while_functions;

static tin_tensor *run_condition(const while_functions *user, tin_tensor *const *carries, int count) {
  const tin_tuple *results = tn_run_function("while_loop", user->condition, user->context, carries, count);
  if (results && results->count != 1)
    return tn_fail(TIN_ERR_VALUE, "while_loop: the condition gives %d tensors, not one", results->count);
  return results ? tn_tensor_new(flag_of("while_loop", results->at[0])) : NULL;
}

/* One trip, and the test for the next. It gets and gives the flag and the count first. */
static tin_tuple *trip_and_test(const while_functions *user, tin_tensor *const *arguments, int count) {
  int n_own = TN_COUNT_CARRY + 1, n_carries = count - n_own;
  const tin_tuple *results = tn_run_function("while_loop", user->body, user->context, arguments + n_own, n_carries);
  if (!results) return NULL;
  if (results->count < n_carries)
    return tn_fail(TIN_ERR_VALUE, "while_loop: the body gives %d tensors for %d carries", results->count, n_carries);
  tin_tensor **all = TN_SCRATCH(tin_tensor *, n_own + results->count);
  if (!all) return NULL;
  for (int i = 0; i < results->count; i++) {
    tin_tensor *x = results->at[i];
    if (i < n_carries) x = tn_tensor_new(conformed("while_loop", "carry", i, x, user->carries[i].inside));
    if (!(all[n_own + i] = x)) return NULL;
  }
  all[TN_FLAG_CARRY] = run_condition(user, all + n_own, n_carries);
  all[TN_COUNT_CARRY] = tin_add(arguments[TN_COUNT_CARRY], tin_int(1));
  return tin_tuple_of(all, n_own + results->count);
}

static tin_tuple *while_body(void *user, tin_tensor *const *arguments, int count) {
  tn_entry entry = tn_enter();
  return tn_leave_with(entry, trip_and_test(user, arguments, count));
}

/* Cuts what the loop collected down to the trips that it made. */
static tin_tuple *hand_out_rows(const tracer *t, tn_node *call, int n_carries) {
  int count = n_carries + t->maker.collected.count;
  bool has_room = t->maker.n_trips != TN_UNBOUNDED;
  tin_tensor *trips = tn_tensor_new(tn_loop_output(call, TN_COUNT_CARRY));
  tin_tensor **outputs = trips && has_room ? outputs_of(t, call, n_carries) : NULL;
  if (!trips || (has_room && !outputs)) return NULL;
  if (has_room) tn_version_join(tn_version_of(trips->storage->node), tn_version_of(outputs[0]->storage->node));
  tin_dim n_rows = tin_size_from(trips, has_room ? t->maker.n_trips : TIN_NONE);
  if (n_rows == TIN_DIM_INVALID) return NULL;
  if (!has_room) return hand_out(t, tn_counted_loop(call, n_rows), n_carries);

  for (int i = n_carries; i < count; i++) outputs[i] = tn_tensor_new(tn_narrowed(tn_node_of(outputs[i]), 0, 0, n_rows));
  tin_tuple *results = tin_tuple_of(outputs, count);
  return results && write_state(t, call) ? results : NULL;
}

static tin_tuple *while_loop(tracer *t, while_functions user, tin_tensor *const *carries, int n_carries) {
  tn_loop_maker *maker = &t->maker;
  if (!check_function("while_loop", user.condition) || !check_function("while_loop", user.body) ||
      !tn_check_tensors("while_loop", carries, n_carries) || !check_trips("while_loop", maker->n_trips))
    return NULL;
  int n_own = TN_COUNT_CARRY + 1, count = n_own + n_carries;
  tin_tensor **arguments = TN_SCRATCH(tin_tensor *, count);
  if (!arguments) return NULL;
  for (int i = 0; i < n_carries; i++)
    if (!(arguments[n_own + i] = tin_cast(carries[i], tn_strong_dtype(carries[i]->dtype)))) return NULL;
  if (!(arguments[TN_FLAG_CARRY] = run_condition(&user, arguments + n_own, n_carries))) return NULL;
  arguments[TN_COUNT_CARRY] = tin_const((tin_scalar){0}, TIN_INT64);

  maker->enclosure.start = tn_next_serial(); /* the first test is no part of the body */
  for (int i = 0; i < count; i++)
    if (!(arguments[i] = as_argument(tn_add_carry(maker, tn_node_of(arguments[i]), NULL)))) return NULL;
  user.carries = maker->carries.at + n_own;
  if (!take_results(t, run_trip(t, while_body, &user, arguments, count), count)) return NULL;
  tn_node *call = make_call(t);
  return maker->collected.count > 0 && call ? hand_out_rows(t, call, n_carries) : hand_out(t, call, n_carries);
}

tin_tuple *tin_while_loop(tin_function condition, tin_function body, void *context, tin_tensor *const *carries,
                          int n_carries, tin_dim max_trips) {
  tracer t;
  bool has_limit = max_trips != TIN_NONE && max_trips < TIN_UNBOUNDED;
  begin(&t, "while_loop", has_limit ? max_trips : TN_UNBOUNDED, (tn_repetition){.is_tested = true});
  return finish(&t, while_loop(&t, (while_functions){condition, body, context}, carries, n_carries));
}

/* cond */

typedef struct branch {
  tin_function function;
  void *context;
  tin_tensor *const *operands;
  int n_operands;
} branch;

/* A weak result of the first branch takes the default dtype. */
static bool add_result(tn_loop_maker *maker, int number, tin_tensor *x, const tin_tuple *otherwise) {
  tn_node *first = otherwise ? tn_node_of(otherwise->at[number])
                             : tn_fresh_empty(x->shape, x->rank, tn_strong_dtype(x->dtype), x->placement);
  tn_node *next = first ? conformed("cond", "result", number, x, first) : NULL;
  if (!next || !tn_add_carry(maker, first, NULL)) return false;
  maker->carries.at[maker->carries.count - 1].next = next;
  return true;
}

/* What the branch gives if it is taken, and else `otherwise`, or with NULL for that no values at all. */
static tin_tuple *guarded(tracer *t, tn_node *flag, const branch *taken, const tin_tuple *otherwise) {
  tn_loop_maker *maker = &t->maker;
  if (!tn_add_carry(maker, flag, NULL)) return NULL;
  maker->carries.at[TN_FLAG_CARRY].next = maker->carries.at[TN_FLAG_CARRY].inside;
  const tin_tuple *results = run_body(t, taken->function, taken->context, taken->operands, taken->n_operands);
  if (!results) return NULL;
  if (otherwise && otherwise->count != results->count)
    return tn_fail(TIN_ERR_VALUE, "cond: one branch gives %d tensors, and the other %d", otherwise->count,
                   results->count);
  for (int i = 0; i < results->count; i++)
    if (!add_result(maker, i, results->at[i], otherwise)) return NULL;
  return hand_out(t, make_call(t), results->count);
}

static tin_tuple *run_guarded(tn_node *flag, const branch *taken, const tin_tuple *otherwise) {
  tracer t;
  begin(&t, "cond", 1, (tn_repetition){.is_tested = true, .is_negated = otherwise != NULL});
  t.is_branch = true;
  return finish(&t, guarded(&t, flag, taken, otherwise));
}

/* The first branch's results only pass through the second. With no handles left, they are not stored. */
static tin_tuple *cond(tin_tensor *predicate, branch if_true, branch if_false) {
  tn_node *flag = flag_of("cond", predicate);
  if (!flag || !check_function("cond", if_true.function) || !check_function("cond", if_false.function) ||
      !tn_check_tensors("cond", if_true.operands, if_true.n_operands))
    return NULL;
  tin_scalar known;
  if (tn_constant_of(tin_cast(predicate, TIN_BOOL), &known)) {
    const branch *taken = known.i ? &if_true : &if_false;
    return tn_run_function("cond", taken->function, taken->context, taken->operands, taken->n_operands);
  }
  const tin_tuple *first = run_guarded(flag, &if_true, NULL);
  return first ? run_guarded(flag, &if_false, first) : NULL;
}

tin_tuple *tin_cond(tin_tensor *predicate, tin_function if_true, tin_function if_false, void *context,
                    tin_tensor *const *operands, int n_operands) {
  tn_entry entry = tn_enter();
  tin_scope scope = tin_scope_begin();
  tin_tuple *results = cond(predicate, (branch){if_true, context, operands, n_operands},
                            (branch){if_false, context, operands, n_operands});
  return tn_leave_with(entry, tin_scope_return(scope, results));
}
