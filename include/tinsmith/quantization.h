/* Quantization: floats held as small integers, called codes, with a scale and perhaps a zero point for each tensor,
 * channel or group.
 *
 * There is no separate quantized product. A matmul, convolution or einsum of dequantized operands is a quantized
 * contraction: it reads the codes and never stores the floats. Where both operands are codes of a byte or less, it can
 * multiply them as integers and scale each group's sum. So keep the codes, and leave what is dequantized unrealized.
 *
 *   y = tin_matmul(tin_quantize_activations(x, 32), tin_transpose(tin_dequantize(blocks, "Q4_K"), 0, 1));
 *
 * A `scale` or `zero_point` has one element, for the whole tensor; or one axis, with an element for each position
 * along `axis`; or, if `group` is not 0, the shape of the tensor but for one element to each `group` along `axis`,
 * whose last group may be short. */
#ifndef TINSMITH_QUANTIZATION_H
#define TINSMITH_QUANTIZATION_H

#include "tensor.h"

/** The codes of `x`: x / scale, rounded with ties to even, plus `zero_point` if that is not NULL, and clamped to the
 *  range of the integer `dtype`. TIN_AUTO is the dtype of `zero_point`, or int8. NaN gives the least code.
 *  @python quantize_linear(self, scale, zero_point=None, axis=-1, group=0, dtype=None) */
TIN_API tin_tensor *tin_quantize_linear(tin_tensor *x, tin_tensor *scale, tin_tensor *zero_point, int axis,
                                        int64_t group, tin_dtype dtype);
/** (codes - zero_point) * scale, in the dtype of `scale`. `zero_point` may be NULL. With no `scale` the result is the
 *  difference in int32, and a product of two such that is asked for in int32 is exact, or wraps around.
 *  @python dequantize_linear(self, scale=None, zero_point=None, axis=-1, group=0) */
TIN_API tin_tensor *tin_dequantize_linear(tin_tensor *codes, tin_tensor *scale, tin_tensor *zero_point, int axis,
                                          int64_t group);
/** `x` rounded to int8 codes and dequantized again, as float32, so that its product with quantized weights runs on
 *  integers. Each `group` along the last axis, or each row for 0, has the scale that takes its largest magnitude to
 *  127. A group that holds a NaN or an infinity becomes NaN. The gradient passes straight through.
 *  Fails unless `group` divides the axis.
 *  @python quantize_activations(self, group=32) */
TIN_API tin_tensor *tin_quantize_activations(tin_tensor *x, int64_t group);
/** Splits each byte of `packed` into fields of 1, 2 or 4 `bits`, lowest first, which lengthens the last axis. The
 *  fields of uint8 are unsigned, and those of int8 signed.
 *  @python unpack_bits(self, bits) */
TIN_API tin_tensor *tin_unpack_bits(tin_tensor *packed, int bits);

#endif
