/* SCAN, SORT and SCATTER kernels, which walk their one inner axis in order. Tasks share out the kept points, and
 * vectors, where there are any, lie along a kept axis or along a scan's own. */
#include "codegen/vector/phase.h"

enum { SHARED_CACHE_BYTES = 8 << 20, WRITES_AHEAD = 8 };

/* Returns the counter. */
static tn_formula *open_inner_loop(tn_writer *w, tn_simd *at) {
  const tin_kernel *kernel = at->first.kernel;
  tn_nest inner = tn_nest_over(kernel, tn_inner_axes(kernel), -1);
  if (at->axis == kernel->n_kept) inner.loops[0].step = at->lanes;
  tn_open_block(w, at, &inner, F("0"));
  return at->first.counters[kernel->n_kept];
}

/* Opens the phase, and gives its `vectors` and the nest of the kept axes. Along the vectors, a task takes at least
 * `least_share` points. */
static tn_simd open_tasks(tn_writer *w, const tin_kernel *kernel, tn_vector_choice vectors, int64_t least_share,
                          tn_nest *kept) {
  *kept = tn_nest_over(kernel, tn_kept_axes(kernel), vectors.axis);
  tn_loop *loop = tn_loop_of(kept, vectors.axis);
  if (loop) loop->step = vectors.lanes;
  tn_cut_tasks(kernel, kept, vectors.cost);
  if (loop) {
    int64_t share = tn_ceil_div(kernel->axes[vectors.axis].size, w->cpu->threads);
    loop->block = TN_MAX(loop->block, tn_round_up(TN_MAX(TN_MIN(share, 16 * loop->step), least_share), loop->step));
  }
  tn_simd task = tn_open_phase_by_blocks(w, kernel, kept);
  task.walks_in_order = true;
  return tn_simd_along(w, &task, vectors.axis, vectors.lanes);
}

/* Scanning within a vector regroups the terms, which may only change how they round in float64. */
static bool can_regroup(const tin_expr *scan) {
  bool is_exact = !tin_dtype_is_float(scan->dtype) && scan->dtype != TIN_BOOL;
  return is_exact || (scan->dtype == TIN_FLOAT32 && scan->combine == TIN_OP_ADD);
}

void tn_write_scan(tn_writer *w, const tin_kernel *kernel) {
  int number = tn_find_op(kernel, TIN_OP_SCAN);
  const tin_expr *scan = &kernel->exprs[number];
  /* A running sum cannot be blocked, so it is kept in float64 instead. */
  tin_dtype wide = scan->dtype == TIN_FLOAT32 && scan->combine == TIN_OP_ADD ? TIN_FLOAT64 : scan->dtype;
  tn_vector_choice vectors =
      tn_choose_vectors(w, kernel, scan->axes & (can_regroup(scan) ? UINT32_MAX : tn_kept_axes(kernel)));
  if (wide == TIN_FLOAT64 && vectors.axis >= 0) vectors.lanes = w->cpu->vector_bytes / 8;

  tn_nest kept;
  tn_simd at = open_tasks(w, kernel, vectors, 1, &kept);
  tn_open_block(w, &at, &kept, w->phase->task);
  tn_type type = tn_simd_type(&at, wide);
  tn_formula *identity = tn_simd_splat(w, &at, wide, tn_identity_literal(w, scan->combine, wide));
  VAR(running, type, "$", identity);
  open_inner_loop(w, &at);
  tn_formula *next = tn_simd_convert(w, &at, wide, scan->dtype, tn_simd_value(w, &at, scan->src[0]));
  if (at.axis == kernel->n_kept) {
    NOTE("scan within a vector");
    next = tn_let(w, type, next);
    for (int distance = 1; distance < at.lanes; distance *= 2) {
      tn_formula *earlier = F("shift<$, $>($, $)", distance, type, next, identity);
      next = tn_let(w, type, tn_simd_operate(w, &at, scan->combine, wide, earlier, next));
    }
    DO("$ = splat<$>($[$])", running, type, running, at.lanes - 1);
  }
  DO("$ = $", running, tn_simd_operate(w, &at, scan->combine, wide, running, next));
  tn_formula *result = tn_simd_convert(w, &at, scan->dtype, wide, running);
  tn_simd_set(&at, number, tn_let(w, tn_simd_type(&at, scan->dtype), result));
  tn_simd_store(w, &at, tn_stores_of(kernel));
}

void tn_write_sort(tn_writer *w, const tin_kernel *kernel) {
  int number = tn_find_op(kernel, TIN_OP_ARGSORT), axis = kernel->n_kept;
  tn_type word = tin_dtype_size(kernel->exprs[kernel->exprs[number].src[0]].dtype) == 8 ? U64 : U32;
  int64_t length = kernel->axes[axis].size;

  tn_nest kept;
  double cost = 30.0 * (double)tn_count_points(kernel, UINT32_MAX);
  tn_simd row = open_tasks(w, kernel, (tn_vector_choice){-1, 1, cost}, 1, &kept);
  tn_formula *keys = tn_take_local(w, "keys", word, 2 * length * tin_dtype_size(word.dtype));
  tn_formula *order = tn_take_local(w, "order", I32, 2 * length * 4);
  tn_open_block(w, &row, &kept, w->phase->task);
  SCOPE {
    tn_simd at = tn_simd_copy(w, &row);
    tn_formula *position = open_inner_loop(w, &at);
    DO("$[$] = $", keys, position, tn_sort_key(w, &at.first));
  }
  LET(sorted, tn_pointer_to_const(I32), "sort<$>($, $, $)", word, keys, order, tn_extent(w, &row.first, axis));
  tn_simd_set(&row, number, F("$[$]", sorted, open_inner_loop(w, &row)));
  tn_simd_store(w, &row, tn_stores_of(kernel));
}

/* Opens the loop along one written row, and prefetches for a later write. */
static void open_prefetching_row(tn_writer *w, tn_simd *at, const tn_loop *loop, const tn_box *box) {
  const tin_kernel *kernel = at->first.kernel;
  const tin_expr *store = &kernel->exprs[kernel->stores[0]];
  int axis = kernel->n_kept;
  tn_simd later = tn_simd_along(w, at, -1, 1);
  tn_formula *extent = tn_extent(w, &at->first, axis);
  tn_simd_move(w, &later, axis, F("min((i64)$ + $, $ - 1)", at->first.counters[axis], WRITES_AHEAD, extent));
  tn_simd_hoist(w, &later, TN_ROOT(store->src[0]), 1u << loop->axis);
  tn_simd_move(w, &later, loop->axis, tn_open_loop(w, at, loop, box));
  DO("prefetch($, 0, 2)", tn_address_at(w, &later.first, store));
}

void tn_write_scatter(tn_writer *w, const tin_kernel *kernel) {
  tn_vector_choice vectors = tn_choose_vectors(w, kernel, tn_kept_axes(kernel));
  /* Threads that split the short rows of a table in cache would take its lines from each other. */
  const tin_kernel_buffer *table = &kernel->buffers[kernel->exprs[kernel->stores[0]].slot];
  int size = tin_dtype_size(table->dtype);
  bool is_cached = table->size * size <= SHARED_CACHE_BYTES;
  tn_nest kept;
  tn_simd at = open_tasks(w, kernel, vectors, is_cached ? 8 * TN_CACHE_LINE / size : 1, &kept);
  tn_box box = tn_find_block(w, &at, &kept, w->phase->task);
  /* The loop over vectors goes inside the ordered one, so that it runs along whole rows. */
  int n_outside = kept.count - (vectors.axis >= 0);
  for (int i = 0; i < n_outside; i++) tn_open_loop(w, &at, &kept.loops[i], &box);
  open_inner_loop(w, &at);
  if (vectors.axis >= 0) {
    tn_simd_hoist(w, &at, tn_stores_of(kernel), 1u << vectors.axis);
    if (table->size * size < TN_MIN_PREFETCHED_BYTES)
      tn_open_loop(w, &at, &kept.loops[n_outside], &box);
    else
      open_prefetching_row(w, &at, &kept.loops[n_outside], &box);
    tn_prefetch_ahead(w, &at, tn_stores_of(kernel), kernel->n_kept, WRITES_AHEAD);
  }
  tn_simd_store(w, &at, tn_stores_of(kernel));
}
