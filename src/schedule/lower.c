/* From a tensor value to the scalar expression for one of its elements.
 *
 * Views turn into index arithmetic and stored values into loads. Under a pad, a load guards its own address, so the
 * expression there can be built without knowing where the pad is. The recursion is as deep as roots.c lets an
 * expression grow. */
#include "schedule/scheduler.h"

#include <math.h>
#include <string.h>

tn_node *tn_new_axis(tn_loops *loops, tin_dim extent, bool inner) {
  if (loops->count == TIN_MAX_AXES) return tn_fail(TIN_ERR_UNSUPPORTED, "a kernel needs over %d loops", TIN_MAX_AXES);
  if (inner) loops->inner |= TN_BIT(loops->count);
  loops->extents[loops->count] = extent;
  return tn_axis(loops->count++, extent);
}

static tin_dtype accumulator(tin_dtype dtype) { return tn_is_narrow_float(dtype) ? TIN_FLOAT32 : dtype; }

static tin_op combine_of(const tn_value *v) {
  return tn_scalar_combine(v->op == TIN_OP_REDUCE ? (tin_op)v->node->args[0] : TIN_OP_ADD, v->node->dtype);
}

static tn_node *across(tin_op op, tn_node *x, int64_t arg) { return tn_apply(op, x, &arg, 1); }

static bool same_element(const tn_point *a, const tn_point *b, const tn_node *node) {
  int i = 0;
  while (i < node->rank && a->at[i] == b->at[i]) i++;
  if (i == node->rank) return true;
  const tn_node *flat = tn_flatten(a, node->shape, node->rank);
  return flat && flat == tn_flatten(b, node->shape, node->rank);
}

static tn_node *read_stored(tn_lowering *l, tn_value *v, const tn_point *point) {
  v = tn_current(v, l->group->step.device);
  if (v->group == l->group) {
    l->used_member = true;
    if (v->point && same_element(v->point, point, v->node)) return v->expr;
    l->mismatch = true;
    return tn_const_int(v->node->dtype, 0);
  }
  bool may_stray = l->n_masks > 0 || !tn_is_const(l->group->predicate, 1);
  tn_node *predicate = tn_always(), *address = tn_address(l->s, v->array, point, may_stray ? &predicate : NULL);
  tn_node *load = tn_load(v->node->dtype, v->array->id, address, predicate);
  if (load && load->op == TIN_OP_LOAD) TN_APPEND(l->s, &l->loads, load);
  return load;
}

/* An element whose point is inside its tensor only where `predicate` holds. */
static tn_node *element_where(tn_lowering *l, tn_value *v, const tn_point *point, const tn_node *predicate) {
  int masks = !tn_is_const(predicate, 1);
  l->n_masks += masks;
  tn_node *element = tn_element(l, v, point);
  l->n_masks -= masks;
  return element;
}

/* The conditions in `predicate` that vary only as `factor` does anyway. */
static tn_node *own_conditions(tn_node *predicate, const tn_node *factor) {
  if (predicate->op == TIN_OP_AND)
    return tn_both(own_conditions(predicate->src[0], factor), own_conditions(predicate->src[1], factor));
  return (predicate->axes & ~factor->axes) || (predicate->main_axes & ~factor->main_axes) ? tn_always() : predicate;
}

/* Only one factor is zeroed where the predicate fails, so that the other stays reusable: the one that varies along the
 * predicate's axes anyway, or along more axes. In the gradient of a convolution that is the incoming gradient, not the
 * weights. */
static void mask_factors(tn_node **factors, tn_node *predicate) {
  if (!factors[0] || !factors[1]) return;
  uint32_t needed = predicate->main_axes, a = factors[0]->main_axes, b = factors[1]->main_axes;
  int a_lacks = __builtin_popcount(needed & ~a), b_lacks = __builtin_popcount(needed & ~b);
  int side = a_lacks != b_lacks ? b_lacks < a_lacks : __builtin_popcount(b) > __builtin_popcount(a);
  factors[side] = tn_masked(factors[side], predicate);
  /* The other must still not look past the end of a slice or of a symbolic axis: a NaN there would survive the zero. */
  if (factors[!side]) factors[!side] = tn_masked(factors[!side], own_conditions(predicate, factors[!side]));
}

/* One term of the reduction `sum`: the element of `v` at `point`, in the accumulator's type, masked. */
static tn_node *term(tn_lowering *l, const tn_value *sum, tn_value *v, const tn_point *point, tn_node *predicate) {
  tin_dtype dtype = accumulator(sum->node->dtype);
  tn_value *product = v;
  tn_point at = *point;
  while (!product->stored && (product->op == TIN_OP_RESHAPE || product->op == TIN_OP_PERMUTE)) {
    at = tn_view_source(product->node, &at, &predicate);
    product = product->src[0];
  }
  if (sum->contracts && !product->stored && product->op == TIN_OP_CAST)
    return term(l, sum, product->src[0], &at, predicate);
  if (product->stored || !product->is_product || combine_of(sum) != TIN_OP_ADD || !predicate)
    return tn_masked(tn_scalar_cast(element_where(l, product, &at, predicate), dtype), predicate);

  /* The product of narrow floats is not rounded. */
  tn_node *factors[2];
  for (int i = 0; i < 2; i++) factors[i] = element_where(l, product->src[i], &at, predicate);
  if (sum->contracts && !tn_is_const(predicate, 1)) mask_factors(factors, predicate);
  tn_node *wide = tn_binary(TIN_OP_MUL, tn_scalar_cast(factors[0], dtype), tn_scalar_cast(factors[1], dtype));
  return sum->contracts ? wide : tn_masked(wide, predicate);
}

static tn_node *reduction(tn_lowering *l, tn_value *v, tn_value *operand, const tn_point *point, tn_node *predicate) {
  return tn_cast(across(TIN_OP_REDUCE, term(l, v, operand, point, predicate), combine_of(v)), v->node->dtype);
}

tn_node *tn_reduce_over(tn_lowering *l, tn_value *v, const tn_point *source) {
  return reduction(l, v, v->src[0], source, tn_always());
}

static tn_node *looped(tn_lowering *l, tn_value *v, const tn_point *point) {
  tn_group *g = l->group;
  tn_node *predicate = tn_always();
  tn_point at = *point;
  tn_value *level = v;
  do {
    tin_dim extents[TIN_MAX_RANK];
    tn_node *counters[TIN_MAX_RANK];
    int count = tn_is_movement(level->op) ? 0 : tn_term_extents(level->node, extents);
    for (int i = 0; i < count; i++)
      counters[i] = extents[i] == 1 ? tn_index(0) : tn_new_axis(&g->loops, extents[i], true);
    at = tn_is_movement(level->op) ? tn_view_source(level->node, &at, &predicate)
                                   : tn_term_source(level->node, &at, counters, &predicate);
    level = level->src[0];
  } while (level->merged);

  if (v->op == TIN_OP_REDUCE && level == v->src[0]) {
    g->reduced = level;
    g->reduced_point = at;
  }
  return reduction(l, v, level, &at, predicate);
}

static tn_node *unrolled(tn_lowering *l, tn_value *v, const tn_point *point) {
  tin_dim extents[TIN_MAX_RANK];
  int n_extents = tn_term_extents(v->node, extents);
  int64_t count = tn_dim_product(extents, n_extents);
  if (count == 0) return tn_const(v->node->dtype, tn_identity(combine_of(v), v->node->dtype));

  tn_node *total = NULL;
  for (int64_t i = 0; i < count; i++) {
    tn_point counters = tn_unflatten(tn_index(i), extents, n_extents);
    tn_node *predicate = tn_always();
    tn_point source = tn_term_source(v->node, point, counters.at, &predicate);
    tn_node *next = term(l, v, v->src[0], &source, predicate);
    total = i == 0 ? next : tn_binary(combine_of(v), total, next);
  }
  return tn_cast(total, v->node->dtype);
}

static tn_node *gathered(tn_lowering *l, tn_value *v, const tn_point *point) {
  int64_t axis = v->node->args[0];
  tin_dim size = v->src[0]->node->shape[axis];
  tn_node *index = tn_cast(tn_element(l, v->src[1], point), TIN_INDEX);
  tn_point source = *point;
  source.at[axis] = tn_clamped(index, size);
  tn_node *element = element_where(l, v->src[0], &source, tn_less(tn_index(0), tn_index(size)));
  tn_node *inside = tn_within(index, size);
  if (v->node->n_args == 1) return tn_masked(element, inside);
  tn_node *choices[] = {inside, element, tn_const_float(v->node->dtype, NAN)};
  return tn_scalar_op(TIN_OP_WHERE, v->node->dtype, choices, 3);
}

static tn_node *elementwise(tn_lowering *l, tn_value *v, const tn_point *point) {
  tn_node *src[3] = {0};
  for (int i = 0; i < v->n_src; i++) src[i] = tn_element(l, v->src[i], point);
  return tn_scalar_op(v->op, v->node->dtype, src, v->n_src);
}

/* A launch scalar is never narrow, and belongs to no device. */
static tn_node *launch_scalar(const tn_node *node) {
  tn_node_spec spec = {TIN_OP_SCALAR, accumulator(node->dtype), .n_args = node->n_args, .args = node->args};
  return tn_cast(tn_node_make(&spec), node->dtype);
}

tn_node *tn_compute(tn_lowering *l, tn_value *v, const tn_point *point) {
  tn_node *node = v->node;
  if (v->reduces) return looped(l, v, point);
  if (tn_is_elementwise(v->op)) return elementwise(l, v, point);
  if (tn_is_movement(v->op)) {
    tn_node *predicate = tn_always();
    tn_point source = tn_view_source(node, point, &predicate);
    return tn_is_const(predicate, 0) ? tn_const_int(node->dtype, 0)
                                     : tn_masked(element_where(l, v->src[0], &source, predicate), predicate);
  }
  switch (v->op) {
  case TIN_OP_CONST: return tn_const(node->dtype, tn_const_value(node));
  case TIN_OP_SCALAR: return launch_scalar(node);
  case TIN_OP_IOTA: return tn_scalar_cast(point->at[0], node->dtype);
  case TIN_OP_CONTIGUOUS:
  case TIN_OP_COPY: return tn_element(l, v->src[0], point);
  case TIN_OP_GATHER: return gathered(l, v, point);
  case TIN_OP_REDUCE:
  case TIN_OP_FOLD: return unrolled(l, v, point);
  case TIN_OP_SCAN: {
    tn_node *x = tn_scalar_cast(tn_element(l, v->src[0], point), accumulator(node->dtype));
    return tn_cast(across(TIN_OP_SCAN, x, tn_scalar_combine((tin_op)node->args[1], node->dtype)), node->dtype);
  }
  case TIN_OP_ARGSORT: {
    tn_node *x = tn_scalar_cast(tn_element(l, v->src[0], point), accumulator(v->src[0]->node->dtype));
    return across(TIN_OP_ARGSORT, x, node->args[1]);
  }
  default: return tn_fail(TIN_ERR_VALUE, "schedule: a %s node cannot be computed", tin_op_name(v->op));
  }
}

/* An element of a value that one lowering has computed. roots.c bounds an expression's cost, and so their number. */
typedef struct known_element {
  struct known_element *earlier;
  tn_node *expr, *at[];
} known_element;

static tn_node *compute_once(tn_lowering *l, tn_value *v, const tn_point *point) {
  size_t bytes = (size_t)v->node->rank * sizeof(tn_node *);
  known_element *latest = tn_map_get(&l->memo, v);
  for (const known_element *known = latest; known; known = known->earlier)
    if (memcmp(known->at, point->at, bytes) == 0) return known->expr;

  known_element *added = tn_arena_alloc(&l->arena, 1, sizeof *added + bytes);
  if (!added || !(added->expr = tn_compute(l, v, point))) return NULL;
  added->earlier = latest;
  memcpy(added->at, point->at, bytes);
  return tn_map_set(&l->memo, v, added) ? added->expr : NULL;
}

tn_node *tn_element(tn_lowering *l, tn_value *v, const tn_point *point) {
  tn_node *node = v->node;
  if (node->dtype == TIN_INDEX && node->rank == 0) return node;
  if (v->elements == 0) return tn_const_int(node->dtype, 0);
  if (v->stored) return read_stored(l, v, point);
  if (v->uses < 2 || v->n_src == 0) return tn_compute(l, v, point);
  return compute_once(l, v, point);
}
