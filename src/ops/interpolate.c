/* Resizing, one axis at a time, by gathering the input samples next to each output position. */
#include "ops/ops.h"

/* The elements of `axis` at `positions`, which runs along that axis. */
static tin_tensor *sample(tin_tensor *x, int axis, tin_tensor *positions) {
  tn_dims shape = tn_dims_of(x);
  shape.at[axis] = tin_size(positions, 0);
  tin_tensor *inside = tin_minimum(positions, tin_int(tin_size(x, axis) - 1));
  return tn_gather(x, axis, tin_expand(inside, TN_DIMS(shape)));
}

static tin_tensor *resize_nearest(tin_tensor *x, int axis, int64_t size, bool from_centers) {
  int64_t length = tin_size(x, axis);
  if (length > 0 && size % length == 0) return tin_repeat_interleave(x, size / length, axis);
  /* In float32, as PyTorch does it: exact arithmetic would now and then choose the other neighbour. */
  tin_tensor *place =
      tn_plus(tin_cast(tn_positions(size, tin_rank(x) - 1 - axis), TIN_FLOAT32), from_centers ? 0.5 : 0);
  return sample(x, axis, tin_cast(tn_times(place, (float)length / (float)size), tn_position_dtype(length)));
}

/* Output i lies at the exact fraction numerator / denominator of the way along the input. */
static tin_tensor *resize_linear(tin_tensor *x, int axis, int64_t size, bool align_corners) {
  int64_t length = tin_size(x, axis), denominator = align_corners ? TN_MAX(size - 1, 1) : 2 * size;
  tin_dtype dtype = tn_position_dtype(tin_dim_mul(2 * size, length + 1));
  tin_tensor *i = tin_cast(tn_positions(size, tin_rank(x) - 1 - axis), dtype);
  tin_tensor *numerator = align_corners ? tin_mul(i, tin_int(length - 1))
                                        : tin_relu(tin_add(tin_mul(i, tin_int(2 * length)), tin_int(length - size)));
  tin_tensor *left = tin_floordiv(numerator, tin_int(denominator));
  tin_tensor *weight =
      tin_div(tin_cast(tin_mod(numerator, tin_int(denominator)), tin_dtype_of(x)), tin_int(denominator));
  return tin_add(tin_mul(sample(x, axis, left), tin_sub(tin_int(1), weight)),
                 tin_mul(sample(x, axis, tin_add(left, tin_int(1))), weight));
}

tin_tensor *tin_interpolate(tin_tensor *x, const int64_t *size, int n_size, tin_resample mode, bool align_corners) {
  if (!tn_check_list("interpolate", size, n_size) || !tn_check_concrete("interpolate", x, tn_last_axes(x, n_size)))
    return NULL;
  bool fits = n_size >= 1 && n_size <= tin_rank(x);
  for (int i = 0; fits && i < n_size; i++) fits = size[i] > 0 && size[i] <= INT32_MAX && tin_size(x, i - n_size) > 0;
  if (!fits)
    return tn_fail(TIN_ERR_VALUE, "interpolate: cannot resize shape %s to %s", tn_shape_of(x).text,
                   tn_shape_text(size, n_size).text);
  bool linear = mode == TIN_RESAMPLE_LINEAR;
  if (align_corners && !linear) return tn_fail(TIN_ERR_VALUE, "interpolate: only the linear mode can align corners");

  tin_scope scope = tin_scope_begin();
  tin_tensor *resized = linear ? tn_widen(x) : x;
  for (int i = n_size - 1; i >= 0 && resized; i--) {
    int axis = tin_rank(x) - n_size + i;
    if (size[i] == tin_size(x, axis)) continue;
    resized = linear ? resize_linear(resized, axis, size[i], align_corners)
                     : resize_nearest(resized, axis, size[i], mode == TIN_RESAMPLE_NEAREST_EXACT);
  }
  if (linear && tin_dtype_of(x) == TIN_UINT8) resized = tin_round(resized); /* pixels */
  return tin_scope_return(scope, tn_fresh(tin_cast(resized, tin_dtype_of(x))));
}
