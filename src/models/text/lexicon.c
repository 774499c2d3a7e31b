/* Linear probing in a table that is at most half full. The hash takes a byte at a time, so that each prefix of a text
 * costs one probe. */
#include "models/text/lexicon.h"

typedef struct tn_lexicon_slot {
  tn_str spelling; /* empty in a free slot */
  uint32_t hash;
  int token;
} slot;

static uint32_t extend_hash(uint32_t hash, char byte) { return (hash ^ (uint8_t)byte ^ 0x811c9dc5) * 0x01000193; }

static uint32_t hash_of(tn_str spelling) {
  uint32_t hash = 0;
  for (size_t i = 0; i < spelling.length; i++) hash = extend_hash(hash, spelling.at[i]);
  return hash;
}

static slot *probe(const tn_lexicon *lexicon, tn_str spelling, uint32_t hash) {
  for (size_t i = tn_mix(hash, 0);; i++) {
    slot *found = &lexicon->slots[i & (lexicon->capacity - 1)];
    if (!found->spelling.length || (found->hash == hash && tn_str_equal(found->spelling, spelling))) return found;
  }
}

static bool grow(tn_lexicon *lexicon) {
  size_t old_capacity = lexicon->capacity, capacity = TN_MAX(4 * old_capacity, 64);
  slot *old = lexicon->slots, *slots = TN_NEW(slot, capacity);
  if (!slots) return false;
  lexicon->slots = slots;
  lexicon->capacity = capacity;
  for (size_t i = 0; i < old_capacity; i++)
    if (old[i].spelling.length) *probe(lexicon, old[i].spelling, old[i].hash) = old[i];
  tn_free(old);
  return true;
}

bool tn_lexicon_set(tn_lexicon *lexicon, tn_str spelling, int token) {
  if (!spelling.length) return true;
  if (2 * lexicon->count >= lexicon->capacity && !grow(lexicon)) return false;
  uint32_t hash = hash_of(spelling);
  slot *found = probe(lexicon, spelling, hash);
  lexicon->count += !found->spelling.length;
  *found = (slot){spelling, hash, token};
  lexicon->longest = TN_MAX(lexicon->longest, spelling.length);
  lexicon->starts[(uint8_t)spelling.at[0]] = true;
  return true;
}

int tn_lexicon_get(const tn_lexicon *lexicon, tn_str spelling) {
  if (!spelling.length || spelling.length > lexicon->longest) return -1;
  const slot *found = probe(lexicon, spelling, hash_of(spelling));
  return found->spelling.length ? found->token : -1;
}

bool tn_lexicon_next_prefix(const tn_lexicon *lexicon, tn_str text, tn_prefix *prefix) {
  if (!text.length || !lexicon->starts[(uint8_t)text.at[0]]) return false;
  while (prefix->length < TN_MIN(text.length, lexicon->longest)) {
    prefix->hash = extend_hash(prefix->hash, text.at[prefix->length++]);
    if (prefix->length < text.length && tn_utf8_continues(text.at[prefix->length])) continue;
    const slot *found = probe(lexicon, tn_str_part(text, 0, prefix->length), prefix->hash);
    prefix->token = found->token;
    if (found->spelling.length) return true;
  }
  return false;
}

void tn_lexicon_free(tn_lexicon *lexicon) {
  tn_free(lexicon->slots);
  *lexicon = (tn_lexicon){0};
}
