/* Twins: a tensor and its reference array, built by the same calls, with a record of those calls for a report. */
#ifndef TESTS_TWINS_H
#define TESTS_TWINS_H

#include "reference.h"
#include "tinsmith/primitives.h"

#include <setjmp.h>

typedef struct twin {
  int number;
  tin_tensor *tensor; /* retained, so that it keeps its values whatever is overwritten; NULL once dropped */
  reference *expected;
  bool overlaps; /* several of its elements share their storage, so it cannot be written */
} twin;

/* One run of a program. Any failure is added to the transcript and jumps to `failed`. */
typedef struct trial {
  tn_arena arena;
  TN_LIST(twin *) twins;
  tn_text transcript;
  jmp_buf failed;
  bool may_record_again; /* as a JIT does to give a size that keeps coming back its own kernels */
} trial;

void trial_free(trial *run);

twin *twin_from(trial *run, reference *values);
twin *twin_const(trial *run, tin_dtype dtype, tin_scalar value);
twin *twin_iota(trial *run, tin_dim length, tin_dtype dtype);
twin *twin_from_dim(trial *run, tin_dim dim, tin_dtype dtype);

twin *twin_cast(trial *run, twin *x, tin_dtype dtype);
twin *twin_bitcast(trial *run, twin *x, tin_dtype dtype);
/* Operands have one dtype, and broadcast. `b` is NULL for an op of one operand. */
twin *twin_elementwise(trial *run, tin_op op, twin *a, twin *b);
twin *twin_where(trial *run, twin *condition, twin *yes, twin *no);

twin *twin_reshape(trial *run, twin *x, const tin_dim *shape, int rank);
twin *twin_expand(trial *run, twin *x, const tin_dim *shape, int rank);
twin *twin_permute(trial *run, twin *x, const int64_t *order);
twin *twin_flip(trial *run, twin *x, int axis);
twin *twin_narrow(trial *run, twin *x, int axis, tin_dim start, tin_dim size);
twin *twin_pad(trial *run, twin *x, int axis, tin_dim before, tin_dim after);
twin *twin_window(trial *run, twin *x, int axis, int64_t size, int64_t step, int64_t dilation);
twin *twin_strided(trial *run, twin *x, const int64_t *shape, int rank, const int64_t *strides, int64_t offset);

twin *twin_reduce(trial *run, twin *x, tin_op combine, uint32_t axes, bool keep_dims);
twin *twin_fold(trial *run, twin *x, int axis, tin_dim length, int64_t step, int64_t dilation);
twin *twin_scan(trial *run, twin *x, int axis, tin_op combine);
twin *twin_gather(trial *run, twin *x, int axis, twin *index);
twin *twin_scatter(trial *run, twin *x, int axis, twin *index, twin *values, tin_op combine);
twin *twin_argsort(trial *run, twin *x, int axis, bool descending);

twin *twin_contiguous(trial *run, twin *x);
twin *twin_clone(trial *run, twin *x, const char *device);
/* `axis` is -1 for a whole copy on each device. */
twin *twin_shard(trial *run, twin *x, const char *devices, int axis);
/* What `build` makes of `x`, inside a call. */
twin *twin_call(trial *run, twin *(*build)(void *context, twin *x), void *context, twin *x, bool precompile);
/* `build` under the JIT. Its arguments are a tensor and some variables. */
typedef struct twin_jit twin_jit;
twin_jit *twin_jit_new(trial *run, twin *(*build)(void *context, twin *x), void *context);
void twin_jit_call(twin_jit *jit, twin *x, const tin_dim *variables, int n_variables);
/* A call that must replay. The reference, for the result and for writes to `x`, is from a plain call on a copy. */
twin *twin_jit_replay(twin_jit *jit, twin *x, const tin_dim *variables, int n_variables);
/* For `y` linear in `x`, the sum of `x` times its gradient, which must be the sum of `y` times `seed`. */
twin *twin_adjoint(trial *run, twin *x, twin *y, twin *seed);
void twin_assign(trial *run, twin *target, twin *value);
void twins_realize(trial *run, twin *const *twins, int count);
/* Reads the tensor and holds it against the reference. */
void twin_check(trial *run, twin *x);
void twin_drop(twin *x);

#endif
