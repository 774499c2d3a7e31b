/* Products over groups whose sizes a tensor gives, as the experts of a mixture take their tokens.
 *
 * The rows are dealt into blocks of one size, so that each block holds one group's rows and then zeros. The number of
 * blocks has a bound that follows from the shapes, so the whole is one batched product, and the host reads no size. */
#include "ops/ops.h"

enum {
  FULL_SPEED_ROWS = 128, /* a product with so many runs about as fast as a longer one, on any device */
  BLOCKS_PER_GROUP = 8,
};

typedef struct blocks {
  int64_t n_rows, size;
  tin_tensor *starts, *ends; /* (groups): each group's rows */
  tin_tensor *first_blocks;  /* (groups) */
  tin_tensor *groups;        /* (blocks): each block's group; the last for those that are left over */
} blocks;

/* For each of 0 to `count` - 1, how many of `ends` it has reached, but for the last. */
static tin_tensor *group_at(tin_tensor *ends, int64_t n_groups, int64_t count) {
  return tin_sum(tin_ge(tn_positions(count, 1), tin_narrow(ends, 0, 0, n_groups - 1)), TIN_INTS(1), TIN_DROP_DIMS);
}

/* Each group wastes up to a block. The largest is between a half and the whole of an average group: there are then at
 * most three for each group, and they at most double the rows. */
static int64_t largest_block(int64_t n_rows, int64_t n_groups) {
  int64_t size = 1;
  while (2 * size * n_groups <= n_rows) size *= 2;
  return size;
}

static blocks plan_blocks(tin_tensor *ends, int64_t n_rows, int64_t size) {
  int64_t n_groups = tin_size(ends, 0);
  int64_t n_blocks = (n_rows + n_groups * (size - 1)) / size;

  blocks b = {.n_rows = n_rows, .size = size};
  tin_tensor *starts = tin_narrow(tn_pad_axis(ends, 0, 1, 0), 0, 0, n_groups);
  tin_tensor *in_order = tin_bitwise_and(tin_le(starts, ends), tin_le(ends, tin_int(n_rows)));
  ends = tin_require(ends, in_order, ends, "grouped_matmul: the ends must not fall, nor lie beyond the axis");
  b.ends = tin_cast(ends, tn_position_dtype(2 * n_rows));
  b.starts = tin_cast(starts, tn_position_dtype(2 * n_rows));
  tin_tensor *counts = tin_floordiv(tin_add(tin_sub(b.ends, b.starts), tin_int(size - 1)), tin_int(size));
  tin_tensor *block_ends = tin_cumsum(counts, 0);
  b.first_blocks = tin_sub(block_ends, counts);
  b.groups = group_at(block_ends, n_groups, n_blocks);
  return b;
}

static tin_tensor *take(tin_tensor *x, tin_tensor *positions) {
  return tin_embedding_ex(x, positions, TIN_OUT_OF_RANGE_IGNORE);
}

/* The rows of `x` at `positions` where `wanted`, and zeros elsewhere. */
static tin_tensor *rows_where(tin_tensor *x, tin_tensor *positions, tin_tensor *wanted) {
  return take(x, tin_where(wanted, positions, tin_int(-1)));
}

/* (rows, columns) to (blocks, size, columns). */
static tin_tensor *into_blocks(const blocks *b, tin_tensor *x) {
  if (!b->groups) return NULL;
  tin_tensor *earlier = tin_sub(tn_positions(tin_size(b->groups, 0), 0), take(b->first_blocks, b->groups));
  tin_tensor *first_rows = tin_add(take(b->starts, b->groups), tin_mul(earlier, tin_int(b->size)));
  tin_tensor *rows = tin_add(tin_unsqueeze(first_rows, 1), tn_positions(b->size, 0));
  return rows_where(x, rows, tin_lt(rows, tin_unsqueeze(take(b->ends, b->groups), 1)));
}

static tin_tensor *out_of_blocks(const blocks *b, tin_tensor *x) {
  if (!b->ends) return NULL;
  tin_tensor *rows = tn_positions(b->n_rows, 0), *groups = group_at(b->ends, tin_size(b->ends, 0), b->n_rows);
  tin_tensor *shifts = tin_sub(tin_mul(b->first_blocks, tin_int(b->size)), b->starts);
  return rows_where(tin_flatten(x, 0, 1), tin_add(rows, take(shifts, groups)), tin_lt(rows, take(b->ends, groups)));
}

static tin_tensor *multiply_blocks(tin_tensor *a, tin_tensor *matrices, tin_tensor *ends, int64_t size,
                                   tin_dtype dtype) {
  blocks b = plan_blocks(ends, tin_size(a, 0), size);
  return out_of_blocks(&b, tin_matmul_as(into_blocks(&b, a), take(matrices, b.groups), dtype));
}

/* Each block has a whole result of its own, so blocks are large. */
static tin_tensor *grouped_terms(tin_tensor *left, tin_tensor *right, tin_tensor *ends, tin_dtype dtype) {
  if (!left) return NULL;
  blocks b = plan_blocks(ends, tin_size(right, 0), largest_block(tin_size(right, 0), tin_size(ends, 0)));
  tin_tensor *columns = tin_transpose(into_blocks(&b, tin_transpose(left, 0, 1)), 1, 2);
  tin_dtype sum_dtype = tn_sum_dtype(dtype);
  tin_tensor *parts = tin_matmul_as(columns, into_blocks(&b, right), sum_dtype);
  tin_tensor *zeros =
      tin_zeros(TIN_DIMS(tin_size(ends, 0), tin_size(left, 0), tin_size(right, 1)), sum_dtype, tin_device_of(parts));
  tin_tensor *groups = tn_expand_like(tin_reshape(b.groups, TIN_DIMS(-1, 1, 1)), parts);
  return tin_cast(tn_scatter(zeros, 0, groups, parts, TIN_OP_ADD), dtype);
}

static tin_tensor *grouped_rows(tin_tensor *a, tin_tensor *matrices, tin_tensor *ends, tin_dtype dtype);

enum { SIZE, DTYPE, N_ATTRIBUTES };

static void small_blocks_body(tn_named_operands *call) {
  tin_tensor *const *x = call->inputs;
  call->outputs[0] = multiply_blocks(x[0], x[1], x[2], call->attributes[SIZE].i, (tin_dtype)call->attributes[DTYPE].i);
}

/* The body's own gradient would have a matrix for each of its small blocks. */
static void small_blocks_gradient(const tn_named_operands *call, tin_tensor *const *output_gradients,
                                  const bool *wanted, tin_tensor **input_gradients) {
  tin_tensor *a = call->inputs[0], *matrices = call->inputs[1], *ends = call->inputs[2], *g = output_gradients[0];
  if (wanted[0]) input_gradients[0] = grouped_rows(g, tin_transpose(matrices, 1, 2), ends, tin_dtype_of(a));
  if (wanted[1]) input_gradients[1] = grouped_terms(tin_transpose(a, 0, 1), g, ends, tin_dtype_of(matrices));
}

static tin_tensor *grouped_rows(tin_tensor *a, tin_tensor *matrices, tin_tensor *ends, tin_dtype dtype) {
  static const tn_named_op op = {"grouped_matmul", small_blocks_body, small_blocks_gradient};
  if (!a || !matrices) return NULL;
  int64_t largest = largest_block(tin_size(a, 0), tin_size(ends, 0));
  if (largest <= FULL_SPEED_ROWS || !tin_dtype_is_float(dtype))
    return multiply_blocks(a, matrices, ends, largest, dtype);
  tin_scalar attributes[N_ATTRIBUTES] = {
      [SIZE].i = TN_MAX(largest / BLOCKS_PER_GROUP, FULL_SPEED_ROWS), [DTYPE].i = dtype};
  tin_tensor *product;
  tn_named_call(&op, attributes, N_ATTRIBUTES, TIN_TENSORS(a, matrices, ends), &product, 1);
  return product;
}

static bool check_groups(tin_tensor *a, tin_tensor *b, tin_tensor *ends) {
  const char *op = "grouped_matmul";
  if (!tn_check_rank(op, a, 2) || !tn_check_rank(op, b, 2) || !tn_check_integers(op, "the ends", ends)) return false;
  tin_tensor *stack = tin_rank(a) > 2 ? a : tin_rank(b) > 2 ? b : ends;
  if (tin_rank(a) + tin_rank(b) > 5 || tin_size(a, -1) != tin_size(b, -2) || tin_rank(ends) != 1 ||
      tin_size(ends, 0) == 0 || tin_size(ends, 0) != tin_size(stack, 0))
    return tn_fail(TIN_ERR_VALUE, "%s: cannot multiply shapes %s and %s in groups with ends of shape %s", op,
                   tn_shape_of(a).text, tn_shape_of(b).text, tn_shape_of(ends).text);
  return tn_check_concrete(op, a, tn_last_axes(a, 3)) && tn_check_concrete(op, b, tn_last_axes(b, 3)) &&
         tn_check_concrete(op, ends, 1);
}

static tin_tensor *grouped_product(tin_tensor *a, tin_tensor *b, tin_tensor *ends, tin_dtype dtype) {
  if (tin_rank(b) == 3) return grouped_rows(a, b, ends, dtype);
  if (tin_rank(a) == 2) return grouped_terms(a, b, ends, dtype);
  return tn_fresh(tin_transpose(grouped_rows(tin_transpose(b, 0, 1), tin_transpose(a, 1, 2), ends, dtype), 0, 1));
}

tin_tensor *tin_grouped_matmul(tin_tensor *a, tin_tensor *b, tin_tensor *ends, tin_dtype dtype) {
  if (!check_groups(a, b, ends)) return NULL;
  tin_scope scope = tin_scope_begin();
  tin_dtype working = dtype;
  if (dtype == TIN_AUTO) {
    a = tn_autocast(a);
    b = tn_autocast(b);
    dtype = tn_promoted_dtype(a, b);
    working = tn_exact_dtype(dtype, tn_contraction_bound(a, b, tin_size(a, -1)));
  }
  return tin_scope_return(scope, tn_exact_total("grouped_matmul", grouped_product(a, b, ends, working), dtype));
}
