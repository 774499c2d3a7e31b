/* Makes a value for each node, and turns writes from functions into updates of an array.
 *
 * In the graph, a write gives a new tensor and leaves the old one alone. It may reuse the old one's array if it is one
 * of the graph's effects, or if the array is an intermediate that no other write has taken. Otherwise it gets a copy.
 */
#include "schedule/scheduler.h"

typedef struct value_builder {
  tn_scheduler *s;
  tn_value **values; /* by the positions of their nodes */
  tn_map effect;     /* from a version of a PARAM to the STORE or CALL that overwrites it in place */
  tn_map result;     /* the set of result nodes */
} value_builder;

static tn_value *value_of(const value_builder *b, const tn_node *node) { return b->values[node->position]; }

tn_array *tn_new_array(tn_scheduler *s, const tn_value *origin) {
  tn_array *array = TN_ARENA_NEW(&s->arena, tn_array, 1);
  if (!array || !TN_ARENA_PUSH(&s->arena, &s->arrays, array)) {
    s->failed = true;
    return NULL;
  }
  *array = (tn_array){.id = s->arrays.count - 1, .slot = -1, .buffer = -1, .like = origin->node, .origin = origin};
  array->device = origin->device;
  return array;
}

static tn_value *new_value(tn_scheduler *s, tin_op op, tn_node *node, int n_src) {
  tn_value *v = TN_ARENA_NEW(&s->arena, tn_value, 1);
  tn_value **src = TN_ARENA_NEW(&s->arena, tn_value *, n_src);
  if (!v || !src) {
    s->failed = true;
    return NULL;
  }
  *v = (tn_value){.op = op, .node = node, .elements = tn_max_elements(node), .n_src = n_src, .src = src};
  v->device = node->placement ? node->placement->devices[0] : -1;
  return v;
}

/* Gives `v` its place in the order, which must come after that of its operands. */
static tn_value *enlist(tn_scheduler *s, tn_value *v) {
  if (!v) return NULL;
  v->id = s->values.count;
  tn_find_varying_axes(v);
  tn_find_coding(v);
  return TN_APPEND(s, &s->values, v) ? NULL : v;
}

tn_value *tn_new_copy(tn_scheduler *s, tn_value *from) {
  tn_value *copy = new_value(s, TIN_OP_CONTIGUOUS, from->node, 1);
  if (!copy) return NULL;
  copy->src[0] = from;
  copy->device = from->device;
  copy->array = tn_new_array(s, copy);
  return copy->array ? enlist(s, copy) : NULL;
}

bool tn_overwrites(const tn_value *writer, int i) {
  if (writer->op == TIN_OP_CALL) return ((const tn_call *)writer->node->payload)->written[i];
  return i == 0 && (writer->op == TIN_OP_SCATTER || (writer->op == TIN_OP_AFTER && writer->n_src == 2));
}

tn_value *tn_current(tn_value *v, int device) {
  if (v->snapshot) v = v->snapshot;
  for (tn_value *replica = v; replica; replica = replica->replica)
    if (replica->device == device) return replica;
  return v;
}

/* The value whose array `writer` updates, given that it starts from `base`. `write` is its STORE or CALL. */
static tn_value *take_target(value_builder *b, tn_value *writer, tn_node *base, const tn_node *write) {
  tn_value *target = value_of(b, base);
  bool is_effect = write && tn_map_get(&b->effect, base) == write;
  bool is_scratch = target->array && target->array->slot < 0 && !tn_map_get(&b->result, base);
  if (target->overwriter || !(is_effect || is_scratch)) target = tn_new_copy(b->s, target);
  if (!target) return NULL;
  target->overwriter = writer;
  target->array->needed = true;
  return target;
}

static tn_value *build_scatter(value_builder *b, tn_node *scatter, const tn_node *write) {
  tn_value *v = new_value(b->s, TIN_OP_SCATTER, scatter, 3);
  if (!v || !(v->src[0] = take_target(b, v, scatter->src[0], write))) return NULL;
  for (int i = 1; i < 3; i++) v->src[i] = value_of(b, scatter->src[i]);
  v->array = v->src[0]->array;
  return v;
}

static tn_value *build_store(value_builder *b, tn_node *after) {
  tn_node *base = after->src[0], *store = after->src[1], *stored = store->src[1];
  if (tn_base(store->src[0]) != base) return tn_fail(TIN_ERR_VALUE, "after: the store writes to another tensor");

  /* x = scatter(x, ...) touches only the scattered elements. */
  if (store->src[0] == base && stored->op == TIN_OP_SCATTER && stored->src[0] == base)
    return build_scatter(b, stored, store);

  tn_value *v = new_value(b->s, TIN_OP_AFTER, after, 2);
  if (!v || !(v->src[0] = take_target(b, v, base, store))) return NULL;
  v->src[1] = value_of(b, stored);
  v->array = v->src[0]->array;
  return v;
}

static tn_value *build_call(value_builder *b, tn_node *call) {
  tn_value *v = new_value(b->s, TIN_OP_CALL, call, call->n_src - 1);
  for (int i = 0; v && i < v->n_src; i++) {
    tn_node *argument = call->src[i + 1];
    if (!tn_overwrites(v, i)) {
      v->src[i] = value_of(b, argument);
      continue;
    }
    if (!(v->src[i] = take_target(b, v, tn_base(argument), call))) return NULL;
    v->src[i]->array->dense = true;
  }
  return v;
}

static tn_value *build_call_output(value_builder *b, tn_node *after) {
  tn_value *call = value_of(b, after->src[1]);
  int argument = (int)after->args[0];
  bool written = tn_overwrites(call, argument);
  tn_value *v = new_value(b->s, written ? TIN_OP_AFTER : TIN_OP_CONTIGUOUS, after, 1);
  if (!v) return NULL;
  v->src[0] = written ? call : value_of(b, after->src[0]);
  if (written) v->array = call->src[argument]->array;
  return v;
}

static tn_value *build_plain(value_builder *b, tn_node *node) {
  /* What belongs to no device is computed where it is wanted, so its COPY is as free as a cast to its own dtype. */
  bool is_pinning = node->op == TIN_OP_COPY && !node->src[0]->placement;
  tn_value *v = new_value(b->s, is_pinning ? TIN_OP_CAST : node->op, node, node->n_src);
  if (!v) return NULL;
  for (int i = 0; i < node->n_src; i++) v->src[i] = value_of(b, node->src[i]);
  if (node->op != TIN_OP_PARAM && node->op != TIN_OP_EMPTY) return v;

  if (!(v->array = tn_new_array(b->s, v))) return NULL;
  v->array->dense = true;
  if (node->op == TIN_OP_PARAM) v->array->slot = (int)node->args[0];
  return v;
}

static tn_value *build_value(value_builder *b, tn_node *node) {
  switch (node->op) {
  case TIN_OP_SCATTER: return build_scatter(b, node, NULL);
  case TIN_OP_CALL: return build_call(b, node);
  case TIN_OP_AFTER: return node->src[1]->op == TIN_OP_CALL ? build_call_output(b, node) : build_store(b, node);
  default: return build_plain(b, node);
  }
}

/* A scatter's, scan's or sort's array, laid out densely, already is any reshape of it. No copy could be fused there. */
static tn_value *skip_copies(tn_value *result) {
  tn_value *v = result;
  while (!v->array && (v->op == TIN_OP_RESHAPE || v->op == TIN_OP_CONTIGUOUS)) v = v->src[0];
  bool has_own_loop = v->op == TIN_OP_SCATTER || v->op == TIN_OP_SCAN || v->op == TIN_OP_ARGSORT;
  bool is_free = !v->array || (v->array->slot < 0 && !v->overwriter);
  return has_own_loop && is_free ? v : result;
}

static bool bind_result(value_builder *b, tn_node *node, int number, bool is_forward) {
  int slot = b->s->graph->result_slots[number], device = b->s->graph->result_devices[number];
  tn_value *v = skip_copies(value_of(b, node));
  bool computed_here = v->array ? v->array->slot < 0 && !v->overwriter : v->n_src > 0 && !tn_is_movement(v->op);
  /* The memory of a backward result does not exist yet in the forward pass. */
  if (!is_forward && (v->array ? v->array->origin : v)->is_forward) computed_here = false;
  if (!computed_here || (v->device >= 0 && v->device != device)) v = tn_new_copy(b->s, v);
  if (!v || (!v->array && !(v->array = tn_new_array(b->s, v)))) return false;
  v->device = device;
  v->is_sink = true;
  v->is_forward = is_forward;
  v->array->slot = slot;
  v->array->dense = true;
  return true;
}

static bool note_sinks(value_builder *b, tn_node *const *roots) {
  const tn_graph *graph = b->s->graph;
  for (int i = 0; i < graph->n_results; i++)
    if (!tn_map_set(&b->result, roots[i], roots[i])) return false;
  for (int i = 0; i < graph->n_effects; i++)
    for (tn_node *after = roots[graph->n_results + i]; after->op == TIN_OP_AFTER; after = after->src[0])
      if (!tn_map_set(&b->effect, after->src[0], after->src[1])) return false;
  return true;
}

static void mark_forward_pass(const tn_values *values) {
  for (int i = values->count - 1; i >= 0; i--) {
    const tn_value *v = values->at[i];
    for (int j = 0; j < v->n_src; j++) {
      v->src[j]->is_forward |= v->is_forward;
      v->src[j]->is_awaited |= v->is_awaited;
    }
  }
}

static bool build_all(value_builder *b, tn_node *const *roots, const tn_nodes *order) {
  const tn_graph *graph = b->s->graph;
  for (int i = 0; i < order->count; i++) {
    tn_node *node = order->at[i];
    if (node->op != TIN_OP_STORE && !(b->values[i] = enlist(b->s, build_value(b, node)))) return false;
  }
  int n_forward_results = graph->n_results - graph->n_backward_results;
  for (int i = 0; i < n_forward_results; i++)
    if (!bind_result(b, roots[i], i, true)) return false;
  bool host_waits = graph->has_passes && graph->has_record && !tn_target(b->s, graph->record_device)->host_memory;
  for (int i = 0; i < graph->n_effects; i++) {
    tn_value *effect = value_of(b, roots[graph->n_results + i]);
    effect->is_sink = effect->is_forward = true;
    effect->is_awaited = host_waits && i >= graph->n_effects - TN_FAULT_WORDS;
  }
  mark_forward_pass(&b->s->values);
  for (int i = n_forward_results; i < graph->n_results; i++)
    if (!bind_result(b, roots[i], i, false)) return false;
  for (int i = graph->n_results + graph->n_effects; i < tn_n_roots(graph); i++)
    if (TN_APPEND(b->s, &b->s->rounded, value_of(b, roots[i]))) return false;
  return true;
}

bool tn_build_values(tn_scheduler *s, tn_node *const *roots) {
  value_builder b = {.s = s};
  tn_nodes order = {0};
  bool ok = note_sinks(&b, roots) && tn_toposort(roots, tn_n_roots(s->graph), false, &order) &&
            (b.values = TN_NEW(tn_value *, order.count)) && build_all(&b, roots, &order);
  tn_free(order.at);
  tn_free(b.values);
  tn_map_free(&b.effect);
  tn_map_free(&b.result);
  return ok;
}
