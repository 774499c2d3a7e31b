/* Questions about a finished kernel. These touch no node, so they need no lock. */
#include "ir/evaluate.h"
#include "schedule/schedule.h"

static void add_affine(const tin_kernel *kernel, int expr, int64_t scale, tin_affine *affine) {
  /* Sums lean left, so this follows the long side in a loop. */
  for (;;) {
    const tin_expr *e = &kernel->exprs[expr];
    if (e->op == TIN_OP_ADD) {
      add_affine(kernel, e->src[1], scale, affine);
    } else if (e->op == TIN_OP_MUL && kernel->exprs[e->src[1]].op == TIN_OP_CONST) {
      scale *= kernel->exprs[e->src[1]].value.i;
    } else {
      if (e->op == TIN_OP_CONST) affine->offset += scale * e->value.i;
      if (e->op == TIN_OP_AXIS) affine->stride[e->slot] += scale;
      if (e->op == TIN_OP_CONST || e->op == TIN_OP_AXIS) return;
      affine->exact = false;
      affine->irregular |= e->axes;
      return;
    }
    expr = e->src[0];
  }
}

static bool check_expr(const char *op, const tin_kernel *kernel, int expr) {
  if (!kernel) return tn_fail(TIN_ERR_VALUE, "%s: the kernel is NULL", op);
  return (expr >= 0 && expr < kernel->n_exprs) ||
         tn_fail(TIN_ERR_INDEX, "%s: a kernel of %d expressions has no number %d", op, kernel->n_exprs, expr);
}

tin_affine tin_kernel_affine(const tin_kernel *kernel, int expr) {
  if (!check_expr("kernel_affine", kernel, expr)) return (tin_affine){.irregular = UINT32_MAX};
  tin_affine affine = {.exact = true};
  add_affine(kernel, expr, 1, &affine);
  return affine;
}

int64_t tin_kernel_evaluate(const tin_kernel *kernel, int expr, const tin_scalar *scalars) {
  if (!check_expr("kernel_evaluate", kernel, expr)) return 0;
  const tin_expr *e = &kernel->exprs[expr];
  if (e->op == TIN_OP_CONST) return e->value.i;
  if (e->op == TIN_OP_SCALAR && scalars) return scalars[e->slot].i;
  if (e->src[0] < 0) {
    tin_fail(TIN_ERR_VALUE, "kernel_evaluate: the expression needs %s", e->op == TIN_OP_SCALAR ? "scalars" : "an axis");
    return 0;
  }
  tin_scalar src[3] = {0};
  for (int i = 0; i < 3 && e->src[i] >= 0; i++) src[i].i = tin_kernel_evaluate(kernel, e->src[i], scalars);
  return tn_evaluate(e->op, e->dtype, kernel->exprs[e->src[0]].dtype, src[0], src[1], src[2]).i;
}

void tn_digest_kernel(tin_kernel *kernel) {
  tn_digest digest = {0};
  int64_t header[] = {kernel->kind,      kernel->n_axes,  kernel->n_kept,
                      kernel->n_buffers, kernel->n_exprs, kernel->allows_tf32};
  tn_digest_bytes(&digest, header, sizeof header);
  tn_digest_bytes(&digest, kernel->first_strips, sizeof kernel->first_strips);
  for (int i = 0; i < kernel->n_axes; i++) {
    int64_t axis[] = {kernel->axes[i].size, kernel->axes[i].extent};
    tn_digest_bytes(&digest, axis, sizeof axis);
  }
  for (int i = 0; i < kernel->n_buffers; i++) {
    int64_t buffer[] = {kernel->buffers[i].dtype, kernel->buffers[i].size, kernel->buffers[i].is_symbolic,
                        kernel->buffers[i].is_picked};
    tn_digest_bytes(&digest, buffer, sizeof buffer);
  }
  for (int i = 0; i < kernel->n_exprs; i++) {
    const tin_expr *e = &kernel->exprs[i];
    int64_t expr[] = {e->op, e->combine, e->dtype, e->src[0], e->src[1], e->src[2], e->slot, e->value.i, e->lo, e->hi};
    tn_digest_bytes(&digest, expr, sizeof expr);
  }
  tn_digest_bytes(&digest, kernel->stores, (size_t)kernel->n_stores * sizeof *kernel->stores);
  kernel->digest[0] = digest.word[0];
  kernel->digest[1] = digest.word[1];
}
