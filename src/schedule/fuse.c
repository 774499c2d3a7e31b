/* Gives each stored value a kernel: one that is there already, if its loops fit, or else a new one.
 *
 * To join a group, the value needs a one-to-one map from the group's points to its elements. That map is guessed, by
 * following a value of the group through reshapes, permutes and broadcasts along the row. Lowering at the guess then
 * proves it: every value of the group must be wanted at the very point where the group computes it. */
#include "schedule/scheduler.h"

#include <math.h>

enum {
  MAX_GROUP_COST = 1000,
  MAX_GROUP_OUTPUTS = 64,
  MAX_CAST = 1 << 22, /* elements */
  MAX_CASTS = 12,     /* in a kernel, and recent kernels of them to try */
  MAX_SIBLINGS = 4,   /* recent readers of an input to try */
  SECTOR = 16,        /* elements of 16 bits that a GPU reads together */
  LONG_ROW = 4096,    /* points, too many for a cache to keep their lines for the next row */
  LARGE = 1 << 20,    /* points, whose traffic takes longer than a few more launches */
};

tn_group *tn_new_group(tn_scheduler *s, tn_step_kind kind, int device) {
  tn_group *g = TN_ARENA_NEW(&s->arena, tn_group, 1);
  if (!g) {
    s->failed = true;
    return NULL;
  }
  g->step = (tn_step){.kind = kind, .device = device};
  g->id = -1;
  g->is_forward = s->is_forward;
  g->is_awaited = s->is_awaited;
  return g;
}

/* The groups that must run before `v`: those that make its inputs, and those that read what it overwrites. */
static tn_groups prerequisites(tn_scheduler *s, const tn_value *v) {
  tn_groups groups = {0};
  for (int i = 0; i < v->inputs.count; i++) {
    tn_value *input = v->inputs.at[i], *current = tn_current(input, v->device);
    if (current->group) TN_APPEND(s, &groups, current->group);
    if (input->overwriter != v) continue;
    if (input->group) TN_APPEND(s, &groups, input->group);
    for (int j = 0; j < input->readers.count; j++) TN_APPEND(s, &groups, input->readers.at[j]);
  }
  return groups;
}

void tn_link(tn_scheduler *s, tn_group *g, tn_value *v) {
  if (g->id < 0) {
    g->id = s->groups.count;
    g->step.origin = (v->op == TIN_OP_AFTER ? v->src[v->n_src - 1] : v)->node->origin;
    TN_APPEND(s, &s->groups, g);
  }
  tn_groups before = prerequisites(s, v);
  for (int i = 0; i < before.count; i++) {
    tn_group *other = before.at[i];
    if (other == g) continue;
    g->waiting++;
    TN_APPEND(s, &other->dependents, g);
    g->level = TN_MAX(g->level, other->level + 1);
  }
  for (int i = 0; i < v->inputs.count; i++) {
    tn_value *input = tn_current(v->inputs.at[i], v->device);
    if (input->group == g) continue;
    input->array->needed = true;
    TN_APPEND(s, &input->readers, g);
    g->n_arrays++;
  }
  v->group = g;
}

/* Nothing can lead back to a group that has no dependents, or to one from a lower level. */
static bool keeps_order(tn_scheduler *s, const tn_group *g, const tn_value *v) {
  if (g->dependents.count == 0) return true;
  tn_groups before = prerequisites(s, v);
  for (int i = 0; i < before.count; i++)
    if (before.at[i] != g && before.at[i]->level >= g->level) return false;
  return true;
}

static bool is_write(const tn_value *v) { return v->op == TIN_OP_AFTER; }

/* The tensor whose elements are the points at which `v` does its work. */
static tn_node *domain(const tn_value *v) {
  if (is_write(v)) return v->node->src[1]->src[0];
  return v->op == TIN_OP_SCATTER ? v->src[1]->node : v->node;
}

static uint32_t axes_at(const tn_point *point, int rank, uint32_t dims) {
  uint32_t axes = 0;
  for (int i = 0; i < rank; i++)
    if (dims & TN_BIT(i)) axes |= tn_axes_in(point->at[i]);
  return axes;
}

static bool spans_row(const tn_group *g, const tn_point *point, int rank) {
  return axes_at(point, rank, ~(uint32_t)0) & g->loops.inner;
}

/* The axis with the shortest steps in memory; for a contraction, in its result. */
static int fastest_axis(const tn_group *g) {
  uint32_t skipped = g->kind == TIN_KERNEL_CONTRACTION ? g->loops.inner : 0;
  int fastest = 0;
  for (int i = 0; i < g->loops.count; i++)
    if (!(skipped & TN_BIT(i)) && g->loop_strides[i] < g->loop_strides[fastest]) fastest = i;
  return fastest;
}

/* Whether a load that has all the group's axes takes long steps along its fastest. */
static bool transposes(const tn_group *g) {
  for (int i = 0; i < g->loads.count; i++) {
    const tn_node *address = g->loads.at[i]->src[0];
    if (__builtin_popcount(address->axes) == g->loops.count && tn_estimate_stride(address, fastest_axis(g)) >= SECTOR)
      return true;
  }
  return false;
}

/* Whether the threads of a GPU that go along a row of that length would use little of each sector that they read. So
 * it is where rows interleave, as a norm's groups do with the channels last, and where a map transposes. */
static bool wastes_sectors(const tn_group *g, uint32_t inner, double row) {
  int fastest = fastest_axis(g);
  double piece = g->loop_strides[fastest] * (double)tn_dim_hi(g->loops.extents[fastest]);
  for (int i = 0; i < g->loops.count && piece < fmin(SECTOR, row); i++)
    if (!(inner & TN_BIT(i)) && g->loop_strides[i] < SECTOR) return true;
  return g->kind == TIN_KERNEL_MAP && transposes(g);
}

/* Whether a kernel can go over the row `inner` again and again at little cost. */
static bool row_fits(const tn_scheduler *s, const tn_group *g, uint32_t inner) {
  const tin_target *target = tn_target(s, g->step.device);
  double row = 1, rows = 1;
  for (int i = 0; i < g->loops.count; i++)
    *(inner & TN_BIT(i) ? &row : &rows) *= (double)tn_dim_hi(g->loops.extents[i]);
  if (tn_is_gpu(target) && row * rows >= LARGE && wastes_sectors(g, inner, row)) return false;
  if (!target->any_strides && row * rows >= LARGE && row > LONG_ROW && transposes(g)) return false;
  double longest = (double)target->max_row / (rows < (double)target->min_rows ? 4 : 1);
  return g->kind != TIN_KERNEL_CONTRACTION && (inner & TN_BIT(fastest_axis(g))) && row <= longest;
}

/* The axes along which an address follows data. */
static uint32_t gathered_axes(const tn_node *address) {
  if (address->dtype != TIN_INDEX) return address->axes;
  uint32_t axes = 0;
  for (int i = 0; i < address->n_src && address->axes & ~axes; i++) axes |= gathered_axes(address->src[i]);
  return axes;
}

/* A product on tensor cores has too few threads to hide the latency of single elements that its epilogue gathers. */
static bool stalls_epilogue(const tn_lowering *l) {
  const tn_group *g = l->group;
  if (g->kind != TIN_KERNEL_CONTRACTION || !tn_is_gpu(tn_target(l->s, g->step.device))) return false;
  for (int i = 0; i < l->loads.count && g->first->elements >= LARGE; i++)
    if (gathered_axes(l->loads.at[i]->src[0]) & TN_BIT(fastest_axis(g))) return true;
  return false;
}

/* Moves `point` from a value with one element a row to its broadcast `to`, whose new elements must make up the row. */
static bool spread_over_row(const tn_group *g, tn_point *point, const tn_node *from, const tn_node *to) {
  if (spans_row(g, point, from->rank)) return false;
  tn_node *position = tn_index(0);
  tin_dim row = 1, new_sizes[TIN_MAX_RANK];
  for (int i = 0; i < g->loops.count; i++) {
    if (!(g->loops.inner & TN_BIT(i))) continue;
    position = tn_add(tn_mul_int(position, g->loops.extents[i]), tn_axis(i, g->loops.extents[i]));
    row = tn_dim_mul(row, g->loops.extents[i]);
  }
  int added = to->rank - from->rank;
  for (int i = 0; i < to->rank; i++) new_sizes[i] = i < added || from->shape[i - added] == 1 ? to->shape[i] : 1;
  if (tn_dim_product(new_sizes, to->rank) != row) return false;

  tn_point spread = tn_unflatten(position, new_sizes, to->rank);
  for (int i = added; i < to->rank; i++)
    if (from->shape[i - added] != 1) spread.at[i] = point->at[i - added];
  *point = spread;
  return true;
}

static bool follow(tn_scheduler *s, const tn_group *g, tn_value *v, tn_point *point);

/* Finds the element of `v` that goes with the group's point, by way of an operand. */
static bool follow_operands(tn_scheduler *s, const tn_group *g, const tn_value *v, tn_point *point) {
  const tn_node *node = v->node;
  bool in_step = tn_is_elementwise(v->op) || v->op == TIN_OP_CONTIGUOUS || v->op == TIN_OP_EXPAND;
  if (!in_step && v->op != TIN_OP_RESHAPE && v->op != TIN_OP_PERMUTE) return false;
  for (int i = 0; i < v->n_src; i++) {
    const tn_node *operand = v->src[i]->node;
    tn_point from;
    if (!follow(s, g, v->src[i], &from)) continue;
    *point = v->op == TIN_OP_RESHAPE ? tn_reshape_point(&from, operand, node) : from;
    for (int j = 0; v->op == TIN_OP_PERMUTE && j < node->rank; j++) point->at[j] = from.at[node->args[j]];
    bool broadcasts = v->op == TIN_OP_EXPAND || (in_step && operand->rank != node->rank);
    if (!broadcasts || spread_over_row(g, point, operand, node)) return true;
  }
  return false;
}

static bool follow(tn_scheduler *s, const tn_group *g, tn_value *v, tn_point *point) {
  if (v->stored) {
    v = tn_current(v, g->step.device);
    if (v->group != g || !v->point) return false;
    *point = *v->point;
    return true;
  }
  if (v->stamp == s->stamp) return false;
  v->stamp = s->stamp;
  return follow_operands(s, g, v, point);
}

static bool match_elements(const tn_value *known, const tn_point *known_point, const tn_node *node, tn_point *point) {
  if (!known || !known_point) return false;
  if (tn_dim_product(known->node->shape, known->node->rank) != tn_dim_product(node->shape, node->rank)) return false;
  *point = tn_reshape_point(known_point, known->node, node);
  return true;
}

static bool is_complete(tn_scheduler *s, const tn_point *point, int rank) {
  for (int i = 0; i < rank; i++) s->failed |= !point->at[i];
  return !s->failed;
}

/* The point of `v`, or of its operand if it reduces. */
static bool guess_point(tn_scheduler *s, const tn_group *g, tn_value *v, tn_point *point) {
  const tn_node *node = v->reduces ? v->src[0]->node : domain(v);
  s->stamp++;
  bool found = v->reduces    ? follow(s, g, v->src[0], point)
               : is_write(v) ? v->src[1]->node->rank == node->rank && follow(s, g, v->src[1], point)
                             : follow_operands(s, g, v, point);
  found = found || match_elements(g->reduced, &g->reduced_point, node, point) ||
          match_elements(g->first, g->first->point, node, point);
  return found && is_complete(s, point, node->rank);
}

static bool reads_elsewhere(const tn_nodes *loads, const tn_array *array, const tn_node *address) {
  for (int i = 0; i < loads->count; i++)
    if (loads->at[i]->args[0] == array->id && loads->at[i]->src[0] != address) return true;
  return false;
}

static bool shares_load(const tn_nodes *a, const tn_nodes *b) {
  for (int i = 0; i < a->count; i++)
    for (int j = 0; j < b->count; j++)
      if (a->at[i] == b->at[j] && a->at[i]->src[0]->op != TIN_OP_CONST) return true;
  return false;
}

/* What `v` stores when its domain is at `point`. */
typedef struct lowered_store {
  tn_point point; /* in its array */
  tn_node *expr, *predicate;
  bool whole; /* the points cover the array */
} lowered_store;

static lowered_store lower_write(tn_lowering *l, tn_value *v, const tn_point *point) {
  lowered_store w = {.point = *point, .expr = tn_element(l, v->src[1], point), .predicate = tn_always(), .whole = true};
  for (const tn_node *view = domain(v); tn_is_movement(view->op); view = view->src[0]) {
    w.point = tn_view_source(view, &w.point, &w.predicate);
    w.whole &= view->op == TIN_OP_RESHAPE || view->op == TIN_OP_PERMUTE;
  }
  tn_node *address = tn_address(l->s, v->array, &w.point, NULL);
  l->mismatch |= reads_elsewhere(&l->loads, v->array, address) || reads_elsewhere(&l->group->loads, v->array, address);
  return w;
}

static lowered_store lower_scatter(tn_lowering *l, tn_value *v, const tn_point *point) {
  int64_t axis = v->node->args[0];
  tn_node *index = tn_cast(tn_element(l, v->src[1], point), TIN_INDEX);
  lowered_store w = {
      .point = *point, .expr = tn_element(l, v->src[2], point), .predicate = tn_within(index, v->node->shape[axis])};
  w.point.at[axis] = tn_clamped(index, v->node->shape[axis]);
  return w;
}

static lowered_store lower_store(tn_lowering *l, tn_value *v, const tn_point *point) {
  if (is_write(v)) return lower_write(l, v, point);
  if (v->op == TIN_OP_SCATTER) return lower_scatter(l, v, point);
  return (lowered_store){*point, tn_compute(l, v, point), tn_always(), true};
}

/* Frees the lowering, and tells whether its result can be used. */
static bool conclude(tn_lowering *l, const lowered_store *w, int rank) {
  tn_map_free(&l->memo);
  tn_arena_free(&l->arena);
  l->s->failed |= !w->expr || !w->predicate;
  return is_complete(l->s, &w->point, rank) && !l->mismatch;
}

static void commit(tn_lowering *l, tn_value *v, const lowered_store *w) {
  tn_scheduler *s = l->s;
  tn_group *g = l->group;
  tn_point *point = TN_ARENA_NEW(&s->arena, tn_point, 1);
  if (!point) {
    s->failed = true;
    return;
  }
  *point = w->point;
  v->point = w->whole ? point : NULL;
  v->expr = w->expr;
  tin_op combine = v->op == TIN_OP_SCATTER ? tn_scalar_combine((tin_op)v->node->args[1], v->node->dtype) : TIN_OP_NONE;
  TN_APPEND(s, &g->outputs, (tn_output){v->array, point, w->expr, tn_both(g->predicate, w->predicate), combine});
  for (int i = 0; i < l->loads.count; i++) TN_APPEND(s, &g->loads, l->loads.at[i]);
  g->cost += v->cost;
  tn_link(s, g, v);
}

static bool has_room(const tn_scheduler *s, const tn_group *g, const tn_value *v) {
  int arrays = g->n_arrays + g->outputs.count + v->inputs.count + 1;
  return g->cost + v->cost <= MAX_GROUP_COST && g->outputs.count < MAX_GROUP_OUTPUTS &&
         arrays <= tn_target(s, g->step.device)->max_buffers;
}

static bool may_join(tn_scheduler *s, const tn_group *g, const tn_value *v) {
  bool is_open = g->kind == TIN_KERNEL_MAP || g->kind == TIN_KERNEL_REDUCE || g->kind == TIN_KERNEL_CONTRACTION;
  if (g->step.kind != TN_STEP_KERNEL || g->step.device != v->device || !is_open) return false;
  if (g->is_forward != s->is_forward || g->is_awaited != s->is_awaited) return false;
  if (v->reduces && !v->is_quantized && g->kind == TIN_KERNEL_CONTRACTION) return false;
  if (is_write(v) && v->src[0]->group == g) return false;
  return has_room(s, g, v) && keeps_order(s, g, v);
}

/* The axes that `v` reduces if its operand is at `point`; 0 unless they are, or can become, the group's row. */
static uint32_t reduced_axes(const tn_group *g, const tn_value *v, const tn_point *point) {
  uint32_t dims = (uint32_t)v->node->args[1], reduced = axes_at(point, v->node->rank, dims);
  bool separate = !(reduced & axes_at(point, v->node->rank, ~dims));
  /* A reduction of one term has no row either, but would run over any that its group were given. */
  return separate && (g->loops.inner ? reduced == g->loops.inner : g->kind == TIN_KERNEL_MAP) ? reduced : 0;
}

/* Such as of a weight under autocast. On a GPU its launch would cost as much as its work. */
static bool is_small_cast(const tn_scheduler *s, const tn_value *v) {
  return v->op == TIN_OP_CAST && v->src[0]->stored && !v->src[0]->group && v->elements <= MAX_CAST &&
         tn_target(s, v->device)->plain_operands;
}

static bool try_join(tn_scheduler *s, tn_group *g, tn_value *v) {
  tn_point point;
  if (!g || !may_join(s, g, v) || !guess_point(s, g, v, &point)) return false;
  if (tn_would_interleave_groups(g, v, &point)) return false;
  uint32_t inner = v->reduces ? reduced_axes(g, v, &point) : g->loops.inner;
  bool runs_over_row = v->reduces ? !g->loops.inner : spans_row(g, &point, domain(v)->rank);
  if ((v->reduces && !inner) || (runs_over_row && !row_fits(s, g, inner))) return false;

  tn_lowering l = {.s = s, .group = g};
  lowered_store w = v->reduces ? (lowered_store){point, tn_reduce_over(&l, v, &point), tn_always(), true}
                               : lower_store(&l, v, &point);
  for (int i = 0; v->reduces && i < v->node->rank; i++)
    if (v->node->args[1] >> i & 1) w.point.at[i] = tn_index(0);
  if (!conclude(&l, &w, v->node->rank) || stalls_epilogue(&l)) return false;
  if (l.used_member && v->reduces && !row_fits(s, g, inner)) return false;
  bool are_casts = g->kind == TIN_KERNEL_MAP && is_small_cast(s, g->first) && is_small_cast(s, v);
  if (!l.used_member && g->loops.count > 0 && !are_casts && !shares_load(&l.loads, &g->loads)) return false;

  g->loops.inner = inner;
  if (v->reduces && !v->is_quantized) g->kind = TIN_KERNEL_REDUCE;
  commit(&l, v, &w);
  return true;
}

static bool is_quantized_by_vector(const tn_value *v) {
  return v->op == TIN_OP_REDUCE && v->is_quantized && !v->contracts && !v->src[0]->merged;
}

/* Whether two such products seem to decode weights of one kind. */
static bool are_twins(const tn_value *a, const tn_value *b) {
  bool same = is_quantized_by_vector(a) && a->cost == b->cost && a->inputs.count == b->inputs.count;
  for (int i = 0; same && i < a->inputs.count; i++)
    same = a->inputs.at[i]->elements == b->inputs.at[i]->elements &&
           a->inputs.at[i]->node->dtype == b->inputs.at[i]->node->dtype;
  return same;
}

/* A GPU runs two of them in one loop if a value needs both, as silu(gate) * up does. */
static bool join_twin(tn_scheduler *s, tn_value *v) {
  if (!tn_target(s, v->device)->sibling_flops || v->dependents.count != 1) return false;
  const tn_values *others = &v->dependents.at[0]->inputs;
  for (int i = 0; i < others->count; i++) {
    tn_group *g = others->at[i]->group;
    if (g && g->first && g->outputs.count == 1 && are_twins(g->first, v) && try_join(s, g, v)) return true;
  }
  return false;
}

static bool join_any(tn_scheduler *s, tn_value *v) {
  if (s->fuses && is_quantized_by_vector(v)) return join_twin(s, v);
  bool is_plain_reduce = v->op == TIN_OP_REDUCE && !v->contracts && !v->is_quantized && !v->src[0]->merged;
  bool has_own_loop = v->op == TIN_OP_SCAN || v->op == TIN_OP_ARGSORT || v->op == TIN_OP_SCATTER;
  if (!s->fuses || has_own_loop || (v->reduces && !is_plain_reduce)) return false;

  for (int i = 0; i < v->inputs.count; i++)
    if (try_join(s, tn_current(v->inputs.at[i], v->device)->group, v)) return true;

  /* Failing a producer, a kernel of the same kind that reads the same memory. */
  tin_kernel_kind kind = v->reduces ? TIN_KERNEL_REDUCE : TIN_KERNEL_MAP;
  for (int i = 0; i < v->inputs.count; i++) {
    const tn_groups *readers = &tn_current(v->inputs.at[i], v->device)->readers;
    for (int j = readers->count - 1; j >= TN_MAX(readers->count - MAX_SIBLINGS, 0); j--)
      if (readers->at[j]->kind == kind && try_join(s, readers->at[j], v)) return true;
  }
  for (int i = s->casts.count - 1; i >= TN_MAX(s->casts.count - MAX_CASTS, 0) && is_small_cast(s, v); i--)
    if (s->casts.at[i]->outputs.count < MAX_CASTS && try_join(s, s->casts.at[i], v)) return true;
  return try_join(s, s->scalars, v);
}

static tin_kernel_kind own_kind(const tn_value *v) {
  if (v->reduces) return v->contracts || v->is_quantized ? TIN_KERNEL_CONTRACTION : TIN_KERNEL_REDUCE;
  if (v->op == TIN_OP_SCAN) return TIN_KERNEL_SCAN;
  if (v->op == TIN_OP_ARGSORT) return TIN_KERNEL_SORT;
  return v->op == TIN_OP_SCATTER ? TIN_KERNEL_SCATTER : TIN_KERNEL_MAP;
}

/* The gradient of a strided convolution uses other taps at each position within a stride. With a whole number of
 * strides, axes.c can split that position off, and the rest of the axis then shares its weights. */
static tin_dim loop_extent(const tn_value *v, int axis) {
  tin_dim size = domain(v)->shape[axis];
  if (!v->contracts) return size;
  for (const tn_value *sum = v; sum->op == TIN_OP_FOLD || sum->op == TIN_OP_SHRINK; sum = sum->src[0]) {
    const int64_t *args = sum->node->args;
    if (sum->op == TIN_OP_FOLD && args[0] == axis && args[2] < tn_dim_hi(size))
      return tn_dim_mul(tn_dim_floordiv(tn_dim_add(size, args[2] - 1), args[2]), args[2]);
  }
  return size;
}

static bool start_group(tn_scheduler *s, tn_value *v) {
  tn_group *g = tn_new_group(s, TN_STEP_KERNEL, v->device);
  if (!g) return false;
  g->kind = own_kind(v);
  g->first = v;

  const tn_node *node = domain(v);
  int64_t along = tn_is_ordered(g->kind) ? v->node->args[0] : -1;
  tn_point point = {0};
  g->predicate = tn_always();
  for (int i = 0; i < node->rank; i++) {
    bool is_unit = node->shape[i] == 1 && i != along;
    point.at[i] = is_unit ? tn_index(0) : tn_new_axis(&g->loops, loop_extent(v, i), i == along);
    if (loop_extent(v, i) != node->shape[i])
      g->predicate = tn_both(g->predicate, tn_within(point.at[i], node->shape[i]));
  }

  tn_lowering l = {.s = s, .group = g};
  lowered_store w = lower_store(&l, v, &point);
  if (!conclude(&l, &w, v->node->rank)) return false;
  commit(&l, v, &w);
  tn_estimate_loop_strides(tn_target(s, v->device), g, w.expr);
  if (g->loops.count == 0) s->scalars = g;
  if (is_small_cast(s, v)) TN_APPEND(s, &s->casts, g);
  return true;
}

bool tn_fuse(tn_scheduler *s, tn_value *v) {
  if (tn_max_elements(domain(v)) == 0 || v->elements == 0) {
    /* A write of no elements leaves the array as its last writer left it. */
    if (tn_overwrites(v, 0)) {
      tn_group *nothing = tn_new_group(s, TN_STEP_KERNEL, v->device);
      if (!nothing) return false;
      nothing->kind = TIN_KERNEL_LOOPS;
      tn_link(s, nothing, v);
    }
    return true;
  }
  return join_any(s, v) || (!s->failed && start_group(s, v));
}
