/* Optimizers. The learning rate and all that changes from step to step are tensors, so a captured step replays. */
#ifndef TINSMITH_OPTIM_H
#define TINSMITH_OPTIM_H

#include "tensor.h"

/** An optimizer keeps its parameters alive, and changes them in place. One listed twice counts once. */
typedef struct tin_optim tin_optim;

/** Gradient descent. Settings: momentum 0, weight_decay 0, nesterov 0, classic 0. */
TIN_API tin_optim *tin_sgd(tin_tensor *const *parameters, int n_parameters, double rate);
/** Descent scaled for each tensor by its norm over its gradient's. Settings: momentum 0.9, weight_decay 1e-4,
 *  nesterov 0, classic 1, pre_wd 1, tcoef 0.001. */
TIN_API tin_optim *tin_lars(tin_tensor *const *parameters, int n_parameters, double rate);
/** Descent along the orthogonalised momentum. Settings: momentum 0.95, weight_decay 0.1, nesterov 1, ns_steps 5. */
TIN_API tin_optim *tin_muon(tin_tensor *const *parameters, int n_parameters, double rate);
/** Adam. Settings: b1 0.9, b2 0.999, eps 1e-8. */
TIN_API tin_optim *tin_adam(tin_tensor *const *parameters, int n_parameters, double rate);
/** Adam with decoupled weight decay. Settings: those of Adam, and weight_decay 0.01. */
TIN_API tin_optim *tin_adamw(tin_tensor *const *parameters, int n_parameters, double rate);
/** AdamW scaled for each tensor by its norm over its update's. Settings: b1 0.9, b2 0.999, eps 1e-6, weight_decay 0. */
TIN_API tin_optim *tin_lamb(tin_tensor *const *parameters, int n_parameters, double rate);

/** Changes one of the settings named above, or one of two that all have, which are off at 0: max_value clips each
 *  element of the gradients, and then max_norm their joint norm. A JIT that takes this optimizer's steps then records
 * again. */
TIN_API tin_status tin_optim_set(tin_optim *optim, const char *setting, double value);
/** Makes `group`, an optimizer of other parameters with a rate and settings of its own, a part of `optim`. It is then
 *  stepped and distributed with `optim`, and its gradients and state are listed after those of `optim`, whose clipping
 * and loss scale count for both. */
TIN_API tin_status tin_optim_add_group(tin_optim *optim, tin_optim *group);
/** Has tin_minimize differentiate the loss times a scale, which starts at `scale`, and divide the gradients by it. A
 *  step whose gradients are not finite is skipped and halves the scale; `interval` others in a row double it. The scale
 *  and that count are the last of the state. */
TIN_API tin_status tin_optim_scale_loss(tin_optim *optim, double scale, int64_t interval);
/** The learning rate, of shape (1). Change it with tin_assign, as to that of a schedule from training.h. */
TIN_API tin_tensor *tin_optim_rate(tin_optim *optim);
/** The rate and every other tensor that the optimizer keeps besides the parameters, in a fixed order. Save these, and
 *  assign them back, to resume training. */
TIN_API tin_tuple *tin_optim_state(tin_optim *optim);

/** Takes one step that lowers `loss`, which has rank 0. Computes the loss, the gradients and the update in one plan,
 *  so the loss can be read afterwards at no cost. */
TIN_API tin_status tin_minimize(tin_optim *optim, tin_tensor *loss);
/** Takes one step with gradients of your own: one for each parameter, as they were listed. They are not scaled. */
TIN_API tin_status tin_optim_step(tin_optim *optim, tin_tensor *const *gradients, int n_gradients);

/* The two update rules behind all of the above, for callers that keep the state themselves. Each list has one tensor
 * for each parameter. They assign the parameters and the state, and leave realizing them to the caller. */

/** The rule of SGD, LARS and Muon. `velocities` may be empty if `momentum` is 0. `classic` applies the rate before the
 *  momentum. `coupled_decay` adds the decay to the gradient, and otherwise it shrinks the parameter. A `trust` of 0
 * turns off the scaling by norms, and an empty `polynomial` the Newton-Schulz steps.
 *  @python _core.momentum_update(params, grads, b, lr, momentum, weight_decay, nesterov, classic, pre_wd, tcoef,
 *          ns_steps, ns_coefficients) */
TIN_API tin_status tin_momentum_update(tin_tensor *const *parameters, int n_parameters, tin_tensor *const *gradients,
                                       int n_gradients, tin_tensor *const *velocities, int n_velocities,
                                       tin_tensor *rate, double momentum, double weight_decay, bool nesterov,
                                       bool classic, bool coupled_decay, double trust, int newton_schulz_steps,
                                       const double *polynomial, int n_polynomial);
/** The rule of Adam, AdamW and, with `layerwise`, LAMB. `b1_power` and `b2_power` start at 1; the moments at 0.
 *  @python _core.adam_update(params, grads, m, v, lr, b1_t, b2_t, b1, b2, eps, weight_decay, layerwise) */
TIN_API tin_status tin_adam_update(tin_tensor *const *parameters, int n_parameters, tin_tensor *const *gradients,
                                   int n_gradients, tin_tensor *const *means, int n_means, tin_tensor *const *squares,
                                   int n_squares, tin_tensor *rate, tin_tensor *b1_power, tin_tensor *b2_power,
                                   double b1, double b2, double epsilon, double weight_decay, bool layerwise);

#endif
