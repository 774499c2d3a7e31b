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

tin_status tn_grid_of(const tin_call_site *call, int max_threads, tn_grid *grid) {
  int64_t room = TN_MIN(max_threads, 256);
  for (int axis = 0; axis < 3; axis++) {
    int64_t total = axis < call->n_attributes ? call->attributes[axis].i : axis == 0 ? first_output_size(call) : 1;
    int64_t block = axis + 3 < call->n_attributes ? call->attributes[axis + 3].i : 0;
    /* The kernel need not check its index, so the blocks must cover the threads exactly. */
    if (block == 0)
      for (block = TN_MAX(TN_MIN(total, axis == 2 ? TN_MIN(room, 64) : room), 1); total % block;) block--;
    if (total < 0 || block < 0 || total % block || total / block > INT32_MAX)
      return tin_fail(TIN_ERR_VALUE, "custom kernel %s: %lld threads do not make a grid of blocks of %lld", call->name,
                      (long long)total, (long long)block);
    grid->total[axis] = (size_t)total;
    grid->block[axis] = (size_t)block;
    room /= block;
  }
  return TIN_OK;
}
