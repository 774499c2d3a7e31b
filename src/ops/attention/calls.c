/* The passes of attention as named calls, and the gradient that ties them together. */
#include "ops/attention/attention.h"

enum { ENOUGH_TILES = 512 }; /* to keep a GPU busy */

static const tn_attention *form_of(const tn_named_operands *call) { return (const tn_attention *)call->attributes; }

/* Between the usual order of axes and that in which a pass writes `role`, either way. */
static tin_tensor *swapped(const tn_attention *a, tn_attention_role role, tin_tensor *x) {
  return tn_has_swapped_axes(a, role) ? tin_transpose(x, TN_HEAD, TN_ROW) : x;
}

static void by_formula(const tn_attention *a, tin_tensor **tensors) {
  if (a->pass == TN_ATTEND) tn_attend_by_formula(a, tensors);
  if (a->pass == TN_ATTEND_BACKWARD) tn_differentiate_by_formula(a, tensors);
  if (a->pass == TN_ATTEND_TERM_GRADIENT) tn_term_gradient_by_formula(a, tensors);
}

static void body(tn_named_operands *call) {
  const tn_attention *a = form_of(call);
  tn_attention_roles roles = tn_roles_of(a);
  tin_tensor *tensors[TN_N_ROLES] = {0};
  for (int i = 0; i < roles.n_inputs; i++) tensors[roles.at[i]] = call->inputs[i];
  if (a->pass == TN_ATTEND_TERM_GRADIENT || !tn_attend_simply(a, tensors)) by_formula(a, tensors);
  for (int i = roles.n_inputs; i < roles.count; i++)
    call->outputs[i - roles.n_inputs] = swapped(a, roles.at[i], tensors[roles.at[i]]);
}

static void gradient(const tn_named_operands *call, tin_tensor *const *output_gradients, const bool *wanted,
                     tin_tensor **input_gradients);

enum { BATCH_AND_HEADS = 1 << TN_BATCH | 1 << TN_HEAD };
static const tn_named_op passes[] = {
    [TN_ATTEND] = {TN_ATTEND_NAME, body, gradient, BATCH_AND_HEADS},
    [TN_ATTEND_BACKWARD] = {TN_ATTEND_BACKWARD_NAME, body, NULL, BATCH_AND_HEADS},
    [TN_ATTEND_TERM_GRADIENT] = {TN_ATTEND_TERM_GRADIENT_NAME, body, NULL, 0},
};

/* No back end takes an empty size. */
static bool can_be_fused(tin_tensor *const *tensors) {
  for (int role = TN_Q; role <= TN_V; role++)
    for (int axis = TN_BATCH; axis <= TN_COLUMN; axis++)
      if (tin_dim_lo(tin_size(tensors[role], axis)) <= 0) return false;
  return true;
}

static void run(const tn_attention *a, tin_tensor **tensors) {
  if (!can_be_fused(tensors)) {
    by_formula(a, tensors);
    return;
  }
  tn_attention_roles roles = tn_roles_of(a);
  tin_tensor *operands[TN_N_ROLES];
  for (int i = 0; i < roles.n_inputs; i++) operands[i] = tensors[roles.at[i]];
  tn_named_call(&passes[a->pass], (const tin_scalar *)a, tn_attention_words(a), operands, roles.n_inputs,
                operands + roles.n_inputs, roles.count - roles.n_inputs);
  for (int i = roles.n_inputs; i < roles.count; i++) tensors[roles.at[i]] = swapped(a, roles.at[i], operands[i]);
}

static bool find_seen_tiles(tn_attention *a, tin_tensor **tensors) {
  if (!can_be_fused(tensors)) return true;
  tn_node *inputs[TN_N_ROLES] = {0};
  for (int role = 0; role < TN_N_ROLES; role++)
    if (tensors[role] && !(inputs[role] = tn_node_of(tensors[role]))) return false;
  return tn_find_seen_tiles(a, inputs) && (!a->has_seen || (tensors[TN_SEEN] = tn_tensor_new(inputs[TN_SEEN])));
}

void tn_attend(tn_attention *a, tin_tensor **tensors) {
  if (find_seen_tiles(a, tensors)) run(a, tensors);
}

tn_node *tn_attention_call(tn_attention *a, tn_node **inputs) {
  tn_attention_roles roles = tn_roles_of(a);
  for (int i = 0; i < roles.n_inputs; i++)
    if (!inputs[roles.at[i]]) return NULL;
  if (!tn_find_seen_tiles(a, inputs)) return NULL;
  roles = tn_roles_of(a);
  tn_node *arguments[TN_N_ROLES];
  for (int i = 0; i < roles.n_inputs; i++) arguments[i] = inputs[roles.at[i]];
  tn_named_operands call = {(const tin_scalar *)a, tn_attention_words(a), roles.n_inputs, roles.count - roles.n_inputs};
  return tn_named_call_node(&passes[TN_ATTEND], &call, arguments);
}

/* A term that the batch shares has its gradient summed in as few parts as make enough tiles. Gives 0 where the
 * parts would be symbolic, which only the formula can do. */
static int count_parts(tin_tensor *const *tensors, const tin_tensor *term) {
  int64_t batch = tin_size(tensors[TN_Q], TN_BATCH), tiles = tin_dim_hi(tin_size(term, TN_HEAD));
  if (tin_dim_is_symbolic(batch)) return tin_size(term, TN_BATCH) == 1;
  if (tin_size(term, TN_BATCH) != 1) return (int)batch;
  for (int role = TN_Q; role <= TN_K; role++)
    tiles *= (tin_dim_hi(tin_size(tensors[role], TN_ROW)) - 1) / TN_SEEN_TILE + 1;
  int64_t parts = TN_MIN(batch, (ENOUGH_TILES - 1) / tiles + 1);
  while (batch % parts != 0) parts--;
  return (int)parts;
}

static tin_tensor *term_gradient(const tn_attention *forward, tin_tensor **tensors, int number) {
  tin_tensor *term = tensors[TN_TERM + number];
  tn_attention a;
  if (!tn_describe_gradient(&a, forward, TN_LEAF_TERM + number, tin_dtype_of(tensors[TN_PEAK]))) return NULL;
  a.pass = TN_ATTEND_TERM_GRADIENT;
  a.parts = can_be_fused(tensors) ? count_parts(tensors, term) : 0;
  a.sums_heads = tin_size(term, TN_HEAD) == 1;
  (a.parts ? run : by_formula)(&a, tensors);
  uint32_t broadcast = 0;
  for (int axis = TN_BATCH; axis <= TN_COLUMN; axis++) broadcast |= (uint32_t)(tin_size(term, axis) == 1) << axis;
  return tin_cast(tn_reduce(tensors[TN_D_TERM], TIN_OP_ADD, broadcast, TIN_KEEP_DIMS), tin_dtype_of(term));
}

/* Sets the gradients of q, k, v and the wanted terms, in that order. `d_log_total` may be NULL. */
static void differentiate(const tn_attention *forward, tin_tensor **tensors, tin_tensor *d_log_total,
                          const bool *wanted, tin_tensor **gradients) {
  tn_attention a;
  if (!tensors[TN_OUT] || !tensors[TN_D_OUT]) return;
  if (!tn_describe_gradient(&a, forward, TN_LEAF_PRODUCT, tin_dtype_of(tensors[TN_PEAK]))) return;
  a.pass = TN_ATTEND_BACKWARD;
  if (!d_log_total)
    run(&a, tensors);
  else if ((tensors[TN_DOT] = tin_sub(tn_output_dot(tensors), d_log_total)))
    by_formula(&a, tensors);
  for (int i = 0; i < 3; i++) gradients[i] = tensors[TN_D_Q + i];
  for (int i = 0; i < forward->n_terms; i++)
    if (wanted[3 + i]) gradients[3 + i] = term_gradient(forward, tensors, i);
}

static void gradient(const tn_named_operands *call, tin_tensor *const *output_gradients, const bool *wanted,
                     tin_tensor **input_gradients) {
  const tn_attention *a = form_of(call);
  tn_attention_roles roles = tn_roles_of(a);
  tin_tensor *tensors[TN_N_ROLES] = {0}, *d_out = output_gradients[0];
  for (int i = 0; i < roles.count; i++)
    tensors[roles.at[i]] =
        i < roles.n_inputs ? call->inputs[i] : swapped(a, roles.at[i], call->outputs[i - roles.n_inputs]);
  tensors[TN_D_OUT] = d_out ? swapped(a, TN_OUT, d_out) : tin_zeros_like(tensors[TN_OUT], TIN_AUTO, NULL);
  differentiate(a, tensors, output_gradients[TN_LOG_TOTAL - TN_OUT], wanted, input_gradients);
}

/* The entries for front ends. */

static bool start(tn_attention *a, tin_tensor **tensors, tin_tensor *const *operands, int n_operands, tin_tensor *score,
                  double scale, double dropout) {
  if (!tn_check_tensors("attention", operands, n_operands) || !tn_check_tensor("attention", score)) return false;
  if (n_operands < 3 + (dropout > 0) || n_operands > 3 + TN_MAX_TERMS)
    return tn_fail(TIN_ERR_VALUE, "attention: %d is no number of operands that it takes", n_operands);
  for (int i = 0; i < n_operands; i++) {
    if (tin_rank(operands[i]) != 4)
      return tn_fail(TIN_ERR_VALUE, "attention: operand %d has shape %s, not 4 axes", i, tn_shape_of(operands[i]).text);
    tensors[i < 3 ? i : TN_TERM + i - 3] = operands[i];
  }
  tn_node *wide_score = tn_cast(tn_node_of(score), tn_wide_dtype(tin_dtype_of(operands[TN_Q])));
  return tn_describe_attention(a, wide_score, scale, n_operands - 3, dropout);
}

tin_tuple *tn_scored_attention(tin_tensor *const *operands, int n_operands, tin_tensor *score, double scale,
                               double dropout, bool masked_is_nan, bool heads_inner) {
  tn_entry entry = tn_enter();
  tn_attention a;
  tin_tensor *tensors[TN_N_ROLES] = {0};
  if (!start(&a, tensors, operands, n_operands, score, scale, dropout)) return tn_leave_with(entry, NULL);
  a.masked_is_nan = masked_is_nan;
  a.heads_inner = heads_inner;
  tn_attend(&a, tensors);
  return tn_leave_with(entry, tin_tuple_of(tensors + TN_OUT, 3));
}

tin_tuple *tn_scored_attention_backward(tin_tensor *const *operands, int n_operands, tin_tensor *score, double scale,
                                        double dropout, bool masked_is_nan, bool heads_inner, tin_tensor *const *saved,
                                        int n_saved, int wanted_terms) {
  if (n_saved < 4 || n_saved > 5) return tn_fail(TIN_ERR_VALUE, "attention: got %d saved tensors, not 4 or 5", n_saved);
  tn_entry entry = tn_enter();
  tn_attention a;
  tin_tensor *tensors[TN_N_ROLES] = {[TN_OUT] = saved[0], saved[1], saved[2], [TN_D_OUT] = saved[3]};
  if (!start(&a, tensors, operands, n_operands, score, scale, dropout)) return tn_leave_with(entry, NULL);
  a.masked_is_nan = masked_is_nan;
  a.heads_inner = heads_inner;
  if (!find_seen_tiles(&a, tensors)) return tn_leave_with(entry, NULL);

  bool wanted[3 + TN_MAX_TERMS];
  tin_tensor *gradients[3 + TN_MAX_TERMS] = {0};
  for (int i = 0; i < TN_COUNT(wanted); i++) wanted[i] = i < 3 || (wanted_terms >> (i - 3) & 1);
  differentiate(&a, tensors, n_saved > 4 ? saved[4] : NULL, wanted, gradients);
  int count = 0;
  for (int i = 0; i < n_operands; i++)
    if (wanted[i]) gradients[count++] = gradients[i];
  return tn_leave_with(entry, tin_tuple_of(gradients, count));
}
