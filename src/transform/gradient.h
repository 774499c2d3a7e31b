/* Reverse-mode differentiation of tensor graphs. Gradients are graphs of the same primitives. */
#ifndef TN_GRADIENT_H
#define TN_GRADIENT_H

#include "tensor/storage.h"

/* Sets gradients[i] to the gradient with respect to targets[i], or to NULL if nothing flows there. `seeds` has the
 * gradient of each output, or NULL. With `partial`, nothing flows on from a target to what that depends on. Fails
 * if a path to a target has been cut. */
bool tn_differentiate(tn_node *const *outputs, tn_node *const *seeds, int n_outputs, tn_node *const *targets,
                      int n_targets, bool partial, tn_node **gradients);

/* A tensor that backward gives a gradient. */
typedef struct tn_recipient {
  tin_tensor *x;
  tn_node *node;     /* what it held */
  tn_node *gradient; /* NULL if nothing flows there */
} tn_recipient;
typedef TN_LIST(tn_recipient) tn_recipients;
/* Lists every tensor that `output` depends on and that wants a gradient. It knows nothing of paths that were cut. */
bool tn_differentiate_all(tn_node *output, tn_node *seed, tn_recipients *found);

/* backward.c: a tensor for the gradient of `target`, which is zeros for NULL. */
tin_tensor *tn_gradient_tensor(const tn_node *target, tn_node *gradient);
/* tin_set_grad. With `starts_sum` it is the first term of what backward adds up. */
bool tn_change_grad(tin_tensor *x, tin_tensor *gradient, bool starts_sum);

/* gradient_rules.c: the gradient for operand `i` of `node`, whose own is `g`. `y` has the values of `node`; it may be a
 * version that holds them already. Gives TN_NO_FLOW for an operand that has none. */
tn_node *tn_operand_gradient(tn_node *node, int i, tn_node *y, tn_node *g);
/* The gradient for u of y = a / (1 + `power`), where that is the EXP or EXP2 of u. With no `y`, a is the power too. */
tn_node *tn_logistic_gradient(const tn_node *power, tn_node *y, tn_node *g);
/* For an AFTER of a STORE, the gradient of the stored value. */
tn_node *tn_stored_gradient(tn_node *after, tn_node *g);
extern tn_node tn_no_flow;
#define TN_NO_FLOW (&tn_no_flow)

/* call_gradient.c: sets gradients[slot], for the `wanted` arguments of `call`, where there is one. For each written
 * argument, `results` has its values after the call and `seeds` their gradient or NULL. */
bool tn_call_gradients(tn_node *call, tn_node *const *results, tn_node *const *seeds, const bool *wanted,
                       tn_node **gradients);

#endif
