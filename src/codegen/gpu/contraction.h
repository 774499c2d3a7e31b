/* Contractions as tiled matrix products. A block computes one tile of sums over one part of K, with FMA instructions or
 * on tensor cores. It then lays the sums out in shared memory, and one loop runs the kernel's stores from there. */
#ifndef TN_GPU_CONTRACTION_H
#define TN_GPU_CONTRACTION_H

#include "codegen/gpu/writer.h"

/* One operand, as rows (its M or N axes) by K. */
typedef struct tn_side {
  int expr;
  tn_space rows;
  bool along_k; /* memory is dense along K rather than along the rows */
  int width;    /* of a vector in that direction */
  int tile;     /* the rows that a block takes */

  const char *packed; /* a copy in scratch memory to read instead, or NULL */
  const char *first;  /* the block's first row */
} tn_side;

typedef struct tn_product {
  tn_space batch, k;
  tn_side m, n;
  tin_dtype sum_dtype;
  int depth; /* of a tile along K */
  int threads, shared_bytes;
  int pitch; /* of the sums in shared memory: that of row i and column j is at i * pitch + j */
  int n_parts;

  /* Set by tn_product_begin. The block takes the tiles along K from `first_turn` up to `end_turn`. */
  tn_frame frame;
} tn_product;

/* Starts the pass, with K cut into at most `parts`. */
void tn_product_begin(tn_writer *writer, tn_product *product, int64_t parts);
/* Runs the stores from the sums in shared memory, and ends the pass. */
void tn_product_end(tn_writer *writer, tn_product *product);
/* The vector of `side` that starts at a row of the block's tile and at a position along K. It is valid inside K. */
tn_run tn_product_run(tn_writer *writer, const tn_product *product, const tn_side *side, const char *row,
                      const char *k);
/* The value of `side` at `frame`, in the dtype of the sums. */
const char *tn_product_operand(tn_writer *writer, const tn_product *product, const tn_side *side, tn_frame *frame);
int64_t tn_product_tiles(const tn_product *product);
/* Whether `load` reads each element several times over, as a convolution does. */
bool tn_has_windows(const tin_kernel *kernel, const tin_expr *load);

bool tn_gpu_is_thin(const tn_writer *writer, tn_product *product);
void tn_gpu_multiply_thin(tn_writer *writer, tn_product *product);
void tn_gpu_multiply_with_fma(tn_writer *writer, tn_product *product);
bool tn_gpu_suits_tensor_cores(tn_writer *writer, const tn_product *product);
void tn_gpu_multiply_on_tensor_cores(tn_writer *writer, tn_product *product);
void tn_gpu_contraction_epilogue(tn_writer *writer);

/* Prints tiles.cu, for operands of `dtype`. */
void tn_gpu_print_tile_library(tn_writer *writer, tin_dtype dtype);

#endif
