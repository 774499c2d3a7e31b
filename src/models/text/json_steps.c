/* Each kind that tokenizer.json names is a row of a table, and a function that adds its steps. */
#include "models/text/json_steps.h"

#include "models/text/json_file.h"

#define PUNCTUATION "\\p{own_punctuation}" /* see unicode_tables.h */
#define IDEOGRAPH                                                                                                      \
  "[\\x{4e00}-\\x{9fff}\\x{3400}-\\x{4dbf}\\x{20000}-\\x{2a6df}\\x{2a700}-\\x{2b81f}\\x{2b920}-\\x{2ceaf}"             \
  "\\x{f900}-\\x{faff}\\x{2f800}-\\x{2fa1f}]"

typedef struct reader {
  tn_arena *arena;
  tn_text_steps *steps;
  const json_t *settings; /* of the part that is being read */
  bool is_fused;          /* a decoder has joined the tokens into one text */
  bool has_bytes;         /* a decoder has made bytes, which need not be UTF-8 */
} reader;

static const json_t *setting(const reader *r, const char *key) { return json_object_get(r->settings, key); }

static bool flag(const reader *r, const char *key, bool fallback) {
  return json_is_boolean(setting(r, key)) ? json_is_true(setting(r, key)) : fallback;
}

static const char *choice(const reader *r, const char *key, const char *fallback) {
  return json_is_string(setting(r, key)) ? json_string_value(setting(r, key)) : fallback;
}

static tin_status text(const reader *r, const char *key, const char *fallback, tn_str *value) {
  if (!fallback && !json_is_string(setting(r, key)))
    return tin_fail(TIN_ERR_FORMAT, "its %s has no \"%s\"", choice(r, "type", ""), key);
  return (*value = tn_json_text(r->arena, setting(r, key), fallback)).at ? TIN_OK : TIN_ERR_MEMORY;
}

static tin_status add(reader *r, tn_text_step step) { return tn_text_steps_add(r->steps, step, NULL); }

static tin_status add_kind(reader *r, tn_text_step_kind kind) { return add(r, (tn_text_step){kind}); }

static tin_status add_literal_replace(reader *r, tn_str old, const char *replacement, int only) {
  return add(r, (tn_text_step){TN_TEXT_REPLACE, tn_str_of(replacement), {old}, .only = only});
}

static tin_status add_with_regex(reader *r, tn_text_step step, const char *regex) {
  tn_str source = tn_str_of(regex);
  return tn_text_steps_add(r->steps, step, &source);
}

/* Adds `step` with the part's "pattern". */
static tin_status add_with_pattern(reader *r, tn_text_step step) {
  reader pattern = {r->arena, .settings = setting(r, "pattern")};
  bool is_regex = setting(&pattern, "Regex");
  TN_TRY(text(&pattern, is_regex ? "Regex" : "String", NULL, &step.pattern.literal));
  return tn_text_steps_add(r->steps, step, is_regex ? &step.pattern.literal : NULL);
}

/* Normalizers. */

static tin_status replace(reader *r) {
  tn_text_step step = {TN_TEXT_REPLACE};
  TN_TRY(text(r, "content", NULL, &step.text));
  return add_with_pattern(r, step);
}

static tin_status prepend(reader *r) {
  tn_text_step step = {TN_TEXT_PREPEND};
  TN_TRY(text(r, "prepend", NULL, &step.text));
  return add(r, step);
}

static tin_status strip_spaces(reader *r) {
  if (flag(r, "strip_left", true)) TN_TRY(tn_text_steps_add_replace(r->steps, "\\A\\s+", ""));
  /* Without the look behind, each space of a long run would start a search to its end. */
  return flag(r, "strip_right", true) ? tn_text_steps_add_replace(r->steps, "(?<!\\s)\\s++\\z", "") : TIN_OK;
}

static tin_status strip_accents(reader *r) { return tn_text_steps_add_replace(r->steps, "\\p{own_mark}+", ""); }

static tin_status bert_normalizer(reader *r) {
  if (flag(r, "clean_text", true)) {
    TN_TRY(tn_text_steps_add_replace(r->steps, "[\\p{own_control}\\p{Co}]", ""));
    TN_TRY(tn_text_steps_add_replace(r->steps, "(?! )\\s", " "));
  }
  if (flag(r, "handle_chinese_chars", true))
    TN_TRY(add_with_regex(r, (tn_text_step){TN_TEXT_SURROUND, tn_str_of(" ")}, IDEOGRAPH));
  bool lowers = flag(r, "lowercase", true);
  if (flag(r, "strip_accents", lowers)) {
    TN_TRY(add_kind(r, TN_TEXT_NFD));
    TN_TRY(tn_text_steps_add_replace(r->steps, "\\p{own_accent}+", ""));
  }
  return lowers ? add_kind(r, TN_TEXT_LOWER_CASE) : TIN_OK;
}

static tin_status nmt(reader *r) {
  TN_TRY(tn_text_steps_add_replace(r->steps, "[\\x01-\\x08\\x0b\\x0e-\\x1f\\x7f\\x8f\\x9f]", ""));
  const char *spaces = "[\\t\\n\\f\\r\\x{1680}\\x{200b}-\\x{200f}\\x{2028}\\x{2029}\\x{2581}\\x{feff}\\x{fffd}]";
  return tn_text_steps_add_replace(r->steps, spaces, " ");
}

static tin_status precompiled(reader *r) {
  static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  const char *base64 = choice(r, "precompiled_charsmap", "");
  if (!*base64) return TIN_OK;
  char *bytes = tn_arena_alloc(r->arena, strlen(base64), 1);
  if (!bytes) return TIN_ERR_MEMORY;
  size_t length = 0;
  for (uint32_t bits = 0, n_bits = 0; *base64 && *base64 != '='; base64++) {
    const char *digit = strchr(digits, *base64);
    if (!digit) return tin_fail(TIN_ERR_FORMAT, "its precompiled_charsmap is not Base64");
    bits = bits << 6 | (uint32_t)(digit - digits);
    if ((n_bits += 6) >= 8) bytes[length++] = (char)(bits >> (n_bits -= 8));
  }
  return add(r, (tn_text_step){TN_TEXT_CHARACTER_MAP, {bytes, length}});
}

/* Pre-tokenizers. */

static tin_status behavior(const reader *r, tn_split_behavior *found) {
  static const char *const names[] = {"Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"};
  const char *name = choice(r, "behavior", names[0]);
  for (*found = 0; (int)*found < TN_COUNT(names); ++*found)
    if (strcmp(name, names[*found]) == 0) return TIN_OK;
  return tin_fail(TIN_ERR_UNSUPPORTED, "the split behavior %s is not supported", name);
}

static tin_status split(reader *r) {
  tn_text_step step = {TN_TEXT_SPLIT, .is_inverted = flag(r, "invert", false)};
  TN_TRY(behavior(r, &step.behavior));
  return add_with_pattern(r, step);
}

static tin_status punctuation(reader *r) {
  tn_split_behavior found;
  TN_TRY(behavior(r, &found));
  return tn_text_steps_add_split(r->steps, PUNCTUATION, found);
}

static tin_status digits(reader *r) {
  return tn_text_steps_add_split(r->steps, flag(r, "individual_digits", false) ? "\\p{own_digit}" : "\\p{own_digit}+",
                                 TN_SPLIT_ISOLATED);
}

static tin_status split_at_spaces(reader *r) { return tn_text_steps_add_split(r->steps, "\\s+", TN_SPLIT_REMOVED); }

static tin_status split_words(reader *r) {
  TN_TRY(split_at_spaces(r));
  return tn_text_steps_add_split(r->steps, "[\\w\\x{200c}\\x{200d}]+", TN_SPLIT_ISOLATED);
}

static tin_status bert_pre_tokenizer(reader *r) {
  TN_TRY(split_at_spaces(r));
  return tn_text_steps_add_split(r->steps, PUNCTUATION, TN_SPLIT_ISOLATED);
}

static tin_status split_at_delimiter(reader *r) {
  tn_text_step step = {TN_TEXT_SPLIT, .behavior = TN_SPLIT_REMOVED};
  TN_TRY(text(r, "delimiter", NULL, &step.pattern.literal));
  return add(r, step);
}

static tin_status byte_level(reader *r) {
  if (flag(r, "add_prefix_space", true)) TN_TRY(add(r, (tn_text_step){TN_TEXT_ENSURE_PREFIX, tn_str_of(" ")}));
  if (flag(r, "use_regex", true)) TN_TRY(tn_text_steps_add_split(r->steps, TN_GPT2_WORDS, TN_SPLIT_ISOLATED));
  return add_kind(r, TN_TEXT_SPELL_BYTES);
}

/* The TN_PIECE_ bits of the pieces before which Metaspace puts a space. */
static tin_status prepend_scheme(const reader *r, int *places) {
  const char *scheme = flag(r, "add_prefix_space", true) ? choice(r, "prepend_scheme", "always") : "never";
  *places = strcmp(scheme, "always") == 0  ? TN_PIECE_FIRST | TN_PIECE_LATER
            : strcmp(scheme, "first") == 0 ? TN_PIECE_FIRST
                                           : 0;
  if (*places || strcmp(scheme, "never") == 0) return TIN_OK;
  return tin_fail(TIN_ERR_UNSUPPORTED, "the prepend_scheme %s is not supported", scheme);
}

static tin_status metaspace(reader *r) {
  tn_str mark;
  int places;
  TN_TRY(text(r, "replacement", TN_METASPACE, &mark));
  TN_TRY(prepend_scheme(r, &places));
  TN_TRY(add(r, (tn_text_step){TN_TEXT_REPLACE, mark, {tn_str_of(" ")}}));
  if (places) TN_TRY(add(r, (tn_text_step){TN_TEXT_ENSURE_PREFIX, mark, .only = places}));
  if (!flag(r, "split", true)) return TIN_OK;
  return add(r, (tn_text_step){TN_TEXT_SPLIT, .pattern = {mark}, .behavior = TN_SPLIT_MERGED_WITH_NEXT});
}

/* Decoders. Their steps take one token at a time, even where the file has joined the tokens by then. A step is refused
 * if that would change its result. */

static tin_status refuse_joined(const reader *r) {
  return tin_fail(TIN_ERR_UNSUPPORTED, "the decoder %s is not supported after one that joins tokens",
                  choice(r, "type", ""));
}

static tin_status fuse(reader *r) {
  r->is_fused = true;
  return TIN_OK;
}

static tin_status byte_fallback(reader *r) {
  r->has_bytes = true;
  return r->is_fused ? refuse_joined(r) : add_kind(r, TN_TEXT_BYTE_FALLBACK);
}

static tin_status read_bytes(reader *r) {
  if (r->is_fused) return refuse_joined(r);
  r->is_fused = r->has_bytes = true;
  return add_kind(r, TN_TEXT_READ_BYTES);
}

static tin_status replace_in_tokens(reader *r) {
  TN_TRY(replace(r));
  tn_text_pattern pattern = r->steps->at[r->steps->count - 1].pattern;
  bool may_span_tokens = pattern.code || tn_utf8_count(pattern.literal) > 1;
  return may_span_tokens && (r->is_fused || r->has_bytes) ? refuse_joined(r) : TIN_OK;
}

static tin_status strip_tokens(reader *r) {
  tn_text_step step = {TN_TEXT_REMOVE_PREFIX, .only = r->is_fused ? TN_PIECE_FIRST : 0};
  TN_TRY(text(r, "content", NULL, &step.text));
  int start = tn_json_index(setting(r, "start")), stop = tn_json_index(setting(r, "stop"));
  if (start > 1 || stop > 0)
    return tin_fail(TIN_ERR_UNSUPPORTED, "the decoder Strip is not supported with start %d and stop %d", start, stop);
  return start == 1 ? add(r, step) : TIN_OK;
}

static tin_status restore_spaces(reader *r) {
  tn_str mark;
  int places;
  TN_TRY(r->is_fused ? refuse_joined(r) : text(r, "replacement", TN_METASPACE, &mark));
  TN_TRY(prepend_scheme(r, &places));
  if (places) TN_TRY(add_literal_replace(r, mark, "", TN_PIECE_FIRST));
  return add_literal_replace(r, mark, " ", 0);
}

static tin_status end_words(reader *r) {
  tn_str suffix;
  TN_TRY(r->is_fused ? refuse_joined(r) : text(r, "suffix", "</w>", &suffix));
  TN_TRY(add_literal_replace(r, suffix, "", TN_PIECE_LAST));
  return add_literal_replace(r, suffix, " ", 0);
}

static tin_status join_word_pieces(reader *r) {
  static const char *const cleanups[][2] = {
      {" .", "."},   {" ?", "?"},           {" !", "!"},   {" ,", ","},     {" ' ", "'"},    {" n't", "n't"},
      {" 'm", "'m"}, {" do not", " don't"}, {" 's", "'s"}, {" 've", "'ve"}, {" 're", "'re"},
  };
  tn_text_step step = {TN_TEXT_TOGGLE_PREFIX, .only = TN_PIECE_LATER};
  TN_TRY(r->is_fused ? refuse_joined(r) : text(r, "prefix", "##", &step.text));
  TN_TRY(add(r, step));
  for (int i = 0; i < TN_COUNT(cleanups) && flag(r, "cleanup", true); i++)
    TN_TRY(add_literal_replace(r, tn_str_of(cleanups[i][0]), cleanups[i][1], 0));
  return TIN_OK;
}

/* The tables. */

typedef struct part_kind {
  const char *name;
  tin_status (*read)(reader *r); /* NULL if it is one step with no settings */
  tn_text_step_kind step;
} part_kind;

static const part_kind normalizers[] = {
    {"BertNormalizer", bert_normalizer},
    {"ByteLevel", .step = TN_TEXT_SPELL_BYTES},
    {"Lowercase", .step = TN_TEXT_LOWER_CASE},
    {"NFC", .step = TN_TEXT_NFC},
    {"NFD", .step = TN_TEXT_NFD},
    {"NFKC", .step = TN_TEXT_NFKC},
    {"NFKD", .step = TN_TEXT_NFKD},
    {"Nmt", nmt},
    {"Precompiled", precompiled},
    {"Prepend", prepend},
    {"Replace", replace},
    {"Strip", strip_spaces},
    {"StripAccents", strip_accents},
    {0},
};

static const part_kind pre_tokenizers[] = {
    {"BertPreTokenizer", bert_pre_tokenizer},
    {"ByteLevel", byte_level},
    {"CharDelimiterSplit", split_at_delimiter},
    {"Digits", digits},
    {"Metaspace", metaspace},
    {"Punctuation", punctuation},
    {"Split", split},
    {"Whitespace", split_words},
    {"WhitespaceSplit", split_at_spaces},
    {0},
};

static const part_kind decoders[] = {
    {"BPEDecoder", end_words},
    {"ByteFallback", byte_fallback},
    {"ByteLevel", read_bytes},
    {"Fuse", fuse},
    {"Metaspace", restore_spaces},
    {"Replace", replace_in_tokens},
    {"Strip", strip_tokens},
    {"WordPiece", join_word_pieces},
    {0},
};

typedef struct stage {
  const char *name, *sequence_key;
  const part_kind *kinds;
} stage;

static tin_status read_part(reader *r, const stage *s, const json_t *part) {
  if (!part || json_is_null(part)) return TIN_OK;
  r->settings = part;
  const char *name = choice(r, "type", "with no type");
  if (strcmp(name, "Sequence") == 0) {
    const json_t *parts = setting(r, s->sequence_key);
    if (!json_is_array(parts)) return tin_fail(TIN_ERR_FORMAT, "its Sequence has no \"%s\"", s->sequence_key);
    for (size_t i = 0; i < json_array_size(parts); i++) TN_TRY(read_part(r, s, json_array_get(parts, i)));
    return TIN_OK;
  }
  for (const part_kind *kind = s->kinds; kind->name; kind++)
    if (strcmp(name, kind->name) == 0) return kind->read ? kind->read(r) : add_kind(r, kind->step);
  return tin_fail(TIN_ERR_UNSUPPORTED, "the %s %s is not supported", s->name, name);
}

tin_status tn_tokenizer_read_steps(tin_tokenizer *t, const json_t *description) {
  static const stage stages[] = {{"normalizer", "normalizers", normalizers},
                                 {"pre_tokenizer", "pretokenizers", pre_tokenizers},
                                 {"decoder", "decoders", decoders}};
  tn_text_steps *steps[] = {&t->normalizer, &t->pre_tokenizer, &t->decoder};
  for (int i = 0; i < TN_COUNT(stages); i++)
    TN_TRY(read_part(&(reader){&t->arena, steps[i]}, &stages[i], json_object_get(description, stages[i].name)));
  if (json_is_object(json_object_get(description, "decoder"))) return TIN_OK;
  return tn_text_steps_add(&t->decoder, (tn_text_step){TN_TEXT_PREPEND, tn_str_of(" "), .only = TN_PIECE_LATER}, NULL);
}
