/* Arenas, lists, hash maps, text and digests. */
#include "base/containers.h"

#include <limits.h>
#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Arenas. Blocks double in size up to a limit, so a small arena stays small and a large one takes few allocations. */

enum { FIRST_BLOCK = 960, LARGEST_BLOCK = 1 << 16 };

struct tn_arena_block {
  struct tn_arena_block *previous;
  size_t used, capacity;
  alignas(max_align_t) char bytes[];
};

void *tn_arena_alloc(tn_arena *arena, size_t count, size_t size) {
  size_t bytes;
  if (__builtin_mul_overflow(count, size, &bytes) || bytes > PTRDIFF_MAX)
    return tn_fail(TIN_ERR_MEMORY, "out of memory: cannot allocate %zu items of %zu bytes", count, size);
  bytes = (bytes + alignof(max_align_t) - 1) & ~(alignof(max_align_t) - 1);

  struct tn_arena_block *block = arena->blocks;
  if (!block || bytes > block->capacity - block->used) {
    size_t usual = block ? TN_MIN(2 * block->capacity, LARGEST_BLOCK) : FIRST_BLOCK;
    size_t capacity = TN_MAX(bytes, usual);
    block = tn_alloc(1, sizeof *block + capacity);
    if (!block) return NULL;
    block->previous = arena->blocks;
    block->capacity = capacity;
    arena->blocks = block;
  }
  block->used += bytes;
  return block->bytes + block->used - bytes;
}

void tn_arena_free(tn_arena *arena) {
  /* The arena itself may lie in one of its blocks. */
  struct tn_arena_block *block = arena->blocks;
  arena->blocks = NULL;
  while (block) {
    struct tn_arena_block *previous = block->previous;
    tn_free(block);
    block = previous;
  }
}

/* Lists. */

bool tn_list_grow(tn_arena *arena, void *at_pointer, int *capacity, size_t size) {
  if (*capacity > INT_MAX / 2) {
    tin_fail(TIN_ERR_MEMORY, "out of memory: a list cannot grow past %d items", *capacity);
    return false;
  }
  int larger = TN_MAX(2 * *capacity, arena ? 2 : 16); /* lists in arenas are many, and mostly short */
  void *items;
  memcpy(&items, at_pointer, sizeof items);
  void *moved = arena ? tn_arena_alloc(arena, (size_t)larger, size) : tn_realloc(items, (size_t)larger, size);
  if (!moved) return false;
  if (arena && items) memcpy(moved, items, (size_t)*capacity * size);
  memcpy(at_pointer, &moved, sizeof moved);
  *capacity = larger;
  return true;
}

/* Maps: linear probing in a table that is at most half full. */

struct tn_map_slot {
  const void *key;
  void *value;
};

/* Keys are mostly nodes, which are walked in about the order in which they were made. So those of one page get
 * neighbouring slots, and a large map misses the cache less often. */
static size_t home_of(const tn_map *map, const void *key) {
  uintptr_t address = (uintptr_t)key;
  return (tn_mix(0, address >> 12) + (address >> 7 & 31)) & (map->capacity - 1);
}

/* The slot that holds `key`, or the empty one where it belongs. */
static struct tn_map_slot *slot_of(const tn_map *map, const void *key) {
  size_t i = home_of(map, key);
  while (map->slots[i].key && map->slots[i].key != key) i = (i + 1) & (map->capacity - 1);
  return &map->slots[i];
}

static bool grow_map(tn_map *map) {
  tn_map larger = {.count = map->count, .capacity = TN_MAX(2 * map->capacity, 32)};
  larger.slots = TN_NEW(struct tn_map_slot, larger.capacity);
  if (!larger.slots) return false;
  for (size_t i = 0; i < map->capacity; i++)
    if (map->slots[i].key) *slot_of(&larger, map->slots[i].key) = map->slots[i];
  tn_free(map->slots);
  *map = larger;
  return true;
}

void *tn_map_get(const tn_map *map, const void *key) { return map->count ? slot_of(map, key)->value : NULL; }

bool tn_map_set(tn_map *map, const void *key, void *value) {
  struct tn_map_slot *slot = map->capacity ? slot_of(map, key) : NULL;
  if (!slot || !slot->key) {
    if (!slot || 2 * map->count >= map->capacity) {
      if (!grow_map(map)) return false;
      slot = slot_of(map, key);
    }
    map->count++;
  }
  *slot = (struct tn_map_slot){key, value};
  return true;
}

void tn_map_remove(tn_map *map, const void *key) {
  struct tn_map_slot *slot = map->count ? slot_of(map, key) : NULL;
  if (!slot || !slot->key) return;

  /* Later entries whose search passes over the hole move back into it. */
  size_t mask = map->capacity - 1, hole = (size_t)(slot - map->slots);
  for (size_t i = (hole + 1) & mask; map->slots[i].key; i = (i + 1) & mask) {
    size_t from_home = (i - home_of(map, map->slots[i].key)) & mask;
    if (from_home < ((i - hole) & mask)) continue;
    map->slots[hole] = map->slots[i];
    hole = i;
  }
  map->slots[hole] = (struct tn_map_slot){0};
  map->count--;
}

void tn_map_free(tn_map *map) {
  tn_free(map->slots);
  *map = (tn_map){0};
}

/* Text. */

/* Makes room for `extra` more characters and the NUL. */
static bool reserve_text(tn_text *text, size_t extra) {
  if (text->failed) return false;
  if (extra < text->capacity - text->length) return true;
  size_t capacity = TN_MAX(2 * text->capacity, text->length + extra + 128);
  char *moved = tn_realloc(text->at, capacity, 1);
  text->failed = !moved;
  if (!moved) return false;
  moved[text->length] = '\0';
  text->at = moved;
  text->capacity = capacity;
  return true;
}

void tn_text_add(tn_text *text, const char *format, ...) {
  /* The first attempt measures the text, and usually writes it too. */
  for (size_t needed = 0; reserve_text(text, needed);) {
    size_t room = text->capacity - text->length;
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(text->at + text->length, room, format, arguments);
    va_end(arguments);
    needed = (size_t)length;
    if (needed < room) {
      text->length += needed;
      return;
    }
    text->at[text->length] = '\0';
    if (length >= 0) continue;
    text->failed = true;
    tin_fail(TIN_ERR_MEMORY, "out of memory: cannot format text");
  }
}

void tn_text_add_bytes(tn_text *text, const void *bytes, size_t length) {
  if (!reserve_text(text, length)) return;
  if (length) memcpy(text->at + text->length, bytes, length);
  text->length += length;
  text->at[text->length] = '\0';
}

void tn_text_free(tn_text *text) {
  tn_free(text->at);
  *text = (tn_text){0};
}

bool tn_is_word_character(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_';
}

/* This runs for each token of generated code, and strspn would build its table of characters each time. */
size_t tn_word_length(const char *text) {
  size_t length = 0;
  while (tn_is_word_character(text[length])) length++;
  return length;
}

bool tn_is_identifier(const char *text) { return text[0] > '9' && !text[tn_word_length(text)]; }

/* Digests. */

void tn_digest_bytes(tn_digest *digest, const void *bytes, size_t length) {
  tn_digest_int(digest, length);
  for (size_t done = 0; done < length; done += sizeof(uint64_t)) {
    uint64_t word = 0;
    memcpy(&word, (const char *)bytes + done, TN_MIN(sizeof word, length - done));
    tn_digest_int(digest, word);
  }
}
