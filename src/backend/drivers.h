/* What the back ends for GPUs share: their drivers are loaded at run time, and they launch users' kernels alike. */
#ifndef TN_DRIVERS_H
#define TN_DRIVERS_H

#include "base/base.h"
#include "tinsmith/backend.h"

/* A library's functions are listed once, as X(result, name, parameters...). These make of such a list the fields of a
 * table, and the names to fill it from. */
#define TN_FUNCTION_FIELD(result, name, ...) result (*name)(__VA_ARGS__);
#define TN_FUNCTION_NAME(result, name, ...) #name,

/* Fills `table`, a struct of function pointers, from an open library. Returns the first name that it lacks, or NULL. */
const char *tn_find_functions(void *library, const char *const *names, int count, void *table);

/* The threads of a user's kernel: `total` along each axis, in blocks of `block`. */
typedef struct tn_call_grid {
  size_t total[3], block[3];
} tn_call_grid;
/* `max_rows` is the most blocks that the second and the third axis may have. */
tin_status tn_call_grid_within(const tin_call_site *call, int max_threads, int max_rows, tn_call_grid *grid);
static inline tin_status tn_call_grid_of(const tin_call_site *call, int max_threads, tn_call_grid *grid) {
  return tn_call_grid_within(call, max_threads, INT32_MAX, grid);
}
static inline bool tn_call_grid_is_empty(const tn_call_grid *grid) {
  return !grid->total[0] || !grid->total[1] || !grid->total[2];
}

#endif
