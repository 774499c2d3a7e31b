/* What composed ops need beyond the public API: argument checks, two raw primitives, and named calls.
 *
 * Nothing here needs tn_enter. A check gives false, with a failure recorded, for a NULL tensor too. */
#ifndef TN_TENSOR_H
#define TN_TENSOR_H

#include "ir/index.h"
#include "tensor/integers.h"
#include "tinsmith/primitives.h"

/* The dtypes of the options DEFAULT_FLOAT and DEFAULT_INT. */
tin_dtype tn_default_float(void);
tin_dtype tn_default_int(void);
/* The default type for a weak one, and any other itself. */
tin_dtype tn_strong_dtype(tin_dtype dtype);
/* What exp gives for an operand of `dtype`: itself if it is a float type. */
tin_dtype tn_float_dtype(tin_dtype dtype);
/* What a sum of `dtype` adds up in: at least 32 bits wide. */
tin_dtype tn_sum_dtype(tin_dtype dtype);
/* int32 if it can hold every position below `size`, and otherwise int64. */
tin_dtype tn_position_dtype(tin_dim size);
/* `positions` as int64 if that is the default integer type. A narrower default might not hold them. */
tin_tensor *tn_widen_positions(tin_tensor *positions);

/* The usual name of a device, or of the first in a list. */
const char *tn_first_device(const char *devices);

bool tn_check_tensor(const char *op, const tin_tensor *x);
bool tn_check_tensors(const char *op, tin_tensor *const *tensors, int n_tensors);
/* These also let through the nodes that have no value, such as a store. */
bool tn_check_node(const char *op, const tin_tensor *x);
bool tn_check_nodes(const char *op, tin_tensor *const *nodes, int n_nodes);
/* A tensor whose values need nothing that has been overwritten or discarded. */
bool tn_check_values(const char *op, tin_tensor *x);
/* A pointer and a count that fit together. */
bool tn_check_list(const char *op, const void *list, int count);
/* Integers and live symbolic dims, of any sign. */
bool tn_check_dims(const char *op, const tin_dim *dims, int n_dims);
/* A shape that a tensor can have. */
bool tn_check_shape(const char *op, const tin_dim *shape, int rank);
/* A dtype that a tensor can have. */
bool tn_check_dtype(const char *op, tin_dtype dtype);
/* Tensors, none NULL, that one op may combine. */
bool tn_check_devices(const char *op, tin_tensor *const *tensors, int n_tensors);
/* Checks a <= b: by their bounds, or else by their bound values, which the JIT then checks again at each replay. */
bool tn_require_at_most(const char *op, tin_dim a, tin_dim b);
/* Whether `dim` follows from a size that depends on values, which is a variable whose name starts so. */
#define TN_FOUND_SIZE "size found as the plan runs, "
bool tn_is_found_size(tin_dim dim);
/* A tensor of rank 0 has the axes 0 and -1. */
bool tn_check_axis(const char *op, const tin_tensor *x, int64_t axis);
/* A checked axis, counted from the front. */
static inline int tn_axis_of(const tin_tensor *x, int64_t axis) {
  return (int)(axis < 0 ? axis + TN_MAX(tin_rank(x), 1) : axis);
}
/* Sets bit i of `*mask` for each axis i of a list, which may be TIN_ALL_AXES. Fails for an axis listed twice. */
bool tn_axes_mask(const char *op, const tin_tensor *x, const int64_t *axes, int n_axes, uint32_t *mask);
/* The shape that all of `tensors` broadcast to. `shape` has room for TIN_MAX_RANK sizes. */
bool tn_broadcast_shape(const char *op, tin_tensor *const *tensors, int n_tensors, tin_dim *shape, int *rank);
/* "(32, 10)", for messages. */
static inline tn_label tn_shape_of(const tin_tensor *x) { return tn_shape_text(tin_shape(x), tin_rank(x)); }

/* Whether `x` is one constant, perhaps broadcast, that has no device. If so gives it, as its dtype holds it. */
bool tn_constant_of(const tin_tensor *x, tin_scalar *value);
/* From now on every lazy tensor that reads an old version of `x` stays readable, retained or not, at the cost of a
 * copy. For small state that ops advance on their own, such as the random counter. */
void tn_keep_versions(tin_tensor *x);
/* Says that `x`, from tin_from_memory, lies in a mapped file, which nobody writes. */
void tn_mark_mapped(tin_tensor *x);
/* tin_gather for positions that have been checked. If one is out of range after all, a float is NaN: a library that
 * shares our memory may read the result before the fault is raised. */
tin_tensor *tn_gather_checked(tin_tensor *x, int axis, tin_tensor *index);
/* tin_gather and tin_scatter_with for positions that are known to be good, or that mean "nowhere" if they are not. */
static inline tin_tensor *tn_gather(tin_tensor *x, int axis, tin_tensor *index) {
  return tin_gather_ex(x, axis, index, TIN_OUT_OF_RANGE_IGNORE);
}
tin_tensor *tn_scatter(tin_tensor *x, int axis, tin_tensor *index, tin_tensor *values, tin_op combine);
/* The values of `x`, which count as bad if a check that `others` follow from fails. It costs nothing at run time. */
tin_tensor *tn_subject_to_checks(tin_tensor *x, tin_tensor *const *others, int n_others);
/* `positions`, required to lie in an axis of `size` unless `mode` says otherwise. */
tin_tensor *tn_positions_in(const char *op, tin_tensor *positions, tin_dim size, tin_out_of_range mode);
/* A tensor on the CPU whose memory `read` fills, with the lock released. */
tin_tensor *tn_from_reader(tin_status (*read)(const void *context, void *to, size_t bytes), const void *context,
                           const tin_dim *shape, int rank, tin_dtype dtype);
/* The POW primitive: C's pow, after promotion to a float type. */
tin_tensor *tn_float_pow(tin_tensor *base, tin_tensor *exponent);
/* The elementwise `op` on complex numbers, of which `b` is NULL if it takes one. src/ops/complex.c has the formulas. */
tin_tensor *tn_complex_formula(const char *name, tin_op op, tin_dtype dtype, tin_tensor *a, tin_tensor *b);
/* Records that `op` does not take the complex `dtype`, and gives NULL. */
void *tn_refuse_complex(const char *op, tin_dtype dtype);
/* Whether `x` is a complex number written in the program, which has the precision of what it meets. */
bool tn_is_plain_complex(const tin_tensor *x);
/* The REDUCE primitive over a mask of axes, in the dtype of `x`. `combine` is ADD, MUL, MAX or MIN. */
tin_tensor *tn_reduce(tin_tensor *x, tin_op combine, uint32_t mask, bool keep_dims);

/* Named calls: composed ops that a back end may take whole (docs/backends.md). */

#define TN_MAX_NAMED_OPERANDS 20 /* inputs and outputs together */

typedef struct tn_named_operands {
  const tin_scalar *attributes;
  int n_attributes, n_inputs, n_outputs;
  tin_tensor *inputs[TN_MAX_NAMED_OPERANDS];
  tin_tensor *outputs[TN_MAX_NAMED_OPERANDS];
} tn_named_operands;

/* A static description. Its functions use the public API, and report failure by leaving a NULL where a tensor is due.
 */
typedef struct tn_named_op {
  const char *name;
  /* Sets call->outputs. It must depend on nothing but the attributes and the inputs' shapes and dtypes, since the
   * graph that it builds is cached. */
  void (*body)(tn_named_operands *call);
  /* Sets input_gradients[i] wherever wanted[i]. An output that has no gradient has NULL in `output_gradients`. If this
   * is NULL, the body is differentiated. */
  void (*gradient)(const tn_named_operands *call, tin_tensor *const *output_gradients, const bool *wanted,
                   tin_tensor **input_gradients);
  /* A mask of the axes, the same in every operand, along which equal parts can be computed apart, as a batch can. An
   * input may be broadcast along them. */
  uint32_t separable_axes;
} tn_named_op;

/* Sets `outputs`, to NULL after a failure. A back end sees the inputs and then the outputs as its operands. */
tin_status tn_named_call(const tn_named_op *op, const tin_scalar *attributes, int n_attributes,
                         tin_tensor *const *inputs, int n_inputs, tin_tensor **outputs, int n_outputs);
/* The CALL itself, on nodes of constant shapes and strong dtypes. `call` gives the attributes and the counts. */
tn_node *tn_named_call_node(const tn_named_op *op, const tn_named_operands *call, tn_node *const *inputs);

#endif
