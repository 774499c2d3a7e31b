/* Scatters, which must apply the writes to one address in order, and without atomics.
 *
 * Sorting the addresses brings each one's writes together, and one thread then applies that group. */
#include "codegen/gpu/sort.h"

enum { SHORT_SCATTER = 32 };

static const tin_expr *store_of(const tin_kernel *kernel) { return &kernel->exprs[kernel->stores[0]]; }

static tn_formula *address_key(tn_writer *w, tn_iteration *at) {
  return tn_value_at(w, at, store_of(at->kernel)->src[0]);
}

static void scatter_by_threads(tn_writer *w, const tin_kernel *kernel, tn_nest kept, tn_nest inner) {
  tn_iteration at = tn_begin_pass_by_points(w, kernel, &kept, &inner, tn_power_of_two(kept.size, 32, tn_block_size(w)));
  NOTE("scatter by threads");
  OPEN_FOR(write, tn_counter_type(inner.size), 0, inner.points, 1);
  tn_locate(w, &at, &inner, write);
  tn_store_at(w, &at, tn_stores_of(kernel));
  tn_end_pass(w);
}

/* The end of the group that starts at `first`, found by doubling a step and then halving it. */
static tn_formula *find_group_end(tn_writer *w, const tn_sorter *s, tn_formula *first, tn_formula *end) {
  VAR(stop, first->type, "$ + 1", first);
  VAR(step, first->type, "1");
  tn_formula *belongs = F("$ <= $ - $ && $[$ + $ - 1] == $[$]", step, end, stop, s->keys, stop, step, s->keys, first);
  SCOPE {
    w->block = ADD(TN_LOOP, step, NULL, belongs, step);
    DO("$ += $", stop, step);
  }
  DO("$ = $ / 2", step, step);
  SCOPE {
    w->block = ADD(TN_LOOP, step, NULL, F("$ > 0", step), F("$ / 2 - $", step, step));
    DO("$ += $ ? $ : 0", stop, belongs, step);
  }
  return stop;
}

/* The group's result stays in registers. With no store among them, the loads of several writes are in flight together,
 * which matters where thousands go to one address. */
static void apply_group(tn_writer *w, const tn_sorter *s, const tn_packet *points, tn_formula *first,
                        tn_formula *stop) {
  const tin_expr *store = store_of(s->kernel);
  tin_dtype dtype = s->kernel->buffers[store->slot].dtype;
  tn_formula *results[TN_MAX_LANES];

  /* Only a write that takes place is sure to have an address inside the buffer. */
  VAR(target, tn_pointer_in(TN_GLOBAL, dtype), "$", w->buffers[store->slot]);
  VAR(rank, first->type, "$", first);
  SCOPE {
    w->block = ADD(TN_LOOP, rank, NULL, F("$ < $", rank, stop), F("1"));
    tn_packet write = tn_packet_moved(w, points, &s->inner, F("$[$]", s->positions, rank));
    IF ("!$", store->src[2] < 0 ? F("1") : tn_value_at(w, &write.lanes[0], store->src[2])) ADD(TN_CONTINUE);
    DO("$ += $", target, tn_value_at(w, &write.lanes[0], store->src[0]));
    ADD(TN_BREAK);
  }
  IF ("$ == $", rank, stop) ADD(TN_RETURN);
  tn_read_vector(w, TN_GLOBAL, target, dtype, points->width, NULL, results);
  for (int lane = 0; lane < points->width; lane++)
    results[lane] = tn_mutable(w, "result", tn_type_of(dtype), results[lane]);

  SCOPE {
    w->block = ADD(TN_LOOP, rank, NULL, F("$ < $", rank, stop), F("1"), .unroll = points->width > 1 ? 4 : 16);
    tn_packet write = tn_packet_moved(w, points, &s->inner, F("$[$]", s->positions, rank));
    tn_formula *predicate = store->src[2] < 0 ? F("1") : tn_value_at(w, &write.lanes[0], store->src[2]);
    tn_packet_load(w, &write, TN_ROOT(store->src[1]));
    for (int lane = 0; lane < write.width; lane++) {
      tn_formula *value = tn_value_at(w, &write.lanes[lane], store->src[1]);
      if (store->combine) value = tn_combine_stored(w, store->combine, dtype, results[lane], value);
      DO("$ = $ ? $ : $", results[lane], predicate, value, results[lane]);
    }
  }
  tn_write_vector(w, TN_GLOBAL, target, dtype, points->width, results);
}

/* One thread for each sorted write and each point of `shifts`. The first of a group applies all of it. */
static void scatter_groups(tn_writer *w, tn_sorter *s, tn_nest shifts) {
  const tin_kernel *kernel = s->kernel;
  int threads = tn_block_size(w), width = tn_vector_width(w, kernel, tn_stores_of(kernel), tn_last_axis(&shifts));
  if (!tn_is_contiguous(w, kernel, kernel->stores[0], tn_last_axis(&shifts), width)) width = 1;
  int64_t size = s->inner.size, n_shifts = shifts.size / width, total = s->rows.size * size * n_shifts;
  tn_type type = tn_counter_type(total * width);
  tn_begin_pass(w, tn_ceil_div(total, threads), threads, 0);
  NOTE("scatter by sorted groups");
  tn_iteration at = tn_iteration_new(w, kernel);
  tn_measure(w, &at, &s->rows, true);
  tn_measure(w, &at, &s->inner, true);
  tn_measure(w, &at, &shifts, true);
  LET(number, type, "($)$ * $ + $", type, w->grid->block, threads, w->grid->thread);
  LET(shift, type, "$ % $ * $", number, n_shifts, width);
  LET(first, type, "$ / $", number, n_shifts);
  LET(row, type, "$ / $", first, size);
  LET(end, type, "$ * $ + $", row, size, s->inner.points);
  IF ("$ >= $ || $ >= $ || $ >= $", row, s->rows.points, first, end, shift, shifts.points) ADD(TN_RETURN);
  IF ("$ % $ != 0 && $[$ - 1] == $[$]", first, size, s->keys, first, s->keys, first) ADD(TN_RETURN);
  tn_locate(w, &at, &s->rows, row);
  tn_packet points = tn_packet_at(w, &at, &shifts, shift, width, false);
  apply_group(w, s, &points, first, find_group_end(w, s, first, end));
  tn_end_pass(w);
}

void tn_gpu_scatter(tn_writer *w, const tin_kernel *kernel) {
  const tin_expr *store = store_of(kernel);
  uint32_t kept = tn_kept_axes(kernel), rows = tin_kernel_affine(kernel, store->src[0]).irregular & kept;
  tn_sorter s = {kernel, tn_nest_over(kernel, rows, -1), tn_nest_over(kernel, tn_inner_axes(kernel), -1),
                 kernel->buffers[store->slot].size <= UINT32_MAX ? U32 : U64, address_key};
  tn_nest points = tn_nest_over(kernel, kept, -1);
  if (s.inner.size == 0) return;
  if (s.inner.size <= SHORT_SCATTER || points.size >= tn_full_load(w)) {
    scatter_by_threads(w, kernel, points, s.inner);
    return;
  }
  tn_sort_rows(w, &s);
  scatter_groups(w, &s, tn_nest_over(kernel, kept & ~rows, -1));
}
