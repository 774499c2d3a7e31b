/* The primitives that work across elements: reductions, scans, sorting, gather and scatter. */
#include "tensor/build.h"
#include "tensor/storage.h"

static bool check_combine(const char *name, const tin_tensor *x, tin_op combine) {
  if (tn_is_complex(x->dtype) && combine != TIN_OP_ADD) return tn_refuse_complex(name, x->dtype);
  if (combine == TIN_OP_ADD || combine == TIN_OP_MUL || combine == TIN_OP_MAX || combine == TIN_OP_MIN) return true;
  return tn_fail(TIN_ERR_VALUE, "%s: cannot combine elements with %s; use ADD, MUL, MAX or MIN", name,
                 tin_op_name(combine));
}

static tin_tensor *reduce_as(tin_tensor *x, tin_dtype dtype, tin_op combine, uint32_t mask, bool keep_dims) {
  tin_dim shape[TIN_MAX_RANK];
  int rank = 0;
  for (int axis = 0; axis < x->rank; axis++) {
    bool reduced = mask >> axis & 1;
    if (!reduced || keep_dims) shape[rank++] = reduced ? 1 : x->shape[axis];
  }
  tn_entry entry = tn_enter();
  tn_node *node = tn_reduced(tn_cast(tn_node_of(x), dtype), combine, mask);
  return tn_leave_with(entry, tn_tensor_new(tn_reshaped(node, shape, rank)));
}

tin_tensor *tn_reduce(tin_tensor *x, tin_op combine, uint32_t mask, bool keep_dims) {
  if (!tn_check_tensor("reduce", x) || !check_combine("reduce", x, combine)) return NULL;
  return reduce_as(x, tn_strong_dtype(x->dtype), combine, mask & ((1u << x->rank) - 1), keep_dims);
}

static tin_tensor *reduce(const char *name, tin_op combine, tin_tensor *x, const int64_t *axes, int n_axes,
                          bool keep_dims) {
  uint32_t mask;
  if (!tn_axes_mask(name, x, axes, n_axes, &mask) || !check_combine(name, x, combine)) return NULL;
  if (tn_is_inexact(x->dtype) || combine == TIN_OP_MAX || combine == TIN_OP_MIN)
    return reduce_as(x, tn_strong_dtype(x->dtype), combine, mask, keep_dims);
  tin_scope scope = tin_scope_begin();
  tin_tensor *total = tn_integer_total(name, x, combine, mask, false);
  /* The reduced axes have one element each by now, so this only drops them. */
  return tin_scope_return(scope, total && !keep_dims ? reduce_as(total, total->dtype, combine, mask, false) : total);
}

tin_tensor *tin_sum(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims) {
  return reduce("sum", TIN_OP_ADD, x, axes, n_axes, keep_dims);
}

tin_tensor *tin_prod(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims) {
  return reduce("prod", TIN_OP_MUL, x, axes, n_axes, keep_dims);
}

tin_tensor *tin_max(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims) {
  return reduce("max", TIN_OP_MAX, x, axes, n_axes, keep_dims);
}

tin_tensor *tin_min(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims) {
  return reduce("min", TIN_OP_MIN, x, axes, n_axes, keep_dims);
}

/* The node of `x`, with one axis if it has none. */
static tn_node *with_an_axis(tin_tensor *x) {
  return x->rank > 0 ? tn_node_of(x) : tn_reshaped(tn_node_of(x), TIN_DIMS(1));
}

static tin_tensor *tensor_shaped_like(const tin_tensor *like, tn_node *node) {
  return tn_tensor_new(tn_reshaped(node, like->shape, like->rank));
}

static tin_tensor *along_axis(tin_op op, tin_tensor *x, int axis, int64_t how) {
  tn_entry entry = tn_enter();
  tn_node *node = tn_cast(with_an_axis(x), tn_strong_dtype(x->dtype));
  return tn_leave_with(entry, tensor_shaped_like(x, tn_apply(op, node, TIN_INTS(tn_axis_of(x, axis), how))));
}

tin_tensor *tin_scan(tin_tensor *x, int axis, tin_op combine) {
  if (!tn_check_axis("scan", x, axis) || !check_combine("scan", x, combine)) return NULL;
  return along_axis(TIN_OP_SCAN, x, axis, combine);
}

tin_tensor *tin_argsort(tin_tensor *x, int axis, bool descending) {
  if (!tn_check_axis("argsort", x, axis)) return NULL;
  if (tn_is_complex(x->dtype)) return tn_refuse_complex("argsort", x->dtype);
  if (x->rank > 0 && tin_dim_hi(tin_size(x, axis)) > INT32_MAX)
    return tn_fail(TIN_ERR_UNSUPPORTED, "argsort: axis %d of shape %s is too long for int32 positions", axis,
                   tn_shape_of(x).text);
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, tn_widen_positions(along_axis(TIN_OP_ARGSORT, x, axis, descending)));
}

static bool check_index(const char *name, tin_tensor *x, int axis, tin_tensor *index, bool may_be_smaller) {
  if (!tn_check_axis(name, x, axis) || !tn_check_tensor(name, index) || !tn_check_devices(name, TIN_TENSORS(x, index)))
    return false;
  if (!tin_dtype_is_int(index->dtype))
    return tn_fail(TIN_ERR_TYPE, "%s: the index must hold integers, not %s", name, tin_dtype_name(index->dtype));
  bool fits = index->rank == x->rank;
  for (int other = 0; fits && other < x->rank; other++) {
    if (other == tn_axis_of(x, axis) || index->shape[other] == x->shape[other]) continue;
    fits = may_be_smaller && tn_require_at_most(name, index->shape[other], x->shape[other]);
  }
  return fits || tn_fail(TIN_ERR_VALUE, "%s: an index of shape %s does not fit shape %s off axis %d", name,
                         tn_shape_of(index).text, tn_shape_of(x).text, axis);
}

static tin_dim length_of(const tin_tensor *x, int axis) { return x->rank > 0 ? x->shape[tn_axis_of(x, axis)] : 1; }

static tin_tensor *gather(tin_tensor *x, int axis, tin_tensor *index, bool is_checked) {
  if (!check_index("gather", x, axis, index, true)) return NULL;
  axis = tn_axis_of(x, axis);
  tn_entry entry = tn_enter();
  tn_node *source = with_an_axis(x);
  for (int other = 0; other < x->rank; other++)
    if (other != axis) source = tn_narrowed(source, other, 0, index->shape[other]);
  tn_node *src[] = {source, with_an_axis(index)};
  tn_node_spec spec = {TIN_OP_GATHER, .n_src = 2, .src = src, .args = (int64_t[]){axis, 1}};
  spec.n_args = 1 + (is_checked && tin_dtype_is_float(x->dtype));
  return tn_leave_with(entry, tensor_shaped_like(index, tn_node_make(&spec)));
}

tin_tensor *tn_gather_checked(tin_tensor *x, int axis, tin_tensor *index) { return gather(x, axis, index, true); }

tin_tensor *tin_gather_ex(tin_tensor *x, int axis, tin_tensor *index, tin_out_of_range out_of_range) {
  if (!check_index("gather", x, axis, index, true)) return NULL;
  tin_scope scope = tin_scope_begin();
  index = tn_positions_in("gather", index, length_of(x, axis), out_of_range);
  return tin_scope_return(scope, gather(x, axis, index, out_of_range == TIN_OUT_OF_RANGE_RAISE));
}

tin_tensor *tin_gather(tin_tensor *x, int axis, tin_tensor *index) {
  return tin_gather_ex(x, axis, index, TIN_OUT_OF_RANGE_RAISE);
}

tin_tensor *tn_scatter(tin_tensor *x, int axis, tin_tensor *index, tin_tensor *values, tin_op combine) {
  if (!check_index("scatter", x, axis, index, false) ||
      (combine != TIN_OP_NONE && !check_combine("scatter", x, combine)))
    return NULL;
  tin_dtype dtype = tn_strong_dtype(x->dtype);
  values = tin_expand(tn_stored_as("scatter", values, dtype), index->shape, index->rank);
  if (!values || !tn_check_devices("scatter", TIN_TENSORS(x, index, values))) return NULL;
  tn_entry entry = tn_enter();
  tn_node *base = tn_cast(with_an_axis(x), dtype);
  tn_node *node = tn_scattered(base, with_an_axis(index), with_an_axis(values), tn_axis_of(x, axis), combine);
  return tn_leave_with(entry, tensor_shaped_like(x, node));
}

tin_tensor *tin_scatter_with(tin_tensor *x, int axis, tin_tensor *index, tin_tensor *values, tin_op combine) {
  if (!check_index("scatter", x, axis, index, false)) return NULL;
  tin_scope scope = tin_scope_begin();
  index = tin_require_positions(index, length_of(x, axis), false, "scatter");
  return tin_scope_return(scope, tn_scatter(x, axis, index, values, combine));
}
