/* The singular value decomposition, by a fixed number of sweeps of Jacobi's one-sided method. */
#include "ops/linalg/linalg.h"

/* Rotates each row with its partner, so that their first `n` elements become orthogonal. */
static tin_tensor *rotate_pairs(tin_tensor *rows, int64_t n, tin_tensor *partner) {
  tin_tensor *others = tn_gather(rows, -2, tn_expand_like(partner, rows));
  tin_tensor *own = tin_narrow(rows, -1, 0, n), *other = tin_narrow(others, -1, 0, n);
  tin_tensor *overlap = tn_times(tn_sum_along(tin_mul(own, other), -1), 2);
  tin_tensor *gap = tn_sum_along(tin_mul(tin_sub(other, own), tin_add(other, own)), -1);

  /* The two rows of a pair must turn by opposite angles, also where they have the same length. */
  tin_tensor *order = tin_cast(tin_sign(tin_sub(partner, tn_positions(n, 1))), tin_dtype_of(rows));
  tin_tensor *tied = tin_eq(gap, tin_int(0)), *side = tin_where(tied, order, tn_side_of(gap));
  tin_tensor *rise = tin_mul(overlap, side);
  tin_tensor *run = tn_avoiding(tin_bitwise_and(tied, tin_eq(rise, tin_int(0))), tin_mul(gap, side), 1);
  tin_tensor *angle = tin_contiguous(tn_times(tin_atan2(rise, run), 0.5));
  return tin_contiguous(tin_sub(tin_mul(rows, tin_cos(angle)), tin_mul(others, tin_sin(angle))));
}

/* An orthonormal basis whose first vectors span the longest columns of `x`. */
static tin_tensor *leading_basis(tin_tensor *x) {
  tin_tensor *order = tin_argsort(tn_sum_along(tin_square(x), -2), -1, true), *q, *r;
  tn_reflect_to_triangle(tin_contiguous(tn_gather(x, -1, tn_expand_like(order, x))), &q, &r);
  return q;
}

/* A guess at `vt`, by a step of the QR iteration. From the identity, rotations would need several times as many sweeps
 * for a matrix that is badly conditioned. */
static tin_tensor *first_guess(tin_tensor *square, int64_t n) {
  if (n < 3) return tn_identities(square, n);
  return tn_transposed(leading_basis(tn_matmul(tn_transposed(square), leading_basis(square))));
}

/* Jacobi's one-sided method: an orthogonal `vt` such that the rows of vt @ square.T are orthogonal, longest first. */
static tin_tensor *right_singular_vectors(tin_tensor *square, int64_t n) {
  square = tin_div(square, tn_matrix_scale(square));
  tin_tensor *guess = first_guess(square, n);
  tin_tensor *rows = tin_cat(TIN_TENSORS(tn_matmul(guess, tn_transposed(square)), guess), -1);
  int64_t n_rounds = tn_n_rounds(n);
  int depth = n < 2 ? 0 : (int)ceil(log2((double)n));
  int n_sweeps = n < 2 ? 0 : tin_dtype_of(square) == TIN_FLOAT64 ? 2 * depth + 3 : depth + 4;
  tin_tensor *round = NULL;
  for (int64_t step = 0; step < n_sweeps * n_rounds && rows; step++) {
    round = tn_next_step(step % n_rounds ? round : NULL, rows);
    rows = rotate_pairs(rows, n, tin_contiguous(tn_partners(n, round)));
  }

  tin_tensor *order = tin_argsort(tn_sum_along(tin_square(tin_narrow(rows, -1, 0, n)), -1), -2, true);
  tin_tensor *vt = tin_narrow(rows, -1, n, n);
  vt = tn_gather(vt, -2, tn_expand_like(order, vt));
  /* Rounding lets the lengths drift over many rotations. */
  return tin_normalize(vt, 2, -1, 0);
}

/* For a matrix with no more columns than rows. The attribute says whether `u` is square. The outputs are u, s, vt, and
 * the greatest magnitude that is left off the diagonal, relative to the matrix. */
static void svd_body(tn_named_operands *call) {
  tin_tensor *x = call->inputs[0], *q, *r;
  int64_t rows = tin_size(x, -2), n = tin_size(x, -1);
  tn_reflect_to_triangle(x, &q, &r);
  if (!q || !r) return;
  tin_tensor *vt = right_singular_vectors(tin_narrow(r, -2, 0, n), n);

  /* The columns of x @ v are orthogonal, so its triangle is diagonal. This gives a whole `u` at any rank. */
  tn_reflect_to_triangle(tn_matmul(x, tn_transposed(vt)), &q, &r);
  tin_tensor *diagonal = tn_diagonal(r), *sizes = tin_abs(r);
  tin_tensor *signs = tn_side_of(tin_pad(diagonal, TIN_DIMS(0, rows - n), false, TIN_PAD_CONSTANT, NULL));
  call->outputs[0] = tin_narrow(tin_mul(q, tin_unsqueeze(signs, -2)), -1, 0, call->attributes[0].i ? rows : n);
  /* Rounding may leave values that are nearly equal out of order. */
  call->outputs[1] = tin_scan(tin_abs(diagonal), -1, TIN_OP_MIN);
  call->outputs[2] = vt;
  call->outputs[3] = tin_div(tin_max(tin_triu(sizes, 1), TIN_INTS(-2, -1), TIN_DROP_DIMS),
                             tin_max(sizes, TIN_INTS(-2, -1), TIN_DROP_DIMS));
}

/* How far `seed` turns each of the columns of `basis` towards each other one. */
static tin_tensor *turns(tin_tensor *basis, tin_tensor *seed) {
  tin_tensor *overlaps = tn_matmul(tn_transposed(basis), seed);
  return tin_sub(overlaps, tn_transposed(overlaps));
}

/* U' dX V has the changes of the values on its diagonal, and off it says how the vectors turn. So the values have a
 * gradient also where they are equal. The columns of a square `u` past the values count only as the space they span. */
static void svd_gradient(const tn_named_operands *call, tin_tensor *const *seeds, const bool *wanted,
                         tin_tensor **gradients) {
  (void)wanted;
  tin_tensor *vt = call->outputs[2], *middle = tin_int(0);
  int64_t rows = tin_size(call->outputs[0], -2), n = tin_size(vt, -1), n_further = tin_size(call->outputs[0], -1) - n;
  tin_tensor *u = tin_narrow(call->outputs[0], -1, 0, n), *u_seed = seeds[0] ? tin_narrow(seeds[0], -1, 0, n) : NULL;
  tin_tensor *across = tin_unsqueeze(call->outputs[1], -2), *down = tin_unsqueeze(call->outputs[1], -1);
  tin_tensor *on_diagonal = tin_cast(tn_identities(vt, n), TIN_BOOL);
  if (seeds[0] || seeds[2]) {
    tin_tensor *left = seeds[0] ? turns(u, u_seed) : tin_int(0);
    tin_tensor *right = seeds[2] ? turns(tn_transposed(vt), tn_transposed(seeds[2])) : tin_int(0);
    tin_tensor *together = tin_div(tin_add(left, right), tn_avoiding(on_diagonal, tin_sub(across, down), 1));
    tin_tensor *apart = tin_div(tin_sub(left, right), tn_avoiding(on_diagonal, tin_add(across, down), 1));
    middle = tn_times(tin_add(together, apart), 0.5);
  }
  middle = tin_where(on_diagonal, seeds[1] ? tin_unsqueeze(seeds[1], -1) : tin_int(0), middle);
  tin_tensor *scaled = tn_matmul(u, tin_cast(middle, tin_dtype_of(u)));
  if (seeds[0] && rows > n) {
    tin_tensor *outside = tin_sub(u_seed, tn_matmul(u, tn_matmul(tn_transposed(u), u_seed)));
    if (n_further > 0) {
      tin_tensor *further = tin_narrow(call->outputs[0], -1, n, n_further);
      outside =
          tin_sub(outside, tn_matmul(further, tn_matmul(tn_transposed(tin_narrow(seeds[0], -1, n, n_further)), u)));
    }
    scaled = tin_add(scaled, tin_div(outside, across));
  }
  gradients[0] = tn_matmul(scaled, vt);
}

/* A NaN shows by itself, and is no fault. */
static void decompose_tall(tin_tensor *x, bool full_matrices, tin_tensor **u, tin_tensor **s, tin_tensor **vt) {
  static const tn_named_op op = {"svd", svd_body, svd_gradient};
  tin_tensor *outputs[4], **results[] = {u, s, vt};
  tn_named_call(&op, &(tin_scalar){.i = full_matrices}, 1, &x, 1, outputs, 4);
  double tolerance = tn_option(TN_OPTION_ALLOW_TF32) ? 0x1p-6 : 4096 * tn_epsilon(x);
  tin_tensor *converged = tin_logical_not(tin_gt(outputs[3], tin_float(tolerance)));
  const char *message = "svd: a matrix did not converge, and has this left off its diagonal";
  for (int i = 0; i < TN_COUNT(results); i++) *results[i] = tin_require(outputs[i], converged, outputs[3], message);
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
