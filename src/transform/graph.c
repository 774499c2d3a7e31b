/* The graph as users see it. Versions are an inner matter, so a pending one is shown as its expression.
 *
 * tin_node_of wraps what a handle holds in an `alias` version, which no write advances. Seeing through those is what
 * lets a store find the real storage. */
#include "tinsmith/graph.h"

#include "tensor/build.h"
#include "tensor/write.h"
#include "transform/callee.h"
#include "transform/enclose.h"
#include "transform/trace.h"

/* Spares the many programs that have no store nodes the search for them. */
static bool any_store_was_made;

static tn_node *shown(tn_node *node) {
  while (node) {
    const tn_version *version = tn_version_of(node);
    bool is_dim = node->op == TIN_OP_CAST && node->dtype == TIN_WEAKINT && node->src[0]->dtype == TIN_INDEX;
    if (is_dim) return node->src[0];
    if (!version || !tn_is_pending(version)) break;
    node = version->expression;
  }
  return node;
}

static tn_node *shown_of(const char *op, tin_tensor *x) { return tn_check_node(op, x) ? shown(tn_peek(x)) : NULL; }

/* Numbers and dims stay what they are. */
static tin_tensor *wrap(tn_node *node, bool is_alias) {
  tn_node *inner = shown(node);
  if (!inner) return NULL;
  if (inner->dtype == TIN_INDEX) return tn_tensor_new(tn_cast(inner, TIN_WEAKINT));
  const tn_version *wrapped = tn_version_of(node);
  tn_node *wrapper =
      wrapped && tn_is_constant(wrapped) ? tn_version_number(node, wrapped->value) : tn_version_pending(node);
  if (!wrapper) return NULL;
  if (is_alias) tn_version_of(wrapper)->maker = TN_MADE_AS_ALIAS;
  return tn_tensor_over(wrapper);
}

/* The same view, directly over the version that it came from. */
static tn_node *unaliased(tn_node *view) {
  while (view) {
    const tn_version *version = tn_version_of(tn_view_base(view));
    if (!version || version->maker != TN_MADE_AS_ALIAS || !version->expression) break;
    view = tn_view_over(view, version->expression, false);
  }
  return view;
}

tin_tensor *tin_node_of(tin_tensor *x) {
  if (!tn_check_node("node_of", x)) return NULL;
  tn_entry entry = tn_enter();
  return tn_leave_with(entry, wrap(tn_node_of(x), true));
}

static bool commit_store(tn_version *version) {
  tn_version *target = tn_version_of(version->expression->src[0]);
  if (target->former)
    return tn_fail(TIN_ERR_STATE, "from_node: a store goes to a tensor of shape %s that has been written since",
                   tn_shape_text(target->node->shape, target->node->rank).text);
  tn_version_become(version, TN_STATE_LAZY);
  if (!target->storage) return true;
  tn_link_write(version, target);
  tn_storage_advance(target->storage, version->node);
  return true;
}

static bool commit_stores(tn_node *node) {
  tn_order order = {0};
  bool ok = tn_order_add(&order, node, tn_value_edge, NULL);
  for (int i = 0; ok && i < order.nodes.count; i++) {
    tn_version *version = tn_version_of(order.nodes.at[i]);
    if (version && version->state == TN_STATE_PROPOSED) ok = commit_store(version);
  }
  tn_order_free(&order);
  return ok;
}

static tin_tensor *from_node(tn_node *node) {
  if (!node || !tn_check_dtype("from_node", node->dtype) || (any_store_was_made && !commit_stores(node))) return NULL;
  tn_node *view = unaliased(node);
  const tn_version *version = view && view != node ? tn_version_of(tn_view_base(view)) : NULL;
  return version && version->storage && view->placement ? tn_handle_new(version->storage, view) : wrap(view, false);
}

tin_tensor *tin_from_node(tin_tensor *node) {
  if (!tn_check_tensor("from_node", node)) return NULL;
  tn_entry entry = tn_enter();
  return tn_leave_with(entry, from_node(tn_node_of(node)));
}

tin_op tin_node_op(tin_tensor *node) {
  tn_entry entry = tn_enter();
  const tn_node *inner = shown_of("node_op", node);
  tin_op op = inner ? inner->op : TIN_OP_NONE;
  tn_leave(entry);
  return op;
}

static tin_tuple *wrap_all(tn_node *const *nodes, int count) {
  tin_scope scope = tin_scope_begin();
  tin_tensor **tensors = TN_SCRATCH(tin_tensor *, count);
  for (int i = 0; tensors && i < count; i++) tensors[i] = wrap(nodes[i], true);
  return tin_scope_return(scope, tensors ? tin_tuple_of(tensors, count) : NULL);
}

tin_tuple *tin_node_sources(tin_tensor *node) {
  tn_entry entry = tn_enter();
  const tn_node *inner = shown_of("node_sources", node);
  return tn_leave_with(entry, inner ? wrap_all(inner->src, inner->n_src) : NULL);
}

tin_tensor *tin_node_call(tin_tensor *result) {
  if (!tn_check_tensor("node_call", result)) return NULL;
  tn_entry entry = tn_enter();
  tn_node *node = tn_view_base(tn_peek(result));
  while (node && tn_version_of(node) && tn_version_of(node)->expression)
    node = tn_view_base(tn_version_of(node)->expression);
  if (node && (node->op != TIN_OP_AFTER || node->src[1]->op != TIN_OP_CALL))
    node = tn_fail(TIN_ERR_VALUE, "node_call: this %s is not the result of a call", tin_op_name(node->op));
  return tn_leave_with(entry, node ? wrap(node->src[1], false) : NULL);
}

static tn_node *shown_edge(void *enter_calls, tn_node *node, int i) {
  i += node->op == TIN_OP_CALL && !*(const bool *)enter_calls;
  return i < node->n_edges ? shown(node->src[i]) : NULL;
}

tin_tuple *tin_node_toposort(tin_tensor *node, bool enter_calls) {
  tn_entry entry = tn_enter();
  tn_order order = {0};
  bool sorted = tn_order_add(&order, shown_of("node_toposort", node), shown_edge, &enter_calls);
  tin_tuple *nodes = sorted ? wrap_all(order.nodes.at, order.nodes.count) : NULL;
  tn_order_free(&order);
  return tn_leave_with(entry, nodes);
}

uint64_t tin_node_id(tin_tensor *node) {
  tn_entry entry = tn_enter();
  const tn_node *inner = tn_check_node("node_id", node) ? shown(unaliased(tn_peek(node))) : NULL;
  uint64_t id = inner ? inner->serial + 1 : 0;
  tn_leave(entry);
  return id;
}

int64_t tin_node_storage(tin_tensor *node) {
  tn_entry entry = tn_enter();
  const tn_node *base = tn_check_node("node_storage", node) ? tn_view_base(unaliased(tn_peek(node))) : NULL;
  int64_t lineage = base && tn_version_of(base) ? tn_version_of(base)->lineage : 0;
  tn_leave(entry);
  return lineage;
}

tin_status tin_node_key(tin_tensor *node, uint64_t *low, uint64_t *high) {
  tn_entry entry = tn_enter();
  tn_trace trace = {0};
  bool traced = low && high && tn_trace_add(&trace, shown_of("node_key", node));
  if (traced) {
    tn_digest key = tn_trace_key(&trace);
    *low = key.word[0];
    *high = key.word[1];
  }
  tn_trace_free(&trace);
  return tn_leave_status(entry, traced ? TIN_OK : tn_failure("node_key"));
}

const char *tin_node_name(tin_tensor *node) {
  tn_entry entry = tn_enter();
  const tn_node *inner = shown_of("node_name", node);
  const char *name = NULL;
  if (inner && inner->op == TIN_OP_VARIABLE) name = tn_variable_name(inner);
  if (inner && inner->op == TIN_OP_CALL) name = tn_callee_of(inner)->runtime.call.name;
  tn_leave(entry);
  return name;
}

tin_tensor *tin_node_sink(tin_tensor *const *nodes, int n_nodes) {
  if (!tn_check_nodes("sink", nodes, n_nodes)) return NULL;
  tn_entry entry = tn_enter();
  tn_node **src = TN_SCRATCH(tn_node *, n_nodes);
  for (int i = 0; src && i < n_nodes; i++) src[i] = tn_to_pool(tn_ref(tn_node_of(nodes[i])));
  return tn_leave_with(entry, src ? tn_tensor_new(tn_sink(src, n_nodes)) : NULL);
}

static bool is_any_pending(const tn_enclosure *enclosure, const tn_node *node) {
  (void)enclosure;
  (void)node;
  return true;
}

tin_tensor *tin_node_as_call(tin_tensor *node) {
  tn_entry entry = tn_enter();
  tn_enclosure enclosure = {.is_inside = is_any_pending};
  tn_node *body = shown_of("as_call", node), *call = NULL;
  if (tn_enclose(&enclosure, &body, 1)) {
    tn_callee *callee = tn_callee_new(TN_CALL_PRECOMPILED, "program", enclosure.arguments.count);
    if (callee && tn_callee_seal(callee, body)) call = tn_call_node(callee, body, enclosure.arguments.at);
  }
  tn_enclosure_free(&enclosure);
  return tn_leave_with(entry, tn_tensor_new(call));
}

static tn_node *store_node(tin_tensor *target, tin_tensor *value) {
  tn_node *view = unaliased(tn_node_of(target)), *base = tn_view_base(view);
  tn_node *source = tn_node_of(tin_expand(tin_cast(value, target->dtype), target->shape, target->rank));
  if (!view || !source) return NULL;
  if (!tn_version_of(base) || !base->placement || tn_is_weak(base->dtype) || tn_view_repeats(view))
    return tn_fail(TIN_ERR_VALUE, "store: the target of shape %s is not distinct elements of a storage; clone it first",
                   tn_shape_of(target).text);
  tn_node *src[] = {tn_view_over(view, base, true), tn_view_as_stored(view, source)};
  return tn_node_make(&(tn_node_spec){.op = TIN_OP_STORE, .n_src = 2, .src = src});
}

tin_tensor *tin_node_store(tin_tensor *target, tin_tensor *value) {
  if (!tn_check_tensors("store", TIN_TENSORS(target, value)) || !tn_check_devices("store", TIN_TENSORS(target, value)))
    return NULL;
  tn_entry entry = tn_enter();
  return tn_leave_with(entry, tn_tensor_new(store_node(target, value)));
}

/* The write is only proposed: it advances no storage, and so changes no memory, until tin_from_node commits it. */
static tn_node *after_node(tn_node *view, const tn_node *store) {
  if (!view || !store) return NULL;
  tn_node *old = tn_view_base(view);
  tn_version *previous = tn_version_of(old);
  if (store->op != TIN_OP_STORE || !previous || tn_version_of(tn_base(store->src[0]))->lineage != previous->lineage)
    return tn_fail(TIN_ERR_VALUE, "after: needs a store to the storage of its first operand");
  tn_node *node = tn_version_pending(tn_stored(old, tn_view_over(store->src[0], old, true), store->src[1]));
  if (!node) return NULL;
  previous->is_contiguous = any_store_was_made = true;
  tn_version_become(tn_version_of(node), TN_STATE_PROPOSED);
  tn_version_of(node)->lineage = previous->lineage;
  return tn_view_over(view, node, false);
}

tin_tensor *tin_node_after(tin_tensor *base, tin_tensor *store) {
  if (!tn_check_tensor("after", base) || !tn_check_node("after", store)) return NULL;
  tn_entry entry = tn_enter();
  return tn_leave_with(entry, wrap(after_node(unaliased(tn_node_of(base)), shown(tn_node_of(store))), true));
}
