/* A table from spellings to tokens, which also lists the spellings that a text starts with. It starts as {0}. */
#ifndef TN_TEXT_LEXICON_H
#define TN_TEXT_LEXICON_H

#include "models/text/unicode.h"

typedef struct tn_lexicon {
  struct tn_lexicon_slot *slots;
  size_t count, capacity, longest;
  bool starts[256]; /* whether some spelling starts with this byte */
} tn_lexicon;

/* Borrows `spelling`, and replaces any token that it had. An empty one is left out. */
bool tn_lexicon_set(tn_lexicon *lexicon, tn_str spelling, int token);
/* -1 if there is none. */
int tn_lexicon_get(const tn_lexicon *lexicon, tn_str spelling);
void tn_lexicon_free(tn_lexicon *lexicon);

/* A spelling that a text starts with. */
typedef struct tn_prefix {
  size_t length;
  int token;
  uint32_t hash;
} tn_prefix;
/* Moves `prefix`, which starts as {0}, to the next longer one; false if there is none. */
bool tn_lexicon_next_prefix(const tn_lexicon *lexicon, tn_str text, tn_prefix *prefix);

#endif
