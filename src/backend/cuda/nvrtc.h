/* CUDA source to machine code, with NVRTC and the disk cache. It needs no GPU. */
#ifndef TN_NVRTC_H
#define TN_NVRTC_H

#include "backend/builtin.h"
#include "base/base.h"

/* Finds the newest NVRTC, not past `newest_major`, that compiles for the architecture of the GPU called `gpu`.
 * Must succeed before any compile. Call it under the library's lock. */
tin_status tn_nvrtc_load(int newest_major, int architecture, const char *gpu);

typedef struct tn_cuda_source {
  const char *name, *text; /* with no text there is no image */
} tn_cuda_source;

/* Up to `capacity` sources, numbered from 0, which compile in that order on as many threads as the process may use.
 * `architecture` is a compute capability, such as 90. */
typedef struct tn_nvrtc_queue tn_nvrtc_queue;
tn_nvrtc_queue *tn_nvrtc_queue_new(int architecture, int capacity);
/* Starts on a source, whose name must outlast the queue. */
tin_status tn_nvrtc_add(tn_nvrtc_queue *queue, tn_cuda_source source);
/* Gives the machine code of a source, which belongs to the queue. */
tin_status tn_nvrtc_await(tn_nvrtc_queue *queue, int number, const void **image);
/* Waits for the compiles that have begun, and begins no more. Takes NULL. */
void tn_nvrtc_queue_free(tn_nvrtc_queue *queue);

/* Compiles one source. The caller frees the image. */
tin_status tn_nvrtc_compile(int architecture, tn_cuda_source source, void **image);

#endif
