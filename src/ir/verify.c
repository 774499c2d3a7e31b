/* Checks a tensor graph against the table in node.h. Each check gives what is wrong with a node, or NULL. */
#include "ir/inspect.h"
#include "ir/internal.h"

static bool same_shape(const tn_node *a, const tn_node *b) {
  return a->rank == b->rank && memcmp(a->shape, b->shape, (size_t)a->rank * sizeof(tin_dim)) == 0;
}

static bool agree_off_axis(const tn_node *a, const tn_node *b, int64_t axis) {
  for (int i = 0; i < a->rank && a->rank == b->rank; i++)
    if (i != axis && a->shape[i] != b->shape[i]) return false;
  return a->rank == b->rank;
}

static bool is_axis(const tn_node *x, int64_t axis) { return axis >= 0 && axis < x->rank; }

static bool is_mask(const tn_node *x, int64_t mask) { return mask >= 0 && mask >> x->rank == 0; }

static bool is_combine(int64_t op) {
  return op == TIN_OP_ADD || op == TIN_OP_MUL || op == TIN_OP_MAX || op == TIN_OP_MIN || op == TIN_OP_AND ||
         op == TIN_OP_OR;
}

static const char *unless(bool holds, const char *problem) { return holds ? NULL : problem; }

static const char *check_elementwise(const tn_node *node) {
  if (node->n_src != tn_arity(node->op)) return "it has the wrong number of operands";
  const tn_node *last = node->src[node->n_src - 1];
  for (int i = 0; i < node->n_src; i++) {
    const tn_node *operand = node->src[i];
    tin_dtype expected = node->op == TIN_OP_WHERE && i == 0 ? TIN_BOOL : last->dtype;
    if (operand->dtype != expected) return "its operands' dtypes do not fit together";
    if (operand->rank > 0 && !same_shape(operand, node)) return "its operands' shapes differ";
  }
  if (node->op == TIN_OP_COMPLEX) return unless(last->dtype == tn_part_dtype(node->dtype), "its parts do not fit it");
  if (node->op == TIN_OP_REAL || node->op == TIN_OP_IMAG) return unless(tn_is_complex(last->dtype), "it has no parts");
  if (!tn_op_takes(node->op, last->dtype)) return "the op is not defined for this dtype";
  if (node->op == TIN_OP_CAST) return NULL;
  if (node->op == TIN_OP_BITCAST) return unless(tn_size_of(node->dtype) == tn_size_of(last->dtype), "it changes size");
  return unless(node->dtype == (tn_is_comparison(node->op) ? TIN_BOOL : last->dtype), "it has the wrong dtype");
}

static const char *check_expand(const tn_node *node, const tn_node *x) {
  if (node->rank < x->rank) return "it drops axes";
  for (int i = 0; i < x->rank; i++)
    if (x->shape[i] != 1 && x->shape[i] != node->shape[i + node->rank - x->rank])
      return "it widens an axis that is not 1";
  return NULL;
}

static const char *check_permute(const tn_node *node) {
  uint32_t seen = 0;
  for (int i = 0; i < node->n_args; i++)
    if (is_axis(node, node->args[i])) seen |= 1u << node->args[i];
  return unless(node->n_args == node->rank && seen + 1 == 1u << node->rank, "its args are no permutation");
}

/* Symbolic limits pass unless they are wrong for every value. */
static const char *check_limits(const tn_node *node, const tn_node *x) {
  if (node->n_args != 2 * x->rank) return "it needs two args for each axis";
  const int64_t *pair = node->args;
  for (int i = 0; i < x->rank; i++, pair += 2) {
    if (tn_dim_hi(pair[0]) < 0 || tn_dim_hi(pair[1]) < 0) return "it has a negative arg";
    if (node->op == TIN_OP_SHRINK && tn_dim_lo(tn_dim_add(pair[0], pair[1])) > tn_dim_hi(x->shape[i]))
      return "it reaches past the end of an axis";
  }
  return NULL;
}

static const char *check_windows(const tn_node *node, const tn_node *whole) {
  if (node->n_args != 4 || !is_axis(whole, node->args[0])) return "it has no such axis";
  return unless(tn_dim_lo(node->args[2]) > 0 && tn_dim_lo(node->args[3]) > 0, "its step or dilation is not positive");
}

static const char *check_one_operand(const tn_node *node) {
  if (node->n_src != 1) return "it needs one operand";
  const tn_node *x = node->src[0];
  const int64_t *args = node->args;
  if (node->dtype != (node->op == TIN_OP_ARGSORT ? TIN_INT32 : x->dtype)) return "it has the wrong dtype";
  switch (node->op) {
  case TIN_OP_RESHAPE:
    return unless(tn_dim_product(node->shape, node->rank) == tn_dim_product(x->shape, x->rank),
                  "it changes the count of elements");
  case TIN_OP_EXPAND: return check_expand(node, x);
  case TIN_OP_PERMUTE: return check_permute(node);
  case TIN_OP_FLIP: return unless(node->n_args == 1 && is_mask(x, args[0]), "it has no such axis");
  case TIN_OP_SHRINK:
  case TIN_OP_PAD: return check_limits(node, x);
  case TIN_OP_WINDOW: return check_windows(node, x);
  case TIN_OP_FOLD: return check_windows(node, node);
  case TIN_OP_STRIDED: return unless(x->rank == 1 && node->n_args % 2 == 1, "it needs a flat operand and an offset");
  case TIN_OP_REDUCE:
    return unless(node->n_args == 2 && is_combine(args[0]) && is_mask(x, args[1]), "its args are wrong");
  case TIN_OP_SCAN:
    return unless(node->n_args == 2 && is_axis(x, args[0]) && is_combine(args[1]), "its args are wrong");
  case TIN_OP_ARGSORT: return unless(node->n_args == 2 && is_axis(x, args[0]), "it has no such axis");
  case TIN_OP_COPY: return unless(node->placement, "it has no destination");
  default: return NULL;
  }
}

static const char *check_indexing(const tn_node *node) {
  bool scatter = node->op == TIN_OP_SCATTER;
  if (node->n_src != 2 + scatter || node->n_args < 1 + scatter || node->n_args > 2)
    return "it has the wrong number of operands or args";
  const tn_node *x = node->src[0], *index = node->src[1];
  if (!is_axis(x, node->args[0])) return "it has no such axis";
  if (!tin_dtype_is_int(index->dtype)) return "its index is no integer";
  if (!agree_off_axis(x, index, node->args[0])) return "its shapes differ off its axis";
  if (!scatter) return NULL;
  const tn_node *values = node->src[2];
  if (values->dtype != x->dtype || (values->rank > 0 && !same_shape(values, index))) return "its values do not fit";
  return unless(node->args[1] == TIN_OP_NONE || is_combine(node->args[1]), "it has no such combine op");
}

static const char *check_store(const tn_node *node) {
  if (node->n_src != 2) return "it needs a view and a value";
  const tn_node *view = node->src[0], *value = node->src[1];
  return unless(view->dtype == value->dtype && (value->rank == 0 || same_shape(view, value)), "its value does not fit");
}

static const char *check_after(const tn_node *node) {
  if (node->n_src != 2 || tn_is_movement(node->src[0]->op)) return "it needs a base and a write";
  tn_node *write = node->src[1];
  if (write->op == TIN_OP_STORE) return unless(tn_base(write->src[0]) == node->src[0], "its store is to another base");
  if (write->op != TIN_OP_CALL || node->n_args != 1) return "its write is no STORE, nor an argument of a CALL";
  int64_t argument = node->args[0];
  if (argument < 0 || argument >= write->n_src - 1) return "its call has no such argument";
  return unless(tn_base(write->src[1 + argument]) == node->src[0], "its call's argument is another base");
}

static const char *check_op(const tn_node *node) {
  if (tn_is_elementwise(node->op)) return check_elementwise(node);
  switch (node->op) {
  case TIN_OP_CONST:
  case TIN_OP_IOTA: return unless(node->n_src == 0 && node->n_args == 1, "it needs one arg and no operand");
  case TIN_OP_BUFFER: return unless(node->n_src == 0 && node->placement && node->payload, "it names no memory");
  case TIN_OP_PARAM:
  case TIN_OP_EMPTY:
  case TIN_OP_VARIABLE:
  case TIN_OP_SCALAR: return unless(node->n_src == 0, "a leaf has no operands");
  case TIN_OP_GATHER:
  case TIN_OP_SCATTER: return check_indexing(node);
  case TIN_OP_CHECK:
    return unless(node->n_src == 2 && (node->n_args == 0 || node->src[1]->dtype == TIN_INT64), "it needs evidence");
  case TIN_OP_STORE: return check_store(node);
  case TIN_OP_AFTER: return check_after(node);
  case TIN_OP_CALL: return unless(node->n_src > 0 && node->payload, "it needs a body and a payload");
  case TIN_OP_SINK: return NULL;
  case TIN_OP_NONE:
  case TIN_OP_AXIS:
  case TIN_OP_LOAD:
  case TIN_OP_END: return "it belongs in a kernel body";
  default: return check_one_operand(node);
  }
}

static const char *check_node(const tn_node *node) {
  if (node->dtype == TIN_AUTO) return "it has no dtype";
  const tn_placement *placement = node->placement;
  if (node->dtype != TIN_VOID && placement && placement->axis >= 0) {
    if (placement->axis >= node->rank) return "it is split along an axis that it lacks";
    tin_dim size = node->shape[placement->axis];
    if (tn_dim_is_symbolic(size) || size % tn_n_parts(placement) != 0)
      return "it does not split evenly across its devices";
  }
  return check_op(node);
}

tin_status tn_verify(const char *stage, tn_node *const *roots, int n_roots) {
  tn_nodes order = {0};
  tin_status status = tn_toposort(roots, n_roots, false, &order) ? TIN_OK : tn_failure(stage);
  for (int i = 0; status == TIN_OK && i < order.count; i++) {
    const tn_node *node = order.at[i];
    const char *problem = check_node(node);
    if (problem)
      status =
          tin_fail(TIN_ERR_STATE, "internal error after %s: %s %s %s is malformed: %s", stage, tin_op_name(node->op),
                   tin_dtype_name(node->dtype), tn_shape_text(node->shape, node->rank).text, problem);
  }
  tn_free(order.at);
  return status;
}
