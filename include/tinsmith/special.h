/* Special functions, element by element. All are differentiable, and compute in float32 or float64. */
#ifndef TINSMITH_SPECIAL_H
#define TINSMITH_SPECIAL_H

#include "tensor.h"

/** sqrt(a^2 + b^2), with no overflow on the way.
 *  @python hypot(self, x) */
TIN_API tin_tensor *tin_hypot(tin_tensor *a, tin_tensor *b);

/** 1 - erf(x), accurate in the tail.
 *  @python erfc(self) */
TIN_API tin_tensor *tin_erfc(tin_tensor *x);
/** exp(x^2) * erfc(x).
 *  @python erfcx(self) */
TIN_API tin_tensor *tin_erfcx(tin_tensor *x);
/** The inverse of erf.
 *  @python erfinv(self) */
TIN_API tin_tensor *tin_erfinv(tin_tensor *x);
/** The logarithm of the standard normal distribution function.
 *  @python log_ndtr(self) */
TIN_API tin_tensor *tin_log_ndtr(tin_tensor *x);
/** The inverse of the standard normal distribution function.
 *  @python ndtri(self) */
TIN_API tin_tensor *tin_ndtri(tin_tensor *p);

/** log |gamma(x)|. Near its zeros, as for digamma, the error is a few units in the last place of 1.
 *  @python lgamma(self) */
TIN_API tin_tensor *tin_lgamma(tin_tensor *x);
/** Derivative number `order` + 1 of lgamma.
 *  @python polygamma(self, n)
 *  @python digamma(self, {0}) */
TIN_API tin_tensor *tin_polygamma(tin_tensor *x, int order);
/** Hurwitz's zeta function: the sum of (q + k)^-s over k from 0 up, for s > 1. A negative `q` needs a whole `s`.
 *  @python zeta(self, q) */
TIN_API tin_tensor *tin_zeta(tin_tensor *s, tin_tensor *q);

/** The modified Bessel function of the first kind, of `order` 0 or 1. If `scaled`, times exp(-|x|).
 *  @python i0(self, {0}, {false})
 *  @python i0e(self, {0}, {true})
 *  @python i1(self, {1}, {false})
 *  @python i1e(self, {1}, {true}) */
TIN_API tin_tensor *tin_bessel_i(tin_tensor *x, int order, bool scaled);

typedef enum tin_chebyshev_kind {
  TIN_CHEBYSHEV_T,
  TIN_CHEBYSHEV_U,
  TIN_CHEBYSHEV_V,
  TIN_CHEBYSHEV_W
} tin_chebyshev_kind;
/** Chebyshev's polynomial of the first to the fourth kind. `degree` is truncated, and a negative one gives 0.
 *  @python chebyshev(self, degree, kind="t") */
TIN_API tin_tensor *tin_chebyshev(tin_tensor *x, tin_tensor *degree, tin_chebyshev_kind kind);

#endif
