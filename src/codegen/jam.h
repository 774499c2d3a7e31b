/* Unroll-and-jam, for reductions over sliding windows, such as depthwise convolutions and their gradients.
 *
 * Neighbouring windows read the same elements. So one point of the new kernel does a tile of the old points, with a
 * REDUCE and stores for each kept point of the tile, and equal expressions become one. With a tile of 8 outputs by 7
 * taps, 14 loads serve 56 products. */
#ifndef TN_JAM_H
#define TN_JAM_H

#include "codegen/draft.h"

enum { TN_MOST_JAMMED_EXPRS = 200 }; /* in the old kernel */

typedef struct tn_jam {
  const tin_kernel *old;
  tn_draft new;
  int tile[TIN_MAX_AXES];
  uint32_t tiled;
  int *origin;    /* the copy of each old expression at the first point of the tile */
  int weights;    /* an old expression to read from the new kernel's last buffer, or -1 */
  tn_nest packed; /* the order of that buffer */
} tn_jam;

/* The axes of pairs, one kept and one inner, where some steps along one undo a step along the other for a load.
 * Threads or lanes lie side by side along `dense`, so its pair is left out. */
uint32_t tn_find_sliding_axes(const tin_kernel *kernel, int dense);
tn_jam tn_jam_begin(tn_writer *w, const tin_kernel *kernel);
/* Shares up to `limit` points out among `axes`, the last first, with the least overlap. Gives how many it took. */
int tn_choose_tile(tn_jam *j, uint32_t axes, int limit);
/* Tiles a kept axis of symbolic size. Where that is shorter than a tile, the new kernel has no points. */
void tn_tile_symbolic_axis(tn_jam *j, int axis, int tile);
/* The old kernel for just that case. */
const tin_kernel *tn_kernel_for_short_axis(const tn_jam *j, int axis);
/* Given the points of the tile along the kept axes and along the inner ones. */
const tin_kernel *tn_unroll_and_jam(tn_jam *j, int n_kept, int n_inner);

#endif
