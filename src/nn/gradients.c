/* What happens to gradients between `backward` and a step: clipping, and the undoing of a loss scale. The tensors of
 * one list may be on different devices. */
#include <string.h>

#include "ops/ops.h"

/* `number`, of rank 0, where it can meet `x`. */
static tin_tensor *near(tin_tensor *number, tin_tensor *x) {
  const char *from = tin_device_of(number), *to = tin_device_of(x);
  return from && to && strcmp(from, to) != 0 ? tin_to(number, to) : number;
}

/* Joins two numbers on the device of the first, if that has one. */
static tin_tensor *join(tin_tensor *(*op)(tin_tensor *, tin_tensor *), tin_tensor *so_far, tin_tensor *next) {
  return op(so_far, near(next, so_far));
}

static tin_tensor *joint_norm(tin_tensor *const *tensors, int count, double p) {
  tin_tensor *total = tin_const((tin_scalar){.f = 0}, TIN_FLOAT32);
  for (int i = 0; i < count; i++) {
    if (tin_numel(tensors[i]) == 0) continue;
    tin_tensor *size = tin_abs(tn_widen(tin_detach(tensors[i])));
    if (isinf(p)) {
      total = join(tin_maximum, total, tin_max(size, TIN_ALL_AXES, TIN_DROP_DIMS));
    } else {
      tin_tensor *powers = p == 2 ? tin_square(size) : tin_pow(size, tin_float(p));
      total = join(tin_add, total, tin_sum(powers, TIN_ALL_AXES, TIN_DROP_DIMS));
    }
  }
  return tin_contiguous(isinf(p) ? total : tin_pow(total, tin_float(1 / p)));
}

/* op(x, number) in at least float32, as the dtype of `x`. */
static tin_tensor *rescaled(tin_tensor *(*op)(tin_tensor *, tin_tensor *), tin_tensor *x, tin_tensor *number) {
  return tin_cast(op(tn_widen(x), near(number, x)), tin_dtype_of(x));
}

tin_tuple *tin_clip_norm(tin_tensor *const *gradients, int n_gradients, tin_tensor *max_norm, double p) {
  if (!tn_check_tensors("clip_norm", gradients, n_gradients)) return NULL;
  if (!(p > 0)) return tn_fail(TIN_ERR_VALUE, "clip_norm: the order of the norm must be positive, not %g", p);
  tin_scope scope = tin_scope_begin();
  tin_tensor **results = tn_tensor_array(n_gradients + 1);
  if (!results) return tin_scope_return(scope, NULL);
  tin_tensor *norm = results[n_gradients] = joint_norm(gradients, n_gradients, p);
  tin_tensor *limit = near(tin_reshape(max_norm, NULL, 0), norm);
  tin_tensor *factor = tin_minimum(tin_div(limit, tn_plus(norm, 1e-6)), tin_int(1));
  for (int i = 0; i < n_gradients; i++) results[i] = rescaled(tin_mul, gradients[i], factor);
  return tin_scope_return(scope, tin_tuple_of(results, n_gradients + 1));
}

tin_tuple *tin_unscale(tin_tensor *const *gradients, int n_gradients, tin_tensor *scale) {
  if (!tn_check_tensors("unscale", gradients, n_gradients)) return NULL;
  tin_scope scope = tin_scope_begin();
  tin_tensor **results = tn_tensor_array(n_gradients + 1), *finite = tin_bool(true);
  if (!results) return tin_scope_return(scope, NULL);
  scale = tin_detach(tin_reshape(scale, NULL, 0));
  for (int i = 0; i < n_gradients; i++) {
    results[i] = rescaled(tin_div, gradients[i], scale);
    finite = join(tin_bitwise_and, finite, tin_all(tin_isfinite(results[i]), TIN_ALL_AXES, TIN_DROP_DIMS));
  }
  results[n_gradients] = tin_contiguous(finite);
  return tin_scope_return(scope, tin_tuple_of(results, n_gradients + 1));
}

tin_status tin_update_loss_scale(tin_tensor *scale, tin_tensor *streak, tin_tensor *finite, double growth,
                                 double backoff, int64_t interval) {
  if (!(growth >= 1 && backoff > 0 && backoff <= 1 && interval > 0))
    return tin_fail(TIN_ERR_VALUE, "update_loss_scale: cannot grow by %g every %lld steps and back off by %g", growth,
                    (long long)interval, backoff);
  tin_scope scope = tin_scope_begin();
  finite = near(finite, scale);
  tin_tensor *count = tin_where(finite, tin_add(streak, tin_int(1)), tin_int(0));
  tin_tensor *is_due = tin_ge(count, tin_int(interval)), *grown = tn_times(scale, growth);
  tin_tensor *next = tin_where(tin_bitwise_and(is_due, tin_isfinite(grown)), grown, scale);
  bool assigned = tin_assign(scale, tin_where(finite, next, tn_times(scale, backoff))) &&
                  tin_assign(streak, tin_where(is_due, tin_int(0), count));
  tin_scope_end(scope);
  return assigned ? TIN_OK : tn_failure("update_loss_scale");
}

tin_status tin_assign_if(tin_tensor *condition, tin_tensor *const *tensors, int n_tensors, tin_tensor *const *values,
                         int n_values) {
  if (!tn_check_tensors("assign_if", tensors, n_tensors) || !tn_check_tensors("assign_if", values, n_values))
    return tn_failure("assign_if");
  if (n_values != n_tensors)
    return tin_fail(TIN_ERR_VALUE, "assign_if: there are %d values for %d tensors", n_values, n_tensors);
  tin_scope scope = tin_scope_begin();
  bool assigned = true;
  for (int i = 0; assigned && i < n_tensors; i++)
    assigned = tin_assign(tensors[i], tin_detach(tin_where(near(condition, tensors[i]), values[i], tensors[i])));
  tin_scope_end(scope);
  return assigned ? TIN_OK : tn_failure("assign_if");
}
