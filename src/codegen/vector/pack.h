/* Copies an operand of a contraction into dense panels, through the operand's own expression.
 *
 * A side is an operand's own kept axes (M or N), whose points are numbered as one row of positions. A panel holds some
 * neighbouring positions at each step of a block of other axes, the depth (K): it is laid out as (step, position). */
#ifndef TN_VECTOR_PACK_H
#define TN_VECTOR_PACK_H

#include "codegen/vector/phase.h"

typedef struct tn_gemm_side {
  int operand;
  tn_nest nest;  /* its axes, in the order in which they are numbered */
  int64_t block; /* that one task takes */
  int64_t panel; /* the width of a packed panel, or 0 if it is not packed */
  /* Packing reads vectors along the last of the side's axes or, if this has any, along these of the depth together. */
  tn_nest transposed;
  int lanes;
} tn_gemm_side;

typedef struct tn_depth_block {
  tin_dtype dtype; /* of the panels */
  tn_nest nest;
  tn_box box;
  tn_formula *strides[TIN_MAX_AXES]; /* the steps between neighbours along each axis */
  int64_t steps;                     /* that a panel has room for */
} tn_depth_block;

/* A stride for rows of so many 32-bit words: an odd number of cache lines, so that neighbours are in different sets. */
static inline int64_t tn_spread_stride(int64_t words) {
  return (tn_ceil_div(words, TN_CACHE_LINE / 4) | 1) * (TN_CACHE_LINE / 4);
}

/* The operand's largest load, or NULL, and its address, which decides what order suits the operand. */
const tin_expr *tn_main_load(tn_writer *w, const tin_kernel *kernel, int operand);
tin_affine tn_main_address(tn_writer *w, const tin_kernel *kernel, int operand);
/* Puts the axes with the shortest strides last, and otherwise keeps their order. */
void tn_sort_by_stride(tn_nest *nest, const tin_affine *address);
/* Chooses the side's `transposed` and `lanes`, and returns the cost of packing one element. */
double tn_plan_packing(tn_writer *w, const tin_kernel *kernel, tn_gemm_side *side, const tn_nest *steps,
                       tin_dtype dtype);

/* The blocks of a side that a launch has, and the task's, which is the same for `inside` tasks in a row. */
tn_formula *tn_count_ranges(tn_writer *w, tn_simd *task, const tn_gemm_side *side);
tn_interval tn_find_range(tn_writer *w, tn_simd *task, const tn_gemm_side *side, const char *name, tn_formula *inside);
/* Packs a `range` of positions into `array`. */
void tn_pack(tn_writer *w, const tn_simd *task, const tn_gemm_side *side, const tn_depth_block *depth,
             tn_formula *array, tn_interval range);
/* Adds to `position` the number of the current step within the block, by the first `n_loops` of its axes. */
tn_formula *tn_depth_position(tn_writer *w, const tn_depth_block *depth, const tn_simd *at, int n_loops,
                              tn_formula *position);
/* Opens the loops over a block of depth, but for the axes in `except`. */
void tn_open_depth(tn_writer *w, tn_simd *at, const tn_depth_block *depth, uint32_t except);
/* Likewise, with one innermost loop through all the `transposed` axes. Returns its counter and its end. */
tn_interval tn_open_steps(tn_writer *w, tn_simd *at, const tn_depth_block *depth, const tn_nest *transposed,
                          int stride);

/* Vectors along a side, in a kernel that has merged those of its axes that the `reached` expressions cannot tell apart.
 * Sets the axes that are `left`. */
tn_simd tn_along_side(tn_writer *w, const tn_simd *outer, const tn_gemm_side *side, const bool *reached, int lanes,
                      tn_nest *left);
/* Opens a loop over a `range` of their positions, a vector at a time, and returns its counter. A vector stops short at
 * the end of the innermost axis, and at the end of a `panel` if that is not 0. */
tn_formula *tn_open_positions(tn_writer *w, tn_simd *at, const tn_nest *nest, tn_interval range, int64_t panel);

/* epilogue.c */

/* The finished sums of a range of each side, as (row, column). */
typedef struct tn_sums {
  const tn_gemm_side *rows, *columns;
  tn_interval row_range, column_range;
  tin_dtype dtype;
  tn_formula *array;
  int64_t stride;
} tn_sums;
/* With vectors along the columns. */
void tn_store_by_rows(tn_writer *w, const tn_simd *task, const tn_sums *sums);
/* With vectors along the rows, a square of sums at a time. The array must have room for whole squares. */
void tn_store_transposed(tn_writer *w, const tn_simd *task, const tn_sums *sums);

/* The cost of the epilogue, with vectors along the last axis of `nest`. */
double tn_price_stores(tn_writer *w, const tin_kernel *kernel, const tn_nest *nest);

/* prefetch.c: a queue of cache lines that the microkernel prefetches while it multiplies. */

typedef struct tn_prefetch_queue {
  tn_formula *lines, *end; /* the list, and how far it is filled */
  tn_formula *next, *rate; /* the microkernel's place in it, and the bytes that each step moves that on */
} tn_prefetch_queue;

/* With 16 registers, a step of the microkernel is too short to hide a look at the queue, so it pauses for that. */
static inline bool tn_prefetches_each_step(const tn_cpu *cpu) { return cpu->vector_registers > 16; }
/* Whether a buffer is unlikely to be in the core's cache. */
bool tn_is_large(const tn_cpu *cpu, const tin_kernel_buffer *buffer);
tn_prefetch_queue tn_declare_queue(tn_writer *w);
void tn_empty_queue(tn_writer *w, tn_prefetch_queue *queue);
/* Queues the lines of large buffers that tn_pack would read for these arguments. */
void tn_queue_block(tn_writer *w, const tn_prefetch_queue *queue, const tn_simd *task, const tn_gemm_side *side,
                    const tn_depth_block *depth, tn_interval range);
/* Queues those that the stores touch in a range of each side, if `condition` holds. */
void tn_queue_stores(tn_writer *w, const tn_prefetch_queue *queue, const tn_simd *task,
                     const tn_gemm_side *const *sides, const tn_interval *ranges, tin_dtype dtype,
                     tn_formula *condition);
/* Queues `length` elements from the pointer `start`. */
void tn_queue_segment(tn_writer *w, const tn_prefetch_queue *queue, tn_formula *start, tn_formula *length,
                      tin_dtype dtype);
/* Sets a rate at which `steps` steps of microkernels get through the queue with a little time to spare. */
void tn_start_prefetching(tn_writer *w, tn_prefetch_queue *queue, int64_t steps);

#endif
