/* The layers that have weights: linear, convolution and LSTM. */
#include <math.h>

#include "tensor/tensor.h"
#include "tinsmith.h"

/* Uniform within 1 / sqrt(fan_in) of 0, which keeps a layer's outputs about as large as its inputs. */
static tin_tensor *draw(const tin_dim *shape, int rank, double fan_in) {
  double bound = 1 / sqrt(fmax(fan_in, 1));
  return tin_uniform(shape, rank, -bound, bound, TIN_AUTO, NULL);
}

static tin_status draw_weight_and_bias(const char *op, const tin_dim *shape, int rank, int64_t outputs, double fan_in,
                                       bool with_bias, tin_tensor **weight, tin_tensor **bias) {
  if (!weight || (with_bias && !bias)) return tn_failure(op);
  if (bias) *bias = NULL;
  *weight = draw(shape, rank, fan_in);
  if (*weight && with_bias && !(*bias = draw(TIN_DIMS(outputs), fan_in))) *weight = NULL;
  return *weight ? TIN_OK : tn_failure(op);
}

tin_status tin_nn_init_linear(int64_t inputs, int64_t outputs, bool with_bias, tin_tensor **weight, tin_tensor **bias) {
  return draw_weight_and_bias("init_linear", TIN_DIMS(outputs, inputs), outputs, (double)inputs, with_bias, weight,
                              bias);
}

tin_tensor *tin_nn_linear(tin_tensor *x, tin_tensor *weight, tin_tensor *bias) {
  return tin_linear(x, tin_transpose(weight, 1, 0), bias, TIN_AUTO);
}

tin_status tin_nn_init_conv(int64_t inputs, int64_t outputs, const int64_t *kernel, int n_kernel, int64_t groups,
                            bool transposed, bool with_bias, tin_tensor **weight, tin_tensor **bias) {
  if (!kernel || n_kernel < 1 || n_kernel > TIN_MAX_RANK - 2)
    return tin_fail(TIN_ERR_VALUE, "init_conv: a kernel has 1 to %d sizes, not %d", TIN_MAX_RANK - 2, n_kernel);
  if (groups < 1 || inputs % groups != 0 || outputs % groups != 0)
    return tin_fail(TIN_ERR_VALUE, "init_conv: %lld inputs and %lld outputs do not split into %lld groups",
                    (long long)inputs, (long long)outputs, (long long)groups);

  tin_dim shape[TIN_MAX_RANK] = {transposed ? inputs : outputs, (transposed ? outputs : inputs) / groups};
  double fan_in = (double)inputs;
  for (int i = 0; i < n_kernel; i++) {
    shape[2 + i] = kernel[i];
    fan_in *= (double)kernel[i];
  }
  TN_TRY(draw_weight_and_bias("init_conv", shape, 2 + n_kernel, outputs, fan_in, with_bias, weight, bias));
  /* tinygrad draws a transposed weight a second time, and a seed must give the same model as it does there. */
  if (transposed) *weight = draw(shape, 2 + n_kernel, fan_in);
  return *weight ? TIN_OK : tn_failure("init_conv");
}

tin_status tin_nn_init_lstm(int64_t inputs, int64_t hidden, tin_tensor **input_weight, tin_tensor **hidden_weight) {
  if (!input_weight || !hidden_weight) return tn_failure("init_lstm");
  tin_dim rows = tin_dim_mul(4, hidden); /* three gates and the candidate */
  *input_weight = draw(TIN_DIMS(rows, inputs), (double)hidden);
  *hidden_weight = draw(TIN_DIMS(rows, hidden), (double)hidden);
  return *input_weight && *hidden_weight ? TIN_OK : tn_failure("init_lstm");
}
