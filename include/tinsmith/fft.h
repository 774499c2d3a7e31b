/* Discrete Fourier transforms along one axis, in n log n time at any length. `n` is the length of the signal: the axis
 * is cut or padded with zeros to fit it, and TIN_NONE leaves the axis as it is. They compute in float32 or float64. */
#ifndef TINSMITH_FFT_H
#define TINSMITH_FFT_H

#include "movement.h"

/** Which direction divides by n. With TIN_FFT_ORTHO both divide by its square root. */
typedef enum tin_fft_norm { TIN_FFT_BACKWARD, TIN_FFT_ORTHO, TIN_FFT_FORWARD } tin_fft_norm;

/** Element k is the sum of x[j] * exp(-2 pi i j k / n).
 *  @python fft(self, n=None, axis=-1, norm="backward") */
TIN_API tin_tensor *tin_fft(tin_tensor *x, int64_t n, int axis, tin_fft_norm norm);
/** The inverse of tin_fft.
 *  @python ifft(self, n=None, axis=-1, norm="backward") */
TIN_API tin_tensor *tin_ifft(tin_tensor *x, int64_t n, int axis, tin_fft_norm norm);
/** The first n / 2 + 1 elements of the transform of a real signal. The others are their conjugates.
 *  @python rfft(self, n=None, axis=-1, norm="backward") */
TIN_API tin_tensor *tin_rfft(tin_tensor *x, int64_t n, int axis, tin_fft_norm norm);
/** The inverse of tin_rfft. By default `n` is even.
 *  @python irfft(self, n=None, axis=-1, norm="backward") */
TIN_API tin_tensor *tin_irfft(tin_tensor *x, int64_t n, int axis, tin_fft_norm norm);

/** The transforms of frames of `n_fft` samples of the last axis, `hop_length` apart (by default a quarter of a frame),
 *  as (..., frequencies, frames). Each is first multiplied by `window`, if not NULL, which is centred in it. With
 *  `center` the signal is padded by half a frame at each end. `normalized` divides by the square root of `n_fft`.
 *  With `onesided` a real signal gives n_fft / 2 + 1 frequencies.
 *  @python stft(self, n_fft, hop_length=None, window=None, center=True, pad_mode="reflect", normalized=False,
 *  onesided=True) */
TIN_API tin_tensor *tin_stft(tin_tensor *x, int64_t n_fft, int64_t hop_length, tin_tensor *window, bool center,
                             tin_pad_mode pad_mode, bool normalized, bool onesided);

#endif
