/* A normalizer, a pre-tokenizer and a decoder are each a list of steps. A step takes one piece of text, which for a
 * decoder is one token, and rewrites it or splits it. The many kinds that tokenizer.json names come down to these. */
#ifndef TN_TEXT_STEPS_H
#define TN_TEXT_STEPS_H

#include "models/text/pattern.h"

typedef enum tn_text_step_kind {
  TN_TEXT_REPLACE,       /* each match of `pattern` by `text` */
  TN_TEXT_SURROUND,      /* each match of `pattern` with `text` */
  TN_TEXT_PREPEND,       /* `text` */
  TN_TEXT_ENSURE_PREFIX, /* prepends `text` unless it is there */
  TN_TEXT_TOGGLE_PREFIX, /* removes `text` from the start, or if it is not there prepends a space */
  TN_TEXT_REMOVE_PREFIX, /* `text`, once */
  TN_TEXT_NFD,
  TN_TEXT_NFKD,
  TN_TEXT_NFC,
  TN_TEXT_NFKC,
  TN_TEXT_LOWER_CASE,
  TN_TEXT_CHARACTER_MAP, /* SentencePiece's table of replacements, which is `text` */
  TN_TEXT_SPELL_BYTES,   /* writes each byte as a visible character, as GPT-2 does: a space is Ġ */
  TN_TEXT_READ_BYTES,    /* the reverse */
  TN_TEXT_BYTE_FALLBACK, /* <0x0A> becomes that byte */
  TN_TEXT_SPLIT,         /* at the matches of `pattern` */
} tn_text_step_kind;

/* What a split does with a match. */
typedef enum tn_split_behavior {
  TN_SPLIT_ISOLATED,
  TN_SPLIT_REMOVED,
  TN_SPLIT_MERGED_WITH_PREVIOUS,
  TN_SPLIT_MERGED_WITH_NEXT,
  TN_SPLIT_CONTIGUOUS, /* isolated, together with the matches that touch it */
} tn_split_behavior;

/* Where a piece lies in the whole text, as bits. */
enum { TN_PIECE_FIRST = 1, TN_PIECE_LATER = 2, TN_PIECE_LAST = 4 };

typedef struct tn_text_step {
  tn_text_step_kind kind;
  tn_str text;
  tn_text_pattern pattern;
  tn_split_behavior behavior;
  bool is_inverted; /* a split takes what lies between the matches for matches */
  int only;         /* the TN_PIECE_ bits of the pieces that it rewrites; 0 for all */
} tn_text_step;

enum { TN_MOST_TEXT_STEPS = 48 };
typedef struct tn_text_steps {
  tn_text_step at[TN_MOST_TEXT_STEPS];
  int count;
} tn_text_steps;

/* Appends `step`, which borrows its texts. If `regex` is not NULL, that is its pattern. */
tin_status tn_text_steps_add(tn_text_steps *steps, tn_text_step step, const tn_str *regex);
tin_status tn_text_steps_add_split(tn_text_steps *steps, const char *regex, tn_split_behavior behavior);
tin_status tn_text_steps_add_replace(tn_text_steps *steps, const char *regex, const char *replacement);
void tn_text_steps_free(tn_text_steps *steps);

/* Where steps run: one thread's matcher, and the output of each step. */
typedef struct tn_text_scratch {
  tn_matcher matcher;
  tn_text outputs[TN_MOST_TEXT_STEPS];
} tn_text_scratch;
void tn_text_scratch_close(tn_text_scratch *scratch);

/* Runs `steps` on `piece`, which lies at `place`, and gives `take` each piece that comes out and is not empty. */
typedef tin_status (*tn_piece_taker)(void *context, tn_str piece);
tin_status tn_text_steps_run(const tn_text_steps *steps, tn_text_scratch *scratch, tn_str piece, int place,
                             tn_piece_taker take, void *context);
/* For steps that do not split: appends the one piece that comes out. */
tin_status tn_text_steps_rewrite(const tn_text_steps *steps, tn_text_scratch *scratch, tn_str piece, int place,
                                 tn_text *result);

/* The byte that a token such as <0x0A> stands for; -1 for any other token. */
int tn_fallback_byte(tn_str spelling);

/* Fails unless `map` has the layout of SentencePiece's precompiled_charsmap. */
tin_status tn_character_map_check(tn_str map);
void tn_character_map_apply(tn_text *result, tn_str map, tn_str text);

#endif
