/* The operands of calls and copies, which are passed as strides over an array that is there already where they can be.
 */
#include "schedule/scheduler.h"

enum { ALIGNMENT = 256 };

tn_view tn_dense_view(const tn_node *node) {
  tn_view view = {node};
  for (int i = 0; i < node->rank; i++) view.strides[i] = tn_dim_product(node->shape + i + 1, node->rank - i - 1);
  return view;
}

/* False unless `address` is linear in the axes of `point`. */
static bool read_strides(tn_node *address, const tn_point *point, tn_view *view) {
  for (int i = 0; i < view->like->rank; i++) {
    if (view->like->shape[i] == 1) continue;
    tn_node *stride = tn_cofactor(address, point->at[i]);
    if (!stride || tn_axes_in(stride)) return false;
    view->strides[i] = tn_dim(stride);
    address = tn_sub(address, tn_mul(point->at[i], stride));
  }
  if (!address || tn_axes_in(address)) return false;
  view->offset = tn_dim(address);
  return true;
}

tn_array *tn_find_view(tn_scheduler *s, tn_value *v, int device, tn_passing how, tn_view *view) {
  const tn_node *node = v->node;
  tn_point axes = {0};
  for (int i = 0; i < node->rank; i++) axes.at[i] = tn_axis(i, node->shape[i]);
  tn_point point = axes;
  tn_node *predicate = tn_always();
  for (; !v->stored && tn_is_movement(v->op); v = v->src[0]) point = tn_view_source(v->node, &point, &predicate);
  if (!v->stored || v->elements == 0) return NULL;

  tn_array *array = tn_current(v, device)->array;
  array->dense |= how != TN_PASS_STRIDED;
  tn_node *address = tn_address(s, array, &point, NULL);
  s->failed |= !address || !predicate;
  const tn_view row_major = *view = tn_dense_view(node);
  if (s->failed || !tn_is_const(predicate, 1) || !read_strides(address, &axes, view)) return NULL;
  if (how == TN_PASS_STRIDED) return array;
  for (int i = 0; i < node->rank; i++)
    if (view->strides[i] != row_major.strides[i]) return NULL;
  if (how == TN_PASS_DENSE || tn_dim_is_symbolic(view->offset)) return view->offset == 0 ? array : NULL;
  return view->offset * tin_dtype_size(node->dtype) % ALIGNMENT == 0 ? array : NULL;
}

typedef struct describer {
  tn_scheduler *s;
  tn_nodes scalars;
  bool takes_sizes; /* at launch */
  bool is_symbolic;
} describer;

/* The number of the launch scalar for `dim`, or -1 if it needs none. */
static int scalar_for(describer *d, tin_dim dim) {
  if (!tn_dim_is_symbolic(dim) || !d->takes_sizes) return -1;
  tn_node *node = tn_index(dim);
  int number = 0;
  while (number < d->scalars.count && d->scalars.at[number] != node) number++;
  if (number == d->scalars.count) d->s->failed |= !node || !TN_ARENA_PUSH(&d->s->schedule->arena, &d->scalars, node);
  d->is_symbolic = true;
  return number;
}

/* A stride or an offset, as a constant factor, which shows its alignment, times a scalar. */
static int64_t split_step(describer *d, tin_dim step, int *scalar) {
  *scalar = -1;
  if (!tn_dim_is_symbolic(step) || !d->takes_sizes) return tn_dim_hi(step);
  int64_t factor = TN_MAX(tn_common_factor(tn_index(step)), 1);
  *scalar = scalar_for(d, tn_dim_floordiv(step, factor));
  return factor;
}

bool tn_describe_operands(tn_scheduler *s, tn_step *step, const tn_view *views) {
  const tn_call *call = (const tn_call *)step->call->payload;
  int n_arguments = step->call->n_src - 1, count = 0;
  tin_operand *operands = TN_ARENA_NEW(&s->schedule->arena, tin_operand, n_arguments);
  tin_operand_scalars *at_launch = TN_ARENA_NEW(&s->schedule->arena, tin_operand_scalars, n_arguments);
  if (!operands || !at_launch) return false;
  describer d = {s, .takes_sizes = call->takes_strides};
  for (int i = 0; i < n_arguments; i++) {
    tn_node *argument = step->call->src[1 + i];
    if (argument->dtype == TIN_INDEX) {
      s->failed |= !d.takes_sizes && !TN_ARENA_PUSH(&s->schedule->arena, &d.scalars, argument);
      continue;
    }
    tin_operand *operand = &operands[count];
    tin_operand_scalars *numbers = &at_launch[count++];
    *operand = (tin_operand){argument->dtype, argument->rank, .written = call->written[i]};
    for (int axis = 0; axis < argument->rank; axis++) {
      operand->shape[axis] = tn_dim_hi(argument->shape[axis]);
      numbers->shape[axis] = scalar_for(&d, argument->shape[axis]);
      operand->strides[axis] = split_step(&d, views[i].strides[axis], &numbers->strides[axis]);
    }
    operand->offset = split_step(&d, views[i].offset, &numbers->offset);
  }
  step->operands = operands;
  step->at_launch = d.is_symbolic ? at_launch : NULL;
  step->scalars = d.scalars.at;
  step->n_scalars = d.scalars.count;
  return !s->failed;
}
