/* Fourier transforms, by Stockham's form of the mixed-radix method. Each stage is a product with a small matrix, so it
 * runs as a GEMM on every device. A length with a large prime factor goes by way of a convolution (Bluestein).
 *
 * The work is on reals: a signal is (rows, length, parts), with one part if it is real and two if it is complex. */
#include "ops/ops.h"
#include "tensor/build.h"
#include "tensor/storage.h"

enum {
  MAX_RADIX = 40,      /* of a stage that could be split */
  MAX_PRIME = 127,     /* beyond it, Bluestein's three transforms cost less than one stage */
  MIN_MATRIX_USES = 8, /* for each row of a matrix, to repay making one with its twiddle factors for each frequency */
  MAX_OF_TWO = 80,     /* the length of either of just two stages, */
  MIN_ROWS = 8,        /* and the rows that repay them */
  VECTOR = 16,         /* elements that fill vectors of any width */
  PASS_COST = 32,      /* of moving an element, in multiplications */
};

static tin_tensor *positions(int64_t count, int trailing, int64_t largest_product) {
  return tin_cast(tn_positions(count, trailing), tn_position_dtype(largest_product));
}

/* cos(2 pi turn / n - quarters * pi / 2). The angle is folded among integers, so that it loses nothing. */
static tin_tensor *cosine(tin_tensor *turn, int64_t n, tin_tensor *quarters, tin_dtype dtype) {
  tin_tensor *phase = tin_sub(tin_mul(tin_mod(turn, tin_int(n)), tin_int(4)), tin_mul(quarters, tin_int(n)));
  tin_tensor *folded = tin_sub(tin_abs(tin_sub(tin_mod(phase, tin_int(4 * n)), tin_int(2 * n))), tin_int(n));
  return tin_sin(tn_times(tin_cast(folded, dtype), M_PI_2 / (double)n));
}

/* exp(-2 pi i turn / n). */
static tin_tensor *root_of_unity(tin_tensor *turn, int64_t n, tin_dtype dtype) {
  return tin_complex(cosine(turn, n, tin_int(0), dtype), cosine(turn, n, tin_int(-1), dtype));
}

static tin_tensor *to_complex(tin_tensor *x) {
  return tin_size(x, -1) == 2 ? tin_as_complex(x) : tin_complex(tin_squeeze(x, -1), tin_int(0));
}

static int64_t largest_prime_factor(int64_t n) {
  for (int64_t factor = 2; factor * factor <= n; factor++)
    while (n % factor == 0 && n > factor) n /= factor;
  return n;
}

/* The factor of `n` that leaves the fewest stages, as alike as they can be. */
static int64_t next_radix(int64_t n) {
  int64_t best = largest_prime_factor(n);
  double ideal = pow((double)n, 1 / fmax(ceil(log((double)n) / log(MAX_RADIX + 0.5)), 1));
  for (int64_t radix = 2; best <= MAX_RADIX && radix <= MAX_RADIX; radix++)
    if (n % radix == 0 && fabs(log((double)radix / ideal)) <= fabs(log((double)best / ideal)) + 1e-9) best = radix;
  return best;
}

/* A transform under way. values[row, f, part, r] is frequency f of the transform, of length `done`, of the
 * samples r, r + left, r + 2 * left, ... */
typedef struct partial {
  tin_tensor *values;
  int64_t done, left;
} partial;

/* Joins `radix` transforms into one, and keeps the first `kept` of the `radix` frequencies that each old one gives. */
static partial stage(partial from, int64_t radix, int64_t kept) {
  tin_dtype dtype = tin_dtype_of(from.values);
  tin_dim rows = tin_size(from.values, 0), count = tin_size(from.values, 1), parts = tin_size(from.values, 2);
  int64_t done = from.done * radix, left = from.left / radix, largest = 8 * done * radix;
  tin_tensor *old = positions(count, 0, largest);
  tin_tensor *added = tin_mul(positions(kept, 1, largest), tin_int(from.done));
  tin_tensor *x = tin_reshape(from.values, TIN_DIMS(rows, count, parts, radix, left));

  /* The matrix is (frequency or 1, kept, new part, old part, radix). */
  tin_tensor *frequency = tin_reshape(added, TIN_DIMS(1, kept, 1, 1, 1));
  if (count == 1 || tin_dim_hi(rows) * left >= MIN_MATRIX_USES * radix) {
    frequency = tin_add(frequency, tin_reshape(old, TIN_DIMS(count, 1, 1, 1, 1)));
  } else {
    tin_tensor *turn = tin_mul(tin_reshape(old, TIN_DIMS(count, 1, 1)), positions(radix, 1, largest));
    x = tin_mul(tin_as_complex(tn_move_axis(x, 2, 4)), root_of_unity(turn, done, dtype));
    x = tin_stack(TIN_TENSORS(tin_real(x), tin_imag(x)), 2);
  }
  tin_tensor *quarters = tin_sub(positions(parts, 1, largest), positions(2, 2, largest));
  tin_tensor *matrix = cosine(tin_mul(frequency, positions(radix, 0, largest)), done, quarters, dtype);

  matrix = tin_reshape(matrix, TIN_DIMS(tin_size(matrix, 0), 2 * kept, parts * radix));
  x = tn_matmul(matrix, tin_reshape(x, TIN_DIMS(rows, count, parts * radix, left)));
  x = tin_transpose(tin_reshape(x, TIN_DIMS(rows, count, kept, 2, left)), 1, 2);
  return (partial){tin_reshape(x, TIN_DIMS(rows, kept * count, 2, left)), done, left};
}

/* Many short signals. Their time goes in passes over memory, so they take just two stages, which leave the frequencies
 * in order. Both have vectors along the frequencies of the first, padded to a whole number of them. */

static int64_t whole_vectors(int64_t count) { return (count + VECTOR - 1) / VECTOR * VECTOR; }

/* The length of the first stage that costs the fewest multiplications, or 0 if two stages are not enough. */
static int64_t first_of_two(int64_t n) {
  int64_t best = 0, least = INT64_MAX;
  for (int64_t first = VECTOR / 2; first <= MAX_OF_TWO; first++) {
    int64_t second = n / first, cost = whole_vectors(first) * second * (first + 2 * second + PASS_COST);
    if (n % first != 0 || second < 2 || second > MAX_OF_TWO || cost >= least) continue;
    best = first;
    least = cost;
  }
  return best;
}

/* A broadcast that comes before the arithmetic lets the next stage compute its operand as it packs it. */
static tin_tensor *twice(tin_tensor *x) {
  return tin_expand(tin_unsqueeze(tin_contiguous(x), 2), TIN_DIMS(-1, -1, 2, -1));
}

/* The transforms of every `second`th sample, as complex (rows, second, 2, width), twice over. Those of a real signal
 * pass through memory at half that size, as Hartley's transform: the real part less the imaginary. */
static tin_tensor *first_stage(tin_tensor *x, int64_t first, int64_t second, int64_t width) {
  tin_dtype dtype = tin_dtype_of(x);
  tin_dim rows = tin_size(x, 0), parts = tin_size(x, 2);
  x = tin_transpose(tin_reshape(x, TIN_DIMS(rows, first, second, parts)), 1, 2);
  x = tin_reshape(x, TIN_DIMS(rows, second, first * parts));
  tin_tensor *k = tn_positions(width, 0);
  if (parts == 2) {
    tin_tensor *quarters = tin_sub(tn_positions(2, 2), tn_positions(2, 1));
    tin_tensor *matrix = cosine(tin_mul(tn_positions(first, 3), k), first, quarters, dtype);
    x = twice(tn_matmul(x, tin_reshape(matrix, TIN_DIMS(2 * first, 2 * width))));
    return tin_complex(tin_narrow(x, 3, 0, width), tin_narrow(x, 3, width, width));
  }
  tin_tensor *root = root_of_unity(tin_mul(tn_positions(first, 1), k), first, dtype), *is_zero = tin_eq(k, tin_int(0));
  tin_tensor *matrix = tn_avoiding(is_zero, tn_times(tin_sub(tin_real(root), tin_imag(root)), 0.5), 1);
  x = twice(tn_matmul(x, matrix));
  tin_tensor *mirrored = tn_pad_axis(tin_flip(tin_narrow(x, 3, 1, first - 1), TIN_INTS(3)), 3, 1, width - first);
  return tin_complex(tin_add(mirrored, x), tn_avoiding(is_zero, tin_sub(mirrored, x), 0));
}

/* x[:, :, :first], as (rows, frequencies, 2) and cut to `wanted`. Slices would take a pass of their own. A write to a
 * padded view drops the same elements, and joins the kernel that makes them. */
static tin_tensor *without_padding(tin_tensor *x, int64_t first, int64_t wanted) {
  tn_entry entry = tn_enter();
  tn_node *values = tn_node_of(x);
  if (!values) return tn_leave_with(entry, NULL);
  const tin_dim *size = values->shape;
  tn_node *result = tn_fresh_empty(TIN_DIMS(size[0], wanted, 2), values->dtype, values->placement);
  tn_node *view = tn_reshaped(tn_padded(result, 1, 0, size[1] * first - wanted), TIN_DIMS(size[0], size[1], first, 2));
  return tn_leave_with(entry, tn_tensor_new(tn_stored(result, tn_padded(view, 2, 0, size[2] - first), values)));
}

static tin_tensor *two_stages(tin_tensor *x, int64_t first, int64_t wanted) {
  tin_dtype dtype = tin_dtype_of(x);
  int64_t rows = tin_size(x, 0), n = tin_size(x, 1), second = n / first, width = whole_vectors(first);
  tin_tensor *y = first_stage(x, first, second, width), *part = tn_positions(2, 1);
  tin_tensor *turn = tin_mul(tn_positions(second, 2), tn_positions(width, 0));
  tin_tensor *twiddled = tin_add(tin_mul(tin_real(y), cosine(turn, n, tin_neg(part), dtype)),
                                 tin_mul(tin_imag(y), cosine(turn, n, tin_sub(tin_int(1), part), dtype)));

  int64_t kept = (wanted + first - 1) / first;
  turn = tin_mul(tn_positions(kept, 3), tn_positions(second, 1));
  tin_tensor *matrix = cosine(turn, second, tin_sub(tn_positions(2, 0), tn_positions(2, 2)), dtype);
  x = tn_matmul(tin_reshape(matrix, TIN_DIMS(2 * kept, 2 * second)),
                tin_reshape(twiddled, TIN_DIMS(rows, 2 * second, width)));
  return without_padding(tin_transpose(tin_reshape(x, TIN_DIMS(rows, kept, 2, width)), 2, 3), first, wanted);
}

/* Whether `x` has many rows, all on one device. */
static bool suits_two_stages(const tin_tensor *x) {
  return x->placement && tn_n_parts(x->placement) == 1 && tin_dim_lo(tin_size(x, 0)) >= MIN_ROWS &&
         !tin_dim_is_symbolic(tin_size(x, 0));
}

static tin_tensor *transform(tin_tensor *x, int64_t wanted);

static tin_tensor *transform_complex(tin_tensor *z, int64_t padded_length) {
  return tin_as_complex(transform(tin_as_real(tn_pad_axis(z, 1, 0, padded_length - tin_size(z, 1))), padded_length));
}

/* As 2 j k = j^2 + k^2 - (k - j)^2, the transform is a convolution with a chirp, which may have a longer length. */
static tin_tensor *bluestein(tin_tensor *x, int64_t wanted) {
  int64_t n = tin_size(x, 1), length = n + wanted - 1;
  while (largest_prime_factor(length) > 5) length++;
  tin_tensor *j = tin_unsqueeze(positions(length, 0, 8 * length * length), 0);
  tin_tensor *lag = tin_where(tin_lt(j, tin_int(wanted)), j, tin_sub(tin_int(length), j));
  tin_tensor *filter = tin_conj(root_of_unity(tin_square(lag), 2 * n, tin_dtype_of(x)));
  tin_tensor *chirp = root_of_unity(tin_square(tin_narrow(j, 1, 0, n)), 2 * n, tin_dtype_of(x));

  tin_tensor *product = tin_mul(transform_complex(tin_mul(to_complex(x), chirp), length),
                                tn_times(transform_complex(filter, length), 1 / (double)length));
  tin_tensor *convolved = tin_conj(transform_complex(tin_conj(product), length));
  return tin_as_real(tin_mul(tin_narrow(convolved, 1, 0, wanted), tin_narrow(chirp, 1, 0, wanted)));
}

/* The first `wanted` frequencies of each row, as (rows, wanted, 2). */
static tin_tensor *transform(tin_tensor *x, int64_t wanted) {
  if (!x) return NULL;
  int64_t n = tin_size(x, 1), radix = next_radix(n);
  if (radix > MAX_PRIME) return bluestein(x, wanted);
  if (n > MAX_RADIX && suits_two_stages(x) && first_of_two(n)) return two_stages(x, first_of_two(n), wanted);
  partial state = {tin_unsqueeze(tin_transpose(x, 1, 2), 1), 1, n};
  do {
    radix = next_radix(state.left);
    state = stage(state, radix, radix < state.left ? radix : (wanted + state.done - 1) / state.done);
  } while (state.values && state.left > 1);
  return tin_narrow(tin_squeeze(state.values, 3), 1, 0, wanted);
}

/* All `n` frequencies of a real signal from the first n / 2 + 1, along the last axis. */
static tin_tensor *with_conjugates(tin_tensor *half, int64_t n) {
  tin_tensor *rest = tin_conj(tin_flip(tin_narrow(half, -1, 1, (n - 1) / 2), TIN_INTS(-1)));
  return tin_cat(TIN_TENSORS(half, rest), -1);
}

static tin_tensor *resized(tin_tensor *x, int64_t length) {
  if (!x || tin_size(x, -1) >= length) return tin_narrow(x, -1, 0, length);
  return tn_pad_axis(x, tin_rank(x) - 1, 0, length - tin_size(x, -1));
}

static tin_tensor *fourier(const char *op, bool inverse, bool real, tin_tensor *x, int64_t n, int axis,
                           tin_fft_norm norm) {
  if (!tn_check_rank(op, x, 1) || !tn_check_axis(op, x, axis)) return NULL;
  axis = tn_axis_of(x, axis);
  if (!tn_check_concrete(op, x, 1u << axis)) return NULL;
  if (n == TIN_NONE) n = inverse && real ? 2 * (tin_size(x, axis) - 1) : tin_size(x, axis);
  if (n < 1 || n > 1 << 28) return tn_fail(TIN_ERR_VALUE, "%s: the length cannot be %lld", op, (long long)n);
  if (norm > TIN_FFT_FORWARD) return tn_fail(TIN_ERR_VALUE, "%s: norm cannot be %d", op, norm);
  if (real && !inverse && tin_dtype_is_complex(tin_dtype_of(x)))
    return tn_fail(TIN_ERR_TYPE, "%s: the signal must be real, not %s; use fft", op, tin_dtype_name(tin_dtype_of(x)));

  tin_scope scope = tin_scope_begin();
  int last = tin_rank(x) - 1;
  x = tn_move_axis(x, axis, last);
  if (!tin_dtype_is_complex(tin_dtype_of(x))) x = tin_cast(x, tn_wide_dtype(tn_strong_dtype(tin_dtype_of(x))));
  x = inverse && real ? with_conjugates(resized(x, n / 2 + 1), n) : resized(x, n);
  /* The inverse is the conjugate of the transform of the conjugate. */
  if (inverse) x = tin_conj(x);
  x = tin_dtype_is_complex(tin_dtype_of(x)) ? tin_as_real(x) : tin_unsqueeze(x, -1);
  if (!x) return tin_scope_return(scope, NULL);

  tn_dims shape = tn_dims_of(x);
  x = tin_reshape(x, TIN_DIMS(tn_dims_product(shape.at, last), n, tin_size(x, -1)));
  shape.at[last] = real && !inverse ? n / 2 + 1 : n;
  shape.at[last + 1] = 2;
  x = transform(x, shape.at[last]);
  if (norm == TIN_FFT_ORTHO) x = tn_times(x, 1 / sqrt((double)n));
  if (norm == (inverse ? TIN_FFT_BACKWARD : TIN_FFT_FORWARD)) x = tn_times(x, 1 / (double)n);
  x = tin_as_complex(tin_reshape(x, TN_DIMS(shape)));
  if (inverse) x = real ? tin_real(x) : tin_conj(x);
  return tin_scope_return(scope, tn_move_axis(x, last, axis));
}

tin_tensor *tin_fft(tin_tensor *x, int64_t n, int axis, tin_fft_norm norm) {
  return fourier("fft", false, false, x, n, axis, norm);
}

tin_tensor *tin_ifft(tin_tensor *x, int64_t n, int axis, tin_fft_norm norm) {
  return fourier("ifft", true, false, x, n, axis, norm);
}

tin_tensor *tin_rfft(tin_tensor *x, int64_t n, int axis, tin_fft_norm norm) {
  return fourier("rfft", false, true, x, n, axis, norm);
}

tin_tensor *tin_irfft(tin_tensor *x, int64_t n, int axis, tin_fft_norm norm) {
  return fourier("irfft", true, true, x, n, axis, norm);
}

tin_tensor *tin_stft(tin_tensor *x, int64_t n_fft, int64_t hop_length, tin_tensor *window, bool center,
                     tin_pad_mode pad_mode, bool normalized, bool onesided) {
  if (!tn_check_rank("stft", x, 1)) return NULL;
  if (hop_length == TIN_NONE) hop_length = n_fft / 4;
  if (n_fft < 1 || hop_length < 1)
    return tn_fail(TIN_ERR_VALUE, "stft: n_fft and hop_length are %s, but must be positive",
                   tn_shape_text(TIN_DIMS(n_fft, hop_length)).text);
  if (window && (tin_rank(window) != 1 || tin_dim_hi(tin_size(window, 0)) > n_fft))
    return tn_fail(TIN_ERR_VALUE, "stft: a window of shape %s does not fit a frame of %lld", tn_shape_of(window).text,
                   (long long)n_fft);
  if (window && !tn_check_concrete("stft", window, 1)) return NULL;

  tin_scope scope = tin_scope_begin();
  if (center) x = tin_pad(x, TIN_DIMS(n_fft / 2, n_fft / 2), false, pad_mode, NULL);
  tin_tensor *frames = tin_window(x, -1, n_fft, hop_length, 1);
  if (window) {
    int64_t spare = n_fft - tin_size(window, 0);
    frames = tin_mul(frames, tn_pad_axis(window, 0, spare / 2, spare - spare / 2));
  }
  bool real = onesided && !tin_dtype_is_complex(tin_dtype_of(frames));
  tin_tensor *spectra = fourier("stft", false, real, frames, n_fft, -1, normalized ? TIN_FFT_ORTHO : TIN_FFT_BACKWARD);
  return tin_scope_return(scope, tin_transpose(spectra, -1, -2));
}
