/* Convolutions in narrow groups with the channels last, as products of several neighbouring groups at a time.
 *
 * One group would use a part of each cache line that it reads, and of its tile. So a kernel is derived in which both
 * axes of channels run through a *bundle* of groups: with 8 channels in a group, channel 19 is channel 3 of the
 * bundle's third group. Only pairs of channels from the same group count. If one of the axes is summed, the weights are
 * zero for other pairs. If both are kept, as in the weights' gradient, the sums of other pairs are not stored. */
#include <string.h>

#include "codegen/draft.h"
#include "codegen/gpu/contraction.h"

typedef struct bundling {
  const tin_kernel *old;
  tn_draft new;
  int image, other;   /* the operands */
  int groups;         /* the axis */
  int x, y;           /* the axes of channels: the one along which the image is dense, and one that it lacks */
  int count;          /* of the groups in a bundle */
  int are_same_group; /* a new expression */
} bundling;

static int64_t size_of(const bundling *b, int axis) { return b->old->axes[axis].size; }

static bool is_linear(const tin_kernel *kernel, const tin_expr *expr) {
  bool is_scaled = expr->op == TIN_OP_MUL && kernel->exprs[expr->src[1]].op == TIN_OP_CONST;
  return expr->dtype == TIN_INDEX && (expr->op == TIN_OP_ADD || is_scaled);
}

/* Whether, for all that is `needed`, a step past the last of `channels` leads to the first of the next group. */
static bool runs_on(const bundling *b, const bool *needed, int channels) {
  for (int i = 0; i < b->old->n_exprs; i++) {
    const tin_expr *user = &b->old->exprs[i];
    for (int s = 0; s < 3 && needed[i] && !is_linear(b->old, user); s++) {
      if (user->src[s] < 0 || b->old->exprs[user->src[s]].dtype != TIN_INDEX) continue;
      tin_affine index = tin_kernel_affine(b->old, user->src[s]);
      if (index.stride[b->groups] != index.stride[channels] * size_of(b, channels)) return false;
    }
  }
  return true;
}

/* The group within the bundle, or with MOD the channel within that. */
static int divide(bundling *b, tin_op op, int channels) {
  int64_t size = size_of(b, channels);
  return tn_draft_binary(&b->new, op, TIN_INDEX, tn_draft_axis(&b->new, channels), tn_draft_constant(&b->new, size), 0,
                         (op == TIN_OP_MOD ? size : b->count) - 1);
}

/* The old counter of `axis`. Those of `running` go on through the bundle, with no division, and leave the counter of
 * the groups at the bundle's first. If it is -1, the group is that of y. */
static int old_counter(bundling *b, int axis, int running) {
  if (axis == b->groups)
    return tn_draft_add_scaled(&b->new, running < 0 ? divide(b, TIN_OP_FLOORDIV, b->y) : tn_draft_constant(&b->new, 0),
                               tn_draft_axis(&b->new, axis), b->count);
  bool is_channel = axis == b->x || axis == b->y;
  return is_channel && running < 0 ? divide(b, TIN_OP_MOD, axis) : tn_draft_axis(&b->new, axis);
}

/* Gives the new number of an old expression, and notes it in `copies`. With `masked`, that access takes place only
 * between channels of the same group. */
static int copy(bundling *b, int number, int running, int masked, int *copies) {
  if (number < 0 || copies[number] >= 0) return number < 0 ? -1 : copies[number];
  tin_expr expr = b->old->exprs[number];
  if (expr.op == TIN_OP_AXIS) return copies[number] = old_counter(b, expr.slot, running);
  for (int s = 0; s < 3; s++) expr.src[s] = copy(b, expr.src[s], running, masked, copies);
  if (running >= 0 && is_linear(b->old, &expr)) {
    int64_t further = tin_kernel_affine(b->old, number).stride[running] * size_of(b, running) * (b->count - 1);
    *(further > 0 ? &expr.hi : &expr.lo) += further;
  }
  if (number == masked) {
    int *predicate = &expr.src[expr.op == TIN_OP_LOAD ? 1 : 2];
    *predicate = *predicate < 0 ? b->are_same_group
                                : tn_draft_binary(&b->new, TIN_OP_AND, TIN_BOOL, *predicate, b->are_same_group, 0, 1);
  }
  return copies[number] = tn_draft_add(&b->new, expr);
}

static int *no_copies(const bundling *b) {
  tn_writer *w = b->new.w;
  return memset(NEW(int, b->old->n_exprs), -1, (size_t)b->old->n_exprs * sizeof(int));
}

static const tin_kernel *derive(tn_writer *w, bundling *b) {
  const tin_kernel *old = b->old;
  bool is_summed = b->x >= old->n_kept;
  b->new = tn_draft_like(w, old);
  tin_kernel *kernel = b->new.kernel;
  kernel->axes[b->groups].size /= b->count;
  kernel->axes[b->x].size *= b->count;
  kernel->axes[b->y].size *= b->count;
  int group_of_x = divide(b, TIN_OP_FLOORDIV, b->x), group_of_y = divide(b, TIN_OP_FLOORDIV, b->y);
  b->are_same_group = tn_draft_binary(&b->new, TIN_OP_EQ, TIN_BOOL, group_of_x, group_of_y, 0, 1);

  int *copies = no_copies(b), *stores = NEW(int, old->n_stores), rest = is_summed ? b->y : -1;
  copies[b->image] = copy(b, b->image, b->x, -1, no_copies(b));
  copies[b->other] = copy(b, b->other, is_summed ? -1 : b->y, is_summed ? b->other : -1, no_copies(b));
  for (int i = 0; i < old->n_stores; i++)
    stores[i] = copy(b, old->stores[i], rest, is_summed ? -1 : old->stores[i], copies);
  for (int axis = 0; axis < old->n_axes; axis++) copy(b, old->axes[axis].extent, rest, -1, copies);
  tin_contraction *c = &kernel->contraction;
  c->a = copies[c->a], c->b = copies[c->b], c->sum = copies[c->sum];
  memset(w->grid->zero_bits, 0, sizeof w->grid->zero_bits); /* they describe the old kernel */
  return tn_draft_finish(&b->new, copies, stores, old->n_stores);
}

/* The axis among `candidates` with that stride in the address of `access`, or -1. */
static int axis_with_stride(const tin_kernel *kernel, int access, uint32_t candidates, int64_t stride) {
  tin_affine address = tin_kernel_affine(kernel, kernel->exprs[access].src[0]);
  for (int axis = 0; axis < kernel->n_axes; axis++)
    if (candidates >> axis & 1 && address.stride[axis] == stride && kernel->axes[axis].extent < 0) return axis;
  return -1;
}

static bool find_axes(tn_writer *w, bundling *b) {
  const tin_kernel *kernel = b->old;
  const tin_contraction *c = &kernel->contraction;
  if ((b->x = axis_with_stride(kernel, b->image, ~c->batch, 1)) < 0) return false;
  bool is_summed = b->x >= kernel->n_kept;
  b->groups = axis_with_stride(kernel, b->image, c->batch, size_of(b, b->x));
  b->y = axis_with_stride(kernel, is_summed ? kernel->stores[0] : b->other, b->image == c->a ? c->n : c->m, 1);
  return b->groups >= 0 && b->y >= 0 && runs_on(b, tn_reach(w, kernel, TN_ROOT(b->image), NULL), b->x) &&
         runs_on(b, is_summed ? tn_reach_epilogue(w, kernel) : tn_reach(w, kernel, TN_ROOT(b->other), NULL), b->y);
}

/* As many groups as fill a line, or the most under that which divide their number and make whole vectors. */
static int count_groups_in_bundle(const bundling *b, int element_size) {
  int64_t x_bytes = size_of(b, b->x) * element_size, y_bytes = size_of(b, b->y) * element_size;
  int count = (int)(TN_LINE_BYTES / TN_MAX(x_bytes, y_bytes));
  while (count > 1 && (size_of(b, b->groups) % count || count * x_bytes % 8 || count * y_bytes % 8)) count--;
  return count;
}

const tin_kernel *tn_bundle_groups(tn_writer *w, const tin_kernel *kernel, int *masked) {
  const tin_contraction *c = &kernel->contraction;
  const tin_expr *a = &kernel->exprs[c->a], *b = &kernel->exprs[c->b];
  *masked = -1;
  if (a->op != TIN_OP_LOAD || b->op != TIN_OP_LOAD || tn_has_windows(kernel, a) == tn_has_windows(kernel, b))
    return kernel;
  if (kernel->n_siblings || !tn_gpu_instruction(w->gpu, a->dtype, b->dtype, TIN_FLOAT32)) return kernel;
  bundling found = {kernel, .image = tn_has_windows(kernel, a) ? c->a : c->b};
  found.other = found.image == c->a ? c->b : c->a;
  if (!find_axes(w, &found) || (found.count = count_groups_in_bundle(&found, tin_dtype_size(a->dtype))) < 2)
    return kernel;

  NOTE("bundles of %d groups", found.count);
  const tin_kernel *bundled = derive(w, &found);
  if (found.x >= kernel->n_kept) *masked = found.other == c->a ? bundled->contraction.a : bundled->contraction.b;
  return bundled;
}

/* The block's part of the sum at a point, without the terms that the masked operand lacks. */
static tn_formula *sum_unmasked_terms(tn_writer *w, const tn_product *product, tn_iteration *at) {
  VAR(sum, product->sum_type, "0");
  FOR (k, I32, F("$ * $", product->first_tile, product->depth),
       F("min($ * $, $)", product->end_tile, product->depth, product->k.points), 1) {
    w->block->unroll = 1;
    tn_locate(w, at, &product->k, k);
    IF ("$", tn_value_at(w, at, product->kernel->exprs[product->masked].src[1])) {
      tn_formula *left = tn_product_operand(w, product, &product->m, at);
      tn_multiply_add(w, product, sum, left, tn_product_operand(w, product, &product->n, at));
    }
  }
  return sum;
}

void tn_mend_sums(tn_writer *w, const tn_product *product, tn_formula *m, tn_formula *n, tn_formula *pointer) {
  tn_formula *sums[TN_MAX_LANES], *total = F("0");
  tn_read_vector(w, TN_LOCAL, pointer, product->sum_type.dtype, product->store_width, NULL, sums);
  for (int lane = 0; lane < product->store_width; lane++) total = F("$ + $", total, sums[lane]);
  total = tn_let(w, product->sum_type, total);
  IF ("$ != $", total, total) {
    OPEN_FOR(lane, I32, 0, product->store_width, 1);
    w->block->unroll = 1;
    IF ("$[$] == $[$]", pointer, lane, pointer, lane) ADD(TN_CONTINUE);
    tn_iteration at = tn_iteration_copy(w, &product->at);
    tn_locate(w, &at, &product->m.rows, m);
    tn_locate(w, &at, &product->n.rows, F("$ + $", n, lane));
    DO("$[$] = $", pointer, lane, sum_unmasked_terms(w, product, &at));
  }
}
