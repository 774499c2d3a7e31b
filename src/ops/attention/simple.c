/* The named calls "attention" and "attention_backward" of docs/backends.md. They ask little of a back end: the score is
 * the product, with a causal band or a mask of bools. A back end that leaves the general calls is offered these. */
#include "ops/attention/attention.h"

enum { CAUSAL, SCALE, MASKED, N_ATTRIBUTES };
enum { MASK = TN_V + 1 };

/* Sets the inputs that both calls have, and gives their number; 0 after a failure. */
static int read_call(const tn_named_operands *call, tn_attention *a, tin_tensor **tensors) {
  bool masked = call->attributes[MASKED].i;
  for (int role = TN_Q; role <= TN_V; role++) tensors[role] = call->inputs[role];
  tn_node *score = tn_score_leaf(TN_LEAF_PRODUCT, tn_wide_dtype(tin_dtype_of(tensors[TN_Q])));
  if (score && masked) {
    tensors[TN_TERM] = call->inputs[MASK];
    score = tn_where(tn_score_leaf(TN_LEAF_TERM, TIN_BOOL), score, tn_const_float(score->dtype, -INFINITY));
  }
  if (!tn_describe_attention(a, score, call->attributes[SCALE].f, masked, 0)) return 0;
  if (call->attributes[CAUSAL].i) a->last_diagonal = 0;
  return MASK + masked;
}

static tin_tensor *logsumexp_of(tin_tensor *const *tensors) {
  tin_tensor *masked_rows = tin_eq(tensors[TN_LOG_TOTAL], tin_float(INFINITY));
  return tn_avoiding(masked_rows, tin_add(tensors[TN_PEAK], tensors[TN_LOG_TOTAL]), 0);
}

static void split_logsumexp(tin_tensor **tensors, tin_tensor *logsumexp) {
  tensors[TN_PEAK] = tin_zeros_like(logsumexp, TIN_AUTO, NULL);
  tensors[TN_LOG_TOTAL] = logsumexp;
}

static void forward_body(tn_named_operands *call) {
  tn_attention a;
  tin_tensor *tensors[TN_N_ROLES] = {0};
  if (!read_call(call, &a, tensors)) return;
  tn_attend_by_formula(&a, tensors);
  call->outputs[0] = tensors[TN_OUT];
  call->outputs[1] = logsumexp_of(tensors);
}

static void backward_body(tn_named_operands *call) {
  tn_attention forward, a;
  tin_tensor *tensors[TN_N_ROLES] = {0};
  int count = read_call(call, &forward, tensors);
  if (!count || !tn_describe_gradient(&a, &forward, TN_LEAF_PRODUCT, tin_dtype_of(call->inputs[count + 1]))) return;
  tensors[TN_OUT] = call->inputs[count];
  split_logsumexp(tensors, call->inputs[count + 1]);
  tensors[TN_D_OUT] = call->inputs[count + 2];
  tn_differentiate_by_formula(&a, tensors);
  for (int i = 0; i < 3; i++) call->outputs[i] = tensors[TN_D_Q + i];
}

enum { BATCH_AND_HEADS = 1 << TN_BATCH | 1 << TN_HEAD };
static const tn_named_op forward_op = {"attention", forward_body, NULL, BATCH_AND_HEADS};
static const tn_named_op backward_op = {"attention_backward", backward_body, NULL, BATCH_AND_HEADS};

static bool is_simple(const tn_attention *a) {
  if (a->factor >= 0 || a->masked_is_nan || a->first_diagonal > -TN_NO_DIAGONAL) return false;
  if (a->n_terms == 0)
    return tn_is_leaf(a, a->score, TN_LEAF_PRODUCT) && (a->last_diagonal == 0 || a->last_diagonal == TN_NO_DIAGONAL);
  const tn_score_step *score = &a->steps[a->score];
  if (a->n_terms > 1 || a->last_diagonal < TN_NO_DIAGONAL || score->op != TIN_OP_WHERE) return false;
  return tn_is_leaf(a, score->src[0], TN_LEAF_TERM) && tn_is_leaf(a, score->src[1], TN_LEAF_PRODUCT) &&
         tn_is_hidden(a, score->src[2]);
}

bool tn_attend_simply(const tn_attention *a, tin_tensor **tensors) {
  if (!is_simple(a)) return false;
  tin_scalar attributes[N_ATTRIBUTES] = {
      [CAUSAL].i = a->last_diagonal == 0, [SCALE].f = a->scale, [MASKED].i = a->n_terms};
  tin_tensor *inputs[MASK + 4] = {tensors[TN_Q], tensors[TN_K], tensors[TN_V], tensors[TN_TERM]}, *outputs[2];
  int count = MASK + a->n_terms;
  if (a->pass == TN_ATTEND) {
    tn_named_call(&forward_op, attributes, N_ATTRIBUTES, inputs, count, outputs, 2);
    tensors[TN_OUT] = outputs[0];
    split_logsumexp(tensors, outputs[1]);
    return true;
  }
  inputs[count++] = tensors[TN_OUT];
  inputs[count++] = logsumexp_of(tensors);
  inputs[count++] = tensors[TN_D_OUT];
  tn_named_call(&backward_op, attributes, N_ATTRIBUTES, inputs, count, tensors + TN_D_Q, 3);
  tensors[TN_DOT] = tn_output_dot(tensors);
  return true;
}
