/* Conditions on data, which become CHECK nodes. */
#include "ir/registry.h"
#include "tensor/build.h"
#include "tensor/storage.h"

/* `x`, checked. `shown` is int64. */
static tn_node *checked(tn_node *x, tn_node *holds, tn_node *shown, int64_t number, tin_dim bound) {
  if (!holds || !number) return NULL;
  if (tn_max_elements(holds) == 0) return x;
  tn_node *distinct = tn_binary(TIN_OP_MAX, shown, tn_const_int(TIN_INT64, TN_NO_EVIDENCE + 1));
  tn_node *src[] = {x, tn_where(holds, tn_const_int(TIN_INT64, TN_NO_EVIDENCE), distinct)};
  return tn_node_make(
      &(tn_node_spec){.op = TIN_OP_CHECK, .n_src = 2, .src = src, .n_args = 2, .args = (int64_t[]){number, bound}});
}

tn_node *tn_required_positions(const char *op, tn_node *positions, tin_dim size, bool from_either_end) {
  if (!positions || tn_max_elements(positions) == 0) return positions;
  if (positions->op == TIN_OP_EXPAND)
    return tn_expanded(tn_required_positions(op, positions->src[0], size, from_either_end), positions->shape,
                       positions->rank);
  tn_node *wide = tn_cast(positions, TIN_INT64), *end = tn_cast(tn_index(size), TIN_INT64);
  bool may_be_negative = from_either_end && !tin_dtype_is_unsigned(positions->dtype);
  tn_node *start = tn_cast(tn_index(may_be_negative ? tn_dim_mul(size, -1) : 0), TIN_INT64);
  tn_node *inside = tn_binary(TIN_OP_AND, tn_binary(TIN_OP_LE, start, wide), tn_binary(TIN_OP_LT, wide, end));
  return checked(positions, inside, wide, tn_check_number(TN_CHECK_POSITION, op), size);
}

tin_tensor *tin_require_positions(tin_tensor *positions, tin_dim size, bool from_either_end, const char *op) {
  if (!tn_check_tensor("require_positions", positions) || !tn_check_shape("require_positions", &size, 1)) return NULL;
  if (!op) return tn_fail(TIN_ERR_VALUE, "require_positions: the name of the op is NULL");
  if (!tin_dtype_is_int(positions->dtype))
    return tn_fail(TIN_ERR_TYPE, "%s: positions must be integers, not %s", op, tin_dtype_name(positions->dtype));
  tn_entry entry = tn_enter();
  return tn_leave_with(entry, tn_tensor_new(tn_required_positions(op, tn_node_of(positions), size, from_either_end)));
}

tin_tensor *tn_positions_in(const char *op, tin_tensor *positions, tin_dim size, tin_out_of_range mode) {
  if (mode == TIN_OUT_OF_RANGE_RAISE) return tin_require_positions(positions, size, false, op);
  return mode == TIN_OUT_OF_RANGE_IGNORE ? positions
                                         : tn_fail(TIN_ERR_VALUE, "%s: out_of_range cannot be %d", op, mode);
}

tin_tensor *tn_subject_to_checks(tin_tensor *x, tin_tensor *const *others, int n_others) {
  if (!x || !x->placement) return x;
  tn_entry entry = tn_enter();
  tn_node *node = tn_node_of(x);
  for (int i = 0; node && i < n_others; i++) {
    tn_node *src[] = {node, tn_node_of(others[i])};
    node = tn_node_make(&(tn_node_spec){TIN_OP_CHECK, .n_src = 2, .src = src});
  }
  return tn_leave_with(entry, tn_tensor_new(node));
}

static tin_tensor *require(tin_tensor *x, tin_tensor *condition, tin_tensor *shown, const char *message) {
  bool is_float = tin_dtype_is_float(shown->dtype);
  shown = tin_expand(is_float ? tin_cast(tin_detach(shown), TIN_FLOAT32) : shown, condition->shape, condition->rank);
  if (!shown) return NULL;
  tn_entry entry = tn_enter();
  tn_node *bits = tn_cast(is_float ? tn_bitcast(tn_node_of(shown), TIN_UINT32) : tn_node_of(shown), TIN_INT64);
  int64_t number = tn_check_number(is_float ? TN_CHECK_FLOAT : TN_CHECK_INTEGER, message);
  return tn_leave_with(entry, tn_tensor_new(checked(tn_node_of(x), tn_node_of(condition), bits, number, 0)));
}

tin_tensor *tin_require(tin_tensor *x, tin_tensor *condition, tin_tensor *shown, const char *message) {
  if (!tn_check_tensors("require", TIN_TENSORS(x, condition, shown)) ||
      !tn_check_devices("require", TIN_TENSORS(x, condition, shown)))
    return NULL;
  if (!message) return tn_fail(TIN_ERR_VALUE, "require: the message is NULL");
  if (condition->dtype != TIN_BOOL)
    return tn_fail(TIN_ERR_TYPE, "require: the condition must be bool, not %s", tin_dtype_name(condition->dtype));
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, require(x, condition, shown, message));
}
