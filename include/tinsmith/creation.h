/* Tensors made from a few numbers. TIN_AUTO is the default float type unless an entry says otherwise. */
#ifndef TINSMITH_CREATION_H
#define TINSMITH_CREATION_H

#include "tensor.h"

/** Storage filled with 0.
 *  @python zeros(*shape, dtype=None, device=None) */
TIN_API tin_tensor *tin_zeros(const tin_dim *shape, int rank, tin_dtype dtype, const char *device);
/** Storage filled with 1.
 *  @python ones(*shape, dtype=None, device=None) */
TIN_API tin_tensor *tin_ones(const tin_dim *shape, int rank, tin_dtype dtype, const char *device);

/** Storage with the shape of `x`, filled with `value`. The dtype and device are those of `x` unless given.
 *  @python full_like(self, fill_value, dtype=None, device=None) */
TIN_API tin_tensor *tin_full_like(tin_tensor *x, tin_tensor *value, tin_dtype dtype, const char *device);
/** Zeros with the shape of `x`, and its dtype and device unless given.
 *  @python zeros_like(self, dtype=None, device=None) */
TIN_API tin_tensor *tin_zeros_like(tin_tensor *x, tin_dtype dtype, const char *device);
/** Ones with the shape of `x`, and its dtype and device unless given.
 *  @python ones_like(self, dtype=None, device=None) */
TIN_API tin_tensor *tin_ones_like(tin_tensor *x, tin_dtype dtype, const char *device);
/** Unset storage with the shape of `x`, and its dtype and device unless given.
 *  @python empty_like(self, dtype=None, device=None) */
TIN_API tin_tensor *tin_empty_like(tin_tensor *x, tin_dtype dtype, const char *device);
/** The number `value` broadcast to the shape of `x`, in its dtype unless one is given. It takes no memory.
 *  @python const_like(self, b, dtype=None) */
TIN_API tin_tensor *tin_const_like(tin_tensor *x, tin_tensor *value, tin_dtype dtype);

/** start, start + step, ... up to but without `stop`, with no device; from 0 up to `start` if `stop` is NULL. The three
 *  are numbers, as from tin_int, tin_float or tin_from_dim. TIN_AUTO is an integer type if they all are integers. Fails
 *  with TIN_ERR_INDEX if the values do not fit in an integer `dtype`.
 *  @python _core.arange(start, stop=None, step=1, dtype=None) */
TIN_API tin_tensor *tin_arange(tin_tensor *start, tin_tensor *stop, tin_tensor *step, tin_dtype dtype);
/** `steps` evenly spaced values from `start` to `stop` inclusive, with no device.
 *  @python linspace(start, stop, steps, dtype=None) */
TIN_API tin_tensor *tin_linspace(double start, double stop, int64_t steps, tin_dtype dtype);
/** A matrix with ones on its diagonal, with no device. It is square if `columns` is TIN_NONE.
 *  @python eye(n, m=None, dtype=None) */
TIN_API tin_tensor *tin_eye(tin_dim rows, tin_dim columns, tin_dtype dtype);

#endif
