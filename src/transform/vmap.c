/* vmap: run the function on placeholders for one example, then give every node that depends on one a leading axis. */
#include "tensor/build.h"
#include "tensor/order.h"
#include "tinsmith/transforms.h"
#include "transform/callee.h"

typedef struct batching {
  tin_dim size;
  int64_t start;  /* versions before this serial cannot depend on a placeholder */
  tn_map batched; /* from a node that varies to its form with the leading axis; from any other seen so far to itself */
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
  if (placement && placement->axis >= 0 &&
      !(placement = tn_place(placement->devices, placement->n_devices, placement->axis + 1)))
    return NULL;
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

static tn_node *batch_call_result(batching *b, const tn_node *after) {
  tn_node *call = after->src[1];
  const tn_callee *callee = tn_callee_of(call);
  if (tn_is_kernel(callee))
    return tn_fail(TIN_ERR_UNSUPPORTED, "vmap: cannot batch the custom kernel %s", callee->runtime.call.name);
  tn_node *values = tn_instantiate(call, call->src + 1);
  tn_node *value = values ? values->src[tn_body_position(callee, (int)after->args[0])] : NULL;
  return batch_graph(b, value) ? with_axis(b, value) : NULL;
}

static tn_node *batch_node(batching *b, tn_node *node) {
  const tn_version *version = tn_version_of(node);
  if (version) {
    tn_node *batched = tn_version_pending(with_axis(b, version->expression));
    if (batched) tn_version_of(batched)->dense = version->dense;
    return batched;
  }
  switch (node->op) {
  case TIN_OP_STORE:
  case TIN_OP_CALL: return tn_sink(&node, 1); /* only a mark: the AFTER does the work */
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

/* A placeholder for one example of `x`. */
static tin_tensor *example_of(batching *b, tin_tensor *x, int64_t axis, int position) {
  if (!tn_check_axis("vmap", x, axis)) return NULL;
  if (x->rank == 0) return tn_fail(TIN_ERR_INDEX, "vmap: argument %d has shape (), so no axis to map over", position);
  int64_t order[TIN_MAX_RANK] = {tn_axis_of(x, axis)};
  for (int other = 0, next = 1; other < x->rank; other++)
    if (other != order[0]) order[next++] = other;
  tn_node *batch = tn_to_pool(tn_ref(tn_node_of(tin_permute(x, order, x->rank))));
  if (!batch) return NULL;
  if (b->size != TIN_NONE && b->size != batch->shape[0])
    return tn_fail(TIN_ERR_VALUE, "vmap: the mapped axes have different sizes, %s",
                   tn_shape_text(TIN_DIMS(b->size, batch->shape[0])).text);
  b->size = batch->shape[0];

  const tn_placement *placement = batch->placement;
  if (placement && !(placement = tn_place(placement->devices, placement->n_devices, TN_MAX(placement->axis - 1, -1))))
    return NULL;
  tn_node *example =
      tn_version_pending(tn_leaf(TIN_OP_PARAM, position, batch->shape + 1, x->rank - 1, x->dtype, placement));
  return example && tn_map_set(&b->batched, example, batch) ? tn_tensor_over(example) : NULL;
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

static tin_tuple *vmap(batching *b, tin_function function, void *context, tin_tensor *const *arguments,
                       const int64_t *axes, int count) {
  if (!function) return tn_fail(TIN_ERR_VALUE, "vmap: the function is NULL");
  if (!tn_check_tensors("vmap", arguments, count) || !tn_check_list("vmap", axes, count)) return NULL;
  tin_tensor **examples = TN_SCRATCH(tin_tensor *, count);
  for (int i = 0; examples && i < count; i++)
    if (!(examples[i] = axes[i] == TIN_NONE ? arguments[i] : example_of(b, arguments[i], axes[i], i))) return NULL;
  if (examples && b->size == TIN_NONE) return tn_fail(TIN_ERR_VALUE, "vmap: no argument has an axis to map over");

  const tin_tuple *results = examples ? tn_run_function("vmap", function, context, examples, count) : NULL;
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
  tn_map_free(&b.batched);
  return tn_leave_with(entry, tin_scope_return(scope, results));
}
