/* Making calls. A function runs on the caller's own tensors; what it built is then cut out of the graph, wherever it
 * meets something older. So closures, aliases and writes need no bookkeeping while it runs. */
#include "transform/call.h"

#include "tensor/build.h"
#include "tensor/pending.h"
#include "tensor/write.h"
#include "tinsmith/call.h"
#include "transform/enclose.h"

/* Something that the call produces: a result, or the new values of a storage that the function wrote. */
typedef struct output_value {
  tn_node *value;      /* in the caller's graph, and then in the body */
  int slot;            /* -1 for a write in place, until its target has one */
  tn_storage *storage; /* from outside, which the function wrote; NULL for a result */
  tn_node *target;     /* the version whose memory that write changes, or NULL if it only replaces the values */
} output_value;

typedef struct call_maker {
  const char *name;
  const tin_call_options *options;
  tn_user_rule *rule;
  tn_enclosure enclosure;
  TN_LIST(output_value) outputs; /* the results come first */
  int n_results, n_explicit_slots;
} call_maker;

static bool begin(call_maker *maker, const tin_call_options *options) {
  static const tin_call_options defaults = {0};
  maker->options = options = options ? options : &defaults;
  maker->name = options->name ? options->name : "call";
  if (options->gradient || options->release)
    maker->rule = tn_user_rule_new(options->gradient, options->gradient_context, options->release);
  return maker->rule || !(options->gradient || options->release);
}

static tin_tuple *finish(call_maker *maker, tn_entry entry, tin_scope scope, tin_tuple *results) {
  tn_enclosure_free(&maker->enclosure);
  tn_free(maker->outputs.at);
  return tn_leave_with(entry, tin_scope_return(scope, results));
}

static bool add_output(call_maker *maker, tn_node *value, tn_storage *storage, int slot) {
  tn_node *output = value && tn_to_pool(tn_ref(value))
                        ? tn_output_placeholder(slot, value->shape, value->rank, value->dtype, value->placement)
                        : NULL;
  if (!output || !TN_PUSH(&maker->outputs, (output_value){value, slot, storage})) return false;
  if (slot == maker->enclosure.arguments.count) return tn_enclosure_add(&maker->enclosure, output, NULL);
  maker->enclosure.arguments.at[slot] = output;
  return true;
}

static bool enclose_outputs(call_maker *maker) {
  tn_node **values = TN_SCRATCH(tn_node *, maker->outputs.count);
  if (!values) return false;
  for (int i = 0; i < maker->outputs.count; i++) values[i] = maker->outputs.at[i].value;
  if (!tn_enclose(&maker->enclosure, values, maker->outputs.count)) return false;
  for (int i = 0; i < maker->outputs.count; i++) {
    output_value *each = &maker->outputs.at[i];
    each->value = values[i];
    if (each->target) {
      each->slot = tn_enclosure_slot(&maker->enclosure, each->target);
      continue;
    }
    /* Placeholders that had no device now have their argument's, and so may the result. */
    tn_node **output = &maker->enclosure.arguments.at[each->slot];
    *output =
        tn_output_placeholder(each->slot, (*output)->shape, (*output)->rank, (*output)->dtype, values[i]->placement);
  }
  return true;
}

static tn_node *make_call(call_maker *maker) {
  const tn_nodes *arguments = &maker->enclosure.arguments;
  tn_callee *callee = tn_callee_new(TN_CALL_PRECOMPILED, maker->name, arguments->count);
  tn_node **values = TN_SCRATCH(tn_node *, maker->outputs.count);
  if (!callee || !values) return NULL;
  callee->precompile = maker->options->precompile;
  callee->separate_backward = maker->options->checkpoint;
  callee->rule = maker->options->gradient ? tn_ref(maker->rule) : NULL;
  callee->n_explicit_slots = maker->n_explicit_slots;
  for (int i = 0; i < maker->enclosure.order.nodes.count; i++) {
    const tn_node *node = maker->enclosure.order.nodes.at[i];
    callee->widens |=
        node->op == TIN_OP_CALL ? tn_callee_of(node)->widens : tn_widens_weak(node) && !tn_is_number(node);
  }
  for (int i = 0; i < maker->outputs.count; i++) {
    callee->written[maker->outputs.at[i].slot] = true;
    callee->is_output[maker->outputs.at[i].slot] = !maker->outputs.at[i].target;
  }
  for (int i = 0; i < maker->outputs.count; i++)
    values[tn_body_position(callee, maker->outputs.at[i].slot)] = maker->outputs.at[i].value;
  tn_node *body = tn_sink(values, maker->outputs.count);
  return tn_callee_seal(callee, body) ? tn_call_node(callee, body, arguments->at) : NULL;
}

static bool has_side_effects(const call_maker *maker) {
  bool has = maker->outputs.count > maker->n_results;
  for (int i = 0; !has && i < maker->enclosure.order.nodes.count; i++) {
    const tn_version *version = tn_version_of(maker->enclosure.order.nodes.at[i]);
    has = version && version->sibling && maker->enclosure.is_inside(&maker->enclosure, version->node);
  }
  return has;
}

/* The call carries these writes out now. Whoever still holds one of their versions only has its values. */
static void absorb_writes(const output_value *each) {
  for (tn_version *version = tn_version_of(each->storage->node), *next; version->node != each->target; version = next) {
    next = version->previous;
    version->previous = NULL;
    version->maker = TN_MADE_BY_OP;
    tn_version_become(version, TN_STATE_LAZY);
    tn_version_leave_ring(version);
  }
}

/* Gives each output its version, and only then changes the storages, so that a failure changes none. */
static tin_tuple *hand_out(call_maker *maker, tn_node *call) {
  tn_node **nodes = TN_SCRATCH(tn_node *, maker->outputs.count);
  tin_tensor **tensors = TN_SCRATCH(tin_tensor *, maker->n_results);
  if (!call || !nodes || !tensors) return NULL;
  for (int i = 0; i < maker->outputs.count; i++) {
    const output_value *each = &maker->outputs.at[i];
    tn_node *after = tn_call_result(call, each->slot);
    if (!(nodes[i] = each->target ? tn_version_written(each->target, after) : tn_version_pending(after))) return NULL;
    if (!each->storage && !(tensors[i] = tn_tensor_over(nodes[i]))) return NULL;
  }
  tin_tuple *results = tin_tuple_of(tensors, maker->n_results);
  bool runs_once = has_side_effects(maker);
  for (int i = 0; results && i < maker->outputs.count; i++) {
    const output_value *each = &maker->outputs.at[i];
    if (runs_once) tn_version_join(tn_version_of(nodes[i]), tn_version_of(nodes[0]));
    if (!each->storage) continue;
    if (each->target) absorb_writes(each);
    tn_version_of(nodes[i])->maker = TN_MADE_BY_WRITE;
    tn_storage_advance(each->storage, nodes[i]);
  }
  return results;
}

/* Functions. */

static bool is_own_write(const call_maker *maker, const tn_version *version) {
  return tn_is_pending(version) && tn_is_own_since(version, maker->enclosure.start);
}

static bool add_writes(call_maker *maker) {
  int64_t start = maker->enclosure.start;
  for (tn_storage *storage = tn_lazy_storages(); tn_is_listed_since(storage, start); storage = storage->older) {
    const tn_version *version = tn_version_of(storage->node);
    if (version->lineage >= start || !is_own_write(maker, version) || tn_stays_outside(version)) continue;
    if (!tn_to_pool(tn_ref(storage))) return false;
    while (version && is_own_write(maker, version)) version = version->previous;
    bool added = version ? TN_PUSH(&maker->outputs, (output_value){storage->node, -1, storage, version->node})
                         : add_output(maker, storage->node, storage, maker->enclosure.arguments.count);
    if (!added) return false;
  }
  return true;
}

/* A write goes through the whole storage, so a view of one that is written cannot be a parameter of its own. */
static bool add_boundaries(call_maker *maker, int n_arguments) {
  tn_enclosure *enclosure = &maker->enclosure;
  for (int slot = n_arguments - 1; slot >= 0; slot--) {
    tn_node *argument = enclosure->arguments.at[slot], *base = tn_view_base(argument);
    bool is_boundary = argument->dtype != TIN_INDEX || argument->op == TIN_OP_VARIABLE;
    if (base != argument && tn_version_of(base)->former) is_boundary = false;
    if (is_boundary && !tn_map_set(&enclosure->slots, argument, (void *)(intptr_t)(slot + 1))) return false;
  }
  return true;
}

/* A function that realizes a write to its argument, as an optimizer's step does, destroys the values that it was given.
 * The results can do without them if the body does. */
static bool drop_overwritten_arguments(call_maker *maker, int n_arguments) {
  for (int slot = 0; !maker->options->gradient && slot < n_arguments; slot++) {
    tn_node **argument = &maker->enclosure.arguments.at[slot];
    const tn_version *version = tn_version_of(tn_view_base(*argument));
    if (!version || !tn_is_overwritten(version) || tn_order_find(&maker->enclosure.order, *argument) >= 0) continue;
    if (!(*argument = tn_placed(tn_filled_like(*argument, 0), (*argument)->placement))) return false;
  }
  return true;
}

static bool is_implicit(const call_maker *maker, const tn_node *node, int n_arguments) {
  const tn_version *version = tn_version_of(node);
  if (!version || !node->placement || tn_is_kept(version) || tn_is_own_since(version, maker->enclosure.start))
    return false;
  for (int slot = 0; slot < n_arguments; slot++)
    if (tn_view_base(maker->enclosure.arguments.at[slot]) == node) return false;
  return true;
}

static bool check_implicit(const call_maker *maker, int n_arguments) {
  const tn_nodes *arguments = &maker->enclosure.arguments;
  for (int slot = maker->n_explicit_slots; !maker->options->allow_implicit && slot < arguments->count; slot++) {
    const tn_node *node = tn_view_base(arguments->at[slot]);
    if (is_implicit(maker, node, n_arguments))
      return tn_fail(
          TIN_ERR_STATE,
          "%s: the function uses an implicit tensor of shape %s; pass it as an argument, or set allow_implicit",
          maker->name, tn_shape_text(node->shape, node->rank).text);
  }
  return true;
}

/* An older float that somebody holds stays outside even if it has no device, since its gradient may be asked for. */
static bool is_in_function(const tn_enclosure *enclosure, const tn_node *node) {
  const tn_version *version = tn_version_of(node);
  bool is_held = version->storage && version->storage->handles && !tn_is_own_since(version, enclosure->start);
  return !(is_held && tn_is_inexact(node->dtype)) && tn_made_since(enclosure, node);
}

static tin_tuple *call_function(call_maker *maker, tin_function function, void *context, tin_tensor *const *arguments,
                                int n_arguments) {
  if (!function) return tn_fail(TIN_ERR_VALUE, "%s: the function is NULL", maker->name);
  if (!tn_check_tensors(maker->name, arguments, n_arguments)) return NULL;
  for (int i = 0; i < n_arguments; i++) {
    tn_node *node = tn_node_of(arguments[i]), *index = node ? tn_index_of(arguments[i]) : NULL;
    if (!node || !tn_enclosure_add(&maker->enclosure, index && index->symbolic ? index : node, NULL)) return NULL;
  }
  maker->enclosure.is_inside = is_in_function;
  maker->enclosure.keeps_view = tn_is_held_outside;
  maker->enclosure.passes_numbers = true;
  maker->enclosure.start = tn_next_serial();
  const tin_tuple *results = tn_run_function(maker->name, function, context, arguments, n_arguments);
  if (!results) return NULL;

  for (; maker->n_results < results->count; maker->n_results++)
    if (!add_output(maker, tn_node_of(results->at[maker->n_results]), NULL, n_arguments + maker->n_results))
      return NULL;
  maker->n_explicit_slots = maker->enclosure.arguments.count;
  bool ok = add_writes(maker) && add_boundaries(maker, n_arguments) && enclose_outputs(maker);
  ok = ok && check_implicit(maker, n_arguments) && drop_overwritten_arguments(maker, n_arguments);
  return ok ? hand_out(maker, make_call(maker)) : NULL;
}

tin_tuple *tin_call(tin_function function, void *context, tin_tensor *const *arguments, int n_arguments,
                    const tin_call_options *options) {
  tn_entry entry = tn_enter();
  tin_scope scope = tin_scope_begin();
  call_maker maker = {0};
  tin_tuple *results = begin(&maker, options) ? call_function(&maker, function, context, arguments, n_arguments) : NULL;
  return finish(&maker, entry, scope, results);
}

/* Bodies that are built already. */

static tin_tensor *placeholder(int slot, const tin_dim *shape, int rank, tin_dtype dtype,
                               const tn_placement *placement) {
  if (slot < 0) return tn_fail(TIN_ERR_INDEX, "param: the slot %d is negative", slot);
  return tn_tensor_new(tn_leaf(TIN_OP_PARAM, slot, shape, rank, dtype, placement));
}

tin_tensor *tin_param(int slot, const tin_dim *shape, int rank, tin_dtype dtype, const char *device) {
  if (dtype == TIN_AUTO) dtype = tn_default_float();
  if (!tn_check_shape("param", shape, rank) || !tn_check_dtype("param", dtype)) return NULL;
  tn_entry entry = tn_enter();
  const tn_placement *placement = device ? tn_placement_named(device) : NULL;
  return tn_leave_with(entry, device && !placement ? NULL : placeholder(slot, shape, rank, dtype, placement));
}

tin_tensor *tin_as_param(tin_tensor *x, int slot) {
  if (!tn_check_tensor("as_param", x)) return NULL;
  tn_entry entry = tn_enter();
  const tn_node *node = tn_peek(x);
  return tn_leave_with(entry, node ? placeholder(slot, x->shape, x->rank, x->dtype, node->placement) : NULL);
}

static bool depends_on_parameter(const tn_enclosure *enclosure, const tn_node *node) {
  return !node->placement || tn_map_get(&enclosure->inside, node);
}

static bool bind_parameter(call_maker *maker, tn_node *parameter) {
  tn_enclosure *enclosure = &maker->enclosure;
  int64_t slot = parameter->args[0];
  tn_node **argument = slot < enclosure->arguments.count ? &enclosure->arguments.at[slot] : NULL;
  if (!argument || (*argument)->op == TIN_OP_EMPTY)
    return tn_fail(TIN_ERR_INDEX, "%s: the body uses parameter %d, but no input has that slot", maker->name, (int)slot);
  if (tn_is_weak((*argument)->dtype) && !(*argument = tn_cast(*argument, parameter->dtype))) return false;
  if (!tn_has_shape(*argument, parameter->shape, parameter->rank) || (*argument)->dtype != parameter->dtype)
    return tn_fail(TIN_ERR_VALUE, "%s: parameter %d is %s of shape %s, but its argument is %s of shape %s", maker->name,
                   (int)slot, tin_dtype_name(parameter->dtype), tn_shape_text(parameter->shape, parameter->rank).text,
                   tin_dtype_name((*argument)->dtype), tn_shape_text((*argument)->shape, (*argument)->rank).text);
  return tn_map_set(&enclosure->slots, parameter, (void *)(intptr_t)(slot + 1));
}

/* The body is what depends on a parameter. Any other tensor that it uses stays outside, as a further argument. */
static bool find_body(call_maker *maker) {
  tn_map *inside = &maker->enclosure.inside;
  tn_order order = {0};
  bool ok = true;
  for (int i = 0; ok && i < maker->n_results; i++)
    ok = tn_order_add(&order, maker->outputs.at[i].value, tn_value_edge, NULL);
  for (int i = 0; ok && i < order.nodes.count; i++) {
    tn_node *node = order.nodes.at[i], *edge;
    bool depends = node->op == TIN_OP_PARAM;
    if (depends) ok = bind_parameter(maker, node);
    for (int e = 0; !depends && (edge = tn_value_edge(NULL, node, e)); e++) depends = tn_map_get(inside, edge);
    if (ok && depends) ok = tn_map_set(inside, node, node);
  }
  tn_order_free(&order);
  maker->enclosure.is_inside = depends_on_parameter;
  return ok;
}

static tin_tuple *call_graph(call_maker *maker, tin_tensor *const *values, int n_values, tin_tensor *const *inputs,
                             int n_inputs, const int64_t *positions) {
  if (!tn_check_tensors(maker->name, values, n_values) || !tn_check_tensors(maker->name, inputs, n_inputs)) return NULL;
  tn_nodes *arguments = &maker->enclosure.arguments;
  while (arguments->count < n_values + n_inputs)
    if (!tn_enclosure_add(&maker->enclosure, NULL, NULL)) return NULL;
  for (; maker->n_results < n_values; maker->n_results++) {
    int64_t slot = positions ? positions[maker->n_results] : n_inputs + maker->n_results;
    if (slot < 0 || slot >= arguments->count || arguments->at[slot])
      return tn_fail(TIN_ERR_INDEX, "%s: the result positions %s are not distinct slots below %d", maker->name,
                     tn_shape_text(positions, n_values).text, arguments->count);
    if (!add_output(maker, tn_node_of(values[maker->n_results]), NULL, (int)slot)) return NULL;
  }
  for (int slot = 0, input = 0; slot < arguments->count; slot++)
    if (!arguments->at[slot] && !(arguments->at[slot] = tn_to_pool(tn_ref(tn_node_of(inputs[input++]))))) return NULL;
  maker->n_explicit_slots = arguments->count;
  return find_body(maker) && enclose_outputs(maker) ? hand_out(maker, make_call(maker)) : NULL;
}

tin_tuple *tin_call_graph(tin_tensor *const *values, int n_values, tin_tensor *const *inputs, int n_inputs,
                          const int64_t *positions, const tin_call_options *options) {
  tn_entry entry = tn_enter();
  tin_scope scope = tin_scope_begin();
  call_maker maker = {0};
  tin_tuple *results =
      begin(&maker, options) ? call_graph(&maker, values, n_values, inputs, n_inputs, positions) : NULL;
  return finish(&maker, entry, scope, results);
}

/* Kernels. */

/* A kernel needs dense memory: the storage itself, or for any other view a copy, to be written back. */
static tn_node *kernel_target(const char *name, tin_tensor *x, const tn_placement *placement) {
  if (!tn_node_of(x) || !tn_make_writable(x->storage, placement)) return NULL;
  tn_node *view = tn_peek(x);
  if (view && tn_view_repeats(view))
    return tn_fail(TIN_ERR_VALUE, "%s: writes to a view of shape %s that repeats elements", name, tn_shape_of(x).text);
  bool is_storage = view && tn_view_is_whole(view) && view->dtype == x->storage->node->dtype;
  tn_node *target = is_storage ? x->storage->node : tn_version_pending(view);
  return tn_to_pool(tn_ref(target));
}

static bool kernel_arguments(const tn_callee *callee, tin_tensor *const *arguments, tn_node **nodes) {
  const char *name = callee->runtime.call.name;
  const tn_placement *placement = NULL;
  for (int i = callee->n_arguments - 1; i >= 0; i--)
    if (arguments[i]->placement) placement = arguments[i]->placement;
  for (int i = 0; i < callee->n_arguments; i++) {
    tin_tensor *x = arguments[i];
    for (int earlier = 0; earlier < i; earlier++)
      if (callee->written[i] && callee->written[earlier] && arguments[earlier]->storage == x->storage)
        return tn_fail(TIN_ERR_VALUE, "%s: writes arguments %d and %d, which share a storage", name, earlier, i);
    if (callee->written[i])
      nodes[i] = tn_reshaped(kernel_target(name, x, placement), x->shape, x->rank);
    else if (tn_is_index_argument(x))
      nodes[i] = tn_node_of(x) ? tn_index_of(x) : NULL;
    else
      nodes[i] = tn_cast(tn_node_of(x), tn_strong_dtype(x->dtype));
    if (!tn_to_pool(tn_ref(nodes[i]))) return false;
  }
  return true;
}

bool tn_call_kernel(tn_callee *callee, tn_node *body, tin_tensor *const *arguments) {
  const char *name = callee->runtime.call.name;
  int count = callee->n_explicit_slots = callee->n_arguments;
  if (!tn_check_tensors(name, arguments, count) || !tn_check_devices(name, arguments, count)) return false;
  tn_node **nodes = TN_SCRATCH(tn_node *, count), **written = TN_SCRATCH(tn_node *, count);
  tn_node *call =
      nodes && written && kernel_arguments(callee, arguments, nodes) ? tn_call_node(callee, body, nodes) : NULL;
  if (!call) return false;
  for (int i = 0; i < count; i++)
    if (callee->written[i] && !(written[i] = tn_version_written(tn_base(nodes[i]), tn_call_result(call, i))))
      return false;

  tn_version *first = NULL;
  for (int i = 0; i < count; i++) {
    if (!written[i]) continue;
    tin_tensor *x = arguments[i];
    tn_version_join(tn_version_of(written[i]), first = first ? first : tn_version_of(written[i]));
    if (tn_base(nodes[i]) == x->storage->node)
      tn_storage_advance(x->storage, written[i]);
    else if (!tn_write(x->storage, tn_peek(x), written[i]))
      return false;
  }
  return true;
}
