/* Each function makes one call on both sides, and notes it as "t3 = op(t1, ...)" with the result's type and shape. */
#include "twins.h"

#include "ir/evaluate.h"
#include "ir/index.h"
#include "tensor/storage.h"
#include "tensor/tensor.h"
#include "tinsmith.h"

#include <stdio.h>

#define NOTE(run, ...) tn_text_add(&(run)->transcript, __VA_ARGS__)

static _Noreturn void give_up(trial *run, const char *reason) {
  NOTE(run, "\nFAILED: %s\n", reason);
  longjmp(run->failed, 1);
}

void twin_drop(twin *x) {
  tin_release(x->tensor);
  x->tensor = NULL;
}

void trial_free(trial *run) {
  for (int i = 0; i < run->twins.count; i++) twin_drop(run->twins.at[i]);
  tn_arena_free(&run->arena);
  tn_text_free(&run->transcript);
}

/* tin_dim_value would refuse while the JIT records. */
static int64_t value_of(trial *run, tin_dim dim) {
  int64_t value = 0;
  tn_entry entry = tn_enter();
  if (tn_leave_status(entry, tn_index_evaluate(tn_index(dim), NULL, &value)) != TIN_OK)
    give_up(run, tin_error_message());
  return value;
}

static tn_label dim_text(tin_dim dim) { return tn_shape_text(&dim, 1); }

static void values_of(trial *run, const tin_dim *shape, int rank, int64_t *values) {
  for (int i = 0; i < rank; i++) values[i] = value_of(run, shape[i]);
}

static void begin(trial *run, const char *op, const twin *x) {
  NOTE(run, "t%d = %s(", run->twins.count, op);
  if (x) NOTE(run, "t%d", x->number);
}

static tin_tensor *made(trial *run, tin_tensor *tensor) {
  if (!tensor) give_up(run, tin_error_message());
  return tensor;
}

static twin *finish(trial *run, tin_tensor *tensor, reference *expected, bool overlaps) {
  NOTE(run, ")");
  twin *x = TN_ARENA_NEW(&run->arena, twin, 1);
  if (!x || !tensor || !TN_ARENA_PUSH(&run->arena, &run->twins, x)) give_up(run, tin_error_message());
  *x = (twin){run->twins.count - 1, tin_retain(tensor), expected, overlaps};
  NOTE(run, "  : %s %s\n", tin_dtype_name(tin_dtype_of(tensor)), tn_shape_of(tensor).text);

  bool same = tin_dtype_of(tensor) == expected->dtype && tin_rank(tensor) == expected->rank;
  for (int i = 0; same && i < expected->rank; i++) same = value_of(run, tin_shape(tensor)[i]) == expected->shape[i];
  if (!same) give_up(run, "the dtype or shape is not the reference's");
  return x;
}

/* For ops that leave it to the library whether the result is a view. */
static twin *finish_identity(trial *run, twin *x, tin_tensor *tensor) {
  bool shares = tin_same_storage(x->tensor, tensor);
  return finish(run, tensor, shares ? x->expected : reference_copy(x->expected), shares && x->overlaps);
}

static void note_value(trial *run, tin_dtype dtype, tin_scalar value) {
  if (tn_is_float(dtype))
    NOTE(run, "%.9g", value.f);
  else
    NOTE(run, "%lld", (long long)value.i);
}

/* Leaves. */

twin *twin_from(trial *run, reference *values) {
  void *data = tn_arena_alloc(&run->arena, (size_t)values->count, sizeof(tin_scalar));
  begin(run, "data", NULL);
  for (int64_t i = 0; i < values->count; i++) {
    tn_scalar_store(values->dtype, data, i, values->cells[i]->value);
    if (i >= 4) continue;
    note_value(run, values->dtype, values->cells[i]->value);
    NOTE(run, i + 1 == values->count ? "" : i < 3 ? ", " : ", ...");
  }
  return finish(run, tin_from_data(data, values->shape, values->rank, values->dtype, NULL), values, false);
}

/* These have no storage to write to. */
static twin *finish_scalar(trial *run, tin_tensor *tensor, tin_dtype dtype, tin_scalar value) {
  reference *expected = reference_zeros(&run->arena, dtype, NULL, 0);
  expected->cells[0]->value = value;
  return finish(run, tensor, expected, true);
}

twin *twin_const(trial *run, tin_dtype dtype, tin_scalar value) {
  begin(run, "const", NULL);
  note_value(run, dtype, value);
  return finish_scalar(run, tin_const(value, dtype), dtype, value);
}

twin *twin_from_dim(trial *run, tin_dim dim, tin_dtype dtype) {
  begin(run, "from_dim", NULL);
  NOTE(run, "%s", dim_text(dim).text);
  tin_scalar value = tn_evaluate_cast(dtype, TIN_INT64, (tin_scalar){.i = value_of(run, dim)});
  return finish_scalar(run, tin_cast(tin_from_dim(dim), dtype), dtype, value);
}

twin *twin_iota(trial *run, tin_dim length, tin_dtype dtype) {
  begin(run, "iota", NULL);
  reference *expected = reference_zeros(&run->arena, dtype, (int64_t[]){value_of(run, length)}, 1);
  for (int64_t i = 0; i < expected->count; i++)
    expected->cells[i]->value = tn_evaluate_cast(dtype, TIN_INT64, (tin_scalar){.i = i});
  return finish(run, tin_iota(length, dtype), expected, true);
}

/* Elementwise ops. */

twin *twin_cast(trial *run, twin *x, tin_dtype dtype) {
  if (dtype == x->expected->dtype) return x;
  begin(run, "cast", x);
  return finish(run, tin_cast(x->tensor, dtype), reference_elementwise(TIN_OP_CAST, dtype, x->expected, NULL), false);
}

twin *twin_bitcast(trial *run, twin *x, tin_dtype dtype) {
  if (dtype == x->expected->dtype) return x;
  begin(run, "bitcast", x);
  tin_tensor *result = made(run, tin_bitcast(x->tensor, dtype));
  if (tin_same_storage(result, x->tensor))
    return finish(run, result, reference_bitcast_view(x->expected, dtype), x->overlaps);
  return finish(run, result, reference_elementwise(TIN_OP_BITCAST, dtype, x->expected, NULL), false);
}

static tin_tensor *(*const unary_calls[TIN_OP_COUNT])(tin_tensor *) = {
    [TIN_OP_NEG] = tin_neg,     [TIN_OP_ABS] = tin_abs,        [TIN_OP_SQRT] = tin_sqrt,   [TIN_OP_EXP] = tin_exp,
    [TIN_OP_EXP2] = tin_exp2,   [TIN_OP_EXPM1] = tin_expm1,    [TIN_OP_LOG] = tin_log,     [TIN_OP_LOG2] = tin_log2,
    [TIN_OP_LOG1P] = tin_log1p, [TIN_OP_SIN] = tin_sin,        [TIN_OP_COS] = tin_cos,     [TIN_OP_TANH] = tin_tanh,
    [TIN_OP_ERF] = tin_erf,     [TIN_OP_FLOOR] = tin_floor,    [TIN_OP_TRUNC] = tin_trunc, [TIN_OP_ROUND] = tin_round,
    [TIN_OP_RELU] = tin_relu,   [TIN_OP_SIGMOID] = tin_sigmoid};

static tin_tensor *(*const binary_calls[TIN_OP_COUNT])(tin_tensor *, tin_tensor *) = {[TIN_OP_ADD] = tin_add,
                                                                                      [TIN_OP_SUB] = tin_sub,
                                                                                      [TIN_OP_MUL] = tin_mul,
                                                                                      [TIN_OP_DIV] = tin_div,
                                                                                      [TIN_OP_FLOORDIV] = tin_floordiv,
                                                                                      [TIN_OP_MOD] = tin_mod,
                                                                                      [TIN_OP_FMOD] = tin_fmod,
                                                                                      [TIN_OP_POW] = tn_float_pow,
                                                                                      [TIN_OP_ATAN2] = tin_atan2,
                                                                                      [TIN_OP_MAX] = tin_maximum,
                                                                                      [TIN_OP_MIN] = tin_minimum,
                                                                                      [TIN_OP_LT] = tin_lt,
                                                                                      [TIN_OP_LE] = tin_le,
                                                                                      [TIN_OP_EQ] = tin_eq,
                                                                                      [TIN_OP_NE] = tin_ne,
                                                                                      [TIN_OP_AND] = tin_bitwise_and,
                                                                                      [TIN_OP_OR] = tin_bitwise_or,
                                                                                      [TIN_OP_XOR] = tin_bitwise_xor,
                                                                                      [TIN_OP_SHL] = tin_lshift,
                                                                                      [TIN_OP_SHR] = tin_rshift,
                                                                                      [TIN_OP_THREEFRY] = tin_threefry};

static reference *broadcast_to(trial *run, const twin *x, const tin_tensor *result) {
  int64_t shape[TIN_MAX_RANK];
  values_of(run, tin_shape(result), tin_rank(result), shape);
  return x ? reference_expand(x->expected, shape, tin_rank(result)) : NULL;
}

twin *twin_elementwise(trial *run, tin_op op, twin *a, twin *b) {
  begin(run, tin_op_name(op), a);
  if (b) NOTE(run, ", t%d", b->number);
  tin_tensor *result = made(run, b ? binary_calls[op](a->tensor, b->tensor) : unary_calls[op](a->tensor));
  tin_dtype dtype = tn_is_comparison(op) ? TIN_BOOL : a->expected->dtype;
  return finish(run, result,
                reference_elementwise(op, dtype, broadcast_to(run, a, result), broadcast_to(run, b, result)), false);
}

twin *twin_where(trial *run, twin *condition, twin *yes, twin *no) {
  begin(run, "where", condition);
  NOTE(run, ", t%d, t%d", yes->number, no->number);
  tin_tensor *result = made(run, tin_where(condition->tensor, yes->tensor, no->tensor));
  reference *expected = reference_where(broadcast_to(run, condition, result), broadcast_to(run, yes, result),
                                        broadcast_to(run, no, result));
  return finish(run, result, expected, false);
}

/* Movement. */

twin *twin_reshape(trial *run, twin *x, const tin_dim *shape, int rank) {
  begin(run, "reshape", x);
  int64_t sizes[TIN_MAX_RANK];
  values_of(run, shape, rank, sizes);
  return finish(run, tin_reshape(x->tensor, shape, rank), reference_reshape(x->expected, sizes, rank), x->overlaps);
}

twin *twin_expand(trial *run, twin *x, const tin_dim *shape, int rank) {
  begin(run, "expand", x);
  tin_tensor *result = made(run, tin_expand(x->tensor, shape, rank));
  return finish(run, result, broadcast_to(run, x, result), true);
}

twin *twin_permute(trial *run, twin *x, const int64_t *order) {
  int rank = x->expected->rank;
  begin(run, "permute", x);
  NOTE(run, ", %s", tn_shape_text(order, rank).text);
  return finish(run, tin_permute(x->tensor, order, rank), reference_permute(x->expected, order), x->overlaps);
}

twin *twin_flip(trial *run, twin *x, int axis) {
  begin(run, "flip", x);
  NOTE(run, ", axis %d", axis);
  int64_t size = x->expected->shape[axis];
  return finish(run, tin_flip(x->tensor, TIN_INTS(axis)), reference_slice(x->expected, axis, size - 1, size, -1),
                x->overlaps);
}

twin *twin_narrow(trial *run, twin *x, int axis, tin_dim start, tin_dim size) {
  begin(run, "narrow", x);
  NOTE(run, ", axis %d, start %s", axis, dim_text(start).text);
  reference *expected = reference_slice(x->expected, axis, value_of(run, start), value_of(run, size), 1);
  return finish(run, tin_narrow(x->tensor, axis, start, size), expected, x->overlaps);
}

twin *twin_pad(trial *run, twin *x, int axis, tin_dim before, tin_dim after) {
  begin(run, "zero_pad", x);
  NOTE(run, ", axis %d, before %s", axis, dim_text(before).text);
  tin_dim widths[TIN_MAX_RANK][2] = {0};
  widths[axis][0] = before;
  widths[axis][1] = after;
  tin_tensor *result = made(run, tin_zero_pad(x->tensor, widths[0], 2 * x->expected->rank));
  if (tin_same_storage(result, x->tensor)) return finish_identity(run, x, result);

  reference like = *x->expected;
  like.shape[axis] += value_of(run, before) + value_of(run, after);
  reference *expected = reference_zeros(&run->arena, like.dtype, like.shape, like.rank);
  for (int64_t i = 0; i < expected->count; i++) expected->cells[i]->is_padding = true;
  reference_assign(reference_slice(expected, axis, value_of(run, before), x->expected->shape[axis], 1), x->expected);
  return finish(run, result, expected, false);
}

twin *twin_window(trial *run, twin *x, int axis, int64_t size, int64_t step, int64_t dilation) {
  begin(run, "window", x);
  NOTE(run, ", axis %d, step %d, dilation %d", axis, (int)step, (int)dilation);
  return finish(run, tin_window(x->tensor, axis, size, step, dilation),
                reference_window(x->expected, axis, size, step, dilation), true);
}

twin *twin_strided(trial *run, twin *x, const int64_t *shape, int rank, const int64_t *strides, int64_t offset) {
  begin(run, "as_strided", x);
  NOTE(run, ", strides %s, offset %d", tn_shape_text(strides, rank).text, (int)offset);
  return finish(run, tin_as_strided(x->tensor, shape, rank, strides, rank, offset),
                reference_strided(x->expected, shape, rank, strides, offset), true);
}

/* Across elements. */

twin *twin_reduce(trial *run, twin *x, tin_op combine, uint32_t axes, bool keep_dims) {
  begin(run, "reduce", x);
  NOTE(run, ", %s, axis mask 0x%x", tin_op_name(combine), axes);
  reference *expected = reference_reduce(x->expected, combine, axes);
  int64_t shape[TIN_MAX_RANK];
  int rank = 0;
  for (int i = 0; i < expected->rank; i++)
    if (keep_dims || !(axes >> i & 1)) shape[rank++] = expected->shape[i];
  return finish(run, tn_reduce(x->tensor, combine, axes, keep_dims), reference_reshape(expected, shape, rank), false);
}

twin *twin_fold(trial *run, twin *x, int axis, tin_dim length, int64_t step, int64_t dilation) {
  begin(run, "fold", x);
  NOTE(run, ", axis %d, step %d, dilation %d", axis, (int)step, (int)dilation);
  return finish(run, tin_fold(x->tensor, axis, length, step, dilation),
                reference_fold(x->expected, axis, value_of(run, length), step, dilation), false);
}

twin *twin_scan(trial *run, twin *x, int axis, tin_op combine) {
  begin(run, "scan", x);
  NOTE(run, ", axis %d, %s", axis, tin_op_name(combine));
  return finish(run, tin_scan(x->tensor, axis, combine), reference_scan(x->expected, axis, combine), false);
}

twin *twin_gather(trial *run, twin *x, int axis, twin *index) {
  begin(run, "gather", x);
  NOTE(run, ", axis %d, t%d", axis, index->number);
  return finish(run, tn_gather(x->tensor, axis, index->tensor), reference_gather(x->expected, axis, index->expected),
                false);
}

twin *twin_scatter(trial *run, twin *x, int axis, twin *index, twin *values, tin_op combine) {
  begin(run, "scatter_with", x);
  NOTE(run, ", axis %d, t%d, t%d, %s", axis, index->number, values->number, tin_op_name(combine));
  reference *expected =
      reference_scatter(x->expected, axis, index->expected, broadcast_to(run, values, index->tensor), combine);
  return finish(run, tn_scatter(x->tensor, axis, index->tensor, values->tensor, combine), expected, false);
}

twin *twin_argsort(trial *run, twin *x, int axis, bool descending) {
  begin(run, "argsort", x);
  NOTE(run, ", axis %d%s", axis, descending ? ", descending" : "");
  return finish(run, tin_argsort(x->tensor, axis, descending), reference_argsort(x->expected, axis, descending), false);
}

/* Storage. */

twin *twin_contiguous(trial *run, twin *x) {
  begin(run, "contiguous", x);
  return finish_identity(run, x, tin_contiguous(x->tensor));
}

twin *twin_clone(trial *run, twin *x, const char *device) {
  begin(run, "clone", x);
  if (device) NOTE(run, ", %s", device);
  return finish(run, tin_clone(x->tensor, device), reference_copy(x->expected), false);
}

twin *twin_shard(trial *run, twin *x, const char *devices, int axis) {
  begin(run, "shard", x);
  NOTE(run, ", %s, axis %d", devices, axis);
  return finish(run, tin_shard(x->tensor, devices, axis < 0 ? TIN_NONE : axis), reference_copy(x->expected), false);
}

typedef struct body {
  trial *run;
  twin *(*build)(void *context, twin *x);
  void *context;
  twin *x, *result;
} body;

/* A failure must not jump across the library, so it lands here first. */
static tin_tuple *build_or_null(body *inside, tin_tensor *argument) {
  if (setjmp(inside->run->failed)) return NULL;
  twin *x = inside->x;
  if (argument != x->tensor) {
    begin(inside->run, "argument", x);
    x = finish(inside->run, argument, x->expected, x->overlaps);
  }
  inside->result = inside->build(inside->context, x);
  return tin_tuple_of(&inside->result->tensor, 1);
}

static tin_tuple *run_body(void *context, tin_tensor *const *arguments, int n_arguments) {
  (void)n_arguments;
  body *inside = context;
  jmp_buf outer;
  memcpy(outer, inside->run->failed, sizeof(outer));
  tin_tuple *results = build_or_null(inside, arguments[0]);
  memcpy(inside->run->failed, outer, sizeof(outer));
  return results;
}

twin *twin_call(trial *run, twin *(*build)(void *context, twin *x), void *context, twin *x, bool precompile) {
  body inside = {run, build, context, x};
  NOTE(run, "call%s {\n", precompile ? ", precompiled" : "");
  tin_call_options options = {.precompile = precompile, .allow_implicit = true};
  tin_tensor *result = made(run, tin_tuple_get(tin_call(run_body, &inside, &x->tensor, 1, &options), 0));
  NOTE(run, "}\n");
  begin(run, "result", inside.result);
  return finish(run, result, reference_copy(inside.result->expected), false);
}

struct twin_jit {
  body inside;
  tin_jit *jit;
};

static void drop_from(trial *run, int first) {
  for (int i = first; i < run->twins.count; i++) twin_drop(run->twins.at[i]);
}

static tin_tuple *run_body_and_forget(void *context, tin_tensor *const *arguments, int n_arguments) {
  trial *run = ((body *)context)->run;
  int first = run->twins.count;
  tin_tuple *results = run_body(context, arguments, n_arguments);
  drop_from(run, first);
  return results;
}

twin_jit *twin_jit_new(trial *run, twin *(*build)(void *context, twin *x), void *context) {
  twin_jit *jit = TN_ARENA_NEW(&run->arena, twin_jit, 1);
  if (!jit) give_up(run, tin_error_message());
  *jit = (twin_jit){{run, build, context}, tin_jit_new(run_body_and_forget, &jit->inside)};
  return jit;
}

static tin_tensor *call_jit(twin_jit *jit, twin *x, const tin_dim *variables, int n_variables) {
  trial *run = jit->inside.run;
  tin_tensor **arguments = TN_ARENA_NEW(&run->arena, tin_tensor *, 1 + n_variables);
  arguments[0] = x->tensor;
  for (int i = 0; i < n_variables; i++) arguments[1 + i] = tin_from_dim(variables[i]);
  jit->inside.x = x;
  NOTE(run, "jit(t%d) {\n", x->number);
  tin_tensor *result = made(run, tin_tuple_get(tin_jit_call(jit->jit, arguments, 1 + n_variables), 0));
  NOTE(run, "}\n");
  return result;
}

void twin_jit_call(twin_jit *jit, twin *x, const tin_dim *variables, int n_variables) {
  call_jit(jit, x, variables, n_variables);
}

twin *twin_jit_replay(twin_jit *jit, twin *x, const tin_dim *variables, int n_variables) {
  trial *run = jit->inside.run;
  int first = run->twins.count;
  twin *copy = twin_clone(run, x, NULL), *plain = jit->inside.build(jit->inside.context, copy);
  drop_from(run, first);

  tin_counters before, after;
  tin_counters_total(&before);
  tin_tensor *result = call_jit(jit, x, variables, n_variables);
  tin_counters_total(&after);
  bool was_specialized = after.schedules > before.schedules; /* a small graph may have a family in earlier programs */
  if (tin_jit_replays(jit->jit) == 0 && !run->may_record_again && !was_specialized)
    give_up(run, "the JIT did not replay");
  reference_assign(x->expected, copy->expected);
  twin_check(run, x);
  begin(run, "replayed", plain);
  return finish(run, result, reference_copy(plain->expected), true);
}

twin *twin_adjoint(trial *run, twin *x, twin *y, twin *seed) {
  begin(run, "sum of x times its gradient", x);
  NOTE(run, ", of t%d, seed t%d", y->number, seed->number);
  tin_tensor *gradient = NULL;
  tin_gradient(y->tensor, seed->tensor, &x->tensor, 1, &gradient);
  tin_tensor *sum = tin_sum(tin_mul(x->tensor, gradient), TIN_ALL_AXES, TIN_DROP_DIMS);
  reference *terms = reference_elementwise(TIN_OP_MUL, y->expected->dtype, y->expected, seed->expected);
  return finish(run, sum, reference_reshape(reference_reduce(terms, TIN_OP_ADD, UINT32_MAX), NULL, 0), false);
}

void twin_assign(trial *run, twin *target, twin *value) {
  NOTE(run, "assign(t%d, t%d)\n", target->number, value->number);
  made(run, tin_assign(target->tensor, value->tensor));
  reference_assign(target->expected, broadcast_to(run, value, target->tensor));
}

void twins_realize(trial *run, twin *const *twins, int count) {
  tin_tensor **tensors = TN_ARENA_NEW(&run->arena, tin_tensor *, count);
  NOTE(run, "realize(");
  for (int i = 0; i < count; i++) {
    NOTE(run, i ? ", t%d" : "t%d", twins[i]->number);
    tensors[i] = twins[i]->tensor;
  }
  NOTE(run, ")\n");
  if (tin_realize(tensors, count) != TIN_OK) give_up(run, tin_error_message());
}

void twin_check(trial *run, twin *x) {
  const reference *expected = x->expected;
  NOTE(run, "read(t%d)\n", x->number);
  tin_tensor *concrete = x->tensor;
  for (int i = 0; i < expected->rank; i++)
    if (tin_dim_is_symbolic(tin_shape(x->tensor)[i])) concrete = tin_narrow(concrete, i, 0, expected->shape[i]);
  size_t bytes = (size_t)expected->count * (size_t)tin_dtype_size(expected->dtype);
  void *data = tn_arena_alloc(&run->arena, bytes, 1);
  if (tin_read(concrete, data, bytes) != TIN_OK) give_up(run, tin_error_message());

  for (int64_t i = 0; i < expected->count; i++) {
    tin_scalar found = tn_scalar_load(expected->dtype, data, i);
    if (reference_accepts(expected->dtype, *expected->cells[i], found)) continue;
    NOTE(run, "element %lld is ", (long long)i);
    note_value(run, expected->dtype, found);
    NOTE(run, ", not within %.3g of ", expected->cells[i]->slack);
    note_value(run, expected->dtype, expected->cells[i]->value);
    give_up(run, "wrong value");
  }
}
