/* The element types of safetensors and GGUF, and how the quantized ones unpack.
 *
 * A quantized block holds one or two float16 scales and small integers. Unpacking is spelled as tensor ops, so the
 * scheduler fuses it into whatever reads the values, on any device. Each function takes n blocks as rows of bytes. */
#include <string.h>

#include "io/archive.h"
#include "tensor/tensor.h"
#include "tinsmith/movement.h"

static tin_tensor *bytes_at(tin_tensor *blocks, int start, int count) { return tin_narrow(blocks, 1, start, count); }

/* The float16 at byte `start` of each block: (n, 1, 1) of float32. */
static tin_tensor *half_at(tin_tensor *blocks, int start) {
  tin_tensor *value = tin_cast(tin_bitcast(bytes_at(blocks, start, 2), TIN_FLOAT16), TIN_FLOAT32);
  return tin_reshape(value, TIN_DIMS(tin_size(blocks, 0), 1, 1));
}

static tin_tensor *low_bits(tin_tensor *x, int bits) { return tin_bitwise_and(x, tin_int((1 << bits) - 1)); }

/* Splits `count` bytes from `start` into fields of `bits`. Each `run` of bytes gives all its lowest fields, then all
 * the next ones, and so on. The result is (n, groups, group), so that one scale serves each group. */
static tin_tensor *fields_at(tin_tensor *blocks, int start, int count, int run, int bits, int group) {
  tin_dim n = tin_size(blocks, 0);
  int per_byte = 8 / bits;
  tin_tensor *runs = tin_reshape(bytes_at(blocks, start, count), TIN_DIMS(n, count / run, 1, run));
  tin_tensor *shifts = tin_reshape(tin_mul(tin_iota(per_byte, TIN_UINT8), tin_int(bits)), TIN_DIMS(per_byte, 1));
  return tin_reshape(low_bits(tin_rshift(runs, shifts), bits), TIN_DIMS(n, count * per_byte / group, group));
}

static tin_tensor *join_bits(tin_tensor *low_nibble, tin_tensor *high) {
  return tin_bitwise_or(low_nibble, tin_lshift(high, tin_int(4)));
}

static tin_tensor *as_float(tin_tensor *x) { return tin_cast(x, TIN_FLOAT32); }

static tin_tensor *centered(tin_tensor *x, int zero) { return tin_sub(as_float(x), tin_int(zero)); }

/* `count` signed bytes from `start`, as (n, count / group, group) of float32. */
static tin_tensor *signed_at(tin_tensor *blocks, int start, int count, int group) {
  tin_tensor *values = as_float(tin_bitcast(bytes_at(blocks, start, count), TIN_INT8));
  return tin_reshape(values, TIN_DIMS(tin_size(blocks, 0), count / group, group));
}

/* Blocks of 32. */

static tin_tensor *nibbles_at(tin_tensor *blocks, int start) { return fields_at(blocks, start, 16, 16, 4, 32); }

/* 32 fifth bits, and then the nibbles. */
static tin_tensor *five_bits_at(tin_tensor *blocks, int start) {
  return join_bits(nibbles_at(blocks, start + 4), fields_at(blocks, start, 4, 1, 1, 32));
}

static tin_tensor *unpack_q8_0(tin_tensor *blocks) { return tin_mul(half_at(blocks, 0), signed_at(blocks, 2, 32, 32)); }

static tin_tensor *unpack_q4_0(tin_tensor *blocks) {
  return tin_mul(half_at(blocks, 0), centered(nibbles_at(blocks, 2), 8));
}

static tin_tensor *unpack_q4_1(tin_tensor *blocks) {
  return tin_add(tin_mul(half_at(blocks, 0), as_float(nibbles_at(blocks, 4))), half_at(blocks, 2));
}

static tin_tensor *unpack_q5_0(tin_tensor *blocks) {
  return tin_mul(half_at(blocks, 0), centered(five_bits_at(blocks, 2), 16));
}

static tin_tensor *unpack_q5_1(tin_tensor *blocks) {
  return tin_add(tin_mul(half_at(blocks, 0), as_float(five_bits_at(blocks, 4))), half_at(blocks, 2));
}

/* The signed byte of `table` at each of `nibbles`. The table is two 64-bit constants, so it needs no memory. */
static tin_tensor *look_up(const int8_t table[16], tin_tensor *nibbles) {
  tin_scalar halves[2];
  memcpy(halves, table, sizeof halves);
  tin_tensor *half =
      tin_where(tin_lt(nibbles, tin_int(8)), tin_const(halves[0], TIN_UINT64), tin_const(halves[1], TIN_UINT64));
  tin_tensor *shift = tin_cast(tin_mul(low_bits(nibbles, 3), tin_int(8)), TIN_UINT64);
  return as_float(tin_cast(tin_rshift(half, shift), TIN_INT8));
}

/* The IQ4 types space their 16 levels unevenly. */
static const int8_t iq4_levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

static tin_tensor *unpack_iq4_nl(tin_tensor *blocks) {
  return tin_mul(half_at(blocks, 0), look_up(iq4_levels, nibbles_at(blocks, 2)));
}

/* The OCP's microscaling format: a byte e for the scale 2^(e - 127), and floats of 2 exponent bits and 1 fraction bit.
 */
static tin_tensor *unpack_mxfp4(tin_tensor *blocks) {
  static const int8_t doubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  tin_tensor *e = tin_unsqueeze(tin_cast(bytes_at(blocks, 0, 1), TIN_INT32), 1);
  tin_tensor *subnormal = tin_mul(tin_add(e, tin_int(1)), tin_int(1 << 21));
  tin_tensor *normal = tin_mul(tin_sub(e, tin_int(1)), tin_int(1 << 23));
  tin_tensor *half_scale = tin_bitcast(tin_where(tin_lt(e, tin_int(2)), subnormal, normal), TIN_FLOAT32);
  return tin_mul(half_scale, look_up(doubled, nibbles_at(blocks, 1)));
}

/* Blocks of 256. */

/* A byte for each 16 values holds their scale and their minimum, whose units come last. */
static tin_tensor *unpack_q2_k(tin_tensor *blocks) {
  tin_tensor *both = tin_unsqueeze(bytes_at(blocks, 0, 16), 2);
  tin_tensor *scale = tin_mul(half_at(blocks, 80), as_float(low_bits(both, 4)));
  tin_tensor *minimum = tin_mul(half_at(blocks, 82), as_float(tin_rshift(both, tin_int(4))));
  return tin_sub(tin_mul(scale, as_float(fields_at(blocks, 16, 64, 32, 2, 16))), minimum);
}

static tin_tensor *unpack_q3_k(tin_tensor *blocks) {
  tin_tensor *third_bits = tin_lshift(fields_at(blocks, 0, 32, 32, 1, 16), tin_int(2));
  tin_tensor *values = tin_bitwise_or(fields_at(blocks, 32, 64, 32, 2, 16), third_bits);
  tin_tensor *scales = join_bits(fields_at(blocks, 96, 8, 8, 4, 1), fields_at(blocks, 104, 4, 4, 2, 1));
  return tin_mul(tin_mul(half_at(blocks, 108), centered(scales, 32)), centered(values, 4));
}

static tin_tensor *unpack_iq4_xs(tin_tensor *blocks) {
  tin_tensor *scales = join_bits(fields_at(blocks, 4, 4, 1, 4, 1), fields_at(blocks, 2, 2, 1, 2, 1));
  tin_tensor *values = look_up(iq4_levels, fields_at(blocks, 8, 128, 16, 4, 32));
  return tin_mul(tin_mul(half_at(blocks, 0), centered(scales, 32)), values);
}

/* Eight 6-bit numbers, (n, 8, 1). Four are the low bits of `bytes`; four more join `nibbles` to the bits left over. */
static tin_tensor *six_bit_numbers(tin_tensor *bytes, tin_tensor *nibbles) {
  tin_dim n = tin_size(bytes, 0);
  tin_tensor *first = tin_reshape(low_bits(bytes, 6), TIN_DIMS(n, 1, 4));
  tin_tensor *second = tin_reshape(join_bits(nibbles, tin_rshift(bytes, tin_int(6))), TIN_DIMS(n, 1, 4));
  tin_tensor *is_second = tin_reshape(tin_iota(2, TIN_AUTO), TIN_DIMS(2, 1));
  return as_float(tin_reshape(tin_where(is_second, second, first), TIN_DIMS(n, 8, 1)));
}

/* Q4_K and Q5_K open with a unit for scales, a unit for minimums, and a scale and a minimum for each 32 values. */
static tin_tensor *scale_groups(tin_tensor *blocks, tin_tensor *values) {
  tin_tensor *shared = bytes_at(blocks, 12, 4);
  tin_tensor *scale = tin_mul(half_at(blocks, 0), six_bit_numbers(bytes_at(blocks, 4, 4), low_bits(shared, 4)));
  tin_tensor *minimum =
      tin_mul(half_at(blocks, 2), six_bit_numbers(bytes_at(blocks, 8, 4), tin_rshift(shared, tin_int(4))));
  return tin_sub(tin_mul(scale, as_float(values)), minimum);
}

static tin_tensor *unpack_q4_k(tin_tensor *blocks) {
  return scale_groups(blocks, fields_at(blocks, 16, 128, 32, 4, 32));
}

static tin_tensor *unpack_q5_k(tin_tensor *blocks) {
  return scale_groups(blocks, join_bits(fields_at(blocks, 48, 128, 32, 4, 32), fields_at(blocks, 16, 32, 32, 1, 32)));
}

static tin_tensor *unpack_q6_k(tin_tensor *blocks) {
  tin_tensor *values = join_bits(fields_at(blocks, 0, 128, 64, 4, 16), fields_at(blocks, 128, 64, 32, 2, 16));
  tin_tensor *scale = tin_mul(half_at(blocks, 208), signed_at(blocks, 192, 16, 1));
  return tin_mul(scale, centered(values, 32));
}

static const tn_stored_type stored_types[] = {
    {"BOOL", -1, TIN_BOOL, 1, 1},
    {"U8", -1, TIN_UINT8, 1, 1},
    {"I8", 24, TIN_INT8, 1, 1},
    {"U16", -1, TIN_UINT16, 1, 2},
    {"I16", 25, TIN_INT16, 1, 2},
    {"U32", -1, TIN_UINT32, 1, 4},
    {"I32", 26, TIN_INT32, 1, 4},
    {"U64", -1, TIN_UINT64, 1, 8},
    {"I64", 27, TIN_INT64, 1, 8},
    {"F8_E4M3", -1, TIN_FP8E4M3, 1, 1},
    {"F8_E5M2", -1, TIN_FP8E5M2, 1, 1},
    {"F8_E4M3FNUZ", -1, TIN_FP8E4M3FNUZ, 1, 1},
    {"F8_E5M2FNUZ", -1, TIN_FP8E5M2FNUZ, 1, 1},
    {"F16", 1, TIN_FLOAT16, 1, 2},
    {"BF16", 30, TIN_BFLOAT16, 1, 2},
    {"F32", 0, TIN_FLOAT32, 1, 4},
    {"F64", 28, TIN_FLOAT64, 1, 8},
    {"Q4_0", 2, TIN_FLOAT32, 32, 18, unpack_q4_0},
    {"Q4_1", 3, TIN_FLOAT32, 32, 20, unpack_q4_1},
    {"Q5_0", 6, TIN_FLOAT32, 32, 22, unpack_q5_0},
    {"Q5_1", 7, TIN_FLOAT32, 32, 24, unpack_q5_1},
    {"Q8_0", 8, TIN_FLOAT32, 32, 34, unpack_q8_0},
    {"IQ4_NL", 20, TIN_FLOAT32, 32, 18, unpack_iq4_nl},
    {"MXFP4", 39, TIN_FLOAT32, 32, 17, unpack_mxfp4},
    {"Q2_K", 10, TIN_FLOAT32, 256, 84, unpack_q2_k},
    {"Q3_K", 11, TIN_FLOAT32, 256, 110, unpack_q3_k},
    {"Q4_K", 12, TIN_FLOAT32, 256, 144, unpack_q4_k},
    {"Q5_K", 13, TIN_FLOAT32, 256, 176, unpack_q5_k},
    {"Q6_K", 14, TIN_FLOAT32, 256, 210, unpack_q6_k},
    {"IQ4_XS", 23, TIN_FLOAT32, 256, 136, unpack_iq4_xs},
    {"Q8_K", 15, TIN_AUTO, 256, 292},
    {"IQ1_S", 19, TIN_AUTO, 256, 50},
    {"IQ1_M", 29, TIN_AUTO, 256, 56},
    {"IQ2_XXS", 16, TIN_AUTO, 256, 66},
    {"IQ2_XS", 17, TIN_AUTO, 256, 74},
    {"IQ2_S", 22, TIN_AUTO, 256, 82},
    {"IQ3_XXS", 18, TIN_AUTO, 256, 98},
    {"IQ3_S", 21, TIN_AUTO, 256, 110},
    {"TQ1_0", 34, TIN_AUTO, 256, 54},
    {"TQ2_0", 35, TIN_AUTO, 256, 66},
    {"NVFP4", 40, TIN_AUTO, 64, 36},
    {"Q1_0", 41, TIN_AUTO, 128, 18},
};

const tn_stored_type *tn_stored_type_named(const char *name) {
  for (int i = 0; name && i < TN_COUNT(stored_types); i++)
    if (stored_types[i].dtype != TIN_AUTO && strcmp(stored_types[i].name, name) == 0) return &stored_types[i];
  return NULL;
}

const tn_stored_type *tn_stored_type_in_gguf(uint32_t id) {
  for (int i = 0; i < TN_COUNT(stored_types); i++)
    if (stored_types[i].gguf_id == (int64_t)id) return &stored_types[i];
  return NULL;
}

const tn_stored_type *tn_stored_type_of(tin_dtype dtype) {
  for (int i = 0; i < TN_COUNT(stored_types); i++)
    if (stored_types[i].dtype == dtype && !stored_types[i].unpack) return &stored_types[i];
  return NULL;
}

tin_tensor *tin_dequantize(tin_tensor *blocks, const char *type) {
  if (!tn_check_tensor("dequantize", blocks)) return NULL;
  const tn_stored_type *stored = tn_stored_type_named(type);
  if (!stored || !stored->unpack)
    return tn_fail(TIN_ERR_VALUE, "dequantize: '%s' is not a supported quantized type", type ? type : "(NULL)");
  int rank = tin_rank(blocks);
  tin_dim row_bytes = rank ? tin_size(blocks, -1) : 1;
  if (tin_dtype_of(blocks) != TIN_UINT8 || tin_dim_is_symbolic(row_bytes) || row_bytes % stored->block_bytes != 0)
    return tn_fail(TIN_ERR_VALUE, "dequantize: %s needs uint8 rows of whole %d-byte blocks, not %s of shape %s", type,
                   stored->block_bytes, tin_dtype_name(tin_dtype_of(blocks)), tn_shape_of(blocks).text);

  tin_dim shape[TIN_MAX_RANK], n_blocks = row_bytes / stored->block_bytes;
  shape[rank - 1] = n_blocks * stored->block_length;
  for (int axis = 0; axis < rank - 1; axis++) {
    shape[axis] = tin_size(blocks, axis);
    n_blocks = tin_dim_mul(n_blocks, shape[axis]);
  }
  return tin_reshape(stored->unpack(tin_reshape(blocks, TIN_DIMS(n_blocks, stored->block_bytes))), shape, rank);
}
