/* Reads the strides, dilations and paddings of a convolution or a pool, and slides its windows. */
#include "ops/windows.h"

/* Keeps the products of sizes, strides and dilations far from overflow. */
static bool within(int64_t value, int64_t least) { return value >= least && value <= INT32_MAX; }

static bool check_length(const char *op, const char *name, int count, int rank) {
  if (count == 1 || count == rank) return true;
  return tn_fail(TIN_ERR_VALUE, "%s: got %d %s for %d axes", op, TN_MAX(count, 0), name, rank);
}

bool tn_read_windows(const char *op, const tn_window_lists *lists, tn_windows *windows) {
  if (!tn_check_list(op, lists->kernel, lists->n_kernel) || !tn_check_list(op, lists->dilation, lists->n_dilation) ||
      !tn_check_list(op, lists->padding, lists->n_padding))
    return false;
  int rank = windows->rank = lists->n_kernel;
  if (rank < 1 || rank > TN_MAX_WINDOW_RANK) return tn_fail(TIN_ERR_VALUE, "%s: the kernel has %d axes", op, rank);
  bool has_stride = lists->stride != NULL, paired = lists->n_padding == 2 * rank;
  if ((has_stride && !check_length(op, "strides", lists->n_stride, rank)) ||
      !check_length(op, "dilations", lists->n_dilation, rank) ||
      (!paired && !check_length(op, "paddings", lists->n_padding, rank)))
    return false;

  for (int i = 0; i < rank; i++) {
    tn_window_axis *axis = &windows->axes[i];
    axis->size = lists->kernel[i];
    axis->stride = has_stride ? lists->stride[i % lists->n_stride] : axis->size;
    axis->dilation = lists->dilation[i % lists->n_dilation];
    axis->before = lists->padding[paired ? 2 * (rank - 1 - i) : i % lists->n_padding];
    axis->after = paired ? lists->padding[2 * (rank - 1 - i) + 1] : axis->before;
    if (!within(axis->size, 1) || !within(axis->stride, 1) || !within(axis->dilation, 1))
      return tn_fail(TIN_ERR_VALUE, "%s: kernel sizes, strides and dilations must be from 1 to 2^31 - 1", op);
    if (!within(axis->before, -INT32_MAX) || !within(axis->after, -INT32_MAX))
      return tn_fail(TIN_ERR_VALUE, "%s: a padding is too large", op);
  }
  return true;
}

tin_tensor *tn_pad_for_windows(tin_tensor *x, const tn_windows *windows, tin_tensor *value) {
  tn_dims widths = {0};
  bool padded = false;
  for (int i = windows->rank - 1; i >= 0; i--) {
    tn_dims_extend(&widths, TIN_DIMS(windows->axes[i].before, windows->axes[i].after));
    padded |= windows->axes[i].before != 0 || windows->axes[i].after != 0;
  }
  return padded ? tin_pad(x, TN_DIMS(widths), false, TIN_PAD_CONSTANT, value) : x;
}

tin_tensor *tn_slide_windows(const char *op, tin_tensor *x, const tn_windows *windows) {
  int first = tin_rank(x) - windows->rank;
  for (int i = 0; i < windows->rank && x; i++) {
    const tn_window_axis *axis = &windows->axes[i];
    int64_t length = tin_dim_hi(tin_size(x, first + i));
    if (tn_window_span(axis) > length)
      return tn_fail(TIN_ERR_VALUE, "%s: a kernel that spans %lld does not fit in a padded size of %lld", op,
                     (long long)tn_window_span(axis), (long long)length);
    x = tin_window(x, first + i, axis->size, axis->stride, axis->dilation);
  }
  return x;
}
