/* Finding a driver's functions, and the grid that a user's kernel runs on. */
#include "backend/drivers.h"

#include <dlfcn.h>
#include <string.h>

const char *tn_find_functions(void *library, const char *const *names, int count, void *table) {
  for (int i = 0; i < count; i++) {
    void *function = dlsym(library, names[i]);
    if (!function) return names[i];
    memcpy((void **)table + i, &function, sizeof function);
  }
  return NULL;
}

static int64_t first_output_size(const tin_call_site *call) {
  for (int i = 0; i < call->n_operands; i++) {
    int64_t size = 1;
    for (int axis = 0; axis < call->operands[i].rank; axis++) size *= call->operands[i].shape[axis];
    if (call->operands[i].written) return size;
  }
  return 1;
}

static int64_t attribute_or(const tin_call_site *call, int position, int64_t otherwise) {
  return position < call->n_attributes ? call->attributes[position].i : otherwise;
}

/* The kernel need not check its index, so blocks must cover the threads exactly. These give a size that does. */

static int64_t largest_block(int64_t total, int64_t most) {
  int64_t block = TN_MAX(TN_MIN(total, most), 1);
  while (total % block) block--;
  return block;
}

static int64_t smallest_block(int64_t total, int64_t max_blocks, int64_t most) {
  for (int64_t block = TN_MAX((total - 1) / max_blocks + 1, 1); block <= most; block++)
    if (total % block == 0) return block;
  return 1;
}

tin_status tn_call_grid_within(const tin_call_site *call, int max_threads, int max_rows, tn_call_grid *grid) {
  int64_t total[3], block[3], threads = 1;
  const int64_t max_blocks[3] = {INT32_MAX, max_rows, max_rows}, max_block[3] = {max_threads, max_threads, 64};
  for (int axis = 0; axis < 3; axis++) {
    total[axis] = attribute_or(call, axis, axis == 0 ? first_output_size(call) : 1);
    block[axis] = attribute_or(call, axis + 3, 0);
    if (block[axis] == 0) block[axis] = smallest_block(total[axis], max_blocks[axis], max_block[axis]);
    if (total[axis] < 0 || block[axis] < 0 || block[axis] > max_threads || total[axis] % block[axis] ||
        total[axis] / block[axis] > max_blocks[axis])
      return tin_fail(TIN_ERR_VALUE,
                      "custom kernel %s: %lld threads on axis %d do not make up to %lld whole blocks of %lld, in which "
                      "there is room for %d",
                      call->name, (long long)total[axis], axis, (long long)max_blocks[axis], (long long)block[axis],
                      max_threads);
    threads *= block[axis];
  }
  /* The blocks that are ours to choose then grow, first axis first. */
  for (int axis = 0; axis < 3; axis++) {
    threads /= block[axis];
    int64_t room = TN_MIN(TN_MIN(max_threads, 256) / threads, max_block[axis]);
    if (attribute_or(call, axis + 3, 0) == 0 && room > block[axis]) block[axis] = largest_block(total[axis], room);
    threads *= block[axis];
    grid->total[axis] = (size_t)total[axis];
    grid->block[axis] = (size_t)block[axis];
  }
  return TIN_OK;
}
