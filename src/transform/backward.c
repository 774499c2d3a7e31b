/* The public entries for gradients, and what backward does with `grad`. */
#include "tinsmith/autograd.h"

#include "tensor/build.h"
#include "tensor/journal.h"
#include "tensor/observer.h"
#include "tensor/order.h"
#include "transform/gradient.h"
#include "transform/missing.h"

static bool check_float(const char *op, const tin_tensor *x) {
  if (!tn_check_tensor(op, x)) return false;
  return tn_is_inexact(x->dtype) || tn_fail(TIN_ERR_TYPE, "%s: only float tensors have a gradient, and this one is %s",
                                            op, tin_dtype_name(x->dtype));
}

static tn_node *seed_for(const char *op, tin_tensor *y, tin_tensor *seed) {
  if (!check_float(op, y)) return NULL;
  const tn_version *version = tn_version_of(y->storage->node);
  if (version->history.no_grad && !tn_is_write(version) && y->requires_grad != 1)
    return tn_fail(TIN_ERR_STATE, "%s: this tensor was computed under no_grad, so it has no gradients", op);
  if (seed && !tn_check_devices(op, TIN_TENSORS(y, seed))) return NULL;
  if (y->rank == 0 && tin_numel(seed) == 1) return tn_node_of(tin_reshape(tin_cast(seed, y->dtype), NULL, 0));
  if (seed) return tn_node_of(tin_expand(tin_cast(seed, y->dtype), y->shape, y->rank));
  if (tn_is_complex(y->dtype)) return tn_refuse_complex(op, y->dtype);
  if (y->rank == 0) return tn_const_float(y->dtype, 1);
  return tn_fail(TIN_ERR_VALUE, "%s: a tensor of shape %s is not a scalar, so it needs a gradient to start from", op,
                 tn_shape_of(y).text);
}

tin_tensor *tn_gradient_tensor(const tn_node *target, tn_node *gradient) {
  tin_tensor *x = tn_tensor_new(tn_placed(gradient ? gradient : tn_filled_like(target, 0), target->placement));
  if (x) tn_version_of(x->storage->node)->history.uses_gradient = true;
  return x;
}

static bool gradient(tin_tensor *y, tin_tensor *seed, tin_tensor *const *targets, int count, tin_tensor **gradients) {
  tn_node *start = seed_for("gradient", y, seed), *output = tn_to_pool(tn_ref(tn_node_of(y)));
  tn_node **nodes = TN_SCRATCH(tn_node *, count), **found = TN_SCRATCH(tn_node *, count);
  if (!start || !output || !nodes || !found) return false;
  for (int i = 0; i < count; i++)
    if (!check_float("gradient", targets[i]) || !(nodes[i] = tn_to_pool(tn_ref(tn_node_of(targets[i]))))) return false;
  if (!tn_differentiate(&output, &start, 1, nodes, count, false, found)) return false;
  for (int i = 0; i < count; i++) {
    if (!found[i] && !tn_check_not_replaced(output, targets[i])) return false;
    tn_report_gradient_request(targets[i]);
    targets[i]->storage->has_had_gradient = true;
    if (!(gradients[i] = tn_gradient_tensor(nodes[i], found[i]))) return false;
  }
  return true;
}

tin_status tin_gradient(tin_tensor *y, tin_tensor *seed, tin_tensor *const *targets, int n_targets,
                        tin_tensor **gradients) {
  if (!tn_check_list("gradient", targets, n_targets) || !tn_check_list("gradient", gradients, n_targets))
    return tn_failure("gradient");
  tn_entry entry = tn_enter();
  bool ok = gradient(y, seed, targets, n_targets, gradients);
  tn_leave(entry);
  for (int i = 0; !ok && i < n_targets; i++) gradients[i] = NULL;
  return ok ? TIN_OK : tn_failure("gradient");
}

static bool names_weights(const tn_recipients *found) {
  for (int i = 0; i < found->count; i++)
    if (found->at[i].x->requires_grad == 1) return true;
  return false;
}

static bool can_hold(const tin_tensor *old, const tin_tensor *sum) {
  return old->placement && old->dtype == sum->dtype && tn_has_shape(sum->storage->node, old->shape, old->rank) &&
         !(old->view && tn_view_repeats(old->view));
}

bool tn_change_grad(tin_tensor *x, tin_tensor *gradient, bool starts_sum) {
  if (!tn_journal_note_grad(tn_current_journal, x, starts_sum ? TN_GRAD_START : TN_GRAD_REPLACE, gradient) ||
      !tn_report_grad_access(x, true))
    return false;
  tn_store_grad(x, gradient);
  x->grad_cleared |= !gradient;
  return true;
}

static bool accumulate(tn_recipient to, bool outlasts_update) {
  if (!tn_report_grad_access(to.x, false)) return false;
  tin_tensor *old = to.x->grad;
  if (old && (!to.gradient || tn_is_lost(tn_version_of(old->storage->node)))) return true;
  tin_tensor *sum = tn_gradient_tensor(to.node, to.gradient);
  if (old) sum = tin_add(old, sum);
  if (!sum) return false;
  bool in_place = old && can_hold(old, sum);
  if (in_place && (old->view || !old->storage->is_gradient)) return tin_assign(old, sum) != NULL; /* the caller's own */
  tn_storage *storage = in_place ? old->storage : sum->storage;
  storage->is_gradient = true;
  storage->outlasts_update = outlasts_update || to.x->grad_cleared;
  return in_place ? tin_assign(old, sum) != NULL : tn_change_grad(to.x, sum, true);
}

tin_status tin_backward(tin_tensor *y, tin_tensor *seed) {
  tn_entry entry = tn_enter();
  tin_scope scope = tin_scope_begin();
  tn_recipients found = {0};
  tn_node *start = seed_for("backward", y, seed), *output = tn_to_pool(tn_ref(tn_node_of(y)));
  bool ok = start && output && tn_differentiate_all(output, start, &found) && tn_mark_incomplete(output);
  bool outlast_update = !names_weights(&found);
  for (int i = 0; ok && i < found.count; i++) {
    tn_storage *storage = found.at[i].x->storage;
    storage->has_had_gradient |= storage != y->storage;
    ok = accumulate(found.at[i], outlast_update);
  }
  tn_free(found.at);
  tin_scope_end(scope);
  return tn_leave_status(entry, ok ? TIN_OK : tn_failure("backward"));
}

static tin_tensor *grad(tin_tensor *x) {
  if (!tn_report_grad_access(x, false) || !x->grad) return NULL;
  if (!tn_journal_note_grad(tn_current_journal, x, TN_GRAD_READ, NULL)) return NULL;
  tn_report_gradient_request(x);
  if (!tn_has_incomplete_grad(x)) return tn_tensor_same(x->grad);
  const tn_node *node = x->grad->storage->node;
  tn_explain_cut("grad", node, tn_version_of(node)->history.cut);
  return NULL;
}

tin_tensor *tin_grad(tin_tensor *x) {
  if (!tn_check_tensor("grad", x)) return NULL;
  tn_entry entry = tn_enter();
  return tn_leave_with(entry, grad(x));
}

bool tin_has_grad(tin_tensor *x) {
  if (!x) return false;
  tn_entry entry = tn_enter();
  bool has = tn_report_grad_access(x, false) && x->grad && !tn_is_lost(tn_version_of(x->grad->storage->node));
  tn_leave(entry);
  return has;
}

tin_status tin_set_grad(tin_tensor *x, tin_tensor *gradient) {
  if (!tn_check_tensor("set_grad", x)) return tn_failure("set_grad");
  for (const tin_tensor *held = gradient; held; held = held->grad)
    if (held == x)
      return tin_fail(TIN_ERR_VALUE, "set_grad: a tensor cannot be its own gradient; pass a detach() of it");
  tn_entry entry = tn_enter();
  return tn_leave_status(entry, tn_change_grad(x, gradient, false) ? TIN_OK : tn_failure("set_grad"));
}

tin_status tin_set_requires_grad(tin_tensor *x, bool requires_grad) {
  if (!tn_check_tensor("set_requires_grad", x)) return tn_failure("set_requires_grad");
  tn_entry entry = tn_enter();
  if (x->grad) x->grad->object.retains += requires_grad - (x->requires_grad == 1);
  x->requires_grad = requires_grad;
  return tn_leave_status(entry, TIN_OK);
}

int tin_requires_grad(const tin_tensor *x) { return x ? x->requires_grad : -1; }

tin_status tin_mark_optimized(tin_tensor *x) {
  if (!tn_check_tensor("mark_optimized", x)) return tn_failure("mark_optimized");
  tn_entry entry = tn_enter();
  x->is_optimized = true;
  tn_version *version = tn_version_of(x->storage->node);
  if (version->history.cut != TN_NOT_CUT) tn_make_leaf(version);
  return tn_leave_status(entry, TIN_OK);
}

static tin_status mark_copy(tin_tensor *copy, tin_tensor *original) {
  TN_TRY(tin_realize(&copy, 1));
  tn_node *root = tn_gradient_root(tn_peek(original));
  if (!root || root->op == TIN_OP_DETACH) return root ? TIN_OK : tn_failure("mark_copy");
  if (!tn_find_ancestors(&root, 1)) return tn_failure("mark_copy");
  tn_version *version = tn_version_of(copy->storage->node);
  if (version == tn_version_of(root) || !tn_is_computed(version)) return TIN_OK;
  tn_make_leaf(version);
  version->history.ancestors = tn_ref(tn_version_of(root)->history.ancestors);
  version->history.cut = TN_CUT_BY_COPY;
  return TIN_OK;
}

tin_status tin_mark_copy(tin_tensor *copy, tin_tensor *original) {
  if (!tn_check_tensors("mark_copy", TIN_TENSORS(copy, original))) return tn_failure("mark_copy");
  if (!tn_is_inexact(original->dtype) || original->is_optimized || tn_is_no_grad()) return TIN_OK;
  tn_entry entry = tn_enter();
  return tn_leave_status(entry, mark_copy(copy, original));
}
