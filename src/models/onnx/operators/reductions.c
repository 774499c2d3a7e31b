/* Reductions, running totals, softmax, TopK and losses. */
#include "models/onnx/operator.h"

#include <math.h>

typedef tin_tensor *reducer(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims);

static tin_dtype own_if_integer(const tin_tensor *x) {
  return tin_dtype_is_int(tin_dtype_of(x)) ? tin_dtype_of(x) : TIN_AUTO;
}

static tin_tensor *sum(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims) {
  return tin_sum_as(x, axes, n_axes, keep_dims, own_if_integer(x));
}

static tin_tensor *product(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims) {
  return tin_prod_as(x, axes, n_axes, keep_dims, own_if_integer(x));
}

/* A float would lose the low bits of integers. The mean of nothing is 0, as in ONNX Runtime. */
static tin_tensor *mean(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims) {
  tin_dim count = 1;
  for (int i = 0; i < n_axes && tin_rank(x) > 0; i++) count = tin_dim_mul(count, tin_size(x, (int)axes[i]));
  tin_tensor *divisor = tin_from_dim(tin_dim_max(count, 1));
  if (!tin_dtype_is_int(tin_dtype_of(x)))
    return tin_dim_lo(count) > 0 ? tin_mean(x, axes, n_axes, keep_dims)
                                 : tin_div(tin_sum(x, axes, n_axes, keep_dims), divisor);
  tin_tensor *total = tin_sum_as(x, axes, n_axes, keep_dims, tin_dtype_of(x) == TIN_UINT64 ? TIN_UINT64 : TIN_INT64);
  return tin_div_rounded(total, divisor, TIN_ROUND_TRUNC);
}

/* For integers, ONNX Runtime truncates each exp(x - max), so only the largest count. */
static tin_tensor *log_sum_exp(tin_tensor *x, const int64_t *axes, int n_axes, bool keep_dims) {
  if (!tin_dtype_is_int(tin_dtype_of(x)) || tin_numel(x) == 0) return tin_logsumexp(x, axes, n_axes, keep_dims);
  tin_tensor *ties = tin_sum(tin_eq(x, tin_max(x, axes, n_axes, TIN_KEEP_DIMS)), axes, n_axes, keep_dims);
  return tin_add(tin_log(tin_cast(ties, TIN_FLOAT64)), tin_cast(tin_max(x, axes, n_axes, keep_dims), TIN_FLOAT64));
}

static tin_tensor *float_square(tin_tensor *x) {
  return tin_square(tin_dtype_is_int(tin_dtype_of(x)) ? tin_cast(x, TIN_FLOAT64) : x);
}

/* after(reduce(before(x))). With `on_host`, a vector of sizes is reduced there. */
typedef struct reduction {
  reducer *reduce;
  tin_tensor *(*before)(tin_tensor *x), *(*after)(tin_tensor *x);
  tin_dim (*on_host)(tin_dim a, tin_dim b);
} reduction;

static tn_onnx_dims distinct_axes(tn_onnx_call *c, tn_onnx_dims listed, int rank) {
  tn_onnx_dims axes = {0};
  uint64_t seen = 0;
  for (int i = 0; i < listed.count; i++) {
    int axis = tn_onnx_axis(c, listed.at[i], TN_MAX(rank, 1));
    if (!(seen >> axis & 1)) tn_onnx_append(&axes, axis);
    seen |= (uint64_t)1 << axis;
  }
  return axes;
}

static bool reduce(tn_onnx_call *c) {
  const reduction *r = c->node->op->detail;
  const tn_onnx_value *input = tn_onnx_input_value(c, 0);
  tn_onnx_dims axes = distinct_axes(c, tn_onnx_ints(c, 1, "axes"), input->rank);
  bool keep_dims = tn_onnx_int(c, "keepdims", 1);
  if (axes.count == 0 && !tn_onnx_int(c, "noop_with_empty_axes", 0)) axes = tn_onnx_axes(0, input->rank);

  bool are_sizes = input->numbers && input->dtype == TIN_INT64 && input->rank == 1 && input->count > 0;
  for (int i = 0; are_sizes && i < input->count; i++)
    are_sizes = tin_dim_lo(tn_onnx_dim_at(input, i)) >= -1 && (input->is_symbolic || input->numbers[i].i <= INT32_MAX);
  if (r->on_host && are_sizes && axes.count == 1 && tn_onnx_axis(c, axes.at[0], 1) == 0) {
    tin_dim total = tn_onnx_dim_at(input, 0);
    for (int i = 1; i < input->count && total != TIN_DIM_INVALID; i++)
      total = r->on_host(total, tn_onnx_dim_at(input, i));
    if (total != TIN_DIM_INVALID) return tn_onnx_give_value(c, 0, tn_onnx_of_dims(c->arena, &total, 1, keep_dims));
  }
  tin_tensor *x = tn_onnx_widen(tn_onnx_input(c, 0)); /* squares and sums outgrow a half */
  tin_tensor *y = r->reduce(r->before ? r->before(x) : x, TN_ONNX_DIMS(axes), keep_dims);
  return tn_onnx_give(c, 0, tin_cast(r->after ? r->after(y) : y, input->dtype));
}

/* As in ONNX Runtime, a NaN is passed over, unless it comes first: then nothing beats it. */
static tin_tensor *position_of(tn_onnx_call *c, bool is_max) {
  tin_tensor *x = tn_onnx_input(c, 0);
  int axis = tn_onnx_axis(c, tn_onnx_int(c, "axis", 0), tin_rank(x));
  bool keep_dims = tn_onnx_int(c, "keepdims", 1), from_end = tn_onnx_int(c, "select_last_index", 0);
  bool is_float = tin_dtype_is_float(tin_dtype_of(x));
  tin_tensor *numbers = is_float ? tin_where(tin_isnan(x), tin_float(is_max ? -INFINITY : INFINITY), x) : x, *position;
  if (from_end) {
    tin_tensor *is_best = tin_eq(x, (is_max ? tin_max : tin_min)(numbers, TIN_INTS(axis), TIN_KEEP_DIMS));
    position = tin_argmax(tin_flip(tin_cast(is_best, TIN_INT32), TIN_INTS(axis)), axis, keep_dims);
    if (position) position = tin_sub(tin_from_dim(tin_dim_sub(tin_size(x, axis), 1)), tin_cast(position, TIN_INT64));
  } else {
    position = tin_cast((is_max ? tin_argmax : tin_argmin)(numbers, axis, keep_dims), TIN_INT64);
  }
  if (!is_float || !position) return position;
  return tin_where(tin_isnan(keep_dims ? tin_narrow(x, axis, 0, 1) : tn_onnx_select(x, axis, 0)), tin_int(0), position);
}

static tin_tensor *arg_max(tn_onnx_call *c) { return position_of(c, true); }

static tin_tensor *arg_min(tn_onnx_call *c) { return position_of(c, false); }

static tin_tensor *running(tn_onnx_call *c, tin_tensor *(*scan)(tin_tensor *x, int axis), tin_tensor *identity) {
  tin_tensor *x = tn_onnx_input(c, 0);
  int axis = tn_onnx_axis(c, tn_onnx_int_at(c, 1, "axis", 0), tin_rank(x));
  bool reverse = tn_onnx_int(c, "reverse", 0);
  tin_tensor *total = scan(reverse ? tin_flip(x, TIN_INTS(axis)) : x, axis);
  if (tn_onnx_int(c, "exclusive", 0)) {
    tn_onnx_dims widths = {2 * tin_rank(x)};
    widths.at[2 * axis] = 1;
    total =
        tin_narrow(tin_pad(total, TN_ONNX_DIMS(widths), true, TIN_PAD_CONSTANT, identity), axis, 0, tin_size(x, axis));
  }
  return tin_cast(reverse ? tin_flip(total, TIN_INTS(axis)) : total, tin_dtype_of(x));
}

static tin_tensor *cumulative_sum(tn_onnx_call *c) { return running(c, tin_cumsum, tin_int(0)); }

static tin_tensor *cumulative_product(tn_onnx_call *c) { return running(c, tin_cumprod, tin_int(1)); }

static tin_tensor *log_cumulative_sum_exp(tn_onnx_call *c) {
  return running(c, tin_logcumsumexp, tin_float(-INFINITY));
}

/* Before opset 13, the classes are all the axes from "axis" on. */
static tn_onnx_dims class_axes(tn_onnx_call *c, const tin_tensor *x, int64_t opset) {
  int axis = tn_onnx_axis(c, tn_onnx_int(c, "axis", opset >= 13 ? -1 : 1), tin_rank(x));
  return tn_onnx_axes(axis, opset >= 13 ? axis + 1 : tin_rank(x));
}

tin_tensor *tn_onnx_softmax(tn_onnx_call *c, tin_tensor *x, int64_t opset) {
  tn_onnx_dims axes = class_axes(c, x, opset);
  return tin_softmax(x, TN_ONNX_DIMS(axes), TIN_AUTO);
}

static tin_tensor *softmax(tn_onnx_call *c) { return tn_onnx_softmax(c, tn_onnx_input(c, 0), c->node->opset); }

static tin_tensor *log_softmax(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0);
  tn_onnx_dims axes = class_axes(c, x, c->node->opset);
  return tin_log_softmax(x, TN_ONNX_DIMS(axes), TIN_AUTO);
}

static tin_tensor *hardmax(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0);
  tn_onnx_dims axes = class_axes(c, x, c->node->opset);
  int axis = (int)axes.at[0];
  tin_tensor *rows = tin_flatten(x, axis, axis + axes.count - 1);
  if (!rows) return NULL;
  tin_tensor *classes =
      tn_onnx_with_trailing_axes(tin_iota(tin_size(rows, axis), TIN_INT32), tin_rank(rows) - 1 - axis);
  return tin_reshape(tin_cast(tin_eq(classes, tin_argmax(rows, axis, TIN_KEEP_DIMS)), tin_dtype_of(x)), tin_shape(x),
                     tin_rank(x));
}

static tin_tensor *top_k(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0), *values, *positions;
  tn_onnx_dims k = tn_onnx_sizes(c, 1, "k");
  int axis = tn_onnx_axis(c, tn_onnx_int(c, "axis", -1), tin_rank(x));
  if (k.count != 1) return tn_onnx_refuse(c, TIN_ERR_VALUE, "k must be one number");
  if (tin_topk(x, k.at[0], axis, tn_onnx_int(c, "largest", 1), &values, &positions) != TIN_OK) return NULL;
  tn_onnx_give(c, 1, tin_cast(positions, TIN_INT64));
  return values;
}

static tin_tensor *loss_of(tn_onnx_call *c, tin_tensor *log_probabilities) {
  static const tin_reduction ways[] = {TIN_REDUCE_MEAN, TIN_REDUCE_SUM, TIN_REDUCE_NONE};
  tin_tensor *loss =
      tin_nll_loss(log_probabilities, tn_onnx_input(c, 1), tn_onnx_optional(c, 2),
                   tn_onnx_int(c, "ignore_index", TIN_NONE), ways[tn_onnx_choice(c, "reduction", "mean sum none")]);
  return tin_cast(loss, tn_onnx_input_value(c, 0)->dtype);
}

static tin_tensor *negative_log_likelihood(tn_onnx_call *c) { return loss_of(c, tn_onnx_input(c, 0)); }

static tin_tensor *softmax_cross_entropy(tn_onnx_call *c) {
  tin_tensor *scores = tn_onnx_input(c, 0),
             *log_probabilities = tin_log_softmax(tn_onnx_widen(scores), TIN_INTS(1), TIN_AUTO);
  tn_onnx_give(c, 1, tin_cast(log_probabilities, tin_dtype_of(scores)));
  return loss_of(c, log_probabilities);
}

#define REDUCTION(name, ...)                                                                                           \
  {                                                                                                                    \
    name, 2, "axes keepdims noop_with_empty_axes", .build = reduce, .detail = &(const reduction) { __VA_ARGS__ }       \
  }

const tn_onnx_operator tn_onnx_reduction_operators[] = {
    REDUCTION("ReduceSum", sum, .on_host = tin_dim_add),
    REDUCTION("ReduceProd", product, .on_host = tin_dim_mul),
    REDUCTION("ReduceMax", tin_max, .on_host = tin_dim_max),
    REDUCTION("ReduceMin", tin_min, .on_host = tin_dim_min),
    REDUCTION("ReduceMean", mean),
    REDUCTION("ReduceLogSumExp", log_sum_exp),
    REDUCTION("ReduceL1", sum, tin_abs),
    REDUCTION("ReduceL2", sum, float_square, tin_sqrt),
    REDUCTION("ReduceSumSquare", sum, tin_square),
    REDUCTION("ReduceLogSum", sum, NULL, tin_log),
    {"ArgMax", 1, "axis keepdims select_last_index", arg_max},
    {"ArgMin", 1, "axis keepdims select_last_index", arg_min},
    {"CumSum", 2, "exclusive reverse", cumulative_sum},
    {"CumProd", 2, "exclusive reverse", cumulative_product},
    {"LogCumSumExp", 2, "axis exclusive reverse", log_cumulative_sum_exp},
    {"Softmax", 1, "axis", softmax},
    {"LogSoftmax", 1, "axis", log_softmax},
    {"Hardmax", 1, "axis", hardmax},
    {"TopK", 2, "axis k largest sorted", top_k},
    {"NegativeLogLikelihoodLoss", 3, "ignore_index reduction", negative_log_likelihood, .settings = TN_ONNX_AT(2)},
    {"SoftmaxCrossEntropyLoss", 3, "ignore_index reduction", softmax_cross_entropy, .settings = TN_ONNX_AT(2)},
    {0},
};
