/* CUDA source to machine code, with NVRTC and the disk cache. It needs no GPU. */
#ifndef TN_NVRTC_H
#define TN_NVRTC_H

#include "base/base.h"

/* Opens lib`stem`.so of the newest CUDA release that is installed and not past `newest_major`; NULL if there is none.
 */
void *tn_cuda_open_library(const char *stem, int newest_major);

/* Must succeed before tn_nvrtc_compile is called. Call it under the library's lock. */
tin_status tn_nvrtc_load(int newest_major);

typedef struct tn_cubin {
  const char *name, *source; /* with no source there is no image */
  void *image;               /* the result, for the caller to tn_free even after a failure */
} tn_cubin;

/* Compiles on as many threads as the process may use. `architecture` is a compute capability, such as 90. */
tin_status tn_nvrtc_compile(int architecture, tn_cubin *cubins, int count);

#endif
