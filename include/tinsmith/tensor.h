/* Tensors: making them, asking about them, computing them, reading them and writing to them.
 *
 * A tensor is a storage and a view of it. Ops only record what to compute, yet a program gives what the same lines
 * would give if each ran at once. Where a function takes a device, NULL means the default one. */
#ifndef TINSMITH_TENSOR_H
#define TINSMITH_TENSOR_H

#include "dim.h"
#include "dtype.h"

typedef struct tin_tensor tin_tensor;
#define TIN_TENSORS(...) TIN_LIST(tin_tensor *const, __VA_ARGS__)

/* Creation. TIN_AUTO is the default float type unless an entry says otherwise. */

/** A number with no width and no device of its own: it takes those of the tensors it meets. An integer past 32
 *  bits is an int64, except beside an unsigned tensor that can hold it. */
TIN_API tin_tensor *tin_int(int64_t value);
TIN_API tin_tensor *tin_float(double value);
TIN_API tin_tensor *tin_bool(bool value);
/** A number of a given dtype, with no device. `value` holds `f` for a float dtype and `i` for any other. */
TIN_API tin_tensor *tin_const(tin_scalar value, tin_dtype dtype);
/** `dim` as a weak integer of rank 0. */
TIN_API tin_tensor *tin_from_dim(tin_dim dim);
/** The inverse of tin_from_dim, also after integer arithmetic. Fails with TIN_ERR_TYPE for any other tensor. */
TIN_API tin_dim tin_as_dim(tin_tensor *x);
/** 0, 1, ..., `length` - 1, with no device. TIN_AUTO is the default integer type. */
TIN_API tin_tensor *tin_iota(tin_dim length, tin_dtype dtype);

/** A copy of the dense, row-major elements at `data`. */
TIN_API tin_tensor *tin_from_data(const void *data, const tin_dim *shape, int rank, tin_dtype dtype,
                                  const char *device);
/** A tensor over the dense, row-major elements at `data`, which is memory of `device` that somebody else allocated,
 *  aligned to one element. Calls release(owner), if not NULL, once it is no longer needed, but not if this fails.
 *  Memory that is not `writable` is never written: the first write moves the tensor to a copy. Before you write to it
 *  yourself, call tin_settle_shared_reads. */
TIN_API tin_tensor *tin_from_memory(void *data, const tin_dim *shape, int rank, tin_dtype dtype, const char *device,
                                    bool writable, void (*release)(void *owner), void *owner);
/** Storage whose values are not set.
 *  @python empty(*shape, device=None, dtype=None) */
TIN_API tin_tensor *tin_empty(const tin_dim *shape, int rank, tin_dtype dtype, const char *device);
/** Storage filled with `value`, which is broadcast to `shape`. TIN_AUTO is the dtype of `value`.
 *  @python full(shape, fill_value, dtype=None, device=None) */
TIN_API tin_tensor *tin_full(const tin_dim *shape, int rank, tin_tensor *value, tin_dtype dtype, const char *device);

/* Queries. For NULL they give 0, -1, NULL, false or TIN_AUTO, and record nothing. */

TIN_API int tin_rank(const tin_tensor *x);
/** The sizes of the axes, valid until `x` is freed or replaced. */
TIN_API const tin_dim *tin_shape(const tin_tensor *x);
/** The size of `axis`; negative axes count from the end. TIN_DIM_INVALID, and TIN_ERR_INDEX, if there is none. */
TIN_API tin_dim tin_size(const tin_tensor *x, int axis);
TIN_API tin_dim tin_numel(const tin_tensor *x);
TIN_API tin_dtype tin_dtype_of(const tin_tensor *x);
/** The name of the device of `x` (or its list: see shard.h), or NULL if it has none. */
TIN_API const char *tin_device_of(const tin_tensor *x);
/** Whether the storage of `x` holds its values, with nothing left to compute. */
TIN_API bool tin_is_realized(const tin_tensor *x);
/** The element of its storage at which `x` starts, if it is a dense, row-major part of that; else -1.
 *  @python _core.dense_offset(x) */
TIN_API int64_t tin_dense_offset(tin_tensor *x);
/** Whether `a` and `b` are views of one storage. */
TIN_API bool tin_same_storage(const tin_tensor *a, const tin_tensor *b);

/* Computing and reading. Weak numbers are read as the default integer or float type. */

/** Computes the storages of `tensors` in one plan. Frees their graphs, except those that lead to a parameter and
 *  have not been differentiated yet: see autograd.h. */
TIN_API tin_status tin_realize(tin_tensor *const *tensors, int n_tensors);
/** Computes `x` and copies its elements to `data`, dense and row-major. Fails unless they take exactly `bytes`. */
TIN_API tin_status tin_read(tin_tensor *x, void *data, size_t bytes);
/** Computes the only element of `x`, and converts it. */
TIN_API tin_status tin_item_float(tin_tensor *x, double *value);
TIN_API tin_status tin_item_int(tin_tensor *x, int64_t *value);

/** Where the elements of a tensor lie: element (i, j, ...) is number offset + i * strides[0] + ... from `base`. */
typedef struct tin_layout {
  void *base; /* memory of the tensor's device */
  int64_t offset, strides[TIN_MAX_RANK];
  bool writable;
  bool copied;  /* this is not the tensor's own memory */
  void *keeper; /* an object in the current scope; the memory is valid while it lives */
} tin_layout;
/** Computes `x`, waits for its device and exposes its memory, which later writes to `x` change. A view that strides
 *  cannot express, such as a reshaped transpose, is exposed as a copy. Lazy tensors that read `x` are computed first,
 * and so do not see the caller's writes. */
TIN_API tin_status tin_expose(tin_tensor *x, tin_layout *layout);

/** Keeps the lazy tensors that this thread has made from seeing later writes to memory that tin_from_memory or
 *  tin_expose shares. It copies the operands that lie there or, if those are much larger than the results, computes the
 *  results. Writes to such memory are carried out. Inside a JIT or a transform it does nothing. Python calls it after
 *  every op. */
TIN_API tin_status tin_settle_shared_reads(void);
/** Whether that has anything to do. It runs no kernel. */
TIN_API bool tin_has_shared_reads(void);

/* Writing. The first three change `x` and return it. */

/** Writes `value`, broadcast to the shape of `x`, into the storage of `x`, where every view of it sees the change.
 *  Fails with TIN_ERR_TYPE if `value` has another dtype and is not a weak number that fits.
 *  @python assign(self, x) */
TIN_API tin_tensor *tin_assign(tin_tensor *x, tin_tensor *value);
/** Makes the handle `x` a view of the storage of `other`, which must have the same shape.
 *  @python replace(self, x) */
TIN_API tin_tensor *tin_replace(tin_tensor *x, tin_tensor *other);
/** Moves `x`, and its gradient, to `device`.
 *  @python to_(self, device) */
TIN_API tin_tensor *tin_move_to(tin_tensor *x, const char *device);

/** The values of `x` in a new storage on `device`; NULL is the device of `x`, if it has one. Values that come
 *  from memory shared by tin_from_memory or tin_expose are taken at once, as they are by tin_to and tin_assign.
 *  @python clone(self, device=None) */
TIN_API tin_tensor *tin_clone(tin_tensor *x, const char *device);
/** A copy of `x` on `device`, or `x` itself if it is there already.
 *  @python to(self, device) */
TIN_API tin_tensor *tin_to(tin_tensor *x, const char *device);
/** A view of `x` through which no gradient flows.
 *  @python detach(self) */
TIN_API tin_tensor *tin_detach(tin_tensor *x);
/** `x` as dense, row-major values in memory, which ends fusion here. Shares the storage of `x` if `x` is all of it, in
 *  order; otherwise it is a copy.
 *  @python contiguous(self) */
TIN_API tin_tensor *tin_contiguous(tin_tensor *x);
/** A view of `x` whose gradient is made contiguous.
 *  @python contiguous_backward(self) */
TIN_API tin_tensor *tin_contiguous_backward(tin_tensor *x);

/* Functions over tensors, for the JIT and the transforms. */

/** A fixed list of tensors, which it keeps alive. */
typedef struct tin_tuple tin_tuple;
TIN_API tin_tuple *tin_tuple_of(tin_tensor *const *tensors, int n_tensors);
TIN_API int tin_tuple_count(const tin_tuple *tuple);
/** Tensor number `position`, in the current scope. Fails with TIN_ERR_INDEX if there is none. */
TIN_API tin_tensor *tin_tuple_get(const tin_tuple *tuple, int position);

/** A function of the caller's. It runs in a scope of its own, and returns its results, or NULL after a failure. */
typedef tin_tuple *(*tin_function)(void *context, tin_tensor *const *arguments, int n_arguments);

#endif
