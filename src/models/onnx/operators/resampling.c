/* Resize and its kin. Where each output lies on the input depends only on the shapes and on ONNX's conventions. */
#include "models/onnx/operator.h"

#include <math.h>

typedef enum transformation {
  HALF_PIXEL,
  SYMMETRIC,
  PYTORCH,
  ALIGN_CORNERS,
  ASYMMETRIC,
  TF_HALF_PIXEL,
  CROP
} transformation;
typedef enum rounding { PREFER_FLOOR, PREFER_CEIL, FLOOR, CEIL } rounding;

/* One axis, which goes from `length` to `size`. A place that falls on a pixel must not be rounded below it. So a scale
 * that follows from sizes is kept as the fraction `over` / `under`, and one that the model stores is divided by in its
 * own float32, where 4 / 0.8 is 5. */
typedef struct resized_axis {
  int axis;
  tin_dim length, size;
  tin_dim over, under; /* 0 if the scale is stored */
  float scale;         /* NaN if it is symbolic */
  double region[2];
} resized_axis;

/* The places of the outputs, as numerators over one denominator. Without a denominator they are floats. */
typedef struct places {
  tin_tensor *numerators;
  tin_dim denominator;
} places;

static tin_tensor *line(tin_tensor *i, tin_dim slope, tin_dim offset) {
  return tin_add(tin_mul(i, tin_from_dim(slope)), tin_from_dim(offset));
}

static places exact_places(const resized_axis *a, transformation mode) {
  tin_tensor *i = tin_iota(a->size, TIN_INT64);
  tin_dim over = a->over, under = a->under, twice_under = tin_dim_mul(2, under), twice_over = tin_dim_mul(2, over);
  tin_dim centering = tin_dim_sub(under, over);
  if (mode == SYMMETRIC)
    centering = tin_dim_add(centering, tin_dim_sub(tin_dim_mul(a->length, over), tin_dim_mul(a->size, under)));
  switch (mode) {
  case ALIGN_CORNERS: return (places){line(i, tin_dim_sub(a->length, 1), 0), tin_dim_max(tin_dim_sub(a->size, 1), 1)};
  case ASYMMETRIC: return (places){line(i, under, 0), over};
  case TF_HALF_PIXEL: return (places){line(i, twice_under, under), twice_over};
  default: return (places){line(i, twice_under, centering), twice_over};
  }
}

static places find_places(const resized_axis *a, transformation mode, tin_dtype dtype) {
  if (mode == PYTORCH && a->size == 1) mode = ASYMMETRIC;
  if (mode == CROP) {
    tin_tensor *share = a->size == 1 ? tin_full(TIN_DIMS(1), tin_float(0.5), dtype, NULL)
                                     : tin_div(tin_iota(a->size, dtype), tin_from_dim(tin_dim_sub(a->size, 1)));
    share = tin_add(tin_mul(share, tin_float(a->region[1] - a->region[0])), tin_float(a->region[0]));
    return (places){tin_mul(share, tin_from_dim(tin_dim_sub(a->length, 1)))};
  }
  if (a->over || mode == ALIGN_CORNERS) return exact_places(a, mode);
  tin_tensor *i = tin_iota(a->size, TIN_FLOAT32), *scale = tin_float(a->scale), *half = tin_float(0.5);
  if (mode == ASYMMETRIC) return (places){tin_div(i, scale)};
  tin_tensor *place = tin_div(tin_add(i, half), scale);
  if (mode == SYMMETRIC) {
    tin_tensor *reach = tin_div(tin_cast(tin_from_dim(a->size), TIN_FLOAT32), scale);
    place = tin_add(place, tin_mul(tin_sub(tin_from_dim(a->length), reach), half));
  }
  return (places){mode == TF_HALF_PIXEL ? place : tin_sub(place, half)};
}

static tin_tensor *as_floats(places p, tin_dtype dtype) {
  tin_tensor *numerators = tin_cast(p.numerators, dtype);
  return p.denominator ? tin_div(numerators, tin_from_dim(p.denominator)) : numerators;
}

static tin_tensor *nearest_pixels(places p, rounding way) {
  bool goes_up = way == CEIL || way == PREFER_FLOOR; /* ceil(x) is -floor(-x) */
  tin_tensor *x = goes_up ? tin_neg(p.numerators) : p.numerators;
  bool adds_half = way == PREFER_FLOOR || way == PREFER_CEIL;
  if (p.denominator)
    x = tin_floordiv(line(x, 2, adds_half ? p.denominator : 0), tin_from_dim(tin_dim_mul(2, p.denominator)));
  else
    x = tin_floor(adds_half ? tin_add(x, tin_float(0.5)) : x);
  return tin_cast(goes_up ? tin_neg(x) : x, TIN_INT32);
}

/* Enlarging by a whole factor only repeats each pixel, under most conventions, which needs no gather. */
static bool repeats_pixels(const resized_axis *a, transformation mode, rounding way) {
  if (!(a->scale >= 1 && a->scale <= 1024) || a->scale != floorf(a->scale) ||
      a->size != tin_dim_mul(a->length, (tin_dim)a->scale))
    return false;
  if (mode == ASYMMETRIC || mode == TF_HALF_PIXEL) return way == FLOOR;
  return mode <= PYTORCH && way <= PREFER_CEIL;
}

static tin_tensor *take_nearest(tin_tensor *x, const resized_axis *a, transformation mode, rounding way) {
  if (repeats_pixels(a, mode, way)) return tin_repeat_interleave(x, (tin_dim)a->scale, a->axis);
  tin_tensor *pixels = tin_clamp(nearest_pixels(find_places(a, mode, TIN_FLOAT32), way), tin_int(0),
                                 tin_from_dim(tin_dim_sub(a->length, 1)));
  tn_onnx_dims shape = tn_onnx_shape_of(x);
  shape.at[a->axis] = a->size;
  return tin_gather_ex(x, a->axis,
                       tin_expand(tn_onnx_with_trailing_axes(pixels, shape.count - 1 - a->axis), TN_ONNX_DIMS(shape)),
                       TIN_OUT_OF_RANGE_IGNORE);
}

static void set_ratio(resized_axis *a, tin_dim over, tin_dim under) {
  a->over = over;
  a->under = under;
  tin_dim factor = tin_dim_floordiv(over, under);
  if (!tin_dim_is_symbolic(over) && !tin_dim_is_symbolic(under))
    a->scale = (float)over / (float)under;
  else
    a->scale = over == under                                                        ? 1
               : !tin_dim_is_symbolic(factor) && tin_dim_mul(factor, under) == over ? (float)factor
                                                                                    : NAN;
}

static void size_from_scale(tn_onnx_call *c, resized_axis *a, float scale) {
  a->scale = scale;
  if (!(scale > 0 && scale < 0x1p31f))
    tn_onnx_refuse(c, TIN_ERR_VALUE, "a scale cannot be %g", scale);
  else if (scale == floorf(scale))
    a->size = tin_dim_mul(a->length, (tin_dim)scale);
  else if (!tin_dim_is_symbolic(a->length))
    a->size = (tin_dim)fminf((float)a->length * scale, 0x1p62f);
  else if (scale * 1024 == floorf(scale * 1024))
    a->size = tin_dim_floordiv(tin_dim_mul(a->length, (tin_dim)(scale * 1024)), 1024);
  else
    tn_onnx_refuse(c, TIN_ERR_UNSUPPORTED, "a symbolic size cannot be scaled by %g", scale);
}

static void keep_aspect_ratio(tn_onnx_call *c, resized_axis *axes, int count, bool at_least) {
  resized_axis common = axes[0];
  for (int i = 0; i < count; i++) {
    if (tin_dim_is_symbolic(axes[i].length) || tin_dim_is_symbolic(axes[i].size))
      tn_onnx_refuse(c, TIN_ERR_UNSUPPORTED, "an aspect ratio cannot be symbolic");
    if (at_least ? axes[i].scale > common.scale : axes[i].scale < common.scale) common = axes[i];
  }
  for (int i = 0; i < count; i++) {
    set_ratio(&axes[i], common.over, common.under);
    axes[i].size = tin_dim_floordiv(tin_dim_add(tin_dim_mul(tin_dim_mul(2, common.over), axes[i].length), common.under),
                                    tin_dim_mul(2, common.under));
  }
}

static int read_axes(tn_onnx_call *c, const tin_tensor *x, bool is_old, bool crops, resized_axis *axes) {
  tn_onnx_dims listed = tn_onnx_find_attribute(c, "axes") ? tn_onnx_ints(c, TN_ONNX_NO_INPUT, "axes")
                                                          : tn_onnx_axes(0, tin_rank(x)),
               sizes = tn_onnx_sizes(c, 3, NULL);
  const tn_onnx_value *scales = sizes.count ? NULL : tn_onnx_setting(c, is_old ? 1 : 2, "scales"),
                      *roi = crops ? tn_onnx_setting(c, 1, NULL) : NULL;
  int count = listed.count;
  if (count > tin_rank(x) || (scales ? scales->count : sizes.count) != count || (roi && roi->count != 2 * count))
    tn_onnx_refuse(c, TIN_ERR_VALUE, "it needs a scale or a size for each of %d axes", count);
  for (int i = 0; c->failure == TIN_OK && i < count; i++) {
    resized_axis *a = &axes[i];
    *a = (resized_axis){tn_onnx_axis(c, listed.at[i], tin_rank(x)), .size = sizes.at[i], .region = {0, 1}};
    a->length = tin_size(x, a->axis);
    for (int end = 0; roi && end < 2; end++) a->region[end] = tn_onnx_float_at(roi, end * count + i);
    if (scales)
      size_from_scale(c, a, (float)tn_onnx_float_at(scales, i));
    else
      set_ratio(a, a->size, a->length);
  }
  int policy = tn_onnx_choice(c, "keep_aspect_ratio_policy", "stretch not_larger not_smaller");
  if (c->failure == TIN_OK && policy && sizes.count) keep_aspect_ratio(c, axes, count, policy == 2);
  return c->failure == TIN_OK ? count : 0;
}

static bool keeps_every_size(const resized_axis *axes, int count) {
  for (int i = 0; i < count; i++)
    if (axes[i].size != axes[i].length) return false;
  return true;
}

/* ONNX Runtime cuts off the fractions of a plain linear filter. The margin keeps 254.99998 from becoming 254. */
static tin_tensor *whole_numbers(tin_tensor *y, bool cuts) {
  return cuts ? tin_trunc(tin_add(y, tin_mul(tin_sign(y), tin_float(1e-4)))) : tin_round(y);
}

static tin_tensor *resize_as(tn_onnx_call *c, bool is_old) {
  enum { NEAREST, LINEAR, BILINEAR, CUBIC } filter = tn_onnx_choice(c, "mode", "nearest linear bilinear cubic");
  transformation mode =
      is_old ? ASYMMETRIC
             : (transformation)tn_onnx_choice(c, "coordinate_transformation_mode",
                                              "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners "
                                              "asymmetric tf_half_pixel_for_nn tf_crop_and_resize");
  rounding way = tn_onnx_choice(c, "nearest_mode", "round_prefer_floor round_prefer_ceil floor ceil");
  tin_tensor *x = tn_onnx_input(c, 0), *y = x, *is_outside = NULL;
  tin_dtype working = tin_dtype_of(x) == TIN_FLOAT64 ? TIN_FLOAT64 : TIN_FLOAT32;
  resized_axis axes[TIN_MAX_RANK] = {0};
  int count = read_axes(c, x, is_old, mode == CROP, axes);
  if (mode != CROP && keeps_every_size(axes, count)) return x; /* whatever the scales, as in ONNX Runtime and PyTorch */
  for (const resized_axis *a = axes; a < axes + count; a++) {
    if (a->size == a->length && (a->scale == 1 || a->size == 0) && a->region[0] == 0 && a->region[1] == 1) continue;
    tin_tensor *where = filter != NEAREST || mode == CROP ? as_floats(find_places(a, mode, working), working) : NULL;
    if (mode == CROP) {
      tin_tensor *misses =
          tin_bitwise_or(tin_lt(where, tin_int(0)), tin_gt(where, tin_from_dim(tin_dim_sub(a->length, 1))));
      is_outside = tn_onnx_checked(
          c, tn_onnx_add_optional(tn_onnx_with_trailing_axes(misses, tin_rank(x) - 1 - a->axis), is_outside));
    }
    if (filter == NEAREST) {
      y = take_nearest(y, a, mode, !is_old ? way : a->scale < 1 ? CEIL : FLOOR); /* as ONNX Runtime does */
      continue;
    }
    double width = !tn_onnx_int(c, "antialias", 0) || a->scale >= 1 ? 1
                   : a->over                                        ? (double)a->under / (double)a->over
                                                                    : 1 / (double)a->scale;
    if (width != 1 && isnan(a->scale))
      return tn_onnx_refuse(c, TIN_ERR_UNSUPPORTED, "antialias cannot take a symbolic size");
    y = tin_resample_axis(tin_cast(y, working), a->axis, where, filter == CUBIC,
                          tn_onnx_float(c, "cubic_coeff_a", -0.75), width, tn_onnx_int(c, "exclude_outside", 0));
  }
  if (is_outside) y = tin_where(is_outside, tin_float(tn_onnx_float(c, "extrapolation_value", 0)), y);
  if (!tin_dtype_is_float(tin_dtype_of(x)) && tin_dtype_of(y) != tin_dtype_of(x))
    y = whole_numbers(y, filter != CUBIC && !tn_onnx_int(c, "antialias", 0));
  return tin_cast(y, tin_dtype_of(x));
}

static tin_tensor *resize(tn_onnx_call *c) { return resize_as(c, c->node->opset < 11); }

static tin_tensor *upsample(tn_onnx_call *c) { return resize_as(c, true); }

static tin_tensor *grid_sample(tn_onnx_call *c) {
  static const tin_sampling filters[] = {TIN_SAMPLING_LINEAR, TIN_SAMPLING_LINEAR, TIN_SAMPLING_NEAREST,
                                         TIN_SAMPLING_CUBIC, TIN_SAMPLING_CUBIC};
  static const tin_border borders[] = {TIN_BORDER_ZEROS, TIN_BORDER_BORDER, TIN_BORDER_REFLECTION};
  tin_tensor *x = tn_onnx_input(c, 0);
  tin_tensor *y = tin_grid_sample(
      x, tn_onnx_input(c, 1), filters[tn_onnx_choice(c, "mode", "linear bilinear nearest cubic bicubic")],
      borders[tn_onnx_choice(c, "padding_mode", "zeros border reflection")], tn_onnx_int(c, "align_corners", 0));
  return tin_cast(y, tin_dtype_of(x));
}

static tin_tensor *affine_grid(tn_onnx_call *c) {
  tin_tensor *theta = tn_onnx_input(c, 0);
  tn_onnx_dims shape = tn_onnx_sizes(c, 1, NULL);
  int rank = shape.count - 2;
  if (!tn_onnx_has_rank(c, theta, 3, 3) || (rank != 2 && rank != 3))
    return tn_onnx_refuse(c, TIN_ERR_VALUE, "the size must have 4 or 5 entries");
  for (int i = 0; i < rank; i++) theta = tin_unsqueeze(theta, 1);
  tin_tensor *grid = tn_onnx_select(theta, -1, rank);
  for (int i = 0; i < rank; i++) { /* the first coordinate runs along the last axis */
    tin_dim size = shape.at[shape.count - 1 - i],
            width = tn_onnx_int(c, "align_corners", 0) ? tin_dim_max(tin_dim_sub(size, 1), 1) : size;
    tin_tensor *along =
        tin_div(line(tin_iota(size, tin_dtype_of(theta)), 2, tin_dim_sub(1, size)), tin_from_dim(width));
    grid = tin_add(grid, tin_mul(tn_onnx_select(theta, -1, i), tn_onnx_with_trailing_axes(along, i + 1)));
  }
  return grid;
}

const tn_onnx_operator tn_onnx_resampling_operators[] = {
    {"Resize", 4,
     "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value "
     "keep_aspect_ratio_policy mode nearest_mode",
     resize, .settings = TN_ONNX_FROM(1)},
    {"Upsample", 2, "mode scales", upsample, .settings = TN_ONNX_AT(1)},
    {"GridSample", 2, "align_corners mode padding_mode", grid_sample},
    {"com.microsoft.GridSample", 2, "align_corners mode padding_mode", grid_sample},
    {"AffineGrid", 2, "align_corners", affine_grid, .settings = TN_ONNX_AT(1)},
    {0},
};
