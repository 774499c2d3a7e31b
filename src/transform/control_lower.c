/* A loop becomes a precompiled function that the runtime repeats. It updates its carries in place, reads one row of
 * each sequence and writes one of each stack. Outputs that nobody reads are left out, and so is all that only they
 * need.
 *
 * The function keeps the loop's slots, with the row's number in slot 0 and the number of rows in one more at the end.
 */
#include "tensor/build.h"
#include "transform/control.h"

enum { MAX_STACK_ELEMENTS = 1 << 30 }; /* up to here a GPU computes addresses in 32 bits */

/* The repeated function. */

typedef struct repeated {
  tn_node *call;
  const tn_loop *loop;
  const bool *needed;
  int n_inputs;
  tn_callee *callee;
  tn_node **arguments;
  tn_node *row, *n_rows; /* in the body */
} repeated;

/* The body is the same for any number of rows up to this, so a new length compiles nothing. */
static int64_t most_rows(const repeated *r) {
  int64_t widest = 1, most = 1;
  for (int slot = tn_sequence_slot(r->loop, 0); slot < r->call->n_src - 1; slot++) {
    const tn_node *stack = r->call->src[1 + slot];
    bool is_stack = slot < tn_sequence_slot(r->loop, r->loop->n_sequences) || slot >= r->n_inputs + r->loop->n_carries;
    if (!r->needed[slot] || !is_stack) continue;
    widest = TN_MAX(widest, tn_dim_hi(tn_dim_product(stack->shape + 1, stack->rank - 1)));
  }
  while (most <= MAX_STACK_ELEMENTS / 2 / widest || most < r->call->src[1]->hi) most *= 2;
  return TN_MIN(most, TN_UNBOUNDED);
}

/* The PARAM for the stack in `slot`, whose rows are like `row`. */
static tn_node *stack_parameter(const repeated *r, int slot, const tn_node *row) {
  const tn_node *stack = r->call->src[1 + slot];
  bool is_split = stack->placement && stack->placement->axis == 0;
  tin_dim shape[TIN_MAX_RANK] = {is_split ? stack->shape[0] : tn_dim(r->n_rows)};
  for (int axis = 0; axis < row->rank; axis++) shape[1 + axis] = row->shape[axis];
  return tn_leaf(TIN_OP_PARAM, slot, shape, stack->rank, stack->dtype, stack->placement);
}

static tn_node *row_of(const repeated *r, tn_node *stack, const tn_node *like) {
  return tn_reshaped(tn_narrowed(stack, 0, tn_dim(r->row), 1), like->shape, like->rank);
}

static bool is_written(const tn_nodes *body, const tn_node *parameter) {
  for (int i = 0; i < body->count; i++)
    if (body->at[i]->op == TIN_OP_AFTER && body->at[i]->src[0] == parameter) return true;
  return false;
}

/* The scheduler may copy all of what windows slide over, and a call may have some. */
static bool needs_own_memory(const tn_nodes *body, const tn_node *parameter) {
  for (int i = 0; i < body->count; i++) {
    tn_node *node = body->at[i];
    if (node->op == TIN_OP_WINDOW) return true;
    for (int j = 1; node->op == TIN_OP_CALL && j < node->n_src; j++)
      if (tn_base(node->src[j]) == parameter) return true;
  }
  return false;
}

static bool is_constant_slot(const repeated *r, int slot) {
  return slot >= tn_sequence_slot(r->loop, r->loop->n_sequences) && slot < r->n_inputs && r->needed[slot];
}

/* A weak pattern has no width until it meets its user, so it moves into the body. */
static bool is_inlined(const repeated *r, int slot) {
  const tn_node *x = r->call->src[1 + slot];
  return is_constant_slot(r, slot) && x->dtype == TIN_WEAKFLOAT && !x->placement && !x->symbolic;
}

/* A view is copied to be passed. That pays for a loop, but not for a broadcast, nor for a branch if the base is there.
 */
static bool passes_base(const repeated *r, int slot) {
  tn_node *view = r->call->src[1 + slot], *base = tn_base(view);
  if (!is_constant_slot(r, slot) || view == base || view->symbolic || tn_n_parts(view->placement) > 1) return false;
  return tn_max_elements(base) < tn_max_elements(view) || (r->call->src[1]->hi <= 1 && base->op == TIN_OP_PARAM);
}

/* The body with its carries where their outputs are, and with rows that come from their sequences. */
static tn_node *bind_parameters(const repeated *r) {
  tn_node *body = r->call->src[0];
  tn_nodes order = {0};
  tn_map bound = {0};
  bool ok = tn_toposort(&body, 1, false, &order);
  for (int i = 0; ok && i < order.count; i++) {
    tn_node *node = order.at[i], *value;
    int slot = node->op == TIN_OP_PARAM ? (int)node->args[0] : INT32_MAX;
    if (node->op == TIN_OP_PARAM && is_inlined(r, slot)) {
      value = r->call->src[1 + slot];
    } else if (node->op == TIN_OP_PARAM && passes_base(r, slot)) {
      const tn_node *base = r->arguments[slot];
      value = tn_leaf(TIN_OP_PARAM, slot, base->shape, base->rank, base->dtype, base->placement);
      value = tn_view_over(r->call->src[1 + slot], value, true);
    } else if (slot >= tn_sequence_slot(r->loop, r->loop->n_sequences) || !r->needed[slot]) {
      continue;
    } else if (slot < tn_sequence_slot(r->loop, 0)) {
      value = tn_leaf(TIN_OP_PARAM, slot, node->shape, node->rank, node->dtype, r->arguments[slot]->placement);
    } else {
      value = row_of(r, stack_parameter(r, slot, node), node);
      if (needs_own_memory(&order, node)) value = tn_unary(TIN_OP_CONTIGUOUS, value);
    }
    if (value && tn_is_movement(value->op) && is_written(&order, node)) value = tn_unary(TIN_OP_CONTIGUOUS, value);
    ok = value && tn_map_set(&bound, node, value);
  }
  ok = ok && tn_substitute(&body, 1, &bound);
  tn_free(order.at);
  tn_map_free(&bound);
  return ok ? body : NULL;
}

static tn_node *carry_update(const repeated *r, int carry, tn_node *next) {
  int slot = tn_carry_slot(carry);
  const tn_placement *placement = r->arguments[slot]->placement;
  tn_node *parameter = tn_leaf(TIN_OP_PARAM, slot, next->shape, next->rank, next->dtype, placement), *first = next;
  while (first->op == TIN_OP_AFTER) first = first->src[0];
  return first == parameter ? next : tn_stored(parameter, parameter, tn_placed(next, placement));
}

static tn_node *row_update(const repeated *r, int slot, tn_node *value) {
  tn_node *stack = stack_parameter(r, slot, value), *row = row_of(r, stack, value);
  return row ? tn_stored(stack, row, tn_placed(value, row->placement)) : NULL;
}

static bool set_arguments(const repeated *r) {
  for (int slot = 0; slot < r->call->n_src - 1; slot++) {
    bool is_last_carry = slot >= r->n_inputs && slot < r->n_inputs + r->loop->n_carries;
    if (!(r->arguments[slot] = r->needed[slot] && !is_last_carry ? r->call->src[1 + slot] : tn_index(0))) return false;
    if (passes_base(r, slot)) r->arguments[slot] = tn_base(r->arguments[slot]);
    r->callee->written[slot] = r->needed[slot] && slot >= r->n_inputs && !is_last_carry;
  }
  for (int i = 0; i < r->loop->n_carries; i++) {
    int slot = tn_carry_slot(i);
    if (!r->needed[slot]) continue;
    tn_node *first = r->arguments[slot];
    const tn_placement *placement = r->call->src[1 + r->n_inputs + i]->placement;
    r->callee->written[slot] = !tn_keeps_carry(r->call, i);
    first = first->op == TIN_OP_EMPTY ? tn_fresh_empty(first->shape, first->rank, first->dtype, placement)
                                      : tn_placed(first, placement);
    if (first && r->callee->written[slot] && tn_is_movement(first->op)) first = tn_unary(TIN_OP_CONTIGUOUS, first);
    if (!(r->arguments[slot] = first)) return false;
  }
  r->arguments[r->call->n_src - 1] = r->arguments[0];
  return true;
}

static tn_node *repeated_call(tn_node *call, const bool *needed) {
  int n_slots = call->n_src - 1;
  repeated r = {call, tn_loop_of(call), needed, tn_n_loop_inputs(call)};
  r.callee = tn_callee_new(TN_CALL_PRECOMPILED, tn_callee_of(call)->runtime.call.name, n_slots + 1);
  r.arguments = TN_SCRATCH(tn_node *, n_slots + 1);
  r.row = tn_scalar_slot(TIN_INDEX, 0, 0, TN_MAX(most_rows(&r) - 1, 1));
  r.n_rows = tn_scalar_slot(TIN_INDEX, n_slots, 1, TN_MAX(most_rows(&r), 2));
  tn_node **effects = TN_SCRATCH(tn_node *, call->src[0]->n_src);
  const tn_node *values =
      r.callee && r.arguments && r.row && r.n_rows && effects && set_arguments(&r) ? bind_parameters(&r) : NULL;
  if (!values) return NULL;
  int n_effects = 0;
  for (int i = 0; i < values->n_src; i++) {
    if (i < r.loop->n_carries && r.callee->written[tn_carry_slot(i)])
      effects[n_effects++] = carry_update(&r, i, values->src[i]);
    else if (r.callee->written[r.n_inputs + i])
      effects[n_effects++] = row_update(&r, r.n_inputs + i, values->src[i]);
  }
  r.callee->precompile = true;
  r.callee->runtime.repetition = r.loop->repetition;
  tn_node *body = tn_sink(effects, n_effects);
  return tn_callee_seal(r.callee, body) ? tn_call_node(r.callee, body, r.arguments) : NULL;
}

/* The whole graph. */

typedef struct lowering {
  tn_order order;
  bool *is_live;     /* for each node, */
  bool **needed;     /* for each slot of those that are loops, */
  tn_node **lowered; /* and its counterpart */
} lowering;

static bool is_loop_output(const tn_node *node) { return node->op == TIN_OP_AFTER && tn_loop_of(node->src[1]); }

/* An output may be what the loop was given: a carry that it keeps, or the rows of a sequence. Gives that slot, or -1.
 */
static int passed_slot(const tn_node *output) {
  const tn_node *call = output->src[1];
  const tn_loop *loop = tn_loop_of(call);
  int position = (int)output->args[0] - tn_n_loop_inputs(call);
  if (position < loop->n_carries) return tn_keeps_carry(call, position) ? tn_carry_slot(position) : -1;
  const tn_node *value = call->src[0]->src[position];
  int slot = value->op == TIN_OP_PARAM ? (int)value->args[0] : -1;
  return slot >= tn_sequence_slot(loop, 0) && slot < tn_sequence_slot(loop, loop->n_sequences) ? slot : -1;
}

static void mark_live(lowering *l, const tn_node *node) { l->is_live[tn_order_find(&l->order, node)] = true; }

static bool mark_operands(lowering *l, int position) {
  tn_node *node = l->order.nodes.at[position], *edge;
  if (is_loop_output(node)) {
    int call = tn_order_find(&l->order, node->src[1]), passed = passed_slot(node);
    mark_live(l, passed < 0 ? node->src[1] : node->src[1]->src[1 + passed]);
    if (!l->needed[call] && !(l->needed[call] = TN_SCRATCH(bool, node->src[1]->n_src - 1))) return false;
    l->needed[call][node->args[0]] |= passed < 0;
    return true;
  }
  if (tn_loop_of(node)) {
    bool *needed = l->needed[position];
    needed[0] = true;
    needed[tn_carry_slot(TN_FLAG_CARRY)] |= tn_loop_of(node)->repetition.is_tested;
    if (!tn_find_needed_slots(node, tn_plain_edges, needed)) return false;
  }
  for (int i = 0; (edge = tn_plain_edge(node, i)); i++)
    if (!tn_loop_of(node) || l->needed[position][i]) mark_live(l, edge);
  return true;
}

static tn_node *lowered_output(const lowering *l, const tn_node *output) {
  const tn_node *call = output->src[1];
  int passed = passed_slot(output), slot = (int)output->args[0], position = slot - tn_n_loop_inputs(call);
  if (passed >= 0) return tn_placed(l->lowered[tn_order_find(&l->order, call->src[1 + passed])], output->placement);
  if (position < tn_loop_of(call)->n_carries) slot = tn_carry_slot(position);
  return tn_call_result(l->lowered[tn_order_find(&l->order, call)], slot);
}

bool tn_lower_loops(tn_node **roots, int n_roots, tn_node *(*keep)(void *context, tn_node *call), void *context) {
  lowering l = {0};
  bool ok = true;
  for (int i = 0; ok && i < n_roots; i++) ok = tn_order_add(&l.order, roots[i], tn_plain_edges, NULL);
  int count = l.order.nodes.count;
  ok = ok && (l.is_live = TN_SCRATCH(bool, count)) && (l.needed = TN_SCRATCH(bool *, count)) &&
       (l.lowered = TN_SCRATCH(tn_node *, count));
  for (int i = 0; ok && i < n_roots; i++) mark_live(&l, roots[i]);
  for (int i = count - 1; ok && i >= 0; i--) ok = !l.is_live[i] || mark_operands(&l, i);
  for (int i = 0; ok && i < count; i++) {
    tn_node *node = l.order.nodes.at[i];
    if (l.is_live[i])
      node = is_loop_output(node) ? lowered_output(&l, node) : tn_order_rebuild(&l.order, l.lowered, node);
    if (node && l.is_live[i] && tn_loop_of(node) && (node = repeated_call(node, l.needed[i])))
      node = keep(context, node);
    ok = (l.lowered[i] = node) != NULL;
  }
  for (int i = 0; ok && i < n_roots; i++) roots[i] = l.lowered[tn_order_find(&l.order, roots[i])];
  tn_order_free(&l.order);
  return ok;
}
