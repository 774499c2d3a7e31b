/* DMA between buffers and tiles.
 *
 * A tile with a regular address and no predicate, or a predicate that leaves a rectangle open as padding does, is one
 * transfer, or none if its buffer is resident. Any other, such as a gather, is one transfer for each evenly spaced run.
 */
#include "run.h"

typedef struct rectangle {
  int64_t top, left, rows, columns;
} rectangle;

static bool is_open(const cherry_step *predicate, int64_t row, int64_t column) {
  return !predicate || cherry_lane(predicate, row, column).i;
}

/* Sets the least rectangle that holds all open lanes, and tells whether they fill it. */
static bool open_rectangle(const cherry_run *run, const cherry_step *step, rectangle *open) {
  const cherry_step *predicate = cherry_operand(run, step, 1);
  *open = (rectangle){0, 0, step->rows, step->columns};
  if (!predicate) return true;
  int64_t top = step->rows, left = step->columns, bottom = 0, right = 0, count = 0;
  for (int64_t row = 0; row < step->rows; row++) {
    for (int64_t column = 0; column < step->columns; column++) {
      if (!is_open(predicate, row, column)) continue;
      if (count++ == 0) top = row;
      bottom = row + 1;
      if (column < left) left = column;
      if (column >= right) right = column + 1;
    }
  }
  *open = count ? (rectangle){top, left, bottom - top, right - left} : (rectangle){0};
  return count == open->rows * open->columns;
}

static int64_t address_at(const cherry_run *run, const cherry_step *step, int64_t row, int64_t column) {
  const cherry_step *address = cherry_operand(run, step, 0);
  if (!step->regular) return cherry_lane(address, row, column).i;
  return cherry_lane(address, 0, 0).i + cherry_at(step->strides, row, column);
}

static void move(cherry_run *run, const cherry_step *step, cherry_opcode direction, rectangle part,
                 cherry_pattern dram) {
  cherry_pattern sram = cherry_scratch(step);
  sram.start = cherry_at(sram, part.top, part.left);
  dram.start = address_at(run, step, part.top, part.left);
  tn_cherry_execute(run->machine,
                    &(cherry_instruction){direction, .rows = part.rows, .columns = part.columns, .sram = sram,
                                          .dram = dram, .memory = cherry_buffer_memory(run, step->expr->slot)});
}

static void move_runs(cherry_run *run, const cherry_step *step, cherry_opcode direction) {
  const cherry_step *predicate = cherry_operand(run, step, 1);
  for (int64_t row = 0; row < step->rows; row++) {
    for (int64_t start = 0, end = 1; start < step->columns; start = end++) {
      if (!is_open(predicate, row, start)) continue;
      int64_t stride = 0;
      for (; end < step->columns && is_open(predicate, row, end); end++) {
        int64_t gap = address_at(run, step, row, end) - address_at(run, step, row, end - 1);
        if (end > start + 1 && gap != stride) break;
        stride = gap;
      }
      move(run, step, direction, (rectangle){row, start, 1, end - start}, (cherry_pattern){.column_stride = stride});
    }
  }
}

void tn_cherry_load(cherry_run *run, cherry_step *step, bool may_be_resident) {
  rectangle open;
  bool is_rectangle = open_rectangle(run, step, &open), at_corner = is_rectangle && open.top == 0 && open.left == 0;
  int64_t residence = may_be_resident ? run->program->residences[step->expr->slot] : -1;
  cherry_settle(step);
  if (at_corner) {
    /* A load instruction zeroes what lies beyond its lengths. */
    if (open.rows < step->rows) step->open_rows = open.rows;
    if (open.columns < step->columns) step->open_columns = open.columns;
    if (open.rows == 0) return;
  } else {
    cherry_instruction clear = {CHERRY_DMA_ZERO, .rows = step->rows, .columns = step->columns,
                                .sram = cherry_scratch(step)};
    tn_cherry_execute(run->machine, &clear);
  }

  if (!is_rectangle || !step->regular) {
    move_runs(run, step, CHERRY_DMA_IN);
  } else if (at_corner && residence >= 0) {
    step->layout =
        (cherry_pattern){residence + address_at(run, step, 0, 0), step->rows > 1 ? step->strides.row_stride : 0,
                         step->columns > 1 ? step->strides.column_stride : 0};
  } else {
    move(run, step, CHERRY_DMA_IN, open, step->strides);
  }
}

void tn_cherry_write_back(cherry_run *run, const cherry_step *step) {
  rectangle open;
  if (!open_rectangle(run, step, &open) || !step->regular)
    move_runs(run, step, CHERRY_DMA_OUT);
  else if (open.rows > 0)
    move(run, step, CHERRY_DMA_OUT, open, step->strides);
}
