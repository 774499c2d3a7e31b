/* Where a plan's temporaries lie at the sizes of one run.
 *
 * Memory is planned once, at the upper bounds of symbolic sizes. A run then closes the gaps: each temporary moves down
 * as far as those that ended below it allow. Two that were apart stay apart, so lifetimes need no second look. */
#include "ir/index.h"
#include "runtime/plan.h"

#include <stdlib.h>

enum { ALIGNMENT = 256, REMEMBERED_SIZES = 32 };

/* A workspace, or after the last of those the saved slot. */
static int region_of(const tn_plan *plan, const tn_location *location) {
  return location->slot < 0 ? location->workspace : plan->workspaces.count;
}

typedef struct boundary {
  int region, location;
  size_t offset;
} boundary;

static int compare_boundaries(const void *first, const void *second) {
  const boundary *a = first, *b = second;
  return a->region != b->region ? a->region - b->region : (a->offset > b->offset) - (a->offset < b->offset);
}

static int *sort_temporaries(tn_plan *plan, bool by_end) {
  boundary *all = TN_NEW(boundary, plan->locations.count);
  int *order = all ? TN_NEW(int, plan->locations.count) : NULL, count = 0;
  for (int i = 0; order && i < plan->locations.count; i++) {
    const tn_location *location = &plan->locations.at[i];
    if (location->bytes > 0)
      all[count++] = (boundary){region_of(plan, location), i, location->start + (by_end ? location->bytes : 0)};
  }
  if (order) qsort(all, (size_t)count, sizeof *all, compare_boundaries);
  for (int i = 0; i < count; i++) order[i] = all[i].location;
  plan->n_temporaries = count;
  tn_free(all);
  return order;
}

bool tn_order_temporaries(tn_plan *plan) {
  bool is_symbolic = false;
  for (int i = 0; i < plan->locations.count; i++) is_symbolic |= plan->locations.at[i].size != NULL;
  return !is_symbolic ||
         ((plan->by_start = sort_temporaries(plan, false)) && (plan->by_end = sort_temporaries(plan, true)));
}

/* Layers are alike, so a plan has few different sizes. */
typedef struct known_size {
  const tn_node *size;
  int64_t bytes;
} known_size;

/* Raises `*top` to the new end of location `number`, which has its new offset. */
static tin_status pass_over(const tn_plan *plan, int number, const size_t *offsets, const tin_scalar *scalars,
                            known_size *known, size_t *top) {
  const tn_location *location = &plan->locations.at[number];
  size_t bytes = location->bytes;
  if (location->size) {
    known += location->size->hash % REMEMBERED_SIZES;
    if (known->size != location->size) TN_TRY(tn_index_evaluate(known->size = location->size, scalars, &known->bytes));
    bytes = (size_t)TN_MAX(known->bytes, 0);
  }
  size_t start = offsets[number] - (location->offset - location->start);
  *top = TN_MAX(*top, start + (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT);
  return TIN_OK;
}

static bool ends_before(const tn_plan *plan, const tn_location *a, const tn_location *b) {
  return region_of(plan, a) != region_of(plan, b) || a->start + a->bytes <= b->start;
}

tin_status tn_fit_temporaries(const tn_plan *plan, const tin_scalar *scalars, size_t *offsets, size_t *bytes) {
  const tn_location *all = plan->locations.at;
  for (int i = 0; i < plan->locations.count; i++) offsets[i] = plan->by_start && all[i].slot < 0 ? 0 : all[i].offset;
  for (int i = 0; i <= plan->workspaces.count; i++)
    bytes[i] = plan->by_start || i == plan->workspaces.count ? 0 : plan->workspaces.at[i].bytes;

  known_size known[REMEMBERED_SIZES] = {0};
  for (int started = 0, ended = 0; ended < plan->n_temporaries;) {
    int last = plan->by_end[ended], next = started < plan->n_temporaries ? plan->by_start[started] : -1;
    if (next < 0 || ends_before(plan, &all[last], &all[next])) {
      TN_TRY(pass_over(plan, last, offsets, scalars, known, &bytes[region_of(plan, &all[last])]));
      ended++;
    } else {
      offsets[next] = bytes[region_of(plan, &all[next])] + (all[next].offset - all[next].start);
      started++;
    }
  }
  return TIN_OK;
}
