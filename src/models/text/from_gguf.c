/* A tokenizer from a GGUF file, which lists the tokens and only names the steps. */
#include "models/text/json_steps.h"
#include "tinsmith/io.h"

#define KEY(name) "tokenizer.ggml." name

enum token_type { NORMAL = 1, UNKNOWN, CONTROL, USER_DEFINED };

typedef struct reader {
  tin_tokenizer *tokenizer;
  const tin_archive *archive;
  bool adds_start, adds_end; /* unless the file says otherwise */
} reader;

static int64_t integer(const reader *r, const char *key, int64_t index, int64_t fallback) {
  int64_t value;
  bool is_there = index < tin_archive_value_count(r->archive, key);
  return is_there && tin_archive_int(r->archive, key, index, &value) == TIN_OK ? value : fallback;
}

/* Steps that never differ are written as tokenizer.json would have them. */
static tin_status add_steps(tin_tokenizer *t, const char *description) {
  json_t *parsed = json_loads(description, 0, NULL);
  tin_status status = parsed ? tn_tokenizer_read_steps(t, parsed) : tin_fail(TIN_ERR_MEMORY, "out of memory");
  json_decref(parsed);
  return status;
}

/* Byte-level BPE. */

#define ENDINGS "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define SPACES "|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define WORDS(digits) ENDINGS "|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|" digits "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*" SPACES
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define CASED_WORDS(ending, digits)                                                                                    \
  "[^\\r\\n\\p{L}\\p{N}]?" UPPER "*" LOWER "+" ending "|[^\\r\\n\\p{L}\\p{N}]?" UPPER "+" LOWER "*" ending "|" digits  \
  "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*" SPACES

static const struct word_rule {
  const char *names;       /* the values of tokenizer.ggml.pre that have it, each between spaces */
  const char *patterns[4]; /* which cut the text one after another */
  bool composes, takes_whole_words, adds_start;
} word_rules[] = {
    {" gpt-2 phi-2 roberta-bpe ", {TN_GPT2_WORDS}},
    {" default ", {"[\\p{P}$+<=>^~|]+", TN_GPT2_WORDS, "\\p{N}+", "[0-9]{3}"}},
    {" smollm starcoder refact ", {"\\p{N}", TN_GPT2_WORDS}},
    {" llama-bpe llama3 llama-v3 ", {WORDS("\\p{N}{1,3}")}, .takes_whole_words = true, .adds_start = true},
    {" dbrx smaug-bpe ", {WORDS("\\p{N}{1,3}")}},
    {" qwen2 deepseek-r1-qwen ", {WORDS("\\p{N}")}, .composes = true},
    {" tekken ", {CASED_WORDS("", "\\p{N}")}, .takes_whole_words = true, .adds_start = true},
    {" gpt-4o ", {CASED_WORDS(ENDINGS "?", "\\p{N}{1,3}")}},
};

static const struct word_rule *find_word_rule(const char *name) {
  for (int i = 0; i < TN_COUNT(word_rules) && *name && !strchr(name, ' '); i++)
    for (const char *at = word_rules[i].names; (at = strstr(at + 1, name));)
      if (at[-1] == ' ' && at[strlen(name)] == ' ') return &word_rules[i];
  return tn_fail(TIN_ERR_UNSUPPORTED, KEY("pre") " \"%s\" is not supported", name);
}

static tin_status read_byte_level(reader *r) {
  tin_tokenizer *t = r->tokenizer;
  const char *name = tin_archive_text(r->archive, KEY("pre"));
  const struct word_rule *rule = find_word_rule(name ? name : "gpt-2");
  if (!rule) return TIN_ERR_UNSUPPORTED;
  t->takes_whole_words = rule->takes_whole_words;
  r->adds_start = rule->adds_start;
  if (rule->composes) TN_TRY(tn_text_steps_add(&t->normalizer, (tn_text_step){TN_TEXT_NFC}, NULL));
  if (integer(r, KEY("add_space_prefix"), 0, false))
    TN_TRY(tn_text_steps_add(&t->pre_tokenizer, (tn_text_step){TN_TEXT_ENSURE_PREFIX, tn_str_of(" ")}, NULL));
  for (int i = 0; i < TN_COUNT(rule->patterns) && rule->patterns[i]; i++)
    TN_TRY(tn_text_steps_add_split(&t->pre_tokenizer, rule->patterns[i], TN_SPLIT_ISOLATED));
  TN_TRY(tn_text_steps_add(&t->pre_tokenizer, (tn_text_step){TN_TEXT_SPELL_BYTES}, NULL));

  for (int i = 0; i < tin_archive_value_count(r->archive, KEY("merges")); i++) {
    tn_str merge;
    merge.at = tin_archive_string(r->archive, KEY("merges"), i, &merge.length);
    TN_TRY(merge.at ? tn_tokenizer_add_spelled_merge(t, i, merge) : TIN_ERR_FORMAT);
  }
  return tn_text_steps_add(&t->decoder, (tn_text_step){TN_TEXT_READ_BYTES}, NULL);
}

/* SentencePiece. */

static tin_status read_character_map(reader *r) {
  size_t length = (size_t)tin_archive_value_count(r->archive, KEY("precompiled_charsmap"));
  if (!length) return TIN_OK;
  char *map = tn_arena_alloc(&r->tokenizer->arena, length, 1);
  if (!map) return TIN_ERR_MEMORY;
  for (size_t i = 0; i < length; i++) map[i] = (char)integer(r, KEY("precompiled_charsmap"), (int64_t)i, 0);
  return tn_text_steps_add(&r->tokenizer->normalizer, (tn_text_step){TN_TEXT_CHARACTER_MAP, {map, length}}, NULL);
}

static tin_status read_sentencepiece(reader *r) {
  tin_tokenizer *t = r->tokenizer;
  if (tin_archive_value_count(r->archive, KEY("scores")) < t->tokens.count)
    return tin_fail(TIN_ERR_FORMAT, "it has no " KEY("scores") " for each token");
  t->falls_back_to_bytes = true;
  r->adds_start = t->model == TN_BPE_BY_SCORE;
  r->adds_end = t->model == TN_UNIGRAM;
  TN_TRY(read_character_map(r));
  if (integer(r, KEY("remove_extra_whitespaces"), 0, false))
    TN_TRY(tn_text_steps_add_replace(&t->normalizer, "\\A +|(?<! ) ++\\z|(?<= ) +", ""));

  tn_str space = tn_str_of(" "), mark = tn_str_of(TN_METASPACE);
  bool prefixes = integer(r, KEY("add_space_prefix"), 0, true);
  if (prefixes) TN_TRY(tn_text_steps_add(&t->normalizer, (tn_text_step){TN_TEXT_PREPEND, space}, NULL));
  TN_TRY(tn_text_steps_add(&t->normalizer, (tn_text_step){TN_TEXT_REPLACE, mark, {space}}, NULL));
  TN_TRY(tn_text_steps_add(&t->decoder, (tn_text_step){TN_TEXT_REPLACE, space, {mark}}, NULL));
  TN_TRY(tn_text_steps_add(&t->decoder, (tn_text_step){TN_TEXT_BYTE_FALLBACK}, NULL));
  if (!prefixes) return TIN_OK;
  return tn_text_steps_add(&t->decoder, (tn_text_step){TN_TEXT_REMOVE_PREFIX, space, .only = TN_PIECE_FIRST}, NULL);
}

/* WordPiece. GGUF does not say whether it keeps case, but a vocabulary that does has capitals. */

static bool has_capitals(const tin_tokenizer *t) {
  for (int letter = 'A'; letter <= 'Z'; letter++)
    if (tn_lexicon_get(&t->vocabulary, (tn_str){&(char){(char)letter}, 1}) >= 0) return true;
  return false;
}

#define BERT_STEPS(lowercase)                                                                                          \
  "{\"normalizer\": {\"type\": \"BertNormalizer\", \"lowercase\": " lowercase "},"                                     \
  "\"pre_tokenizer\": {\"type\": \"BertPreTokenizer\"}, \"decoder\": {\"type\": \"WordPiece\"}}"

static tin_status read_wordpiece(reader *r) {
  r->tokenizer->continuing = tn_str_of("##");
  r->tokenizer->longest_word = 100;
  return add_steps(r->tokenizer, has_capitals(r->tokenizer) ? BERT_STEPS("false") : BERT_STEPS("true"));
}

/* Tokens. */

/* GGUF marks the word pieces that start a word, with ▁, where BERT marks the others, with ##. */
static tin_status set_word_piece(tin_tokenizer *t, int64_t number, tn_str spelling) {
  if (tn_str_starts(spelling, tn_str_of(TN_METASPACE)))
    return tn_tokenizer_set_token(t, number, tn_str_from(spelling, strlen(TN_METASPACE)), 0);
  bool is_bracketed = spelling.length > 2 && spelling.at[0] == '[' && spelling.at[spelling.length - 1] == ']';
  tn_text marked = {0};
  tn_str_add(&marked, tn_str_of(is_bracketed ? "" : "##"));
  tn_str_add(&marked, spelling);
  tin_status status = marked.failed ? TIN_ERR_MEMORY : tn_tokenizer_set_token(t, number, tn_str_in(&marked), 0);
  tn_text_free(&marked);
  return status;
}

/* Phi-3's marks of a turn take in the spaces after them, which GGUF has no way to say. */
static bool strips_right(const reader *r, tn_str spelling) {
  const char *architecture = tin_archive_text(r->archive, "general.architecture");
  return r->tokenizer->model == TN_BPE_BY_SCORE && architecture && strcmp(architecture, "phi3") == 0 &&
         !tn_str_is(spelling, "<s>") && !tn_str_is(spelling, "<unk>") && !tn_str_is(spelling, "<|endoftext|>");
}

static tin_status read_token(reader *r, int64_t number) {
  tin_tokenizer *t = r->tokenizer;
  tn_str spelling;
  double score = 0;
  if (!(spelling.at = tin_archive_string(r->archive, KEY("tokens"), number, &spelling.length))) return TIN_ERR_FORMAT;
  if (number < tin_archive_value_count(r->archive, KEY("scores")))
    TN_TRY(tin_archive_float(r->archive, KEY("scores"), number, &score));

  int64_t type = integer(r, KEY("token_type"), number, NORMAL);
  bool is_added = type == UNKNOWN || type == CONTROL || type == USER_DEFINED;
  if (type == UNKNOWN) t->unknown = (int)number;
  if (t->model == TN_WORDPIECE && !is_added) return set_word_piece(t, number, spelling);
  /* SentencePiece never makes a control token of text. */
  if (t->model == TN_BPE_BY_RANK || type != CONTROL) TN_TRY(tn_tokenizer_set_token(t, number, spelling, score));
  if (!is_added) return TIN_OK;
  tn_token token = {spelling, .is_special = type != USER_DEFINED, .strips_right = strips_right(r, spelling)};
  return tn_tokenizer_add_token(t, number, token);
}

/* A token that has a role is special, whatever its type. */
static tin_status read_roles(reader *r) {
  static const struct {
    const char *key, *name; /* GGUF's, misspelling and all, and a template's */
    bool ends_turn;
  } roles[] = {
      {KEY("bos_token_id"), "bos_token"},       {KEY("eos_token_id"), "eos_token", true},
      {KEY("eot_token_id"), NULL, true},        {KEY("eom_token_id"), NULL, true},
      {KEY("unknown_token_id"), "unk_token"},   {KEY("padding_token_id"), "pad_token"},
      {KEY("seperator_token_id"), "sep_token"}, {KEY("cls_token_id"), "cls_token"},
      {KEY("mask_token_id"), "mask_token"},
  };
  tin_tokenizer *t = r->tokenizer;
  for (int i = 0; i < TN_COUNT(roles); i++) {
    int64_t number = integer(r, roles[i].key, 0, -1);
    if (!tn_tokenizer_token(t, number)) continue;
    tn_token token = t->tokens.at[number];
    token.is_special = true;
    token.ends_turn |= roles[i].ends_turn;
    TN_TRY(tn_tokenizer_add_token(t, number, token));
    if (roles[i].name && json_object_set_new(t->named, roles[i].name, json_string(token.spelling.at)) != 0)
      return tin_fail(TIN_ERR_MEMORY, "out of memory");
  }
  int64_t unknown = integer(r, KEY("unknown_token_id"), 0, -1);
  if (tn_tokenizer_token(t, unknown)) t->unknown = (int)unknown;
  if (t->model == TN_BPE_BY_RANK) t->unknown = -1; /* GPT-2 calls its end of text so, and never gives it */
  return TIN_OK;
}

/* Adds the first of two roles that has a token. */
static tin_status add_frame_token(reader *r, tn_token_list *list, const char *key, const char *other_key) {
  int64_t number = integer(r, key, 0, integer(r, other_key, 0, -1));
  if (!tn_tokenizer_token(r->tokenizer, number)) return TIN_OK;
  return TN_ARENA_PUSH(&r->tokenizer->arena, list, number) ? TIN_OK : TIN_ERR_MEMORY;
}

static tin_status read_frame(reader *r) {
  tin_tokenizer *t = r->tokenizer;
  if (t->model == TN_WORDPIECE) {
    TN_TRY(add_frame_token(r, &t->before, KEY("cls_token_id"), KEY("bos_token_id")));
    return add_frame_token(r, &t->after, KEY("seperator_token_id"), KEY("eos_token_id"));
  }
  if (integer(r, KEY("add_bos_token"), 0, r->adds_start))
    TN_TRY(add_frame_token(r, &t->before, KEY("bos_token_id"), KEY("cls_token_id")));
  if (!integer(r, KEY("add_eos_token"), 0, r->adds_end)) return TIN_OK;
  return add_frame_token(r, &t->after, KEY("eos_token_id"), KEY("seperator_token_id"));
}

static const struct model_kind {
  const char *name;
  tn_subword_model model;
  tin_status (*read)(reader *r);
} model_kinds[] = {
    {"gpt2", TN_BPE_BY_RANK, read_byte_level},
    {"llama", TN_BPE_BY_SCORE, read_sentencepiece},
    {"t5", TN_UNIGRAM, read_sentencepiece},
    {"bert", TN_WORDPIECE, read_wordpiece},
};

tin_status tn_tokenizer_read_gguf(tin_tokenizer *t, const char *path) {
  reader r = {t, tin_archive_map(path)};
  if (!r.archive) return tin_error_kind();
  const char *name = tin_archive_text(r.archive, KEY("model"));
  int64_t count = tin_archive_value_count(r.archive, KEY("tokens"));
  if (!name || !count) return tin_fail(TIN_ERR_FORMAT, "the file has no vocabulary");
  const struct model_kind *kind = model_kinds;
  while (strcmp(kind->name, name) != 0)
    if (++kind == model_kinds + TN_COUNT(model_kinds))
      return tin_fail(TIN_ERR_UNSUPPORTED, KEY("model") " \"%s\" is not supported", name);

  t->model = kind->model;
  for (int64_t i = 0; i < count; i++) TN_TRY(read_token(&r, i));
  TN_TRY(kind->read(&r));
  TN_TRY(read_roles(&r));
  TN_TRY(read_frame(&r));
  const char *source = tin_archive_text(r.archive, "tokenizer.chat_template");
  if (!source || !*source) return TIN_OK;
  return (t->chat_template = tn_str_copy(&t->arena, tn_str_of(source)).at) ? TIN_OK : TIN_ERR_MEMORY;
}
