/* Loading a tokenizer, and what its readers share. */
#include "models/text/tokenizer.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

enum { MOST_TOKENS = 1 << 22, LONGEST_CONTROL_START = 128 };

/* Many files name only one of the tokens with which their model ends a turn. */
static const char *const turn_ends[] = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>",   "<|eot_id|>",
                                        "<|eom_id|>",    "<|end|>",         "<end_of_turn>"};

tn_token *tn_tokenizer_token(const tin_tokenizer *t, int64_t number) {
  return number >= 0 && number < t->tokens.count && t->tokens.at[number].spelling.at ? &t->tokens.at[number] : NULL;
}

int tn_tokenizer_find(const tin_tokenizer *t, tn_str spelling) {
  int added = tn_lexicon_get(&t->added, spelling);
  return added >= 0 ? added : tn_lexicon_get(&t->vocabulary, spelling);
}

static tin_status store_token(tin_tokenizer *t, int64_t number, tn_token token, tn_lexicon *lexicon) {
  if (number < 0 || number >= MOST_TOKENS)
    return tin_fail(TIN_ERR_FORMAT, "the token %.*s has no number below %d", TN_SHOWN(token.spelling), MOST_TOKENS);
  while (t->tokens.count <= number)
    if (!TN_PUSH(&t->tokens, (tn_token){0})) return TIN_ERR_MEMORY;
  if (!(token.spelling = tn_str_copy(&t->arena, token.spelling)).at) return TIN_ERR_MEMORY;
  t->tokens.at[number] = token;
  return tn_lexicon_set(lexicon, token.spelling, (int)number) ? TIN_OK : TIN_ERR_MEMORY;
}

tin_status tn_tokenizer_set_token(tin_tokenizer *t, int64_t number, tn_str spelling, double score) {
  return store_token(t, number, (tn_token){spelling, score}, &t->vocabulary);
}

tin_status tn_tokenizer_add_token(tin_tokenizer *t, int64_t number, tn_token token) {
  const tn_token *earlier = tn_tokenizer_token(t, number);
  if (earlier && !earlier->is_added && !tn_str_equal(earlier->spelling, token.spelling))
    return tin_fail(TIN_ERR_FORMAT, "the added token %.*s has the number of %.*s", TN_SHOWN(token.spelling),
                    TN_SHOWN(earlier->spelling));
  if (tn_utf8_valid(token.spelling) < token.spelling.length)
    return tin_fail(TIN_ERR_FORMAT, "the added token %lld is not UTF-8", (long long)number);
  token.score = earlier ? earlier->score : 0;
  token.is_added = true;
  return store_token(t, number, token, &t->added);
}

static tin_status list_normalized_token(tin_tokenizer *t, tn_text_scratch *scratch, int number, tn_text *spelling) {
  tn_token *token = &t->tokens.at[number];
  spelling->length = 0;
  TN_TRY(tn_text_steps_rewrite(&t->normalizer, scratch, token->spelling, 0, spelling));
  tn_str kept = tn_str_copy(&t->arena, tn_str_in(spelling));
  if (kept.at && !tn_str_equal(kept, token->spelling)) token->respelling = kept;
  return kept.at && tn_lexicon_set(&t->added_normalized, kept, number) ? TIN_OK : TIN_ERR_MEMORY;
}

static tin_status list_normalized_tokens(tin_tokenizer *t) {
  tn_text_scratch scratch = {0};
  tn_text spelling = {0};
  tin_status status = tn_matcher_open(&scratch.matcher);
  for (int i = 0; i < t->tokens.count && status == TIN_OK; i++)
    if (t->tokens.at[i].is_normalized) status = list_normalized_token(t, &scratch, i, &spelling);
  tn_text_free(&spelling);
  tn_text_scratch_close(&scratch);
  return status;
}

static bool is_enclosed(tn_str spelling, const char *left, const char *right) {
  return tn_str_starts(spelling, tn_str_of(left)) && tn_str_ends(spelling, tn_str_of(right));
}

/* DeepSeek's marks of a turn are not listed as special, nor are Gemma's and Mistral's in some files. */
static bool marks_turn(const tn_token *token) {
  tn_str spelling = token->spelling;
  return token->ends_turn || is_enclosed(spelling, "<|", "|>") || is_enclosed(spelling, "<｜", "｜>") ||
         is_enclosed(spelling, "<", "_of_turn>") || is_enclosed(spelling, "[", "INST]");
}

static tin_status list_control_tokens(tin_tokenizer *t) {
  for (int i = 0; i < t->tokens.count; i++) {
    tn_token *token = &t->tokens.at[i];
    token->is_control = token->is_added && (token->is_special || marks_turn(token));
    for (size_t end = 1; token->is_control && end <= TN_MIN(token->spelling.length, LONGEST_CONTROL_START); end++)
      if (!tn_lexicon_set(&t->control_starts, tn_str_part(token->spelling, 0, end), i)) return TIN_ERR_MEMORY;
  }
  return TIN_OK;
}

static tin_status finish(tin_tokenizer *t) {
  TN_TRY(tn_subwords_prepare(t));
  TN_TRY(list_normalized_tokens(t));
  for (int i = 0; i < TN_COUNT(turn_ends); i++) {
    tn_token *end = tn_tokenizer_token(t, tn_tokenizer_find(t, tn_str_of(turn_ends[i])));
    if (end) end->ends_turn = true;
  }
  TN_TRY(list_control_tokens(t));

  size_t length = json_dumpb(t->named, NULL, 0, 0);
  char *named = tn_arena_alloc(&t->arena, length + 1, 1);
  if (named) json_dumpb(t->named, named, length, 0);
  return (t->named_json = named) ? TIN_OK : TIN_ERR_MEMORY;
}

static tin_status read_any(tin_tokenizer *t, const char *path) {
  struct stat status;
  if (stat(path, &status) != 0) return tin_fail(TIN_ERR_IO, "%s", strerror(errno));
  if (S_ISDIR(status.st_mode)) return tn_tokenizer_read_folder(t, path);
  return tn_str_ends(tn_str_of(path), tn_str_of(".json")) ? tn_tokenizer_read_json(t, path)
                                                          : tn_tokenizer_read_gguf(t, path);
}

static void destroy(void *object) {
  tin_tokenizer *t = object;
  tn_lexicon *lexicons[] = {&t->vocabulary, &t->added, &t->added_normalized, &t->control_starts, &t->continuations};
  for (int i = 0; i < TN_COUNT(lexicons); i++) tn_lexicon_free(lexicons[i]);
  tn_text_steps_free(&t->normalizer);
  tn_text_steps_free(&t->pre_tokenizer);
  tn_text_steps_free(&t->decoder);
  tn_map_free(&t->merges);
  tn_free(t->tokens.at);
  json_decref(t->named);
  tn_arena_free(&t->arena);
}

tin_tokenizer *tin_tokenizer_load(const char *path) {
  if (!path) return tn_failure("tokenizer_load"), NULL;
  tin_scope scope = tin_scope_begin();
  tin_tokenizer *t = tin_object_new(sizeof *t, destroy);
  if (t) {
    t->unknown = -1;
    t->continuing = t->word_end = tn_str_of("");
    t->named = json_object();
    tin_status status = t->named ? read_any(t, path) : tin_fail(TIN_ERR_MEMORY, "out of memory");
    if (status == TIN_OK) status = finish(t);
    if (status == TIN_OK) return tin_scope_return(scope, t);

    char reason[1024];
    snprintf(reason, sizeof reason, "%s", tin_error_message());
    tin_fail(status, "the tokenizer of %s: %s", path, reason);
  }
  tin_scope_end(scope);
  return NULL;
}

int tin_tokenizer_size(const tin_tokenizer *t) { return t ? t->tokens.count : 0; }

int64_t tin_tokenizer_find(const tin_tokenizer *t, const char *spelling) {
  return t && spelling ? tn_tokenizer_find(t, tn_str_of(spelling)) : -1;
}

bool tin_tokenizer_ends_turn(const tin_tokenizer *t, int64_t token) {
  return t && tn_tokenizer_token(t, token) && t->tokens.at[token].ends_turn;
}

const char *tin_tokenizer_chat_template(const tin_tokenizer *t) { return t ? t->chat_template : NULL; }

const char *tin_tokenizer_named_tokens(const tin_tokenizer *t) { return t ? t->named_json : NULL; }

/* Results. */

typedef struct owned_block {
  tin_object object;
  void *block;
} owned_block;

static void free_block(void *owner) { tn_free(((owned_block *)owner)->block); }

void *tn_block_to_scope(void *block) {
  owned_block *owner = block ? tin_object_new(sizeof *owner, free_block) : NULL;
  if (owner) return owner->block = block;
  tn_free(block);
  return NULL;
}

const char *tn_text_to_scope(tn_text *text, size_t *length) {
  tn_text_add_bytes(text, "", 0); /* even an empty one needs its zero */
  if (text->failed) tn_text_free(text);
  tn_text taken = *text;
  *text = (tn_text){0};
  if (length) *length = taken.length;
  return tn_block_to_scope(taken.at);
}
