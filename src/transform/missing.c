/* A walk along the edges of a gradient finds the versions where it has to stop. Their ancestors miss a path.
 *
 * An ancestor that has been written since is another matter. The result does not depend on its new values by that path,
 * so a recurrent state may be carried past an update of the weights. But a result that depends on the old values alone
 * would give a gradient of zero, which nobody means: that counts as a missing path too. */
#include "transform/missing.h"

#include "tensor/observer.h"
#include "tensor/order.h"

typedef struct missing_path {
  tn_ancestor to;
  tn_cut why;
} missing_path;

typedef struct path_search {
  const tn_map *ends;
  int64_t oldest;
  bool is_backward;
  tn_order order;
  TN_LIST(missing_path) paths;
} path_search;

bool tn_wants_gradient(const tin_tensor *x) {
  if (!tn_is_inexact(x->dtype) || tn_has_stand_in(x)) return false;
  return x->requires_grad < 0 ? x->object.retains > 0 && x->placement : x->requires_grad == 1;
}

bool tn_is_jit_input(const tn_version *version) { return tn_is_computed(version) && tn_predates_observer(version); }

static bool is_end(const path_search *s, const tn_node *node) {
  const tn_version *version = tn_version_of(node);
  return !tn_carries_gradient(node) || (s->ends && tn_map_get(s->ends, node)) ||
         (version && version->serial < s->oldest);
}

static tn_node *search_edge(void *context, tn_node *node, int i) {
  const tn_version *version = tn_version_of(node);
  return is_end(context, node) || (version && tn_is_jit_input(version)) ? NULL : tn_gradient_edge(NULL, node, i);
}

static bool add_ancestors(path_search *s, tn_version *version) {
  if (version->state == TN_STATE_FAILED)
    return tn_fail(TIN_ERR_STATE, "gradient: a tensor of shape %s is invalid, since a launch failed while writing it",
                   tn_shape_text(version->node->shape, version->node->rank).text);
  bool is_input = tn_is_jit_input(version);
  if (version->expression && !is_input) return true;
  tn_cut why = version->expression ? TN_CUT_AT_JIT_INPUT : version->history.cut;
  tn_ancestor_list ancestors = {0};
  bool ok = tn_find_ancestors(&version->node, 1) && tn_list_ancestors(version->history.ancestors, &ancestors);
  for (int i = 0; ok && i < ancestors.count; i++) {
    tn_ancestor ancestor = ancestors.at[i];
    if (is_input && !tn_is_current(ancestor)) continue;
    ok = TN_PUSH(&s->paths, (missing_path){ancestor, why});
    /* In a replay, other tensors may stand behind an input that is the ancestor here. */
    if (ok && !is_input) ok = tn_report_gradient_end(tn_version_of(ancestor.storage->node), s->is_backward);
  }
  tn_free(ancestors.at);
  return ok;
}

static bool find_missing_paths(path_search *s, tn_node *const *outputs, int n_outputs) {
  for (int i = 0; i < n_outputs; i++)
    if (!tn_order_add(&s->order, outputs[i], search_edge, s)) return false;
  for (int i = 0; i < s->order.nodes.count; i++) {
    tn_node *node = s->order.nodes.at[i];
    tn_ancestor self = tn_as_ancestor(node);
    if (self.storage && !tn_is_current(self) && !TN_PUSH(&s->paths, (missing_path){self, TN_CUT_BY_WRITE}))
      return false;
    tn_version *version = tn_version_of(node);
    if (!version || !tn_carries_gradient(node)) continue;
    if (tn_is_jit_input(version) && !tn_report_gradient_end(version, s->is_backward)) return false;
    if (!is_end(s, node) && !add_ancestors(s, version)) return false;
  }
  return true;
}

static void free_search(path_search *s) {
  tn_order_free(&s->order);
  tn_free(s->paths.at);
}

static bool check_target(const path_search *s, tn_node *target) {
  tn_node *root = tn_gradient_root(target);
  tn_ancestor wanted = tn_as_ancestor(root);
  bool is_reached = tn_order_find(&s->order, root) >= 0;
  for (int i = 0; wanted.storage && i < s->paths.count; i++) {
    const missing_path *path = &s->paths.at[i];
    if (path->to.storage != wanted.storage || path->to.detach != wanted.detach) continue;
    /* A transform's function may write to its argument, and the target is then the old version itself. */
    bool is_cut = path->to.serial == wanted.serial && path->why != TN_CUT_BY_WRITE;
    if (is_cut || (path->to.serial < wanted.serial && !is_reached))
      return tn_explain_cut("gradient", target, is_cut ? path->why : TN_CUT_BY_WRITE) == TIN_OK;
  }
  return true;
}

bool tn_check_complete(tn_node *const *outputs, int n_outputs, tn_node *const *targets, int n_targets,
                       const tn_map *ends, int64_t oldest) {
  path_search s = {.ends = ends, .oldest = oldest};
  bool ok = find_missing_paths(&s, outputs, n_outputs);
  for (int i = 0; ok && i < n_targets; i++) ok = check_target(&s, targets[i]);
  free_search(&s);
  return ok;
}

bool tn_check_not_replaced(tn_node *output, const tin_tensor *x) {
  if (!x->replaced_at) return true;
  path_search s = {0};
  bool ok = tn_order_add(&s.order, output, search_edge, &s);
  for (int i = 0; ok && i < s.order.nodes.count; i++) {
    const tn_version *version = tn_version_of(s.order.nodes.at[i]);
    if (!version || version->serial >= x->replaced_at) continue;
    /* Ancestors forget a storage that has died. */
    bool may_hide_it = version->serial >= x->replaced_lineage && !version->expression && version->history.ancestors &&
                       version->history.ancestors->size > 0;
    if (version->lineage == x->replaced_lineage || version->history.left_by == x->number || may_hide_it)
      ok = tn_explain_cut("gradient", x->storage->node, TN_CUT_BY_WRITE) == TIN_OK;
  }
  free_search(&s);
  return ok;
}

/* Whether backward adds to a tensor that the user set aside and still holds, and so can read without asking `x`. */
static bool has_users_grad(const tin_tensor *x) {
  const tin_tensor *gradient = x->grad;
  if (!gradient || gradient->storage->is_gradient) return false;
  return gradient->next || gradient->before || gradient->object.retains > (x->requires_grad == 1);
}

/* The JIT records the change only for its function's own tensors. The others differ from call to call. */
static bool mark_incomplete(tin_tensor *x, tn_cut why) {
  bool is_recorded = tn_is_observed(x);
  if (!is_recorded && tn_has_incomplete_grad(x)) return true;
  if (has_users_grad(x)) return tn_explain_cut("backward", x->grad->storage->node, why) == TIN_OK;

  tn_node *node = tn_version_blank(x->shape, x->rank, x->dtype, x->placement && !x->view ? x->placement : NULL);
  tin_tensor *gradient = tn_tensor_over(node);
  if (!gradient || (is_recorded && !tn_report_grad_access(x, true))) return false;
  gradient->storage->is_gradient = true;
  tn_version_become(tn_version_of(node), TN_STATE_INCOMPLETE);
  tn_version_of(node)->history.cut = why;
  tn_store_grad(x, gradient);
  return true;
}

/* With a search, the views that it reaches are spared. Dropping a gradient may free handles, so they are held first. */
static bool mark_views(tn_ancestor ancestor, tn_cut why, const path_search *spares) {
  TN_LIST(tin_tensor *) views = {0};
  bool ok = true;
  for (tin_tensor *x = ancestor.storage->node ? ancestor.storage->handles : NULL; ok && x; x = x->next) {
    if (!tn_is_view_of(x, ancestor) || !tn_wants_gradient(x)) continue;
    tn_node *root = tn_gradient_root(tn_peek(x));
    if (root && spares && tn_order_find(&spares->order, root) >= 0) continue;
    ok = root && tn_to_pool(tn_ref(x)) && TN_PUSH(&views, x);
  }
  for (int i = 0; ok && i < views.count; i++) ok = mark_incomplete(views.at[i], why);
  tn_free(views.at);
  return ok;
}

bool tn_mark_views_incomplete(tn_ancestor ancestor, tn_cut why) { return mark_views(ancestor, why, NULL); }

/* The tensors that have moved to other storages since, if the search reaches only what they held before. */
static bool mark_replaced(const path_search *s) {
  tn_map left = {0}; /* by their numbers */
  TN_LIST(tin_tensor *) missed = {0};
  bool ok = true;
  for (int i = 0; ok && i < s->order.nodes.count; i++) {
    tn_version *version = tn_version_of(s->order.nodes.at[i]);
    if (version && version->history.left_by)
      ok = tn_map_set(&left, (void *)(intptr_t)version->history.left_by, version);
  }
  for (tin_tensor *x = left.count ? tn_replaced_tensors() : NULL; ok && x; x = x->next_replaced) {
    if (!tn_map_get(&left, (void *)(intptr_t)x->number) || !tn_wants_gradient(x)) continue;
    tn_node *root = tn_gradient_root(tn_peek(x));
    if (!root || tn_order_find(&s->order, root) < 0) ok = root && tn_to_pool(tn_ref(x)) && TN_PUSH(&missed, x);
  }
  for (int i = 0; ok && i < missed.count; i++) ok = mark_incomplete(missed.at[i], TN_CUT_BY_WRITE);
  tn_map_free(&left);
  tn_free(missed.at);
  return ok;
}

bool tn_mark_incomplete(tn_node *output) {
  path_search s = {.is_backward = true};
  bool ok = find_missing_paths(&s, &output, 1) && mark_replaced(&s);
  for (int i = 0; ok && i < s.paths.count; i++) {
    const missing_path *path = &s.paths.at[i];
    ok = tn_is_current(path->to) ? mark_views(path->to, path->why, NULL) : mark_views(path->to, TN_CUT_BY_WRITE, &s);
  }
  free_search(&s);
  return ok;
}
