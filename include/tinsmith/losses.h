/* Losses. Narrow floats are computed in float32. Label smoothing moves that share of each target evenly over all
 * classes. A label that is not a class, and not ignored, is a fault (see tin_require). */
#ifndef TINSMITH_LOSSES_H
#define TINSMITH_LOSSES_H

#include "tensor.h"

typedef enum tin_reduction { TIN_REDUCE_NONE, TIN_REDUCE_SUM, TIN_REDUCE_MEAN } tin_reduction;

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

#endif
