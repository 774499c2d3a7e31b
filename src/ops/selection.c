/* Scatters, masks and sorting. */
#include "ops/ops.h"

tin_tensor *tin_one_hot(tin_tensor *x, tin_dim n_classes) {
  return tin_one_hot_ex(x, n_classes, TIN_OUT_OF_RANGE_RAISE);
}

tin_tensor *tin_one_hot_ex(tin_tensor *x, tin_dim n_classes, tin_out_of_range out_of_range) {
  if (!tn_check_integers("one_hot", "the input", x)) return NULL;
  if (tin_dim_lo(n_classes) < 0)
    return tn_fail(TIN_ERR_VALUE, "one_hot: the number of classes is %lld", (long long)tin_dim_lo(n_classes));
  tin_scope scope = tin_scope_begin();
  x = tn_positions_in("one_hot", x, n_classes, out_of_range);
  tin_tensor *hot = tin_eq(tin_unsqueeze(x, -1), tn_positions(n_classes, 0));
  return tin_scope_return(scope, tin_where(hot, tin_int(1), tin_int(0)));
}

static bool is_number(const tin_tensor *x) {
  tin_scalar constant;
  return tin_rank(x) == 0 && (tin_dtype_of(x) != tn_strong_dtype(tin_dtype_of(x)) || tn_constant_of(x, &constant));
}

static bool check_scatter(const char *op, tin_tensor *x, int axis, tin_tensor *index, tin_tensor *values) {
  if (!tn_check_axis(op, x, axis) || !tn_check_integers(op, "the index", index) || !tn_check_tensor(op, values))
    return false;
  bool fits = tin_rank(index) == tin_rank(x) && (is_number(values) || tin_rank(values) == tin_rank(x));
  for (int i = 0; fits && i < tin_rank(x); i++) {
    int64_t size = tin_dim_lo(tin_size(index, i));
    fits = (i == tn_axis_of(x, axis) || size <= tin_dim_hi(tin_size(x, i))) &&
           (is_number(values) || size <= tin_dim_hi(tin_size(values, i)));
  }
  if (!fits)
    return tn_fail(TIN_ERR_VALUE, "%s: an index of shape %s does not fit a target of %s and values of %s", op,
                   tn_shape_of(index).text, tn_shape_of(x).text, tn_shape_of(values).text);
  if (is_number(values) || tn_strong_dtype(tin_dtype_of(values)) == tn_strong_dtype(tin_dtype_of(x))) return true;
  return tn_fail(TIN_ERR_TYPE, "%s: cannot put %s into %s; cast it first", op, tin_dtype_name(tin_dtype_of(values)),
                 tin_dtype_name(tin_dtype_of(x)));
}

/* The SCATTER primitive for checked operands. Where `index` is smaller than `x`, it is padded to point nowhere. */
static tin_tensor *scatter(tin_tensor *x, int axis, tin_tensor *index, tin_tensor *values, tin_op combine) {
  if (!x || !index || !values) return NULL;
  if (tin_rank(x) == 0)
    return tin_squeeze(scatter(tin_unsqueeze(x, 0), 0, tin_unsqueeze(index, 0), values, combine), 0);
  tn_dims shape = tn_dims_of(x);
  shape.at[tn_axis_of(x, axis)] = tin_size(index, axis);
  if (tin_rank(values) > 0)
    values = tin_pad_to(tin_shrink_to(values, tin_shape(index), tin_rank(index)), TN_DIMS(shape), NULL);
  if (tin_numel(index) != tn_dims_product(TN_DIMS(shape))) {
    tin_tensor *nowhere = tin_int(-1);
    index = nowhere ? tin_pad_to(tin_cast(index, TIN_INT64), TN_DIMS(shape), nowhere) : NULL;
  }
  tin_dtype dtype = tn_strong_dtype(tin_dtype_of(x));
  return tn_scatter(tin_cast(x, dtype), axis, tin_reshape(index, TN_DIMS(shape)), values, combine);
}

static tin_dim length_of(const tin_tensor *x, int axis) { return tin_rank(x) > 0 ? tin_size(x, axis) : 1; }

tin_tensor *tin_scatter(tin_tensor *x, int axis, tin_tensor *index, tin_tensor *values) {
  return tin_scatter_ex(x, axis, index, values, TIN_OUT_OF_RANGE_RAISE);
}

tin_tensor *tin_scatter_ex(tin_tensor *x, int axis, tin_tensor *index, tin_tensor *values,
                           tin_out_of_range out_of_range) {
  if (!check_scatter("scatter", x, axis, index, values)) return NULL;
  tin_scope scope = tin_scope_begin();
  index = tn_positions_in("scatter", index, length_of(x, axis), out_of_range);
  return tin_scope_return(scope, scatter(x, axis, index, values, TIN_OP_NONE));
}

tin_tensor *tin_scatter_reduce(tin_tensor *x, int axis, tin_tensor *index, tin_tensor *values, tin_combine combine,
                               bool include_self) {
  return tin_scatter_reduce_ex(x, axis, index, values, combine, include_self, TIN_OUT_OF_RANGE_RAISE);
}

tin_tensor *tin_scatter_reduce_ex(tin_tensor *x, int axis, tin_tensor *index, tin_tensor *values, tin_combine combine,
                                  bool include_self, tin_out_of_range out_of_range) {
  static const tin_op ops[] = {[TIN_COMBINE_SUM] = TIN_OP_ADD,
                               [TIN_COMBINE_PROD] = TIN_OP_MUL,
                               [TIN_COMBINE_MEAN] = TIN_OP_ADD,
                               [TIN_COMBINE_AMAX] = TIN_OP_MAX,
                               [TIN_COMBINE_AMIN] = TIN_OP_MIN};
  if (!check_scatter("scatter_reduce", x, axis, index, values)) return NULL;
  if ((unsigned)combine >= TN_COUNT(ops)) return tn_fail(TIN_ERR_VALUE, "scatter_reduce: no reduction is %d", combine);
  tin_scope scope = tin_scope_begin();
  index = tn_positions_in("scatter_reduce", index, length_of(x, axis), out_of_range);

  tin_dtype dtype = tn_strong_dtype(tin_dtype_of(x));
  if (combine == TIN_COMBINE_MEAN) dtype = tn_float_dtype(dtype);
  tin_dtype working = tin_dtype_is_float(dtype) ? tn_wide_dtype(dtype) : dtype;
  if (combine == TIN_COMBINE_SUM && tin_dtype_is_int(dtype))
    working = tn_exact_dtype(dtype, ((double)tin_dim_hi(length_of(index, axis)) + 1) * tn_magnitude(dtype));
  tin_tensor *result = tin_cast(x, working);
  if (!include_self) result = scatter(result, axis, index, tn_neutral(ops[combine], tin_dtype_of(result)), TIN_OP_NONE);
  result = scatter(result, axis, index, values, ops[combine]);
  if (combine == TIN_COMBINE_MEAN) {
    tin_tensor *own = tin_const_like(x, tin_int(include_self), TIN_INT32);
    result = tin_div(result, tin_maximum(scatter(own, axis, index, tin_int(1), TIN_OP_ADD), tin_int(1)));
  }
  if (tin_dtype_is_int(dtype)) result = tn_exact_total("scatter_reduce", result, dtype);
  return tin_scope_return(scope, tin_cast(result, dtype));
}

static bool check_mask(const char *op, const tin_tensor *mask) {
  if (!tn_check_tensor(op, mask)) return false;
  if (tin_dtype_of(mask) == TIN_BOOL) return true;
  return tn_fail(TIN_ERR_TYPE, "%s: the mask must be bool, not %s", op, tin_dtype_name(tin_dtype_of(mask)));
}

tin_tensor *tin_masked_fill(tin_tensor *x, tin_tensor *mask, tin_tensor *value) {
  return check_mask("masked_fill", mask) ? tin_where(mask, value, x) : NULL;
}

/* The flat positions of the first `size` true elements, then -1. Each goes to the slot that a running count names. */
static tin_tensor *true_positions(tin_tensor *mask, tin_dim size) {
  tin_tensor *flat = tin_flatten(mask, 0, -1);
  if (!flat) return NULL;
  tin_tensor *positions = tn_positions(tin_size(flat, 0), 0), *ones = tin_cast(flat, tin_dtype_of(positions));
  tin_tensor *slots = tin_sub(tin_where(flat, tin_scan(ones, 0, TIN_OP_ADD), tin_int(0)), tin_int(1));
  if (!slots || !positions) return NULL;
  if (size == TIN_NONE) size = tin_size_from(tn_reduce(ones, TIN_OP_ADD, 1, TIN_DROP_DIMS), tin_size(flat, 0));
  tin_tensor *unfilled = tin_full(&size, 1, tin_int(-1), tin_dtype_of(positions), tin_device_of(mask));
  return tn_scatter(unfilled, 0, slots, positions, TIN_OP_NONE);
}

tin_tensor *tin_masked_select(tin_tensor *x, tin_tensor *mask, tin_dim size, tin_tensor *fill) {
  tn_dims shape;
  if (!check_mask("masked_select", mask) ||
      !tn_broadcast_shape("masked_select", TIN_TENSORS(x, mask), shape.at, &shape.count))
    return NULL;
  tin_scope scope = tin_scope_begin();
  if (!tin_device_of(mask)) mask = tin_clone(mask, tin_device_of(x));
  tin_tensor *positions = true_positions(tin_expand(mask, TN_DIMS(shape)), size);
  tin_tensor *selected = tn_gather(tin_flatten(tin_expand(x, TN_DIMS(shape)), 0, -1), 0, positions);
  if (size != TIN_NONE && fill)
    selected =
        tin_where(tin_lt(positions, tin_int(0)), tn_stored_as("masked_select", fill, tin_dtype_of(selected)), selected);
  return tin_scope_return(scope, selected);
}

tin_tensor *tin_nonzero(tin_tensor *x, tin_dim size, int64_t fill) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *positions = tin_unsqueeze(tn_widen_positions(true_positions(tin_cast(x, TIN_BOOL), size)), 1);
  if (tin_rank(x) == 0) return tin_scope_return(scope, tin_narrow(positions, 1, 0, 0));

  tin_tensor *columns[TIN_MAX_RANK], *rest = positions;
  for (int axis = tin_rank(x) - 1; axis >= 0; axis--) {
    tin_tensor *length = tin_from_dim(tin_size(x, axis));
    columns[axis] = tin_mod(rest, length);
    if (axis > 0) rest = tin_floordiv(rest, length);
  }
  tin_tensor *coordinates = tin_cat(columns, tin_rank(x), 1);
  return tin_scope_return(scope, tin_where(tin_lt(positions, tin_int(0)), tin_int(fill), coordinates));
}

tin_status tin_sort(tin_tensor *x, int axis, bool descending, tin_tensor **values, tin_tensor **positions) {
  TN_TRY(TN_CLEAR_RESULTS("sort", values, positions));
  tin_scope scope = tin_scope_begin();
  *positions = tn_check_axis("sort", x, axis) ? tin_argsort(x, axis, descending) : NULL;
  *values = *positions ? tn_gather(x, axis, *positions) : NULL;
  return TN_RETURN_ALL(scope, values, positions);
}

#define FEW_LARGEST 8 /* up to this many passes over a row are quicker than sorting it */

/* Finds the greatest element that is left, `k` times. */
static tin_tensor *positions_of_largest(tin_tensor *x, int k, int axis) {
  tin_tensor *here = tn_positions(tin_size(x, axis), tin_rank(x) - 1 - axis), *found[FEW_LARGEST];
  tin_tensor *lowest = k > 1 ? tn_neutral(TIN_OP_MAX, tin_dtype_of(x)) : NULL;
  tin_tensor *nowhere = k > 1 ? tn_neutral(TIN_OP_MIN, tin_dtype_of(here)) : NULL;
  for (int i = 0; i < k; i++) {
    if (i > 0) {
      tin_tensor *taken = tin_eq(here, found[i - 1]);
      x = tin_where(taken, lowest, x);
      here = tin_where(taken, nowhere, here);
    }
    found[i] = tn_first_extreme(x, TIN_OP_MAX, here, 1u << axis, TIN_KEEP_DIMS);
  }
  return tin_cat(found, k, axis);
}

/* The k greatest elements of a row lie in the k chunks with the greatest maxima, so only those need sorting. */
static tin_tensor *positions_in_best_chunks(tin_tensor *x, int64_t k, int64_t chunk) {
  int64_t size = tin_size(x, -1), n_chunks = (size + chunk - 1) / chunk;
  tin_tensor *lowest = tn_neutral(TIN_OP_MAX, tin_dtype_of(x));
  x = tin_pad(x, TIN_DIMS(0, n_chunks * chunk - size), false, TIN_PAD_CONSTANT, lowest);
  tin_tensor *peaks = tin_max(tin_unflatten(x, -1, TIN_DIMS(n_chunks, chunk)), TIN_INTS(-1), TIN_DROP_DIMS);
  tin_tensor *best = tin_narrow(tin_argsort(peaks, -1, true), -1, 0, k);
  best = tn_gather(best, -1, tin_argsort(best, -1, false)); /* in order, so that the first of equals wins */
  tin_tensor *starts = tin_unsqueeze(tin_mul(best, tin_int(chunk)), -1);
  tin_tensor *candidates = tin_flatten(tin_add(starts, tin_cast(tn_positions(chunk, 0), tin_dtype_of(best))), -2, -1);
  return tn_gather(candidates, -1, tin_narrow(tin_argsort(tn_gather(x, -1, candidates), -1, true), -1, 0, k));
}

/* About sqrt(size / k) in whole vectors, which makes the two sorts equal. 0 if chunks would save little. */
static int64_t chunk_for(tin_dim size, tin_dim k) {
  if (tn_dim_is_symbolic(size) || tn_dim_is_symbolic(k) || k < 2 || size < 128 * k) return 0;
  int64_t chunk = 16;
  while (2 * chunk * chunk * k < size) chunk *= 2;
  return chunk;
}

static tin_tensor *top_positions(tin_tensor *x, tin_dim k, int axis, bool largest) {
  if (!tn_check_axis("topk", x, axis)) return NULL;
  if (tin_dim_lo(k) < 0 || tin_dim_lo(k) > (tin_rank(x) == 0 ? 1 : tin_dim_hi(tin_size(x, axis))))
    return tn_fail(TIN_ERR_VALUE, "topk: k = %lld is out of range for axis %d of shape %s", (long long)tin_dim_lo(k),
                   axis, tn_shape_of(x).text);
  int64_t chunk = largest && tin_rank(x) > 0 ? chunk_for(tin_size(x, axis), k) : 0;
  if (chunk) return tin_transpose(positions_in_best_chunks(tin_transpose(tin_detach(x), axis, -1), k, chunk), axis, -1);
  if (largest && k >= 1 && k <= FEW_LARGEST && tin_rank(x) > 0 && k <= tin_dim_lo(tin_size(x, axis)))
    return positions_of_largest(tin_detach(x), (int)k, tn_axis_of(x, axis));
  tin_tensor *order = tin_argsort(x, axis, largest);
  return tin_rank(x) == 0 ? order : tin_narrow(order, axis, 0, k);
}

tin_status tin_topk(tin_tensor *x, tin_dim k, int axis, bool largest, tin_tensor **values, tin_tensor **positions) {
  TN_TRY(TN_CLEAR_RESULTS("topk", values, positions));
  tin_scope scope = tin_scope_begin();
  *positions = tn_widen_positions(top_positions(x, k, axis, largest));
  *values = *positions ? tn_gather(x, axis, *positions) : NULL;
  return TN_RETURN_ALL(scope, values, positions);
}
