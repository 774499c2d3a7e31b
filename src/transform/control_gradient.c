/* The gradient of a loop is a loop the other way. It carries the gradients of the carries, and gets as sequences what
 * the forward loop saved: its carries, and its reductions, so that only elementwise work is done a second time.
 *
 * What the body reads on every trip, such as a weight, has a sum over the trips for its gradient. Where the terms are
 * products, their factors are collected instead, and the sum is one large product after the loop. */
#include "tensor/build.h"
#include "tinsmith/control.h"
#include "transform/control.h"
#include "transform/gradient.h"

/* A part of one trip's gradient, and where its sum over all trips comes from. */
typedef struct trip_term {
  tn_node *node;
  int n_factors; /* that change from trip to trip; 0 if a carry adds it up */
  tn_node *factors[2];
  int places[2]; /* among the collected values, or among the carries */
} trip_term;

typedef struct backward {
  tn_loop_maker maker;
  tn_node *call;
  const tn_loop *loop;
  int n_inputs;
  tn_node *const *results, *const *seeds; /* for each value of the body */
  const bool *wanted;
  bool is_branch; /* it makes one trip or none */

  tn_node **inputs; /* for each slot, as a trip sees it; */
  tn_node **found;  /* its gradient on that trip; */
  int *places;      /* and its place among the carries or the collected values of the backward loop, or -1 */
  tn_node *values;  /* the body on those inputs */
  tn_node **trip_seeds;
  TN_LIST(trip_term) terms;
} backward;

static tn_node *argument_of(const backward *b, int slot) { return b->call->src[1 + slot]; }
static int first_constant_slot(const backward *b) { return tn_sequence_slot(b->loop, b->loop->n_sequences); }

/* A version of its own keeps an input outside the loop, and tells it from an equal one. */
static bool begin(backward *b) {
  const tn_loop *loop = b->loop;
  int first_outside = b->is_branch ? tn_carry_slot(0) : first_constant_slot(b);
  for (int slot = 0; slot < b->n_inputs; slot++) {
    tn_node *argument = argument_of(b, slot);
    bool is_wrapped = slot >= first_outside && argument->dtype != TIN_INDEX;
    if (!(b->inputs[slot] = is_wrapped ? tn_version_pending(argument) : argument)) return false;
    b->places[slot] = -1;
  }
  tn_repetition repetition = loop->repetition;
  repetition.is_reversed = !repetition.is_reversed;
  tn_loop_begin(&b->maker, "backward", tn_dim(argument_of(b, 0)), repetition);
  b->maker.source = loop;
  if (!b->is_branch) return true;
  tn_node *flag = tn_add_carry(&b->maker, argument_of(b, tn_carry_slot(TN_FLAG_CARRY)), NULL);
  return flag && (b->maker.carries.at[TN_FLAG_CARRY].next = flag);
}

static bool add_sequences(backward *b) {
  const tn_loop *loop = b->loop;
  tn_node *const *histories = b->results + loop->n_carries + loop->n_collected;
  for (int slot = tn_carry_slot(0); !b->is_branch && slot < first_constant_slot(b); slot++) {
    tn_node *sequence = slot < tn_sequence_slot(loop, 0) ? histories[slot - tn_carry_slot(0)] : argument_of(b, slot);
    if (!(b->inputs[slot] = tn_add_sequence(&b->maker, sequence, NULL))) return false;
  }
  if (!(b->values = tn_instantiate(b->call, b->inputs))) return false;
  for (int i = loop->n_carries; i < b->values->n_src; i++) {
    tn_node *value = b->values->src[i];
    bool is_saved = i >= loop->n_carries + loop->n_collected && value->op == TIN_OP_REDUCE;
    if (is_saved && !tn_add_sequence(&b->maker, b->results[i], value)) return false;
    if (b->seeds[i] && !(b->trip_seeds[i] = tn_add_sequence(&b->maker, b->seeds[i], NULL))) return false;
  }
  return true;
}

static bool carry_gradient_of(backward *b, int carry) {
  tn_node *first = b->seeds[carry] ? b->seeds[carry] : tn_filled_like(b->results[carry], 0);
  b->places[tn_carry_slot(carry)] = b->maker.carries.count;
  return (b->trip_seeds[carry] = tn_add_carry(&b->maker, tn_placed(first, b->results[carry]->placement), NULL));
}

static bool is_target(const backward *b, int slot) {
  bool is_carried = !b->is_branch && slot >= tn_carry_slot(0) && slot < tn_sequence_slot(b->loop, 0);
  return b->wanted[slot] || (is_carried && tn_is_inexact(argument_of(b, slot)->dtype));
}

static bool differentiate_trip(backward *b) {
  tn_node **targets = TN_SCRATCH(tn_node *, b->n_inputs), **found = TN_SCRATCH(tn_node *, b->n_inputs);
  if (!targets || !found) return false;
  int count = 0;
  for (int slot = 0; slot < b->n_inputs; slot++)
    if (is_target(b, slot)) targets[count++] = b->inputs[slot];
  if (!tn_differentiate(b->values->src, b->trip_seeds, b->values->n_src, targets, count, true, found)) return false;
  for (int slot = 0; slot < b->n_inputs; slot++)
    if (is_target(b, slot)) b->found[slot] = *found++;
  return true;
}

/* A carry that no gradient reaches gets none, rather than zeros, which an infinite derivative would turn into NaN. */
static bool add_carries(backward *b) {
  int n_carries = b->loop->n_carries;
  for (int i = 0; i < n_carries; i++)
    if (b->seeds[i] && !carry_gradient_of(b, i)) return false;
  for (bool grew = true; grew;) {
    grew = false;
    if (!differentiate_trip(b)) return false;
    for (int i = 0; i < n_carries; i++) {
      if (!b->found[tn_carry_slot(i)] || b->trip_seeds[i]) continue;
      if (!carry_gradient_of(b, i)) return false;
      grew = !b->is_branch;
    }
  }
  for (int slot = tn_carry_slot(0); slot < tn_carry_slot(n_carries); slot++) {
    if (b->places[slot] < 0) continue;
    tn_loop_operand *carry = &b->maker.carries.at[b->places[slot]];
    if (!(carry->next = b->found[slot] ? b->found[slot] : tn_filled_like(carry->inside, 0))) return false;
  }
  return true;
}

/* Sums over the trips. */

static int collect_once(tn_loop_maker *maker, tn_node *value) {
  for (int i = 0; i < maker->collected.count; i++)
    if (maker->collected.at[i] == value) return i;
  return tn_collect(maker, value);
}

static tn_node *factor_of(tn_node *operand) {
  while (tn_is_movement(operand->op) || operand->op == TIN_OP_DETACH) operand = operand->src[0];
  return operand;
}

/* The MUL that `node` is or adds up, if both of its factors are used several times there. */
static tn_node *reused_product(tn_node *node) {
  tn_node *product = node->op == TIN_OP_REDUCE && node->args[0] == TIN_OP_ADD ? node->src[0] : node;
  if (product->op != TIN_OP_MUL || product->rank == TIN_MAX_RANK || tn_is_weak(product->dtype)) return NULL;
  for (int i = 0; i < 2; i++) {
    const tn_node *factor = factor_of(product->src[i]);
    if (factor->rank == 0 || tn_max_elements(factor) >= tn_max_elements(product)) return NULL;
  }
  return product;
}

static bool add_term(backward *b, tn_node *node) {
  trip_term term = {node};
  const tn_node *product = b->is_branch ? NULL : reused_product(node);
  for (int i = 0; product && i < 2; i++) {
    tn_node *factor = factor_of(product->src[i]);
    if (tn_version_of(factor) && tn_version_of(factor)->serial < b->maker.enclosure.start) continue;
    term.factors[term.n_factors] = factor;
    if ((term.places[term.n_factors++] = collect_once(&b->maker, factor)) < 0) return false;
  }
  if (term.n_factors == 0) {
    tin_dtype dtype = tn_is_complex(node->dtype) ? node->dtype : tn_sum_dtype(tn_strong_dtype(node->dtype));
    tn_node *zeros = tn_placed(tn_expanded(tn_const_float(dtype, 0), node->shape, node->rank), node->placement);
    tn_node *sum = tn_add_carry(&b->maker, zeros, NULL), *next = tn_cast(node, dtype);
    term.places[0] = b->maker.carries.count - 1;
    if (!sum || !(b->maker.carries.at[term.places[0]].next = b->is_branch ? next : tn_binary(TIN_OP_ADD, sum, next)))
      return false;
  }
  return TN_PUSH(&b->terms, term);
}

/* These commute with a sum over the trips. A plain sum is kept whole unless there is a product to find in it. */
static bool is_linear(const tn_node *node) {
  bool widens = node->op == TIN_OP_CAST && tin_dtype_is_float(node->src[0]->dtype) && tin_dtype_is_float(node->dtype);
  return widens || node->op == TIN_OP_ADD || node->op == TIN_OP_RESHAPE || node->op == TIN_OP_PERMUTE ||
         node->op == TIN_OP_PAD;
}

static tn_node *linear_edge(void *unused, tn_node *node, int i) {
  (void)unused;
  return is_linear(node) && i < node->n_src ? node->src[i] : NULL;
}

static bool has_term(const backward *b, const tn_node *node) {
  for (int i = 0; i < b->terms.count; i++)
    if (b->terms.at[i].node == node) return true;
  return false;
}

static bool add_terms(backward *b, tn_node *gradient) {
  tn_order order = {0};
  bool ok = tn_order_add(&order, gradient, linear_edge, NULL), has_product = false;
  for (int i = 0; ok && !b->is_branch && i < order.nodes.count; i++)
    has_product |= reused_product(order.nodes.at[i]) != NULL;
  for (int i = 0; ok && i < order.nodes.count; i++) {
    tn_node *node = order.nodes.at[i];
    if ((has_product ? !is_linear(node) : node == gradient) && !has_term(b, node)) ok = add_term(b, node);
  }
  tn_order_free(&order);
  return ok;
}

static tn_node *collected_of(const backward *b, tn_node *call, int place) {
  return tn_loop_output(call, b->maker.carries.count + place);
}

static tn_node *sum_over_trips(const backward *b, tn_node *call, const trip_term *term) {
  tn_node *node = term->node;
  if (term->n_factors == 0) return tn_cast(tn_loop_output(call, term->places[0]), node->dtype);
  tn_node *stacks[2];
  for (int i = 0; i < term->n_factors; i++)
    if (!(stacks[i] = collected_of(b, call, term->places[i]))) return NULL;
  tn_node *products = tn_batched(reused_product(node), term->factors, stacks, term->n_factors);
  uint32_t mask = node->op == TIN_OP_REDUCE ? (uint32_t)node->args[1] : 0;
  return tn_reshaped(tn_reduced(products, TIN_OP_ADD, mask << 1 | 1), node->shape, node->rank);
}

/* The whole. */

/* What a rule of the user's kept from the forward trip is read from this trip's inputs. */
static bool alias_traced_inputs(backward *b) {
  for (int i = 0; i < b->loop->traced->n_src; i++) {
    tn_node *traced = b->loop->traced->src[i];
    intptr_t slot = tn_carry_slot(b->maker.carries.count) + i;
    if (!b->is_branch && !tn_map_set(&b->maker.enclosure.slots, traced, (void *)(slot + 1))) return false;
  }
  return true;
}

static bool hand_out(backward *b, tn_node *call, tn_node **gradients) {
  tn_map sums = {0};
  bool ok = call != NULL;
  for (int i = 0; ok && i < b->terms.count; i++) {
    tn_node *sum = sum_over_trips(b, call, &b->terms.at[i]);
    ok = sum && tn_map_set(&sums, b->terms.at[i].node, sum);
  }
  for (int slot = 0; ok && slot < b->n_inputs; slot++) {
    if (!b->wanted[slot] || (b->places[slot] < 0 && !b->found[slot])) continue;
    tn_node *gradient = b->found[slot];
    if (slot >= first_constant_slot(b))
      ok = tn_substitute(&gradient, 1, &sums);
    else if (slot >= tn_sequence_slot(b->loop, 0))
      gradient = collected_of(b, call, b->places[slot]);
    else
      gradient = tn_loop_output(call, b->places[slot]);
    ok = ok && (gradients[slot] = tn_cast(gradient, argument_of(b, slot)->dtype));
  }
  tn_map_free(&sums);
  return ok;
}

static bool find_gradients(backward *b, tn_node **gradients) {
  b->inputs = TN_SCRATCH(tn_node *, b->n_inputs);
  b->found = TN_SCRATCH(tn_node *, b->n_inputs);
  b->places = TN_SCRATCH(int, b->n_inputs);
  b->trip_seeds = TN_SCRATCH(tn_node *, b->call->src[0]->n_src);
  if (!b->inputs || !b->found || !b->places || !b->trip_seeds || !begin(b) || !add_sequences(b) || !add_carries(b))
    return false;
  for (int slot = tn_sequence_slot(b->loop, 0); slot < b->n_inputs; slot++) {
    if (!b->found[slot]) continue;
    bool added = slot < first_constant_slot(b) ? (b->places[slot] = collect_once(&b->maker, b->found[slot])) >= 0
                                               : add_terms(b, b->found[slot]);
    if (!added) return false;
  }
  return alias_traced_inputs(b) && hand_out(b, tn_loop_call(&b->maker), gradients);
}

/* A loop that stops by its test is first run to count its trips, and then differentiated as one that makes so many. */
static bool by_counted_loop(tn_node *call, tn_node *const *seeds, const bool *wanted, tn_node **gradients) {
  tn_node *limit = call->src[1];
  tin_dim n_trips = tin_size_from(tn_tensor_new(tn_loop_output(call, TN_COUNT_CARRY)),
                                  tn_is_const(limit, TN_UNBOUNDED) ? TIN_NONE : tn_dim(limit));
  tn_node *counted = n_trips == TIN_DIM_INVALID ? NULL : tn_counted_loop(call, n_trips);
  int count = counted ? counted->n_src - 1 : 0, n_inputs = tn_n_loop_inputs(call);
  tn_node **results = TN_SCRATCH(tn_node *, count), **cut = TN_SCRATCH(tn_node *, count);
  if (!counted || !results || !cut) return false;
  for (int slot = n_inputs; slot < count; slot++) {
    if (!(results[slot] = tn_call_result(counted, slot))) return false;
    if (slot >= call->n_src - 1 || !seeds[slot]) continue;
    bool is_stack = slot >= n_inputs + tn_loop_of(call)->n_carries;
    if (!(cut[slot] = is_stack ? tn_narrowed(seeds[slot], 0, 0, n_trips) : seeds[slot])) return false;
  }
  return tn_loop_gradients(counted, results, cut, wanted, gradients);
}

bool tn_loop_gradients(tn_node *call, tn_node *const *results, tn_node *const *seeds, const bool *wanted,
                       tn_node **gradients) {
  const tn_loop *loop = tn_loop_of(call);
  int n_inputs = tn_n_loop_inputs(call);
  bool is_branch = loop->repetition.is_tested && tn_is_const(call->src[1], 1) && tn_keeps_carry(call, TN_FLAG_CARRY);
  if (loop->repetition.is_tested && !is_branch) return by_counted_loop(call, seeds, wanted, gradients);
  backward b = {.call = call,
                .loop = loop,
                .n_inputs = n_inputs,
                .results = results + n_inputs,
                .seeds = seeds + n_inputs,
                .wanted = wanted,
                .is_branch = is_branch};
  bool found = find_gradients(&b, gradients);
  tn_loop_maker_free(&b.maker);
  tn_free(b.terms.at);
  return found;
}
