/* The transforms of Winograd's convolution, on vectors of channels.
 *
 * A product of polynomials is taken at the six points 0, +-5/8, +-3/2 and infinity. These lose several times less to
 * rounding than the usual whole numbers do. Each transform is a step on six values, done down a square and then across.
 * Squares lie in an array with the given strides. Their 36 points lie in another, as (point, square, channel). */

/* From six inputs to their values at the points. */
HELPER void spread_step_$V($V *y, int to, const $V *x, int from) {
  const f32 a = 0.625f, b = 1.5f;
  const $V x0 = x[0], x1 = x[from], x2 = x[2 * from], x3 = x[3 * from], x4 = x[4 * from], x5 = x[5 * from];
  const $V even_a = x4 - b * b * x2, odd_a = x3 - b * b * x1, even_b = x4 - a * a * x2, odd_b = x3 - a * a * x1;
  y[0] = a * a * b * b * x0 + (x4 - (a * a + b * b) * x2);
  y[to] = even_a + a * odd_a;
  y[2 * to] = even_a - a * odd_a;
  y[3 * to] = even_b + b * odd_b;
  y[4 * to] = even_b - b * odd_b;
  y[5 * to] = a * a * b * b * x1 + (x5 - (a * a + b * b) * x3);
}

/* From $1 coefficients to their polynomial at the points, over the divisors that interpolation needs. */
HELPER void evaluate_step_$1_$V($V *y, int to, const $V *x, int from) {
  const double a = 0.625, b = 1.5;
  y[0] = x[0] * (f32)(1 / (a * a * b * b));
  UNROLL for (int pair = 0; pair < 2; pair++) {
    const double point = pair ? b : a;
    double factor = 1 / (2 * point * point * (pair ? b * b - a * a : a * a - b * b));
    $V parts[2];
    UNROLL for (int i = 0; i < $1; i++, factor *= point) parts[i & 1] =
        i < 2 ? x[i * from] * (f32)factor : x[i * from] * (f32)factor + parts[i & 1];
    y[(1 + 2 * pair) * to] = parts[0] + parts[1];
    y[(2 + 2 * pair) * to] = parts[0] - parts[1];
  }
  y[5 * to] = x[($1 - 1) * from];
}

/* From sums at the points to $1 results. */
HELPER void collect_step_$1_$V($V *y, int to, const $V *x, int from) {
  const $V at_a[2] = {x[from] + x[2 * from], x[from] - x[2 * from]};
  const $V at_b[2] = {x[3 * from] + x[4 * from], x[3 * from] - x[4 * from]};
  f32 a = 1, b = 1;
  y[0] = x[0] + at_a[0] + at_b[0];
  UNROLL for (int i = 1; i < $1; i++) {
    a *= 0.625f, b *= 1.5f;
    y[i * to] = b * at_b[i & 1] + (i == $1 - 1 ? a * at_a[i & 1] + x[5 * from] : a * at_a[i & 1]);
  }
}

/* Takes squares of $1 by $1 to the points: inputs if that is 6, and else coefficients. */
SHARED void to_points_$1_$V(f32 *points, i64 point_stride, const f32 *squares, i64 down, i64 across, i64 next,
                            i64 count, i64 channels) {
#undef LINES
#if $1 % 2
#define LINES /* windows of weights are few, and not worth the compiler's time */
#else
#define LINES UNROLL
#endif
  for (; count > 0; count--, squares += next)
    for (i64 channel = 0; channel < channels; channel += $N, points += $N) {
      $V line[6], half[6 * $1];
#if $1 == 6
#define STEP spread_step_$V
#else
#define STEP evaluate_step_$1_$V
#endif
      LINES for (int j = 0; j < $1; j++) {
        UNROLL for (int i = 0; i < $1; i++) line[i] = load_$V(squares + channel + i * down + j * across);
        STEP(half + j, $1, line, 1);
      }
      f32 *to = points;
      LINES for (int i = 0; i < 6; i++) {
        STEP(line, 1, half + i * $1, 1);
        UNROLL for (int j = 0; j < 6; j++, to += point_stride) store_$V(to, line[j]);
      }
#undef STEP
    }
}

SHARED void from_points_$1_$V(const f32 *points, i64 point_stride, f32 *squares, i64 down, i64 across, i64 next,
                              i64 count, i64 channels) {
#undef LINES
#if $1 % 2
#define LINES /* windows of weights are few, and not worth the compiler's time */
#else
#define LINES UNROLL
#endif
  for (; count > 0; count--, squares += next)
    for (i64 channel = 0; channel < channels; channel += $N, points += $N) {
      $V line[6], half[6 * $1];
      const f32 *from = points;
      LINES for (int i = 0; i < 6; i++) {
        UNROLL for (int j = 0; j < 6; j++, from += point_stride) line[j] = load_$V(from);
        collect_step_$1_$V(half + i * $1, 1, line, 1);
      }
      LINES for (int j = 0; j < $1; j++) {
        collect_step_$1_$V(line, 1, half + j, $1);
        UNROLL for (int i = 0; i < $1; i++) store_$V(squares + channel + i * down + j * across, line[i]);
      }
    }
}
