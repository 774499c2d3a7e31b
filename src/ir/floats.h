/* Float formats narrower than double, converted bit for bit. One pair of functions serves them all: given a constant
 * format, each folds down to a few integer instructions. */
#ifndef TN_FLOATS_H
#define TN_FLOATS_H

#include "ir/dtype_table.h"

#include <math.h>
#include <string.h>

typedef enum tn_float_specials {
  TN_FLOAT_IEEE,          /* the top exponent holds infinities and NaNs */
  TN_FLOAT_FINITE,        /* no infinity; all ones is NaN */
  TN_FLOAT_UNSIGNED_ZERO, /* no infinity; the pattern of -0 is NaN */
} tn_float_specials;

typedef struct tn_float_format {
  int exponent_bits, mantissa_bits, bias;
  tn_float_specials specials;
} tn_float_format;

/* The format of float32 or a narrower float type. */
TN_INLINE tn_float_format tn_format_of(tin_dtype dtype) {
  switch (dtype) {
  case TIN_FP8E4M3: return (tn_float_format){4, 3, 7, TN_FLOAT_FINITE};
  case TIN_FP8E5M2: return (tn_float_format){5, 2, 15, TN_FLOAT_IEEE};
  case TIN_FP8E4M3FNUZ: return (tn_float_format){4, 3, 8, TN_FLOAT_UNSIGNED_ZERO};
  case TIN_FP8E5M2FNUZ: return (tn_float_format){5, 2, 16, TN_FLOAT_UNSIGNED_ZERO};
  case TIN_FLOAT16: return (tn_float_format){5, 10, 15, TN_FLOAT_IEEE};
  case TIN_BFLOAT16: return (tn_float_format){8, 7, 127, TN_FLOAT_IEEE};
  default: return (tn_float_format){8, 23, 127, TN_FLOAT_IEEE};
  }
}

enum { TN_DOUBLE_MANTISSA = 52, TN_DOUBLE_BIAS = 1023, TN_DOUBLE_TOP_EXPONENT = 2047 };

TN_INLINE double tn_double_of(uint64_t sign, int biased_exponent, uint64_t mantissa) {
  return (tin_scalar){.i = (int64_t)(sign << 63 | (uint64_t)biased_exponent << TN_DOUBLE_MANTISSA | mantissa)}.f;
}

/* The exact value of `bits`. A NaN keeps its payload, so encoding it again gives the same bits. */
TN_INLINE double tn_float_decode(tn_float_format format, uint32_t bits) {
  int width = format.exponent_bits + format.mantissa_bits;
  uint32_t all_ones = (1u << width) - 1, magnitude = bits & all_ones, sign = bits >> width & 1;
  int exponent = (int)(magnitude >> format.mantissa_bits);
  uint64_t mantissa = magnitude & ((1u << format.mantissa_bits) - 1);
  uint64_t wide_mantissa = mantissa << (TN_DOUBLE_MANTISSA - format.mantissa_bits);

  if (format.specials == TN_FLOAT_UNSIGNED_ZERO && sign && magnitude == 0) return NAN;
  bool special = format.specials == TN_FLOAT_IEEE ? exponent == (1 << format.exponent_bits) - 1
                                                  : format.specials == TN_FLOAT_FINITE && magnitude == all_ones;
  if (special) return tn_double_of(sign, TN_DOUBLE_TOP_EXPONENT, wide_mantissa);
  if (exponent > 0) return tn_double_of(sign, exponent - format.bias + TN_DOUBLE_BIAS, wide_mantissa);
  return (double)mantissa * tn_double_of(sign, 1 - format.bias - format.mantissa_bits + TN_DOUBLE_BIAS, 0);
}

/* The exponent and mantissa fields nearest to |value|, ties to even, as if exponents had no upper limit. */
TN_INLINE uint64_t tn_float_round_magnitude(tn_float_format format, double value) {
  uint64_t bits = (uint64_t)(tin_scalar){.f = fabs(value)}.i, hidden_bit = (uint64_t)1 << TN_DOUBLE_MANTISSA;
  int exponent = (int)(bits >> TN_DOUBLE_MANTISSA) - TN_DOUBLE_BIAS + format.bias;
  int dropped = TN_DOUBLE_MANTISSA - format.mantissa_bits + (exponent < 1 ? 1 - exponent : 0);
  if (dropped > TN_DOUBLE_MANTISSA + 1) return 0;

  uint64_t significand = (bits & (hidden_bit - 1)) | hidden_bit;
  uint64_t rounded = (significand + ((uint64_t)1 << (dropped - 1)) - 1 + (significand >> dropped & 1)) >> dropped;
  /* The hidden bit, and any carry out of the mantissa, add to the exponent. */
  return exponent < 1 ? rounded : rounded + ((uint64_t)(exponent - 1) << format.mantissa_bits);
}

/* The bits of the value nearest to `value`, ties to even. In 8 bits a finite value stays finite, and an infinity that
 * the format lacks becomes NaN. */
TN_INLINE uint32_t tn_float_encode(tn_float_format format, double value) {
  uint32_t sign_bit = 1u << (format.exponent_bits + format.mantissa_bits), sign = signbit(value) ? sign_bit : 0;
  uint32_t all_ones = sign_bit - 1, mantissa_mask = (1u << format.mantissa_bits) - 1;
  uint64_t magnitude = tn_float_round_magnitude(format, value);

  if (format.specials == TN_FLOAT_UNSIGNED_ZERO) {
    if (!isfinite(value)) return sign_bit;
    return magnitude ? sign | (magnitude < all_ones ? (uint32_t)magnitude : all_ones) : 0;
  }
  if (format.specials == TN_FLOAT_FINITE) {
    if (!isfinite(value)) return sign | all_ones;
    return sign | (magnitude < all_ones ? (uint32_t)magnitude : all_ones - 1);
  }
  uint32_t infinity = all_ones & ~mantissa_mask;
  uint32_t overflow = sign_bit == 0x80 && isfinite(value) ? infinity - 1 : infinity;
  if (!isnan(value)) return sign | (magnitude < infinity ? (uint32_t)magnitude : overflow);
  uint32_t payload = (uint32_t)((tin_scalar){.f = value}.i >> (TN_DOUBLE_MANTISSA - format.mantissa_bits));
  return sign | infinity | (payload & mantissa_mask ? payload & mantissa_mask : (mantissa_mask + 1) / 2);
}

#endif
