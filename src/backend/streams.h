/* What a built-in back end adds to its table if it can also launch on other people's streams. */
#ifndef TN_STREAMS_H
#define TN_STREAMS_H

#include "tinsmith/backend.h"

/* A queue of a device's work. */
typedef struct tn_stream {
  void *handle;
  bool is_captured; /* set by a launch that went into a graph of the stream's owner */
} tn_stream;

typedef struct tn_stream_backend {
  /* The scratch memory that a program needs. */
  size_t (*scratch_bytes)(const void *program);
  /* The same for a job that is not compiled yet. */
  tin_status (*measure_scratch)(void *device, const tin_job *job, size_t *bytes);
  /* Makes sure that the device's own stream has so much. */
  tin_status (*reserve_scratch)(void *device, size_t bytes);
  /* The table's launch, on another's stream. One that needs scratch memory has it as one more buffer. */
  tin_status (*launch)(void *device, const tn_stream *stream, const tin_launch *launch);
  /* Likewise its launch_batch, or for NULL on the device's own stream. Without `may_shift`, the same buffers overlap in
   * every run. */
  tin_status (*launch_batch)(void *device, tn_stream *stream, void **batch, const tin_launch *launches, int n_launches,
                             bool may_shift);
  /* Whether kernels can use an address that the caller has. One that they cannot would stop the device. */
  bool (*reaches)(void *device, const void *address);
  /* Waits for the work on every stream of the device. */
  tin_status (*wait_for_all)(void *device);
  /* Whether the owner of a stream is capturing it, and whether all its work is done. Neither waits. */
  tin_status (*is_capturing)(void *device, void *stream, bool *is_capturing);
  tin_status (*is_idle)(void *device, void *stream, bool *is_idle);
  /* Queues a kernel that fails an assertion, and so stops the device, if a fault record is set. */
  tin_status (*assert_clear)(void *device, void *stream, tin_memory record);
} tn_stream_backend;

extern const tn_stream_backend tn_cuda_streams;

#endif
