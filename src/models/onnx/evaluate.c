/* Walks a graph, and has each node's operator build its values. */
#include "models/onnx/operator.h"

#include <inttypes.h>
#include <string.h>

bool tn_onnx_begin_run(tn_onnx_run *run, tin_onnx *model, bool may_read) {
  *run = (tn_onnx_run){model, .may_read = may_read, .is_traced = may_read && tin_is_tracing()};
  run->values = TN_NEW(const tn_onnx_value *, model->slots.count);
  return run->values && memcpy(run->values, model->stored_values, (size_t)model->slots.count * sizeof *run->values);
}

void tn_onnx_end_run(tn_onnx_run *run) {
  tn_free(run->values);
  tn_arena_free(&run->arena);
}

/* Inputs. */

static bool fits(const tin_onnx_port *port, const tin_tensor *x) {
  if (port->rank < 0) return true;
  for (int i = 0; i < port->rank && port->rank == tin_rank(x); i++)
    if (port->shape[i] >= 0 && port->shape[i] != tin_size(x, i)) return false;
  return port->rank == tin_rank(x);
}

static void *refuse_shape(const tin_onnx_port *port, const tin_tensor *x) {
  tn_text text = {0};
  tn_text_add(&text, "(");
  for (int i = 0; i < port->rank; i++) {
    if (port->shape[i] >= 0)
      tn_text_add(&text, "%s%" PRId64, i ? ", " : "", port->shape[i]);
    else
      tn_text_add(&text, "%s%s", i ? ", " : "", *port->axis_names[i] ? port->axis_names[i] : "?");
  }
  tn_text_add(&text, "), not (");
  for (int i = 0; i < tin_rank(x); i++)
    tn_text_add(&text, "%s%s%" PRId64, i ? ", " : "", tin_dim_is_symbolic(tin_size(x, i)) ? "up to " : "",
                tin_dim_hi(tin_size(x, i)));
  if (!text.failed) tn_fail(TIN_ERR_VALUE, "the input %s must have the shape %s)", port->name, text.at);
  tn_text_free(&text);
  return NULL;
}

static tin_tensor *checked_input(const tin_onnx *model, const tin_onnx_port *port, tin_tensor *x) {
  tin_dtype dtype = tin_dtype_of(x);
  if (!x) return tn_failure("onnx"), NULL;
  if (port->dtype != TIN_AUTO && tin_dtype_is_float(dtype) && !tin_dtype_is_float(port->dtype))
    return tn_fail(TIN_ERR_TYPE, "the input %s must hold %s, not %s", port->name, tin_dtype_name(port->dtype),
                   tin_dtype_name(dtype));
  if (!fits(port, x)) return refuse_shape(port, x);
  if (tin_device_of(x)) x = tin_to(x, model->device);
  return port->dtype == TIN_AUTO || port->dtype == dtype ? x : tin_cast_checked(x, port->dtype, "an input");
}

bool tn_onnx_feed(tn_onnx_run *run, const char *const *names, int n_names, tin_tensor *const *inputs, int n_inputs) {
  const tin_onnx *model = run->model;
  if ((n_names && !names) || (n_inputs && !inputs)) return tn_failure("onnx"), false;
  if (n_names && n_names != n_inputs) return tn_fail(TIN_ERR_VALUE, "got %d names for %d inputs", n_names, n_inputs);
  if (!n_names && n_inputs > model->n_required)
    return tn_fail(TIN_ERR_VALUE, "got %d inputs, and the model takes %d", n_inputs, model->n_required);
  for (int i = 0; i < n_inputs; i++) {
    int position = n_names ? tin_onnx_find_input(model, names[i]) : i;
    if (position < 0) return tn_fail(TIN_ERR_VALUE, "the model has no input %s", names[i] ? names[i] : "NULL");
    const tn_onnx_value **value = &run->values[model->input_slots.at[position]];
    if (!(*value = tn_onnx_of_tensor(&run->arena, checked_input(model, &model->inputs.at[position], inputs[i]))))
      return false;
  }
  for (int i = 0; i < model->n_required; i++)
    if (!run->values[model->input_slots.at[i]])
      return tn_fail(TIN_ERR_VALUE, "the input %s is missing", model->inputs.at[i].name);
  return true;
}

/* Nodes. */

static bool build(tn_onnx_call *c) {
  const tn_onnx_operator *op = c->node->op;
  if (c->node->fold && tn_onnx_try_fold(c)) return c->outputs[0];
  if (op->apply) return tn_onnx_give(c, 0, op->apply(c));
  if (op->build) return op->build(c);
  tin_tensor *result = tn_onnx_input(c, 0);
  if (op->unary) return tn_onnx_give(c, 0, op->unary(result));
  for (int i = 1; i < TN_MAX(c->n_inputs, op->most_inputs == 2 ? 2 : 1); i++)
    result = op->binary(result, tn_onnx_input(c, i));
  return tn_onnx_give(c, 0, result);
}

static bool keep_outputs(tn_onnx_call *c) {
  for (int i = 0; i < c->n_outputs; i++) {
    int slot = c->node->outputs.at[i];
    if (slot && !c->outputs[i]) return tn_fail(TIN_ERR_UNSUPPORTED, "output %d is not supported", i);
    if (slot) c->run->values[slot] = c->outputs[i];
  }
  return true;
}

bool tn_onnx_run_node(tn_onnx_run *run, const tn_onnx_node *node) {
  tn_onnx_call c = {run, node, &run->arena, .n_inputs = node->inputs.count, .n_outputs = node->outputs.count};
  c.inputs = TN_ARENA_NEW(&run->arena, const tn_onnx_value *, c.n_inputs + c.n_outputs);
  if (!c.inputs) return false;
  c.outputs = c.inputs + c.n_inputs;
  for (int i = 0; i < c.n_inputs; i++) c.inputs[i] = run->values[node->inputs.at[i]];
  if (build(&c) && c.failure == TIN_OK && keep_outputs(&c)) return true;

  if (c.failure != TIN_OK) tin_fail(c.failure, "%s", c.cause);
  char label[200];
  snprintf(label, sizeof label, "%s%s%s", node->op->name, *node->name ? " " : "", node->name);
  return tn_onnx_explain(label);
}

bool tn_onnx_run_graph(tn_onnx_run *run, const tn_onnx_graph *graph, const tn_onnx_value *const *inputs, int n_inputs) {
  if (n_inputs > graph->inputs.count)
    return tn_fail(TIN_ERR_FORMAT, "its graph takes %d inputs, and is given %d", graph->inputs.count, n_inputs);
  for (int i = 0; i < n_inputs; i++)
    if (inputs[i]) run->values[graph->inputs.at[i]] = inputs[i];
  for (int i = 0; i < graph->nodes.count; i++)
    if (!tn_onnx_run_node(run, graph->nodes.at[i])) return false;
  for (int i = 0; i < graph->outputs.count; i++)
    if (!run->values[graph->outputs.at[i]]) return tn_fail(TIN_ERR_FORMAT, "output %d of its graph has no value", i);
  return true;
}

/* An output that may be a view of a stored tensor is copied, so that a write to it leaves the model alone. */
static tin_tensor *model_output(tn_onnx_run *run, int slot) {
  const tin_onnx *model = run->model;
  tin_tensor *x = tn_onnx_to_tensor(run->values[slot], model->device);
  bool needs_storage = x && !tin_device_of(x);
  for (int i = 0; x && !needs_storage && i < model->file.stored.count; i++) {
    const tin_tensor *stored = model->file.stored.at[i]->value.tensor;
    needs_storage = stored && tin_same_storage(x, stored);
  }
  return needs_storage ? tin_clone(x, model->device) : x;
}

tin_tuple *tn_onnx_model_outputs(tn_onnx_run *run) {
  const tn_onnx_slots *slots = &run->model->graph.outputs;
  tin_tensor **outputs = TN_ARENA_NEW(&run->arena, tin_tensor *, slots->count);
  for (int i = 0; outputs && i < slots->count; i++)
    if (!(outputs[i] = model_output(run, slots->at[i]))) return NULL;
  return outputs ? tin_tuple_of(outputs, slots->count) : NULL;
}

tin_tuple *tin_onnx_apply(tin_onnx *model, const char *const *names, int n_names, tin_tensor *const *inputs,
                          int n_inputs) {
  if (!model) return tn_failure("onnx_apply"), NULL;
  tin_scope scope = tin_scope_begin();
  tn_onnx_run run;
  bool ok = tn_onnx_begin_run(&run, model, true) && tn_onnx_feed(&run, names, n_names, inputs, n_inputs) &&
            tn_onnx_run_graph(&run, &model->graph, NULL, 0);
  tin_tuple *outputs = ok ? tn_onnx_model_outputs(&run) : NULL;
  tn_onnx_end_run(&run);
  return tin_scope_return(scope, outputs ? outputs : tn_onnx_explain("ONNX"));
}
