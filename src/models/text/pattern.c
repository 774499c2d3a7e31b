/* Oniguruma and PCRE2 agree on most of their syntax. The rest is respelled or refused. */
#include "models/text/pattern.h"

#include "models/text/unicode_tables.h"

#define SPACES "\\t-\\r\\x{85}\\p{Z}"
#define WORD_CHARACTERS                                                                                                \
  "\\p{L}\\p{M}\\p{Nd}\\p{Nl}\\p{Pc}\\x{24b6}-\\x{24e9}\\x{1f130}-\\x{1f149}\\x{1f150}-\\x{1f169}\\x{1f170}-\\x{"      \
  "1f189}"
#define LATIN_NUMBERS "\\xb2\\xb3\\xb9\\xbc-\\xbe" /* such as ² and ½, which count only outside a class */
#define WORD "[" WORD_CHARACTERS LATIN_NUMBERS "]"

/* PCRE2 takes U+180E for a space, and no marks for parts of a word. NULL is a refusal. */
static const struct respelling {
  const char *source, *outside, *inside; /* of a class in brackets */
} respellings[] = {
    {"\\s", "[" SPACES "]", SPACES},
    {"\\S", "[^" SPACES "]", "\\S\\x{180e}"},
    {"\\w", WORD, WORD_CHARACTERS},
    {"\\W", "[^" WORD_CHARACTERS LATIN_NUMBERS "]", NULL},
    {"\\d", "[\\p{Nd}]", "\\p{Nd}"},
    {"\\D", "[^\\p{Nd}]", "\\D"},
    {"\\b", "(?:(?<=" WORD ")(?!" WORD ")|(?<!" WORD ")(?=" WORD "))", "\\x08"},
    {"\\h", "[0-9a-fA-F]", "0-9a-fA-F"},
    {"\\v", "\\x0b", "\\x0b"},
    {"\\B"},
    {"\\H"},
    {"\\Q"},
    {"\\y"},
    {"[:"},
    {"[^", "[^", NULL},
    {"&&", "&&", NULL},
    {"{,", "{0,", "{,"},
    {"(?m", NULL, "(?m"},
    {"(?x", NULL, "(?x"},
};

/* Appends the property `name` as the inside of a class. By itself, a script's name would also take in the characters
 * that it shares with others. */
static void add_property(tn_text *result, tn_str name) {
  if (!tn_str_starts(name, tn_str_of("own_")))
    tn_text_add(result, "\\p{%s%.*s}", name.length > 2 ? "sc:" : "", TN_SHOWN(name));
  for (const tn_code_class *class = tn_code_classes; class->name; class ++) {
    bool is_part = name.length == 1 && strlen(class->name) == 2 && class->name[0] == name.at[0];
    for (int i = 0; (is_part || tn_str_is(name, class->name)) && i < class->count; i++)
      tn_text_add(result, "\\x{%x}-\\x{%x}", (unsigned)class->ranges[i].first, (unsigned)class->ranges[i].last);
  }
}

/* Appends one of the spellings above, whose properties all stand inside a class. */
static void add_spelling(tn_text *result, tn_str spelling) {
  for (size_t start; (start = tn_str_find(spelling, 0, tn_str_of("\\p{"))) != SIZE_MAX;) {
    size_t end = tn_str_find(spelling, start, tn_str_of("}"));
    tn_str_add(result, tn_str_part(spelling, 0, start));
    add_property(result, tn_str_part(spelling, start + 3, end));
    spelling = tn_str_from(spelling, end + 1);
  }
  tn_str_add(result, spelling);
}

/* Appends PCRE2's spelling of what `rest` starts with, and returns how long that was; 0 for a refusal. `depth` counts
 * the open brackets. */
static size_t respell(tn_text *result, tn_str rest, int *depth) {
  for (const struct respelling *r = respellings; r < respellings + TN_COUNT(respellings); r++) {
    if (!tn_str_starts(rest, tn_str_of(r->source))) continue;
    const char *spelling = *depth ? r->inside : r->outside;
    if (spelling) add_spelling(result, tn_str_of(spelling));
    *depth += r->source[0] == '[';
    return spelling ? strlen(r->source) : 0;
  }

  size_t length = TN_MIN(rest.at[0] == '\\' ? 2 : 1, rest.length), brace = tn_str_find(rest, 0, tn_str_of("}"));
  bool is_escape = length == 2, has_braces = is_escape && brace != SIZE_MAX && rest.at[2] == '{';
  if (is_escape && rest.at[1] == 'u' && rest.length >= 6) {
    tn_text_add(result, "\\x{%.4s}", rest.at + 2);
    return 6;
  }
  if (has_braces && (rest.at[1] | 0x20) == 'p' && brace > 3) {
    bool has_caret = rest.at[3] == '^', is_negated = (rest.at[1] == 'P') != has_caret;
    tn_str name = tn_str_part(rest, 3 + has_caret, brace);
    if (*depth && is_negated) { /* a class cannot take characters away, so this has PCRE2's own */
      tn_text_add(result, "\\P{%s%.*s}", name.length > 2 ? "sc:" : "", TN_SHOWN(name));
      return brace + 1;
    }
    if (!*depth) tn_str_add(result, tn_str_of(is_negated ? "[^" : "["));
    add_property(result, name);
    if (!*depth) tn_str_add(result, tn_str_of("]"));
    return brace + 1;
  }
  if (has_braces && strchr("pPx", rest.at[1]))
    length = brace + 1;
  else if (!*depth && tn_str_starts(rest, tn_str_of("}+")))
    return 0; /* repeats there, and is possessive here */

  /* A class within a class adds its characters. */
  bool is_nested = (rest.at[0] == '[' && (*depth)++ > 0) || (rest.at[0] == ']' && *depth > 0 && --*depth > 0);
  if (!is_nested) tn_str_add(result, tn_str_part(rest, 0, length));
  return length;
}

static pcre2_code *compile(tn_str source, tn_str respelled) {
  int error;
  size_t offset;
  uint32_t options = PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
  pcre2_code *code = pcre2_compile((PCRE2_SPTR)respelled.at, respelled.length, options, &error, &offset, NULL);
  if (!code) {
    PCRE2_UCHAR reason[128];
    pcre2_get_error_message(error, reason, sizeof reason);
    return tn_fail(TIN_ERR_UNSUPPORTED, "the pattern %.*s is not supported: %s", TN_SHOWN(source), reason);
  }
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE); /* where it cannot, pcre2_match interprets */
  return code;
}

pcre2_code *tn_regex_compile(tn_str source) {
  tn_text respelled = {0};
  int depth = 0;
  size_t at = 0, taken = 1;
  while (at < source.length && (taken = respell(&respelled, tn_str_from(source, at), &depth))) at += taken;
  if (!taken)
    tin_fail(TIN_ERR_UNSUPPORTED, "the pattern %.*s is not supported, at %.2s", TN_SHOWN(source), source.at + at);
  pcre2_code *code = taken && !respelled.failed ? compile(source, tn_str_in(&respelled)) : NULL;
  tn_text_free(&respelled);
  return code;
}

tin_status tn_matcher_open(tn_matcher *matcher) {
  *matcher = (tn_matcher){pcre2_match_data_create(1, NULL), pcre2_match_context_create(NULL)};
  if (!matcher->match || !matcher->limits) return tin_fail(TIN_ERR_MEMORY, "out of memory for a pattern's match");
  pcre2_set_match_limit(matcher->limits, 1u << 30); /* the default is reached by one long run of spaces */
  return TIN_OK;
}

void tn_matcher_close(tn_matcher *matcher) {
  pcre2_match_data_free(matcher->match);
  pcre2_match_context_free(matcher->limits);
}

static bool search(tn_matcher *matcher, const tn_text_pattern *pattern, tn_str text, size_t from,
                   tn_occurrence *found) {
  if (!pattern->code) {
    size_t start = pattern->literal.length ? tn_str_find(text, from, pattern->literal) : SIZE_MAX;
    *found = (tn_occurrence){start, start + pattern->literal.length, true};
    return start != SIZE_MAX;
  }

  /* To check the UTF-8 again at each search would take quadratic time. */
  uint32_t options = PCRE2_NO_UTF_CHECK;
  PCRE2_SPTR subject = (PCRE2_SPTR)text.at;
  int result = pcre2_match(pattern->code, subject, text.length, from, options, matcher->match, matcher->limits);
  if (result == PCRE2_ERROR_JIT_STACKLIMIT) /* the interpreter backtracks on the heap */
    result =
        pcre2_match(pattern->code, subject, text.length, from, options | PCRE2_NO_JIT, matcher->match, matcher->limits);
  if (result < 0 && result != PCRE2_ERROR_NOMATCH) {
    PCRE2_UCHAR reason[128];
    pcre2_get_error_message(result, reason, sizeof reason);
    matcher->status = tin_fail(TIN_ERR_VALUE, "a pattern of the tokenizer failed on this text: %s", reason);
  }
  const size_t *bounds = pcre2_get_ovector_pointer(matcher->match);
  if (result >= 0) *found = (tn_occurrence){bounds[0], bounds[1], true};
  return result >= 0;
}

bool tn_next_occurrence(tn_matcher *matcher, const tn_text_pattern *pattern, tn_str text, tn_occurrence *occurrence) {
  tn_occurrence last = *occurrence;
  if (matcher->status != TIN_OK || !search(matcher, pattern, text, last.end, occurrence)) return false;
  if (!last.is_found || occurrence->end > last.end) return true;
  /* An empty match does not count where the last one ended. */
  return last.end < text.length && search(matcher, pattern, text, tn_utf8_next(text, last.end), occurrence);
}
