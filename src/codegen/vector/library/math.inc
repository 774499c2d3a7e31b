/* Math functions on vectors, within 4 ulp on the whole range. Each reduces its argument to a short interval and
 * evaluates a polynomial there, fitted for the least maximum relative error of the final result. Where a function waits
 * on a long chain of steps, its terms are summed in pairs (Estrin's scheme). */

HELPER $V sqrt_$V($V x) {
#if AVX512 || AVX2 && $B <= 32
  __asm__("vsqrt$P %1, %0" : "=v"(x) : "v"(x));
#elif NEON && $B <= 16 && $W == 32
  __asm__("fsqrt %0.$Ns, %1.$Ns" : "=w"(x) : "w"(x));
#else
  for (int lane = 0; lane < $N; lane++) x[lane] = __builtin_sqrt(x[lane]);
#endif
  return x;
}

/* From `whole` up, every float is an integer, so adding it rounds off the fraction. */
HELPER $V round_$V($V x) {
  const $V whole = splat_$V($W == 32 ? 0x1p23 : 0x1p52), size = abs_$V(x);
  return signed_like_$V(select_$V(lt_$V(size, whole), size + whole - whole, size), x);
}

HELPER $V floor_$V($V x) {
  const $V nearest = round_$V(x);
  return select_$V(lt_$V(x, nearest), nearest - 1, nearest);
}

HELPER $V trunc_$V($V x) { return signed_like_$V(floor_$V(abs_$V(x)), x); }
HELPER $V clamp_$V($V x, $E low, $E high) { return lesser_$V(splat_$V(high), greater_$V(splat_$V(low), x)); }

/* Adding 1.5 * 2^23 to a small number rounds it to an integer and leaves that in the low bits: a `shifted` below. */
HELPER f32x$N unshift_f32x$N(f32x$N shifted) { return shifted - 0x1.8p23f; }

/* x * 2^n, in two steps where there is no instruction, since 2^n itself may be out of range. */
HELPER f32x$N scale_f32x$N(f32x$N x, f32x$N shifted) {
#if AVX512
  __asm__("vscalefps %2, %1, %0" : "=v"(x) : "v"(x), "v"(unshift_f32x$N(shifted)));
  return x;
#else
  const u32x$N n = (u32x$N)shifted, half = n >> 1;
  return x * (f32x$N)((half + 127) << 23) * (f32x$N)((n - half + 127) << 23);
#endif
}

/* x - n * ln 2. The first part of ln 2 is short enough for its product to be exact. */
HELPER f32x$N less_octaves_f32x$N(f32x$N x, f32x$N n) { return x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f; }

/* e^x for |x| up to 160. */
HELPER f32x$N moderate_exp_f32x$N(f32x$N x) {
  const f32x$N shifted = x * 0x1.715476p0f + 0x1.8p23f, r = less_octaves_f32x$N(x, unshift_f32x$N(shifted));
  const f32x$N p = (((0.00828983728f * r + 0.04189853f) * r + 0.166676477f) * r + 0.499991447f) * r + 0.999999702f;
  return scale_f32x$N(p * r + 1, shifted);
}

HELPER f32x$N exp_f32x$N(f32x$N x) { return moderate_exp_f32x$N(clamp_f32x$N(x, -160, 100)); }

/* 2^r for |r| up to 1/2. */
HELPER f32x$N small_exp2_f32x$N(f32x$N r) {
  const f32x$N p = ((0.000153293106f * r + 0.00133909704f) * r + 0.00961849932f) * r + 0.0555035956f;
  return ((p * r + 0.240226477f) * r + 0.693147182f) * r + 1;
}

HELPER f32x$N exp2_f32x$N(f32x$N x) {
  x = clamp_f32x$N(x, -200, 200);
  const f32x$N shifted = x + 0x1.8p23f;
  return scale_f32x$N(small_exp2_f32x$N(x - unshift_f32x$N(shifted)), shifted);
}

/* e^r - 1 for |r| up to ln 2 / 2. */
HELPER f32x$N small_expm1_f32x$N(f32x$N r) {
  const f32x$N square = r * r, high = 0.00138706958f * square + (0.00836627185f * r + 0.0416674353f);
  return (high * square + (0.166665465f * r + 0.49999997f)) * square + r;
}

/* e^x - 1 for |x| up to 80. */
HELPER f32x$N moderate_expm1_f32x$N(f32x$N x) {
  const f32x$N shifted = x * 0x1.715476p0f + 0x1.8p23f, power = (f32x$N)(((u32x$N)shifted + 127) << 23);
  return power * small_expm1_f32x$N(less_octaves_f32x$N(x, unshift_f32x$N(shifted))) + (power - 1);
}

HELPER f32x$N expm1_f32x$N(f32x$N x) {
  const f32x$N moderate = signed_like_f32x$N(abs_f32x$N(moderate_expm1_f32x$N(clamp_f32x$N(x, -80, 80))), x);
  const $M is_large = lt_f32x$N(splat_f32x$N(80), x);
  return any_$M(is_large) ? select_f32x$N(is_large, exp_f32x$N(x), moderate) : moderate;
}

HELPER f32x$N tanh_f32x$N(f32x$N x) {
  const f32x$N size = lesser_f32x$N(splat_f32x$N(10), abs_f32x$N(x)), grown = moderate_expm1_f32x$N(size + size);
  return signed_like_f32x$N(grown / (grown + 2), x);
}

/* erf x = 1 - e^(-x q(x)), where q is smooth enough for one polynomial on the whole range. */
HELPER f32x$N erf_f32x$N(f32x$N x) {
  const f32x$N s = lesser_f32x$N(splat_f32x$N(4), abs_f32x$N(x));
  const f32x$N square = s * s, high = (-3.48207395e-05f * s + 0.000343519583f) * square + (-0.00116146449f * s - 0.000309212861f);
  const f32x$N q = (high * square + (0.0193799306f * s - 0.10282924f)) * square + (-0.636615157f * s - 0.128379172f);
  return signed_like_f32x$N(abs_f32x$N(moderate_expm1_f32x$N(q * s - s)), x);
}

/* Splits a positive, finite x into 2^octaves * m with m near 1, and gives m. */
HELPER f32x$N split_f32x$N(f32x$N x, f32x$N *octaves) {
  const $M is_tiny = lt_f32x$N(x, splat_f32x$N(0x1p-126f));
  const u32x$N bits = (u32x$N)select_f32x$N(is_tiny, x * 0x1p23f, x) - 0x3f3504f3;
  *octaves = __builtin_convertvector((i32x$N)bits >> 23, f32x$N) - select_f32x$N(is_tiny, splat_f32x$N(23), (f32x$N){0});
  return (f32x$N)((bits & 0x7fffff) + 0x3f3504f3);
}

/* Likewise, but gives ln m. For any other x, gives ln x. */
HELPER f32x$N split_log_f32x$N(f32x$N x, f32x$N *octaves) {
  const f32x$N zero = {0}, infinity = splat_f32x$N(__builtin_inff()), r = split_f32x$N(x, octaves) - 1;
  f32x$N p = ((0.0874053761f * r - 0.143098682f) * r + 0.149167627f) * r - 0.165700302f;
  p = (((p * r + 0.199621573f) * r - 0.250017852f) * r + 0.333339483f) * r - 0.499999911f;
  f32x$N special = select_f32x$N(lt_f32x$N(x, zero), splat_f32x$N(__builtin_nanf("")), x);
  special = select_f32x$N(eq_f32x$N(x, zero), -infinity, special);
  return select_f32x$N(lt_f32x$N(zero, x) & lt_f32x$N(x, infinity), p * (r * r) + r, special);
}

HELPER f32x$N log_f32x$N(f32x$N x) {
  f32x$N octaves;
  const f32x$N rest = split_log_f32x$N(x, &octaves);
  return octaves * 0x1.62e4p-1f + (octaves * 0x1.7f7d1cp-20f + rest);
}

HELPER f32x$N log2_f32x$N(f32x$N x) {
  f32x$N octaves;
  const f32x$N rest = split_log_f32x$N(x, &octaves);
  return rest * 0x1.715476p0f + octaves;
}

/* The second term puts back what rounding 1 + x lost. */
HELPER f32x$N log1p_f32x$N(f32x$N x) {
  const f32x$N sum = x + 1, lost = (x - (sum - 1)) / sum;
  const f32x$N result = log_f32x$N(sum) + select_f32x$N(eq_f32x$N(lost, lost), lost, (f32x$N){0});
  return select_f32x$N(eq_f32x$N(sum, splat_f32x$N(1)), x, result);
}

/* |x|^y for a positive, finite `size`. The error of y * log2 |x| is that of the result, so this much is in float64:
 * log2 m is a series in (m - 1) / (m + 1). */
HELPER f32x$N power_of_size_f32x$N(f32x$N size, f32x$N y) {
  f32x$N octaves;
  const f64x$N m = __builtin_convertvector(split_f32x$N(size, &octaves), f64x$N), s = (m - 1) / (m + 1), z = s * s;
  const f64x$N series = (((((z * (1.0 / 13) + 1.0 / 11) * z + 1.0 / 9) * z + 1.0 / 7) * z + 0.2) * z + 1.0 / 3) * z + 1;
  const f64x$N log = series * s * 0x1.71547652b82fep1 + __builtin_convertvector(octaves, f64x$N);
  const f64x$N exponent = log * __builtin_convertvector(y, f64x$N);
  const f32x$N shifted = clamp_f32x$N(__builtin_convertvector(exponent, f32x$N), -200, 200) + 0x1.8p23f;
  const f64x$N rest = exponent - __builtin_convertvector(unshift_f32x$N(shifted), f64x$N);
  return scale_f32x$N(small_exp2_f32x$N(clamp_f32x$N(__builtin_convertvector(rest, f32x$N), -1, 1)), shifted);
}

HELPER f32x$N pow_f32x$N(f32x$N x, f32x$N y) {
  const f32x$N zero = {0}, one = splat_f32x$N(1), infinity = splat_f32x$N(__builtin_inff()), size = abs_f32x$N(x);
  const $M is_extreme = eq_f32x$N(size, zero) | eq_f32x$N(size, infinity), is_whole = eq_f32x$N(round_f32x$N(y), y);
  const f32x$N limit = select_f32x$N(lt_f32x$N(size, one) ^ lt_f32x$N(y, zero), zero, infinity);
  f32x$N result = select_f32x$N(is_extreme, limit, power_of_size_f32x$N(size, y));
  result = select_f32x$N(ne_f32x$N(x, x) | ne_f32x$N(y, y), x + y, result);
  result = select_f32x$N(eq_f32x$N(y, zero) | eq_f32x$N(size, one), one, result);
  result = select_f32x$N(is_whole & ne_f32x$N(round_f32x$N(y * 0.5f), y * 0.5f), signed_like_f32x$N(result, x), result);
  const $M is_complex = lt_f32x$N(x, zero) & ~is_whole & ~is_extreme;
  return select_f32x$N(is_complex, splat_f32x$N(__builtin_nanf("")), result);
}

/* The angle in the first octant, and then its reflections. */
HELPER f32x$N atan2_f32x$N(f32x$N y, f32x$N x) {
  const f32x$N zero = {0}, one = splat_f32x$N(1), up = abs_f32x$N(y), across = abs_f32x$N(x);
  const $M is_steep = lt_f32x$N(across, up);
  f32x$N slope = select_f32x$N(is_steep, across, up) / select_f32x$N(is_steep, up, across);
  slope = select_f32x$N(eq_f32x$N(up, across), select_f32x$N(eq_f32x$N(up, zero), zero, one), slope);
  const f32x$N z = slope * slope;
  f32x$N p = ((0.0029206879f * z - 0.0163679123f) * z + 0.0432118364f) * z - 0.0755221248f;
  p = (((p * z + 0.106660038f) * z - 0.142110556f) * z + 0.199937731f) * z - 0.333331525f;
  f32x$N angle = p * (z * slope) + slope;
  angle = select_f32x$N(is_steep, 0x1.921fb6p0f - angle, angle);
  angle = select_f32x$N(lt_f32x$N(signed_like_f32x$N(one, x), zero), 0x1.921fb6p1f - angle, angle);
  return signed_like_f32x$N(angle, y);
}

/* The sine of x - quarters * pi / 2, flipped where the integer in `shifted` is odd. It needs fused multiply-adds. */
HELPER f32x$N sine_of_rest_f32x$N(f32x$N x, f32x$N quarters, f32x$N shifted) {
  const f32x$N r = x - quarters * 0x1.921fb6p0f + quarters * 0x1.777a5cp-25f + quarters * 0x1.ee59dap-50f, z = r * r;
  const f32x$N p = ((2.59949456e-06f * z - 0.000198068476f) * z + 0.00833303016f) * z - 0.166666582f;
  return signed_like_f32x$N(p * (z * r) + r, (f32x$N)((u32x$N)shifted << 31));
}

/* Arguments too large to reduce in a few steps go to the C library, one lane at a time. */
static __attribute__((noinline)) f32x$N patch_lanes_f32x$N(f32x$N y, f32x$N x, $M mask, f32 function(f32)) {
  for (int lane = 0; lane < $N; lane++)
    if (lane_$M(mask, lane)) y[lane] = function(x[lane]);
  return y;
}

HELPER $M too_far_f32x$N(f32x$N x) {
#if AVX2 || NEON
  return lt_f32x$N(splat_f32x$N(1e5f), abs_f32x$N(x));
#else
  return splat_$M(1);
#endif
}

HELPER f32x$N sin_f32x$N(f32x$N x) {
  f32 sinf(f32);
  const f32x$N size = abs_f32x$N(x), shifted = size * 0x1.45f306p-2f + 0x1.8p23f;
  const f32x$N y = signed_like_f32x$N(sine_of_rest_f32x$N(size, 2 * unshift_f32x$N(shifted), shifted), x);
  return __builtin_expect(any_$M(too_far_f32x$N(x)), 0) ? patch_lanes_f32x$N(y, x, too_far_f32x$N(x), sinf) : y;
}

HELPER f32x$N cos_f32x$N(f32x$N x) {
  f32 cosf(f32);
  const f32x$N shifted = (x * 0x1.45f306p-2f + 0.5f) + 0x1.8p23f;
  const f32x$N y = sine_of_rest_f32x$N(x, 2 * unshift_f32x$N(shifted) - 1, shifted);
  return __builtin_expect(any_$M(too_far_f32x$N(x)), 0) ? patch_lanes_f32x$N(y, x, too_far_f32x$N(x), cosf) : y;
}
