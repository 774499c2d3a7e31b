/* The epilogue of a persistent product. Each warp passes its own sums through shared memory a *piece* at a time, 16
 * rows by up to 64 columns, and runs the stores on vectors along the rows. Few warps are there to hide a load's
 * latency, so each trip of the loop starts the vector loads of the next, and those of the first start before the
 * products. */
#ifndef TN_GPU_PIECES_H
#define TN_GPU_PIECES_H

#include "codegen/gpu/contraction.h"

enum { TN_PIECE_ROWS = 16, TN_PIECES_BYTES = 8 * TN_PIECE_ROWS * 64 * 4 };
static inline int tn_piece_columns(int tile) { return tile > 32 ? 64 : 32; }

/* The most sums that a thread should hold beside the registers of the epilogue. */
int tn_most_sums(tn_writer *w, const tn_product *product, bool has_all_rows);

typedef struct tn_pieces tn_pieces;
/* The warpgroup has all the rows of the tile, or else half of them. */
tn_pieces *tn_begin_pieces(tn_writer *w, const tn_product *product, bool has_all_rows);
/* The pieces lie at `offset` in shared memory. */
void tn_store_pieces(tn_writer *w, tn_pieces *pieces, tn_formula *sums, int offset);

#endif
