/* Masks, comparisons, loads, stores and conversions for generated vector code. library.c explains the `$` marks.
 *
 * Each helper has a portable form in the compiler's vector extensions. Where compilers make poor code of that, an
 * instruction is named in assembly, which gcc and clang both take and which needs no header. */

typedef $E __attribute__((vector_size($B))) $V;
typedef $E __attribute__((vector_size($B), aligned(1), may_alias)) loose_$V;
typedef MASK_OF($N) $M;
HELPER $V splat_$V($E x) { return x - ($V){0}; }

HELPER $V iota_$V(void) { return ($V){$L{$#}}; }

/* The first `count` lanes. Any count is allowed. */
HELPER $M first_$M(i64 count) {
  const i32 clamped = count < 0 ? 0 : count < $N ? count : $N;
#if AVX512
  return __builtin_ia32_bzhi_si(-1, clamped);
#else
  return iota_i32x$N() < clamped;
#endif
}

HELPER $M splat_$M(u8 x) {
#if AVX512
  return -x;
#else
  return splat_i32x$N(-x);
#endif
}

HELPER u8 lane_$M($M mask, int lane) {
#if AVX512
  return mask >> lane & 1;
#else
  return mask[lane] & 1;
#endif
}

HELPER u8 any_$M($M mask) {
#if AVX512
  return (mask & ((1 << $N) - 1)) != 0;
#elif AVX2 && $N == 8
  return __builtin_ia32_movmskps256((f32x$N)mask) != 0;
#elif AVX2 && $N == 4
  return __builtin_ia32_movmskps((f32x$N)mask) != 0;
#else
  u64 words[$N / 2], all = 0;
  __builtin_memcpy(words, &mask, sizeof words);
  for (int i = 0; i < $N / 2; i++) all |= words[i];
  return all != 0;
#endif
}

HELPER $V select_$V($M mask, $V yes, $V no) {
#if AVX512
  __asm__("vblendm$P %1, %2, %0%{%3%}" : "=v"(no) : "v"(yes), "v"(no), "Yk"(mask));
  return no;
#elif AVX2 && $W == 32 && $B <= 32
  __asm__("vblendvps %3, %1, %2, %0" : "=x"(no) : "x"(yes), "x"(no), "x"(mask));
  return no;
#else
  const $I wide = __builtin_convertvector(mask, $I);
  return ($V)((wide & ($I)yes) | (~wide & ($I)no));
#endif
}

HELPER $M lt_$V($V a, $V b) { COMPARE($M, $F, "lt", "$S", a < b); }
HELPER $M le_$V($V a, $V b) { COMPARE($M, $F, "le", "$S", a <= b); }
HELPER $M eq_$V($V a, $V b) { COMPARE($M, $F, "eq", "$S", a == b); }
HELPER $M ne_$V($V a, $V b) { COMPARE($M, $F, "neq", "$S", a != b); }

/* a > b ? a : b, so b where either is NaN. */
HELPER $V greater_$V($V a, $V b) {
#if $F && (AVX512 || AVX2 && $B <= 32)
  __asm__("vmax$P %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
  return a;
#else
  return select_$V(lt_$V(b, a), a, b);
#endif
}

HELPER $V lesser_$V($V a, $V b) {
#if $F && (AVX512 || AVX2 && $B <= 32)
  __asm__("vmin$P %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
  return a;
#else
  return select_$V(lt_$V(a, b), a, b);
#endif
}

/* NaN where either is. The test is on `b`, off the path of an accumulator in `a`. */
HELPER $V max_$V($V a, $V b) { return $F ? select_$V(ne_$V(b, b), b, greater_$V(b, a)) : greater_$V(a, b); }
HELPER $V min_$V($V a, $V b) { return $F ? select_$V(ne_$V(b, b), b, lesser_$V(b, a)) : lesser_$V(a, b); }

/* Keeps the compiler from fusing the product `x` into a later sum. */
HELPER $V rounded_$V($V x) {
#if AVX512 || AVX2 && $B <= 32
  __asm__("" : "+v"(x));
#elif NEON && $B <= 16
  __asm__("" : "+w"(x));
#else
  __asm__("" : "+m"(x));
#endif
  return x;
}

/* Integers narrower than 32 bits are widened as they are loaded. */
HELPER $R load_$V(const void *from) {
#if $W >= 32
  return *(const loose_$V *)from;
#elif AVX512 || AVX2 && $N <= 8
  $R x;
  __asm__("vpmov$Xd %1, %0" : "=v"(x) : "m"(*(const loose_$V *)from));
  return x;
#else
  return __builtin_convertvector(*(const loose_$V *)from, $R);
#endif
}

HELPER void store_$V(void *to, $R x) {
#if $W >= 32
  *(loose_$V *)to = x;
#elif AVX512
  __asm__("vpmovd$D %1, %0" : "=m"(*(loose_$V *)to) : "v"(x));
#elif $W == 8
  *(loose_$V *)to = __builtin_convertvector(__builtin_convertvector(x, u16x$N), $V);
#else
  *(loose_$V *)to = __builtin_convertvector(x, $V);
#endif
}

static __attribute__((noinline)) $R gather_lanes_$V(const void *from, i32x$N index, $M mask) {
  $R x = {0};
  for (int lane = 0; lane < $N; lane++)
    if (lane_$M(mask, lane)) x[lane] = ((const $E *)from)[index[lane]];
  return x;
}

static __attribute__((noinline)) void scatter_lanes_$V(void *to, i32x$N index, $R x, $M mask) {
  for (int lane = 0; lane < $N; lane++)
    if (lane_$M(mask, lane)) (($E *)to)[index[lane]] = x[lane];
}

/* Lanes outside the mask are zero, and their memory is not touched. */
HELPER $R load_where_$V(const void *from, $M mask) {
  $R x;
#if AVX512 && $W >= 32
  __asm__("vmovu$P %1, %0%{%2%}%{z%}" : "=v"(x) : "m"(*(const loose_$V *)from), "Yk"(mask));
#elif AVX512
  __asm__("vpmov$Xd %1, %0%{%2%}%{z%}" : "=v"(x) : "m"(*(const loose_$V *)from), "Yk"(mask));
#elif AVX2 && $W >= 32 && $B <= 32
  __asm__("vmaskmov$P %1, %2, %0" : "=x"(x) : "m"(*(const loose_$V *)from), "x"(__builtin_convertvector(mask, $I)));
#else
  x = any_$M(~mask) ? gather_lanes_$V(from, iota_i32x$N(), mask) : load_$V(from);
#endif
  return x;
}

HELPER void store_where_$V(void *to, $R x, $M mask) {
#if AVX512 && $W >= 32
  __asm__("vmovu$P %1, %0%{%2%}" : "+m"(*(loose_$V *)to) : "v"(x), "Yk"(mask));
#elif AVX512
  __asm__("vpmovd$D %1, %0%{%2%}" : "+m"(*(loose_$V *)to) : "v"(x), "Yk"(mask));
#else
  if (__builtin_expect(!any_$M(~mask), 1)) return store_$V(to, x);
#if AVX2 && $W == 32 && $N == 8
  /* A masked store is slow on AMD's processors, and a short axis of fixed size needs none. */
  const u32 bits = __builtin_ia32_movmskps256((f32x$N)mask);
  if (__builtin_constant_p(bits) && !(bits & (bits + 1)))
    return (void)__builtin_memcpy(to, &x, 4 * __builtin_popcount(bits));
#endif
#if AVX2 && $W >= 32 && $B <= 32
  __asm__("vmaskmov$P %1, %2, %0" : "+m"(*(loose_$V *)to) : "x"(x), "x"(__builtin_convertvector(mask, $I)));
#else
  scatter_lanes_$V(to, iota_i32x$N(), x, mask);
#endif
#endif
}

/* Where all lanes are wanted there is no loop, and constant indices become plain loads. */
HELPER $R gather_$V(const void *from, i32x$N index, $M mask) {
#if AVX512 && $W == 32
  $R x = {0};
  __asm__("vgatherdps (%2,%3,4), %0%{%1%}" : "+&v"(x), "+Yk"(mask) : "r"(from), "v"(index) : "memory");
  return x;
#else
  return any_$M(~mask) ? gather_lanes_$V(from, index, mask) : ($R){$L{((const $E *)from)[index[$#]]}};
#endif
}

/* Every second element, from two loads. The second starts one early, so that it ends at the last lane's element. */
HELPER $V load_alternate_$V(const void *from, $M mask) {
#if AVX512
  const u32 elements = __builtin_ia32_pdep_si(mask, 0x55555555);
  const $M low = elements, high = elements >> ($N - 1);
#elif AVX2
  const $M low = SHUFFLE($M, mask, ($M){0}, $L{$# % 2 ? $N : $# / 2});
  const $M high = SHUFFLE($M, mask, ($M){0}, $L{$# % 2 ? ($N - 1 + $#) / 2 : $N});
#else
  if (any_$M(~mask)) return gather_lanes_$V(from, iota_i32x$N() * 2, mask);
  const $M low = mask, high = mask;
#endif
  const $V second = load_where_$V((const $E *)from + $N - 1, high);
  return SHUFFLE($I, load_where_$V(from, low), second, $L{2 * $# + (2 * $# >= $N)});
}

HELPER void store_alternate_$V(void *to, $R x, $M mask) {
#if AVX512
  const u32 elements = __builtin_ia32_pdep_si(mask, 0x55555555);
  store_where_$V(to, SHUFFLE($I, x, x, $L{$# / 2}), elements);
  store_where_$V(($E *)to + $N, SHUFFLE($I, x, x, $L{($N + $#) / 2}), elements >> $N);
#else
  scatter_$V(to, iota_i32x$N() * 2, x, mask);
#endif
}

/* The element at `from` and those before it. */
HELPER $R load_backward_$V(const void *from, $M mask) {
  const i32x$N wanted = select_i32x$N(mask, splat_i32x$N(-1), (i32x$N){0});
  const $M reversed = ne_i32x$N(SHUFFLE(i32x$N, wanted, wanted, $L{$N - 1 - $#}), (i32x$N){0});
  const $R x = load_where_$V((const $E *)from - ($N - 1), reversed);
#if $W == 64
  return SHUFFLE(i64x$N, x, x, $L{$N - 1 - $#});
#else
  return SHUFFLE(i32x$N, x, x, $L{$N - 1 - $#});
#endif
}

HELPER void scatter_$V(void *to, i32x$N index, $R x, $M mask) {
  if (any_$M(~mask)) return scatter_lanes_$V(to, index, x, mask);
  UNROLL for (int lane = 0; lane < $N; lane++) (($E *)to)[index[lane]] = x[lane];
}

/* Of the square that the $N vectors make. Each round swaps one bit of the row number with that bit of the lane. */
SHARED void transpose_$V($V *rows) {
#define ROUND(bit)                                                                                                     \
  UNROLL for (int row = 0; row < $N; row++) if (!(row & bit)) {                                                        \
    enum { BIT = bit % $N };                                                                                           \
    const $V low = x[row], high = x[row + BIT];                                                                        \
    x[row] = SHUFFLE($I, low, high, $L{$# & BIT ? $N + $# - BIT : $#});                                                \
    x[row + BIT] = SHUFFLE($I, low, high, $L{$# & BIT ? $N + $# : $# + BIT});                                          \
  }
  $V x[$N];
  UNROLL for (int row = 0; row < $N; row++) x[row] = rows[row];
  ROUND(1)
  if ($N > 2) ROUND(2)
  if ($N > 4) ROUND(4)
  if ($N > 8) ROUND(8)
  UNROLL for (int row = 0; row < $N; row++) rows[row] = x[row];
#undef ROUND
}

/* Swaps each lane with the one $1 away. */
HELPER $V swap_$1_$V($V x) { return SHUFFLE($I, x, x, $L{$# ^ $1}); }

/* Moves each lane $1 up, and fills the lanes that are left empty from `fill`. */
HELPER $V shift_$1_$V($V x, $V fill) { return SHUFFLE($I, x, fill, $L{$# < $1 ? $N + $# : $# - $1}); }

HELPER $V abs_$V($V x) {
#if $F
  return ($V)(($I)x & ~($I)splat_$V(-0.0));
#else
  return select_$V(lt_$V(x, ($V){0}), -x, x);
#endif
}

/* Flips `x` where `sign` is negative. */
HELPER $V signed_like_$V($V x, $V sign) { return ($V)(($I)x ^ (($I)sign & ($I)splat_$V(-0.0))); }

HELPER i32x$N integers_from_$V($V x) {
  if (!any_$M(~lt_$V(abs_$V(x), splat_$V(0x1p31f)))) return __builtin_convertvector(x, i32x$N);
  i32x$N wrapped;
  for (int lane = 0; lane < $N; lane++) wrapped[lane] = integer_from_$E(x[lane]);
  return wrapped;
}

HELPER i64x$N wide_integers_from_$V($V x) {
  if (!any_$M(~lt_$V(abs_$V(x), splat_$V(0x1p63f)))) return __builtin_convertvector(x, i64x$N);
  i64x$N wrapped;
  for (int lane = 0; lane < $N; lane++) wrapped[lane] = integer_from_$E(x[lane]);
  return wrapped;
}

HELPER f32x$N from_bf16_f32x$N(i32x$N x) { return (f32x$N)((u32x$N)x << 16); }

HELPER i32x$N to_bf16_f32x$N(f32x$N x) {
  const u32x$N bits = (u32x$N)x, nearest = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return select_i32x$N(ne_f32x$N(x, x), splat_i32x$N(0x7fc0), (i32x$N)nearest);
}

HELPER f32x$N from_f16_f32x$N(i32x$N x) {
#if AVX512 && $N >= 8
  u16x$N halves;
  f32x$N wide;
  __asm__("vpmovdw %1, %0" : "=v"(halves) : "v"(x));
  __asm__("vcvtph2ps %1, %0" : "=v"(wide) : "v"(halves));
  return wide;
#else
  const i32x$N size = x & 0x7fff;
  const i32x$N bias = select_i32x$N(lt_i32x$N(size, splat_i32x$N(0x7c00)), splat_i32x$N(112), splat_i32x$N(224));
  const f32x$N normal = (f32x$N)((size << 13) + (bias << 23));
  const f32x$N subnormal = __builtin_convertvector(size, f32x$N) * 0x1p-24f;
  return signed_like_f32x$N(select_f32x$N(lt_i32x$N(size, splat_i32x$N(0x400)), subnormal, normal), (f32x$N)(x << 16));
#endif
}

HELPER i32x$N to_f16_f32x$N(f32x$N x) {
#if AVX512 && $N >= 8 || AVX2 && $N == 8
  u16x$N halves;
  i32x$N wide;
  __asm__("vcvtps2ph $$0, %1, %0" : "=v"(halves) : "v"(x));
  __asm__("vpmovzxwd %1, %0" : "=v"(wide) : "v"(halves));
  return wide;
#else
  i32x$N bits;
  for (int lane = 0; lane < $N; lane++) bits[lane] = $f16_from_f32(x[lane]);
  return bits;
#endif
}
