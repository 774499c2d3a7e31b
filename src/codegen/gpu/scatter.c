/* Scatters, which must apply the writes to one address in order, and without atomics.
 *
 * Sorting the addresses brings each one's writes together, and one thread then applies that group. */
#include "codegen/gpu/sort.h"
#include "codegen/scalar_ops.h"

enum { SHORT_SCATTER = 32 };

static const tin_expr *store_of(const tin_kernel *kernel) { return &kernel->exprs[kernel->stores[0]]; }

static const char *address_key(tn_writer *writer, tn_frame *frame) {
  return tn_print_value(writer->printer, frame, store_of(writer->kernel)->src[0]);
}

static void scatter_by_threads(tn_writer *writer, tn_space kept, tn_space inner) {
  int threads = tn_power_of_two(kept.size, 32, tn_gpu_block_size(writer));
  tn_gpu_begin_pass(writer, tn_ceil_div(kept.size, threads), threads, 0);
  tn_frame frame = tn_frame_new(writer->printer);
  tn_gpu_measure(writer, &frame, &kept, true);
  tn_gpu_measure(writer, &frame, &inner, true);
  const char *point = LET("i64", "(i64)block * %d + thread", threads);
  LINE("if (%s >= %s) return;", point, kept.count);
  tn_gpu_place(writer, &frame, &kept, point);
  LINE("for (%s at = 0; at < %s; at++) {", tn_counter_type(inner.size), inner.count);
  tn_gpu_place(writer, &frame, &inner, "at");
  tn_print_stores(writer->printer, &frame, writer->kernel->stores, 1);
  LINE("}");
  tn_gpu_end_pass(writer);
}

/* Declares `stop`, the end of the group that starts at `first`, by doubling a step and then halving it. */
static void find_group_end(tn_writer *writer, const tn_sorter *s, const char *type) {
  const char *belongs = TEXT("step <= end - stop && %s[stop + step - 1] == %s[first]", s->keys, s->keys);
  LINE("%s stop = first + 1, step = 1;", type);
  LINE("for (; %s; step *= 2) stop += step;", belongs);
  LINE("for (step /= 2; step > 0; step /= 2) stop += %s ? step : 0;", belongs);
}

/* The write at the sorted place `at`. Sets `gate` to its condition. */
static tn_run write_at(tn_writer *writer, const tn_sorter *s, const tn_run *points, const char **gate) {
  int condition = store_of(writer->kernel)->src[2];
  tn_run run = tn_gpu_move_run(writer, points, &s->inner, TEXT("%s[at]", s->positions));
  *gate = condition < 0 ? "true" : tn_print_value(writer->printer, &run.lanes[0], condition);
  return run;
}

/* The group's result stays in registers. With no store among them, the loads of several writes are in flight together,
 * which matters where thousands go to one address. */
static void apply_group(tn_writer *writer, const tn_sorter *s, const tn_run *points, const char *type) {
  const tin_expr *store = store_of(writer->kernel);
  tin_dtype dtype = writer->kernel->buffers[store->slot].dtype;
  const char *gate, *results[TN_MAX_LANES];

  /* Only a write that takes place is sure to have an address inside the buffer. */
  LINE("GLOBAL %s *target = b%d;", tn_type_name(dtype), store->slot);
  LINE("%s at = first;", type);
  LINE("for (; at < stop; at++) {");
  tn_run run = write_at(writer, s, points, &gate);
  LINE("if (!%s) continue;", gate);
  LINE("target += %s;", tn_print_value(writer->printer, &run.lanes[0], store->src[0]));
  LINE("break;");
  LINE("}");
  LINE("if (at == stop) return;");
  tn_gpu_read_vector(writer, "GLOBAL", "target", dtype, points->width, NULL, results);
  for (int lane = 0; lane < points->width; lane++) {
    LINE("%s result%d = %s;", tn_type_name(dtype), lane, results[lane]);
    results[lane] = TEXT("result%d", lane);
  }

  LINE("#pragma unroll %d", points->width > 1 ? 4 : 16);
  LINE("for (; at < stop; at++) {");
  run = write_at(writer, s, points, &gate);
  tn_gpu_load(writer, &run, &store->src[1], 1);
  for (int lane = 0; lane < run.width; lane++) {
    const char *value = tn_print_value(writer->printer, &run.lanes[lane], store->src[1]);
    if (store->combine != TIN_OP_NONE)
      value = tn_combine_stored(writer->printer, store->combine, dtype, results[lane], value);
    LINE("%s = %s ? %s : %s;", results[lane], gate, value, results[lane]);
  }
  LINE("}");
  tn_gpu_write_vector(writer, "GLOBAL", "target", dtype, points->width, results);
}

/* One thread for each sorted write and each point of `shifts`. The first of a group applies all of it. */
static void scatter_groups(tn_writer *writer, tn_sorter *s, tn_space shifts) {
  int threads = tn_gpu_block_size(writer);
  int width = tn_gpu_vector_width(writer, writer->kernel->stores, 1, tn_space_last(&shifts));
  if (!tn_gpu_is_contiguous(writer, writer->kernel->stores[0], tn_space_last(&shifts), width)) width = 1;
  int64_t total = s->rows.size * s->inner.size * shifts.size / width;
  const char *size = tn_gpu_number(writer, s->inner.size), *n_shifts = tn_gpu_number(writer, shifts.size / width);
  const char *type = tn_counter_type(total * width);
  tn_gpu_begin_pass(writer, tn_ceil_div(total, threads), threads, 0);
  tn_frame frame = tn_frame_new(writer->printer);
  tn_gpu_measure(writer, &frame, &s->rows, true);
  tn_gpu_measure(writer, &frame, &s->inner, true);
  tn_gpu_measure(writer, &frame, &shifts, true);
  LINE("const %s number = (%s)block * %d + thread, shift = number %% %s * %d;", type, type, threads, n_shifts, width);
  LINE("const %s first = number / %s, row = first / %s, end = row * %s + %s;", type, n_shifts, size, size,
       s->inner.count);
  LINE("if (row >= %s || first >= end || shift >= %s) return;", s->rows.count, shifts.count);
  LINE("if (first %% %s != 0 && %s[first - 1] == %s[first]) return;", size, s->keys, s->keys);
  tn_gpu_place(writer, &frame, &s->rows, "row");
  tn_run points = tn_gpu_run(writer, &frame, &shifts, "shift", width, false);
  find_group_end(writer, s, type);
  apply_group(writer, s, &points, type);
  tn_gpu_end_pass(writer);
}

void tn_gpu_scatter(tn_writer *writer) {
  const tin_kernel *kernel = writer->kernel;
  const tin_expr *store = store_of(kernel);
  uint32_t kept = tn_kept_axes(kernel), rows = tin_kernel_affine(kernel, store->src[0]).irregular & kept;
  tn_sorter s = {.rows = tn_space_of(kernel, rows, -1),
                 .inner = tn_space_of(kernel, tn_inner_axes(kernel), -1),
                 .key_dtype = kernel->buffers[store->slot].size <= UINT32_MAX ? TIN_UINT32 : TIN_UINT64,
                 .key = address_key};
  tn_space points = tn_space_of(kernel, kept, -1);
  if (s.inner.size == 0) return;
  if (s.inner.size <= SHORT_SCATTER || points.size >= tn_gpu_full_load(writer)) {
    scatter_by_threads(writer, points, s.inner);
    return;
  }
  tn_gpu_sort_rows(writer, &s);
  scatter_groups(writer, &s, tn_space_of(kernel, kept & ~rows, -1));
}
