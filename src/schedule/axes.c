/* Gives a kernel the simplest loops that do its work: splits an axis where that removes a division or a mask, orders
 * the axes by their strides, and merges neighbours that every index treats as one. */
#include "schedule/scheduler.h"

#include <math.h>

#include "ir/walk.h"

enum {
  MIN_STRETCH = 16, /* whole vectors on any device */
  MIN_PERIODS = 4,  /* in an axis that is worth padding to a whole number of them */
  GPU_VECTOR = 8,   /* elements of 16 bits */
};

typedef struct kernel_body {
  tin_kernel_kind kind;
  tn_loops *loops;
  tn_node **stores;
  int n_stores;
  bool may_pad, may_divide;
  tn_nodes order;
} kernel_body;

static bool list_nodes(kernel_body *k) {
  k->order.count = 0;
  return tn_toposort(k->stores, k->n_stores, false, &k->order);
}

/* Moves the body to the loops `to`, with old axis i standing for `indices[i]`. */
static bool change_loops(kernel_body *k, const tn_loops *to, tn_node *const *indices) {
  tn_map replacements = {0};
  bool ok = true;
  for (int i = 0; ok && i < k->loops->count; i++) {
    tn_node *axis = tn_axis(i, k->loops->extents[i]);
    ok = axis && indices[i] && (axis->op != TIN_OP_AXIS || tn_map_set(&replacements, axis, indices[i]));
  }
  ok = ok && tn_substitute(k->stores, k->n_stores, &replacements);
  tn_map_free(&replacements);
  *k->loops = *to;
  return ok && list_nodes(k);
}

/* Scans, sorts and scatters have exactly one inner axis. */
static bool is_fixed(const kernel_body *k, int axis) {
  return tn_is_ordered(k->kind) && (k->loops->inner & TN_BIT(axis));
}

static bool is_scaled(const tn_node *node) { return node->op == TIN_OP_MUL && node->src[1]->op == TIN_OP_CONST; }

static int64_t coefficient(const tn_node *sum, int axis) {
  if (sum->op == TIN_OP_AXIS) return sum->args[0] == axis;
  if (sum->op == TIN_OP_ADD) return coefficient(sum->src[0], axis) + coefficient(sum->src[1], axis);
  return is_scaled(sum) ? coefficient(sum->src[0], axis) * sum->src[1]->args[0] : 0;
}

static bool is_proper_factor(tn_node *factor, tin_dim extent) {
  if (tn_axes_in(factor) || factor->lo < 0 || !tn_dim_is_symbolic(extent)) return false;
  tn_node *whole = tn_index(extent), *rest = tn_floordiv(whole, factor);
  return rest && rest->lo >= 0 && whole != factor && tn_mul(rest, factor) == whole;
}

/* The factor by which splitting `axis` makes its outer part drop out of `node`, a division or remainder; else 0. It
 * may be symbolic, as the pixels are among the elements of a group of channels. */
static tin_dim useful_split(const kernel_body *k, const tn_node *node, int axis) {
  bool divides = node->op == TIN_OP_FLOORDIV || node->op == TIN_OP_MOD;
  if (!divides || node->dtype != TIN_INDEX || is_fixed(k, axis)) return 0;
  if (node->src[1]->op != TIN_OP_CONST)
    return coefficient(node->src[0], axis) == 1 && is_proper_factor(node->src[1], k->loops->extents[axis])
               ? tn_dim(node->src[1])
               : 0;
  int64_t scale = coefficient(node->src[0], axis), divisor = node->src[1]->args[0], extent = k->loops->extents[axis];
  if (scale < 0) scale = -scale;
  if (scale == 0 || divisor % scale != 0) return 0;
  int64_t factor = divisor / scale;
  if (tn_dim_is_symbolic(extent)) return factor > 1 && tn_common_factor(tn_index(extent)) % factor == 0 ? factor : 0;
  bool fits = extent % factor == 0 || (k->may_pad && node->op == TIN_OP_MOD && extent >= MIN_PERIODS * factor);
  return factor > 1 && factor < extent && fits ? factor : 0;
}

/* The length of the stretches of `axis` in which no comparison of it changes, as where tensors are joined; else 0. */
static int64_t steady_stretch(const kernel_body *k, int axis) {
  int64_t extent = k->loops->extents[axis], stretch = extent;
  for (int i = 0; i < k->order.count && !tn_dim_is_symbolic(extent); i++) {
    const tn_node *test = k->order.at[i];
    if (test->op != TIN_OP_LT || test->src[0]->dtype != TIN_INDEX || !(tn_axes_in(test) & TN_BIT(axis))) continue;
    bool is_above = test->src[0]->op == TIN_OP_CONST;
    const tn_node *bound = test->src[!is_above];
    if (bound->op != TIN_OP_CONST || test->src[is_above]->op != TIN_OP_AXIS) return 0;
    stretch = tn_gcd(stretch, bound->args[0] + is_above);
  }
  return !tn_dim_is_symbolic(extent) && stretch < extent && stretch % MIN_STRETCH == 0 ? stretch : 0;
}

typedef struct padding {
  int axis; /* that counts the periods. A load that does not vary along it reads only what real points read */
  tn_node *is_real;
} padding;

static tn_node *mask_access(tn_node *node, void *context) {
  const padding *pad = context;
  tn_node *is_real = pad->is_real;
  if (node->op == TIN_OP_LOAD) return tn_axes_in(node) & TN_BIT(pad->axis) ? tn_masked(node, is_real) : node;
  if (node->op != TIN_OP_STORE) return node;
  tn_node *src[] = {node->src[0], node->src[1], node->n_src > 2 ? tn_both(node->src[2], is_real) : is_real};
  return tn_node_make(&(tn_node_spec){TIN_OP_STORE, TIN_VOID, .n_src = 3, .src = src, .n_args = 2, .args = node->args});
}

/* Keeps the points where `is_real` is false away from memory. */
static bool mask_accesses(kernel_body *k, padding pad) {
  tn_map rebuilt = {0};
  bool ok = pad.is_real && tn_rebuild(k->stores, k->n_stores, &rebuilt, mask_access, &pad);
  tn_map_free(&rebuilt);
  return ok && list_nodes(k);
}

static bool split(kernel_body *k, int axis, tin_dim factor) {
  tn_loops to = *k->loops;
  tin_dim extent = to.extents[axis];
  bool pads = !tn_dim_is_symbolic(extent) && extent % factor != 0;
  to.extents[axis] = pads ? extent / factor + 1 : tn_dim_floordiv(extent, factor);
  tn_node *indices[TIN_MAX_AXES];
  for (int i = 0; i < to.count; i++) indices[i] = tn_axis(i, to.extents[i]);
  indices[axis] = tn_add(tn_mul_int(indices[axis], factor), tn_new_axis(&to, factor, to.inner & TN_BIT(axis)));
  return change_loops(k, &to, indices) &&
         (!pads || mask_accesses(k, (padding){axis, tn_within(indices[axis], extent)}));
}

static bool split_axes(kernel_body *k) {
  for (int i = 0; i < k->order.count && k->loops->count < TIN_MAX_AXES; i++) {
    for (int axis = 0; axis < k->loops->count; axis++) {
      tin_dim factor = useful_split(k, k->order.at[i], axis);
      if (!factor) continue;
      if (!split(k, axis, factor)) return false;
      i = -1;
      break;
    }
  }
  for (int axis = k->loops->count - 1; axis >= 0 && k->kind == TIN_KERNEL_MAP; axis--) {
    int64_t stretch = k->loops->count < TIN_MAX_AXES ? steady_stretch(k, axis) : 0;
    if (stretch && !split(k, axis, stretch)) return false;
  }
  return true;
}

/* A sum, or a multiple by a number or by a symbolic size. A product of two axes is neither. */
static bool is_linear(const tn_node *node) {
  for (int i = 0; node->op == TIN_OP_MUL && i < 2; i++)
    if (node->src[i]->symbolic && !tn_axes_in(node->src[i])) return true;
  return node->op == TIN_OP_ADD || is_scaled(node);
}

/* Whether a step along `outer` moves `sum` as far as all the steps along `inner` do. */
static bool steps_evenly(const tn_loops *loops, tn_node *sum, int outer, int inner) {
  tin_dim extent = loops->extents[inner];
  uint32_t both = TN_BIT(outer) | TN_BIT(inner);
  if (!(tn_axes_in(sum) & both)) return true;
  if (!sum->symbolic && !tn_dim_is_symbolic(extent)) return coefficient(sum, outer) == coefficient(sum, inner) * extent;
  tn_node *stride = tn_cofactor(sum, tn_axis(inner, extent));
  return stride && !(tn_axes_in(stride) & both) &&
         tn_cofactor(sum, tn_axis(outer, loops->extents[outer])) == tn_mul_int(stride, extent);
}

/* Whether `node` loads what an epilogue broadcasts, such as the statistics of a norm. */
static bool is_broadcast_load(const kernel_body *k, const tn_node *node) {
  int n_kept = k->loops->count - __builtin_popcount(k->loops->inner);
  return node->op == TIN_OP_LOAD && !(node->axes & k->loops->inner) && __builtin_popcount(node->axes) < n_kept;
}

/* Whether every index depends on the two axes only through outer * extent(inner) + inner. With `divides`, those of
 * broadcast loads need not. */
static bool can_merge(const kernel_body *k, int outer, int inner, bool divides) {
  bool same_role = !(k->loops->inner & TN_BIT(outer)) == !(k->loops->inner & TN_BIT(inner));
  if (!same_role || is_fixed(k, inner)) return false;
  for (int i = 0; i < k->order.count; i++) {
    const tn_node *user = k->order.at[i];
    if ((user->dtype == TIN_INDEX && is_linear(user)) || (divides && is_broadcast_load(k, user))) continue;
    for (int j = 0; j < user->n_src; j++)
      if (user->src[j]->dtype == TIN_INDEX && !steps_evenly(k->loops, user->src[j], outer, inner)) return false;
  }
  return true;
}

/* Kept axes go by the first store, unless the kernel reads far more than it writes. Inner axes go by the main load. */
static bool order_axes(const kernel_body *k, int *order) {
  const tn_loops *loops = k->loops;
  tn_nodes loads = {0};
  for (int i = 0; i < k->order.count; i++)
    if (k->order.at[i]->op == TIN_OP_LOAD && !TN_PUSH(&loads, k->order.at[i])) {
      tn_free(loads.at);
      return false;
    }
  const tn_node *store = k->stores[0], *load = tn_lead_access(&loads, loops, loops->inner);
  tn_free(loads.at);

  double distance[TIN_MAX_AXES];
  for (int i = 0; i < loops->count; i++) {
    bool is_inner = loops->inner & TN_BIT(i);
    const tn_node *lead = load && (is_inner || k->kind == TIN_KERNEL_REDUCE) ? load : store;
    distance[i] = tn_estimate_stride(lead->src[0], i);
    if (distance[i] == 0) distance[i] = INFINITY;
    int j = i;
    for (; j > 0; j--) {
      bool other_is_inner = loops->inner & TN_BIT(order[j - 1]);
      if (is_inner != other_is_inner ? is_inner : distance[order[j - 1]] >= distance[i]) break;
      order[j] = order[j - 1];
    }
    order[j] = i;
  }
  return true;
}

static bool order_and_merge(kernel_body *k) {
  int order[TIN_MAX_AXES];
  if (!order_axes(k, order)) return false;

  /* A run of merged axes is counted by its last one. */
  tn_loops to = {0};
  tn_node *indices[TIN_MAX_AXES];
  tin_dim extent = 1;
  for (int i = 0; i < k->loops->count; i++) {
    int axis = order[i];
    extent = tn_dim_mul(extent, k->loops->extents[axis]);
    if (i + 1 < k->loops->count && can_merge(k, axis, order[i + 1], false)) {
      indices[axis] = tn_index(0);
      continue;
    }
    indices[axis] = tn_new_axis(&to, extent, k->loops->inner & TN_BIT(axis));
    extent = 1;
  }
  return change_loops(k, &to, indices);
}

/* Merges the last two kept axes at the price of a division, where the last is no whole number of vectors. The channels
 * of a product stay one axis that way, though a norm in its epilogue takes them in groups of two. */
static bool lengthen_last_axis(kernel_body *k) {
  int last = k->loops->count - __builtin_popcount(k->loops->inner) - 1;
  if (!k->may_divide || last < 1) return true;
  tin_dim outer = k->loops->extents[last - 1], extent = k->loops->extents[last];
  if (tn_dim_is_symbolic(outer) || tn_dim_is_symbolic(extent) || extent % GPU_VECTOR == 0 ||
      !can_merge(k, last - 1, last, true))
    return true;

  tn_loops to = {0};
  tn_node *indices[TIN_MAX_AXES];
  for (int i = 0; i < k->loops->count; i++)
    if (i != last - 1)
      indices[i] = tn_new_axis(&to, i == last ? outer * extent : k->loops->extents[i], k->loops->inner & TN_BIT(i));
  indices[last - 1] = tn_floordiv(indices[last], tn_index(extent));
  indices[last] = tn_mod(indices[last], tn_index(extent));
  return change_loops(k, &to, indices);
}

/* A remainder makes a CPU's loads gathers, so there a map's axis is split even if it has to be padded for that. */
bool tn_arrange_axes(const tin_target *target, tn_group *g, tn_node **stores, int n_stores) {
  kernel_body k = {g->kind, &g->loops, stores, n_stores, .may_pad = target->host_memory && g->kind == TIN_KERNEL_MAP};
  k.may_divide = tn_is_gpu(target) && g->kind == TIN_KERNEL_CONTRACTION;
  bool ok = list_nodes(&k) && split_axes(&k) && order_and_merge(&k) && lengthen_last_axis(&k);
  tn_free(k.order.at);
  return ok;
}
