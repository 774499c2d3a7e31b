/* Unroll-and-jam. See jam.h. */
#include "codegen/jam.h"

#include <stdlib.h>
#include <string.h>

#include "ir/evaluate.h"

tn_jam tn_jam_begin(tn_writer *w, const tin_kernel *kernel) {
  tn_jam j = {kernel, tn_draft_like(w, kernel), .weights = -1};
  for (int axis = 0; axis < kernel->n_axes; axis++) j.tile[axis] = 1;
  return j;
}

static int shifted(tn_jam *j, int index, int64_t by) {
  int64_t lo = j->new.exprs.at[index].lo + by, hi = j->new.exprs.at[index].hi + by;
  return by ? tn_draft_binary(&j->new, TIN_OP_ADD, TIN_INDEX, index, tn_draft_constant(&j->new, by), lo, hi) : index;
}

static bool is_symbolic(const tn_jam *j, int axis) { return j->old->axes[axis].extent >= 0; }

static int old_extent(tn_jam *j, int axis) { return tn_draft_uniform(&j->new, j->old, j->old->axes[axis].extent); }

/* Where the last tile starts along `axis`, plus `offset`. */
static int last_start(tn_jam *j, int axis, int offset) {
  if (is_symbolic(j, axis)) return shifted(j, old_extent(j, axis), offset - j->tile[axis]);
  return tn_draft_constant(&j->new, j->old->axes[axis].size + offset - j->tile[axis]);
}

/* Where the tile starts along `axis`. The last one would overrun; `clamped`, it overlaps the one before it instead. */
static int tile_start(tn_jam *j, int axis, bool clamped) {
  int64_t size = j->old->axes[axis].size, tile = j->tile[axis], last = j->new.kernel->axes[axis].size - 1;
  int counter = tn_draft_axis(&j->new, axis);
  int start =
      tn_draft_binary(&j->new, TIN_OP_MUL, TIN_INDEX, counter, tn_draft_constant(&j->new, tile), 0, last * tile);
  if (!clamped || (!is_symbolic(j, axis) && size % tile == 0)) return start;
  return tn_draft_binary(&j->new, TIN_OP_MIN, TIN_INDEX, start, last_start(j, axis, 0), 0, size - tile);
}

/* `predicate`, or -1, and that along `axes` the point at `offsets` does not belong to the tile before. */
static int and_is_own(tn_jam *j, int predicate, uint32_t axes, const int *offsets) {
  for (int axis = 0; axis < j->old->n_axes; axis++) {
    int64_t most_overlap = is_symbolic(j, axis)
                               ? j->tile[axis] - 1
                               : j->new.kernel->axes[axis].size * j->tile[axis] - j->old->axes[axis].size;
    if (!(axes >> axis & 1) || offsets[axis] >= most_overlap) continue;
    int limit = last_start(j, axis, is_symbolic(j, axis) ? offsets[axis] + 1 : 0);
    int is_own = tn_draft_binary(&j->new, TIN_OP_LT, TIN_BOOL, tile_start(j, axis, false), limit, 0, 1);
    predicate = predicate < 0 ? is_own : tn_draft_binary(&j->new, TIN_OP_AND, TIN_BOOL, predicate, is_own, 0, 1);
  }
  return predicate;
}

/* Whether an old expression at `offsets` differs from its origin by a constant, which is added to `shift`. */
static bool find_shift(const tn_jam *j, int expr, const int *offsets, int sign, int64_t *shift) {
  if (j->old->exprs[expr].dtype != TIN_INDEX || j->origin[expr] < 0) return false;
  tin_affine index = tin_kernel_affine(j->old, expr);
  for (int axis = 0; axis < j->old->n_axes; axis++) *shift += sign * offsets[axis] * index.stride[axis];
  return !(index.irregular & j->tiled);
}

static int load_packed(tn_jam *j, const int *offsets) {
  int address = tn_draft_constant(&j->new, 0);
  int64_t shift = 0;
  for (const tn_loop *loop = j->packed.loops; loop < j->packed.loops + j->packed.count; loop++) {
    int64_t size = j->old->axes[loop->axis].size;
    address =
        tn_draft_binary(&j->new, TIN_OP_MUL, TIN_INDEX, address, tn_draft_constant(&j->new, size), 0, j->packed.size);
    address =
        tn_draft_binary(&j->new, TIN_OP_ADD, TIN_INDEX, address, tile_start(j, loop->axis, true), 0, j->packed.size);
    shift = shift * size + offsets[loop->axis];
  }
  tin_dtype dtype = j->old->exprs[j->weights].dtype;
  return tn_draft_add(&j->new,
                      (tin_expr){TIN_OP_LOAD, 0, dtype, {shifted(j, address, shift), -1, -1}, j->old->n_buffers});
}

/* Indices and their comparisons are written from their origins, so that x + k is one expression at (1, 0) and (0, 1).
 */
static int copy_at(tn_jam *j, int number, const int *offsets, const int *copies) {
  tin_expr expr = j->old->exprs[number];
  int64_t shift = 0;
  if (number == j->weights) return load_packed(j, offsets);
  if (find_shift(j, number, offsets, 1, &shift)) return shifted(j, j->origin[number], shift);
  if (expr.op == TIN_OP_AXIS && j->tiled >> expr.slot & 1) return tile_start(j, expr.slot, true);
  shift = 0;
  if (expr.op == TIN_OP_LT && find_shift(j, expr.src[0], offsets, -1, &shift) &&
      find_shift(j, expr.src[1], offsets, 1, &shift))
    return tn_draft_binary(&j->new, TIN_OP_LT, TIN_BOOL, j->origin[expr.src[0]],
                           shifted(j, j->origin[expr.src[1]], shift), 0, 1);
  for (int s = 0; s < 3 && expr.src[s] >= 0; s++)
    if ((expr.src[s] = copies[expr.src[s]]) < 0) return -1;
  if (expr.op == TIN_OP_STORE) expr.src[2] = and_is_own(j, expr.src[2], j->tiled & tn_kept_axes(j->old), offsets);
  return tn_draft_add(&j->new, expr);
}

/* Adds a REDUCE's term at `offsets` to `sum`, which may be -1. A masked term becomes a masked addition, so that a
 * product and its addition stay one instruction. */
static int add_term(tn_jam *j, const tin_expr *reduce, int sum, int term, const int *offsets) {
  tin_scalar neutral = tn_identity(reduce->combine, reduce->dtype);
  int identity = tn_draft_add(&j->new, (tin_expr){TIN_OP_CONST, 0, reduce->dtype, {-1, -1, -1}, .value = neutral}),
      mask = -1;
  const tin_expr *choice = &j->new.exprs.at[term];
  if (choice->op == TIN_OP_WHERE && choice->src[2] == identity) mask = choice->src[0], term = choice->src[1];
  mask = and_is_own(j, mask, j->tiled & tn_inner_axes(j->old), offsets);
  if (sum >= 0) term = tn_draft_binary(&j->new, reduce->combine, reduce->dtype, sum, term, 0, 0);
  return mask < 0 ? term
                  : tn_draft_add(&j->new,
                                 (tin_expr){TIN_OP_WHERE, 0, reduce->dtype, {mask, term, sum < 0 ? identity : sum}});
}

static int divided(tn_draft *d, int index, int by) {
  return tn_draft_binary(d, TIN_OP_FLOORDIV, TIN_INDEX, index, tn_draft_constant(d, by), 0, d->exprs.at[index].hi / by);
}

/* `count`, or 0 unless whether the symbolic `axis` is shorter than a tile is `if_short`. */
static int only_if(tn_jam *j, int axis, bool if_short, int count) {
  tn_draft *d = &j->new;
  int is_short =
      tn_draft_binary(d, TIN_OP_LT, TIN_BOOL, old_extent(j, axis), tn_draft_constant(d, j->tile[axis]), 0, 1);
  int none = tn_draft_constant(d, 0);
  return tn_draft_add(d, (tin_expr){TIN_OP_WHERE,
                                    0,
                                    TIN_INDEX,
                                    {is_short, if_short ? count : none, if_short ? none : count},
                                    .hi = d->exprs.at[count].hi});
}

const tin_kernel *tn_kernel_for_short_axis(const tn_jam *jam, int axis) {
  const tin_kernel *old = jam->old;
  tn_writer *w = jam->new.w;
  tn_jam j = tn_jam_begin(w, old);
  j.tile[axis] = jam->tile[axis];
  int *moved = NEW(int, old->n_exprs), *stores = NEW(int, old->n_stores);
  for (int i = 0; i < old->n_exprs; i++) {
    tin_expr expr = old->exprs[i];
    for (int s = 0; s < 3 && expr.src[s] >= 0; s++) expr.src[s] = moved[expr.src[s]];
    moved[i] = tn_draft_add(&j.new, expr);
  }
  for (int i = 0; i < old->n_stores; i++) stores[i] = moved[old->stores[i]];
  int extent = only_if(&j, axis, true, old_extent(&j, axis));
  tn_draft_finish(&j.new, moved, stores, old->n_stores);
  j.new.kernel->axes[axis].extent = extent;
  return j.new.kernel;
}

/* Goes through the tile's points, with the inner axes fastest. What needs a REDUCE is made at the last inner point. */
const tin_kernel *tn_unroll_and_jam(tn_jam *j, int n_kept, int n_inner) {
  const tin_kernel *old = j->old;
  tn_writer *w = j->new.w;
  int *copies = NEW(int, old->n_exprs), *sums = NEW(int, old->n_exprs), *stores = NEW(int, n_kept * old->n_stores);
  j->origin = memset(NEW(int, old->n_exprs), -1, (size_t)old->n_exprs * sizeof(int));
  for (int point = 0; point < n_kept * n_inner; point++) {
    int offsets[TIN_MAX_AXES];
    bool is_last = (point + 1) % n_inner == 0;
    for (int axis = old->n_axes - 1, rest = point; axis >= 0; rest /= j->tile[axis--])
      offsets[axis] = rest % j->tile[axis];
    for (int i = 0; i < old->n_exprs; i++) {
      tin_expr expr = old->exprs[i];
      if (expr.op == TIN_OP_REDUCE)
        expr.src[0] = sums[i] = add_term(j, &expr, point % n_inner ? sums[i] : -1, copies[expr.src[0]], offsets);
      copies[i] = expr.op != TIN_OP_REDUCE ? copy_at(j, i, offsets, copies)
                  : is_last                ? tn_draft_add(&j->new, expr)
                                           : -1;
      if (point == 0) j->origin[i] = copies[i];
    }
    for (int i = 0; is_last && i < old->n_stores; i++)
      stores[point / n_inner * old->n_stores + i] = copies[old->stores[i]];
  }
  int n_tiles[TIN_MAX_AXES];
  for (int axis = 0; axis < old->n_axes; axis++) {
    int tile = j->tile[axis];
    n_tiles[axis] = tile > 1 && is_symbolic(j, axis)
                        ? only_if(j, axis, false, divided(&j->new, shifted(j, old_extent(j, axis), tile - 1), tile))
                        : -1;
  }
  tn_draft_finish(&j->new, copies, stores, n_kept * old->n_stores);
  for (int axis = 0; axis < old->n_axes; axis++)
    if (n_tiles[axis] >= 0) j->new.kernel->axes[axis].extent = n_tiles[axis];
  return j->new.kernel;
}

uint32_t tn_find_sliding_axes(const tin_kernel *kernel, int dense) {
  uint32_t sliding = 0;
  for (const tin_expr *load = kernel->exprs; load < kernel->exprs + kernel->n_exprs; load++) {
    if (load->op != TIN_OP_LOAD) continue;
    tin_affine address = tin_kernel_affine(kernel, load->src[0]);
    for (int a = 0; a < kernel->n_axes; a++)
      for (int b = 0; b < kernel->n_axes; b++) {
        int64_t step = llabs(address.stride[a]), leap = llabs(address.stride[b]);
        if ((a < kernel->n_kept) != (b < kernel->n_kept) && a != dense && b != dense && step && leap &&
            leap % step == 0 && leap / step < kernel->axes[a].size)
          sliding |= 1u << a | 1u << b;
      }
  }
  return sliding;
}

int tn_choose_tile(tn_jam *j, uint32_t axes, int limit) {
  int points = 1;
  for (int axis = j->old->n_axes - 1; axis >= 0; axis--) {
    int64_t size = j->old->axes[axis].size;
    if (!(axes >> axis & 1) || j->old->axes[axis].extent >= 0) continue;
    int most = size <= limit / points ? limit : (limit - 1) / points;
    if (most < 2) continue;
    j->new.kernel->axes[axis].size = tn_ceil_div(size, most);
    j->tile[axis] = (int)tn_ceil_div(size, j->new.kernel->axes[axis].size);
    j->tiled |= 1u << axis;
    points *= j->tile[axis];
  }
  return points;
}

void tn_tile_symbolic_axis(tn_jam *j, int axis, int tile) {
  j->new.kernel->axes[axis].size = tn_ceil_div(j->old->axes[axis].size, tile);
  j->tile[axis] = tile;
  j->tiled |= 1u << axis;
}
