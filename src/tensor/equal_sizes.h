/* Sizes that are equal at the values of their variables, but are not the same expression.
 *
 * A model that was written for plain sizes has many: a length and the least of that and 512, or a height and twice its
 * half. Ops refuse those, except while a function is recorded for export. They are then taken to be equal, and the
 * recording requires that of every run. */
#ifndef TN_EQUAL_SIZES_H
#define TN_EQUAL_SIZES_H

#include "tensor/tensor.h"

extern _Thread_local bool tn_assumes_equal_sizes;

/* Whether two different dims count as one, which is then a requirement. */
bool tn_is_assumed_equal(tin_dim a, tin_dim b);
static inline bool tn_sizes_agree(tin_dim a, tin_dim b) { return a == b || tn_is_assumed_equal(a, b); }
/* Of two such, the one that is better carried on. */
tin_dim tn_simpler_size(tin_dim a, tin_dim b);
/* `x` itself, or a view of it in the current scope with such sizes replaced by those at the end of `shape`. */
tin_tensor *tn_with_equal_sizes(tin_tensor *x, const tin_dim *shape, int rank);

#endif
