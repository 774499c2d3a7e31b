/* Normalizations. Narrow floats are computed in float32 and rounded once. */
#include "ops/ops.h"

/* Reshapes a vector of statistics or parameters to broadcast along the axes in `mask`. */
static tin_tensor *along(tin_tensor *values, tin_tensor *x, uint32_t mask) {
  tn_dims shape = {0};
  for (int axis = 0; axis < tin_rank(x); axis++) tn_dims_push(&shape, mask >> axis & 1 ? tin_size(x, axis) : 1);
  return tin_reshape(values, TN_DIMS(shape));
}

tin_tensor *tin_batchnorm(tin_tensor *x, tin_tensor *weight, tin_tensor *bias, tin_tensor *mean, tin_tensor *invstd,
                          const int64_t *axes, int n_axes) {
  uint32_t mask;
  if (!tn_axes_mask("batchnorm", x, axes, n_axes, &mask)) return NULL;
  tin_scope scope = tin_scope_begin();
  tin_dtype dtype = tin_dtype_promote(tn_promoted_dtype(x, mean), tn_promoted_dtype(x, invstd));
  if (weight) dtype = tin_dtype_promote(dtype, tin_dtype_of(weight));
  if (bias) dtype = tin_dtype_promote(dtype, tin_dtype_of(bias));

  /* The two factors meet first, so each element costs one multiply, and the gradient one reduction for both. */
  tin_tensor *scale = tn_widen(tin_rank(invstd) == tin_rank(x) ? invstd : along(invstd, x, mask));
  if (weight) scale = tin_mul(scale, along(weight, x, mask));
  tin_tensor *result = tin_mul(tin_sub(tn_widen(x), along(mean, x, mask)), scale);
  return tn_return_float(scope, bias ? tin_add(result, along(bias, x, mask)) : result, dtype);
}

tin_tensor *tin_layernorm(tin_tensor *x, const int64_t *axes, int n_axes, double eps) {
  uint32_t mask;
  if (!tn_axes_mask("layernorm", x, axes, n_axes, &mask)) return NULL;
  tin_scope scope = tin_scope_begin();
  tin_tensor *wide = tn_widen(x), *centered = tin_sub(wide, tn_mean(wide, mask, TIN_KEEP_DIMS));
  tin_tensor *variance = tn_mean(tin_square(centered), mask, TIN_KEEP_DIMS);
  return tn_return_float(scope, tin_mul(centered, tin_rsqrt(tn_plus(variance, eps))),
                         tn_autocast_wide(tin_dtype_of(x)));
}

static tin_tensor *p_norm(tin_tensor *x, double p, int axis) {
  if (p == 2) return tn_norm_root(tin_sum(tin_square(x), TIN_INTS(axis), TIN_KEEP_DIMS));
  if (p == 0) return tin_cast(tin_sum(tin_ne(x, tin_int(0)), TIN_INTS(axis), TIN_KEEP_DIMS), tin_dtype_of(x));
  if (isinf(p)) return (p > 0 ? tin_max : tin_min)(tin_abs(x), TIN_INTS(axis), TIN_KEEP_DIMS);

  tin_tensor *is_zero = tin_eq(x, tin_int(0));
  tin_tensor *powers = tin_pow(tn_avoiding(is_zero, tin_abs(x), 1), tin_float(p));
  tin_tensor *total = tin_sum(tin_where(is_zero, tin_float(pow(0, p)), powers), TIN_INTS(axis), TIN_KEEP_DIMS);
  tin_tensor *vanishes = tin_eq(total, tin_float(pow(0, p)));
  return tin_where(vanishes, tin_int(0), tin_pow(tn_avoiding(vanishes, total, 1), tin_float(1 / p)));
}

tin_tensor *tin_vector_norm(tin_tensor *x, double p, int axis) {
  if (!tn_check_axis("vector_norm", x, axis)) return NULL;
  tin_scope scope = tin_scope_begin();
  bool is_empty = tin_rank(x) > 0 && tin_size(x, axis) == 0;
  return tn_return_float(scope, tin_squeeze(p_norm(tn_widen(x), is_empty ? 0 : p, axis), axis), tin_dtype_of(x));
}

tin_tensor *tin_normalize(tin_tensor *x, double p, int axis, double eps) {
  if (!tn_check_axis("normalize", x, axis)) return NULL;
  tin_scope scope = tin_scope_begin();
  tin_tensor *wide = tn_widen(x);
  return tn_return_float(scope, tin_div(wide, tin_maximum(p_norm(wide, p, axis), tin_float(eps))), tin_dtype_of(x));
}
