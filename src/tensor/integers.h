/* The widths of integers where the library picks them: of plain numbers, and of sums and products. */
#ifndef TN_INTEGERS_H
#define TN_INTEGERS_H

#include "tinsmith/primitives.h"

/* Plain numbers. One that fits int32 is weak. A wider one is an int64 that yields to any integer type that holds it. */

/* Whether `x` is an integer of either kind, or is computed from weak ones alone. */
bool tn_is_plain_int(const tin_tensor *x);
/* The dtype in which `a` and `b` meet. */
tin_dtype tn_promoted_dtype(const tin_tensor *a, const tin_tensor *b);
/* The same, but wide enough for a plain number of any size: no uint8 is below -1, and 256 is not 0. */
tin_dtype tn_dtype_holding(const tin_tensor *a, const tin_tensor *b);
/* tin_cast for a value that is to be stored. It refuses a plain number past 32 bits that would wrap. */
tin_tensor *tn_stored_as(const char *op, tin_tensor *value, tin_dtype dtype);

/* Totals. */

/* The greatest magnitude of an integer or a bool of `dtype`. */
double tn_magnitude(tin_dtype dtype);
/* The dtype in which to add up a result of `dtype` whose magnitude is at most `bound`. That is `dtype` itself if it is
 * no integer type, has 64 bits, or cannot overflow. */
tin_dtype tn_exact_dtype(tin_dtype dtype, double bound);
/* `total`, which is of that dtype, as `dtype`. If it does not fit, that is a fault. */
tin_tensor *tn_exact_total(const char *op, tin_tensor *total, tin_dtype dtype);
/* The sum or product of `x` over a mask of axes, or with `running` along the mask's one axis, in the dtype that a user
 * gets by default. It never wraps below 64 bits. */
tin_tensor *tn_integer_total(const char *op, tin_tensor *x, tin_op combine, uint32_t mask, bool running);

#endif
