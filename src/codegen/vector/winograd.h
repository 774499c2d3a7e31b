/* Winograd's method for contractions that slide a 3 x 3 or 5 x 5 window over an image.
 *
 * A square of 6 x 6 pixels gives 4 x 4 or 2 x 2 results with 36 products for each pair of channels, where the plain sum
 * takes 144 or 100. The same holds for the gradient of the weights, in which the taps are kept and the positions
 * summed. Both are found by structure: the image depends on a position and a tap only through their sum or difference.
 */
#ifndef TN_VECTOR_WINOGRAD_H
#define TN_VECTOR_WINOGRAD_H

#include "codegen/vector/gemm.h"

enum { TN_SQUARE = 6, TN_POINTS = TN_SQUARE * TN_SQUARE };

/* A strip is one row of the squares of one image. A chunk is the strips that are multiplied together. */
typedef struct tn_winograd {
  bool sums_positions;        /* as the gradient of the weights does */
  int positions[2], taps[2];  /* down, then across */
  bool flipped[2];            /* the image depends on position - tap */
  int window, results;        /* along one side of a square */
  tn_nest images;             /* the image's other axes, but for its channels */
  tn_gemm_side image, other;  /* each over its own channels; the other operand's are the results' */
  tn_nest pixels, other_axes; /* the depth over which each is packed */
  const tin_kernel *widened;  /* in which a position runs over the whole image, with its tap held still */
  int64_t squares_down, squares_across, n_strips, chunk;
  bool streams_weights; /* each task takes its own to the points, in blocks that stay in cache */
  int lanes, tile_rows, tile_vectors;
  int64_t n_splits; /* of the strips, where they are summed */
  double cost;
} tn_winograd;

/* The cost is infinite if the kernel is not of this form. */
tn_winograd tn_plan_winograd(tn_writer *w, const tin_kernel *kernel);
void tn_write_winograd(tn_writer *w, const tin_kernel *kernel, const tn_winograd *plan);

#endif
