/* What the composed ops share: lists of sizes, working precision, several results, and a few common formulas.
 *
 * A public op opens a scope and returns through it, so that only its result reaches the caller. The helpers here and
 * the static ones leave their temporaries in that scope. */
#ifndef TN_OPS_H
#define TN_OPS_H

#include "tensor/tensor.h"
#include "tinsmith.h"

#include <math.h>

/* A shape, or a list of axes or widths. It has room for more than any op accepts, and drops what does not fit, so that
 * a list that grew too long is refused by the primitive that gets it. */
typedef struct tn_dims {
  int count;
  tin_dim at[2 * TIN_MAX_RANK + 2];
} tn_dims;
#define TN_DIMS(dims) (dims).at, (dims).count

void tn_dims_push(tn_dims *dims, tin_dim dim);
void tn_dims_extend(tn_dims *dims, const tin_dim *more, int count);
void tn_dims_repeat(tn_dims *dims, tin_dim dim, int count);
/* Appends first, first + 1, ..., end - 1. */
void tn_dims_range(tn_dims *dims, int first, int end);
/* Appends the sizes of the axes from `first` to `end` - 1. */
void tn_dims_of_axes(tn_dims *dims, const tin_tensor *x, int first, int end);
tn_dims tn_dims_of(const tin_tensor *x);
tin_dim tn_dims_product(const tin_dim *dims, int count);
bool tn_same_shape(const tin_tensor *a, const tin_tensor *b);

/* The bits for the axes from `first` to `end` - 1. */
static inline uint32_t tn_axes_between(int first, int end) { return (uint32_t)((1ull << end) - (1ull << first)); }
static inline uint32_t tn_last_axes(const tin_tensor *x, int count) {
  return tn_axes_between(TN_MAX(tin_rank(x) - count, 0), tin_rank(x));
}
/* How many elements a reduction over `mask` takes in. */
tin_dim tn_reduced_count(const tin_tensor *x, uint32_t mask);

bool tn_check_rank(const char *op, const tin_tensor *x, int least);
/* Fails unless the sizes of the axes in `mask` are plain integers. */
bool tn_check_concrete(const char *op, const tin_tensor *x, uint32_t mask);
/* Fails unless `x`, the argument called `name`, has an integer dtype. */
bool tn_check_integers(const char *op, const char *name, const tin_tensor *x);

/* The float type to compute in for operands of `dtype`: float32 for the narrow ones. */
tin_dtype tn_wide_dtype(tin_dtype dtype);
static inline tin_tensor *tn_widen(tin_tensor *x) { return tin_cast(x, tn_wide_dtype(tin_dtype_of(x))); }
/* For a formula that holds for complex numbers too, which tn_widen refuses. */
static inline tin_tensor *tn_widen_any(tin_tensor *x) { return tn_is_complex(tin_dtype_of(x)) ? x : tn_widen(x); }
/* Ends `scope` and returns `result`, rounded to the float type for operands of `dtype`. */
tin_tensor *tn_return_float(tin_scope scope, tin_tensor *result, tin_dtype dtype);
/* Ends `scope` with the reduced losses. The mean divides by the sum of `weights`, or by the count if that is NULL. */
tin_tensor *tn_return_loss(tin_scope scope, tin_tensor *losses, tin_tensor *weights, tin_reduction reduction,
                           tin_dtype dtype);
/* Under the option AUTOCAST: an operand of a product in that dtype, and float32 for a result that needs range. */
tin_tensor *tn_autocast(tin_tensor *x);
tin_dtype tn_autocast_wide(tin_dtype dtype);
/* The dtype of a sum of `dtype`: floats stay as they are, and integers have at least 32 bits. */
tin_dtype tn_total_dtype(tin_dtype dtype);
/* The number that `combine` leaves any value of `dtype` unchanged by. */
tin_tensor *tn_neutral(tin_op combine, tin_dtype dtype);

/* Sets each of `results` to NULL. Fails if there is no place for one. */
tin_status tn_clear_results(const char *op, tin_tensor **const *results, int n_results);
#define TN_CLEAR_RESULTS(op, ...) tn_clear_results(op, TIN_LIST(tin_tensor **const, __VA_ARGS__))
/* Ends `scope` and hands `results` to the one around it. If any is NULL or that fails, they all become NULL. */
tin_status tn_return_all(tin_scope scope, tin_tensor **const *results, int n_results);
#define TN_RETURN_ALL(scope, ...) tn_return_all(scope, TIN_LIST(tin_tensor **const, __VA_ARGS__))
/* An array of `count` NULL tensors, which belongs to the current scope. */
tin_tensor **tn_tensor_array(int64_t count);

/* `x` in a storage of its own, for an op that is no view but was made of views. It costs no kernel. */
tin_tensor *tn_fresh(tin_tensor *x);

static inline tin_tensor *tn_times(tin_tensor *x, double factor) { return tin_mul(x, tin_float(factor)); }
static inline tin_tensor *tn_plus(tin_tensor *x, double term) { return tin_add(x, tin_float(term)); }
/* `x` with `stand_in` where `unsafe`. The unused branch of a `where` still passes a gradient of 0 back, and 0 times
 * an infinite derivative is NaN, so a formula must never see an input outside its own range. */
static inline tin_tensor *tn_avoiding(tin_tensor *unsafe, tin_tensor *x, double stand_in) {
  return tin_where(unsafe, tin_float(stand_in), x);
}
static inline tin_tensor *tn_is_within(tin_tensor *position, tin_tensor *size) {
  return tin_bitwise_and(tin_ge(position, tin_int(0)), tin_lt(position, size));
}
/* -1 or 1. Multiplying by it gives an absolute value whose gradient is not 0 at 0. */
static inline tin_tensor *tn_side_of(tin_tensor *x) {
  return tin_where(tin_lt(x, tin_int(0)), tin_int(-1), tin_int(1));
}
/* The square root, with a gradient of 0 at 0, as a norm has. */
tin_tensor *tn_norm_root(tin_tensor *x);

/* 0, 1, ..., `size` - 1, followed by `trailing` axes of size 1, so that it broadcasts along one axis of a tensor. */
tin_tensor *tn_positions(tin_dim size, int trailing);
static inline tin_tensor *tn_reshape_like(tin_tensor *x, const tin_tensor *like) {
  return like ? tin_reshape(x, tin_shape(like), tin_rank(like)) : NULL;
}
static inline tin_tensor *tn_expand_like(tin_tensor *x, const tin_tensor *like) {
  return like ? tin_expand(x, tin_shape(like), tin_rank(like)) : NULL;
}
/* Moves axis `from` to be axis `to`. Neither is negative. */
tin_tensor *tn_move_axis(tin_tensor *x, int from, int to);
/* Pads one axis with zeros. */
tin_tensor *tn_pad_axis(tin_tensor *x, int axis, tin_dim before, tin_dim after);
/* `count` elements of one axis, `step` apart from `start`, as a view. */
tin_tensor *tn_every_nth(tin_tensor *x, int axis, int64_t start, int64_t count, int64_t step);

/* The sum over `mask` of a * b, which broadcast, as `dtype`. This is the spelling that the scheduler
 * knows as a contraction. The summed axes are dropped. */
tin_tensor *tn_contract(tin_tensor *a, tin_tensor *b, uint32_t mask, tin_dtype dtype);
/* Likewise where an operand is complex. */
tin_tensor *tn_complex_contract(tin_tensor *a, tin_tensor *b, uint32_t mask, tin_dtype dtype);
tin_tensor *tn_complex_tan(tin_tensor *z);
tin_tensor *tn_complex_sinh(tin_tensor *z);
tin_tensor *tn_complex_cosh(tin_tensor *z);
/* tin_matmul of floats, whatever AUTOCAST says: for an op that needs its precision. */
static inline tin_tensor *tn_matmul(tin_tensor *a, tin_tensor *b) {
  return tin_matmul_as(a, b, tn_promoted_dtype(a, b));
}
/* For tn_exact_dtype: the greatest magnitude of a sum of so many products of integers like those of `a` and `b`. */
double tn_contraction_bound(const tin_tensor *a, const tin_tensor *b, tin_dim terms);
/* The mean over `mask`, in the dtype of `x`, which is a float type. */
tin_tensor *tn_mean(tin_tensor *x, uint32_t mask, bool keep_dims);
/* x - max(x) over `mask`, which keeps exp finite. */
tin_tensor *tn_below_peak(tin_tensor *x, uint32_t mask);
/* The least of `positions`, which broadcasts against `x`, at which `x` holds its MAX or MIN over `mask`. */
tin_tensor *tn_first_extreme(tin_tensor *x, tin_op combine, tin_tensor *positions, uint32_t mask, bool keep_dims);

#endif
