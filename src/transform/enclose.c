/* Cutting part of a tensor graph out as the body of a call. */
#include "transform/enclose.h"

#include "tensor/build.h"
#include "tensor/history.h"
#include "tensor/pending.h"

bool tn_stays_outside(const tn_version *version) { return tn_is_kept(version) && tn_is_transforming(); }

/* What has no device is cheap, and is copied into the body, unless it is somebody else's placeholder. */
bool tn_made_since(const tn_enclosure *enclosure, const tn_node *node) {
  const tn_version *version = tn_version_of(node);
  if (!node->placement && version->expression->op != TIN_OP_PARAM) return true;
  return tn_is_own_since(version, enclosure->start) && !tn_stays_outside(version);
}

bool tn_is_held_outside(const tn_enclosure *enclosure, tn_node *view) {
  const tn_node *base = tn_is_inexact(view->dtype) ? tn_view_base(view) : NULL;
  const tn_version *version = base ? tn_version_of(base) : NULL;
  if (!version || !version->storage || (tn_is_pending(version) && enclosure->is_inside(enclosure, base))) return false;
  for (const tin_tensor *x = version->storage->handles; x; x = x->next)
    if (x->view == view) return true;
  return false;
}

bool tn_enclosure_add(tn_enclosure *enclosure, tn_node *argument, tn_node *boundary) {
  if (argument && !tn_to_pool(tn_ref(argument))) return false;
  if (!TN_PUSH(&enclosure->arguments, argument)) return false;
  if (!boundary || tn_enclosure_slot(enclosure, boundary) >= 0) return true;
  return tn_map_set(&enclosure->slots, boundary, (void *)(intptr_t)enclosure->arguments.count);
}

static bool is_boundary(const tn_enclosure *enclosure, tn_node *node) {
  if (tn_enclosure_slot(enclosure, node) >= 0) return true;
  if (tn_is_number(node)) return enclosure->passes_numbers;
  const tn_version *version = tn_version_of(node);
  if (version) return !tn_is_pending(version) || !enclosure->is_inside(enclosure, node);
  if (tn_is_view_op(node->op)) return enclosure->keeps_view && enclosure->keeps_view(enclosure, node);
  return node->op == TIN_OP_VARIABLE || node->op == TIN_OP_PARAM || node->op == TIN_OP_SCALAR;
}

/* The shape of a parameter is the argument's, so its symbolic sizes are needed in the body too. */
static tn_node *symbolic_size(const tn_node *node, int number) {
  for (int axis = 0; axis < node->rank; axis++)
    if (tn_dim_is_symbolic(node->shape[axis]) && number-- == 0) return tn_dim_node(node->shape[axis]);
  return NULL;
}

static tn_node *body_edge(void *context, tn_node *node, int i) {
  if (is_boundary(context, node)) return symbolic_size(node, i);
  if (tn_is_number(node)) return NULL;
  const tn_version *version = tn_version_of(node);
  if (version) return i == 0 ? version->expression : NULL;
  return tn_plain_edge(node, i);
}

static tn_node *parameter_for(tn_enclosure *enclosure, tn_node *const *built, tn_node *node) {
  if (tn_enclosure_slot(enclosure, node) < 0 && !tn_enclosure_add(enclosure, node, node)) return NULL;
  int slot = tn_enclosure_slot(enclosure, node);
  if (node->dtype == TIN_INDEX) return tn_scalar_slot(TIN_INDEX, slot, node->lo, node->hi);
  tin_dim shape[TIN_MAX_RANK];
  if (!tn_order_shape(&enclosure->order, built, node, shape)) return NULL;
  return tn_leaf(TIN_OP_PARAM, slot, shape, node->rank, node->dtype, enclosure->arguments.at[slot]->placement);
}

static tn_node *form_in_body(tn_enclosure *enclosure, tn_node *const *built, tn_node *node) {
  if (is_boundary(enclosure, node)) return parameter_for(enclosure, built, node);
  if (tn_is_number(node)) return tn_const(node->dtype, tn_number_value(node));
  const tn_version *version = tn_version_of(node);
  if (!version) return tn_order_rebuild(&enclosure->order, built, node);
  tn_node *body = tn_version_body(version, built[tn_order_find(&enclosure->order, version->expression)]);
  return tn_keeping_no_grad(version, body);
}

bool tn_enclose(tn_enclosure *enclosure, tn_node **roots, int n_roots) {
  for (int i = 0; i < n_roots; i++)
    if (!tn_order_add(&enclosure->order, roots[i], body_edge, enclosure)) return false;
  const tn_nodes *nodes = &enclosure->order.nodes;
  tn_node **built = TN_SCRATCH(tn_node *, nodes->count);
  if (!built) return false;
  for (int i = 0; i < nodes->count; i++)
    if (!(built[i] = tn_to_pool(tn_ref(form_in_body(enclosure, built, nodes->at[i]))))) return false;
  for (int i = 0; i < n_roots; i++) roots[i] = built[tn_order_find(&enclosure->order, roots[i])];
  return true;
}

void tn_enclosure_free(tn_enclosure *enclosure) {
  tn_map_free(&enclosure->inside);
  tn_map_free(&enclosure->slots);
  tn_free(enclosure->arguments.at);
  tn_order_free(&enclosure->order);
}
