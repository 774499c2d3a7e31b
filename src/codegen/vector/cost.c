/* A rough count of the cycles that a kernel takes, to choose the axis of its vectors and the size of its tasks. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "codegen/vector/phase.h"
#include "ir/op_table.h"

static bool is_division(const tin_expr *expr) { return expr->op == TIN_OP_FLOORDIV || expr->op == TIN_OP_MOD; }

bool tn_is_slow_op(const tin_expr *expr) {
  return tn_is_math_function(expr->op) || expr->op == TIN_OP_DIV || expr->op == TIN_OP_SQRT;
}

int tn_count_work(const tin_kernel *kernel, const bool *reached, uint32_t axes) {
  int count = 0;
  for (int i = 0; i < kernel->n_exprs; i++) {
    const tin_expr *expr = &kernel->exprs[i];
    if (reached[i] && (expr->axes & axes) && expr->dtype != TIN_INDEX) count += tn_is_slow_op(expr) ? 8 : 1;
  }
  return count;
}

static double scalar_cost(const tin_expr *expr) {
  if (expr->op == TIN_OP_CONST || expr->op == TIN_OP_SCALAR || expr->op == TIN_OP_AXIS) return 0;
  if (tn_is_math_function(expr->op)) return 25;
  if (tn_is_slow_op(expr) || is_division(expr)) return 3;
  if (expr->op == TIN_OP_REDUCE) return 2;
  return expr->dtype == TIN_INDEX ? 0.1 : 0.5;
}

static double access_cost(const tin_kernel *kernel, const tin_expr *expr, int axis, int lanes) {
  tin_affine address = tin_kernel_affine(kernel, expr->src[0]);
  bool is_irregular = address.irregular >> axis & 1;
  if (!is_irregular && address.stride[axis] == 1) return 1.5;
  if (!is_irregular && address.stride[axis] == -1 && expr->op == TIN_OP_LOAD) return 4;
  if (!is_irregular && address.stride[axis] == 2 && expr->op == TIN_OP_LOAD && tin_dtype_size(expr->dtype) == 4)
    return 5;
  if (!is_irregular && address.stride[axis] == 2 && lanes == 16 &&
      tin_dtype_size(kernel->buffers[expr->slot].dtype) == 4)
    return 8; /* a store, with the masks of AVX-512 */
  /* The lanes of a gather are 32-bit offsets. */
  if ((is_irregular ? kernel->buffers[expr->slot].size : llabs(address.stride[axis]) * lanes) > INT32_MAX)
    return INFINITY;
  return (expr->op == TIN_OP_STORE ? 3 : 2) * lanes;
}

static double vector_cost(const tin_kernel *kernel, const tin_expr *expr, int axis, int lanes) {
  if (tn_is_access(expr)) return access_cost(kernel, expr, axis, lanes);
  if (is_division(expr) && expr->dtype == TIN_INDEX) return 6;
  /* An index that is read from a tensor is clamped in 64 bits, for which only AVX-512 has instructions. */
  bool clamps = expr->dtype == TIN_INDEX && (expr->op == TIN_OP_MIN || expr->op == TIN_OP_MAX);
  if (clamps && lanes <= 4 && tn_held_dtype(&kernel->exprs[expr->src[0]]) == TIN_INT64) return 6;
  if (tn_simd_is_looped(expr->op, expr->dtype)) return scalar_cost(expr) * lanes;
  if (tn_is_slow_op(expr)) return tn_is_math_function(expr->op) ? 14 : 6;
  return expr->dtype == TIN_INDEX ? scalar_cost(expr) : 0.7;
}

/* Marks the indices that are computed in every lane. A regular address is computed only for the first. */
static void find_vector_indices(const tin_kernel *kernel, const bool *reached, int axis, bool *in_lanes) {
  for (int i = kernel->n_exprs - 1; i >= 0; i--) {
    const tin_expr *expr = &kernel->exprs[i];
    if (!reached[i] || !((expr->axes >> axis & 1) || expr->op == TIN_OP_REDUCE)) continue;
    if (!(in_lanes[i] |= expr->dtype != TIN_INDEX)) continue;
    bool is_regular = tn_is_access(expr) && !(tin_kernel_affine(kernel, expr->src[0]).irregular >> axis & 1);
    for (int s = is_regular; s < 3; s++)
      if (expr->src[s] >= 0) in_lanes[expr->src[s]] = true;
  }
}

/* Vectors have as many lanes as fit of the widest value in them. */
static int count_lanes(const tn_cpu *cpu, const tin_kernel *kernel, const bool *reached, int axis) {
  bool *in_lanes = memset(__builtin_alloca((size_t)kernel->n_exprs), 0, (size_t)kernel->n_exprs);
  find_vector_indices(kernel, reached, axis, in_lanes);
  int widest = 4;
  for (int i = 0; i < kernel->n_exprs; i++)
    if (in_lanes[i]) widest = TN_MAX(widest, tin_dtype_size(tn_held_dtype(&kernel->exprs[i])));
  return cpu->vector_bytes / widest;
}

tn_vector_choice tn_price(const tn_cpu *cpu, const tin_kernel *kernel, const bool *reached, uint32_t axes, int axis) {
  tn_vector_choice choice = {axis, 1, 0};
  double share = 1; /* trips for each point */
  if (axis >= 0) {
    int64_t size = TN_MAX(kernel->axes[axis].size, 1);
    choice.lanes = count_lanes(cpu, kernel, reached, axis);
    share = (double)tn_ceil_div(size, choice.lanes) / (double)size;
  }
  uint32_t inner = tn_inner_axes(kernel), along = axis < 0 ? 0 : 1u << axis;
  double all = (double)tn_count_points(kernel, axes) * share;
  double kept = (double)tn_count_points(kernel, axes & ~inner) * (along & inner ? 1 : share);
  for (int i = 0; i < kernel->n_exprs; i++) {
    const tin_expr *expr = &kernel->exprs[i];
    if (!reached[i]) continue;
    double each = expr->axes & along ? vector_cost(kernel, expr, axis, choice.lanes) : scalar_cost(expr);
    choice.cost += each * ((expr->axes & inner) || expr->op == TIN_OP_REDUCE ? all : kept);
    if (expr->op == TIN_OP_REDUCE && (along & inner)) choice.cost += 12 * kept;
  }
  return choice;
}

tn_vector_choice tn_choose_vectors(tn_writer *w, const tin_kernel *kernel, uint32_t candidates) {
  const bool *reached = tn_reach(w, kernel, tn_stores_of(kernel), NULL);
  uint32_t axes = tn_first_axes(kernel->n_axes);
  tn_vector_choice best = tn_price(w->cpu, kernel, reached, axes, -1);
  best.cost *= 1.5; /* scalar loops also pay for their counters */
  for (int axis = kernel->n_axes - 1; axis >= 0; axis--) {
    if (!(candidates >> axis & 1) || kernel->axes[axis].size < 2) continue;
    tn_vector_choice choice = tn_price(w->cpu, kernel, reached, axes, axis);
    if (choice.cost < best.cost) best = choice;
  }
  return best;
}
