/* Routines: the expressions that some targets need, evaluated for a block of points at a time.
 *
 * The points of a block, its lanes, are consecutive positions along one axis, or along several taken as one flat axis.
 * The other axes stand still during a block. An expression is evaluated for every lane only if it differs between them,
 * and again only when an axis that it depends on has moved. */
#ifndef TN_ROUTINE_H
#define TN_ROUTINE_H

#include "backend/interpreter/lanes.h"
#include "base/containers.h"
#include "tinsmith/backend.h"

/* A mask of the axes that have moved since a routine last ran, or this for a fresh start. */
#define TN_EVERYTHING UINT64_MAX

typedef struct tn_lane_shape {
  uint32_t axes;
  int width; /* the most lanes in a block */
} tn_lane_shape;

typedef struct tn_routine {
  tn_lane_shape lanes;
  int n_instructions;
  const struct tn_instruction *instructions;
  size_t register_bytes;
  size_t result; /* where in the registers the lanes of the last target are */
} tn_routine;

/* The state of one launch. */
typedef struct tn_machine {
  const tin_launch *launch;
  char *registers;
  tn_total *totals;  /* for each REDUCE or SCAN in the kernel's order, `width` of them */
  tn_sort_item *row; /* for an ARGSORT */
  int64_t sizes[TIN_MAX_AXES], positions[TIN_MAX_AXES];
  /* The block: */
  int64_t first_lane, all_lanes;
  int count;
} tn_machine;

/* Targets are stores, plain values, REDUCEs to add to, or an ARGSORT to collect keys for. A REDUCE or ARGSORT that is
 * no target counts as finished, and is read from the machine. */
bool tn_routine_build(tn_arena *arena, const tin_kernel *kernel, tn_lane_shape lanes, const int *targets, int n_targets,
                      tn_routine *routine);
void tn_routine_run(const tn_routine *routine, tn_machine *machine, uint64_t moved);

/* The totals of the expression numbered `expr` start at this multiple of the width. */
int tn_totals_before(const tin_kernel *kernel, int expr);

static inline uint32_t tn_axes_below(int count) { return (uint32_t)((UINT64_C(1) << count) - 1); }
static inline uint32_t tn_kept_axes(const tin_kernel *kernel) { return tn_axes_below(kernel->n_kept); }
static inline uint32_t tn_inner_axes(const tin_kernel *kernel) {
  return tn_axes_below(kernel->n_axes) & ~tn_kept_axes(kernel);
}
/* How many points `axes` span, at their upper bounds and in this launch. */
int64_t tn_most_points(const tin_kernel *kernel, uint32_t axes);
int64_t tn_points(const tn_machine *machine, uint32_t axes);

/* A sweep over `axes`, which hold all of the lanes' axes or none. Each gives what has moved, or 0 at the end:
 *   for (uint64_t moved = tn_sweep_start(...); moved; moved = tn_sweep_next(...)) */
uint64_t tn_sweep_start(tn_machine *machine, uint32_t axes, tn_lane_shape lanes);
uint64_t tn_sweep_next(tn_machine *machine, uint32_t axes, tn_lane_shape lanes);
/* Moves `axes`, taken as one flat axis, to `position`. Gives the axes that moved. */
uint64_t tn_seek(tn_machine *machine, uint32_t axes, int64_t position);

#endif
