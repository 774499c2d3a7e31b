/* The geometry that convolutions and pools share: windows that slide over the last axes of a tensor. */
#ifndef TN_WINDOWS_H
#define TN_WINDOWS_H

#include "ops/ops.h"

#define TN_MAX_WINDOW_RANK ((TIN_MAX_RANK - 4) / 2) /* a convolution has two axes for each, and four more */

typedef struct tn_window_axis {
  int64_t size, stride, dilation;
  int64_t before, after; /* padding, which may be negative */
} tn_window_axis;

typedef struct tn_windows {
  int rank;
  tn_window_axis axes[TN_MAX_WINDOW_RANK];
} tn_windows;

/* The lists as a caller gives them (see tinsmith/network.h). A NULL `stride` is the kernel. */
typedef struct tn_window_lists {
  const int64_t *kernel;
  int n_kernel;
  const int64_t *stride;
  int n_stride;
  const int64_t *dilation;
  int n_dilation;
  const int64_t *padding;
  int n_padding;
} tn_window_lists;

bool tn_read_windows(const char *op, const tn_window_lists *lists, tn_windows *windows);
/* The distance that one window covers. */
static inline int64_t tn_window_span(const tn_window_axis *axis) { return (axis->size - 1) * axis->dilation + 1; }
/* Pads the last axes with `value`, or with zeros for NULL. */
tin_tensor *tn_pad_for_windows(tin_tensor *x, const tn_windows *windows, tin_tensor *value);
/* Slides the windows over `x`, which is padded already: (..., positions...) gives (..., windows..., kernel...). */
tin_tensor *tn_slide_windows(const char *op, tin_tensor *x, const tn_windows *windows);

#endif
