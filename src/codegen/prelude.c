/* The types and helper functions that printed code relies on. Only helpers that the code names are printed, which keeps
 * compiles short and keeps f64 away from devices that lack it. */
#include <string.h>

#include "codegen/printer.h"

static const char *const dialect_types[] = {
    [TN_DIALECT_C] = "#define HELPER static inline\n"
                     "typedef signed char i8; typedef long long i64; typedef unsigned long long u64;\n",
    [TN_DIALECT_CUDA] = "#define HELPER static __device__ __forceinline__\n"
                        "typedef signed char i8; typedef long long i64; typedef unsigned long long u64;\n",
    [TN_DIALECT_OPENCL] = "#define HELPER static inline\n"
                          "#ifdef cl_khr_fp64\n#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n#endif\n"
                          "typedef char i8; typedef long i64; typedef ulong u64;\n",
};

static const char common_types[] = "typedef unsigned char u8; typedef short i16; typedef unsigned short u16;\n"
                                   "typedef int i32; typedef unsigned u32; typedef float f32;\n";

/* clang-format off */
#define FUNCTION(type, name, rest) {name, "HELPER " type " " name rest "\n"}

#define BIT_CASTS(real, word) \
  FUNCTION(real, real "_from_bits", "(" word " x) { union { " word " w; " real " f; } u; u.w = x; return u.f; }"), \
  FUNCTION(word, "bits_from_" real, "(" real " x) { union { " word " w; " real " f; } u; u.f = x; return u.w; }")

#define EXTREMES(real) \
  FUNCTION(real, "max_" real, "(" real " a, " real " b) { return a > b || a != a ? a : b; }"), \
  FUNCTION(real, "min_" real, "(" real " a, " real " b) { return a < b || a != a ? a : b; }")

#define TRUNCATION(real) \
  FUNCTION("u64", "integer_from_" real, "(" real " x) {\n" \
    "  return x >= -0x1p63f && x < 0x1p63f ? (u64)(i64)x : x > 0 && x < 0x1p64f ? (u64)x : 0;\n}")

#define FLOOR_DIVISION(integer, word) \
  FUNCTION(integer, "floor_div_" integer, "(" integer " a, " integer " b) {\n" \
    "  return b == 0 ? 0 : b == -1 ? (" integer ")(0 - (" word ")a) : a / b - (a % b != 0 && (a ^ b) < 0);\n}"), \
  FUNCTION(integer, "floor_mod_" integer, "(" integer " a, " integer " b) {\n" \
    "  return b == 0 || b == -1 ? 0 : a % b + (a % b != 0 && (a ^ b) < 0 ? b : 0);\n}")

/* The formats with no negative zero keep their one NaN in its place. */
#define FNUZ_FORMAT(name, mantissa, bias) \
  FUNCTION("f32", "f32_from_" name, "(u8 x) {\n" \
    "  return f32_from_bits(x == 0x80 ? 0x7fc00000u : widen_size(x & 0x7f, " mantissa ", " bias ") | (x & 0x80u) << 24);\n}"), \
  FUNCTION("u8", name "_from_f32", "(f32 x) {\n" \
    "  const u32 size = narrow_size(x, " mantissa ", " bias ");\n" \
    "  return x - x != 0 ? 0x80 : size == 0 ? 0 : (size > 0x7f ? 0x7f : size) | (bits_from_f32(x) >> 24 & 0x80);\n}")

static const tn_text_helper portable_helpers[] = {
  {"f64", "typedef double f64;\n"},
  BIT_CASTS("f32", "u32"), BIT_CASTS("f64", "u64"),
  EXTREMES("f32"), EXTREMES("f64"),
  TRUNCATION("f32"), TRUNCATION("f64"),
  FLOOR_DIVISION("i32", "u32"), FLOOR_DIVISION("i64", "u64"),

  /* A value rounded to odd rounds to any narrower float as the original would: there is no double rounding. */
  FUNCTION("f32", "f32_rounded_to_odd", "(f64 x) {\n"
    "  const f32 near = (f32)x;\n"
    "  if ((f64)near == x || x != x) return near;\n"
    "  return f32_from_bits((bits_from_f32(near) - (x < 0 ? (f64)near < x : (f64)near > x)) | 1);\n}"),

  /* The unsigned bits of |x| in a narrow format, as if its exponent had no upper limit. Adding a large power of two
   * rounds a subnormal. */
  FUNCTION("u32", "narrow_size", "(f32 x, i32 mantissa, i32 bias) {\n"
    "  const u32 size = bits_from_f32(x) & 0x7fffffffu, drop = 23 - mantissa, large = (128 - bias + drop) << 23;\n"
    "  const u32 subnormal = bits_from_f32(f32_from_bits(size) + f32_from_bits(large)) - large;\n"
    "  const u32 normal = (size - ((127u - bias) << 23) + (1u << (drop - 1)) - 1 + (size >> drop & 1)) >> drop;\n"
    "  return size < (128u - bias) << 23 ? subnormal : normal;\n}"),
  FUNCTION("u32", "widen_size", "(u32 size, i32 mantissa, i32 bias) {\n"
    "  const u32 subnormal = bits_from_f32((f32)(i32)size * f32_from_bits((128u - bias - mantissa) << 23));\n"
    "  return size >> mantissa ? (size << (23 - mantissa)) + ((127u - bias) << 23) : subnormal;\n}"),

  FUNCTION("f32", "f32_from_bf16", "(u16 x) { return f32_from_bits((u32)x << 16); }"),
  FUNCTION("u16", "bf16_from_f32", "(f32 x) {\n"
    "  const u32 bits = bits_from_f32(x);\n"
    "  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;\n}"),
  FUNCTION("f32", "f32_from_f16", "(u16 x) {\n"
    "  const u32 size = x & 0x7fff;\n"
    "  return f32_from_bits((size >= 0x7c00 ? size << 13 | 0x7f800000u : widen_size(size, 10, 15)) | (x & 0x8000u) << 16);\n}"),
  FUNCTION("u16", "f16_from_f32", "(f32 x) {\n"
    "  const u32 size = narrow_size(x, 10, 15);\n"
    "  return (x != x ? 0x7e00 : size > 0x7c00 ? 0x7c00 : size) | (bits_from_f32(x) >> 16 & 0x8000);\n}"),
  FUNCTION("f32", "f32_from_e5m2", "(u8 x) { return f32_from_f16((u16)(x << 8)); }"),
  FUNCTION("u8", "e5m2_from_f32", "(f32 x) {\n"
    "  const u32 size = narrow_size(x, 2, 15);\n"
    "  return (x != x ? 0x7f : x - x != 0 ? 0x7c : size > 0x7b ? 0x7b : size) | (bits_from_f32(x) >> 24 & 0x80);\n}"),
  FUNCTION("f32", "f32_from_e4m3", "(u8 x) {\n"
    "  return f32_from_bits(((x & 0x7f) == 0x7f ? 0x7fc00000u : widen_size(x & 0x7f, 3, 7)) | (x & 0x80u) << 24);\n}"),
  FUNCTION("u8", "e4m3_from_f32", "(f32 x) {\n"
    "  const u32 size = narrow_size(x, 3, 7);\n"
    "  return (x - x != 0 ? 0x7f : size > 0x7e ? 0x7e : size) | (bits_from_f32(x) >> 24 & 0x80);\n}"),
  FNUZ_FORMAT("e4m3fnuz", "3", "8"),
  FNUZ_FORMAT("e5m2fnuz", "2", "16"),
};

/* These take the place of portable helpers, on the GPUs that have the instruction. */
#define SINCE_SM_80(definition) "#if __CUDA_ARCH__ >= 800\nHELPER " definition "\n#else\n"
static const tn_text_helper cuda_helpers[] = {
  {"max_f32", SINCE_SM_80("f32 max_f32(f32 a, f32 b) {\n"
    "  asm(\"max.NaN.f32 %0, %0, %1;\" : \"+f\"(a) : \"f\"(b));\n  return a;\n}")},
  {"min_f32", SINCE_SM_80("f32 min_f32(f32 a, f32 b) {\n"
    "  asm(\"min.NaN.f32 %0, %0, %1;\" : \"+f\"(a) : \"f\"(b));\n  return a;\n}")},
  {"bf16_from_f32", SINCE_SM_80("u16 bf16_from_f32(f32 x) {\n"
    "  u16 y;\n  asm(\"cvt.rn.bf16.f32 %0, %1;\" : \"=h\"(y) : \"f\"(x));\n  return y;\n}")},
  {"f16_from_f32", SINCE_SM_80("u16 f16_from_f32(f32 x) {\n"
    "  u16 y;\n  asm(\"cvt.rn.f16.f32 %0, %1;\" : \"=h\"(y) : \"f\"(x));\n  return y;\n}")},
  {"f32_from_f16", SINCE_SM_80("f32 f32_from_f16(u16 x) {\n"
    "  f32 y;\n  asm(\"cvt.f32.f16 %0, %1;\" : \"=f\"(y) : \"h\"(x));\n  return y;\n}")},
};
/* clang-format on */

static bool mentions(const char *text, const char *name) {
  for (const char *at = text; text && (at = strstr(at, name)); at++)
    if ((at == text || !tn_is_word_character(at[-1])) && !tn_is_word_character(at[strlen(name)])) return true;
  return false;
}

static void print_helper(tn_text *out, tn_dialect dialect, const tn_text_helper *helper) {
  for (int i = 0; dialect == TN_DIALECT_CUDA && i < TN_COUNT(cuda_helpers); i++)
    if (strcmp(cuda_helpers[i].name, helper->name) == 0) {
      tn_text_add(out, "%s%s#endif\n", cuda_helpers[i].text, helper->text);
      return;
    }
  tn_text_add(out, "%s", helper->text);
}

static const tn_text_helper *helper_at(const tn_text_helper *extra, int i) {
  return i < TN_COUNT(portable_helpers) ? &portable_helpers[i] : &extra[i - TN_COUNT(portable_helpers)];
}

void tn_print_prelude(tn_text *out, tn_dialect dialect, const tn_text_helper *extra, int n_extra, const char *body) {
  int count = TN_COUNT(portable_helpers) + n_extra;
  bool *used = TN_NEW(bool, count);
  if (!used) {
    out->failed = true;
    return;
  }
  for (int i = count - 1; i >= 0; i--) {
    const char *name = helper_at(extra, i)->name;
    used[i] = mentions(body, name);
    for (int user = i + 1; !used[i] && user < count; user++)
      used[i] = used[user] && mentions(helper_at(extra, user)->text, name);
  }
  tn_text_add(out, "%s%s", dialect_types[dialect], common_types);
  for (int i = 0; i < count; i++)
    if (used[i]) print_helper(out, dialect, helper_at(extra, i));
  tn_free(used);
}

void tn_digest_prelude(tn_digest *digest) {
  for (int i = 0; i < TN_COUNT(portable_helpers); i++)
    tn_digest_bytes(digest, portable_helpers[i].text, strlen(portable_helpers[i].text));
}
