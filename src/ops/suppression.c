/* Non-maximum suppression. Each trip of a loop keeps the best box that is left in every row, and drops those that it
 * overlaps. So the work is the number of boxes in play times the number kept. */
#include <float.h>

#include "ops/ops.h"

enum { LEFT, KEPT, TRIP, N_CARRIES }; /* the scores of the boxes in play, else -inf; positions, else -1; a count */
enum { FEWEST_BOXES = 64 };

typedef struct boxes_in_rows {
  tin_tensor *low[2], *high[2]; /* along x and y, each in the shape of the scores */
  tin_tensor *iou_threshold, *max_kept;
} boxes_in_rows;

static tin_tensor *is_in_play(tin_tensor *scores) { return tin_gt(scores, tin_float(-INFINITY)); }

static tin_tuple *has_more(void *context, tin_tensor *const *carries, int count) {
  (void)count;
  const boxes_in_rows *boxes = context;
  tin_tensor *more = tin_any(is_in_play(carries[LEFT]), TIN_ALL_AXES, TIN_DROP_DIMS);
  if (boxes->max_kept) more = tin_bitwise_and(more, tin_lt(carries[TRIP], boxes->max_kept));
  return tin_tuple_of(&more, 1);
}

/* The intersection over union of each box with the one at `best` in its row. */
static tin_tensor *overlap_with(const boxes_in_rows *boxes, tin_tensor *best) {
  tin_tensor *shared = tin_int(1), *area = shared, *best_area = shared;
  for (int i = 0; i < 2; i++) {
    tin_tensor *low = tn_gather(boxes->low[i], -1, best), *high = tn_gather(boxes->high[i], -1, best);
    shared = tin_mul(shared, tin_relu(tin_sub(tin_minimum(boxes->high[i], high), tin_maximum(boxes->low[i], low))));
    area = tin_mul(area, tin_sub(boxes->high[i], boxes->low[i]));
    best_area = tin_mul(best_area, tin_sub(high, low));
  }
  return tin_div(shared, tin_sub(tin_add(best_area, area), shared));
}

static tin_tuple *keep_best(void *context, tin_tensor *const *carries, int count) {
  (void)count;
  const boxes_in_rows *boxes = context;
  tin_tensor *left = carries[LEFT], *positions = tn_positions(tin_size(left, -1), 0), *next[N_CARRIES];
  tin_tensor *best = tn_first_extreme(left, TIN_OP_MAX, positions, tn_last_axes(left, 1), TIN_KEEP_DIMS);
  tin_tensor *leaves = tin_bitwise_or(tin_gt(overlap_with(boxes, best), boxes->iou_threshold), tin_eq(positions, best));
  tin_tensor *is_new = tin_bitwise_and(tin_eq(positions, carries[TRIP]), is_in_play(tn_gather(left, -1, best)));
  next[LEFT] = tin_where(leaves, tin_float(-INFINITY), left);
  next[KEPT] = tin_where(is_new, tin_cast(best, tin_dtype_of(carries[KEPT])), carries[KEPT]);
  next[TRIP] = tin_add(carries[TRIP], tin_int(1));
  return tin_tuple_of(next, N_CARRIES);
}

/* A NaN goes first, as it does in a sort. */
static tin_tensor *first_scores(tin_tensor *scores, tin_tensor *threshold) {
  tin_tensor *lowest = tin_float(tin_dtype_of(scores) == TIN_FLOAT64 ? -DBL_MAX : -FLT_MAX);
  tin_tensor *ranked = tin_where(tin_ne(scores, scores), tin_float(INFINITY), tin_maximum(scores, lowest));
  return threshold ? tin_where(tin_gt(scores, tin_reshape(threshold, NULL, 0)), ranked, tin_float(-INFINITY)) : ranked;
}

/* The number of boxes in play keeps changing. Rounded up, it needs few different loops. */
static tin_dim rounded_up(tin_dim count) {
  int64_t unit = FEWEST_BOXES;
  while (2 * unit < count) unit *= 2;
  return tin_dim_is_symbolic(count) ? count : (TN_MAX(count, 1) + unit - 1) / unit * unit;
}

/* For each row, the positions of the boxes in play, and then -1. With `counts`, there is room only for the most that a
 * row has: a threshold on the scores leaves few. */
static tin_tensor *positions_in_play(tin_tensor *scores, bool counts) {
  tin_tensor *positions = tn_positions(tin_size(scores, -1), 0), *in_play = is_in_play(scores);
  if (!positions) return NULL;
  tin_tensor *ones = tin_cast(in_play, tin_dtype_of(positions));
  tin_tensor *slots = tin_sub(tin_where(in_play, tin_scan(ones, -1, TIN_OP_ADD), tin_int(0)), tin_int(1));
  tn_dims shape = tn_dims_of(scores);
  tin_dim *width = &shape.at[shape.count - 1];
  if (counts) {
    tin_tensor *totals = tn_reduce(ones, TIN_OP_ADD, tn_last_axes(scores, 1), TIN_DROP_DIMS);
    *width = tin_size_from(tin_maximum(tin_max(totals, TIN_ALL_AXES, TIN_DROP_DIMS), tin_int(0)), *width);
  }
  *width = rounded_up(*width);
  tin_tensor *none = tin_expand(tin_cast(tin_int(-1), tin_dtype_of(positions)), TN_DIMS(shape));
  return tn_scatter(none, -1, slots, tn_expand_like(positions, scores), TIN_OP_NONE);
}

/* For each row, the positions of the boxes that are kept, best first, and then -1. */
static tin_tensor *kept_positions(tin_tensor *corners, tin_tensor *scores, boxes_in_rows boxes, bool counts) {
  if (tin_numel(scores) == 0) return tin_const_like(scores, tin_int(-1), TIN_INT32);
  tin_tensor *chosen = positions_in_play(scores, counts), *numbers[4];
  for (int i = 0; i < 4; i++)
    numbers[i] = tn_gather(tn_expand_like(tin_squeeze(tin_narrow(corners, -1, i, 1), -1), scores), -1, chosen);
  for (int i = 0; i < 2; i++) {
    boxes.low[i] = tin_minimum(numbers[i], numbers[2 + i]);
    boxes.high[i] = tin_maximum(numbers[i], numbers[2 + i]);
    if (!boxes.low[i] || !boxes.high[i]) return NULL;
  }
  tin_tensor *carries[N_CARRIES];
  carries[LEFT] = tin_where(tin_lt(chosen, tin_int(0)), tin_float(-INFINITY), tn_gather(scores, -1, chosen));
  carries[KEPT] = tin_const_like(chosen, tin_int(-1), tin_dtype_of(chosen));
  carries[TRIP] = tin_cast(tin_int(0), TIN_INT64);
  tin_tuple *last = tin_while_loop(has_more, keep_best, &boxes, carries, N_CARRIES, tin_size(chosen, -1));
  tin_tensor *kept = tin_tuple_get(last, KEPT);
  return tin_where(tin_lt(kept, tin_int(0)), kept, tn_gather(chosen, -1, kept));
}

tin_tensor *tin_non_max_suppression(tin_tensor *boxes, tin_tensor *scores, tin_tensor *iou_threshold,
                                    tin_tensor *score_threshold, tin_tensor *max_kept, tin_dim size) {
  const char *op = "non_max_suppression";
  if (!tn_check_rank(op, boxes, 2) || !tn_check_rank(op, scores, 1) || !tn_check_tensor(op, iou_threshold)) return NULL;
  if (tin_size(boxes, -1) != 4 || tin_size(boxes, -2) != tin_size(scores, -1))
    return tn_fail(TIN_ERR_VALUE, "%s: boxes of shape %s are not four numbers for each score of %s", op,
                   tn_shape_of(boxes).text, tn_shape_of(scores).text);
  tin_scope scope = tin_scope_begin();
  boxes_in_rows limits = {.iou_threshold = tin_reshape(iou_threshold, NULL, 0),
                          .max_kept = max_kept ? tin_reshape(max_kept, NULL, 0) : NULL};
  scores = first_scores(tn_widen(tin_detach(scores)), score_threshold);
  if (!scores || (max_kept && !limits.max_kept)) return tin_scope_return(scope, NULL);
  tin_tensor *kept =
      tin_contiguous(kept_positions(tn_widen(tin_detach(boxes)), scores, limits, score_threshold && size == TIN_NONE));
  tin_tensor *is_kept = tin_ge(kept, tin_int(0)), *places = tin_nonzero(is_kept, size, -1);
  if (!places) return tin_scope_return(scope, NULL);
  tin_tensor *last = tin_unsqueeze(tin_masked_select(kept, is_kept, tin_size(places, 0), tin_int(-1)), 1);
  last = tin_cast(last, tin_dtype_of(places));
  if (tin_rank(scores) == 1) return tin_scope_return(scope, last);
  tin_tensor *columns[] = {tin_narrow(places, 1, 0, tin_rank(scores) - 1), last};
  return tin_scope_return(scope, tin_cat(columns, 2, 1));
}
