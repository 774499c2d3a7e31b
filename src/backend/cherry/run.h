/* One launch of a Cherry program: where the sweep stands, and what the files that issue instructions share. */
#ifndef TN_CHERRY_RUN_H
#define TN_CHERRY_RUN_H

#include "program.h"

typedef struct cherry_run {
  cherry_machine *machine;
  cherry_program *program;
  const tin_launch *launch;
  /* For each axis: the current tile covers `extents` positions from `positions` on, since the time `moved_at`. */
  int64_t sizes[TIN_MAX_AXES], positions[TIN_MAX_AXES], extents[TIN_MAX_AXES], moved_at[TIN_MAX_AXES];
  int64_t clock;
  cherry_view view;
  cherry_step *in_output; /* whose value the OUTPUT register holds, if any */
  bool unsaved;           /* and it is not in SRAM yet */
} cherry_run;

static inline cherry_step *cherry_operand(const cherry_run *run, const cherry_step *step, int i) {
  return step->operands[i] == NO_STEP ? NULL : &run->program->steps[step->operands[i]];
}

static inline tin_scalar cherry_lane(const cherry_step *step, int64_t row, int64_t column) {
  return step->lanes[cherry_at(step->layout, row, column)];
}

static inline void *cherry_buffer(const cherry_run *run, int slot) {
  return (char *)run->launch->buffers[slot].base + run->launch->buffers[slot].offset;
}

static inline cherry_memory cherry_buffer_memory(const cherry_run *run, int slot) {
  return (cherry_memory){cherry_buffer(run, slot), run->program->kernel->buffers[slot].size};
}

static inline cherry_pattern cherry_scratch(const cherry_step *step) {
  return (cherry_pattern){step->scratch, CHERRY_SIDE, 1};
}

/* Notes that the value of `step` is in its own tile, and is broadcast along any side of length 1. */
static inline void cherry_settle(cherry_step *step) {
  step->layout = (cherry_pattern){step->scratch, step->rows > 1 ? CHERRY_SIDE : 0, step->columns > 1};
  step->open_rows = step->open_columns = CHERRY_SIDE;
}

/* host.c */
void tn_cherry_host_step(cherry_run *run, cherry_step *step);
void tn_cherry_host_start_total(cherry_step *total);
void tn_cherry_host_add_to_total(cherry_run *run, cherry_step *total, const cherry_step *value, int64_t rows,
                                 int64_t columns);

/* transfer.c: DMA between a buffer and the tile of `step`, which is a LOAD or a STORE. */
void tn_cherry_load(cherry_run *run, cherry_step *step, bool may_be_resident);
void tn_cherry_write_back(cherry_run *run, const cherry_step *step);

/* unit.c */
void tn_cherry_unit_step(cherry_run *run, cherry_step *step);
void tn_cherry_start_total(cherry_run *run, cherry_step *total);
/* `shapes` has the rows and the columns of each factor's tile. */
void tn_cherry_add_to_total(cherry_run *run, const cherry_reduction *reduction, int64_t shapes[2][2]);
/* Sets `result` to the sum of two totals. `b` may be NULL, for zero. */
void tn_cherry_join_totals(cherry_run *run, cherry_step *result, const cherry_step *a, const cherry_step *b);
void tn_cherry_finish_total(cherry_run *run, cherry_step *total);

#endif
