/* The host's share of a tile: addresses, predicates, integers, and whatever else the unit has no instruction for. */
#include "run.h"

static void count_work(cherry_run *run, const tin_expr *expr, int64_t lanes) {
  tin_cherry_counters *counters = &run->machine->counters;
  if (tn_cherry_is_float_work(run->program->kernel, expr))
    counters->host_float_ops += lanes;
  else
    counters->host_integer_ops += lanes;
}

static tin_scalar position_on_axis(const cherry_run *run, int axis, int64_t row, int64_t column) {
  int64_t down = axis == run->view.rows ? row * cherry_row_step(run->view) : 0;
  return (tin_scalar){.i = run->positions[axis] + down + (axis == run->view.columns ? column : 0)};
}

static bool may_access(cherry_run *run, const tin_expr *access, int64_t address) {
  if (address >= 0 && address < run->program->kernel->buffers[access->slot].size) return true;
  run->machine->fault =
      tin_fail(TIN_ERR_DEVICE, "CHERRY: the host's part of %s leaves its buffer", run->program->kernel->name);
  return false;
}

static void store(cherry_run *run, const tin_expr *expr, int64_t address, tin_scalar value) {
  tin_dtype dtype = run->program->kernel->buffers[expr->slot].dtype;
  void *buffer = cherry_buffer(run, expr->slot);
  if (expr->combine != TIN_OP_NONE)
    value =
        tin_op_evaluate(expr->combine, dtype, dtype, (tin_scalar[3]){tin_scalar_load(dtype, buffer, address), value});
  tin_scalar_store(dtype, buffer, address, value);
}

static tin_scalar evaluate(cherry_run *run, const tin_expr *expr, const tin_scalar *in, int64_t row, int64_t column) {
  switch (expr->op) {
  case TIN_OP_CONST: return expr->value;
  case TIN_OP_SCALAR: return run->launch->scalars[expr->slot];
  case TIN_OP_AXIS: return position_on_axis(run, expr->slot, row, column);
  case TIN_OP_LOAD:
    if ((expr->src[1] >= 0 && !in[1].i) || !may_access(run, expr, in[0].i)) return (tin_scalar){0};
    return tin_scalar_load(expr->dtype, cherry_buffer(run, expr->slot), in[0].i);
  case TIN_OP_STORE:
    if ((expr->src[2] < 0 || in[2].i) && may_access(run, expr, in[0].i)) store(run, expr, in[0].i, in[1]);
    return in[1];
  default: return tin_op_evaluate(expr->op, expr->dtype, run->program->kernel->exprs[expr->src[0]].dtype, in);
  }
}

void tn_cherry_host_step(cherry_run *run, cherry_step *step) {
  const cherry_step *operands[3] = {cherry_operand(run, step, 0), cherry_operand(run, step, 1),
                                    cherry_operand(run, step, 2)};
  cherry_settle(step);
  for (int64_t row = 0; row < step->rows; row++) {
    for (int64_t column = 0; column < step->columns; column++) {
      tin_scalar in[3] = {0};
      for (int i = 0; i < 3 && operands[i]; i++) in[i] = cherry_lane(operands[i], row, column);
      step->lanes[cherry_at(step->layout, row, column)] = evaluate(run, step->expr, in, row, column);
    }
  }
  bool is_work = !step->is_address || tn_cherry_is_float_work(run->program->kernel, step->expr);
  if (is_work && operands[0]) count_work(run, step->expr, step->rows * step->columns);
}

void tn_cherry_host_start_total(cherry_step *total) {
  tin_scalar identity = tin_op_identity(total->expr->combine, total->expr->dtype);
  for (int i = 0; i < CHERRY_TILE; i++) total->lanes[i] = identity;
  total->rows = total->columns = CHERRY_SIDE;
  cherry_settle(total);
}

void tn_cherry_host_add_to_total(cherry_run *run, cherry_step *total, const cherry_step *value, int64_t rows,
                                 int64_t columns) {
  const tin_expr *expr = total->expr;
  for (int64_t row = 0; row < rows; row++) {
    for (int64_t column = 0; column < columns; column++) {
      tin_scalar *lane = &total->lanes[cherry_at(total->layout, row, column)];
      *lane = tin_op_evaluate(expr->combine, expr->dtype, expr->dtype,
                              (tin_scalar[3]){*lane, cherry_lane(value, row, column)});
    }
  }
  count_work(run, expr, rows * columns);
}
