/* SentencePiece's precompiled_charsmap: the size of a trie in 4 bytes, the trie, and the replacements, each of which
 * ends in a zero byte. The trie is a double array of 32-bit units in the layout of the Darts-clone library. */
#include "models/text/steps.h"

#include <utf8proc.h>

enum { UNIT = 4, SHORT_CLUSTER = 5 };

static uint32_t word_at(tn_str map, size_t position) {
  uint32_t word;
  memcpy(&word, map.at + UNIT * position, UNIT);
  return word;
}

/* Outside the trie, a unit whose label matches no byte. */
static uint32_t unit_at(tn_str map, size_t node) {
  return node < word_at(map, 0) / UNIT ? word_at(map, 1 + node) : ~0u;
}
static uint32_t label_of(uint32_t unit) { return unit & 0x800000ff; }
static uint32_t offset_of(uint32_t unit) { return unit >> 10 << (unit & 0x200 ? 8 : 0); }
static bool has_leaf(uint32_t unit) { return unit & 0x100; }

static tn_str replacements_of(tn_str map) { return tn_str_from(map, UNIT + (size_t)word_at(map, 0)); }

tin_status tn_character_map_check(tn_str map) {
  bool fits = map.length > UNIT && word_at(map, 0) < map.length - UNIT && map.at[map.length - 1] == '\0';
  if (fits && tn_utf8_valid(replacements_of(map)) == replacements_of(map).length) return TIN_OK;
  return tin_fail(TIN_ERR_FORMAT, "its precompiled_charsmap is damaged");
}

/* The replacement of the shortest key that `text` starts with; NULL if there is none. */
static const char *look_up(tn_str map, tn_str text) {
  size_t node = offset_of(unit_at(map, 0));
  for (size_t i = 0; i < text.length && text.at[i]; i++) {
    node ^= (uint8_t)text.at[i];
    uint32_t unit = unit_at(map, node);
    if (label_of(unit) != (uint8_t)text.at[i]) return NULL;
    node ^= offset_of(unit);
    if (!has_leaf(unit)) continue;

    tn_str replacements = replacements_of(map);
    size_t start = unit_at(map, node) & 0x7fffffff;
    return start < replacements.length && !tn_utf8_continues(replacements.at[start]) ? replacements.at + start : NULL;
  }
  return NULL;
}

/* As in the `tokenizers` package, a short grapheme cluster is replaced whole, and any other a character at a time. */
static void add_cluster(tn_text *result, tn_str map, tn_str cluster) {
  const char *whole = cluster.length <= SHORT_CLUSTER ? look_up(map, cluster) : NULL;
  if (whole) tn_str_add(result, tn_str_of(whole));
  for (size_t at = 0; !whole && at < cluster.length; at = tn_utf8_next(cluster, at)) {
    tn_str character = tn_str_part(cluster, at, tn_utf8_next(cluster, at));
    const char *replacement = look_up(map, character);
    tn_str_add(result, replacement ? tn_str_of(replacement) : character);
  }
}

/* The marks of Unicode 16 and 17 that fit in a short cluster, which an older utf8proc does not know, act as others do.
 */
static int32_t code_for_clusters(tn_str text, size_t at) {
  int32_t code = tn_utf8_code(text, at);
  bool is_recent_mark = code == 0x897 || (code >= 0x1acf && code <= 0x1add) || (code >= 0x1ae0 && code <= 0x1aeb);
  return is_recent_mark ? 0x301 : code;
}

void tn_character_map_apply(tn_text *result, tn_str map, tn_str text) {
  int32_t state = 0;
  for (size_t start = 0, at = 0, next; at < text.length; at = next) {
    next = tn_utf8_next(text, at);
    if (next < text.length &&
        !utf8proc_grapheme_break_stateful(code_for_clusters(text, at), code_for_clusters(text, next), &state))
      continue;
    add_cluster(result, map, tn_str_part(text, start, next));
    start = next;
  }
}
