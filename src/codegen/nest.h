/* What all schedules ask about a kernel: its axes, nests of loops over them, and which expressions need which. */
#ifndef TN_NEST_H
#define TN_NEST_H

#include "codegen/tree.h"
#include "tinsmith/kernel.h"

static inline int64_t tn_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t tn_round_up(int64_t a, int64_t b) { return tn_ceil_div(a, b) * b; }

static inline uint32_t tn_first_axes(int count) { return (uint32_t)((1ull << count) - 1); }
static inline uint32_t tn_kept_axes(const tin_kernel *kernel) { return tn_first_axes(kernel->n_kept); }
static inline uint32_t tn_inner_axes(const tin_kernel *kernel) {
  return tn_first_axes(kernel->n_axes) & ~tn_kept_axes(kernel);
}
/* The points that `axes` span, at their upper bounds. */
int64_t tn_count_points(const tin_kernel *kernel, uint32_t axes);

/* Loops over some axes, outermost first. A point's position is its number in the order in which they reach it. */
typedef struct tn_loop {
  int axis;
  int64_t step, block; /* a block is the part of the axis that is run at a time */
} tn_loop;
typedef struct tn_nest {
  int count;
  tn_loop loops[TIN_MAX_AXES];
  uint32_t axes;
  int64_t size;       /* the points; an upper bound if `is_symbolic` */
  bool is_symbolic;   /* their number is known only at launch */
  bool is_compact;    /* its blocks are numbered by their counts at launch: see tn_count_blocks_in_use */
  tn_formula *points; /* that number, once the open function has called tn_measure */
} tn_nest;

/* Loops with a step of 1 and one block over `axes`, in order, but with `last` (or -1) innermost if it is among them. */
tn_nest tn_nest_over(const tin_kernel *kernel, uint32_t axes, int last);
void tn_add_loop(const tin_kernel *kernel, tn_nest *nest, int axis);
static inline int tn_last_axis(const tn_nest *nest) { return nest->count ? nest->loops[nest->count - 1].axis : -1; }

static inline bool tn_is_access(const tin_expr *expr) { return expr->op == TIN_OP_LOAD || expr->op == TIN_OP_STORE; }
/* The buffers that a LOAD or STORE picks among. */
static inline int tn_count_choices(const tin_kernel *kernel, const tin_expr *access) {
  return kernel->buffers[access->slot].is_picked ? kernel->n_siblings : 1;
}
/* The condition under which a LOAD or STORE touches memory, or -1. */
static inline int tn_predicate_of(const tin_expr *access) { return access->src[access->op == TIN_OP_LOAD ? 1 : 2]; }
static inline bool tn_spans_inner_axes(tin_op op) {
  return op == TIN_OP_REDUCE || op == TIN_OP_SCAN || op == TIN_OP_ARGSORT;
}
/* The first expression with `op`, which the kernel must have. */
int tn_find_op(const tin_kernel *kernel, tin_op op);
bool tn_scalar_is_float(const tin_kernel *kernel, int slot);

/* Some of a kernel's expressions, by number. */
typedef struct tn_roots {
  const int *at;
  int count;
} tn_roots;
static inline tn_roots tn_stores_of(const tin_kernel *kernel) { return (tn_roots){kernel->stores, kernel->n_stores}; }
#define TN_ROOT(expr) ((tn_roots){(int[]){expr}, 1})
/* The stores that do, or do not, vary along the inner axes. */
tn_roots tn_select_stores(tn_writer *w, const tin_kernel *kernel, bool along_row);

/* Marks `roots` and what they need, but none that has a value in `known`, which may be NULL, nor what only those need.
 */
bool *tn_reach(tn_writer *w, const tin_kernel *kernel, tn_roots roots, tn_formula *const *known);
/* Marks the epilogue: what the stores need once each REDUCE, SCAN or ARGSORT is known, and those. */
bool *tn_reach_epilogue(tn_writer *w, const tin_kernel *kernel);

#endif
