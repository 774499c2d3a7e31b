/* The operations of neural networks.
 *
 * Convolutions and pools work on the last axes of a tensor, any number of them. A list of strides, dilations or
 * paddings has one entry for all those axes or one for each. Paddings may also be a (before, after) pair for each,
 * from the last axis backwards. A bias, and any tensor called optional, may be NULL. */
#ifndef TINSMITH_NETWORK_H
#define TINSMITH_NETWORK_H

#include "primitives.h"

typedef enum tin_resample {
  TIN_RESAMPLE_LINEAR,
  TIN_RESAMPLE_NEAREST,
  TIN_RESAMPLE_NEAREST_EXACT,
  TIN_RESAMPLE_CUBIC
} tin_resample;
typedef enum tin_sampling { TIN_SAMPLING_NEAREST, TIN_SAMPLING_LINEAR, TIN_SAMPLING_CUBIC } tin_sampling;
/** What lies outside a sampled tensor: zeros, the nearest element of its border, or its mirror image. */
typedef enum tin_border { TIN_BORDER_ZEROS, TIN_BORDER_BORDER, TIN_BORDER_REFLECTION } tin_border;

/** x @ weight + bias, for a weight of shape (inputs, outputs); x * weight + bias if the weight is a vector. All three
 *  are first converted to `dtype`, unless that is TIN_AUTO.
 *  @python linear(self, weight, bias=None, dtype=None) */
TIN_API tin_tensor *tin_linear(tin_tensor *x, tin_tensor *weight, tin_tensor *bias, tin_dtype dtype);
/** Convolves `x` of shape (batch, inputs, ...) with `weight` of shape (outputs, inputs / groups, ...), over any number
 *  of axes. The result has `dtype`, or the promoted type for TIN_AUTO.
 *  @python conv2d(self, weight, bias=None, groups=1, stride=1, dilation=1, padding=0, dtype=None) */
TIN_API tin_tensor *tin_conv(tin_tensor *x, tin_tensor *weight, tin_tensor *bias, int64_t groups, const int64_t *stride,
                             int n_stride, const int64_t *dilation, int n_dilation, const int64_t *padding,
                             int n_padding, tin_dtype dtype);
/** The adjoint of a convolution, for `weight` of shape (inputs, outputs / groups, ...). `padding` is cut from the
 *  result, and `output_padding` is added to the end of each axis.
 *  @python conv_transpose2d(self, weight, bias=None, groups=1, stride=1, dilation=1, padding=0, output_padding=0) */
TIN_API tin_tensor *tin_conv_transpose(tin_tensor *x, tin_tensor *weight, tin_tensor *bias, int64_t groups,
                                       const int64_t *stride, int n_stride, const int64_t *dilation, int n_dilation,
                                       const int64_t *padding, int n_padding, const int64_t *output_padding,
                                       int n_output_padding);

/* Pools. `kernel` has a size for each pooled axis, and a NULL `stride` is the kernel. With `ceil_mode`, a last window
 * that overhangs the end counts too. */

/** The mean of each window. Padding counts as zeros if `count_padding`, and not at all otherwise.
 *  @python _core.avg_pool(x, kernel_size, stride?, dilation, padding, ceil_mode, count_include_pad) */
TIN_API tin_tensor *tin_avg_pool(tin_tensor *x, const int64_t *kernel, int n_kernel, const int64_t *stride,
                                 int n_stride, const int64_t *dilation, int n_dilation, const int64_t *padding,
                                 int n_padding, bool ceil_mode, bool count_padding);
/** The greatest element of each window. Among equal ones, the first gets the gradient.
 *  @python _core.max_pool(x, kernel_size, stride?, dilation, padding, ceil_mode) */
TIN_API tin_tensor *tin_max_pool(tin_tensor *x, const int64_t *kernel, int n_kernel, const int64_t *stride,
                                 int n_stride, const int64_t *dilation, int n_dilation, const int64_t *padding,
                                 int n_padding, bool ceil_mode);
/** Where the first greatest element of each window is: its position in the pooled axes, flattened, in the dtype
 *  that tin_argsort gives.
 *  @python _core.argmax_pool(x, kernel_size, stride?, dilation, padding, ceil_mode) */
TIN_API tin_tensor *tin_argmax_pool(tin_tensor *x, const int64_t *kernel, int n_kernel, const int64_t *stride,
                                    int n_stride, const int64_t *dilation, int n_dilation, const int64_t *padding,
                                    int n_padding, bool ceil_mode);
/** Puts pooled values of shape (batch, channels, ...) back at their `positions`, among zeros. The sizes are the last
 *  ones of `size`, or follow from the pool's arguments if that is NULL.
 *  @python _core.max_unpool(x, indices, kernel_size, stride?, dilation, padding, output_size?) */
TIN_API tin_tensor *tin_max_unpool(tin_tensor *x, tin_tensor *positions, const int64_t *kernel, int n_kernel,
                                   const int64_t *stride, int n_stride, const int64_t *dilation, int n_dilation,
                                   const int64_t *padding, int n_padding, const int64_t *size, int n_size);
/** The means of as many windows along each of the last axes as `size` says. They cover the axis, and may overlap.
 *  @python adaptive_avg_pool(self, output_size) */
TIN_API tin_tensor *tin_adaptive_avg_pool(tin_tensor *x, const int64_t *size, int n_size);
/** The greatest element of each adaptive window, and its position in the pooled axes, flattened.
 *  @python adaptive_max_pool(self, output_size) */
TIN_API tin_status tin_adaptive_max_pool(tin_tensor *x, const int64_t *size, int n_size, tin_tensor **values,
                                         tin_tensor **positions);

/* Resizing. */

/** Resizes the last axes to `size`. With `align_corners`, if linear or cubic, the end samples stay in place. */
TIN_API tin_tensor *tin_interpolate(tin_tensor *x, const tin_dim *size, int n_size, tin_resample mode,
                                    bool align_corners);
/** Resizes the last axes to `size`, as PyTorch does. With `align_corners` the end samples stay in place, and with
 *  `antialias` a smaller result is blurred as Pillow blurs it; both are for the linear and cubic modes. A `scale` for
 *  each axis, unless it is 0, spaces the samples in place of the ratio of the sizes.
 *  @python interpolate(self, size, mode="linear", align_corners=False, antialias=False, scale=()) */
TIN_API tin_tensor *tin_interpolate_ex(tin_tensor *x, const tin_dim *size, int n_size, tin_resample mode,
                                       bool align_corners, bool antialias, const double *scale, int n_scale);
/** The values between the elements of `axis`, at the vector `places`, for resizing by any convention. The filter is
 *  linear, or the cubic whose slope at a distance of 1 is `cubic_slope`, and is stretched by `width`, which is at least
 *  1. Past its ends the axis repeats them, or with `inside_only` is left out.
 *  @python resample_axis(self, axis, places, cubic=False, cubic_slope=-0.75, width=1.0, inside_only=False) */
TIN_API tin_tensor *tin_resample_axis(tin_tensor *x, int axis, tin_tensor *places, bool cubic, double cubic_slope,
                                      double width, bool inside_only);
/** Samples `x` of shape (batch, channels, ...) at the points of `grid`, of shape (batch, ..., coordinates), which gives
 *  (batch, channels) and then the grid's middle axes. A point's first coordinate runs along the last axis of `x`.
 *  -1 and 1 are the outer edges of the end elements, or their centers with `align_corners`.
 *  @python grid_sample(self, grid, mode="linear", padding_mode="zeros", align_corners=False) */
TIN_API tin_tensor *tin_grid_sample(tin_tensor *x, tin_tensor *grid, tin_sampling mode, tin_border border,
                                    bool align_corners);

/** (x - mean) * invstd * weight + bias, where those four run along `axes` of `x`. The weight is optional.
 *  @python batchnorm(self, weight?, bias?, mean, invstd, axis=1) */
TIN_API tin_tensor *tin_batchnorm(tin_tensor *x, tin_tensor *weight, tin_tensor *bias, tin_tensor *mean,
                                  tin_tensor *invstd, const int64_t *axes, int n_axes);
/** (x - mean) / sqrt(variance + eps), with both taken over `axes`.
 *  @python layernorm(self, axis=-1, eps=1e-05) */
TIN_API tin_tensor *tin_layernorm(tin_tensor *x, const int64_t *axes, int n_axes, double eps);
/** The p-norm along `axis`, which is dropped. For a `p` of 0, the count of the elements that are not 0.
 *  @python vector_norm(self, p=2.0, dim=-1) */
TIN_API tin_tensor *tin_vector_norm(tin_tensor *x, double p, int axis);
/** Divides `x` by its p-norm along `axis`, or by `eps` if that is greater.
 *  @python normalize(self, p=2.0, dim=1, eps=1e-12) */
TIN_API tin_tensor *tin_normalize(tin_tensor *x, double p, int axis, double eps);

/** dropout(softmax(scale * query @ key.T + mask)) @ value, for shapes (..., heads, length, features). The optional
 *  `mask` is added, or if it is bool, says which keys each query sees; a query that sees none gives 0. With `causal`,
 *  query i sees at most keys 0 to i. With `grouped`, each head of the keys and values serves a run of heads of the
 * query. A `scale` of NAN is 1 / sqrt(features).
 *  @python scaled_dot_product_attention(self, key, value, attn_mask=None, dropout_p=0.0, is_causal=False,
 *                                       enable_gqa=False, scale=None) */
TIN_API tin_tensor *tin_attention(tin_tensor *query, tin_tensor *key, tin_tensor *value, tin_tensor *mask,
                                  double dropout, bool causal, bool grouped, double scale);
/** Attention over a cache that many sequences share. `query` and the result are (batch, length, heads, features), and
 *  `keys` and `values` are tables of shape (rows, groups of heads, features). Sequence b attends to the rows that
 *  rows[b] lists. A negative one is hidden, and so is a key where the optional bool `mask`, which broadcasts to
 *  (batch, length, listed rows), is false. A row past the tables is hidden only if `out_of_range` is to ignore it.
 *  A `cap` other than 0 turns each score into cap * tanh(score / cap). The result has the dtype of `query`, and the
 *  rest is as for tin_attention.
 *  @python paged_attention(self, keys, values, rows, mask=None, scale=None, cap=0.0, out_of_range="raise") */
TIN_API tin_tensor *tin_paged_attention(tin_tensor *query, tin_tensor *keys, tin_tensor *values, tin_tensor *rows,
                                        tin_tensor *mask, double scale, double cap, tin_out_of_range out_of_range);

#endif
