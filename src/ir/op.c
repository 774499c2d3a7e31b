/* The one table of what is known about each op. */
#include "ir/internal.h"

enum { BITS = TN_TAKES_BOOL | TN_TAKES_INT, ANY = BITS | TN_TAKES_FLOAT };

const tn_op_info tn_op_table[TIN_OP_COUNT] = {
    [TIN_OP_NONE] = {"NONE"},
    [TIN_OP_CONST] = {"CONST"},
    [TIN_OP_BUFFER] = {"BUFFER", TN_HAS_DIMS},
    [TIN_OP_PARAM] = {"PARAM", TN_HAS_DIMS, .first_dim = 1},
    [TIN_OP_EMPTY] = {"EMPTY", TN_HAS_DIMS, .first_dim = 1},
    [TIN_OP_IOTA] = {"IOTA", TN_HAS_DIMS},
    [TIN_OP_VARIABLE] = {"VARIABLE"},
    [TIN_OP_SCALAR] = {"SCALAR"},
    [TIN_OP_AXIS] = {"AXIS", TN_HAS_DIMS, .first_dim = 1},
    [TIN_OP_CAST] = {"CAST", ANY},
    [TIN_OP_BITCAST] = {"BITCAST", ANY},
    [TIN_OP_NEG] = {"NEG", ANY},
    [TIN_OP_ABS] = {"ABS", ANY},
    [TIN_OP_SQRT] = {"SQRT", TN_TAKES_FLOAT},
    [TIN_OP_EXP] = {"EXP", TN_TAKES_FLOAT},
    [TIN_OP_EXP2] = {"EXP2", TN_TAKES_FLOAT},
    [TIN_OP_EXPM1] = {"EXPM1", TN_TAKES_FLOAT},
    [TIN_OP_LOG] = {"LOG", TN_TAKES_FLOAT},
    [TIN_OP_LOG2] = {"LOG2", TN_TAKES_FLOAT},
    [TIN_OP_LOG1P] = {"LOG1P", TN_TAKES_FLOAT},
    [TIN_OP_SIN] = {"SIN", TN_TAKES_FLOAT},
    [TIN_OP_COS] = {"COS", TN_TAKES_FLOAT},
    [TIN_OP_TANH] = {"TANH", TN_TAKES_FLOAT},
    [TIN_OP_ERF] = {"ERF", TN_TAKES_FLOAT},
    [TIN_OP_FLOOR] = {"FLOOR", ANY},
    [TIN_OP_TRUNC] = {"TRUNC", ANY},
    [TIN_OP_ROUND] = {"ROUND", ANY},
    [TIN_OP_RELU] = {"RELU", ANY},
    [TIN_OP_SIGMOID] = {"SIGMOID", TN_TAKES_FLOAT},
    [TIN_OP_ADD] = {"ADD", ANY | TN_COMMUTES},
    [TIN_OP_SUB] = {"SUB", ANY},
    [TIN_OP_MUL] = {"MUL", ANY | TN_COMMUTES},
    [TIN_OP_DIV] = {"DIV", TN_TAKES_FLOAT},
    [TIN_OP_FLOORDIV] = {"FLOORDIV", TN_TAKES_INT},
    [TIN_OP_MOD] = {"MOD", TN_TAKES_INT},
    [TIN_OP_FMOD] = {"FMOD", TN_TAKES_FLOAT},
    [TIN_OP_POW] = {"POW", TN_TAKES_FLOAT},
    [TIN_OP_ATAN2] = {"ATAN2", TN_TAKES_FLOAT},
    [TIN_OP_MAX] = {"MAX", ANY | TN_COMMUTES},
    [TIN_OP_MIN] = {"MIN", ANY | TN_COMMUTES},
    [TIN_OP_LT] = {"LT", ANY},
    [TIN_OP_LE] = {"LE", ANY},
    [TIN_OP_EQ] = {"EQ", ANY | TN_COMMUTES},
    [TIN_OP_NE] = {"NE", ANY | TN_COMMUTES},
    [TIN_OP_AND] = {"AND", BITS | TN_COMMUTES},
    [TIN_OP_OR] = {"OR", BITS | TN_COMMUTES},
    [TIN_OP_XOR] = {"XOR", BITS | TN_COMMUTES},
    [TIN_OP_SHL] = {"SHL", TN_TAKES_INT},
    [TIN_OP_SHR] = {"SHR", TN_TAKES_INT},
    [TIN_OP_THREEFRY] = {"THREEFRY", TN_TAKES_INT},
    [TIN_OP_WHERE] = {"WHERE", ANY},
    [TIN_OP_RESHAPE] = {"RESHAPE", TN_HAS_DIMS},
    [TIN_OP_EXPAND] = {"EXPAND", TN_HAS_DIMS},
    [TIN_OP_PERMUTE] = {"PERMUTE"},
    [TIN_OP_FLIP] = {"FLIP"},
    [TIN_OP_SHRINK] = {"SHRINK", TN_HAS_DIMS},
    [TIN_OP_PAD] = {"PAD", TN_HAS_DIMS},
    [TIN_OP_WINDOW] = {"WINDOW", TN_HAS_DIMS, .first_dim = 1},
    [TIN_OP_STRIDED] = {"STRIDED", TN_HAS_DIMS},
    [TIN_OP_REDUCE] = {"REDUCE"},
    [TIN_OP_FOLD] = {"FOLD", TN_HAS_DIMS, .first_dim = 1},
    [TIN_OP_GATHER] = {"GATHER"},
    [TIN_OP_SCATTER] = {"SCATTER"},
    [TIN_OP_SCAN] = {"SCAN"},
    [TIN_OP_ARGSORT] = {"ARGSORT"},
    [TIN_OP_CONTIGUOUS] = {"CONTIGUOUS"},
    [TIN_OP_CONTIGUOUS_BACKWARD] = {"CONTIGUOUS_BACKWARD"},
    [TIN_OP_DETACH] = {"DETACH"},
    [TIN_OP_COPY] = {"COPY"},
    [TIN_OP_LOAD] = {"LOAD"},
    [TIN_OP_STORE] = {"STORE"},
    [TIN_OP_AFTER] = {"AFTER"},
    [TIN_OP_CALL] = {"CALL"},
    [TIN_OP_END] = {"END"},
    [TIN_OP_SINK] = {"SINK"},
    [TIN_OP_CHECK] = {"CHECK", TN_HAS_DIMS, .first_dim = 1},
};

const char *tin_op_name(tin_op op) { return (unsigned)op < TIN_OP_COUNT ? tn_op_table[op].name : "INVALID"; }

tin_scalar tin_op_evaluate(tin_op op, tin_dtype dtype, tin_dtype operand_dtype, const tin_scalar *operands) {
  if (!operands || !tn_is_elementwise(op)) {
    tin_fail(TIN_ERR_VALUE, "op_evaluate: %s", operands ? "the op is not elementwise" : "the operands are NULL");
    return (tin_scalar){0};
  }
  int last = tn_arity(op) - 1;
  return tn_evaluate(op, dtype, operand_dtype, operands[0], operands[TN_MIN(1, last)], operands[last]);
}

tin_scalar tin_op_identity(tin_op combine, tin_dtype dtype) { return tn_identity(combine, dtype); }

bool tn_is_commutative(tin_op op) { return tn_op_table[op].traits & TN_COMMUTES; }

bool tn_op_takes(tin_op op, tin_dtype dtype) {
  if (op == TIN_OP_THREEFRY) return dtype == TIN_UINT64;
  if (dtype == TIN_BOOL) return tn_op_table[op].traits & TN_TAKES_BOOL;
  if (tn_is_float(dtype)) return tn_op_table[op].traits & TN_TAKES_FLOAT;
  return tin_dtype_is_int(dtype) && (tn_op_table[op].traits & TN_TAKES_INT);
}
