/* Counting the elements that fall in each of a row of equal bins. */
#include "ops/ops.h"

tin_tensor *tin_histc(tin_tensor *x, int64_t bins, double low, double high) {
  if (!tn_check_tensor("histc", x)) return NULL;
  if (bins < 1 || !(low <= high) || !isfinite(high - low))
    return tn_fail(TIN_ERR_VALUE, "histc: cannot make %lld bins from %g to %g", (long long)bins, low, high);
  tin_scope scope = tin_scope_begin();
  tin_tensor *values = tin_flatten(tn_widen(tin_detach(x)), 0, -1), *first = tin_float(low), *last = tin_float(high);
  if (low == high) {
    values = tin_require(values, tin_isfinite(values), values, "histc: without a range, the elements must be finite");
    first = tin_min(values, TIN_ALL_AXES, TIN_DROP_DIMS);
    last = tin_max(values, TIN_ALL_AXES, TIN_DROP_DIMS);
    tin_tensor *margin = tin_eq(first, last);
    first = tin_sub(first, margin);
    last = tin_add(last, margin);
  }

  tin_tensor *inside = tin_bitwise_and(tin_ge(values, first), tin_le(values, last));
  tin_tensor *place = tin_div(tin_mul(tin_sub(values, first), tin_int(bins)), tin_sub(last, first));
  tin_tensor *bin = tin_clamp(tin_cast(tin_where(inside, place, tin_int(0)), tn_position_dtype(bins + 1)), tin_int(0),
                              tin_int(bins - 1));
  tin_tensor *zeros = tin_zeros(TIN_DIMS(bins), tn_position_dtype(tin_dim_add(tin_numel(x), 1)), tin_device_of(x));
  tin_tensor *counts = tn_scatter(zeros, 0, bin, tin_cast(inside, tin_dtype_of(zeros)), TIN_OP_ADD);
  return tin_scope_return(scope, tin_cast_checked(counts, tin_dtype_of(x), "histc: a count"));
}
