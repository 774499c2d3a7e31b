/* Kernels that users build as loops.
 *
 * Until a statement takes it, a value is an ordinary tensor graph, in which an element is a GATHER from a flat PARAM.
 * So every composed op works on values. A statement turns that graph into the nodes of a kernel body. */
#include "schedule/scheduler.h"
#include "tensor/build.h"
#include "tensor/order.h"
#include "transform/custom_kernel.h"
#include "transform/lower.h"

struct tin_statement {
  tn_object object;
  tn_node *node;         /* a STORE or an END; each AXIS has a number that no other loop has */
  tn_node *placeholders; /* a SINK of the flat PARAMs that it uses */
};

/* Elements. */

static tn_node *parameter_under(tn_node *view) {
  tn_node *parameter = tn_version_of(tn_view_base(view))->expression;
  if (parameter && parameter->op == TIN_OP_PARAM && parameter->dtype == view->dtype) return parameter;
  return tn_fail(TIN_ERR_VALUE, "element: this tensor is not a placeholder or a view of one in its dtype");
}

static bool find_strides(tn_node *view, int n_indices, int64_t *strides, int64_t *offset) {
  bool is_flat = n_indices == 1 && tn_view_is_whole(view);
  if (!is_flat && n_indices != view->rank)
    return tn_fail(TIN_ERR_INDEX, "element: %d indices do not fit shape %s", n_indices,
                   tn_shape_text(view->shape, view->rank).text);
  if (!is_flat && tn_view_base(view) != view)
    return tn_view_strides(view, strides, offset) ||
           tn_fail(TIN_ERR_UNSUPPORTED, "element: the elements of this view are not evenly spaced");
  for (int64_t axis = n_indices - 1, stride = 1; axis >= 0; axis--) {
    strides[axis] = stride;
    if (!is_flat) stride *= tn_dim_hi(view->shape[axis]);
  }
  return true;
}

/* What is made of counters alone stays index arithmetic, whose bounds can prove an element to be in range. */
static tn_node *address_of(tin_tensor *const *indices, int n_indices, const int64_t *strides, int64_t offset) {
  tn_node *counted = tn_index(offset), *loaded = NULL;
  for (int i = 0; i < n_indices; i++) {
    if (indices[i]->rank > 0 || !tin_dtype_is_int(indices[i]->dtype))
      return tn_fail(TIN_ERR_TYPE, "element: an index must be one integer, not %s of shape %s",
                     tin_dtype_name(indices[i]->dtype), tn_shape_of(indices[i]).text);
    tn_node *index = tn_index_of(indices[i]);
    if (index) {
      counted = tn_add(counted, tn_mul_int(index, strides[i]));
      continue;
    }
    index = tn_binary(TIN_OP_MUL, tn_cast(tn_node_of(indices[i]), TIN_INT64), tn_const_int(TIN_INT64, strides[i]));
    if (!(loaded = loaded ? tn_binary(TIN_OP_ADD, loaded, index) : index)) return NULL;
  }
  return loaded ? tn_binary(TIN_OP_ADD, loaded, tn_cast(counted, TIN_INT64)) : tn_cast(counted, TIN_INT64);
}

static tn_node *element_of(tn_node *view, tin_tensor *const *indices, int n_indices) {
  int64_t strides[TIN_MAX_RANK], offset = 0;
  tn_node *parameter = view ? parameter_under(view) : NULL;
  if (!parameter || !find_strides(view, n_indices, strides, &offset)) return NULL;
  tn_node *flat = tn_leaf(TIN_OP_PARAM, parameter->args[0], TIN_DIMS(tn_max_elements(parameter)), view->dtype, NULL);
  tn_node *address = tn_reshaped(address_of(indices, n_indices, strides, offset), TIN_DIMS(1));
  return tn_reshaped(tn_gathered(flat, address, 0), NULL, 0);
}

tin_tensor *tin_element(tin_tensor *placeholder, tin_tensor *const *indices, int n_indices) {
  if (!tn_check_tensor("element", placeholder) || !tn_check_tensors("element", indices, n_indices)) return NULL;
  tn_entry entry = tn_enter();
  return tn_leave_with(entry, tn_tensor_new(element_of(tn_node_of(placeholder), indices, n_indices)));
}

/* From values to the nodes of a kernel. */

static tn_node *edge_through_versions(void *unused, tn_node *node, int i) {
  (void)unused;
  const tn_version *version = tn_version_of(node);
  return version ? (i == 0 ? version->expression : NULL) : tn_plain_edge(node, i);
}

static tn_node *without_version(const tn_order *order, tn_node *const *built, tn_node *node) {
  const tn_version *version = tn_version_of(node);
  if (!version) return tn_order_rebuild(order, built, node);
  if (version->expression && !tn_is_computed(version)) return built[tn_order_find(order, version->expression)];
  return tn_fail(TIN_ERR_VALUE, "set_element: a kernel can use only the tensors that are its arguments");
}

static tn_node *load(const tn_node *parameter, tn_node *address) {
  bool was_index = address->op == TIN_OP_CAST && address->src[0]->dtype == TIN_INDEX;
  address = was_index ? address->src[0] : tn_cast(address, TIN_INDEX);
  tn_node *src[] = {address, tn_within(address, tn_max_elements(parameter))};
  int n_src = tn_is_const(src[1], 1) ? 1 : 2;
  return tn_node_make(
      &(tn_node_spec){TIN_OP_LOAD, parameter->dtype, .n_src = n_src, .src = src, .n_args = 1, .args = parameter->args});
}

static tn_node *as_scalar(const tn_order *order, tn_node *const *built, tn_node *node) {
  if (node->op == TIN_OP_PARAM) return node->rank == 0 ? load(node, tn_index(0)) : node;
  if (node->dtype == TIN_INDEX || node->op == TIN_OP_CONST) return node;
  tn_node *src[3] = {NULL};
  for (int i = 0; i < TN_MIN(node->n_src, 3); i++) src[i] = built[tn_order_find(order, node->src[i])];
  if (node->op == TIN_OP_GATHER && src[0]->op == TIN_OP_PARAM && src[0]->rank == 1 && src[1]->rank == 0)
    return load(src[0], src[1]);

  if (node->op == TIN_OP_CHECK) return src[0]; /* a user's kernel has no fault record */

  bool takes_scalars = tn_max_elements(node) == 1;
  for (int i = 0; i < TN_MIN(node->n_src, 3); i++) takes_scalars &= src[i]->rank == 0;
  if (takes_scalars && tn_is_elementwise(node->op)) return tn_scalar_op(node->op, node->dtype, src, node->n_src);
  if (takes_scalars && (node->op == TIN_OP_RESHAPE || node->op == TIN_OP_EXPAND || node->op == TIN_OP_COPY))
    return src[0];
  return tn_fail(TIN_ERR_UNSUPPORTED,
                 "set_element: a kernel works on single elements, so it cannot hold %s of shape %s",
                 tin_op_name(node->op), tn_shape_text(node->shape, node->rank).text);
}

typedef tn_node *converter(const tn_order *order, tn_node *const *built, tn_node *node);

/* Rebuilds the operands of a SINK, and lists the PARAMs on the way if `parameters` is given. */
static tn_node *convert(tn_node *sink, converter *convert_node, tn_nodes *parameters) {
  tn_order order = {0};
  bool ok = tn_order_add(&order, sink, edge_through_versions, NULL);
  tn_node **built = ok ? TN_SCRATCH(tn_node *, order.nodes.count) : NULL;
  ok = built != NULL;
  for (int i = 0; ok && i < order.nodes.count - 1; i++) {
    tn_node *node = order.nodes.at[i];
    built[i] = convert_node(&order, built, node);
    ok = built[i] && (!parameters || node->op != TIN_OP_PARAM || TN_PUSH(parameters, node));
  }
  sink = ok ? tn_order_rebuild(&order, built, sink) : NULL;
  tn_order_free(&order);
  return sink;
}

/* Statements. */

static void destroy_statement(tn_object *object) {
  tin_statement *statement = (tin_statement *)object;
  tn_unref(statement->node);
  tn_unref(statement->placeholders);
  tn_free(statement);
}

static tin_statement *new_statement(tn_node *node, tn_node *placeholders) {
  static const tn_class statement_class = {"statement", destroy_statement};
  tin_statement *statement = node && placeholders ? tn_object_new(&statement_class, sizeof(*statement)) : NULL;
  if (!statement) return NULL;
  statement->node = tn_ref(node);
  statement->placeholders = tn_ref(placeholders);
  return tn_to_scope(statement);
}

static tn_node *store_like(const tn_node *element, tn_node *value) {
  if (element->op != TIN_OP_LOAD || value->rank > 0)
    return tn_fail(TIN_ERR_VALUE,
                   "set_element: the target must be an element of a placeholder, and the value a scalar");
  tn_node *src[] = {element->src[0], value, element->n_src > 1 ? element->src[1] : NULL};
  int64_t args[] = {element->args[0], TIN_OP_NONE};
  return tn_node_make(
      &(tn_node_spec){TIN_OP_STORE, TIN_VOID, .n_src = element->n_src + 1, .src = src, .n_args = 2, .args = args});
}

static tin_statement *set_element(tin_tensor *element, tin_tensor *value, tn_nodes *parameters) {
  tn_node *sides[] = {tn_node_of(element), tn_cast(tn_node_of(value), tn_strong_dtype(element->dtype))};
  tn_node *both = convert(tn_sink(sides, 2), without_version, NULL);
  if (!both) return NULL;
  for (int i = 0; i < 2; i++) sides[i] = both->src[i];
  if (!tn_lower(sides, 2) || !(both = convert(tn_sink(sides, 2), as_scalar, parameters))) return NULL;
  return new_statement(store_like(both->src[0], both->src[1]), tn_sink(parameters->at, parameters->count));
}

tin_statement *tin_set_element(tin_tensor *element, tin_tensor *value) {
  if (!tn_check_tensors("set_element", TIN_TENSORS(element, value))) return NULL;
  tn_entry entry = tn_enter();
  tn_nodes parameters = {0};
  tin_statement *statement = set_element(element, value, &parameters);
  tn_free(parameters.at);
  return tn_leave_with(entry, statement);
}

static tn_node *end_of(tn_node *first, tn_node *second) {
  return tn_node_make(&(tn_node_spec){.op = TIN_OP_END, .n_src = 2, .src = (tn_node *[]){first, second}});
}

static void *missing(const char *op) {
  tn_failure(op);
  return NULL;
}

tin_statement *tin_then(tin_statement *first, tin_statement *second) {
  if (!first || !second) return missing("then");
  tn_entry entry = tn_enter();
  tn_node *placeholders = tn_sink((tn_node *[]){first->placeholders, second->placeholders}, 2);
  return tn_leave_with(entry, new_statement(end_of(first->node, second->node), placeholders));
}

/* Unlike tn_axis, this keeps a loop of one round. */
static tn_node *loop_axis(int64_t number, tin_dim count) {
  return tn_node_make(&(tn_node_spec){TIN_OP_AXIS, TIN_INDEX, .n_args = 2, .args = (int64_t[]){number, count}});
}

static tn_node *loop_over(tn_node *counter, tin_dim count, tn_node *body) {
  static int64_t serial = TIN_MAX_AXES;
  bool is_counter = counter->op == TIN_OP_CONST || (counter->op == TIN_OP_VARIABLE && counter->n_args == 2);
  if (!is_counter || counter->lo != 0 || tn_dim_lo(count) < 0 || counter->hi < tn_dim_hi(count) - 1)
    return tn_fail(TIN_ERR_VALUE, "for: the counter must be a variable with no value that can count from 0 to below %s",
                   tn_shape_text(&count, 1).text);
  tn_node *axis = loop_axis(serial++, count);
  tn_map replacements = {0};
  bool ok = axis && (counter->op == TIN_OP_CONST || tn_map_set(&replacements, counter, axis)) &&
            tn_substitute(&body, 1, &replacements);
  tn_map_free(&replacements);
  return ok ? end_of(body, axis) : NULL;
}

tin_statement *tin_for(tin_dim counter, tin_dim count, tin_statement *body) {
  if (!body || !tn_check_dims("for", TIN_DIMS(counter, count))) return missing("for");
  tn_entry entry = tn_enter();
  tn_node *variable = tn_index(counter);
  return tn_leave_with(entry,
                       variable ? new_statement(loop_over(variable, count, body->node), body->placeholders) : NULL);
}

tin_custom *tin_custom_from_loops(const char *name, tin_statement *body) {
  if (!body) return missing("custom_from_loops");
  tn_entry entry = tn_enter();
  tn_custom_kernel *kernel = tn_custom_kernel_new("custom_from_loops", name);
  if (kernel) {
    kernel->statement = tn_ref(body->node);
    kernel->placeholders = tn_ref(body->placeholders);
  }
  return tn_leave_with(entry, kernel);
}

/* The body of a call. */

static bool check_placeholder(const char *name, const tn_node *parameter, const tn_arguments *arguments) {
  int64_t position = parameter->args[0];
  if (position >= arguments->count)
    return tn_fail(TIN_ERR_VALUE, "%s uses argument %lld, but was given %d", name, (long long)position,
                   arguments->count);
  const tn_node *argument = tn_peek(arguments->at[position]);
  if (!argument) return false;
  if (tn_strong_dtype(argument->dtype) == parameter->dtype && tn_max_elements(argument) == tn_max_elements(parameter))
    return true;
  return tn_fail(TIN_ERR_VALUE, "%s: argument %lld is %s of shape %s, but its placeholder has %lld elements of %s",
                 name, (long long)position, tin_dtype_name(argument->dtype),
                 tn_shape_text(argument->shape, argument->rank).text, (long long)tn_max_elements(parameter),
                 tin_dtype_name(parameter->dtype));
}

static bool check_placeholders(const tn_custom_kernel *kernel, const tn_arguments *arguments) {
  tn_nodes order = {0};
  bool ok = tn_toposort(&kernel->placeholders, 1, false, &order);
  for (int i = 0; ok && i < order.count; i++)
    ok = order.at[i]->op != TIN_OP_PARAM || check_placeholder(kernel->custom.name, order.at[i], arguments);
  tn_free(order.at);
  return ok;
}

typedef struct numbering {
  const char *name;
  tn_arguments *arguments;
  int n_axes, n_scalars;
  tn_map replacements;
} numbering;

static tn_node *numbered_axis(numbering *numbers, const tn_node *axis) {
  tn_node *count = tn_index(axis->args[1]);
  if (!count || !tn_substitute(&count, 1, &numbers->replacements)) return NULL;
  if (numbers->n_axes == TIN_MAX_AXES)
    return tn_fail(TIN_ERR_UNSUPPORTED, "%s: a kernel can have at most %d loops", numbers->name, TIN_MAX_AXES);
  if (tn_axes_in(count))
    return tn_fail(TIN_ERR_UNSUPPORTED, "%s: the count of a loop cannot depend on a counter", numbers->name);
  return loop_axis(numbers->n_axes++, tn_dim(count));
}

static tn_node *numbered_scalar(numbering *numbers, tn_node *variable) {
  if (variable->n_args == 2)
    return tn_fail(TIN_ERR_VALUE, "%s: %s has no value here; a counter has one only inside its loop", numbers->name,
                   tn_variable_name(variable));
  tin_tensor *value = tin_from_dim(tn_dim(variable));
  return value && TN_PUSH(numbers->arguments, value)
             ? tn_scalar_slot(TIN_INDEX, numbers->n_scalars++, variable->lo, variable->hi)
             : NULL;
}

tn_node *tn_loops_body(const tn_custom_kernel *kernel, tn_arguments *arguments) {
  numbering numbers = {kernel->custom.name, arguments};
  tn_node *statement = kernel->statement;
  tn_nodes order = {0};
  bool ok = check_placeholders(kernel, arguments) && tn_toposort(&statement, 1, false, &order);
  for (int i = 0; ok && i < order.count; i++) {
    tn_node *node = order.at[i];
    if (node->op != TIN_OP_AXIS && node->op != TIN_OP_VARIABLE) continue;
    tn_node *numbered = node->op == TIN_OP_AXIS ? numbered_axis(&numbers, node) : numbered_scalar(&numbers, node);
    ok = numbered && tn_map_set(&numbers.replacements, node, numbered);
  }
  ok = ok && tn_substitute(&statement, 1, &numbers.replacements);
  tn_free(order.at);
  tn_map_free(&numbers.replacements);
  return ok ? tn_sink(&statement, 1) : NULL;
}

bool tn_loops_mark_written(tn_node *body, bool *written) {
  tn_nodes order = {0};
  bool ok = tn_toposort(&body, 1, false, &order);
  for (int i = 0; ok && i < order.count; i++)
    if (order.at[i]->op == TIN_OP_STORE) written[order.at[i]->args[0]] = true;
  tn_free(order.at);
  return ok;
}
