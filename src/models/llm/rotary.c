/* The frequencies of rotary positions, and the ways in which models slow them to reach a longer context. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "models/llm/settings.h"

#define TURN 6.283185307179586

typedef struct scaling {
  tn_config config;
  double base;
  int64_t context, trained_context;
} scaling;

/* Leaves the share `kept` of pair i's frequency as it is, and slows the rest by `factor`. */
static void slow(tn_rotary *rotary, int i, double factor, double kept) {
  kept = fmin(1, fmax(0, kept));
  for (int set = 0; set < 2; set++) rotary->frequencies[set][i] *= (float)(kept + (1 - kept) / factor);
}

static void scale_linearly(tn_rotary *rotary, const scaling *s) {
  double factor = tn_config_number(s->config, "factor", TN_REQUIRED);
  for (int i = 0; i < rotary->n_pairs; i++) slow(rotary, i, factor, 0);
}

/* Slows the pairs that made few turns within the context of training. */
static void scale_as_llama3(tn_rotary *rotary, const scaling *s) {
  double factor = tn_config_number(s->config, "factor", TN_REQUIRED);
  double few = tn_config_number(s->config, "low_freq_factor", TN_REQUIRED);
  double many = tn_config_number(s->config, "high_freq_factor", TN_REQUIRED);
  for (int i = 0; i < rotary->n_pairs; i++) {
    double turns = (double)s->trained_context * rotary->frequencies[0][i] / TURN;
    slow(rotary, i, factor, (turns - few) / (many - few));
  }
}

static double factor_or_ratio(const scaling *s) {
  return tn_config_number(s->config, "factor", (double)s->context / (double)s->trained_context);
}

/* The number of the pair that made as many turns in training as the setting `key` says. */
static double pair_that_turns(const tn_rotary *rotary, const scaling *s, const char *key, double fallback) {
  double turns = tn_config_number(s->config, key, 0);
  return rotary->n_pairs * log((double)s->trained_context / (TURN * (turns ? turns : fallback))) / log(s->base);
}

/* YaRN (Peng and others, 2023) does likewise by a ramp over the pairs' numbers, and sharpens attention. */
static void scale_as_yarn(tn_rotary *rotary, const scaling *s) {
  double factor = factor_or_ratio(s), growth = 0.1 * log(fmax(factor, 1));
  double first = pair_that_turns(rotary, s, "beta_fast", 32), last = pair_that_turns(rotary, s, "beta_slow", 1);
  bool whole = !json_is_false(tn_config_get(s->config, "truncate"));
  first = fmax(whole ? floor(first) : first, 0);
  last = fmin(whole ? ceil(last) : last, 2 * rotary->n_pairs - 1);
  for (int i = 0; i < rotary->n_pairs; i++)
    slow(rotary, i, factor, 1 - (i - first) / (last == first ? 0.001 : last - first));

  double above = tn_config_number(s->config, "mscale", 0), below = tn_config_number(s->config, "mscale_all_dim", 0);
  double usual = above && below ? (1 + above * growth) / (1 + below * growth) : 1 + growth;
  rotary->magnitude = tn_config_number(s->config, "attention_factor", usual);
  rotary->context = (int64_t)fmin(factor * (double)s->trained_context, 1 << 30);
}

/* Each pair has a factor of its own, and another for sequences that are longer than those of training. */
static void scale_as_longrope(tn_rotary *rotary, const scaling *s) {
  for (int set = 0; set < 2; set++) {
    const char *key = set ? "long_factor" : "short_factor";
    const json_t *factors = tn_config_get(s->config, key);
    if (json_array_size(factors) != (size_t)rotary->n_pairs)
      tn_config_refuse(s->config, key, "but must have a number for each pair of features");
    for (int i = 0; i < rotary->n_pairs; i++)
      rotary->frequencies[set][i] /= (float)json_number_value(json_array_get(factors, (size_t)i));
  }
  double usual = sqrt(1 + log(fmax(factor_or_ratio(s), 1)) / log((double)s->trained_context));
  rotary->magnitude = tn_config_number(s->config, "attention_factor", usual);
  if (memcmp(rotary->frequencies[0], rotary->frequencies[1], sizeof rotary->frequencies[0]) != 0) /* NOLINT */
    rotary->longest_short = s->trained_context;
}

static const struct method {
  const char *name;
  void (*scale)(tn_rotary *, const scaling *);
  const char *keys; /* that it reads, besides those of all methods */
} methods[] = {
    {"default", NULL, ""},
    {"linear", scale_linearly, " factor "},
    {"llama3", scale_as_llama3, " factor low_freq_factor high_freq_factor "},
    {"yarn", scale_as_yarn, " factor attention_factor beta_fast beta_slow truncate mscale mscale_all_dim "},
    {"longrope", scale_as_longrope, " factor attention_factor short_factor long_factor "},
};

static const struct method *method_of(tn_config rope, const tn_llm_settings *settings) {
  const char *key = tn_config_get(rope, "rope_type") ? "rope_type" : "type";
  const char *name = tn_config_get(rope, key) ? json_string_value(tn_config_get(rope, key)) : "default";
  if (name && tn_has_trait(settings, TN_PARTIAL_ROTARY) && tn_config_get(rope, "long_factor") &&
      (strcmp(name, "su") == 0 || strcmp(name, "yarn") == 0))
    name = "longrope"; /* as Phi-3 first called it */
  for (int i = 0; name && i < TN_COUNT(methods); i++)
    if (strcmp(methods[i].name, name) == 0) return &methods[i];
  tn_config_refuse(rope, key, "but rotary scaling must be default, linear, llama3, yarn or longrope");
  return &methods[0];
}

static void refuse_other_keys(tn_config rope, const struct method *method) {
  static const char shared[] = " rope_type type rope_theta partial_rotary_factor original_max_position_embeddings "
                               "finetuned ";
  const char *key;
  json_t *value;
  json_object_foreach((json_t *)rope.values, key, value) {
    char word[64];
    snprintf(word, sizeof word, " %s ", key);
    bool is_neutral = json_is_null(value) || (strcmp(key, "factor") == 0 && json_number_value(value) == 1);
    if (!strstr(shared, word) && !strstr(method->keys, word) && !is_neutral)
      tn_config_refuse(rope, key, "which this kind of rotary scaling does not use");
  }
}

tin_status tn_read_rotary(tn_rotary *rotary, const tn_llm_settings *settings, tn_config config, tn_reach reach) {
  bool per_reach = tn_has_trait(settings, TN_LOCAL_ROTARY), is_local = per_reach && reach == TN_WINDOWED;
  tn_config newer = {tn_config_get(config, "rope_parameters"), config.status};
  if (per_reach) newer.values = tn_config_get(newer, is_local ? "sliding_attention" : "full_attention");
  tn_config older = {is_local ? NULL : tn_config_get(config, "rope_scaling"), config.status};
  tn_config rope = json_object_size(older.values) ? older : newer;

  /* Each of these is looked for in the scaling, then in what it was added to, then in the settings at large. */
  double base = tn_config_number(config, is_local ? "rope_local_base_freq" : "rope_theta", 10000);
  base = tn_config_number(rope, "rope_theta", tn_config_number(newer, "rope_theta", base));
  const char *key = "partial_rotary_factor";
  tn_config partial = tn_config_get(rope, key) ? rope : tn_config_get(newer, key) ? newer : config;
  double share = tn_config_number(partial, key, 1);
  if (share != 1 && (share > 1 || !tn_has_trait(settings, TN_PARTIAL_ROTARY)))
    tn_config_refuse(partial, key, "which is not supported for this architecture");
  key = "original_max_position_embeddings";
  int64_t trained = tn_config_count(config, key, tn_config_count(rope, key, settings->context));
  TN_TRY(*config.status);

  *rotary =
      (tn_rotary){(int)((double)settings->head_width * share + 1e-6) / 2, .longest_short = INT64_MAX, .magnitude = 1};
  for (int i = 0; i < rotary->n_pairs; i++)
    rotary->frequencies[0][i] = rotary->frequencies[1][i] = (float)pow(base, -(double)i / rotary->n_pairs);
  const struct method *method = method_of(rope, settings);
  refuse_other_keys(rope, method);
  if (method->scale) method->scale(rotary, &(scaling){rope, base, settings->context, trained});
  TN_TRY(*config.status);
  for (int i = 0; i < rotary->n_pairs; i++)
    if (!isfinite(rotary->frequencies[0][i] * rotary->frequencies[1][i] * rotary->magnitude))
      return tin_fail(TIN_ERR_FORMAT, "the rotary settings give a frequency that is not finite");
  return TIN_OK;
}
