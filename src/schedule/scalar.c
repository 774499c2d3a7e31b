/* Elementwise ops in the forms that a kernel may hold, so that no back end has to know the others. */
#include "schedule/scheduler.h"

tn_node *tn_scalar_cast(tn_node *x, tin_dtype dtype) {
  if (!x || x->dtype == dtype) return x;
  bool has_narrow = tn_is_narrow_float(x->dtype) || tn_is_narrow_float(dtype);
  bool has_double = x->dtype == TIN_FLOAT64 || dtype == TIN_FLOAT64;
  return tn_cast(has_narrow && !has_double ? tn_cast(x, TIN_FLOAT32) : x, dtype);
}

tin_op tn_scalar_combine(tin_op op, tin_dtype dtype) {
  if (dtype != TIN_BOOL) return op;
  if (op == TIN_OP_ADD || op == TIN_OP_MAX) return TIN_OP_OR;
  return op == TIN_OP_MUL || op == TIN_OP_MIN ? TIN_OP_AND : op;
}

static tn_node *with_word(tin_op op, tn_node *x, int64_t word) {
  return x ? tn_binary(op, x, tn_const_int(x->dtype, word)) : NULL;
}

/* Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"). */
static tn_node *threefry(tn_node *counter, tn_node *key) {
  static const int rotations[8] = {13, 15, 26, 6, 17, 29, 16, 24};
  tn_node *keys[3] = {tn_cast(key, TIN_UINT32), tn_cast(with_word(TIN_OP_SHR, key, 32), TIN_UINT32)};
  keys[2] = with_word(TIN_OP_XOR, tn_binary(TIN_OP_XOR, keys[0], keys[1]), 0x1BD11BDA);

  tn_node *low = tn_binary(TIN_OP_ADD, tn_cast(counter, TIN_UINT32), keys[0]);
  tn_node *high = tn_binary(TIN_OP_ADD, tn_cast(with_word(TIN_OP_SHR, counter, 32), TIN_UINT32), keys[1]);
  for (int round = 0; round < 20; round++) {
    int by = rotations[round % 8], injection = round / 4 + 1;
    low = tn_binary(TIN_OP_ADD, low, high);
    high = tn_binary(TIN_OP_OR, with_word(TIN_OP_SHL, high, by), with_word(TIN_OP_SHR, high, 32 - by));
    high = tn_binary(TIN_OP_XOR, high, low);
    if (round % 4 != 3) continue;
    low = tn_binary(TIN_OP_ADD, low, keys[injection % 3]);
    high = tn_binary(TIN_OP_ADD, high, with_word(TIN_OP_ADD, keys[(injection + 1) % 3], injection));
  }
  return tn_binary(TIN_OP_OR, with_word(TIN_OP_SHL, tn_cast(high, TIN_UINT64), 32), tn_cast(low, TIN_UINT64));
}

static tn_node *wide_op(tin_op op, tn_node *const *src, int n_src) {
  tn_node *x = src[0];
  if (op == TIN_OP_THREEFRY) return threefry(x, src[1]);
  if (op == TIN_OP_RELU) return with_word(tn_scalar_combine(TIN_OP_MAX, x->dtype), x, 0);
  if (op == TIN_OP_SIGMOID) {
    tn_node *denominator = with_word(TIN_OP_ADD, tn_unary(TIN_OP_EXP, tn_unary(TIN_OP_NEG, x)), 1);
    return tn_binary(TIN_OP_DIV, tn_const_int(x->dtype, 1), denominator);
  }
  if (n_src == 1) return tn_unary(op, x);
  return tn_binary(tn_scalar_combine(op, x->dtype), x, src[1]);
}

/* Narrow floats are computed in float32 and rounded after each op, as they would be if each op ran alone. */
tn_node *tn_scalar_op(tin_op op, tin_dtype dtype, tn_node *const *src, int n_src) {
  if (op == TIN_OP_CAST) return tn_scalar_cast(src[0], dtype);
  if (op == TIN_OP_BITCAST) return tn_bitcast(src[0], dtype);
  if (op == TIN_OP_WHERE) return tn_where(src[0], src[1], src[2]);
  tn_node *wide[2] = {0};
  for (int i = 0; i < n_src; i++) {
    wide[i] = src[i] && tn_is_narrow_float(src[i]->dtype) ? tn_cast(src[i], TIN_FLOAT32) : src[i];
    if (!wide[i]) return NULL;
  }
  return tn_cast(wide_op(op, wide, n_src), dtype);
}

tn_node *tn_load(tin_dtype dtype, int64_t buffer, tn_node *address, tn_node *predicate) {
  if (tn_is_const(predicate, 0)) return tn_const_int(dtype, 0);
  tn_node *src[] = {address, predicate};
  int n_src = tn_is_const(predicate, 1) ? 1 : 2;
  return tn_node_make(&(tn_node_spec){TIN_OP_LOAD, dtype, .n_src = n_src, .src = src, .n_args = 1, .args = &buffer});
}

tn_node *tn_masked(tn_node *x, tn_node *predicate) {
  if (!x || !predicate) return NULL;
  if (tn_is_const(predicate, 1)) return x;
  if (tn_is_const(predicate, 0)) return tn_const_int(x->dtype, 0);
  if (x->dtype == TIN_BOOL && x->op == TIN_OP_CONST) return tn_both(x, predicate);
  if (x->op == TIN_OP_LOAD)
    return tn_load(x->dtype, x->args[0], x->src[0], x->n_src > 1 ? tn_both(x->src[1], predicate) : predicate);
  if (x->op == TIN_OP_CAST && x->src[0]->op == TIN_OP_LOAD) return tn_cast(tn_masked(x->src[0], predicate), x->dtype);
  return tn_where(predicate, x, tn_const_int(x->dtype, 0));
}
