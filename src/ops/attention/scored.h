/* Attention with any score, for front ends that keep the gradient's tape themselves. These need no tn_enter. */
#ifndef TN_OPS_SCORED_H
#define TN_OPS_SCORED_H

#include "tinsmith/tensor.h"

/** `operands` are q, k, v and the terms, and `score` is built from the tin_param of each leaf. Gives out, peak and
 *  log_total.
 *  @python _core.attention(operands, score, scale, dropout, masked_is_nan, heads_inner) */
tin_tuple *tn_scored_attention(tin_tensor *const *operands, int n_operands, tin_tensor *score, double scale,
                               double dropout, bool masked_is_nan, bool heads_inner);
/** `saved` are those three, the gradient of out, and perhaps that of log_total. Gives the gradients of q, k and v, and
 *  then of the terms whose bits are set in `wanted_terms`.
 *  @python _core.attention_backward(operands, score, scale, dropout, masked_is_nan, heads_inner, saved, wanted_terms)
 */
tin_tuple *tn_scored_attention_backward(tin_tensor *const *operands, int n_operands, tin_tensor *score, double scale,
                                        double dropout, bool masked_is_nan, bool heads_inner, tin_tensor *const *saved,
                                        int n_saved, int wanted_terms);

#endif
