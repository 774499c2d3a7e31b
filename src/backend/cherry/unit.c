/* Issues the instructions of each step that runs on the unit.
 *
 * Every result lands in OUTPUT, and stays there until something else needs the register. It goes to SRAM only then,
 * and only if it is still wanted: so a sum runs for as long as its factors come straight from loads. */
#include "run.h"

static void issue(cherry_run *run, cherry_opcode opcode) {
  tn_cherry_execute(run->machine, &(cherry_instruction){opcode});
}

static void issue_move(cherry_run *run, cherry_register to, cherry_register from) {
  if (to != from) tn_cherry_execute(run->machine, &(cherry_instruction){CHERRY_MOVE, to, from});
}

static void issue_access(cherry_run *run, cherry_opcode opcode, cherry_register reg, cherry_pattern sram, int64_t rows,
                         int64_t columns) {
  tn_cherry_execute(run->machine, &(cherry_instruction){opcode, reg, .rows = rows, .columns = columns, .sram = sram});
}

/* Between `values`, a tile in host memory, and the tile of SRAM at `scratch`. */
static void issue_dma(cherry_run *run, cherry_opcode direction, int64_t scratch, float *values, int64_t rows,
                      int64_t columns) {
  tn_cherry_execute(run->machine, &(cherry_instruction){direction, .rows = rows, .columns = columns,
                                                        .sram = {scratch, CHERRY_SIDE, 1}, .dram = {0, CHERRY_SIDE, 1},
                                                        .memory = {values, CHERRY_TILE}});
}

static void save_output(cherry_run *run) {
  const cherry_step *held = run->in_output;
  if (held && run->unsaved)
    issue_access(run, CHERRY_STORE, CHERRY_OUTPUT, cherry_scratch(held), held->rows, held->columns);
  run->unsaved = false;
}

static void hold(cherry_run *run, cherry_step *step) {
  run->in_output = step;
  run->unsaved = step != NULL;
}

static bool output_has(const cherry_run *run, const cherry_step *value, int64_t rows, int64_t columns) {
  return value && run->in_output == value && value->rows >= rows && value->columns >= columns;
}

/* Fills `reg` with `value`, broadcast to these lengths and zero beyond them. */
static void load_value(cherry_run *run, cherry_register reg, const cherry_step *value, int64_t rows, int64_t columns) {
  if (run->in_output == value) save_output(run);
  if (value->open_rows < rows) rows = value->open_rows;
  if (value->open_columns < columns) columns = value->open_columns;
  if (rows == 0 || columns == 0)
    issue_move(run, reg, CHERRY_ZERO);
  else
    issue_access(run, CHERRY_LOAD, reg, value->layout, rows, columns);
}

/* The same, but with anything at all beyond the lengths. */
static void load_register(cherry_run *run, cherry_register reg, const cherry_step *value, int64_t rows,
                          int64_t columns) {
  if (output_has(run, value, rows, columns))
    issue_move(run, reg, CHERRY_OUTPUT);
  else
    load_value(run, reg, value, rows, columns);
}

/* A value needs no saving once its only user has it, unless it is to serve that user for further tiles. */
static void used(cherry_run *run, const cherry_step *value, const cherry_step *user) {
  if (value == run->in_output && value->kind == STEP_COMPUTE && value->n_users == 1 && value->axes == user->axes)
    run->unsaved = false;
}

static void compute(cherry_run *run, cherry_step *step) {
  for (cherry_register reg = CHERRY_INPUT; reg <= CHERRY_WEIGHTS; reg++) {
    const cherry_step *operand = cherry_operand(run, step, (int)reg);
    if (!operand) continue;
    load_register(run, reg, operand, step->rows, step->columns);
    used(run, operand, step);
  }
  const cherry_step *condition = cherry_operand(run, step, CHERRY_OUTPUT);
  if (condition) used(run, condition, step);
  save_output(run);
  if (condition) load_register(run, CHERRY_OUTPUT, condition, step->rows, step->columns);
  issue(run, step->opcode);
  cherry_settle(step);
  hold(run, step);
}

/* Puts `value` in the tile at `scratch`, as `user` needs it. */
static void copy_to(cherry_run *run, int64_t scratch, const cherry_step *value, const cherry_step *user) {
  cherry_register reg = output_has(run, value, user->rows, user->columns) ? CHERRY_OUTPUT : CHERRY_INPUT;
  load_register(run, reg, value, user->rows, user->columns);
  used(run, value, user);
  issue_access(run, CHERRY_STORE, reg, (cherry_pattern){scratch, CHERRY_SIDE, 1}, user->rows, user->columns);
}

static void store(cherry_run *run, cherry_step *step) {
  const cherry_step *value = cherry_operand(run, step, 2);
  if (step->opcode == CHERRY_NONE) {
    copy_to(run, step->scratch, value, step);
  } else {
    tn_cherry_load(run, step, false);
    load_value(run, CHERRY_INPUT, step, step->rows, step->columns);
    load_register(run, CHERRY_WEIGHTS, value, step->rows, step->columns);
    save_output(run);
    issue(run, step->opcode);
    hold(run, step);
    save_output(run);
  }
  tn_cherry_write_back(run, step);
}

static void carry_to_unit(cherry_run *run, cherry_step *step) {
  const cherry_step *value = cherry_operand(run, step, 0);
  float values[CHERRY_TILE];
  for (int64_t row = 0; row < step->rows; row++) {
    for (int64_t column = 0; column < step->columns; column++) {
      tin_scalar lane = value ? cherry_lane(value, row, column) : (tin_scalar){.f = step->constant};
      if (value && step->expr->dtype == TIN_BOOL) lane.f = (double)lane.i;
      tin_scalar_store(TIN_FLOAT32, values, row * CHERRY_SIDE + column, lane);
    }
  }
  issue_dma(run, CHERRY_DMA_IN, step->scratch, values, step->rows, step->columns);
  cherry_settle(step);
}

static void carry_to_host(cherry_run *run, cherry_step *step) {
  float values[CHERRY_TILE] = {0};
  copy_to(run, CHERRY_OUTBOX, cherry_operand(run, step, 0), step);
  issue_dma(run, CHERRY_DMA_OUT, CHERRY_OUTBOX, values, step->rows, step->columns);
  cherry_settle(step);
  for (int64_t row = 0; row < step->rows; row++) {
    for (int64_t column = 0; column < step->columns; column++) {
      tin_scalar lane = tin_scalar_load(TIN_FLOAT32, values, row * CHERRY_SIDE + column);
      if (step->expr->dtype == TIN_BOOL) lane.i = lane.f != 0;
      step->lanes[cherry_at(step->layout, row, column)] = lane;
    }
  }
}

void tn_cherry_unit_step(cherry_run *run, cherry_step *step) {
  switch (step->kind) {
  case STEP_LOAD: tn_cherry_load(run, step, true); break;
  case STEP_COMPUTE: compute(run, step); break;
  case STEP_STORE: store(run, step); break;
  case STEP_TO_HOST: carry_to_host(run, step); break;
  default: carry_to_unit(run, step);
  }
}

/* Totals. One fills a whole tile, with the identity in the lanes that nothing is added to. */

void tn_cherry_start_total(cherry_run *run, cherry_step *total) {
  if (run->in_output != total) save_output(run);
  total->rows = total->columns = CHERRY_SIDE;
  cherry_settle(total);
  if (total->opcode == CHERRY_ADD) {
    issue_move(run, CHERRY_OUTPUT, CHERRY_ZERO);
  } else {
    float identity = (float)tin_op_identity(total->expr->combine, TIN_FLOAT32).f;
    issue_dma(run, CHERRY_DMA_IN, total->scratch, &identity, 1, 1);
    issue_access(run, CHERRY_LOAD, CHERRY_OUTPUT, (cherry_pattern){total->scratch}, CHERRY_SIDE, CHERRY_SIDE);
  }
  hold(run, total);
}

void tn_cherry_add_to_total(cherry_run *run, const cherry_reduction *reduction, int64_t shapes[2][2]) {
  cherry_step *steps = run->program->steps, *total = &steps[reduction->total];
  if (total->opcode == CHERRY_ADD) {
    load_value(run, CHERRY_INPUT, &steps[reduction->factors[0]], shapes[0][0], shapes[0][1]);
    load_value(run, CHERRY_WEIGHTS, &steps[reduction->factors[1]], shapes[1][0], shapes[1][1]);
    if (run->in_output != total) save_output(run);
    load_register(run, CHERRY_OUTPUT, total, CHERRY_SIDE, CHERRY_SIDE);
    issue(run, run->program->tiling.depth == NO_AXIS ? CHERRY_MULACC : CHERRY_MATMUL);
    hold(run, total);
    return;
  }
  /* Zero is no identity here, so only the lanes in use go back. */
  load_register(run, CHERRY_WEIGHTS, &steps[reduction->factors[0]], shapes[0][0], shapes[0][1]);
  load_register(run, CHERRY_INPUT, total, shapes[0][0], shapes[0][1]);
  save_output(run);
  issue(run, total->opcode);
  issue_access(run, CHERRY_STORE, CHERRY_OUTPUT, cherry_scratch(total), shapes[0][0], shapes[0][1]);
  hold(run, NULL);
}

void tn_cherry_join_totals(cherry_run *run, cherry_step *result, const cherry_step *a, const cherry_step *b) {
  load_register(run, CHERRY_INPUT, a, CHERRY_SIDE, CHERRY_SIDE);
  if (b)
    load_register(run, CHERRY_WEIGHTS, b, CHERRY_SIDE, CHERRY_SIDE);
  else
    issue_move(run, CHERRY_WEIGHTS, CHERRY_ZERO);
  save_output(run);
  issue(run, CHERRY_ADD);
  result->rows = result->columns = CHERRY_SIDE;
  cherry_settle(result);
  hold(run, result);
}

void tn_cherry_finish_total(cherry_run *run, cherry_step *total) {
  cherry_view view = run->program->tiling.view;
  cherry_opcode fold = total->opcode == CHERRY_ADD ? CHERRY_SUM : CHERRY_MAX;
  if (view.rows < run->program->kernel->n_kept) return;

  load_register(run, CHERRY_INPUT, total, CHERRY_SIDE, CHERRY_SIDE);
  if (run->in_output != total) save_output(run);
  issue(run, fold);
  total->rows = 1;
  hold(run, total);
  if (view.columns >= run->program->kernel->n_kept) {
    /* The one row that is left comes back as a column, to be folded in turn. */
    save_output(run);
    issue_access(run, CHERRY_LOAD, CHERRY_INPUT, (cherry_pattern){total->scratch, 1, 0}, CHERRY_SIDE, 1);
    issue(run, fold);
    total->columns = 1;
    hold(run, total);
  }
  cherry_settle(total);
}
