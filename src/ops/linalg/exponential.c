/* The matrix exponential, by scaling and squaring. */
#include "ops/linalg/linalg.h"

enum { MAX_SQUARINGS = 32 };

tin_tensor *tin_matrix_exp(tin_tensor *x) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *a = tn_square_matrices("matrix_exp", x);
  if (!a) return tin_scope_return(scope, NULL);
  tin_tensor *norm = tin_max(tin_sum(tin_abs(tin_detach(a)), TIN_INTS(-1), TIN_KEEP_DIMS), TIN_INTS(-2), TIN_KEEP_DIMS);
  tin_tensor *halvings = tin_contiguous(tin_ceil(tin_log2(tin_maximum(norm, tin_int(1)))));
  a = tin_mul(a, tin_exp2(tin_neg(halvings)));

  tin_tensor *identity = tn_identities(a, tin_size(x, -1)), *sum = identity, *step = NULL;
  for (int k = tin_dtype_of(a) == TIN_FLOAT64 ? 18 : 10; k > 0; k--)
    sum = tin_add(identity, tn_times(tn_matmul(a, sum), 1.0 / k));
  for (int i = 0; i < MAX_SQUARINGS; i++) {
    step = tn_next_step(step, a);
    tin_tensor *goes_on = tin_lt(step, halvings);
    /* A matrix that is done is multiplied by the identity, so that no square overflows unused. */
    sum = tin_where(goes_on, tn_matmul(sum, tin_where(goes_on, sum, identity)), sum);
  }
  tin_tensor *in_range = tin_logical_not(tin_gt(halvings, tin_int(MAX_SQUARINGS)));
  sum = tin_require(sum, in_range, norm, "matrix_exp: the norm of a matrix is beyond 2^32");
  return tn_return_float(scope, sum, tn_factor_dtype(x));
}
