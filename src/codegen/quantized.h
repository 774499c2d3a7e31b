/* Quantized factors of a sum of products, which the scheduler leaves in a kernel whole: see src/schedule/quantized.c.
 * A schedule may compute one like any expression, or take it apart and multiply the codes. */
#ifndef TN_QUANTIZED_H
#define TN_QUANTIZED_H

#include "codegen/nest.h"

/* predicate ? scale * (codes - zero) + offset : 0. Each is an expression, or -1 if it is absent. */
typedef struct tn_quantized {
  int codes;         /* int8 or uint8 */
  int zero;          /* of any dtype, with whole values */
  int scale, offset; /* float32 */
  int predicate;
  bool subtracts_offset;
  tin_dtype rounded_to; /* the narrow float that the factor is or passes through last, or TIN_AUTO */
  uint32_t group_axes;  /* along which the zero, the scale or the offset varies */
} tn_quantized;

/* False if `factor` has no such form. It may be a float, or an integer with no scale. */
bool tn_read_quantized(const tin_kernel *kernel, int factor, tn_quantized *q);

/* Inclusive bounds of whole values. */
typedef struct tn_code_range {
  int64_t lo, hi;
} tn_code_range;
/* Of codes or a zero point. */
tn_code_range tn_range_of_codes(const tin_kernel *kernel, int expr);

#endif
