/* Connectionist temporal classification (Graves et al., 2006).
 *
 * The *states* of a target "ab" are its labels with blanks around them: "-a-b-". An alignment gives each frame a state.
 * From one frame to the next it stays, goes on by one, or skips a blank between two different labels. */
#include "ops/ops.h"

static tin_tensor *impossible(void) { return tin_float(-INFINITY); }

/* log(sum(exp(terms))), with a gradient of 0 where all are -inf. */
static tin_tensor *log_total(tin_tensor *const *terms, int count) {
  tin_tensor *peak = terms[0], *total = tin_int(0);
  for (int i = 1; i < count; i++) peak = tin_maximum(peak, terms[i]);
  tin_tensor *none = tin_eq(peak, impossible()), *shift = tin_detach(tn_avoiding(none, peak, 0));
  for (int i = 0; i < count; i++) total = tin_add(total, tin_exp(tin_sub(terms[i], shift)));
  return tin_where(none, impossible(), tin_add(tin_log(tn_avoiding(none, total, 1)), shift));
}

/* For each state of (batch, states), the value of the one `distance` before it. */
static tin_tensor *from_behind(tin_tensor *x, int distance, tin_tensor *fill) {
  tin_tensor *padded = tin_pad(x, TIN_DIMS(distance, 0), false, TIN_PAD_CONSTANT, fill);
  return x ? tin_narrow(padded, 1, 0, tin_size(x, 1)) : NULL;
}

static tin_tensor *required_lengths(tin_tensor *lengths, tin_dim most, const char *message) {
  lengths = tin_reshape(lengths, TIN_DIMS(-1, 1));
  return tin_require(lengths, tn_is_within(lengths, tin_from_dim(tin_dim_add(most, 1))), lengths, message);
}

/* The class of each state, as (batch, states). Those past a target's end are blanks. */
static tin_tensor *state_classes(tin_tensor *targets, tin_tensor *lengths, tin_dim longest, int64_t blank) {
  tin_tensor *state = tin_iota(2 * longest + 1, TIN_INT32), *place = tin_floordiv(state, tin_int(2));
  tin_tensor *is_label = tin_bitwise_and(tin_eq(tin_mod(state, tin_int(2)), tin_int(1)), tin_lt(place, lengths));
  if (longest == 0) return tn_expand_like(tin_const((tin_scalar){.i = blank}, TIN_INT64), is_label);
  tin_tensor *first = tin_rank(targets) == 1
                          ? tin_sub(tin_cumsum(lengths, 0), lengths)
                          : tin_mul(tn_positions(tin_size(targets, 0), 1), tin_from_dim(tin_size(targets, 1)));
  tin_tensor *labels =
      tin_embedding(tin_reshape(targets, TIN_DIMS(-1)), tin_where(is_label, tin_add(first, place), tin_int(0)));
  return tin_where(is_label, tin_cast(labels, TIN_INT64), tin_int(blank));
}

/* Takes `sums` through the frames of `emitted`, for the samples where `counts`.
 *
 * The frames are halved again and again. Slices of the whole would each have a kernel of their own, for their offset,
 * and a gradient as large as the whole. */
static tin_tensor *advance(tin_tensor *sums, tin_tensor *emitted, tin_tensor *counts, tin_tensor *may_skip) {
  if (!sums || !emitted || !counts) return NULL;
  tin_dim frames = tin_size(emitted, 0), half = 1;
  if (frames == 0) return sums;
  if (frames == 1) {
    tin_tensor *skipped = tin_where(may_skip, from_behind(sums, 2, impossible()), impossible());
    tin_tensor *arrived = log_total(TIN_TENSORS(sums, from_behind(sums, 1, impossible()), skipped));
    tin_tensor *next = tin_where(tin_squeeze(counts, 0), tin_add(arrived, tin_squeeze(emitted, 0)), sums);
    return tin_contiguous_backward(tin_contiguous(next));
  }
  if (frames > 2) {
    emitted = tin_contiguous_backward(tin_contiguous(emitted));
    counts = tin_contiguous(counts);
  }
  while (2 * half < frames) half *= 2;
  sums = advance(sums, tin_narrow(emitted, 0, 0, half), tin_narrow(counts, 0, 0, half), may_skip);
  return advance(sums, tin_narrow(emitted, 0, half, frames - half), tin_narrow(counts, 0, half, frames - half),
                 may_skip);
}

/* For each state, the log-probability of all alignments that end in it. `emitted` is (frames, batch, states). */
static tin_tensor *sum_alignments(tin_tensor *emitted, tin_tensor *classes, tin_tensor *input_lengths) {
  if (!emitted) return NULL;
  tin_tensor *may_skip = tin_contiguous(tin_ne(classes, from_behind(classes, 2, tin_int(-1))));
  tin_tensor *is_first = tin_eq(tin_iota(tin_size(classes, 1), TIN_INT32), tin_int(0));
  tin_tensor *sums = tin_cast(tin_where(is_first, tin_int(0), impossible()), tin_dtype_of(emitted));
  sums = tn_expand_like(sums, classes);
  /* Frames past the end may hold anything, even NaN. */
  tin_tensor *counts = tin_lt(tn_positions(tin_size(emitted, 0), 2), input_lengths);
  return advance(sums, tin_where(counts, emitted, tin_int(0)), counts, may_skip);
}

static bool check_operands(tin_tensor *scores, tin_tensor *targets, tin_tensor *input_lengths,
                           tin_tensor *target_lengths, int64_t blank) {
  const char *op = "ctc_loss";
  if (!tn_check_tensors(op, TIN_TENSORS(scores, targets, input_lengths, target_lengths))) return false;
  tin_dim batch = tin_rank(scores) == 3 ? tin_size(scores, 1) : 1;
  bool fits = (tin_rank(scores) == 2 || tin_rank(scores) == 3) && tin_numel(input_lengths) == batch &&
              tin_numel(target_lengths) == batch &&
              (tin_rank(targets) == 1 || (tin_rank(targets) == 2 && tin_size(targets, 0) == batch));
  if (!fits)
    return tn_fail(TIN_ERR_VALUE, "%s: targets %s with lengths %s and %s do not fit (frames, batch, classes) of %s", op,
                   tn_shape_of(targets).text, tn_shape_of(input_lengths).text, tn_shape_of(target_lengths).text,
                   tn_shape_of(scores).text);
  if (!tn_check_concrete(op, scores, tn_last_axes(scores, 3)) ||
      !tn_check_concrete(op, targets, tn_last_axes(targets, 2)))
    return false;
  if (blank < 0 || blank >= tin_size(scores, -1))
    return tn_fail(TIN_ERR_INDEX, "%s: the blank %lld is no class of shape %s", op, (long long)blank,
                   tn_shape_of(scores).text);
  return (tin_numel(targets) == 0 || tn_check_integers(op, "the targets", targets)) &&
         tn_check_integers(op, "the input lengths", input_lengths) &&
         tn_check_integers(op, "the target lengths", target_lengths);
}

/* `x` on the device of `scores`. */
static tin_tensor *beside(tin_tensor *x, tin_tensor *scores) {
  return tin_device_of(scores) && tin_device_of(x) ? tin_to(x, tin_device_of(scores)) : x;
}

tin_tensor *tin_ctc_loss(tin_tensor *log_probabilities, tin_tensor *targets, tin_tensor *input_lengths,
                         tin_tensor *target_lengths, int64_t blank, tin_reduction reduction, bool zero_infinity) {
  if (!check_operands(log_probabilities, targets, input_lengths, target_lengths, blank)) return NULL;
  tin_scope scope = tin_scope_begin();
  bool batched = tin_rank(log_probabilities) == 3;
  tin_tensor *scores = tn_widen(batched ? log_probabilities : tin_unsqueeze(log_probabilities, 1));
  tin_dim frames = tin_size(log_probabilities, 0), room = tin_size(targets, -1);
  input_lengths = required_lengths(beside(input_lengths, scores), frames,
                                   "ctc_loss: an input length must be between 0 and the number of frames");
  target_lengths = required_lengths(beside(target_lengths, scores), room,
                                    "ctc_loss: a target length must be between 0 and the size of the targets");

  if (tin_rank(targets) == 1) {
    tin_tensor *total = tin_sum(target_lengths, TIN_ALL_AXES, TIN_DROP_DIMS);
    target_lengths = tin_require(target_lengths, tin_le(total, tin_from_dim(room)), total,
                                 "ctc_loss: the target lengths must add up to no more than the size of the targets");
  }

  /* A target with more labels than there are frames has no alignment, so it needs no states. */
  tin_tensor *classes = state_classes(beside(targets, scores), target_lengths, TN_MIN(room, frames), blank);
  classes = tin_contiguous(tin_require_positions(classes, tin_size(log_probabilities, -1), false, "ctc_loss"));
  if (!classes) return tin_scope_return(scope, NULL);
  tin_tensor *each_frame = tin_expand(classes, TIN_DIMS(frames, tin_size(classes, 0), tin_size(classes, 1)));
  tin_tensor *sums = sum_alignments(tn_gather(scores, 2, each_frame), classes, input_lengths);

  /* An alignment ends in the last label or the blank after it. */
  tin_tensor *to_go = tin_sub(tin_mul(target_lengths, tin_int(2)), tin_iota(tin_size(classes, 1), TIN_INT32)), *ends[2];
  for (int i = 0; i < 2; i++)
    ends[i] = tin_max(tin_where(tin_eq(to_go, tin_int(i)), sums, impossible()), TIN_INTS(1), TIN_DROP_DIMS);
  tin_tensor *losses = tin_neg(log_total(ends, 2));
  if (zero_infinity) losses = tin_where(tin_isinf(losses, true, false), tin_int(0), losses);
  if (reduction == TIN_REDUCE_MEAN) losses = tin_div(losses, tin_maximum(tin_squeeze(target_lengths, 1), tin_int(1)));
  return tn_return_loss(scope, batched ? losses : tin_squeeze(losses, 0), NULL, reduction,
                        tin_dtype_of(log_probabilities));
}
