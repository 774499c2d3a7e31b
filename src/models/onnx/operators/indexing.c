/* Gathers, scatters, and the operators whose result has a size that depends on values. */
#include "models/onnx/operator.h"

static tin_tensor *from_front(tin_tensor *indices, tin_dim size) {
  return tin_where(tin_lt(indices, tin_int(0)), tin_add(indices, tin_from_dim(size)), indices);
}

static bool gather(tn_onnx_call *c) {
  const tn_onnx_value *x = tn_onnx_input_value(c, 0);
  return tn_onnx_give_value(
      c, 0, tn_onnx_take(c, x, tn_onnx_axis(c, tn_onnx_int(c, "axis", 0), x->rank), tn_onnx_input_value(c, 1)));
}

static tin_tensor *gather_elements(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0);
  int axis = tn_onnx_axis(c, tn_onnx_int(c, "axis", 0), tin_rank(x));
  return tin_gather(x, axis, from_front(tn_onnx_input(c, 1), tin_size(x, axis)));
}

/* How many axes of `x`, from `first` on, each row of `indices` picks from. */
static int count_coordinates(tn_onnx_call *c, tin_tensor *x, int64_t first, tin_tensor *indices) {
  if (!tn_onnx_has_rank(c, indices, 1, TIN_MAX_RANK)) return 0;
  tin_dim count = tin_size(indices, -1);
  if (first >= 0 && first < tin_rank(indices) && count >= 0 && count <= tin_rank(x) - first) return (int)count;
  tn_onnx_refuse(c, TIN_ERR_VALUE, "the indices do not fit the rank of the data");
  return 0;
}

static tin_tensor *gather_nd(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0), *indices = tn_onnx_input(c, 1);
  int64_t n_batch = tn_onnx_int(c, "batch_dims", 0);
  int count = count_coordinates(c, x, n_batch, indices), rank = tin_rank(indices) - 1;
  if (c->failure != TIN_OK) return NULL;
  tn_onnx_dims shape = tn_onnx_dims_of(tin_shape(indices), rank);
  for (int axis = (int)n_batch + count; axis < tin_rank(x); axis++) tn_onnx_append(&shape, tin_size(x, axis));
  tin_index items[TIN_MAX_RANK];
  for (int i = 0; i < n_batch; i++)
    items[i] = (tin_index)TIN_PICK(tn_onnx_with_trailing_axes(tin_iota(tin_size(x, i), TIN_INT32), rank - 1 - i));
  for (int i = 0; i < count; i++) items[n_batch + i] = (tin_index)TIN_PICK(tn_onnx_select(indices, rank, i));
  return tin_expand(tin_getitem(x, items, (int)n_batch + count), TN_ONNX_DIMS(shape));
}

static tin_tensor *scatter(tn_onnx_call *c, tin_tensor *x, int axis, tin_tensor *indices, tin_tensor *updates) {
  static const tin_combine ways[] = {
      0, TIN_COMBINE_SUM, TIN_COMBINE_PROD, TIN_COMBINE_AMAX, TIN_COMBINE_AMIN, TIN_COMBINE_MEAN};
  int way = tn_onnx_choice(c, "reduction", "none add mul max min mean");
  if (!way) return tin_scatter(x, axis, indices, updates);
  tin_tensor *y = tin_scatter_reduce(x, axis, indices, updates, ways[way], true);
  return tin_dtype_of(y) == tin_dtype_of(x) ? y : tin_cast(tin_floor(y), tin_dtype_of(x)); /* a mean of integers */
}

static tin_tensor *scatter_elements(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0);
  int axis = tn_onnx_axis(c, tn_onnx_int(c, "axis", 0), tin_rank(x));
  return scatter(c, x, axis, from_front(tn_onnx_input(c, 1), tin_size(x, axis)), tn_onnx_input(c, 2));
}

static tin_tensor *scatter_nd(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0), *indices = tn_onnx_input(c, 1);
  int count = count_coordinates(c, x, 0, indices);
  if (c->failure != TIN_OK) return NULL;
  tn_onnx_dims shape = tn_onnx_shape_of(x), index_shape = tn_onnx_shape_of(indices);
  tin_dim n_rows = tn_onnx_product(&index_shape, 0, index_shape.count - 1),
          width = tn_onnx_product(&shape, count, shape.count);
  if (n_rows == 0) return x;
  indices = tin_reshape(indices, TIN_DIMS(n_rows, count));
  tin_tensor *rows = tin_const((tin_scalar){0}, TIN_INT64);
  for (int i = 0; i < count; i++) {
    tin_tensor *coordinate = tin_require_positions(tin_narrow(indices, 1, i, 1), shape.at[i], true, "ScatterND");
    rows = tin_add(tin_mul(rows, tin_from_dim(shape.at[i])), from_front(coordinate, shape.at[i]));
  }
  tin_tensor *matrix = tin_reshape(x, TIN_DIMS(tn_onnx_product(&shape, 0, count), width));
  matrix = scatter(c, matrix, 0, tin_expand(rows, TIN_DIMS(n_rows, width)),
                   tin_reshape(tn_onnx_input(c, 2), TIN_DIMS(n_rows, width)));
  return tin_reshape(matrix, TN_ONNX_DIMS(shape));
}

/* Writes each sample's update into its cache, from a position of its own. */
static tin_tensor *tensor_scatter(tn_onnx_call *c) {
  tin_tensor *cache = tn_onnx_input(c, 0), *update = tn_onnx_input(c, 1), *starts = tn_onnx_optional(c, 2);
  int rank = tin_rank(cache), axis = tn_onnx_axis(c, tn_onnx_int(c, "axis", -2), rank);
  if (!tn_onnx_has_rank(c, update, rank, rank)) return NULL;
  tin_tensor *places = tn_onnx_with_trailing_axes(tin_iota(tin_size(update, axis), TIN_INT64), rank - 1 - axis);
  if (starts) places = tin_add(places, tn_onnx_with_trailing_axes(starts, rank - 1));
  if (tn_onnx_choice(c, "mode", "linear circular")) places = tin_mod(places, tin_from_dim(tin_size(cache, axis)));
  return tin_scatter(cache, axis, tin_expand(places, tin_shape(update), rank), update);
}

static tin_tensor *one_hot(tn_onnx_call *c) {
  tin_tensor *indices = tin_cast(tn_onnx_input(c, 0), TIN_INT64), *values = tn_onnx_input(c, 2);
  tin_dim depth = tn_onnx_sizes(c, 1, NULL).at[0];
  int rank = tin_rank(indices), axis = tn_onnx_axis(c, tn_onnx_int(c, "axis", -1), rank + 1);
  tin_tensor *is_hot = tin_eq(tin_unsqueeze(from_front(indices, depth), axis),
                              tn_onnx_with_trailing_axes(tin_iota(depth, TIN_INT64), rank - axis));
  return tin_where(is_hot, tn_onnx_select(values, 0, 1), tn_onnx_select(values, 0, 0));
}

static tin_tensor *reverse_sequence(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0);
  int rank = tin_rank(x), time_axis = tn_onnx_axis(c, tn_onnx_int(c, "time_axis", 0), rank);
  tin_tensor *time = tn_onnx_with_trailing_axes(tin_iota(tin_size(x, time_axis), TIN_INT64), rank - 1 - time_axis);
  tin_tensor *lengths = tn_onnx_with_trailing_axes(tn_onnx_input(c, 1),
                                                   rank - 1 - tn_onnx_axis(c, tn_onnx_int(c, "batch_axis", 1), rank));
  tin_tensor *source = tin_where(tin_lt(time, lengths), tin_sub(tin_sub(lengths, tin_int(1)), time), time);
  return tin_gather(x, time_axis, tin_expand(source, tin_shape(x), rank));
}

/* Sizes that depend on values. */

static tin_tensor *non_zero(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0);
  if (!tn_onnx_may_read(c)) return NULL;
  return tin_cast(tin_transpose(tin_nonzero(tin_rank(x) ? x : tin_unsqueeze(x, 0), TIN_NONE, 0), 0, 1), TIN_INT64);
}

static bool compress(tn_onnx_call *c) {
  const tn_onnx_value *x = tn_onnx_input_value(c, 0);
  if (!tn_onnx_find_attribute(c, "axis")) x = tn_onnx_reshape(c, x, (tn_onnx_dims){1, {-1}});
  if (!x || !tn_onnx_may_read(c)) return false;
  int axis = tn_onnx_axis(c, tn_onnx_int(c, "axis", 0), x->rank);
  if (c->failure != TIN_OK) return false;
  tin_tensor *condition = tin_reshape(tn_onnx_input(c, 1), TIN_DIMS(tin_numel(tn_onnx_input(c, 1))));
  condition = tin_narrow(condition, 0, 0, tin_dim_min(tin_numel(condition), tin_size(tn_onnx_tensor(c, x), axis)));
  const tn_onnx_value *kept = tn_onnx_of_tensor(c->arena, tn_onnx_select(tin_nonzero(condition, TIN_NONE, 0), 1, 0));
  return tn_onnx_give_value(c, 0, tn_onnx_take(c, x, axis, kept));
}

/* For each row of a matrix, its place among the distinct rows in rising order. */
static tin_tensor *rank_rows(tin_tensor *rows, tin_tensor **counts) {
  tin_tensor *ranks = NULL, *values, *own;
  for (tin_dim column = 0; column < tin_size(rows, 1); column++) {
    if (tin_unique_groups(tn_onnx_select(rows, 1, column), false, &values, &own, counts) != TIN_OK) return NULL;
    if (!ranks) {
      ranks = own;
      continue;
    }
    tin_tensor *joint = tin_add(tin_mul(tin_cast(ranks, TIN_INT64), tin_from_dim(tin_size(rows, 0))), own);
    if (tin_unique_groups(joint, false, &values, &ranks, counts) != TIN_OK) return NULL;
  }
  return ranks ? tin_cast(ranks, TIN_INT64)
               : tn_fail(TIN_ERR_UNSUPPORTED, "its slices must have a plain size that is not 0");
}

static bool unique(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_find_attribute(c, "axis") ? tn_onnx_input(c, 0)
                                                    : tin_reshape(tn_onnx_input(c, 0), TIN_DIMS(-1)),
             *counts;
  int axis = tn_onnx_axis(c, tn_onnx_int(c, "axis", 0), tin_rank(x));
  if (!tn_onnx_may_read(c)) return false;
  tin_tensor *groups = rank_rows(tin_flatten(tin_unsqueeze(tn_onnx_move_axis(x, axis, 0), -1), 1, -1), &counts);
  if (!groups) return false;
  tin_tensor *firsts = tin_scatter_reduce(tin_zeros_like(counts, TIN_INT64, NULL), 0, groups,
                                          tin_iota(tin_size(x, axis), TIN_INT64), TIN_COMBINE_AMIN, false);
  if (!tn_onnx_int(c, "sorted", 1)) {
    tin_tensor *order = tin_argsort(firsts, 0, false);
    firsts = tin_gather(firsts, 0, order);
    counts = tin_gather(counts, 0, order);
    groups = tin_gather(tin_argsort(order, 0, false), 0, groups);
  }
  return tn_onnx_give(c, 1, firsts) && tn_onnx_give(c, 2, tin_cast(groups, TIN_INT64)) &&
         tn_onnx_give(c, 3, tin_cast(counts, TIN_INT64)) &&
         tn_onnx_give_value(c, 0,
                            tn_onnx_take(c, tn_onnx_of_tensor(c->arena, x), axis, tn_onnx_of_tensor(c->arena, firsts)));
}

const tn_onnx_operator tn_onnx_indexing_operators[] = {
    {"Gather", 2, "axis", .build = gather, .keeps_host_values = true},
    {"GatherElements", 2, "axis", gather_elements},
    {"GatherND", 2, "batch_dims", gather_nd},
    {"com.microsoft.GatherND", 2, NULL, gather_nd},
    {"Scatter", 3, "axis", scatter_elements},
    {"ScatterElements", 3, "axis reduction", scatter_elements},
    {"ScatterND", 3, "reduction", scatter_nd},
    {"TensorScatter", 3, "axis mode", tensor_scatter},
    {"OneHot", 3, "axis", one_hot, .settings = TN_ONNX_FROM(1)},
    {"ReverseSequence", 2, "batch_axis time_axis", reverse_sequence},
    {"NonZero", 1, NULL, non_zero},
    {"Compress", 2, "axis", .build = compress},
    {"Unique", 1, "axis sorted", .build = unique},
    {0},
};
