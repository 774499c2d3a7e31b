/* Reductions, and rows of dependent reductions such as softmax.
 *
 * A team of threads shares each kept point: its members stride through the inner axes and then combine what they have.
 * Threads lie side by side along whichever axis memory is dense in. A row short enough stays in registers from one
 * reduction to the next, so it is read once. Where one sweep does and kept points are too few to fill the device,
 * several teams take a part each and a second pass finishes. */
#include "codegen/gpu/pass.h"

enum { MAX_HELD = 32, MAX_TOTALS = 36, SHORTEST_PEELED = 8192, EXCHANGE_BYTES = 16384, LONGEST_CHAIN = 2048 };
enum { SHORTEST_PIECE = 32 }; /* of a row, in elements, that neighbouring threads share well */

/* The accumulator of one REDUCE for one lane of the kept packet. */
typedef struct total {
  int reduce, lane;
  tn_formula *variable;
} total;

typedef struct team {
  const tin_kernel *kernel;
  tn_nest kept, inner;
  int kept_width, inner_width; /* one of them is 1 */
  int size, threads, n_parts;
  bool is_adjacent; /* the members are neighbouring threads; else neighbours belong to different teams */
  bool one_sweep;   /* nothing that varies along the row waits for a REDUCE */
  bool broadcasts;  /* every member needs the totals, and not only the first */

  /* Set while a pass is written. */
  int shared_bytes;
  tn_formula *member, *part, *position;
  tn_formula *head; /* the points of a peeled row before its first aligned vector */
  tn_packet point;
  tn_packet *held; /* the member's share of the row, if it stays in registers */
  total *totals;   /* that are being accumulated */
  int n_held, n_totals;
} team;

static tin_dtype dtype_of(const team *t, const total *sum) { return t->kernel->exprs[sum->reduce].dtype; }

static int count_reduces(const tin_kernel *kernel) {
  int count = 0;
  for (int i = 0; i < kernel->n_exprs; i++) count += kernel->exprs[i].op == TIN_OP_REDUCE;
  return count;
}

static void begin_pass(tn_writer *w, team *t) {
  int n_teams = t->threads / t->size, stride = t->is_adjacent ? 1 : n_teams;
  int most_totals = count_reduces(t->kernel) * t->kept_width;
  int span = n_teams * t->kept_width;
  t->totals = NEW(total, most_totals);
  bool shuffles_suffice = t->size == 1 || t->size * stride <= w->syntax->warp;
  t->shared_bytes = shuffles_suffice ? 0 : TN_MIN(t->threads * 8 * most_totals, EXCHANGE_BYTES);
  tn_begin_pass(w, tn_ceil_div(t->kept.size, span) * t->n_parts, t->threads, t->shared_bytes);

  tn_iteration at = tn_iteration_new(w, t->kernel);
  tn_measure(w, &at, &t->kept, true);
  tn_measure(w, &at, &t->inner, false);
  tn_type type = tn_counter_type(t->kept.size);
  tn_formula *thread = w->grid->thread, *block = w->grid->block;
  tn_formula *groups = tn_count_spans(w, t->kernel, &t->kept, span);
  LET(first, type, "($)($ % $) * $", type, block, groups, span);
  if (t->kept.is_symbolic)
    IF ("$ >= $", first, t->kept.points) ADD(TN_RETURN);
  t->part = tn_constant(w, "part", I32, F("$ / $", block, groups));
  t->member = tn_constant(w, "member", I32, F("$ / $ % $", thread, stride, t->size));
  t->position =
      tn_let(w, type, F("$ + $ / $ % $ * $", first, thread, t->is_adjacent ? t->size : 1, n_teams, t->kept_width));
  t->point = tn_packet_at(w, &at, &t->kept, t->position, t->kept_width, t->kept.size / t->kept_width % n_teams != 0);
  const tin_expr *address = t->inner.count ? w->grid->peeled[tn_last_axis(&t->inner)] : NULL;
  if (!address) return;
  at = tn_iteration_copy(w, &t->point.lanes[0]);
  tn_move(&at, tn_last_axis(&t->inner), F("0"));
  t->head = tn_constant(w, "head", I32,
                        F("-$ & $", tn_value_at(w, &at, (int)(address - t->kernel->exprs)), t->inner_width - 1));
}

/* Declares the totals of each REDUCE that has no value yet and waits for no other. False if there is none. */
static bool declare_ready_totals(tn_writer *w, team *t) {
  bool *waits = NEW(bool, t->kernel->n_exprs);
  t->n_totals = 0;
  for (int i = 0; i < t->kernel->n_exprs; i++) {
    const tin_expr *expr = &t->kernel->exprs[i];
    if (t->point.lanes[0].values[i]) continue;
    for (int s = 0; s < 3; s++) waits[i] |= expr->src[s] >= 0 && waits[expr->src[s]];
    if (expr->op != TIN_OP_REDUCE) continue;
    for (int lane = 0; !waits[i] && lane < t->kept_width; lane++) {
      tn_formula *identity = tn_identity_literal(w, expr->combine, expr->dtype);
      t->totals[t->n_totals++] = (total){i, lane, tn_mutable(w, "total", tn_type_of(expr->dtype), identity)};
    }
    waits[i] = true;
  }
  return t->n_totals > 0;
}

static void add_to(tn_writer *w, const team *t, const total *sum, tn_formula *value) {
  const tin_expr *expr = &t->kernel->exprs[sum->reduce];
  DO("$ = $", sum->variable, tn_operate(w, expr->combine, expr->dtype, sum->variable, value));
}

/* Combines each total over the `count` threads that lie `stride` apart, as many totals at a time as there is room for.
 */
static void exchange(tn_writer *w, const team *t, int stride, int count) {
  int slot_bytes = t->threads * 8, room = t->shared_bytes / slot_bytes;
  LET(leader, I32, "$ & ~$", w->grid->thread, (count - 1) * stride);
  for (int first = 0; first < t->n_totals; first += room) {
    const total *sums = t->totals + first;
    int n_sums = TN_MIN(room, t->n_totals - first);
    ADD(TN_BARRIER);
    for (int i = 0; i < n_sums; i++)
      DO("$[$] = $", tn_shared_as(w, dtype_of(t, &sums[i]), i * slot_bytes), w->grid->thread, sums[i].variable);
    ADD(TN_BARRIER);
    IF ("$", t->broadcasts ? NULL : F("$ == $", w->grid->thread, leader))
      for (int i = 0; i < n_sums; i++) {
        tn_formula *slot = tn_shared_as(w, dtype_of(t, &sums[i]), i * slot_bytes);
        DO("$ = $[$]", sums[i].variable, slot, leader);
        FOR (other, I32, 1, count, 1) add_to(w, t, &sums[i], F("$[$ + $ * $]", slot, leader, other, stride));
      }
  }
}

/* Makes the whole team's totals the values of their REDUCEs. */
static void combine(tn_writer *w, team *t) {
  int stride = t->is_adjacent ? 1 : t->threads / t->size, end = stride * t->size;
  for (; stride < TN_MIN(end, w->syntax->warp); stride *= 2)
    for (const total *sum = t->totals; sum < t->totals + t->n_totals; sum++) {
      LET(other, sum->variable->type, "shuffle_xor($, $, $)", tn_word(w, "~0u"), sum->variable, stride);
      add_to(w, t, sum, other);
    }
  for (; stride < end; stride *= 16) exchange(w, t, stride, TN_MIN(end / stride, 16));
  for (const total *sum = t->totals; sum < t->totals + t->n_totals; sum++)
    t->point.lanes[sum->lane].values[sum->reduce] = sum->variable;
}

/* Opens a loop over the member's share of the inner axes, and gives the points of one iteration. A peeled row takes two
 * loops: over its aligned vectors, and with `at_edges` over the points before and after them. */
static tn_packet open_sweep(tn_writer *w, const team *t, bool at_edges) {
  tn_type type = tn_counter_type(t->inner.size);
  int width = at_edges ? 1 : t->inner_width, step = t->size * width;
  tn_formula *start = F("$ * $ + $ * $", t->part, step, t->member, width), *end = t->inner.points;
  tn_formula *body = t->head ? F("($ - $) / $ * $", end, t->head, t->inner_width, t->inner_width) : NULL;
  OPEN_FOR(i, type, start, !body ? end : at_edges ? F("$ - $", end, body) : body, step * t->n_parts);
  w->block->unroll = at_edges || t->n_totals > MAX_TOTALS / 2 || t->kernel->n_exprs > 300 ? 1
                     : t->kernel->n_exprs > 100                                           ? 2
                                                                                          : 4;
  if (body) i = at_edges ? F("$ < $ ? $ : $ + $", i, t->head, i, i, body) : F("$ + $", t->head, i);
  if (t->kept_width > 1) return tn_packet_moved(w, &t->point, &t->inner, i);
  return tn_packet_at(w, &t->point.lanes[0], &t->inner, i, width, false);
}

static int count_sweeps(const team *t) { return t->n_held || t->inner.size == 0 ? 0 : t->head ? 2 : 1; }

static void hold_row(tn_writer *w, team *t) {
  int step = t->size * t->inner_width;
  t->n_held = (int)tn_ceil_div(t->inner.size, step);
  t->held = NEW(tn_packet, t->n_held);
  for (int i = 0; i < t->n_held; i++)
    t->held[i] = tn_packet_at(w, &t->point.lanes[0], &t->inner, F("$ * $ + $", t->member, t->inner_width, i * step),
                              t->inner_width, (i + 1) * step > t->inner.size);
}

/* Computes what is the same along the whole row and can be known by now. This comes before the members next wait for
 * each other, so none reads a value that another has already overwritten in place. */
static void hoist_row_constants(tn_writer *w, team *t) {
  for (int lane = 0; lane < t->kept_width; lane++)
    for (int i = 0; i < t->kernel->n_stores; i++)
      tn_hoist(w, &t->point.lanes[lane], t->kernel->stores[i], t->inner.axes);
  for (int i = 0; i < t->n_held; i++)
    for (int lane = 0; lane < t->inner_width; lane++)
      tn_borrow(t->kernel, t->held[i].lanes[lane].values, t->point.lanes[0].values, t->inner.axes);
}

static void accumulate(tn_writer *w, const team *t, tn_packet *packet, tn_formula *valid) {
  for (const total *sum = t->totals; sum < t->totals + t->n_totals; sum += t->kept_width) {
    int source = t->kernel->exprs[sum->reduce].src[0];
    tn_packet_load(w, packet, TN_ROOT(source));
    for (int lane = 0; lane < packet->width; lane++) {
      tn_formula *value = tn_value_at(w, &packet->lanes[lane], source);
      IF ("$", valid) add_to(w, t, &sum[lane % t->kept_width], value);
    }
  }
}

/* The sweeps also run `stores`, which must need no REDUCE. */
static void reduce_row(tn_writer *w, team *t, tn_roots stores) {
  for (int i = 0; i < t->n_held; i++) accumulate(w, t, &t->held[i], t->held[i].valid);
  for (int sweep = 0; sweep < count_sweeps(t); sweep++)
    SCOPE {
      tn_packet packet = open_sweep(w, t, sweep);
      accumulate(w, t, &packet, NULL);
      packet.valid = t->point.valid;
      if (stores.count) tn_packet_store(w, &packet, stores);
    }
  combine(w, t);
}

static void store_row(tn_writer *w, team *t, tn_roots stores) {
  for (int i = 0; i < t->n_held; i++) tn_packet_compute(w, &t->held[i], stores);
  for (int i = 0; i < t->n_held; i++) tn_packet_store(w, &t->held[i], stores);
  for (int sweep = 0; sweep < count_sweeps(t); sweep++)
    SCOPE {
      tn_packet packet = open_sweep(w, t, sweep);
      tn_packet_store(w, &packet, stores);
    }
}

static void store_point(tn_writer *w, team *t) {
  tn_roots stores = tn_select_stores(w, t->kernel, false);
  if (stores.count)
    IF ("$ == 0", t->member) tn_packet_store(w, &t->point, stores);
}

static void add_partials(tn_writer *w, team *t, const tn_nest *layout, tn_formula *const *partials, tn_formula *part) {
  int width = tn_last_axis(layout) == tn_last_axis(&t->kept) ? t->kept_width : 1;
  for (const total *sum = t->totals; sum < t->totals + t->n_totals; sum += width) {
    tn_formula *values[TN_MAX_LANES], *position = tn_position_in(w, &t->point.lanes[sum->lane], layout);
    tn_read_vector(w, TN_GLOBAL, F("$ + (i64)$ * $ + $", partials[sum->reduce], part, t->kept.size, position),
                   dtype_of(t, sum), width, NULL, values);
    for (int lane = 0; lane < width; lane++) add_to(w, t, &sum[lane], values[lane]);
  }
}

void tn_finish_partials(tn_writer *w, const tin_kernel *kernel, const tn_nest *layout, tn_formula *const *partials,
                        int n_parts) {
  /* With many parts most of the traffic is theirs; with few, that of the stores. */
  tn_nest kept = n_parts > 8 ? *layout : tn_nest_over(kernel, tn_kept_axes(kernel), -1);
  team t = {kernel, kept, .inner_width = 1, .threads = tn_block_size(w), .n_parts = 1};
  bool is_large = kept.size >= tn_full_load(w);
  t.kept_width = is_large ? tn_vector_width(w, kernel, tn_stores_of(kernel), tn_last_axis(&kept)) : 1;
  int64_t wanted = TN_MIN(tn_full_load(w) / kept.size, n_parts / 4);
  t.size = tn_power_of_two(wanted, 1, t.threads / tn_power_of_two(kept.size, 1, 8));

  begin_pass(w, &t);
  NOTE("epilogue of %d partial results", n_parts);
  declare_ready_totals(w, &t);
  FOR (part, I32, t.member, n_parts, t.size) {
    w->block->unroll = 4;
    add_partials(w, &t, layout, partials, part);
  }
  combine(w, &t);
  store_point(w, &t);
}

static void reduce_in_parts(tn_writer *w, team *t) {
  tn_formula **partials = NEW(tn_formula *, t->kernel->n_exprs), *values[TN_MAX_LANES];
  begin_pass(w, t);
  NOTE("reduction in parts by %s teams of %d", t->is_adjacent ? "adjacent" : "spread", t->size);
  declare_ready_totals(w, t);
  reduce_row(w, t, tn_select_stores(w, t->kernel, true));
  tn_open_if(w, F("$ == 0 && $", t->member, t->point.valid));
  for (const total *sum = t->totals; sum < t->totals + t->n_totals; sum += t->kept_width) {
    partials[sum->reduce] = tn_take_scratch(w, dtype_of(t, sum), t->kept.size * t->n_parts);
    for (int lane = 0; lane < t->kept_width; lane++) values[lane] = sum[lane].variable;
    tn_write_vector(w, TN_GLOBAL, F("$ + (i64)$ * $ + $", partials[sum->reduce], t->part, t->kept.size, t->position),
                    dtype_of(t, sum), t->kept_width, values);
  }
  tn_finish_partials(w, t->kernel, &t->kept, partials, t->n_parts);
}

static void reduce_whole(tn_writer *w, team *t) {
  bool is_rows = t->broadcasts = t->kernel->kind == TIN_KERNEL_ROWS;
  begin_pass(w, t);
  if (is_rows && !t->head && !t->inner.is_symbolic && t->inner.size <= (int64_t)t->size * MAX_HELD) hold_row(w, t);
  NOTE("%s by %s teams of %d",
       t->head     ? "peeled rows"
       : t->n_held ? "rows in registers"
       : is_rows   ? "rows in sweeps"
                   : "reduction",
       t->is_adjacent ? "adjacent" : "spread", t->size);
  tn_roots early = {0}, late = {0};
  *(t->one_sweep && count_sweeps(t) ? &early : &late) = tn_select_stores(w, t->kernel, true);
  for (;;) {
    if (is_rows) hoist_row_constants(w, t);
    if (!declare_ready_totals(w, t)) break;
    reduce_row(w, t, early);
  }
  if (late.count)
    IF ("$", t->point.valid) store_row(w, t, late);
  store_point(w, t);
}

/* Sizes a team whose members read neighbouring vectors of the row. */
static void size_adjacent_team(const tn_writer *w, team *t) {
  bool is_rows = t->kernel->kind == TIN_KERNEL_ROWS;
  int64_t vectors = t->inner.size / t->inner_width;
  int most = TN_MIN(t->one_sweep ? 256 : 1024, w->gpu->max_threads);
  int per_member = is_rows && t->inner_width > 1 ? 4 : 8;
  t->size = tn_power_of_two(tn_ceil_div(vectors, per_member), tn_power_of_two(vectors / 2, 1, 8), most);
  while (t->size < most && t->size < vectors && t->kept.size * t->size < tn_full_load(w) / 2) t->size *= 2;
  t->threads = TN_MAX(t->size, TN_MIN(128, most));
}

/* Sizes a team whose members lie apart, because neighbouring threads read neighbouring kept points. */
static void size_spread_team(const tn_writer *w, team *t) {
  int64_t vectors = t->kept.size / t->kept_width;
  int64_t wanted = TN_MAX(tn_full_load(w) / vectors, t->inner.size / LONGEST_CHAIN);
  if (t->kernel->kind == TIN_KERNEL_ROWS) wanted = TN_MAX(wanted, t->inner.size / 16);
  t->threads = tn_block_size(w);
  int side_by_side = tn_power_of_two(vectors, 1, t->kept_width > 1 ? 8 : 16);
  t->size = tn_power_of_two(TN_MIN(wanted, t->inner.size / 4), 1, t->threads / side_by_side);
}

static bool takes_one_sweep(tn_writer *w, const tin_kernel *kernel) {
  bool *waits = NEW(bool, kernel->n_exprs);
  for (int i = 0; i < kernel->n_exprs; i++) {
    const tin_expr *expr = &kernel->exprs[i];
    for (int s = 0; s < 3; s++) waits[i] |= expr->src[s] >= 0 && waits[expr->src[s]];
    if (waits[i] && (expr->op == TIN_OP_REDUCE || expr->axes & tn_inner_axes(kernel))) return false;
    waits[i] |= expr->op == TIN_OP_REDUCE;
  }
  return count_reduces(kernel) > 0;
}

static int count_parts(const tn_writer *w, const team *t) {
  int64_t iterations = t->inner.size / ((int64_t)t->size * t->inner_width);
  int64_t busy = t->kept.size / t->kept_width * t->size, work = iterations * TN_MIN(1 + t->kernel->n_exprs / 100, 4);
  if (work < 32 || !t->one_sweep) return 1;
  int64_t wanted = TN_MAX(TN_MIN(tn_full_load(w) / busy, work / 8), iterations / LONGEST_CHAIN);
  return (int)TN_MAX(TN_MIN(wanted, 4096), 1);
}

/* Peels a long row whose length or start would allow only narrow vectors of its largest operand. */
static void peel_odd_row(tn_writer *w, const tin_kernel *kernel, int axis) {
  const tin_expr *largest = NULL;
  if (tn_inner_axes(kernel) != 1u << axis || kernel->axes[axis].size < SHORTEST_PEELED) return;
  for (const tin_expr *load = kernel->exprs; load < kernel->exprs + kernel->n_exprs; load++)
    if (load->op == TIN_OP_LOAD && (!largest || kernel->buffers[load->slot].size > kernel->buffers[largest->slot].size))
      largest = load;
  if (!largest || largest->src[1] >= 0 || kernel->axes[axis].extent >= 0 || !w->gpu->aligned) return;
  tin_affine address = tin_kernel_affine(kernel, largest->src[0]);
  int widest = TN_MIN(TN_MAX_LANES, TN_GPU_VECTOR_BYTES / tin_dtype_size(largest->dtype));
  if (address.exact && address.stride[axis] == 1 &&
      tn_widest_access(w, kernel, (int)(largest - kernel->exprs), axis) < widest)
    tn_peel(w, kernel, largest, axis);
}

/* The kept axis whose rows interleave in short pieces along the inner axis `dense`, or -1. So do a norm's groups with
 * the channels last. Neighbouring threads then take neighbouring rows, and each a vector of its piece. */
static int find_interleaved_axis(const tin_kernel *kernel, int dense) {
  if (kernel->kind != TIN_KERNEL_REDUCE || dense < kernel->n_kept) return -1;
  int64_t piece = kernel->axes[dense].size;
  if (piece >= SHORTEST_PIECE || tn_count_points(kernel, tn_inner_axes(kernel)) < 64 * piece) return -1;
  for (const tin_expr *load = kernel->exprs; load < kernel->exprs + kernel->n_exprs; load++) {
    if (load->op != TIN_OP_LOAD || load->axes != tn_first_axes(kernel->n_axes)) continue;
    tin_affine address = tin_kernel_affine(kernel, load->src[0]);
    for (int axis = 0; axis < kernel->n_kept && address.stride[dense] == 1; axis++)
      if (address.stride[axis] == piece) return axis;
  }
  return -1;
}

void tn_gpu_reduce(tn_writer *w, const tin_kernel *kernel) {
  if (kernel->kind == TIN_KERNEL_REDUCE && tn_stream_weights(w, kernel)) return;
  int axis = tn_densest_axis(w, kernel, tn_stores_of(kernel), ~0u);
  if (kernel->kind != TIN_KERNEL_ROWS) kernel = tn_tile_windows(w, kernel, axis);
  if (axis >= 0) peel_odd_row(w, kernel, axis);
  int width = tn_vector_width(w, kernel, tn_stores_of(kernel), axis);
  bool has_total_per_lane = axis < kernel->n_kept || kernel->kind != TIN_KERNEL_CONTRACTION;
  while (width > 1 && has_total_per_lane && width * count_reduces(kernel) > MAX_TOTALS) width /= 2;
  int interleaved = find_interleaved_axis(kernel, axis);
  team t = {kernel, tn_nest_over(kernel, tn_kept_axes(kernel), interleaved >= 0 ? interleaved : axis),
            tn_nest_over(kernel, tn_inner_axes(kernel), axis)};
  t.one_sweep = takes_one_sweep(w, kernel);
  bool is_along_row = axis < 0 || axis >= kernel->n_kept;
  t.is_adjacent = is_along_row && interleaved < 0;
  t.inner_width = is_along_row ? width : 1;
  t.kept_width = is_along_row || kernel->kind == TIN_KERNEL_ROWS ? 1 : width;
  (t.is_adjacent ? size_adjacent_team : size_spread_team)(w, &t);
  t.n_parts = count_parts(w, &t);
  (t.n_parts > 1 ? reduce_in_parts : reduce_whole)(w, &t);
}
