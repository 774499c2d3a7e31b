/* A kernel compiled for Cherry.
 *
 * The machine has no branches and no integers. So the host walks the kernel's axes a tile at a time, works out the
 * addresses, and issues the instructions of each tile. A program says which axes make up a tile, and lists the steps
 * that compute one. Each step runs on the unit or on the host, and holds its value for the current tile. */
#ifndef TN_CHERRY_PROGRAM_H
#define TN_CHERRY_PROGRAM_H

#include "machine.h"
#include "tinsmith/backend.h"

enum { NO_AXIS = -1, NO_STEP = -1 };

/* The last tile of SRAM, through which values go to the host. */
enum { CHERRY_OUTBOX = CHERRY_SRAM - CHERRY_TILE };

/* The axes along a tile's rows and columns. If both are one axis, each row holds its next CHERRY_SIDE positions. */
typedef struct cherry_view {
  int rows, columns;
} cherry_view;

typedef struct cherry_tiling {
  cherry_view view; /* if one axis is an inner one, it is that of the rows */
  int depth;        /* the inner axis along which the matrix unit multiplies, or NO_AXIS */
  int left, right;  /* its operands, as expressions */
} cherry_tiling;

typedef enum cherry_step_kind {
  STEP_HOST,    /* any expression, lane by lane */
  STEP_TO_HOST, /* the same value on the other side */
  STEP_TO_UNIT,
  STEP_CONSTANT, /* a number that a unit step needs and the kernel lacks */
  STEP_LOAD,
  STEP_COMPUTE,
  STEP_STORE,
  STEP_TOTAL, /* the running value of a REDUCE or SCAN, on either side; it belongs to no routine */
} cherry_step_kind;

typedef struct cherry_step {
  cherry_step_kind kind;
  const tin_expr *expr;
  cherry_opcode opcode;
  float constant;
  int operands[3]; /* steps; those of a COMPUTE go to INPUT, WEIGHTS and OUTPUT */
  int n_users;
  uint32_t axes; /* along which the value varies */
  bool on_unit;
  bool first_lane; /* of a host step: only that lane is needed, as for a regular address */
  bool is_address; /* of a host step: it is bookkeeping, and does not count as work */
  bool regular;    /* of a LOAD or STORE: the address is `strides` across a tile */
  cherry_pattern strides;
  int64_t scratch; /* of a unit step: a tile of SRAM that is its own */

  /* The value for the current tile. */
  int64_t computed_at;             /* on the launch's clock; 0 for never */
  int64_t rows, columns;           /* 1 where it does not vary */
  cherry_pattern layout;           /* in SRAM, or among the lanes */
  int64_t open_rows, open_columns; /* in SRAM, the value is zero beyond these */
  tin_scalar *lanes;
} cherry_step;

/* A run of steps that share a view. */
typedef struct cherry_routine {
  cherry_view view;
  int first, end;
} cherry_routine;

/* A REDUCE or SCAN. A sum on the unit adds up products, so it has two factors; anything else has one. */
typedef struct cherry_reduction {
  int total, factors[2];
  int earlier_blocks; /* a second total, for a long sum on the unit */
  cherry_routine routines[2];
} cherry_reduction;

typedef struct cherry_program {
  const tin_kernel *kernel;
  void *interpreted; /* set, and all that follows is not, if the whole kernel runs on the host */
  bool listed;
  cherry_tiling tiling;
  int n_steps, n_reductions;
  cherry_step *steps;
  cherry_reduction *reductions;
  cherry_routine point_stores, kept_stores; /* for each point of the inner axes, and once for each kept point */
  int64_t *residences;                      /* for each buffer, where in SRAM all of it is kept, or -1 */
  tin_scalar *lanes;                        /* of all host steps */
} cherry_program;

static inline uint32_t cherry_bit(int axis) { return axis == NO_AXIS ? 0 : 1u << axis; }
static inline uint32_t cherry_view_axes(cherry_view view) { return cherry_bit(view.rows) | cherry_bit(view.columns); }
static inline uint32_t cherry_kept_axes(const tin_kernel *kernel) { return (uint32_t)((1ull << kernel->n_kept) - 1); }
static inline uint32_t cherry_inner_axes(const tin_kernel *kernel) {
  return (uint32_t)((1ull << kernel->n_axes) - 1) & ~cherry_kept_axes(kernel);
}
static inline bool cherry_is_total(const tin_expr *expr) {
  return expr->op == TIN_OP_REDUCE || expr->op == TIN_OP_SCAN;
}
/* How far along its axis one row of a tile is from the next. */
static inline int64_t cherry_row_step(cherry_view view) { return view.rows == view.columns ? CHERRY_SIDE : 1; }

/* tiling.c */
cherry_tiling tn_cherry_choose_tiling(const tin_kernel *kernel);
/* Sets the two factors of a float32 sum of products. */
bool tn_cherry_factors(const tin_kernel *kernel, const tin_expr *total, int *left, int *right);

/* compile.c. Fails with TIN_ERR_UNSUPPORTED, and records nothing, for a kernel that is all the host's. */
tin_status tn_cherry_compile(cherry_program *program);

/* sweep.c */
void tn_cherry_run(cherry_machine *machine, cherry_program *program, const tin_launch *launch);

/* Whether the host's doing `expr` counts as float arithmetic. */
bool tn_cherry_is_float_work(const tin_kernel *kernel, const tin_expr *expr);

#endif
