/* The subword models, which spell one word in tokens. With no pre-tokenizer a word is the whole text, so each takes
 * time that is linear in the word, or n log n. */
#include "models/text/tokenizer.h"

#include <math.h>
#include <stdio.h>

static tin_status emit(tn_speller *s, int token) { return TN_PUSH(&s->tokens, token) ? TIN_OK : TIN_ERR_MEMORY; }

static bool is_allowed(const tn_speller *s, int token) {
  if (token < 0) return false;
  const tn_token *found = &s->tokenizer->tokens.at[token];
  return !s->avoids_control || !found->is_control || tn_utf8_count(found->spelling) == 1;
}

static int byte_token(const tin_tokenizer *t, char byte) {
  char spelling[8];
  snprintf(spelling, sizeof spelling, "<0x%02X>", (uint8_t)byte);
  return tn_lexicon_get(&t->vocabulary, tn_str_of(spelling));
}

static bool has_byte_tokens(const tin_tokenizer *t, tn_str text) {
  for (size_t i = 0; t->falls_back_to_bytes && i < text.length; i++)
    if (byte_token(t, text.at[i]) < 0) return false;
  return t->falls_back_to_bytes;
}

/* For text that no token spells. */
static tin_status emit_unknown(tn_speller *s, tn_str text) {
  const tin_tokenizer *t = s->tokenizer;
  if (has_byte_tokens(t, text)) {
    for (size_t i = 0; i < text.length; i++) TN_TRY(emit(s, byte_token(t, text.at[i])));
    return TIN_OK;
  }
  if (t->unknown >= 0) return emit(s, t->unknown);
  return tin_fail(TIN_ERR_VALUE, "the tokenizer has no token for \"%.*s\", and none for unknown text", TN_SHOWN(text));
}

/* BPE. The word starts as a linked list of its characters, and a heap holds the neighbours that could be joined. */

typedef struct merge {
  int rank, token;
} merge;

typedef struct tn_bpe_symbol {
  int token;          /* -1 for a character that has none */
  int start, end;     /* in the word */
  int previous, next; /* -1 at the ends; a symbol that was joined to the one before it has no next */
} symbol;

typedef struct tn_bpe_pair {
  double order;
  int left, right, end, token; /* it is stale once `right` no longer follows `left`, or no longer ends at `end` */
} pair;

static const void *merge_key(int left, int right) { return (void *)((uintptr_t)(left + 1) << 32 | (uintptr_t)right); }

tin_status tn_tokenizer_add_merge(tin_tokenizer *t, int rank, tn_str left, tn_str right) {
  tn_text joined = {0};
  tn_str_add(&joined, left);
  tn_str_add(&joined, tn_str_from(right, TN_MIN(t->continuing.length, right.length)));
  int first = tn_lexicon_get(&t->vocabulary, left), second = tn_lexicon_get(&t->vocabulary, right);
  int token = tn_lexicon_get(&t->vocabulary, tn_str_in(&joined));
  merge *made = joined.failed ? NULL : TN_ARENA_NEW(&t->arena, merge, 1);
  tn_text_free(&joined);
  if (!made) return TIN_ERR_MEMORY;
  if (first < 0 || second < 0 || token < 0)
    return tin_fail(TIN_ERR_FORMAT, "the merge of %.*s and %.*s needs a token that the vocabulary lacks",
                    TN_SHOWN(left), TN_SHOWN(right));
  *made = (merge){rank, token};
  return tn_map_set(&t->merges, merge_key(first, second), made) ? TIN_OK : TIN_ERR_MEMORY;
}

tin_status tn_tokenizer_add_spelled_merge(tin_tokenizer *t, int rank, tn_str spelled) {
  size_t space = spelled.length ? tn_str_find(spelled, 1, tn_str_of(" ")) : SIZE_MAX;
  if (space == SIZE_MAX) return tin_fail(TIN_ERR_FORMAT, "the merge \"%.*s\" is not two tokens", TN_SHOWN(spelled));
  return tn_tokenizer_add_merge(t, rank, tn_str_part(spelled, 0, space), tn_str_from(spelled, space + 1));
}

static bool comes_first(pair a, pair b) { return a.order != b.order ? a.order < b.order : a.left < b.left; }

static tin_status push_pair(tn_speller *s, pair added) {
  if (!TN_PUSH(&s->pairs, added)) return TIN_ERR_MEMORY;
  int at = s->pairs.count - 1;
  for (; at > 0 && comes_first(added, s->pairs.at[(at - 1) / 2]); at = (at - 1) / 2)
    s->pairs.at[at] = s->pairs.at[(at - 1) / 2];
  s->pairs.at[at] = added;
  return TIN_OK;
}

static pair pop_pair(tn_speller *s) {
  pair *heap = s->pairs.at, first = heap[0], moved = heap[--s->pairs.count];
  int at = 0;
  for (int child; (child = 2 * at + 1) < s->pairs.count; at = child) {
    child += child + 1 < s->pairs.count && comes_first(heap[child + 1], heap[child]);
    if (!comes_first(heap[child], moved)) break;
    heap[at] = heap[child];
  }
  heap[at] = moved;
  return first;
}

/* Offers the symbol `left` and the next to the heap. */
static tin_status offer_pair(tn_speller *s, tn_str word, int left) {
  const tin_tokenizer *t = s->tokenizer;
  if (left < 0 || s->symbols.at[left].next < 0) return TIN_OK;
  symbol a = s->symbols.at[left], b = s->symbols.at[a.next];
  pair offered = {.left = left, .right = a.next, .end = b.end, .token = -1};
  if (t->model == TN_BPE_BY_SCORE) {
    offered.token = tn_lexicon_get(&t->vocabulary, tn_str_part(word, a.start, b.end));
    if (offered.token >= 0) offered.order = -t->tokens.at[offered.token].score;
  } else {
    const merge *found = tn_map_get(&t->merges, merge_key(a.token, b.token));
    if (found) offered.token = found->token, offered.order = found->rank;
  }
  return is_allowed(s, offered.token) ? push_pair(s, offered) : TIN_OK;
}

static tin_status add_symbol(tn_speller *s, int token, size_t start, size_t end) {
  int count = s->symbols.count;
  if (count) s->symbols.at[count - 1].next = count;
  return TN_PUSH(&s->symbols, (symbol){token, (int)start, (int)end, count - 1, -1}) ? TIN_OK : TIN_ERR_MEMORY;
}

/* The character with the marks of its place in the word. */
static tn_str marked_character(tn_speller *s, tn_str word, size_t start, size_t end) {
  const tin_tokenizer *t = s->tokenizer;
  if (!t->continuing.length && !t->word_end.length) return tn_str_part(word, start, end);
  s->spelling.length = 0;
  if (start > 0) tn_str_add(&s->spelling, t->continuing);
  tn_str_add(&s->spelling, tn_str_part(word, start, end));
  if (end == word.length) tn_str_add(&s->spelling, t->word_end);
  return tn_str_in(&s->spelling);
}

/* By rank, only tokens merge, so a character that has none is replaced at once. If there is no token for unknown text
 * either, it is left out, as it was when the model was trained. */
static tin_status list_characters(tn_speller *s, tn_str word) {
  const tin_tokenizer *t = s->tokenizer;
  bool was_unknown = false;
  for (size_t start = 0, end; start < word.length; start = end) {
    tn_str character = marked_character(s, word, start, end = tn_utf8_next(word, start));
    int token = tn_lexicon_get(&t->vocabulary, character);
    bool is_symbol = token >= 0 || t->model == TN_BPE_BY_SCORE, is_bytes = !is_symbol && has_byte_tokens(t, character);
    if (is_symbol) TN_TRY(add_symbol(s, token, start, end));
    for (size_t i = 0; is_bytes && i < character.length; i++)
      TN_TRY(add_symbol(s, byte_token(t, character.at[i]), start + i, start + i + 1));
    bool is_unknown = !is_symbol && !is_bytes && t->unknown >= 0;
    if (is_unknown && !(was_unknown && t->fuses_unknown)) TN_TRY(add_symbol(s, t->unknown, start, end));
    was_unknown = is_unknown;
  }
  return s->spelling.failed ? TIN_ERR_MEMORY : TIN_OK;
}

static tin_status spell_by_merges(tn_speller *s, tn_str word) {
  int whole = s->tokenizer->takes_whole_words ? tn_lexicon_get(&s->tokenizer->vocabulary, word) : -1;
  if (is_allowed(s, whole)) return emit(s, whole);

  s->symbols.count = 0;
  TN_TRY(list_characters(s, word));
  symbol *symbols = s->symbols.at;
  for (int i = 0; i < s->symbols.count; i++) TN_TRY(offer_pair(s, word, i));
  while (s->pairs.count) {
    pair best = pop_pair(s);
    symbol *left = &symbols[best.left], *right = &symbols[best.right];
    if (left->next != best.right || right->end != best.end) continue;
    *left = (symbol){best.token, left->start, right->end, left->previous, right->next};
    if (right->next >= 0) symbols[right->next].previous = best.left;
    right->next = -1;
    TN_TRY(offer_pair(s, word, left->previous));
    TN_TRY(offer_pair(s, word, best.left));
  }
  for (int i = 0; i >= 0 && s->symbols.count; i = symbols[i].next) {
    if (symbols[i].token >= 0)
      TN_TRY(emit(s, symbols[i].token));
    else
      TN_TRY(emit_unknown(s, tn_str_part(word, symbols[i].start, symbols[i].end)));
  }
  return TIN_OK;
}

/* Unigram, by the Viterbi algorithm. */

enum { UNKNOWN_PENALTY = 10 }; /* SentencePiece's: how much worse than the worst token an unknown character is */

/* The best way to spell the word up to some byte, by its last token. */
typedef struct tn_unigram_path {
  double score;
  int token, start; /* `start` is -1 until there is a way */
  int next;         /* on the best path through the whole word, where the next token ends */
} path;

static void offer_path(path *paths, size_t start, size_t end, int token, double score) {
  score += paths[start].score;
  if (paths[end].start < 0 || score > paths[end].score) paths[end] = (path){score, token, (int)start};
}

static tin_status spell_by_scores(tn_speller *s, tn_str word) {
  const tin_tokenizer *t = s->tokenizer;
  for (s->paths.count = 0; (size_t)s->paths.count <= word.length;)
    if (!TN_PUSH(&s->paths, (path){.start = -1})) return TIN_ERR_MEMORY;
  path *paths = s->paths.at;
  for (size_t start = 0, next; start < word.length; start = next) {
    next = tn_utf8_next(word, start);
    bool is_known = false;
    for (tn_prefix prefix = {0}; tn_lexicon_next_prefix(&t->vocabulary, tn_str_from(word, start), &prefix);) {
      if (!is_allowed(s, prefix.token)) continue;
      offer_path(paths, start, start + prefix.length, prefix.token, t->tokens.at[prefix.token].score);
      is_known |= start + prefix.length == next;
    }
    if (!is_known) offer_path(paths, start, next, t->unknown, t->unknown_score);
  }

  int length = (int)word.length;
  for (int end = length; end > 0; end = paths[end].start) paths[paths[end].start].next = end;
  for (int start = 0, end; start < length; start = end) {
    end = paths[start].next;
    int token = paths[end].token;
    while (token == t->unknown && end < length && paths[paths[end].next].token == token) end = paths[end].next;
    TN_TRY(token == t->unknown ? emit_unknown(s, tn_str_part(word, start, end)) : emit(s, token));
  }
  return TIN_OK;
}

/* WordPiece. A word of which any part is unknown is unknown as a whole. */

static tin_status spell_greedily(tn_speller *s, tn_str word) {
  const tin_tokenizer *t = s->tokenizer;
  if (tn_utf8_count(word) > t->longest_word) return emit_unknown(s, word);
  int count_before = s->tokens.count;
  for (size_t start = 0; start < word.length;) {
    const tn_lexicon *lexicon = start ? &t->continuations : &t->vocabulary;
    tn_prefix longest = {0};
    for (tn_prefix prefix = {0}; tn_lexicon_next_prefix(lexicon, tn_str_from(word, start), &prefix);)
      if (is_allowed(s, prefix.token)) longest = prefix;
    if (!longest.length) {
      s->tokens.count = count_before;
      return emit_unknown(s, word);
    }
    TN_TRY(emit(s, longest.token));
    start += longest.length;
  }
  return TIN_OK;
}

tin_status tn_subwords_prepare(tin_tokenizer *t) {
  t->unknown_score = INFINITY;
  for (int i = 0; i < t->tokens.count; i++) {
    tn_str spelling = t->tokens.at[i].spelling;
    if (tn_lexicon_get(&t->vocabulary, spelling) != i) continue;
    t->unknown_score = fmin(t->unknown_score, t->tokens.at[i].score - UNKNOWN_PENALTY);
    bool continues = t->model == TN_WORDPIECE && tn_str_starts(spelling, t->continuing);
    if (continues && !tn_lexicon_set(&t->continuations, tn_str_from(spelling, t->continuing.length), i))
      return TIN_ERR_MEMORY;
  }
  return TIN_OK;
}

tin_status tn_spell_word(void *speller, tn_str word) {
  tn_speller *s = speller;
  if (word.length >= 1 << 30) return tin_fail(TIN_ERR_VALUE, "a word of %zu bytes is too long", word.length);
  if (s->tokenizer->model == TN_UNIGRAM) return spell_by_scores(s, word);
  if (s->tokenizer->model == TN_WORDPIECE) return spell_greedily(s, word);
  if (s->tokenizer->model != TN_WORD_LEVEL) return spell_by_merges(s, word);
  int token = tn_lexicon_get(&s->tokenizer->vocabulary, word);
  return is_allowed(s, token) ? emit(s, token) : emit_unknown(s, word);
}

void tn_speller_free(tn_speller *s) {
  tn_free(s->tokens.at);
  tn_free(s->symbols.at);
  tn_free(s->pairs.at);
  tn_free(s->paths.at);
  tn_text_free(&s->spelling);
}
