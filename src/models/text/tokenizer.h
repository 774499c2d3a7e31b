/* A tokenizer. Text goes through these stages, which are those of tokenizer.json; GGUF's kinds are put in their terms.
 *
 *   added tokens    are cut out whole, such as <|im_end|>                    encode.c
 *   normalizer      rewrites what lies between them                          steps.c
 *   pre-tokenizer   splits that into words                                   steps.c
 *   subword model   spells each word in tokens                               subwords.c
 *   post-processor  puts tokens around the whole, such as [CLS] and [SEP]    encode.c */
#ifndef TN_TEXT_TOKENIZER_H
#define TN_TEXT_TOKENIZER_H

#include "models/text/lexicon.h"
#include "models/text/steps.h"
#include "tinsmith/models/tokenizer.h"
#include "tinsmith/objects.h"

#include <jansson.h>

typedef struct tn_token {
  tn_str spelling; /* `at` is NULL for a number that no token has */
  double score;
  bool is_special; /* has no text in an answer */
  bool is_control; /* special, or a mark of a turn such as <|User|>: no message may give it */
  bool ends_turn;
  /* For an added token: */
  bool is_added;
  bool is_normalized;             /* is looked for after the normalizer */
  tn_str respelling;              /* what the normalizer then makes of it; empty if that is no different */
  bool is_single_word;            /* does not count inside a word */
  bool strips_left, strips_right; /* takes in the spaces beside it */
} tn_token;

typedef enum tn_subword_model {
  TN_BPE_BY_RANK,  /* joins neighbours in the order of a list of merges */
  TN_BPE_BY_SCORE, /* SentencePiece's: joins those that make the token with the best score */
  TN_UNIGRAM,      /* the tokens whose scores have the best sum */
  TN_WORDPIECE,    /* the longest token that fits, again and again */
  TN_WORD_LEVEL,
} tn_subword_model;

typedef TN_LIST(int64_t) tn_token_list;

struct tin_tokenizer {
  tin_object object;
  tn_arena arena; /* holds every text */
  TN_LIST(tn_token) tokens;
  tn_lexicon vocabulary; /* of the subword model */
  tn_lexicon added, added_normalized;
  tn_lexicon control_starts; /* each text that a control token starts with */
  tn_text_steps normalizer, pre_tokenizer, decoder;
  tn_token_list before, after;
  bool splits_special; /* TIN_ENCODE_PLAIN is the default */

  tn_subword_model model;
  int unknown; /* -1 if there is no such token */
  bool fuses_unknown, falls_back_to_bytes;
  bool takes_whole_words;      /* BPE: a word that is a token needs no merges */
  tn_str continuing, word_end; /* the prefix of a token within a word, such as ##, and the suffix of a word's last */
  tn_map merges;
  size_t longest_word;      /* WordPiece: in characters */
  tn_lexicon continuations; /* WordPiece: the tokens within a word, without their prefix */
  double unknown_score;     /* Unigram */

  const char *chat_template, *named_json;
  json_t *named; /* "eos_token" and the like, and their spellings */
};

/* Building one. Each of these copies the texts that it is given. */

/* A token of the subword model. */
tin_status tn_tokenizer_set_token(tin_tokenizer *tokenizer, int64_t number, tn_str spelling, double score);
/* An added token, with the spelling and the flags of `token`. */
tin_status tn_tokenizer_add_token(tin_tokenizer *tokenizer, int64_t number, tn_token token);
/* The next merge, once all the tokens are set. */
tin_status tn_tokenizer_add_merge(tin_tokenizer *tokenizer, int rank, tn_str left, tn_str right);
/* The same for one that is spelled "left right". */
tin_status tn_tokenizer_add_spelled_merge(tin_tokenizer *tokenizer, int rank, tn_str merge);
/* The added token or else the subword with this spelling; -1 if there is none. */
int tn_tokenizer_find(const tin_tokenizer *tokenizer, tn_str spelling);
/* NULL for a number that no token has. */
tn_token *tn_tokenizer_token(const tin_tokenizer *tokenizer, int64_t number);

tin_status tn_tokenizer_read_gguf(tin_tokenizer *tokenizer, const char *path);
tin_status tn_tokenizer_read_json(tin_tokenizer *tokenizer, const char *path);
tin_status tn_tokenizer_read_folder(tin_tokenizer *tokenizer, const char *path);
/* Fills in what the subword model derives from its tokens. */
tin_status tn_subwords_prepare(tin_tokenizer *tokenizer);

/* One thread's memory for spelling words, and the tokens so far. */
typedef struct tn_speller {
  const tin_tokenizer *tokenizer;
  bool avoids_control; /* a vocabulary may also have </s> as a subword */
  tn_token_list tokens;
  TN_LIST(struct tn_bpe_symbol) symbols;
  TN_LIST(struct tn_bpe_pair) pairs;
  TN_LIST(struct tn_unigram_path) paths;
  tn_text spelling;
} tn_speller;
/* A tn_piece_taker that appends the tokens of `word`. */
tin_status tn_spell_word(void *speller, tn_str word);
void tn_speller_free(tn_speller *speller);

/* Hands a block from tn_alloc to the current scope and returns it. On failure frees it and gives NULL. */
void *tn_block_to_scope(void *block);
/* The same for the bytes of `text`, which is left empty. `length` may be NULL. */
const char *tn_text_to_scope(tn_text *text, size_t *length);

#endif
