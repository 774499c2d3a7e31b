/* What a random statement can do. Besides single primitives there are the patterns that the scheduler looks for. */
#include "random_program.h"

#include "generator.h"
#include "ir/evaluate.h"
#include "tinsmith/device.h"

#include <stdio.h>

typedef twin *builder(generator *g, twin *x);

static twin *reshaped(generator *g, twin *x, shape to) { return twin_reshape(&g->run, x, to.at, to.rank); }

static twin *as_float(generator *g, twin *x) {
  return tn_is_float(dtype_of(x)) ? x : twin_cast(&g->run, x, TIN_FLOAT32);
}

static twin *as_number(generator *g, twin *x) { return dtype_of(x) == TIN_BOOL ? twin_cast(&g->run, x, TIN_INT32) : x; }

static twin *as_integer(generator *g, twin *x) {
  return tin_dtype_is_int(dtype_of(x)) ? x : twin_cast(&g->run, x, TIN_INT32);
}

static uint32_t any_axes(generator *g, const twin *x) {
  return one_in(g, 2) ? 1u << (rank_of(x) - 1) : 1u + (uint32_t)below(g, (1 << rank_of(x)) - 1);
}

/* Elementwise statements. */

static twin *unary(generator *g, twin *x) {
  if (one_in(g, 2))
    return twin_elementwise(&g->run, (tin_op)PICK(g, TIN_OP_NEG, TIN_OP_ABS, TIN_OP_RELU), as_number(g, x), NULL);
  return twin_elementwise(&g->run, (tin_op)(TIN_OP_SQRT + below(g, TIN_OP_SIGMOID - TIN_OP_SQRT + 1)), as_float(g, x),
                          NULL);
}

static twin *binary(generator *g, twin *x) {
  tin_op op = (tin_op)PICK(g, TIN_OP_ADD, TIN_OP_SUB, TIN_OP_MUL);
  if (one_in(g, 2)) op = (tin_op)(TIN_OP_ADD + below(g, TIN_OP_THREEFRY - TIN_OP_ADD + 1));
  if (op == TIN_OP_SUB) x = as_number(g, x);
  if (op == TIN_OP_DIV || (op >= TIN_OP_FMOD && op <= TIN_OP_ATAN2)) x = as_float(g, x);
  if (op == TIN_OP_FLOORDIV || op == TIN_OP_MOD || op == TIN_OP_SHL || op == TIN_OP_SHR) x = as_integer(g, x);
  if (op >= TIN_OP_AND && op <= TIN_OP_XOR && dtype_of(x) != TIN_BOOL) x = as_integer(g, x);
  if (op == TIN_OP_THREEFRY) x = twin_cast(&g->run, x, TIN_UINT64);
  twin *y = partner(g, dtype_of(x), shape_of(x));
  return one_in(g, 2) ? twin_elementwise(&g->run, op, x, y) : twin_elementwise(&g->run, op, y, x);
}

static twin *where(generator *g, twin *x) {
  twin *y = partner(g, dtype_of(x), shape_of(x));
  twin *condition = one_in(g, 2) ? partner(g, TIN_BOOL, shape_of(x)) : twin_elementwise(&g->run, TIN_OP_LT, x, y);
  return one_in(g, 2) ? twin_where(&g->run, condition, x, y) : twin_where(&g->run, condition, y, x);
}

static twin *cast(generator *g, twin *x) {
  tin_dtype dtype = any_dtype(g);
  bool same_size = tn_size_of(dtype) == tn_size_of(dtype_of(x)) && dtype != TIN_BOOL && dtype_of(x) != TIN_BOOL;
  return same_size && one_in(g, 2) ? twin_bitcast(&g->run, x, dtype) : twin_cast(&g->run, x, dtype);
}

/* Movement. From here on `x` has at least one axis. */

static twin *reshape(generator *g, twin *x) {
  shape to = shape_of(x);
  int axis = below(g, to.rank), factor = PICK(g, 2, 3, 4, 8);
  if (one_in(g, 2) && axis + 1 < to.rank) {
    to.at[axis] = tin_dim_mul(to.at[axis], to.at[axis + 1]);
    for (int i = axis + 1; i + 1 < to.rank; i++) to.at[i] = to.at[i + 1];
    to.rank--;
  }
  if (to.rank < MOST_RANK && !tin_dim_is_symbolic(to.at[axis]) && to.at[axis] % factor == 0) {
    to.at[axis] /= factor;
    to = with_axis(to, axis + below(g, 2), factor);
  }
  return reshaped(g, x, to);
}

static twin *expand(generator *g, twin *x) {
  shape old = shape_of(x);
  if (old.rank >= MOST_RANK) return x;
  int axis = below(g, old.rank + 1);
  shape to = with_axis(old, axis, any_size(g, most_elements(old), g->budget));
  return twin_expand(&g->run, reshaped(g, x, with_axis(old, axis, 1)), to.at, to.rank);
}

static twin *permute(generator *g, twin *x) {
  int64_t order[TIN_MAX_RANK];
  for (int i = 0; i < rank_of(x); i++) {
    int other = below(g, i + 1);
    order[i] = i == other ? i : order[other];
    order[other] = i;
  }
  return twin_permute(&g->run, x, order);
}

static twin *flip(generator *g, twin *x) { return twin_flip(&g->run, x, below(g, rank_of(x))); }

static twin *narrow(generator *g, twin *x) {
  int axis = below(g, rank_of(x));
  int64_t length = tin_dim_lo(shape_of(x).at[axis]);
  tin_dim variable = g->variables[below(g, N_VARIABLES)];
  int64_t room = length - tin_dim_hi(variable);
  int kind = below(g, 4);
  if (kind == 0 && room >= 0) return twin_narrow(&g->run, x, axis, below(g, room + 1), variable);
  if (kind == 1 && room > 0) return twin_narrow(&g->run, x, axis, variable, 1 + below(g, room));
  int64_t start = below(g, length / 2 + 1);
  return twin_narrow(&g->run, x, axis, start, length - start - below(g, (length - start + 1) / 2));
}

static twin *pad(generator *g, twin *x) {
  if (most_elements(shape_of(x)) > g->budget) return x;
  int axis = below(g, rank_of(x));
  tin_dim before = one_in(g, 10) ? g->variables[0] : below(g, 4);
  return twin_pad(&g->run, x, axis, before, below(g, 4));
}

typedef struct window {
  int64_t size, step, dilation;
} window;

static window any_window(generator *g, int64_t length) {
  window w = {.size = PICK(g, 1, 2, 2, 3, 3, 3, 5)};
  w.step = PICK(g, 1, 1, 1, 2, 2, 3);
  w.dilation = PICK(g, 1, 1, 1, 2);
  return (w.size - 1) * w.dilation < length ? w : (window){1, w.step, 1};
}

static twin *windows_along(generator *g, twin *x, int axis) {
  int64_t length = tin_dim_lo(shape_of(x).at[axis]);
  window w = any_window(g, length);
  bool fits = length > 0 && rank_of(x) <= MOST_RANK && most_elements(shape_of(x)) <= 3 * g->budget;
  return fits ? twin_window(&g->run, x, axis, w.size, w.step, w.dilation) : x;
}

static twin *windows(generator *g, twin *x) { return windows_along(g, x, below(g, rank_of(x))); }

static twin *strided(generator *g, twin *x) {
  tin_dim count = tin_numel(x->tensor);
  if (tin_dim_is_symbolic(count) || count == 0) return x;
  int64_t offset = below(g, (count + 3) / 4), last = offset, sizes[2], strides[2];
  for (int i = 0; i < 2; i++) {
    strides[i] = below(g, 6);
    sizes[i] = 1 + below(g, TN_MIN((count - 1 - last) / TN_MAX(strides[i], 1) + 1, 40));
    last += (sizes[i] - 1) * strides[i];
  }
  return twin_strided(&g->run, x, sizes, 2, strides, offset);
}

/* Across elements. */

static tin_op any_combine(generator *g, const twin *x) {
  tin_op combine = (tin_op)PICK(g, TIN_OP_ADD, TIN_OP_ADD, TIN_OP_ADD, TIN_OP_MAX, TIN_OP_MIN, TIN_OP_MUL);
  return tin_dim_lo(tin_numel(x->tensor)) == 0 ? TIN_OP_ADD : combine;
}

static twin *reduce(generator *g, twin *x) {
  tin_op combine = any_combine(g, x);
  uint32_t axes = any_axes(g, x);
  return twin_reduce(&g->run, x, combine, axes, one_in(g, 2));
}

static twin *fold(generator *g, twin *x) {
  shape from = shape_of(x);
  int axis = below(g, from.rank - 1);
  window w = any_window(g, INT32_MAX);
  w.size = from.at[from.rank - 1];
  if (from.rank < 2 || w.size < 1 || w.size > 40 || tin_dim_lo(from.at[axis]) == 0) return x;
  int64_t rest = (w.size - 1) * w.dilation + 1 + below(g, w.step) - w.step;
  return twin_fold(&g->run, as_number(g, x), axis, tin_dim_add(tin_dim_mul(from.at[axis], w.step), rest), w.step,
                   w.dilation);
}

static twin *scan(generator *g, twin *x) {
  int axis = below(g, rank_of(x));
  return twin_scan(&g->run, x, axis, any_combine(g, x));
}

static twin *any_index(generator *g, const twin *x, int axis) {
  shape wanted = shape_of(x);
  int64_t limit = tin_dim_hi(wanted.at[axis]);
  if (one_in(g, 3)) return full_partner(g, TIN_INT32, wanted);
  wanted.at[axis] = 1;
  wanted.at[axis] = any_size(g, most_elements(wanted), g->budget);
  shape stored = wanted; /* an embedding repeats its index across a row */
  if (one_in(g, 2) && axis < wanted.rank - 1) stored.at[wanted.rank - 1] = 1;
  twin *index = new_data_below(g, (tin_dtype)PICK(g, TIN_INT32, TIN_INT32, TIN_INT64, TIN_UINT8), stored, limit);
  return twin_expand(&g->run, index, wanted.at, wanted.rank);
}

static twin *gather(generator *g, twin *x) {
  int axis = below(g, rank_of(x));
  return twin_gather(&g->run, x, axis, any_index(g, x, axis));
}

static twin *scatter(generator *g, twin *x) {
  int axis = below(g, rank_of(x));
  twin *index = any_index(g, x, axis), *values = partner(g, dtype_of(x), shape_of(index));
  return twin_scatter(&g->run, x, axis, index, values, one_in(g, 3) ? TIN_OP_NONE : any_combine(g, x));
}

static twin *sort(generator *g, twin *x) {
  int axis = below(g, rank_of(x));
  twin *order = twin_argsort(&g->run, x, axis, one_in(g, 2));
  return one_in(g, 2) ? order : twin_gather(&g->run, x, axis, order);
}

/* Patterns. */

static twin *positions_along_any_axis(generator *g, const twin *x) {
  shape along = shape_of(x);
  int axis = below(g, along.rank);
  for (int i = 0; i < along.rank; i++) along.at[i] = i == axis ? along.at[i] : 1;
  return reshaped(g, twin_iota(&g->run, along.at[axis], TIN_INT32), along);
}

/* Adds a function of the positions, which becomes index arithmetic, as a causal mask or a table of twiddles does. */
static twin *add_pattern(generator *g, twin *x) {
  twin *pattern = positions_along_any_axis(g, x);
  for (int i = below(g, 3); i >= 0; i--) {
    tin_op op =
        (tin_op)PICK(g, TIN_OP_MUL, TIN_OP_MUL, TIN_OP_ADD, TIN_OP_SUB, TIN_OP_MAX, TIN_OP_MOD, TIN_OP_FLOORDIV);
    bool divides = op == TIN_OP_MOD || op == TIN_OP_FLOORDIV;
    twin *other =
        divides ? twin_const(&g->run, TIN_INT32, (tin_scalar){.i = 2 + below(g, 5)}) : positions_along_any_axis(g, x);
    pattern = twin_elementwise(&g->run, op, pattern, other);
  }
  x = as_number(g, x);
  return twin_elementwise(&g->run, TIN_OP_ADD, x, twin_cast(&g->run, pattern, dtype_of(x)));
}

/* Sums the product of `x` and weights over `axes`. The weights bring a new axis, and lack some of those of `x`. */
static twin *contract_over(generator *g, twin *x, uint32_t axes) {
  shape left = shape_of(x), right = left;
  for (int i = 0; i < left.rank; i++)
    if (!(axes >> i & 1) && !one_in(g, 5)) right.at[i] = 1;
  int axis = one_in(g, 2) ? left.rank - 1 + below(g, 2) : below(g, left.rank + 1);
  right = with_axis(right, axis, any_size(g, most_elements(left), TN_MAX(8 * g->budget, most_elements(left))));
  axes = (axes & ((1u << axis) - 1)) | axes >> axis << (axis + 1);

  x = reshaped(g, as_number(g, x), with_axis(left, axis, 1));
  twin *weights = one_in(g, 4) ? partner(g, dtype_of(x), right) : new_data(g, dtype_of(x), right);
  if (one_in(g, 4)) weights = twin_elementwise(&g->run, TIN_OP_ADD, weights, partner(g, dtype_of(x), right));
  if (one_in(g, 3) && dtype_of(x) != TIN_FLOAT64) {
    x = twin_cast(&g->run, x, TIN_FLOAT32);
    weights = twin_cast(&g->run, weights, TIN_FLOAT32);
  }
  return twin_reduce(&g->run, twin_elementwise(&g->run, TIN_OP_MUL, x, weights), TIN_OP_ADD, axes, false);
}

static twin *contract(generator *g, twin *x) { return contract_over(g, x, any_axes(g, x)); }

/* Pads and slides windows along the last one or two axes, and gives the mask of the windows' own axes. */
static twin *slide(generator *g, twin *x, uint32_t *axes) {
  int rank = rank_of(x);
  for (int axis = TN_MAX(rank - 1 - below(g, 2), 0); axis < rank; axis++) {
    if (one_in(g, 2)) x = twin_pad(&g->run, x, axis, 1, 1);
    x = windows_along(g, x, axis);
  }
  *axes = rank_of(x) > rank ? (1u << rank_of(x)) - (1u << rank) : 1;
  return x;
}

static twin *convolve(generator *g, twin *x) {
  uint32_t axes, channels = rank_of(x) >= 3 ? 1u << (rank_of(x) - 3) : 0;
  x = slide(g, x, &axes);
  return contract_over(g, x, one_in(g, 4) ? any_axes(g, x) : axes | channels);
}

static twin *pool(generator *g, twin *x) {
  uint32_t axes;
  x = slide(g, x, &axes);
  return twin_reduce(&g->run, x, any_combine(g, x), axes, false);
}

static twin *transposed_convolve(generator *g, twin *x) { return fold(g, contract(g, x)); }

/* Reductions that feed each other, as in softmax and the norms. */
static twin *normalize(generator *g, twin *x) {
  uint32_t axes = any_axes(g, x);
  x = as_number(g, x);
  for (int rounds = 1 + below(g, 3); rounds > 0; rounds--) {
    twin *terms = one_in(g, 2) ? x : twin_elementwise(&g->run, TIN_OP_MUL, x, partner(g, dtype_of(x), shape_of(x)));
    twin *total = twin_reduce(&g->run, terms, one_in(g, 2) ? TIN_OP_ADD : any_combine(g, x), axes, true);
    if (rounds == 1 && one_in(g, 4)) return total;
    x = twin_elementwise(&g->run, (tin_op)PICK(g, TIN_OP_SUB, TIN_OP_SUB, TIN_OP_MUL, TIN_OP_MAX), x, total);
    if (tn_is_float(dtype_of(x)) && one_in(g, 4)) x = twin_elementwise(&g->run, TIN_OP_EXP, x, NULL);
  }
  return x;
}

/* Storage. */

static twin *contiguous(generator *g, twin *x) {
  return one_in(g, 2) ? twin_contiguous(&g->run, x) : twin_clone(&g->run, x, NULL);
}

static twin *round_trip(generator *g, twin *x) {
  x = twin_clone(&g->run, x, "INTERP:1");
  return twin_clone(&g->run, twin_elementwise(&g->run, TIN_OP_MAX, x, x), tin_device_name(NULL));
}

static twin *assign(generator *g, twin *x) {
  if (x->overlaps || !tin_device_of(x->tensor)) x = twin_clone(&g->run, x, tin_device_name(NULL));
  builder *const views[] = {narrow, narrow, flip, permute, reshape};
  twin *target = x;
  for (int count = below(g, 3); count > 0; count--) target = views[below(g, TN_COUNT(views))](g, target);

  twin *value = partner(g, dtype_of(x), shape_of(target));
  int kind = below(g, 6);
  if (kind < 3) value = twin_elementwise(&g->run, TIN_OP_ADD, kind == 0 ? flip(g, target) : target, value);
  if (kind == 3) value = normalize(g, target);
  twin_assign(&g->run, target, twin_cast(&g->run, value, dtype_of(x)));
  return x;
}

static twin *realize(generator *g, twin *x) {
  twin *other = g->n_results > 0 ? g->results[below(g, g->n_results)] : NULL;
  if (one_in(g, 3))
    twin_check(&g->run, x);
  else
    twins_realize(&g->run, (twin *[]){x, other}, other ? 2 : 1);
  return x;
}

/* Statements around other statements. */

static twin *sum(generator *g, twin *x) { return twin_reduce(&g->run, x, TIN_OP_ADD, any_axes(g, x), one_in(g, 2)); }

/* Applies up to three of `builders`. */
static twin *some_of(generator *g, twin *x, builder *const *builders, int count) {
  for (int left = 1 + below(g, 3); left > 0; left--) {
    if (rank_of(x) == 0 || rank_of(x) > MOST_RANK || most_elements(shape_of(x)) > 4 * g->budget) break;
    x = builders[below(g, count)](g, x);
  }
  return x;
}

static twin *some_pure_ops(void *g, twin *x) {
  static builder *const pure[] = {unary,  binary, where,    cast,     reshape, permute,  flip,
                                  narrow, pad,    windows,  fold,     reduce,  gather,   scatter,
                                  scan,   sort,   contract, convolve, pool,    normalize};
  return some_of(g, x, pure, TN_COUNT(pure));
}

static twin *call(generator *g, twin *x) { return twin_call(&g->run, some_pure_ops, g, x, !one_in(g, 4)); }

/* Few machines have two GPUs, so the parts go to two devices of the host. */
static twin *shard(generator *g, twin *x) {
  const char *home = tin_device_name(NULL);
  int axis = below(g, rank_of(x));
  tin_dim size = shape_of(x).at[axis];
  g->devices = strcmp(home, "CPU") == 0 ? "CPU:1,CPU:2" : "INTERP:1,INTERP:2";
  g->plain_operands = true;
  x = some_pure_ops(g, twin_shard(&g->run, x, g->devices, size > 0 && size % 2 == 0 ? axis : -1));
  g->devices = NULL;
  return twin_clone(&g->run, x, home);
}

/* Small integers keep both sides of the identity exact. */
static twin *differentiate(generator *g, twin *like) {
  static builder *const linear[] = {
      reshape, expand, permute, flip,     narrow,   pad,      windows,  strided,
      sum,     fold,   gather,  contract, contract, convolve, convolve, transposed_convolve};
  g->plain_operands = g->small_integers = true;
  twin *x = new_data(g, TIN_FLOAT32, shape_of(like)), *y = some_of(g, x, linear, TN_COUNT(linear));
  twin *seed = new_data(g, TIN_FLOAT32, shape_of(y));
  g->small_integers = false;
  return twin_adjoint(&g->run, x, y, seed);
}

static void bind_variables(generator *g, int binding) {
  static const int64_t bounds[N_VARIABLES][2] = {{0, 6}, {1, 40}};
  uint64_t state = tn_mix(g->program->seed, 2 + (uint64_t)binding);
  for (int i = 0; i < N_VARIABLES; i++) {
    int64_t lo = bounds[i][0], hi = bounds[i][1], value = lo + (int64_t)(next_random(&state) % (uint64_t)(hi - lo + 1));
    g->variables[i] = g->program->is_plain ? value : tin_bind(tin_variable(i ? "m" : "n", lo, hi), value);
    tn_text_add(&g->run.transcript, "%s in %d..%d is %d\n", i ? "m" : "n", (int)lo, (int)hi, (int)value);
  }
}

/* A function that makes the same choices in every call. It may write to its argument. */
typedef struct repeated {
  generator *g;
  uint64_t state;
} repeated;

static twin *repeat(void *context, twin *x) {
  static builder *const steps[] = {binary, assign, assign, call};
  const repeated *function = context;
  generator *g = function->g;
  g->state = function->state;
  if (one_in(g, 2)) x = some_of(g, x, steps, TN_COUNT(steps));
  return some_pure_ops(g, x);
}

/* The JIT records on other data and, unless a shape or a closure has them, with other values of the variables. */
static twin *replay(generator *g, twin *x) {
  repeated function = {g, next_random(&g->state)};
  bool rebinds =
      !g->program->is_plain && !tin_dim_is_symbolic(tin_numel(x->tensor)) && x->expected->count > 0 && one_in(g, 2);
  g->plain_operands |= rebinds;
  twin_jit *jit = twin_jit_new(&g->run, repeat, &function);
  for (int round = 1; round <= 2; round++) {
    if (rebinds) bind_variables(g, g->program->binding + 2 * round);
    g->state = function.state + (uint64_t)round;
    twin *other = twin_clone(&g->run, new_data(g, dtype_of(x), shape_of(x)), NULL);
    twin_jit_call(jit, other, g->variables, N_VARIABLES);
  }
  if (rebinds) bind_variables(g, g->program->binding);
  return twin_jit_replay(jit, twin_clone(&g->run, x, tin_device_name(NULL)), g->variables, N_VARIABLES);
}

static const struct {
  builder *build;
  int weight, least_rank;
} kinds[] = {
    {unary, 8},      {binary, 20},          {where, 3},       {cast, 5},
    {contiguous, 2}, {realize, 2},          {round_trip, 1},  {expand, 3},
    {reshape, 5, 1}, {permute, 6, 1},       {flip, 2, 1},     {narrow, 5, 1},
    {pad, 4, 1},     {windows, 2, 1},       {strided, 1, 1},  {reduce, 7, 1},
    {fold, 2, 1},    {scan, 2, 1},          {gather, 2, 1},   {scatter, 2, 1},
    {sort, 1, 1},    {contract, 7, 1},      {convolve, 3, 1}, {transposed_convolve, 1, 1},
    {pool, 2, 1},    {normalize, 5, 1},     {assign, 8, 1},   {call, 3, 1},
    {shard, 3, 1},   {differentiate, 3, 1}, {replay, 3, 1},   {add_pattern, 4, 1},
};

static twin *any_statement(generator *g, twin *x) {
  int total = 0, kind = 0;
  for (int i = 0; i < TN_COUNT(kinds); i++) total += kinds[i].weight;
  for (int choice = below(g, total); choice >= kinds[kind].weight; kind++) choice -= kinds[kind].weight;
  if (rank_of(x) < kinds[kind].least_rank) x = expand(g, x);
  if (rank_of(x) > MOST_RANK || most_elements(shape_of(x)) > 4 * g->budget) return reduce(g, x);
  return kinds[kind].build(g, x);
}

/* Programs. */

random_program random_program_from(uint64_t seed) {
  generator g = {.state = tn_mix(seed, 1)};
  random_program program = {.seed = seed, .size_tier = PICK(&g, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3)};
  program.n_statements = 2 + below(&g, program.size_tier == 3 ? 6 : MOST_STATEMENTS - 1);
  for (int i = 0; i < program.n_statements; i++) {
    statement *next = &program.statements[i];
    next->seed = next_random(&g.state);
    next->operand = one_in(&g, 3) ? below(&g, i + 1) - 1 : i - 1;
    next->checked = true;
    if (next->operand >= 0) program.statements[next->operand].checked = one_in(&g, 8);
  }
  return program;
}

static twin *run_statement(generator *g, const statement *next) {
  twin *x = next->operand >= 0 ? g->results[next->operand] : NULL;
  if (next->form == SKIPPED) return x;
  if (!x) {
    g->state = ~next->seed;
    tin_dtype dtype = any_dtype(g);
    x = new_data(g, dtype, any_shape(g));
  }
  g->state = next->seed;
  g->plain_operands = next->form != WHOLE;
  x = any_statement(g, x);
  return next->form == RESULT_AS_DATA ? new_data(g, dtype_of(x), shape_of(x)) : x;
}

/* Only the checked results are still held at the end, so that the rest may fuse away. */
static void check_results(generator *g) {
  twin *checked[MOST_STATEMENTS];
  int count = 0;
  for (int i = 0; i < g->n_results; i++)
    if (g->results[i] && g->program->statements[i].checked) checked[count++] = g->results[i];
  for (int i = 0; i < g->run.twins.count; i++) {
    bool wanted = false;
    for (int j = 0; j < count; j++) wanted |= checked[j] == g->run.twins.at[i];
    if (!wanted) twin_drop(g->run.twins.at[i]);
  }
  if (g->program->seed % 4 != 0) twins_realize(&g->run, checked, count);
  for (int i = count - 1; i >= 0; i--) twin_check(&g->run, checked[i]);
}

static bool run_to_the_end(generator *g) {
  if (setjmp(g->run.failed)) return false;
  g->run.may_record_again = g->program->is_plain;
  bind_variables(g, g->program->binding);
  for (; g->n_results < g->program->n_statements; g->n_results++)
    g->results[g->n_results] = run_statement(g, &g->program->statements[g->n_results]);
  check_results(g);
  return true;
}

bool random_program_passes(const random_program *program, tn_text *transcript) {
  static const int64_t budgets[] = {30, 400, 5000, 70000};
  generator g = {.program = program, .budget = budgets[program->size_tier]};
  tin_scope scope = tin_scope_begin();
  bool passes = run_to_the_end(&g);
  if (transcript) tn_text_add(transcript, "%s", g.run.transcript.at);
  trial_free(&g.run);
  tin_scope_end(scope);
  return passes;
}
