/* Rotary positions. */
#include "ops/ops.h"

/* (a, b) becomes (a cos - b sin, b cos + a sin), which is each element times cos plus its partner times a signed sin.
 */
static tin_tensor *rotate(tin_tensor *x, tin_tensor *cos, tin_tensor *sin, bool interleaved) {
  int pair_axis = interleaved ? -1 : -2;
  tin_dim half = tin_size(cos, -1);
  tin_tensor *pairs = tin_unflatten(x, -1, TIN_DIMS(interleaved ? half : 2, interleaved ? 2 : half));
  tin_tensor *sines = tin_unsqueeze(sin, pair_axis);
  sines = tin_where(tin_eq(tn_positions(2, !interleaved), tin_int(0)), tin_neg(sines), sines);
  tin_tensor *own = tin_mul(pairs, tin_unsqueeze(cos, pair_axis));
  return tin_flatten(tin_add(own, tin_mul(tin_flip(pairs, TIN_INTS(pair_axis)), sines)), -2, -1);
}

tin_tensor *tin_rotary(tin_tensor *x, tin_tensor *cos, tin_tensor *sin, bool interleaved) {
  if (!tn_check_rank("rotary", x, 1) || !tn_check_rank("rotary", cos, 1) || !tn_check_tensor("rotary", sin))
    return NULL;
  tin_dim n_rotated = tin_dim_mul(2, tin_size(cos, -1)), rest = tin_dim_sub(tin_size(x, -1), n_rotated);
  if (!tn_same_shape(cos, sin) || tin_dim_lo(rest) < 0)
    return tn_fail(TIN_ERR_VALUE, "rotary: cosines of shape %s and sines of %s do not fit pairs of the features of %s",
                   tn_shape_of(cos).text, tn_shape_of(sin).text, tn_shape_of(x).text);
  tin_scope scope = tin_scope_begin();
  tin_tensor *wide = tn_widen(x), *result = rotate(tin_narrow(wide, -1, 0, n_rotated), cos, sin, interleaved);
  if (rest != 0) result = tin_cat(TIN_TENSORS(result, tin_narrow(wide, -1, n_rotated, rest)), -1);
  return tn_return_float(scope, result, tin_dtype_of(x));
}
