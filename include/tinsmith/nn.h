/* Layers: how their parameters start, and what they compute.
 *
 * A layer is no object. Keep its tensors in a struct of your own, and pass them in. A `weight` or `bias` of a
 * normalisation, and any `bias`, may be NULL to leave it out. New parameters have the default dtype and device; those
 * of a normalisation are plain ones and zeros. Convolutions compute with tin_conv and tin_conv_transpose. An embedding
 * is a table from tin_glorot_uniform, read with tin_embedding. */
#ifndef TINSMITH_NN_H
#define TINSMITH_NN_H

#include "tensor.h"

/** Draws `weight` (outputs, inputs) and `bias` (outputs) uniformly within 1 / sqrt(inputs). Without `with_bias`, sets
 *  `bias` to NULL.
 *  @python _core.nn_init_linear(in_features, out_features, bias) */
TIN_API tin_status tin_nn_init_linear(int64_t inputs, int64_t outputs, bool with_bias, tin_tensor **weight,
                                      tin_tensor **bias);
/** x times the transpose of `weight`, plus `bias`.
 *  @python _core.nn_linear(x, weight, bias=None) */
TIN_API tin_tensor *tin_nn_linear(tin_tensor *x, tin_tensor *weight, tin_tensor *bias);

/** Draws `weight` (outputs, inputs / groups, kernel...) and `bias` (outputs) uniformly within
 *  1 / sqrt(inputs * the kernel's area). If `transposed`, the weight is (inputs, outputs / groups, kernel...).
 *  @python _core.nn_init_conv(in_channels, out_channels, kernel_size, groups, transposed, bias) */
TIN_API tin_status tin_nn_init_conv(int64_t inputs, int64_t outputs, const int64_t *kernel, int n_kernel,
                                    int64_t groups, bool transposed, bool with_bias, tin_tensor **weight,
                                    tin_tensor **bias);

/** Draws an LSTM cell's weights, (4 * hidden, inputs) and (4 * hidden, hidden), uniformly within 1 / sqrt(hidden). Its
 *  biases start as zeros.
 *  @python _core.nn_init_lstm(input_size, hidden_size) */
TIN_API tin_status tin_nn_init_lstm(int64_t inputs, int64_t hidden, tin_tensor **input_weight,
                                    tin_tensor **hidden_weight);
/** One step of an LSTM, with gates in the order input, forget, cell, output. A NULL `hidden` or `cell` is zeros.
 *  @python _core.nn_lstm_cell(x, weight_ih, weight_hh, bias_ih=None, bias_hh=None, h=None, c=None) */
TIN_API tin_status tin_nn_lstm_cell(tin_tensor *x, tin_tensor *input_weight, tin_tensor *hidden_weight,
                                    tin_tensor *input_bias, tin_tensor *hidden_bias, tin_tensor *hidden,
                                    tin_tensor *cell, tin_tensor **next_hidden, tin_tensor **next_cell);

/** The next hidden state and cell of an LSTM, from its `cell` and from `scores`: the sum of its two products and their
 *  biases, with the parts input, forget, candidate and output along the last axis. The optional `peepholes` hold the
 *  weights by which the input, forget and output gates see the cell.
 *  @python lstm_step(self, cell, peepholes=None) */
TIN_API tin_status tin_lstm_step(tin_tensor *scores, tin_tensor *cell, tin_tensor *peepholes, tin_tensor **next_hidden,
                                 tin_tensor **next_cell);
/** The next `hidden` state of a GRU, from its two products with their biases, each with the parts reset, update and
 *  candidate along the last axis. With the optional `candidate_weight`, the reset gate scales the state before its
 *  product with that weight, as in the original paper, and `from_hidden` holds only the gates' parts.
 *  @python gru_step(self, from_hidden, hidden, candidate_weight=None) */
TIN_API tin_tensor *tin_gru_step(tin_tensor *from_input, tin_tensor *from_hidden, tin_tensor *hidden,
                                 tin_tensor *candidate_weight);

/** The step of a recurrent layer. GRU_RESET_FIRST is tin_gru_step with a `candidate_weight`. */
typedef enum tin_cell { TIN_CELL_LSTM, TIN_CELL_GRU, TIN_CELL_GRU_RESET_FIRST, TIN_CELL_TANH, TIN_CELL_RELU } tin_cell;

/** One direction of one recurrent layer over `x`, (steps, batch, inputs), as a loop inside the plan. `outputs` has the
 *  hidden state after each step. The weights and biases have the parts of tin_lstm_step or tin_gru_step along their
 *  first axis. A NULL `hidden` or `cell` is zeros, and all after the two weights may be NULL. Only an LSTM has a cell,
 *  peepholes, and a `projection`, (outputs, width), of its hidden state. Past its entry in `lengths`, (batch), a
 * sequence keeps its state and gives zeros.
 *  @python _core.nn_recurrent(kind, x, weight_ih, weight_hh, bias_ih=None, bias_hh=None, h=None, c=None,
 *          peepholes=None, projection=None, lengths=None, reverse=False) */
TIN_API tin_status tin_nn_recurrent(tin_cell kind, tin_tensor *x, tin_tensor *input_weight, tin_tensor *hidden_weight,
                                    tin_tensor *input_bias, tin_tensor *hidden_bias, tin_tensor *hidden,
                                    tin_tensor *cell, tin_tensor *peepholes, tin_tensor *projection,
                                    tin_tensor *lengths, bool reverse, tin_tensor **outputs, tin_tensor **last_hidden,
                                    tin_tensor **last_cell);

/** Rotary positions: turns pairs of the features of `x`, its last axis, by the angles whose `cos` and `sin` are given.
 *  With n angles along their last axis, feature i pairs with n + i, or if `interleaved`, 2i with 2i + 1. Features from
 *  2n on stay as they are.
 *  @python rotary(self, cos, sin, interleaved=False) */
TIN_API tin_tensor *tin_rotary(tin_tensor *x, tin_tensor *cos, tin_tensor *sin, bool interleaved);

/** The mean and the biased variance of each channel of `x` (batch, channels, ...), in float32 or wider.
 *  @python _core.nn_batch_stats(x) */
TIN_API tin_status tin_nn_batch_stats(tin_tensor *x, tin_tensor **mean, tin_tensor **variance);
/** The running statistics, moved by `momentum` towards the `mean` and the biased `variance` of a batch. That variance
 *  is first corrected for having been taken over `count` values, unless that is TIN_NONE. Nothing is written.
 *  @python _core.nn_running_stats(running_mean, running_var, mean, var, momentum, count=None) */
TIN_API tin_status tin_nn_running_stats(tin_tensor *running_mean, tin_tensor *running_variance, tin_tensor *mean,
                                        tin_tensor *variance, double momentum, tin_dim count, tin_tensor **next_mean,
                                        tin_tensor **next_variance);
/** Normalises each channel of `x` (batch, channels, ...). In `training`, uses the batch's statistics and moves the
 *  running ones towards them by `momentum`; otherwise uses the running ones. If those are NULL, always uses the
 *  batch's.
 *  @python _core.nn_batch_norm(x, weight=None, bias=None, running_mean=None, running_var=None, training=False,
 *          momentum=0.1, eps=1e-5) */
TIN_API tin_tensor *tin_nn_batch_norm(tin_tensor *x, tin_tensor *weight, tin_tensor *bias, tin_tensor *running_mean,
                                      tin_tensor *running_variance, bool training, double momentum, double epsilon);
/** The same by a given `mean` and biased `variance`, towards which the running ones move unless they are NULL.
 *  @python _core.nn_batch_norm_by(x, mean, var, weight=None, bias=None, running_mean=None, running_var=None,
 *          momentum=0.1, eps=1e-5) */
TIN_API tin_tensor *tin_nn_batch_norm_by(tin_tensor *x, tin_tensor *mean, tin_tensor *variance, tin_tensor *weight,
                                         tin_tensor *bias, tin_tensor *running_mean, tin_tensor *running_variance,
                                         double momentum, double epsilon);
/** Normalises each sample of `x` (batch, channels, ...) within `groups` sets of channels, then scales and shifts each
 *  channel. With as many groups as channels this is instance normalisation.
 *  @python _core.nn_group_norm(x, num_groups, weight=None, bias=None, eps=1e-5) */
TIN_API tin_tensor *tin_nn_group_norm(tin_tensor *x, int64_t groups, tin_tensor *weight, tin_tensor *bias,
                                      double epsilon);
/** Normalises over the last axes of `x`, which must have the sizes in `shape`, then scales and shifts.
 *  @python _core.nn_layer_norm(x, normalized_shape, weight=None, bias=None, eps=1e-5) */
TIN_API tin_tensor *tin_nn_layer_norm(tin_tensor *x, const tin_dim *shape, int rank, tin_tensor *weight,
                                      tin_tensor *bias, double epsilon);
/** The same, with the mean and the variance taken along `axes`.
 *  @python _core.nn_layer_norm_along(x, normalized_shape, axis, weight=None, bias=None, eps=1e-5) */
TIN_API tin_tensor *tin_nn_layer_norm_along(tin_tensor *x, const tin_dim *shape, int rank, const int64_t *axes,
                                            int n_axes, tin_tensor *weight, tin_tensor *bias, double epsilon);
/** Divides by the root mean square over the last axis, in float32 or wider, then scales.
 *  @python _core.nn_rms_norm(x, weight=None, eps=1e-6) */
TIN_API tin_tensor *tin_nn_rms_norm(tin_tensor *x, tin_tensor *weight, double epsilon);

#endif
