/* vmap: run the function on placeholders for one example, then give every node that depends on one a leading axis. */
#include "ops/random.h"
#include "tensor/build.h"
#include "tensor/history.h"
#include "tensor/order.h"
#include "tinsmith/call.h"
#include "tinsmith/transforms.h"
#include "transform/control.h"
#include "transform/gradient.h"

typedef struct batching {
  tin_dim size;
  int64_t start;  /* versions before this serial cannot depend on a placeholder */
  tn_map batched; /* from a node that varies to its form with the leading axis; from any other seen so far to itself */
  tn_nodes examples; /* the placeholders */
} batching;

static bool batch_graph(batching *b, tn_node *root);

static bool varies(const batching *b, const tn_node *node) { return tn_map_get(&b->batched, node) != node; }

/* `x` with the leading axis, whether it varies or not. */
static tn_node *with_axis(const batching *b, tn_node *x) {
  if (varies(b, x)) return tn_map_get(&b->batched, x);
  tin_dim shape[TIN_MAX_RANK + 1] = {b->size};
  for (int axis = 0; axis < x->rank; axis++) shape[1 + axis] = x->shape[axis];
  return tn_apply(TIN_OP_EXPAND, x, shape, 1 + x->rank);
}

/* `x` with the leading axis, and its own axes broadcast to the shape of `like`. */
static tn_node *batched_like(const batching *b, tn_node *x, const tn_node *like) {
  tin_dim padded[TIN_MAX_RANK + 1] = {b->size}, shape[TIN_MAX_RANK + 1] = {b->size};
  for (int axis = 0, own = x->rank - like->rank; axis < like->rank; axis++, own++) {
    padded[1 + axis] = own < 0 ? 1 : x->shape[own];
    shape[1 + axis] = like->shape[axis];
  }
  tn_node *source = varies(b, x) ? tn_reshaped(with_axis(b, x), padded, 1 + like->rank) : x;
  return tn_expanded(source, shape, 1 + like->rank);
}

/* The last axis of `x` read through strides, as a gather. */
static tn_node *batch_strided(const batching *b, const tn_node *node, tn_node *x) {
  tin_dim count = tn_dim_product(node->shape, node->rank), shape[TIN_MAX_RANK + 1] = {b->size};
  for (int axis = 0; axis < node->rank; axis++) shape[1 + axis] = node->shape[axis];
  tn_node *index =
      tn_apply(TIN_OP_STRIDED, tn_iota_along(node->src[0]->shape, 1, 0, TIN_INT64), node->args, node->n_args);
  index = tn_expanded(tn_reshaped(index, &count, 1), TIN_DIMS(b->size, count));
  return tn_reshaped(tn_gathered(x, index, 1), shape, 1 + node->rank);
}

/* The args of `node` once its operands have a leading axis. Returns their count. */
static int batch_args(const batching *b, const tn_node *node, int64_t *args) {
  int added = 0;
  if (node->op == TIN_OP_RESHAPE || node->op == TIN_OP_PERMUTE)
    args[added++] = node->op == TIN_OP_RESHAPE ? b->size : 0;
  if (node->op == TIN_OP_SHRINK || node->op == TIN_OP_PAD) {
    args[added++] = 0;
    args[added++] = node->op == TIN_OP_SHRINK ? b->size : 0;
  }
  for (int i = 0; i < node->n_args; i++) args[added + i] = node->args[i] + (node->op == TIN_OP_PERMUTE);
  switch (node->op) {
  case TIN_OP_FLIP: args[0] <<= 1; break;
  case TIN_OP_REDUCE: args[1] <<= 1; break;
  case TIN_OP_WINDOW:
  case TIN_OP_FOLD:
  case TIN_OP_GATHER:
  case TIN_OP_SCATTER:
  case TIN_OP_SCAN:
  case TIN_OP_ARGSORT: args[0]++; break;
  default: break;
  }
  return added + node->n_args;
}

static tn_node *batch_plain(const batching *b, const tn_node *node, tn_node *const *src) {
  int64_t args[2 * TIN_MAX_RANK + 2];
  const tn_placement *placement = node->op == TIN_OP_COPY ? node->placement : NULL;
  if (placement && placement->axis >= 0 && !(placement = tn_with_axis(placement, placement->axis + 1))) return NULL;
  int n_args = batch_args(b, node, args);
  return tn_node_make(&(tn_node_spec){node->op, node->dtype, node->n_src, n_args, src, args, placement});
}

/* The write happens in a copy, which every example has its own part of. */
static tn_node *batch_write(const batching *b, const tn_node *after) {
  tn_node *target = after->src[1]->src[0], *base = tn_unary(TIN_OP_CONTIGUOUS, with_axis(b, after->src[0])),
          *view = base;
  tn_nodes ops = {0};
  for (tn_node *op = target; view && tn_is_movement(op->op); op = op->src[0])
    if (!TN_PUSH(&ops, op)) view = NULL;
  for (int i = ops.count - 1; view && i >= 0; i--) {
    bool is_plain = ops.at[i]->op != TIN_OP_EXPAND && ops.at[i]->op != TIN_OP_STRIDED;
    view = is_plain ? batch_plain(b, ops.at[i], &view)
                    : tn_fail(TIN_ERR_UNSUPPORTED, "vmap: cannot write through %s", tin_op_name(ops.at[i]->op));
  }
  tn_free(ops.at);
  return tn_stored(base, view, batched_like(b, after->src[1]->src[1], target));
}

/* The placeholder for one example of `batch`, whose first axis is the mapped one. */
static tn_node *add_example(batching *b, tn_node *batch) {
  if (!tn_to_pool(tn_ref(batch))) return NULL;
  const tn_placement *placement = batch->placement;
  if (placement && !(placement = tn_with_axis(placement, TN_MAX(placement->axis - 1, -1)))) return NULL;
  tn_node *example = tn_version_pending(
      tn_leaf(TIN_OP_PARAM, b->examples.count, batch->shape + 1, batch->rank - 1, batch->dtype, placement));
  return example && tn_map_set(&b->batched, example, batch) && TN_PUSH(&b->examples, example) ? example : NULL;
}

static void free_batching(batching *b) {
  tn_map_free(&b->batched);
  tn_free(b->examples.at);
}

/* Calls. A user's gradient rule is written for one example, and what it saved still depends on the placeholders. So the
 * batched call gets a rule that runs the user's and batches its answer. */

typedef struct batched_rule {
  tn_node *call; /* for one example */
  tin_dim size;
  int64_t start;
  int n_examples;
  struct {
    tn_node *example, *batch;
  } pairs[];
} batched_rule;

static void release_rule(void *context) {
  batched_rule *rule = context;
  tn_entry entry = tn_enter();
  for (int i = 0; i < rule->n_examples; i++) {
    tn_unref(rule->pairs[i].example);
    tn_unref(rule->pairs[i].batch);
  }
  tn_unref(rule->call);
  tn_free(rule);
  tn_leave(entry);
}

static batched_rule *new_rule(const batching *b, tn_node *call) {
  batched_rule *rule = tn_alloc(1, sizeof *rule + (size_t)b->examples.count * sizeof rule->pairs[0]);
  if (!rule) return NULL;
  *rule = (batched_rule){tn_ref(call), b->size, b->start, b->examples.count};
  for (int i = 0; i < rule->n_examples; i++) {
    rule->pairs[i].example = tn_ref(b->examples.at[i]);
    rule->pairs[i].batch = tn_ref(with_axis(b, b->examples.at[i]));
  }
  return rule;
}

static bool gets_gradient(const tn_node *call, int slot) {
  const tn_callee *callee = tn_callee_of(call);
  return slot < callee->n_explicit_slots && !callee->is_output[slot] && tn_is_inexact(call->src[1 + slot]->dtype);
}

static tin_tuple *batch_gradients(batching *b, tn_node *call, tin_tensor *const *batched_seeds) {
  const tn_callee *callee = tn_callee_of(call);
  int count = callee->n_arguments, n_answers = 0;
  tn_node **results = TN_SCRATCH(tn_node *, count), **seeds = TN_SCRATCH(tn_node *, count);
  tn_node **gradients = TN_SCRATCH(tn_node *, count);
  tin_tensor **answers = TN_SCRATCH(tin_tensor *, count);
  bool *wanted = TN_SCRATCH(bool, count);
  if (!results || !seeds || !gradients || !answers || !wanted) return NULL;
  for (int slot = 0; slot < count; slot++) {
    wanted[slot] = gets_gradient(call, slot);
    if (!callee->written[slot]) continue;
    results[slot] = tn_call_result(call, slot);
    seeds[slot] = add_example(b, tn_node_of(*batched_seeds++));
    if (!results[slot] || !seeds[slot]) return NULL;
  }
  if (!tn_call_gradients(call, results, seeds, wanted, gradients)) return NULL;
  for (int slot = 0; slot < count; slot++) {
    if (!wanted[slot]) continue;
    if (!batch_graph(b, gradients[slot])) return NULL;
    answers[n_answers++] = tn_tensor_new(with_axis(b, gradients[slot]));
  }
  return tin_tuple_of(answers, n_answers);
}

static tin_tuple *run_rule(void *context, tin_tensor *const *given, int n_given) {
  (void)n_given;
  const batched_rule *rule = context;
  tn_entry entry = tn_enter();
  batching b = {.size = rule->size, .start = rule->start};
  bool ok = true;
  for (int i = 0; ok && i < rule->n_examples; i++)
    ok = tn_map_set(&b.batched, rule->pairs[i].example, rule->pairs[i].batch) &&
         TN_PUSH(&b.examples, rule->pairs[i].example);
  tin_tuple *gradients = ok ? batch_gradients(&b, rule->call, given) : NULL;
  free_batching(&b);
  return tn_leave_with(entry, gradients);
}

static tin_tuple *give_tuple(void *tuple, tin_tensor *const *arguments, int n_arguments) {
  (void)arguments;
  (void)n_arguments;
  return tuple;
}

/* Replaces `values`, the batched values of `call`, with equal ones whose gradient follows the call's rule. */
static bool attach_rule(const batching *b, tn_node *call, tn_node **values, int n_values) {
  int count = tn_callee_of(call)->n_arguments, n_inputs = 0;
  tin_tensor **inputs = TN_SCRATCH(tin_tensor *, count), **plain = TN_SCRATCH(tin_tensor *, n_values);
  if (!inputs || !plain) return false;
  for (int slot = 0; slot < count; slot++)
    if (gets_gradient(call, slot)) inputs[n_inputs++] = tn_tensor_new(with_axis(b, call->src[1 + slot]));
  for (int i = 0; i < n_values; i++) plain[i] = tn_tensor_new(values[i]);
  tin_tuple *tuple = tin_tuple_of(plain, n_values);
  batched_rule *rule = tuple ? new_rule(b, call) : NULL;
  if (!rule) return false;

  tin_call_options options = {.name = tn_callee_of(call)->runtime.call.name,
                              .allow_implicit = true,
                              .gradient = run_rule,
                              .gradient_context = rule,
                              .release = release_rule};
  const tin_tuple *results = tin_call(give_tuple, tuple, inputs, n_inputs, &options);
  for (int i = 0; results && i < n_values; i++) values[i] = tn_peek(results->at[i]);
  return results != NULL;
}

/* Loops. Every carry gets the leading axis. A tested loop goes on while any example's test holds, and leaves the
 * carries of the others as they are. */

static tn_node *swap_leading_axes(tn_node *x) {
  int64_t order[TIN_MAX_RANK] = {1, 0};
  for (int axis = 2; x && axis < x->rank; axis++) order[axis] = axis;
  return x ? tn_apply(TIN_OP_PERMUTE, x, order, x->rank) : NULL;
}

static tn_node *goes_on(const tn_loop *loop, tn_node *flags) {
  return tn_binary(TIN_OP_NE, flags, tn_const_int(TIN_BOOL, loop->repetition.is_negated));
}

static tn_node *any_goes_on(const tn_loop *loop, tn_node *flags) {
  return tn_reshaped(tn_reduced(goes_on(loop, flags), TIN_OP_MAX, 1), NULL, 0);
}

/* Sets inputs[slot] to what one example sees on one trip, and begins the batched loop. */
static bool begin_loop(batching *b, const tn_node *call, tn_loop_maker *maker, tn_node **inputs) {
  const tn_loop *loop = tn_loop_of(call);
  int first_constant = tn_sequence_slot(loop, loop->n_sequences);
  for (int slot = 0; slot < tn_n_loop_inputs(call); slot++) {
    tn_node *x = inputs[slot] = call->src[1 + slot];
    if (slot >= first_constant && x->dtype != TIN_INDEX && !batch_graph(b, inputs[slot] = tn_version_pending(x)))
      return false;
  }
  tn_repetition repetition = loop->repetition;
  repetition.is_negated = false;
  tn_loop_begin(maker, tn_callee_of(call)->runtime.call.name, tn_dim(inputs[0]), repetition);
  if (repetition.is_tested &&
      !(tn_add_carry(maker, any_goes_on(loop, with_axis(b, inputs[tn_carry_slot(TN_FLAG_CARRY)])), NULL) &&
        tn_add_carry(maker, tn_const_int(TIN_INT64, 0), NULL)))
    return false;
  for (int slot = tn_carry_slot(0); slot < first_constant; slot++) {
    tn_node *x = inputs[slot];
    if (slot < tn_sequence_slot(loop, 0))
      inputs[slot] = add_example(b, tn_add_carry(maker, with_axis(b, x), NULL));
    else if (varies(b, x))
      inputs[slot] = add_example(b, tn_add_sequence(maker, swap_leading_axes(with_axis(b, x)), NULL));
    else
      inputs[slot] = tn_add_sequence(maker, x, NULL);
    if (!inputs[slot]) return false;
  }
  return true;
}

/* The batch `x`, where examples that are not `active` have the values of example `leader`. */
static tn_node *follow_leader(tn_node *x, tn_node *active, tn_node *leader) {
  tin_dim column[TIN_MAX_RANK], row[TIN_MAX_RANK];
  for (int axis = 0; axis < x->rank; axis++) {
    column[axis] = axis == 0 ? x->shape[0] : 1;
    row[axis] = axis == 0 ? 1 : x->shape[axis];
  }
  tn_node *led = tn_gathered(tn_detached(x), tn_expanded(leader, row, x->rank), 0);
  active = tn_expanded(tn_reshaped(active, column, x->rank), x->shape, x->rank);
  return tn_where(active, x, tn_expanded(led, x->shape, x->rank));
}

/* An example whose test has failed repeats the work of one that goes on. Its own values might be just those that the
 * test keeps from the body, and give a bad index, or a NaN that reaches a gradient. */
static tn_node *guarded_body(batching *b, tn_node *call, tn_node *const *inputs) {
  const tn_loop *loop = tn_loop_of(call);
  if (!loop->repetition.is_tested || tn_dim_hi(b->size) < 2) return tn_instantiate(call, inputs);
  tn_node *active = goes_on(loop, with_axis(b, inputs[tn_carry_slot(TN_FLAG_CARRY)]));
  tn_node *numbers = tn_where(active, tn_iota_along(&b->size, 1, 0, TIN_INT64), tn_const_int(TIN_INT64, 0));
  tn_node *leader = tn_reshaped(tn_reduced(numbers, TIN_OP_MAX, 1), NULL, 0);
  tn_node **guarded = leader ? TN_SCRATCH(tn_node *, call->n_src) : NULL;
  for (int slot = 0; guarded && slot < tn_n_loop_inputs(call); slot++) {
    tn_node *x = guarded[slot] = inputs[slot];
    if (slot <= tn_carry_slot(TN_FLAG_CARRY) || x->dtype == TIN_INDEX || !varies(b, x)) continue;
    if (!(guarded[slot] = add_example(b, follow_leader(with_axis(b, x), active, leader)))) return NULL;
  }
  return guarded ? tn_instantiate(call, guarded) : NULL;
}

static bool batch_trip(batching *b, tn_node *call, tn_loop_maker *maker, tn_node *const *inputs) {
  const tn_loop *loop = tn_loop_of(call);
  const tn_node *body = guarded_body(b, call, inputs);
  tn_loop_operand *own = maker->carries.at, *carries = own + maker->carries.count - loop->n_carries;
  for (int i = 0; body && i < body->n_src; i++) {
    tn_node *value = body->src[i];
    if (i < loop->n_carries && loop->repetition.is_tested) {
      tn_node *active = tn_expanded(goes_on(loop, inputs[tn_carry_slot(TN_FLAG_CARRY)]), value->shape, value->rank);
      value = tn_where(active, value, inputs[tn_carry_slot(i)]);
    }
    if (!batch_graph(b, value) || !(value = with_axis(b, value))) return false;
    if (i < loop->n_carries)
      carries[i].next = value;
    else if (tn_collect(maker, value) < 0)
      return false;
  }
  if (!body || !loop->repetition.is_tested) return body != NULL;
  own[TN_FLAG_CARRY].next =
      tn_keeps_carry(call, TN_FLAG_CARRY) ? own[TN_FLAG_CARRY].inside : any_goes_on(loop, carries[TN_FLAG_CARRY].next);
  own[TN_COUNT_CARRY].next = tn_binary(TIN_OP_ADD, own[TN_COUNT_CARRY].inside, tn_const_int(TIN_INT64, 1));
  return true;
}

static tn_node *batch_loop(batching *b, tn_node *call) {
  int count = call->src[0]->n_src, n_carries = tn_loop_of(call)->n_carries;
  tn_node **inputs = TN_SCRATCH(tn_node *, call->n_src), **values = TN_SCRATCH(tn_node *, count);
  tn_loop_maker maker = {0};
  bool ok = inputs && values && begin_loop(b, call, &maker, inputs) && batch_trip(b, call, &maker, inputs);
  tn_node *batched = ok ? tn_loop_call(&maker) : NULL;
  for (int i = 0; batched && i < count; i++) {
    values[i] = tn_loop_output(batched, maker.carries.count - n_carries + i);
    if (i >= n_carries) values[i] = swap_leading_axes(values[i]);
  }
  tn_loop_maker_free(&maker);
  return batched ? tn_sink(values, count) : NULL;
}

/* A SINK of the batched values of its body. */
static tn_node *batch_call(batching *b, tn_node *call) {
  const tn_callee *callee = tn_callee_of(call);
  if (callee->loop) return batch_loop(b, call);
  if (tn_is_kernel(callee))
    return tn_fail(TIN_ERR_UNSUPPORTED, "vmap: cannot batch the custom kernel %s", callee->runtime.call.name);
  const tn_node *body = tn_instantiate(call, call->src + 1);
  tn_node **values = body ? TN_SCRATCH(tn_node *, body->n_src) : NULL;
  if (!values) return NULL;
  for (int i = 0; i < body->n_src; i++)
    if (!batch_graph(b, body->src[i]) || !(values[i] = with_axis(b, body->src[i]))) return NULL;
  return !callee->rule || attach_rule(b, call, values, body->n_src) ? tn_sink(values, body->n_src) : NULL;
}

static tn_node *batch_call_result(const batching *b, const tn_node *after) {
  const tn_node *call = after->src[1], *values = tn_map_get(&b->batched, call);
  return values->src[tn_body_position(tn_callee_of(call), (int)after->args[0])];
}

/* The walk. */

static tn_node *batch_node(batching *b, tn_node *node) {
  const tn_version *version = tn_version_of(node);
  if (version) {
    tn_node *batched = tn_version_pending(tn_keeping_no_grad(version, with_axis(b, version->expression)));
    if (batched) tn_version_of(batched)->is_contiguous = version->is_contiguous;
    return batched;
  }
  switch (node->op) {
  case TIN_OP_STORE: return tn_sink(&node, 1); /* only a mark: the AFTER does the work */
  case TIN_OP_CALL: return batch_call(b, node);
  case TIN_OP_AFTER: return node->src[1]->op == TIN_OP_CALL ? batch_call_result(b, node) : batch_write(b, node);
  case TIN_OP_EXPAND: return batched_like(b, node->src[0], node);
  case TIN_OP_STRIDED: return batch_strided(b, node, with_axis(b, node->src[0]));
  default: break;
  }
  tn_node *src[3];
  for (int i = 0; i < node->n_src; i++)
    src[i] = tn_is_elementwise(node->op) ? batched_like(b, node->src[i], node) : with_axis(b, node->src[i]);
  return batch_plain(b, node, src);
}

static tn_node *batch_edge(void *context, tn_node *node, int i) {
  const batching *b = context;
  const tn_version *version = tn_version_of(node);
  if (tn_map_get(&b->batched, node)) return NULL;
  if (version) return i == 0 && version->serial >= b->start && tn_is_pending(version) ? version->expression : NULL;
  i += node->op == TIN_OP_CALL;
  return i < node->n_src ? node->src[i] : NULL;
}

static bool batch_graph(batching *b, tn_node *root) {
  tn_order order = {0};
  bool ok = tn_order_add(&order, root, batch_edge, b);
  for (int i = 0; ok && i < order.nodes.count; i++) {
    tn_node *node = order.nodes.at[i], *edge;
    if (tn_map_get(&b->batched, node)) continue;
    bool depends = false;
    for (int e = 0; (edge = batch_edge(b, node, e)); e++) depends |= varies(b, edge);
    tn_node *batched = depends ? batch_node(b, node) : node;
    ok = batched && tn_to_pool(tn_ref(node)) && tn_map_set(&b->batched, node, batched);
  }
  tn_order_free(&order);
  return ok;
}

tn_node *tn_batched(tn_node *root, tn_node *const *examples, tn_node *const *batches, int count) {
  batching b = {.size = batches[0]->shape[0], .start = INT64_MAX};
  bool ok = true;
  for (int i = 0; ok && i < count; i++) ok = tn_map_set(&b.batched, examples[i], batches[i]);
  root = ok && batch_graph(&b, root) ? with_axis(&b, root) : NULL;
  free_batching(&b);
  return root;
}

/* A placeholder for one example of `x`. */
static tin_tensor *example_of(batching *b, tin_tensor *x, int64_t axis, int position) {
  if (!tn_check_axis("vmap", x, axis)) return NULL;
  if (x->rank == 0) return tn_fail(TIN_ERR_INDEX, "vmap: argument %d has shape (), so no axis to map over", position);
  int64_t order[TIN_MAX_RANK] = {tn_axis_of(x, axis)};
  for (int other = 0, next = 1; other < x->rank; other++)
    if (other != order[0]) order[next++] = other;
  tn_node *batch = tn_node_of(tin_permute(x, order, x->rank));
  if (!batch) return NULL;
  if (b->size != TIN_NONE && b->size != batch->shape[0])
    return tn_fail(TIN_ERR_VALUE, "vmap: the mapped axes have different sizes, %s",
                   tn_shape_text(TIN_DIMS(b->size, batch->shape[0])).text);
  b->size = batch->shape[0];
  return tn_tensor_over(add_example(b, batch));
}

static bool check_writes(batching *b) {
  for (tn_storage *storage = tn_lazy_storages(); tn_is_listed_since(storage, b->start); storage = storage->older) {
    const tn_version *version = tn_version_of(storage->node);
    if (version->lineage >= b->start || !tn_is_own_since(version, b->start)) continue;
    if (!batch_graph(b, storage->node)) return false;
    if (varies(b, storage->node))
      return tn_fail(TIN_ERR_UNSUPPORTED, "vmap: the function writes values that vary to an outside tensor of shape %s",
                     tn_shape_text(storage->node->shape, storage->node->rank).text);
  }
  return true;
}

/* Runs the function. Its random draws depend on one more placeholder, the example's number. */
static tin_tuple *run_for_one(batching *b, tin_function function, void *context, tin_tensor *const *examples,
                              int count) {
  tn_node *positions = tn_node_of(tin_iota(b->size, TIN_UINT64));
  tn_example example = {positions ? tn_tensor_over(add_example(b, positions)) : NULL, tin_dim_hi(b->size)};
  if (!example.position) return NULL;
  tn_example_begin(&example);
  tin_tuple *results = tn_run_transformed("vmap", function, context, examples, count);
  tn_example_end(&example);
  return results;
}

static tin_tuple *vmap(batching *b, tin_function function, void *context, tin_tensor *const *arguments,
                       const int64_t *axes, int count) {
  if (!function) return tn_fail(TIN_ERR_VALUE, "vmap: the function is NULL");
  if (!tn_check_tensors("vmap", arguments, count) || !tn_check_list("vmap", axes, count)) return NULL;
  tin_tensor **examples = TN_SCRATCH(tin_tensor *, count);
  for (int i = 0; examples && i < count; i++)
    if (!(examples[i] = axes[i] == TIN_NONE ? arguments[i] : example_of(b, arguments[i], axes[i], i))) return NULL;
  if (examples && b->size == TIN_NONE) return tn_fail(TIN_ERR_VALUE, "vmap: no argument has an axis to map over");

  const tin_tuple *results = examples ? run_for_one(b, function, context, examples, count) : NULL;
  tin_tensor **stacked = results && check_writes(b) ? TN_SCRATCH(tin_tensor *, results->count) : NULL;
  if (!stacked) return NULL;
  for (int i = 0; i < results->count; i++) {
    tn_node *node = tn_node_of(results->at[i]);
    if (!batch_graph(b, node) || !(stacked[i] = tn_tensor_new(with_axis(b, node)))) return NULL;
  }
  return tin_tuple_of(stacked, results->count);
}

tin_tuple *tin_vmap(tin_function function, void *context, tin_tensor *const *arguments, const int64_t *axes,
                    int n_arguments) {
  tn_entry entry = tn_enter();
  tin_scope scope = tin_scope_begin();
  batching b = {.size = TIN_NONE, .start = tn_next_serial()};
  tin_tuple *results = vmap(&b, function, context, arguments, axes, n_arguments);
  free_batching(&b);
  return tn_leave_with(entry, tin_scope_return(scope, results));
}
