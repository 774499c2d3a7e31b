/* Walks a kernel's axes a tile at a time, and runs each step again whenever an axis that it varies along has moved. */
#include "run.h"

enum { SUM_BLOCK = 1024 }; /* tiles */

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

/* How many of the `remaining` positions of an axis the next tile covers. */
static int64_t next_extent(cherry_tiling tiling, int axis, int64_t remaining) {
  if (axis == tiling.view.rows && axis == tiling.view.columns && remaining >= CHERRY_SIDE)
    return least(remaining - remaining % CHERRY_SIDE, CHERRY_TILE);
  bool tiled = axis == tiling.view.rows || axis == tiling.view.columns || axis == tiling.depth;
  return tiled ? least(remaining, CHERRY_SIDE) : 1;
}

static void seek(cherry_run *run, int axis, int64_t position) {
  if (run->positions[axis] != position) run->moved_at[axis] = ++run->clock;
  run->positions[axis] = position;
  run->extents[axis] = next_extent(run->program->tiling, axis, run->sizes[axis] - position);
}

/* A sweep over the axes from `first` to `end` starts and finishes with all of them at 0. */
static bool sweep_starts(const cherry_run *run, int first, int end) {
  for (int axis = first; axis < end; axis++)
    if (run->sizes[axis] <= 0) return false;
  return true;
}

static bool sweep_goes_on(cherry_run *run, int first, int end) {
  for (int axis = end - 1; axis >= first && run->machine->fault == TIN_OK; axis--) {
    int64_t next = run->positions[axis] + run->extents[axis];
    seek(run, axis, next < run->sizes[axis] ? next : 0);
    if (next < run->sizes[axis]) return true;
  }
  return false;
}

/* The rows and columns that a value needs if it varies along `axes`. */
static void shape_of(const cherry_run *run, cherry_view view, uint32_t axes, int64_t *rows, int64_t *columns) {
  *rows = axes & cherry_bit(view.rows) ? run->extents[view.rows] / cherry_row_step(view) : 1;
  *columns = axes & cherry_bit(view.columns) ? least(run->extents[view.columns], CHERRY_SIDE) : 1;
  if (*rows == 0) *rows = 1;
}

static bool is_current(const cherry_run *run, const cherry_step *step) {
  for (uint32_t axes = step->axes; axes; axes &= axes - 1)
    if (run->moved_at[__builtin_ctz(axes)] > step->computed_at) return false;
  return step->computed_at > 0 && !(step->expr && step->expr->op == TIN_OP_STORE);
}

static void run_routine(cherry_run *run, const cherry_routine *routine) {
  run->view = routine->view;
  for (int i = routine->first; i < routine->end; i++) {
    cherry_step *step = &run->program->steps[i];
    if (is_current(run, step)) continue;
    step->computed_at = run->clock;
    if (run->in_output == step) run->in_output = NULL;
    shape_of(run, routine->view, step->first_lane ? 0 : step->axes, &step->rows, &step->columns);
    if (step->kind == STEP_HOST)
      tn_cherry_host_step(run, step);
    else
      tn_cherry_unit_step(run, step);
  }
}

static void start_total(cherry_run *run, const cherry_reduction *reduction) {
  cherry_step *total = &run->program->steps[reduction->total];
  if (total->on_unit)
    tn_cherry_start_total(run, total);
  else
    tn_cherry_host_start_total(total);
}

static void add_to_total(cherry_run *run, const cherry_reduction *reduction) {
  cherry_step *steps = run->program->steps;
  int64_t shapes[2][2];
  for (int i = 0; i < 2; i++) {
    run_routine(run, &reduction->routines[i]);
    shape_of(run, reduction->routines[i].view, UINT32_MAX, &shapes[i][0], &shapes[i][1]);
  }
  if (steps[reduction->total].on_unit)
    tn_cherry_add_to_total(run, reduction, shapes);
  else
    tn_cherry_host_add_to_total(run, &steps[reduction->total], &steps[reduction->factors[0]], shapes[0][0],
                                shapes[0][1]);
}

/* A long sum goes in blocks, so that small terms are not lost against a large total. */
static void reduce(cherry_run *run, const cherry_reduction *reduction) {
  int first = run->program->kernel->n_kept, end = run->program->kernel->n_axes;
  cherry_step *total = &run->program->steps[reduction->total], *earlier = NULL;
  int64_t n_added = 0;
  for (bool more = sweep_starts(run, first, end); more; more = sweep_goes_on(run, first, end)) {
    add_to_total(run, reduction);
    if (++n_added % SUM_BLOCK != 0 || reduction->earlier_blocks == NO_STEP) continue;
    cherry_step *blocks = &run->program->steps[reduction->earlier_blocks];
    tn_cherry_join_totals(run, blocks, total, earlier);
    earlier = blocks;
    start_total(run, reduction);
  }
  if (earlier) tn_cherry_join_totals(run, total, total, earlier);
  if (total->on_unit) tn_cherry_finish_total(run, total);
}

static void run_kept_tile(cherry_run *run) {
  const cherry_program *program = run->program;
  int first = program->kernel->n_kept, end = program->kernel->n_axes;
  const cherry_reduction *scan = NULL;
  for (const cherry_reduction *next = program->reductions; next < program->reductions + program->n_reductions; next++) {
    start_total(run, next);
    if (program->steps[next->total].expr->op == TIN_OP_SCAN)
      scan = next;
    else
      reduce(run, next);
  }

  bool has_point_stores = program->point_stores.end > program->point_stores.first;
  for (bool more = has_point_stores && sweep_starts(run, first, end); more; more = sweep_goes_on(run, first, end)) {
    if (scan) add_to_total(run, scan);
    run_routine(run, &program->point_stores);
  }
  run_routine(run, &program->kept_stores);
}

void tn_cherry_run(cherry_machine *machine, cherry_program *program, const tin_launch *launch) {
  const tin_kernel *kernel = program->kernel;
  cherry_run run = {machine, program, launch, .clock = 1};
  for (int axis = 0; axis < kernel->n_axes; axis++) {
    const tin_axis *details = &kernel->axes[axis];
    run.sizes[axis] =
        details->extent < 0 ? details->size : tin_kernel_evaluate(kernel, details->extent, launch->scalars);
    seek(&run, axis, 0);
  }
  for (int i = 0; i < program->n_steps; i++) program->steps[i].computed_at = 0;
  for (int slot = 0; slot < kernel->n_buffers; slot++) {
    if (program->residences[slot] < 0) continue;
    cherry_memory memory = cherry_buffer_memory(&run, slot);
    tn_cherry_execute(machine, &(cherry_instruction){CHERRY_DMA_IN, .rows = 1, .columns = memory.count,
                                                     .sram = {program->residences[slot], 0, 1}, .dram = {0, 0, 1},
                                                     .memory = memory});
  }
  for (bool more = sweep_starts(&run, 0, kernel->n_kept); more; more = sweep_goes_on(&run, 0, kernel->n_kept))
    run_kept_tile(&run);
}
