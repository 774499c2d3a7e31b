/* Host memory. It all passes through here, so that a test can fail any one allocation and count what is left. */
#include "base/base.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { ALIGNMENT = 64, SMALL_BLOCK = 1024 };

static _Atomic int64_t failure_countdown = -1;
static _Atomic bool keeps_failing;
static _Thread_local int64_t balance;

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
  void *block = bytes > SMALL_BLOCK ? calloc(1, bytes) : malloc(bytes);
  if (!block) return out_of_memory(count, size);
  if (bytes <= SMALL_BLOCK) memset(block, 0, count * size);
  balance++;
  return block;
}

void *tn_alloc_aligned(size_t bytes) {
  size_t requested = request(bytes, 1);
  void *block;
  if (!requested || posix_memalign(&block, ALIGNMENT, requested) != 0) return out_of_memory(bytes, 1);
  balance++;
  return block;
}

void *tn_realloc(void *block, size_t count, size_t size) {
  size_t bytes = request(count, size);
  bool is_new = !block;
  void *moved = bytes ? realloc(block, bytes) : NULL;
  if (!moved) return out_of_memory(count, size);
  balance += is_new;
  return moved;
}

char *tn_strdup(const char *text) {
  size_t size = strlen(text) + 1;
  char *copy = tn_alloc(size, 1);
  return copy ? memcpy(copy, text, size) : NULL;
}

void tn_free(void *block) {
  if (!block) return;
  balance--;
  free(block);
}
