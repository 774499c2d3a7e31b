/* Elementwise operators on host values: the arithmetic that a model does on its shapes. */
#include "models/onnx/operator.h"

#include <math.h>
#include <string.h>

/* One element of a node's work. A rule returns false if it takes tensors after all. */
typedef struct element {
  tn_onnx_call *c;
  tin_op op;
  tin_dtype dtype;        /* of the last input */
  tin_dtype result_dtype; /* the same, unless the rule changes it */
  bool is_symbolic;       /* the integers are dims */
  tin_scalar operands[3], result;
} element;

typedef struct tn_onnx_fold {
  const char *name;
  int n_inputs;
  bool (*rule)(element *e);
  tin_op op;
} tn_onnx_fold;

static bool on_dims(element *e) {
  static tin_dim (*const functions[TIN_OP_COUNT])(tin_dim, tin_dim) = {
      [TIN_OP_ADD] = tin_dim_add,          [TIN_OP_SUB] = tin_dim_sub, [TIN_OP_MUL] = tin_dim_mul,
      [TIN_OP_MAX] = tin_dim_max,          [TIN_OP_MIN] = tin_dim_min, [TIN_OP_MOD] = tin_dim_mod,
      [TIN_OP_FLOORDIV] = tin_dim_floordiv};
  if (e->op == TIN_OP_NEG) e->result.i = tin_dim_sub(0, e->operands[0].i);
  if (functions[e->op]) e->result.i = functions[e->op](e->operands[0].i, e->operands[1].i);
  return e->op == TIN_OP_NEG || functions[e->op];
}

static bool plain(element *e) {
  if (e->is_symbolic) return on_dims(e);
  e->result = tin_op_evaluate(e->op, e->result_dtype, e->dtype, e->operands);
  return true;
}

static bool on_floats(element *e) { return tin_dtype_is_float(e->dtype) && plain(e); }

static bool on_bools(element *e) { return e->dtype == TIN_BOOL && plain(e); }

static bool negation(element *e) { return e->result.i = !e->operands[0].i, e->dtype == TIN_BOOL; }

static bool ceiling(element *e) { return e->result.f = ceil(e->operands[0].f), tin_dtype_is_float(e->dtype); }

static bool reciprocal(element *e) {
  e->operands[1] = e->operands[0];
  e->operands[0].f = 1;
  return on_floats(e);
}

/* Integers are rounded towards zero, which is down where neither is negative. */
static bool quotient(element *e) {
  if (tin_dtype_is_float(e->dtype)) return plain(e);
  tin_dim a = e->operands[0].i, b = e->operands[1].i;
  if (!e->is_symbolic && !tin_dtype_is_unsigned(e->dtype) && b != 0 && b != -1) return e->result.i = a / b, true;
  e->op = TIN_OP_FLOORDIV;
  return tin_dim_lo(a) >= 0 && tin_dim_lo(b) >= 0 && plain(e);
}

static bool modulo(element *e) {
  bool signs_agree = tin_dim_lo(e->operands[0].i) >= 0 && tin_dim_lo(e->operands[1].i) >= 0;
  return tin_dtype_is_int(e->dtype) && (signs_agree || !tn_onnx_int(e->c, "fmod", 0)) && plain(e);
}

/* Of symbolic sizes, only where their bounds decide it. Models mostly ask whether a size is -1. */
static bool comparison(element *e) {
  e->result_dtype = TIN_BOOL;
  if (!e->is_symbolic) return plain(e);
  tin_dim excess = tin_dim_sub(e->operands[0].i, e->operands[1].i);
  int64_t lo = tin_dim_lo(excess), hi = tin_dim_hi(excess);
  bool always = e->op == TIN_OP_LT ? hi < 0 : e->op == TIN_OP_LE ? hi <= 0 : lo == 0 && hi == 0;
  bool never = e->op == TIN_OP_LT ? lo >= 0 : e->op == TIN_OP_LE ? lo > 0 : lo > 0 || hi < 0;
  e->result.i = always;
  return always || never;
}

static bool reversed_comparison(element *e) {
  tin_scalar first = e->operands[0];
  e->operands[0] = e->operands[1];
  e->operands[1] = first;
  return comparison(e);
}

static bool choice(element *e) { return e->result = e->operands[e->operands[0].i ? 1 : 2], true; }

static bool cast_to(element *e, tin_dtype dtype) {
  e->result_dtype = dtype;
  e->result = e->operands[0];
  if (e->is_symbolic) return dtype == TIN_INT64 || dtype == TIN_INT32;
  return !(tin_dtype_is_float(dtype) && tin_dtype_size(dtype) == 1) && plain(e);
}

static bool cast(element *e) { return cast_to(e, tn_onnx_dtype_attribute(e->c, "to", TIN_AUTO, NULL)); }

static bool cast_like(element *e) { return cast_to(e, tn_onnx_input_value(e->c, 1)->dtype); }

static const tn_onnx_fold folds[] = {
    {"Add", 2, plain, TIN_OP_ADD},
    {"Sub", 2, plain, TIN_OP_SUB},
    {"Mul", 2, plain, TIN_OP_MUL},
    {"Div", 2, quotient, TIN_OP_DIV},
    {"Mod", 2, modulo, TIN_OP_MOD},
    {"Pow", 2, on_floats, TIN_OP_POW},
    {"Max", 2, plain, TIN_OP_MAX},
    {"Min", 2, plain, TIN_OP_MIN},
    {"Neg", 1, plain, TIN_OP_NEG},
    {"Abs", 1, plain, TIN_OP_ABS},
    {"Sqrt", 1, on_floats, TIN_OP_SQRT},
    {"Floor", 1, on_floats, TIN_OP_FLOOR},
    {"Round", 1, on_floats, TIN_OP_ROUND},
    {"Ceil", 1, ceiling},
    {"Reciprocal", 1, reciprocal, TIN_OP_DIV},
    {"Equal", 2, comparison, TIN_OP_EQ},
    {"Less", 2, comparison, TIN_OP_LT},
    {"LessOrEqual", 2, comparison, TIN_OP_LE},
    {"Greater", 2, reversed_comparison, TIN_OP_LT},
    {"GreaterOrEqual", 2, reversed_comparison, TIN_OP_LE},
    {"Not", 1, negation},
    {"And", 2, on_bools, TIN_OP_AND},
    {"Or", 2, on_bools, TIN_OP_OR},
    {"Xor", 2, on_bools, TIN_OP_XOR},
    {"Where", 3, choice},
    {"Cast", 1, cast, TIN_OP_CAST},
    {"CastLike", 1, cast_like, TIN_OP_CAST},
};

const tn_onnx_fold *tn_onnx_find_fold(const char *name) {
  for (int i = 0; i < TN_COUNT(folds); i++)
    if (strcmp(folds[i].name, name) == 0) return &folds[i];
  return NULL;
}

/* The shape that the inputs broadcast to, if they are host values of one dtype and it is small. */
static bool find_shape(const tn_onnx_call *c, int n_inputs, tn_onnx_dims *shape) {
  for (int i = 0; i < n_inputs; i++) {
    if (!tn_onnx_has(c, i) || !c->inputs[i]->numbers) return false;
    shape->count = TN_MAX(shape->count, c->inputs[i]->rank);
  }
  for (int axis = 0; axis < shape->count; axis++) shape->at[axis] = 1;
  for (int i = 0; i < n_inputs; i++) {
    const tn_onnx_value *x = c->inputs[i];
    if (x->dtype != (n_inputs == 3 && i == 0 ? TIN_BOOL : c->inputs[n_inputs - 1]->dtype)) return false;
    for (int axis = 0; axis < x->rank; axis++) {
      tin_dim *size = &shape->at[shape->count - x->rank + axis];
      if (x->shape[axis] != 1 && *size != 1 && *size != x->shape[axis]) return false;
      if (x->shape[axis] != 1) *size = x->shape[axis];
    }
  }
  return tn_onnx_is_small(TN_ONNX_DIMS(*shape), TN_ONNX_HOST_LIMIT);
}

/* Which number of `x` is broadcast to number `index` of `shape`. */
static int source_of(const tn_onnx_value *x, const tn_onnx_dims *shape, int64_t index) {
  int64_t source = 0, stride = 1;
  for (int back = 1; back <= x->rank; back++) {
    source += index % x->shape[x->rank - back] * stride;
    stride *= x->shape[x->rank - back];
    index /= shape->at[shape->count - back];
  }
  return (int)source;
}

bool tn_onnx_try_fold(tn_onnx_call *c) {
  const tn_onnx_fold *fold = c->node->fold;
  tn_onnx_dims shape = {0};
  if ((c->n_inputs != fold->n_inputs && fold->rule != cast_like) || !find_shape(c, fold->n_inputs, &shape))
    return false;
  element start = {c, fold->op, c->inputs[fold->n_inputs - 1]->dtype, c->inputs[fold->n_inputs - 1]->dtype};
  for (int i = 0; i < fold->n_inputs; i++) start.is_symbolic |= c->inputs[i]->is_symbolic;
  tin_scalar *numbers;
  tn_onnx_value *result = tn_onnx_new_host(c->arena, start.dtype, TN_ONNX_DIMS(shape), &numbers);
  if (!result) return true;

  /* An empty result takes one round on zeros, for its dtype. */
  for (int index = 0; index < TN_MAX(result->count, 1); index++) {
    element e = start;
    for (int i = 0; i < fold->n_inputs && result->count; i++) {
      int source = source_of(c->inputs[i], &shape, index);
      e.operands[i] =
          e.is_symbolic ? (tin_scalar){tn_onnx_dim_at(c->inputs[i], source)} : c->inputs[i]->numbers[source];
    }
    if (!fold->rule(&e)) return false;
    result->dtype = e.result_dtype;
    if (result->count) numbers[index] = e.result;
  }
  c->outputs[0] = start.is_symbolic ? tn_onnx_note_symbols(result) : result;
  return true;
}
