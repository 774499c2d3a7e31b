/* The movement primitives: each checks its arguments and adds one op to a view. */
#include "tensor/build.h"
#include "tensor/equal_sizes.h"
#include "tensor/observer.h"

static tin_tensor *view_of(tin_tensor *x, bool changes, tin_op op, const int64_t *args, int n_args) {
  tn_entry entry = tn_enter();
  return tn_leave_with(entry,
                       changes ? tn_tensor_view(x, tn_apply(op, tn_node_of(x), args, n_args)) : tn_tensor_same(x));
}

static bool differs_from_shape(const tin_tensor *x, const tin_dim *shape, int rank) {
  bool differs = rank != x->rank;
  for (int axis = 0; !differs && axis < rank; axis++) differs = shape[axis] != x->shape[axis];
  return differs;
}

static tin_dim product(const tin_dim *sizes, int count) {
  tin_dim elements = 1;
  for (int i = 0; i < count; i++) elements = tin_dim_mul(elements, sizes[i]);
  return elements;
}

/* Divides `elements` by the product of `sizes`, where one of those may be a symbolic size of `x`. */
static tin_dim inferred_size(const tin_tensor *x, const tin_dim *sizes, int rank) {
  tin_dim have[TIN_MAX_RANK], divisor = 1;
  for (int axis = 0; axis < x->rank; axis++) have[axis] = x->shape[axis];
  for (int i = 0; i < rank; i++) {
    int axis = 0;
    while (axis < x->rank && !(have[axis] == sizes[i] && tn_dim_is_symbolic(sizes[i]))) axis++;
    if (axis < x->rank)
      have[axis] = 1;
    else
      divisor = tin_dim_mul(divisor, sizes[i]);
  }
  tin_dim elements = product(have, x->rank);
  if (divisor == 0) return -1;
  return tn_dim_is_symbolic(elements) || tn_dim_is_symbolic(divisor) ? tin_dim_floordiv(elements, divisor)
                                                                     : elements / divisor;
}

/* For a count of `elements` that is assumed to be that of `x`. */
static tin_tensor *reshape_equal(tin_tensor *x, const tin_dim *shape, int rank, tin_dim elements) {
  return tin_reshape(tin_shrink(tin_reshape(x, TIN_DIMS(tin_numel(x))), TIN_DIMS(0, elements)), shape, rank);
}

tin_tensor *tin_reshape(tin_tensor *x, const tin_dim *shape, int rank) {
  if (!tn_check_tensor("reshape", x) || !tn_check_list("reshape", shape, rank)) return NULL;
  tin_dim sizes[TIN_MAX_RANK];
  int unknown = -1;
  for (int axis = 0; axis < TN_MIN(rank, TIN_MAX_RANK); axis++) {
    if (shape[axis] == -1 && unknown >= 0)
      return tn_fail(TIN_ERR_VALUE, "reshape: only one size can be -1 in %s", tn_shape_text(shape, rank).text);
    if (shape[axis] == -1) unknown = axis;
    sizes[axis] = shape[axis] == -1 ? 1 : shape[axis];
    if (shape[axis] == TIN_NONE && axis < x->rank) sizes[axis] = x->shape[axis];
  }
  if (!tn_check_shape("reshape", sizes, rank)) return NULL;
  if (unknown >= 0) sizes[unknown] = inferred_size(x, sizes, rank);

  tin_dim elements = product(sizes, rank), had = tin_numel(x);
  if (elements == TIN_DIM_INVALID || had == TIN_DIM_INVALID) return NULL;
  if (elements != had && tn_is_assumed_equal(elements, had)) return reshape_equal(x, sizes, rank, elements);
  if (elements != had || (unknown >= 0 && sizes[unknown] == -1))
    return tn_fail(TIN_ERR_VALUE, "reshape: cannot reshape %s to %s", tn_shape_of(x).text,
                   tn_shape_text(shape, rank).text);
  return view_of(x, differs_from_shape(x, sizes, rank), TIN_OP_RESHAPE, sizes, rank);
}

tin_tensor *tin_expand(tin_tensor *x, const tin_dim *shape, int rank) {
  if (!tn_check_tensor("expand", x) || !tn_check_dims("expand", shape, rank)) return NULL;
  tin_dim sizes[TIN_MAX_RANK];
  bool fits = rank >= x->rank;
  for (int axis = 0, from = x->rank - rank; axis < TN_MIN(rank, TIN_MAX_RANK); axis++, from++) {
    tin_dim had = from < 0 ? 1 : x->shape[from];
    sizes[axis] = shape[axis] == -1 || shape[axis] == TIN_NONE ? had : shape[axis];
    fits = fits && (had == 1 || had == sizes[axis] || tn_is_assumed_equal(had, sizes[axis]));
  }
  if (!fits)
    return tn_fail(TIN_ERR_VALUE, "expand: cannot broadcast %s to %s", tn_shape_of(x).text,
                   tn_shape_text(shape, rank).text);
  if (!tn_check_shape("expand", sizes, rank) || !(x = tn_with_equal_sizes(x, sizes, rank))) return NULL;
  return view_of(x, differs_from_shape(x, sizes, rank), TIN_OP_EXPAND, sizes, rank);
}

tin_tensor *tin_permute(tin_tensor *x, const int64_t *order, int n_order) {
  uint32_t mask;
  if (!tn_check_list("permute", order, n_order) || !tn_axes_mask("permute", x, order, n_order, &mask)) return NULL;
  if (n_order != x->rank)
    return tn_fail(TIN_ERR_VALUE, "permute: the order %s does not list every axis of shape %s",
                   tn_shape_text(order, n_order).text, tn_shape_of(x).text);
  int64_t axes[TIN_MAX_RANK];
  bool changes = false;
  for (int axis = 0; axis < x->rank; axis++) {
    axes[axis] = tn_axis_of(x, order[axis]);
    changes = changes || axes[axis] != axis;
  }
  return view_of(x, changes, TIN_OP_PERMUTE, axes, x->rank);
}

tin_tensor *tin_flip(tin_tensor *x, const int64_t *axes, int n_axes) {
  uint32_t mask;
  return tn_axes_mask("flip", x, axes, n_axes, &mask) ? view_of(x, mask != 0, TIN_OP_FLIP, TIN_INTS(mask)) : NULL;
}

static bool check_pairs(const char *op, const tin_tensor *x, const tin_dim *pairs, int count) {
  if (!tn_check_tensor(op, x) || !tn_check_dims(op, pairs, count)) return false;
  if (count == 2 * x->rank) return true;
  return tn_fail(TIN_ERR_VALUE, "%s: shape %s needs %d numbers, two for each axis, but has %d", op, tn_shape_of(x).text,
                 2 * x->rank, count);
}

static bool check_range(const char *op, const tin_tensor *x, int axis, tin_dim start, tin_dim end) {
  tin_dim size = x->shape[axis];
  if (tn_require_at_most(op, 0, start) && tn_require_at_most(op, start, end) && tn_require_at_most(op, end, size))
    return true;
  if (tin_error_kind() != TIN_ERR_VALUE) return false;
  return tn_fail(TIN_ERR_VALUE, "%s: the range %s is outside axis %d of shape %s", op,
                 tn_shape_text(TIN_DIMS(start, end)).text, axis, tn_shape_of(x).text);
}

/* With its axis, an offset is not taken for a number of the same value. */
static bool report_offset(int axis, tin_dim start) {
  const int64_t offset[] = {axis, start};
  return tn_dim_is_symbolic(start) || tn_report_literal(offset, sizeof offset);
}

tin_tensor *tin_shrink(tin_tensor *x, const tin_dim *bounds, int n_bounds) {
  if (!check_pairs("shrink", x, bounds, n_bounds)) return NULL;
  int64_t args[2 * TIN_MAX_RANK];
  bool changes = false;
  for (int axis = 0; axis < x->rank; axis++) {
    tin_dim start = bounds[2 * axis] == TIN_NONE ? 0 : bounds[2 * axis];
    tin_dim end = bounds[2 * axis + 1] == TIN_NONE ? x->shape[axis] : bounds[2 * axis + 1];
    if (!check_range("shrink", x, axis, start, end) || !report_offset(axis, start)) return NULL;
    args[2 * axis] = start;
    args[2 * axis + 1] = tin_dim_sub(end, start);
    changes = changes || start != 0 || end != x->shape[axis];
  }
  return view_of(x, changes, TIN_OP_SHRINK, args, n_bounds);
}

/* Unlike a reduction, these need a real axis. */
static bool check_real_axis(const char *op, const tin_tensor *x, int axis) {
  if (!tn_check_axis(op, x, axis)) return false;
  return x->rank > 0 || tn_fail(TIN_ERR_INDEX, "%s: a tensor of shape () has no axis %d", op, axis);
}

tin_tensor *tin_narrow(tin_tensor *x, int axis, tin_dim start, tin_dim size) {
  if (!check_real_axis("narrow", x, axis) || !tn_check_dims("narrow", TIN_DIMS(start, size))) return NULL;
  axis = tn_axis_of(x, axis);
  tin_dim end = tin_dim_add(start, size);
  if (end == TIN_DIM_INVALID || !check_range("narrow", x, axis, start, end)) return NULL;
  if (!report_offset(axis, start)) return NULL;
  tn_entry entry = tn_enter();
  return tn_leave_with(entry, tn_tensor_view(x, tn_narrowed(tn_node_of(x), axis, start, size)));
}

tin_tensor *tin_zero_pad(tin_tensor *x, const tin_dim *widths, int n_widths) {
  if (!check_pairs("pad", x, widths, n_widths)) return NULL;
  bool changes = false;
  for (int i = 0; i < n_widths; i++) {
    if (!tn_dim_is_symbolic(widths[i]) && widths[i] < 0)
      return tn_fail(TIN_ERR_VALUE, "pad: the widths %s are negative", tn_shape_text(widths, n_widths).text);
    if (!tn_require_at_most("pad", 0, widths[i])) return NULL;
    changes = changes || widths[i] != 0;
  }
  tn_entry entry = tn_enter();
  tn_node *node = tn_node_of(x);
  return tn_leave_with(entry, tn_tensor_new(changes ? tn_apply(TIN_OP_PAD, node, widths, n_widths) : node));
}

/* How many windows fit `length`; TIN_DIM_INVALID, with a failure, if none does. */
static tin_dim count_windows(const char *op, tin_dim length, tin_dim size, int64_t step, int64_t dilation) {
  if (!tn_check_dims(op, TIN_DIMS(length, size))) return TIN_DIM_INVALID;
  if (step < 1 || dilation < 1 || tin_dim_lo(size) < 0) {
    tin_fail(TIN_ERR_VALUE, "%s: size, step and dilation are %s, but must be positive", op,
             tn_shape_text(TIN_DIMS(size, step, dilation)).text);
    return TIN_DIM_INVALID;
  }
  tin_dim span = tin_dim_add(tin_dim_mul(tin_dim_sub(size, 1), dilation), 1);
  if (span == TIN_DIM_INVALID) return span;
  if (tn_require_at_most(op, span, length)) return tin_dim_add(tin_dim_floordiv(tin_dim_sub(length, span), step), 1);
  if (tin_error_kind() == TIN_ERR_VALUE)
    tin_fail(TIN_ERR_VALUE, "%s: a window is longer than its axis: their lengths are %s", op,
             tn_shape_text(TIN_DIMS(span, length)).text);
  return TIN_DIM_INVALID;
}

tin_tensor *tin_window(tin_tensor *x, int axis, tin_dim size, int64_t step, int64_t dilation) {
  if (!check_real_axis("window", x, axis)) return NULL;
  axis = tn_axis_of(x, axis);
  if (count_windows("window", x->shape[axis], size, step, dilation) == TIN_DIM_INVALID) return NULL;
  return view_of(x, true, TIN_OP_WINDOW, TIN_INTS(axis, size, step, dilation));
}

tin_tensor *tin_fold(tin_tensor *x, int axis, tin_dim length, int64_t step, int64_t dilation) {
  if (!tn_check_tensor("fold", x)) return NULL;
  int rank = x->rank - 1;
  if (axis < -rank || axis >= rank)
    return tn_fail(TIN_ERR_INDEX, "fold: axis %d is out of range for windows of shape %s", axis, tn_shape_of(x).text);
  if (axis < 0) axis += rank;
  tin_dim windows = count_windows("fold", length, x->shape[rank], step, dilation);
  if (windows == TIN_DIM_INVALID) return NULL;
  if (windows != x->shape[axis])
    return tn_fail(TIN_ERR_VALUE, "fold: axis %d of shape %s is not the number of windows, %s", axis,
                   tn_shape_of(x).text, tn_shape_text(&windows, 1).text);
  tn_entry entry = tn_enter();
  tn_node *node = tn_apply(TIN_OP_FOLD, tn_node_of(x), TIN_INTS(axis, length, step, dilation));
  return tn_leave_with(entry, tn_tensor_new(node));
}

tin_tensor *tin_as_strided(tin_tensor *x, const tin_dim *shape, int rank, const int64_t *strides, int n_strides,
                           tin_dim offset) {
  const char *op = "as_strided";
  if (!tn_check_tensor(op, x) || !tn_check_shape(op, shape, rank) || !tn_check_list(op, strides, n_strides) ||
      !tn_check_dims(op, &offset, 1))
    return NULL;
  if (n_strides != rank)
    return tn_fail(TIN_ERR_VALUE, "%s: shape %s has %d strides", op, tn_shape_text(shape, rank).text, n_strides);

  int64_t args[1 + 2 * TIN_MAX_RANK] = {offset};
  tin_dim first = offset, last = offset, elements = tin_numel(x);
  bool empty = false;
  for (int axis = 0; axis < rank; axis++) {
    if (tn_dim_is_symbolic(strides[axis])) return tn_fail(TIN_ERR_VALUE, "%s: stride %d is not a number", op, axis);
    tin_dim *end = strides[axis] < 0 ? &first : &last;
    *end = tin_dim_add(*end, tin_dim_mul(tin_dim_sub(shape[axis], 1), strides[axis]));
    args[1 + 2 * axis] = shape[axis];
    args[2 + 2 * axis] = strides[axis];
    empty = empty || shape[axis] == 0;
  }
  if (!empty && !(tn_require_at_most(op, 0, first) && tn_require_at_most(op, tin_dim_add(last, 1), elements))) {
    if (tin_error_kind() != TIN_ERR_VALUE) return NULL;
    return tn_fail(TIN_ERR_VALUE, "%s: shape %s with strides %s spans elements %s, outside shape %s", op,
                   tn_shape_text(shape, rank).text, tn_shape_text(strides, rank).text,
                   tn_shape_text(TIN_DIMS(first, last)).text, tn_shape_of(x).text);
  }
  tn_entry entry = tn_enter();
  tn_node *flat = tn_reshaped(tn_node_of(x), &elements, 1);
  return tn_leave_with(entry, tn_tensor_view(x, tn_apply(TIN_OP_STRIDED, flat, args, 1 + 2 * rank)));
}
