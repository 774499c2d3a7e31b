/* Answers go to standard output, and all else to standard error. */
#include "speaker.h"

#include "tinsmith.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static tin_dtype dtype_named(const verb *v, const char *name) {
  static const tin_dtype dtypes[] = {TIN_FLOAT32, TIN_FLOAT16, TIN_BFLOAT16};
  for (int i = 0; name && i < COUNT(dtypes); i++)
    if (strcmp(name, tin_dtype_name(dtypes[i])) == 0) return dtypes[i];
  if (name) usage_error(v, "--dtype takes float32, float16 or bfloat16, not \"%s\"", name);
  return TIN_AUTO;
}

char **parse_speaker_options(const verb *v, speaker *s, const verb_option *extra, int argc, char **argv) {
  const char *dtype = NULL;
  s->context = s->seed = TIN_NONE;
  s->top_p = s->repetition_penalty = 1;
  const verb_option options[] = {
      {"file", "PATH", "read a prompt from this file", .text = &s->file},
      {"system", "TEXT", "a system message", .text = &s->system},
      {"max-tokens", "N", "the longest answer", .integer = &s->max_tokens, .least = 1},
      {"stop", "TEXT", "end an answer before this text; may be repeated", .texts = &s->stops},
      {"temperature", "T", "0, the default, takes the likeliest token", .real = &s->temperature},
      {"top-k", "K", "draw among the K likeliest tokens", .integer = &s->top_k},
      {"top-p", "P", "draw among the likeliest that together reach this probability", .real = &s->top_p},
      {"min-p", "P", "draw among those at least P times as likely as the first", .real = &s->min_p},
      {"repetition-penalty", "R", "above 1, makes the tokens so far less likely", .real = &s->repetition_penalty},
      {"seed", "N", "the same draws each time", .integer = &s->seed},
      {"context", "N", "the most tokens to hold; by default the model's limit", .integer = &s->context, .least = 2},
      {"dtype", "TYPE", "of the activations and the cache: float32, float16 or bfloat16", .text = &dtype},
      extra ? *extra : (verb_option){0},
  };
  char **operands = parse_options(v, options, COUNT(options) - !extra, argc, argv);
  s->dtype = dtype_named(v, dtype);
  s->sampler = tin_llm_sampler_new(s->temperature, s->top_k, s->top_p, s->min_p, s->repetition_penalty, s->seed);
  if (!s->sampler) usage_error(v, "%s", tin_error_message());
  for (int i = 0; i < s->stops.count; i++)
    if (!*s->stops.at[i]) usage_error(v, "--stop needs some text");
  return operands;
}

tin_status load_speaker(speaker *s, const char *path) {
  s->model = tin_llm_load(path, s->dtype, NULL);
  s->session = s->model ? tin_llm_session_new(s->model, s->context) : NULL;
  if (!s->session) return tin_error_kind();
  s->context = tin_llm_session_context(s->session);
  return TIN_OK;
}

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static tin_status next_token(speaker *s, const int64_t *tokens, int count, int64_t *token) {
  tin_scope scope = tin_scope_begin();
  tin_status status = tin_llm_sample(s->sampler, tin_llm_feed(s->session, tokens, count), s->session, token);
  tin_scope_end(scope);
  return status;
}

/* At least the prompt's last token is fed, for its scores. */
static tin_status first_token(speaker *s, const int64_t *prompt, int count, int64_t *token) {
  const int64_t *held = tin_llm_session_tokens(s->session);
  int shared = 0;
  while (shared < count - 1 && shared < tin_llm_session_length(s->session) && held[shared] == prompt[shared]) shared++;
  tin_status status = tin_llm_rewind(s->session, shared);
  return status == TIN_OK ? next_token(s, prompt + shared, count - shared, token) : status;
}

static tin_status print(const char *text, const size_t *length, FILE *copy) {
  if (!text) return tin_error_kind();
  bool is_written = fwrite(text, 1, *length, stdout) == *length && fflush(stdout) == 0;
  for (size_t i = 0; copy && i < *length; i++) /* a message is a C string */
    if (text[i]) is_written &= fputc(text[i], copy) != EOF;
  return is_written ? TIN_OK : tin_fail(TIN_ERR_IO, "cannot write the answer: %s", strerror(errno));
}

tin_status speak(speaker *s, const int64_t *prompt, int count, FILE *copy) {
  if (count < 1 || count >= s->context)
    return tin_fail(TIN_ERR_VALUE, "the prompt has %d tokens, and must have 1 to %lld", count,
                    (long long)s->context - 1);
  tin_text_stream *stream = tin_text_stream_new(s->tokenizer, prompt, count, s->stops.at, s->stops.count);
  int64_t token, drawn = 1;
  size_t length;
  double start = seconds();
  tin_status status = stream ? first_token(s, prompt, count, &token) : tin_error_kind();
  double first = seconds();

  const char *cut = "";
  for (; status == TIN_OK && !tin_llm_ends_turn(s->model, token); drawn++) {
    status = print(tin_text_stream_add(stream, token, &length), &length, copy);
    if (status != TIN_OK || tin_text_stream_stopped(stream)) break;
    cut = count + drawn == s->context ? "; the context is full"
          : drawn == s->max_tokens    ? "; cut short by --max-tokens"
                                      : "";
    if (*cut) break;
    status = next_token(s, &token, 1, &token);
  }
  if (status == TIN_OK) status = print(tin_text_stream_flush(stream, &length), &length, copy);
  if (status == TIN_OK) status = print("\n", &(size_t){1}, NULL);
  if (status != TIN_OK) return status;

  fprintf(stderr, "prompt: %d tokens in %.2f s; answer: %lld tokens", count, first - start, (long long)drawn);
  if (drawn > 1) fprintf(stderr, ", %.1f tokens/s", (double)(drawn - 1) / (seconds() - first));
  fprintf(stderr, "%s\n", cut);
  return TIN_OK;
}

/* Without the byte order mark that some editors write. */
static tin_status copy_text(FILE *from, FILE *to, const char *name) {
  char block[1 << 14];
  bool is_first = true;
  for (size_t length; (length = fread(block, 1, sizeof block, from)); is_first = false) {
    if (memchr(block, '\0', length))
      return tin_fail(TIN_ERR_FORMAT, "%s has zero bytes: a prompt must be UTF-8 text", name);
    size_t skipped = is_first && length >= 3 && memcmp(block, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    fwrite(block + skipped, 1, length - skipped, to);
  }
  return ferror(from) || ferror(to) ? tin_fail(TIN_ERR_IO, "%s: %s", name, strerror(errno)) : TIN_OK;
}

char *read_prompt(const char *start, const char *path) {
  char *text = NULL;
  size_t length;
  bool is_input = strcmp(path, "-") == 0;
  FILE *file = is_input ? stdin : fopen(path, "rb"), *prompt = file ? open_memstream(&text, &length) : NULL;
  if (prompt && start) fprintf(prompt, "%s\n\n", start);
  tin_status status = prompt ? copy_text(file, prompt, is_input ? "standard input" : path)
                             : tin_fail(TIN_ERR_IO, "%s: %s", path, strerror(errno));
  if (file && !is_input) fclose(file);
  if (prompt) fclose(prompt);
  if (status != TIN_OK) {
    free(text);
    return NULL;
  }
  /* The newline that ends a file's last line is no part of the prompt. */
  if (length && text[length - 1] == '\n') text[length - (length > 1 && text[length - 2] == '\r' ? 2 : 1)] = '\0';
  return text;
}
