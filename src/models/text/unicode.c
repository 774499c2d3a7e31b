/* Stretches of UTF-8 text, and their characters. */
#include "models/text/unicode.h"

#include "models/text/unicode_tables.h"

#include <stdlib.h>
#include <utf8proc.h>

size_t tn_str_find(tn_str text, size_t start, tn_str part) {
  const char *found = memmem(text.at + start, text.length - start, part.at, part.length);
  return found ? (size_t)(found - text.at) : SIZE_MAX;
}

tn_str tn_str_copy(tn_arena *arena, tn_str text) {
  char *copy = tn_arena_alloc(arena, text.length + 1, 1);
  return copy ? (tn_str){memcpy(copy, text.at, text.length), text.length} : (tn_str){0};
}

void tn_str_drop(tn_text *text, size_t length) {
  if (!length) return;
  text->length -= length;
  memmove(text->at, text->at + length, text->length + 1);
}

size_t tn_utf8_count(tn_str text) {
  size_t count = 0;
  for (size_t i = 0; i < text.length; i++) count += !tn_utf8_continues(text.at[i]);
  return count;
}

int32_t tn_utf8_code(tn_str text, size_t at) {
  int32_t code;
  return utf8proc_iterate((const uint8_t *)text.at + at, (utf8proc_ssize_t)(text.length - at), &code) > 0 ? code : -1;
}

void tn_utf8_add(tn_text *text, int32_t code) {
  uint8_t bytes[4];
  tn_text_add_bytes(text, bytes, (size_t)utf8proc_encode_char(code, bytes));
}

/* How many bytes at `at` could start a character, and in `needed` how many that character has: Unicode's table 3-7. */
static size_t well_formed_bytes(tn_str text, size_t at, size_t *needed) {
  const uint8_t *bytes = (const uint8_t *)text.at + at, first = bytes[0];
  *needed = first < 0x80 ? 1 : first < 0xe0 ? 2 : first < 0xf0 ? 3 : 4;
  if (first >= 0x80 && (first < 0xc2 || first > 0xf4)) return 0;

  uint8_t least = first == 0xe0 ? 0xa0 : first == 0xf0 ? 0x90 : 0x80;
  uint8_t most = first == 0xed ? 0x9f : first == 0xf4 ? 0x8f : 0xbf;
  size_t found = 1;
  for (; found < *needed && at + found < text.length && bytes[found] >= least && bytes[found] <= most; found++)
    least = 0x80, most = 0xbf;
  return found;
}

size_t tn_utf8_valid(tn_str text) {
  size_t at = 0, needed;
  while (at < text.length && well_formed_bytes(text, at, &needed) == needed) at += needed;
  return at;
}

size_t tn_utf8_add_repaired(tn_text *text, tn_str bytes, bool is_end) {
  for (size_t at = 0, needed;;) {
    size_t valid = tn_utf8_valid(tn_str_from(bytes, at));
    tn_text_add_bytes(text, bytes.at + at, valid);
    if ((at += valid) == bytes.length) return at;

    size_t partial = well_formed_bytes(bytes, at, &needed);
    if (at + partial == bytes.length && !is_end) return at;
    tn_utf8_add(text, 0xfffd);
    at += TN_MAX(partial, 1);
  }
}

bool tn_is_white_space(int32_t code) {
  if (code < 0x80) return code == ' ' || (code >= '\t' && code <= '\r');
  utf8proc_category_t category = utf8proc_category(code);
  return code == 0x85 || (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

static int32_t lower_case(int32_t code) {
  for (const tn_case_pair *pair = tn_recent_cases; pair->upper && pair->upper <= code; pair++)
    if (pair->upper == code) return pair->lower;
  return utf8proc_tolower(code);
}

void tn_add_lower_case(tn_text *result, tn_str text) {
  for (size_t at = 0; at < text.length; at = tn_utf8_next(text, at)) {
    int32_t code = tn_utf8_code(text, at);
    if (code < 0)
      tn_text_add_bytes(result, text.at + at, 1);
    else
      tn_utf8_add(result, lower_case(code));
    if (code == 0x130) tn_utf8_add(result, 0x307); /* the only letter that becomes two: İ keeps its dot */
  }
}

/* Normal forms. utf8proc_map would do, but it orders combining marks in quadratic time. */

typedef TN_LIST(int32_t) code_list;
enum { CODE_BITS = 21, POSITION_BITS = 31, LONGEST_DECOMPOSITION = 18 };

static int compare_to_range(const void *code, const void *range) {
  int32_t wanted = *(const int32_t *)code;
  return (wanted > ((const tn_code_range *)range)->last) - (wanted < ((const tn_code_range *)range)->first);
}

static bool is_left_alone(int32_t code) {
  const tn_code_range *ranges = tn_not_normalized.ranges;
  return code >= ranges->first &&
         bsearch(&code, ranges, (size_t)tn_not_normalized.count, sizeof *ranges, compare_to_range);
}

static int combining_class(int32_t code) {
  int class = utf8proc_get_property(code)->combining_class;
  return class && !is_left_alone(code) ? class : 0;
}

static int compare_keys(const void *a, const void *b) {
  uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;
  return (x > y) - (x < y);
}

/* A stable sort by combining class. */
static bool order_marks(int32_t *marks, int count) {
  uint64_t *keys = TN_NEW(uint64_t, count);
  if (!keys) return false;
  for (int i = 0; i < count; i++)
    keys[i] = ((uint64_t)combining_class(marks[i]) << POSITION_BITS | (uint64_t)i) << CODE_BITS | (uint64_t)marks[i];
  qsort(keys, (size_t)count, sizeof *keys, compare_keys);
  for (int i = 0; i < count; i++) marks[i] = (int32_t)(keys[i] & ((1 << CODE_BITS) - 1));
  tn_free(keys);
  return true;
}

static bool decompose(code_list *codes, tn_str text, bool is_compatible) {
  utf8proc_option_t options = UTF8PROC_DECOMPOSE | (is_compatible ? UTF8PROC_COMPAT : 0);
  for (size_t at = 0; at < text.length; at = tn_utf8_next(text, at)) {
    int32_t code = tn_utf8_code(text, at), parts[LONGEST_DECOMPOSITION] = {code};
    utf8proc_ssize_t count =
        is_left_alone(code) ? 1 : utf8proc_decompose_char(code, parts, TN_COUNT(parts), options, NULL);
    for (int i = 0; i < TN_MIN(count, TN_COUNT(parts)); i++)
      if (!TN_PUSH(codes, parts[i])) return false;
  }
  for (int start = 0, end; start < codes->count; start = end + 1) {
    for (end = start; end < codes->count && combining_class(codes->at[end]);) end++;
    if (end - start > 1 && !order_marks(codes->at + start, end - start)) return false;
  }
  return true;
}

void tn_add_normal_form(tn_text *result, tn_str text, bool is_compatible, bool is_composed) {
  code_list codes = {0};
  if (!decompose(&codes, text, is_compatible)) result->failed = true;
  for (int start = 0, end; start < codes.count; start = end) {
    /* utf8proc 2.8 would swallow the vowel U+11A7 after a syllable. It composes with nothing, so cut before it. */
    for (end = start + 1; end < codes.count && codes.at[end] != 0x11a7; end++)
      if (is_composed && (is_left_alone(codes.at[end - 1]) || is_left_alone(codes.at[end]))) break;
    utf8proc_ssize_t count = end - start;
    if (is_composed) count = utf8proc_normalize_utf32(codes.at + start, count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    for (int i = 0; i < count; i++) tn_utf8_add(result, codes.at[start + i]);
  }
  tn_free(codes.at);
}
