/* Fourier transforms, windows and mel filters. ONNX keeps the parts of a signal along its last axis: one or two. */
#include "models/onnx/operator.h"

#include <math.h>

static tin_tensor *signal_of(tin_tensor *x) {
  return tin_size(x, -1) == 2 ? tin_as_complex(tn_onnx_widen(x)) : tin_squeeze(x, -1);
}

static tin_tensor *dft(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0);
  int axis = tn_onnx_axis(c, tn_onnx_int_at(c, 2, "axis", c->node->opset >= 20 ? -2 : 1), tin_rank(x));
  int64_t length = tn_onnx_has(c, 1) ? tn_onnx_count(c, 1, NULL, 0) : TIN_NONE;
  bool inverse = tn_onnx_int(c, "inverse", 0), onesided = tn_onnx_int(c, "onesided", 0);
  tin_tensor *y = (inverse    ? onesided ? tin_irfft : tin_ifft
                   : onesided ? tin_rfft
                              : tin_fft)(signal_of(x), length, axis, TIN_FFT_BACKWARD);
  return tin_cast(inverse && onesided ? tin_unsqueeze(y, -1) : tin_as_real(y), tin_dtype_of(x));
}

static tin_tensor *stft(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0), *signal = tin_rank(x) == 3 ? signal_of(x) : x, *window = tn_onnx_optional(c, 2);
  if (!tn_onnx_has_rank(c, signal, 2, 2)) return NULL;
  int64_t length = tn_onnx_count(c, 3, NULL, tin_size(window ? window : signal, -1));
  tin_tensor *y = tin_stft(signal, length, tn_onnx_count(c, 1, NULL, 0), window, false, TIN_PAD_CONSTANT, false,
                           tn_onnx_int(c, "onesided", 1));
  return tin_cast(tin_as_real(tin_transpose(y, 1, 2)), tin_dtype_of(x));
}

/* a - b cos(t) + c cos(2 t), over one period of t. */
static tin_tensor *cosine_window(tn_onnx_call *c, double constant, double first, double second) {
  int64_t size = tn_onnx_count(c, 0, NULL, 0);
  tin_tensor *angle = tin_mul(tin_iota(size, TIN_FLOAT32),
                              tin_float(2 * M_PI / (double)(tn_onnx_int(c, "periodic", 1) ? size : size - 1)));
  tin_tensor *y = tin_sub(tin_float(constant), tin_mul(tin_cos(angle), tin_float(first)));
  y = tin_add(y, tin_mul(tin_cos(tin_mul(angle, tin_int(2))), tin_float(second)));
  return tin_cast(y, tn_onnx_dtype_attribute(c, "output_datatype", TIN_FLOAT32, NULL));
}

static tin_tensor *hann_window(tn_onnx_call *c) { return cosine_window(c, 0.5, 0.5, 0); }

static tin_tensor *hamming_window(tn_onnx_call *c) {
  double constant = c->node->opset >= 29 ? 0.54 : 25. / 46;
  return cosine_window(c, tn_onnx_float(c, "alpha", constant), tn_onnx_float(c, "beta", 1 - constant), 0);
}

static tin_tensor *blackman_window(tn_onnx_call *c) { return cosine_window(c, 0.42, 0.5, 0.08); }

/* Triangles over whole bins of the spectrum, whose corners are evenly spaced in mels. */
static tin_tensor *mel_weight_matrix(tn_onnx_call *c) {
  int64_t n_mels = tn_onnx_count(c, 0, NULL, 0), length = tn_onnx_count(c, 1, NULL, 0),
          rate = tn_onnx_count(c, 2, NULL, 0);
  double low = log1p(tn_onnx_float_setting(c, 3, NULL, 0) / 700),
         high = log1p(tn_onnx_float_setting(c, 4, NULL, 0) / 700);
  tin_tensor *mels = tin_add(tin_mul(tin_iota(n_mels + 2, TIN_FLOAT64), tin_float((high - low) / (double)(n_mels + 2))),
                             tin_float(low));
  tin_tensor *corners = tin_floor(tin_mul(tin_expm1(mels), tin_float(700. * (double)(length + 1) / (double)rate)));
  tin_tensor *left = tin_narrow(corners, 0, 0, n_mels), *peak = tin_narrow(corners, 0, 1, n_mels),
             *right = tin_narrow(corners, 0, 2, n_mels);
  tin_tensor *bin = tin_unsqueeze(tin_iota(length / 2 + 1, TIN_FLOAT64), 1),
             *foot = tin_where(tin_lt(bin, peak), left, right);
  tin_tensor *height =
      tin_where(tin_eq(bin, peak), tin_int(1),
                tin_where(tin_eq(foot, peak), tin_int(0), tin_relu(tin_div(tin_sub(bin, foot), tin_sub(peak, foot)))));
  return tin_cast(height, tn_onnx_dtype_attribute(c, "output_datatype", TIN_FLOAT32, NULL));
}

const tn_onnx_operator tn_onnx_signal_operators[] = {
    {"DFT", 3, "axis inverse onesided", dft},
    {"STFT", 4, "onesided", stft, .settings = TN_ONNX_FROM(1)},
    {"HannWindow", 1, "output_datatype periodic", hann_window},
    {"HammingWindow", 1, "output_datatype periodic alpha beta", hamming_window},
    {"BlackmanWindow", 1, "output_datatype periodic", blackman_window},
    {"MelWeightMatrix", 5, "output_datatype", mel_weight_matrix, .settings = TN_ONNX_FROM(0)},
    {0},
};
