/* What the scheduler and the code generators both take for a load through windows. */
#ifndef TN_IR_WINDOWS_H
#define TN_IR_WINDOWS_H

#include "tinsmith/kernel.h"

/* Whether `load` reads each element several times over, as a convolution does. The strips of siblings do not count. */
static inline bool tn_has_windows(const tin_kernel *kernel, const tin_expr *load) {
  double points = 1;
  for (int i = kernel->n_siblings > 0; i < kernel->n_axes; i++)
    if (load->axes >> i & 1) points *= (double)kernel->axes[i].size;
  return points > 2 * (double)kernel->buffers[load->slot].size;
}

#endif
