/* Phases, scratch memory and loops over blocks, and the choice of a schedule for each kind of kernel. */
#include "codegen/vector/writer.h"

#include <inttypes.h>

enum { FEW_TURNS = 4 }; /* a loop that is not worth compiling twice */

int64_t tn_even_block(int64_t size, int64_t limit, int64_t unit) {
  int64_t units = TN_MAX(tn_ceil_div(size, unit), 1);
  return tn_ceil_div(units, tn_ceil_div(units, TN_MAX(limit / unit, 1))) * unit;
}

int64_t tn_count_points(const tin_kernel *kernel, uint32_t axes) {
  int64_t count = 1;
  for (int axis = 0; axis < kernel->n_axes; axis++)
    if (axes >> axis & 1) count *= kernel->axes[axis].size;
  return count;
}

static void declare_arguments(tn_writer *writer) {
  tn_printer *printer = writer->printer;
  const tin_kernel *kernel = printer->kernel;
  for (int slot = 0; slot < kernel->n_buffers; slot++) {
    const char *address = slot < writer->n_given
                              ? tn_format(printer, "buffers[%d]", slot)
                              : tn_format(printer, "(void *)(shared + %zu)", writer->places[slot - writer->n_given]);
    tn_line(printer, "%s *const b%d = %s;", tn_type_name(kernel->buffers[slot].dtype), slot, address);
  }
  for (int slot = 0; slot < kernel->n_scalars; slot++) {
    bool is_float = false;
    for (int i = 0; i < kernel->n_exprs; i++)
      if (kernel->exprs[i].op == TIN_OP_SCALAR && kernel->exprs[i].slot == slot)
        is_float = tin_dtype_is_float(kernel->exprs[i].dtype);
    tn_line(printer, "const %s s%d = scalars[%d].%s;", is_float ? "f64" : "i64", slot, slot, is_float ? "f" : "i");
  }
}

tn_point tn_open_phase(tn_writer *writer, int64_t n_tasks) {
  tn_printer *printer = writer->printer;
  tn_line(printer, "QUICKLY PHASE(%s_%d) {", writer->name, writer->code->n_phases);
  writer->code->n_tasks[writer->code->n_phases++] = n_tasks;
  writer->local_bytes = TN_CACHE_LINE;
  declare_arguments(writer);
  tn_point point = tn_point_new(printer);
  for (int axis = 0; axis < printer->kernel->n_axes; axis++) {
    const tin_axis *about = &printer->kernel->axes[axis];
    if (about->extent >= 0 && printer->kernel->kind != TIN_KERNEL_LOOPS) tn_print_extent(printer, &point.scalars, axis);
    if (about->extent < 0 && about->size == 1) tn_point_move(&point, axis, "0");
  }
  tn_line(printer, "for (i64 task = first; task < last; task++) {");
  return point;
}

void tn_close_to(tn_writer *writer, int depth) {
  /* Counted beforehand: a line that finds no memory leaves the depth as it was. */
  for (int open = writer->printer->depth; open > depth; open--) tn_line(writer->printer, "}");
}

const char *tn_local_array(tn_writer *writer, const char *type, const char *name, int64_t bytes) {
  tn_line(writer->printer, "%s *const %s = (void *)(local + %zu);", type, name, writer->local_bytes);
  writer->local_bytes += (size_t)tn_round_up(bytes, TN_CACHE_LINE);
  writer->code->local_bytes = TN_MAX(writer->code->local_bytes, writer->local_bytes);
  return name;
}

size_t tn_take_shared(tn_writer *writer, int64_t bytes) {
  size_t place = writer->code->shared_bytes;
  writer->code->shared_bytes += (size_t)tn_round_up(bytes, TN_CACHE_LINE);
  return place;
}

static void add_loop(const tin_kernel *kernel, tn_nest *nest, int axis) {
  nest->loops[nest->count++] = (tn_loop){axis, 1, TN_MAX(kernel->axes[axis].size, 1)};
}

tn_nest tn_nest_over(const tin_kernel *kernel, uint32_t axes, int last) {
  tn_nest nest = {0};
  for (int axis = 0; axis < kernel->n_axes; axis++)
    if ((axes >> axis & 1) && axis != last) add_loop(kernel, &nest, axis);
  if (last >= 0 && (axes >> last & 1)) add_loop(kernel, &nest, last);
  return nest;
}

tn_loop *tn_loop_of(tn_nest *nest, int axis) {
  for (int i = 0; i < nest->count; i++)
    if (nest->loops[i].axis == axis) return &nest->loops[i];
  return NULL;
}

void tn_cut_nest(const tin_kernel *kernel, tn_nest *nest, int64_t trips) {
  for (int i = nest->count - 1; i >= 0; i--) {
    tn_loop *loop = &nest->loops[i];
    int64_t steps = TN_MAX(tn_ceil_div(kernel->axes[loop->axis].size, loop->step), 1);
    loop->block = tn_even_block(steps, trips, 1) * loop->step;
    trips /= steps;
  }
}

void tn_cut_tasks(const tin_kernel *kernel, tn_nest *nest, double cost) {
  double trips = 1;
  for (int i = 0; i < nest->count; i++)
    trips *= (double)tn_ceil_div(kernel->axes[nest->loops[i].axis].size, nest->loops[i].step);
  tn_cut_nest(kernel, nest, (int64_t)(trips / TN_MAX(cost / TN_TASK_COST, 1)));
}

static int64_t blocks_along(const tin_kernel *kernel, const tn_loop *loop) {
  return TN_MAX(tn_ceil_div(kernel->axes[loop->axis].size, loop->block), 1);
}

int64_t tn_count_blocks(const tin_kernel *kernel, const tn_nest *nest) {
  int64_t count = 1;
  for (int i = 0; i < nest->count; i++) count *= blocks_along(kernel, &nest->loops[i]);
  return count;
}

int64_t tn_block_points(const tn_nest *nest, int count) {
  int64_t points = 1;
  for (int i = 0; i < count; i++) points *= nest->loops[i].block;
  return points;
}

uint32_t tn_axes_of(const tn_nest *nest) {
  uint32_t axes = 0;
  for (int i = 0; i < nest->count; i++) axes |= 1u << nest->loops[i].axis;
  return axes;
}

tn_box tn_find_block(tn_point *point, const tn_nest *nest, const char *index) {
  tn_printer *printer = point->printer;
  tn_box box = {0};
  int64_t inside = tn_count_blocks(printer->kernel, nest);
  for (int i = 0; i < nest->count; i++) {
    const tn_loop *loop = &nest->loops[i];
    const tin_axis *axis = &printer->kernel->axes[loop->axis];
    const char *start = "0", *end = tn_print_extent(printer, &point->scalars, loop->axis);
    int64_t count = blocks_along(printer->kernel, loop);
    inside /= count;
    if (count > 1) {
      const char *type = tn_counter_type(axis->size);
      start =
          tn_let(printer, type, "(u64)%s / %" PRId64 " %% %" PRId64 " * %" PRId64, index, inside, count, loop->block);
      const char *full = tn_format(printer, "%s + %" PRId64, start, loop->block);
      bool is_full = axis->extent < 0 && (axis->size % loop->block == 0 || loop->block == loop->step);
      end = is_full ? tn_let(printer, type, "%s", full) : tn_let(printer, type, "least(%s, %s)", full, end);
    }
    box.start[loop->axis] = start;
    box.end[loop->axis] = end;
  }
  return box;
}

/* Opens a loop along the lanes whose last turn is masked, in a form that lets the compiler drop the other turns' masks.
 */
static void open_ragged_loop(tn_point *point, const tn_loop *loop, const tn_box *box, const char *counter) {
  tn_printer *printer = point->printer;
  const char *end = box->end[loop->axis], *extent = tn_print_extent(printer, &point->scalars, loop->axis);
  const char *whole_end = tn_let(printer, "i64", "least(%s, %s - %" PRId64 ")", end, extent, loop->step - 1);
  point->is_last_turn = tn_format(printer, "last%d", printer->n_variables++);
  tn_line(printer, "%s %s = %s;", tn_counter_type(printer->kernel->axes[loop->axis].size), counter,
          box->start[loop->axis]);
  tn_line(printer, "WHOLE_THEN_LAST(%s) for (; %s < (%s ? %s : %s); %s += %" PRId64 ") {", point->is_last_turn, counter,
          point->is_last_turn, end, whole_end, counter, loop->step);
}

const char *tn_open_loop(tn_point *point, const tn_loop *loop, const tn_box *box) {
  tn_printer *printer = point->printer;
  const tin_axis *axis = &printer->kernel->axes[loop->axis];
  const char *counter = box->start[loop->axis];
  bool turns_once = axis->extent < 0 && axis->size > 0 && loop->block <= loop->step;
  bool is_ragged = loop->axis == point->axis && (axis->extent >= 0 || axis->size % point->lanes != 0);
  if (loop->axis == point->axis) point->is_last_turn = NULL;
  if (!turns_once) counter = tn_format(printer, "a%d_%d", loop->axis, printer->n_variables++);
  if (!turns_once && is_ragged && axis->size > FEW_TURNS * loop->step)
    open_ragged_loop(point, loop, box, counter);
  else if (!turns_once)
    tn_line(printer, "for (%s %s = %s; %s < %s; %s += %" PRId64 ") {", tn_counter_type(axis->size), counter,
            box->start[loop->axis], counter, box->end[loop->axis], counter, loop->step);
  tn_point_move(point, loop->axis, counter);
  return counter;
}

void tn_open_block(tn_point *point, const tn_nest *nest, const char *index) {
  tn_box box = tn_find_block(point, nest, index);
  for (int i = 0; i < nest->count; i++) tn_open_loop(point, &nest->loops[i], &box);
}

void tn_fetch_ahead(tn_point *point, const int *roots, int n_roots, int axis, int64_t distance) {
  tn_printer *printer = point->printer;
  const tin_kernel *kernel = printer->kernel;
  const bool *reached = tn_reach(printer, roots, n_roots, true);
  for (int i = 0; reached && point->axis >= 0 && i < kernel->n_exprs; i++) {
    const tin_expr *load = &kernel->exprs[i];
    if (!reached[i] || load->op != TIN_OP_LOAD) continue;
    tin_affine address = tin_kernel_affine(kernel, load->src[0]);
    if (address.irregular >> point->axis & 1 || address.stride[point->axis] != 1 || address.stride[axis] == 0) continue;
    if (kernel->buffers[load->slot].size * tin_dtype_size(load->dtype) < TN_MIN_FETCHED_BYTES) continue;
    tn_line(printer, "__builtin_prefetch(b%d + %s + %" PRId64 ", 0, 2);", load->slot,
            tn_print_value(printer, &point->scalars, load->src[0]), distance * address.stride[axis]);
  }
}

static void write_loops(tn_writer *writer) {
  tn_open_phase(writer, 1);
  tn_print_loops(writer->printer);
  tn_close_to(writer, 0);
}

tin_status tn_finish_writing(tn_writer *writer) {
  tn_text *text = &writer->printer->text;
  bool failed = text->failed;
  if (!failed) {
    writer->code->text = *text;
    *text = (tn_text){0};
  }
  tn_printer_free(writer->printer);
  return failed ? tin_fail(TIN_ERR_MEMORY, "out of memory while writing the kernel %s", writer->name) : TIN_OK;
}

tin_status tn_generate_kernel(const tin_kernel *kernel, const tn_cpu *cpu, const char *name, tn_cpu_code *code) {
  static void (*const schedules[])(tn_writer *) = {
      [TIN_KERNEL_MAP] = tn_write_map,         [TIN_KERNEL_REDUCE] = tn_write_reduce,
      [TIN_KERNEL_ROWS] = tn_write_rows,       [TIN_KERNEL_CONTRACTION] = tn_write_contraction,
      [TIN_KERNEL_SCAN] = tn_write_scan,       [TIN_KERNEL_SORT] = tn_write_sort,
      [TIN_KERNEL_SCATTER] = tn_write_scatter, [TIN_KERNEL_LOOPS] = write_loops,
  };
  *code = (tn_cpu_code){0};
  tn_printer printer = {.kernel = kernel, .dialect = TN_DIALECT_C};
  tn_writer writer = {.printer = &printer, .cpu = cpu, .name = name, .code = code, .n_given = kernel->n_buffers};
  schedules[kernel->kind](&writer);
  return tn_finish_writing(&writer);
}
