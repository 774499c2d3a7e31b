/* What the schedules of the kernel kinds share: phases, scratch memory, loops over blocks, and a model of cost. */
#ifndef TN_VECTOR_WRITER_H
#define TN_VECTOR_WRITER_H

#include "codegen/vector/generate.h"
#include "codegen/vector/point.h"

#define TN_MAX_TEMPORARIES 64

typedef struct tn_writer {
  tn_printer *printer; /* its `kernel` is the one being written, which may be derived from the given one */
  const tn_cpu *cpu;
  const char *name;
  tn_cpu_code *code;
  size_t local_bytes;                /* taken in this phase */
  int n_given;                       /* buffers of the launch; the slots after them are temporaries */
  size_t places[TN_MAX_TEMPORARIES]; /* of those, in shared scratch */
} tn_writer;

static inline int64_t tn_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t tn_round_up(int64_t a, int64_t b) { return tn_ceil_div(a, b) * b; }
/* The size of the fewest equal blocks, of at most about `limit` and a multiple of `unit`, that cover `size`. */
int64_t tn_even_block(int64_t size, int64_t limit, int64_t unit);

/* The schedules. Each writes the printer's kernel. */
void tn_write_map(tn_writer *writer);
void tn_write_reduce(tn_writer *writer);
double tn_reduce_cost(tn_writer *writer); /* of that schedule */
void tn_write_rows(tn_writer *writer);
void tn_write_contraction(tn_writer *writer);
void tn_write_scan(tn_writer *writer);
void tn_write_sort(tn_writer *writer);
void tn_write_scatter(tn_writer *writer);

/* Hands the text over to the code, and frees the printer. */
tin_status tn_finish_writing(tn_writer *writer);

/* Opens a phase and, in it, the loop over `task`. The point has no axis set and no vectors. */
tn_point tn_open_phase(tn_writer *writer, int64_t n_tasks);
/* Closes blocks until `depth` are open. A depth of 0 ends the phase. */
void tn_close_to(tn_writer *writer, int depth);
/* Declares `TYPE *const NAME` as `bytes` of the thread's scratch, and returns the name. */
const char *tn_local_array(tn_writer *writer, const char *type, const char *name, int64_t bytes);
/* Takes `bytes` of shared scratch and returns their offset. */
size_t tn_take_shared(tn_writer *writer, int64_t bytes);

/* A nest of loops, outermost first, and the size of the blocks that it is cut into. */
typedef struct tn_loop {
  int axis;
  int64_t step, block;
} tn_loop;
typedef struct tn_nest {
  int count;
  tn_loop loops[TIN_MAX_AXES];
} tn_nest;

/* Loops with a step of 1 and one block over the axes in `axes`, in order, but with `last` (or -1) innermost. */
tn_nest tn_nest_over(const tin_kernel *kernel, uint32_t axes, int last);
tn_loop *tn_loop_of(tn_nest *nest, int axis);
/* Chooses blocks of about `trips` turns of the innermost loop, by taking inner loops whole. */
void tn_cut_nest(const tin_kernel *kernel, tn_nest *nest, int64_t trips);
/* Chooses blocks that make good tasks, given the `cost` of the whole nest. */
void tn_cut_tasks(const tin_kernel *kernel, tn_nest *nest, double cost);
int64_t tn_count_blocks(const tin_kernel *kernel, const tn_nest *nest);

/* The points in a whole block of the first `count` loops. */
int64_t tn_block_points(const tn_nest *nest, int count);
uint32_t tn_axes_of(const tn_nest *nest);
static inline int tn_last_axis(const tn_nest *nest) { return nest->loops[nest->count - 1].axis; }
/* Whether one block is all of the loop, at any launch. */
static inline bool tn_is_whole(const tin_kernel *kernel, const tn_loop *loop) {
  return kernel->axes[loop->axis].extent < 0 && loop->block >= kernel->axes[loop->axis].size;
}

/* The bounds of one block along each axis, as text. */
typedef struct tn_box {
  const char *start[TIN_MAX_AXES], *end[TIN_MAX_AXES];
} tn_box;

/* Prints the bounds of the block numbered `index`. */
tn_box tn_find_block(tn_point *point, const tn_nest *nest, const char *index);
/* Opens one loop over its part of `box` and moves the point along. Returns the counter. */
const char *tn_open_loop(tn_point *point, const tn_loop *loop, const tn_box *box);
/* Finds a block and opens all its loops. */
void tn_open_block(tn_point *point, const tn_nest *nest, const char *index);

/* Prefetches for the large loads that `roots` make by whole vectors: what they read `distance` further along `axis`. */
void tn_fetch_ahead(tn_point *point, const int *roots, int n_roots, int axis, int64_t distance);

/* cost.c. Costs are rough counts of cycles. */

/* About what a task should cost: enough to outweigh handing it to another thread. */
#define TN_TASK_COST 6000

/* How to run a set of expressions: with vectors of `lanes` along `axis`, or with none for an axis of -1. */
typedef struct tn_vector_choice {
  int axis, lanes;
  double cost; /* of all the points */
} tn_vector_choice;

/* The cost of the `reached` expressions at every point of `axes`, with vectors along `axis`. It is infinite if that
 * cannot be done. */
tn_vector_choice tn_price(tn_writer *writer, const bool *reached, uint32_t axes, int axis);
/* The cheapest way to run the whole kernel with vectors along one of `candidates`, or with none. */
tn_vector_choice tn_choose_vectors(tn_writer *writer, uint32_t candidates);
/* Whether a value is better kept than computed again. */
bool tn_is_slow_op(const tin_expr *expr);

/* pieces.c */

/* Whether a map's loop along its vectors, of which there must be some, is better cut where it joins tensors. */
bool tn_is_better_in_pieces(tn_writer *writer, tn_vector_choice vectors);
/* Runs the stores along all of the point's own axis. */
void tn_store_in_pieces(const tn_point *row);

/* derive.c */

/* Marks what the roots need. Does not look below a REDUCE, SCAN or ARGSORT unless `whole`. NULL if memory ran out. */
bool *tn_reach(tn_printer *printer, const int *roots, int n_roots, bool whole);
/* Folds the axis `outer` into `inner`, and leaves it a size of 1, if the `reached` expressions cannot tell. */
bool tn_merge_pair(tin_kernel *kernel, const bool *reached, int outer, int inner);
/* A copy of the printer's kernel in which each axis of `nest` is folded into the next wherever it can be. */
const tin_kernel *tn_merge_axes(tn_printer *printer, const bool *reached, const tn_nest *nest);

/* Results of REDUCEs in shared scratch, left there in `n_splits` parts for a later phase to combine and store. */
typedef struct tn_partials {
  int count;
  int reduces[TN_MAX_TEMPORARIES];
  size_t places[TN_MAX_TEMPORARIES];
  int64_t strides[TIN_MAX_AXES]; /* in elements, along the kept axes */
  int64_t n_splits, split_stride;
} tn_partials;
/* Writes that later phase. */
void tn_write_finish(tn_writer *writer, const tn_partials *partials);

static inline uint32_t tn_first_axes(int count) { return (uint32_t)((1ull << count) - 1); }
static inline uint32_t tn_kept_axes(const tin_kernel *kernel) { return tn_first_axes(kernel->n_kept); }
static inline uint32_t tn_inner_axes(const tin_kernel *kernel) {
  return tn_first_axes(kernel->n_axes) & ~tn_kept_axes(kernel);
}
/* The points that `axes` span, at their upper bounds. */
int64_t tn_count_points(const tin_kernel *kernel, uint32_t axes);

#endif
