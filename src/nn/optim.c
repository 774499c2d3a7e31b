/* The optimizer object: parameters, settings and state for one of the two update rules. */
#include <string.h>

#include "ops/ops.h"

enum {
  MOMENTUM,
  WEIGHT_DECAY,
  NESTEROV,
  CLASSIC,
  PRE_WD,
  TCOEF,
  NS_STEPS,
  B1,
  B2,
  EPS,
  MAX_NORM,
  MAX_VALUE,
  N_SETTINGS
};
static const char *const setting_names[N_SETTINGS] = {"momentum", "weight_decay", "nesterov", "classic",
                                                      "pre_wd",   "tcoef",        "ns_steps", "b1",
                                                      "b2",       "eps",          "max_norm", "max_value"};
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
  tin_tensor *signature; /* a digest of all that shapes a step. Each step uses it, so a JIT sees a change */
  int n_listed, n_parameters, n_tensors;
  int *listed_at; /* for each parameter, its first place in the caller's list */
  tin_tensor **tensors;
  tin_optim *next;                 /* the next group */
  bool is_group;                   /* it is some optimizer's `next` */
  tin_tensor *loss_scale, *streak; /* NULL if the loss is not scaled */
  int64_t growth_interval;
};

static void destroy_optim(tn_object *object) {
  tin_optim *optim = (tin_optim *)object;
  for (int i = 0; i < optim->n_tensors; i++) tin_release(optim->tensors[i]);
  tin_release(optim->signature);
  tin_release(optim->next);
  tin_release(optim->loss_scale);
  tin_release(optim->streak);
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
  tn_digest_int(&digest, optim->next != NULL);
  tn_digest_int(&digest, optim->growth_interval);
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
  if (id == N_SETTINGS || (id != WEIGHT_DECAY && id < MAX_NORM && (id >= B1) == (optim->rule == RULE_MOMENTUM)))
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

enum { PARAMETERS = 1, STATE = 2, SCALING = 4, EVERYTHING = 7 };

static int append(tin_tensor **list, int count, tin_tensor *const *more, int n_more) {
  if (list) memcpy(list + count, more, (size_t)n_more * sizeof(tin_tensor *));
  return count + n_more;
}

/* Counts those `kinds` of tensors in all groups, kind by kind, and puts them in `list` unless that is NULL. */
static int list_tensors(const tin_optim *optim, int kinds, tin_tensor **list) {
  int count = 0;
  for (const tin_optim *group = optim; group && kinds & PARAMETERS; group = group->next)
    count = append(list, count, group->tensors, group->n_parameters);
  for (const tin_optim *group = optim; group && kinds & STATE; group = group->next)
    count = append(list, count, group->tensors + group->n_parameters, tensors_in_use(group) - group->n_parameters);
  return optim->loss_scale && kinds & SCALING ? append(list, count, TIN_TENSORS(optim->loss_scale, optim->streak))
                                              : count;
}

static bool share_a_parameter(const tin_optim *a, const tin_optim *b) {
  for (int i = 0; i < a->n_parameters; i++)
    for (int j = 0; j < b->n_parameters; j++)
      if (a->tensors[i] == b->tensors[j]) return true;
  return false;
}

tin_status tin_optim_add_group(tin_optim *optim, tin_optim *group) {
  if (!optim || !group) return tn_failure("optim_add_group");
  if (group->next || group->is_group)
    return tin_fail(TIN_ERR_VALUE, "optim_add_group: this group is joined with other optimizers already");
  if (optim->is_group) return tin_fail(TIN_ERR_VALUE, "optim_add_group: a group cannot have groups of its own");
  tin_optim *last = optim;
  for (tin_optim *each = optim; each; each = each->next) {
    if (share_a_parameter(each, group)) return tin_fail(TIN_ERR_VALUE, "optim_add_group: a parameter is in two groups");
    last = each;
  }
  last->next = tin_retain(group);
  group->is_group = true;
  optim->started = false;
  return update_signature(last);
}

tin_status tin_optim_scale_loss(tin_optim *optim, double scale, int64_t interval) {
  if (!optim) return tn_failure("optim_scale_loss");
  if (!(scale > 0 && isfinite(scale)) || interval < 1)
    return tin_fail(TIN_ERR_VALUE, "optim_scale_loss: the scale %g and the interval %lld must be positive", scale,
                    (long long)interval);
  tin_scope scope = tin_scope_begin();
  const char *device = tin_device_of(optim->tensors[0]);
  tin_tensor *first = tin_full(NULL, 0, tin_float(scale), TIN_FLOAT32, device);
  tin_tensor *streak = tin_full(NULL, 0, tin_int(0), TIN_INT32, device);
  if (first && streak && !optim->loss_scale) {
    optim->loss_scale = tin_retain(first);
    optim->streak = tin_retain(streak);
  }
  bool is_set = tin_replace(optim->loss_scale, first) && tin_replace(optim->streak, streak);
  tin_scope_end(scope);
  if (!is_set) return tn_failure("optim_scale_loss");
  optim->growth_interval = interval;
  optim->started = false;
  return update_signature(optim);
}

tin_tuple *tin_optim_state(tin_optim *optim) {
  if (!optim) return tn_failure("optim_state"), NULL;
  tin_scope scope = tin_scope_begin();
  tin_tensor **state = tn_tensor_array(list_tensors(optim, STATE | SCALING, NULL));
  return tin_scope_return(scope, state ? tin_tuple_of(state, list_tensors(optim, STATE | SCALING, state)) : NULL);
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
  return optim->next ? tin_optim_distribute(optim->next, split_state) : TIN_OK;
}

static void unpack(const tin_tuple *tuple, tin_tensor **tensors, int count) {
  for (int i = 0; i < count; i++) tensors[i] = tin_tuple_get(tuple, i);
}

static tin_status update(tin_optim *optim, tin_tensor **parameters, tin_tensor **state, tin_tensor *const *gradients) {
  if (!tin_detach(optim->signature)) return tn_failure(optim->name);
  int n = optim->n_parameters;
  const double *s = optim->settings;
  tin_tensor *rate = *state++;
  if (optim->rule == RULE_MOMENTUM)
    return tin_momentum_update(parameters, n, gradients, n, state, n, rate, s[MOMENTUM], s[WEIGHT_DECAY],
                               s[NESTEROV] != 0, s[CLASSIC] != 0, s[PRE_WD] != 0, s[TCOEF], (int)s[NS_STEPS],
                               muon_polynomial, s[NS_STEPS] >= 1 ? TN_COUNT(muon_polynomial) : 0);
  return tin_adam_update(parameters, n, gradients, n, state + 2, n, state + 2 + n, n, rate, state[0], state[1], s[B1],
                         s[B2], s[EPS], s[WEIGHT_DECAY], optim->rule == RULE_LAMB);
}

/* Clips `gradients` in place, as the settings ask. */
static void clip(const tin_optim *optim, tin_tensor **gradients, int count) {
  double max_value = optim->settings[MAX_VALUE], max_norm = optim->settings[MAX_NORM];
  for (int i = 0; max_value > 0 && i < count; i++)
    gradients[i] = tin_clamp(gradients[i], tin_float(-max_value), tin_float(max_value));
  if (max_norm > 0) unpack(tin_clip_norm(gradients, count, tin_float(max_norm), 2), gradients, count);
}

/* `tensors` are the parameters and the state, as list_tensors gives them, or stand-ins for those. */
static tin_status update_groups(tin_optim *optim, tin_tensor **tensors, tin_tensor **gradients, int count) {
  clip(optim, gradients, count);
  for (tin_tensor **state = tensors + count; optim; optim = optim->next) {
    TN_TRY(update(optim, tensors, state, gradients));
    tensors += optim->n_parameters;
    gradients += optim->n_parameters;
    state += tensors_in_use(optim) - optim->n_parameters;
  }
  return TIN_OK;
}

/* The update for gradients of a scaled loss. It is tried on lazy clones, so that each tensor is still written once. */
static tin_status update_if_finite(tin_optim *optim, tin_tensor **tensors, tin_tensor **gradients, int count) {
  int n_tensors = list_tensors(optim, PARAMETERS | STATE, NULL);
  tin_tuple *unscaled = tin_unscale(gradients, count, optim->loss_scale);
  tin_tensor *finite = tin_tuple_get(unscaled, count), **trial = tn_tensor_array(n_tensors);
  if (!finite || !trial) return tn_failure(optim->name);
  unpack(unscaled, gradients, count);
  for (int i = 0; i < n_tensors; i++) trial[i] = tin_clone(tin_detach(tensors[i]), NULL);
  TN_TRY(update_groups(optim, trial, gradients, count));
  TN_TRY(tin_assign_if(finite, tensors, n_tensors, trial, n_tensors));
  return tin_update_loss_scale(optim->loss_scale, optim->streak, finite, 2, 0.5, optim->growth_interval);
}

/* Assigns the step along the gradients of `loss` or, without one, along `given`. `held` is from list_tensors. */
static tin_status plan_step(tin_optim *optim, tin_tensor *loss, tin_tensor *const *given, tin_tensor **held) {
  int n = list_tensors(optim, PARAMETERS, NULL);
  tin_tensor **gradients = tn_tensor_array(n), **next = gradients;
  if (!gradients) return TIN_ERR_MEMORY;
  tin_tensor *scale = loss ? optim->loss_scale : NULL;
  if (scale) loss = tin_mul(loss, tin_detach(scale));
  if (given) {
    for (const tin_optim *group = optim; group; given += group->n_listed, group = group->next)
      for (int i = 0; i < group->n_parameters; i++) *next++ = given[group->listed_at[i]];
  } else {
    TN_TRY(tin_gradient(loss, NULL, held, n, gradients));
  }
  if (optim->distributed) unpack(tin_all_reduce_many(gradients, n, TIN_COLLECT_MEAN), gradients, n);
  return (scale ? update_if_finite : update_groups)(optim, held, gradients, n);
}

static tin_status step(tin_optim *optim, tin_tensor *loss, tin_tensor *const *given) {
  tin_tensor **results = TN_NEW(tin_tensor *, list_tensors(optim, EVERYTHING, NULL) + 1);
  if (!results) return TIN_ERR_MEMORY;
  int n_results = list_tensors(optim, EVERYTHING, results);
  /* What is still lazy would give the first step kernels of its own, and have no old values to keep after a fault. */
  tin_status status = optim->started ? TIN_OK : tin_realize(results, n_results);
  optim->started = status == TIN_OK;

  tin_scope scope = tin_scope_begin();
  if (status == TIN_OK) status = plan_step(optim, loss, given, results);
  tin_scope_end(scope);
  if (loss) results[n_results++] = loss;
  if (status == TIN_OK) status = tin_realize(results, n_results);
  tn_free(results);
  return status;
}

tin_status tin_minimize(tin_optim *optim, tin_tensor *loss) {
  return optim && loss ? step(optim, loss, NULL) : tn_failure("minimize");
}

tin_status tin_optim_step(tin_optim *optim, tin_tensor *const *gradients, int n_gradients) {
  if (!optim || !gradients) return tn_failure("optim_step");
  int n_listed = 0;
  for (const tin_optim *group = optim; group; group = group->next) n_listed += group->n_listed;
  if (n_gradients != n_listed)
    return tin_fail(TIN_ERR_VALUE, "optim_step: there are %d gradients for %d parameters", n_gradients, n_listed);
  return step(optim, NULL, gradients);
}
