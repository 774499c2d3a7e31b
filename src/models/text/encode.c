/* From text to tokens. Added tokens are cut out twice: as they are spelled, and then, of what lies between those and
 * has been normalized, in their normalized spellings. */
#include "models/text/tokenizer.h"

#include <utf8proc.h>

typedef struct encoder {
  const tin_tokenizer *tokenizer;
  int flags;
  bool has_escapes;
  tn_speller speller;
  tn_text_scratch scratch;
  tn_text unescaped, normalized;
} encoder;

typedef enum stage { AS_SPELLED, NORMALIZED } stage;

/* Whether `token` counts at this stage. An escape does not survive the normalizer, and a normalizer may make a control
 * token of a user's text, so beside escapes those count only as they are spelled. */
static bool counts(const encoder *e, const tn_token *token, stage now) {
  if (token->is_control && e->flags & TIN_ENCODE_PLAIN) return false;
  bool must_be_spelled =
      token->is_control && e->flags & TIN_ENCODE_ESCAPED && (e->has_escapes || !token->respelling.length);
  return (token->is_normalized && !must_be_spelled) == (now == NORMALIZED);
}

static bool is_escape(tn_str text, size_t at) { return at < text.length && text.at[at] == TN_ESCAPE[0]; }

static tn_prefix longest_added_token(const encoder *e, tn_str text, stage now) {
  const tin_tokenizer *t = e->tokenizer;
  tn_prefix longest = {0};
  for (tn_prefix prefix = {0};
       tn_lexicon_next_prefix(now == NORMALIZED ? &t->added_normalized : &t->added, text, &prefix);)
    if (counts(e, &t->tokens.at[prefix.token], now) && !is_escape(text, prefix.length)) longest = prefix;
  return longest;
}

static bool is_in_word(tn_str text, size_t at) {
  int32_t code = tn_utf8_code(text, at);
  utf8proc_category_t category = utf8proc_category(code);
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) || category == UTF8PROC_CATEGORY_PC ||
         code == 0x200c || code == 0x200d;
}

static bool touches_word(tn_str text, size_t start, size_t end) {
  return (start > 0 && is_in_word(text, tn_utf8_previous(text, start))) || (end < text.length && is_in_word(text, end));
}

static bool is_space(tn_str text, size_t at) { return tn_is_white_space(tn_utf8_code(text, at)); }

static tin_status cut_added_tokens(encoder *e, tn_str text, int place, stage now);

/* Encodes text that has no added token of this stage. */
static tin_status encode_between(encoder *e, tn_str text, int place, stage now) {
  const tin_tokenizer *t = e->tokenizer;
  if (now == NORMALIZED)
    return tn_text_steps_run(&t->pre_tokenizer, &e->scratch, text, place, tn_spell_word, &e->speller);

  if (e->has_escapes) {
    e->unescaped.length = 0;
    for (size_t start = 0, end; start < text.length; start = end + 1) {
      end = tn_str_find(text, start, tn_str_of(TN_ESCAPE));
      tn_str_add(&e->unescaped, tn_str_part(text, start, end = TN_MIN(end, text.length)));
    }
    if (e->unescaped.failed) return TIN_ERR_MEMORY;
    text = tn_str_in(&e->unescaped);
  }
  e->normalized.length = 0;
  TN_TRY(tn_text_steps_rewrite(&t->normalizer, &e->scratch, text, place, &e->normalized));
  return cut_added_tokens(e, tn_str_in(&e->normalized), place, NORMALIZED);
}

static tin_status cut_added_tokens(encoder *e, tn_str text, int place, stage now) {
  size_t done = 0;
  for (size_t at = 0; at < text.length;) {
    tn_prefix found = longest_added_token(e, tn_str_from(text, at), now);
    size_t start = at, end = at + found.length;
    at = TN_MAX(end, at + 1);
    if (!found.length) continue;

    const tn_token *token = &e->tokenizer->tokens.at[found.token];
    if (token->is_single_word && touches_word(text, start, end)) continue;
    while (token->strips_left && start > done && is_space(text, tn_utf8_previous(text, start)))
      start = tn_utf8_previous(text, start);
    for (end = TN_MAX(end, done); token->strips_right && end < text.length && is_space(text, end);)
      end = tn_utf8_next(text, end);
    if (start > done) TN_TRY(encode_between(e, tn_str_part(text, done, start), done ? TN_PIECE_LATER : place, now));
    if (!TN_PUSH(&e->speller.tokens, found.token)) return TIN_ERR_MEMORY;
    done = end;
  }
  return encode_between(e, tn_str_from(text, done), done ? TN_PIECE_LATER : place, now);
}

static tin_status add_frame(encoder *e, const tn_token_list *tokens) {
  for (int i = 0; i < tokens->count && !(e->flags & TIN_ENCODE_BARE); i++)
    if (!TN_PUSH(&e->speller.tokens, tokens->at[i])) return TIN_ERR_MEMORY;
  return TIN_OK;
}

static tin_status not_utf8(size_t at) { return tin_fail(TIN_ERR_VALUE, "the text is not UTF-8, at byte %zu", at); }

static tin_status encode(encoder *e, tn_str text) {
  for (size_t at = 0; (at += tn_utf8_valid(tn_str_from(text, at))) < text.length; at++) {
    if (!(e->flags & TIN_ENCODE_ESCAPED) || !is_escape(text, at)) return not_utf8(at);
    e->has_escapes = true;
  }
  TN_TRY(tn_matcher_open(&e->scratch.matcher));
  TN_TRY(add_frame(e, &e->tokenizer->before));
  TN_TRY(cut_added_tokens(e, text, TN_PIECE_FIRST, AS_SPELLED));
  return add_frame(e, &e->tokenizer->after);
}

const int64_t *tin_tokenizer_encode(const tin_tokenizer *t, const char *text, size_t length, int flags, int *count) {
  if (count) *count = 0;
  if (!t || !text || !count) return tn_failure("tokenizer_encode"), NULL;
  if (t->splits_special && !(flags & (TIN_ENCODE_ESCAPED | TIN_ENCODE_SPECIAL))) flags |= TIN_ENCODE_PLAIN;
  encoder e = {t, flags, .speller = {t, .avoids_control = flags & (TIN_ENCODE_PLAIN | TIN_ENCODE_ESCAPED)}};
  const int64_t *tokens = NULL;
  if (encode(&e, (tn_str){text, length}) == TIN_OK) {
    tokens = tn_block_to_scope(e.speller.tokens.at ? e.speller.tokens.at : TN_NEW(int64_t, 0));
    if (tokens) *count = e.speller.tokens.count;
    e.speller.tokens.at = NULL;
  }
  tn_speller_free(&e.speller);
  tn_text_scratch_close(&e.scratch);
  tn_text_free(&e.unescaped);
  tn_text_free(&e.normalized);
  return tokens;
}

/* Escaping. */

static bool starts_with_control(const tin_tokenizer *t, const tn_lexicon *lexicon, tn_str text) {
  for (tn_prefix prefix = {0}; tn_lexicon_next_prefix(lexicon, text, &prefix);)
    if (t->tokens.at[prefix.token].is_control) return true;
  return false;
}

/* Whether the normalizer would make a control token of `text`, as by putting it in lower case. */
static tin_status normalizes_to_control(const tin_tokenizer *t, tn_str text, bool *does) {
  if (!t->normalizer.count || !t->added_normalized.count) return TIN_OK;
  tn_text_scratch scratch = {0};
  tn_text normalized = {0};
  tin_status status = tn_matcher_open(&scratch.matcher);
  if (status == TIN_OK) status = tn_text_steps_rewrite(&t->normalizer, &scratch, text, 0, &normalized);
  for (size_t at = 0; at < normalized.length && !*does; at++)
    *does = starts_with_control(t, &t->added_normalized, tn_str_from(tn_str_in(&normalized), at));
  tn_text_free(&normalized);
  tn_text_scratch_close(&scratch);
  return status;
}

const char *tin_tokenizer_escape(const tin_tokenizer *t, const char *bytes, size_t length, size_t *escaped_length) {
  if (!t || !bytes) return tn_failure("tokenizer_escape"), NULL;
  tn_str text = {bytes, length}, trimmed = text; /* templates often trim a message */
  if (tn_utf8_valid(text) < length) return not_utf8(tn_utf8_valid(text)), NULL;
  while (trimmed.length && is_space(text, tn_utf8_previous(text, trimmed.length)))
    trimmed.length = tn_utf8_previous(text, trimmed.length);
  bool needs_escape = false; /* anywhere, since one is enough for has_escapes */
  if (normalizes_to_control(t, text, &needs_escape) != TIN_OK) return NULL;

  tn_text escaped = {0};
  size_t done = 0;
  for (size_t at = 0, next; at < length; at = next) {
    next = tn_utf8_next(text, at);
    /* What follows the message may complete a token that its end starts. */
    bool is_open = at < trimmed.length && tn_lexicon_get(&t->control_starts, tn_str_from(trimmed, at)) >= 0;
    bool is_whole = starts_with_control(t, &t->added, tn_str_from(text, at));
    if (!is_open && !is_whole && !(needs_escape && !is_space(text, at))) continue;
    tn_str_add(&escaped, tn_str_part(text, done, next));
    tn_str_add(&escaped, tn_str_of(TN_ESCAPE));
    done = next;
    needs_escape = false;
  }
  tn_str_add(&escaped, tn_str_from(text, done));
  return tn_text_to_scope(&escaped, escaped_length);
}
