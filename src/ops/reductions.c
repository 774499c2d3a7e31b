/* Reductions and running totals. Each is written as its formula: the scheduler joins dependent reductions over the
 * same axes into one pass. */
#include "ops/ops.h"

/* The float type of a reduction's result, which is never weak. */
static tin_dtype result_dtype(const tin_tensor *x) { return tn_strong_dtype(tn_float_dtype(tin_dtype_of(x))); }

static tin_tensor *widened(tin_tensor *x) { return tin_cast(x, tn_wide_dtype(result_dtype(x))); }

static tin_tensor *reduce_as(const char *op, tin_op combine, tin_tensor *x, const int64_t *axes, int n_axes,
                             bool keep_dims, tin_dtype dtype) {
  uint32_t mask;
  if (!tn_axes_mask(op, x, axes, n_axes, &mask)) return NULL;
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, tn_reduce(tin_cast(x, tn_strong_dtype(dtype)), combine, mask, keep_dims));
}

tin_tensor *tin_sum_as(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims, tin_dtype dtype) {
  if (dtype == TIN_AUTO && tn_autocast_wide(tin_dtype_of(x)) != tin_dtype_of(x)) dtype = TIN_FLOAT32;
  if (dtype == TIN_AUTO) return tin_sum(x, axes, n_axes, keep_dims);
  return reduce_as("sum", TIN_OP_ADD, x, axes, n_axes, keep_dims, dtype);
}

tin_tensor *tin_prod_as(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims, tin_dtype dtype) {
  if (dtype == TIN_AUTO) return tin_prod(x, axes, n_axes, keep_dims);
  return reduce_as("prod", TIN_OP_MUL, x, axes, n_axes, keep_dims, dtype);
}

tin_tensor *tin_any(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims) {
  return reduce_as("any", TIN_OP_MAX, x, axes, n_axes, keep_dims, TIN_BOOL);
}

tin_tensor *tin_all(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims) {
  return reduce_as("all", TIN_OP_MIN, x, axes, n_axes, keep_dims, TIN_BOOL);
}

/* Where `x` equals `extreme`. A NaN anywhere makes the extreme NaN, so NaN always counts. */
static tin_tensor *reaches(tin_tensor *x, tin_tensor *extreme) {
  tin_tensor *equal = tin_eq(x, extreme);
  return tin_dtype_is_float(tin_dtype_of(x)) ? tin_bitwise_or(equal, tin_isnan(x)) : equal;
}

tin_tensor *tn_first_extreme(tin_tensor *x, tin_op combine, tin_tensor *positions, uint32_t mask, bool keep_dims) {
  tin_tensor *found = reaches(x, tn_reduce(x, combine, mask, TIN_KEEP_DIMS));
  tin_tensor *candidates = tin_where(found, positions, tn_neutral(TIN_OP_MIN, tin_dtype_of(positions)));
  return tn_reduce(candidates, TIN_OP_MIN, mask, keep_dims);
}

static tin_tensor *position_of_extreme(const char *op, tin_op combine, tin_tensor *x, int axis, bool keep_dims) {
  if (!tn_check_axis(op, x, axis == TIN_NONE ? 0 : axis)) return NULL;
  tin_scope scope = tin_scope_begin();
  if (axis == TIN_NONE || tin_rank(x) == 0) {
    x = tin_flatten(x, 0, -1);
    axis = 0;
    keep_dims = false;
  }
  if (!x) return tin_scope_return(scope, NULL);
  axis = tn_axis_of(x, axis);
  tin_tensor *positions = tn_positions(tin_size(x, axis), tin_rank(x) - 1 - axis);
  return tin_scope_return(scope, tn_first_extreme(x, combine, positions, 1u << axis, keep_dims));
}

tin_tensor *tin_argmax(tin_tensor *x, int axis, bool keep_dims) {
  return position_of_extreme("argmax", TIN_OP_MAX, x, axis, keep_dims);
}

tin_tensor *tin_argmin(tin_tensor *x, int axis, bool keep_dims) {
  return position_of_extreme("argmin", TIN_OP_MIN, x, axis, keep_dims);
}

tin_tensor *tn_mean(tin_tensor *x, uint32_t mask, bool keep_dims) {
  return tin_div(tn_reduce(x, TIN_OP_ADD, mask, keep_dims), tin_from_dim(tn_reduced_count(x, mask)));
}

tin_tensor *tin_mean(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims) {
  uint32_t mask;
  if (!tn_axes_mask("mean", x, axes, n_axes, &mask)) return NULL;
  tin_scope scope = tin_scope_begin();
  return tn_return_float(scope, tn_mean(tn_is_complex(tin_dtype_of(x)) ? x : widened(x), mask, keep_dims),
                         result_dtype(x));
}

/* In two passes: the mean of squares less the squared mean cancels when the mean is large. */
static tin_tensor *variance(tin_tensor *x, uint32_t mask, bool keep_dims, double correction) {
  tin_tensor *centered = tin_sub(x, tn_mean(x, mask, TIN_KEEP_DIMS));
  tin_tensor *freedom = tin_relu(tn_plus(tin_from_dim(tn_reduced_count(x, mask)), -correction));
  return tin_div(tn_reduce(tin_square(centered), TIN_OP_ADD, mask, keep_dims), freedom);
}

tin_tensor *tin_var(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims, double correction) {
  uint32_t mask;
  if (!tn_axes_mask("var", x, axes, n_axes, &mask)) return NULL;
  tin_scope scope = tin_scope_begin();
  return tn_return_float(scope, variance(widened(x), mask, keep_dims, correction), result_dtype(x));
}

tin_tensor *tin_std(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims, double correction) {
  uint32_t mask;
  if (!tn_axes_mask("std", x, axes, n_axes, &mask)) return NULL;
  tin_scope scope = tin_scope_begin();
  return tn_return_float(scope, tn_norm_root(variance(widened(x), mask, keep_dims, correction)), result_dtype(x));
}

tin_status tin_var_mean(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims, double correction,
                        tin_tensor **var, tin_tensor **mean) {
  TN_TRY(TN_CLEAR_RESULTS("var_mean", var, mean));
  tin_scope scope = tin_scope_begin();
  *var = tin_var(x, axes, n_axes, keep_dims, correction);
  *mean = *var ? tin_mean(x, axes, n_axes, keep_dims) : NULL;
  return TN_RETURN_ALL(scope, var, mean);
}

tin_status tin_std_mean(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims, double correction,
                        tin_tensor **std, tin_tensor **mean) {
  TN_TRY(TN_CLEAR_RESULTS("std_mean", std, mean));
  tin_scope scope = tin_scope_begin();
  *std = tin_std(x, axes, n_axes, keep_dims, correction);
  *mean = *std ? tin_mean(x, axes, n_axes, keep_dims) : NULL;
  return TN_RETURN_ALL(scope, std, mean);
}

tin_tensor *tn_below_peak(tin_tensor *x, uint32_t mask) {
  /* The peak cancels in every formula that subtracts it, so it needs no gradient. */
  return tin_sub(x, tin_detach(tn_reduce(x, TIN_OP_MAX, mask, TIN_KEEP_DIMS)));
}

tin_tensor *tin_logsumexp(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims) {
  uint32_t mask;
  if (!tn_axes_mask("logsumexp", x, axes, n_axes, &mask)) return NULL;
  tin_scope scope = tin_scope_begin();
  tin_tensor *wide = widened(x), *peak = tin_detach(tn_reduce(wide, TIN_OP_MAX, mask, TIN_KEEP_DIMS));
  tin_tensor *shift = tn_avoiding(tin_isinf(peak, true, true), peak, 0);
  tin_tensor *total = tn_reduce(tin_exp(tin_sub(wide, shift)), TIN_OP_ADD, mask, keep_dims);
  tin_tensor *result = tin_add(tin_log(total), tn_reshape_like(shift, total));
  return tn_return_float(scope, result, tn_autocast_wide(result_dtype(x)));
}

static tin_tensor *probabilities(tin_tensor *scores, uint32_t mask) {
  tin_tensor *weight = tin_exp(tn_below_peak(scores, mask));
  /* One division for each row, here and in the gradient. */
  return tin_mul(weight, tin_reciprocal(tn_reduce(weight, TIN_OP_ADD, mask, TIN_KEEP_DIMS)));
}

static tin_tensor *probabilities_of_negated(tin_tensor *scores, uint32_t mask) {
  return probabilities(tin_neg(scores), mask);
}

static tin_tensor *log_probabilities(tin_tensor *scores, uint32_t mask) {
  tin_tensor *shifted = tn_below_peak(scores, mask);
  return tin_sub(shifted, tin_log(tn_reduce(tin_exp(shifted), TIN_OP_ADD, mask, TIN_KEEP_DIMS)));
}

static tin_tensor *distribution(const char *op, tin_tensor *(*formula)(tin_tensor *, uint32_t), tin_tensor *x,
                                const int64_t *axes, int n_axes, tin_dtype dtype) {
  uint32_t mask;
  if (!tn_axes_mask(op, x, axes, n_axes, &mask)) return NULL;
  tin_scope scope = tin_scope_begin();
  if (dtype == TIN_AUTO) dtype = tn_autocast_wide(result_dtype(x));
  tin_tensor *scores = tin_cast(x, tn_wide_dtype(tin_dtype_promote(result_dtype(x), dtype)));
  return tn_return_float(scope, formula(scores, mask), dtype);
}

tin_tensor *tin_softmax(tin_tensor *x, const int64_t *axes, int n_axes, tin_dtype dtype) {
  return distribution("softmax", probabilities, x, axes, n_axes, dtype);
}

tin_tensor *tin_softmin(tin_tensor *x, const int64_t *axes, int n_axes, tin_dtype dtype) {
  return distribution("softmin", probabilities_of_negated, x, axes, n_axes, dtype);
}

tin_tensor *tin_log_softmax(tin_tensor *x, const int64_t *axes, int n_axes, tin_dtype dtype) {
  return distribution("log_softmax", log_probabilities, x, axes, n_axes, dtype);
}

static tin_tensor *running(const char *op, tin_op combine, tin_tensor *x, int axis) {
  if (!tn_check_axis(op, x, axis)) return NULL;
  tin_scope scope = tin_scope_begin();
  if (tn_is_complex(tin_dtype_of(x))) return tin_scope_return(scope, tin_scan(x, axis, combine));
  if (!tin_dtype_is_float(tin_dtype_of(x)))
    return tin_scope_return(scope, tn_integer_total(op, x, combine, 1u << tn_axis_of(x, axis), true));
  return tn_return_float(scope, tin_scan(widened(x), axis, combine), tn_autocast_wide(result_dtype(x)));
}

tin_tensor *tin_cumsum(tin_tensor *x, int axis) { return running("cumsum", TIN_OP_ADD, x, axis); }

tin_tensor *tin_cumprod(tin_tensor *x, int axis) { return running("cumprod", TIN_OP_MUL, x, axis); }

static tin_status running_extreme(const char *op, tin_op combine, tin_tensor *x, int axis, tin_tensor **values,
                                  tin_tensor **positions) {
  TN_TRY(TN_CLEAR_RESULTS(op, values, positions));
  tin_scope scope = tin_scope_begin();
  if (tn_check_axis(op, x, axis)) {
    axis = tn_axis_of(x, axis);
    tin_tensor *line = tin_rank(x) == 0 ? tin_unsqueeze(x, 0) : x;
    tin_tensor *here = tn_positions(tin_rank(x) == 0 ? 1 : tin_size(x, axis), tin_rank(line) - 1 - axis);
    tin_tensor *is_record = reaches(line, tin_scan(tin_detach(line), axis, combine));
    tin_tensor *latest = tin_scan(tin_where(is_record, here, tin_int(0)), axis, TIN_OP_MAX);
    *values = tn_reshape_like(tn_gather(line, axis, latest), x);
    *positions = tn_reshape_like(latest, x);
  }
  return TN_RETURN_ALL(scope, values, positions);
}

tin_status tin_cummax(tin_tensor *x, int axis, tin_tensor **values, tin_tensor **positions) {
  return running_extreme("cummax", TIN_OP_MAX, x, axis, values, positions);
}

tin_status tin_cummin(tin_tensor *x, int axis, tin_tensor **values, tin_tensor **positions) {
  return running_extreme("cummin", TIN_OP_MIN, x, axis, values, positions);
}

/* No single shift keeps every prefix in range, so this doubles the span of each total with logaddexp, log2(n) times. */
tin_tensor *tin_logcumsumexp(tin_tensor *x, int axis) {
  if (!tn_check_axis("logcumsumexp", x, axis)) return NULL;
  tin_scope scope = tin_scope_begin();
  axis = tn_axis_of(x, axis);
  tin_dim size = tin_rank(x) == 0 ? 1 : tin_size(x, axis);
  tin_tensor *total = tn_times(widened(x), 1);
  for (int64_t span = 1; span < tin_dim_hi(size); span *= 2) {
    tin_tensor *earlier = tin_narrow(tn_pad_axis(total, axis, span, 0), axis, 0, size);
    tin_tensor *has_earlier = tin_ge(tn_positions(size, tin_rank(x) - 1 - axis), tin_int(span));
    total = tin_contiguous(tin_where(has_earlier, tin_logaddexp(earlier, total), total));
  }
  return tn_return_float(scope, total, result_dtype(x));
}
