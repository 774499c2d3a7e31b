/* Chooses the axes of a tile: of all the ways that work, the one that issues the fewest instructions.
 *
 * A matrix product takes three axes at once and any other sum two, so this finds the matrix unit for dense layers and
 * convolutions, and multiply-accumulate for depthwise ones, without being told which is which. */
#include "program.h"

#include <math.h>

/* Estimates, in cycles. */
enum { PER_STEP = 3, PER_TILE = 2, PER_FOLD = 4, PER_IRREGULAR_ACCESS = CHERRY_SIDE };

typedef struct tile_search {
  const tin_kernel *kernel;
  int irregular[TIN_MAX_AXES]; /* how many accesses have no constant stride along each axis */
  cherry_tiling best;
  double best_cost;
} tile_search;

/* A condition that involves two axes of a tile cuts it on the slant, and the tile then moves a row at a time. */
static int count_slanted_edges(const tin_kernel *kernel, uint32_t tiled) {
  int count = 0;
  for (const tin_expr *expr = kernel->exprs; expr < kernel->exprs + kernel->n_exprs; expr++)
    if (expr->op == TIN_OP_LT && kernel->exprs[expr->src[0]].dtype == TIN_INDEX)
      count += __builtin_popcount(expr->axes & tiled) > 1;
  return count;
}

static void consider(tile_search *s, cherry_tiling tiling) {
  const tin_kernel *kernel = s->kernel;
  uint32_t tiled = cherry_view_axes(tiling.view) | cherry_bit(tiling.depth);
  double tiles = 1, steps = 1, per_tile = PER_TILE;
  double per_step = PER_STEP + PER_IRREGULAR_ACCESS * count_slanted_edges(kernel, tiled);
  for (int axis = 0; axis < kernel->n_axes; axis++) {
    double count = (double)kernel->axes[axis].size;
    bool split = axis == tiling.view.rows && axis == tiling.view.columns;
    if (split)
      count = ceil(floor(count / CHERRY_SIDE) / CHERRY_SIDE) + (fmod(count, CHERRY_SIDE) > 0);
    else if (tiled >> axis & 1)
      count = ceil(count / CHERRY_SIDE);
    *(axis < kernel->n_kept ? &tiles : &steps) *= count;
    if (tiled >> axis & 1) per_step += PER_IRREGULAR_ACCESS * s->irregular[axis];
  }
  per_tile += PER_FOLD * ((tiling.view.rows >= kernel->n_kept) + (tiling.view.columns >= kernel->n_kept));
  double cost = tiles * (per_tile + steps * per_step);
  if (cost >= s->best_cost) return;
  s->best = tiling;
  s->best_cost = cost;
}

bool tn_cherry_factors(const tin_kernel *kernel, const tin_expr *total, int *left, int *right) {
  const tin_expr *summand = &kernel->exprs[total->src[0]];
  if (total->combine != TIN_OP_ADD || total->dtype != TIN_FLOAT32 || summand->op != TIN_OP_MUL) return false;
  *left = summand->src[0];
  *right = summand->src[1];
  return true;
}

/* The one sum of a kernel whose stores all come after it. */
static const tin_expr *only_sum(const tin_kernel *kernel) {
  const tin_expr *sum = NULL;
  if (kernel->kind != TIN_KERNEL_CONTRACTION && kernel->kind != TIN_KERNEL_REDUCE) return NULL;
  for (const tin_expr *expr = kernel->exprs; expr < kernel->exprs + kernel->n_exprs; expr++) {
    if (expr->op == TIN_OP_REDUCE && sum) return NULL;
    if (expr->op == TIN_OP_REDUCE) sum = expr;
  }
  return sum;
}

static void consider_matrix_unit(tile_search *s) {
  const tin_kernel *kernel = s->kernel;
  const tin_expr *sum = only_sum(kernel);
  int left, right;
  if (!sum || !tn_cherry_factors(kernel, sum, &left, &right)) return;
  for (int m = kernel->n_kept - 1; m >= NO_AXIS; m--) {
    for (int n = kernel->n_kept - 1; n >= NO_AXIS; n--) {
      if ((m == n && m != NO_AXIS) || (kernel->exprs[right].axes & cherry_bit(m)) ||
          (kernel->exprs[left].axes & cherry_bit(n)))
        continue;
      for (int k = kernel->n_axes - 1; k >= kernel->n_kept; k--) consider(s, (cherry_tiling){{m, n}, k, left, right});
    }
  }
}

/* Whether the unit can finish each of the kernel's reductions across the rows of a tile. */
static bool can_fold(const tin_kernel *kernel) {
  for (const tin_expr *expr = kernel->exprs; expr < kernel->exprs + kernel->n_exprs; expr++) {
    bool folds = expr->dtype == TIN_FLOAT32 && (expr->combine == TIN_OP_ADD || expr->combine == TIN_OP_MAX);
    if (expr->op == TIN_OP_REDUCE && !folds) return false;
  }
  return kernel->kind != TIN_KERNEL_SCAN && kernel->kind != TIN_KERNEL_SCATTER;
}

cherry_tiling tn_cherry_choose_tiling(const tin_kernel *kernel) {
  tile_search s = {kernel, .best = {{NO_AXIS, NO_AXIS}, NO_AXIS}, .best_cost = INFINITY};
  for (const tin_expr *expr = kernel->exprs; expr < kernel->exprs + kernel->n_exprs; expr++) {
    bool accesses = expr->op == TIN_OP_LOAD || expr->op == TIN_OP_STORE;
    uint32_t irregular = accesses ? tin_kernel_affine(kernel, expr->src[0]).irregular : 0;
    for (int axis = 0; axis < kernel->n_axes; axis++) s.irregular[axis] += (int)(irregular >> axis & 1);
  }
  consider_matrix_unit(&s);

  int n_usable = can_fold(kernel) ? kernel->n_axes : kernel->n_kept;
  for (int columns = n_usable - 1; columns >= NO_AXIS; columns--)
    for (int rows = n_usable - 1; rows >= NO_AXIS; rows--)
      if (columns < kernel->n_kept || rows >= kernel->n_kept) consider(&s, (cherry_tiling){{rows, columns}, NO_AXIS});
  return s.best;
}
