/* Branches and loops. Their conditions are read on the host, so each is unrolled into the lazy graph. */
#include "models/onnx/operator.h"

tin_tuple *tn_onnx_scan(tin_function body, void *context, tin_tensor *const *carries, int n_carries,
                        tin_tensor *const *sequences, int n_sequences, bool reverse) {
  tn_arena arena = {0};
  tin_dim length = tin_size(sequences[0], 0);
  if (length < 1) return tn_fail(TIN_ERR_UNSUPPORTED, "a sequence must have a plain length that is not 0");
  tin_tensor **arguments = TN_ARENA_NEW(&arena, tin_tensor *, n_carries + n_sequences), **rows = NULL, **results = NULL;
  tin_tuple *made = NULL;
  for (int i = 0; i < n_carries; i++) arguments[i] = carries[i];
  for (tin_dim step = 0; step < length; step++) {
    tin_dim row = reverse ? length - 1 - step : step;
    for (int i = 0; i < n_sequences; i++) arguments[n_carries + i] = tn_onnx_select(sequences[i], 0, row);
    if (!(made = body(context, arguments, n_carries + n_sequences))) break;
    if (!rows) rows = TN_ARENA_NEW(&arena, tin_tensor *, length * tin_tuple_count(made));
    for (int i = 0; i < tin_tuple_count(made); i++) rows[i * length + row] = tin_contiguous(tin_tuple_get(made, i));
    for (int i = 0; i < n_carries; i++) arguments[i] = rows[i * length + row];
  }
  results = TN_ARENA_NEW(&arena, tin_tensor *, tin_tuple_count(made));
  for (int i = 0; i < tin_tuple_count(made); i++)
    results[i] = i < n_carries ? arguments[i] : tin_stack(rows + i * length, (int)length, 0);
  made = made ? tin_tuple_of(results, tin_tuple_count(made)) : NULL;
  tn_arena_free(&arena);
  return made;
}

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

static bool branch(tn_onnx_call *c) {
  const tn_onnx_graph *graph =
      subgraph(c, is_true(c, tn_onnx_input_value(c, 0)) ? "then_branch" : "else_branch", 0, c->n_outputs);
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

static bool unroll_loop(tn_onnx_call *c, const tn_onnx_graph *body, int n_carries) {
  int64_t most_trips = tn_onnx_int_at(c, 0, NULL, INT64_MAX);
  const tn_onnx_value **arguments = TN_ARENA_NEW(c->arena, const tn_onnx_value *, c->n_inputs);
  TN_LIST(tin_tensor *) *rows = tn_arena_alloc(c->arena, (size_t)c->n_outputs, sizeof *rows);
  if (!arguments || !rows) return false;
  for (int i = 1; i < c->n_inputs; i++) arguments[i] = c->inputs[i];
  if (!arguments[1] && !(arguments[1] = host_bool(c, true))) return false;
  for (int64_t trip = 0;
       (arguments[0] = tn_onnx_of_dims(c->arena, &trip, 1, 0)) && trip < most_trips && is_true(c, arguments[1]);
       trip++) {
    if (!tn_onnx_run_graph(c->run, body, arguments, c->n_inputs)) return false;
    for (int i = 0; i <= n_carries; i++) arguments[1 + i] = result_of(c, body, i);
    for (int i = n_carries; i < c->n_outputs; i++)
      if (!TN_ARENA_PUSH(c->arena, &rows[i], tn_onnx_tensor(c, result_of(c, body, 1 + i)))) return false;
  }
  if (!arguments[0] || c->failure != TIN_OK) return false;
  for (int i = 0; i < c->n_outputs; i++) {
    if (i < n_carries)
      c->outputs[i] = arguments[2 + i];
    else
      tn_onnx_give(c, i, rows[i].count ? tin_stack(rows[i].at, rows[i].count, 0) : no_rows(c, body, arguments, 1 + i));
  }
  return true;
}

static bool loop(tn_onnx_call *c) {
  int n_carries = c->n_inputs - 2;
  if (n_carries < 0 || n_carries > c->n_outputs)
    return tn_onnx_refuse(c, TIN_ERR_FORMAT, "it has too few inputs or outputs");
  const tn_onnx_graph *body = subgraph(c, "body", c->n_inputs, 1 + c->n_outputs);
  return body && unroll_loop(c, body, n_carries);
}

/* Scan. */

typedef struct body_call {
  tn_onnx_call *c;
  const tn_onnx_graph *graph;
} body_call;

static tin_tuple *scan_body(void *context, tin_tensor *const *arguments, int n_arguments) {
  tn_onnx_call *c = ((body_call *)context)->c;
  const tn_onnx_graph *graph = ((body_call *)context)->graph;
  const tn_onnx_value **inputs = TN_ARENA_NEW(c->arena, const tn_onnx_value *, n_arguments);
  tin_tensor **results = TN_ARENA_NEW(c->arena, tin_tensor *, graph->outputs.count);
  if (!inputs || !results) return NULL;
  for (int i = 0; i < n_arguments; i++)
    if (!(inputs[i] = tn_onnx_of_tensor(c->arena, arguments[i]))) return NULL;
  if (!tn_onnx_run_graph(c->run, graph, inputs, n_arguments)) return NULL;
  for (int i = 0; i < graph->outputs.count; i++)
    results[i] = tn_onnx_to_tensor(result_of(c, graph, i), c->run->model->device);
  return tin_tuple_of(results, graph->outputs.count);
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
  body_call body = {c, subgraph(c, "body", c->n_inputs, c->n_outputs)};
  tin_tensor **operands = TN_ARENA_NEW(c->arena, tin_tensor *, c->n_inputs);
  for (int i = 0; operands && i < c->n_inputs; i++) {
    tin_tensor *x = operands[i] = tn_onnx_input(c, i);
    if (i < n_carries) continue;
    x = tn_onnx_move_axis(x, tn_onnx_axis(c, list_entry(c, "scan_input_axes", i - n_carries), tin_rank(x)), 0);
    operands[i] = list_entry(c, "scan_input_directions", i - n_carries) ? tin_flip(x, TIN_INTS(0)) : x;
  }
  if (!operands || c->failure != TIN_OK) return false;
  tin_tuple *results = tn_onnx_scan(scan_body, &body, operands, n_carries, operands + n_carries, n_sequences, false);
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
