/* Losses. Narrow floats are computed in float32. Label smoothing moves that share of each target evenly over all
 * classes. A label that is not a class, and not ignored, is a fault (see tin_require). */
#ifndef TINSMITH_LOSSES_H
#define TINSMITH_LOSSES_H

#include "tensor.h"

/** BATCHMEAN is the sum divided by the size of the first axis. */
typedef enum tin_reduction { TIN_REDUCE_NONE, TIN_REDUCE_SUM, TIN_REDUCE_MEAN, TIN_REDUCE_BATCHMEAN } tin_reduction;

/** The cross-entropy of `logits` of shape (batch, classes, ...) or (classes). `target` holds probabilities in the same
 *  shape, or integer labels in that shape without the classes. Labels of -100 do not count.
 *  @python cross_entropy(self, Y, reduction="mean", label_smoothing=0.0) */
TIN_API tin_tensor *tin_cross_entropy(tin_tensor *logits, tin_tensor *target, tin_reduction reduction,
                                      double label_smoothing);
/** The cross-entropy of `logits` of shape (..., classes) and integer `labels` of shape (...), or as many with
 *  another rank. Labels equal to `ignore_index` have no loss, and do not count in the mean.
 *  @python sparse_categorical_crossentropy(self, Y, ignore_index=-1, label_smoothing=0.0, reduction="mean") */
TIN_API tin_tensor *tin_sparse_categorical_crossentropy(tin_tensor *logits, tin_tensor *labels, int64_t ignore_index,
                                                        double label_smoothing, tin_reduction reduction);
/** Minus the log-probability of each label, for a shape of (batch, classes, ...) or (classes). `weight`, if not NULL,
 *  weighs each class, in the mean too. Labels equal to `ignore_index`, -100 for TIN_NONE, do not count.
 *  @python nll_loss(self, Y, weight=None, ignore_index=None, reduction="mean") */
TIN_API tin_tensor *tin_nll_loss(tin_tensor *log_probabilities, tin_tensor *labels, tin_tensor *weight,
                                 int64_t ignore_index, tin_reduction reduction);
/** -(target * log(p) + (1 - target) * log(1 - p)), with each logarithm at least -100.
 *  @python binary_crossentropy(self, Y, reduction="mean") */
TIN_API tin_tensor *tin_binary_crossentropy(tin_tensor *p, tin_tensor *target, tin_reduction reduction);
/** The binary cross-entropy of sigmoid(logits). `positive_weight`, if not NULL, multiplies the positive term.
 *  @python binary_crossentropy_logits(self, Y, reduction="mean", pos_weight=None) */
TIN_API tin_tensor *tin_binary_crossentropy_logits(tin_tensor *logits, tin_tensor *target, tin_reduction reduction,
                                                   tin_tensor *positive_weight);

/** The squared difference between `x` and `target`, which broadcast.
 *  @python mse_loss(self, target, reduction="mean") */
TIN_API tin_tensor *tin_mse_loss(tin_tensor *x, tin_tensor *target, tin_reduction reduction);
/** The absolute difference.
 *  @python l1_loss(self, target, reduction="mean") */
TIN_API tin_tensor *tin_l1_loss(tin_tensor *x, tin_tensor *target, tin_reduction reduction);
/** Half the squared difference up to a difference of `delta`, and a straight line beyond.
 *  @python huber_loss(self, target, reduction="mean", delta=1.0) */
TIN_API tin_tensor *tin_huber_loss(tin_tensor *x, tin_tensor *target, tin_reduction reduction, double delta);
/** The Huber loss for `beta`, divided by `beta`. For 0 it is the absolute difference.
 *  @python smooth_l1_loss(self, target, reduction="mean", beta=1.0) */
TIN_API tin_tensor *tin_smooth_l1_loss(tin_tensor *x, tin_tensor *target, tin_reduction reduction, double beta);
/** target * (log(target) - log_probabilities), and 0 where the target is. With `log_target`, `target` holds logarithms
 *  too. The Kullback-Leibler divergence of a batch is the reduction "batchmean".
 *  @python kl_div(self, target, reduction="mean", log_target=False) */
TIN_API tin_tensor *tin_kl_div(tin_tensor *log_probabilities, tin_tensor *target, tin_reduction reduction,
                               bool log_target);
/** Connectionist temporal classification: minus the log-probability of each target, over all its alignments with
 *  `log_probabilities` of shape (frames, batch, classes) or (frames, classes). `targets` has a padded row of labels for
 *  each sample, or all of them end to end. A target that has no alignment costs inf, or 0 with `zero_infinity`, and has
 *  a gradient of 0. The mean divides each loss by its target's length first. It takes a few kernels for each frame.
 *  @python ctc_loss(self, targets, input_lengths, target_lengths, blank=0, reduction="mean", zero_infinity=False) */
TIN_API tin_tensor *tin_ctc_loss(tin_tensor *log_probabilities, tin_tensor *targets, tin_tensor *input_lengths,
                                 tin_tensor *target_lengths, int64_t blank, tin_reduction reduction,
                                 bool zero_infinity);

#endif
