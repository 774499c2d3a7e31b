/* QR and the Newton-Schulz iteration, as a fixed number of whole-matrix steps. They read no values while they are
 * built, so they are lazy, batched and differentiable like any op; their graphs grow with the size of the matrix. */
#include "ops/linalg/linalg.h"

/* Householder's method: for each column, a reflection zeroes what lies below the diagonal. */
void tn_reflect_to_triangle(tin_tensor *x, tin_tensor **q, tin_tensor **r) {
  *q = *r = x;
  if (!x) return;
  int64_t rows = tin_size(x, -2), columns = tin_size(x, -1);
  tin_tensor *row = tn_positions(rows, 1), *q_transposed = tn_identities(x, rows), *step = NULL;
  for (int64_t i = 0; i < TN_MIN(rows - 1, columns) && *r; i++) {
    step = tn_next_step(step, x);
    tin_tensor *column = tin_where(tin_ge(row, step), tn_line_at(*r, tin_rank(x) - 1, step), tin_int(0));
    column = tin_div(column, tn_matrix_scale(column));
    tin_tensor *length = tn_norm_root(tn_sum_along(tin_square(column), -2)),
               *pivot = tn_line_at(column, tin_rank(x) - 2, step);
    tin_tensor *normal = tin_where(tin_eq(row, step), tin_add(pivot, tin_mul(tn_side_of(pivot), length)), column);
    tin_tensor *half_square = tin_mul(length, tin_add(length, tin_mul(tn_side_of(pivot), pivot))); /* of the normal */
    normal = tin_contiguous(normal);
    tin_tensor *scaled = tin_contiguous(tin_div(normal, tn_avoiding(tin_eq(length, tin_int(0)), half_square, 1)));
    *r = tin_contiguous(tin_sub(*r, tin_mul(scaled, tn_sum_along(tin_mul(normal, *r), -2))));
    q_transposed =
        tin_contiguous(tin_sub(q_transposed, tin_mul(scaled, tn_sum_along(tin_mul(normal, q_transposed), -2))));
  }
  *q = tn_fresh(tn_transposed(q_transposed));
  *r = tin_triu(*r, 0);
}

tin_status tin_qr(tin_tensor *x, tin_tensor **q, tin_tensor **r) {
  TN_TRY(TN_CLEAR_RESULTS("qr", q, r));
  tin_scope scope = tin_scope_begin();
  tin_dtype dtype = tn_factor_dtype(x);
  tn_reflect_to_triangle(tn_check_matrices("qr", x) ? tin_cast(x, tn_wide_dtype(dtype)) : NULL, q, r);
  *q = tin_cast(*q, dtype);
  *r = tin_cast(*r, dtype);
  return TN_RETURN_ALL(scope, q, r);
}

tin_tensor *tin_newton_schulz(tin_tensor *x, int steps, const double *coefficients, int n_coefficients, double eps) {
  if (!tn_check_matrices("newton_schulz", x) || !tn_check_list("newton_schulz", coefficients, n_coefficients))
    return NULL;
  if (n_coefficients < 1) return tn_fail(TIN_ERR_VALUE, "newton_schulz: there are no coefficients");
  tin_scope scope = tin_scope_begin();
  tin_tensor *wide = tn_widen(x);
  tin_tensor *norm = tn_norm_root(tin_sum(tin_square(wide), TIN_INTS(-2, -1), TIN_KEEP_DIMS));
  tin_tensor *current = tin_cast(tin_div(wide, tn_plus(norm, eps)), tn_factor_dtype(x));

  bool tall = tin_size(x, -2) > tin_size(x, -1); /* then the transpose has the smaller Gram matrix */
  if (tall) current = tn_transposed(current);
  for (int step = 0; step < steps; step++) {
    tin_tensor *gram = tn_matmul(current, tn_transposed(current)), *power = gram, *polynomial = NULL;
    for (int i = 1; i < n_coefficients; i++) {
      if (i > 1) power = tn_matmul(power, gram);
      polynomial = i > 1 ? tin_add(polynomial, tn_times(power, coefficients[i])) : tn_times(power, coefficients[i]);
    }
    tin_tensor *linear = tn_times(current, coefficients[0]);
    current = n_coefficients > 1 ? tin_add(linear, tn_matmul(polynomial, current)) : linear;
  }
  return tin_scope_return(scope, tall ? tn_transposed(current) : current);
}
