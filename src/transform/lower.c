/* Deciding the fate of each call: it stays a step of its own, or its body takes its place. Recursion here is as deep as
 * calls are nested. */
#include "transform/lower.h"

#include "runtime/program.h"
#include "tensor/build.h"
#include "tensor/order.h"
#include "transform/checks.h"
#include "transform/control.h"
#include "transform/spelled_attention.h"

enum { MAX_NESTING = 200 };

typedef struct call_lowering {
  tn_map kept_calls; /* from a call that stays to the same call with outputs of its own */
  tn_map flat_nodes; /* what needs no more work */
  tn_map loops;      /* from the key of a loop to the first call that has it */
  int depth;
} call_lowering;

static bool flatten(call_lowering *state, tn_node **roots, int n_roots);
static bool lower(call_lowering *state, tn_node **roots, int n_roots);

static bool is_tensor(const tn_node *argument) { return argument->dtype != TIN_INDEX; }

static bool has_shared_argument(const tn_node *call) {
  for (int i = 1; i < call->n_src; i++)
    if (tn_n_parts(call->src[i]->placement) > 1) return true;
  return false;
}

/* Sharding looks into a body only if an argument leads it there. Sets `*hides` if it would miss something. */
static bool find_hidden_sharding(tn_node *call, bool *hides) {
  tn_nodes order = {0};
  bool ok = has_shared_argument(call) || tn_toposort(call->src, 1, true, &order);
  for (int i = 0; ok && i < order.count; i++) *hides |= tn_n_parts(order.at[i]->placement) > 1;
  tn_free(order.at);
  return ok;
}

/* Whether each device can run the named call on its own parts of the arguments. */
static bool is_separable(const tn_node *call) {
  const tn_callee *callee = tn_callee_of(call);
  int axis = call->placement->axis;
  if (axis < 0 || !(callee->named->separable_axes >> axis & 1)) return false;
  for (int i = 0; i < callee->n_explicit_slots; i++) {
    const tn_node *argument = call->src[1 + i];
    bool fits = callee->written[i]
                    ? argument->placement == call->placement
                    : argument->shape[axis] == 1 || argument->shape[axis] % tn_n_parts(call->placement) == 0;
    if (!fits) return false;
  }
  return true;
}

static bool stays_a_call(tn_node *call) {
  const tn_callee *callee = tn_callee_of(call);
  if (tn_is_kernel(callee)) return true;
  if (!call->placement) return false;
  if (callee->named) return (!has_shared_argument(call) || is_separable(call)) && tn_is_claimed(call);
  bool hides = false;
  return callee->precompile && find_hidden_sharding(call, &hides) && !hides;
}

static bool is_constant_input(const tn_node *call, int slot) {
  const tn_node *argument = call->src[1 + slot];
  return tn_callee_of(call)->precompile && argument->op == TIN_OP_CONST && is_tensor(argument);
}

static bool repeats(const tn_node *call) { return tn_callee_of(call)->runtime.repetition.repeats; }

/* Ends the `effects` of a call's body with writes to further outputs, for the verdict of its checks if it has any. A
 * loop keeps the verdict of the first trip that fails. */
static tn_node *with_verdict(const tn_node *call, tn_node **effects, int count) {
  tn_node *words[TN_FAULT_WORDS];
  const tn_placement *home = tn_with_axis(call->placement, -1);
  if (!home || !tn_lower_body_checks(effects, count, home, words)) return NULL;
  tn_node *evidence =
      tn_leaf(TIN_OP_PARAM, call->n_src - 1 + offsetof(tn_fault, value) / sizeof(int64_t), NULL, 0, TIN_INT64, home);
  tn_node *has_failed = tn_binary(TIN_OP_NE, evidence, tn_const_int(TIN_INT64, TN_NO_EVIDENCE));
  for (int word = 0; words[0] && word < TN_FAULT_WORDS; word++) {
    tn_node *output = tn_leaf(TIN_OP_PARAM, call->n_src - 1 + word, NULL, 0, TIN_INT64, home);
    effects[count++] =
        tn_stored(output, output, repeats(call) ? tn_where(has_failed, output, words[word]) : words[word]);
  }
  return tn_sink(effects, count);
}

/* The body of a precompiled call as the runtime takes it: writes to parameters that all have a device. Arguments that
 * are constants become part of it. */
static tn_node *lower_body(call_lowering *state, tn_node *call) {
  const tn_callee *callee = tn_callee_of(call);
  tn_node *body = call->src[0], **effects = TN_SCRATCH(tn_node *, body->n_src + TN_FAULT_WORDS);
  tn_nodes order = {0};
  tn_map placed = {0};
  bool ok = effects && tn_toposort(&body, 1, false, &order);
  for (int i = 0; ok && i < order.count; i++) {
    tn_node *node = order.at[i];
    if (node->op != TIN_OP_PARAM) continue;
    const tn_placement *placement = call->src[1 + node->args[0]]->placement;
    tn_node *parameter = tn_leaf(TIN_OP_PARAM, node->args[0], node->shape, node->rank, node->dtype, placement);
    if (is_constant_input(call, (int)node->args[0])) parameter = call->src[1 + node->args[0]];
    ok = parameter && tn_map_set(&placed, node, parameter);
  }
  ok = ok && tn_substitute(&body, 1, &placed);
  tn_free(order.at);
  tn_map_free(&placed);

  for (int slot = 0, position = 0; ok && slot < callee->n_arguments; slot++) {
    if (!callee->written[slot]) continue;
    tn_node *value = body->src[position];
    const tn_placement *placement = call->src[1 + slot]->placement;
    tn_node *output = tn_leaf(TIN_OP_PARAM, slot, value->shape, value->rank, value->dtype, placement);
    ok = (effects[position++] =
              callee->is_output[slot] ? tn_stored(output, output, tn_placed(value, placement)) : value);
  }
  return ok && lower(state, effects, body->n_src) ? with_verdict(call, effects, body->n_src) : NULL;
}

static bool find_unused_arguments(tn_callee *callee, tn_node *body) {
  tn_nodes order = {0};
  bool *unused = callee->is_unused = TN_ARENA_NEW(&callee->arena, bool, callee->n_arguments);
  bool ok = unused && tn_toposort(&body, 1, false, &order);
  for (int slot = 0; ok && slot < callee->n_arguments; slot++) unused[slot] = !callee->written[slot];
  for (int i = 0; ok && i < order.count; i++)
    if (order.at[i]->op == TIN_OP_PARAM) unused[order.at[i]->args[0]] = false;
  if (ok && callee->runtime.repetition.is_tested) unused[tn_carry_slot(TN_FLAG_CARRY)] = false;
  tn_free(order.at);
  return ok;
}

/* A call of the lowered body with `placeholder` for each argument. The cache must not keep the user's gradient rule
 * alive, so it has a callee of its own. */
static tn_node *make_template(call_lowering *state, tn_node *call, tn_node *placeholder) {
  const tn_callee *callee = tn_callee_of(call);
  tn_node *body = lower_body(state, call);
  if (!body) return NULL;
  int count = callee->n_arguments + body->n_src - call->src[0]->n_src;
  tn_node **arguments = TN_SCRATCH(tn_node *, count);
  tn_callee *lowered = tn_callee_new(TN_CALL_PRECOMPILED, callee->runtime.call.name, count);
  if (!arguments || !lowered) return NULL;
  lowered->runtime.repetition = callee->runtime.repetition;
  lowered->gives_verdict = count > callee->n_arguments;
  for (int slot = 0; slot < count; slot++) {
    lowered->written[slot] = slot >= callee->n_arguments || callee->written[slot];
    arguments[slot] = placeholder;
  }
  return find_unused_arguments(lowered, body) && tn_callee_seal(lowered, body) ? tn_call_node(lowered, body, arguments)
                                                                               : NULL;
}

/* Equal functions get the very same body, which the runtime therefore schedules once. */
static tn_node *precompiled(call_lowering *state, tn_node *call) {
  int count = tn_callee_of(call)->n_arguments;
  tn_node **arguments = TN_SCRATCH(tn_node *, count + TN_FAULT_WORDS), *nothing = tn_index(0);
  if (!arguments || !nothing) return NULL;
  tn_digest key = tn_callee_of(call)->key;
  for (int slot = 0; slot < count; slot++) {
    tn_node *argument = call->src[1 + slot];
    arguments[slot] = is_constant_input(call, slot) ? nothing : argument;
    tn_digest_int(&key, (uintptr_t)argument->placement);
    if (arguments[slot] != argument) tn_digest_int(&key, (uint64_t)tn_const_value(argument).i);
  }
  for (int id = 0; id < TN_N_OPTIONS; id++) tn_digest_int(&key, (uint64_t)tn_option(id));
  tn_node *template = tn_recall_call(key);
  if (!template && (template = make_template(state, call, nothing))) tn_remember_call(key, template);
  /* What the body does not read, such as a view of a cache that it writes as a whole, is not computed or copied. */
  for (int slot = 0; template && slot < count; slot++) {
    const tn_node *x = arguments[slot];
    if (!tn_callee_of(template)->is_unused[slot] || !is_tensor(x)) continue;
    const tn_placement *devices = tn_with_axis(x->placement, -1);
    arguments[slot] = devices ? tn_fresh_empty(NULL, 0, x->dtype, devices) : NULL;
  }
  for (int slot = count; template && slot < tn_callee_of(template)->n_arguments; slot++) {
    const tn_placement *home = tn_with_axis(call->placement, -1);
    if (!home) return NULL;
    arguments[slot] = repeats(call) ? tn_placed(tn_const_int(TIN_INT64, TN_NO_EVIDENCE), home)
                                    : tn_fresh_empty(NULL, 0, TIN_INT64, home);
  }
  return template ? tn_call_node(tn_callee_of(template), template->src[0], arguments) : NULL;
}

/* A user's kernel has constant strides, so it gets each symbolic size padded to its upper bound. */
static bool is_padded(const tn_node *call, int slot) {
  return tn_is_kernel(tn_callee_of(call)) && tn_has_symbolic_size(call->src[1 + slot]);
}

static tn_node *padded_to_bounds(tn_node *x) {
  for (int axis = 0; x && axis < x->rank; axis++)
    x = tn_padded(x, axis, 0, tn_dim_sub(tn_dim_hi(x->shape[axis]), x->shape[axis]));
  return tn_unary(TIN_OP_CONTIGUOUS, x);
}

/* The base of `argument`, once it has taken the part in use of what a kernel wrote to `padded`. */
static tn_node *written_back(tn_node *argument, tn_node *padded) {
  for (int axis = 0; axis < argument->rank; axis++) padded = tn_narrowed(padded, axis, 0, argument->shape[axis]);
  tn_node *base = tn_base(argument);
  if (!padded || base->op == TIN_OP_EMPTY) return tn_reshaped(padded, base->shape, base->rank);
  return tn_stored(base, argument, padded);
}

/* `call` with a device for each argument, and with memory of its own for each EMPTY that it writes. */
static tn_node *with_memory(tn_node *call) {
  tn_callee *callee = tn_callee_of(call);
  tn_node **arguments = TN_SCRATCH(tn_node *, callee->n_arguments);
  const tn_placement *home = arguments ? tn_with_axis(call->placement, -1) : NULL;
  if (!home) return NULL;
  for (int i = 0; i < callee->n_arguments; i++) {
    tn_node *x = arguments[i] = call->src[1 + i];
    const tn_placement *placement = x->placement ? x->placement : home;
    if (x->op == TIN_OP_EMPTY && callee->written[i])
      arguments[i] = tn_fresh_empty(x->shape, x->rank, x->dtype, placement);
    else if (is_tensor(x) && !is_constant_input(call, i))
      arguments[i] = tn_placed(x, placement);
    if (is_padded(call, i)) arguments[i] = padded_to_bounds(arguments[i]);
  }
  return tn_call_node(callee, call->src[0], arguments);
}

/* A loop that was built twice, as for a backward op of PyTorch's, is one node on the same arguments, and so runs once.
 */
static tn_node *shared_loop(call_lowering *state, tn_node *call) {
  tn_digest key = tn_callee_of(call)->key;
  const tn_node *first = tn_map_get(&state->loops, tn_digest_word(key));
  if (first && tn_digest_equal(tn_callee_of(first)->key, key))
    return tn_call_node(tn_callee_of(first), first->src[0], call->src + 1);
  return tn_map_set(&state->loops, tn_digest_word(key), call) ? call : NULL;
}

/* Gives a CALL if it stays, or else the SINK of its values. */
static tn_node *lower_call(call_lowering *state, tn_node *call) {
  tn_node *known = tn_map_get(&state->kept_calls, call);
  if (known) return known;
  const tn_callee *callee = tn_callee_of(call);
  if (callee->loop) return shared_loop(state, call); /* which stays as it is until all its readers are known */
  if (tn_is_kernel(callee) && !call->placement)
    return tn_fail(TIN_ERR_VALUE, "%s: none of the kernel's arguments has a device", callee->runtime.call.name);

  if (!stays_a_call(call)) {
    const char *origin = tn_use_origin(call->origin);
    tn_node *values = tn_instantiate(call, call->src + 1);
    tn_use_origin(origin);
    return values && flatten(state, &values, 1) ? values : NULL;
  }
  tn_node *kept = with_memory(call);
  if (kept && callee->precompile) kept = precompiled(state, kept);
  return kept && tn_to_pool(tn_ref(call)) && tn_map_set(&state->kept_calls, call, kept) ? kept : NULL;
}

/* One graph that is being flattened. */
typedef struct walk {
  tn_order order;
  tn_node **flat; /* for each node, */
  int *n_readers; /* likewise; being a root counts as one */
} walk;

static bool has_no_other_readers(void *context, const tn_node *node, int n_readers) {
  const walk *graph = context;
  int position = tn_order_find(&graph->order, node);
  return position >= 0 && graph->n_readers[position] <= n_readers;
}

/* Leaves `*fused` NULL unless `sum` ends an attention that can become the named call. */
static bool fuse_attention(call_lowering *state, walk *graph, tn_node *sum, tn_node **fused) {
  tn_spelled_attention found = {has_no_other_readers, graph};
  if (!tn_find_attention(sum, &found)) return true;
  for (int i = 0; i < TN_SPELLED_OPERANDS; i++) {
    int position = found.operands[i] ? tn_order_find(&graph->order, found.operands[i]) : -1;
    if (position >= 0) found.operands[i] = graph->flat[position];
  }
  const char *origin = tn_use_origin(sum->origin);
  bool ok = tn_fuse_attention(&found, fused);
  tn_use_origin(origin);
  return ok && (!*fused || flatten(state, fused, 1));
}

static tn_node *flatten_node(call_lowering *state, walk *graph, tn_node *node) {
  const tn_order *order = &graph->order;
  tn_node *const *flat = graph->flat, *fused = NULL;
  if (!fuse_attention(state, graph, node, &fused)) return NULL;
  if (fused) return fused;
  if (node->op == TIN_OP_AFTER && node->src[1]->op == TIN_OP_CALL) {
    tn_node *call = flat[tn_order_find(order, node->src[1])];
    int slot = (int)node->args[0];
    if (call->op == TIN_OP_CALL && is_padded(node->src[1], slot))
      return written_back(flat[tn_order_find(order, node->src[1]->src[1 + slot])], tn_call_result(call, slot));
    if (call->op == TIN_OP_CALL) return tn_call_result(call, slot);
    return tn_placed(call->src[tn_body_position(tn_callee_of(node->src[1]), slot)], node->placement);
  }
  if (!(node = tn_order_rebuild(order, flat, node))) return NULL;
  switch (node->op) {
  case TIN_OP_DETACH:
  case TIN_OP_CONTIGUOUS_BACKWARD: return node->src[0];
  case TIN_OP_COPY: return node->src[0]->placement == node->placement ? node->src[0] : node;
  case TIN_OP_CALL: return lower_call(state, node);
  default: return node;
  }
}

/* What an inlined body reads from its caller is flat already. */
static tn_node *unflattened_edge(void *flat_nodes, tn_node *node, int i) {
  return tn_map_get(flat_nodes, node) ? NULL : tn_plain_edge(node, i);
}

static bool start_walk(call_lowering *state, tn_node *const *roots, int n_roots, walk *graph) {
  tn_order *order = &graph->order;
  for (int i = 0; i < n_roots; i++)
    if (!tn_order_add(order, roots[i], unflattened_edge, &state->flat_nodes)) return false;
  graph->flat = TN_SCRATCH(tn_node *, order->nodes.count);
  graph->n_readers = TN_SCRATCH(int, order->nodes.count);
  if (!graph->flat || !graph->n_readers) return false;
  for (int i = 0; i < n_roots; i++) graph->n_readers[tn_order_find(order, roots[i])]++;
  for (int i = 0; i < order->nodes.count; i++) {
    const tn_node *edge;
    for (int e = 0; (edge = unflattened_edge(&state->flat_nodes, order->nodes.at[i], e)); e++)
      graph->n_readers[tn_order_find(order, edge)]++;
  }
  return true;
}

static bool flatten(call_lowering *state, tn_node **roots, int n_roots) {
  if (state->depth == MAX_NESTING)
    return tn_fail(TIN_ERR_UNSUPPORTED, "calls can be nested at most %d deep", MAX_NESTING);
  state->depth++;
  walk graph = {0};
  bool ok = start_walk(state, roots, n_roots, &graph);
  for (int i = 0; ok && i < graph.order.nodes.count; i++) {
    tn_node *node = graph.order.nodes.at[i];
    tn_node *flat = graph.flat[i] = tn_map_get(&state->flat_nodes, node) ? node : flatten_node(state, &graph, node);
    ok = tn_to_pool(tn_ref(flat)) && tn_map_set(&state->flat_nodes, flat, flat);
  }
  for (int i = 0; ok && i < n_roots; i++) roots[i] = graph.flat[tn_order_find(&graph.order, roots[i])];
  tn_order_free(&graph.order);
  state->depth--;
  return ok;
}

static tn_node *keep_repeated(void *lowering, tn_node *call) {
  call_lowering *state = lowering;
  bool hides = false;
  if (!find_hidden_sharding(call, &hides)) return NULL;
  if (hides)
    return tn_fail(TIN_ERR_UNSUPPORTED, "%s: the body shards a tensor, but is given none that is sharded",
                   tn_callee_of(call)->runtime.call.name);
  state->depth++;
  call = with_memory(call);
  call = call ? precompiled(state, call) : NULL;
  state->depth--;
  return call;
}

static bool lower(call_lowering *state, tn_node **roots, int n_roots) {
  return flatten(state, roots, n_roots) &&
         (state->loops.count == 0 || tn_lower_loops(roots, n_roots, keep_repeated, state)) &&
         tn_strengthen(roots, n_roots);
}

bool tn_lower(tn_node **roots, int n_roots) {
  call_lowering state = {0};
  bool lowered = lower(&state, roots, n_roots);
  tn_map_free(&state.kept_calls);
  tn_map_free(&state.flat_nodes);
  tn_map_free(&state.loops);
  return lowered;
}
