/* Custom kernels: your own code as a step of a program, given as source text for a device or as a host function. */
#ifndef TINSMITH_CUSTOM_H
#define TINSMITH_CUSTOM_H

#include "tensor.h"

/** A kernel with a name and one or more implementations. */
typedef struct tin_custom tin_custom;

/** An argument of a host function: dense, row-major elements in host memory, valid during the call. */
typedef struct tin_host_array {
  void *data;
  tin_dtype dtype;
  int rank;
  const int64_t *shape; /* a symbolic size is at its upper bound */
  bool written;
} tin_host_array;

/** Computes the written arrays. It may run on any thread, and may use the library. To fail, return tin_fail(...). */
typedef tin_status (*tin_host_function)(void *context, const tin_host_array *arrays, int n_arrays,
                                        const int64_t *integers, int n_integers);

#endif
