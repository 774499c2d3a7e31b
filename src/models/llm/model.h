/* A language model: its weights, the one function that runs them, and the cache that its sessions draw on. */
#ifndef TN_LLM_MODEL_H
#define TN_LLM_MODEL_H

#include <pthread.h>

#include "models/llm/cache.h"
#include "models/llm/settings.h"
#include "tinsmith/models/llm.h"
#include "tinsmith/objects.h"

/* A matrix (outputs, inputs), a stack of them, or a norm's vector, as its file stores it. Values are widened or
 * unpacked only inside the kernels that read them. `stored` is NULL if the model has no such weight. */
typedef struct tn_weight {
  tin_tensor *stored, *bias;
  char quantization[8]; /* the type of the blocks in `stored`, or "" */
  int64_t first, count; /* the outputs that are this weight's, where `stored` has others beside them; or 0 and 0 */
} tn_weight;

typedef struct tn_layer {
  tn_weight attention_norm, query, key, value, query_norm, key_norm, output, after_attention_norm;
  tn_weight feed_norm, router, gate, up, down,
      after_feed_norm; /* with a router, a stack has a matrix for each expert */
} tn_layer;

struct tin_llm {
  tin_object object;
  tn_llm_settings settings;
  char *device;
  bool on_gpu;
  bool rounds_to_int8; /* the activations that meet quantized weights */
  tin_dtype dtype;     /* of the operands of products. The residual stream and the scores are float32 */

  int64_t vocabulary_size, width;
  tn_weight embeddings, position_embeddings, final_norm, scorer;
  tn_layer *layers;
  tin_tensor *frequencies[TN_N_REACHES]; /* (2, pairs) */
  TN_LIST(tin_tensor *) kept;            /* the references to all of those */

  pthread_mutex_t turn; /* held during a feed or a rewind */
  tn_cache cache;
  tin_jit *step;
};

/* weights.c */

typedef struct tn_named_tensor {
  const char *name, *quantization;
  tin_tensor *stored;
} tn_named_tensor;
/* Gives each tensor its place in `model`, on its device. Fails if one is missing, left over or of the wrong shape. */
tin_status tn_place_weights(tin_llm *model, const tn_named_tensor *tensors, int n_tensors);
/* Retains `x` for as long as the model lives, and returns it. */
tin_tensor *tn_keep(tin_llm *model, tin_tensor *x);

/* products.c */

/* The values of a weight, or of the rows or the matrices of it at `picks`, if that is not NULL. */
tin_tensor *tn_values_of(const tn_weight *weight, tin_tensor *picks);
/* x @ weight.T + bias, in `dtype`. */
tin_tensor *tn_project(const tin_llm *model, tin_tensor *x, const tn_weight *weight, tin_tensor *picks,
                       tin_dtype dtype);
/* The second half of a layer, for x of shape (tokens, width). */
tin_tensor *tn_feed_forward(const tin_llm *model, const tn_layer *layer, tin_tensor *x);

/* transformer.c */

/* What one step reads: the next `length` tokens of each of several sessions. */
typedef struct tn_step {
  tin_tensor *tokens;         /* (sessions, length) */
  tin_tensor *starts;         /* (sessions, 1): the position of the first */
  tin_tensor *is_long;        /* (sessions, 1): which of the two sets of rotary frequencies it takes */
  tin_tensor *pages;          /* (sessions, any): its pages of the cache, in order */
  tin_dim keys[TN_N_REACHES]; /* the most tokens that any session attends to */
} tn_step;
/* Runs the layers from `first` to `end` - 1, which write the tokens' keys and values to the cache. `x` is what the
 * layers before gave, or NULL. The last layer gives the scores of each session's next token: (sessions, vocabulary). */
tin_tensor *tn_transform(const tin_llm *model, const tn_step *step, tin_tensor *x, int64_t first, int64_t end);

/* step.c */

/* A session's part in a step. */
typedef struct tn_reading {
  const int64_t *tokens; /* from the first of the session */
  const tn_page_list *pages;
  int64_t start;
  bool is_long;
} tn_reading;
enum { TN_MAX_SESSIONS = 64 };
/* The most tokens of a prompt that one step reads. */
int64_t tn_longest_step(const tin_llm *model);
tin_jit *tn_step_jit(void);
/* Runs tn_transform, by replay, for one token of each session or for several of one. */
tin_tensor *tn_run_step(tin_llm *model, const tn_reading *readings, int n_readings, int64_t length);

#endif
