/* Contractions as tiled matrix products. A block computes one tile of sums over one part of K, with FMA instructions or
 * on tensor cores. It then lays the sums out in shared memory, and one loop, the epilogue, runs the stores from there.
 */
#ifndef TN_GPU_CONTRACTION_H
#define TN_GPU_CONTRACTION_H

#include "codegen/gpu/pass.h"
#include "codegen/instruction.h"
#include "ir/windows.h"

/* One operand, as rows (its M or N axes) by K. */
typedef struct tn_side {
  int expr;
  tn_nest rows;
  bool along_k;       /* memory is dense along K rather than along the rows */
  int width;          /* of a vector in that direction */
  int tile;           /* the rows that a block takes */
  tn_formula *packed; /* a copy in scratch memory to read instead, or NULL */
  size_t packed_at;   /* where in that memory */
  tn_formula *first;  /* the block's first row */
  tn_formula *own;    /* the first whose results it stores, where tiles may overlap; else NULL */
} tn_side;

typedef struct tn_product {
  const tin_kernel *kernel;
  tn_nest batch, k;
  tn_side m, n;
  tn_type sum_type;
  int masked; /* a LOAD whose zeros stand for terms that do not exist, or -1: see groups.c */
  const tn_matrix_instruction *instruction; /* on tensor cores */
  int depth;                                /* of a tile along K */
  int threads, shared_bytes;
  int stride; /* between rows of the sums in shared memory */

  /* Set by tn_split_product. */
  int n_parts, store_width;
  tn_formula **partials; /* where the sums go if a later pass runs the stores, or NULL */

  /* Set by tn_product_begin. The block takes the tiles along K from `first_tile` up to `end_tile`. */
  tn_iteration at;
  tn_formula *batch_position, *part, *first_tile, *end_tile;
} tn_product;

/* Starts a pass with a block for each tile, with K split into at most `parts`. */
void tn_product_begin(tn_writer *w, tn_product *product, int64_t parts);
/* Runs the epilogue. */
void tn_product_end(tn_writer *w, tn_product *product);

/* The steps of those two, in their order, for a schedule that hands out tiles itself. */
void tn_split_product(tn_writer *w, tn_product *product, int64_t parts);
void tn_measure_product(tn_writer *w, tn_product *product);
void tn_locate_part(tn_writer *w, tn_product *product);
void tn_store_partials(tn_writer *w, const tn_product *product, tn_formula *m, tn_formula *n, tn_formula *const *sums);
void tn_finish_product(tn_writer *w, const tn_product *product);

/* The vector of `side` that starts at a row of the block's tile and at a position along K. It is valid inside K. */
tn_packet tn_product_packet(tn_writer *w, const tn_product *product, const tn_side *side, tn_formula *row,
                            tn_formula *k);
/* The value of `side` in the dtype of the sums, and the statement sum += a * b in that dtype. */
tn_formula *tn_product_operand(tn_writer *w, const tn_product *product, const tn_side *side, tn_iteration *at);
void tn_multiply_add(tn_writer *w, const tn_product *product, tn_formula *sum, tn_formula *a, tn_formula *b);
int64_t tn_product_tiles(const tn_product *product);
/* After how many columns the result's memory goes on in the next row; INT32_MAX if it does not. They are few after the
 * phases of a transposed convolution. */
int64_t tn_columns_before_next_row(const tn_product *product);

/* The schedules. All but the last write nothing and return false if the product does not suit them. */
bool tn_multiply_thin(tn_writer *w, tn_product *product);
bool tn_multiply_on_tensor_cores(tn_writer *w, tn_product *product);
bool tn_multiply_persistently(tn_writer *w, tn_product *product);
void tn_multiply_with_fma(tn_writer *w, tn_product *product);

/* groups.c. Gives a kernel that does the same on wider tiles, or `kernel` itself, and what is `masked` in it. */
const tin_kernel *tn_bundle_groups(tn_writer *w, const tin_kernel *kernel, int *masked);
/* Zero times an infinity or NaN of another group is NaN. This computes again, term by term, those of the `store_width`
 * sums in shared memory at `pointer` that are NaN. The first is that of the positions `m` and `n`. */
void tn_mend_sums(tn_writer *w, const tn_product *product, tn_formula *m, tn_formula *n, tn_formula *pointer);

/* pack.c */
enum { TN_LINE_BYTES = 128 }; /* the depth of a tile on tensor cores */
int64_t tn_packed_depth(const tn_product *product);
bool tn_can_pack(const tn_product *product, const tn_side *side);
void tn_pack_side(tn_writer *w, tn_product *product, tn_side *side);

/* instructions.c */
enum { TN_GPU_MMA = 1, TN_GPU_WGMMA = 2, TN_GPU_FP8 = 4 };
/* The quickest for these dtypes, or NULL. */
const tn_matrix_instruction *tn_gpu_instruction(const tn_gpu *gpu, tin_dtype a, tin_dtype b, tin_dtype sum);
/* Whether it reads shared memory itself and runs in the background. */
static inline bool tn_is_async(const tn_matrix_instruction *row) { return row->features & TN_GPU_WGMMA; }
/* The sums of fp8 keep few bits, so each tile along K is summed apart, in further registers, and then added. */
static inline bool tn_sums_in_steps(const tn_matrix_instruction *row) { return row->features & TN_GPU_FP8; }
/* For products whose columns are `narrowest` times a power of two, up to `widest`. */
void tn_include_tiles(tn_writer *w, const tn_matrix_instruction *instruction, int narrowest, int widest);

#endif
