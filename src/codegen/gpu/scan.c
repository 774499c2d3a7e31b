/* Running totals.
 *
 * With many rows, or short ones, a thread walks a row. Otherwise a block does, a stretch at a time: each thread scans a
 * few neighbours, and the threads' totals are scanned in shared memory. Where even blocks are too few, rows are cut
 * into parts, and a first pass finds each part's total for the later parts to start from. */
#include "codegen/gpu/writer.h"

enum { PER_THREAD = 4 };

typedef struct scan {
  int expr;
  const char *type, *identity;
  tn_space kept, inner;
  int threads, n_parts;
  int64_t part_size;
  const char *part_totals;
} scan;

static const char *join(tn_writer *writer, const scan *s, const char *a, const char *b) {
  const tin_expr *expr = &writer->kernel->exprs[s->expr];
  return tn_apply_text(writer->printer, expr->combine, expr->dtype, a, b);
}

static const char *source_value(tn_writer *writer, const scan *s, tn_frame *frame) {
  return tn_print_value(writer->printer, frame, writer->kernel->exprs[s->expr].src[0]);
}

static void scan_by_threads(tn_writer *writer, scan *s) {
  int threads = TN_MIN(64, s->threads);
  tn_gpu_begin_pass(writer, tn_ceil_div(s->kept.size, threads), threads, 0);
  tn_frame frame = tn_frame_new(writer->printer);
  tn_gpu_measure(writer, &frame, &s->kept, true);
  tn_gpu_measure(writer, &frame, &s->inner, true);
  const char *row = LET("i64", "(i64)block * %d + thread", threads);
  LINE("if (%s >= %s) return;", row, s->kept.count);
  tn_gpu_place(writer, &frame, &s->kept, row);
  LINE("%s total = %s;", s->type, s->identity);
  LINE("#pragma unroll 4");
  LINE("for (%s at = 0; at < %s; at++) {", tn_counter_type(s->inner.size), s->inner.count);
  tn_gpu_place(writer, &frame, &s->inner, "at");
  LINE("total = %s;", join(writer, s, "total", source_value(writer, s, &frame)));
  tn_frame_name(&frame, s->expr, "total");
  tn_print_stores(writer->printer, &frame, writer->kernel->stores, writer->kernel->n_stores);
  LINE("}");
  tn_gpu_end_pass(writer);
}

/* Leaves in `totals[t]` the total of `mine` over threads 0 to t. */
static void scan_block(tn_writer *writer, const scan *s, const char *mine) {
  LINE("BARRIER();");
  LINE("totals[thread] = %s;", mine);
  LINE("BARRIER();");
  LINE("for (i32 reach = 1; reach < %d; reach *= 2) {", s->threads);
  const char *earlier = LET(s->type, "thread >= reach ? totals[thread - reach] : %s", s->identity);
  LINE("BARRIER();");
  LINE("totals[thread] = %s;", join(writer, s, earlier, "totals[thread]"));
  LINE("BARRIER();");
  LINE("}");
}

/* Starts a pass with a block for each part, whose points run from `begin` to `end`. */
static tn_frame begin_part(tn_writer *writer, scan *s) {
  tn_gpu_begin_pass(writer, s->kept.size * s->n_parts, s->threads, s->threads * 8);
  tn_frame frame = tn_frame_new(writer->printer);
  tn_gpu_measure(writer, &frame, &s->kept, true);
  tn_gpu_measure(writer, &frame, &s->inner, true);
  const char *type = tn_counter_type(s->inner.size), *size = tn_gpu_number(writer, s->part_size);
  if (s->kept.symbolic) LINE("if (block / %d >= %s) return;", s->n_parts, s->kept.count);
  tn_gpu_place(writer, &frame, &s->kept, TEXT("block / %d", s->n_parts));
  LINE("const i32 part = block %% %d;", s->n_parts);
  LINE("const %s begin = (%s)part * %s, end = min(begin + %s, (%s)%s);", type, type, size, size, type, s->inner.count);
  LINE("LOCAL %s *totals = (LOCAL %s *)shared;", s->type, s->type);
  LINE("%s carried = %s;", s->type, s->identity);
  return frame;
}

static void total_each_part(tn_writer *writer, scan *s) {
  s->part_totals = tn_gpu_scratch(writer, writer->kernel->exprs[s->expr].dtype, s->kept.size * s->n_parts);
  tn_frame frame = begin_part(writer, s);
  LINE("#pragma unroll 4");
  LINE("for (%s at = begin + thread; at < end; at += %d) {", tn_counter_type(s->inner.size), s->threads);
  tn_gpu_place(writer, &frame, &s->inner, "at");
  LINE("carried = %s;", join(writer, s, "carried", source_value(writer, s, &frame)));
  LINE("}");
  scan_block(writer, s, "carried");
  LINE("if (thread == 0) %s[block] = totals[%d];", s->part_totals, s->threads - 1);
  tn_gpu_end_pass(writer);
}

static void scan_stretch(tn_writer *writer, const scan *s, const tn_frame *row) {
  const tin_kernel *kernel = writer->kernel;
  int width = TN_MIN(tn_gpu_vector_width(writer, kernel->stores, kernel->n_stores, kernel->n_kept), PER_THREAD);
  tn_run runs[PER_THREAD];
  const char *running[PER_THREAD], *mine = s->identity;
  for (int i = 0; i < PER_THREAD; i++) {
    tn_run *run = &runs[i / width];
    if (i % width == 0) {
      *run = tn_gpu_run(writer, row, &s->inner, TEXT("at + thread * %d + %d", PER_THREAD, i), width, true);
      tn_gpu_load(writer, run, &kernel->exprs[s->expr].src[0], 1);
    }
    /* Points past the end come last, so whatever they add reaches no point that is stored. */
    running[i] = mine = LET(s->type, "%s", join(writer, s, mine, source_value(writer, s, &run->lanes[i % width])));
  }
  scan_block(writer, s, mine);
  const char *before = LET(s->type, "thread ? %s : carried", join(writer, s, "carried", "totals[thread - 1]"));
  LINE("carried = %s;", join(writer, s, "carried", TEXT("totals[%d]", s->threads - 1)));
  for (int i = 0; i < PER_THREAD; i++)
    tn_frame_name(&runs[i / width].lanes[i % width], s->expr, LET(s->type, "%s", join(writer, s, before, running[i])));
  for (int i = 0; i < PER_THREAD / width; i++) tn_gpu_store(writer, &runs[i], kernel->stores, kernel->n_stores);
}

static void scan_by_blocks(tn_writer *writer, scan *s) {
  s->threads = tn_power_of_two(tn_ceil_div(s->inner.size, PER_THREAD), 32, s->threads);
  int stretch = s->threads * PER_THREAD;
  int64_t wanted = TN_MIN(tn_gpu_full_load(writer) / (s->kept.size * s->threads), s->inner.size / (4 * stretch));
  s->part_size = tn_round_up(tn_ceil_div(s->inner.size, TN_MAX(wanted, 1)), stretch);
  s->n_parts = (int)tn_ceil_div(s->inner.size, s->part_size);
  if (s->n_parts > 1) total_each_part(writer, s);

  tn_frame frame = begin_part(writer, s);
  if (s->n_parts > 1) {
    LINE("for (i32 earlier = thread; earlier < part; earlier += %d) {", s->threads);
    LINE("carried = %s;", join(writer, s, "carried", TEXT("%s[block - part + earlier]", s->part_totals)));
    LINE("}");
    scan_block(writer, s, "carried");
    LINE("carried = totals[%d];", s->threads - 1);
  }
  LINE("for (%s at = begin; at < end; at += %d) {", tn_counter_type(s->inner.size), stretch);
  scan_stretch(writer, s, &frame);
  LINE("}");
  tn_gpu_end_pass(writer);
}

void tn_gpu_scan(tn_writer *writer) {
  const tin_kernel *kernel = writer->kernel;
  int axis = tn_gpu_densest_axis(writer, kernel->stores, kernel->n_stores, ~0u);
  scan s = {.kept = tn_space_of(kernel, tn_kept_axes(kernel), axis),
            .inner = tn_space_of(kernel, tn_inner_axes(kernel), -1),
            .threads = tn_gpu_block_size(writer)};
  while (kernel->exprs[s.expr].op != TIN_OP_SCAN) s.expr++;
  const tin_expr *expr = &kernel->exprs[s.expr];
  s.type = tn_type_name(expr->dtype);
  s.identity = tn_identity_text(writer->printer, expr->combine, expr->dtype);
  if (s.inner.size == 0) return;

  bool rows_are_adjacent = axis < kernel->n_kept && s.kept.size * 16 >= tn_gpu_full_load(writer);
  if (s.inner.size <= 32 || (rows_are_adjacent && s.inner.size <= 4096))
    scan_by_threads(writer, &s);
  else
    scan_by_blocks(writer, &s);
}
