/* The optimizer object: parameters, settings and state for one of the two update rules. */
#include <math.h>
#include <string.h>

#include "tensor/tensor.h"
#include "tinsmith.h"

enum { MOMENTUM, WEIGHT_DECAY, NESTEROV, CLASSIC, PRE_WD, TCOEF, NS_STEPS, B1, B2, EPS, N_SETTINGS };
static const char *const setting_names[N_SETTINGS] = {"momentum", "weight_decay", "nesterov", "classic", "pre_wd",
                                                      "tcoef",    "ns_steps",     "b1",       "b2",      "eps"};
/* The quintic of Muon's authors, which raises small singular values fastest. */
static const double muon_polynomial[] = {3.4445, -4.775, 2.0315};

typedef enum update_rule { RULE_MOMENTUM, RULE_ADAM, RULE_LAMB } update_rule;

/* `tensors` holds the parameters and then the state. The state is the rate and then either a velocity for each
 * parameter, or two powers, a mean for each and a square for each. Zeros that are never used take no memory. */
struct tin_optim {
  tn_object object;
  const char *name;
  update_rule rule;
  bool started;
  bool distributed; /* steps use the mean of all ranks' gradients */
  double settings[N_SETTINGS];
  tin_tensor *signature; /* a number that follows those two. Each step uses it, so a JIT sees when they change */
  int n_listed, n_parameters, n_tensors;
  int *listed_at; /* for each parameter, its first place in the caller's list */
  tin_tensor **tensors;
};

static void destroy_optim(tn_object *object) {
  tin_optim *optim = (tin_optim *)object;
  for (int i = 0; i < optim->n_tensors; i++) tin_release(optim->tensors[i]);
  tin_release(optim->signature);
  tn_free(optim->tensors);
  tn_free(optim->listed_at);
  tn_free(optim);
}

static bool hold(tin_optim *optim, tin_tensor *x) {
  if (x) optim->tensors[optim->n_tensors++] = tin_retain(x);
  return x != NULL;
}

static bool hold_parameters(tin_optim *optim, tin_tensor *const *listed) {
  for (int i = 0; i < optim->n_listed; i++) {
    if (!tn_check_tensor(optim->name, listed[i])) return false;
    if (!tin_dtype_is_float(tin_dtype_of(listed[i])))
      return tn_fail(TIN_ERR_TYPE, "%s: parameter %d is %s, which has no gradient", optim->name, i,
                     tin_dtype_name(tin_dtype_of(listed[i])));
    bool repeated = false;
    for (int j = 0; j < optim->n_parameters; j++) repeated |= optim->tensors[j] == listed[i];
    if (repeated) continue;
    optim->listed_at[optim->n_parameters++] = i;
    hold(optim, listed[i]);
    tin_mark_optimized(listed[i]);
  }
  return true;
}

static tin_dtype state_dtype(tin_tensor *parameter) { return tin_dtype_promote(tin_dtype_of(parameter), TIN_FLOAT32); }

static bool hold_number(tin_optim *optim, double value) {
  tin_tensor *first = optim->tensors[0];
  return hold(optim, tin_full(TIN_DIMS(1), tin_float(value), state_dtype(first), tin_device_of(first)));
}

static bool hold_zeros(tin_optim *optim) {
  for (int i = 0; i < optim->n_parameters; i++)
    if (!hold(optim, tin_zeros_like(optim->tensors[i], state_dtype(optim->tensors[i]), NULL))) return false;
  return true;
}

static bool hold_state(tin_optim *optim, double rate) {
  int n_powers = optim->rule == RULE_MOMENTUM ? 0 : 2, n_averages = optim->rule == RULE_MOMENTUM ? 1 : 2;
  bool held = hold_number(optim, rate);
  for (int i = 0; i < n_powers; i++) held = held && hold_number(optim, 1);
  for (int i = 0; i < n_averages; i++) held = held && hold_zeros(optim);
  return held;
}

static tin_status update_signature(tin_optim *optim) {
  tn_digest digest = {0};
  tn_digest_bytes(&digest, optim->settings, sizeof optim->settings);
  tn_digest_int(&digest, optim->distributed);
  tin_scope scope = tin_scope_begin();
  tin_tensor *number = tin_const((tin_scalar){.i = (int64_t)digest.word[0]}, TIN_INT64);
  if (!optim->signature) optim->signature = tin_retain(number);
  tin_status status = tin_replace(optim->signature, number) ? TIN_OK : tn_failure(optim->name);
  tin_scope_end(scope);
  return status;
}

static tin_optim *new_optim(const char *name, update_rule rule, const double settings[N_SETTINGS],
                            tin_tensor *const *parameters, int n_parameters, double rate) {
  static const tn_class optim_class = {"optimizer", destroy_optim};
  if (!parameters || n_parameters < 1) return tn_fail(TIN_ERR_VALUE, "%s: there are no parameters", name);
  if (!(rate >= 0)) return tn_fail(TIN_ERR_VALUE, "%s: the learning rate is %g", name, rate);

  tin_scope scope = tin_scope_begin();
  tn_entry entry = tn_enter();
  tin_optim *optim = tn_object_new(&optim_class, sizeof *optim);
  if (optim) optim = tn_to_scope(optim);
  tn_leave(entry);
  if (!optim) return tin_scope_return(scope, NULL);

  optim->name = name;
  optim->rule = rule;
  memcpy(optim->settings, settings, sizeof optim->settings);
  optim->n_listed = n_parameters;
  optim->listed_at = TN_NEW(int, n_parameters);
  optim->tensors = TN_NEW(tin_tensor *, 3 * ((size_t)n_parameters + 1));
  if (!optim->listed_at || !optim->tensors) return tin_scope_return(scope, NULL);
  bool holds_all = hold_parameters(optim, parameters) && hold_state(optim, rate);
  return tin_scope_return(scope, holds_all && update_signature(optim) == TIN_OK ? optim : NULL);
}

tin_optim *tin_sgd(tin_tensor *const *parameters, int n_parameters, double rate) {
  static const double settings[N_SETTINGS] = {[PRE_WD] = 1};
  return new_optim("sgd", RULE_MOMENTUM, settings, parameters, n_parameters, rate);
}

tin_optim *tin_lars(tin_tensor *const *parameters, int n_parameters, double rate) {
  static const double settings[N_SETTINGS] = {
      [MOMENTUM] = 0.9, [WEIGHT_DECAY] = 1e-4, [CLASSIC] = 1, [PRE_WD] = 1, [TCOEF] = 0.001};
  return new_optim("lars", RULE_MOMENTUM, settings, parameters, n_parameters, rate);
}

tin_optim *tin_muon(tin_tensor *const *parameters, int n_parameters, double rate) {
  static const double settings[N_SETTINGS] = {[MOMENTUM] = 0.95, [WEIGHT_DECAY] = 0.1, [NESTEROV] = 1, [NS_STEPS] = 5};
  return new_optim("muon", RULE_MOMENTUM, settings, parameters, n_parameters, rate);
}

tin_optim *tin_adam(tin_tensor *const *parameters, int n_parameters, double rate) {
  static const double settings[N_SETTINGS] = {[B1] = 0.9, [B2] = 0.999, [EPS] = 1e-8};
  return new_optim("adam", RULE_ADAM, settings, parameters, n_parameters, rate);
}

tin_optim *tin_adamw(tin_tensor *const *parameters, int n_parameters, double rate) {
  static const double settings[N_SETTINGS] = {[B1] = 0.9, [B2] = 0.999, [EPS] = 1e-8, [WEIGHT_DECAY] = 0.01};
  return new_optim("adamw", RULE_ADAM, settings, parameters, n_parameters, rate);
}

tin_optim *tin_lamb(tin_tensor *const *parameters, int n_parameters, double rate) {
  static const double settings[N_SETTINGS] = {[B1] = 0.9, [B2] = 0.999, [EPS] = 1e-6};
  return new_optim("lamb", RULE_LAMB, settings, parameters, n_parameters, rate);
}

tin_status tin_optim_set(tin_optim *optim, const char *setting, double value) {
  if (!optim || !setting) return tn_failure("optim_set");
  int id = 0;
  while (id < N_SETTINGS && strcmp(setting_names[id], setting) != 0) id++;
  if (id == N_SETTINGS || (id != WEIGHT_DECAY && (id >= B1) == (optim->rule == RULE_MOMENTUM)))
    return tin_fail(TIN_ERR_VALUE, "optim_set: %s has no setting '%s'", optim->name, setting);
  double limit = id == B1 || id == B2 ? 1 : id == NS_STEPS ? 1000 : INFINITY;
  if (!(value >= 0 && value < limit))
    return tin_fail(TIN_ERR_VALUE, "optim_set: %s must be at least 0 and below %g, not %g", setting, limit, value);
  optim->settings[id] = value;
  return update_signature(optim);
}

/* The count of the parameters and of the state that is in use. */
static int tensors_in_use(const tin_optim *optim) {
  bool has_only_rate = optim->rule == RULE_MOMENTUM && optim->settings[MOMENTUM] == 0;
  return has_only_rate ? optim->n_parameters + 1 : optim->n_tensors;
}

tin_tuple *tin_optim_state(tin_optim *optim) {
  if (!optim) return tn_failure("optim_state"), NULL;
  return tin_tuple_of(optim->tensors + optim->n_parameters, tensors_in_use(optim) - optim->n_parameters);
}

tin_tensor *tin_optim_rate(tin_optim *optim) {
  if (!optim) return tn_failure("optim_rate"), NULL;
  return tin_tuple_get(tin_tuple_of(optim->tensors + optim->n_parameters, 1), 0);
}

tin_status tin_optim_distribute(tin_optim *optim, bool split_state) {
  if (!optim) return tn_failure("optim_distribute");
  optim->distributed = tin_world_size() > 1;
  TN_TRY(update_signature(optim));
  /* One at a time, so that the whole state is never in memory. */
  for (int i = 0; i < tensors_in_use(optim); i++) {
    TN_TRY(tin_copy_from_first_rank(&optim->tensors[i], 1));
    if (split_state && i >= optim->n_parameters) TN_TRY(tin_split_across_ranks(&optim->tensors[i], 1));
  }
  return TIN_OK;
}

static void average_over_ranks(tin_tensor **gradients, int count) {
  tin_tuple *means = tin_all_reduce_many(gradients, count, TIN_COLLECT_MEAN);
  for (int i = 0; i < count; i++) gradients[i] = tin_tuple_get(means, i);
}

static tin_status update(tin_optim *optim, tin_tensor *const *gradients) {
  if (!tin_detach(optim->signature)) return tn_failure(optim->name);
  int n = optim->n_parameters;
  const double *s = optim->settings;
  tin_tensor **parameters = optim->tensors, *rate = parameters[n], **state = parameters + n + 1;
  if (optim->rule == RULE_MOMENTUM)
    return tin_momentum_update(parameters, n, gradients, n, state, n, rate, s[MOMENTUM], s[WEIGHT_DECAY],
                               s[NESTEROV] != 0, s[CLASSIC] != 0, s[PRE_WD] != 0, s[TCOEF], (int)s[NS_STEPS],
                               muon_polynomial, s[NS_STEPS] >= 1 ? TN_COUNT(muon_polynomial) : 0);
  return tin_adam_update(parameters, n, gradients, n, state + 2, n, state + 2 + n, n, rate, state[0], state[1], s[B1],
                         s[B2], s[EPS], s[WEIGHT_DECAY], optim->rule == RULE_LAMB);
}

/* Steps along the gradients of `loss` or, without one, along `given`. */
static tin_status step(tin_optim *optim, tin_tensor *loss, tin_tensor *const *given) {
  int n = optim->n_parameters, n_results = tensors_in_use(optim);
  /* What is still lazy would give the first step kernels of its own, and have no old values to keep after a fault. */
  if (!optim->started) TN_TRY(tin_realize(optim->tensors, n_results));
  optim->started = true;

  tin_tensor **gradients = TN_NEW(tin_tensor *, n + n_results + 1);
  if (!gradients) return TIN_ERR_MEMORY;
  tin_tensor **results = memcpy(gradients + n, optim->tensors, (size_t)n_results * sizeof(tin_tensor *));

  tin_scope scope = tin_scope_begin();
  tin_status status = TIN_OK;
  if (loss) {
    results[n_results++] = loss;
    status = tin_gradient(loss, NULL, optim->tensors, n, gradients);
  } else {
    for (int i = 0; i < n; i++) gradients[i] = given[optim->listed_at[i]];
  }
  if (status == TIN_OK && optim->distributed) average_over_ranks(gradients, n);
  if (status == TIN_OK) status = update(optim, gradients);
  tin_scope_end(scope);
  if (status == TIN_OK) status = tin_realize(results, n_results);
  tn_free(gradients);
  return status;
}

tin_status tin_minimize(tin_optim *optim, tin_tensor *loss) {
  return optim && loss ? step(optim, loss, NULL) : tn_failure("minimize");
}

tin_status tin_optim_step(tin_optim *optim, tin_tensor *const *gradients, int n_gradients) {
  if (!optim || !gradients) return tn_failure("optim_step");
  if (n_gradients != optim->n_listed)
    return tin_fail(TIN_ERR_VALUE, "optim_step: there are %d gradients for %d parameters", n_gradients,
                    optim->n_listed);
  return step(optim, NULL, gradients);
}
