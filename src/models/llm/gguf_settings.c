/* Puts a GGUF file's settings in the words of a config.json. Any key of the architecture that has none is refused. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "models/llm/settings.h"

typedef enum destination { IMPLIED, TOP, ROPE, ASIDE } destination;

static const struct row {
  const char *gguf_key;
  destination to; /* the tensors' shapes imply some; others are set aside, to be worked in at the end */
  const char *key;
  unsigned trait; /* that the architecture must have */
} rows[] = {
    {"vocab_size", IMPLIED},
    {"tensor_data_layout", IMPLIED},
    {"feed_forward_length", IMPLIED},
    {"expert_feed_forward_length", IMPLIED},
    {"expert_shared_feed_forward_length", IMPLIED},
    {"attention.value_length", IMPLIED},
    {"rope.scaling.finetuned", IMPLIED},
    {"block_count", TOP, "num_hidden_layers"},
    {"context_length", TOP, "max_position_embeddings"},
    {"embedding_length", TOP, "hidden_size"},
    {"attention.head_count", TOP, "num_attention_heads"},
    {"attention.head_count_kv", TOP, "num_key_value_heads"},
    {"attention.key_length", TOP, "head_dim"},
    {"attention.layer_norm_epsilon", TOP, "layer_norm_epsilon"},
    {"attention.layer_norm_rms_epsilon", TOP, "rms_norm_eps"},
    {"attention.causal", TOP, "is_causal"},
    {"attention.sliding_window", TOP, "sliding_window", TN_WINDOWS},
    {"attention.sliding_window_pattern", TOP, "sliding_window_pattern", TN_OUTER_NORMS},
    {"attn_logit_softcapping", TOP, "attn_logit_softcapping", TN_OUTER_NORMS},
    {"final_logit_softcapping", TOP, "final_logit_softcapping", TN_OUTER_NORMS},
    {"expert_count", TOP, "num_experts", TN_EXPERTS},
    {"expert_used_count", TOP, "num_experts_per_tok", TN_EXPERTS},
    {"expert_weights_norm", TOP, "norm_topk_prob", TN_EXPERTS},
    {"rope.freq_base", TOP, "rope_theta"},
    {"rope.freq_base_swa", TOP, "rope_local_base_freq", TN_LOCAL_ROTARY},
    {"rope.scaling.original_context_length", TOP, "original_max_position_embeddings"},
    {"rope.scaling.type", ROPE, "rope_type"},
    {"rope.scaling.factor", ROPE, "factor"},
    {"rope.scale_linear", ROPE, "factor"},
    {"rope.scaling.yarn_attn_factor", ROPE, "attention_factor"},
    {"rope.scaling.yarn_beta_fast", ROPE, "beta_fast"},
    {"rope.scaling.yarn_beta_slow", ROPE, "beta_slow"},
    {"rope.scaling.attn_factor", ASIDE, "rope.scaling.attn_factor"},
    {"rope.dimension_count", ASIDE, "rope.dimension_count"},
    {"attention.scale", ASIDE, "attention.scale"},
};

typedef struct translation {
  tin_archive *archive;
  json_t *top, *rope;
  tin_status status;
} translation;

static void set(translation *t, json_t *object, const char *key, json_t *value) {
  if (json_object_set_new(object, key, value) != 0 && t->status == TIN_OK)
    t->status = tin_fail(TIN_ERR_MEMORY, "out of memory for JSON");
}

/* An array has a value for each layer, and they must agree. Sets `*is_off` for 0 and false. */
static json_t *value_of(translation *t, const char *key, bool *is_off) {
  tin_metadata_type type = tin_archive_value_type(t->archive, key);
  if (type == TIN_METADATA_STRING) return json_string(tin_archive_string(t->archive, key, 0, NULL));
  double first = 0;
  for (int64_t i = 0; i < tin_archive_value_count(t->archive, key) && t->status == TIN_OK; i++) {
    double number = 0;
    int64_t truth = 0;
    t->status = type == TIN_METADATA_BOOL ? tin_archive_int(t->archive, key, i, &truth)
                                          : tin_archive_float(t->archive, key, i, &number);
    number += (double)truth;
    if (t->status == TIN_OK && (!isfinite(number) || (i > 0 && number != first)))
      t->status = tin_fail(TIN_ERR_FORMAT, "the setting %s must be one finite number for all layers", key);
    first = number;
  }
  *is_off = first == 0;
  return type == TIN_METADATA_BOOL ? json_boolean(first != 0) : *is_off ? json_null() : json_real(first);
}

static void translate(translation *t, const char *key, const char *ending, unsigned traits) {
  const struct row *row = rows;
  while (row < rows + TN_COUNT(rows) && strcmp(row->gguf_key, ending) != 0) row++;
  bool is_known = row < rows + TN_COUNT(rows) && (row->trait & ~traits) == 0, is_off = false;
  if (is_known && row->to == IMPLIED) return;
  json_t *value = value_of(t, key, &is_off);
  if (is_known) {
    set(t, row->to == ROPE ? t->rope : t->top, row->key, value);
    return;
  }
  if (!is_off && t->status == TIN_OK) t->status = tin_fail(TIN_ERR_FORMAT, "the setting %s is not supported", key);
  json_decref(value);
}

/* The vector `name` as a JSON array, or NULL if there is none. */
static json_t *factors_in(translation *t, const char *name) {
  if (!tin_archive_type(t->archive, name) || t->status != TIN_OK) return NULL;
  float values[TN_MAX_HEAD_WIDTH / 2];
  tin_tensor *factors = tin_cast(tin_archive_get(t->archive, name), TIN_FLOAT32);
  int64_t count = factors ? TN_MIN(tin_numel(factors), TN_COUNT(values)) : 0;
  t->status = tin_read(factors, values, (size_t)count * sizeof *values);
  json_t *array = json_array();
  for (int64_t i = 0; i < count && t->status == TIN_OK; i++) json_array_append_new(array, json_real(values[i]));
  return array;
}

/* GGUF stores Llama 3's scaling and LongRoPE as tensors, with a factor for each pair. */
static void translate_scaling(translation *t) {
  const char *type = json_string_value(json_object_get(t->rope, "rope_type"));
  bool is_off = type && strcmp(type, "none") == 0;
  double factor = json_number_value(json_object_get(t->rope, "factor"));
  if (is_off || ((factor == 0 || factor == 1) && (!type || strcmp(type, "linear") == 0)))
    json_object_clear(t->rope);
  else if (!type)
    set(t, t->rope, "rope_type", json_string("linear"));

  bool is_single = tin_archive_type(t->archive, "rope_freqs.weight");
  if (!is_single && !tin_archive_type(t->archive, "rope_factors_long.weight")) return;
  type = json_string_value(json_object_get(t->rope, "rope_type"));
  if (type && strcmp(type, "longrope") != 0 && t->status == TIN_OK)
    t->status = tin_fail(TIN_ERR_FORMAT, "the setting rope.scaling.type is %s, beside a tensor of factors", type);
  json_t *for_short = factors_in(t, is_single ? "rope_freqs.weight" : "rope_factors_short.weight");
  set(t, t->rope, "short_factor", for_short ? for_short : json_null());
  set(t, t->rope, "long_factor", factors_in(t, is_single ? "rope_freqs.weight" : "rope_factors_long.weight"));
  set(t, t->rope, "rope_type", json_string("longrope"));
  set(t, t->rope, "attention_factor", json_real(1));
}

/* What follows from the sizes. */
static void translate_widths(translation *t) {
  tn_config top = {t->top, &t->status};
  int64_t share =
      tn_config_count(top, "hidden_size", TN_REQUIRED) / tn_config_count(top, "num_attention_heads", TN_REQUIRED);
  int64_t width = tn_config_count(top, "head_dim", share),
          layers = tn_config_count(top, "num_hidden_layers", TN_REQUIRED);
  set(t, t->top, "head_dim", json_integer(width));
  if (t->status != TIN_OK || width == 0) return;
  double rotated = (double)tn_config_count(top, "rope.dimension_count", width);
  set(t, t->top, "partial_rotary_factor", json_real(rotated / (double)width));
  /* GGUF leaves this out. Gemma's models of 27B, which have 46 and 62 layers, do not scale by their heads' width. */
  set(t, t->top, "query_pre_attn_scalar", json_integer(layers == 46 || layers == 62 ? share : width));
}

static tin_status add_turn_ends(tn_llm_settings *settings, const tin_archive *archive) {
  static const char *const keys[] = {"tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id",
                                     "tokenizer.ggml.eom_token_id"};
  static const char *const spellings[] = {"<|endoftext|>", "<|end_of_text|>", "<|eot_id|>",    "<|eom_id|>",
                                          "<|im_end|>",    "<|end|>",         "<end_of_turn>", "<EOT>"};
  for (int i = 0; i < TN_COUNT(keys); i++) {
    int64_t token;
    if (tin_archive_value_type(archive, keys[i]) != TIN_METADATA_INT) continue;
    TN_TRY(tin_archive_int(archive, keys[i], 0, &token));
    if (!TN_PUSH(&settings->turn_ends, token)) return TIN_ERR_MEMORY;
  }
  const char *key = "tokenizer.ggml.tokens";
  int64_t count =
      tin_archive_value_type(archive, key) == TIN_METADATA_STRING ? tin_archive_value_count(archive, key) : 0;
  for (int64_t token = 0; token < count; token++) {
    const char *text = tin_archive_string(archive, key, token, NULL);
    for (int i = 0; text[0] == '<' && i < TN_COUNT(spellings); i++)
      if (strcmp(text, spellings[i]) == 0 && !TN_PUSH(&settings->turn_ends, token)) return TIN_ERR_MEMORY;
  }
  return TIN_OK;
}

tin_status tn_read_gguf_settings(tn_llm_settings *settings, tin_archive *archive) {
  const char *name = tin_archive_text(archive, "general.architecture");
  const tn_architecture *architecture = tn_architecture_named(name, true);
  if (!architecture) return tin_error_kind();
  if (strcmp(name, "llama") == 0 && tin_archive_type(archive, "blk.0.ffn_gate_inp.weight"))
    architecture = tn_architecture_named("mixtral", false);

  translation t = {archive,
                   json_pack("{sssbsbsbsnsnsnsi}", "model_type", architecture->model_type, "tie_word_embeddings", 1,
                             "norm_topk_prob", 1, "use_sliding_window", 1, "num_key_value_heads",
                             "max_position_embeddings", "original_max_position_embeddings", "max_window_layers", 0),
                   json_object()};
  if (!(architecture->traits & TN_OUTER_NORMS)) set(&t, t.top, "sliding_window", json_null());
  size_t stem = strlen(name);
  for (const char *key = NULL; t.status == TIN_OK && (key = tin_archive_next_key(archive, key));)
    if (strncmp(key, name, stem) == 0 && key[stem] == '.') translate(&t, key, key + stem + 1, architecture->traits);
  translate_scaling(&t);
  translate_widths(&t);
  set(&t, t.top, "rope_scaling", t.rope);

  settings->from_gguf = true;
  if (t.status == TIN_OK) t.status = tn_read_settings(settings, t.top);
  tn_config top = {t.top, &t.status};
  settings->pairs_side_by_side = strcmp(name, "llama") == 0;
  settings->attention_scale = tn_config_number(top, "attention.scale", settings->attention_scale);
  for (tn_reach reach = 0; reach < TN_N_REACHES; reach++)
    settings->rotaries[reach].magnitude *= tn_config_number(top, "rope.scaling.attn_factor", 1);
  json_decref(t.top);
  return t.status == TIN_OK ? add_turn_ends(settings, archive) : t.status;
}
