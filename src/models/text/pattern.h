/* What a tokenizer looks for in a text: a literal, or a regular expression as tokenizer.json spells one. */
#ifndef TN_TEXT_PATTERN_H
#define TN_TEXT_PATTERN_H

#include "models/text/unicode.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

typedef struct tn_text_pattern {
  tn_str literal;
  pcre2_code *code; /* NULL for a literal */
} tn_text_pattern;

/* Compiles an expression in the syntax of Oniguruma, which the `tokenizers` package uses. Fails with
 * TIN_ERR_UNSUPPORTED where PCRE2 would take it to mean something else. Free it with pcre2_code_free. */
pcre2_code *tn_regex_compile(tn_str source);

/* One thread's memory for matching. */
typedef struct tn_matcher {
  pcre2_match_data *match;
  pcre2_match_context *limits;
  tin_status status; /* of the first search that failed; all later ones find nothing */
} tn_matcher;
tin_status tn_matcher_open(tn_matcher *matcher);
void tn_matcher_close(tn_matcher *matcher);

typedef struct tn_occurrence {
  size_t start, end;
  bool is_found;
} tn_occurrence;
/* Moves `occurrence`, which starts as {0}, to the next one; false if there is none. An expression needs valid UTF-8. */
bool tn_next_occurrence(tn_matcher *matcher, const tn_text_pattern *pattern, tn_str text, tn_occurrence *occurrence);

#endif
