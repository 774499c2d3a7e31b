/* Convolutions, over any number of axes. Each is one contraction over views, with nothing made contiguous, which
 * leaves layouts and tiling to the scheduler. */
#include "ops/windows.h"

static bool check_operands(const char *op, tin_tensor *x, tin_tensor *weight, int64_t groups, bool transposed) {
  if (!tn_check_tensor(op, x) || !tn_check_concrete(op, weight, UINT32_MAX)) return false;
  if (tin_rank(weight) >= 3 && tin_rank(x) == tin_rank(weight) && groups >= 1 && tin_size(weight, 0) % groups == 0 &&
      tin_size(x, 1) == (transposed ? tin_size(weight, 0) : tin_dim_mul(groups, tin_size(weight, 1))))
    return true;
  return tn_fail(TIN_ERR_VALUE, "%s: an input of shape %s does not fit a weight of shape %s with groups = %lld", op,
                 tn_shape_of(x).text, tn_shape_of(weight).text, (long long)groups);
}

/* (a * b, c, kernel...) as (a, b, c, 1..., kernel...), with a 1 for each axis of positions. */
static tin_tensor *grouped_weight(tin_tensor *weight, int64_t groups) {
  tn_dims shape = {3, {groups, tin_size(weight, 0) / groups, tin_size(weight, 1)}};
  tn_dims_repeat(&shape, 1, tin_rank(weight) - 2);
  tn_dims_of_axes(&shape, weight, 2, tin_rank(weight));
  return tin_reshape(weight, TN_DIMS(shape));
}

static tin_tensor *add_bias(tin_tensor *x, tin_tensor *bias) {
  if (!x || !bias) return x;
  tn_dims along_channels = {1, {-1}};
  tn_dims_repeat(&along_channels, 1, tin_rank(x) - 2);
  return tin_add(x, tin_reshape(bias, TN_DIMS(along_channels)));
}

tin_tensor *tin_conv(tin_tensor *x, tin_tensor *weight, tin_tensor *bias, int64_t groups, const int64_t *stride,
                     int n_stride, const int64_t *dilation, int n_dilation, const int64_t *padding, int n_padding,
                     tin_dtype dtype) {
  if (!check_operands("conv", x, weight, groups, false)) return NULL;
  int rank = tin_rank(weight) - 2;
  tn_window_lists lists = {tin_shape(weight) + 2, rank, stride, n_stride, dilation, n_dilation, padding, n_padding};
  tn_windows windows;
  if (!tn_check_list("conv", stride, n_stride) || !tn_read_windows("conv", &lists, &windows)) return NULL;
  tin_scope scope = tin_scope_begin();
  tin_dtype working = dtype;
  if (dtype == TIN_AUTO) {
    x = tn_autocast(x);
    weight = tn_autocast(weight);
    bias = tn_autocast(bias);
    dtype = tn_total_dtype(tn_promoted_dtype(x, weight));
    working = tn_exact_dtype(dtype, tn_contraction_bound(x, weight, tn_reduced_count(weight, ~1u)));
  }

  /* The product is (batch, groups, outputs, inputs, positions..., kernel...). */
  x = tin_cast(x, tin_dtype_promote(tn_promoted_dtype(x, weight), working));
  tin_tensor *patches = tn_slide_windows("conv", tn_pad_for_windows(x, &windows, NULL), &windows);
  patches = tin_unflatten(patches, 1, TIN_DIMS(groups, 1, tin_size(weight, 1)));
  tin_tensor *sums =
      tn_contract(patches, grouped_weight(weight, groups), 1u << 3 | tn_last_axes(patches, rank), working);
  return tin_scope_return(scope, add_bias(tn_exact_total("conv", tin_flatten(sums, 1, 2), dtype), bias));
}

tin_tensor *tin_conv_transpose(tin_tensor *x, tin_tensor *weight, tin_tensor *bias, int64_t groups,
                               const int64_t *stride, int n_stride, const int64_t *dilation, int n_dilation,
                               const int64_t *padding, int n_padding, const int64_t *output_padding,
                               int n_output_padding) {
  if (!check_operands("conv_transpose", x, weight, groups, true)) return NULL;
  int rank = tin_rank(weight) - 2;
  tn_window_lists lists = {tin_shape(weight) + 2, rank, stride, n_stride, dilation, n_dilation, padding, n_padding};
  tn_windows windows;
  if (!tn_check_list("conv_transpose", stride, n_stride) ||
      !tn_check_list("conv_transpose", output_padding, n_output_padding) ||
      !tn_read_windows("conv_transpose", &lists, &windows))
    return NULL;
  if (n_output_padding != 1 && n_output_padding != rank)
    return tn_fail(TIN_ERR_VALUE, "conv_transpose: got %d output paddings for %d axes", n_output_padding, rank);
  tin_scope scope = tin_scope_begin();
  x = tn_autocast(x);
  weight = tn_autocast(weight);
  bias = tn_autocast(bias);

  /* The product is (batch, groups, inputs, outputs, positions..., kernel...). */
  tn_dims shape = {4, {tin_size(x, 0), groups, tin_size(x, 1) / groups, 1}};
  tn_dims_of_axes(&shape, x, 2, tin_rank(x));
  tn_dims_repeat(&shape, 1, rank);
  tin_dtype dtype = tn_total_dtype(tn_promoted_dtype(x, weight));
  tin_dtype working = tn_exact_dtype(dtype, tn_contraction_bound(x, weight, tn_reduced_count(weight, ~2u)));
  tin_tensor *stamps = tn_contract(tin_reshape(x, TN_DIMS(shape)), grouped_weight(weight, groups), 1u << 2, working);

  /* Each input position leaves a stamp the size of the kernel, and stamps add up where they overlap. */
  tn_dims trim = {0};
  for (int i = rank - 1; i >= 0; i--) {
    const tn_window_axis *axis = &windows.axes[i];
    tin_dim last_start = tin_dim_mul(tin_dim_sub(tin_size(x, 2 + i), 1), axis->stride);
    stamps = tin_fold(stamps, 3 + i, tin_dim_add(last_start, tn_window_span(axis)), axis->stride, axis->dilation);
    tn_dims_extend(&trim, TIN_DIMS(-axis->before, tin_dim_sub(output_padding[i % n_output_padding], axis->after)));
  }
  tin_tensor *result = tin_flatten(tin_pad(stamps, TN_DIMS(trim), false, TIN_PAD_CONSTANT, NULL), 1, 2);
  return tin_scope_return(scope, add_bias(tn_exact_total("conv_transpose", result, dtype), bias));
}
