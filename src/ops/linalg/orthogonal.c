/* QR and SVD, as a fixed number of whole-matrix steps. They read no values while they are built, so they
 * are lazy, batched and differentiable like any op; their graphs grow with the size of the matrix. */
#include "ops/linalg/linalg.h"

static tin_tensor *sum_along(tin_tensor *x, int axis) { return tin_sum(x, TIN_INTS(axis), TIN_KEEP_DIMS); }

/* Householder's method: for each column, a reflection zeroes what lies below the diagonal. */
static void reflect_to_triangle(tin_tensor *x, tin_tensor **q, tin_tensor **r) {
  *q = *r = x;
  if (!x) return;
  int64_t rows = tin_size(x, -2), columns = tin_size(x, -1);
  tin_tensor *row = tn_positions(rows, 1), *q_transposed = tn_identities(x, rows), *step = NULL;
  for (int64_t i = 0; i < TN_MIN(rows - 1, columns) && *r; i++) {
    step = tn_next_step(step, x);
    tin_tensor *column = tin_where(tin_ge(row, step), tn_line_at(*r, tin_rank(x) - 1, step), tin_int(0));
    column = tin_div(column, tn_matrix_scale(column));
    tin_tensor *length = tn_norm_root(sum_along(tin_square(column), -2)),
               *pivot = tn_line_at(column, tin_rank(x) - 2, step);
    tin_tensor *normal = tin_where(tin_eq(row, step), tin_add(pivot, tin_mul(tn_side_of(pivot), length)), column);
    tin_tensor *half_square = tin_mul(length, tin_add(length, tin_mul(tn_side_of(pivot), pivot))); /* of the normal */
    normal = tin_contiguous(normal);
    tin_tensor *scaled = tin_contiguous(tin_div(normal, tn_avoiding(tin_eq(length, tin_int(0)), half_square, 1)));
    *r = tin_contiguous(tin_sub(*r, tin_mul(scaled, sum_along(tin_mul(normal, *r), -2))));
    q_transposed = tin_contiguous(tin_sub(q_transposed, tin_mul(scaled, sum_along(tin_mul(normal, q_transposed), -2))));
  }
  *q = tn_fresh(tn_transposed(q_transposed));
  *r = tin_triu(*r, 0);
}

tin_status tin_qr(tin_tensor *x, tin_tensor **q, tin_tensor **r) {
  TN_TRY(TN_CLEAR_RESULTS("qr", q, r));
  tin_scope scope = tin_scope_begin();
  tin_dtype dtype = tn_factor_dtype(x);
  reflect_to_triangle(tn_check_matrices("qr", x) ? tin_cast(x, tn_wide_dtype(dtype)) : NULL, q, r);
  *q = tin_cast(*q, dtype);
  *r = tin_cast(*r, dtype);
  return TN_RETURN_ALL(scope, q, r);
}

/* Rotates each row with its partner, so that their first `n` elements become orthogonal. */
static tin_tensor *rotate_pairs(tin_tensor *rows, int64_t n, tin_tensor *partner) {
  tin_tensor *others = tn_gather(rows, -2, tn_expand_like(partner, rows));
  tin_tensor *own = tin_narrow(rows, -1, 0, n), *other = tin_narrow(others, -1, 0, n);
  tin_tensor *overlap = tn_times(sum_along(tin_mul(own, other), -1), 2);
  tin_tensor *gap = sum_along(tin_mul(tin_sub(other, own), tin_add(other, own)), -1);

  /* The two rows of a pair must turn by opposite angles, also where they have the same length. */
  tin_tensor *order = tin_cast(tin_sign(tin_sub(partner, tn_positions(n, 1))), tin_dtype_of(rows));
  tin_tensor *tied = tin_eq(gap, tin_int(0)), *side = tin_where(tied, order, tn_side_of(gap));
  tin_tensor *rise = tin_mul(overlap, side);
  tin_tensor *run = tn_avoiding(tin_bitwise_and(tied, tin_eq(rise, tin_int(0))), tin_mul(gap, side), 1);
  tin_tensor *angle = tin_contiguous(tn_times(tin_atan2(rise, run), 0.5));
  return tin_contiguous(tin_sub(tin_mul(rows, tin_cos(angle)), tin_mul(others, tin_sin(angle))));
}

/* Jacobi's one-sided method: an orthogonal `vt` such that the rows of vt @ square.T are orthogonal, longest first. */
static tin_tensor *right_singular_vectors(tin_tensor *square, int64_t n) {
  tin_tensor *rows =
      tin_cat(TIN_TENSORS(tn_transposed(tin_div(square, tn_matrix_scale(square))), tn_identities(square, n)), -1);
  int64_t n_rounds = tn_n_rounds(n);
  int n_sweeps = n < 2 ? 0 : (int)ceil(log2((double)n)) + (tin_dtype_of(square) == TIN_FLOAT64 ? 5 : 3);
  tin_tensor *round = NULL;
  for (int64_t step = 0; step < n_sweeps * n_rounds && rows; step++) {
    round = tn_next_step(step % n_rounds ? round : NULL, rows);
    rows = rotate_pairs(rows, n, tin_contiguous(tn_partners(n, round)));
  }

  tin_tensor *order = tin_argsort(sum_along(tin_square(tin_narrow(rows, -1, 0, n)), -1), -2, true);
  tin_tensor *vt = tin_narrow(rows, -1, n, n);
  vt = tn_gather(vt, -2, tn_expand_like(order, vt));
  /* Rounding lets the lengths drift over many rotations. */
  return tin_normalize(vt, 2, -1, 0);
}

/* For a matrix with no more columns than rows. */
static void decompose_tall(tin_tensor *x, bool full_matrices, tin_tensor **u, tin_tensor **s, tin_tensor **vt) {
  *u = *s = *vt = NULL;
  if (!x) return;
  int64_t rows = tin_size(x, -2), n = tin_size(x, -1);
  tin_tensor *q, *r;
  reflect_to_triangle(x, &q, &r);
  if (!q) return;
  *vt = right_singular_vectors(tin_narrow(r, -2, 0, n), n);

  /* The columns of x @ v are orthogonal, so its triangle is diagonal. This gives a whole `u` at any rank. */
  reflect_to_triangle(tn_matmul(x, tn_transposed(*vt)), &q, &r);
  tin_tensor *diagonal = tin_diagonal(r, 0, -2, -1);
  tin_tensor *signs = tn_side_of(tin_pad(diagonal, TIN_DIMS(0, rows - n), false, TIN_PAD_CONSTANT, NULL));
  *u = tin_narrow(tin_mul(q, tin_unsqueeze(signs, -2)), -1, 0, full_matrices ? rows : n);
  /* Rounding may leave values that are nearly equal out of order. */
  *s = tin_scan(tin_abs(diagonal), -1, TIN_OP_MIN);
}

tin_status tin_svd(tin_tensor *x, bool full_matrices, tin_tensor **u, tin_tensor **s, tin_tensor **vt) {
  TN_TRY(TN_CLEAR_RESULTS("svd", u, s, vt));
  tin_scope scope = tin_scope_begin();
  tin_dtype dtype = tn_factor_dtype(x);
  tin_tensor *wide = tn_check_matrices("svd", x) ? tin_cast(x, tn_wide_dtype(dtype)) : NULL;
  if (!wide || tin_size(x, -2) >= tin_size(x, -1)) {
    decompose_tall(wide, full_matrices, u, s, vt);
  } else {
    decompose_tall(tn_transposed(wide), full_matrices, vt, s, u);
    *u = tn_transposed(*u);
    *vt = tn_transposed(*vt);
  }
  *u = tin_cast(*u, dtype);
  *s = tin_cast(*s, dtype);
  *vt = tin_cast(*vt, dtype);
  return TN_RETURN_ALL(scope, u, s, vt);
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
