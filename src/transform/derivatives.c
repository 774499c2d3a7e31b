/* Derivatives of functions.
 *
 * Forward mode needs no rules of its own. A gradient is linear in its seed, so differentiating it with respect to the
 * seed transposes it, and the transpose of reverse mode is forward mode. The seed's values never enter the result. */
#include "tensor/build.h"
#include "tensor/order.h"
#include "tensor/storage.h"
#include "tinsmith/transforms.h"
#include "transform/gradient.h"

typedef struct evaluation {
  const tin_tuple *results;
  tn_node **inputs;    /* as the function got them */
  tin_tensor **answer; /* the results, with room for as many again or one for each argument */
} evaluation;

/* Each argument gets a version of its own, so that only its use as that argument counts. */
static bool evaluate(const char *op, tin_function function, void *context, tin_tensor *const *arguments, int count,
                     evaluation *out) {
  if (!function) return tn_fail(TIN_ERR_VALUE, "%s: the function is NULL", op);
  if (!tn_check_tensors(op, arguments, count)) return false;
  tin_tensor **own = TN_SCRATCH(tin_tensor *, count);
  if (!own || !(out->inputs = TN_SCRATCH(tn_node *, count))) return false;
  for (int i = 0; i < count; i++) {
    own[i] = tn_is_inexact(arguments[i]->dtype) ? tn_tensor_new(tn_node_of(arguments[i])) : arguments[i];
    if (!(out->inputs[i] = tn_to_pool(tn_ref(tn_node_of(own[i]))))) return false;
  }
  if (!(out->results = tn_run_transformed(op, function, context, own, count))) return false;
  out->answer = TN_SCRATCH(tin_tensor *, 2 * out->results->count + count);
  for (int i = 0; out->answer && i < out->results->count; i++) out->answer[i] = out->results->at[i];
  return out->answer != NULL;
}

/* As in torch.func, NO_GRAD around a transform does not reach into it, and only detaches what it gives. */
static tin_tuple *resume_no_grad(tn_thread_option no_grad, tin_tuple *results) {
  tn_resume_no_grad(no_grad);
  if (!results || !tn_is_no_grad()) return results;
  tin_tensor **detached = TN_SCRATCH(tin_tensor *, results->count);
  for (int i = 0; detached && i < results->count; i++) detached[i] = tin_detach(results->at[i]);
  return detached ? tin_tuple_of(detached, results->count) : NULL;
}

static tin_tuple *value_and_grad(tin_function function, void *context, tin_tensor *const *arguments, int count) {
  evaluation run;
  if (!evaluate("grad", function, context, arguments, count, &run)) return NULL;
  tin_tensor *y = run.results->count > 0 ? run.results->at[0] : NULL;
  if (!y || y->rank > 0 || !tin_dtype_is_float(y->dtype))
    return tn_fail(TIN_ERR_VALUE, "grad: the first result must be a float scalar, not %s of shape %s",
                   tin_dtype_name(tin_dtype_of(y)), tn_shape_of(y).text);
  tn_node *output = tn_node_of(y), *seed = tn_const_float(y->dtype, 1), **gradients = TN_SCRATCH(tn_node *, count);
  if (!seed || !gradients || !tn_differentiate(&output, &seed, 1, run.inputs, count, true, gradients)) return NULL;
  for (int i = 0; i < count; i++) run.answer[run.results->count + i] = tn_gradient_tensor(run.inputs[i], gradients[i]);
  return tin_tuple_of(run.answer, run.results->count + count);
}

tin_tuple *tin_value_and_grad(tin_function function, void *context, tin_tensor *const *arguments, int n_arguments) {
  tn_entry entry = tn_enter();
  tin_scope scope = tin_scope_begin();
  tn_thread_option no_grad = tn_suspend_no_grad();
  tin_tuple *results = value_and_grad(function, context, arguments, n_arguments);
  return tn_leave_with(entry, tin_scope_return(scope, resume_no_grad(no_grad, results)));
}

static tn_node *checked_tangent(tin_tensor *tangent, const tn_node *input, int position) {
  if (!tn_is_inexact(input->dtype))
    return tn_fail(TIN_ERR_TYPE, "jvp: argument %d is %s, so it has no tangent", position,
                   tin_dtype_name(input->dtype));
  tn_node *node = tn_cast(tn_node_of(tangent), input->dtype);
  if (!node || tn_has_shape(node, input->shape, input->rank)) return tn_to_pool(tn_ref(node));
  return tn_fail(TIN_ERR_VALUE, "jvp: argument %d has shape %s, but its tangent has shape %s", position,
                 tn_shape_text(input->shape, input->rank).text, tn_shape_of(tangent).text);
}

/* Sets changes[i] for outputs[i]. The first `count` entries of `inputs` move along `tangents`. */
static bool push_forward(tn_node **outputs, int n_outputs, tn_node **inputs, tn_node **tangents, int count,
                         tn_node **changes) {
  tn_node **seeds = TN_SCRATCH(tn_node *, n_outputs), **gradients = TN_SCRATCH(tn_node *, count);
  if (!seeds || !gradients) return false;
  for (int i = 0; i < n_outputs; i++)
    if (!outputs[i] || !(seeds[i] = tn_version_pending(tn_filled_like(outputs[i], 0)))) return false;
  if (!tn_differentiate(outputs, seeds, n_outputs, inputs, count, true, gradients)) return false;
  int n_gradients = 0;
  for (int i = 0; i < count; i++) {
    if (!gradients[i]) continue;
    tangents[n_gradients] = tangents[i];
    gradients[n_gradients++] = gradients[i];
  }
  return tn_differentiate(gradients, tangents, n_gradients, seeds, n_outputs, true, changes);
}

static tin_tuple *jvp(tin_function function, void *context, tin_tensor *const *arguments, tin_tensor *const *tangents,
                      int count) {
  evaluation run;
  if (!tn_check_list("jvp", tangents, count) || !evaluate("jvp", function, context, arguments, count, &run))
    return NULL;
  int n_outputs = run.results->count, n_moving = 0;
  tn_node **outputs = TN_SCRATCH(tn_node *, n_outputs), **changes = TN_SCRATCH(tn_node *, n_outputs);
  tn_node **directions = TN_SCRATCH(tn_node *, count);
  if (!outputs || !changes || !directions) return NULL;
  for (int i = 0; i < count; i++) {
    if (!tangents[i]) continue;
    if (!(directions[n_moving] = checked_tangent(tangents[i], run.inputs[i], i))) return NULL;
    run.inputs[n_moving++] = run.inputs[i];
  }
  for (int i = 0; i < n_outputs; i++) outputs[i] = tn_to_pool(tn_ref(tn_node_of(run.results->at[i])));
  if (!push_forward(outputs, n_outputs, run.inputs, directions, n_moving, changes)) return NULL;
  for (int i = 0; i < n_outputs; i++) run.answer[n_outputs + i] = tn_gradient_tensor(outputs[i], changes[i]);
  return tin_tuple_of(run.answer, 2 * n_outputs);
}

tin_tuple *tin_jvp(tin_function function, void *context, tin_tensor *const *arguments, tin_tensor *const *tangents,
                   int n_arguments) {
  tn_entry entry = tn_enter();
  tin_scope scope = tin_scope_begin();
  tn_thread_option no_grad = tn_suspend_no_grad();
  tin_tuple *results = jvp(function, context, arguments, tangents, n_arguments);
  return tn_leave_with(entry, tin_scope_return(scope, resume_no_grad(no_grad, results)));
}
