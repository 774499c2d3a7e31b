/* The update rules of the optimizers, as lazy assignments.
 *
 * A rule computes in the dtype and on the device of its state, and rounds to the parameter's dtype once. It builds
 * every new value before it assigns any, so a list that does not fit changes nothing. */
#include <string.h>

#include "tensor/tensor.h"
#include "tinsmith.h"

/* Assignments that wait until all are known to be sound. */
typedef struct writes {
  tin_tensor **targets, **values;
  int count;
} writes;

static bool reserve_writes(writes *w, int capacity) {
  w->targets = TN_NEW(tin_tensor *, 2 * (size_t)capacity);
  w->values = w->targets ? w->targets + capacity : NULL;
  w->count = 0;
  return w->targets != NULL;
}

/* `x` on the devices of `other`, with no gradient history. If it is of that size, each device gets only its part. */
static tin_tensor *beside(tin_tensor *x, tin_tensor *other) {
  const char *from = tin_device_of(x), *to = tin_device_of(other);
  if (!from || !to || strcmp(from, to) == 0) return tin_detach(x);
  return tin_detach(tin_rank(x) == tin_rank(other) ? tin_shard_like(x, other) : tin_to(x, to));
}

/* Plans to write `value` to `target`, and returns it as it will be stored. */
static tin_tensor *plan_write(writes *w, tin_tensor *target, tin_tensor *value) {
  w->targets[w->count] = target;
  return w->values[w->count++] = target ? tin_cast(beside(value, target), tin_dtype_of(target)) : NULL;
}

static tin_status commit_writes(const char *op, writes *w) {
  bool sound = true;
  for (int i = 0; i < w->count; i++) sound = sound && w->values[i] && tn_check_values(op, w->values[i]);
  for (int i = 0; i < w->count; i++) sound = sound && tin_assign(w->targets[i], w->values[i]);
  tn_free(w->targets);
  return sound ? TIN_OK : tn_failure(op);
}

/* Checks that `list` has, for each parameter, a tensor of its shape. */
static tin_status check_matching(const char *op, const char *what, tin_tensor *const *parameters, int n_parameters,
                                 tin_tensor *const *list, int count) {
  if (count != n_parameters || count < 0)
    return tin_fail(TIN_ERR_VALUE, "%s: there are %d %s for %d parameters", op, count, what, n_parameters);
  for (int i = 0; i < count; i++) {
    if (!parameters || !list || !parameters[i] || !list[i]) return tn_failure(op);
    int rank = tin_rank(parameters[i]);
    if (tin_rank(list[i]) != rank ||
        (rank > 0 && memcmp(tin_shape(list[i]), tin_shape(parameters[i]), (size_t)rank * sizeof(tin_dim)) != 0))
      return tin_fail(TIN_ERR_VALUE, "%s: parameter %d has shape %s, but its entry in the %s has %s", op, i,
                      tn_shape_of(parameters[i]).text, what, tn_shape_of(list[i]).text);
  }
  return TIN_OK;
}

/* The one element of `x` with rank 0, which broadcasts to any parameter without adding an axis. */
static tin_tensor *as_number(tin_tensor *x) { return tin_reshape(x, NULL, 0); }

/* `x` beside `state`, and at least as wide as that and as float32. */
static tin_tensor *widened(tin_tensor *x, tin_tensor *state) {
  tin_dtype dtype = tin_dtype_promote(tin_dtype_promote(tin_dtype_of(x), tin_dtype_of(state)), TIN_FLOAT32);
  return tin_cast(beside(x, state), dtype);
}

static tin_tensor *times(double factor, tin_tensor *x) { return tin_mul(tin_float(factor), x); }

static tin_tensor *norm(tin_tensor *x) { return tin_sqrt(tin_sum(tin_square(x), TIN_ALL_AXES, TIN_DROP_DIMS)); }

/* `ratio` where both norms are positive. A tensor that is all zeros, or has no gradient, takes the plain rate. */
static tin_tensor *trust_ratio(tin_tensor *ratio, tin_tensor *weight_norm, tin_tensor *step_norm) {
  return tin_where(tin_gt(tin_minimum(weight_norm, step_norm), tin_int(0)), ratio, tin_int(1));
}

typedef struct momentum_rule {
  tin_tensor *rate;
  double momentum, weight_decay, trust;
  bool nesterov, classic, coupled_decay;
  int newton_schulz_steps, n_polynomial;
  const double *polynomial;
} momentum_rule;

/* Evens out the singular values of `step`, seen as a matrix with its first axis as the rows. */
static tin_tensor *orthogonalize(const momentum_rule *rule, tin_tensor *step) {
  if (!step) return NULL;
  tin_tensor *matrix = tin_reshape(step, TIN_DIMS(tin_rank(step) ? tin_size(step, 0) : 1, -1));
  matrix = tin_newton_schulz(matrix, rule->newton_schulz_steps, rule->polynomial, rule->n_polynomial, 1e-7);
  return tin_reshape(matrix, tin_shape(step), tin_rank(step));
}

static void plan_momentum_step(writes *w, const momentum_rule *rule, tin_tensor *parameter, tin_tensor *gradient,
                               tin_tensor *velocity) {
  tin_tensor *state = velocity ? velocity : parameter;
  tin_tensor *weight = widened(parameter, state), *step = widened(gradient, state);
  tin_tensor *base_rate = beside(rule->rate, state), *rate = base_rate;
  if (rule->trust != 0) {
    tin_tensor *weight_norm = norm(weight), *step_norm = norm(step);
    tin_tensor *ratio =
        tin_div(times(rule->trust, weight_norm), tin_add(step_norm, times(rule->weight_decay, weight_norm)));
    rate = tin_mul(rate, trust_ratio(ratio, weight_norm, step_norm));
  }

  if (rule->weight_decay != 0 && rule->coupled_decay) step = tin_add(step, times(rule->weight_decay, weight));
  if (rule->classic) step = tin_mul(rate, step);
  if (velocity) {
    tin_tensor *next = plan_write(w, velocity, tin_add(times(rule->momentum, velocity), step));
    step = rule->nesterov ? tin_add(step, times(rule->momentum, next)) : next;
  }
  if (rule->n_polynomial > 0) step = orthogonalize(rule, step);
  if (!rule->classic) step = tin_mul(rate, step);
  if (rule->weight_decay != 0 && !rule->coupled_decay)
    step = tin_add(step, tin_mul(times(rule->weight_decay, base_rate), weight));
  plan_write(w, parameter, tin_sub(weight, step));
}

tin_status tin_momentum_update(tin_tensor *const *parameters, int n_parameters, tin_tensor *const *gradients,
                               int n_gradients, tin_tensor *const *velocities, int n_velocities, tin_tensor *rate,
                               double momentum, double weight_decay, bool nesterov, bool classic, bool coupled_decay,
                               double trust, int newton_schulz_steps, const double *polynomial, int n_polynomial) {
  const char *op = "momentum_update";
  TN_TRY(check_matching(op, "gradients", parameters, n_parameters, gradients, n_gradients));
  if (momentum != 0) TN_TRY(check_matching(op, "velocities", parameters, n_parameters, velocities, n_velocities));
  writes w;
  if (!reserve_writes(&w, 2 * n_parameters)) return TIN_ERR_MEMORY;

  tin_scope scope = tin_scope_begin();
  momentum_rule rule = {as_number(rate), momentum,      weight_decay,        trust,        nesterov,
                        classic,         coupled_decay, newton_schulz_steps, n_polynomial, polynomial};
  for (int i = 0; i < n_parameters; i++)
    plan_momentum_step(&w, &rule, parameters[i], gradients[i], momentum != 0 ? velocities[i] : NULL);
  tin_status status = commit_writes(op, &w);
  tin_scope_end(scope);
  return status;
}

typedef struct adam_rule {
  tin_tensor *rate, *mean_correction, *square_correction;
  double b1, b2, epsilon, weight_decay;
  bool layerwise;
} adam_rule;

/* Plans the next power of `decay`, and returns the factor that makes up for an average having started at zero. */
static tin_tensor *plan_correction(writes *w, tin_tensor *power, double decay, tin_tensor *const *gradients,
                                   int n_gradients) {
  /* A step that a fault cancels must not count. */
  tin_tensor *next = tn_subject_to_checks(times(decay, power), gradients, n_gradients);
  return tin_reciprocal(tin_sub(tin_int(1), as_number(plan_write(w, power, next))));
}

static tin_tensor *plan_average(writes *w, tin_tensor *average, tin_tensor *sample, double decay) {
  return plan_write(w, average, tin_add(times(decay, average), times(1 - decay, sample)));
}

static void plan_adam_step(writes *w, const adam_rule *rule, tin_tensor *parameter, tin_tensor *gradient,
                           tin_tensor *mean, tin_tensor *square) {
  tin_tensor *weight = widened(parameter, mean), *sample = widened(gradient, mean);
  tin_tensor *first = tin_mul(plan_average(w, mean, sample, rule->b1), beside(rule->mean_correction, mean));
  tin_tensor *second =
      tin_mul(plan_average(w, square, tin_square(sample), rule->b2), beside(rule->square_correction, mean));
  tin_tensor *step = tin_div(first, tin_add(tin_sqrt(second), tin_float(rule->epsilon)));
  if (rule->weight_decay != 0) step = tin_add(step, times(rule->weight_decay, weight));

  tin_tensor *rate = beside(rule->rate, mean);
  if (rule->layerwise) {
    tin_tensor *weight_norm = norm(weight), *step_norm = norm(step);
    rate = tin_mul(rate, trust_ratio(tin_div(weight_norm, step_norm), weight_norm, step_norm));
  }
  plan_write(w, parameter, tin_sub(weight, tin_mul(rate, step)));
}

tin_status tin_adam_update(tin_tensor *const *parameters, int n_parameters, tin_tensor *const *gradients,
                           int n_gradients, tin_tensor *const *means, int n_means, tin_tensor *const *squares,
                           int n_squares, tin_tensor *rate, tin_tensor *b1_power, tin_tensor *b2_power, double b1,
                           double b2, double epsilon, double weight_decay, bool layerwise) {
  const char *op = "adam_update";
  TN_TRY(check_matching(op, "gradients", parameters, n_parameters, gradients, n_gradients));
  TN_TRY(check_matching(op, "means", parameters, n_parameters, means, n_means));
  TN_TRY(check_matching(op, "squares", parameters, n_parameters, squares, n_squares));
  writes w;
  if (!reserve_writes(&w, 3 * n_parameters + 2)) return TIN_ERR_MEMORY;

  tin_scope scope = tin_scope_begin();
  adam_rule rule = {as_number(rate), NULL, NULL, b1, b2, epsilon, weight_decay, layerwise};
  rule.mean_correction = plan_correction(&w, b1_power, b1, gradients, n_gradients);
  rule.square_correction = plan_correction(&w, b2_power, b2, gradients, n_gradients);
  for (int i = 0; i < n_parameters; i++) plan_adam_step(&w, &rule, parameters[i], gradients[i], means[i], squares[i]);
  tin_status status = commit_writes(op, &w);
  tin_scope_end(scope);
  return status;
}
