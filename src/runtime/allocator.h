/* Device memory, with freed blocks kept for reuse. Call these under the library's lock. */
#ifndef TN_ALLOCATOR_H
#define TN_ALLOCATOR_H

#include "base/base.h"

struct tn_device;

typedef struct tn_block {
  void *base;
  size_t capacity;
  /* While the block is free: */
  int64_t freed_at;
  struct tn_block *next_of_size, *previous_of_size; /* newest first */
  struct tn_block *newer, *older;
} tn_block;

enum { TN_N_SIZE_CLASSES = 8 * 64 };

typedef struct tn_allocator {
  tn_block *free_of_size[TN_N_SIZE_CLASSES];
  tn_block *newest, *oldest;
  int64_t clock;           /* counts allocations */
  size_t held, most_held;  /* the capacity of the blocks in use for tensors */
  size_t kept;             /* and of those in the free lists */
  tn_block *workspace;     /* the idle one */
  int workspace_underused; /* runs in a row that needed only a small part of it */
} tn_allocator;

tn_block *tn_block_take(struct tn_device *device, size_t bytes);
/* `bytes` is what it was taken for. */
void tn_block_give_back(struct tn_device *device, tn_block *block, size_t bytes);
/* Likewise, for memory that no tensor is likely to want. */
void tn_block_free(struct tn_device *device, tn_block *block, size_t bytes);

/* All plans on a device share one workspace, as large as the largest needs. A run that finds it taken by another thread
 * gets one of its own. After a reserve, the take that follows it under the lock cannot fail. */
tin_status tn_workspace_reserve(struct tn_device *device, size_t bytes);
tn_block *tn_workspace_take(struct tn_device *device, size_t bytes);
void tn_workspace_give_back(struct tn_device *device, tn_block *block, size_t bytes);

/* Frees all that is idle or can be computed again, on every device. */
void tn_allocator_trim(void);

#endif
