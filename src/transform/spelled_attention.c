/* Finds spelled-out attention from its last sum upward, and builds the named call that computes the same.
 *
 * A reshape keeps the order of elements, so any may stand between the steps, if each step sees (..., queries, keys). */
#include "transform/spelled_attention.h"

#include <limits.h>
#include <math.h>

#include "ops/ops.h"
#include "tensor/build.h"
#include "transform/callee.h"

enum { MIN_LENGTH = 192, MAX_WIDTH = 128, SHARED = INT_MAX };

/* A score this low has no weight beside any that float32 can tell from its neighbours. */
#define HIDING_FILL (-1e8)

static tin_dim from_end(const tn_node *x, int place) { return x->rank >= place ? x->shape[x->rank - place] : 1; }

/* What computes `node`, or NULL if that must stay in the graph. */
static tn_node *opened(const tn_spelled_attention *a, tn_node *node, int n_readers) {
  while (node && a->may_skip(a->context, node, n_readers)) {
    const tn_version *version = tn_version_of(node);
    if (!version) return node;
    node = tn_is_pending(version) && !version->dense && !version->written ? version->expression : NULL;
  }
  return NULL;
}

static tn_node *opened_as(const tn_spelled_attention *a, tn_node *node, tin_op op, int n_readers) {
  node = opened(a, node, n_readers);
  return node && node->op == op ? node : NULL;
}

static tn_node *before_broadcast(const tn_spelled_attention *a, tn_node *node, int n_readers) {
  const tn_node *expand = opened_as(a, node, TIN_OP_EXPAND, n_readers);
  return expand ? expand->src[0] : node;
}

/* The step that computes `node`, past reshapes and the casts between float32 and the dtype of the values. */
static tn_node *step_of(const tn_spelled_attention *a, tn_node *node, int n_readers) {
  for (; (node = opened(a, node, n_readers)); node = node->src[0]) {
    if (node->dtype != TIN_FLOAT32 && node->dtype != a->second_products->dtype) return NULL;
    if (node->op != TIN_OP_RESHAPE && node->op != TIN_OP_CAST) break;
  }
  return node;
}

static bool is_step(const tn_spelled_attention *a, const tn_node *node, tin_op op) {
  return node && node->op == op && from_end(node, 2) == from_end(a->second_products, 3) &&
         from_end(node, 1) == from_end(a->second_products, 1);
}

/* The value of a constant that the call may go without, or NaN. */
static double number_in(const tn_spelled_attention *a, tn_node *node) {
  node = opened(a, before_broadcast(a, node, SHARED), SHARED);
  if (node && node->op == TIN_OP_CAST) node = tn_cast(opened_as(a, node->src[0], TIN_OP_CONST, SHARED), node->dtype);
  return node && node->op == TIN_OP_CONST ? tn_const_value(node).f : NAN;
}

static bool reduces_last_axis(const tn_node *node, tin_op combine) {
  return node && node->op == TIN_OP_REDUCE && node->rank > 0 && node->args[0] == combine &&
         node->args[1] == 1 << (node->rank - 1);
}

/* The products of a matrix product, which are (..., rows, columns, inner). Sets the operand that each side has. */
static tn_node *find_products(const tn_spelled_attention *a, const tn_node *sum, tn_node **rows, tn_node **columns) {
  tn_node *products = reduces_last_axis(sum, TIN_OP_ADD) ? opened_as(a, sum->src[0], TIN_OP_MUL, 1) : NULL;
  if (!products || products->rank < 3 || tn_has_symbolic_size(products)) return NULL;
  for (int i = 0; i < 2; i++) {
    *rows = before_broadcast(a, products->src[i], SHARED);
    *columns = before_broadcast(a, products->src[!i], SHARED);
    if (from_end(*rows, 2) == 1 && from_end(*columns, 3) == 1) return products;
  }
  return NULL;
}

/* Whether `statistic` combines each row of `step`. */
static bool is_row_statistic(const tn_spelled_attention *a, tn_node *statistic, tin_op combine, const tn_node *step) {
  if (!step || from_end(statistic, 1) != 1) return false;
  tn_node *reduce = step_of(a, statistic, 1);
  if (combine == TIN_OP_MAX && reduce && reduce->op == TIN_OP_DETACH) reduce = step_of(a, reduce->src[0], 1);
  return reduces_last_axis(reduce, combine) && from_end(reduce->src[0], 1) == from_end(a->second_products, 1) &&
         step_of(a, reduce->src[0], 2) == step && tn_max_elements(statistic) == tn_max_elements(reduce);
}

/* The step whose softmax `weights` is. */
static tn_node *find_softmax(const tn_spelled_attention *a, tn_node *weights) {
  const tn_node *quotient = step_of(a, weights, 1);
  if (!is_step(a, quotient, TIN_OP_MUL) && !is_step(a, quotient, TIN_OP_DIV)) return NULL;
  tn_node *power = step_of(a, quotient->src[0], 2), *total = before_broadcast(a, quotient->src[1], 1);
  if (quotient->op == TIN_OP_MUL) {
    const tn_node *reciprocal = opened_as(a, total, TIN_OP_DIV, 1);
    if (!reciprocal || number_in(a, reciprocal->src[0]) != 1) return NULL;
    total = reciprocal->src[1];
  }
  if (!is_step(a, power, TIN_OP_EXP) || !is_row_statistic(a, total, TIN_OP_ADD, power)) return NULL;
  const tn_node *shifted = step_of(a, power->src[0], 1);
  if (!is_step(a, shifted, TIN_OP_SUB)) return NULL;
  tn_node *scores = step_of(a, shifted->src[0], 2);
  return is_row_statistic(a, before_broadcast(a, shifted->src[1], 1), TIN_OP_MAX, scores) ? scores : NULL;
}

static bool find_query_and_key(tn_spelled_attention *a, const tn_node *sum) {
  const tn_node *first = a->first_products = find_products(a, sum, &a->operands[TN_QUERY], &a->operands[TN_KEY]);
  const tn_node *second = a->second_products;
  return first && first->dtype == second->dtype && from_end(first, 3) == from_end(second, 3) &&
         from_end(first, 2) == from_end(second, 1);
}

static bool find_scaled_products(tn_spelled_attention *a, const tn_node *scores) {
  a->operands[TN_FACTOR] = NULL;
  if (!is_step(a, scores, TIN_OP_MUL) && !is_step(a, scores, TIN_OP_DIV)) return find_query_and_key(a, scores);
  a->scaling = scores->op;
  for (int i = 0; i <= (scores->op == TIN_OP_MUL); i++) {
    a->operands[TN_FACTOR] = before_broadcast(a, scores->src[!i], SHARED);
    if (tn_max_elements(a->operands[TN_FACTOR]) == 1 && find_query_and_key(a, step_of(a, scores->src[i], 1)))
      return true;
  }
  return false;
}

static bool find_scores(tn_spelled_attention *a, tn_node *scores) {
  bool adds = is_step(a, scores, TIN_OP_ADD);
  if (!adds && !is_step(a, scores, TIN_OP_WHERE)) return find_scaled_products(a, scores);
  a->masked = scores;
  tn_node *const *pair = scores->src + !adds;
  for (int i = 0; i < 2; i++) {
    double fill = adds ? -INFINITY : number_in(a, pair[!i]);
    a->operands[TN_MASK] = before_broadcast(a, adds ? pair[!i] : scores->src[0], SHARED);
    a->mask_hides = i == 1;
    a->fill_finite = isfinite(fill);
    if (fill <= HIDING_FILL && find_scaled_products(a, step_of(a, pair[i], 1))) return true;
  }
  return false;
}

/* The call pays where the scores are much larger than the operands. Its gradient computes them a second time. */
static bool is_worth_fusing(const tn_spelled_attention *a) {
  const tn_node *second = a->second_products;
  int64_t length = TN_MIN(from_end(second, 3), from_end(second, 1));
  int64_t width = TN_MAX(from_end(a->first_products, 1), from_end(second, 2));
  return length >= MIN_LENGTH && width <= MAX_WIDTH && tn_max_elements(a->first_products) > 0 &&
         tn_max_elements(second) > 0;
}

bool tn_find_attention(tn_node *sum, tn_spelled_attention *found) {
  if (sum->op != TIN_OP_REDUCE || !sum->placement || tn_n_parts(sum->placement) > 1 ||
      !tin_dtype_is_float(sum->dtype) || tn_is_weak(sum->dtype) || tn_option(TN_OPTION_NOOPT))
    return false;
  tn_node *weights;
  found->second_products = find_products(found, sum, &weights, &found->operands[TN_VALUE]);
  /* Weights that are broadcast over a batch of values are worth keeping. */
  return found->second_products && tn_max_elements(weights) * from_end(sum, 2) == tn_max_elements(sum->src[0]) &&
         find_scores(found, find_softmax(found, weights)) && is_worth_fusing(found);
}

/* The batch and the heads of the call, which are those that the mask is broadcast to. */
typedef struct stack {
  tin_dim batch, heads;
} stack;

static stack stack_of(const tn_spelled_attention *a) {
  const tn_node *like = a->masked ? a->masked : a->first_products;
  int n_axes = like->rank - (a->masked ? 2 : 3);
  stack size = {1, n_axes > 0 ? like->shape[n_axes - 1] : 1};
  for (int i = 0; i < n_axes - 1; i++) size.batch *= like->shape[i];
  return size;
}

/* An operand of `products` as (batch, heads, rows or columns, inner). It is broadcast along the other of those two,
 * which is `absent` places from the end. */
static tn_node *as_matrices(tn_node *x, const tn_node *products, int absent, stack size) {
  tin_dim shape[TIN_MAX_RANK];
  for (int i = 0; i < products->rank; i++) shape[i] = i == products->rank - absent ? 1 : products->shape[i];
  return tn_reshaped(tn_expanded(x, shape, products->rank),
                     TIN_DIMS(size.batch, size.heads, from_end(products, 5 - absent), from_end(products, 1)));
}

static tn_node *scaled_query(const tn_spelled_attention *a) {
  tn_node *query = a->operands[TN_QUERY], *factor = a->operands[TN_FACTOR];
  if (!factor) return query;
  return tn_cast(tn_binary(a->scaling, tn_cast(query, factor->dtype), tn_reshaped(factor, NULL, 0)), query->dtype);
}

/* As the call takes it: of rank 4, and either true where a key is visible or float32. */
static tn_node *call_mask(const tn_spelled_attention *a, stack size) {
  tn_node *mask = a->operands[TN_MASK];
  tin_dim own[] = {1, from_end(mask, 3), from_end(mask, 2), from_end(mask, 1)}, shape[TIN_MAX_RANK];
  bool has_batch = tn_max_elements(mask) > own[1] * own[2] * own[3];
  if (mask->dtype != TIN_BOOL)
    mask = tn_cast(mask, TIN_FLOAT32);
  else if (a->mask_hides)
    mask = tn_binary(TIN_OP_XOR, mask, tn_const_int(TIN_BOOL, 1));
  if (has_batch) {
    int rank = a->masked->rank;
    for (int i = 0; i < rank; i++) shape[i] = i < rank - 3 ? a->masked->shape[i] : own[4 - rank + i];
    mask = tn_expanded(mask, shape, rank);
    own[0] = size.batch;
  }
  return tn_reshaped(mask, own, TN_COUNT(own));
}

/* The call gives 0 for a query that sees no key. A softmax of equal scores gives the mean value, or NaN if they are
 * -inf. */
static tn_node *with_blind_queries(const tn_spelled_attention *a, tn_node *out, tn_node *value, tn_node *mask) {
  tn_node *sees = tn_reduced(mask, TIN_OP_MAX, 1 << 3), *blind = tn_const_float(value->dtype, NAN);
  if (mask->dtype != TIN_BOOL) sees = tn_binary(TIN_OP_NE, sees, tn_const_float(mask->dtype, -INFINITY));
  if (a->fill_finite) {
    tn_node *total = tn_reduced(tn_cast(value, TIN_FLOAT32), TIN_OP_ADD, 1 << 2);
    blind = tn_cast(tn_binary(TIN_OP_DIV, total, tn_const_int(TIN_FLOAT32, value->shape[2])), value->dtype);
  }
  return out ? tn_where(tn_expanded(sees, out->shape, 4), out, tn_expanded(blind, out->shape, 4)) : NULL;
}

bool tn_fuse_attention(const tn_spelled_attention *found, tn_node **fused) {
  const tn_node *first = found->first_products, *second = found->second_products;
  stack size = stack_of(found);
  tn_node *inputs[TN_MASK + 1] = {0};
  inputs[TN_QUERY] = as_matrices(scaled_query(found), first, 2, size);
  inputs[TN_KEY] = as_matrices(found->operands[TN_KEY], first, 3, size);
  inputs[TN_VALUE] =
      tn_apply(TIN_OP_PERMUTE, as_matrices(found->operands[TN_VALUE], second, 3, size), TIN_INTS(0, 1, 3, 2));
  if (found->masked) inputs[TN_MASK] = call_mask(found, size);
  int n_inputs = TN_MASK + (found->masked != NULL);
  tn_node *call = tn_unscaled_attention_call(inputs, n_inputs);
  *fused = NULL;
  if (!call) return false;
  if (!call->placement || !tn_is_claimed(call)) return true;

  tn_node *out = tn_call_result(call, n_inputs);
  if (found->masked) out = with_blind_queries(found, out, inputs[TN_VALUE], inputs[TN_MASK]);
  tin_dim shape[TIN_MAX_RANK];
  for (int i = 0; i < second->rank; i++) shape[i] = i == second->rank - 1 ? 1 : second->shape[i];
  return (*fused = tn_reshaped(out, shape, second->rank)) != NULL;
}
