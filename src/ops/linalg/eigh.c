/* Eigenvalues of symmetric matrices, by Jacobi's method. A round turns every row and column with a partner, so that the
 * element between them vanishes. In a sweep all pairs meet, and a fixed number of sweeps leaves a diagonal matrix. */
#include "ops/linalg/linalg.h"

static tin_tensor *swapped_axes(tin_tensor *stack) { return tin_transpose(stack, TN_ROWS, TN_COLUMNS); }

static tin_tensor *turn_rows(tin_tensor *x, tin_tensor *partner, tin_tensor *cosine, tin_tensor *sine) {
  tin_tensor *others = tn_gather(x, TN_ROWS, tn_expand_like(partner, x));
  return tin_sub(tin_mul(x, cosine), tin_mul(others, sine));
}

/* One round, on the stacks `*a` and `*vt`. */
static void rotate(tin_tensor **a, tin_tensor **vt, tin_tensor *round) {
  int64_t n = tin_size(*a, TN_ROWS);
  tin_tensor *own = tn_positions(n, 2), *partner = tin_contiguous(tin_unsqueeze(tn_partners(n, round), -1));
  tin_tensor *flat = tin_unsqueeze(tin_flatten(*a, TN_ROWS, TN_COLUMNS), TN_COLUMNS), *element[3];
  tin_tensor *low = tin_minimum(own, partner), *high = tin_maximum(own, partner);
  tin_tensor *rows[] = {low, high, high}, *columns[] = {low, high, low};
  for (int i = 0; i < 3; i++) {
    tin_tensor *place = tin_add(tin_mul(rows[i], tin_int(n)), columns[i]);
    element[i] = tn_gather(flat, TN_ROWS, tin_expand(place, TIN_DIMS(tin_size(*a, 0), n, 1, tin_size(*a, 3))));
  }

  /* The smaller root of t^2 + t * gap / between = 1. Turning by rounding errors would only stir equal eigenvalues. */
  tin_tensor *gap = tin_sub(element[1], element[0]), *twice = tn_times(element[2], 2);
  tin_tensor *noise = tn_times(tin_sqrt(tin_abs(tin_mul(element[0], element[1]))), tn_epsilon(*a));
  tin_tensor *stays = tin_le(tin_abs(twice), tn_plus(noise, pow(tn_epsilon(*a), 2)));
  tin_tensor *run = tin_add(tin_abs(gap), tin_sqrt(tin_add(tin_square(gap), tin_square(twice))));
  tin_tensor *tangent =
      tin_mul(tin_div(twice, tn_avoiding(stays, run, 1)), tin_mul(tn_side_of(gap), tin_sign(tin_sub(partner, own))));
  tangent = tin_contiguous(tn_avoiding(stays, tangent, 0));
  tin_tensor *cosine = tin_contiguous(tin_rsqrt(tn_plus(tin_square(tangent), 1)));
  tin_tensor *sine = tin_contiguous(tin_mul(tangent, cosine));

  tin_tensor *turned = tin_contiguous(swapped_axes(tin_contiguous(turn_rows(*a, partner, cosine, sine))));
  *a = tin_contiguous(turn_rows(turned, partner, cosine, sine));
  *vt = tin_contiguous(turn_rows(*vt, partner, cosine, sine));
}

static tin_tuple *sweep(void *unused, tin_tensor *const *arguments, int n_arguments) {
  (void)unused, (void)n_arguments;
  tin_tensor *a = arguments[0], *vt = arguments[1], *round = NULL;
  for (int64_t i = 0; i < tn_n_rounds(tin_size(arguments[0], TN_ROWS)) && a; i++) {
    round = tn_next_step(round, a);
    rotate(&a, &vt, round);
  }
  return tin_tuple_of(TIN_TENSORS(a, vt));
}

/* The third output is the greatest magnitude left off the diagonal, relative to the matrix. */
static void eigh_body(tn_named_operands *call) {
  tin_tensor *x = tn_from_lower_triangle(call->inputs[0]), *scale = tn_matrix_scale(x);
  int64_t n = tin_size(x, -1);
  tin_tensor *identity = tn_identities(x, n), *a = tn_to_stack(tin_div(x, scale)), *vt = tn_to_stack(identity);
  int n_sweeps = n < 3 ? (int)n - 1 : (int)ceil(log2((double)n)) + (tin_dtype_of(x) == TIN_FLOAT64 ? 9 : 4);
  for (int i = 0; i < n_sweeps; i++) {
    tin_tuple *swept = tin_call(sweep, NULL, TIN_TENSORS(a, vt), &(tin_call_options){"eigh_sweep", .precompile = true});
    a = tin_tuple_get(swept, 0);
    vt = tin_tuple_get(swept, 1);
  }
  a = tn_from_stack(a, x);
  tin_tensor *rest = tin_max(tin_abs(tin_mul(a, tin_sub(tin_int(1), identity))), TIN_INTS(-2, -1), TIN_DROP_DIMS);
  call->outputs[2] = tin_div(rest, tn_plus(tin_max(tin_abs(a), TIN_INTS(-2, -1), TIN_DROP_DIMS), 1));

  /* Rounding lets the lengths drift over many rotations, and the diagonal with them. */
  vt = tn_from_stack(vt, x);
  tin_tensor *squares = tin_sum(tin_square(vt), TIN_INTS(-1), TIN_DROP_DIMS);
  tin_tensor *values = tin_mul(tin_div(tn_diagonal(a), squares), tin_squeeze(scale, -1));
  tin_tensor *order = tin_argsort(values, -1, false);
  vt = tin_mul(vt, tin_unsqueeze(tin_rsqrt(squares), -1));
  call->outputs[0] = tn_gather(values, -1, order);
  call->outputs[1] = tn_transposed(tn_gather(vt, -2, tn_expand_like(tin_unsqueeze(order, -1), vt)));
}

/* V' dA V has the changes of the values on its diagonal. Off it, divided by their gaps, it says how the vectors turn.
 */
static void eigh_gradient(const tn_named_operands *call, tin_tensor *const *seeds, const bool *wanted,
                          tin_tensor **gradients) {
  (void)wanted;
  tin_tensor *values = call->outputs[0], *v = call->outputs[1], *middle = tin_int(0);
  tin_tensor *on_diagonal = tin_cast(tn_identities(v, tin_size(v, -1)), TIN_BOOL);
  if (seeds[1]) {
    tin_tensor *turn = tn_matmul(tn_transposed(v), seeds[1]);
    tin_tensor *gaps = tin_sub(tin_unsqueeze(values, -2), tin_unsqueeze(values, -1));
    middle = tin_div(tn_times(tin_sub(turn, tn_transposed(turn)), 0.5), tn_avoiding(on_diagonal, gaps, 1));
  }
  if (seeds[0]) middle = tin_where(on_diagonal, tin_unsqueeze(seeds[0], -1), middle);
  gradients[0] = tn_matmul(tn_matmul(v, middle), tn_transposed(v));
}

tin_status tin_eigh(tin_tensor *x, bool upper, tin_tensor **values, tin_tensor **vectors) {
  static const tn_named_op op = {"eigh", eigh_body, eigh_gradient};
  TN_TRY(TN_CLEAR_RESULTS("eigh", values, vectors));
  tin_scope scope = tin_scope_begin();
  tin_tensor *a = tn_square_matrices("eigh", x), *outputs[3];
  tn_named_call(&op, NULL, 0, TIN_TENSORS(upper ? tn_transposed(a) : a), outputs, 3);
  tin_tensor *converged = tin_le(outputs[2], tin_float(64 * tn_epsilon(a)));
  if (tin_numel(a) == 0) converged = tin_const_like(converged, tin_bool(true), TIN_BOOL);
  const char *message = "eigh: a matrix is not finite or did not converge, and has this left off its diagonal";
  *values = tin_cast(tin_require(outputs[0], converged, outputs[2], message), tn_factor_dtype(x));
  *vectors = tin_cast(tin_require(outputs[1], converged, outputs[2], message), tn_factor_dtype(x));
  return TN_RETURN_ALL(scope, values, vectors);
}
