/* Scatters, without atomics.
 *
 * Sorting the addresses brings each one's writes together, and one thread then applies that segment, in order. So that
 * none walks a long one, passes before it combine each aligned run of 32 writes that lies within one segment, then each
 * run of 32 such totals, and so on. A segment takes the longest runs that it covers. */
#include "codegen/gpu/sort.h"

enum { SHORT_SCATTER = 32, RUN = 32, MAX_LEVELS = 8, SHARED_ROWS = 64, SHIFTS_APART = 4 };

/* An item of level 0 is a sorted write, and one of the next level is the total of a run of them. */
typedef struct scatter {
  tn_sorter sorted;
  tn_nest shifts; /* the kept axes that only shift all addresses alike */
  tin_dtype dtype;
  bool by_items; /* neighbouring threads take neighbouring items, since the shifts lie far apart in memory */
  int width, n_levels;
  int64_t counts[MAX_LEVELS];     /* of the items in a row */
  tn_formula *totals[MAX_LEVELS]; /* in scratch memory as (row, item, shift) */

  /* Set while a pass is written. */
  tn_formula *row, *item, *shift, *keys;
  tn_packet points;
} scatter;

static const tin_expr *store_of(const tin_kernel *kernel) { return &kernel->exprs[kernel->stores[0]]; }

/* A write that does not take place has the largest key. */
static tn_formula *address_key(tn_writer *w, tn_iteration *at) {
  tn_formula *address = tn_value_at(w, at, store_of(at->kernel)->src[0]);
  return F("$ ? (i64)$ : -1", tn_value_at(w, at, store_of(at->kernel)->src[2]), address);
}

static void scatter_by_threads(tn_writer *w, const tin_kernel *kernel, tn_nest kept, tn_nest inner) {
  tn_iteration at = tn_begin_pass_by_points(w, kernel, &kept, &inner, tn_power_of_two(kept.size, 32, tn_block_size(w)));
  NOTE("scatter by threads");
  OPEN_FOR(write, tn_counter_type(inner.size), 0, inner.points, 1);
  tn_locate(w, &at, &inner, write);
  tn_store_at(w, &at, tn_stores_of(kernel));
}

/* The length of the dense rows that kept points write, one each, or 0. */
static int64_t length_of_rows(const tin_kernel *kernel) {
  const tin_expr *store = store_of(kernel), *address = &kernel->exprs[store->src[0]];
  if (kernel->n_kept != 1 || kernel->axes[0].extent >= 0) return 0;
  for (int i = 0; i < kernel->n_exprs; i++)
    if (kernel->exprs[i].op == TIN_OP_LOAD && kernel->exprs[i].slot == store->slot) return 0;
  int64_t length = tin_kernel_affine(kernel, store->src[0]).stride[0], size = length * kernel->axes[0].size;
  return address->lo >= 0 && address->hi < size && size <= kernel->buffers[store->slot].size ? length : 0;
}

/* Threads with a short row each would touch a cache line apiece, so a block's rows pass through shared memory. */
static void scatter_in_shared_rows(tn_writer *w, const tin_kernel *kernel, tn_nest inner, int length) {
  const tin_expr *store = store_of(kernel);
  tin_dtype dtype = kernel->buffers[store->slot].dtype;
  int64_t n_rows = kernel->axes[0].size, pitch = length | 1;
  tn_begin_pass(w, tn_ceil_div(n_rows, SHARED_ROWS), SHARED_ROWS, (int)(SHARED_ROWS * pitch * tin_dtype_size(dtype)));
  NOTE("scatter in shared rows");
  tn_iteration at = tn_iteration_new(w, kernel);
  tn_measure(w, &at, &inner, false);
  LET(first, I64, "(i64)$ * $", w->grid->block, SHARED_ROWS);
  LET(count, I32, "min($ - $, (i64)$)", n_rows, first, SHARED_ROWS);
  tn_formula *rows = tn_shared_as(w, dtype, 0), *stored = F("$ + $ * $", w->buffers[store->slot], first, length);
  FOR (i, U32, w->grid->thread, F("$ * $", count, length), SHARED_ROWS) {
    w->block->unroll = 8;
    DO("$[$ / $ * $ + $ % $] = $[$]", rows, i, length, pitch, i, length, stored, i);
  }
  ADD(TN_BARRIER);
  IF ("$ < $", w->grid->thread, count) {
    LET(row, I64, "$ + $", first, w->grid->thread);
    tn_move(&at, 0, row);
    OPEN_FOR(write, tn_counter_type(inner.size), 0, inner.points, 1);
    w->block->unroll = 8;
    tn_locate(w, &at, &inner, write);
    tn_formula *value = tn_value_at(w, &at, store->src[1]);
    tn_formula *element =
        F("$[$ * $ + (i32)($ - $ * $)]", rows, w->grid->thread, pitch, tn_value_at(w, &at, store->src[0]), row, length);
    IF ("$", tn_value_at(w, &at, store->src[2]))
      DO("$ = $", element, store->combine ? tn_combine_stored(w, store->combine, dtype, element, value) : value);
  }
  ADD(TN_BARRIER);
  FOR (i, U32, w->grid->thread, F("$ * $", count, length), SHARED_ROWS)
    DO("$[$] = $[$ / $ * $ + $ % $]", stored, i, rows, i, length, pitch, i, length);
}

/* Starts a pass with a thread for each packet of shifts and each item of `level`, whose `span` writes must all take
 * place and have one address. */
static void begin_pass(tn_writer *w, scatter *s, int level, int64_t span) {
  tn_sorter *sorted = &s->sorted;
  int64_t packets = s->shifts.size / s->width, total = sorted->rows.size * s->counts[level] * packets;
  tn_type type = tn_counter_type(sorted->rows.size * sorted->inner.size * s->shifts.size);
  int threads = tn_power_of_two(total / w->gpu->multiprocessors, 32, tn_block_size(w));
  tn_begin_pass(w, tn_ceil_div(total, threads), threads, 0);
  tn_iteration at = tn_iteration_new(w, sorted->kernel);
  tn_measure(w, &at, &sorted->rows, true);
  tn_measure(w, &at, &sorted->inner, true);
  tn_measure(w, &at, &s->shifts, true);
  LET(number, type, "($)$ * $ + $", type, w->grid->block, threads, w->grid->thread);
  s->shift =
      tn_constant(w, "shift", type, F("$ / $ % $ * $", number, s->by_items ? s->counts[level] : 1, packets, s->width));
  s->item = tn_constant(w, "item", type, F("$ / $ % $", number, s->by_items ? 1 : packets, s->counts[level]));
  s->row = tn_constant(w, "row", type, F("$ / $", number, packets * s->counts[level]));
  s->keys = F("$ + $ * $", sorted->keys, s->row, sorted->inner.size);
  LET(last, type, "$ * $ + $", s->item, span, span - 1);
  IF ("$ >= $ || $ >= $ || $ >= $", s->row, sorted->rows.points, last, sorted->inner.points, s->shift, s->shifts.points)
    ADD(TN_RETURN);
  IF ("!~$[$] || $[$] != $[$ * $]", s->keys, last, s->keys, last, s->keys, s->item, span) ADD(TN_RETURN);
  tn_locate(w, &at, &sorted->rows, s->row);
  s->points = tn_packet_at(w, &at, &s->shifts, s->shift, s->width, false);
}

static tn_packet write_at(tn_writer *w, const scatter *s, tn_formula *rank) {
  const tn_nest *inner = &s->sorted.inner;
  return tn_packet_moved(w, &s->points, inner, F("$[$ * $ + $]", s->sorted.positions, s->row, inner->size, rank));
}

static tn_formula *total_at(tn_writer *w, const scatter *s, int level, tn_formula *item) {
  return F("$ + ($ * $ + $) * $ + $", s->totals[level], s->row, s->counts[level], item, s->shifts.size, s->shift);
}

static void read_item(tn_writer *w, const scatter *s, int level, tn_formula *item, tn_formula **values) {
  if (level > 0) {
    tn_read_vector(w, TN_GLOBAL, total_at(w, s, level, item), s->dtype, s->width, NULL, values);
    return;
  }
  int source = store_of(s->sorted.kernel)->src[1];
  tn_packet write = write_at(w, s, item);
  tn_packet_load(w, &write, TN_ROOT(source));
  for (int lane = 0; lane < s->width; lane++) values[lane] = tn_value_at(w, &write.lanes[lane], source);
}

static void make_mutable(tn_writer *w, const scatter *s, tn_formula **results) {
  for (int lane = 0; lane < s->width; lane++)
    results[lane] = tn_mutable(w, "result", tn_type_of(s->dtype), results[lane]);
}

/* Combines `results` with the items from `first` to `end`, but for `gap` of them from `gap_start` on. With no store in
 * the loop, the loads of several items are in flight together. */
static void add_items(tn_writer *w, const scatter *s, int level, tn_formula *first, tn_formula *end,
                      tn_formula *gap_start, tn_formula *gap, tn_formula **results) {
  tn_formula *values[TN_MAX_LANES];
  FOR (i, s->item->type, first, gap ? F("$ - $", end, gap) : end, 1) {
    w->block->unroll = s->width > 1 ? 4 : 8;
    read_item(w, s, level, gap ? F("$ < $ ? $ : $ + $", i, gap_start, i, i, gap) : i, values);
    for (int lane = 0; lane < s->width; lane++)
      DO("$ = $", results[lane],
         tn_combine_stored(w, store_of(s->sorted.kernel)->combine, s->dtype, results[lane], values[lane]));
  }
}

static void total_runs(tn_writer *w, scatter *s, int level, int64_t span) {
  tn_formula *results[TN_MAX_LANES];
  s->counts[level] = s->counts[level - 1] / RUN;
  s->totals[level] = tn_take_scratch(w, s->dtype, s->sorted.rows.size * s->counts[level] * s->shifts.size);
  begin_pass(w, s, level, span);
  NOTE("totals of runs of %lld writes", (long long)span);
  LET(first, s->item->type, "$ * $", s->item, RUN);
  read_item(w, s, level - 1, first, results);
  make_mutable(w, s, results);
  add_items(w, s, level - 1, F("$ + 1", first), F("$ + $", first, RUN), NULL, NULL, results);
  tn_write_vector(w, TN_GLOBAL, total_at(w, s, level, s->item), s->dtype, s->width, results);
}

/* The thread of a segment's first write applies all of it. */
static void apply_segments(tn_writer *w, scatter *s) {
  const tin_expr *store = store_of(s->sorted.kernel);
  begin_pass(w, s, 0, 1);
  NOTE("scatter by sorted segments");
  tn_type type = s->item->type;
  tn_formula *results[TN_MAX_LANES], *first = s->item;
  IF ("$ > 0 && $[$ - 1] == $[$]", first, s->keys, first, s->keys, first) ADD(TN_RETURN);
  LET(end, type, "segment_end<$>($, $, $)", s->sorted.key_type, s->keys, first, s->sorted.inner.points);
  tn_packet write = write_at(w, s, first);
  tn_formula *targets[TN_MAX_LANES];
  int step = s->by_items ? 1 : s->width;
  for (int lane = 0; lane < s->width; lane += step) targets[lane] = tn_address_at(w, &write.lanes[lane], store);
  if (store->combine) {
    for (int lane = 0; lane < s->width; lane += step)
      tn_read_vector(w, TN_GLOBAL, targets[lane], s->dtype, step, NULL, results + lane);
    make_mutable(w, s, results);
    for (int level = 0; level < s->n_levels - 1; level++) {
      LET(first_run, type, "($ + $) / $", first, RUN - 1, RUN);
      LET(end_run, type, "max($ / $, $)", end, RUN, first_run);
      add_items(w, s, level, first, end, F("$ * $", first_run, RUN), F("($ - $) * $", end_run, first_run, RUN),
                results);
      first = first_run, end = end_run;
    }
    add_items(w, s, s->n_levels - 1, first, end, NULL, NULL, results);
  } else {
    read_item(w, s, 0, F("$ - 1", end), results);
  }
  for (int lane = 0; lane < s->width; lane += step)
    tn_write_vector(w, TN_GLOBAL, targets[lane], s->dtype, step, results + lane);
}

/* A thread finds its segment once for a packet of shifts: a vector, or else a few that lie apart. */
static void arrange_threads(tn_writer *w, scatter *s) {
  const tin_kernel *kernel = s->sorted.kernel;
  int dense = tn_densest_axis(w, kernel, tn_stores_of(kernel), ~0u), last = tn_last_axis(&s->shifts);
  s->by_items = last >= 0 && dense >= 0 && !(s->shifts.axes >> dense & 1) &&
                tin_kernel_affine(kernel, store_of(kernel)->src[0]).stride[last] > 1;
  bool are_many = s->by_items && kernel->axes[last].extent < 0 && kernel->axes[last].size % SHIFTS_APART == 0 &&
                  tn_count_points(kernel, ~0u) >= 16 * tn_full_load(w);
  s->width = are_many ? SHIFTS_APART : tn_widest_access(w, kernel, kernel->stores[0], last);
}

void tn_gpu_scatter(tn_writer *w, const tin_kernel *kernel) {
  const tin_expr *store = store_of(kernel);
  const tin_kernel_buffer *buffer = &kernel->buffers[store->slot];
  tn_nest kept = tn_nest_over(kernel, tn_kept_axes(kernel), -1),
          inner = tn_nest_over(kernel, tn_inner_axes(kernel), -1);
  if (inner.size == 0) return;
  int64_t length = length_of_rows(kernel), row_bytes = (length + 1) * tin_dtype_size(buffer->dtype);
  bool has_many_rows = kept.size >= (int64_t)w->gpu->multiprocessors * SHARED_ROWS;
  if (length > 1 && length <= 8 * inner.size && SHARED_ROWS * row_bytes <= TN_MIN(w->gpu->shared_bytes / 2, 1 << 17) &&
      has_many_rows && inner.size <= 1024) {
    scatter_in_shared_rows(w, kernel, inner, (int)length);
    return;
  }
  if (inner.size <= SHORT_SCATTER || kept.size >= tn_full_load(w)) {
    scatter_by_threads(w, kernel, kept, inner);
    return;
  }
  uint32_t rows = tin_kernel_affine(kernel, store->src[0]).irregular;
  if (store->src[2] >= 0) rows |= kernel->exprs[store->src[2]].axes;
  scatter s = {
      {kernel, tn_nest_over(kernel, kept.axes & rows, -1), inner, buffer->size <= UINT32_MAX ? U32 : U64, address_key},
      tn_nest_over(kernel, kept.axes & ~rows, -1),
      buffer->dtype,
      .n_levels = 1,
      .counts = {inner.size}};
  arrange_threads(w, &s);
  tn_sort_rows(w, &s.sorted);
  for (int64_t span = RUN; store->combine && inner.size / span >= 8; span *= RUN) total_runs(w, &s, s.n_levels++, span);
  apply_segments(w, &s);
}
