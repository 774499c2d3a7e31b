/* The architectures, and the reading of a config.json. A key that transformers would act on is followed or refused. */
#include "models/llm/settings.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "models/text/json_file.h"

#define JSON(...) #__VA_ARGS__

/* clang-format off */
static const char llama_defaults[] = JSON({
    "num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096, "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6, "rope_theta": 1e4});

static const tn_architecture architectures[] = {
    {"gpt2", "GPT2", "gpt2", TN_LEARNED_POSITIONS,
     JSON({"num_hidden_layers": 12, "num_attention_heads": 12, "hidden_size": 768, "max_position_embeddings": 1024,
           "layer_norm_epsilon": 1e-5, "tie_word_embeddings": true})},
    {"llama", "Llama", NULL, 0, "{}"},
    {"mistral", "Mistral", "llama", TN_WINDOWS,
     JSON({"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096})},
    {"mixtral", "Mixtral", NULL, TN_WINDOWS | TN_EXPERTS,
     JSON({"num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
           "num_experts": 8, "num_experts_per_tok": 2}),
     JSON({"norm_topk_prob": true})},
    {"qwen2", "Qwen2", "qwen2", TN_WINDOWS,
     JSON({"max_position_embeddings": 32768, "use_sliding_window": false, "sliding_window": 4096,
           "max_window_layers": 28})},
    {"qwen3", "Qwen3", "qwen3", TN_WINDOWS | TN_HEAD_NORMS,
     JSON({"head_dim": 128, "max_position_embeddings": 32768, "use_sliding_window": false, "sliding_window": 4096,
           "max_window_layers": 28})},
    {"qwen3_moe", "Qwen3Moe", "qwen3moe", TN_WINDOWS | TN_HEAD_NORMS | TN_EXPERTS,
     JSON({"num_hidden_layers": 24, "num_key_value_heads": 4, "hidden_size": 2048, "max_position_embeddings": 32768,
           "use_sliding_window": false, "sliding_window": 4096, "num_experts": 128, "num_experts_per_tok": 8})},
    {"gemma2", "Gemma2", "gemma2", TN_WINDOWS | TN_OUTER_NORMS,
     JSON({"num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
           "max_position_embeddings": 8192, "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
           "sliding_window": 4096, "sliding_window_pattern": 2, "attn_logit_softcapping": 50,
           "final_logit_softcapping": 30}),
     JSON({"sliding_window_pattern": 2})},
    {"gemma3_text", "Gemma3", "gemma3", TN_WINDOWS | TN_OUTER_NORMS | TN_HEAD_NORMS | TN_LOCAL_ROTARY,
     JSON({"num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
           "max_position_embeddings": 131072, "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
           "sliding_window": 4096, "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4}),
     JSON({"attn_logit_softcapping": null})},
    {"phi3", "Phi3", "phi3", TN_WINDOWS | TN_PARTIAL_ROTARY,
     JSON({"hidden_size": 3072, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
           "rms_norm_eps": 1e-5})},
};
/* clang-format on */

const tn_architecture *tn_architecture_named(const char *name, bool in_gguf) {
  tn_text known = {0};
  const tn_architecture *found = NULL;
  for (int i = 0; i < TN_COUNT(architectures); i++) {
    const char *own = in_gguf ? architectures[i].gguf_name : architectures[i].model_type;
    if (own && strcmp(own, name) == 0) found = &architectures[i];
    if (own) tn_text_add(&known, "%s%s", known.length ? ", " : "", own);
  }
  if (!found)
    tin_fail(TIN_ERR_FORMAT, "the %s is %s, and only these are supported: %s", in_gguf ? "architecture" : "model_type",
             name, known.at ? known.at : "");
  tn_text_free(&known);
  return found;
}

/* Values. */

const json_t *tn_config_get(tn_config config, const char *key) {
  const json_t *value = json_object_get(config.values, key);
  return json_is_null(value) ? NULL : value;
}

void tn_config_refuse(tn_config config, const char *key, const char *reason) {
  if (*config.status != TIN_OK) return;
  char *value = json_dumps(json_object_get(config.values, key), JSON_ENCODE_ANY);
  *config.status = tin_fail(TIN_ERR_FORMAT, "the setting %s is %.100s, %s", key, value ? value : "missing", reason);
  free(value); /* Jansson's */
}

double tn_config_number(tn_config config, const char *key, double fallback) {
  const json_t *value = tn_config_get(config, key);
  if (json_is_number(value) && json_number_value(value) >= 0) return json_number_value(value);
  if (value || fallback == TN_REQUIRED) tn_config_refuse(config, key, "but must be a number from 0 on");
  return fabs(fallback);
}

int64_t tn_config_count(tn_config config, const char *key, int64_t fallback) {
  const json_t *value = tn_config_get(config, key);
  double count = json_number_value(value);
  if (count >= 1 && count <= 1 << 30 && count == floor(count)) return (int64_t)count;
  if (value || fallback == TN_REQUIRED) tn_config_refuse(config, key, "but must be a whole number from 1 to 2^30");
  return llabs(fallback);
}

static bool is_text(const json_t *value, const char *text) {
  return json_is_string(value) && strcmp(json_string_value(value), text) == 0;
}

/* Settings. */

static void check_class(tn_config config, const tn_architecture *architecture) {
  static const char *const endings[] = {"ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "Model", "TextModel"};
  const char *name = json_string_value(json_array_get(tn_config_get(config, "architectures"), 0));
  size_t stem = strlen(architecture->class_name);
  bool known = !name;
  for (int i = 0; i < TN_COUNT(endings) && !known; i++)
    known = strncasecmp(name, architecture->class_name, stem) == 0 && strcmp(name + stem, endings[i]) == 0;
  if (!known) tn_config_refuse(config, "architectures", "which is not the language model of its model_type");
}

static void check_unsupported(tn_config config, const tn_llm_settings *s) {
  static const char *const switches[] = {"scale_attn_by_inverse_layer_idx", "add_cross_attention", "per_layer_config",
                                         "use_bidirectional_attention", "rope_interleaved"};
  for (int i = 0; i < TN_COUNT(switches); i++) {
    const json_t *value = tn_config_get(config, switches[i]);
    if (json_is_true(value) || json_object_size(value)) tn_config_refuse(config, switches[i], "which is not supported");
  }
  if (json_is_false(tn_config_get(config, "is_causal")))
    tn_config_refuse(config, "is_causal", "which is not supported");
  if (json_object_size(tn_config_get(config, "quantization_config")))
    tn_config_refuse(config, "quantization_config", "which is not supported; use a GGUF file of the model");

  bool is_gpt2 = tn_has_trait(s, TN_LEARNED_POSITIONS), is_gemma = tn_has_trait(s, TN_OUTER_NORMS);
  const char *key = is_gpt2 ? "activation_function" : is_gemma ? "hidden_activation" : "hidden_act";
  const json_t *activation = tn_config_get(config, key);
  bool is_gelu = is_text(activation, "gelu_new") || is_text(activation, "gelu_pytorch_tanh");
  if (activation && !(is_gpt2 || is_gemma ? is_gelu : is_text(activation, "silu") || is_text(activation, "swish")))
    tn_config_refuse(config, key, "which is not supported for this architecture");
}

static void read_reaches(tn_llm_settings *s, tn_config config, const json_t *own_defaults) {
  bool has_switch = json_object_get(own_defaults, "use_sliding_window");
  bool has_window =
      tn_has_trait(s, TN_WINDOWS) && (!has_switch || json_is_true(tn_config_get(config, "use_sliding_window")));
  s->window = has_window ? tn_config_count(config, "sliding_window", 0) : 0;
  /* Only an architecture with a rule for mixing the two kinds of layer heeds layer_types. */
  bool by_pattern = json_object_get(own_defaults, "sliding_window_pattern");
  bool by_depth = json_object_get(own_defaults, "max_window_layers");
  int64_t period = by_pattern ? tn_config_count(config, "sliding_window_pattern", TN_REQUIRED) : INT64_MAX;
  double first = by_depth ? tn_config_number(config, "max_window_layers", 0) : 0;
  const json_t *types = tn_config_get(config, "layer_types");
  for (int64_t i = 0; i < s->layers; i++) {
    const json_t *type = json_array_get(types, (size_t)i);
    bool slides = s->window && (double)i >= first && (i + 1) % period != 0;
    if (types && (by_pattern || by_depth)) slides = s->window && is_text(type, "sliding_attention");
    if (types && !is_text(type, slides ? "sliding_attention" : "full_attention"))
      tn_config_refuse(config, "layer_types", "which does not fit the architecture and its sliding_window");
    s->reaches[i] = slides ? TN_WINDOWED : TN_FULL;
  }
}

static tin_status read_all(tn_llm_settings *s, tn_config config, const json_t *own_defaults) {
  enum { MAX_LAYERS = 1 << 12 };
  bool is_gpt2 = tn_has_trait(s, TN_LEARNED_POSITIONS), is_gemma = tn_has_trait(s, TN_OUTER_NORMS);
  check_unsupported(config, s);
  s->layers = tn_config_count(config, "num_hidden_layers", TN_REQUIRED);
  s->heads = tn_config_count(config, "num_attention_heads", TN_REQUIRED);
  s->kv_heads = tn_config_count(config, "num_key_value_heads", s->heads);
  s->head_width = tn_config_count(config, "head_dim", tn_config_count(config, "hidden_size", TN_REQUIRED) / s->heads);
  s->context = tn_config_count(config, "max_position_embeddings", TN_REQUIRED);
  s->epsilon = tn_config_number(config, is_gpt2 ? "layer_norm_epsilon" : "rms_norm_eps", TN_REQUIRED);
  s->may_tie = json_is_true(tn_config_get(config, "tie_word_embeddings"));
  if (s->layers > MAX_LAYERS) tn_config_refuse(config, "num_hidden_layers", "which is too many");
  if (s->heads % s->kv_heads) tn_config_refuse(config, "num_key_value_heads", "which does not divide the heads");
  if (s->head_width < 1 || s->head_width > TN_MAX_HEAD_WIDTH)
    tn_config_refuse(config, "head_dim", "and a head must have 1 to 1024 features");

  s->attention_scale = 1 / sqrt((double)s->head_width);
  if (is_gpt2 && json_is_false(tn_config_get(config, "scale_attn_weights"))) s->attention_scale = 1;
  if (is_gemma) {
    s->attention_scale = 1 / sqrt(tn_config_number(config, "query_pre_attn_scalar", TN_REQUIRED));
    s->attention_cap = tn_config_number(config, "attn_logit_softcapping", 0);
    s->score_cap = tn_config_number(config, "final_logit_softcapping", 0);
  }
  if (tn_has_trait(s, TN_EXPERTS)) {
    s->experts = tn_config_count(config, "num_experts", TN_REQUIRED);
    s->chosen_experts = tn_config_count(config, "num_experts_per_tok", TN_REQUIRED);
    s->normalizes_shares = json_is_true(tn_config_get(config, "norm_topk_prob"));
    if (s->chosen_experts > s->experts) tn_config_refuse(config, "num_experts_per_tok", "which is more than there are");
  }
  TN_TRY(*config.status);

  if (!(s->reaches = TN_NEW(tn_reach, s->layers))) return TIN_ERR_MEMORY;
  read_reaches(s, config, own_defaults);
  for (tn_reach reach = 0; reach < TN_N_REACHES && !is_gpt2; reach++)
    TN_TRY(tn_read_rotary(&s->rotaries[reach], s, config, reach));
  s->context = TN_MAX(s->context, s->rotaries[TN_FULL].context);
  return *config.status;
}

/* Some settings have a second name in some architectures. */
static int use_first_names(const tn_llm_settings *s, json_t *values) {
  static const struct {
    const char *first, *second;
    unsigned trait;
  } names[] = {
      {"num_hidden_layers", "n_layer", TN_LEARNED_POSITIONS},
      {"num_attention_heads", "n_head", TN_LEARNED_POSITIONS},
      {"hidden_size", "n_embd", TN_LEARNED_POSITIONS},
      {"max_position_embeddings", "n_positions", TN_LEARNED_POSITIONS},
      {"num_experts", "num_local_experts", TN_EXPERTS},
  };
  int failed = 0;
  for (int i = 0; i < TN_COUNT(names); i++) {
    json_t *value = json_object_get(values, names[i].second);
    if (value && tn_has_trait(s, names[i].trait)) failed |= json_object_set(values, names[i].first, value);
  }
  return failed;
}

static int use_fixed_values(const tn_llm_settings *s, json_t *values) {
  if (!s->architecture->fixed || s->from_gguf) return 0;
  json_t *fixed = json_loads(s->architecture->fixed, 0, NULL);
  int failed = json_object_update(values, fixed);
  json_decref(fixed);
  return failed;
}

tin_status tn_read_settings(tn_llm_settings *settings, const json_t *config) {
  const char *type = json_string_value(json_object_get(config, "model_type"));
  if (!type) return tin_fail(TIN_ERR_FORMAT, "the settings have no model_type");
  bool has_vision = strcmp(type, "gemma3") == 0; /* which text does not pass through */
  if (!(settings->architecture = tn_architecture_named(has_vision ? "gemma3_text" : type, false)))
    return tin_error_kind();

  json_t *values = json_loads(llama_defaults, 0, NULL), *own = json_loads(settings->architecture->defaults, 0, NULL);
  json_t *text = has_vision ? json_object_get(config, "text_config") : NULL;
  tin_status status = TIN_OK;
  if (json_object_update(values, own) || json_object_update(values, (json_t *)config) ||
      (json_is_object(text) && json_object_update(values, text)) || use_first_names(settings, values) ||
      use_fixed_values(settings, values))
    status = tin_fail(TIN_ERR_MEMORY, "out of memory for JSON");
  check_class((tn_config){config, &status}, settings->architecture);
  if (status == TIN_OK) status = read_all(settings, (tn_config){values, &status}, own);
  if (status == TIN_OK) status = tn_add_turn_ends(settings, config);
  if (status == TIN_OK) status = tn_add_turn_ends(settings, text);
  json_decref(values);
  json_decref(own);
  return status;
}

tin_status tn_add_turn_ends(tn_llm_settings *settings, const json_t *config) {
  const json_t *tokens = json_object_get(config, "eos_token_id");
  for (size_t i = 0; i < TN_MAX(json_array_size(tokens), 1); i++) {
    int token = tn_json_index(json_is_array(tokens) ? json_array_get(tokens, i) : tokens);
    if (token >= 0 && !TN_PUSH(&settings->turn_ends, token)) return TIN_ERR_MEMORY;
  }
  return TIN_OK;
}

void tn_free_settings(tn_llm_settings *settings) {
  tn_free(settings->reaches);
  tn_free(settings->turn_ends.at);
}
