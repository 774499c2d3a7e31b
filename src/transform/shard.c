/* Sharding: each node on several devices becomes one node for each device, which computes only that device's part.
 *
 * src/ir/placement.c has already decided how each result is split. Here each op asks for its operands split to match,
 * and `fetch` supplies them from wherever they are: that one function is scatter, all-gather and all-to-all.
 *
 * Of a node on ranks, only this process's part is made, and collectives take the place of copies. */
#include "transform/shard.h"

#include "collective/graph.h"
#include "ir/evaluate.h"
#include "tensor/build.h"
#include "tinsmith/distributed.h"
#include "transform/callee.h"

enum { WHOLE = -1 };

/* Below this many elements, one round of copies beats two rounds that move less. */
enum { SMALL_ALL_REDUCE = 1 << 14 };

typedef struct sharder {
  tn_arena *arena;
  tn_map parts;        /* from a node to its array of replacements, one for each device */
  tn_map *gathered;    /* from a node that is split across ranks to the whole of it */
  tn_map *functions;   /* from a precompiled function's callee to a call of its sharded form */
  const tn_node *call; /* whose body is being sharded, if any */
} sharder;

/* Part `index` of `count` along `axis`, on `device`. */
typedef struct part_spec {
  int device, axis, index, count;
  bool by_rank; /* the part is this rank's, and `index` is 0 */
} part_spec;

static int count_of(const tn_node *node) { return node->placement ? node->placement->n_devices : 1; }
static bool is_spread(const tn_node *node) { return tn_n_parts(node->placement) > 1; }
static bool is_on_ranks(const tn_node *node) { return node->placement && node->placement->n_ranks; }
static int axis_of(const tn_node *node) { return node->placement ? node->placement->axis : WHOLE; }
static tn_node **parts_of(const sharder *s, const tn_node *node) { return tn_map_get(&s->parts, node); }
static const tn_placement *only(int device) { return tn_place(&device, 1, WHOLE); }

static part_spec whole_on(int device) { return (part_spec){device, WHOLE, 0, 1}; }

static part_spec part_request(const tn_placement *placement, int index) {
  return (part_spec){placement->devices[index], placement->axis, index, tn_n_parts(placement), placement->n_ranks > 0};
}

static part_spec along(part_spec wanted, int axis) {
  wanted.axis = axis;
  return wanted;
}

static tn_node *moved(tn_node *x, int device) {
  const tn_placement *placement = only(device);
  return placement ? tn_placed(x, placement) : NULL;
}

static tn_node *cut(tn_node *whole, part_spec wanted) {
  if (!whole || wanted.axis == WHOLE) return whole;
  tin_dim size = whole->shape[wanted.axis] / wanted.count;
  if (!wanted.by_rank) return tn_narrowed(whole, wanted.axis, wanted.index * size, size);
  /* All ranks must order their exchanges alike, so the scheduler is not told which this is. */
  tin_dim start = tn_dim(tn_mul_int(tn_scalar_slot(TIN_INDEX, -1 - tin_world_rank(), 0, wanted.count - 1), size));
  return start == TN_DIM_INVALID ? NULL : tn_narrowed(whole, wanted.axis, start, size);
}

/* Selecting, and not adding, the padded pieces keeps every bit of them. */
static tn_node *concatenated(tn_node *const *pieces, int count, int axis) {
  tn_node *whole = NULL;
  for (int i = 0; i < count; i++) {
    if (!pieces[i]) return NULL;
    tin_dim size = pieces[i]->shape[axis], before = i * size, after = (count - 1 - i) * size;
    tn_node *inside = tn_expanded(tn_const_int(TIN_BOOL, true), pieces[i]->shape, pieces[i]->rank);
    tn_node *padded = tn_padded(pieces[i], axis, before, after);
    whole = i == 0 ? padded : tn_where(tn_padded(inside, axis, before, after), padded, whole);
  }
  return tn_unary(TIN_OP_CONTIGUOUS, whole);
}

/* Each device sends only what is wanted of its own part. */
static tn_node *collected(tn_node *const *parts, int count, int axis, part_spec wanted) {
  tn_node *pieces[TN_MAX_DEVICES] = {0};
  for (int i = 0; i < count; i++)
    pieces[i] = moved(axis == wanted.axis ? parts[i] : cut(parts[i], wanted), wanted.device);
  tn_node *joined = concatenated(pieces, count, axis);
  return axis == wanted.axis ? cut(joined, wanted) : joined;
}

static tn_node *gathered_from_ranks(const sharder *s, const tn_node *node) {
  tn_node *known = tn_map_get(s->gathered, node);
  if (known) return known;
  int64_t order[TIN_MAX_RANK + 1];
  for (int i = 0; i <= node->rank; i++) order[i] = i == axis_of(node) ? 0 : i + (i < axis_of(node));
  tn_node *stacked = tn_exchanged(TN_EXCHANGE_ALL_GATHER, parts_of(s, node)[0]);
  tn_node *whole = tn_reshaped(tn_apply(TIN_OP_PERMUTE, stacked, order, node->rank + 1), node->shape, node->rank);
  return whole && tn_map_set(s->gathered, node, whole) ? whole : NULL;
}

/* Nothing says that the ranks have the same values of their own, so a whole copy of those is rank 0's. */
static bool is_broadcast(const tn_node *node) {
  return node->op == TIN_OP_COPY && is_on_ranks(node) && axis_of(node) == WHOLE && node->src[0]->placement &&
         !is_on_ranks(node->src[0]);
}

static int position_of(const tn_placement *placement, int device) {
  for (int i = 0; i < placement->n_devices; i++)
    if (placement->devices[i] == device) return i;
  return -1;
}

static tn_node *fetch(const sharder *s, tn_node *node, part_spec wanted) {
  if (node->rank == 0) wanted.axis = WHOLE;
  /* A part of a whole copy can come straight from the original. */
  while (node->op == TIN_OP_COPY && axis_of(node) == WHOLE && wanted.axis != WHOLE && !is_broadcast(node))
    node = node->src[0];
  tn_node **parts = parts_of(s, node), *base = tn_view_base(node);
  if (!node->placement) return cut(parts[0], wanted);
  int axis = axis_of(node), here = position_of(node->placement, wanted.device);
  if (axis == WHOLE && here >= 0) return cut(parts[here], wanted);
  if (axis != WHOLE && axis == wanted.axis && tn_n_parts(node->placement) == wanted.count &&
      is_on_ranks(node) == wanted.by_rank)
    return moved(parts[wanted.index], wanted.device);

  /* Data must move. A broadcast is applied where it arrives, and is never stored. */
  if (tn_max_elements(base) * wanted.count < tn_max_elements(node))
    return cut(tn_bitcast(tn_view_over(node, fetch(s, base, whole_on(wanted.device)), true), node->dtype), wanted);
  if (axis == WHOLE) return moved(cut(parts[wanted.index % count_of(node)], wanted), wanted.device);
  if (is_on_ranks(node)) return moved(cut(gathered_from_ranks(s, node), wanted), wanted.device);
  return collected(parts, count_of(node), axis, wanted);
}

/* All-reduce. Every device combines the partial results in one order, so that all get the same bits. */

static tn_node *combined(tn_node *const *partials, int count, tin_op combine, part_spec wanted) {
  tn_node *total = moved(cut(partials[0], wanted), wanted.device);
  for (int i = 1; i < count; i++) total = tn_binary(combine, total, moved(cut(partials[i], wanted), wanted.device));
  return total;
}

static int axis_to_share_out(const tn_node *x, int count) {
  if (count == 2 || tn_max_elements(x) < SMALL_ALL_REDUCE) return WHOLE;
  for (int axis = 0; axis < x->rank; axis++)
    if (!tn_dim_is_symbolic(x->shape[axis]) && x->shape[axis] % count == 0) return axis;
  return WHOLE;
}

static tn_node *partial_result(const sharder *s, const tn_node *node, int index) {
  tn_node *part = parts_of(s, node->src[0])[index];
  if (tn_is_narrow_float(node->dtype)) part = tn_cast(part, TIN_FLOAT32);
  return tn_apply(TIN_OP_REDUCE, part, node->args, node->n_args);
}

/* MPI's maximum need not pass NaN on, so only sums are left to it. */
static tn_node *reduced_over_ranks(const sharder *s, const tn_node *node) {
  tn_node *partial = partial_result(s, node, 0), *total;
  if (node->args[0] == TIN_OP_ADD && node->dtype != TIN_BOOL)
    total = tn_exchanged(TN_EXCHANGE_ALL_REDUCE, tn_cast(partial, tn_summable_dtype(node->dtype)));
  else
    total = tn_reduced(tn_exchanged(TN_EXCHANGE_ALL_GATHER, partial), (tin_op)node->args[0], 1);
  return tn_cast(tn_reshaped(total, node->shape, node->rank), node->dtype);
}

static bool all_reduce(const sharder *s, tn_node *node, tn_node **parts) {
  const tn_placement *placement = node->placement;
  int count = placement->n_devices, axis = axis_to_share_out(node, count);
  tn_node *partials[TN_MAX_DEVICES], *shares[TN_MAX_DEVICES];
  for (int i = 0; i < count; i++)
    if (!(partials[i] = partial_result(s, node, i))) return false;
  for (int i = 0; i < count; i++)
    shares[i] =
        tn_cast(combined(partials, count, (tin_op)node->args[0], along(part_request(placement, i), axis)), node->dtype);
  for (int i = 0; i < count; i++) {
    parts[i] = axis == WHOLE ? shares[i] : collected(shares, count, axis, whole_on(placement->devices[i]));
    if (!parts[i]) return false;
  }
  return true;
}

/* Ops that each device runs alone. */

/* How operand `i` must be split for `node` to be computed part by part. */
static int operand_axis(const tn_node *node, int i) {
  int axis = axis_of(node);
  if (node->op == TIN_OP_GATHER && i == 0 && axis == node->args[0]) return WHOLE;
  return axis != WHOLE && tn_is_movement(node->op) ? axis_of(node->src[0]) : axis;
}

/* The arg that holds the size of `axis`, if there is one. */
static int size_arg(const tn_node *node, int axis) {
  if (axis == WHOLE) return -1;
  if (node->op == TIN_OP_RESHAPE || node->op == TIN_OP_EXPAND || node->op == TIN_OP_IOTA) return axis;
  if (node->op == TIN_OP_PARAM || node->op == TIN_OP_EMPTY) return axis + 1;
  return node->op == TIN_OP_SHRINK ? 2 * axis + 1 : -1;
}

/* In a sharded function the first part of each argument keeps its slot, and the other parts follow all of those. */
static int slot_of_part(const tn_node *call, int slot, int index) {
  if (index == 0) return slot;
  int first = call->n_src - 1;
  for (int i = 0; i < slot; i++) first += count_of(call->src[1 + i]) - 1;
  return first + index - 1;
}

static tn_node *local_op(const sharder *s, tn_node *node, part_spec wanted) {
  tn_node *operands[3];
  int64_t args[2 * TIN_MAX_RANK + 1];
  for (int i = 0; i < node->n_src; i++) operands[i] = fetch(s, node->src[i], along(wanted, operand_axis(node, i)));
  for (int i = 0; i < node->n_args; i++)
    args[i] = i == size_arg(node, wanted.axis) ? node->args[i] / wanted.count : node->args[i];
  if (node->op == TIN_OP_PARAM)
    args[0] = s->call ? slot_of_part(s->call, (int)args[0], wanted.index) : args[0] + wanted.index;
  tn_node_spec spec = {node->op, node->dtype, node->n_src, node->n_args, operands, args, only(wanted.device)};
  return spec.placement ? tn_node_make(&spec) : NULL;
}

/* Writes. One that does not follow the split is done on a gathered copy, from which each device takes back its part. */

static tn_node *gathered_view(const sharder *s, tn_node *view, int device) {
  tn_node *base = moved(fetch(s, tn_base(view), whole_on(device)), device);
  return tn_view_over(view, base && tn_is_movement(base->op) ? tn_unary(TIN_OP_CONTIGUOUS, base) : base, true);
}

static bool is_call(const tn_node *node, tn_call_kind kind) {
  return node->op == TIN_OP_CALL && tn_callee_of(node)->runtime.kind == kind;
}

/* A named call comes here only if each device can run it on its own parts. Nothing is known of a user's kernel. */
static tn_node *local_argument(const sharder *s, const tn_node *call, int i, part_spec wanted) {
  tn_node *argument = call->src[1 + i];
  if (is_call(call, TN_CALL_NAMED))
    return fetch(s, argument, argument->shape[wanted.axis] > 1 ? wanted : whole_on(wanted.device));
  bool written = tn_callee_of(call)->written[i];
  return written ? gathered_view(s, argument, wanted.device) : fetch(s, argument, whole_on(wanted.device));
}

static tn_node *local_call(const sharder *s, tn_node *call, part_spec wanted) {
  tn_node **operands = TN_ARENA_NEW(s->arena, tn_node *, call->n_src);
  if (!operands) return NULL;
  operands[0] = call->src[0];
  for (int i = 0; i + 1 < call->n_src; i++) operands[1 + i] = local_argument(s, call, i, wanted);
  tn_node_spec spec = {TIN_OP_CALL, TIN_VOID,   call->n_src,         call->n_args,
                       operands,    call->args, only(wanted.device), call->payload};
  return spec.placement ? tn_node_make(&spec) : NULL;
}

static tn_node *local_after(const sharder *s, tn_node *after, part_spec wanted) {
  tn_node *write = after->src[1];
  if (is_call(write, TN_CALL_PRECOMPILED))
    return tn_call_result(parts_of(s, write)[0], slot_of_part(write, (int)after->args[0], wanted.index));
  tn_node *own = moved(fetch(s, after->src[0], wanted), wanted.device), *done;
  if (write->op == TIN_OP_CALL) {
    done = tn_call_result(local_call(s, write, wanted), (int)after->args[0]);
    if (is_call(write, TN_CALL_NAMED)) return done;
  } else if (axis_of(write->src[0]) != WHOLE) {
    part_spec in_view = along(wanted, axis_of(write->src[0]));
    return tn_stored(own, fetch(s, write->src[0], in_view), fetch(s, write->src[1], in_view));
  } else {
    tn_node *view = gathered_view(s, write->src[0], wanted.device);
    done = tn_stored(tn_base(view), view, fetch(s, write->src[1], whole_on(wanted.device)));
  }
  return wanted.axis == WHOLE ? done : tn_stored(own, own, cut(done, wanted));
}

/* Precompiled functions. One call serves all devices: it takes every part of every argument. */

static bool shard_graph(sharder *s, tn_graph *graph);

/* A call of the sharded body on `arguments`. Recursion here is as deep as calls are nested. */
static tn_node *sharded_function(const sharder *s, const tn_node *call, tn_node *const *arguments, int count) {
  const tn_callee *callee = tn_callee_of(call);
  tn_graph body = {.n_effects = call->src[0]->n_src, .effects = call->src[0]->src};
  tn_callee *sharded = tn_callee_new(TN_CALL_PRECOMPILED, callee->runtime.call.name, count);
  if (!sharded || !shard_graph(&(sharder){s->arena, .functions = s->functions, .call = call}, &body)) return NULL;
  sharded->runtime.repetition = callee->runtime.repetition;
  for (int slot = 0; slot < callee->n_arguments; slot++)
    for (int i = 0; i < count_of(call->src[1 + slot]); i++)
      sharded->written[slot_of_part(call, slot, i)] = callee->written[slot];
  tn_node *sink = tn_sink(body.effects, body.n_effects);
  return tn_callee_seal(sharded, sink) ? tn_call_node(sharded, sink, arguments) : NULL;
}

static tn_node *call_on_parts(const sharder *s, const tn_node *call) {
  int n_arguments = call->n_src - 1, count = slot_of_part(call, n_arguments, 1);
  tn_node **arguments = TN_ARENA_NEW(s->arena, tn_node *, count);
  if (!arguments) return NULL;
  for (int slot = 0; slot < n_arguments; slot++)
    for (int i = 0; i < count_of(call->src[1 + slot]); i++) {
      tn_node *part = parts_of(s, call->src[1 + slot])[i];
      /* A part that stays on the device of the whole is only a view of that. */
      bool needs_memory = tn_callee_of(call)->written[slot] && !tn_view_is_whole(part);
      arguments[slot_of_part(call, slot, i)] = needs_memory ? tn_unary(TIN_OP_CONTIGUOUS, part) : part;
    }
  const tn_node *earlier = tn_map_get(s->functions, call->payload);
  if (earlier) return tn_call_node(tn_callee_of(earlier), earlier->src[0], arguments);
  tn_node *first = sharded_function(s, call, arguments, count);
  return first && tn_map_set(s->functions, call->payload, first) ? first : NULL;
}

/* The walk. */

static bool has_shared_operand(const tn_node *node) {
  for (int i = node->op == TIN_OP_CALL; i < node->n_src; i++)
    if (is_spread(node->src[i])) return true;
  return false;
}

static tn_node *with_local_edges(const sharder *s, tn_node *node) {
  tn_node **edges = TN_ARENA_NEW(s->arena, tn_node *, node->n_edges);
  for (int i = 0; edges && i < node->n_edges; i++)
    edges[i] = i == 0 && node->op == TIN_OP_CALL ? node->src[0] : parts_of(s, node->src[i])[0];
  return edges ? tn_with_edges(node, edges) : NULL;
}

static bool is_shared_write(const tn_node *node) {
  return (node->op == TIN_OP_STORE || node->op == TIN_OP_CALL) && has_shared_operand(node);
}

static tn_node *local_part(const sharder *s, tn_node *node, int index) {
  if (is_shared_write(node) && is_call(node, TN_CALL_PRECOMPILED)) return index == 0 ? call_on_parts(s, node) : node;
  if (is_shared_write(node)) return node; /* its AFTERs make it, for their own devices */
  bool after_shared_write = node->op == TIN_OP_AFTER && is_shared_write(node->src[1]);
  if (!is_spread(node) && !has_shared_operand(node) && !after_shared_write) return with_local_edges(s, node);
  part_spec wanted = part_request(node->placement, index);
  if (node->op == TIN_OP_COPY) {
    tn_node *own = moved(fetch(s, node->src[0], wanted), wanted.device);
    return is_broadcast(node) ? tn_exchanged(TN_EXCHANGE_BROADCAST, own) : own;
  }
  return node->op == TIN_OP_AFTER ? local_after(s, node, wanted) : local_op(s, node, wanted);
}

static bool shard_node(sharder *s, tn_node *node) {
  tn_node **parts = TN_ARENA_NEW(s->arena, tn_node *, count_of(node));
  if (!parts || !tn_map_set(&s->parts, node, parts)) return false;
  if (node->op == TIN_OP_REDUCE && axis_of(node) == WHOLE && axis_of(node->src[0]) != WHOLE)
    return is_on_ranks(node) ? (parts[0] = reduced_over_ranks(s, node)) != NULL : all_reduce(s, node, parts);
  for (int i = 0; i < count_of(node); i++)
    if (!(parts[i] = local_part(s, node, i))) return false;
  return true;
}

static bool replace_roots(const sharder *s, tn_graph *graph) {
  tn_nodes results = {0}, effects = {0};
  TN_LIST(int) slots = {0}, devices = {0};
  for (int i = 0; i < graph->n_results; i++) {
    tn_node *result = graph->results[i];
    for (int j = 0; j < count_of(result); j++) {
      int device = count_of(result) > 1 ? result->placement->devices[j] : graph->result_devices[i];
      if (!TN_ARENA_PUSH(s->arena, &results, parts_of(s, result)[j]) ||
          !TN_ARENA_PUSH(s->arena, &slots, graph->result_slots[i] + j) || !TN_ARENA_PUSH(s->arena, &devices, device))
        return false;
    }
  }
  for (int i = 0; i < graph->n_effects; i++)
    for (int j = 0; j < count_of(graph->effects[i]); j++)
      if (!TN_ARENA_PUSH(s->arena, &effects, parts_of(s, graph->effects[i])[j])) return false;

  graph->n_results = results.count;
  graph->results = results.at;
  graph->result_slots = slots.at;
  graph->result_devices = devices.at;
  graph->n_effects = effects.count;
  graph->effects = effects.at;
  return true;
}

static bool sort_graph(const tn_graph *graph, tn_arena *arena, tn_nodes *order) {
  tn_node **roots = TN_ARENA_NEW(arena, tn_node *, graph->n_results + graph->n_effects);
  if (!roots) return false;
  for (int i = 0; i < graph->n_results; i++) roots[i] = graph->results[i];
  for (int i = 0; i < graph->n_effects; i++) roots[graph->n_results + i] = graph->effects[i];
  return tn_toposort(roots, graph->n_results + graph->n_effects, false, order);
}

static bool shard_graph(sharder *s, tn_graph *graph) {
  tn_nodes order = {0};
  tn_map gathered = {0};
  s->gathered = &gathered;
  bool ok = sort_graph(graph, s->arena, &order), needed = false;
  for (int i = 0; ok && i < order.count; i++) needed |= is_spread(order.at[i]);
  for (int i = 0; ok && needed && i < order.count; i++) ok = shard_node(s, order.at[i]);
  ok = ok && (!needed || replace_roots(s, graph)) && tn_arrange_exchanges(graph, s->arena);
  tn_map_free(&gathered);
  tn_map_free(&s->parts);
  tn_free(order.at);
  return ok;
}

bool tn_shard_graph(tn_graph *graph, tn_arena *arena) {
  tn_map functions = {0};
  bool ok = shard_graph(&(sharder){arena, .functions = &functions}, graph);
  tn_map_free(&functions);
  return ok;
}
