/* Sampling at places that a tensor gives. A tap is an input element that a sample mixes in: along each axis there is
 * one for the nearest mode, two for the linear and four for the cubic. One gather reads them all. */
#include "ops/ops.h"

#define CUBIC_SLOPE (-0.75) /* of Keys' kernel at a distance of 1 */

typedef struct sampler {
  tin_sampling mode;
  tin_border border;
  bool align_corners;
} sampler;

/* The taps of the axes so far, each of shape (batch, taps, samples). Positions count in those axes, flattened. */
typedef struct taps {
  tin_tensor *positions, *inside, *weights;
} taps;

/* Brings `place` into an axis of `length`, unless there are zeros outside. At the ends it has no gradient. */
static tin_tensor *fold_inside(const sampler *s, tin_tensor *place, int64_t length) {
  if (s->border == TIN_BORDER_ZEROS) return place;
  double first = s->align_corners ? 0 : -0.5, span = (double)(length - s->align_corners);
  if (s->border == TIN_BORDER_REFLECTION && span > 0) {
    tin_tensor *phase = tin_fmod(tin_abs(tn_plus(place, -first)), tin_float(2 * span));
    place = tn_plus(tin_where(tin_lt(phase, tin_float(span)), phase, tin_sub(tin_float(2 * span), phase)), first);
  }
  tin_tensor *last = tin_int(length - 1);
  return tin_where(tin_le(place, tin_int(0)), tin_int(0), tin_where(tin_ge(place, last), last, place));
}

/* The weights of the taps at `offsets` from the element that lies `fraction` before the sample. */
static tin_tensor *tap_weights(tin_sampling mode, tin_tensor *fraction, tin_tensor *offsets) {
  tin_tensor *d = tin_where(tin_le(offsets, tin_int(0)), tin_sub(fraction, offsets), tin_sub(offsets, fraction));
  if (mode == TIN_SAMPLING_LINEAR) return tin_sub(tin_int(1), d);
  tin_tensor *near = tn_plus(tin_mul(tn_plus(tn_times(d, CUBIC_SLOPE + 2), -CUBIC_SLOPE - 3), tin_square(d)), 1);
  tin_tensor *far = tn_times(tin_mul(tn_plus(d, -1), tin_square(tn_plus(d, -2))), CUBIC_SLOPE);
  return tin_where(tn_is_within(offsets, tin_int(2)), near, far);
}

/* The taps along one axis, for `coordinate` of shape (batch, 1, samples). */
static taps axis_taps(const sampler *s, tin_tensor *coordinate, int64_t length, tin_dtype position_dtype) {
  tin_tensor *place = tn_times(tn_plus(coordinate, 1), (double)(length - s->align_corners) / 2);
  if (!s->align_corners) place = tn_plus(place, -0.5);
  bool cubic = s->mode == TIN_SAMPLING_CUBIC;
  if (!cubic) place = fold_inside(s, place, length);

  tin_tensor *at = tin_detach(tin_round(place)), *weights = tin_int(1);
  if (s->mode != TIN_SAMPLING_NEAREST) {
    tin_tensor *before = tin_detach(tin_floor(place));
    tin_tensor *offsets = tin_sub(tn_positions(cubic ? 4 : 2, 1), tin_int(cubic));
    weights = tap_weights(s->mode, tin_sub(place, before), offsets);
    at = cubic ? fold_inside(s, tin_add(before, offsets), length) : tin_add(before, offsets);
  }
  tin_tensor *inside = tn_is_within(at, tin_int(length));
  return (taps){tin_cast(tn_avoiding(tin_logical_not(inside), at, 0), position_dtype), inside,
                tn_expand_like(weights, at)};
}

/* `combine` of each tap of `a` with each of `b`. */
static tin_tensor *each_pair(tin_tensor *(*combine)(tin_tensor *, tin_tensor *), tin_tensor *a, tin_tensor *b) {
  return tin_flatten(combine(tin_unsqueeze(a, 2), tin_unsqueeze(b, 1)), 1, 2);
}

static bool check_grid(tin_tensor *x, tin_tensor *grid, const sampler *s) {
  const char *op = "grid_sample";
  if (!tn_check_rank(op, x, 3) || !tn_check_tensor(op, grid)) return false;
  int rank = tin_rank(x);
  if (!tn_check_concrete(op, x, tn_axes_between(2, rank))) return false;
  if ((unsigned)s->mode > TIN_SAMPLING_CUBIC || (unsigned)s->border > TIN_BORDER_REFLECTION)
    return tn_fail(TIN_ERR_VALUE, "%s: the mode %d or the border %d is unknown", op, s->mode, s->border);
  if (tin_rank(grid) < 2 || tin_size(grid, 0) != tin_size(x, 0) || tin_size(grid, -1) != rank - 2 ||
      tn_dims_product(tin_shape(x) + 2, rank - 2) == 0)
    return tn_fail(TIN_ERR_VALUE, "%s: cannot sample shape %s with a grid of shape %s", op, tn_shape_of(x).text,
                   tn_shape_of(grid).text);
  return true;
}

tin_tensor *tin_grid_sample(tin_tensor *x, tin_tensor *grid, tin_sampling mode, tin_border border, bool align_corners) {
  sampler s = {mode, border, align_corners};
  if (!check_grid(x, grid, &s)) return NULL;
  tin_scope scope = tin_scope_begin();
  int n_axes = tin_rank(x) - 2;
  tin_dim batch = tin_size(x, 0), channels = tin_size(x, 1);
  tin_dim n_samples = tn_dims_product(tin_shape(grid) + 1, tin_rank(grid) - 2);
  tin_dtype position_dtype = tn_position_dtype(tn_dims_product(tin_shape(x) + 2, n_axes));
  tin_tensor *points = tin_reshape(tn_widen(grid), TIN_DIMS(batch, 1, n_samples, n_axes));

  taps all = {0};
  for (int i = 0; i < n_axes; i++) {
    int64_t length = tin_size(x, 2 + i);
    taps along = axis_taps(&s, tin_squeeze(tin_narrow(points, 3, n_axes - 1 - i, 1), 3), length, position_dtype);
    all = i == 0 ? along
                 : (taps){each_pair(tin_add, tin_mul(all.positions, tin_int(length)), along.positions),
                          each_pair(tin_bitwise_and, all.inside, along.inside),
                          each_pair(tin_mul, all.weights, along.weights)};
  }
  if (!all.positions) return tin_scope_return(scope, NULL);

  tin_tensor *positions = tin_expand(tin_unsqueeze(tin_flatten(all.positions, 1, 2), 1), TIN_DIMS(batch, channels, -1));
  tin_tensor *values = tn_gather(tin_flatten(tn_widen(x), 2, -1), 2, positions);
  values = tin_unflatten(values, 2, TIN_DIMS(tin_size(all.positions, 1), n_samples));
  tin_tensor *terms =
      tin_where(tin_unsqueeze(all.inside, 1), tin_mul(values, tin_unsqueeze(all.weights, 1)), tin_int(0));

  tn_dims shape = {2, {batch, channels}};
  tn_dims_of_axes(&shape, grid, 1, tin_rank(grid) - 1);
  tin_tensor *samples = tin_reshape(tin_sum(terms, TIN_INTS(2), TIN_DROP_DIMS), TN_DIMS(shape));
  return tn_return_float(scope, samples, tin_dtype_of(x));
}
