/* Packing, by vectors along the side or, where the operand lies the other way, by transposed squares. */
#include "codegen/vector/pack.h"

#include <stdlib.h>

enum {
  PREFETCH_AHEAD = 4,      /* steps, or vectors along the depth */
  PREFETCH_FAR_AHEAD = 16, /* steps, where microkernels prefetch little */
};

const tin_expr *tn_main_load(tn_writer *w, const tin_kernel *kernel, int operand) {
  const bool *reached = tn_reach(w, kernel, TN_ROOT(operand), NULL);
  const tin_expr *best = NULL;
  for (int i = 0; i <= operand; i++) {
    const tin_expr *load = &kernel->exprs[i];
    if (reached[i] && load->op == TIN_OP_LOAD &&
        (!best || tn_count_points(kernel, load->axes) > tn_count_points(kernel, best->axes)))
      best = load;
  }
  return best;
}

tin_affine tn_main_address(tn_writer *w, const tin_kernel *kernel, int operand) {
  const tin_expr *load = tn_main_load(w, kernel, operand);
  return load ? tin_kernel_affine(kernel, load->src[0]) : (tin_affine){0};
}

static int64_t distance(const tin_affine *address, int axis) {
  return (address->irregular >> axis & 1) || address->stride[axis] == 0 ? INT64_MAX : llabs(address->stride[axis]);
}

void tn_sort_by_stride(tn_nest *nest, const tin_affine *address) {
  for (int i = 1; i < nest->count; i++)
    for (int j = i; j > 0 && distance(address, nest->loops[j - 1].axis) < distance(address, nest->loops[j].axis); j--) {
      tn_loop moved = nest->loops[j];
      nest->loops[j] = nest->loops[j - 1];
      nest->loops[j - 1] = moved;
    }
}

double tn_plan_packing(tn_writer *w, const tin_kernel *kernel, tn_gemm_side *side, const tn_nest *steps,
                       tin_dtype dtype) {
  const bool *reached = tn_reach(w, kernel, TN_ROOT(side->operand), NULL);
  uint32_t axes = side->nest.axes | steps->axes | kernel->exprs[side->operand].axes;
  double points = (double)tn_count_points(kernel, axes);

  tin_kernel merged = *tn_merge_axes(w, kernel, reached, &side->nest);
  tn_vector_choice straight = tn_price(w->cpu, &merged, reached, axes, tn_last_axis(&side->nest));
  int64_t run = merged.axes[straight.axis].size;
  bool is_ragged = run < side->nest.size && run % straight.lanes != 0; /* its stores are masked and straddle lines */
  straight.cost += (is_ragged ? 8 : 1.5) * points / (double)TN_MIN(straight.lanes, run);

  tn_nest depth = *steps;
  tin_affine address = tn_main_address(w, kernel, side->operand);
  tn_sort_by_stride(&depth, &address);
  int first = depth.count - 1;
  merged = *kernel;
  while (first > 0 && tn_is_whole(kernel, &depth.loops[first]) &&
         tn_merge_pair(&merged, reached, depth.loops[first - 1].axis, tn_last_axis(&depth)))
    first--;
  tn_vector_choice across = tn_price(w->cpu, &merged, reached, axes, tn_last_axis(&depth));
  across.cost += 6 * points / (double)TN_MAX(TN_MIN(across.lanes, merged.axes[across.axis].size), 1);

  bool transposes = across.cost < straight.cost;
  side->lanes = TN_MIN(transposes ? across.lanes : straight.lanes, w->cpu->vector_bytes / tin_dtype_size(dtype));
  side->transposed = (tn_nest){0};
  for (int i = first; transposes && i < depth.count; i++) {
    tn_add_loop(kernel, &side->transposed, depth.loops[i].axis);
    side->transposed.loops[i - first] = depth.loops[i];
  }
  return TN_MIN(across.cost, straight.cost) / points;
}

tn_formula *tn_count_ranges(tn_writer *w, tn_simd *task, const tn_gemm_side *side) {
  tn_formula *count = F("($ + $) / $", tn_nest_extent(w, &task->first, &side->nest, I64), side->block - 1, side->block);
  return side->nest.is_symbolic ? tn_constant(w, "ranges", I64, count) : count;
}

tn_interval tn_find_range(tn_writer *w, tn_simd *task, const tn_gemm_side *side, const char *name, tn_formula *inside) {
  tn_formula *start = F("(u64)$ / $ % $ * $", w->phase->task, inside, tn_count_ranges(w, task, side), side->block);
  return tn_declare_interval(w, name, start, side->block, tn_nest_extent(w, &task->first, &side->nest, I64));
}

tn_simd tn_along_side(tn_writer *w, const tn_simd *outer, const tn_gemm_side *side, const bool *reached, int lanes,
                      tn_nest *left) {
  const tin_kernel *merged = tn_merge_axes(w, outer->first.kernel, reached, &side->nest);
  tn_simd within = tn_simd_within(w, outer, merged), at = tn_simd_along(w, &within, tn_last_axis(&side->nest), lanes);
  *left = (tn_nest){0};
  for (int i = 0; i < side->nest.count; i++) {
    int axis = side->nest.loops[i].axis;
    if (merged->axes[axis].size > 1 || merged->axes[axis].extent >= 0 || axis == at.axis)
      tn_add_loop(merged, left, axis);
    else
      tn_move(&at.first, axis, F("0"));
  }
  return at;
}

tn_formula *tn_open_positions(tn_writer *w, tn_simd *at, const tn_nest *nest, tn_interval range, int64_t panel) {
  const tin_axis *inner = &at->first.kernel->axes[at->axis];
  bool is_even = inner->extent < 0 && inner->size % at->lanes == 0, wraps = !is_even && nest->count > 1;
  tn_formula *count = wraps ? tn_mutable(w, "count", I64, NULL) : tn_number(w, at->lanes);
  OPEN_FOR(position, I64, range.start, range.end, count);
  tn_simd_locate(w, at, nest, position);
  tn_formula *left = F("$ - $", range.end, position);
  if (wraps) {
    tn_formula *extent = tn_extent(w, &at->first, at->axis);
    DO("$ = min(min($, $), $ - $)", count, at->lanes, left, extent, at->first.counters[at->axis]);
    if (panel) DO("$ = min($, $ - (u64)($ - $) % $)", count, count, panel, position, range.start, panel);
  }
  tn_simd_mask(w, at, wraps ? count : is_even ? NULL : left);
  return position;
}

tn_formula *tn_depth_position(tn_writer *w, const tn_depth_block *depth, const tn_simd *at, int n_loops,
                              tn_formula *position) {
  for (int i = 0; i < n_loops; i++) {
    int axis = depth->nest.loops[i].axis;
    position =
        F("$ + ($ - $) * $", position, at->first.counters[axis], depth->box.along[axis].start, depth->strides[axis]);
  }
  return position;
}

void tn_open_depth(tn_writer *w, tn_simd *at, const tn_depth_block *depth, uint32_t except) {
  for (int i = 0; i < depth->nest.count; i++)
    if (!(except >> depth->nest.loops[i].axis & 1)) tn_open_loop(w, at, &depth->nest.loops[i], &depth->box);
}

static int64_t inner_points(const tn_nest *nest) { return tn_block_points(nest, nest->count) / nest->loops[0].block; }

tn_interval tn_open_steps(tn_writer *w, tn_simd *at, const tn_depth_block *depth, const tn_nest *transposed,
                          int stride) {
  tn_interval outer = depth->box.along[transposed->loops[0].axis];
  tn_open_depth(w, at, depth, transposed->axes);
  LET(end_step, I64, "$ * $", outer.end, inner_points(transposed));
  OPEN_FOR(step, I64, F("$ * $", outer.start, inner_points(transposed)), end_step, stride);
  return (tn_interval){step, end_step};
}

/* The arguments of tn_pack. */
typedef struct packing {
  const tn_gemm_side *side;
  const tn_depth_block *depth;
  tn_formula *array;
  tn_interval range;
} packing;

/* Where the element of `position` at the current depth goes. */
static tn_formula *packed_address(tn_writer *w, const packing *p, const tn_simd *at, tn_formula *position) {
  tn_formula *offset = F("(u64)($ - $)", position, p->range.start);
  int64_t panel = p->side->panel;
  tn_formula *step =
      tn_depth_position(w, p->depth, at, p->depth->nest.count, F("$ / $ * $", offset, panel, p->depth->steps));
  return F("$ + $ * $ + $ % $", p->array, step, panel, offset, panel);
}

static tn_formula *widened_operand(tn_writer *w, const packing *p, tn_simd *at) {
  int operand = p->side->operand;
  return tn_simd_convert(w, at, p->depth->dtype, at->first.kernel->exprs[operand].dtype, tn_simd_value(w, at, operand));
}

static void pack_straight(tn_writer *w, const packing *p, const tn_simd *task) {
  tn_roots operand = {&p->side->operand, 1};
  tn_nest nest;
  tn_simd at = tn_along_side(w, task, p->side, tn_reach(w, task->first.kernel, operand, NULL), p->side->lanes, &nest);
  /* One axis is read a row at a time, in the order of memory. With several, finding a position is worth doing once. */
  if (nest.count == 1) tn_open_depth(w, &at, p->depth, 0);
  tn_formula *position = tn_open_positions(w, &at, &nest, p->range, p->side->panel);
  if (nest.count > 1) tn_open_depth(w, &at, p->depth, 0);
  tn_prefetch_ahead(w, &at, operand, tn_last_axis(&p->depth->nest),
                    tn_prefetches_each_step(w->cpu) ? PREFETCH_AHEAD : PREFETCH_FAR_AHEAD);
  tn_simd_write(w, &at, p->depth->dtype, packed_address(w, p, &at, position), widened_operand(w, p, &at));
}

/* Reads squares by vectors along the depth, whose `transposed` axes are contiguous together, and transposes them. */
static void pack_transposed(tn_writer *w, const packing *p, const tn_simd *task) {
  const tn_nest *transposed = &p->side->transposed;
  int lanes = p->side->lanes;
  bool is_even = !transposed->is_symbolic && transposed->size % lanes == 0 &&
                 tn_block_points(transposed, transposed->count) % lanes == 0;

  tn_simd at = tn_simd_copy(w, task);
  OPEN_FOR(position, I64, p->range.start, p->range.end, lanes);
  tn_interval steps = tn_open_steps(w, &at, p->depth, transposed, lanes);
  tn_formula *left = F("$ - $", steps.end, steps.start);
  tn_simd across = tn_simd_along(w, &at, tn_last_axis(transposed), lanes);
  for (int i = 0; i < transposed->count; i++) tn_move(&across.first, transposed->loops[i].axis, F("0"));
  tn_move(&across.first, across.axis, steps.start);
  tn_simd_mask(w, &across, is_even ? NULL : left);
  tn_type type = tn_simd_type(&across, p->depth->dtype);
  tn_formula *square = tn_declare_array(w, "square", type, lanes, NULL);
  FOR (row, I32, 0, lanes, 1) {
    tn_simd_locate(w, &across, &p->side->nest, tn_let(w, I64, F("min($ + $, $ - 1)", position, row, p->range.end)));
    tn_prefetch_ahead(w, &across, TN_ROOT(p->side->operand), across.axis, (int64_t)PREFETCH_AHEAD * lanes);
    DO("$[$] = $", square, row, widened_operand(w, p, &across));
  }
  DO("transpose<$>($)", type, square);
  FOR (row, I32, 0, is_even ? tn_number(w, lanes) : F("min($, $)", lanes, left), 1) {
    tn_simd_locate(w, &at, transposed, F("$ + $", steps.start, row));
    DO("store<$>($, $[$])", type, packed_address(w, p, &at, position), square, row);
  }
}

void tn_pack(tn_writer *w, const tn_simd *task, const tn_gemm_side *side, const tn_depth_block *depth,
             tn_formula *array, tn_interval range) {
  NOTE("pack %s", side->transposed.count ? "by transposed squares" : "by rows");
  SCOPE (side->transposed.count ? pack_transposed : pack_straight) (w, &(packing){side, depth, array, range}, task);
}
