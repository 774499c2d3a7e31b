/* Named calls. The body for some attributes and input shapes is built once, and then found by their digest. */
#include "tensor/build.h"
#include "transform/callee.h"
#include "transform/enclose.h"

#include <string.h>

static tn_digest signature(const tn_named_op *op, const tn_named_operands *call, tn_node *const *inputs) {
  tn_digest key = {0};
  tn_digest_int(&key, (uintptr_t)op);
  tn_digest_int(&key, (uint64_t)call->n_outputs << 32 | (uint64_t)call->n_inputs << 16 | tn_default_float() << 8 |
                          tn_default_int());
  tn_digest_bytes(&key, call->attributes, (size_t)call->n_attributes * sizeof(tin_scalar));
  for (int i = 0; i < call->n_inputs; i++) {
    tn_digest_int(&key, inputs[i]->dtype);
    tn_digest_int(&key, (uintptr_t)inputs[i]->placement);
    tn_digest_bytes(&key, inputs[i]->shape, (size_t)inputs[i]->rank * sizeof(tin_dim));
  }
  return key;
}

static tn_callee *make_callee(const tn_named_op *op, const tn_named_operands *call, tn_node *body, int n_arguments) {
  tn_callee *callee = tn_callee_new(TN_CALL_NAMED, op->name, n_arguments);
  tin_scalar *attributes = callee ? TN_ARENA_NEW(&callee->arena, tin_scalar, call->n_attributes) : NULL;
  if (!attributes) return NULL;
  for (int i = 0; i < call->n_attributes; i++) attributes[i] = call->attributes[i];
  callee->runtime.attributes = attributes;
  callee->runtime.n_attributes = call->n_attributes;
  callee->named = op;
  callee->n_explicit_slots = call->n_inputs + call->n_outputs;
  for (int i = call->n_inputs; i < callee->n_explicit_slots; i++) callee->written[i] = callee->is_output[i] = true;
  return tn_callee_seal(callee, body) ? callee : NULL;
}

/* A call of the op on parameters, from which calls on tensors take their callee, their body and their outputs.
 * After those come the variables of its sizes. */
static tn_node *make_template(tn_enclosure *enclosure, const tn_named_op *op, tn_named_operands call,
                              tn_node *const *inputs) {
  tn_node *values[TN_MAX_NAMED_OPERANDS];
  for (int i = 0; i < call.n_inputs; i++) {
    tn_node *parameter =
        tn_leaf(TIN_OP_PARAM, i, inputs[i]->shape, inputs[i]->rank, inputs[i]->dtype, inputs[i]->placement);
    call.inputs[i] = tn_tensor_new(parameter);
    if (!call.inputs[i] || !tn_enclosure_add(enclosure, parameter, parameter)) return NULL;
  }
  op->body(&call);
  for (int i = 0; i < call.n_outputs; i++) {
    const tn_node *x = values[i] = tn_node_of(call.outputs[i]);
    tn_node *output = x ? tn_output_placeholder(call.n_inputs + i, x->shape, x->rank, x->dtype, x->placement) : NULL;
    if (!output || !tn_enclosure_add(enclosure, output, NULL)) return NULL;
  }
  if (!tn_enclose(enclosure, values, call.n_outputs)) return NULL;
  const tn_nodes *arguments = &enclosure->arguments;
  for (int slot = call.n_inputs + call.n_outputs; slot < arguments->count; slot++)
    if (arguments->at[slot]->dtype != TIN_INDEX)
      return tn_fail(TIN_ERR_STATE, "%s: the body uses a tensor that is not one of its inputs", op->name);
  tn_node *body = tn_sink(values, call.n_outputs);
  return tn_call_node(make_callee(op, &call, body, arguments->count), body, arguments->at);
}

static tn_node *find_template(const tn_named_op *op, const tn_named_operands *call, tn_node *const *inputs) {
  tn_digest key = signature(op, call, inputs);
  tn_node *template = tn_recall_call(key);
  if (template) return template;

  tn_enclosure enclosure = {.is_inside = tn_made_since, .start = tn_next_serial()};
  tin_scope scope = tin_scope_begin();
  const char *origin = tn_use_origin(NULL); /* each call gives the body its own */
  tn_thread_option no_grad = tn_suspend_no_grad();
  template = make_template(&enclosure, op, *call, inputs);
  tn_resume_no_grad(no_grad);
  tn_use_origin(origin);
  tin_scope_end(scope);
  tn_enclosure_free(&enclosure);
  if (template) tn_remember_call(key, template);
  return template;
}

tn_node *tn_named_call_node(const tn_named_op *op, const tn_named_operands *call, tn_node *const *inputs) {
  for (int slot = 0; slot < call->n_inputs; slot++)
    if (!inputs[slot]) return NULL;
  tn_node *template = find_template(op, call, inputs);
  tn_node **arguments = template ? TN_SCRATCH(tn_node *, template->n_src - 1) : NULL;
  if (!arguments) return NULL;
  for (int slot = 0; slot < template->n_src - 1; slot++)
    arguments[slot] = slot < call->n_inputs ? inputs[slot] : template->src[1 + slot];
  return tn_call_node(tn_callee_of(template), template->src[0], arguments);
}

static bool make_outputs(const tn_named_op *op, tn_named_operands *call) {
  tn_node *arguments[TN_MAX_NAMED_OPERANDS];
  for (int i = 0; i < call->n_inputs; i++)
    if (!(arguments[i] = tn_cast(tn_node_of(call->inputs[i]), tn_strong_dtype(call->inputs[i]->dtype)))) return false;
  tn_node *node = tn_named_call_node(op, call, arguments);
  for (int i = 0; i < call->n_outputs; i++)
    if (!(call->outputs[i] = tn_tensor_new(tn_call_result(node, call->n_inputs + i)))) return false;
  return true;
}

tin_status tn_named_call(const tn_named_op *op, const tin_scalar *attributes, int n_attributes,
                         tin_tensor *const *inputs, int n_inputs, tin_tensor **outputs, int n_outputs) {
  tn_named_operands call = {attributes, n_attributes, n_inputs, n_outputs};
  bool ok = tn_check_tensors(op->name, inputs, n_inputs) && tn_check_devices(op->name, inputs, n_inputs);
  if (n_inputs + n_outputs > TN_MAX_NAMED_OPERANDS) ok = tn_fail(TIN_ERR_VALUE, "%s: too many operands", op->name);
  for (int i = 0; ok && i < n_inputs; i++) call.inputs[i] = inputs[i];

  tn_entry entry = tn_enter();
  ok = ok && make_outputs(op, &call);
  tn_leave(entry);
  for (int i = 0; i < n_outputs; i++) outputs[i] = ok ? call.outputs[i] : NULL;
  return ok ? TIN_OK : tn_failure(op->name);
}

/* A call that is split is offered to each device, with the shapes of one part. Which scalars symbolic sizes will be is
 * not known yet. */
bool tn_is_claimed(const tn_node *call) {
  const tn_placement *placement = call->placement;
  const tn_callee *callee = tn_callee_of(call);
  tin_operand operands[TN_MAX_NAMED_OPERANDS];
  tin_operand_scalars at_launch[TN_MAX_NAMED_OPERANDS];
  memset(at_launch, -1, sizeof at_launch);
  bool is_symbolic = false;
  for (int i = 0; i < callee->n_explicit_slots; i++) {
    const tn_node *argument = call->src[1 + i];
    operands[i] = (tin_operand){.dtype = argument->dtype, .rank = argument->rank, .written = callee->written[i]};
    int64_t stride = 1;
    for (int axis = argument->rank - 1; axis >= 0; stride *= operands[i].shape[axis--]) {
      bool is_split = axis == placement->axis && argument->shape[axis] > 1;
      operands[i].shape[axis] = tn_dim_hi(argument->shape[axis]) / (is_split ? tn_n_parts(placement) : 1);
      operands[i].strides[axis] = stride;
      if (tn_dim_is_symbolic(argument->shape[axis])) at_launch[i].shape[axis] = 0;
    }
    is_symbolic |= tn_has_symbolic_size(argument);
  }
  if (is_symbolic && tn_n_parts(placement) > 1) return false;
  tin_call_site site = {.name = callee->runtime.call.name,
                        .n_attributes = callee->runtime.n_attributes,
                        .attributes = callee->runtime.attributes,
                        .n_operands = callee->n_explicit_slots,
                        .operands = operands,
                        .n_scalars = is_symbolic,
                        .at_launch = is_symbolic ? at_launch : NULL};
  for (int i = 0; i < placement->n_devices; i++)
    if (!tn_device_claims(placement->devices[i], &site)) return false;
  return true;
}
