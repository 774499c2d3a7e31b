/* Resizing, one axis at a time. Each result mixes the elements around its place on the input's axis, its taps. */
#include <string.h>

#include "ops/ops.h"

/* The elements of `axis` at the vector `positions`, and 0 for those outside it. */
static tin_tensor *take(tin_tensor *x, int axis, tin_tensor *positions) {
  if (!x || !positions) return NULL;
  tn_dims along = {1, {tin_size(positions, 0)}}, shape = tn_dims_of(x);
  tn_dims_repeat(&along, 1, tin_rank(x) - 1 - axis);
  shape.at[axis] = along.at[0];
  return tn_gather(x, axis, tin_expand(tin_reshape(positions, TN_DIMS(along)), TN_DIMS(shape)));
}

/* Likewise, but each position is first moved inside the axis. */
static tin_tensor *sample(tin_tensor *x, int axis, tin_tensor *positions) {
  if (!x || !positions) return NULL;
  tin_tensor *inside = tin_minimum(tin_relu(positions), tin_from_dim(tin_dim_sub(tin_size(x, axis), 1)));
  if (tin_dim_lo(tin_size(x, axis)) < 1) { /* an axis that turns out empty gives zeros */
    tn_dims widths = {0};
    tn_dims_repeat(&widths, 0, 2 * (tin_rank(x) - axis) - 1);
    tn_dims_push(&widths, 1);
    x = tin_pad(x, TN_DIMS(widths), false, TIN_PAD_CONSTANT, tin_int(0));
    inside = tin_relu(inside);
  }
  return take(x, axis, inside);
}

/* `taps` and `weights` are (results, taps). Without weights there is one tap. */
static tin_tensor *sum_taps(tin_tensor *x, int axis, tin_tensor *taps, tin_tensor *weights) {
  if (!taps) return NULL;
  tin_tensor *samples = sample(x, axis, tin_flatten(taps, 0, 1));
  if (!samples || !weights) return samples;
  tn_dims shape = tn_dims_of(taps);
  samples = tin_unflatten(samples, axis, TN_DIMS(shape));
  tn_dims_repeat(&shape, 1, tin_rank(x) - 1 - axis);
  return tin_sum(tin_mul(samples, tin_reshape(weights, TN_DIMS(shape))), TIN_INTS(axis + 1), TIN_DROP_DIMS);
}

/* Where results lie evenly, those that read element j are among the `count` from ceil(start + j * rate) on. */
typedef struct readers {
  int64_t count; /* 0 if that is not known */
  double start, rate;
} readers;

/* Result i lies at origin + i * step, and reads the `span` elements that end `ahead` after its place. The last element
 * also has the results that lie past the end. The slack covers the rounding of places in float32. */
static readers find_readers(tin_dim length, tin_dim size, double origin, double step, int ahead, int span) {
  if (tin_dim_is_symbolic(length) || tin_dim_is_symbolic(size)) return (readers){0};
  if (step == 0) return (readers){size};
  double overshoot = fmax(origin + (double)(size - 1) * step - (double)(length - 1 - ahead + span), 0);
  double slack = 0x1p-20 * ((double)size + (double)(length + span) / step);
  double count = ceil((span + overshoot) / step + 2 * slack);
  if (count >= (double)size) return (readers){size};
  return (readers){(int64_t)count, -(ahead + origin) / step - slack, 1 / step};
}

enum { AXIS, COUNT, START, RATE, N_ATTRIBUTES };

static void resize_body(tn_named_operands *call) {
  tin_tensor *weights = call->n_inputs > 2 ? call->inputs[2] : NULL;
  call->outputs[0] = sum_taps(call->inputs[0], (int)call->attributes[AXIS].i, call->inputs[1], weights);
}

/* Each element gathers from its readers, which needs no scatter. */
static void resize_gradient(const tn_named_operands *call, tin_tensor *const *output_gradients, const bool *wanted,
                            tin_tensor **input_gradients) {
  if (!wanted[0]) return;
  const tin_scalar *given = call->attributes;
  int axis = (int)given[AXIS].i;
  tin_tensor *x = call->inputs[0], *taps = call->inputs[1];
  tin_dim length = tin_size(x, axis), size = tin_size(taps, 0);
  tin_tensor *first = tn_plus(tn_times(tin_cast(tn_positions(length, 1), TIN_FLOAT32), given[RATE].f), given[START].f);
  first = tin_minimum(tin_relu(tin_ceil(first)), tin_float(2 * (double)size));
  tin_tensor *candidates = tin_add(tin_cast(first, tn_position_dtype(4 * size)), tn_positions(given[COUNT].i, 0));
  tin_tensor *flat = tin_flatten(candidates, 0, 1);

  tn_dims shape = {2, {length, given[COUNT].i}};
  taps = tin_minimum(tin_relu(tin_unflatten(sample(taps, 0, flat), 0, TN_DIMS(shape))), tin_int(length - 1));
  tin_tensor *hits = tin_eq(taps, tn_positions(length, 2)); /* (elements, candidates, taps) */
  tin_tensor *reads = tin_bitwise_and(tin_any(hits, TIN_INTS(2), TIN_DROP_DIMS), tin_lt(candidates, tin_int(size)));
  tin_tensor *sources = tin_flatten(tin_where(reads, candidates, tin_int(-1)), 0, 1);
  tin_tensor *terms = tin_unflatten(take(output_gradients[0], axis, sources), axis, TN_DIMS(shape));
  tn_dims along = shape;
  tn_dims_repeat(&along, 1, tin_rank(x) - 1 - axis);
  if (call->n_inputs > 2) {
    tin_tensor *weights = tin_unflatten(sample(call->inputs[2], 0, flat), 0, TN_DIMS(shape));
    weights = tin_sum(tin_where(hits, weights, tin_int(0)), TIN_INTS(2), TIN_DROP_DIMS);
    /* The mask changes no value, but a bare sum of products would stay a loop on a GPU, however short. */
    terms = tin_where(tin_ge(tin_reshape(sources, TN_DIMS(along)), tin_int(0)),
                      tin_mul(terms, tin_reshape(weights, TN_DIMS(along))), tin_int(0));
  }
  input_gradients[0] = tin_sum(terms, TIN_INTS(axis + 1), TIN_DROP_DIMS);
}

static tin_tensor *resize_by_taps(tin_tensor *x, int axis, tin_tensor *taps, tin_tensor *weights, readers r) {
  static const tn_named_op op = {"resize", resize_body, resize_gradient};
  /* A CPU scatters a few weighted taps in less time than it searches the readers. */
  const char *device = tin_device_of(x);
  bool scatters = r.count == 0 || (weights && device && strncmp(device, "CPU", 3) == 0);
  if (scatters || !tin_dtype_is_float(tin_dtype_of(x))) return sum_taps(x, axis, taps, weights);
  tin_scalar attributes[N_ATTRIBUTES] = {[AXIS].i = axis, [COUNT].i = r.count, [START].f = r.start, [RATE].f = r.rate};
  tin_tensor *inputs[] = {x, taps, weights}, *resized;
  tn_named_call(&op, attributes, N_ATTRIBUTES, inputs, weights ? 3 : 2, &resized, 1);
  return resized;
}

typedef struct filter {
  bool cubic;
  double cubic_slope; /* at a distance of 1 */
  double width;       /* 1, or more to blur away what a smaller result cannot hold */
  bool inside_only;   /* taps past the ends are left out, and do not repeat the end */
  readers readers;
} filter;

/* `side` is -1 for a tap at or before the place and 1 for one after it, so that a place on a tap has a gradient. */
static tin_tensor *tap_weight(filter f, tin_tensor *offset, tin_tensor *fraction) {
  tin_tensor *side = tn_side_of(tin_sub(offset, tin_int(1)));
  tin_tensor *distance = tn_times(tin_mul(tin_sub(offset, fraction), side), 1 / f.width),
             *is_near = tin_le(distance, tin_int(1));
  if (!f.cubic) return tin_where(is_near, tin_sub(tin_int(1), distance), tin_int(0));
  tin_tensor *slope = tn_plus(tn_times(distance, f.cubic_slope + 2), -(f.cubic_slope + 3));
  tin_tensor *near = tn_plus(tin_mul(slope, tin_square(distance)), 1);
  tin_tensor *far = tin_mul(tn_plus(distance, -1), tin_square(tin_relu(tin_sub(tin_int(2), distance))));
  return tin_where(is_near, near, tn_times(far, f.cubic_slope));
}

/* Result i lies at whole[i] + fraction[i]. The two are apart so that a long axis costs the fraction no digits. */
static tin_tensor *mix(tin_tensor *x, int axis, tin_tensor *whole, tin_tensor *fraction, filter f) {
  if (!x || !whole) return NULL;
  int64_t reach = (int64_t)ceil((f.cubic ? 2 : 1) * f.width);
  tin_tensor *offsets = tin_add(tn_positions(2 * reach, 0), tin_int(1 - reach));
  tin_tensor *taps = tin_add(tin_unsqueeze(whole, 1), offsets); /* (results, taps) */
  tin_tensor *weights = tap_weight(f, offsets, tin_unsqueeze(fraction, 1));
  if (f.inside_only) weights = tin_mul(weights, tn_is_within(taps, tin_from_dim(tin_size(x, axis))));
  if (f.inside_only || f.width != 1) weights = tin_div(weights, tin_sum(weights, TIN_INTS(1), TIN_KEEP_DIMS));
  return weights ? resize_by_taps(x, axis, taps, weights, f.readers) : NULL;
}

static tin_tensor *mix_at(tin_tensor *x, int axis, tin_tensor *places, filter f) {
  if (!x) return NULL;
  tin_tensor *whole = tin_floor(places), *fraction = tin_cast(tin_sub(places, whole), tin_dtype_of(x));
  /* Further out, all taps are past the end anyway, and the cast would overflow. */
  double length = (double)tin_dim_hi(tin_size(x, axis)), margin = 2 * f.width + 2;
  whole = tin_minimum(tin_maximum(whole, tin_float(-margin)), tin_float(length + margin));
  return mix(x, axis, tin_cast(whole, tn_position_dtype((int64_t)(2 * (length + margin)))), fraction, f);
}

tin_tensor *tin_resample_axis(tin_tensor *x, int axis, tin_tensor *places, bool cubic, double cubic_slope, double width,
                              bool inside_only) {
  const char *op = "resample_axis";
  if (!tn_check_rank(op, x, 1) || !tn_check_axis(op, x, axis) || !tn_check_tensor(op, places)) return NULL;
  axis = tn_axis_of(x, axis);
  if (tin_rank(places) != 1 || tin_size(x, axis) == 0 || !(width >= 1 && width <= INT32_MAX))
    return tn_fail(TIN_ERR_VALUE, "%s: cannot sample axis %d of shape %s at places of shape %s with a width of %g", op,
                   axis, tn_shape_of(x).text, tn_shape_of(places).text, width);
  tin_scope scope = tin_scope_begin();
  tin_tensor *mixed = mix_at(tn_widen(x), axis, tn_widen(places), (filter){cubic, cubic_slope, width, inside_only});
  return tn_return_float(scope, mixed, tin_dtype_of(x));
}

/* PyTorch's conventions for the places. */

typedef struct resizing {
  tin_resample mode;
  bool align_corners, antialias;
  tin_dim size;
  double scale; /* 0 to take it from the sizes */
} resizing;

/* Whether a scale moves the samples of an axis that keeps its size, as 1.1 does with 7 elements. */
static bool moves_equal_sizes(resizing r) {
  return r.scale > 0 && r.scale != 1 && r.mode != TIN_RESAMPLE_LINEAR && !r.align_corners && !r.antialias;
}

/* The distance between results for a given scale. The sizes may turn out equal only at launch. */
static tin_tensor *scaled_step(tin_dim length, resizing r, tin_dtype dtype) {
  tin_tensor *step = tin_cast(tin_float(1 / r.scale), dtype);
  if (moves_equal_sizes(r) || (!tin_dim_is_symbolic(length) && !tin_dim_is_symbolic(r.size))) return step;
  return tin_where(tin_eq(tin_from_dim(length), tin_from_dim(r.size)), tin_int(1), step);
}

static tin_tensor *resize_nearest(tin_tensor *x, int axis, resizing r) {
  tin_dim length = tin_size(x, axis);
  int64_t times = tin_dim_hi(r.size) / tin_dim_hi(length);
  if (tin_dim_mul(length, times) == r.size && (r.scale == 0 || r.scale == (double)times))
    return tin_repeat_interleave(x, times, axis);
  /* In float32, as PyTorch does it: exact arithmetic would now and then choose the other neighbour. */
  tin_tensor *step =
      r.scale > 0 ? scaled_step(length, r, TIN_FLOAT32)
                  : tin_div(tin_cast(tin_from_dim(length), TIN_FLOAT32), tin_cast(tin_from_dim(r.size), TIN_FLOAT32));
  double center = r.mode == TIN_RESAMPLE_NEAREST_EXACT ? 0.5 : 0;
  tin_tensor *i = tn_plus(tin_cast(tn_positions(r.size, 0), TIN_FLOAT32), center);
  tin_tensor *taps = tin_unsqueeze(tin_cast(tin_mul(i, step), tn_position_dtype(length)), 1);
  double distance = r.scale > 0 ? 1 / r.scale : (double)length / (double)r.size;
  return resize_by_taps(x, axis, taps, NULL, find_readers(length, r.size, center * distance, distance, 0, 1));
}

static tin_tensor *resize_smoothly(tin_tensor *x, int axis, resizing r) {
  tin_dim length = tin_size(x, axis);
  /* The results lie `rise / run` apart. */
  tin_dim rise = !r.align_corners ? length : r.size == 1 ? 0 : tin_dim_sub(length, 1);
  tin_dim run = tin_dim_max(tin_dim_sub(r.size, r.align_corners), 1);
  bool is_scaled = r.scale > 0 && !r.align_corners, is_centered = !r.align_corners || r.antialias;
  if (r.antialias && !is_scaled && (tin_dim_is_symbolic(rise) || tin_dim_is_symbolic(run)))
    return tn_fail(TIN_ERR_VALUE, "interpolate: to antialias a symbolic size, give a scale and do not align corners");
  double step = is_scaled ? 1 / r.scale : (double)rise / (double)run;
  filter f = {r.mode == TIN_RESAMPLE_CUBIC, r.antialias ? -0.5 : -0.75, r.antialias ? fmax(step, 1) : 1, r.antialias};
  int reach = f.cubic ? 2 : 1;
  if (f.width == 1) f.readers = find_readers(length, r.size, is_centered ? (step - 1) / 2 : 0, step, reach, 2 * reach);
  if (is_scaled) {
    tin_tensor *centers = tn_plus(tin_cast(tn_positions(r.size, 0), tin_dtype_of(x)), 0.5);
    return mix_at(x, axis, tn_plus(tin_mul(centers, scaled_step(length, r, tin_dtype_of(x))), -0.5), f);
  }
  tin_dim most = tin_dim_mul(tin_dim_mul(r.size, 2), tin_dim_add(length, 1));
  tin_tensor *i = tin_cast(tn_positions(r.size, 0), tn_position_dtype(most)),
             *denominator = tin_from_dim(tin_dim_mul(run, 2));
  tin_tensor *numerator =
      tin_add(tin_mul(i, tin_from_dim(tin_dim_mul(rise, 2))), tin_from_dim(is_centered ? tin_dim_sub(rise, run) : 0));
  tin_tensor *fraction = tin_div(tin_cast(tin_mod(numerator, denominator), tin_dtype_of(x)), denominator);
  return mix(x, axis, tin_floordiv(numerator, denominator), fraction, f);
}

static bool check_sizes(tin_tensor *x, const tin_dim *size, int n_size, const double *scale, int n_scale) {
  if (!tn_check_list("interpolate", size, n_size) || !tn_check_list("interpolate", scale, n_scale)) return false;
  bool fits = n_size >= 1 && n_size <= tin_rank(x);
  for (int i = 0; fits && i < n_size; i++)
    fits = tin_dim_hi(size[i]) > 0 && tin_dim_lo(size[i]) <= INT32_MAX && tin_dim_hi(tin_size(x, i - n_size)) > 0;
  if (!fits)
    return tn_fail(TIN_ERR_VALUE, "interpolate: cannot resize shape %s to %s", tn_shape_of(x).text,
                   tn_shape_text(size, n_size).text);
  fits = n_scale == 0 || n_scale == n_size;
  for (int i = 0; fits && i < n_scale; i++) fits = scale[i] == 0 || scale[i] * INT32_MAX >= 1;
  return fits || tn_fail(TIN_ERR_VALUE, "interpolate: there must be no scales, or a positive one for each size");
}

tin_tensor *tin_interpolate_ex(tin_tensor *x, const tin_dim *size, int n_size, tin_resample mode, bool align_corners,
                               bool antialias, const double *scale, int n_scale) {
  if (!tn_check_tensor("interpolate", x) || !check_sizes(x, size, n_size, scale, n_scale)) return NULL;
  bool is_smooth = mode == TIN_RESAMPLE_LINEAR || mode == TIN_RESAMPLE_CUBIC;
  if ((align_corners || antialias) && !is_smooth)
    return tn_fail(TIN_ERR_VALUE, "interpolate: only the linear and cubic modes can align corners or antialias");

  tin_scope scope = tin_scope_begin();
  tin_tensor *resized = is_smooth ? tn_widen(x) : x;
  for (int i = n_size - 1; i >= 0 && resized; i--) {
    int axis = tin_rank(x) - n_size + i;
    resizing r = {mode, align_corners, antialias, size[i], n_scale ? scale[i] : 0};
    if (size[i] != tin_size(x, axis) || moves_equal_sizes(r))
      resized = (is_smooth ? resize_smoothly : resize_nearest)(resized, axis, r);
  }
  if (is_smooth && tin_dtype_of(x) == TIN_UINT8) /* pixels */
    resized = tin_minimum(tin_relu(tin_round(resized)), tin_int(UINT8_MAX));
  return tin_scope_return(scope, tn_fresh(tin_cast(resized, tin_dtype_of(x))));
}

tin_tensor *tin_interpolate(tin_tensor *x, const tin_dim *size, int n_size, tin_resample mode, bool align_corners) {
  return tin_interpolate_ex(x, size, n_size, mode, align_corners, false, NULL, 0);
}
