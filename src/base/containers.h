/* Arenas, lists, hash maps, text and digests. Each starts as {0}. */
#ifndef TN_CONTAINERS_H
#define TN_CONTAINERS_H

#include "base/base.h"

/* Many small allocations that are freed together. */
typedef struct tn_arena {
  struct tn_arena_block *blocks;
} tn_arena;
void *tn_arena_alloc(tn_arena *arena, size_t count, size_t size); /* zeroed; not NULL for a count of 0 */
void tn_arena_free(tn_arena *arena);
#define TN_ARENA_NEW(arena, type, count) ((type *)tn_arena_alloc(arena, (size_t)(count), sizeof(type)))

/* A growing array. TN_PUSH gives false when memory runs out. Free it with tn_free(list.at). */
#define TN_LIST(type)                                                                                                  \
  struct {                                                                                                             \
    type *at;                                                                                                          \
    int count, capacity;                                                                                               \
  }
/* Enlarges the array that `at_pointer` points to; in `arena` if that is not NULL. */
bool tn_list_grow(tn_arena *arena, void *at_pointer, int *capacity, size_t size);
#define TN_ARENA_PUSH(arena, list, ...)                                                                                \
  (((list)->count < (list)->capacity || tn_list_grow(arena, &(list)->at, &(list)->capacity, sizeof(*(list)->at))) &&   \
   ((list)->at[(list)->count] = (__VA_ARGS__), ++(list)->count))
#define TN_PUSH(list, ...) TN_ARENA_PUSH(NULL, list, __VA_ARGS__)

/* From a pointer, or any other nonzero word, to a pointer. It cannot be walked, so no result depends on addresses. */
typedef struct tn_map {
  struct tn_map_slot *slots;
  size_t count, capacity;
} tn_map;
void *tn_map_get(const tn_map *map, const void *key); /* NULL if absent */
bool tn_map_set(tn_map *map, const void *key, void *value);
void tn_map_remove(tn_map *map, const void *key);
void tn_map_free(tn_map *map);

/* Growing text. Once memory has run out `failed` stays set and appends do nothing, so check once at the end. */
typedef struct tn_text {
  char *at; /* ends in NUL; NULL while empty */
  size_t length, capacity;
  bool failed;
} tn_text;
void tn_text_add(tn_text *text, const char *format, ...) __attribute__((format(printf, 2, 3)));
void tn_text_add_bytes(tn_text *text, const void *bytes, size_t length);
void tn_text_free(tn_text *text);

/* An ASCII letter, a digit or an underscore, in any locale. */
bool tn_is_word_character(char c);
/* Counts those that `text` starts with. */
size_t tn_word_length(const char *text);
bool tn_is_identifier(const char *text);

/* Stirs `value` into a 64-bit hash, for tables and orderings. */
static inline uint64_t tn_mix(uint64_t hash, uint64_t value) {
  __uint128_t product = (__uint128_t)(hash ^ value ^ 0x243f6a8885a308d3) * 0x9e3779b97f4a7c15;
  return (uint64_t)product ^ (uint64_t)(product >> 64);
}

/* A 128-bit hash, wide enough to stand for its input in a cache. It is the same in every process. */
typedef struct tn_digest {
  uint64_t word[2];
} tn_digest;
/* Two Feistel rounds: each step permutes the state, so no earlier input is ever forgotten. */
static inline void tn_digest_int(tn_digest *digest, uint64_t value) {
  digest->word[0] ^= value;
  digest->word[1] += tn_mix(digest->word[0], 0);
  digest->word[0] += tn_mix(digest->word[1], 0x13198a2e03707344);
}
void tn_digest_bytes(tn_digest *digest, const void *bytes, size_t length);
static inline bool tn_digest_equal(tn_digest a, tn_digest b) {
  return a.word[0] == b.word[0] && a.word[1] == b.word[1];
}

#endif
