/* Quantizing and dequantizing, spelled in the form that src/schedule/quantized.c knows. */
#include "ops/ops.h"

#include "ir/evaluate.h"
#include "tensor/build.h"

/* How scales and zero points are shared. Whole groups get an axis of their own, along which those are broadcast. */
typedef struct sharing {
  const char *op;
  tin_tensor *x;
  int axis;
  int64_t group;
} sharing;

static bool check_sharing(const sharing *s) {
  if (!tn_check_tensor(s->op, s->x)) return false;
  if (s->group < 0) return tn_fail(TIN_ERR_VALUE, "%s: a group of %lld is negative", s->op, (long long)s->group);
  return !s->group || (tn_check_rank(s->op, s->x, 1) && tn_check_axis(s->op, s->x, s->axis) &&
                       tn_check_concrete(s->op, s->x, 1u << tn_axis_of(s->x, s->axis)));
}

static bool has_whole_groups(const sharing *s) { return s->group && tin_size(s->x, s->axis) % s->group == 0; }

static tin_tensor *in_groups(const sharing *s) {
  if (!has_whole_groups(s)) return s->x;
  return tin_unflatten(s->x, s->axis, TIN_DIMS(tin_size(s->x, s->axis) / s->group, s->group));
}

/* Shapes `values`, the argument called `name`, to broadcast against in_groups. */
static tin_tensor *spread(const sharing *s, const char *name, tin_tensor *values) {
  if (!values) return NULL;
  if (tn_dims_product(tin_shape(values), tin_rank(values)) == 1) return tin_reshape(values, NULL, 0);
  if (!tn_check_rank(s->op, s->x, 1) || !tn_check_axis(s->op, s->x, s->axis)) return NULL;
  int axis = tn_axis_of(s->x, s->axis);
  tin_dim size = tin_size(s->x, axis);
  tn_dims wanted = s->group ? tn_dims_of(s->x) : (tn_dims){1, {size}};
  if (s->group) wanted.at[axis] = size ? (size - 1) / s->group + 1 : 0;
  bool fits = tin_rank(values) == wanted.count;
  for (int i = 0; fits && i < wanted.count; i++) fits = tin_size(values, i) == wanted.at[i];
  if (!fits)
    return tn_fail(TIN_ERR_VALUE, "%s: a %s of shape %s does not fit axis %d of shape %s with group = %lld", s->op,
                   name, tn_shape_of(values).text, s->axis, tn_shape_of(s->x).text, (long long)s->group);
  if (has_whole_groups(s)) return tin_unsqueeze(values, axis + 1);
  if (s->group) return tin_narrow(tin_repeat_interleave(values, TN_MIN(s->group, size), axis), axis, 0, size);
  tn_dims_repeat(&wanted, 1, tin_rank(s->x) - 1 - axis);
  return tin_reshape(values, TN_DIMS(wanted));
}

/* Clamps whole floats to the range of `dtype`, which they must hold exactly, and casts them. */
static tin_tensor *saturate(tin_tensor *x, tin_dtype dtype) {
  tin_tensor *least = tin_int(tn_dtype_lowest(dtype).i);
  return tin_cast(tin_where(tin_gt(x, least), tin_minimum(x, tin_int(tn_dtype_highest(dtype).i)), least), dtype);
}

tin_tensor *tin_quantize_linear(tin_tensor *x, tin_tensor *scale, tin_tensor *zero_point, int axis, int64_t group,
                                tin_dtype dtype) {
  sharing s = {"quantize_linear", x, axis, group};
  if (!check_sharing(&s) || !tn_check_tensor(s.op, scale)) return NULL;
  if (zero_point && !tn_check_integers(s.op, "zero_point", zero_point)) return NULL;
  if (dtype == TIN_AUTO)
    dtype = zero_point && !tn_is_weak(tin_dtype_of(zero_point)) ? tin_dtype_of(zero_point) : TIN_INT8;
  if (!tn_check_dtype(s.op, dtype)) return NULL;
  if (!tin_dtype_is_int(dtype) || tn_is_weak(dtype) || tin_dtype_size(dtype) > 4)
    return tn_fail(TIN_ERR_TYPE, "%s: codes are integers of up to 32 bits, not %s", s.op, tin_dtype_name(dtype));
  tin_scope scope = tin_scope_begin();
  tin_tensor *codes = tin_round(tin_div(tn_widen(in_groups(&s)), spread(&s, "scale", scale)));
  if (tin_dtype_size(dtype) == 4) codes = tin_cast(codes, TIN_FLOAT64);
  if (zero_point) codes = tin_add(codes, tin_cast(spread(&s, "zero point", zero_point), tin_dtype_of(codes)));
  return tin_scope_return(scope, tn_fresh(tn_reshape_like(saturate(codes, dtype), x)));
}

tin_tensor *tin_dequantize_linear(tin_tensor *codes, tin_tensor *scale, tin_tensor *zero_point, int axis,
                                  int64_t group) {
  sharing s = {"dequantize_linear", codes, axis, group};
  if (!check_sharing(&s)) return NULL;
  if (!scale && !tn_check_integers(s.op, "codes", codes)) return NULL;
  tin_scope scope = tin_scope_begin();
  tin_dtype exact = tin_dtype_is_float(tin_dtype_of(codes)) ? TIN_FLOAT32 : TIN_INT32;
  tin_tensor *values = tin_cast(in_groups(&s), exact);
  if (zero_point) values = tin_sub(values, tin_cast(spread(&s, "zero point", zero_point), exact));
  if (!scale) return tin_scope_return(scope, tn_fresh(tn_reshape_like(values, codes)));
  tin_dtype dtype = tn_strong_dtype(tin_dtype_of(scale));
  values = tin_mul(tin_cast(values, tn_wide_dtype(dtype)), tn_widen(spread(&s, "scale", scale)));
  return tn_return_float(scope, tn_fresh(tn_reshape_like(values, codes)), dtype);
}

static void round_groups(tn_named_operands *call) {
  tin_tensor *x = call->inputs[0]; /* (..., groups, group) */
  tin_tensor *peak = tin_max(tin_abs(x), TIN_INTS(-1), TIN_KEEP_DIMS);
  tin_tensor *scale = tin_div(peak, tin_float(127));
  /* The quotient is NaN where the scale is 0, infinite or NaN. Its code of 0 then gives 0, NaN and NaN. */
  tin_tensor *codes = tin_round(tin_div(x, scale));
  codes = tin_clamp(tin_where(tin_isnan(codes), tin_int(0), codes), tin_int(-127), tin_int(127));
  call->outputs[0] = tin_mul(tin_cast(tin_cast(codes, TIN_INT8), TIN_FLOAT32), scale);
}

static void straight_through(const tn_named_operands *call, tin_tensor *const *output_gradients, const bool *wanted,
                             tin_tensor **input_gradients) {
  (void)call, (void)wanted;
  input_gradients[0] = output_gradients[0];
}

tin_tensor *tin_quantize_activations(tin_tensor *x, int64_t group) {
  static const tn_named_op op = {"quantize_activations", round_groups, straight_through};
  sharing s = {op.name, x, -1, group};
  if (!check_sharing(&s) || !tn_check_rank(s.op, x, 1)) return NULL;
  if (group && !has_whole_groups(&s))
    return tn_fail(TIN_ERR_VALUE, "%s: groups of %lld do not divide the last axis of shape %s", s.op, (long long)group,
                   tn_shape_of(x).text);
  tin_scope scope = tin_scope_begin();
  tin_tensor *rounded = tin_cast(in_groups(&s), TIN_FLOAT32);
  if (tin_size(x, -1) != 0) tn_named_call(&op, NULL, 0, TIN_TENSORS(rounded), &rounded, 1);
  return tin_scope_return(scope, tn_fresh(tn_reshape_like(rounded, x)));
}

tin_tensor *tin_unpack_bits(tin_tensor *packed, int bits) {
  if (!tn_check_rank("unpack_bits", packed, 1)) return NULL;
  tin_dtype dtype = tin_dtype_of(packed);
  if (dtype != TIN_UINT8 && dtype != TIN_INT8)
    return tn_fail(TIN_ERR_TYPE, "unpack_bits: needs uint8 or int8, not %s", tin_dtype_name(dtype));
  if (bits != 1 && bits != 2 && bits != 4)
    return tn_fail(TIN_ERR_VALUE, "unpack_bits: a field has 1, 2 or 4 bits, not %d", bits);
  tin_scope scope = tin_scope_begin();
  tin_tensor *bytes = tin_unsqueeze(tin_bitcast(packed, TIN_UINT8), -1);
  tin_tensor *shifts = tin_mul(tin_iota(8 / bits, TIN_UINT8), tin_int(bits));
  tin_tensor *fields = tin_bitwise_and(tin_rshift(bytes, shifts), tin_int((1 << bits) - 1));
  if (dtype == TIN_INT8) {
    tin_tensor *sign = tin_int(1 << (bits - 1));
    fields = tin_sub(tin_bitcast(tin_bitwise_xor(fields, sign), TIN_INT8), sign);
  }
  return tin_scope_return(scope, tn_fresh(tin_flatten(fields, -2, -1)));
}
