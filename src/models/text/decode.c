/* From tokens to text. The decoder's steps turn each token into bytes by itself, so decoding takes linear time, and a
 * stream need only hold back the bytes of an unfinished character. */
#include "models/text/tokenizer.h"

/* NULL for a token that has no text. */
static const tn_token *token_with_text(const tin_tokenizer *t, int64_t number, bool skip_special) {
  const tn_token *token = tn_tokenizer_token(t, number);
  return token && !(skip_special && token->is_special) ? token : NULL;
}

/* A GGUF file may spell a token in bytes that are not UTF-8, which no pattern may be given. */
static tin_status add_bytes(const tin_tokenizer *t, tn_text_scratch *scratch, const tn_token *token, int place,
                            tn_text *bytes) {
  tn_str spelling = token->respelling.length ? token->respelling : token->spelling;
  if (tn_utf8_valid(spelling) == spelling.length)
    return tn_text_steps_rewrite(&t->decoder, scratch, spelling, place, bytes);
  tn_str_add(bytes, spelling);
  return TIN_OK;
}

static bool is_fallback(const tin_tokenizer *t, const tn_token *token) {
  for (int i = 0; i < t->decoder.count; i++)
    if (t->decoder.at[i].kind == TN_TEXT_BYTE_FALLBACK) return tn_fallback_byte(token->spelling) >= 0;
  return false;
}

/* As in the `tokenizers` package, a run of tokens like <0xC3> that is not all UTF-8 has a U+FFFD for each. */
static void end_fallback_run(tn_text *bytes, size_t start, int n_tokens) {
  tn_str run = tn_str_from(tn_str_in(bytes), start);
  if (!n_tokens || tn_utf8_valid(run) == run.length) return;
  bytes->length = start;
  for (int i = 0; i < n_tokens; i++) tn_utf8_add(bytes, 0xfffd);
}

static tin_status decode(const tin_tokenizer *t, tn_text_scratch *scratch, const int64_t *tokens, int count,
                         bool skip_special, tn_text *bytes) {
  TN_TRY(tn_matcher_open(&scratch->matcher));
  while (count > 0 && !token_with_text(t, tokens[count - 1], skip_special)) count--;
  size_t run_start = 0;
  int place = TN_PIECE_FIRST, run_length = 0;
  for (int i = 0; i < count; i++) {
    const tn_token *token = token_with_text(t, tokens[i], skip_special);
    if (!token) continue;
    bool is_byte = is_fallback(t, token);
    if (!is_byte) end_fallback_run(bytes, run_start, run_length);
    TN_TRY(add_bytes(t, scratch, token, place | (i == count - 1 ? TN_PIECE_LAST : 0), bytes));
    place = TN_PIECE_LATER;
    run_length = is_byte ? run_length + 1 : 0;
    if (!is_byte) run_start = bytes->length;
  }
  end_fallback_run(bytes, run_start, run_length);
  return bytes->failed ? TIN_ERR_MEMORY : TIN_OK;
}

const char *tin_tokenizer_decode(const tin_tokenizer *t, const int64_t *tokens, int count, bool skip_special,
                                 size_t *length) {
  if (!t || (!tokens && count)) return tn_failure("tokenizer_decode"), NULL;
  for (int i = 0; i < count; i++)
    if (tokens[i] < 0)
      return tn_fail(TIN_ERR_INDEX, "tokenizer_decode: the token %lld is negative", (long long)tokens[i]);

  tn_text_scratch scratch = {0};
  tn_text bytes = {0}, text = {0};
  tin_status status = decode(t, &scratch, tokens, count, skip_special, &bytes);
  if (status == TIN_OK) tn_utf8_add_repaired(&text, tn_str_in(&bytes), true);
  tn_text_free(&bytes);
  tn_text_scratch_close(&scratch);
  return status == TIN_OK ? tn_text_to_scope(&text, length) : NULL;
}

/* Streams. What a token adds goes from `bytes` to `waiting` as it makes whole characters, and from there to `ready` as
 * it turns out to start no stop string. */

struct tin_text_stream {
  tin_object object;
  tin_tokenizer *tokenizer;
  tn_arena arena;
  TN_LIST(tn_str) stops;
  tn_text_scratch scratch;
  tn_text bytes, waiting, ready;
  int place;
  bool is_stopped;
};

static void destroy_stream(void *object) {
  tin_text_stream *s = object;
  tin_release(s->tokenizer);
  tn_arena_free(&s->arena);
  tn_text_scratch_close(&s->scratch);
  tn_text_free(&s->bytes);
  tn_text_free(&s->waiting);
  tn_text_free(&s->ready);
}

tin_text_stream *tin_text_stream_new(tin_tokenizer *t, const int64_t *prompt, int count, const char *const *stops,
                                     int n_stops) {
  if (!t || (!prompt && count > 0) || (!stops && n_stops > 0)) return tn_failure("text_stream_new"), NULL;
  tin_text_stream *s = tin_object_new(sizeof *s, destroy_stream);
  if (!s || tn_matcher_open(&s->scratch.matcher) != TIN_OK) return NULL;
  s->tokenizer = tin_retain(t);
  s->place = TN_PIECE_FIRST;
  for (int i = 0; i < count; i++)
    if (token_with_text(t, prompt[i], true)) s->place = TN_PIECE_LATER;
  for (int i = 0; i < n_stops; i++) {
    tn_str stop = tn_str_of(stops[i] ? stops[i] : "");
    if (!stop.length || tn_utf8_valid(stop) < stop.length)
      return tn_fail(TIN_ERR_VALUE, "a stop string must be UTF-8, and not empty");
    if (!(stop = tn_str_copy(&s->arena, stop)).at || !TN_ARENA_PUSH(&s->arena, &s->stops, stop)) return NULL;
  }
  return s;
}

/* Where the first stop string starts, or else where one may; the length of the text if neither. */
static size_t find_stop(tin_text_stream *s, tn_str text, bool is_end) {
  size_t first = SIZE_MAX;
  for (int i = 0; i < s->stops.count; i++) {
    size_t found = tn_str_find(text, 0, s->stops.at[i]);
    first = TN_MIN(first, found);
  }
  if ((s->is_stopped = first != SIZE_MAX)) return first;
  for (size_t at = 0; at < text.length && !is_end; at++)
    for (int i = 0; i < s->stops.count; i++)
      if (tn_str_starts(s->stops.at[i], tn_str_from(text, at))) return at;
  return text.length;
}

static const char *advance(tin_text_stream *s, bool is_end, size_t *length) {
  s->ready.length = 0;
  size_t shown = 0;
  if (!s->is_stopped) {
    tn_str_drop(&s->bytes, tn_utf8_add_repaired(&s->waiting, tn_str_in(&s->bytes), is_end));
    shown = find_stop(s, tn_str_in(&s->waiting), is_end);
  }
  tn_str_add(&s->ready, tn_str_part(tn_str_in(&s->waiting), 0, shown));
  tn_str_drop(&s->waiting, shown);
  if (length) *length = s->ready.length;
  if (s->bytes.failed || s->waiting.failed || s->ready.failed) return tn_fail(TIN_ERR_MEMORY, "out of memory");
  return s->ready.at;
}

const char *tin_text_stream_add(tin_text_stream *s, int64_t number, size_t *length) {
  if (!s) return tn_failure("text_stream_add"), NULL;
  bool ends_turn = tin_tokenizer_ends_turn(s->tokenizer, number);
  const tn_token *token = token_with_text(s->tokenizer, number, true);
  if (token && !ends_turn && !s->is_stopped) {
    if (add_bytes(s->tokenizer, &s->scratch, token, s->place, &s->bytes) != TIN_OK) return NULL;
    s->place = TN_PIECE_LATER;
  }
  const char *text = advance(s, ends_turn, length);
  s->is_stopped |= ends_turn;
  return text;
}

const char *tin_text_stream_flush(tin_text_stream *s, size_t *length) {
  if (!s) return tn_failure("text_stream_flush"), NULL;
  return advance(s, true, length);
}

bool tin_text_stream_stopped(const tin_text_stream *s) { return s && s->is_stopped; }
