/* Reverse-mode differentiation of tensor graphs. Gradients are graphs of the same primitives. */
#ifndef TN_GRADIENT_H
#define TN_GRADIENT_H

#include "ir/node.h"

/* Sets gradients[i] to the gradient with respect to targets[i], or to NULL if nothing flows there. `seeds` has the
 * gradient of each output, or NULL. With `partial`, nothing flows on from a target to what that depends on. */
bool tn_differentiate(tn_node *const *outputs, tn_node *const *seeds, int n_outputs, tn_node *const *targets,
                      int n_targets, bool partial, tn_node **gradients);

/* gradient_rules.c: the gradient for operand `i` of `node`, whose own is `g`. `y` has the values of `node`; it may be a
 * version that holds them already. Gives TN_NO_FLOW for an operand that has none. */
tn_node *tn_operand_gradient(tn_node *node, int i, tn_node *y, tn_node *g);
/* For an AFTER of a STORE, the gradient of the stored value. */
tn_node *tn_stored_gradient(tn_node *after, tn_node *g);
extern tn_node tn_no_flow;
#define TN_NO_FLOW (&tn_no_flow)

/* call_gradient.c: sets gradients[slot], for the `wanted` arguments of `call`, where there is one. For each written
 * argument, `results` has its values after the call and `seeds` their gradient or NULL. */
bool tn_call_gradients(tn_node *call, tn_node *const *results, tn_node *const *seeds, const bool *wanted,
                       tn_node **gradients);

#endif
