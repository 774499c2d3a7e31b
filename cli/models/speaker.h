/* What `tinsmith chat` and `tinsmith generate` share: their options, a model, and printing its answers. */
#ifndef CLI_SPEAKER_H
#define CLI_SPEAKER_H

#include "tinsmith/models/llm.h"
#include "tinsmith/models/tokenizer.h"

#include <stdio.h>

#include "../verbs.h"

typedef struct speaker {
  const char *system, *file;
  tin_dtype dtype;
  int64_t max_tokens, context, top_k, seed;
  double temperature, top_p, min_p, repetition_penalty;
  text_list stops;

  tin_tokenizer *tokenizer;
  tin_llm *model;
  tin_llm_session *session;
  tin_llm_sampler *sampler;
} speaker;

/* Reads the shared options, and `extra` if that is not NULL. Returns the operands. */
char **parse_speaker_options(const verb *v, speaker *s, const verb_option *extra, int argc, char **argv);
/* Loads the weights. The tokenizer is the caller's to load, since a prompt's mistakes show sooner that way. */
tin_status load_speaker(speaker *s, const char *path);
/* Prints the answer to `prompt` as it comes, and writes it to `copy` too unless that is NULL. What the session has in
 * common with the prompt is not read again. */
tin_status speak(speaker *s, const int64_t *prompt, int count, FILE *copy);

/* The text of the file `path`, or of standard input for "-", after `start` and a blank line if that is not NULL. Free
 * it with free. NULL on failure. */
char *read_prompt(const char *start, const char *path);

#endif
