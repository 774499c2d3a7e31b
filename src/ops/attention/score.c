/* The expressions of attention: from nodes to the steps that a call carries, and back. */
#include <stdlib.h>
#include <string.h>

#include "ir/evaluate.h"
#include "ops/attention/attention.h"
#include "tensor/build.h"
#include "tensor/order.h"

static tin_dtype widened(tin_dtype dtype) { return tn_is_narrow_float(dtype) ? TIN_FLOAT32 : tn_strong_dtype(dtype); }

tn_node *tn_score_leaf(int leaf, tin_dtype dtype) { return tn_leaf(TIN_OP_PARAM, leaf, NULL, 0, dtype, NULL); }

static tn_node *with_int(tin_op op, tn_node *x, int64_t value) {
  return x ? tn_binary(op, x, tn_const_int(x->dtype, value)) : NULL;
}

static tn_node *apply(tin_op op, tin_dtype dtype, tn_node *const *src, int n_src) {
  if (op == TIN_OP_CAST) return tn_cast(src[0], dtype);
  if (op == TIN_OP_BITCAST) return tn_bitcast(src[0], dtype);
  return n_src == 1   ? tn_unary(op, src[0])
         : n_src == 2 ? tn_binary(op, src[0], src[1])
                      : tn_where(src[0], src[1], src[2]);
}

/* From any expression to one that a kernel may hold. A narrow float becomes a float32 that is rounded after each op, so
 * that a large mask swallows a product just as it does in the separate ops. Gradients are not rounded. */

typedef struct widening {
  tn_map done, gradients; /* from a node to its wide form; the wide forms that use d_score */
} widening;

static tn_node *source_of(tn_node *node) {
  while (node && (tn_version_of(node) || tn_is_movement(node->op) || node->op == TIN_OP_CONTIGUOUS)) {
    const tn_version *version = tn_version_of(node);
    if (version && tn_is_constant(version)) return tn_const(node->dtype, version->value);
    node = version ? version->expression : node->src[0];
    if (!node) tn_fail(TIN_ERR_VALUE, "attention: the score reads a tensor that is not among its terms");
  }
  return node;
}

static tn_node *wide_op(tin_op op, tin_dtype dtype, tn_node *const *src, int n_src) {
  if (op == TIN_OP_WHERE && src[0]->op == TIN_OP_CONST) return src[0]->args[0] ? src[1] : src[2];
  if (op == TIN_OP_ADD && tn_is_const(src[1], 0)) return src[0];
  if (op == TIN_OP_RELU) return with_int(TIN_OP_MAX, src[0], 0);
  if (op == TIN_OP_SIGMOID)
    return tn_binary(TIN_OP_DIV, tn_const_int(dtype, 1),
                     with_int(TIN_OP_ADD, tn_unary(TIN_OP_EXP, tn_unary(TIN_OP_NEG, src[0])), 1));
  if (dtype == TIN_BOOL && (op == TIN_OP_ADD || op == TIN_OP_MAX)) op = TIN_OP_OR;
  if (dtype == TIN_BOOL && (op == TIN_OP_MUL || op == TIN_OP_MIN)) op = TIN_OP_AND;
  return apply(op, dtype, src, n_src);
}

static tn_node *widen(widening *w, tn_node *node) {
  if (!(node = source_of(node))) return NULL;
  tn_node *wide = tn_map_get(&w->done, node), *src[3] = {0};
  tin_dtype dtype = widened(node->dtype);
  if (wide) return wide;
  if (node->op == TIN_OP_CONST) return tn_cast(node, dtype);
  if (node->op == TIN_OP_PARAM) {
    wide = tn_score_leaf((int)node->args[0], dtype);
    return wide && (node->args[0] != TN_LEAF_D_SCORE || tn_map_set(&w->gradients, wide, wide)) ? wide : NULL;
  }
  if (node->op == TIN_OP_DETACH) return widen(w, node->src[0]);
  bool reads_narrow_bits = node->op == TIN_OP_BITCAST && tin_dtype_size(node->dtype) < 4;
  if (!tn_is_elementwise(node->op) || node->op == TIN_OP_THREEFRY || reads_narrow_bits)
    return tn_fail(TIN_ERR_UNSUPPORTED, "attention: a score cannot use the op %s", tin_op_name(node->op));
  tn_node *first = source_of(node->src[0]);
  if (node->op == TIN_OP_CAST && first && first->op == TIN_OP_CONST) return tn_cast(tn_cast(first, node->dtype), dtype);

  bool is_gradient = false;
  for (int i = 0; i < node->n_src; i++) {
    if (!(src[i] = widen(w, node->src[i]))) return NULL;
    is_gradient |= tn_map_get(&w->gradients, src[i]) != NULL;
  }
  wide = wide_op(node->op, dtype, src, node->n_src);
  if (tn_is_narrow_float(node->dtype) && node->op != TIN_OP_WHERE && !is_gradient)
    wide = tn_cast(tn_cast(wide, node->dtype), dtype);
  return wide && tn_map_set(&w->done, node, wide) && (!is_gradient || tn_map_set(&w->gradients, wide, wide)) ? wide
                                                                                                             : NULL;
}

static bool widen_all(tn_node **roots, int n_roots) {
  widening w = {0};
  bool ok = true;
  for (int i = 0; ok && i < n_roots; i++) ok = (roots[i] = widen(&w, roots[i])) != NULL;
  tn_map_free(&w.done);
  tn_map_free(&w.gradients);
  return ok;
}

/* Sets `numbers` to the steps of the roots. */
static bool write_steps(tn_attention *a, tn_node *const *roots, int n_roots, int32_t *const *numbers) {
  tn_nodes order = {0};
  bool ok = tn_toposort(roots, n_roots, false, &order);
  if (ok && order.count > TN_MAX_SCORE_STEPS)
    ok = tn_fail(TIN_ERR_UNSUPPORTED, "attention: a score has %d steps, over %d", order.count, TN_MAX_SCORE_STEPS);
  for (int i = 0; ok && i < order.count; i++) {
    const tn_node *node = order.at[i];
    a->steps[i] = (tn_score_step){node->op, node->dtype, {-1, -1, -1}, {.i = node->n_src ? 0 : node->args[0]}};
    for (int s = 0; s < node->n_src; s++) a->steps[i].src[s] = (int16_t)node->src[s]->position;
  }
  for (int i = 0; ok && i < n_roots; i++) *numbers[i] = roots[i]->position;
  a->n_steps = order.count;
  tn_free(order.at);
  return ok;
}

/* The band. */

/* Adds `x` times `sign` to a sum of multiples of the query, the key and 1. False if it is no such sum. */
static bool add_linear(const tn_node *x, int64_t sign, int64_t *sum) {
  if (x->dtype != TIN_INT32 && x->dtype != TIN_INT64) return false;
  switch (x->op) {
  case TIN_OP_CONST:
    if (x->args[0] < -TN_NO_DIAGONAL || x->args[0] > TN_NO_DIAGONAL) return false;
    sum[0] += sign * x->args[0];
    return true;
  case TIN_OP_PARAM:
    if (x->args[0] != TN_LEAF_QUERY && x->args[0] != TN_LEAF_KEY) return false;
    sum[x->args[0]] += sign;
    return true;
  case TIN_OP_CAST: return add_linear(x->src[0], sign, sum);
  case TIN_OP_NEG: return add_linear(x->src[0], -sign, sum);
  case TIN_OP_ADD: return add_linear(x->src[0], sign, sum) && add_linear(x->src[1], sign, sum);
  case TIN_OP_SUB: return add_linear(x->src[0], sign, sum) && add_linear(x->src[1], -sign, sum);
  default: return false;
  }
}

/* Narrows the band to where sign * low + gap <= high, if that is a bound on key - query. */
static bool take_bound(tn_attention *a, const tn_node *low, int sign, int gap, const tn_node *high) {
  int64_t sum[TN_LEAF_KEY + 1] = {gap};
  if (!add_linear(low, sign, sum) || !add_linear(high, -1, sum)) return false;
  if (llabs(sum[TN_LEAF_KEY]) != 1 || sum[TN_LEAF_QUERY] != -sum[TN_LEAF_KEY] || llabs(sum[0]) > TN_NO_DIAGONAL)
    return false;
  if (sum[TN_LEAF_KEY] > 0)
    a->last_diagonal = (int32_t)TN_MIN(a->last_diagonal, -sum[0]);
  else
    a->first_diagonal = (int32_t)TN_MAX(a->first_diagonal, sum[0]);
  return true;
}

/* Keys are visible where `condition` is `wanted`. Gives the part of that which the band cannot say. */
static tn_node *take_band(tn_attention *a, tn_node *condition, bool wanted) {
  tn_node *const *src = condition->src;
  tin_op op = condition->op;
  if (op == (wanted ? TIN_OP_AND : TIN_OP_OR)) {
    tn_node *left = take_band(a, src[0], wanted), *right = take_band(a, src[1], wanted);
    return tn_is_const(left, 1) ? right : tn_is_const(right, 1) ? left : tn_binary(TIN_OP_AND, left, right);
  }
  bool compares = op == TIN_OP_XOR || op == TIN_OP_NE || op == TIN_OP_EQ;
  if (compares && src[1]->dtype == TIN_BOOL && src[1]->op == TIN_OP_CONST)
    return take_band(a, src[0], (op == TIN_OP_EQ) == (src[1]->args[0] != 0) ? wanted : !wanted);
  if (op == TIN_OP_LT || op == TIN_OP_LE) {
    const tn_node *low = src[!wanted], *high = src[wanted];
    int gap = (op == TIN_OP_LT) == wanted;
    bool taken = low->op == TIN_OP_ABS
                     ? take_bound(a, low->src[0], 1, gap, high) && take_bound(a, low->src[0], -1, gap, high)
                     : take_bound(a, low, 1, gap, high);
    if (taken) return tn_const_int(TIN_BOOL, 1);
  }
  return wanted ? condition : with_int(TIN_OP_XOR, condition, 1);
}

static bool is_hidden(const tn_node *x) { return x->op == TIN_OP_CONST && tn_const_value(x).f == -INFINITY; }

/* Leaves each `where` that hides keys as where(visible, score, -inf). */
static tn_node *without_band(tn_attention *a, tn_node *score) {
  if (score->op != TIN_OP_WHERE || !(is_hidden(score->src[1]) || is_hidden(score->src[2]))) return score;
  bool shows = is_hidden(score->src[2]);
  tn_node *visible = take_band(a, score->src[0], shows), *inner = without_band(a, score->src[2 - shows]);
  return tn_is_const(visible, 1) ? inner : tn_where(visible, inner, score->src[1 + shows]);
}

/* Dropout. The positions count along two multiples of irrational numbers, which keep nearby pairs far apart. Two rounds
 * of a shift and a multiplication then mix that counter into the high bits. */
static tn_node *dropout_factor(tn_node *seed, double p, tin_dtype dtype) {
  tn_node *query = tn_cast(tn_score_leaf(TN_LEAF_QUERY, TIN_INT32), TIN_UINT32);
  tn_node *key = tn_cast(tn_score_leaf(TN_LEAF_KEY, TIN_INT32), TIN_UINT32);
  tn_node *bits = tn_binary(TIN_OP_ADD, with_int(TIN_OP_MUL, query, 0xc13fa9a9), tn_cast(seed, TIN_UINT32));
  bits = tn_binary(TIN_OP_ADD, bits, with_int(TIN_OP_MUL, key, 0x91e10da5));
  bits = tn_binary(TIN_OP_XOR, bits, with_int(TIN_OP_SHR, bits, 16));
  bits = with_int(TIN_OP_MUL, tn_binary(TIN_OP_XOR, bits, tn_cast(with_int(TIN_OP_SHR, seed, 32), TIN_UINT32)),
                  0x7feb352d);
  bits = with_int(TIN_OP_MUL, tn_binary(TIN_OP_XOR, bits, with_int(TIN_OP_SHR, bits, 15)), 0x846ca68b);
  tn_node *dropped = with_int(TIN_OP_LT, bits, (int64_t)fmin(p * 0x1p32, UINT32_MAX));
  return tn_where(dropped, tn_const_float(dtype, 0), tn_const_float(dtype, p < 1 ? 1 / (1 - p) : 0));
}

bool tn_describe_attention(tn_attention *a, tn_node *score, double scale, int n_terms, double dropout) {
  memset(a, 0, offsetof(tn_attention, steps));
  a->scale = scale;
  a->n_terms = n_terms;
  a->first_diagonal = -TN_NO_DIAGONAL;
  a->last_diagonal = TN_NO_DIAGONAL;
  a->factor = a->gradient = -1;
  if (!widen_all(&score, 1)) return false;
  tn_node *roots[2] = {without_band(a, score)};
  if (dropout > 0)
    roots[1] = dropout_factor(tn_score_leaf(TN_LEAF_TERM + n_terms - 1, TIN_INT64), dropout, score->dtype);
  if (!roots[0] || (dropout > 0 && !roots[1])) return false;
  return write_steps(a, roots, 1 + (dropout > 0), (int32_t *[]){&a->score, &a->factor});
}

/* From steps to nodes. */

static bool broadcast(tn_node **src, int n_src) {
  tin_dim shape[TIN_MAX_RANK];
  int rank = 0;
  for (int i = 0; i < n_src; i++) {
    if (!src[i]) return false;
    for (int axis = 0; axis < src[i]->rank; axis++)
      if (axis >= rank || shape[axis] == 1) shape[axis] = src[i]->shape[axis];
    rank = TN_MAX(rank, src[i]->rank);
  }
  for (int i = 0; i < n_src; i++)
    if (src[i]->rank > 0) src[i] = tn_expanded(src[i], shape, rank);
  return true;
}

/* `built` has room for each step. */
static tn_node *build(const tn_attention *a, int number, tn_node *const *leaves, tn_node **built) {
  if (!built) return NULL;
  if (built[number]) return built[number];
  const tn_score_step *step = &a->steps[number];
  if (step->op == TIN_OP_CONST) return tn_const(step->dtype, step->value);
  if (step->op == TIN_OP_PARAM) {
    tn_node *leaf = leaves ? leaves[step->value.i] : NULL;
    return leaf ? tn_cast(leaf, step->dtype) : tn_score_leaf((int)step->value.i, step->dtype);
  }
  tn_node *src[3] = {0};
  int n_src = 0;
  for (; n_src < 3 && step->src[n_src] >= 0; n_src++) src[n_src] = build(a, step->src[n_src], leaves, built);
  return built[number] = broadcast(src, n_src) ? apply(step->op, step->dtype, src, n_src) : NULL;
}

tn_node *tn_evaluate_score(const tn_attention *a, int step, tn_node *const *leaves) {
  return build(a, step, leaves, TN_SCRATCH(tn_node *, a->n_steps));
}

bool tn_set_positions(tn_node **leaves, tin_dim queries, tin_dim keys, int rank) {
  tin_dim shape[TIN_MAX_RANK] = {0};
  for (int leaf = TN_LEAF_QUERY; leaf <= TN_LEAF_KEY; leaf++) {
    int axis = leaf == TN_LEAF_QUERY ? rank - 2 : rank - 1;
    for (int i = 0; i < rank; i++) shape[i] = i != axis ? 1 : leaf == TN_LEAF_QUERY ? queries : keys;
    if (!(leaves[leaf] = tn_iota_along(shape, rank, axis, TIN_INT32))) return false;
  }
  return true;
}

bool tn_describe_gradient(tn_attention *a, const tn_attention *forward, int leaf, tin_dtype wide) {
  memcpy(a, forward, offsetof(tn_attention, steps));
  tin_dtype dtype = wide;
  for (int i = 0; i < forward->n_steps; i++)
    if (tn_is_leaf(forward, i, leaf)) dtype = forward->steps[i].dtype;
  tin_tensor *target = tn_tensor_new(tn_score_leaf(leaf, dtype)), *gradient;
  tin_tensor *d_score = tn_tensor_new(tn_score_leaf(TN_LEAF_D_SCORE, wide));
  tn_node *leaves[TN_N_LEAVES] = {0};
  if (!d_score || !(leaves[leaf] = tn_node_of(target))) return false;
  tin_tensor *score = tn_tensor_new(tn_evaluate_score(forward, forward->score, leaves));
  if (tin_gradient(score, d_score, &target, 1, &gradient) != TIN_OK) return false;

  tn_node *roots[3] = {tn_evaluate_score(forward, forward->score, NULL), tn_cast(tn_node_of(gradient), wide)};
  int n_roots = 2;
  if (forward->factor >= 0) roots[n_roots++] = tn_evaluate_score(forward, forward->factor, NULL);
  return widen_all(roots, n_roots) &&
         write_steps(a, roots, n_roots, (int32_t *[]){&a->score, &a->gradient, &a->factor});
}
