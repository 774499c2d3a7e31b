/* Losses. A label selects its class with `where` or a gather, never by multiplying with a one-hot vector, so that a
 * class with a logit of -inf does no harm. */
#include "ops/ops.h"

tin_tensor *tn_return_loss(tin_scope scope, tin_tensor *losses, tin_tensor *weights, tin_reduction reduction,
                           tin_dtype dtype) {
  tin_tensor *result = reduction == TIN_REDUCE_NONE ? losses : tin_sum(losses, TIN_ALL_AXES, TIN_DROP_DIMS);
  if (reduction == TIN_REDUCE_MEAN && result)
    result = tin_div(result, weights ? tin_sum(weights, TIN_ALL_AXES, TIN_DROP_DIMS) : tin_from_dim(tin_numel(losses)));
  if (reduction == TIN_REDUCE_BATCHMEAN && tin_rank(losses) > 0)
    result = tin_div(result, tin_from_dim(tin_size(losses, 0)));
  return tn_return_float(scope, result, tn_autocast_wide(tn_strong_dtype(tn_float_dtype(dtype))));
}

static bool check_smoothing(const char *op, double smoothing) {
  if (smoothing >= 0 && smoothing <= 1) return true;
  return tn_fail(TIN_ERR_VALUE, "%s: the label smoothing is %g, not between 0 and 1", op, smoothing);
}

static bool check_labels(const char *op, tin_tensor *scores, int class_axis, tin_tensor *labels) {
  if (!tn_check_tensor(op, labels)) return false;
  bool fits = tin_rank(labels) == tin_rank(scores) - 1;
  for (int axis = 0; fits && axis < tin_rank(labels); axis++)
    fits = tin_size(labels, axis) == tin_size(scores, axis + (axis >= class_axis));
  if (fits) return tn_check_integers(op, "the labels", labels);
  return tn_fail(TIN_ERR_VALUE, "%s: labels of shape %s do not fit scores of shape %s", op, tn_shape_of(labels).text,
                 tn_shape_of(scores).text);
}

/* A comparison picks the label's logit, not a gather: the row is read whole anyway, and this way the gradient is
 * elementwise and joins the softmax's, where a scatter would fill a buffer the size of the logits. */
static tin_tensor *label_losses(tin_tensor *logits, int class_axis, tin_tensor *labels, double smoothing) {
  uint32_t classes = 1u << class_axis;
  tin_tensor *class = tn_positions(tin_size(logits, class_axis), tin_rank(logits) - 1 - class_axis);
  tin_tensor *is_label = tin_eq(class, tin_unsqueeze(labels, class_axis));
  tin_tensor *shifted = tn_below_peak(tn_widen(logits), classes);
  tin_tensor *target = tn_reduce(tin_where(is_label, shifted, tin_int(0)), TIN_OP_ADD, classes, TIN_DROP_DIMS);
  if (smoothing > 0)
    target = tin_add(tn_times(target, 1 - smoothing), tn_times(tn_mean(shifted, classes, TIN_DROP_DIMS), smoothing));
  return tin_sub(tin_log(tn_reduce(tin_exp(shifted), TIN_OP_ADD, classes, TIN_DROP_DIMS)), target);
}

/* A label that is no class is a fault. A library that shares our memory may read the loss before that is raised. */
static tin_tensor *nan_unless_class(tin_tensor *losses, tin_tensor *labels, tin_dim n_classes) {
  tin_tensor *wide = tin_cast(labels, tin_dtype_promote(tin_dtype_of(labels), TIN_INT32));
  return tin_where(tn_is_within(wide, tin_from_dim(n_classes)), losses, tin_float(NAN));
}

static tin_tensor *is_counted(tin_tensor *labels, int64_t ignore_index) {
  return tin_ne(tin_cast(labels, TIN_INT64), tin_int(ignore_index));
}

/* Each label that counts must be a class. The others become class 0. */
static tin_tensor *required_classes(const char *op, tin_tensor *labels, tin_tensor *counted, tin_dim n_classes) {
  return tin_require_positions(tin_where(counted, labels, tin_int(0)), tin_dim_max(n_classes, 1), false, op);
}

static tin_tensor *labelled_cross_entropy(const char *op, tin_tensor *logits, int class_axis, tin_tensor *labels,
                                          int64_t ignore_index, double smoothing, tin_reduction reduction) {
  if (!check_smoothing(op, smoothing) || !check_labels(op, logits, class_axis, labels)) return NULL;
  tin_scope scope = tin_scope_begin();
  tin_tensor *counted = is_counted(labels, ignore_index);
  labels = required_classes(op, labels, counted, tin_size(logits, class_axis));
  tin_tensor *losses = label_losses(logits, class_axis, labels, smoothing);
  losses = tin_where(counted, nan_unless_class(losses, labels, tin_size(logits, class_axis)), tin_int(0));
  return tn_return_loss(scope, losses, counted, reduction, tin_dtype_of(logits));
}

tin_tensor *tin_cross_entropy(tin_tensor *logits, tin_tensor *target, tin_reduction reduction, double label_smoothing) {
  if (!tn_check_rank("cross_entropy", logits, 1) || !tn_check_tensor("cross_entropy", target)) return NULL;
  int class_axis = tin_rank(logits) > 1;
  if (!tn_same_shape(logits, target))
    return labelled_cross_entropy("cross_entropy", logits, class_axis, target, -100, label_smoothing, reduction);
  if (!check_smoothing("cross_entropy", label_smoothing)) return NULL;

  tin_scope scope = tin_scope_begin();
  tin_tensor *share = tin_div(tin_float(label_smoothing), tin_from_dim(tin_size(logits, class_axis)));
  tin_tensor *smoothed = tin_add(tn_times(tn_widen(target), 1 - label_smoothing), share);
  tin_tensor *terms = tin_mul(tin_log_softmax(tn_widen(logits), TIN_INTS(class_axis), TIN_AUTO), smoothed);
  tin_tensor *losses = tin_neg(tin_sum(terms, TIN_INTS(class_axis), TIN_DROP_DIMS));
  return tn_return_loss(scope, losses, NULL, reduction, tn_promoted_dtype(logits, target));
}

/* One label for each row of `logits`, if there are as many with another rank. */
static tin_tensor *label_each_row(tin_tensor *logits, tin_tensor *labels) {
  tn_dims rows = {0};
  tn_dims_of_axes(&rows, logits, 0, tin_rank(logits) - 1);
  bool is_flat = tin_rank(labels) != rows.count && tin_numel(labels) == tn_dims_product(TN_DIMS(rows));
  return is_flat ? tin_reshape(labels, TN_DIMS(rows)) : labels;
}

tin_tensor *tin_sparse_categorical_crossentropy(tin_tensor *logits, tin_tensor *labels, int64_t ignore_index,
                                                double label_smoothing, tin_reduction reduction) {
  const char *op = "sparse_categorical_crossentropy";
  if (!tn_check_rank(op, logits, 1) || !tn_check_tensor(op, labels)) return NULL;
  tin_scope scope = tin_scope_begin();
  labels = label_each_row(logits, labels);
  return tin_scope_return(scope, labelled_cross_entropy(op, logits, tin_rank(logits) - 1, labels, ignore_index,
                                                        label_smoothing, reduction));
}

tin_tensor *tin_nll_loss(tin_tensor *log_probabilities, tin_tensor *labels, tin_tensor *weight, int64_t ignore_index,
                         tin_reduction reduction) {
  int class_axis = tin_rank(log_probabilities) > 1;
  if (!tn_check_rank("nll_loss", log_probabilities, 1) ||
      !check_labels("nll_loss", log_probabilities, class_axis, labels))
    return NULL;
  tin_dim n_classes = tin_size(log_probabilities, class_axis);
  if (weight && (tin_rank(weight) != 1 || tin_size(weight, 0) != n_classes))
    return tn_fail(TIN_ERR_VALUE, "nll_loss: weights of shape %s do not fit scores of shape %s",
                   tn_shape_of(weight).text, tn_shape_of(log_probabilities).text);

  tin_scope scope = tin_scope_begin();
  tin_tensor *counted = is_counted(labels, ignore_index == TIN_NONE ? -100 : ignore_index), *weights = counted;
  labels = required_classes("nll_loss", labels, counted, n_classes);
  tin_tensor *picked = tn_gather(log_probabilities, class_axis, tin_unsqueeze(labels, class_axis));
  tin_tensor *losses = tin_neg(tn_widen(tin_squeeze(picked, class_axis)));
  if (weight) {
    weights = tin_where(counted, tn_widen(tin_embedding_ex(weight, labels, TIN_OUT_OF_RANGE_IGNORE)), tin_int(0));
    losses = tin_mul(tin_where(counted, losses, tin_int(0)), weights);
  }
  losses = tin_where(counted, nan_unless_class(losses, labels, n_classes), tin_int(0));
  return tn_return_loss(scope, losses, weights, reduction,
                        tn_promoted_dtype(log_probabilities, weight ? weight : log_probabilities));
}

/* `log_of` applied to `p`, but at least -100. `vanishes` is where it would be -inf. */
static tin_tensor *bounded_log(tin_tensor *(*log_of)(tin_tensor *), tin_tensor *p, tin_tensor *vanishes) {
  tin_tensor *least = tin_float(-100);
  return tin_where(vanishes, least, tin_maximum(log_of(tn_avoiding(vanishes, p, 1)), least));
}

static tin_tensor *binary_losses(tin_tensor *target, tin_tensor *log_yes, tin_tensor *log_no) {
  tin_tensor *yes = tn_widen(target);
  return tin_neg(tin_add(tin_mul(yes, log_yes), tin_mul(tin_sub(tin_int(1), yes), log_no)));
}

tin_tensor *tin_binary_crossentropy(tin_tensor *p, tin_tensor *target, tin_reduction reduction) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *wide = tn_widen(p);
  tin_tensor *log_yes = bounded_log(tin_log, wide, tin_eq(wide, tin_int(0)));
  tin_tensor *log_no = bounded_log(tin_log1p, tin_neg(wide), tin_eq(wide, tin_int(1)));
  return tn_return_loss(scope, binary_losses(target, log_yes, log_no), NULL, reduction, tn_promoted_dtype(p, target));
}

tin_tensor *tin_binary_crossentropy_logits(tin_tensor *logits, tin_tensor *target, tin_reduction reduction,
                                           tin_tensor *positive_weight) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *wide = tn_widen(logits), *log_yes = tin_logsigmoid(wide);
  if (positive_weight) log_yes = tin_mul(log_yes, positive_weight);
  tin_tensor *losses = binary_losses(target, log_yes, tin_logsigmoid(tin_neg(wide)));
  return tn_return_loss(scope, losses, NULL, reduction, tn_promoted_dtype(logits, target));
}

static tin_tensor *difference(tin_tensor *x, tin_tensor *target) { return tin_sub(tn_widen(x), tn_widen(target)); }

tin_tensor *tin_mse_loss(tin_tensor *x, tin_tensor *target, tin_reduction reduction) {
  tin_scope scope = tin_scope_begin();
  return tn_return_loss(scope, tin_square(difference(x, target)), NULL, reduction, tn_promoted_dtype(x, target));
}

tin_tensor *tin_l1_loss(tin_tensor *x, tin_tensor *target, tin_reduction reduction) {
  tin_scope scope = tin_scope_begin();
  return tn_return_loss(scope, tin_abs(difference(x, target)), NULL, reduction, tn_promoted_dtype(x, target));
}

static tin_tensor *huber(tin_tensor *error, double delta) {
  tin_tensor *size = tin_abs(error), *is_far = tin_ge(size, tin_float(delta));
  return tin_where(is_far, tn_times(tn_plus(size, -delta / 2), delta),
                   tn_times(tin_square(tn_avoiding(is_far, error, 0)), 0.5));
}

tin_tensor *tin_huber_loss(tin_tensor *x, tin_tensor *target, tin_reduction reduction, double delta) {
  if (!(delta > 0)) return tn_fail(TIN_ERR_VALUE, "huber_loss: delta must be positive, not %g", delta);
  tin_scope scope = tin_scope_begin();
  return tn_return_loss(scope, huber(difference(x, target), delta), NULL, reduction, tn_promoted_dtype(x, target));
}

tin_tensor *tin_smooth_l1_loss(tin_tensor *x, tin_tensor *target, tin_reduction reduction, double beta) {
  if (!(beta >= 0)) return tn_fail(TIN_ERR_VALUE, "smooth_l1_loss: beta must be at least 0, not %g", beta);
  if (beta == 0) return tin_l1_loss(x, target, reduction);
  tin_scope scope = tin_scope_begin();
  tin_tensor *losses = tn_times(huber(difference(x, target), beta), 1 / beta);
  return tn_return_loss(scope, losses, NULL, reduction, tn_promoted_dtype(x, target));
}

tin_tensor *tin_kl_div(tin_tensor *log_probabilities, tin_tensor *target, tin_reduction reduction, bool log_target) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *wide = tn_widen(target), *is_absent = tin_eq(wide, tin_float(log_target ? -INFINITY : 0));
  tin_tensor *log_ratio = difference(log_target ? wide : tin_log(tn_avoiding(is_absent, wide, 1)), log_probabilities);
  tin_tensor *losses = tin_mul(log_target ? tin_exp(wide) : wide, tn_avoiding(is_absent, log_ratio, 0));
  return tn_return_loss(scope, losses, NULL, reduction, tn_promoted_dtype(log_probabilities, target));
}
