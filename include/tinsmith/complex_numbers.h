/* Complex numbers. In memory each is its real part and then its imaginary part, and kernels see only those reals.
 *
 * Arithmetic, comparison for equality, where, abs, sqrt, pow, exp, log, the trigonometric and hyperbolic functions but
 * not their inverses, movement, indexing, sums, means and products of matrices take complex tensors. Any other op fails
 * with TIN_ERR_TYPE, and so does a cast to a real type. The gradient of a real loss for z = x + iy is dx + i dy. */
#ifndef TINSMITH_COMPLEX_NUMBERS_H
#define TINSMITH_COMPLEX_NUMBERS_H

#include "tensor.h"

/** real + i * imag. Two plain numbers give a number, which takes the precision of the tensor that it meets.
 *  @python complex(self, imag) */
TIN_API tin_tensor *tin_complex(tin_tensor *real, tin_tensor *imag);
/** magnitude * exp(i * angle).
 *  @python polar(self, angle) */
TIN_API tin_tensor *tin_polar(tin_tensor *magnitude, tin_tensor *angle);
/** The real part, as a new tensor.
 *  @python real(self) property */
TIN_API tin_tensor *tin_real(tin_tensor *x);
/** The imaginary part, as a new tensor; zeros for a real tensor.
 *  @python imag(self) property */
TIN_API tin_tensor *tin_imag(tin_tensor *x);
/** The complex conjugate.
 *  @python conj(self) */
TIN_API tin_tensor *tin_conj(tin_tensor *x);
/** The angle from the positive real axis, from -pi to pi.
 *  @python angle(self) */
TIN_API tin_tensor *tin_angle(tin_tensor *x);
/** The real and imaginary parts along a new last axis of size 2, as a new tensor.
 *  @python as_real(self) */
TIN_API tin_tensor *tin_as_real(tin_tensor *x);
/** The inverse of tin_as_real.
 *  @python as_complex(self) */
TIN_API tin_tensor *tin_as_complex(tin_tensor *x);

#endif
