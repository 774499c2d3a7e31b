/* The gradient of a call: by its own rule if it has one, and otherwise by differentiating its body. */
#include "tensor/build.h"
#include "tensor/order.h"
#include "tinsmith/call.h"
#include "transform/control.h"
#include "transform/gradient.h"

typedef struct request {
  tn_node *call;
  const tn_callee *callee;
  tn_node *const *results, *const *seeds;
  const bool *wanted;
  tn_node **gradients;
} request;

static tn_node *argument_of(const request *r, int slot) { return r->call->src[1 + slot]; }

/* Takes what a rule gave for one argument. */
static bool accept(const request *r, int slot, tin_tensor *gradient) {
  const tn_node *argument = argument_of(r, slot);
  tn_node *node = tn_node_of(gradient);
  if (!node) return false;
  if (node->rank > 0 && !tn_has_shape(node, argument->shape, argument->rank))
    return tn_fail(TIN_ERR_VALUE, "%s: the gradient for argument %d has shape %s, but the argument has shape %s",
                   r->callee->runtime.call.name, slot, tn_shape_of(gradient).text,
                   tn_shape_text(argument->shape, argument->rank).text);
  node = tn_expanded(tn_cast(node, argument->dtype), argument->shape, argument->rank);
  return (r->gradients[slot] = tn_to_pool(tn_ref(node))) != NULL;
}

static bool by_named_rule(const request *r) {
  const tn_callee *callee = r->callee;
  int n_inputs = callee->n_explicit_slots - r->call->src[0]->n_src;
  tn_named_operands call = {callee->runtime.attributes, callee->runtime.n_attributes, n_inputs,
                            callee->n_explicit_slots - n_inputs};
  tin_tensor *seeds[TN_MAX_NAMED_OPERANDS] = {0}, *gradients[TN_MAX_NAMED_OPERANDS] = {0};
  for (int i = 0; i < n_inputs; i++)
    if (!(call.inputs[i] = tn_tensor_new(argument_of(r, i)))) return false;
  for (int i = 0; i < call.n_outputs; i++) {
    if (!(call.outputs[i] = tn_tensor_new(r->results[n_inputs + i]))) return false;
    if (r->seeds[n_inputs + i] && !(seeds[i] = tn_tensor_new(r->seeds[n_inputs + i]))) return false;
  }
  callee->named->gradient(&call, seeds, r->wanted, gradients);
  for (int i = 0; i < n_inputs; i++)
    if (r->wanted[i] && !accept(r, i, gradients[i])) return false;
  return true;
}

/* For a function these are its outputs; a kernel has none, and its results are the arguments that it writes. */
static bool is_result(const tn_callee *callee, int slot) {
  return tn_is_kernel(callee) ? callee->written[slot] : callee->is_output[slot] && slot < callee->n_explicit_slots;
}

static bool is_input(const tn_callee *callee, int slot) {
  return slot < callee->n_explicit_slots && (tn_is_kernel(callee) || !callee->is_output[slot]);
}

static tin_tensor *as_tensor(tn_node *node) {
  return tn_tensor_new(node && node->dtype == TIN_INDEX ? tn_cast(node, TIN_WEAKINT) : node);
}

/* `node`, which has the shape of the base of an argument, in the shape of the argument. */
static tin_tensor *shaped_as_argument(const request *r, int slot, tn_node *node) {
  return tn_tensor_new(tn_reshaped(node, argument_of(r, slot)->shape, argument_of(r, slot)->rank));
}

static bool by_user_rule(const request *r) {
  const tn_callee *callee = r->callee;
  const char *name = callee->runtime.call.name;
  tin_tensor **arguments = TN_SCRATCH(tin_tensor *, 3 * callee->n_arguments);
  if (!arguments) return false;
  int count = 0;
  for (int slot = 0; slot < callee->n_arguments; slot++) {
    tn_node *seed = r->seeds[slot];
    if (is_result(callee, slot))
      arguments[count++] = shaped_as_argument(r, slot, seed ? seed : tn_filled_like(r->results[slot], 0));
  }
  int n_results = count;
  for (int slot = 0; slot < callee->n_arguments; slot++)
    if (is_input(callee, slot)) arguments[count++] = as_tensor(argument_of(r, slot));
  int n_inputs = count - n_results;
  for (int slot = 0; slot < callee->n_arguments; slot++)
    if (is_result(callee, slot)) arguments[count++] = shaped_as_argument(r, slot, r->results[slot]);
  if (!tn_check_tensors(name, arguments, count)) return false;

  const tin_tuple *given = tn_run_function(name, callee->rule->function, callee->rule->context, arguments, count);
  if (!given) return false;
  if (given->count != n_inputs)
    return tn_fail(TIN_ERR_VALUE, "%s: the gradient rule gave %d gradients for %d inputs", name, given->count,
                   n_inputs);
  for (int slot = 0, input = 0; slot < callee->n_arguments; slot++) {
    if (!is_input(callee, slot)) continue;
    if (r->wanted[slot] && !accept(r, slot, given->at[input])) return false;
    input++;
  }
  return true;
}

/* Each argument gets a version of its own, so that two which are equal, or depend on each other, are told apart. */
static bool by_body(const request *r) {
  const tn_callee *callee = r->callee;
  int count = callee->n_arguments, n_targets = 0, n_values = 0;
  tn_node **arguments = TN_SCRATCH(tn_node *, count), **seeds = TN_SCRATCH(tn_node *, count);
  tn_node **targets = TN_SCRATCH(tn_node *, count), **found = TN_SCRATCH(tn_node *, count);
  if (!arguments || !seeds || !targets || !found) return false;
  for (int slot = 0; slot < count; slot++) {
    tn_node *argument = argument_of(r, slot);
    bool is_float = tn_is_inexact(argument->dtype) && !callee->is_output[slot];
    if (!(arguments[slot] = is_float ? tn_version_pending(argument) : argument)) return false;
    if (r->wanted[slot]) targets[n_targets++] = arguments[slot];
    if (callee->written[slot]) seeds[n_values++] = r->seeds[slot];
  }
  tn_node *values = tn_instantiate(r->call, arguments);
  if (!values || !tn_differentiate(values->src, seeds, n_values, targets, n_targets, true, found)) return false;
  for (int slot = 0, target = 0; slot < count; slot++)
    if (r->wanted[slot]) r->gradients[slot] = found[target++];
  return true;
}

static bool is_passed(const request *r, int slot) {
  return !r->callee->is_output[slot] && argument_of(r, slot)->dtype != TIN_INDEX;
}

/* The tin_function of a separate backward call. It gets, slot by slot, each argument and then its seed. */
static tin_tuple *backward_body(void *context, tin_tensor *const *given, int n_given) {
  (void)n_given;
  const request *outer = context;
  int count = outer->callee->n_arguments, n_results = 0;
  tn_entry entry = tn_enter();
  tn_node **nodes = TN_SCRATCH(tn_node *, 3 * count);
  tin_tensor **results = TN_SCRATCH(tin_tensor *, count);
  if (!nodes || !results) return tn_leave_with(entry, NULL);
  tn_node **arguments = nodes, **seeds = nodes + count, **gradients = nodes + 2 * count;
  for (int slot = 0; slot < count; slot++) {
    arguments[slot] = is_passed(outer, slot) ? tn_peek(*given++) : argument_of(outer, slot);
    if (outer->seeds[slot]) seeds[slot] = tn_peek(*given++);
  }
  tn_node *call = tn_call_node(tn_callee_of(outer->call), outer->call->src[0], arguments);
  if (!call || !by_body(&(request){call, outer->callee, NULL, seeds, outer->wanted, gradients}))
    return tn_leave_with(entry, NULL);
  for (int slot = 0; slot < count; slot++)
    if (outer->wanted[slot])
      results[n_results++] = tn_tensor_new(gradients[slot] ? gradients[slot] : tn_filled_like(arguments[slot], 0));
  return tn_leave_with(entry, tin_tuple_of(results, n_results));
}

/* A precompiled call shares nothing with the forward pass, so none of that pass's values is kept for it. */
static bool by_separate_call(request *r) {
  int count = r->callee->n_arguments, n_given = 0;
  tin_tensor **given = TN_SCRATCH(tin_tensor *, 2 * count);
  if (!given) return false;
  for (int slot = 0; slot < count; slot++) {
    if (is_passed(r, slot)) given[n_given++] = tn_tensor_new(argument_of(r, slot));
    if (r->seeds[slot]) given[n_given++] = tn_tensor_new(r->seeds[slot]);
  }
  tin_call_options options = {.name = "backward", .precompile = true, .allow_implicit = true};
  const tin_tuple *gradients = tin_call(backward_body, r, given, n_given, &options);
  for (int slot = 0, next = 0; gradients && slot < count; slot++)
    if (r->wanted[slot] && !accept(r, slot, gradients->at[next++])) return false;
  return gradients != NULL;
}

static bool find_gradients(request *r) {
  const tn_callee *callee = r->callee;
  if (callee->loop) return tn_loop_gradients(r->call, r->results, r->seeds, r->wanted, r->gradients);
  if (callee->rule) return by_user_rule(r);
  if (callee->named && callee->named->gradient) return by_named_rule(r);
  if (tn_is_kernel(callee))
    return tn_fail(TIN_ERR_UNSUPPORTED,
                   "%s: a custom kernel has no gradient unless it is given a rule; or detach its result",
                   callee->runtime.call.name);
  return callee->separate_backward ? by_separate_call(r) : by_body(r);
}

bool tn_call_gradients(tn_node *call, tn_node *const *results, tn_node *const *seeds, const bool *wanted,
                       tn_node **gradients) {
  request r = {call, tn_callee_of(call), results, seeds, wanted, gradients};
  tin_scope scope = tin_scope_begin();
  bool found = find_gradients(&r);
  tin_scope_end(scope);
  return found;
}
