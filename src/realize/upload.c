/* Tensors from the host's data and from foreign memory. */
#include "realize/capture.h"
#include "realize/realize.h"
#include "realize/sharing.h"
#include "runtime/device.h"
#include "tensor/build.h"

/* The BUFFER node for memory at `data`, still without buffers. */
static tn_node *describe_memory(const char *op, const void *data, const tin_dim *shape, int rank, tin_dtype dtype,
                                const char *device) {
  const tn_placement *placement = tn_check_storage(op, shape, rank, &dtype, device);
  tn_node *node = placement ? tn_version_blank(shape, rank, dtype, placement) : NULL;
  if (!node) return NULL;
  for (int64_t axis = 0, size; axis < rank; axis++)
    if (tin_dim_value(shape[axis], &size) != TIN_OK) return NULL;
  if (!data && tn_elements_in_use(node) > 0) return tn_fail(TIN_ERR_VALUE, "%s: the data is NULL", op);
  return tn_limit_backlog(op, tn_stored_bytes(node, dtype)) == TIN_OK ? node : NULL;
}

static tin_tensor *over_buffers(tn_node *node, tn_buffer *const *buffers) {
  tn_version_fill(tn_version_of(node), buffers, node->dtype);
  /* Each replay must start from these values again, so the recorded function gets a copy to write to or to return. */
  return tn_current_observer ? tn_tensor_new(node) : tn_tensor_over(node);
}

static tin_tensor *from_data(tn_node *node, const void *data) {
  if (!node) return NULL;
  if (node->placement->n_ranks) { /* nothing says that the ranks give the same data, so all get rank 0's */
    tn_node *own = tn_version_blank(node->shape, node->rank, node->dtype, tn_place(node->placement->devices, 1, -1));
    tin_scope scope = tin_scope_begin();
    return tin_scope_return(scope, tn_tensor_new(tn_placed(tn_node_of(from_data(own, data)), node->placement)));
  }
  size_t bytes = tn_stored_bytes(node, node->dtype);
  if (!tn_report_literal(data, bytes)) return NULL;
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
  const tn_device *device = tn_devices[node->placement->devices[0]];
  if (device->streams && tn_stored_bytes(node, node->dtype) > 0 && !device->streams->reaches(device->handle, data))
    return tn_fail(TIN_ERR_VALUE, "from_memory: %p is not memory of %s; for the host's, name the device CPU", data,
                   device->name);
  tin_tensor *x = tn_tensor_over(node);
  if (!x) return NULL;
  tn_buffer *buffer =
      tn_buffer_wrap(node->placement->devices[0], data, tn_stored_bytes(node, node->dtype), release, owner);
  if (!buffer) return NULL;
  tn_version_fill(tn_version_of(node), &buffer, node->dtype);
  if (!writable) tn_version_become(tn_version_of(node), TN_STATE_READ_ONLY);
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
