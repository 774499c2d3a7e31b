/* Applying an opaque kernel to tensors. */
#ifndef TN_CALL_H
#define TN_CALL_H

#include "transform/callee.h"

/* Calls a sealed LOOPS or CUSTOM callee, and advances the storage of each argument that it writes. Those arguments need
 * a device. A symbolic dim, or a weak integer, is passed as an INDEX argument: tn_index_of tells which are.
 *
 * The callee's rule, if any, gets the gradient of each written argument, then all the arguments as they were, then the
 * written ones as they are afterwards, and returns a gradient for each argument. */
bool tn_call_kernel(tn_callee *callee, tn_node *body, tin_tensor *const *arguments);
/* Whether tn_call_kernel passes `x` as an INDEX argument. */
static inline bool tn_is_index_argument(const tin_tensor *x) { return x->dtype == TIN_WEAKINT && tn_index_of(x); }

#endif
