/* Matrix products. All of them, and convolutions too, are a sum over a broadcast product. */
#include "ops/ops.h"
#include "tensor/equal_sizes.h"

tin_tensor *tn_contract(tin_tensor *a, tin_tensor *b, uint32_t mask, tin_dtype dtype) {
  if (tn_is_complex(tn_promoted_dtype(a, b)))
    return tin_cast(tn_complex_contract(a, b, mask, tin_dtype_promote(tn_promoted_dtype(a, b), dtype)), dtype);
  /* Operands are widened before they are broadcast, so that the sum sits directly on the product. */
  tin_dtype working = tn_strong_dtype(tin_dtype_promote(tn_promoted_dtype(a, b), dtype));
  tin_tensor *products = tin_mul(tin_cast(a, working), tin_cast(b, working));
  return tin_cast(tn_reduce(products, TIN_OP_ADD, mask, TIN_DROP_DIMS), dtype);
}

double tn_contraction_bound(const tin_tensor *a, const tin_tensor *b, tin_dim terms) {
  return tn_magnitude(tin_dtype_of(a)) * tn_magnitude(tin_dtype_of(b)) * (double)tin_dim_hi(terms);
}

tin_tensor *tin_matmul(tin_tensor *a, tin_tensor *b) { return tin_matmul_as(a, b, TIN_AUTO); }

tin_tensor *tin_matmul_as(tin_tensor *a, tin_tensor *b, tin_dtype dtype) {
  if (!tn_check_tensor("matmul", a) || !tn_check_tensor("matmul", b)) return NULL;
  if (tin_rank(a) == 0 || tin_rank(b) == 0 || !tn_sizes_agree(tin_size(a, -1), tin_size(b, tin_rank(b) > 1 ? -2 : -1)))
    return tn_fail(TIN_ERR_VALUE, "matmul: cannot multiply shapes %s and %s", tn_shape_of(a).text, tn_shape_of(b).text);
  tin_scope scope = tin_scope_begin();
  tin_dtype working = dtype;
  if (dtype == TIN_AUTO) {
    a = tn_autocast(a);
    b = tn_autocast(b);
    dtype = tn_promoted_dtype(a, b);
    working = tn_exact_dtype(dtype, tn_contraction_bound(a, b, tin_size(a, -1)));
  }

  bool both_matrices = tin_rank(a) > 1 && tin_rank(b) > 1;
  if (tin_rank(b) > 1) b = tin_transpose(b, -1, -2);
  if (both_matrices) {
    a = tin_unsqueeze(a, -2); /* (..., rows, 1, inner) */
    b = tin_unsqueeze(b, -3); /* (..., 1, columns, inner) */
  }
  uint32_t inner = tn_last_axes(tin_rank(a) > tin_rank(b) ? a : b, 1);
  return tin_scope_return(scope, tn_exact_total("matmul", tn_contract(a, b, inner, working), dtype));
}

tin_tensor *tin_linear(tin_tensor *x, tin_tensor *weight, tin_tensor *bias, tin_dtype dtype) {
  tin_scope scope = tin_scope_begin();
  x = tin_cast(x, dtype);
  weight = tin_cast(weight, dtype);
  tin_tensor *product =
      tin_rank(weight) == 1 ? tin_mul(x, weight) : (tin_dtype_is_float(dtype) ? tn_matmul : tin_matmul)(x, weight);
  if (dtype == TIN_AUTO && tin_rank(weight) > 1) bias = tn_autocast(bias);
  return tin_scope_return(scope, bias ? tin_add(product, tin_cast(bias, dtype)) : product);
}
