/* Host memory. It all passes through here, so that a program can supply it, and a test can fail any one allocation
 * and count what is left. */
#include "base/base.h"
#include "base/system.h"
#include "tinsmith/hooks.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { ALIGNMENT = 64, SMALL_BLOCK = 1024 };

static _Atomic int64_t failure_countdown = -1;
static _Atomic bool keeps_failing;
static _Thread_local int64_t balance;

/* A block must go back to where it came from, so the first allocation settles the source. */
typedef enum memory_source { UNSETTLED, BEING_SET, C_LIBRARY, HOOKS } memory_source;
static _Atomic memory_source source;
static tin_allocator hooks;

tin_status tin_set_allocator(const tin_allocator *allocator) {
  if (!allocator || !allocator->allocate || !allocator->reallocate || !allocator->deallocate)
    return tin_fail(TIN_ERR_VALUE, "set_allocator: the allocator or one of its three functions is NULL");
  if (!atomic_compare_exchange_strong(&source, &(memory_source){UNSETTLED}, BEING_SET))
    return tin_fail(TIN_ERR_STATE, "set_allocator: it must be called once, before the library has allocated anything");
  hooks = *allocator;
  source = HOOKS;
  return TIN_OK;
}

static bool has_hooks(void) {
  memory_source now;
  while ((now = source) < C_LIBRARY) atomic_compare_exchange_strong(&source, &(memory_source){UNSETTLED}, C_LIBRARY);
  return now == HOOKS;
}

static void *allocate(size_t bytes) {
  return has_hooks() ? hooks.allocate(hooks.context, bytes, _Alignof(max_align_t)) : malloc(bytes);
}

int64_t tn_alloc_fail_after(int64_t countdown) { return atomic_exchange(&failure_countdown, countdown); }

void tn_alloc_keep_failing(bool keeps) { keeps_failing = keeps; }

int64_t tn_alloc_balance(void) { return balance; }

/* The bytes to ask for, which are never 0; or 0 if this allocation must fail. */
static size_t request(size_t count, size_t size) {
  bool counting = atomic_load_explicit(&failure_countdown, memory_order_relaxed) >= 0;
  if (counting && keeps_failing && failure_countdown == 0) return 0;
  if (counting && atomic_fetch_sub(&failure_countdown, 1) == 0) return 0;
  size_t bytes;
  if (__builtin_mul_overflow(count, size, &bytes) || bytes > PTRDIFF_MAX) return 0;
  return TN_MAX(bytes, 1);
}

static void *out_of_memory(size_t count, size_t size) {
  return tn_fail(TIN_ERR_MEMORY, "out of memory: cannot allocate %.0f bytes", (double)count * (double)size);
}

void *tn_alloc(size_t count, size_t size) {
  size_t bytes = request(count, size);
  if (!bytes) return out_of_memory(count, size);

  /* calloc gets large blocks already zeroed, but bypasses the C library's per-thread cache of small ones. */
  bool comes_zeroed = bytes > SMALL_BLOCK && !has_hooks();
  void *block = comes_zeroed ? calloc(1, bytes) : allocate(bytes);
  if (!block) return out_of_memory(count, size);
  if (!comes_zeroed) memset(block, 0, count * size);
  balance++;
  return block;
}

void *tn_alloc_aligned(size_t bytes) {
  size_t requested = request(bytes, 1);
  if (!requested) return out_of_memory(bytes, 1);
  void *block;
  if (has_hooks())
    block = hooks.allocate(hooks.context, requested, ALIGNMENT);
  else if (posix_memalign(&block, ALIGNMENT, requested) != 0)
    block = NULL;
  if (!block) return out_of_memory(bytes, 1);
  balance++;
  return block;
}

void *tn_realloc(void *block, size_t count, size_t size) {
  size_t bytes = request(count, size);
  if (!bytes) return out_of_memory(count, size);
  bool is_new = !block;
  void *moved = is_new        ? allocate(bytes)
                : has_hooks() ? hooks.reallocate(hooks.context, block, bytes)
                              : realloc(block, bytes);
  if (!moved) return out_of_memory(count, size);
  balance += is_new;
  return moved;
}

char *tn_strdup(const char *text) {
  size_t size = strlen(text) + 1;
  char *copy = tn_alloc(size, 1);
  return copy ? memcpy(copy, text, size) : NULL;
}

void tn_free_pages(void *block, size_t bytes) {
  if (block && !has_hooks()) tn_discard_pages(block, bytes);
  tn_free(block);
}

void tn_free(void *block) {
  if (!block) return;
  balance--;
  if (has_hooks())
    hooks.deallocate(hooks.context, block);
  else
    free(block);
}

/* Recycling. A graph is made and freed by the thousand blocks, and the C library's quick path holds only a few. */

enum { GRAIN = 32, LARGEST_RECYCLED = 384, MOST_SPARE_BYTES = 4 << 20 };

static void *spare_blocks[LARGEST_RECYCLED / GRAIN + 1]; /* for each count of grains, a list linked by the first word */
static size_t spare_bytes;

static size_t grains_in(size_t bytes) { return (bytes + GRAIN - 1) / GRAIN; }

/* A sanitizer, or a program that supplies the memory, wants to see each block come back. */
static bool is_recycled(size_t bytes) {
#ifdef TN_SANITIZED
  bytes = SIZE_MAX;
#endif
  return bytes <= LARGEST_RECYCLED && !has_hooks();
}

void *tn_alloc_recycled(size_t bytes) {
  if (!is_recycled(bytes)) return tn_alloc(1, bytes);
  size_t grains = grains_in(bytes);
  void **block = spare_blocks[grains];
  if (!block) return tn_alloc(grains, GRAIN);
  if (!request(1, bytes)) return out_of_memory(1, bytes);
  const char *next = spare_blocks[grains] = *block;
  for (size_t offset = 0; next && offset < bytes; offset += ALIGNMENT) __builtin_prefetch(next + offset, 1);
  spare_bytes -= grains * GRAIN;
  balance++;
  return memset(block, 0, bytes);
}

void tn_recycle(void *block, size_t bytes) {
  if (!is_recycled(bytes) || spare_bytes >= MOST_SPARE_BYTES) {
    tn_free(block);
    return;
  }
  size_t grains = grains_in(bytes);
  *(void **)block = spare_blocks[grains];
  spare_blocks[grains] = block;
  spare_bytes += grains * GRAIN;
  balance--;
}
