/* Learning-rate schedules. Each is a formula of the step, so none gathers rounding errors as it goes. */
#include "ops/ops.h"

static tin_dtype rate_dtype(tin_tensor *rate) { return tin_dtype_promote(tin_dtype_of(rate), TIN_FLOAT32); }

static bool check_steps(const char *op, double steps) {
  return steps > 0 || tn_fail(TIN_ERR_VALUE, "%s: the number of steps must be positive, not %g", op, steps);
}

/* The share of `steps` that is still to come, which is precise where the rates are smallest. */
static tin_tensor *share_left(tin_tensor *step, tin_tensor *steps, tin_dtype dtype) {
  return tin_clamp(tin_div(tin_sub(steps, tin_cast(step, dtype)), steps), tin_int(0), tin_int(1));
}

static tin_tensor *along_cosine(tin_tensor *left, tin_tensor *start, tin_tensor *end) {
  return tin_lerp(end, start, tin_square(tin_sin(tn_times(left, M_PI_2))));
}

tin_tensor *tin_linear_schedule(tin_tensor *step, tin_tensor *start, tin_tensor *end, double steps) {
  if (!check_steps("linear_schedule", steps)) return NULL;
  tin_scope scope = tin_scope_begin();
  tin_tensor *done = tin_div(tin_cast(step, rate_dtype(start)), tin_float(steps));
  return tin_scope_return(scope, tin_lerp(start, end, tin_clamp(done, tin_int(0), tin_int(1))));
}

tin_tensor *tin_cosine_schedule(tin_tensor *step, tin_tensor *start, tin_tensor *end, double steps) {
  if (!check_steps("cosine_schedule", steps)) return NULL;
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, along_cosine(share_left(step, tin_float(steps), rate_dtype(start)), start, end));
}

tin_tensor *tin_restart_schedule(tin_tensor *step, tin_tensor *start, tin_tensor *end, int64_t steps, int64_t growth) {
  if (!check_steps("restart_schedule", (double)steps)) return NULL;
  if (growth < 1) return tn_fail(TIN_ERR_VALUE, "restart_schedule: the growth is %lld, below 1", (long long)growth);
  tin_scope scope = tin_scope_begin();
  tin_tensor *length = tin_int(steps), *since = growth == 1 ? tin_mod(step, length) : step;
  /* Growing cycles are few, so each gets a comparison, where a logarithm could round to the wrong one. */
  for (int64_t first = steps; growth > 1 && first <= INT32_MAX && steps <= INT32_MAX / growth; first += steps) {
    steps *= growth;
    tin_tensor *has_begun = tin_ge(step, tin_int(first));
    since = tin_where(has_begun, tin_sub(step, tin_int(first)), since);
    length = tin_where(has_begun, tin_int(steps), length);
  }
  tin_dtype dtype = rate_dtype(start);
  return tin_scope_return(scope, along_cosine(share_left(since, tin_cast(length, dtype), dtype), start, end));
}

/* start * factor ** count. The logarithm is taken here, since float32 would round a factor near 1 badly. */
static tin_tensor *decayed(const char *op, tin_tensor *start, double factor, tin_tensor *count) {
  if (!(factor >= 0)) return tn_fail(TIN_ERR_VALUE, "%s: the factor is %g, below 0", op, factor);
  tin_tensor *power = tin_exp2(tn_times(tin_cast(count, rate_dtype(start)), log2(factor)));
  return tin_mul(start, tin_where(tin_gt(count, tin_int(0)), power, tin_int(1)));
}

tin_tensor *tin_step_schedule(tin_tensor *step, tin_tensor *start, double factor, int64_t period) {
  if (!check_steps("step_schedule", (double)period)) return NULL;
  tin_scope scope = tin_scope_begin();
  return tin_scope_return(scope, decayed("step_schedule", start, factor, tin_floordiv(step, tin_int(period))));
}

tin_tensor *tin_milestone_schedule(tin_tensor *step, tin_tensor *start, double factor, const int64_t *milestones,
                                   int n_milestones) {
  if (!tn_check_list("milestone_schedule", milestones, n_milestones)) return NULL;
  tin_scope scope = tin_scope_begin();
  tin_tensor *passed = step ? tin_int(0) : NULL;
  for (int i = 0; i < n_milestones; i++)
    passed = tin_add(passed, tin_cast(tin_ge(step, tin_int(milestones[i])), TIN_INT32));
  return tin_scope_return(scope, decayed("milestone_schedule", start, factor, passed));
}
