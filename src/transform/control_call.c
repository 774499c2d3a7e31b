/* Making the CALL of a loop. */
#include "tensor/build.h"
#include "transform/control.h"

/* Unlike a function, a loop takes in the random counter under a transform too. What has no device is copied into the
 * body only if nobody can ask for its gradient. */
static bool is_in_body(const tn_enclosure *enclosure, const tn_node *node) {
  const tn_loop *source = ((const tn_loop_maker *)enclosure)->source;
  const tn_version *version = tn_version_of(node);
  if (source && version->serial >= source->start && version->serial < source->end) return true;
  if (tn_is_own_since(version, enclosure->start)) return true;
  return !tn_is_inexact(node->dtype) && tn_made_since(enclosure, node);
}

/* A view of a tensor that the body writes changes from trip to trip. */
static bool keeps_view(const tn_enclosure *enclosure, tn_node *view) {
  const tn_loop_maker *maker = (const tn_loop_maker *)enclosure;
  int slot = tn_enclosure_slot(enclosure, tn_view_base(view));
  return (slot < 0 || slot > maker->carries.count + maker->sequences.count) && tn_is_held_outside(enclosure, view);
}

void tn_loop_begin(tn_loop_maker *maker, const char *name, tin_dim n_trips, tn_repetition repetition) {
  repetition.repeats = true;
  *maker = (tn_loop_maker){
      {.is_inside = is_in_body, .keeps_view = keeps_view, .start = tn_next_serial(), .passes_numbers = true},
      name,
      repetition,
      n_trips};
}

void tn_loop_maker_free(tn_loop_maker *maker) {
  tn_enclosure_free(&maker->enclosure);
  tn_free(maker->carries.at);
  tn_free(maker->sequences.at);
  tn_free(maker->collected.at);
}

const tn_placement *tn_shifted_placement(const tn_placement *placement, int change) {
  return placement && placement->axis >= 0 ? tn_with_axis(placement, placement->axis + change) : placement;
}

/* Its slot is not known yet, and the version alone tells it from others. */
static tn_node *stand_in(const tn_node *like, int dropped_axes) {
  return tn_version_pending(tn_leaf(TIN_OP_PARAM, 0, like->shape + dropped_axes, like->rank - dropped_axes, like->dtype,
                                    tn_shifted_placement(like->placement, -dropped_axes)));
}

static tn_node *strong(tn_node *x) { return x ? tn_to_pool(tn_ref(tn_cast(x, tn_strong_dtype(x->dtype)))) : NULL; }

tn_node *tn_add_carry(tn_loop_maker *maker, tn_node *first, tn_node *inside) {
  if (!(first = strong(first)) || (!inside && !(inside = stand_in(first, 0)))) return NULL;
  return TN_PUSH(&maker->carries, (tn_loop_operand){first, inside}) ? inside : NULL;
}

tn_node *tn_add_sequence(tn_loop_maker *maker, tn_node *sequence, tn_node *inside) {
  if (!(sequence = strong(sequence)) || (!inside && !(inside = stand_in(sequence, 1)))) return NULL;
  return TN_PUSH(&maker->sequences, (tn_loop_operand){sequence, inside}) ? inside : NULL;
}

int tn_collect(tn_loop_maker *maker, tn_node *value) {
  if (!(value = strong(value))) return -1;
  if (value->rank == TIN_MAX_RANK) {
    tin_fail(TIN_ERR_VALUE, "%s: a value with %d axes cannot be stacked", maker->name, TIN_MAX_RANK);
    return -1;
  }
  return TN_PUSH(&maker->collected, value) ? maker->collected.count - 1 : -1;
}

static tn_node *parameter_like(int slot, const tn_node *value, const tn_node *argument) {
  return tn_leaf(TIN_OP_PARAM, slot, value->shape, value->rank, value->dtype, argument->placement);
}

bool tn_keeps_carry(const tn_node *call, int carry) {
  const tn_node *next = call->src[0]->src[carry];
  return next->op == TIN_OP_PARAM && next->args[0] == tn_carry_slot(carry);
}

bool tn_find_needed_slots(const tn_node *call, tn_edge_function edge, bool *needed) {
  const tn_node *body = call->src[0];
  int n_inputs = tn_n_loop_inputs(call), n_seen = 0;
  tn_order order = {0};
  bool ok = true;
  for (bool grew = true; ok && grew;) {
    for (int i = 0; ok && i < body->n_src; i++) {
      if (i < tn_loop_of(call)->n_carries) needed[tn_carry_slot(i)] = needed[n_inputs + i] |= needed[tn_carry_slot(i)];
      if (needed[n_inputs + i]) ok = tn_order_add(&order, body->src[i], edge, NULL);
    }
    for (grew = n_seen < order.nodes.count; n_seen < order.nodes.count; n_seen++) {
      const tn_node *node = order.nodes.at[n_seen];
      if (node->op == TIN_OP_PARAM || node->op == TIN_OP_SCALAR) needed[node->args[0]] = true;
    }
  }
  tn_order_free(&order);
  return ok;
}

/* The call. */

static bool add_saved_values(const tn_loop *loop, tn_node *const *inputs, tn_nodes *values) {
  tn_nodes order = {0};
  bool ok = tn_toposort(values->at, values->count, false, &order);
  for (int i = 0; ok && i < loop->n_carries; i++) {
    tn_node *carry = parameter_like(tn_carry_slot(i), values->at[i], inputs[tn_carry_slot(i)]);
    ok = carry && TN_PUSH(values, carry);
  }
  for (int i = 0; ok && i < order.count; i++) {
    tn_node *node = order.at[i];
    if (node->op == TIN_OP_REDUCE && tin_dtype_is_float(node->dtype) && !tn_is_weak(node->dtype) &&
        node->rank < TIN_MAX_RANK)
      ok = TN_PUSH(values, node);
  }
  tn_free(order.at);
  return ok;
}

static const tn_placement *home_of(tn_node *const *inputs, int n_inputs, const tn_nodes *values) {
  for (int i = 0; i < n_inputs + values->count; i++) {
    const tn_node *node = i < n_inputs ? inputs[i] : values->at[i - n_inputs];
    if (node->placement) return tn_with_axis(node->placement, -1);
  }
  return tn_placement_named(NULL);
}

/* The sizes of `value` are in the body's terms. */
static tn_node *output_for(const tn_node *value, int slot, tn_node *const *inputs, const tin_dim *n_rows,
                           const tn_placement *placement) {
  tn_node *like = tn_output_placeholder(slot, value->shape, value->rank, value->dtype, NULL);
  if (like && like->symbolic) like = tn_instantiate_body(like, inputs);
  if (!like || !placement) return NULL;
  tin_dim shape[TIN_MAX_RANK + 1];
  int rank = 0;
  if (n_rows) shape[rank++] = *n_rows;
  for (int axis = 0; axis < like->rank; axis++) shape[rank++] = like->shape[axis];
  if (rank > TIN_MAX_RANK) return tn_fail(TIN_ERR_VALUE, "a loop cannot carry a tensor with %d axes", TIN_MAX_RANK);
  return tn_output_placeholder(slot, shape, rank, value->dtype, placement);
}

static bool body_widens(tn_node *body, bool *widens) {
  tn_nodes order = {0};
  bool ok = tn_toposort(&body, 1, false, &order);
  for (int i = 0; ok && i < order.count; i++)
    *widens |= order.at[i]->op == TIN_OP_CALL ? tn_callee_of(order.at[i])->widens : tn_widens_weak(order.at[i]);
  tn_free(order.at);
  return ok;
}

static tn_callee *make_callee(const char *name, tn_loop loop, tn_node *body, int n_inputs) {
  tn_callee *callee = body ? tn_callee_new(TN_CALL_PRECOMPILED, name, n_inputs + body->n_src) : NULL;
  tn_loop *own = callee ? TN_ARENA_NEW(&callee->arena, tn_loop, 1) : NULL;
  if (!own || !body_widens(body, &callee->widens)) return NULL;
  *own = loop;
  callee->loop = own;
  callee->held = tn_ref(loop.traced);
  callee->runtime.repetition = loop.repetition;
  callee->n_explicit_slots = callee->n_arguments;
  for (int slot = n_inputs; slot < callee->n_arguments; slot++) callee->written[slot] = callee->is_output[slot] = true;
  tn_digest_int(&callee->runtime.call.digest, (uint64_t)loop.n_carries << 32 | (uint64_t)loop.n_sequences);
  return tn_callee_seal(callee, body) ? callee : NULL;
}

/* `values` are the next carries and the collected values, in the body's terms. */
static tn_node *make_call(const char *name, tn_loop loop, tn_node *const *inputs, int n_inputs, tn_nodes *values) {
  if (!loop.repetition.is_tested && !add_saved_values(&loop, inputs, values)) return NULL;
  tn_node **arguments = TN_SCRATCH(tn_node *, n_inputs + values->count);
  const tn_placement *home = home_of(inputs, n_inputs, values);
  if (!arguments || !home) return NULL;
  /* With no limit there is no room to collect in, and those outputs are never read. */
  tin_dim n_rows = tn_is_const(inputs[0], TN_UNBOUNDED) ? 0 : tn_dim(inputs[0]);
  for (int slot = 0; slot < n_inputs; slot++) arguments[slot] = inputs[slot];
  for (int i = 0; i < values->count; i++) {
    bool is_carry = i < loop.n_carries;
    const tn_placement *placement = tn_shifted_placement(values->at[i]->placement, !is_carry);
    if (is_carry && inputs[tn_carry_slot(i)]->placement) placement = inputs[tn_carry_slot(i)]->placement;
    arguments[n_inputs + i] =
        output_for(values->at[i], n_inputs + i, inputs, is_carry ? NULL : &n_rows, placement ? placement : home);
  }
  tn_node *body = tn_sink(values->at, values->count);
  return tn_call_node(make_callee(name, loop, body, n_inputs), body, arguments);
}

/* The parameter of a sequence is placed as its rows are. */
static bool add_operand(tn_loop_maker *maker, const tn_loop_operand *operand, tn_nodes *traced) {
  return tn_enclosure_add(&maker->enclosure, operand->inside, operand->inside) && TN_PUSH(traced, operand->inside);
}

static bool enclose_body(tn_loop_maker *maker, tn_nodes *values, tn_nodes *traced) {
  tn_enclosure *enclosure = &maker->enclosure;
  tn_node *n_trips = tn_index(maker->n_trips);
  bool ok = n_trips && tn_enclosure_add(enclosure, n_trips, NULL);
  for (int i = 0; ok && i < maker->carries.count; i++)
    ok = add_operand(maker, &maker->carries.at[i], traced) && maker->carries.at[i].next &&
         TN_PUSH(values, maker->carries.at[i].next);
  for (int i = 0; ok && i < maker->sequences.count; i++) ok = add_operand(maker, &maker->sequences.at[i], traced);
  for (int i = 0; ok && i < maker->collected.count; i++) ok = TN_PUSH(values, maker->collected.at[i]);
  if (!ok || !tn_enclose(enclosure, values->at, values->count)) return false;

  tn_node **slot = enclosure->arguments.at + 1;
  for (int i = 0; i < maker->carries.count; i++) *slot++ = maker->carries.at[i].outside;
  for (int i = 0; i < maker->sequences.count; i++) *slot++ = maker->sequences.at[i].outside;
  return true;
}

tn_node *tn_loop_call(tn_loop_maker *maker) {
  tn_nodes values = {0}, traced = {0};
  tn_loop loop = {maker->repetition,      maker->carries.count,   maker->sequences.count,
                  maker->collected.count, maker->enclosure.start, tn_next_serial()};
  const tn_nodes *inputs = &maker->enclosure.arguments;
  bool ok = enclose_body(maker, &values, &traced) && (loop.traced = tn_sink(traced.at, traced.count));
  tn_node *call = ok ? make_call(maker->name, loop, inputs->at, inputs->count, &values) : NULL;
  tn_free(values.at);
  tn_free(traced.at);
  return call;
}

tn_node *tn_counted_loop(tn_node *call, tin_dim n_trips) {
  tn_loop loop = *tn_loop_of(call);
  loop.repetition.is_tested = loop.repetition.is_negated = false;
  int n_inputs = tn_n_loop_inputs(call);
  tn_node **inputs = TN_SCRATCH(tn_node *, n_inputs);
  tn_nodes values = {0};
  bool ok = inputs && (inputs[0] = tn_index(n_trips));
  for (int slot = 1; ok && slot < n_inputs; slot++) inputs[slot] = call->src[1 + slot];
  for (int i = 0; ok && i < call->src[0]->n_src; i++) ok = TN_PUSH(&values, call->src[0]->src[i]);
  call = ok ? make_call(tn_callee_of(call)->runtime.call.name, loop, inputs, n_inputs, &values) : NULL;
  tn_free(values.at);
  return call;
}
