/* The normalisation layers. Statistics of narrow floats are taken in float32. */
#include <string.h>

#include "ops/ops.h"

static tin_tensor *widen(tin_tensor *x) { return tin_cast(x, tin_dtype_promote(tin_dtype_of(x), TIN_FLOAT32)); }

/* `y` in the float type that `x` stands for. */
static tin_tensor *narrow_like(tin_tensor *y, tin_tensor *x) {
  return y ? tin_cast(y, tn_strong_dtype(tn_float_dtype(tin_dtype_of(x)))) : NULL;
}

static tin_tensor *scale_and_shift(tin_tensor *x, tin_tensor *weight, tin_tensor *bias) {
  if (weight) x = tin_mul(x, weight);
  return bias ? tin_add(x, bias) : x;
}

static bool check_channels(const char *op, tin_tensor *x) {
  if (!tn_check_tensor(op, x)) return false;
  if (tin_rank(x) < 2) tn_fail(TIN_ERR_VALUE, "%s: shape %s has no axis of channels", op, tn_shape_of(x).text);
  return tin_rank(x) >= 2;
}

/* One value for each channel, shaped to broadcast against `x`. */
static tin_tensor *along_channels(tin_tensor *values, tin_tensor *x) {
  tin_dim shape[TIN_MAX_RANK] = {tin_size(x, 1)};
  for (int axis = 1; axis < tin_rank(x) - 1; axis++) shape[axis] = 1;
  return tin_reshape(values, shape, tin_rank(x) - 1);
}

tin_status tin_nn_batch_stats(tin_tensor *x, tin_tensor **mean, tin_tensor **variance) {
  if (!mean || !variance || !check_channels("batch_norm", x)) return tn_failure("batch_norm");
  int64_t axes[TIN_MAX_RANK] = {0};
  for (int axis = 2; axis < tin_rank(x); axis++) axes[axis - 1] = axis;
  return tin_var_mean(widen(x), axes, tin_rank(x) - 1, TIN_DROP_DIMS, 0, variance, mean);
}

static tin_tensor *moved_towards(tin_tensor *running, tin_tensor *target, double momentum) {
  tin_tensor *kept = tin_mul(widen(running), tin_float(1 - momentum));
  return tin_cast(tin_add(kept, tin_mul(target, tin_float(momentum))), tin_dtype_of(running));
}

/* The variance of the population that the batch was drawn from. A batch of one value says nothing of it, and gives 0.
 */
static tin_tensor *unbiased(tin_tensor *variance, tin_dim count) {
  return tin_mul(variance, tin_div(tin_from_dim(count), tin_from_dim(tin_dim_max(tin_dim_sub(count, 1), 1))));
}

tin_status tin_nn_running_stats(tin_tensor *running_mean, tin_tensor *running_variance, tin_tensor *mean,
                                tin_tensor *variance, double momentum, tin_dim count, tin_tensor **next_mean,
                                tin_tensor **next_variance) {
  TN_TRY(TN_CLEAR_RESULTS("running_stats", next_mean, next_variance));
  tin_scope scope = tin_scope_begin();
  *next_mean = moved_towards(running_mean, mean, momentum);
  *next_variance = moved_towards(running_variance, count == TIN_NONE ? variance : unbiased(variance, count), momentum);
  return TN_RETURN_ALL(scope, next_mean, next_variance);
}

static bool track(tin_tensor *x, tin_tensor *mean, tin_tensor *variance, tin_tensor *running_mean,
                  tin_tensor *running_variance, double momentum) {
  tin_dim count = tn_reduced_count(x, tn_axes_between(0, tin_rank(x)) & ~2u);
  tin_tensor *next_mean, *next_variance;
  return tin_nn_running_stats(tin_detach(running_mean), tin_detach(running_variance), tin_detach(mean),
                              tin_detach(variance), momentum, count, &next_mean, &next_variance) == TIN_OK &&
         tin_assign(running_mean, next_mean) && tin_assign(running_variance, next_variance);
}

tin_tensor *tin_nn_batch_norm_by(tin_tensor *x, tin_tensor *mean, tin_tensor *variance, tin_tensor *weight,
                                 tin_tensor *bias, tin_tensor *running_mean, tin_tensor *running_variance,
                                 double momentum, double epsilon) {
  if (!check_channels("batch_norm", x)) return NULL;
  if (!running_mean != !running_variance) return tn_failure("batch_norm"), NULL;

  /* Narrow floats are too coarse for epsilon. */
  tin_tensor *inverse_deviation = tin_rsqrt(tin_add(widen(variance), tin_float(epsilon)));
  tin_tensor *y = tin_batchnorm(x, weight, bias, mean, inverse_deviation, TIN_INTS(1));
  if (y && running_mean && !track(x, mean, variance, running_mean, running_variance, momentum)) return NULL;
  tin_dtype dtype = tn_float_dtype(tin_dtype_of(x));
  return tin_cast(y, tn_strong_dtype(weight ? tin_dtype_promote(dtype, tin_dtype_of(weight)) : dtype));
}

tin_tensor *tin_nn_batch_norm(tin_tensor *x, tin_tensor *weight, tin_tensor *bias, tin_tensor *running_mean,
                              tin_tensor *running_variance, bool training, double momentum, double epsilon) {
  if (!training && running_mean)
    return tin_nn_batch_norm_by(x, running_mean, running_variance, weight, bias, NULL, NULL, momentum, epsilon);
  tin_tensor *mean, *variance;
  if (tin_nn_batch_stats(x, &mean, &variance) != TIN_OK) return NULL;
  return tin_nn_batch_norm_by(x, mean, variance, weight, bias, running_mean, running_variance, momentum, epsilon);
}

tin_tensor *tin_nn_group_norm(tin_tensor *x, int64_t groups, tin_tensor *weight, tin_tensor *bias, double epsilon) {
  if (!check_channels("group_norm", x)) return NULL;
  if (groups < 1 || tin_dim_mod(tin_size(x, 1), groups) != 0)
    return tn_fail(TIN_ERR_VALUE, "group_norm: the channels of shape %s do not split into %lld groups",
                   tn_shape_of(x).text, (long long)groups);

  int64_t inner_axes[TIN_MAX_RANK];
  for (int i = 0; i < tin_rank(x) - 1; i++) inner_axes[i] = 2 + i;
  tin_tensor *grouped = tin_unflatten(x, 1, TIN_DIMS(groups, tin_dim_floordiv(tin_size(x, 1), groups)));
  tin_tensor *y = tin_reshape(tin_layernorm(grouped, inner_axes, tin_rank(x) - 1, epsilon), tin_shape(x), tin_rank(x));
  if (weight) y = tin_mul(y, along_channels(weight, x));
  return bias ? tin_add(y, along_channels(bias, x)) : y;
}

tin_tensor *tin_nn_layer_norm_along(tin_tensor *x, const tin_dim *shape, int rank, const int64_t *axes, int n_axes,
                                    tin_tensor *weight, tin_tensor *bias, double epsilon) {
  if (!x || !shape || rank < 1) return tn_failure("layer_norm"), NULL;
  int first = tin_rank(x) - rank;
  if (first < 0 || memcmp(tin_shape(x) + first, shape, (size_t)rank * sizeof *shape) != 0)
    return tn_fail(TIN_ERR_VALUE, "layer_norm: shape %s does not end in %s", tn_shape_of(x).text,
                   tn_shape_text(shape, rank).text);
  return scale_and_shift(tin_layernorm(x, axes, n_axes, epsilon), weight, bias);
}

tin_tensor *tin_nn_layer_norm(tin_tensor *x, const tin_dim *shape, int rank, tin_tensor *weight, tin_tensor *bias,
                              double epsilon) {
  int64_t last_axes[TIN_MAX_RANK];
  for (int i = 0; i < TIN_MAX_RANK; i++) last_axes[i] = -1 - i;
  return tin_nn_layer_norm_along(x, shape, rank, last_axes, rank, weight, bias, epsilon);
}

tin_tensor *tin_nn_rms_norm(tin_tensor *x, tin_tensor *weight, double epsilon) {
  if (!tn_check_tensor("rms_norm", x)) return NULL;
  tin_tensor *wide = widen(x);
  tin_tensor *mean_square = tin_mean(tin_square(wide), TIN_INTS(-1), TIN_KEEP_DIMS);
  tin_tensor *y = tin_mul(wide, tin_rsqrt(tin_add(mean_square, tin_float(epsilon))));
  return scale_and_shift(narrow_like(y, x), weight, NULL);
}
