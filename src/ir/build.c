/* Shorthands for making nodes. They send INDEX arithmetic to the constructors that keep it canonical. */
#include "ir/internal.h"

static tn_node *placed_const(tin_dtype dtype, tin_scalar value, const tn_placement *placement) {
  return tn_node_make(
      &(tn_node_spec){.op = TIN_OP_CONST, .dtype = dtype, .n_args = 1, .args = &value.i, .placement = placement});
}

tn_node *tn_const(tin_dtype dtype, tin_scalar value) {
  if (tn_is_complex(dtype)) return tn_const_float(dtype, value.f);
  /* Rounding would quieten a signalling NaN, whose bits a BITCAST can see. */
  bool is_nan = tn_is_float(dtype) && isnan(value.f);
  return placed_const(dtype, is_nan ? value : tn_evaluate_cast(dtype, dtype, value), NULL);
}

tn_node *tn_const_int(tin_dtype dtype, int64_t value) {
  if (tn_is_complex(dtype)) return tn_const_float(dtype, (double)value);
  return placed_const(dtype, tn_evaluate_cast(dtype, TIN_INT64, (tin_scalar){.i = value}), NULL);
}

tn_node *tn_const_float(tin_dtype dtype, double value) {
  if (tn_is_complex(dtype)) return tn_cast(tn_const_float(tn_part_dtype(dtype), value), dtype);
  return placed_const(dtype, tn_evaluate_cast(dtype, TIN_FLOAT64, (tin_scalar){.f = value}), NULL);
}

static bool is_index_scalar(const tn_node *node) { return node->dtype == TIN_INDEX && node->rank == 0; }

/* A comparison whose bounds have decided it is a constant. */
static tn_node *decided(tn_node *condition) {
  return condition && condition->lo == condition->hi ? tn_const_int(TIN_BOOL, condition->lo) : condition;
}

static tn_node *index_binary(tin_op op, tn_node *a, tn_node *b) {
  switch (op) {
  case TIN_OP_ADD: return tn_add(a, b);
  case TIN_OP_SUB: return tn_sub(a, b);
  case TIN_OP_MUL: return tn_mul(a, b);
  case TIN_OP_FLOORDIV: return tn_floordiv(a, b);
  case TIN_OP_MOD: return tn_mod(a, b);
  case TIN_OP_MAX: return tn_max(a, b);
  case TIN_OP_MIN: return tn_min(a, b);
  case TIN_OP_LT: return tn_less(a, b);
  case TIN_OP_LE: return tn_less(a, tn_add_int(b, 1));
  case TIN_OP_EQ:
  case TIN_OP_NE: return decided(tn_raw_binary(op, a, b));
  default: return tn_raw_binary(op, a, b);
  }
}

tn_node *tn_unary(tin_op op, tn_node *x) {
  if (x && op == TIN_OP_NEG && is_index_scalar(x)) return tn_mul_int(x, -1);
  return tn_apply(op, x, TIN_NO_INTS);
}

tn_node *tn_binary(tin_op op, tn_node *a, tn_node *b) {
  if (a && b && is_index_scalar(a) && is_index_scalar(b)) return index_binary(op, a, b);
  return tn_raw_binary(op, a, b);
}

tn_node *tn_where(tn_node *condition, tn_node *yes, tn_node *no) {
  if (!condition || !yes || !no) return NULL;
  if (condition->rank == 0 && is_index_scalar(yes) && is_index_scalar(no)) {
    if (yes == no || tn_is_const(condition, true)) return yes;
    if (tn_is_const(condition, false)) return no;
  }
  return tn_node_make(&(tn_node_spec){.op = TIN_OP_WHERE, .n_src = 3, .src = (tn_node *[]){condition, yes, no}});
}

/* No CONST or CAST is complex. */
static tn_node *complex_cast(tn_node *x, tin_dtype dtype) {
  tin_dtype part = tn_part_dtype(dtype);
  if (!tn_is_complex(x->dtype)) return tn_binary(TIN_OP_COMPLEX, tn_cast(x, part), tn_const_float(part, 0));
  tn_node *real = tn_cast(tn_unary(TIN_OP_REAL, x), part), *imag = tn_cast(tn_unary(TIN_OP_IMAG, x), part);
  return dtype == TIN_BOOL ? tn_binary(TIN_OP_OR, real, imag)
         : dtype == part   ? real
                           : tn_binary(TIN_OP_COMPLEX, real, imag);
}

tn_node *tn_cast(tn_node *x, tin_dtype dtype) {
  if (!x || x->dtype == dtype) return x;
  if (tn_is_complex(x->dtype) || tn_is_complex(dtype)) return complex_cast(x, dtype);
  if (x->op == TIN_OP_CONST)
    return placed_const(dtype, tn_evaluate_cast(dtype, x->dtype, tn_const_value(x)), x->placement);
  return tn_node_make(&(tn_node_spec){.op = TIN_OP_CAST, .dtype = dtype, .n_src = 1, .src = &x});
}

tn_node *tn_bitcast(tn_node *x, tin_dtype dtype) {
  if (!x || x->dtype == dtype) return x;
  return tn_node_make(&(tn_node_spec){.op = TIN_OP_BITCAST, .dtype = dtype, .n_src = 1, .src = &x});
}

tn_node *tn_apply(tin_op op, tn_node *x, const int64_t *args, int n_args) {
  return tn_node_make(&(tn_node_spec){.op = op, .n_src = 1, .src = &x, .n_args = n_args, .args = args});
}

static bool is_scalar_condition(const tn_node *node) { return node->dtype == TIN_BOOL && node->rank == 0; }

/* The canonical form of a scalar op on INDEX values or conditions. Gives false for any other node. */
static bool rebuild_canonical(const tn_node *node, tn_node *const *src, tn_node **result) {
  if (!tn_is_elementwise(node->op) || node->rank != 0) return false;
  if (node->op == TIN_OP_CAST && node->dtype == TIN_INDEX)
    *result = tn_cast(src[0], TIN_INDEX);
  else if (node->op == TIN_OP_NEG && node->dtype == TIN_INDEX)
    *result = tn_unary(node->op, src[0]);
  else if (node->op == TIN_OP_WHERE && node->dtype == TIN_INDEX)
    *result = tn_where(src[0], src[1], src[2]);
  else if (node->n_src == 2 && src[0]->dtype == TIN_INDEX)
    *result = tn_binary(node->op, src[0], src[1]);
  else if (node->op == TIN_OP_AND && is_scalar_condition(src[0]) && is_scalar_condition(src[1]))
    *result = tn_both(src[0], src[1]);
  else
    return false;
  return true;
}

/* Leaves out the dtype and placement where they only followed from the operands, so that they follow again. */
static bool given_spec(const tn_node *node, tn_node_spec *spec) {
  *spec = tn_spec_of(node);
  if (tn_infer_dtype(spec) == node->dtype) spec->dtype = TIN_AUTO;
  if (node->op == TIN_OP_COPY || !node->placement) return true;
  const tn_placement *inferred;
  if (!tn_infer_placement(spec, &inferred)) return false;
  if (inferred == node->placement) spec->placement = NULL;
  return true;
}

tn_node *tn_with_edges(tn_node *node, tn_node *const *edges) {
  if (!node) return NULL;
  bool changed = false;
  for (int i = 0; i < node->n_edges; i++) {
    if (!edges[i]) return NULL;
    changed |= edges[i] != node->src[i];
  }
  tn_node *canonical = node;
  if (!changed || rebuild_canonical(node, edges, &canonical)) return canonical;

  tn_node_spec spec;
  if (!given_spec(node, &spec)) return NULL;
  spec.src = edges;
  int64_t args[2 * TIN_MAX_RANK + 1];
  if (node->n_edges > node->n_src) {
    for (int i = 0, edge = node->n_src; i < node->n_args; i++)
      args[i] = tn_arg_is_symbolic(node->op, node->args, i) ? tn_dim(edges[edge++]) : node->args[i];
    spec.args = args;
  }
  if (!node->origin) return tn_node_make(&spec);
  const char *origin = tn_use_origin(node->origin);
  tn_node *rebuilt = tn_node_make(&spec);
  tn_use_origin(origin);
  return rebuilt;
}

tn_node *tn_base(tn_node *node) {
  while (node && tn_is_movement(node->op)) node = node->src[0];
  return node;
}
