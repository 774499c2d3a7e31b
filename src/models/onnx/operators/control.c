/* Branches and loops.
 *
 * Each is first tried inside the plan, where its body is built once, on placeholders. That fails if the body takes a
 * shape from its arguments, carries a sequence, or changes a shape from one trip to the next. It is then unrolled into
 * the lazy graph, with its conditions read on the host. */
#include "models/onnx/operator.h"

enum { TRIPS_KEPT = 8 };            /* of an unrolled loop, before their values are freed */
enum { MOST_RESERVED_ROWS = 4096 }; /* that a loop which may end early sets aside for what it collects */

/* The graph in the attribute `name`, which must take and give as many values. */
static const tn_onnx_graph *subgraph(tn_onnx_call *c, const char *name, int n_inputs, int n_outputs) {
  const tn_onnx_attribute *attribute = tn_onnx_find_attribute(c, name);
  const tn_onnx_graph *graph = attribute ? attribute->graph : NULL;
  if (graph && graph->inputs.count >= n_inputs && graph->outputs.count == n_outputs) return graph;
  return tn_onnx_refuse(c, TIN_ERR_FORMAT, "%s must be a graph of %d inputs and %d outputs", name, n_inputs, n_outputs);
}

static const tn_onnx_value *result_of(const tn_onnx_call *c, const tn_onnx_graph *graph, int position) {
  return c->run->values[graph->outputs.at[position]];
}

static bool is_true(tn_onnx_call *c, const tn_onnx_value *condition) {
  condition = tn_onnx_host(c, condition);
  if (condition && (condition->count != 1 || condition->is_symbolic))
    return tn_onnx_refuse(c, TIN_ERR_VALUE, "a condition must be one bool");
  return condition && tn_onnx_float_at(condition, 0) != 0;
}

/* Runs `graph` on values, of which the first `n_given` are there already and the rest are `tensors`. Gives its outputs
 * from `first_output` on. */
static tin_tuple *run_on_tensors(tn_onnx_call *c, const tn_onnx_graph *graph, const tn_onnx_value *const *given,
                                 int n_given, tin_tensor *const *tensors, int n_tensors, int first_output) {
  int n_results = graph->outputs.count - first_output;
  const tn_onnx_value **inputs = TN_ARENA_NEW(c->arena, const tn_onnx_value *, n_given + n_tensors);
  tin_tensor **results = TN_ARENA_NEW(c->arena, tin_tensor *, n_results);
  if (!inputs || !results) return NULL;
  for (int i = 0; i < n_given + n_tensors; i++)
    if (!(inputs[i] = i < n_given ? given[i] : tn_onnx_of_tensor(c->arena, tensors[i - n_given]))) return NULL;
  if (!tn_onnx_run_graph(c->run, graph, inputs, n_given + n_tensors)) return NULL;
  for (int i = 0; i < n_results; i++)
    results[i] = tn_onnx_to_tensor(result_of(c, graph, first_output + i), c->run->model->device);
  return tin_tuple_of(results, n_results);
}

/* What the functions that the library calls back need. */
typedef struct control {
  tn_onnx_call *c;
  const tn_onnx_graph *body, *other_body;
  int n_carries;
  tin_tensor **operands; /* the inputs as tensors, or NULL where that cannot be */
} control;

static tin_tensor **operands_of(tn_onnx_call *c) {
  tin_tensor **operands = TN_ARENA_NEW(c->arena, tin_tensor *, c->n_inputs);
  for (int i = 0; operands && i < c->n_inputs; i++)
    operands[i] = tn_onnx_has(c, i) && !c->inputs[i]->items ? tn_onnx_input(c, i) : NULL;
  return operands;
}

/* NULL, with no failure left behind, if `build` cannot do without unrolling. */
static tin_tuple *try_in_plan(control *k, tin_tuple *(*build)(control *k)) {
  tn_onnx_run *run = k->c->run;
  bool could_read = run->may_read, was_in_body = run->is_in_body;
  run->may_read = false;
  run->is_in_body = true;
  tin_tuple *results = build(k);
  run->may_read = could_read;
  run->is_in_body = was_in_body;
  run->is_blocked = false;
  if (!results) tin_error_clear();
  return results;
}

static bool give_results(tn_onnx_call *c, const tin_tuple *results, int first) {
  for (int i = 0; i < c->n_outputs; i++) tn_onnx_give(c, i, tin_tuple_get(results, first + i));
  return true;
}

/* If. */

static tin_tuple *run_body(void *context, tin_tensor *const *arguments, int n_arguments) {
  return run_on_tensors(((control *)context)->c, ((control *)context)->body, NULL, 0, arguments, n_arguments, 0);
}

static tin_tuple *run_other_body(void *context, tin_tensor *const *arguments, int n_arguments) {
  return run_on_tensors(((control *)context)->c, ((control *)context)->other_body, NULL, 0, arguments, n_arguments, 0);
}

static tin_tuple *build_branches(control *k) { return tin_cond(k->operands[0], run_body, run_other_body, k, NULL, 0); }

/* Where the condition can be read, it is. Models mostly branch on a setting, and then only one branch is compiled. */
static bool branch(tn_onnx_call *c) {
  const tn_onnx_value *condition = tn_onnx_input_value(c, 0);
  control k = {c, subgraph(c, "then_branch", 0, c->n_outputs), subgraph(c, "else_branch", 0, c->n_outputs)};
  if (c->failure != TIN_OK) return false;
  if (!condition->numbers && (c->run->is_in_body || c->run->is_traced) && (k.operands = operands_of(c))) {
    tin_tuple *results = try_in_plan(&k, build_branches);
    if (results) return give_results(c, results, 0);
  }
  const tn_onnx_graph *graph = is_true(c, condition) ? k.body : k.other_body;
  if (c->failure != TIN_OK || !tn_onnx_run_graph(c->run, graph, NULL, 0)) return false;
  for (int i = 0; i < c->n_outputs; i++) c->outputs[i] = result_of(c, graph, i);
  return true;
}

/* Loop. Its body takes the trip's number, the condition and the carries, and gives the condition, the carries and the
 * values to collect. */

static const tn_onnx_value *host_bool(tn_onnx_call *c, bool truth) {
  tin_scalar *number;
  const tn_onnx_value *x = tn_onnx_new_host(c->arena, TIN_BOOL, NULL, 0, &number);
  if (x) number->i = truth;
  return x;
}

static bool is_always_true(const tn_onnx_value *x) { return !x || (x->numbers && x->count == 1 && x->numbers[0].i); }

/* Takes the carries, and then the trip's number. */
static tin_tuple *counted_trip(void *context, tin_tensor *const *arguments, int n_arguments) {
  const control *k = context;
  const tn_onnx_value *given[] = {tn_onnx_of_tensor(k->c->arena, arguments[n_arguments - 1]), host_bool(k->c, true)};
  tin_tuple *results = run_on_tensors(k->c, k->body, given, 2, arguments, k->n_carries, 1);
  return results && is_always_true(result_of(k->c, k->body, 0)) ? results
                                                                : tn_fail(TIN_ERR_STATE, "the loop may end early");
}

static tin_tuple *build_counted_loop(control *k) {
  tin_tensor *numbers = tin_iota(tin_dim_max(tn_onnx_dim_at(k->c->inputs[0], 0), 0), TIN_INT64);
  return tin_scan_loop(counted_trip, k, k->operands + 2, k->n_carries, TIN_TENSORS(numbers), TIN_NONE, false);
}

/* These two carry the trip's number and the condition too. */
static tin_tuple *goes_on(void *context, tin_tensor *const *arguments, int n_arguments) {
  (void)n_arguments;
  tin_tensor *most_trips = ((const control *)context)->operands[0];
  return tin_tuple_of(
      TIN_TENSORS(most_trips ? tin_bitwise_and(arguments[1], tin_lt(arguments[0], most_trips)) : arguments[1]));
}

static tin_tuple *conditional_trip(void *context, tin_tensor *const *arguments, int n_arguments) {
  const control *k = context;
  tin_tuple *made = run_on_tensors(k->c, k->body, NULL, 0, arguments, n_arguments, 0);
  tin_tensor **results = made ? TN_ARENA_NEW(k->c->arena, tin_tensor *, 1 + tin_tuple_count(made)) : NULL;
  if (!results) return NULL;
  for (int i = 0; i < tin_tuple_count(made); i++) results[1 + i] = tin_tuple_get(made, i);
  results[0] = tin_add(arguments[0], tin_int(1));
  results[1] = tin_reshape(results[1], tin_shape(arguments[1]), tin_rank(arguments[1]));
  return tin_tuple_of(results, 1 + tin_tuple_count(made));
}

static tin_tuple *build_conditional_loop(control *k) {
  tin_tensor **carries = TN_ARENA_NEW(k->c->arena, tin_tensor *, 2 + k->n_carries);
  if (!carries) return NULL;
  for (int i = 1; i < 2 + k->n_carries; i++) carries[i] = k->operands[i];
  carries[0] = tin_const((tin_scalar){0}, TIN_INT64);
  if (!carries[1]) carries[1] = tin_bool(true);
  const tn_onnx_value *most = k->c->inputs[0];
  int64_t most_trips = most && most->numbers ? tin_dim_hi(tn_onnx_dim_at(most, 0)) : -1;
  return tin_while_loop(goes_on, conditional_trip, k, carries, 2 + k->n_carries,
                        most_trips >= 0 && most_trips <= MOST_RESERVED_ROWS ? most_trips : TIN_NONE);
}

/* What a loop that never runs collects: no rows of what a trip would give. */
static tin_tensor *no_rows(tn_onnx_call *c, const tn_onnx_graph *body, const tn_onnx_value *const *arguments,
                           int position) {
  const tn_onnx_file_port *declared = &body->declared->outputs.at[position];
  tn_onnx_dims shape = {1};
  tin_dtype dtype = tn_onnx_dtype(declared->type, &(int){0});
  for (int i = 0; i < declared->shape.count; i++) tn_onnx_append(&shape, TN_MAX(declared->shape.at[i], 0));
  if (!declared->has_shape && tn_onnx_run_graph(c->run, body, arguments, c->n_inputs)) {
    const tn_onnx_value *row = result_of(c, body, position);
    for (int i = 0; i < row->rank; i++) tn_onnx_append(&shape, row->shape[i]);
    dtype = row->dtype;
  }
  return c->run->is_blocked ? NULL : tin_zeros(TN_ONNX_DIMS(shape), dtype, c->run->model->device);
}

/* A loop that is being unrolled. */
typedef struct unrolling {
  const tn_onnx_value **arguments;
  TN_LIST(tin_tensor *) rows; /* what each trip has collected, retained */
  tn_arena outer_arena;       /* the run's, while the trips use one of their own */
  tin_scope scope;
} unrolling;

/* Frees all that the trips have made but the carries, which move to `arena`. */
static bool keep_carries(tn_onnx_call *c, unrolling *u, tn_arena arena) {
  tn_arena spent = *c->arena;
  tn_onnx_packed packed = {0};
  bool ok = true;
  for (int i = 1; ok && i < c->n_inputs; i++) ok = tn_onnx_pack(&spent, &packed, u->arguments[i]);
  *c->arena = arena;
  ok = ok && tn_onnx_outlive(u->scope, &packed);
  tn_onnx_cursor at = {packed.words.at, packed.tensors.at};
  for (int i = 1; ok && i < c->n_inputs; i++) ok = (u->arguments[i] = tn_onnx_unpack(c->arena, &at));
  tn_arena_free(&spent);
  return ok;
}

static bool run_trips(tn_onnx_call *c, const tn_onnx_graph *body, int n_carries, unrolling *u) {
  int64_t most_trips = tn_onnx_int_at(c, 0, NULL, INT64_MAX);
  for (int64_t trip = 0; trip < most_trips && is_true(c, u->arguments[1]); trip++) {
    u->arguments[0] = tn_onnx_of_dims(c->arena, &trip, 1, 0);
    if (!u->arguments[0] || !tn_onnx_run_graph(c->run, body, u->arguments, c->n_inputs)) return false;
    for (int i = 0; i <= n_carries; i++) u->arguments[1 + i] = result_of(c, body, i);
    for (int i = n_carries; i < c->n_outputs; i++) {
      if (!TN_PUSH(&u->rows, NULL)) return false;
      u->rows.at[u->rows.count - 1] = tin_retain(tn_onnx_tensor(c, result_of(c, body, 1 + i)));
    }
    if (trip % TRIPS_KEPT == TRIPS_KEPT - 1 && !keep_carries(c, u, (tn_arena){0})) return false;
  }
  return c->failure == TIN_OK;
}

static bool give_unrolled(tn_onnx_call *c, const tn_onnx_graph *body, int n_carries, const unrolling *u) {
  int width = c->n_outputs - n_carries, n_trips = width ? u->rows.count / width : 0;
  tin_tensor **column = TN_ARENA_NEW(c->arena, tin_tensor *, n_trips);
  if (!column || !(u->arguments[0] = tn_onnx_of_dims(c->arena, &(tin_dim){0}, 1, 0))) return false;
  for (int i = 0; i < n_carries; i++) c->outputs[i] = u->arguments[2 + i];
  for (int i = 0; i < width; i++) {
    for (int trip = 0; trip < n_trips; trip++) column[trip] = u->rows.at[trip * width + i];
    tn_onnx_give(c, n_carries + i,
                 n_trips ? tin_stack(column, n_trips, 0) : no_rows(c, body, u->arguments, 1 + n_carries + i));
  }
  return true;
}

static bool unroll_loop(tn_onnx_call *c, const tn_onnx_graph *body, int n_carries) {
  unrolling u = {TN_ARENA_NEW(c->arena, const tn_onnx_value *, c->n_inputs)};
  if (!u.arguments || !(u.arguments[1] = c->inputs[1] ? c->inputs[1] : host_bool(c, true))) return false;
  for (int i = 2; i < c->n_inputs; i++)
    if (!(u.arguments[i] = c->inputs[i])) return tn_onnx_refuse(c, TIN_ERR_VALUE, "input %d is missing", i);
  u.outer_arena = *c->arena;
  *c->arena = (tn_arena){0};
  u.scope = tin_scope_begin();
  bool ok = run_trips(c, body, n_carries, &u);
  if (!ok) {
    tn_arena_free(c->arena);
    *c->arena = u.outer_arena;
  }
  ok = ok && keep_carries(c, &u, u.outer_arena) && give_unrolled(c, body, n_carries, &u);
  for (int i = 0; i < u.rows.count; i++) tin_release(u.rows.at[i]);
  tn_free(u.rows.at);
  return ok;
}

static bool loop(tn_onnx_call *c) {
  control k = {c, .n_carries = c->n_inputs - 2, .operands = operands_of(c)};
  if (k.n_carries < 0 || k.n_carries > c->n_outputs)
    return tn_onnx_refuse(c, TIN_ERR_FORMAT, "it has too few inputs or outputs");
  if (tn_onnx_has(c, 0) && tin_numel(tn_onnx_input(c, 0)) != 1)
    return tn_onnx_refuse(c, TIN_ERR_VALUE, "the count of trips must be one number");
  if (!(k.body = subgraph(c, "body", c->n_inputs, 1 + c->n_outputs)) || !k.operands) return false;
  bool is_counted = tn_onnx_has(c, 0) && c->inputs[0]->numbers && is_always_true(c->inputs[1]);
  tin_tuple *results = is_counted ? try_in_plan(&k, build_counted_loop) : NULL;
  if (results) return give_results(c, results, 0);

  /* How many rows it collects then depends on values. */
  bool can_count_rows = k.n_carries == c->n_outputs || c->run->may_read;
  if (!can_count_rows && !c->run->is_in_body)
    return tn_onnx_has(c, 0) && !c->inputs[0]->numbers ? tn_onnx_host(c, c->inputs[0]) != NULL : tn_onnx_may_read(c);
  results = can_count_rows ? try_in_plan(&k, build_conditional_loop) : NULL;
  return results ? give_results(c, results, 2) : unroll_loop(c, k.body, k.n_carries);
}

/* Scan. Its body takes the carries and a row of each sequence, and gives the carries and the values to collect. */

static tin_tuple *build_scan(control *k) {
  return tin_scan_loop(run_body, k, k->operands, k->n_carries, k->operands + k->n_carries,
                       k->c->n_inputs - k->n_carries, TIN_NONE, false);
}

static tin_tuple *unroll_scan(control *k) {
  tn_onnx_call *c = k->c;
  tin_dim length = tin_size(k->operands[k->n_carries], 0);
  if (length < 1 || length > INT32_MAX)
    return tn_onnx_refuse(c, TIN_ERR_UNSUPPORTED, "its body needs a plain length that is not 0");
  tin_tensor **arguments = TN_ARENA_NEW(c->arena, tin_tensor *, c->n_inputs + c->n_outputs);
  tin_tensor **rows = TN_ARENA_NEW(c->arena, tin_tensor *, c->n_outputs * length); /* (outputs, length) */
  if (!arguments || !rows) return NULL;
  for (tin_dim row = 0; row < length; row++) {
    for (int i = 0; i < c->n_inputs; i++)
      arguments[i] = i >= k->n_carries ? tn_onnx_select(k->operands[i], 0, row)
                     : row             ? rows[i * length + row - 1]
                                       : k->operands[i];
    tin_tuple *made = run_body(k, arguments, c->n_inputs);
    if (!made) return NULL;
    for (int i = 0; i < c->n_outputs; i++) rows[i * length + row] = tin_tuple_get(made, i);
  }
  for (int i = 0; i < c->n_outputs; i++)
    arguments[i] = i < k->n_carries ? rows[i * length + length - 1] : tin_stack(rows + i * length, (int)length, 0);
  return tin_tuple_of(arguments, c->n_outputs);
}

static int64_t list_entry(const tn_onnx_call *c, const char *name, int position) {
  const tn_onnx_attribute *list = tn_onnx_find_attribute(c, name);
  return list && position < list->numbers.count ? list->numbers.at[position].i : 0;
}

static bool scan(tn_onnx_call *c) {
  if (c->node->opset < 9) return tn_onnx_refuse(c, TIN_ERR_UNSUPPORTED, "opsets before 9 are not supported");
  int n_sequences = (int)tn_onnx_count(c, TN_ONNX_NO_INPUT, "num_scan_inputs", 0),
      n_carries = c->n_inputs - n_sequences;
  if (n_carries < 0 || n_carries > c->n_outputs)
    return tn_onnx_refuse(c, TIN_ERR_FORMAT, "it has too few inputs or outputs");
  control k = {c, subgraph(c, "body", c->n_inputs, c->n_outputs), .n_carries = n_carries, .operands = operands_of(c)};
  for (int i = 0; k.operands && i < n_sequences; i++) {
    tin_tensor *x = tn_onnx_input(c, n_carries + i);
    x = tn_onnx_move_axis(x, tn_onnx_axis(c, list_entry(c, "scan_input_axes", i), tin_rank(x)), 0);
    k.operands[n_carries + i] = list_entry(c, "scan_input_directions", i) ? tin_flip(x, TIN_INTS(0)) : x;
  }
  if (!k.operands || c->failure != TIN_OK) return false;
  tin_tuple *results = try_in_plan(&k, build_scan);
  if (!results) results = unroll_scan(&k);
  for (int i = 0; results && i < c->n_outputs; i++) {
    tin_tensor *y = tin_tuple_get(results, i);
    if (i >= n_carries && list_entry(c, "scan_output_directions", i - n_carries)) y = tin_flip(y, TIN_INTS(0));
    if (i >= n_carries)
      y = tn_onnx_move_axis(y, 0, tn_onnx_axis(c, list_entry(c, "scan_output_axes", i - n_carries), tin_rank(y)));
    tn_onnx_give(c, i, y);
  }
  return results;
}

const tn_onnx_operator tn_onnx_control_operators[] = {
    {"If", 1, "then_branch else_branch", .build = branch, .settings = TN_ONNX_AT(0)},
    {"Loop", TN_ONNX_ANY_NUMBER, "body", .build = loop},
    {"Scan", TN_ONNX_ANY_NUMBER,
     "body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions",
     .build = scan},
    {0},
};
