/* Rearranging elements, beyond the primitives. A view shares the storage of its input, so a write through it is seen
 * there. A list of results is an array that belongs to the current scope, with its length in `*count`. */
#ifndef TINSMITH_MOVEMENT_H
#define TINSMITH_MOVEMENT_H

#include "tensor.h"

typedef enum tin_pad_mode { TIN_PAD_CONSTANT, TIN_PAD_REFLECT, TIN_PAD_REPLICATE, TIN_PAD_CIRCULAR } tin_pad_mode;
typedef enum tin_grid_order { TIN_GRID_IJ, TIN_GRID_XY } tin_grid_order;

/* Views. */

/** Swaps two axes.
 *  @python transpose(self, dim0=1, dim1=0)
 *  @python T(self, {1}, {0}) property */
TIN_API tin_tensor *tin_transpose(tin_tensor *x, int first, int second);
/** Drops `axis` if its size is 1, or every such axis for TIN_NONE.
 *  @python squeeze(self, dim=None) */
TIN_API tin_tensor *tin_squeeze(tin_tensor *x, int axis);
/** Adds an axis of size 1, which is `axis` of the result.
 *  @python unsqueeze(self, dim) */
TIN_API tin_tensor *tin_unsqueeze(tin_tensor *x, int axis);
/** Merges the axes from `first` to `last` inclusive into one.
 *  @python flatten(self, start_dim=0, end_dim=-1) */
TIN_API tin_tensor *tin_flatten(tin_tensor *x, int first, int last);
/** Splits `axis` into axes of the given sizes, one of which may be -1.
 *  @python unflatten(self, dim, sizes) */
TIN_API tin_tensor *tin_unflatten(tin_tensor *x, int axis, const tin_dim *sizes, int n_sizes);
/** Keeps the start of each axis, to reach `shape`. A size of TIN_NONE stays as it is.
 *  @python shrink_to(self, shape, *args) */
TIN_API tin_tensor *tin_shrink_to(tin_tensor *x, const tin_dim *shape, int rank);
/** Windows of `size` elements along `axis`, `step` apart. A new last axis runs inside one window.
 *  @python unfold(self, dim, size, step) */
TIN_API tin_tensor *tin_unfold(tin_tensor *x, int axis, tin_dim size, int64_t step);
/** Replaces two axes by a last one that runs along their diagonal, `offset` places above the main one.
 *  @python diagonal(self, offset=0, dim1=0, dim2=1) */
TIN_API tin_tensor *tin_diagonal(tin_tensor *x, int64_t offset, int first, int second);
/** Splits, reorders and merges axes by name, as in "b (h d) ... -> b h ... d". `names` and `sizes` give the sizes that
 *  do not follow from the shape.
 *  @python _core.rearrange(x, formula, names, sizes) */
TIN_API tin_tensor *tin_rearrange(tin_tensor *x, const char *formula, const char *const *names, int n_names,
                                  const tin_dim *sizes, int n_sizes);
/** Cuts `axis` into pieces of the given sizes, which must add up to its size.
 *  @python _core.split(x, sizes, dim) */
TIN_API tin_tensor **tin_split(tin_tensor *x, const tin_dim *sizes, int n_sizes, int axis, int *count);
/** Cuts `axis` into pieces of `size`; the last may be smaller.
 *  @python _core.split_every(x, size, dim) */
TIN_API tin_tensor **tin_split_every(tin_tensor *x, int64_t size, int axis, int *count);
/** Cuts `axis` into at most `chunks` pieces of one size; the last may be smaller.
 *  @python chunk(self, chunks, dim=0) returns list */
TIN_API tin_tensor **tin_chunk(tin_tensor *x, int64_t chunks, int axis, int *count);
/** Broadcasts each vector along an axis of its own to one grid. TIN_GRID_XY swaps the first two axes.
 *  @python meshgrid(self+*args, indexing="ij") */
TIN_API tin_tensor **tin_meshgrid(tin_tensor *const *vectors, int n_vectors, tin_grid_order order, int *count);

/* Copies. */

/** Joins tensors along `axis`. Their other sizes must agree.
 *  @python cat(self+*args, dim=0) */
TIN_API tin_tensor *tin_cat(tin_tensor *const *tensors, int n_tensors, int axis);
/** Joins tensors of one shape along a new axis.
 *  @python stack(self+*args, dim=0) */
TIN_API tin_tensor *tin_stack(tin_tensor *const *tensors, int n_tensors, int axis);
/** Adds elements before and after each axis, or removes them for a negative width. If `every_axis`, `widths` has a
 *  pair for each axis from the first; otherwise pairs go from the last axis backwards, as far as they reach. `value`
 *  fills in TIN_PAD_CONSTANT; NULL is 0.
 *  @python pad(self, padding, mode="constant", value=None) -> (self, padding, {paired}, mode, value) */
TIN_API tin_tensor *tin_pad(tin_tensor *x, const tin_dim *widths, int n_widths, bool every_axis, tin_pad_mode mode,
                            tin_tensor *value);
/** Appends `value`, or 0 for NULL, to each axis to reach `shape`. A size of TIN_NONE stays as it is.
 *  @python pad_to(self, shape, *args, value=None) */
TIN_API tin_tensor *tin_pad_to(tin_tensor *x, const tin_dim *shape, int rank, tin_tensor *value);
/** Rotates each of `axes` forwards by its shift. With TIN_ALL_AXES, rotates the flattened tensor by one shift.
 *  @python roll(self, shifts, dims=None) */
TIN_API tin_tensor *tin_roll(tin_tensor *x, const int64_t *shifts, int n_shifts, const int64_t *axes, int n_axes);
/** Tiles `x` the given number of times along each axis. Extra counts add leading axes.
 *  @python repeat(self, repeats, *args) */
TIN_API tin_tensor *tin_repeat(tin_tensor *x, const tin_dim *repeats, int n_repeats);
/** Repeats each element in place along `axis`, or in the flattened tensor for TIN_NONE.
 *  @python repeat_interleave(self, repeats, dim=None) */
TIN_API tin_tensor *tin_repeat_interleave(tin_tensor *x, tin_dim repeats, int axis);
/** A square matrix with the vector `x` on its diagonal.
 *  @python diag(self) */
TIN_API tin_tensor *tin_diag(tin_tensor *x);
/** Zeroes what lies above a diagonal of the last two axes, `diagonal` places above the main one.
 *  @python tril(self, diagonal=0) */
TIN_API tin_tensor *tin_tril(tin_tensor *x, tin_dim diagonal);
/** Zeroes what lies below a diagonal of the last two axes, `diagonal` places above the main one.
 *  @python triu(self, diagonal=0) */
TIN_API tin_tensor *tin_triu(tin_tensor *x, tin_dim diagonal);

#endif
