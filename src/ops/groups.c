/* Elements in groups: bins, runs of equal values, and bags of a table's rows. */
#include "ops/ops.h"

static tin_dim count_bins(tin_tensor *x, int64_t least) {
  if (tin_size(x, 0) == 0) return least;
  tin_tensor *bins = tin_cast(x, TIN_INT64);
  tin_tensor *exists = tn_is_within(bins, tin_cast(tin_int((int64_t)1 << 56), TIN_INT64));
  bins = tin_require(bins, exists, x, "bincount: there is no such bin");
  tin_tensor *needed = tin_add(tn_reduce(bins, TIN_OP_MAX, 1, TIN_DROP_DIMS), tin_int(1));
  return tin_size_from(tin_maximum(needed, tin_int(least)), TIN_NONE);
}

static tin_tensor *sum_in_bins(tin_tensor *x, tin_tensor *weights, tin_dim size) {
  tin_dtype dtype =
      weights ? tn_total_dtype(tn_strong_dtype(tin_dtype_of(weights))) : tn_position_dtype(tin_size(x, 0));
  tin_tensor *zeros = tin_expand(tin_cast(tin_int(0), dtype), &size, 1);
  tin_tensor *sums =
      tin_scatter_reduce(zeros, 0, x, weights ? tin_cast(weights, dtype) : tin_int(1), TIN_COMBINE_SUM, true);
  return weights ? sums : tn_widen_positions(sums);
}

tin_tensor *tin_bincount(tin_tensor *x, tin_tensor *weights, int64_t least_size, tin_dim size) {
  if (!tn_check_integers("bincount", "the input", x)) return NULL;
  if (tin_rank(x) != 1 || (weights && !tn_same_shape(x, weights)))
    return tn_fail(TIN_ERR_VALUE,
                   "bincount: the input of shape %s must be a vector, and any weights must have its shape",
                   tn_shape_of(x).text);
  if (least_size < 0) return tn_fail(TIN_ERR_VALUE, "bincount: the least size is %lld", (long long)least_size);
  tin_scope scope = tin_scope_begin();
  if (size == TIN_NONE) size = count_bins(x, least_size);
  return tin_scope_return(scope, size == TIN_DIM_INVALID ? NULL : sum_in_bins(x, weights, size));
}

/* Where each run of equal elements of a vector starts. */
static tin_tensor *run_starts(tin_tensor *line) {
  if (!line || tin_size(line, 0) == 0) return tin_cast(line, TIN_BOOL);
  tin_tensor *before = tin_narrow(tn_pad_axis(line, 0, 1, 0), 0, 0, tin_size(line, 0));
  return tin_bitwise_or(tin_ne(line, before), tin_eq(tn_positions(tin_size(line, 0), 0), tin_int(0)));
}

tin_status tin_unique_groups(tin_tensor *x, bool consecutive, tin_tensor **values, tin_tensor **inverse,
                             tin_tensor **counts) {
  TN_TRY(TN_CLEAR_RESULTS("unique", values, inverse, counts));
  if (!tn_check_tensor("unique", x)) return tn_failure("unique");
  tin_scope scope = tin_scope_begin();
  tin_tensor *line = tin_flatten(x, 0, -1), *order = consecutive ? NULL : tin_argsort(line, 0, false);
  if (!consecutive) line = tn_gather(line, 0, order);
  tin_tensor *starts = tin_contiguous(run_starts(line));
  tin_tensor *run = tin_sub(tin_scan(tin_cast(starts, tn_position_dtype(tin_numel(x))), 0, TIN_OP_ADD), tin_int(1));
  *values = tin_masked_select(line, starts, TIN_NONE, NULL);
  *inverse = tn_reshape_like(tn_widen_positions(consecutive ? run : tn_scatter(run, 0, order, run, TIN_OP_NONE)), x);
  *counts = *values && run ? sum_in_bins(run, NULL, tin_size(*values, 0)) : NULL;
  return TN_RETURN_ALL(scope, values, inverse, counts);
}

tin_tensor *tin_unique(tin_tensor *x, bool consecutive) {
  tin_tensor *values, *inverse, *counts;
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope,
                          tin_unique_groups(x, consecutive, &values, &inverse, &counts) == TIN_OK ? values : NULL);
}

static bool check_bags(tin_tensor *table, tin_tensor *ids, tin_tensor *offsets, tin_tensor *weights, bool last_ends) {
  const char *op = "embedding_bag";
  if (!tn_check_tensor(op, table) || !tn_check_integers(op, "the ids", ids) ||
      !tn_check_integers(op, "the offsets", offsets))
    return false;
  if (tin_rank(table) != 2 || tin_rank(ids) != 1 || tin_rank(offsets) != 1 ||
      tin_dim_lo(tin_size(offsets, 0)) < last_ends)
    return tn_fail(TIN_ERR_VALUE, "%s: needs a matrix and two vectors, not shapes %s, %s and %s", op,
                   tn_shape_of(table).text, tn_shape_of(ids).text, tn_shape_of(offsets).text);
  return !weights || tn_same_shape(weights, ids) ||
         tn_fail(TIN_ERR_VALUE, "%s: there are weights of shape %s for ids of %s", op, tn_shape_of(weights).text,
                 tn_shape_of(ids).text);
}

static tin_tensor *required_offsets(tin_tensor *offsets, tin_dim n_ids) {
  tin_dim count = tin_size(offsets, 0);
  tin_tensor *before = tin_narrow(tn_pad_axis(offsets, 0, 1, 0), 0, 0, count);
  tin_tensor *most = tin_where(tin_eq(tn_positions(count, 0), tin_int(0)), tin_int(0), tin_from_dim(n_ids));
  return tin_require(offsets, tin_bitwise_and(tin_ge(offsets, before), tin_le(offsets, most)), offsets,
                     "embedding_bag: the offsets must rise from 0 to at most the number of ids");
}

tin_tensor *tin_embedding_bag(tin_tensor *table, tin_tensor *ids, tin_tensor *offsets, tin_bag_mode mode,
                              tin_tensor *weights, bool last_offset_ends, int64_t skipped_id) {
  static const tin_combine combines[] = {
      [TIN_BAG_SUM] = TIN_COMBINE_SUM, [TIN_BAG_MEAN] = TIN_COMBINE_MEAN, [TIN_BAG_MAX] = TIN_COMBINE_AMAX};
  if (!check_bags(table, ids, offsets, weights, last_offset_ends)) return NULL;
  if ((unsigned)mode >= TN_COUNT(combines)) return tn_fail(TIN_ERR_VALUE, "embedding_bag: no mode is %d", mode);
  tin_scope scope = tin_scope_begin();
  tin_dim n_ids = tin_size(ids, 0), n_bags = tin_dim_sub(tin_size(offsets, 0), last_offset_ends);
  tin_tensor *bag =
      tin_sub(tin_searchsorted(required_offsets(offsets, n_ids), tn_positions(n_ids, 0), true), tin_int(1));
  if (skipped_id != TIN_NONE) {
    tin_dim skipped = skipped_id < 0 ? tin_dim_add(tin_size(table, 0), skipped_id) : skipped_id;
    bag = tin_where(tin_eq(ids, tin_from_dim(skipped)), tin_int(-1), bag);
  }
  tin_tensor *rows = tin_embedding(table, ids);
  if (weights) rows = tin_cast(tin_mul(rows, tin_unsqueeze(weights, 1)), tin_dtype_of(table));
  tin_tensor *zeros = tin_expand(tin_cast(tin_int(0), tin_dtype_of(table)), TIN_DIMS(n_bags, tin_size(table, 1)));
  tin_tensor *targets = tn_expand_like(tin_unsqueeze(bag, 1), rows);
  return tin_scope_return(
      scope, tin_scatter_reduce_ex(zeros, 0, targets, rows, combines[mode], false, TIN_OUT_OF_RANGE_IGNORE));
}
