/* The shape and dtype of a node, from its operands and args. */
#include "ir/internal.h"

/* Keeps every count of bytes, and every stride, far from overflow. */
#define MAX_ELEMENTS ((int64_t)1 << 58)

static bool borrow(tn_shape *shape, const tn_node *operand) {
  shape->rank = operand->rank;
  shape->borrowed = operand->shape;
  return true;
}

static bool set_rank(tn_shape *shape, int rank) {
  shape->rank = rank;
  if (rank >= 0 && rank <= TIN_MAX_RANK) return true;
  tin_fail(TIN_ERR_VALUE, "a tensor can have at most %d axes, not %d", TIN_MAX_RANK, rank);
  return false;
}

/* Takes every `step`-th number of `dims`. */
static bool copy_dims(tn_shape *shape, const tin_dim *dims, int rank, int step) {
  if (!set_rank(shape, rank)) return false;
  for (int i = 0; i < rank; i++, dims += step) shape->dims[i] = *dims;
  return true;
}

static bool check_sizes(const tn_shape *shape) {
  int64_t elements = 1;
  for (int i = 0; i < shape->rank; i++) {
    tin_dim dim = shape->dims[i];
    if (tn_dim_is_symbolic(dim) && !tn_index(dim)) return false;
    int64_t size = tn_dim_is_symbolic(dim) ? tn_dim_hi(dim) : dim;
    if (size >= 0 && !__builtin_mul_overflow(elements, TN_MAX(size, 1), &elements) && elements <= MAX_ELEMENTS)
      continue;
    tin_fail(TIN_ERR_VALUE, "shape %s %s", tn_shape_text(shape->dims, shape->rank).text,
             size < 0 ? "has a negative size" : "is too large: its count of elements overflows");
    return false;
  }
  return true;
}

static tin_dim count_windows(tin_dim length, tin_dim size, tin_dim step, tin_dim dilation) {
  tin_dim span = tn_dim_add(tn_dim_mul(tn_dim_sub(size, 1), dilation), 1);
  return tn_dim_add(tn_dim_floordiv(tn_dim_sub(length, span), step), 1);
}

/* The ops whose shape is that of their first operand, with changes. */
static bool derive_from_operand(const tn_node_spec *spec, tn_shape *shape) {
  const tn_node *x = spec->src[0];
  const int64_t *args = spec->args;
  tin_dim *dims = shape->dims;
  copy_dims(shape, x->shape, x->rank, 1);
  switch (spec->op) {
  case TIN_OP_PERMUTE:
    for (int i = 0; i < x->rank; i++) dims[i] = x->shape[args[i]];
    return true;
  case TIN_OP_PAD:
    for (int i = 0; i < x->rank; i++, args += 2) dims[i] = tn_dim_add(tn_dim_add(dims[i], args[0]), args[1]);
    return true;
  case TIN_OP_WINDOW:
    if (!set_rank(shape, x->rank + 1)) return false;
    dims[args[0]] = count_windows(dims[args[0]], args[1], args[2], args[3]);
    dims[x->rank] = args[1];
    return true;
  case TIN_OP_FOLD: dims[args[0]] = args[1]; return set_rank(shape, x->rank - 1);
  default: /* REDUCE */
    for (int i = 0; i < x->rank; i++)
      if (args[1] >> i & 1) dims[i] = 1;
    return true;
  }
}

bool tn_infer_shape(const tn_node_spec *spec, tn_shape *shape) {
  shape->rank = 0;
  shape->borrowed = NULL;
  if (tn_is_elementwise(spec->op)) {
    for (int i = 0; i < spec->n_src; i++)
      if (spec->src[i]->rank > 0) return borrow(shape, spec->src[i]);
    return true;
  }
  switch (spec->op) {
  case TIN_OP_BUFFER:
  case TIN_OP_IOTA:
  case TIN_OP_RESHAPE:
  case TIN_OP_EXPAND: return copy_dims(shape, spec->args, spec->n_args, 1) && check_sizes(shape);
  case TIN_OP_PARAM:
  case TIN_OP_EMPTY: return copy_dims(shape, spec->args + 1, spec->n_args - 1, 1) && check_sizes(shape);
  case TIN_OP_SHRINK:
  case TIN_OP_STRIDED:
    return spec->n_args < 2 || (copy_dims(shape, spec->args + 1, spec->n_args / 2, 2) && check_sizes(shape));
  case TIN_OP_PERMUTE:
  case TIN_OP_PAD:
  case TIN_OP_WINDOW:
  case TIN_OP_FOLD:
  case TIN_OP_REDUCE: return derive_from_operand(spec, shape) && check_sizes(shape);
  case TIN_OP_GATHER: return borrow(shape, spec->src[1]);
  case TIN_OP_FLIP:
  case TIN_OP_SCATTER:
  case TIN_OP_SCAN:
  case TIN_OP_ARGSORT:
  case TIN_OP_CONTIGUOUS:
  case TIN_OP_CONTIGUOUS_BACKWARD:
  case TIN_OP_DETACH:
  case TIN_OP_CHECK:
  case TIN_OP_COPY:
  case TIN_OP_AFTER: return borrow(shape, spec->src[0]);
  default: return true;
  }
}

tin_dtype tn_infer_dtype(const tn_node_spec *spec) {
  if (tn_is_comparison(spec->op)) return TIN_BOOL;
  switch (spec->op) {
  case TIN_OP_VARIABLE:
  case TIN_OP_AXIS: return TIN_INDEX;
  case TIN_OP_CAST:
  case TIN_OP_BITCAST:
  case TIN_OP_LOAD: return TIN_AUTO;
  case TIN_OP_WHERE: return spec->src[1]->dtype;
  case TIN_OP_COMPLEX: return spec->src[0]->dtype == TIN_FLOAT64 ? TIN_COMPLEX128 : TIN_COMPLEX64;
  case TIN_OP_REAL:
  case TIN_OP_IMAG: return tn_part_dtype(spec->src[0]->dtype);
  case TIN_OP_ARGSORT: return TIN_INT32;
  case TIN_OP_STORE:
  case TIN_OP_CALL:
  case TIN_OP_END:
  case TIN_OP_SINK: return TIN_VOID;
  default: return spec->n_src > 0 ? spec->src[0]->dtype : TIN_AUTO;
  }
}

int64_t tn_max_elements(const tn_node *node) {
  int64_t elements = 1;
  for (int i = 0; node && i < node->rank; i++) elements *= tn_dim_hi(node->shape[i]);
  return node ? elements : 0;
}

int64_t tn_elements_in_use(const tn_node *node) {
  int64_t elements = 1;
  for (int i = 0; i < node->rank; i++) {
    int64_t size = tn_dim_hi(node->shape[i]);
    if (tn_dim_is_symbolic(node->shape[i])) {
      bool was_muted = tn_mute_errors(true);
      tn_index_evaluate(tn_dim_node(node->shape[i]), NULL, &size);
      tn_mute_errors(was_muted);
    }
    elements *= TN_MAX(size, 0);
  }
  return elements;
}

tn_node *tn_size_in_bytes(const tn_node *node, tin_dtype dtype) {
  int n_parts = node->placement && node->placement->axis >= 0 ? tn_n_parts(node->placement) : 1;
  tin_dim elements = tn_dim_floordiv(tn_dim_product(node->shape, node->rank), n_parts);
  return tn_mul_int(tn_index(elements), tin_dtype_size(dtype));
}

bool tn_has_symbolic_size(const tn_node *node) {
  for (int i = 0; i < node->rank; i++)
    if (tn_dim_is_symbolic(node->shape[i])) return true;
  return false;
}

int tn_index_copies(const tn_node *node) {
  if (node->op != TIN_OP_RESHAPE) return node->op == TIN_OP_FOLD ? 2 : 1;
  const tn_node *from = node->src[0];
  double have = 1, want = 1;
  int copies = 1;
  for (int i = 0, j = 0; i < from->rank; i++) {
    have *= (double)tn_dim_hi(from->shape[i]);
    while (want < have && j < node->rank) want *= (double)tn_dim_hi(node->shape[j++]);
    copies += have != want && from->shape[i] != 1;
  }
  return copies;
}
