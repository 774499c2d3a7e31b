/* What the values of variables must satisfy for a graph to stay inside its tensors. */
#include "ir/index.h"

static bool require(tn_nodes *requirements, tin_dim room) {
  tn_node *node = tn_index(room);
  for (int i = 0; i < requirements->count; i++)
    if (requirements->at[i] == node) return true;
  return node && (node->lo >= 0 || TN_PUSH(requirements, node));
}

/* The elements of a strided view lie between its corners. */
static bool require_corners(tn_nodes *requirements, const tn_node *view) {
  tin_dim ends[] = {view->args[0], view->args[0]};
  for (int i = 0; i < view->rank; i++) {
    tin_dim stride = view->args[2 + 2 * i], *end = &ends[tn_dim_lo(stride) >= 0];
    *end = tn_dim_add(*end, tn_dim_mul(tn_dim_sub(view->shape[i], 1), stride));
  }
  return require(requirements, ends[0]) &&
         require(requirements, tn_dim_sub(view->src[0]->shape[0], tn_dim_add(ends[1], 1)));
}

static bool add_requirements(tn_nodes *requirements, const tn_node *node) {
  bool ok = node->op != TIN_OP_STRIDED || require_corners(requirements, node);
  for (int i = 0; ok && !tn_is_elementwise(node->op) && i < node->rank; i++) {
    ok = require(requirements, node->shape[i]);
    if (node->op != TIN_OP_SHRINK && node->op != TIN_OP_PAD) continue;
    tin_dim before = node->args[2 * i], after = node->args[2 * i + 1];
    if (node->op == TIN_OP_SHRINK) after = tn_dim_sub(node->src[0]->shape[i], tn_dim_add(before, after));
    ok = ok && require(requirements, before) && require(requirements, after);
  }
  return ok;
}

bool tn_find_requirements(tn_node *const *roots, int n_roots, tn_nodes *requirements) {
  tn_nodes order = {0};
  bool ok = tn_toposort(roots, n_roots, false, &order);
  for (int i = 0; ok && i < order.count; i++)
    ok = !order.at[i]->symbolic || add_requirements(requirements, order.at[i]);
  tn_free(order.at);
  return ok;
}
