/* Attention with any score, for the PyTorch front ends. src/ops/attention/attention.h describes these. */
#ifndef PY_PRIVATE_ATTENTION_H
#define PY_PRIVATE_ATTENTION_H

#include "binding.h"

/** @python _core.attention(operands, score, scale, dropout, masked_is_nan, heads_inner) */
tin_tuple *tn_scored_attention(tin_tensor *const *operands, int n_operands, tin_tensor *score, double scale,
                               double dropout, bool masked_is_nan, bool heads_inner);
/** @python _core.attention_backward(operands, score, scale, dropout, masked_is_nan, heads_inner, saved, wanted_terms)
 */
tin_tuple *tn_scored_attention_backward(tin_tensor *const *operands, int n_operands, tin_tensor *score, double scale,
                                        double dropout, bool masked_is_nan, bool heads_inner, tin_tensor *const *saved,
                                        int n_saved, int wanted_terms);

#endif
