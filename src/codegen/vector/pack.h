/* Copies an operand of a contraction into dense panels, through the operand's own expression.
 *
 * A side is a few kept axes, whose points are numbered as one row of places. A panel holds some neighbouring places at
 * each step of a block of other axes, the depth: it is laid out as (step, place). */
#ifndef TN_VECTOR_PACK_H
#define TN_VECTOR_PACK_H

#include "codegen/vector/writer.h"

typedef struct tn_side {
  int operand;
  tn_nest nest; /* its axes, in the order in which they are numbered */
  int64_t size;
  int64_t block; /* that one task takes */
  int64_t panel; /* the width of a packed panel, or 0 if it is not packed */
  /* Packing reads vectors along the last of the side's axes or, if this has any, along these of the depth together. */
  tn_nest turned;
  int lanes;
} tn_side;

typedef struct tn_depth_block {
  tin_dtype dtype; /* of the panels */
  tn_nest nest;
  tn_box box;
  const char *pitches[TIN_MAX_AXES]; /* the steps between neighbours along each axis */
  int64_t steps;                     /* that a panel has room for */
} tn_depth_block;

/* The address of the operand's largest load, which decides what order suits it. */
tin_affine tn_main_address(tn_writer *writer, int operand);
/* Puts the axes with the shortest strides last, and otherwise keeps their order. */
void tn_sort_by_stride(tn_nest *nest, const tin_affine *address);
/* Chooses the side's `turned` and `lanes`, and returns the cost of packing one element. */
double tn_plan_packing(tn_writer *writer, tn_side *side, const tn_nest *steps, tin_dtype dtype);

/* Packs the places from `first` to `end` into `array`. */
void tn_pack(tn_writer *writer, const tn_point *task, const tn_side *side, const tn_depth_block *depth,
             const char *array, const char *first, const char *end);
/* The number of the point's step within the block, by the first `n_loops` of its axes. */
const char *tn_depth_position(const tn_depth_block *depth, const tn_point *point, int n_loops);

/* Opens the loops over a block of depth. In the innermost, `step` runs to `steps` through all the `turned` axes. */
void tn_open_steps(tn_point *point, const tn_depth_block *depth, const tn_nest *turned, int stride);

/* Sets the axes of `nest` to the place numbered `index`. For the lanes' own axis it returns the counter instead. */
const char *tn_move_to_place(tn_point *point, const tn_nest *nest, const char *index);
/* The axes of a side that are left once those that `roots` cannot tell apart are merged. The printer gets the kernel
 * with those axes, and the point's other axes of the side are set to zero. */
tn_nest tn_merge_side(tn_point *point, const tn_side *side, const int *roots, int n_roots);
/* Opens a loop in which `place` runs from `first` to `end` a vector at a time. A vector stops short at the end of the
 * innermost axis, and at the end of a `panel` if that is not 0. */
void tn_open_places(tn_point *point, const tn_nest *nest, const char *first, const char *end, int64_t panel);

#endif
