/* Finds spelled-out attention from its last sum upward, and builds the named call that computes the same.
 *
 * A reshape keeps the order of elements, so any may stand between the steps, if each step sees (..., queries, keys). */
#include "transform/spelled_attention.h"

#include <limits.h>
#include <math.h>

#include "ir/evaluate.h"
#include "ops/attention/attention.h"
#include "tensor/build.h"
#include "transform/callee.h"

enum { MIN_LENGTH = 192, MAX_WIDTH = 128, SHARED = INT_MAX };

static tin_dim from_end(const tn_node *x, int place) { return x->rank >= place ? x->shape[x->rank - place] : 1; }
static tin_dim count_of(const tn_node *x) { return tn_dim_product(x->shape, x->rank); }

/* What computes `node`, or NULL if that must stay in the graph. */
static tn_node *opened(const tn_spelled_attention *a, tn_node *node, int n_readers) {
  while (node && a->may_skip(a->context, node, n_readers)) {
    const tn_version *version = tn_version_of(node);
    if (!version) return node;
    node = tn_is_pending(version) && !version->is_contiguous && !tn_is_write(version) ? version->expression : NULL;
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
  if (!products || products->rank < 3) return NULL;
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
         step_of(a, reduce->src[0], 2) == step && count_of(statistic) == count_of(reduce);
}

/* The node whose softmax `weights` is. Sets `*scores` to its step. */
static tn_node *find_softmax(const tn_spelled_attention *a, tn_node *weights, tn_node **scores) {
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
  *scores = step_of(a, shifted->src[0], 2);
  return is_row_statistic(a, before_broadcast(a, shifted->src[1], 1), TIN_OP_MAX, *scores) ? shifted->src[0] : NULL;
}

static bool find_query_and_key(tn_spelled_attention *a, const tn_node *sum) {
  const tn_node *first = a->first_products = find_products(a, sum, &a->operands[TN_Q], &a->operands[TN_K]);
  const tn_node *second = a->second_products;
  return first && first->dtype == second->dtype && from_end(first, 3) == from_end(second, 3) &&
         from_end(first, 2) == from_end(second, 1);
}

/* Adds `node` to the chain. Its other operands become terms, but for the constant that a `where` fills in. */
static bool add_link(tn_spelled_attention *a, const tn_node *node, int main) {
  if (a->n_links == TN_MAX_LINKS) return false;
  tn_chain_link *link = &a->links[a->n_links++];
  *link = (tn_chain_link){node, main, node->op == TIN_OP_WHERE ? number_in(a, node->src[3 - main]) : NAN};
  for (int i = 0; i < node->n_src; i++) {
    if (i == main || (i > 0 && !isnan(link->fill))) continue;
    if (a->n_terms == TN_MAX_TERMS || tn_is_weak(node->src[i]->dtype)) return false;
    a->users[a->n_terms] = node;
    a->operands[TN_SPELLED_TERM + a->n_terms++] = before_broadcast(a, node->src[i], SHARED);
  }
  return true;
}

/* Whether a chain leads from the first product to `node`. The softmax reads what lies above `scores` twice, and that is
 * NULL below it. */
static bool find_chain(tn_spelled_attention *a, tn_node *node, const tn_node *scores, int length) {
  node = opened(a, node, scores ? 2 : 1);
  if (!node || !tn_is_float(node->dtype) || node->dtype == TIN_FLOAT64 || length > TN_MAX_LINKS) return false;
  if (node == scores) scores = NULL;
  if (node->op == TIN_OP_RESHAPE) return find_chain(a, node->src[0], scores, length);
  if (node->op == TIN_OP_REDUCE) {
    a->n_terms = a->n_links = 0;
    return find_query_and_key(a, node);
  }
  if (!tn_is_elementwise(node->op) || node->op == TIN_OP_BITCAST) return false;
  if (node->op != TIN_OP_CAST && !is_step(a, node, node->op)) return false;
  for (int main = 0; main < node->n_src; main++)
    if (find_chain(a, node->src[main], scores, length + 1)) return add_link(a, node, main);
  return false;
}

/* A chain that only scales the products is done to the query, and its roundings are left out. */
static bool find_scores(tn_spelled_attention *a, tn_node *weights) {
  tn_node *scores = NULL, *rounded = find_softmax(a, weights, &scores);
  if (!rounded || !find_chain(a, rounded, scores, 0)) return false;
  for (int i = a->n_terms; i < TN_MAX_TERMS; i++) a->operands[TN_SPELLED_TERM + i] = NULL;
  const tn_chain_link *last = NULL;
  int n_ops = 0;
  for (int i = 0; i < a->n_links; i++)
    if (a->links[i].node->op != TIN_OP_CAST) last = &a->links[i], n_ops++;
  bool scales = n_ops == 1 && (last->node->op == TIN_OP_MUL || (last->node->op == TIN_OP_DIV && last->main == 0));
  if (scales && tn_max_elements(a->operands[TN_SPELLED_TERM]) == 1) a->scaling = last->node->op;
  if (a->scaling || n_ops == 0) a->n_links = 0;
  return true;
}

static bool may_be_empty(const tn_node *x) {
  for (int i = 0; i < x->rank; i++)
    if (tn_dim_lo(x->shape[i]) < 1) return true;
  return false;
}

/* The call pays where the scores are much larger than the operands. Its gradient computes them a second time. */
static bool is_worth_fusing(const tn_spelled_attention *a) {
  const tn_node *second = a->second_products;
  int64_t length = TN_MIN(tn_dim_hi(from_end(second, 3)), tn_dim_hi(from_end(second, 1)));
  int64_t width = TN_MAX(tn_dim_hi(from_end(a->first_products, 1)), tn_dim_hi(from_end(second, 2)));
  return length >= MIN_LENGTH && width <= MAX_WIDTH && !may_be_empty(a->first_products) && !may_be_empty(second);
}

bool tn_find_attention(tn_node *sum, tn_spelled_attention *found) {
  if (sum->op != TIN_OP_REDUCE || !sum->placement || tn_n_parts(sum->placement) > 1 ||
      !tin_dtype_is_float(sum->dtype) || tn_is_weak(sum->dtype) || tn_option(TN_OPTION_NOOPT))
    return false;
  tn_node *weights;
  found->second_products = find_products(found, sum, &weights, &found->operands[TN_V]);
  /* Weights that are broadcast over a batch of values are worth keeping. */
  return found->second_products && tn_dim_mul(count_of(weights), from_end(sum, 2)) == count_of(sum->src[0]) &&
         find_scores(found, weights) && is_worth_fusing(found);
}

/* The batch and the heads of the call, which are those that its largest term is broadcast to. */
typedef struct stack {
  tin_dim batch, heads;
} stack;

static stack stack_of(const tn_spelled_attention *a) {
  const tn_node *like = a->first_products;
  int n_axes = like->rank - 3;
  for (int64_t i = 0, most = 1; i < a->n_terms; i++) {
    if (tn_max_elements(a->operands[TN_SPELLED_TERM + i]) <= most) continue;
    most = tn_max_elements(a->operands[TN_SPELLED_TERM + i]);
    like = a->users[i];
    n_axes = like->rank - 2;
  }
  stack size = {1, n_axes > 0 ? like->shape[n_axes - 1] : 1};
  for (int i = 0; i < n_axes - 1; i++) size.batch = tn_dim_mul(size.batch, like->shape[i]);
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
  tn_node *query = a->operands[TN_Q], *factor = a->operands[TN_SPELLED_TERM];
  if (!a->scaling) return query;
  return tn_cast(tn_binary(a->scaling, tn_cast(query, factor->dtype), tn_reshaped(factor, NULL, 0)), query->dtype);
}

/* A term of `user` with the four axes of the call, and broadcast along as many of them as it can stay. */
static tn_node *as_term(tn_node *term, const tn_node *user, stack size) {
  tin_dim own[] = {1, from_end(term, 3), from_end(term, 2), from_end(term, 1)}, shape[TIN_MAX_RANK];
  int n_kept = from_end(user, 3) == size.heads ? 3 : 2, rank = user->rank;
  if (count_of(term) != tn_dim_product(own + 4 - n_kept, n_kept)) {
    for (int i = 0; i < rank; i++) shape[i] = i < rank - n_kept ? user->shape[i] : own[4 - rank + i];
    term = tn_expanded(term, shape, rank);
    own[TN_BATCH] = size.batch;
    if (n_kept == 2) own[TN_HEAD] = size.heads;
  }
  return tn_reshaped(term, own, TN_COUNT(own));
}

static tn_node *score_of(const tn_spelled_attention *a) {
  tn_node *score = tn_score_leaf(TN_LEAF_PRODUCT, TIN_FLOAT32);
  for (int i = 0, term = 0; i < a->n_links; i++) {
    const tn_chain_link *link = &a->links[i];
    tn_node *src[3];
    for (int s = 0; s < link->node->n_src; s++) {
      tin_dtype dtype = link->node->src[s]->dtype;
      if (s == link->main)
        src[s] = tn_cast(score, dtype);
      else
        src[s] = s > 0 && !isnan(link->fill) ? tn_const_float(dtype, link->fill)
                                             : tn_score_leaf(TN_LEAF_TERM + term++, dtype);
    }
    score = tn_node_make(&(tn_node_spec){link->node->op, link->node->dtype, .n_src = link->node->n_src, .src = src});
  }
  return tn_cast(score, TIN_FLOAT32);
}

bool tn_fuse_attention(const tn_spelled_attention *found, tn_node **fused) {
  const tn_node *first = found->first_products, *second = found->second_products;
  stack size = stack_of(found);
  tn_node *inputs[TN_N_ROLES] = {0};
  inputs[TN_Q] = as_matrices(scaled_query(found), first, 2, size);
  inputs[TN_K] = as_matrices(found->operands[TN_K], first, 3, size);
  inputs[TN_V] = tn_apply(TIN_OP_PERMUTE, as_matrices(found->operands[TN_V], second, 3, size), TIN_INTS(0, 1, 3, 2));
  int n_terms = found->scaling ? 0 : found->n_terms;
  for (int i = 0; i < n_terms; i++)
    inputs[TN_TERM + i] = as_term(found->operands[TN_SPELLED_TERM + i], found->users[i], size);

  tn_attention form;
  *fused = NULL;
  if (!tn_describe_attention(&form, score_of(found), 1, n_terms, 0)) return false;
  form.masked_is_nan = true;
  tn_node *call = tn_attention_call(&form, inputs);
  if (!call) return false;
  if (!call->placement || !tn_is_claimed(call)) return true;

  tin_dim shape[TIN_MAX_RANK];
  for (int i = 0; i < second->rank; i++) shape[i] = i == second->rank - 1 ? 1 : second->shape[i];
  return (*fused = tn_reshaped(tn_call_result(call, tn_roles_of(&form).n_inputs), shape, second->rank)) != NULL;
}
