/* Reading a call of attention: where its operands are, and its expressions as a kernel. */
#include "ir/attention.h"

#include <string.h>

static const struct {
  const char *name;
  tn_attention_roles roles; /* after q, k, v, the terms and the tiles that are seen */
} passes[] = {
    [TN_ATTEND] = {TN_ATTEND_NAME, {0, 3, {TN_OUT, TN_PEAK, TN_LOG_TOTAL}}},
    [TN_ATTEND_BACKWARD] = {TN_ATTEND_BACKWARD_NAME,
                            {4, 8, {TN_OUT, TN_PEAK, TN_LOG_TOTAL, TN_D_OUT, TN_D_Q, TN_D_K, TN_D_V, TN_DOT}}},
    [TN_ATTEND_TERM_GRADIENT] = {TN_ATTEND_TERM_GRADIENT_NAME,
                                 {4, 5, {TN_PEAK, TN_LOG_TOTAL, TN_DOT, TN_D_OUT, TN_D_TERM}}},
};

tn_attention_roles tn_roles_of(const tn_attention *a) {
  const tn_attention_roles *own = &passes[a->pass].roles;
  tn_attention_roles all = {.count = 3, .at = {TN_Q, TN_K, TN_V}};
  for (int i = 0; i < a->n_terms; i++) all.at[all.count++] = TN_TERM + i;
  if (a->has_seen) all.at[all.count++] = TN_SEEN;
  all.n_inputs = all.count + own->n_inputs;
  for (int i = 0; i < own->count; i++) all.at[all.count++] = own->at[i];
  return all;
}

static tin_operand in_usual_order(const tin_operand *given, bool is_swapped) {
  tin_operand operand = *given;
  for (int axis = TN_BATCH; axis <= TN_COLUMN; axis++) {
    int from = is_swapped && (axis == TN_HEAD || axis == TN_ROW) ? TN_HEAD + TN_ROW - axis : axis;
    operand.shape[axis] = from < given->rank ? given->shape[from] : 1;
    operand.strides[axis] = operand.shape[axis] > 1 ? given->strides[from] : 0;
  }
  return operand;
}

static tin_operand_scalars scalars_in_usual_order(const tin_call_site *call, int slot, bool is_swapped) {
  tin_operand_scalars scalars;
  memset(&scalars, -1, sizeof scalars);
  for (int from = 0; call->at_launch && from < call->operands[slot].rank; from++) {
    int axis = is_swapped && (from == TN_HEAD || from == TN_ROW) ? TN_HEAD + TN_ROW - from : from;
    scalars.shape[axis] = call->at_launch[slot].shape[from];
    if (call->operands[slot].shape[from] > 1) scalars.strides[axis] = call->at_launch[slot].strides[from];
  }
  if (call->at_launch) scalars.offset = call->at_launch[slot].offset;
  return scalars;
}

static bool has_plain_heads(const tin_operand_scalars *scalars) {
  return scalars->shape[TN_HEAD] < 0 && scalars->shape[TN_COLUMN] < 0;
}

bool tn_read_attention(const tin_call_site *call, tn_attention_site *site) {
  bool is_attention = false;
  for (int i = 0; !call->source && i < TN_COUNT(passes); i++) is_attention |= strcmp(call->name, passes[i].name) == 0;
  if (!is_attention) return false;

  const tn_attention *a = (const tn_attention *)call->attributes;
  const int64_t *q = call->operands[TN_Q].shape, *v = call->operands[TN_V].shape;
  *site = (tn_attention_site){a, q[TN_BATCH], q[TN_HEAD], v[TN_HEAD], q[TN_ROW], v[TN_ROW], q[TN_COLUMN], v[TN_COLUMN]};
  site->first_diagonal = TN_MIN(TN_MAX(a->first_diagonal, -site->queries), site->keys);
  site->last_diagonal = TN_MIN(TN_MAX(a->last_diagonal, -site->queries), site->keys);
  memset(site->slots, -1, sizeof site->slots);
  memset(site->at_launch, -1, sizeof site->at_launch);
  tn_attention_roles roles = tn_roles_of(a);
  for (int slot = 0; slot < roles.count; slot++) {
    tn_attention_role role = roles.at[slot];
    site->slots[role] = slot;
    bool is_swapped = slot >= roles.n_inputs && tn_has_swapped_axes(a, role);
    site->operands[role] = in_usual_order(&call->operands[slot], is_swapped);
    site->at_launch[role] = scalars_in_usual_order(call, slot, is_swapped);
  }
  site->is_symbolic = call->at_launch != NULL;
  site->n_scalars = call->n_scalars;
  return has_plain_heads(&site->at_launch[TN_Q]) && has_plain_heads(&site->at_launch[TN_V]);
}

enum { EXPRS_OF_A_LEAF = 6 * TN_SCORE_AXES + 5 };

static const int64_t FAR = (int64_t)1 << 56; /* beyond any address */

typedef struct kernel_maker {
  const tn_attention_site *site;
  tin_kernel *kernel;
  tin_expr *exprs;
  tin_kernel_buffer *buffers;
} kernel_maker;

static int add(kernel_maker *maker, tin_expr expr) {
  for (int s = 0; s < 3; s++)
    if (expr.src[s] >= 0) expr.axes |= maker->exprs[expr.src[s]].axes;
  maker->exprs[maker->kernel->n_exprs] = expr;
  return maker->kernel->n_exprs++;
}

static int add_index(kernel_maker *maker, tin_op op, int a, int b, int64_t lo, int64_t hi) {
  tin_scalar value = {.i = op == TIN_OP_CONST ? lo : 0};
  return add(maker, (tin_expr){op, .dtype = TIN_INDEX, .src = {a, b, -1}, .value = value, .lo = lo, .hi = hi});
}

static int add_cast(kernel_maker *maker, int x, tin_dtype dtype) {
  return maker->exprs[x].dtype == dtype ? x : add(maker, (tin_expr){TIN_OP_CAST, .dtype = dtype, .src = {x, -1, -1}});
}

static int add_scalar(kernel_maker *maker, int slot, int64_t lo, int64_t hi) {
  return add(maker,
             (tin_expr){TIN_OP_SCALAR, .dtype = TIN_INDEX, .src = {-1, -1, -1}, .slot = slot, .lo = lo, .hi = hi});
}

/* `x` times the launch scalar `slot`, if that is not -1. Nothing is known of that one's bounds. */
static int add_scaled(kernel_maker *maker, int x, int slot) {
  if (slot < 0) return x;
  return add_index(maker, TIN_OP_MUL, x, add_scalar(maker, slot, -FAR, FAR), -FAR, FAR);
}

/* The expression number of an axis is the axis. */
static int add_term(kernel_maker *maker, tn_attention_role role) {
  static const int operand_axes[TN_SCORE_AXES] = {TN_BATCH, TN_HEAD, TN_COLUMN, TN_ROW};
  const tin_operand *term = &maker->site->operands[role];
  const tin_operand_scalars *scalars = &maker->site->at_launch[role];
  const tin_expr *exprs = maker->exprs;
  int address = add_scaled(maker, add_index(maker, TIN_OP_CONST, -1, -1, term->offset, term->offset), scalars->offset);
  for (int axis = 0; axis < TN_SCORE_AXES; axis++) {
    int64_t stride = term->strides[operand_axes[axis]], reach = stride * exprs[axis].hi;
    if (stride == 0) continue;
    int factor = add_index(maker, TIN_OP_CONST, -1, -1, stride, stride);
    int step = add_index(maker, TIN_OP_MUL, axis, factor, TN_MIN(reach, 0), TN_MAX(reach, 0));
    step = add_scaled(maker, step, scalars->strides[operand_axes[axis]]);
    address = add_index(maker, TIN_OP_ADD, address, step, exprs[address].lo + exprs[step].lo,
                        exprs[address].hi + exprs[step].hi);
  }
  int slot = maker->site->slots[role];
  maker->buffers[slot] = (tin_kernel_buffer){term->dtype, exprs[address].hi + 1, .read = true};
  return add(maker, (tin_expr){TIN_OP_LOAD, .dtype = term->dtype, .src = {address, -1, -1}, .slot = slot});
}

static int add_leaf(kernel_maker *maker, int leaf, tin_dtype dtype) {
  if (leaf >= TN_LEAF_TERM) return add_cast(maker, add_term(maker, TN_TERM + leaf - TN_LEAF_TERM), dtype);
  if (leaf == TN_LEAF_QUERY) return add_cast(maker, TN_SCORE_QUERY, dtype);
  if (leaf == TN_LEAF_KEY) return add_cast(maker, TN_SCORE_KEY, dtype);
  return add(maker, (tin_expr){TIN_OP_PARAM, .dtype = dtype, .src = {-1, -1, -1}, .axes = (1 << TN_SCORE_AXES) - 1});
}

const tn_score_kernel *tn_score_kernel_of(const tn_attention_site *site, tn_arena *arena) {
  const tn_attention *a = site->form;
  tn_score_kernel *made = TN_ARENA_NEW(arena, tn_score_kernel, 1);
  tin_expr *exprs = TN_ARENA_NEW(arena, tin_expr, 2 * TN_SCORE_AXES + a->n_steps + TN_N_LEAVES * EXPRS_OF_A_LEAF);
  tin_kernel_buffer *buffers = TN_ARENA_NEW(arena, tin_kernel_buffer, TN_N_ROLES);
  if (!made || !exprs || !buffers) return NULL;
  made->kernel = (tin_kernel){.kind = TIN_KERNEL_MAP,
                              .name = "score",
                              .n_axes = TN_SCORE_AXES,
                              .n_kept = TN_SCORE_AXES,
                              .n_buffers = tn_roles_of(a).count,
                              .buffers = buffers,
                              .n_scalars = site->n_scalars,
                              .exprs = exprs};
  kernel_maker maker = {site, &made->kernel, exprs, buffers};
  int64_t sizes[TN_SCORE_AXES] = {site->batch, site->heads, site->keys, site->queries};
  for (int axis = 0; axis < TN_SCORE_AXES; axis++) {
    made->kernel.axes[axis] = (tin_axis){sizes[axis], -1};
    add(&maker, (tin_expr){TIN_OP_AXIS, .dtype = TIN_INDEX, .src = {-1, -1, -1}, .slot = axis, .axes = 1u << axis,
                           .hi = sizes[axis] - 1});
  }
  const int *q = site->at_launch[TN_Q].shape,
            extents[] = {q[TN_BATCH], -1, site->at_launch[TN_V].shape[TN_ROW], q[TN_ROW]};
  for (int axis = 0; axis < TN_SCORE_AXES; axis++)
    if (extents[axis] >= 0) made->kernel.axes[axis].extent = add_scalar(&maker, extents[axis], 1, sizes[axis]);

  int numbers[TN_MAX_SCORE_STEPS] = {0};
  for (int leaf = 0; leaf < TN_N_LEAVES; leaf++) made->leaves[leaf] = -1;
  for (int i = 0; i < a->n_steps; i++) {
    const tn_score_step *step = &a->steps[i];
    tin_expr expr = {step->op, .dtype = step->dtype, .value = step->value};
    for (int s = 0; s < 3; s++) expr.src[s] = step->src[s] < 0 ? -1 : numbers[step->src[s]];
    if (step->op == TIN_OP_PARAM)
      numbers[i] = made->leaves[step->value.i] = add_leaf(&maker, (int)step->value.i, step->dtype);
    else
      numbers[i] = add(&maker, expr);
  }
  made->score = numbers[a->score];
  made->factor = a->factor < 0 ? -1 : numbers[a->factor];
  made->gradient = a->gradient < 0 ? -1 : numbers[a->gradient];
  return made;
}
