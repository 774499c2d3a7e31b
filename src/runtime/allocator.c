/* A caching allocator: sizes are rounded up to eight steps for each power of two, and each size has a free list.
 *
 * Three rules bound what is kept. The memory held and kept together stays within one and a half times the most that was
 * ever held. A block that goes unused for long is freed. And when a device runs out, everything kept is given back and
 * the allocation is tried again. A device does its work in order, so a block can be reused before that work ends. */
#include "runtime/constants.h"

enum {
  SMALLEST_BLOCK = 64,
  ALWAYS_KEPT = 32 << 20,     /* bytes that are not worth trimming */
  LONGEST_IDLE = 1 << 14,     /* in allocations */
  LONGEST_UNDERUSE = 1 << 12, /* in runs */
};

static size_t capacity_for(size_t bytes) {
  if (bytes <= SMALLEST_BLOCK) return SMALLEST_BLOCK;
  size_t step = TN_MAX((size_t)1 << (63 - __builtin_clzll(bytes)) >> 3, SMALLEST_BLOCK);
  return (bytes + step - 1) & ~(step - 1);
}

static int size_class(size_t capacity) {
  int exponent = 63 - __builtin_clzll(capacity);
  return exponent * 8 + (int)(capacity >> (exponent - 3) & 7);
}

/* The free lists. */

static void keep(tn_allocator *allocator, tn_block *block) {
  tn_block **first = &allocator->free_of_size[size_class(block->capacity)];
  block->previous_of_size = NULL;
  block->next_of_size = *first;
  if (*first) (*first)->previous_of_size = block;
  *first = block;

  block->newer = NULL;
  block->older = allocator->newest;
  *(allocator->newest ? &allocator->newest->newer : &allocator->oldest) = block;
  allocator->newest = block;

  block->freed_at = allocator->clock;
  allocator->kept += block->capacity;
}

static tn_block *withdraw(tn_allocator *allocator, tn_block *block) {
  tn_block **first = &allocator->free_of_size[size_class(block->capacity)];
  *(block->previous_of_size ? &block->previous_of_size->next_of_size : first) = block->next_of_size;
  if (block->next_of_size) block->next_of_size->previous_of_size = block->previous_of_size;

  *(block->newer ? &block->newer->older : &allocator->newest) = block->older;
  *(block->older ? &block->older->newer : &allocator->oldest) = block->newer;
  allocator->kept -= block->capacity;
  return block;
}

/* The back end's memory. */

static void free_block(tn_device *device, tn_block *block) {
  if (!block) return;
  device->backend->free(device->handle, block->base, block->capacity);
  tn_free(block);
}

static void free_oldest(tn_device *device) {
  free_block(device, withdraw(&device->allocator, device->allocator.oldest));
}

static void free_workspace(tn_device *device) {
  free_block(device, device->allocator.workspace);
  device->allocator.workspace = NULL;
  device->allocator.workspace_underused = 0;
}

void tn_allocator_trim(void) {
  tn_kept_trim();
  for (int i = 0; i < tn_n_devices; i++) {
    while (tn_devices[i]->allocator.oldest) free_oldest(tn_devices[i]);
    free_workspace(tn_devices[i]);
  }
}

static bool anything_is_idle(void) {
  for (int i = 0; i < tn_n_devices; i++)
    if (tn_devices[i]->allocator.oldest || tn_devices[i]->allocator.workspace) return true;
  return tn_any_is_kept();
}

/* Devices may share their memory, as "CPU" and "CPU:1" do, so all of them give back. */
static tin_status allocate_or_trim(tn_device *device, tn_block *block) {
  if (anything_is_idle()) {
    bool muted = tn_mute_errors(true);
    tin_status status = device->backend->allocate(device->handle, block->capacity, &block->base);
    tn_mute_errors(muted);
    if (status == TIN_OK) return TIN_OK;
    tn_allocator_trim();
  }
  return device->backend->allocate(device->handle, block->capacity, &block->base);
}

static tn_block *new_block(tn_device *device, size_t bytes) {
  tn_block *block = TN_NEW(tn_block, 1);
  if (!block) return NULL;
  block->capacity = capacity_for(bytes);
  tin_status status = allocate_or_trim(device, block);
  if (status == TIN_OK) return block;
  if (status == TIN_ERR_MEMORY)
    tin_fail(status, "%s is out of memory: %zu more bytes were needed, with %lld in use", device->name, bytes,
             (long long)device->counters.memory_used);
  tn_free(block);
  return NULL;
}

static void count_as_used(tn_device *device, size_t bytes) {
  device->counters.memory_used += (int64_t)bytes;
  device->counters.memory_peak = TN_MAX(device->counters.memory_peak, device->counters.memory_used);
}

/* Blocks for tensors. */

static void make_way_for(tn_device *device, size_t capacity) {
  tn_allocator *allocator = &device->allocator;
  size_t held = allocator->held + capacity, most = TN_MAX(allocator->most_held, held);
  while (allocator->oldest && held + allocator->kept > most + most / 2 + ALWAYS_KEPT) free_oldest(device);
}

tn_block *tn_block_take(tn_device *device, size_t bytes) {
  if (bytes > SIZE_MAX / 4) return tn_fail(TIN_ERR_MEMORY, "%s cannot hold %zu bytes", device->name, bytes);
  tn_allocator *allocator = &device->allocator;
  size_t capacity = capacity_for(bytes);
  tn_block *block = allocator->free_of_size[size_class(capacity)];
  if (block) {
    withdraw(allocator, block);
  } else {
    make_way_for(device, capacity);
    block = new_block(device, bytes);
    if (!block) return NULL;
  }
  allocator->held += capacity;
  allocator->most_held = TN_MAX(allocator->most_held, allocator->held);
  count_as_used(device, bytes);

  allocator->clock++;
  if (allocator->oldest && allocator->clock - allocator->oldest->freed_at > LONGEST_IDLE) free_oldest(device);
  return block;
}

void tn_block_give_back(tn_device *device, tn_block *block, size_t bytes) {
  device->counters.memory_used -= (int64_t)bytes;
  device->allocator.held -= block->capacity;
  keep(&device->allocator, block);
}

void tn_block_free(tn_device *device, tn_block *block, size_t bytes) {
  tn_block_give_back(device, block, bytes);
  free_block(device, withdraw(&device->allocator, block));
}

/* The workspace. */

tin_status tn_workspace_reserve(tn_device *device, size_t bytes) {
  tn_allocator *allocator = &device->allocator;
  if (allocator->workspace && allocator->workspace->capacity >= bytes) return TIN_OK;
  free_workspace(device);
  tn_block *block = new_block(device, bytes);
  allocator->workspace = block;
  return block ? TIN_OK : tn_failure("allocate");
}

tn_block *tn_workspace_take(tn_device *device, size_t bytes) {
  if (tn_workspace_reserve(device, bytes) != TIN_OK) return NULL;
  tn_block *block = device->allocator.workspace;
  device->allocator.workspace = NULL;
  count_as_used(device, bytes);
  return block;
}

void tn_workspace_give_back(tn_device *device, tn_block *block, size_t bytes) {
  tn_allocator *allocator = &device->allocator;
  device->counters.memory_used -= (int64_t)bytes;
  if (allocator->workspace && allocator->workspace->capacity >= block->capacity) {
    free_block(device, block);
    return;
  }
  free_block(device, allocator->workspace);
  allocator->workspace = block;

  bool underused = block->capacity > ALWAYS_KEPT && bytes < block->capacity / 4;
  allocator->workspace_underused = underused ? allocator->workspace_underused + 1 : 0;
  if (allocator->workspace_underused > LONGEST_UNDERUSE) free_workspace(device);
}
