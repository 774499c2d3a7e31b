/* What a training loop needs around its optimizer: rate schedules, gradient clipping, loss scaling and batches. All
 * that changes from step to step is a tensor, so a JIT replays them. For mixed precision, set the option AUTOCAST. */
#ifndef TINSMITH_TRAINING_H
#define TINSMITH_TRAINING_H

#include "tensor.h"

/* Schedules give the rate after `step` steps, as float32 or the wider dtype of the rates that they are given. Assign it
 * to tin_optim_rate. They combine like any tensors: the `start` of a decay may be a warm-up. */

/** Goes from `start` to `end` in a straight line over `steps` steps, and stays there.
 *  @python _core.linear_schedule(step, start, end, steps) */
TIN_API tin_tensor *tin_linear_schedule(tin_tensor *step, tin_tensor *start, tin_tensor *end, double steps);
/** Goes from `start` to `end` along half a cosine over `steps` steps, and stays there.
 *  @python _core.cosine_schedule(step, start, end, steps) */
TIN_API tin_tensor *tin_cosine_schedule(tin_tensor *step, tin_tensor *start, tin_tensor *end, double steps);
/** The cosine schedule again and again: first over `steps` steps, and then each time over `growth` times as many.
 *  @python _core.restart_schedule(step, start, end, steps, growth) */
TIN_API tin_tensor *tin_restart_schedule(tin_tensor *step, tin_tensor *start, tin_tensor *end, int64_t steps,
                                         int64_t growth);
/** `start`, multiplied by `factor` after every `period` steps. A period of 1 is exponential decay.
 *  @python _core.step_schedule(step, start, factor, period) */
TIN_API tin_tensor *tin_step_schedule(tin_tensor *step, tin_tensor *start, double factor, int64_t period);
/** `start`, multiplied by `factor` at each of the steps `milestones`.
 *  @python _core.milestone_schedule(step, start, factor, milestones) */
TIN_API tin_tensor *tin_milestone_schedule(tin_tensor *step, tin_tensor *start, double factor,
                                           const int64_t *milestones, int n_milestones);

/* Clipping. To clip each element, use tin_clamp. An optimizer does both with the settings max_norm and max_value. */

/** The `gradients`, all scaled by one factor so that their joint p-norm is at most `max_norm`, and then the norm that
 *  they had.
 *  @python _core.clip_norm(gradients, max_norm, p) */
TIN_API tin_tuple *tin_clip_norm(tin_tensor *const *gradients, int n_gradients, tin_tensor *max_norm, double p);

/* Loss scaling keeps small gradients from vanishing in float16. An optimizer does it all with tin_optim_scale_loss. */

/** The `gradients` divided by `scale`, and then whether all of them are finite.
 *  @python _core.unscale(gradients, scale) */
TIN_API tin_tuple *tin_unscale(tin_tensor *const *gradients, int n_gradients, tin_tensor *scale);
/** Assigns `scale` times `backoff` unless the step was `finite`, and times `growth` after `interval` such steps in a
 *  row, which the integer `streak` counts.
 *  @python _core.update_loss_scale(scale, streak, finite, growth, backoff, interval) */
TIN_API tin_status tin_update_loss_scale(tin_tensor *scale, tin_tensor *streak, tin_tensor *finite, double growth,
                                         double backoff, int64_t interval);
/** Assigns each of `tensors` its entry of `values` if `condition`, a bool of rank 0, holds. To skip a step that
 *  overflowed, take it on clones and assign those in this way.
 *  @python _core.assign_if(condition, tensors, values) */
TIN_API tin_status tin_assign_if(tin_tensor *condition, tin_tensor *const *tensors, int n_tensors,
                                 tin_tensor *const *values, int n_values);

/** The rows order[start], ..., order[start + size - 1] of each of `tensors`, which have equally many. For shuffled
 *  batches, draw an `order` with tin_randperm for each epoch. `start` is an integer of rank 0.
 *  @python _core.batch(tensors, order, start, size) */
TIN_API tin_tuple *tin_batch(tin_tensor *const *tensors, int n_tensors, tin_tensor *order, tin_tensor *start,
                             int64_t size);

#endif
