/* The edges of pending work, and what may stand in its way. */
#include "tensor/pending.h"

#include "tensor/history.h"
#include "tensor/order.h"

tn_node *tn_value_edge(void *unused, tn_node *node, int i) {
  (void)unused;
  if (tn_is_number(node)) return NULL;
  const tn_version *version = tn_version_of(node);
  if (version && i == node->n_edges && !tn_is_computed(version)) return version->expression;
  return tn_plain_edge(node, i);
}

tin_scalar tn_number_value(const tn_node *number) {
  if (number->op != TIN_OP_CAST) return tn_version_of(number)->value;
  return tn_evaluate_cast(number->dtype, number->src[0]->dtype, tn_version_of(number->src[0])->value);
}

bool tn_is_obstacle(const tn_node *node) {
  switch (node->op) {
  case TIN_OP_BUFFER: return tn_is_lost(tn_version_of(node));
  case TIN_OP_VARIABLE: return !tn_is_bound(node);
  case TIN_OP_PARAM:
  case TIN_OP_SCALAR:
  case TIN_OP_AXIS: return true;
  default: return false;
  }
}

bool tn_is_costly(const tn_node *node) {
  const tn_version *version = tn_version_of(node);
  if (version) return tn_is_pending(version) && (version->is_contiguous || tn_is_write(version));
  if (node->op == TIN_OP_COPY) return node->src[0]->placement != NULL;
  return tn_works_across(node->op) || node->op == TIN_OP_CONTIGUOUS || node->op == TIN_OP_THREEFRY ||
         node->op == TIN_OP_CALL;
}

tin_status tn_explain_obstacle(const char *op, const tn_node *obstacle) {
  tn_label shape = tn_shape_text(obstacle->shape, obstacle->rank);
  if (obstacle->op == TIN_OP_VARIABLE)
    return tin_fail(TIN_ERR_STATE, "%s: the variable %s has no value; bind it first", op, tn_variable_name(obstacle));
  if (obstacle->op != TIN_OP_BUFFER)
    return tin_fail(TIN_ERR_STATE, "%s: a parameter of shape %s has no values outside a call", op, shape.text);
  switch (tn_version_of(obstacle)->state) {
  case TN_STATE_FAILED:
    return tin_fail(TIN_ERR_STATE, "%s: a tensor of shape %s is invalid, since a launch failed while writing it", op,
                    shape.text);
  case TN_STATE_INCOMPLETE: return tn_explain_cut(op, obstacle, tn_version_of(obstacle)->history.cut);
  case TN_STATE_DISCARDED:
    return tin_fail(TIN_ERR_STATE,
                    "%s: a gradient of shape %s was still unread when a weight that it needs was updated. Set "
                    "requires_grad on its tensor, or realize the gradient before the update or along with it",
                    op, shape.text);
  default:
    return tin_fail(TIN_ERR_STATE,
                    "%s: this needs old values of a tensor of shape %s, which a write has since replaced. Realize it "
                    "before the write, or clone what is written; in C, tin_retain keeps a lazy tensor readable",
                    op, shape.text);
  }
}

/* The many writes of an optimizer's step then walk their common graph once. */
static tn_node *unchecked_edge(void *unused, tn_node *node, int i) {
  const tn_version *version = tn_version_of(node);
  return version && version->sound_at == tn_losses() ? NULL : tn_value_edge(unused, node, i);
}

tin_status tn_check_not_lost(const char *op, tn_node *node) {
  if (node && !tn_any_is_lost()) return TIN_OK;
  tn_order order = {0};
  tin_status status = tn_order_add(&order, node, unchecked_edge, NULL) ? TIN_OK : tn_failure(op);
  for (int i = 0; status == TIN_OK && i < order.nodes.count; i++) {
    tn_version *version = tn_version_of(order.nodes.at[i]);
    if (!version) continue;
    if (tn_is_lost(version))
      status = tn_explain_obstacle(op, version->node);
    else
      version->sound_at = tn_losses();
  }
  tn_order_free(&order);
  return status;
}

bool tn_check_values(const char *op, tin_tensor *x) {
  if (!tn_check_tensor(op, x)) return false;
  tn_entry entry = tn_enter();
  return tn_leave_status(entry, tn_check_not_lost(op, x->storage->node)) == TIN_OK;
}
