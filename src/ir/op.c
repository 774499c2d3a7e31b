/* What the API says of ops, from op_table.h. */
#include "ir/internal.h"

#define NAME(name, ...) [TIN_OP_##name] = #name,
static const char *const names[TIN_OP_COUNT] = {TN_OPS(NAME)};

const char *tin_op_name(tin_op op) { return (unsigned)op < TIN_OP_COUNT ? names[op] : "INVALID"; }

tin_scalar tin_op_evaluate(tin_op op, tin_dtype dtype, tin_dtype operand_dtype, const tin_scalar *operands) {
  if (!operands || !tn_is_elementwise(op)) {
    tin_fail(TIN_ERR_VALUE, "op_evaluate: %s", operands ? "the op is not elementwise" : "the operands are NULL");
    return (tin_scalar){0};
  }
  int last = tn_arity(op) - 1;
  return tn_evaluate(op, dtype, operand_dtype, operands[0], operands[TN_MIN(1, last)], operands[last]);
}

tin_scalar tin_op_identity(tin_op combine, tin_dtype dtype) { return tn_identity(combine, dtype); }

bool tn_op_takes(tin_op op, tin_dtype dtype) {
  if (op == TIN_OP_THREEFRY) return dtype == TIN_UINT64;
  if (tn_is_complex(dtype)) return op == TIN_OP_ADD || op == TIN_OP_WHERE;
  if (dtype == TIN_BOOL) return tn_op_row(op)->takes & TN_TAKES_BOOL;
  if (tn_is_float(dtype)) return tn_op_row(op)->takes & TN_TAKES_FLOATS;
  return tin_dtype_is_int(dtype) && (tn_op_row(op)->takes & TN_TAKES_INTS);
}
