/* The helpers of linalg.h. */
#include "ops/linalg/linalg.h"

enum { MIN_INNER_BATCH = 16 };

bool tn_check_matrices(const char *op, tin_tensor *x) {
  if (tn_is_complex(tin_dtype_of(x))) return tn_refuse_complex(op, tin_dtype_of(x));
  return tn_check_rank(op, x, 2) && tn_check_concrete(op, x, tn_last_axes(x, 2));
}

tin_tensor *tn_square_matrices(const char *op, tin_tensor *x) {
  if (!tn_check_matrices(op, x)) return NULL;
  if (tin_size(x, -1) != tin_size(x, -2))
    return tn_fail(TIN_ERR_VALUE, "%s: the matrices of shape %s are not square", op, tn_shape_of(x).text);
  return tin_cast(x, tn_wide_dtype(tn_factor_dtype(x)));
}

tin_tensor *tn_identities(tin_tensor *x, int64_t size) {
  tn_dims shape = {0};
  tn_dims_of_axes(&shape, x, 0, tin_rank(x) - 2);
  tn_dims_repeat(&shape, size, 2);
  return tin_expand(tin_eye(size, size, tin_dtype_of(x)), TN_DIMS(shape));
}

tin_tensor *tn_matrix_scale(tin_tensor *x) {
  tin_tensor *largest = tin_max(tin_abs(tin_detach(x)), TIN_INTS(-2, -1), TIN_KEEP_DIMS);
  return tin_exp2(tin_floor(tin_log2(tin_where(tin_gt(largest, tin_int(0)), largest, tin_int(1)))));
}

tin_tensor *tn_from_lower_triangle(tin_tensor *x) {
  tin_dim n = tin_size(x, -1);
  return tin_where(tin_ge(tn_positions(n, 1), tn_positions(n, 0)), x, tn_transposed(x));
}

tin_tensor *tn_to_stack(tin_tensor *x) {
  if (!x) return NULL;
  tin_dim batch = tn_dims_product(tin_shape(x), tin_rank(x) - 2);
  x = tin_reshape(x, TIN_DIMS(batch, tin_size(x, -2), tin_size(x, -1), 1));
  return tin_contiguous(tin_dim_hi(batch) < MIN_INNER_BATCH ? x : tin_transpose(x, 0, 3));
}

tin_tensor *tn_from_stack(tin_tensor *stack, const tin_tensor *like) {
  tn_dims shape = {0};
  tn_dims_of_axes(&shape, like, 0, tin_rank(like) - 2);
  tn_dims_of_axes(&shape, stack, TN_ROWS, TN_COLUMNS + 1);
  return tin_reshape(tin_permute(stack, TIN_INTS(0, 3, 1, 2)), TN_DIMS(shape));
}

tin_tensor *tn_line_at(tin_tensor *stack, int axis, tin_tensor *position) {
  tn_dims shape = tn_dims_of(stack);
  shape.at[axis] = 1;
  return tn_gather(stack, axis, tin_expand(position, TN_DIMS(shape)));
}

tin_tensor *tn_next_step(tin_tensor *step, const tin_tensor *stack) {
  if (step) return tin_contiguous(tin_add(step, tin_int(1)));
  tin_tensor *zero = tin_cast(tin_int(0), TIN_INT32);
  return tin_contiguous(tin_device_of(stack) ? tin_clone(zero, tin_device_of(stack)) : zero);
}

bool tn_align_system(const char *op, tin_tensor **a, tin_tensor **b) {
  tin_dtype dtype = tn_wide_dtype(tn_strong_dtype(tn_promoted_dtype(*a, *b)));
  if (!tn_square_matrices(op, *a) || !tn_check_rank(op, *b, 1)) return false;
  tin_tensor *columns = tin_rank(*b) == 1 ? tin_unsqueeze(*b, -1) : *b;
  if (!tn_check_matrices(op, columns)) return false;
  if (tin_size(columns, -2) != tin_size(*a, -1))
    return tn_fail(TIN_ERR_VALUE, "%s: matrices of shape %s do not fit right-hand sides of shape %s", op,
                   tn_shape_of(*a).text, tn_shape_of(*b).text);
  tn_dims shape;
  tin_tensor *no_columns[] = {tin_narrow(*a, -1, 0, 0), tin_narrow(columns, -1, 0, 0)};
  if (!tn_broadcast_shape(op, no_columns, 2, shape.at, &shape.count)) return false;
  shape.at[shape.count - 1] = -1;
  *a = tin_expand(tin_cast(*a, dtype), TN_DIMS(shape));
  *b = tin_expand(tin_cast(columns, dtype), TN_DIMS(shape));
  return *a && *b;
}

tin_tensor *tn_return_solution(tin_scope scope, tin_tensor *x, const tin_tensor *a, const tin_tensor *b) {
  return tn_return_float(scope, tin_rank(b) == 1 ? tin_squeeze(x, -1) : x, tn_strong_dtype(tn_promoted_dtype(a, b)));
}

tin_tensor *tn_partners(int64_t n, tin_tensor *round) {
  tin_tensor *own = tn_positions(n, 1);
  tin_tensor *opposite = tin_mod(tin_sub(tin_add(round, round), own), tin_int(tn_n_rounds(n)));
  if (n % 2) return opposite;
  opposite = tin_where(tin_eq(own, round), tin_int(n - 1), opposite);
  return tin_where(tin_eq(own, tin_int(n - 1)), round, opposite);
}
