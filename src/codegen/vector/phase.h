/* What the CPU's schedules share: phases, scratch memory, loops over blocks, and a model of cost. */
#ifndef TN_VECTOR_PHASE_H
#define TN_VECTOR_PHASE_H

#include "codegen/vector/generate.h"
#include "codegen/vector/simd.h"

#define TN_MAX_TEMPORARIES 64

/* The writer's `phase`: the code that it is making, and the variables of the open phase. */
typedef struct tn_phase {
  const char *name;
  tn_cpu_code *code;
  tn_packing *packing;                                           /* in its place, for a writer that only plans */
  tn_formula *buffers, *scalars, *shared, *local, *first, *last; /* the parameters, which all phases have alike */
  tn_formula *task;
  size_t local_bytes; /* taken in this phase */
  int n_given;        /* buffers of the launch; the slots after them are these, in shared scratch */
  tn_formula *temporaries[TN_MAX_TEMPORARIES];
} tn_phase;

void tn_write_map(tn_writer *w, const tin_kernel *kernel);
void tn_write_reduce(tn_writer *w, const tin_kernel *kernel);
void tn_write_sum_of_parts(tn_writer *w, const tin_kernel *kernel); /* a reduction, for tn_write_finish */
double tn_reduce_cost(tn_writer *w, const tin_kernel *kernel);      /* of that schedule */
void tn_write_rows(tn_writer *w, const tin_kernel *kernel);
void tn_write_contraction(tn_writer *w, const tin_kernel *kernel);
/* False, with nothing written, if the kernel is no quantized contraction that has a schedule of its own. */
bool tn_write_quantized(tn_writer *w, const tin_kernel *kernel);
void tn_write_scan(tn_writer *w, const tin_kernel *kernel);
void tn_write_sort(tn_writer *w, const tin_kernel *kernel);
void tn_write_scatter(tn_writer *w, const tin_kernel *kernel);
void tn_write_attention(tn_writer *w, const tin_call_site *call);
/* Ask for every form of a schedule's shared helpers, in float32. */
void tn_request_attention_helpers(tn_writer *w);
void tn_request_microkernels(tn_writer *w);
bool tn_can_generate_paged_attention(const tin_call_site *call);
void tn_write_paged_attention(tn_writer *w, const tin_call_site *call);
const char *tn_stored_name(tin_dtype dtype); /* as attention's templates call it; NULL if they cannot read it */

/* Opens a phase and, in it, the loop over its tasks. The result has no vectors, and no counters but of axes of size 1.
 * The phase lasts until the next one. `kernel` may be NULL. */
tn_simd tn_open_phase(tn_writer *w, const tin_kernel *kernel, int64_t n_tasks);
/* The same in two steps, for tasks whose `count` is known only at launch, and is at most `most`. */
tn_simd tn_begin_phase(tn_writer *w, const tin_kernel *kernel);
void tn_open_tasks(tn_writer *w, int64_t most, tn_formula *count);
/* A phase with a task for each block of `nest` that is in use. */
tn_simd tn_open_phase_by_blocks(tn_writer *w, const tin_kernel *kernel, tn_nest *nest);
/* Declares a pointer to `bytes` of the thread's scratch. */
tn_formula *tn_take_local(tn_writer *w, const char *name, tn_type element, int64_t bytes);
/* A pointer to `count` elements of shared scratch, which any phase may use. */
tn_formula *tn_take_shared(tn_writer *w, tn_type element, int64_t count);

/* The size of the fewest equal blocks, of at most about `limit` and a multiple of `unit`, that cover `size`. */
int64_t tn_even_block(int64_t size, int64_t limit, int64_t unit);
tn_loop *tn_loop_of(tn_nest *nest, int axis);
/* Chooses blocks of about `trips` iterations of the innermost loop, by taking inner loops whole. */
void tn_cut_nest(const tin_kernel *kernel, tn_nest *nest, int64_t trips);
/* Chooses blocks that make good tasks, given the `cost` of the whole nest. */
void tn_cut_tasks(const tin_kernel *kernel, tn_nest *nest, double cost);
int64_t tn_count_blocks(const tin_kernel *kernel, const tn_nest *nest);
/* The same at the sizes of a launch, and 1 at least. From now on the nest's blocks are numbered up to that. */
tn_formula *tn_count_blocks_in_use(tn_writer *w, tn_simd *at, tn_nest *nest);
/* The points in a whole block of the first `count` loops. */
int64_t tn_block_points(const tn_nest *nest, int count);
/* Whether one block is all of the loop, at any launch. */
static inline bool tn_is_whole(const tin_kernel *kernel, const tn_loop *loop) {
  return kernel->axes[loop->axis].extent < 0 && loop->block >= kernel->axes[loop->axis].size;
}

typedef struct tn_interval {
  tn_formula *start, *end;
} tn_interval;
/* Declares the interval of `length` from `start`, cut short at `limit`. */
tn_interval tn_declare_interval(tn_writer *w, const char *name, tn_formula *start, int64_t length, tn_formula *limit);

/* The bounds of one block along each axis. */
typedef struct tn_box {
  tn_interval along[TIN_MAX_AXES];
} tn_box;
tn_box tn_find_block(tn_writer *w, tn_simd *at, const tn_nest *nest, tn_formula *index);
/* Opens one loop over its part of `box` and moves along. Returns the counter. */
tn_formula *tn_open_loop(tn_writer *w, tn_simd *at, const tn_loop *loop, const tn_box *box);
/* Finds a block and opens all its loops. */
void tn_open_block(tn_writer *w, tn_simd *at, const tn_nest *nest, tn_formula *index);

/* Prefetches for the large loads that `roots` make by whole vectors: what they read `distance` further along `axis`. */
void tn_prefetch_ahead(tn_writer *w, tn_simd *at, tn_roots roots, int axis, int64_t distance);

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
tn_vector_choice tn_price(const tn_cpu *cpu, const tin_kernel *kernel, const bool *reached, uint32_t axes, int axis);
/* The cheapest way to run the whole kernel with vectors along one of `candidates`, or with none. */
tn_vector_choice tn_choose_vectors(tn_writer *w, const tin_kernel *kernel, uint32_t candidates);
/* Whether a value is better kept than computed again. */
bool tn_is_slow_op(const tin_expr *expr);
/* A measure of the `reached` values that vary along any of `axes`, in which slow ones count for several. */
int tn_count_work(const tin_kernel *kernel, const bool *reached, uint32_t axes);

/* pieces.c */

/* The axis along which a map joins tensors, if its loop is better cut at the joins; else -1. */
int tn_choose_cut_axis(tn_writer *w, const tin_kernel *kernel, const tn_nest *nest, tn_vector_choice vectors);
/* Runs the stores on the task's block of `nest`. */
void tn_store_in_pieces(tn_writer *w, tn_simd *task, const tn_nest *nest, int axis);

/* windows.c. Each gives a kernel that does the same faster, or `kernel` itself. */

/* For a MAP or REDUCE that would gather from a small buffer. Writes a phase that transposes it. */
const tin_kernel *tn_transpose_weights(tn_writer *w, const tin_kernel *kernel);
/* For a REDUCE. */
const tin_kernel *tn_tile_sliding_windows(tn_writer *w, const tin_kernel *kernel);

/* direct.c */

/* The axis of output channels, if lanes along `vector_axis` make the kernel a direct convolution; else -1. */
int tn_direct_copy_axis(const tin_kernel *kernel, int vector_axis);
/* Its inner loops, in blocks of about `trips`. */
tn_nest tn_direct_nest(const tin_kernel *kernel, int vector_axis, int64_t trips);
double tn_direct_cost(tn_writer *w, const tin_kernel *kernel, tn_vector_choice vectors, int copy_axis, int copies);
/* False where both factors are masked all along `axes`, as for the taps that a transposed convolution does not have at
 * this place within its stride. NULL if there are no such taps. */
tn_formula *tn_direct_has_tap(tn_writer *w, tn_simd *at, uint32_t axes);

/* derive.c */

/* Folds the axis `outer` into `inner`, and leaves it a size of 1, if the `reached` expressions cannot tell. */
bool tn_merge_pair(tin_kernel *kernel, const bool *reached, int outer, int inner);
/* A copy of the kernel in which each axis of `nest` is folded into the next wherever it can be. */
const tin_kernel *tn_merge_axes(tn_writer *w, const tin_kernel *kernel, const bool *reached, const tn_nest *nest);

/* Results of REDUCEs in shared scratch, left there in `n_splits` parts for a later phase to combine and store. */
typedef struct tn_partials {
  int count;
  int reduces[TN_MAX_TEMPORARIES];
  tn_formula *arrays[TN_MAX_TEMPORARIES];
  int64_t strides[TIN_MAX_AXES]; /* in elements, along the kept axes */
  int64_t n_splits, split_stride;
} tn_partials;
/* Lays the axes of `nest` out densely, the last with `stride`. Returns the stride of the whole. */
int64_t tn_lay_out(const tin_kernel *kernel, tn_partials *partials, const tn_nest *nest, int64_t stride);
/* Writes that later phase. */
void tn_write_finish(tn_writer *w, const tin_kernel *kernel, const tn_partials *partials);

#endif
