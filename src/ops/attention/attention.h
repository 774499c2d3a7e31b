/* Attention with any score, as ir/attention.h defines it.
 *
 *   attention.c   scaled dot-product attention, the public op
 *   paged.c       attention over listed rows of a cache, another
 *   score.c       expressions, to and from the steps that a call carries
 *   seen.c        the tiles that a mask does not hide
 *   calls.c       the named calls and their gradient
 *   formula.c     what they compute, in primitives
 *   simple.c      the two calls that docs/backends.md offers to any back end
 *
 * Call these between tn_enter and tn_leave, in a scope. Tensors are passed as arrays that are indexed by role. */
#ifndef TN_OPS_ATTENTION_H
#define TN_OPS_ATTENTION_H

#include "ir/attention.h"
#include "ops/attention/scored.h"
#include "ops/ops.h"
#include "tensor/storage.h"

/* score.c. An expression is a graph of elementwise nodes of one element, over constants and these leaves. */

tn_node *tn_score_leaf(int leaf, tin_dtype dtype);
/* Starts a forward pass. Moves what it can of the `where`s around the score into the band. With `dropout`, the last
 * term is an int64 seed for each head. */
bool tn_describe_attention(tn_attention *a, tn_node *score, double scale, int n_terms, double dropout);
/* A copy of `forward` whose gradient is that of `leaf`. */
bool tn_describe_gradient(tn_attention *a, const tn_attention *forward, int leaf, tin_dtype wide);
/* The values of a step, given those of the leaves, which have one rank and broadcast. A leaf that is NULL stays. */
tn_node *tn_evaluate_score(const tn_attention *a, int step, tn_node *const *leaves);
/* Sets the leaves for the positions, along the last two of `rank` axes. */
bool tn_set_positions(tn_node **leaves, tin_dim queries, tin_dim keys, int rank);
static inline bool tn_is_hidden(const tn_attention *a, int step) {
  return a->steps[step].op == TIN_OP_CONST && a->steps[step].value.f == -INFINITY;
}

/* seen.c. Sets TN_SEEN and `has_seen`, if the terms can hide whole tiles. */
bool tn_find_seen_tiles(tn_attention *a, tn_node **inputs);

/* formula.c. Each sets the outputs of its pass, with their axes in the usual order. */

void tn_attend_by_formula(const tn_attention *a, tin_tensor **tensors);
/* Computes TN_DOT unless it is given. */
void tn_differentiate_by_formula(const tn_attention *a, tin_tensor **tensors);
void tn_term_gradient_by_formula(const tn_attention *a, tin_tensor **tensors);
tin_tensor *tn_output_dot(tin_tensor *const *tensors);

/* simple.c. Does a forward or backward pass by the simple call, and gives false if that cannot express it. */
bool tn_attend_simply(const tn_attention *a, tin_tensor **tensors);

/* calls.c. Sets the outputs of a forward pass, to NULL after a failure. */
void tn_attend(tn_attention *a, tin_tensor **tensors);
/* The same as one CALL, for inputs of constant shapes. Its first output is the result. */
tn_node *tn_attention_call(tn_attention *a, tn_node **inputs);

#endif
