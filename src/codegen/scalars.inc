/* The helpers of scalar ops, for every dialect. library.c explains the marks. */

HELPER f32 f32_from_bits(u32 x) { union { u32 w; f32 f; } u; u.w = x; return u.f; }
HELPER f64 f64_from_bits(u64 x) { union { u64 w; f64 f; } u; u.w = x; return u.f; }
HELPER u32 bits_from_f32(f32 x) { union { u32 w; f32 f; } u; u.f = x; return u.w; }
HELPER u64 bits_from_f64(f64 x) { union { u64 w; f64 f; } u; u.f = x; return u.w; }

HELPER $E max_$E($E a, $E b) {
#if __CUDA_ARCH__ >= 800 && $W == 32
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

HELPER $E min_$E($E a, $E b) {
#if __CUDA_ARCH__ >= 800 && $W == 32
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a < b || a != a ? a : b;
#endif
}

/* Within 1 ulp, and with no branch. */
HELPER f32 near_reciprocal_f32(f32 x) {
#if __CUDA_ARCH__
  asm("rcp.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

/* 1 / (exp(x) + 1) to five digits. Scaling by 2^-8 keeps every result that bfloat16 can hold from being flushed to 0. */
HELPER f32 rough_logistic_f32(f32 x) {
#if __CUDA_ARCH__
  x = x * 1.44269504f - 8;
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 0f3b800000; rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x * 0x1p-8f;
#else
  return 1 / (exp(x) + 1);
#endif
}

HELPER u64 integer_from_$E($E x) {
  return x >= -0x1p63f && x < 0x1p63f ? (u64)(i64)x : x > 0 && x < 0x1p64f ? (u64)x : 0;
}

HELPER $E floor_div_$E($E a, $E b) {
  return b == 0 ? 0 : b == -1 ? ($E)(0 - (u$W)a) : a / b - (a % b != 0 && (a ^ b) < 0);
}

HELPER $E floor_mod_$E($E a, $E b) { return b == 0 || b == -1 ? 0 : a % b + (a % b != 0 && (a ^ b) < 0 ? b : 0); }

/* A value rounded to odd rounds to any narrower float as the original would: there is no double rounding. */
HELPER f32 f32_rounded_to_odd(f64 x) {
  const f32 near = (f32)x;
  if ((f64)near == x || x != x) return near;
  return $f32_from_bits(($bits_from_f32(near) - (x < 0 ? (f64)near < x : (f64)near > x)) | 1);
}

/* The unsigned bits of |x| in a narrow format, as if its exponent had no upper limit. Adding a large power of two
 * rounds a subnormal. */
HELPER u32 narrow_size(f32 x, i32 mantissa, i32 bias) {
  const u32 size = $bits_from_f32(x) & 0x7fffffffu, drop = 23 - mantissa, large = (128 - bias + drop) << 23;
  const u32 subnormal = $bits_from_f32($f32_from_bits(size) + $f32_from_bits(large)) - large;
  const u32 normal = (size - ((127u - bias) << 23) + (1u << (drop - 1)) - 1 + (size >> drop & 1)) >> drop;
  return size < (128u - bias) << 23 ? subnormal : normal;
}

HELPER u32 widen_size(u32 size, i32 mantissa, i32 bias) {
  const u32 subnormal = $bits_from_f32((f32)(i32)size * $f32_from_bits((128u - bias - mantissa) << 23));
  return size >> mantissa ? (size << (23 - mantissa)) + ((127u - bias) << 23) : subnormal;
}

HELPER f32 f32_from_bf16(u16 x) { return $f32_from_bits((u32)x << 16); }

HELPER u16 bf16_from_f32(f32 x) {
#if __CUDA_ARCH__ >= 800
  u16 y;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x));
  return y;
#else
  const u32 bits = $bits_from_f32(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

/* Converting a pair leaves the first as an f32 at once, and is several times quicker than converting one. */
HELPER f32 round_to_bf16_f32(f32 x) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.0f));
  return $f32_from_bits(pair);
#else
  return $f32_from_bf16($bf16_from_f32(x));
#endif
}

HELPER f32 f32_from_f16(u16 x) {
  f32 y;
#if __CUDA_ARCH__ >= 800
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));
#elif AVX2
  __asm__("vcvtph2ps %x1, %x0" : "=x"(y) : "x"($f32_from_bits(x)));
#else
  const u32 size = x & 0x7fff;
  y = $f32_from_bits((size >= 0x7c00 ? size << 13 | 0x7f800000u : $widen_size(size, 10, 15)) | (x & 0x8000u) << 16);
#endif
  return y;
}

HELPER u16 f16_from_f32(f32 x) {
#if __CUDA_ARCH__ >= 800
  u16 y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));
  return y;
#else
  const u32 size = $narrow_size(x, 10, 15);
  return (x != x ? 0x7e00 : size > 0x7c00 ? 0x7c00 : size) | ($bits_from_f32(x) >> 16 & 0x8000);
#endif
}

HELPER f32 f32_from_e5m2(u8 x) { return $f32_from_f16((u16)(x << 8)); }

HELPER u8 e5m2_from_f32(f32 x) {
  const u32 size = $narrow_size(x, 2, 15);
  return (x != x ? 0x7f : x - x != 0 ? 0x7c : size > 0x7b ? 0x7b : size) | ($bits_from_f32(x) >> 24 & 0x80);
}

HELPER f32 f32_from_e4m3(u8 x) {
  return $f32_from_bits(((x & 0x7f) == 0x7f ? 0x7fc00000u : $widen_size(x & 0x7f, 3, 7)) | (x & 0x80u) << 24);
}

HELPER u8 e4m3_from_f32(f32 x) {
  const u32 size = $narrow_size(x, 3, 7);
  return (x - x != 0 ? 0x7f : size > 0x7e ? 0x7e : size) | ($bits_from_f32(x) >> 24 & 0x80);
}

/* The formats with no negative zero keep their one NaN in its place. */
HELPER f32 f32_from_fnuz(u8 x, i32 mantissa, i32 bias) {
  return $f32_from_bits(x == 0x80 ? 0x7fc00000u : $widen_size(x & 0x7f, mantissa, bias) | (x & 0x80u) << 24);
}

HELPER u8 fnuz_from_f32(f32 x, i32 mantissa, i32 bias) {
  const u32 size = $narrow_size(x, mantissa, bias);
  return x - x != 0 ? 0x80 : size == 0 ? 0 : (size > 0x7f ? 0x7f : size) | ($bits_from_f32(x) >> 24 & 0x80);
}

HELPER f32 f32_from_e4m3fnuz(u8 x) { return $f32_from_fnuz(x, 3, 8); }
HELPER u8 e4m3fnuz_from_f32(f32 x) { return $fnuz_from_f32(x, 3, 8); }
HELPER f32 f32_from_e5m2fnuz(u8 x) { return $f32_from_fnuz(x, 2, 16); }
HELPER u8 e5m2fnuz_from_f32(f32 x) { return $fnuz_from_f32(x, 2, 16); }
