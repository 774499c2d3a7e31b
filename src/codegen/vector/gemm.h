/* How a contraction is cut up and fed to the microkernel, which sums a tile of the result in registers.
 *
 * One operand gives the tile's columns, as vectors, and the other its rows, as broadcast values. The kept axes of each
 * side are numbered as one, so a tile may span several of them. A task packs a block of the column operand into panels
 * that stay in the core's cache, and sweeps tiles of rows across them. The row operand is read where it lies if it is
 * a plain load; otherwise it is packed too. Packing goes through the operand's own expression, so it also pads, casts
 * and unfolds windows.
 *
 * The microkernel finds its operands through an indirection buffer. That lists segments of the depth along which the
 * rows step evenly, such as the channels at one tap of a convolution: a pointer for each row, and one into a panel. */
#ifndef TN_VECTOR_GEMM_H
#define TN_VECTOR_GEMM_H

#include "codegen/instruction.h"
#include "codegen/vector/pack.h"

/* The quickest for so many `rows` and terms of each sum. One whose `k` is more than 1 multiplies pairs: see pairs.c. */
const tn_matrix_instruction *tn_choose_instruction(const tn_cpu *cpu, tin_dtype operands, int64_t rows, int64_t depth);
/* Whether it works on tile registers, of which a microkernel has two by two for its sums. */
static inline bool tn_takes_whole_tiles(const tn_matrix_instruction *instruction) { return instruction->m >= 16; }
/* Each row takes a pointer, and registers must be left for one step's vectors and a broadcast. */
static inline int tn_most_tile_rows(const tn_cpu *cpu, int vectors) {
  return TN_MIN(8, (cpu->vector_registers - 1 - vectors) / vectors);
}
/* Calls the microkernel for a tile of `rows` by `vectors` of `type`. `arguments` is the series of those before the
 * queue's: see library/algorithms.inc, or amx.inc for whole tiles. `queue` is NULL if there is nothing to prefetch. */
void tn_call_microkernel(tn_writer *w, const tn_matrix_instruction *instruction, int rows, int vectors, tn_type type,
                         tn_formula *arguments, const tn_prefetch_queue *queue);

typedef enum tn_storing {
  TN_STORE_TILES,      /* after each tile of rows, with vectors along the columns */
  TN_STORE_TRANSPOSED, /* after a task's rows, with vectors along those */
  TN_STORE_LATER,      /* in a phase of their own */
} tn_storing;

/* When the columns are packed. */
typedef enum tn_packing_time {
  TN_PACK_IN_TASK, /* a block at a time, by each thread that needs it */
  TN_PACK_FIRST,   /* all of them, in a phase of their own: the threads share them */
  TN_PACK_AHEAD,   /* all of them, by another kernel: they are constant */
} tn_packing_time;

/* pairs.c. The contraction with pairs of bfloat16 for operands, and two more buffers to read them from; or NULL. */
const tin_kernel *tn_pair_operands(tn_writer *w, const tin_kernel *kernel);
/* Tells the phases that those buffers are the operands' own, given the original kernel. */
void tn_name_pair_buffers(tn_writer *w, const tin_kernel *kernel);

typedef struct tn_gemm {
  const tin_kernel *kernel; /* that the rest refers to: the one that was planned for, or that with pairs */
  tin_dtype dtype;
  const tn_matrix_instruction *instruction;
  int lanes, tile_rows, tile_vectors;
  tn_gemm_side rows, columns;
  tn_nest depth;      /* the summed axes, in the order of the packed panels, cut into blocks */
  int n_segment_axes; /* the last of those, along which the row operand steps evenly */
  int64_t row_step;   /* by this much */
  int64_t n_splits;   /* of the depth blocks among tasks: split-K */
  tn_storing storing;
  tn_packing_time packing_time;
  bool streams_columns; /* a task takes all the few rows, and a small block of columns at a time */
  bool prefetches_rows; /* the microkernel prefetches the segments of the next tile */
  double cost;
} tn_gemm;

/* In a whole block of depth. */
static inline int64_t tn_count_segments(const tn_gemm *gemm) {
  return tn_block_points(&gemm->depth, gemm->depth.count - gemm->n_segment_axes);
}

/* The elements that all the columns take when they are packed: see packing.h. */
static inline int64_t tn_packed_elements(const tin_kernel *kernel, const tn_gemm *gemm) {
  return tn_count_points(kernel, kernel->contraction.batch) * tn_count_blocks(kernel, &gemm->depth) *
         tn_round_up(gemm->columns.nest.size, gemm->columns.panel) * tn_block_points(&gemm->depth, gemm->depth.count);
}

/* The cycles of the parts of a tiling, each done once for the whole product. */
typedef struct tn_gemm_prices {
  double sweep;                /* of the microkernels */
  double rows, columns;        /* of getting those ready for them */
  double stores, later_stores; /* in the best way for sums that are not split, and in a phase of their own */
} tn_gemm_prices;
/* balance.c. Changes the blocks, the splits and the packing time where that makes the longest thread quicker. Gives
 * its time multiplied by the threads. A block of rows is a multiple of `row_unit`. */
double tn_balance(const tn_cpu *cpu, const tin_kernel *kernel, tn_gemm *gemm, const tn_gemm_prices *prices,
                  int64_t row_unit);

enum { TN_GEMM_CHOICES = 8 };

/* One of the tilings of a contraction. Its cost is infinite if it cannot be used. Given a `plain` tiling, this one
 * has its columns packed ahead, and adds up each sum in the same order, so that the two give the same bits. */
tn_gemm tn_plan_gemm(tn_writer *w, const tin_kernel *kernel, int choice, const tn_gemm *plain);
/* The tiling of a contraction with no constants. Its cost is infinite if that is better run in another way. */
tn_gemm tn_choose_gemm(tn_writer *w, const tin_kernel *kernel);
/* prepack.c. The best tiling whose columns are constant. Its cost is infinite if it gains too little. */
tn_gemm tn_plan_prepacked(tn_writer *w, const tin_kernel *kernel);

#endif
