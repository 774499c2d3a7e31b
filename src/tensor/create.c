/* Tensors from nothing: numbers, host data, foreign memory, and tuples of tensors. */
#include "realize/capture.h"
#include "realize/sharing.h"
#include "tensor/build.h"
#include "tensor/storage.h"

tin_tensor *tin_const(tin_scalar value, tin_dtype dtype) {
  if (dtype == TIN_AUTO) dtype = tn_default_float();
  if (!tn_check_dtype("const", dtype)) return NULL;
  tn_entry entry = tn_enter();
  bool is_wide = dtype == TIN_WEAKINT && value.i != (int32_t)value.i;
  if (is_wide) dtype = TIN_INT64;
  tn_node *node =
      tn_version_pending(tin_dtype_is_float(dtype) ? tn_const_float(dtype, value.f) : tn_const_int(dtype, value.i));
  if (node) tn_version_of(node)->wide_number = is_wide;
  return tn_leave_with(entry, tn_tensor_over(node));
}

tin_tensor *tin_int(int64_t value) { return tin_const((tin_scalar){.i = value}, TIN_WEAKINT); }

tin_tensor *tin_float(double value) { return tin_const((tin_scalar){.f = value}, TIN_WEAKFLOAT); }

tin_tensor *tin_bool(bool value) { return tin_const((tin_scalar){.i = value}, TIN_BOOL); }

tin_tensor *tin_iota(tin_dim length, tin_dtype dtype) {
  if (dtype == TIN_AUTO) dtype = tn_default_int();
  if (!tn_check_shape("iota", &length, 1) || !tn_check_dtype("iota", dtype)) return NULL;
  tn_entry entry = tn_enter();
  return tn_leave_with(entry, tn_tensor_new(tn_iota_along(&length, 1, 0, dtype)));
}

/* Checks what every storage needs, and settles its dtype and its place. */
static const tn_placement *check_storage(const char *op, const tin_dim *shape, int rank, tin_dtype *dtype,
                                         const char *device) {
  *dtype = *dtype == TIN_AUTO ? tn_default_float() : tn_strong_dtype(*dtype);
  return tn_check_shape(op, shape, rank) && tn_check_dtype(op, *dtype) ? tn_placement_named(device) : NULL;
}

tin_tensor *tin_empty(const tin_dim *shape, int rank, tin_dtype dtype, const char *device) {
  tn_entry entry = tn_enter();
  const tn_placement *placement = check_storage("empty", shape, rank, &dtype, device);
  return tn_leave_with(entry, placement ? tn_tensor_new(tn_fresh_empty(shape, rank, dtype, placement)) : NULL);
}

tin_tensor *tin_full(const tin_dim *shape, int rank, tin_tensor *value, tin_dtype dtype, const char *device) {
  if (!tn_check_tensor("full", value)) return NULL;
  if (dtype == TIN_AUTO) dtype = value->dtype;
  if (!device) device = tin_device_of(value);
  tn_entry entry = tn_enter();
  const tn_placement *placement = check_storage("full", shape, rank, &dtype, device);
  tin_scope scope = tin_scope_begin();
  tin_tensor *filled = placement ? tin_expand(tn_stored_as("full", value, dtype), shape, rank) : NULL;
  tin_tensor *result = tn_tensor_new(tn_placed(tn_node_of(filled), placement));
  return tn_leave_with(entry, tin_scope_return(scope, result));
}

/* The BUFFER node for memory at `data`, still without buffers. */
static tn_node *describe_memory(const char *op, const void *data, const tin_dim *shape, int rank, tin_dtype dtype,
                                const char *device) {
  const tn_placement *placement = check_storage(op, shape, rank, &dtype, device);
  tn_node *node = placement ? tn_version_blank(shape, rank, dtype, placement) : NULL;
  if (!node) return NULL;
  if (node->n_edges > 0) return tn_fail(TIN_ERR_VALUE, "%s: shape %s is symbolic", op, tn_shape_text(shape, rank).text);
  if (!data && tn_max_elements(node) > 0) return tn_fail(TIN_ERR_VALUE, "%s: the data is NULL", op);
  return node;
}

static tin_tensor *over_buffers(tn_node *node, tn_buffer *const *buffers) {
  tn_version_fill(tn_version_of(node), buffers, node->dtype);
  /* Each replay must start from these values again, so the recorded function gets a copy to write to or to return. */
  return tn_capture_serial() ? tn_tensor_new(node) : tn_tensor_over(node);
}

static tin_tensor *from_data(tn_node *node, const void *data) {
  if (!node) return NULL;
  if (node->placement->n_ranks) { /* nothing says that the ranks give the same data, so all get rank 0's */
    tn_node *own = tn_version_blank(node->shape, node->rank, node->dtype, tn_place(node->placement->devices, 1, -1));
    tin_scope scope = tin_scope_begin();
    return tin_scope_return(scope, tn_tensor_new(tn_placed(tn_node_of(from_data(own, data)), node->placement)));
  }
  size_t bytes = tn_stored_bytes(node, node->dtype);
  tn_buffer *buffers[TN_MAX_DEVICES];
  for (int i = 0; i < node->placement->n_devices; i++) {
    buffers[i] = tn_to_pool(tn_buffer_new(node->placement->devices[i], bytes));
    if (!buffers[i] || (bytes > 0 && tn_buffer_upload(buffers[i], 0, data, bytes) != TIN_OK)) return NULL;
  }
  return over_buffers(node, buffers);
}

tin_tensor *tin_from_data(const void *data, const tin_dim *shape, int rank, tin_dtype dtype, const char *device) {
  tn_entry entry = tn_enter();
  return tn_leave_with(entry, from_data(describe_memory("from_data", data, shape, rank, dtype, device), data));
}

tin_tensor *tn_from_reader(tin_status (*read)(const void *context, void *to, size_t bytes), const void *context,
                           const tin_dim *shape, int rank, tin_dtype dtype) {
  tn_entry entry = tn_enter();
  tn_node *node = describe_memory("read", context, shape, rank, dtype, "CPU");
  tn_buffer *buffer =
      node ? tn_to_pool(tn_buffer_new(node->placement->devices[0], tn_stored_bytes(node, dtype))) : NULL;
  if (!buffer) return tn_leave_with(entry, NULL);
  int depth = tn_unlock();
  tin_status status = read(context, buffer->memory.base, buffer->bytes);
  tn_relock(depth);
  return tn_leave_with(entry, status == TIN_OK ? over_buffers(node, &buffer) : NULL);
}

/* The buffer comes last, since it calls `release` once it exists. */
static tin_tensor *from_memory(tn_node *node, void *data, bool writable, void (*release)(void *), void *owner) {
  if (!node) return NULL;
  if (tn_n_parts(node->placement) > 1)
    return tn_fail(TIN_ERR_VALUE, "from_memory: memory belongs to one device, not to a list");
  if ((uintptr_t)data % (uintptr_t)tin_dtype_size(node->dtype) != 0)
    return tn_fail(TIN_ERR_VALUE, "from_memory: %p is not aligned for %s", data, tin_dtype_name(node->dtype));
  tin_tensor *x = tn_tensor_over(node);
  if (!x) return NULL;
  tn_buffer *buffer =
      tn_buffer_wrap(node->placement->devices[0], data, tn_stored_bytes(node, node->dtype), release, owner);
  if (!buffer) return NULL;
  tn_version_fill(tn_version_of(node), &buffer, node->dtype);
  tn_version_of(node)->read_only = !writable;
  tn_note_sharing();
  tn_unref(buffer);
  return x;
}

tin_tensor *tin_from_memory(void *data, const tin_dim *shape, int rank, tin_dtype dtype, const char *device,
                            bool writable, void (*release)(void *owner), void *owner) {
  tn_entry entry = tn_enter();
  tn_node *node = describe_memory("from_memory", data, shape, rank, dtype, device);
  return tn_leave_with(entry, from_memory(node, data, writable, release, owner));
}

static void destroy_tuple(tn_object *object) {
  tin_tuple *tuple = (tin_tuple *)object;
  for (int i = 0; i < tuple->count; i++) tin_release(tuple->at[i]);
  tn_free(tuple);
}

static const tn_class tuple_class = {"tuple", destroy_tuple};

tin_tuple *tin_tuple_of(tin_tensor *const *tensors, int n_tensors) {
  if (!tn_check_nodes("tuple_of", tensors, n_tensors)) return NULL;
  tn_entry entry = tn_enter();
  tin_tuple *tuple = tn_object_new(&tuple_class, sizeof *tuple + (size_t)n_tensors * sizeof(tin_tensor *));
  for (int i = 0; tuple && i < n_tensors; i++) tuple->at[tuple->count++] = tin_retain(tensors[i]);
  return tn_leave_with(entry, tn_to_scope(tuple));
}

int tin_tuple_count(const tin_tuple *tuple) { return tuple ? tuple->count : 0; }

tin_tensor *tin_tuple_get(const tin_tuple *tuple, int position) {
  if (!tuple) {
    tn_failure("tuple_get");
    return NULL;
  }
  if (position < 0 || position >= tuple->count)
    return tn_fail(TIN_ERR_INDEX, "tuple_get: position %d is out of range for %d tensors", position, tuple->count);
  tn_entry entry = tn_enter();
  return tn_leave_with(entry, tn_tensor_same(tuple->at[position]));
}

tin_tuple *tn_run_function(const char *op, tin_function function, void *context, tin_tensor *const *arguments,
                           int n_arguments) {
  int depth = tn_unlock();
  tin_scope scope = tin_scope_begin();
  tin_tuple *results = function(context, arguments, n_arguments);
  if (!results && tin_error_kind() == TIN_OK) tin_fail(TIN_ERR_CALLBACK, "%s: the function returned NULL", op);
  if (results && !tn_check_tensors(op, results->at, results->count)) results = NULL;
  results = tin_scope_return(scope, results);
  tn_relock(depth);
  return results;
}

static _Thread_local int transform_depth;

bool tn_is_transforming(void) { return transform_depth > 0; }

tin_tuple *tn_run_transformed(const char *op, tin_function function, void *context, tin_tensor *const *arguments,
                              int n_arguments) {
  transform_depth++;
  tin_tuple *results = tn_run_function(op, function, context, arguments, n_arguments);
  transform_depth--;
  return results;
}
