/* Choosing elements by position, by mask or by order. A position held in a tensor never reaches other memory: out of
 * range, it is a fault (see tin_require), unless `out_of_range` says to ignore it. Positions that these functions give
 * are int32, or int64 where they need that. */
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
/** The element that sorting puts at place `k` along `axis`, counted from 1, and its position.
 *  @python kthvalue(self, k, dim=-1, keepdim=False) */
TIN_API tin_status tin_kthvalue(tin_tensor *x, int64_t k, int axis, bool keep_dims, tin_tensor **values,
                                tin_tensor **positions);
/** The middle element along `axis`, or of all for TIN_NONE; of two, the lower. NaN wins, unless `skip_nan`.
 *  @python median(self, axis=None, keepdim=False, {false})
 *  @python nanmedian(self, axis=None, keepdim=False, {true}) */
TIN_API tin_tensor *tin_median(tin_tensor *x, int axis, bool keep_dims, bool skip_nan);
/** The position of the median along `axis`, or in the flattened tensor for TIN_NONE.
 *  @python argmedian(self, axis=None, keepdim=False, skip_nan=False) */
TIN_API tin_tensor *tin_argmedian(tin_tensor *x, int axis, bool keep_dims, bool skip_nan);
/** Where each element of `x` would go in `sorted` to keep it in order: before its equals, or after them with `right`.
 *  `sorted` is a vector, or has a row for each row of `x`.
 *  @python searchsorted(self, values, right=False) */
TIN_API tin_tensor *tin_searchsorted(tin_tensor *sorted, tin_tensor *x, bool right);

/** How often each of 0, 1, ... occurs in the vector `x`, or the sum of the optional `weights` at those places. There
 *  are `size` bins. For TIN_NONE `x` is computed at once, and there are as many as it needs, and `least_size` or more.
 *  @python bincount(self, weights=None, minlength=0, size=None) */
TIN_API tin_tensor *tin_bincount(tin_tensor *x, tin_tensor *weights, int64_t least_size, tin_dim size);
/** The distinct elements in rising order, or with `consecutive` one of each run of equal ones. Every NaN is distinct.
 *  `x` is computed at once, to count them.
 *  @python unique(self, consecutive=False) */
TIN_API tin_tensor *tin_unique(tin_tensor *x, bool consecutive);
/** The values of unique; the position among them of each element; and how many elements each stands for.
 *  @python unique_groups(self, consecutive=False) */
TIN_API tin_status tin_unique_groups(tin_tensor *x, bool consecutive, tin_tensor **values, tin_tensor **inverse,
                                     tin_tensor **counts);

/** Greedy non-maximum suppression: keeps the best box that is left, and drops those whose intersection over union with
 *  it is above `iou_threshold`. `boxes`, (..., n, 4), has two opposite corners of each, and broadcasts to `scores`,
 *  (..., n), each row of which is taken by itself. Optionally only scores above `score_threshold` count, and at most
 *  `max_kept` in a row. Gives the coordinates in `scores` of the kept boxes, row by row and best first, cut or filled
 * up with -1 to `size` of them. For TIN_NONE they are computed at once, to count them.
 *  @python non_max_suppression(self, scores, iou_threshold, score_threshold=None, max_kept=None, size=None) */
TIN_API tin_tensor *tin_non_max_suppression(tin_tensor *boxes, tin_tensor *scores, tin_tensor *iou_threshold,
                                            tin_tensor *score_threshold, tin_tensor *max_kept, tin_dim size);

typedef enum tin_bag_mode { TIN_BAG_SUM, TIN_BAG_MEAN, TIN_BAG_MAX } tin_bag_mode;

/** One row for each bag of the rows of `table` at `ids`, or zeros for an empty one. Bag i starts at ids[offsets[i]].
 *  With `last_offset_ends`, the last offset only ends a bag. The optional `weights` scale the rows, and the id
 *  `skipped_id`, which may count from the end or be TIN_NONE, is left out.
 *  @python embedding_bag(self, ids, offsets, mode="mean", per_sample_weights=None, include_last_offset=False,
 *          padding_idx=None) */
TIN_API tin_tensor *tin_embedding_bag(tin_tensor *table, tin_tensor *ids, tin_tensor *offsets, tin_bag_mode mode,
                                      tin_tensor *weights, bool last_offset_ends, int64_t skipped_id);

#endif
