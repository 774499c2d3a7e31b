/* Activation functions beyond relu, sigmoid and tanh, which are primitives. Narrow floats are computed in float32. */
#ifndef TINSMITH_ACTIVATIONS_H
#define TINSMITH_ACTIVATIONS_H

#include "tensor.h"

typedef enum tin_gelu_form { TIN_GELU_NONE, TIN_GELU_TANH } tin_gelu_form; /* which approximation */

/** x * P(N < x) for a standard normal N: exactly, or by the usual formula with tanh.
 *  @python gelu(self, approximate="tanh") */
TIN_API tin_tensor *tin_gelu(tin_tensor *x, tin_gelu_form approximation);
/** x * sigmoid(x).
 *  @python silu(self)
 *  @python swish(self) */
TIN_API tin_tensor *tin_silu(tin_tensor *x);
/** x * sigmoid(1.702 * x).
 *  @python quick_gelu(self) */
TIN_API tin_tensor *tin_quick_gelu(tin_tensor *x);
/** x * tanh(softplus(x)).
 *  @python mish(self) */
TIN_API tin_tensor *tin_mish(tin_tensor *x);
/** log(sigmoid(x)).
 *  @python logsigmoid(self) */
TIN_API tin_tensor *tin_logsigmoid(tin_tensor *x);
/** x / (1 + |x|).
 *  @python softsign(self) */
TIN_API tin_tensor *tin_softsign(tin_tensor *x);
/** `x` kept between 0 and 6.
 *  @python relu6(self) */
TIN_API tin_tensor *tin_relu6(tin_tensor *x);
/** x * relu6(x + 3) / 6.
 *  @python hardswish(self) */
TIN_API tin_tensor *tin_hardswish(tin_tensor *x);
/** log(1 + exp(beta * x)) / beta. */
TIN_API tin_tensor *tin_softplus(tin_tensor *x, double beta);
/** tin_softplus with a tensor as the parameter, which broadcasts and gets a gradient.
 *  @python softplus(self, beta=1.0) */
TIN_API tin_tensor *tin_softplus_with(tin_tensor *x, tin_tensor *beta);
/** `x` where it is positive, and slope * x elsewhere. With a trained `slope`, this is PReLU.
 *  @python leaky_relu(self, neg_slope=0.01) */
TIN_API tin_tensor *tin_leaky_relu(tin_tensor *x, tin_tensor *slope);
/** `x` where it is positive, and alpha * (exp(x) - 1) elsewhere. */
TIN_API tin_tensor *tin_elu(tin_tensor *x, double alpha);
/** tin_elu with a tensor as the parameter, which broadcasts and gets a gradient.
 *  @python elu(self, alpha=1.0) */
TIN_API tin_tensor *tin_elu_with(tin_tensor *x, tin_tensor *alpha);
/** `x` where it is positive, and alpha * (exp(x / alpha) - 1) elsewhere. */
TIN_API tin_tensor *tin_celu(tin_tensor *x, double alpha);
/** tin_celu with a tensor as the parameter, which broadcasts and gets a gradient.
 *  @python celu(self, alpha=1.0) */
TIN_API tin_tensor *tin_celu_with(tin_tensor *x, tin_tensor *alpha);
/** gamma * elu(x, alpha). */
TIN_API tin_tensor *tin_selu(tin_tensor *x, double alpha, double gamma);
/** tin_selu with tensors as parameters, which broadcast and get gradients.
 *  @python selu(self, alpha=1.6732632423543772, gamma=1.0507009873554805) */
TIN_API tin_tensor *tin_selu_with(tin_tensor *x, tin_tensor *alpha, tin_tensor *gamma);
/** alpha * x + beta, kept between 0 and 1. */
TIN_API tin_tensor *tin_hardsigmoid(tin_tensor *x, double alpha, double beta);
/** tin_hardsigmoid with tensors as parameters, which broadcast and get gradients.
 *  @python hardsigmoid(self, alpha=0.16666666666666666, beta=0.5) */
TIN_API tin_tensor *tin_hardsigmoid_with(tin_tensor *x, tin_tensor *alpha, tin_tensor *beta);
/** `x` kept between `low` and `high`, with no gradient at either end.
 *  @python hardtanh(self, min_val=-1, max_val=1) */
TIN_API tin_tensor *tin_hardtanh(tin_tensor *x, tin_tensor *low, tin_tensor *high);

#endif
