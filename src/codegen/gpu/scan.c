/* Running totals.
 *
 * With many rows, or short ones, a thread walks a row. Otherwise a block does, a tile at a time: each thread scans a
 * few neighbours, and the threads' totals are scanned in shared memory. Where even blocks are too few, rows are cut
 * into parts, and a first pass finds each part's total for the later parts to start from. */
#include "codegen/gpu/pass.h"

enum { PER_THREAD = 4 };

typedef struct scan {
  const tin_kernel *kernel;
  int expr, source;
  tn_type type;
  tn_formula *identity;
  tn_nest kept, inner;
  int threads, n_parts;
  int64_t part_size;
  tn_formula *part_totals;
  tn_formula *part, *begin, *end, *totals, *carry; /* in the open pass */
} scan;

static tn_formula *join(tn_writer *w, const scan *s, tn_formula *a, tn_formula *b) {
  return tn_operate(w, s->kernel->exprs[s->expr].combine, s->type.dtype, a, b);
}

static void add_to_carry(tn_writer *w, const scan *s, tn_formula *value) {
  DO("$ = $", s->carry, join(w, s, s->carry, value));
}

/* Opens a loop that adds points of the row to the carry. */
static void open_sweep(tn_writer *w, const scan *s, tn_iteration *at, tn_formula *start, tn_formula *end, int step) {
  OPEN_FOR(position, tn_counter_type(s->inner.size), start, end, step);
  w->block->unroll = 4;
  tn_locate(w, at, &s->inner, position);
  add_to_carry(w, s, tn_value_at(w, at, s->source));
}

static void scan_by_threads(tn_writer *w, scan *s) {
  tn_iteration at = tn_begin_pass_by_points(w, s->kernel, &s->kept, &s->inner, TN_MIN(64, s->threads));
  NOTE("scan by threads");
  s->carry = tn_mutable(w, "carry", s->type, s->identity);
  open_sweep(w, s, &at, F("0"), s->inner.points, 1);
  at.values[s->expr] = s->carry;
  tn_store_at(w, &at, tn_stores_of(s->kernel));
}

/* Leaves in `totals[t]` the total of `mine` over threads 0 to t, and gives that over all. */
static tn_formula *scan_block(tn_writer *w, const scan *s, tn_formula *mine) {
  tn_formula *thread = w->grid->thread, *own = F("$[$]", s->totals, thread);
  ADD(TN_BARRIER);
  DO("$ = $", own, mine);
  ADD(TN_BARRIER);
  FOR (reach, I32, 1, s->threads, 1) {
    w->block->step = reach;
    LET(earlier, s->type, "$ >= $ ? $[$ - $] : $", thread, reach, s->totals, thread, reach, s->identity);
    ADD(TN_BARRIER);
    DO("$ = $", own, join(w, s, earlier, own));
    ADD(TN_BARRIER);
  }
  return F("$[$]", s->totals, s->threads - 1);
}

/* Starts a pass with a block for each part, whose points go from `begin` to `end`. */
static tn_iteration begin_part(tn_writer *w, scan *s) {
  tn_begin_pass(w, s->kept.size * s->n_parts, s->threads, s->threads * 8);
  tn_cut_grid(w, s->kernel, &s->kept, 1, 1);
  tn_iteration at = tn_iteration_new(w, s->kernel);
  tn_measure(w, &at, &s->kept, true);
  tn_measure(w, &at, &s->inner, true);
  tn_type type = tn_counter_type(s->inner.size);
  tn_formula *row = F("$ / $", w->grid->block, s->n_parts);
  if (s->kept.is_symbolic)
    IF ("$ >= $", row, s->kept.points) ADD(TN_RETURN);
  tn_locate(w, &at, &s->kept, row);
  s->part = tn_constant(w, "part", I32, F("$ % $", w->grid->block, s->n_parts));
  s->begin = tn_constant(w, "begin", type, F("($)$ * $", type, s->part, s->part_size));
  s->end = tn_constant(w, "end", type, F("min($ + $, ($)$)", s->begin, s->part_size, type, s->inner.points));
  s->totals = tn_constant(w, "totals", tn_pointer_in(TN_LOCAL, s->type.dtype), tn_shared_as(w, s->type.dtype, 0));
  s->carry = tn_mutable(w, "carry", s->type, s->identity);
  return at;
}

static void total_each_part(tn_writer *w, scan *s) {
  s->part_totals = tn_take_scratch(w, s->type.dtype, s->kept.size * s->n_parts);
  tn_iteration at = begin_part(w, s);
  NOTE("totals of a scan's parts");
  SCOPE
    open_sweep(w, s, &at, F("$ + $", s->begin, w->grid->thread), s->end, s->threads);
  tn_formula *total = scan_block(w, s, s->carry);
  IF ("$ == 0", w->grid->thread) DO("$[$] = $", s->part_totals, w->grid->block, total);
}

static void scan_tile(tn_writer *w, const scan *s, const tn_iteration *row, tn_formula *first) {
  int width = TN_MIN(tn_vector_width(w, s->kernel, tn_stores_of(s->kernel), s->kernel->n_kept), PER_THREAD);
  tn_packet packets[PER_THREAD];
  tn_formula *running[PER_THREAD], *mine = s->identity, *thread = w->grid->thread;
  for (int i = 0; i < PER_THREAD; i++) {
    tn_packet *packet = &packets[i / width];
    if (i % width == 0) {
      *packet = tn_packet_at(w, row, &s->inner, F("$ + $ * $ + $", first, thread, PER_THREAD, i), width, true);
      tn_packet_load(w, packet, TN_ROOT(s->source));
    }
    /* Points past the end come last, so whatever they add reaches no point that is stored. */
    running[i] = mine = tn_let(w, s->type, join(w, s, mine, tn_value_at(w, &packet->lanes[i % width], s->source)));
  }
  tn_formula *total = scan_block(w, s, mine);
  LET(before, s->type, "$ ? $ : $", thread, join(w, s, s->carry, F("$[$ - 1]", s->totals, thread)), s->carry);
  add_to_carry(w, s, total);
  for (int i = 0; i < PER_THREAD; i++)
    packets[i / width].lanes[i % width].values[s->expr] = tn_let(w, s->type, join(w, s, before, running[i]));
  for (int i = 0; i < PER_THREAD / width; i++) tn_packet_store(w, &packets[i], tn_stores_of(s->kernel));
}

static void scan_by_blocks(tn_writer *w, scan *s) {
  s->threads = tn_power_of_two(tn_ceil_div(s->inner.size, PER_THREAD), 32, s->threads);
  int tile = s->threads * PER_THREAD;
  int64_t wanted = TN_MIN(tn_full_load(w) / (s->kept.size * s->threads), s->inner.size / (4 * tile));
  s->part_size = tn_round_up(tn_ceil_div(s->inner.size, TN_MAX(wanted, 1)), tile);
  s->n_parts = (int)tn_ceil_div(s->inner.size, s->part_size);
  if (s->n_parts > 1) total_each_part(w, s);

  tn_iteration at = begin_part(w, s);
  NOTE("scan by blocks");
  if (s->n_parts > 1) {
    FOR (earlier, I32, w->grid->thread, s->part, s->threads)
      add_to_carry(w, s, F("$[$ - $ + $]", s->part_totals, w->grid->block, s->part, earlier));
    DO("$ = $", s->carry, scan_block(w, s, s->carry));
  }
  FOR (first, tn_counter_type(s->inner.size), s->begin, s->end, tile) scan_tile(w, s, &at, first);
}

void tn_gpu_scan(tn_writer *w, const tin_kernel *kernel) {
  int axis = tn_densest_axis(w, kernel, tn_stores_of(kernel), ~0u), number = tn_find_op(kernel, TIN_OP_SCAN);
  const tin_expr *expr = &kernel->exprs[number];
  scan s = {kernel, number, expr->src[0], tn_type_of(expr->dtype), tn_identity_literal(w, expr->combine, expr->dtype)};
  s.kept = tn_nest_over(kernel, tn_kept_axes(kernel), axis);
  s.inner = tn_nest_over(kernel, tn_inner_axes(kernel), -1);
  s.threads = tn_block_size(w);
  if (s.inner.size == 0) return;
  bool rows_are_adjacent = axis < kernel->n_kept && s.kept.size * 16 >= tn_full_load(w);
  (s.inner.size <= 32 || (rows_are_adjacent && s.inner.size <= 4096) ? scan_by_threads : scan_by_blocks)(w, &s);
}
