/* Stretches of UTF-8 text, and their characters. */
#ifndef TN_TEXT_UNICODE_H
#define TN_TEXT_UNICODE_H

#include "base/containers.h"

#include <string.h>

/* Borrowed bytes, which may hold zeros and need not end in one. */
typedef struct tn_str {
  const char *at;
  size_t length;
} tn_str;

/* What tin_tokenizer_escape puts into a special token. The functions here take it for a character. */
#define TN_ESCAPE "\xff"
/* What SentencePiece writes for a space. */
#define TN_METASPACE "\xe2\x96\x81"
/* The arguments of "%.*s". Messages show only the start of what a file gave. */
#define TN_SHOWN(text) (int)TN_MIN((text).length, 200), (text).at

static inline tn_str tn_str_of(const char *text) { return (tn_str){text, strlen(text)}; }
static inline tn_str tn_str_in(const tn_text *text) { return (tn_str){text->length ? text->at : "", text->length}; }
static inline tn_str tn_str_part(tn_str text, size_t start, size_t end) {
  return (tn_str){text.at + start, end - start};
}
static inline tn_str tn_str_from(tn_str text, size_t start) { return tn_str_part(text, start, text.length); }
static inline bool tn_str_starts(tn_str text, tn_str start) {
  return text.length >= start.length && memcmp(text.at, start.at, start.length) == 0;
}
static inline bool tn_str_ends(tn_str text, tn_str end) {
  return text.length >= end.length && tn_str_starts(tn_str_from(text, text.length - end.length), end);
}
static inline bool tn_str_equal(tn_str a, tn_str b) { return a.length == b.length && tn_str_starts(a, b); }
static inline bool tn_str_is(tn_str a, const char *b) { return tn_str_equal(a, tn_str_of(b)); }
/* Where `part` first occurs from `start` on; SIZE_MAX if nowhere. */
size_t tn_str_find(tn_str text, size_t start, tn_str part);
/* A copy that ends in a zero byte. Its `at` is NULL if memory ran out. */
tn_str tn_str_copy(tn_arena *arena, tn_str text);
static inline void tn_str_add(tn_text *text, tn_str more) { tn_text_add_bytes(text, more.at, more.length); }
/* Removes the first `length` bytes. */
void tn_str_drop(tn_text *text, size_t length);

static inline bool tn_utf8_continues(char byte) { return (byte & 0xc0) == 0x80; }
/* Where the character that starts at `at` ends. */
static inline size_t tn_utf8_next(tn_str text, size_t at) {
  do at++;
  while (at < text.length && tn_utf8_continues(text.at[at]));
  return at;
}
/* Where the character that ends at `at` starts. */
static inline size_t tn_utf8_previous(tn_str text, size_t at) {
  do at--;
  while (at > 0 && tn_utf8_continues(text.at[at]));
  return at;
}
size_t tn_utf8_count(tn_str text);
/* The code point that starts at `at`; negative if the bytes there make none. */
int32_t tn_utf8_code(tn_str text, size_t at);
void tn_utf8_add(tn_text *text, int32_t code);
/* How many of the first bytes are whole characters. */
size_t tn_utf8_valid(tn_str text);
/* Appends `bytes` with U+FFFD for each maximal part that makes no character, as Unicode recommends. Unless `is_end`,
 * leaves out a last character that more bytes could complete. Returns how many bytes it took. */
size_t tn_utf8_add_repaired(tn_text *text, tn_str bytes, bool is_end);

/* Unicode's White_Space. */
bool tn_is_white_space(int32_t code);
/* Appends `text` in NFD, NFKD, NFC or NFKC. */
void tn_add_normal_form(tn_text *result, tn_str text, bool is_compatible, bool is_composed);
/* Appends `text` in lower case, one character at a time, whatever its neighbours. */
void tn_add_lower_case(tn_text *result, tn_str text);

#endif
