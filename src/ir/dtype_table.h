/* The one table of what is known about each dtype. It is in a header so that a question about a constant dtype folds
 * away. floats.h has the bit fields of the floats. */
#ifndef TN_DTYPE_TABLE_H
#define TN_DTYPE_TABLE_H

#include "tinsmith/dtype.h"

#define TN_INLINE static inline __attribute__((always_inline))

typedef enum tn_dtype_kind {
  TN_KIND_NONE,
  TN_KIND_BOOL,
  TN_KIND_SIGNED,
  TN_KIND_UNSIGNED,
  TN_KIND_FLOAT,
  TN_KIND_COMPLEX
} tn_dtype_kind;

/* The columns, after the name. */
typedef struct tn_dtype_info {
  uint8_t kind;
  uint8_t size;      /* in bytes */
  bool storable;     /* memory can hold it */
  uint8_t tier;      /* in promotion, a type of a higher tier wins outright */
  uint8_t as_signed; /* of an unsigned type: the least dtype with a sign that holds it */
} tn_dtype_info;

/* clang-format off */
#define TN_DTYPES(X)                                                                                                   \
  X(AUTO,        "auto",        NONE,     0, false, 0, AUTO)                                                           \
  X(VOID,        "void",        NONE,     0, false, 0, AUTO)                                                           \
  X(BOOL,        "bool",        BOOL,     1, true,  1, AUTO)                                                           \
  X(INT8,        "int8",        SIGNED,   1, true,  4, AUTO)                                                           \
  X(UINT8,       "uint8",       UNSIGNED, 1, true,  4, INT16)                                                          \
  X(INT16,       "int16",       SIGNED,   2, true,  4, AUTO)                                                           \
  X(UINT16,      "uint16",      UNSIGNED, 2, true,  4, INT32)                                                          \
  X(INT32,       "int32",       SIGNED,   4, true,  4, AUTO)                                                           \
  X(UINT32,      "uint32",      UNSIGNED, 4, true,  4, INT64)                                                          \
  X(INT64,       "int64",       SIGNED,   8, true,  4, AUTO)                                                           \
  X(UINT64,      "uint64",      UNSIGNED, 8, true,  4, WEAKFLOAT)                                                      \
  X(FP8E4M3,     "fp8e4m3",     FLOAT,    1, true,  6, AUTO)                                                           \
  X(FP8E5M2,     "fp8e5m2",     FLOAT,    1, true,  6, AUTO)                                                           \
  X(FP8E4M3FNUZ, "fp8e4m3fnuz", FLOAT,    1, true,  6, AUTO)                                                           \
  X(FP8E5M2FNUZ, "fp8e5m2fnuz", FLOAT,    1, true,  6, AUTO)                                                           \
  X(FLOAT16,     "float16",     FLOAT,    2, true,  7, AUTO)                                                           \
  X(BFLOAT16,    "bfloat16",    FLOAT,    2, true,  7, AUTO)                                                           \
  X(FLOAT32,     "float32",     FLOAT,    4, true,  8, AUTO)                                                           \
  X(FLOAT64,     "float64",     FLOAT,    8, true,  9, AUTO)                                                           \
  X(COMPLEX64,   "complex64",   COMPLEX,  8, true, 10, AUTO)                                                           \
  X(COMPLEX128,  "complex128",  COMPLEX, 16, true, 11, AUTO)                                                           \
  X(WEAKINT,     "weakint",     SIGNED,   8, false, 2, AUTO)                                                           \
  X(WEAKFLOAT,   "weakfloat",   FLOAT,    8, false, 5, AUTO)                                                           \
  X(INDEX,       "index",       SIGNED,   8, false, 3, AUTO)
/* clang-format on */

#define TN_DTYPE_ROW(id, name, kind, size, storable, tier, as_signed)                                                  \
  [TIN_##id] = {TN_KIND_##kind, size, storable, tier, TIN_##as_signed},
static const tn_dtype_info tn_dtype_table[TIN_DTYPE_COUNT] = {TN_DTYPES(TN_DTYPE_ROW)};

/* What is no dtype has the row of VOID. */
TN_INLINE const tn_dtype_info *tn_dtype_row(tin_dtype dtype) {
  return &tn_dtype_table[(unsigned)dtype < TIN_DTYPE_COUNT ? dtype : TIN_VOID];
}

TN_INLINE int tn_size_of(tin_dtype dtype) { return tn_dtype_row(dtype)->size; }
TN_INLINE bool tn_is_storable(tin_dtype dtype) { return tn_dtype_row(dtype)->storable; }
TN_INLINE bool tn_has_values(tin_dtype dtype) { return tn_dtype_row(dtype)->kind != TN_KIND_NONE; }
TN_INLINE bool tn_is_float(tin_dtype dtype) { return tn_dtype_row(dtype)->kind == TN_KIND_FLOAT; }
TN_INLINE bool tn_is_complex(tin_dtype dtype) { return tn_dtype_row(dtype)->kind == TN_KIND_COMPLEX; }
/* Float or complex: what can have a gradient. */
TN_INLINE bool tn_is_inexact(tin_dtype dtype) { return tn_is_float(dtype) || tn_is_complex(dtype); }
/* The dtype of the real part. */
TN_INLINE tin_dtype tn_part_dtype(tin_dtype dtype) {
  return dtype == TIN_COMPLEX64 ? TIN_FLOAT32 : dtype == TIN_COMPLEX128 ? TIN_FLOAT64 : dtype;
}
TN_INLINE bool tn_is_narrow_float(tin_dtype dtype) { return tn_is_float(dtype) && tn_size_of(dtype) < 4; }

#endif
