/* How a contraction is cut up and fed to the register tile.
 *
 * One operand gives the tile's columns, as vectors, and the other its rows, as broadcast values. The kept axes of each
 * side are numbered as one, so a tile may span several of them. A task packs a block of the column operand into panels
 * that stay in the core's cache, and sweeps tiles of rows across them. The row operand is read where it lies if it is
 * a plain load; otherwise it is packed too. Packing goes through the operand's own expression, so it also pads, casts
 * and unfolds windows. */
#ifndef TN_VECTOR_CONTRACTION_H
#define TN_VECTOR_CONTRACTION_H

#include "codegen/vector/pack.h"

typedef enum tn_storing {
  TN_STORE_TILES,  /* after each tile of rows, with vectors along the columns */
  TN_STORE_TURNED, /* after a task's rows, with vectors along those */
  TN_STORE_LATER,  /* in a phase of their own */
} tn_storing;

typedef struct tn_tiling {
  tin_dtype dtype;
  int lanes, tile_rows, tile_vectors;
  tn_side rows, columns;
  tn_nest depth;    /* the summed axes, in the order of the packed panels, cut into blocks */
  int n_run_axes;   /* the last of those, along which the row operand steps evenly */
  int64_t row_step; /* by this much */
  int64_t n_splits; /* of the depth blocks among tasks */
  bool pairs_steps; /* both operands are packed as pairs of bfloat16s, so the tile takes two steps at once */
  tn_storing storing;
  bool streams_columns; /* a task takes all the few rows, and a small block of columns at a time */
  bool fetches_rows;    /* the tile fetches the runs of the next one */
  double cost;
} tn_tiling;

enum { TN_TILINGS = 8 };

/* One of the tilings of the printer's kernel. Its cost is infinite if it cannot be used. */
tn_tiling tn_tile_contraction(tn_writer *writer, int choice);

#endif
