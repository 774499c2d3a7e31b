/* Turns a kernel's expressions into steps: decides which side computes each, and lays out the SRAM.
 *
 * The unit takes float32 values, and the truth values that come from comparing them, as 0 and 1. The host takes the
 * rest. Where a value is needed on the side that did not compute it, a step carries it across. */
#include "program.h"

#include <math.h>
#include <stdlib.h>

/* How an expression is needed: on the host for one lane, for all as bookkeeping, or for all as work; or on the unit. */
enum { AT_FIRST_LANE = 1, AS_ADDRESS = 2, ON_HOST = 4, HOST_NEEDS = 7, ON_UNIT = 8 };
enum { MOST_STEPS_PER_EXPR = 4, NO_OPERAND = -1 };

typedef struct entry {
  bool unit_computes;
  int total;                   /* the step of a REDUCE or SCAN */
  int needs, on_host, on_unit; /* within the routine being built */
} entry;

typedef struct compiler {
  cherry_program *program;
  const tin_kernel *kernel;
  entry *entries;
  int capacity;
  cherry_view view;
} compiler;

static const cherry_opcode float_opcodes[TIN_OP_COUNT] = {
    [TIN_OP_ADD] = CHERRY_ADD,
    [TIN_OP_SUB] = CHERRY_SUB,
    [TIN_OP_MUL] = CHERRY_MUL,
    [TIN_OP_DIV] = CHERRY_DIV,
    [TIN_OP_POW] = CHERRY_POW,
    [TIN_OP_EXP] = CHERRY_EXP,
    [TIN_OP_LOG] = CHERRY_LOG,
    [TIN_OP_SQRT] = CHERRY_SQRT,
    [TIN_OP_ABS] = CHERRY_ABS,
    [TIN_OP_MAX] = CHERRY_MAXIMUM,
    [TIN_OP_MIN] = CHERRY_MINIMUM,
    [TIN_OP_LT] = CHERRY_LESS,
    [TIN_OP_EQ] = CHERRY_EQUAL,
    [TIN_OP_LE] = CHERRY_LESS_EQUAL,
    [TIN_OP_NE] = CHERRY_NOT_EQUAL,
    [TIN_OP_AND] = CHERRY_MUL,
    [TIN_OP_OR] = CHERRY_MAXIMUM,
    [TIN_OP_XOR] = CHERRY_NOT_EQUAL,
    [TIN_OP_WHERE] = CHERRY_SELECT,
    /* These take a constant as well. */
    [TIN_OP_NEG] = CHERRY_MUL,
    [TIN_OP_EXP2] = CHERRY_POW,
    [TIN_OP_LOG2] = CHERRY_LOG,
    [TIN_OP_CAST] = CHERRY_NOT_EQUAL,
};

static const tin_expr *operand_of(const tin_kernel *kernel, const tin_expr *expr, int i) {
  return expr->src[i] == NO_OPERAND ? NULL : &kernel->exprs[expr->src[i]];
}

bool tn_cherry_is_float_work(const tin_kernel *kernel, const tin_expr *expr) {
  if (expr->op == TIN_OP_STORE)
    return expr->combine != TIN_OP_NONE && tin_dtype_is_float(kernel->buffers[expr->slot].dtype);
  if (expr->op == TIN_OP_BITCAST || expr->op == TIN_OP_END || expr->src[0] == NO_OPERAND) return false;
  return tin_dtype_is_float(operand_of(kernel, expr, 0)->dtype);
}

static bool unit_computes(const compiler *c, const tin_expr *expr) {
  if (expr->op == TIN_OP_STORE) return c->kernel->buffers[expr->slot].dtype == TIN_FLOAT32;
  if (cherry_is_total(expr)) return expr->dtype == TIN_FLOAT32;
  if (!float_opcodes[expr->op] || (expr->dtype != TIN_FLOAT32 && expr->dtype != TIN_BOOL)) return false;
  if (expr->op == TIN_OP_WHERE && expr->dtype == TIN_FLOAT32) return true;
  tin_dtype from = operand_of(c->kernel, expr, 0)->dtype;
  if (from != TIN_BOOL) return from == TIN_FLOAT32;
  for (int i = 0; i < 3; i++)
    if (expr->src[i] != NO_OPERAND && c->entries[expr->src[i]].unit_computes) return true;
  return false;
}

/* Either side can load a float32 for itself. */
static bool is_float_load(const tin_expr *expr) { return expr->op == TIN_OP_LOAD && expr->dtype == TIN_FLOAT32; }

static bool is_regular(const compiler *c, const tin_expr *access) {
  return !(tin_kernel_affine(c->kernel, access->src[0]).irregular & cherry_view_axes(c->view));
}

static void need(compiler *c, int expr, int how) {
  if (expr != NO_OPERAND) c->entries[expr].needs |= how;
}

/* Whether `expr` is addend + left * right, which is one instruction. Sets those three, in the registers' order. */
static bool is_multiply_add(const compiler *c, const tin_expr *expr, int operands[3]) {
  for (int i = 1; i >= 0 && expr->op == TIN_OP_ADD && expr->dtype == TIN_FLOAT32; i--) {
    const tin_expr *product = operand_of(c->kernel, expr, i);
    if (product->op != TIN_OP_MUL || product->axes != expr->axes) continue;
    operands[CHERRY_INPUT] = product->src[0];
    operands[CHERRY_WEIGHTS] = product->src[1];
    operands[CHERRY_OUTPUT] = expr->src[1 - i];
    return true;
  }
  return false;
}

/* For a LOAD or STORE, which one side does, or for a load perhaps both. */
static void need_for_access(compiler *c, const tin_expr *access, bool by_unit, int host_needs) {
  bool is_store = access->op == TIN_OP_STORE;
  int address = access->src[0], predicate = access->src[1 + is_store];
  need(c, address, host_needs > AT_FIRST_LANE ? AS_ADDRESS : host_needs);
  need(c, predicate, host_needs > AT_FIRST_LANE || by_unit ? AS_ADDRESS : host_needs);
  if (by_unit) need(c, address, is_regular(c, access) ? AT_FIRST_LANE : AS_ADDRESS);
  if (is_store) need(c, access->src[1], by_unit ? ON_UNIT : ON_HOST);
}

static void need_operands(compiler *c, int number) {
  const tin_expr *expr = &c->kernel->exprs[number];
  entry *self = &c->entries[number];
  bool by_unit = self->unit_computes || (is_float_load(expr) && (self->needs & ON_UNIT));
  if ((self->needs & ON_UNIT) && !by_unit) self->needs |= ON_HOST;
  int host_needs = self->needs & HOST_NEEDS, fused[3];

  if (expr->op == TIN_OP_LOAD || expr->op == TIN_OP_STORE) {
    need_for_access(c, expr, by_unit, host_needs);
  } else if (!cherry_is_total(expr)) {
    const int *operands = is_multiply_add(c, expr, fused) ? fused : expr->src;
    for (int i = 0; i < 3; i++) need(c, operands[i], by_unit ? ON_UNIT : host_needs);
  }
}

static int add_step(compiler *c, cherry_step step, int first, int second, int third) {
  cherry_program *program = c->program;
  int operands[3] = {first, second, third};
  for (int i = 0; i < 3; i++) {
    step.operands[i] = operands[i];
    if (operands[i] != NO_STEP) program->steps[operands[i]].n_users++;
  }
  step.axes = step.expr ? step.expr->axes : 0;
  step.on_unit |= step.kind != STEP_HOST && step.kind != STEP_TO_HOST && step.kind != STEP_TOTAL;
  program->steps[program->n_steps] = step;
  return program->n_steps++;
}

static int add_constant(compiler *c, float value) {
  return add_step(c, (cherry_step){STEP_CONSTANT, .constant = value}, NO_STEP, NO_STEP, NO_STEP);
}

static int host_step(const compiler *c, int expr) { return expr == NO_OPERAND ? NO_STEP : c->entries[expr].on_host; }
static int unit_step(const compiler *c, int expr) { return expr == NO_OPERAND ? NO_STEP : c->entries[expr].on_unit; }

static bool is_zero(const tin_expr *expr) {
  return expr->op == TIN_OP_CONST && expr->dtype == TIN_FLOAT32 && expr->value.i == 0;
}

static int add_computation(compiler *c, const tin_expr *expr) {
  int fused[3];
  if (is_multiply_add(c, expr, fused))
    return add_step(c, (cherry_step){STEP_COMPUTE, expr, CHERRY_MULACC}, unit_step(c, fused[0]), unit_step(c, fused[1]),
                    unit_step(c, fused[2]));
  cherry_step step = {STEP_COMPUTE, expr, float_opcodes[expr->op]};
  int a = unit_step(c, expr->src[0]), b = unit_step(c, expr->src[1]);
  switch (expr->op) {
  case TIN_OP_WHERE: return add_step(c, step, b, unit_step(c, expr->src[2]), a);
  case TIN_OP_NEG: return add_step(c, step, a, add_constant(c, -1), NO_STEP);
  case TIN_OP_EXP2: return add_step(c, step, add_constant(c, 2), a, NO_STEP);
  case TIN_OP_CAST: return expr->dtype == TIN_BOOL ? add_step(c, step, a, add_constant(c, 0), NO_STEP) : a;
  case TIN_OP_LOG2:
    a = add_step(c, step, a, NO_STEP, NO_STEP);
    return add_step(c, (cherry_step){STEP_COMPUTE, expr, CHERRY_DIV}, a, add_constant(c, logf(2)), NO_STEP);
  default: break;
  }
  if (expr->op == TIN_OP_MAX && is_zero(operand_of(c->kernel, expr, 1)))
    return add_step(c, (cherry_step){STEP_COMPUTE, expr, CHERRY_RELU}, a, NO_STEP, NO_STEP);
  if (expr->op == TIN_OP_LT && is_zero(operand_of(c->kernel, expr, 0)))
    return add_step(c, (cherry_step){STEP_COMPUTE, expr, CHERRY_GT0}, b, NO_STEP, NO_STEP);
  return add_step(c, step, a, b, NO_STEP);
}

/* The operands are the address, the predicate and, for a store, the value. */
static int add_access(compiler *c, const tin_expr *expr) {
  bool is_store = expr->op == TIN_OP_STORE;
  cherry_step step = {is_store ? STEP_STORE : STEP_LOAD, expr, float_opcodes[expr->combine],
                      .regular = is_regular(c, expr)};
  tin_affine address = tin_kernel_affine(c->kernel, expr->src[0]);
  if (c->view.rows != NO_AXIS) step.strides.row_stride = address.stride[c->view.rows] * cherry_row_step(c->view);
  if (c->view.columns != NO_AXIS) step.strides.column_stride = address.stride[c->view.columns];
  return add_step(c, step, host_step(c, expr->src[0]), host_step(c, expr->src[1 + is_store]),
                  is_store ? unit_step(c, expr->src[1]) : NO_STEP);
}

static int add_host_step(compiler *c, const tin_expr *expr, int needs) {
  cherry_step step = {STEP_HOST, expr, .first_lane = needs == AT_FIRST_LANE, .is_address = !(needs & ON_HOST)};
  return add_step(c, step, host_step(c, expr->src[0]), host_step(c, expr->src[1]), host_step(c, expr->src[2]));
}

static void add_steps_for(compiler *c, int number) {
  const tin_expr *expr = &c->kernel->exprs[number];
  entry *self = &c->entries[number];
  int host_needs = self->needs & HOST_NEEDS;
  if (self->unit_computes) {
    self->on_unit = cherry_is_total(expr)      ? self->total
                    : expr->op == TIN_OP_STORE ? add_access(c, expr)
                                               : add_computation(c, expr);
    if (host_needs) self->on_host = add_step(c, (cherry_step){STEP_TO_HOST, expr}, self->on_unit, NO_STEP, NO_STEP);
    return;
  }
  if (host_needs) self->on_host = cherry_is_total(expr) ? self->total : add_host_step(c, expr, host_needs);
  if (!(self->needs & ON_UNIT)) return;
  self->on_unit = is_float_load(expr) ? add_access(c, expr)
                                      : add_step(c, (cherry_step){STEP_TO_UNIT, expr}, self->on_host, NO_STEP, NO_STEP);
}

static bool reserve_steps(compiler *c, int more) {
  if (c->program->n_steps + more <= c->capacity) return true;
  c->capacity = c->program->n_steps + more;
  cherry_step *steps = realloc(c->program->steps, (size_t)c->capacity * sizeof *steps);
  if (steps) c->program->steps = steps;
  return steps != NULL;
}

/* Makes the steps for the expressions that have been marked as needed. Stores go last, after every load. */
static bool build_routine(compiler *c, cherry_view view, cherry_routine *routine) {
  int n_exprs = c->kernel->n_exprs;
  if (!reserve_steps(c, MOST_STEPS_PER_EXPR * n_exprs + 1)) return false;
  c->view = view;
  for (int i = n_exprs - 1; i >= 0; i--)
    if (c->entries[i].needs) need_operands(c, i);
  *routine = (cherry_routine){view, c->program->n_steps};
  for (int stores = 0; stores < 2; stores++)
    for (int i = 0; i < n_exprs; i++)
      if (c->entries[i].needs && (c->kernel->exprs[i].op == TIN_OP_STORE) == stores) add_steps_for(c, i);
  routine->end = c->program->n_steps;
  for (int i = 0; i < n_exprs; i++) c->entries[i].needs = 0;
  return true;
}

static bool build_factors(compiler *c, const int *exprs, int count, bool on_unit, cherry_view view,
                          cherry_routine *routine, int *steps) {
  for (int i = 0; i < count; i++) need(c, exprs[i], on_unit ? ON_UNIT : ON_HOST);
  if (!build_routine(c, view, routine)) return false;
  for (int i = 0; i < count; i++) {
    steps[i] = on_unit ? unit_step(c, exprs[i]) : host_step(c, exprs[i]);
    c->program->steps[steps[i]].n_users++;
  }
  return true;
}

static bool build_reduction(compiler *c, int number, cherry_reduction *reduction) {
  const tin_expr *expr = &c->kernel->exprs[number];
  cherry_tiling tiling = c->program->tiling;
  bool on_unit = c->entries[number].unit_computes;
  if (!reserve_steps(c, 2)) return false;
  cherry_step total = {STEP_TOTAL, expr, float_opcodes[expr->combine], .on_unit = on_unit};
  reduction->total = c->entries[number].total = add_step(c, total, NO_STEP, NO_STEP, NO_STEP);
  bool is_sum = on_unit && expr->combine == TIN_OP_ADD;
  reduction->earlier_blocks = is_sum ? add_step(c, total, NO_STEP, NO_STEP, NO_STEP) : NO_STEP;

  cherry_routine *routines = reduction->routines;
  int *factors = reduction->factors, exprs[2];
  if (tiling.depth != NO_AXIS)
    return build_factors(c, &tiling.left, 1, true, (cherry_view){tiling.view.rows, tiling.depth}, routines, factors) &&
           build_factors(c, &tiling.right, 1, true, (cherry_view){tiling.depth, tiling.view.columns}, routines + 1,
                         factors + 1);
  routines[1].view = tiling.view;
  if (tn_cherry_factors(c->kernel, expr, &exprs[0], &exprs[1]))
    return build_factors(c, exprs, 2, true, tiling.view, routines, factors);
  if (!build_factors(c, expr->src, 1, on_unit, tiling.view, routines, factors)) return false;
  factors[1] = is_sum ? add_constant(c, 1) : NO_STEP;
  routines[0].end = c->program->n_steps;
  return true;
}

static bool build_stores(compiler *c, bool at_every_point, cherry_routine *routine) {
  const tin_kernel *kernel = c->kernel;
  bool always = kernel->kind == TIN_KERNEL_SCAN || kernel->kind == TIN_KERNEL_SCATTER;
  for (int i = 0; i < kernel->n_stores; i++) {
    int store = kernel->stores[i];
    if ((always || (kernel->exprs[store].axes & cherry_inner_axes(kernel))) == at_every_point)
      need(c, store, c->entries[store].unit_computes ? ON_UNIT : ON_HOST);
  }
  return build_routine(c, c->program->tiling.view, routine);
}

static bool build_steps(compiler *c) {
  cherry_program *program = c->program;
  for (int i = 0; i < c->kernel->n_exprs; i++)
    if (cherry_is_total(&c->kernel->exprs[i]) && !build_reduction(c, i, &program->reductions[program->n_reductions++]))
      return false;
  return build_stores(c, true, &program->point_stores) && build_stores(c, false, &program->kept_stores);
}

/* A buffer stays in SRAM for the whole kernel if it fits and the kernel may read all of it. Any other comes through
 * DMA a tile at a time, as all results go. */
static void place_buffers(cherry_program *program, int64_t free_sram) {
  const tin_kernel *kernel = program->kernel;
  double points = 1;
  for (int axis = 0; axis < kernel->n_axes; axis++) points *= (double)kernel->axes[axis].size;
  int64_t used = 0;
  for (int slot = 0; slot < kernel->n_buffers; slot++) {
    double reads = 0;
    for (const cherry_step *step = program->steps; step < program->steps + program->n_steps; step++)
      if (step->kind == STEP_LOAD && step->regular && step->expr->slot == slot) reads += points;
    int64_t size = kernel->buffers[slot].size;
    bool resident = size > 0 && size <= free_sram - used && (double)size <= reads && !kernel->buffers[slot].is_symbolic;
    program->residences[slot] = resident ? used : -1;
    used += resident ? size : 0;
  }
}

static tin_status allocate_steps(cherry_program *program) {
  int64_t free_sram = CHERRY_OUTBOX;
  size_t n_lanes = 1;
  for (cherry_step *step = program->steps; step < program->steps + program->n_steps; step++) {
    if (step->on_unit)
      step->scratch = free_sram -= CHERRY_TILE;
    else
      n_lanes += step->first_lane ? 1 : CHERRY_TILE;
  }
  if (free_sram < 0) return TIN_ERR_UNSUPPORTED;
  tin_scalar *lanes = program->lanes = calloc(n_lanes, sizeof *lanes);
  if (!lanes) return TIN_ERR_MEMORY;
  for (cherry_step *step = program->steps; step < program->steps + program->n_steps; step++) {
    if (step->on_unit) continue;
    step->lanes = lanes;
    lanes += step->first_lane ? 1 : CHERRY_TILE;
  }
  place_buffers(program, free_sram);
  return TIN_OK;
}

static tin_status compile(compiler *c) {
  const tin_kernel *kernel = c->kernel;
  bool any_on_unit = false;
  for (int i = 0; i < kernel->n_exprs; i++)
    any_on_unit |= c->entries[i].unit_computes = unit_computes(c, &kernel->exprs[i]);
  if (!any_on_unit) return TIN_ERR_UNSUPPORTED;
  c->program->tiling = tn_cherry_choose_tiling(kernel);
  return build_steps(c) ? allocate_steps(c->program) : TIN_ERR_MEMORY;
}

tin_status tn_cherry_compile(cherry_program *program) {
  const tin_kernel *kernel = program->kernel;
  if (kernel->kind == TIN_KERNEL_SORT || kernel->kind == TIN_KERNEL_LOOPS) return TIN_ERR_UNSUPPORTED;
  compiler c = {program, kernel, calloc((size_t)kernel->n_exprs + 1, sizeof(entry))};
  program->reductions = calloc((size_t)kernel->n_exprs + 1, sizeof *program->reductions);
  program->residences = calloc((size_t)kernel->n_buffers + 1, sizeof *program->residences);
  tin_status status = c.entries && program->reductions && program->residences ? compile(&c) : TIN_ERR_MEMORY;
  free(c.entries);
  return status == TIN_ERR_MEMORY ? tin_fail(status, "CHERRY: out of memory compiling %s", kernel->name) : status;
}
