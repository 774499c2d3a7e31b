/* Element types and how they combine. */
#ifndef TINSMITH_DTYPE_H
#define TINSMITH_DTYPE_H

#include "core.h"

typedef enum tin_dtype {
  TIN_AUTO, /* as an argument: let the op choose */
  TIN_VOID, /* statements have no value */
  TIN_BOOL, /* one byte, 0 or 1 */
  TIN_INT8,
  TIN_UINT8,
  TIN_INT16,
  TIN_UINT16,
  TIN_INT32,
  TIN_UINT32,
  TIN_INT64,
  TIN_UINT64,
  TIN_FP8E4M3,
  TIN_FP8E5M2,
  TIN_FP8E4M3FNUZ,
  TIN_FP8E5M2FNUZ,
  TIN_FLOAT16,
  TIN_BFLOAT16,
  TIN_FLOAT32,
  TIN_FLOAT64,
  TIN_WEAKINT, /* a number written in the program, which takes the width of what it meets; never in a kernel */
  TIN_WEAKFLOAT,
  TIN_INDEX,     /* sizes and addresses: an integer that never wraps, with known bounds */
  TIN_COMPLEX64, /* two float32; never in a kernel */
  TIN_COMPLEX128,
  TIN_DTYPE_COUNT
} tin_dtype;

/** The name of `dtype`, such as "float32". */
TIN_API const char *tin_dtype_name(tin_dtype dtype);
/** The bytes that one element takes. */
TIN_API int tin_dtype_size(tin_dtype dtype);
TIN_API bool tin_dtype_is_float(tin_dtype dtype);
TIN_API bool tin_dtype_is_complex(tin_dtype dtype);
/** True for the integer types, but not for bool. */
TIN_API bool tin_dtype_is_int(tin_dtype dtype);
TIN_API bool tin_dtype_is_unsigned(tin_dtype dtype);
/** The least type that both `a` and `b` promote to. */
TIN_API tin_dtype tin_dtype_promote(tin_dtype a, tin_dtype b);

/** Reads or writes element `index` of an array of `dtype`, which is not complex, in host memory. */
TIN_API tin_scalar tin_scalar_load(tin_dtype dtype, const void *array, int64_t index);
TIN_API void tin_scalar_store(tin_dtype dtype, void *array, int64_t index, tin_scalar value);

#endif
