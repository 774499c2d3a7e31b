/* What a model's tensors do not tell. Settings are read from a config.json, into whose words GGUF's are first put. */
#ifndef TN_LLM_SETTINGS_H
#define TN_LLM_SETTINGS_H

#include <jansson.h>

#include "base/containers.h"
#include "tinsmith.h"

enum { TN_MAX_HEAD_WIDTH = 1024 };

/* How an architecture differs from Llama. */
enum {
  TN_LEARNED_POSITIONS = 1, /* GPT-2: also layer norms, no gate, and folders hold matrices as (inputs, outputs) */
  TN_HEAD_NORMS = 2,        /* each head of the queries and the keys is normalized */
  TN_OUTER_NORMS = 4,       /* Gemma: a norm after each half of a layer too, scaled embeddings, and GELU */
  TN_EXPERTS = 8,
  TN_WINDOWS = 16,
  TN_LOCAL_ROTARY = 32, /* layers with a window have rotary settings of their own */
  TN_PARTIAL_ROTARY = 64,
};

typedef struct tn_architecture {
  const char *model_type, *class_name, *gguf_name;
  unsigned traits;
  const char *defaults; /* as JSON: what transformers assumes where config.json is silent, if not as for Llama */
  const char *fixed;    /* likewise, whatever config.json says, which may have keys of another architecture; or NULL */
} tn_architecture;

/* A layer attends to all earlier tokens, or to a sliding window of them. */
typedef enum tn_reach { TN_FULL, TN_WINDOWED, TN_N_REACHES } tn_reach;

/* Rotary positions turn pair i of a head's features by position * frequency i, and scale it by `magnitude`. */
typedef struct tn_rotary {
  int n_pairs;
  float frequencies[2][TN_MAX_HEAD_WIDTH / 2]; /* for a sequence of up to `longest_short` tokens, and for a longer */
  int64_t longest_short;
  double magnitude;
  int64_t context; /* what scaling extends the context to, or 0 */
} tn_rotary;

typedef struct tn_llm_settings {
  const tn_architecture *architecture;
  int64_t layers, heads, kv_heads, head_width, context, window;
  int64_t experts, chosen_experts;
  bool normalizes_shares; /* those of the chosen experts add up to 1 */
  bool may_tie;           /* the embeddings score tokens too, if nothing else does */
  bool from_gguf;
  bool pairs_side_by_side; /* a rotation pairs feature 2i with 2i + 1, and not i with i + half */
  double epsilon, attention_scale;
  double attention_cap, score_cap; /* soft caps, or 0 */
  tn_reach *reaches;               /* of each layer */
  tn_rotary rotaries[TN_N_REACHES];
  TN_LIST(int64_t) turn_ends;
} tn_llm_settings;

static inline bool tn_has_trait(const tn_llm_settings *s, unsigned trait) { return s->architecture->traits & trait; }

/* Reads a JSON object. After the first failure every read gives its fallback, so `status` is checked once. */
typedef struct tn_config {
  const json_t *values;
  tin_status *status;
} tn_config;
#define TN_REQUIRED (-1)
/* The value under `key`; NULL if it is absent or null. */
const json_t *tn_config_get(tn_config config, const char *key);
/* A number that is not negative, and a whole number from 1 on. */
double tn_config_number(tn_config config, const char *key, double fallback);
int64_t tn_config_count(tn_config config, const char *key, int64_t fallback);
/* Fails with the key and its value. */
void tn_config_refuse(tn_config config, const char *key, const char *reason);

/* NULL, with a failure that lists the others, if there is none. */
const tn_architecture *tn_architecture_named(const char *name, bool in_gguf);
/* Fills in zeroed settings, which tn_free_settings frees, also after a failure. */
tin_status tn_read_settings(tn_llm_settings *settings, const json_t *config);
tin_status tn_read_gguf_settings(tn_llm_settings *settings, tin_archive *archive);
tin_status tn_read_rotary(tn_rotary *rotary, const tn_llm_settings *settings, tn_config config, tn_reach reach);
/* Adds the eos_token_id of a config.json or a generation_config.json. */
tin_status tn_add_turn_ends(tn_llm_settings *settings, const json_t *config);
void tn_free_settings(tn_llm_settings *settings);

#endif
