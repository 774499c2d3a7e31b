/* Symbolic sizes: integers whose values are given at launch, so one kernel serves them all. A tensor of such sizes is
 * dense and row-major at their values, like any other.
 *
 * A symbolic tin_dim belongs to the current scope, like any result; a tensor keeps the dims of its shape alive. To keep
 * one longer, retain tin_from_dim(dim). On failure these give TIN_DIM_INVALID, which makes later calls fail too. */
#ifndef TINSMITH_DIM_H
#define TINSMITH_DIM_H

#include "core.h"

#define TIN_DIM_INVALID INT64_MIN
#define TIN_UNBOUNDED INT32_MAX /* as the `hi` of a variable */
#define TIN_DIMS(...) TIN_LIST(const tin_dim, __VA_ARGS__)

/** An integer called `name`, from `lo` to `hi` inclusive. It needs tin_bind before anything is computed with it. */
TIN_API tin_dim tin_variable(const char *name, int64_t lo, int64_t hi);
/** `variable` with a value. Fails with TIN_ERR_VALUE if the value is outside its bounds. A TIN_UNBOUNDED one takes the
 *  bounds of the value's size class: 0, up to 1024, or up to 16, 256, ... times that. Each class has its own kernels.
 */
TIN_API tin_dim tin_bind(tin_dim variable, int64_t value);

TIN_API bool tin_dim_is_symbolic(tin_dim dim);
/** The least and the greatest value that `dim` can have. */
TIN_API int64_t tin_dim_lo(tin_dim dim);
TIN_API int64_t tin_dim_hi(tin_dim dim);
/** The value of `dim`. Fails with TIN_ERR_STATE if one of its variables is not bound. */
TIN_API tin_status tin_dim_value(tin_dim dim, int64_t *value);

TIN_API tin_dim tin_dim_add(tin_dim a, tin_dim b);
TIN_API tin_dim tin_dim_sub(tin_dim a, tin_dim b);
TIN_API tin_dim tin_dim_mul(tin_dim a, tin_dim b);
/** The quotient rounded down, and the remainder with the sign of `b`. */
TIN_API tin_dim tin_dim_floordiv(tin_dim a, tin_dim b);
TIN_API tin_dim tin_dim_mod(tin_dim a, tin_dim b);
TIN_API tin_dim tin_dim_max(tin_dim a, tin_dim b);
TIN_API tin_dim tin_dim_min(tin_dim a, tin_dim b);

#endif
