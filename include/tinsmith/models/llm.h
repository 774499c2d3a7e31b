/* Language models: loading one, feeding it tokens, and drawing the next token from its scores.
 *
 *   tin_llm *model = tin_llm_load("model.gguf", TIN_AUTO, NULL);
 *   tin_llm_session *session = tin_llm_session_new(model, 4096);
 *   tin_llm_sampler *sampler = tin_llm_sampler_new(0.8, 40, 0.95, 0.05, 1.0, 7);
 *   tin_tensor *scores = tin_llm_feed(session, prompt, n_prompt);
 *   while (tin_llm_sample(sampler, scores, session, &token) == TIN_OK && !tin_llm_ends_turn(model, token))
 *     scores = tin_llm_feed(session, &token, 1);
 *
 * Models, sessions and samplers belong to the current scope, like tensors. Any thread may use them: the feeds of one
 * model take turns, and a session or a sampler serves one call at a time. docs/language-models.md lists what loads. */
#ifndef TINSMITH_MODELS_LLM_H
#define TINSMITH_MODELS_LLM_H

#include "../tensor.h"

typedef struct tin_llm tin_llm;
/** One sequence of tokens, with the cache of its keys and values. It keeps its model alive. */
typedef struct tin_llm_session tin_llm_session;
/** A way to choose tokens, with a random stream of its own. */
typedef struct tin_llm_sampler tin_llm_sampler;

/* Models. */

/** Loads a GGUF file, from any of its parts, or a Hugging Face folder. On the CPU its weights stay mapped from the
 *  files. `dtype` is that of the activations and the cache. TIN_AUTO is float32 on the CPU and 16 bits on a GPU, and
 *  lets quantized weights meet int8 activations and a 16-bit cache. Fails with TIN_ERR_FORMAT, and its name, for any
 *  architecture, setting or tensor that would be ignored.
 *  @python _core.llm_load(path, dtype=None, device=None) waits */
TIN_API tin_llm *tin_llm_load(const char *path, tin_dtype dtype, const char *device);
/** A model from the text of a config.json and tensors with Hugging Face's names. `types` has an entry for each: ""
 *  for plain values, or the GGUF type of uint8 blocks, such as "Q4_K". It keeps copies of them.
 *  @python _core.llm_from_tensors(config, names, tensors, types, dtype=None, device=None) waits */
TIN_API tin_llm *tin_llm_from_tensors(const char *config, const char *const *names, int n_names,
                                      tin_tensor *const *tensors, int n_tensors, const char *const *types, int n_types,
                                      tin_dtype dtype, const char *device);
/** The most tokens that a session can hold.
 *  @python _core.llm_context(model) */
TIN_API int64_t tin_llm_context(const tin_llm *model);
/** How many tokens the model scores.
 *  @python _core.llm_vocabulary_size(model) */
TIN_API int64_t tin_llm_vocabulary_size(const tin_llm *model);
/** Whether `token` ends an answer: it is an eos_token_id of a folder's config.json or generation_config.json, or a
 *  GGUF file's token for the end of a text, a turn or a message, by its number or by a spelling such as <|im_end|>.
 *  @python _core.llm_ends_turn(model, token) */
TIN_API bool tin_llm_ends_turn(const tin_llm *model, int64_t token);

/* Sessions. A cache takes memory as it fills. Tokens that begin a sequence as they began an earlier one, such as a
 * system message or the past turns of a chat, are not read again, and the sessions share their memory. That holds
 * after the earlier session has ended too, until its memory is needed. */

/** An empty session for up to `context` tokens, or for tin_llm_context if that is TIN_NONE. Fails with TIN_ERR_VALUE
 *  for more than that.
 *  @python _core.llm_session_new(model, context=None) */
TIN_API tin_llm_session *tin_llm_session_new(tin_llm *model, int64_t context);
/** The most tokens that `session` can hold.
 *  @python _core.llm_session_context(session) */
TIN_API int64_t tin_llm_session_context(const tin_llm_session *session);
/** How many tokens it holds.
 *  @python _core.llm_session_length(session) */
TIN_API int64_t tin_llm_session_length(const tin_llm_session *session);
/** Those tokens, valid until the session changes. */
TIN_API const int64_t *tin_llm_session_tokens(const tin_llm_session *session);
/** How many tokens the model has read for `session`, which leaves out those that it shared.
 *  @python _core.llm_session_tokens_read(session) */
TIN_API int64_t tin_llm_session_tokens_read(const tin_llm_session *session);
/** Forgets all but the first `length` tokens. With 0, it gives up all its memory at once.
 *  @python _core.llm_rewind(session, length) waits */
TIN_API tin_status tin_llm_rewind(tin_llm_session *session, int64_t length);

/** Appends one or more tokens, and gives the scores of the next: a float32 vector of tin_llm_vocabulary_size. Fails
 *  with TIN_ERR_INDEX for a token outside the vocabulary, and with TIN_ERR_VALUE if the context cannot hold them. A
 *  feed that fails leaves the session as it was.
 *  @python _core.llm_feed(session, tokens) waits */
TIN_API tin_tensor *tin_llm_feed(tin_llm_session *session, const int64_t *tokens, int n_tokens);
/** Feeds different sessions of one model together, and gives a row of scores for each. Session i takes the next
 *  counts[i] of `tokens`, at least one. Those that take one token share a pass over the weights. Each call may have
 *  other sessions.
 *  @python _core.llm_feed_batch(sessions, tokens, counts) waits */
TIN_API tin_tensor *tin_llm_feed_batch(tin_llm_session *const *sessions, int n_sessions, const int64_t *tokens,
                                       int n_tokens, const int64_t *counts, int n_counts);

/* Sampling. */

/** A sampler that takes these steps in order, as transformers does. The scores of tokens that the session holds are
 *  divided by `repetition_penalty`, or multiplied if negative. A `temperature` of 0 then takes the highest; any other
 *  divides the scores. It keeps the `top_k` likeliest tokens (0 for all), then the likeliest that together reach
 *  `top_p`, then those at least `min_p` times as likely as the first, and draws one. The same `seed` gives the same
 *  draws; TIN_NONE takes one from the system, and another in a forked child. Fails with TIN_ERR_VALUE for a setting out
 * of its range.
 *  @python _core.llm_sampler_new(temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, repetition_penalty=1.0, seed=None) */
TIN_API tin_llm_sampler *tin_llm_sampler_new(double temperature, int64_t top_k, double top_p, double min_p,
                                             double repetition_penalty, int64_t seed);
/** Chooses a token by the vector `scores`. `session` has the tokens to penalize, and may be NULL. Fails with
 *  TIN_ERR_VALUE if a score is NaN, or none is above minus infinity.
 *  @python _core.llm_sample(sampler, scores, session=None) waits */
TIN_API tin_status tin_llm_sample(tin_llm_sampler *sampler, tin_tensor *scores, const tin_llm_session *session,
                                  int64_t *token);

#endif
