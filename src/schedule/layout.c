/* The order of an intermediate's axes in memory.
 *
 * An array follows the memory that its kernel reads, so elementwise work never transposes. A contraction puts the
 * axes of its simpler operand innermost: for a convolution those are the channels. What a convolution reads has its
 * channels innermost too. One with too few output channels for that reads and writes row-major, and if it has
 * groups, takes copies where its caller has the channels last. */
#include "schedule/scheduler.h"

#include <math.h>

/* A contraction's output is not transposed for fewer elements than this. */
enum { MIN_INNERMOST = 8 };

static double least_nonzero(double a, double b) { return a == 0 || (b != 0 && b < a) ? b : a; }

/* An index that comes from data counts as a counter if it varies along only one of the axes `kept`, as a resize's do.
 */
static double estimate_stride(const tn_node *address, int axis, uint32_t kept) {
  if (address->op == TIN_OP_AXIS) return address->args[0] == axis;
  if (address->op == TIN_OP_CAST) return __builtin_popcount(address->axes & kept) == 1 && address->axes & TN_BIT(axis);
  if (address->dtype != TIN_INDEX || address->n_src != 2) return 0;
  const tn_node *a = address->src[0], *b = address->src[1];
  double of_a = estimate_stride(a, axis, kept), of_b = estimate_stride(b, axis, kept);
  switch (address->op) {
  case TIN_OP_MUL: return least_nonzero(of_a * fabs((double)b->hi), of_b * fabs((double)a->hi));
  case TIN_OP_FLOORDIV: return of_a / fmax(fabs((double)b->hi), 1);
  default: return least_nonzero(of_a, of_b);
  }
}

/* An estimate for ordering axes: the least step in `address` that a step along `axis` makes, or 0 for none. */
double tn_estimate_stride(const tn_node *address, int axis) { return estimate_stride(address, axis, 0); }

static uint32_t striding_axes(const tn_node *address, const tn_loops *loops) {
  uint32_t axes = 0;
  for (int i = 0; i < loops->count; i++)
    if (tn_estimate_stride(address, i) > 0) axes |= TN_BIT(i);
  return axes;
}

static double points_in(const tn_loops *loops, uint32_t axes) {
  double points = 1;
  for (int i = 0; i < loops->count; i++)
    if (axes & TN_BIT(i)) points *= (double)tn_dim_hi(loops->extents[i]);
  return points;
}

const tn_node *tn_lead_access(const tn_nodes *accesses, const tn_loops *loops, uint32_t axes) {
  const tn_node *lead = NULL;
  double most = 0;
  for (int i = 0; i < accesses->count; i++) {
    const tn_node *address = accesses->at[i]->src[0];
    uint32_t moved = striding_axes(address, loops);
    /* Of two that cover the same points, the one that spans more memory matters more. */
    double weight = points_in(loops, moved) + 1 - 1 / (2 + (double)address->hi);
    if (!(moved & axes) || weight <= most) continue;
    most = weight;
    lead = accesses->at[i];
  }
  return lead;
}

/* Such a product reads each byte of codes several times, though it has no windows. */
static bool only_unpacks(const tn_value *sum) {
  if (!sum->is_quantized) return false;
  while (!sum->is_product) sum = sum->src[0];
  return !sum->src[0]->has_windows && !sum->src[1]->has_windows;
}

/* The axes of a load that reads elements more than once as it sums, as one through a convolution's windows does. */
static uint32_t overlapping_axes(const tn_group *g) {
  for (int i = 0; i < g->loads.count; i++) {
    const tn_node *address = g->loads.at[i]->src[0];
    uint32_t axes = striding_axes(address, &g->loops);
    if (axes & g->loops.inner && points_in(&g->loops, axes) > (double)address->hi - (double)address->lo + 1)
      return axes;
  }
  return 0;
}

/* Those of the axes `shared` that lie inside all of `pixels` in a convolution's input, as its groups do when the
 * channels are last. */
static uint32_t interleaved_groups(const tn_group *g, uint32_t shared, uint32_t pixels) {
  const tn_node *input = tn_lead_access(&g->loads, &g->loops, g->loops.inner);
  double pixel_stride = 0;
  uint32_t groups = 0;
  if (!input || only_unpacks(g->first) || !overlapping_axes(g)) return 0;
  for (int i = 0; i < g->loops.count; i++)
    if (pixels & TN_BIT(i)) pixel_stride = least_nonzero(pixel_stride, tn_estimate_stride(input->src[0], i));
  for (int i = 0; i < g->loops.count; i++)
    if (shared & TN_BIT(i) && tn_estimate_stride(input->src[0], i) < pixel_stride) groups |= TN_BIT(i);
  return groups;
}

/* The kept axes that only one factor has, if they are fewer than those of the other. A pixel that only picks the taps
 * of a strided kernel does not count. A convolution along one axis has as many on each side, and its windows tell which
 * is which. */
static uint32_t simpler_side(const tn_group *g, const tn_node *expr) {
  while (expr->op == TIN_OP_CAST || expr->op == TIN_OP_REDUCE) expr = expr->src[0];
  if (expr->op != TIN_OP_MUL) return 0;
  uint32_t a = expr->src[0]->main_axes & ~g->loops.inner, b = expr->src[1]->main_axes & ~g->loops.inner;
  int only_a = __builtin_popcount(a & ~b), only_b = __builtin_popcount(b & ~a);
  uint32_t side = only_a < only_b ? a & ~b : b & ~a;
  if (only_a == only_b) {
    uint32_t windowed = only_unpacks(g->first) ? 0 : overlapping_axes(g);
    side = windowed & a & ~b ? b & ~a : windowed & b & ~a ? a & ~b : 0;
  }
  side |= interleaved_groups(g, a & b, (a ^ b) & ~side);
  return points_in(&g->loops, side) >= MIN_INNERMOST ? side : 0;
}

void tn_estimate_loop_strides(const tin_target *target, tn_group *g, const tn_node *expr) {
  const tn_loops *loops = &g->loops;
  bool contracts = g->kind == TIN_KERNEL_CONTRACTION;
  const tn_node *lead = contracts ? NULL : tn_lead_access(&g->loads, loops, ~(uint32_t)0);
  bool covers = lead != NULL;
  for (int i = 0; covers && i < loops->count; i++)
    covers = (g->loop_strides[i] = estimate_stride(lead->src[0], i, tn_is_gpu(target) ? ~loops->inner : 0)) > 0;
  if (covers) return;

  uint32_t innermost = contracts ? simpler_side(g, expr) : loops->inner;
  if (g->first->is_narrow && overlapping_axes(g)) innermost = 0;
  for (int i = 0; i < loops->count; i++)
    g->loop_strides[i] = loops->count - i + (innermost & TN_BIT(i) ? 0 : TIN_MAX_AXES);
}

static double stride_of_index(const tn_group *g, const tn_node *index) {
  double distance = 0;
  for (int i = 0; i < g->loops.count; i++)
    if (tn_estimate_stride(index, i) > 0) distance = least_nonzero(distance, g->loop_strides[i]);
  return distance;
}

int tn_channel_axis(const tn_value *v) {
  if (!(v->feeds & TN_FEEDS_WIDE) || !v->windowed) return -1;
  int axis = __builtin_ctz(v->windowed) - 1;
  return axis > 0 && tn_dim_hi(v->node->shape[axis]) >= MIN_INNERMOST ? axis : -1;
}

static bool feeds_only_narrow_convolutions(const tn_value *v) {
  return !(v->feeds & TN_FEEDS_WIDE) && (v->feeds & TN_FEEDS_NARROW_FOLD || (v->feeds && v->windowed));
}

bool tn_interleaves_groups(const tn_value *v) {
  int last = v->node->rank - 1;
  return v->feeds == (TN_FEEDS_NARROW | TN_FEEDS_GROUPS) && v->windowed && !(v->windowed & TN_BIT(last)) &&
         tn_dim_hi(v->node->shape[last]) >= MIN_INNERMOST;
}

bool tn_would_interleave_groups(const tn_group *g, const tn_value *v, const tn_point *point) {
  int rank = v->node->rank;
  if (!g->first->has_groups || !v->array->dense || rank < 3 || !overlapping_axes(g)) return false;
  return tn_dim_hi(v->node->shape[rank - 1]) >= MIN_INNERMOST &&
         stride_of_index(g, point->at[rank - 1]) > stride_of_index(g, point->at[rank - 2]);
}

static bool lay_out(tn_scheduler *s, tn_array *array) {
  const tn_value *origin = array->origin;
  int rank = array->like->rank, order[TIN_MAX_RANK];
  double distance[TIN_MAX_RANK];
  bool is_row_major = array->dense || !origin->point || feeds_only_narrow_convolutions(origin);
  for (int i = 0; i < rank; i++) {
    distance[i] = is_row_major ? 0 : stride_of_index(origin->group, origin->point->at[i]);
    if (!array->dense && i == tn_channel_axis(origin)) distance[i] = -1;
    if (!array->dense && origin->windowed & TN_BIT(i) && tn_interleaves_groups(origin)) distance[i] = -1;
    int j = i;
    for (; j > 0 && distance[order[j - 1]] < distance[i]; j--) order[j] = order[j - 1];
    order[j] = i;
  }

  tin_dim *strides = TN_ARENA_NEW(&s->arena, tin_dim, rank), stride = 1;
  if (!strides) return false;
  for (int i = rank - 1; i >= 0; i--) {
    strides[order[i]] = stride;
    /* It outlives the nodes of one kernel. */
    if (tn_dim_is_symbolic(stride) && !tn_schedule_hold(s->schedule, tn_index(stride))) return false;
    stride = tn_dim_mul(stride, array->like->shape[order[i]]);
  }
  array->strides = strides;
  return true;
}

tn_node *tn_address(tn_scheduler *s, tn_array *array, const tn_point *point, tn_node **predicate) {
  if (!array->strides && !lay_out(s, array)) return NULL;
  tn_node *address = tn_index(0);
  for (int i = 0; i < array->like->rank; i++) {
    tin_dim size = array->like->shape[i];
    if (size == 1) continue;
    address = tn_add(address, tn_mul_int(point->at[i], array->strides[i]));
    if (predicate) *predicate = tn_both(*predicate, tn_within(point->at[i], size));
  }
  return address;
}
