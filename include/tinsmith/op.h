/* The ops of the IR. Tensor graphs and kernel bodies share them. */
#ifndef TINSMITH_OP_H
#define TINSMITH_OP_H

#include "dtype.h"

/* Operands have the dtype of the result unless a line says otherwise. Integers wrap. No op traps. */
typedef enum tin_op {
  TIN_OP_NONE,

  /* Leaves. */
  TIN_OP_CONST,
  TIN_OP_BUFFER,   /* one version of a tensor's storage */
  TIN_OP_PARAM,    /* the tensor in a slot of the enclosing call or plan */
  TIN_OP_EMPTY,    /* fresh memory with no values yet */
  TIN_OP_IOTA,     /* 0, 1, 2, ... */
  TIN_OP_VARIABLE, /* a user's named integer, perhaps bound to a value */
  TIN_OP_SCALAR,   /* the number in a slot of the enclosing call, plan or kernel, given at launch */
  TIN_OP_AXIS,     /* a loop counter */

  /* Elementwise, one operand. */
  TIN_OP_CAST,    /* floats round to nearest even; a float becomes an integer by truncating to int64 (to uint64 from
                     2^63 up) and wrapping, with 0 for NaN and for what fits neither; bool is `!= 0` */
  TIN_OP_BITCAST, /* between types of one size */
  TIN_OP_NEG,
  TIN_OP_ABS,
  TIN_OP_SQRT,
  TIN_OP_EXP,
  TIN_OP_EXP2,
  TIN_OP_EXPM1,
  TIN_OP_LOG,
  TIN_OP_LOG2,
  TIN_OP_LOG1P,
  TIN_OP_SIN,
  TIN_OP_COS,
  TIN_OP_TANH,
  TIN_OP_ERF,
  TIN_OP_FLOOR,
  TIN_OP_TRUNC,
  TIN_OP_ROUND,   /* half to even */
  TIN_OP_RELU,    /* its gradient needs only its result; never in a kernel */
  TIN_OP_SIGMOID, /* likewise */

  /* Elementwise, two operands. */
  TIN_OP_ADD, /* on bool, ADD and MAX are OR; MUL and MIN are AND; kernels get those */
  TIN_OP_SUB,
  TIN_OP_MUL,
  TIN_OP_DIV,      /* floats only */
  TIN_OP_FLOORDIV, /* integers only, rounding down; x / 0 is 0 */
  TIN_OP_MOD,      /* integers only, with the sign of the divisor; x % 0 is 0 */
  TIN_OP_FMOD,     /* floats only, as C's fmod */
  TIN_OP_POW,      /* floats only, as C's pow */
  TIN_OP_ATAN2,
  TIN_OP_MAX, /* NaN if either operand is */
  TIN_OP_MIN,
  TIN_OP_LT, /* the comparisons give bool */
  TIN_OP_LE,
  TIN_OP_EQ,
  TIN_OP_NE,
  TIN_OP_AND,
  TIN_OP_OR,
  TIN_OP_XOR,
  TIN_OP_SHL, /* a count that is negative or not below the width shifts every bit out */
  TIN_OP_SHR,
  TIN_OP_THREEFRY, /* Threefry-2x32-20 of a uint64 counter and key, low word first; never in a kernel */

  /* Elementwise, three operands. */
  TIN_OP_WHERE, /* the first is bool */

  /* Movement. */
  TIN_OP_RESHAPE,
  TIN_OP_EXPAND,
  TIN_OP_PERMUTE,
  TIN_OP_FLIP,
  TIN_OP_SHRINK,
  TIN_OP_PAD,
  TIN_OP_WINDOW,
  TIN_OP_STRIDED,

  /* Across elements. */
  TIN_OP_REDUCE,
  TIN_OP_FOLD,
  TIN_OP_GATHER,
  TIN_OP_SCATTER,
  TIN_OP_SCAN,
  TIN_OP_ARGSORT, /* stable, with NaN as the largest value; gives int32 */

  /* The identity, with a meaning for one pass. */
  TIN_OP_CONTIGUOUS,
  TIN_OP_CONTIGUOUS_BACKWARD,
  TIN_OP_DETACH,
  TIN_OP_COPY,

  /* Memory and order. */
  TIN_OP_LOAD,
  TIN_OP_STORE,
  TIN_OP_AFTER,
  TIN_OP_CALL,
  TIN_OP_END,
  TIN_OP_SINK,

  TIN_OP_CHECK, /* the identity, if a condition on data holds; never in a kernel */

  /* A complex number from its parts, and those parts; never in a kernel. */
  TIN_OP_COMPLEX,
  TIN_OP_REAL,
  TIN_OP_IMAG,

  TIN_OP_COUNT
} tin_op;

/** The name of `op`, such as "ADD". */
TIN_API const char *tin_op_name(tin_op op);
/** What the elementwise `op` gives for one element. `dtype` is that of the result, and `operand_dtype` that of the
 * first operand. For any other op, gives 0 and fails with TIN_ERR_VALUE. */
TIN_API tin_scalar tin_op_evaluate(tin_op op, tin_dtype dtype, tin_dtype operand_dtype, const tin_scalar *operands);
/** What a reduction by `combine` (ADD, MUL, MAX, MIN, AND or OR) starts from. */
TIN_API tin_scalar tin_op_identity(tin_op combine, tin_dtype dtype);

#endif
