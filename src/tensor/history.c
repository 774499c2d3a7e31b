/* The edges of a gradient history, and finding the ancestors that stand for it. */
#include "tensor/history.h"

#include "tensor/build.h"
#include "tensor/order.h"

#include <string.h>

/* As in PyTorch, a write under no_grad changes the values alone: a gradient passes it by, to the version before. */
tn_node *tn_history_of(const tn_version *version) {
  tn_node *expression = version->expression;
  if (!expression || !version->history.no_grad) return expression;
  return expression->op == TIN_OP_AFTER ? expression->src[0] : NULL;
}

/* A write has detached what it stores, and a constant has no gradient to stop. */
tn_node *tn_keeping_no_grad(const tn_version *version, tn_node *values) {
  bool stops = values && version->history.no_grad && !tn_is_write(version) && !tn_is_constant(version) &&
               tn_is_inexact(values->dtype);
  return stops ? tn_apply(TIN_OP_DETACH, values, TIN_INTS(0)) : values;
}

tn_node *tn_gradient_edge(void *unused, tn_node *node, int i) {
  (void)unused;
  if (!tn_carries_gradient(node) || node->op == TIN_OP_DETACH) return NULL;
  if (node->op == TIN_OP_BUFFER) return i == 0 ? tn_history_of(tn_version_of(node)) : NULL;
  if (node->op == TIN_OP_AFTER && node->src[1]->op == TIN_OP_STORE) {
    const tn_node *store = node->src[1];
    bool keeps_old_values = store->src[0] != node->src[0];
    return i == 0 ? store->src[1] : i == 1 && keeps_old_values ? node->src[0] : NULL;
  }
  i += node->op == TIN_OP_CALL;
  return i < node->n_src ? node->src[i] : NULL;
}

tn_node *tn_gradient_root(tn_node *view) {
  while (view && view->op != TIN_OP_DETACH && tn_is_view_op(view->op)) view = view->src[0];
  return view;
}

int64_t tn_detach_number(tn_node *view) {
  const tn_node *root = tn_gradient_root(view);
  return root && root->op == TIN_OP_DETACH ? root->args[0] : TN_NOT_DETACHED;
}

bool tn_is_view_of(const tin_tensor *x, tn_ancestor ancestor) {
  return x->storage == ancestor.storage && tn_detach_number(x->view) == ancestor.detach;
}

static bool is_alive(tn_ancestor ancestor) {
  if (!ancestor.storage || !ancestor.storage->node) return false;
  const tin_tensor *x = ancestor.storage->handles;
  while (ancestor.detach != TN_NOT_DETACHED && x && !tn_is_view_of(x, ancestor)) x = x->next;
  return x || ancestor.detach == TN_NOT_DETACHED;
}

bool tn_is_current(tn_ancestor ancestor) {
  return ancestor.storage->node && tn_version_of(ancestor.storage->node)->serial == ancestor.serial;
}

tn_ancestor tn_as_ancestor(tn_node *node) {
  const tn_version *version = tn_version_of(node->op == TIN_OP_DETACH ? tn_view_base(node) : node);
  if (!version || !tn_is_inexact(node->dtype)) return (tn_ancestor){0};
  tn_ancestor ancestor = {tn_owner_of(version), version->serial, tn_detach_number(node)};
  return is_alive(ancestor) ? ancestor : (tn_ancestor){0};
}

/* Sets. */

static void destroy_ancestors(tn_object *object) {
  tn_ancestors *set = (tn_ancestors *)object;
  for (int i = 0; i < set->n_entries; i++) tn_storage_unref_weak(set->entries[i].storage);
  for (int i = 0; i < set->n_parents; i++) tn_unref(set->parents[i]);
  tn_free(set);
}

static tn_ancestors *make_set(const tn_ancestor *entries, int n_entries, tn_ancestors *const *parents, int n_parents) {
  static const tn_class ancestors_class = {"ancestors", destroy_ancestors};
  size_t bytes = (size_t)n_entries * sizeof *entries + (size_t)n_parents * sizeof(tn_ancestors *);
  tn_ancestors *set = tn_object_new(&ancestors_class, sizeof *set + bytes);
  if (!set) return NULL;
  set->parents = (tn_ancestors **)(set->entries + n_entries);
  for (; set->n_entries < n_entries; set->n_entries++) {
    set->entries[set->n_entries] = entries[set->n_entries];
    tn_storage_ref_weak(entries[set->n_entries].storage);
  }
  for (int i = 0; i < n_parents; i++) {
    if (parents[i]->size == 0) continue;
    set->parents[set->n_parents++] = tn_ref(parents[i]);
    set->size = TN_MAX(set->size, parents[i]->size + 1);
    set->merged_size = TN_MAX(set->merged_size, parents[i]->merged_size);
  }
  set->size += n_entries;
  if (set->n_parents == 0) set->merged_size = set->size;
  return tn_to_pool(set);
}

/* Merging drops the dead and the repeated. Doing it whenever a line has doubled keeps both time and memory linear. */
tn_ancestors *tn_ancestors_new(const tn_ancestor *entries, int n_entries, tn_ancestors *const *parents, int n_parents) {
  enum { SLACK = 32 };
  tn_ancestors *set = make_set(entries, n_entries, parents, n_parents);
  if (!set || set->size <= 2 * set->merged_size + SLACK) return set;
  tn_ancestor_list all = {0};
  set = tn_list_ancestors(set, &all) ? make_set(all.at, all.count, NULL, 0) : NULL;
  tn_free(all.at);
  return set;
}

/* All earlier versions of a storage count as one. Detached views are few, and may repeat. */
static bool append_once(tn_ancestor_list *list, tn_map *seen, tn_ancestor ancestor) {
  if (!is_alive(ancestor)) return true;
  if (ancestor.detach == TN_NOT_DETACHED) {
    const void *key = (const char *)ancestor.storage + tn_is_current(ancestor);
    if (tn_map_get(seen, key)) return true;
    return tn_map_set(seen, key, ancestor.storage) && TN_PUSH(list, ancestor);
  }
  for (int i = 0; i < list->count; i++)
    if (list->at[i].detach == ancestor.detach && tn_is_current(list->at[i]) == tn_is_current(ancestor)) return true;
  return TN_PUSH(list, ancestor);
}

bool tn_list_ancestors(tn_ancestors *set, tn_ancestor_list *list) {
  if (!set || set->size == 0) return true;
  TN_LIST(tn_ancestors *) stack = {0};
  tn_map seen = {0};
  bool ok = TN_PUSH(&stack, set);
  while (ok && stack.count > 0) {
    set = stack.at[--stack.count];
    for (int i = 0; ok && i < set->n_entries; i++) ok = append_once(list, &seen, set->entries[i]);
    for (int i = 0; ok && i < set->n_parents; i++) {
      tn_ancestors *parent = set->parents[i];
      if (!tn_map_get(&seen, parent)) ok = tn_map_set(&seen, parent, parent) && TN_PUSH(&stack, parent);
    }
  }
  tn_free(stack.at);
  tn_map_free(&seen);
  return ok;
}

/* Finding ancestors. One walk serves up to 64 versions, the roots, and each node gets a bit for each root above it. */

enum { MAX_ROOTS = 64 };

typedef struct finding {
  uint64_t roots;
  tn_ancestor ancestor; /* or none, */
  tn_ancestors *parent; /* for a version whose own ancestors are known */
} finding;

typedef struct history_search {
  tn_order order;
  tn_version **roots;
  int n_roots;
  TN_LIST(finding) findings;
  uint64_t reach_parameter; /* these roots do */
  uint64_t differ;          /* these have other findings than the root before */
} history_search;

static tn_node *search_edge(void *unused, tn_node *node, int i) {
  const tn_version *version = tn_version_of(node);
  return version && version->history.ancestors ? NULL : tn_gradient_edge(unused, node, i);
}

static bool mark_uses_of_gradients(const tn_order *order) {
  bool *uses = TN_SCRATCH(bool, order->nodes.count);
  for (int i = 0; uses && i < order->nodes.count; i++) {
    tn_node *node = order->nodes.at[i], *edge;
    for (int e = 0; (edge = search_edge(NULL, node, e)); e++) uses[i] |= uses[tn_order_find(order, edge)];
    tn_version *version = tn_version_of(node);
    if (version) uses[i] = version->history.uses_gradient |= uses[i];
  }
  return uses != NULL;
}

/* As in `w -= rate * w.grad`. Such a weight descends from its earlier self, and not from all that its gradient does. */
static bool is_descent_step(const tn_version *version) {
  const tn_storage *owner = tn_owner_of(version);
  return tn_is_write(version) && version->history.uses_gradient && owner && owner->has_had_gradient;
}

/* The position of the last version of the same storage before `position`, or -1. */
static int find_earlier_version(const tn_order *order, int position) {
  const tn_version *version = tn_version_of(order->nodes.at[position]);
  if (version->expression->op == TIN_OP_AFTER) return tn_order_find(order, version->expression->src[0]);
  while (--position >= 0) {
    const tn_version *other = tn_version_of(order->nodes.at[position]);
    if (other && other->lineage == version->lineage) break;
  }
  return position;
}

static bool is_parameter(tn_ancestor ancestor) {
  for (const tin_tensor *x = ancestor.storage->handles; x; x = x->next)
    if ((x->requires_grad == 1 || x->is_optimized) && tn_is_view_of(x, ancestor)) return tn_is_current(ancestor);
  return false;
}

bool tn_has_live_parameter(tn_ancestors *set) {
  tn_ancestor_list all = {0};
  bool found = !tn_list_ancestors(set, &all);
  for (int i = 0; !found && i < all.count; i++) found = is_parameter(all.at[i]);
  tn_free(all.at);
  return found;
}

static bool note_finding(history_search *s, tn_node *node, uint64_t roots) {
  const tn_version *version = tn_version_of(node);
  finding found = {roots, tn_as_ancestor(node), version ? version->history.ancestors : NULL};
  if (!found.ancestor.storage && !found.parent) return true;
  if (found.ancestor.storage && is_parameter(found.ancestor)) s->reach_parameter |= roots;
  if (found.parent && found.parent->reaches_parameter && version->expression) s->reach_parameter |= roots;
  s->differ |= roots ^ (roots << 1);
  return TN_PUSH(&s->findings, found);
}

static bool collect_findings(history_search *s) {
  const tn_order *order = &s->order;
  uint64_t *above = TN_SCRATCH(uint64_t, 2 * order->nodes.count);
  if (!above || !mark_uses_of_gradients(order)) return false;
  uint64_t *own = above + order->nodes.count;
  for (int i = 0; i < s->n_roots; i++) own[tn_order_find(order, s->roots[i]->node)] |= (uint64_t)1 << i;

  for (int i = order->nodes.count - 1; i >= 0; i--) {
    tn_node *node = order->nodes.at[i], *edge;
    if (above[i] && !note_finding(s, node, above[i])) return false;
    uint64_t roots = above[i] | own[i];
    if (!roots || !search_edge(NULL, node, 0)) continue;
    if (node->op == TIN_OP_BUFFER && is_descent_step(tn_version_of(node))) {
      int earlier = find_earlier_version(order, i);
      if (earlier >= 0) above[earlier] |= roots;
      continue;
    }
    for (int e = 0; (edge = search_edge(NULL, node, e)); e++) above[tn_order_find(order, edge)] |= roots;
  }
  return true;
}

static bool make_sets(const history_search *s) {
  tn_ancestor *entries = TN_SCRATCH(tn_ancestor, s->findings.count);
  tn_ancestors **parents = TN_SCRATCH(tn_ancestors *, s->findings.count), *set = NULL;
  if (!entries || !parents) return false;
  for (int root = 0; root < s->n_roots; root++) {
    if (!set || s->differ >> root & 1) {
      int n_entries = 0, n_parents = 0;
      for (int i = 0; i < s->findings.count; i++) {
        const finding *found = &s->findings.at[i];
        if (!(found->roots >> root & 1)) continue;
        if (found->ancestor.storage) entries[n_entries++] = found->ancestor;
        if (found->parent) parents[n_parents++] = found->parent;
      }
      if (!(set = tn_ancestors_new(entries, n_entries, parents, n_parents))) return false;
      set->reaches_parameter = s->reach_parameter >> root & 1;
    }
    if (!s->roots[root]->history.ancestors) s->roots[root]->history.ancestors = tn_ref(set);
  }
  return true;
}

bool tn_find_ancestors(tn_node *const *nodes, int n_nodes) {
  bool ok = true;
  for (int next = 0; ok && next < n_nodes;) {
    tn_version *roots[MAX_ROOTS];
    history_search s = {.roots = roots};
    for (; ok && next < n_nodes && s.n_roots < MAX_ROOTS; next++) {
      tn_version *version = tn_version_of(nodes[next]);
      if (version->history.ancestors || !search_edge(NULL, nodes[next], 0)) continue;
      s.roots[s.n_roots++] = version;
      ok = tn_order_add(&s.order, nodes[next], search_edge, NULL);
    }
    ok = ok && (s.n_roots == 0 || (collect_findings(&s) && make_sets(&s)));
    tn_order_free(&s.order);
    tn_free(s.findings.at);
  }
  return ok;
}

bool tn_cut_histories(tn_node *const *nodes, int n_nodes, tn_cut why) {
  if (!tn_find_ancestors(nodes, n_nodes)) return false;
  /* One of them may live on another's history alone. */
  for (int i = 0; i < n_nodes; i++) tn_ref(nodes[i]);
  for (int i = 0; i < n_nodes; i++) {
    tn_version *version = tn_version_of(nodes[i]);
    if (version->expression) version->history.cut = why;
    tn_version_forget(version);
  }
  for (int i = 0; i < n_nodes; i++) tn_unref(nodes[i]);
  return true;
}

void tn_make_leaf(tn_version *version) {
  if (!tn_is_computed(version)) return;
  tn_version_forget(version);
  tn_unref(version->history.ancestors);
  version->history.ancestors = NULL;
  version->history.uses_gradient = false;
}

bool tn_has_incomplete_grad(const tin_tensor *x) {
  return x->grad && tn_version_of(x->grad->storage->node)->state == TN_STATE_INCOMPLETE;
}

tin_status tn_explain_cut(const char *op, const tn_node *node, tn_cut why) {
  static const char *const explanations[] = {
      [TN_CUT_BY_REALIZE] = "a tensor whose graph realize freed. To keep the graph, set requires_grad before that, and "
                            "realize gradients and losses only after the last backward",
      [TN_CUT_BY_JIT] = "a result of a jitted function, which has no graph. Take the gradient inside the function, or "
                        "call it without the JIT",
      [TN_CUT_AT_JIT_INPUT] = "an input of a jitted function, whose graph a replay does not see. Compute that input "
                              "inside the function",
      [TN_CUT_BY_UPDATE] = "a tensor whose graph was freed when weights were updated. Take all gradients before the "
                           "update, or compute that tensor again",
      [TN_CUT_BY_WRITE] =
          "values that it had before it was written to or replaced. Take the gradient before the write, or compute "
          "the result again",
      [TN_CUT_BY_LIMIT] = "a tensor whose graph was old and too large to keep. Take the gradient sooner, or raise "
                          "HISTORY_MB",
      [TN_CUT_BY_COPY] = "a deep copy, which has no graph. Use clone instead",
  };
  return tin_fail(TIN_ERR_STATE,
                  "%s: the gradient for a tensor of shape %s would be incomplete, since a path to it goes through %s. "
                  "If no gradient should take that path, detach it",
                  op, tn_shape_text(node->shape, node->rank).text, explanations[why]);
}
