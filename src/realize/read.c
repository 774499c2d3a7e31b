/* Bringing values to the host, and exposing memory to other libraries. */
#include "ir/evaluate.h"
#include "realize/capture.h"
#include "realize/realize.h"
#include "realize/sharing.h"
#include "tensor/build.h"

/* Reading a view also computes its whole storage, for the next read, unless that is this much larger and not small. */
enum { MAX_STORAGE_TO_VIEW = 64, SMALL_STORAGE_ELEMENTS = 1 << 18 };

static bool is_row_major(const tn_node *view, const int64_t *strides) {
  int64_t stride = 1;
  for (int axis = view->rank - 1; axis >= 0; axis--) {
    if (view->shape[axis] != 1 && strides[axis] != stride) return false;
    stride *= view->shape[axis];
  }
  return true;
}

/* Whether the elements of `view` lie row-major in its base, from `*offset`. */
static bool lies_in_order(tn_node *view, int64_t *offset) {
  int64_t strides[TIN_MAX_RANK];
  *offset = 0;
  if (tn_has_symbolic_size(view)) return tn_view_is_whole(view);
  return tn_view_strides(view, strides, offset) && is_row_major(view, strides);
}

static bool is_split(const tn_node *node) { return node->placement && node->placement->axis >= 0; }

static bool worth_storing(const tn_node *base, const tn_node *view) {
  if (tn_is_constant(tn_version_of(base))) return false;
  int64_t elements = tn_max_elements(base);
  return elements <= SMALL_STORAGE_ELEMENTS || elements / MAX_STORAGE_TO_VIEW <= tn_max_elements(view);
}

/* Computes `view` into a version of its own, on one device, along with `base` if that is not NULL. */
static tn_node *compute_copy(const char *op, tn_node *view, tn_node *base) {
  const tn_placement *first = view->placement ? tn_place(view->placement->devices, 1, -1) : NULL;
  if (view->placement && !first) return NULL;
  tn_node *nodes[] = {tn_version_pending(tn_placed(view, first)), base};
  return nodes[0] && tn_materialize_for_read(op, nodes, base ? 2 : 1) == TIN_OK ? nodes[0] : NULL;
}

/* The view of `x`, with a reference in the pool, if its values can be read now. */
static tn_node *readable_view(const char *op, tin_tensor *x) {
  if (!tn_check_tensor(op, x) || tn_report_read(op) != TIN_OK) return NULL;
  for (int64_t axis = 0, size; axis < x->rank; axis++)
    if (tin_dim_value(x->shape[axis], &size) != TIN_OK) return NULL;
  return tn_to_pool(tn_ref(tn_node_of(x)));
}

/* A computed version in which the elements of `view` lie row-major from `*offset`. */
static const tn_version *compute_dense(const char *op, tn_node *view, int64_t *offset) {
  tn_node *base = tn_view_base(view);
  const tn_version *version = tn_version_of(base);
  bool computed = tn_is_computed(version), stores_base = computed || worth_storing(base, view);
  if (stores_base && !is_split(base) && (!computed || version->stored == tn_strong_dtype(base->dtype)) &&
      lies_in_order(view, offset))
    return tn_materialize_for_read(op, &base, 1) == TIN_OK ? version : NULL;

  *offset = 0;
  tn_node *copy = compute_copy(op, view, stores_base ? base : NULL);
  return copy ? tn_version_of(copy) : NULL;
}

static tin_status read_values(const char *op, tin_tensor *x, void *data, size_t bytes) {
  tn_node *view = readable_view(op, x);
  if (!view) return tn_failure(op);
  tin_dtype dtype = tn_strong_dtype(view->dtype);
  int64_t elements = tn_elements_in_use(view), offset;
  size_t size = (size_t)tin_dtype_size(dtype);
  if (bytes / size != (size_t)elements || bytes % size != 0)
    return tin_fail(TIN_ERR_VALUE, "%s: shape %s in %s does not take %zu bytes", op, tn_shape_of(x).text,
                    tin_dtype_name(dtype), bytes);
  if (elements == 0) return TIN_OK;
  if (!data) return tin_fail(TIN_ERR_VALUE, "%s: the place for the values is NULL", op);

  const tn_version *version = tn_version_of(tn_view_base(view));
  if (tn_is_constant(version)) {
    tin_scalar value = tn_evaluate_cast(dtype, view->dtype, version->value);
    for (int64_t i = 0; i < elements; i++) tn_scalar_store(dtype, data, i, value);
    return TIN_OK;
  }
  version = compute_dense(op, view, &offset);
  tn_buffer *buffer = version ? tn_to_pool(tn_ref(version->buffers[0])) : NULL;
  return buffer ? tn_buffer_download(buffer, (size_t)offset * size, data, bytes) : tn_failure(op);
}

tin_status tin_read(tin_tensor *x, void *data, size_t bytes) {
  tn_entry entry = tn_enter();
  return tn_leave_status(entry, read_values("read", x, data, bytes));
}

static tin_status read_item(tin_tensor *x, tin_dtype wanted, void *value) {
  if (!x || !value) return tn_failure("item");
  if (tin_numel(x) != 1) return tin_fail(TIN_ERR_VALUE, "item: shape %s is not one element", tn_shape_of(x).text);
  tin_dtype dtype = tn_strong_dtype(x->dtype);
  if (tn_is_complex(dtype)) return tin_fail(TIN_ERR_TYPE, "item: %s is not one real number", tin_dtype_name(dtype));
  uint64_t bits = 0;
  tn_entry entry = tn_enter();
  TN_TRY(tn_leave_status(entry, read_values("item", x, &bits, (size_t)tin_dtype_size(dtype))));
  tn_scalar_store(wanted, value, 0, tn_evaluate_cast(wanted, dtype, tn_scalar_from_bits(dtype, bits)));
  return TIN_OK;
}

tin_status tin_item_float(tin_tensor *x, double *value) { return read_item(x, TIN_FLOAT64, value); }

tin_status tin_item_int(tin_tensor *x, int64_t *value) { return read_item(x, TIN_INT64, value); }

static tin_status expose(tin_tensor *x, tin_layout *layout) {
  tn_node *view = readable_view("expose", x);
  if (!view || !layout) return tn_failure("expose");
  tn_node *base = tn_view_base(view);
  bool in_place = base->placement && tn_n_parts(base->placement) == 1 && !tn_is_weak(base->dtype) &&
                  tn_view_strides(view, layout->strides, &layout->offset);
  layout->copied = !in_place;
  if (in_place) {
    TN_TRY(tn_materialize_for_read("expose", &base, 1));
  } else {
    if (!(base = compute_copy("expose", view, NULL))) return tn_failure("expose");
    layout->offset = 0;
    for (int64_t axis = base->rank - 1, stride = 1, size; axis >= 0; axis--, stride *= TN_MAX(size, 1)) {
      layout->strides[axis] = stride;
      TN_TRY(tin_dim_value(base->shape[axis], &size));
    }
  }
  const tn_version *version = tn_version_of(base);
  const tn_buffer *buffer = version->buffers[0];
  if (!(layout->keeper = tn_lend("expose", base))) return tn_failure("expose");
  layout->base = buffer->memory.base;
  layout->offset += (int64_t)buffer->memory.offset / tin_dtype_size(version->stored);
  layout->writable = !tn_is_read_only(version);
  TN_TRY(tn_device_synchronize(buffer->device));
  return tn_buffer_verify(buffer);
}

tin_status tin_expose(tin_tensor *x, tin_layout *layout) {
  tn_entry entry = tn_enter();
  return tn_leave_status(entry, expose(x, layout));
}

int64_t tin_dense_offset(tin_tensor *x) {
  int64_t strides[TIN_MAX_RANK], offset;
  tn_entry entry = tn_enter();
  tn_node *view = tn_peek(x);
  bool is_dense = view && tn_view_strides(view, strides, &offset) && is_row_major(view, strides);
  tn_leave(entry);
  return is_dense ? offset : -1;
}
