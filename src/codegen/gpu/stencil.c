/* Reductions over sliding windows, such as depthwise convolutions and their gradients.
 *
 * Neighbouring windows read the same elements, so the kernel is rewritten by unroll-and-jam: one of its points does a
 * tile of the old ones, with a REDUCE and stores for each kept point of the tile, and equal expressions become one.
 * With a tile of 8 outputs by 7 taps, 14 loads serve 56 products. reduce.c then schedules it like any other kernel. */
#include <stdlib.h>
#include <string.h>

#include "codegen/gpu/pass.h"
#include "ir/evaluate.h"

enum { MAX_TILE = 9, MAX_EXPRS = 200 };

typedef struct jam {
  tn_writer *w;
  const tin_kernel *old;
  tin_kernel *kernel;
  TN_LIST(tin_expr) exprs;
  int tile[TIN_MAX_AXES];
  uint32_t tiled;
  int *origin;    /* the copy of each old expression at the first point of the tile */
  int weights;    /* the old expression that is read from a packed copy, or -1 */
  tn_nest packed; /* the order of that */
} jam;

/* The number of an equal expression, which is added if there is none. */
static int intern(jam *j, tin_expr expr) {
  int first = 0;
  expr.axes = expr.op == TIN_OP_AXIS ? 1u << expr.slot : 0;
  for (int s = 0; s < 3 && expr.src[s] >= 0; s++)
    expr.axes |= j->exprs.at[expr.src[s]].axes, first = TN_MAX(first, expr.src[s]);
  if (expr.op == TIN_OP_REDUCE) expr.axes &= tn_kept_axes(j->old);
  for (const tin_expr *e = j->exprs.at + first; j->exprs.count && e < j->exprs.at + j->exprs.count; e++)
    if (e->op == expr.op && e->combine == expr.combine && e->dtype == expr.dtype && e->slot == expr.slot &&
        e->value.i == expr.value.i && memcmp(e->src, expr.src, sizeof e->src) == 0)
      return (int)(e - j->exprs.at);
  if (!TN_ARENA_PUSH(&j->w->arena, &j->exprs, expr)) tn_give_up(j->w, TIN_ERR_MEMORY);
  return j->exprs.count - 1;
}

static int constant(jam *j, int64_t value) {
  return intern(j, (tin_expr){TIN_OP_CONST, 0, TIN_INDEX, {-1, -1, -1}, .value.i = value, value, value});
}

static int binary(jam *j, tin_op op, tin_dtype dtype, int a, int b, int64_t lo, int64_t hi) {
  return intern(j, (tin_expr){op, 0, dtype, {a, b, -1}, .lo = lo, hi});
}

static int shifted(jam *j, int index, int64_t by) {
  int64_t lo = j->exprs.at[index].lo + by, hi = j->exprs.at[index].hi + by;
  return by ? binary(j, TIN_OP_ADD, TIN_INDEX, index, constant(j, by), lo, hi) : index;
}

/* Where the tile starts along `axis`. The last one would overrun; `clamped`, it overlaps the one before it instead. */
static int tile_start(jam *j, int axis, bool clamped) {
  int64_t size = j->old->axes[axis].size, tile = j->tile[axis], last = j->kernel->axes[axis].size - 1;
  int counter =
      last ? intern(j, (tin_expr){TIN_OP_AXIS, 0, TIN_INDEX, {-1, -1, -1}, axis, .hi = last}) : constant(j, 0);
  int start = binary(j, TIN_OP_MUL, TIN_INDEX, counter, constant(j, tile), 0, last * tile);
  return clamped && size % tile ? binary(j, TIN_OP_MIN, TIN_INDEX, start, constant(j, size - tile), 0, size - tile)
                                : start;
}

/* `predicate`, or -1, and that along `axes` the point at `offsets` does not belong to the tile before. */
static int and_is_own(jam *j, int predicate, uint32_t axes, const int *offsets) {
  for (int axis = 0; axis < j->old->n_axes; axis++) {
    if (!(axes >> axis & 1) || offsets[axis] >= j->kernel->axes[axis].size * j->tile[axis] - j->old->axes[axis].size)
      continue;
    int is_own = binary(j, TIN_OP_LT, TIN_BOOL, tile_start(j, axis, false),
                        constant(j, j->old->axes[axis].size - j->tile[axis]), 0, 1);
    predicate = predicate < 0 ? is_own : binary(j, TIN_OP_AND, TIN_BOOL, predicate, is_own, 0, 1);
  }
  return predicate;
}

/* Whether an old expression at `offsets` differs from its origin by a constant, which is added to `shift`. */
static bool find_shift(const jam *j, int expr, const int *offsets, int sign, int64_t *shift) {
  if (j->old->exprs[expr].dtype != TIN_INDEX || j->origin[expr] < 0) return false;
  tin_affine index = tin_kernel_affine(j->old, expr);
  for (int axis = 0; axis < j->old->n_axes; axis++) *shift += sign * offsets[axis] * index.stride[axis];
  return !(index.irregular & j->tiled);
}

static int load_packed(jam *j, const int *offsets) {
  int address = constant(j, 0);
  int64_t shift = 0;
  for (const tn_loop *loop = j->packed.loops; loop < j->packed.loops + j->packed.count; loop++) {
    int64_t size = j->old->axes[loop->axis].size;
    address = binary(j, TIN_OP_MUL, TIN_INDEX, address, constant(j, size), 0, j->packed.size);
    address = binary(j, TIN_OP_ADD, TIN_INDEX, address, tile_start(j, loop->axis, true), 0, j->packed.size);
    shift = shift * size + offsets[loop->axis];
  }
  tin_dtype dtype = j->old->exprs[j->weights].dtype;
  return intern(j, (tin_expr){TIN_OP_LOAD, 0, dtype, {shifted(j, address, shift), -1, -1}, j->old->n_buffers});
}

/* Indices and their comparisons are written from their origins, so that x + k is one expression at (1, 0) and (0, 1).
 */
static int copy_at(jam *j, int number, const int *offsets, const int *copies) {
  tin_expr expr = j->old->exprs[number];
  int64_t shift = 0;
  if (number == j->weights) return load_packed(j, offsets);
  if (find_shift(j, number, offsets, 1, &shift)) return shifted(j, j->origin[number], shift);
  if (expr.op == TIN_OP_AXIS && j->tiled >> expr.slot & 1) return tile_start(j, expr.slot, true);
  shift = 0;
  if (expr.op == TIN_OP_LT && find_shift(j, expr.src[0], offsets, -1, &shift) &&
      find_shift(j, expr.src[1], offsets, 1, &shift))
    return binary(j, TIN_OP_LT, TIN_BOOL, j->origin[expr.src[0]], shifted(j, j->origin[expr.src[1]], shift), 0, 1);
  for (int s = 0; s < 3 && expr.src[s] >= 0; s++)
    if ((expr.src[s] = copies[expr.src[s]]) < 0) return -1;
  if (expr.op == TIN_OP_STORE) expr.src[2] = and_is_own(j, expr.src[2], j->tiled & tn_kept_axes(j->old), offsets);
  return intern(j, expr);
}

/* Adds a REDUCE's term at `offsets` to `sum`, which may be -1. A masked term becomes a masked addition, so that a
 * product and its addition stay one instruction. */
static int add_term(jam *j, const tin_expr *reduce, int sum, int term, const int *offsets) {
  tin_scalar neutral = tn_identity(reduce->combine, reduce->dtype);
  int identity = intern(j, (tin_expr){TIN_OP_CONST, 0, reduce->dtype, {-1, -1, -1}, .value = neutral}), mask = -1;
  const tin_expr *choice = &j->exprs.at[term];
  if (choice->op == TIN_OP_WHERE && choice->src[2] == identity) mask = choice->src[0], term = choice->src[1];
  mask = and_is_own(j, mask, j->tiled & tn_inner_axes(j->old), offsets);
  if (sum >= 0) term = binary(j, reduce->combine, reduce->dtype, sum, term, 0, 0);
  return mask < 0 ? term
                  : intern(j, (tin_expr){TIN_OP_WHERE, 0, reduce->dtype, {mask, term, sum < 0 ? identity : sum}});
}

/* Goes through the tile's points, with the inner axes fastest. What needs a REDUCE is made at the last inner point. */
static void unroll_and_jam(jam *j, int n_kept, int n_inner) {
  const tin_kernel *old = j->old;
  tn_writer *w = j->w;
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
      copies[i] = expr.op != TIN_OP_REDUCE ? copy_at(j, i, offsets, copies) : is_last ? intern(j, expr) : -1;
      if (point == 0) j->origin[i] = copies[i];
    }
    for (int i = 0; is_last && i < old->n_stores; i++)
      stores[point / n_inner * old->n_stores + i] = copies[old->stores[i]];
  }
  for (int axis = 0; axis < old->n_axes; axis++)
    if (old->axes[axis].extent >= 0) j->kernel->axes[axis].extent = copies[old->axes[axis].extent];
  j->kernel->exprs = j->exprs.at, j->kernel->n_exprs = j->exprs.count;
  j->kernel->stores = stores, j->kernel->n_stores = n_kept * old->n_stores;
}

/* The axes of pairs, one kept and one inner, where some steps along one undo a step along the other for a load.
 * Threads lie side by side along `dense`, so its pair is left out. */
static uint32_t find_sliding_axes(const tin_kernel *kernel, int dense) {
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

/* Shares up to MAX_TILE points out among `axes`, the last first, with the least overlap. Gives how many it took. */
static int choose_tile(jam *j, uint32_t axes) {
  int points = 1;
  for (int axis = j->old->n_axes - 1; axis >= 0; axis--) {
    int64_t size = j->old->axes[axis].size;
    if (!(axes >> axis & 1) || j->old->axes[axis].extent >= 0) continue;
    int most = size <= MAX_TILE / points ? MAX_TILE : (MAX_TILE - 1) / points;
    if (most < 2) continue;
    j->kernel->axes[axis].size = tn_ceil_div(size, most);
    j->tile[axis] = (int)tn_ceil_div(size, j->kernel->axes[axis].size);
    j->tiled |= 1u << axis;
    points *= j->tile[axis];
  }
  return points;
}

/* A small operand's value, after its casts, if threads that are neighbours along `dense` would read it from different
 * cache lines, as they do weights whose taps lie together. Else -1. */
static int find_weights(const tin_kernel *kernel, int dense) {
  int value = -1;
  for (int i = 0; i < kernel->n_exprs; i++) {
    const tin_expr *expr = &kernel->exprs[i];
    if (value >= 0 && expr->op == TIN_OP_CAST && expr->src[0] == value && expr->dtype != TIN_INDEX) value = i;
    if (value >= 0 || expr->op != TIN_OP_LOAD || !(expr->axes & tn_inner_axes(kernel))) continue;
    tn_nest nest = tn_nest_over(kernel, expr->axes, -1);
    bool is_small = !nest.is_symbolic && nest.size * 16 <= tn_count_points(kernel, ~0u);
    if (is_small && tin_kernel_affine(kernel, expr->src[0]).stride[dense] > 1) value = i;
  }
  return value;
}

/* Writes a pass that copies the weights to scratch memory with `dense` last, as one more buffer of the new kernel. */
static void pack_weights(tn_writer *w, jam *j, int dense) {
  const tin_expr *value = &j->old->exprs[j->weights];
  int slot = j->kernel->n_buffers++;
  j->packed = tn_nest_over(j->old, value->axes, dense);
  tin_kernel_buffer *buffers =
      memcpy(NEW(tin_kernel_buffer, slot + 1), j->old->buffers, (size_t)slot * sizeof *buffers);
  buffers[slot] = (tin_kernel_buffer){value->dtype, j->packed.size, .read = true};
  j->kernel->buffers = buffers;
  w->buffers = memcpy(NEW(tn_formula *, slot + 1), w->buffers, (size_t)slot * sizeof(tn_formula *));
  w->buffers[slot] = tn_take_scratch(w, value->dtype, j->packed.size);

  tn_iteration at = tn_begin_pass_by_points(w, j->old, &j->packed, &(tn_nest){.size = 1}, tn_block_size(w));
  NOTE("packing of weights");
  DO("$[$] = $", w->buffers[slot], tn_position_in(w, &at, &j->packed), tn_value_at(w, &at, j->weights));
}

const tin_kernel *tn_tile_windows(tn_writer *w, const tin_kernel *kernel, int dense) {
  bool is_large = tn_count_points(kernel, ~0u) >= 8 * tn_full_load(w);
  uint32_t sliding = is_large && kernel->n_exprs <= MAX_EXPRS ? find_sliding_axes(kernel, dense) : 0;
  if (!sliding || dense < 0) return kernel;
  jam j = {w, kernel, memcpy(NEW(tin_kernel, 1), kernel, sizeof *kernel), .weights = find_weights(kernel, dense)};
  for (int axis = 0; axis < kernel->n_axes; axis++) j.tile[axis] = 1;
  int n_kept = choose_tile(&j, sliding & tn_kept_axes(kernel));
  int n_inner = choose_tile(&j, 1u << (31 - __builtin_clz(sliding))); /* more would not fit in registers */
  NOTE("windows in tiles of %d results by %d terms", n_kept, n_inner);
  if (j.weights >= 0) pack_weights(w, &j, dense);
  unroll_and_jam(&j, n_kept, n_inner);
  return j.kernel;
}
