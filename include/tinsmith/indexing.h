/* Choosing elements by position, by mask or by order. A position held in a tensor never reaches other memory: out of
 * range, it is a fault (see tin_require), unless `out_of_range` says to ignore it. Positions that these functions give
 * are int32. */
#ifndef TINSMITH_INDEXING_H
#define TINSMITH_INDEXING_H

#include "primitives.h"

typedef enum tin_index_kind {
  TIN_INDEX_INT,      /* position `start`, from the end if negative; drops the axis */
  TIN_INDEX_SLICE,    /* start:stop:step as in Python, with TIN_NONE for a part that is left out */
  TIN_INDEX_NEW_AXIS, /* adds an axis of size 1 */
  TIN_INDEX_ELLIPSIS, /* all the axes that the other items leave */
  TIN_INDEX_TENSOR,   /* integer positions, from the end if negative, or a bool mask over as many axes as it has */
} tin_index_kind;

/** One item of a subscript. */
typedef struct tin_index {
  tin_index_kind kind;
  tin_dim start, stop, step;
  tin_tensor *tensor;
} tin_index;

/* x[2, 1:5, ..., rows] is tin_getitem(x, TIN_ITEMS(TIN_AT(2), TIN_SLICE(1, 5, 1), TIN_ELLIPSIS, TIN_PICK(rows))). */
#define TIN_ITEMS(...) TIN_LIST(const tin_index, __VA_ARGS__)
#define TIN_AT(position)                                                                                               \
  { TIN_INDEX_INT, position, 0, 0, NULL }
#define TIN_SLICE(start, stop, step)                                                                                   \
  { TIN_INDEX_SLICE, start, stop, step, NULL }
#define TIN_WHOLE TIN_SLICE(TIN_NONE, TIN_NONE, 1)
#define TIN_NEW_AXIS                                                                                                   \
  { TIN_INDEX_NEW_AXIS, 0, 0, 0, NULL }
#define TIN_ELLIPSIS                                                                                                   \
  { TIN_INDEX_ELLIPSIS, 0, 0, 0, NULL }
#define TIN_PICK(tensor)                                                                                               \
  { TIN_INDEX_TENSOR, 0, 0, 0, tensor }

/** x[items], by PyTorch's rules: a view, unless an item is a tensor. A mask is computed at once, since it decides the
 *  shape. Fails with TIN_ERR_INDEX for an integer out of range or too many items. */
TIN_API tin_tensor *tin_getitem(tin_tensor *x, const tin_index *items, int n_items);
/** x[items] = value, which is broadcast and must have the dtype of `x` or be a number. The last write to a position
 *  wins. */
TIN_API tin_status tin_setitem(tin_tensor *x, const tin_index *items, int n_items, tin_tensor *value);
/** Adds `value` to x[items], once for each time that a position occurs. */
TIN_API tin_status tin_additem(tin_tensor *x, const tin_index *items, int n_items, tin_tensor *value);

/** The rows of `table` at `ids`: the shape of `ids`, then that of one row. A negative id is out of range. */
TIN_API tin_tensor *tin_embedding(tin_tensor *table, tin_tensor *ids);
/** The rows of `table` at `ids`. If `out_of_range` is to ignore them, other ids, negative ones too, give zeros.
 *  @python embedding(self, ids, out_of_range="raise") */
TIN_API tin_tensor *tin_embedding_ex(tin_tensor *table, tin_tensor *ids, tin_out_of_range out_of_range);
/** Adds a last axis of `n_classes` integers, with 1 at the position that `x` holds and 0 elsewhere. */
TIN_API tin_tensor *tin_one_hot(tin_tensor *x, tin_dim n_classes);
/** Adds a last axis with 1 at the position that `x` holds. If `out_of_range` is to ignore it, no class gives zeros.
 *  @python one_hot(self, num_classes, out_of_range="raise") */
TIN_API tin_tensor *tin_one_hot_ex(tin_tensor *x, tin_dim n_classes, tin_out_of_range out_of_range);

typedef enum tin_combine {
  TIN_COMBINE_SUM,
  TIN_COMBINE_PROD,
  TIN_COMBINE_MEAN,
  TIN_COMBINE_AMAX,
  TIN_COMBINE_AMIN,
} tin_combine;

/** A copy of `x` with result[i][index[i][j]] = values[i][j], for axis 1. `index` has the rank of `x`, and is no larger
 *  than `x` on the other axes or than `values` on any. `values` has the dtype of `x`, or is a number. */
TIN_API tin_tensor *tin_scatter(tin_tensor *x, int axis, tin_tensor *index, tin_tensor *values);
/** Like scatter, but can leave out the values whose positions are out of range.
 *  @python _core.scatter(x, dim, index, src, out_of_range) */
TIN_API tin_tensor *tin_scatter_ex(tin_tensor *x, int axis, tin_tensor *index, tin_tensor *values,
                                   tin_out_of_range out_of_range);
/** Like scatter, but combines all the values that land on one element, and that element too if `include_self`. */
TIN_API tin_tensor *tin_scatter_reduce(tin_tensor *x, int axis, tin_tensor *index, tin_tensor *values,
                                       tin_combine combine, bool include_self);
/** Like scatter, but combines all the values that land on one element, and that element too if `include_self`. It can
 *  leave out the values whose positions are out of range.
 *  @python scatter_reduce(self, dim, index, src, reduce, include_self=True, out_of_range="raise") */
TIN_API tin_tensor *tin_scatter_reduce_ex(tin_tensor *x, int axis, tin_tensor *index, tin_tensor *values,
                                          tin_combine combine, bool include_self, tin_out_of_range out_of_range);

/** `value` where the bool `mask` is set, and `x` elsewhere.
 *  @python masked_fill(self, mask, value) */
TIN_API tin_tensor *tin_masked_fill(tin_tensor *x, tin_tensor *mask, tin_tensor *value);
/** A vector of the elements where the bool `mask` is set, cut or filled up to `size`. For TIN_NONE the mask is computed
 *  at once, to count them.
 *  @python masked_select(self, mask, size=None, fill_value=0) */
TIN_API tin_tensor *tin_masked_select(tin_tensor *x, tin_tensor *mask, tin_dim size, tin_tensor *fill);
/** A row of coordinates for each element that is not zero, cut or filled up to `size` rows. For TIN_NONE `x` is
 *  computed at once, to count them.
 *  @python nonzero(self, size=None, fill_value=0) */
TIN_API tin_tensor *tin_nonzero(tin_tensor *x, tin_dim size, int64_t fill);

/** Sorts along `axis`, and gives the positions that the values came from. Equal ones keep their order.
 *  @python sort(self, dim=-1, descending=False) */
TIN_API tin_status tin_sort(tin_tensor *x, int axis, bool descending, tin_tensor **values, tin_tensor **positions);
/** The `k` largest or smallest elements along `axis`, in order, and their positions.
 *  @python _core.topk(x, k, dim, largest) */
TIN_API tin_status tin_topk(tin_tensor *x, tin_dim k, int axis, bool largest, tin_tensor **values,
                            tin_tensor **positions);

#endif
