/* CUDA source to machine code, with NVRTC and the disk cache. It needs no GPU. */
#ifndef TN_NVRTC_H
#define TN_NVRTC_H

#include "backend/builtin.h"
#include "base/base.h"

/* Finds the newest NVRTC, not past `newest_major`, that compiles for the architecture of the GPU called `gpu`.
 * Must succeed before tn_nvrtc_compile. Call it under the library's lock. */
tin_status tn_nvrtc_load(int newest_major, int architecture, const char *gpu);

typedef struct tn_cubin {
  const char *name, *source; /* with no source there is no image */
  void *image;               /* the result, for the caller to tn_free even after a failure */
} tn_cubin;

/* Compiles on as many threads as the process may use. `architecture` is a compute capability, such as 90. */
tin_status tn_nvrtc_compile(int architecture, tn_cubin *cubins, int count);

#endif
