/* Drawing positions in proportion to their weights. */
#include "ops/ops.h"

/* A key's numbers from `start` on, or with no key, the stream of the weights' device. */
typedef struct source {
  tin_tensor *key;
  tin_dim start;
} source;

static tin_tensor *uniform(source from, const tin_dim *shape, int rank, tin_tensor *weights) {
  if (!weights) return NULL;
  return from.key ? tin_keyed_rand(from.key, from.start, shape, rank, TIN_FLOAT32)
                  : tin_rand(shape, rank, TIN_FLOAT32, tin_device_of(weights));
}

/* Each sample is the number of running totals that a uniform point has passed. */
static tin_tensor *sample_with_replacement(source from, tin_tensor *weights, int64_t n_samples) {
  tin_tensor *totals = tin_cumsum(weights, -1);
  tin_tensor *shares = tin_div(totals, tin_max(totals, TIN_INTS(-1), TIN_KEEP_DIMS));
  tn_dims shape = {1, {n_samples}};
  tn_dims_of_axes(&shape, weights, 0, tin_rank(weights) - 1);
  tn_dims_push(&shape, 1);
  tin_tensor *points = uniform(from, TN_DIMS(shape), weights);
  return tin_transpose(tin_sum(tin_ge(points, shares), TIN_INTS(-1), TIN_DROP_DIMS), 0, -1);
}

/* Each element waits for an exponential time at the rate of its weight, and the samples are the first to arrive. */
static tin_tensor *sample_without_replacement(source from, tin_tensor *weights, int64_t n_samples) {
  tin_tensor *unit = tin_shard_like(uniform(from, tin_shape(weights), tin_rank(weights), weights), weights);
  unit = tin_minimum(tn_plus(unit, 0x1p-24), tin_float(1 - 0x1p-24)); /* never 0 or 1 */
  tin_tensor *arrival = tin_div(tin_neg(tin_log(unit)), weights);
  return tin_narrow(tin_argsort(arrival, -1, false), -1, 0, n_samples);
}

static tin_tensor *required_weights(tin_tensor *weights) {
  tin_tensor *usable = tin_bitwise_and(tin_ge(weights, tin_int(0)), tin_lt(weights, tin_float(INFINITY)));
  tin_tensor *peak = tin_max(weights, TIN_INTS(-1), TIN_DROP_DIMS);
  weights = tin_require(weights, usable, weights, "multinomial: a weight must be finite and at least 0");
  return tin_require(weights, tin_ne(peak, tin_int(0)), peak, "multinomial: the weights of a row cannot all be 0");
}

static tin_tensor *multinomial(source from, tin_tensor *weights, int64_t n_samples, bool replacement) {
  if (!tn_check_tensor("multinomial", weights)) return NULL;
  if (tin_rank(weights) < 1 || tin_rank(weights) > 2)
    return tn_fail(TIN_ERR_VALUE, "multinomial: shape %s is no vector or matrix", tn_shape_of(weights).text);
  int64_t population = tin_dim_lo(tin_size(weights, -1));
  if (n_samples < 1 || population < (replacement ? 1 : n_samples))
    return tn_fail(TIN_ERR_VALUE, "multinomial: cannot draw %lld samples from %lld weights %s replacement",
                   (long long)n_samples, (long long)population, replacement ? "with" : "without");
  if (tin_dim_hi(tin_size(weights, -1)) > INT32_MAX)
    return tn_fail(TIN_ERR_UNSUPPORTED, "multinomial: shape %s is too long for int32 positions",
                   tn_shape_of(weights).text);
  tin_scope scope = tin_scope_begin();
  tin_tensor *wide = required_weights(tn_widen(tin_detach(weights)));
  bool independent = replacement || n_samples == 1;
  tin_tensor *samples = (independent ? sample_with_replacement : sample_without_replacement)(from, wide, n_samples);
  return tin_scope_return(scope, tin_contiguous(tin_cast(samples, TIN_INT32)));
}

tin_tensor *tin_multinomial(tin_tensor *weights, int64_t n_samples, bool replacement) {
  return multinomial((source){0}, weights, n_samples, replacement);
}

tin_tensor *tin_keyed_multinomial(tin_tensor *key, tin_dim start, tin_tensor *weights, int64_t n_samples,
                                  bool replacement) {
  return tn_check_tensor("multinomial", key) ? multinomial((source){key, start}, weights, n_samples, replacement)
                                             : NULL;
}

tin_tensor *tin_sample_top_p(tin_tensor *chances, double p) {
  if (!(p > 0 && p <= 1)) return tn_fail(TIN_ERR_VALUE, "sample_top_p: p is %g, and must be above 0 and at most 1", p);
  if (p == 1) return tin_multinomial(chances, 1, true);
  tin_scope scope = tin_scope_begin();
  tin_tensor *sorted, *positions;
  tin_sort(tn_widen(chances), -1, true, &sorted, &positions);
  tin_tensor *ahead = tin_sub(tin_cumsum(sorted, -1), sorted);
  /* A product, so that multinomial still sees a chance that is not finite. */
  tin_tensor *nucleus = tin_mul(sorted, tin_lt(ahead, tin_float(p)));
  return tin_scope_return(scope, tn_gather(positions, -1, tin_multinomial(nucleus, 1, true)));
}
