/* How a device joins Tinsmith: it describes itself, and allocates, copies, compiles and launches.
 *
 * A function that fails calls tin_fail. Work given to one device runs in order, and may run after the call returns.
 * Any function may be called from any thread, and from several at once. */
#ifndef TINSMITH_BACKEND_H
#define TINSMITH_BACKEND_H

#include "kernel.h"

#define TIN_BACKEND_ABI 1

/** What the scheduler and the runtime need to know of a device. */
typedef struct tin_target {
  char description[128]; /* for people: "NVIDIA H100, sm_90" */
  uint32_t dtypes;       /* bit d is set if kernels may use dtype d */
  bool host_memory;      /* allocations are ordinary pointers and launches finish before they return */
  bool plain_operands;   /* contractions are fastest when each operand is one load, so compute operands beforehand */
  bool any_strides;      /* a load costs the same at any stride, so no input is worth a copy in another layout */
  bool loops_products;   /* even a short sum of products is best as a REDUCE, and is not written out term by term */
  int max_buffers;       /* in one kernel */
  int64_t max_row;       /* the elements in the longest row of a ROWS kernel */
  int64_t min_rows;      /* the rows it takes to keep the device busy */
  bool symbolic_calls;   /* `claims` is also offered named calls whose sizes are known only at launch */
  /* Products of fewer operations may come as one kernel with `n_siblings`. The second is for 16-bit factors. */
  int64_t sibling_flops, narrow_sibling_flops;
} tin_target;

/** A place in device memory. `base` came from `allocate`; it need not be an address. */
typedef struct tin_memory {
  void *base;
  size_t offset; /* in bytes */
} tin_memory;

/** A tensor argument of a call: element (i, j, ...) is at offset + i * strides[0] + ... in its buffer. */
typedef struct tin_operand {
  tin_dtype dtype;
  int rank;
  int64_t shape[TIN_MAX_RANK], strides[TIN_MAX_RANK], offset; /* in elements */
  bool written;
} tin_operand;

/** For each number of an operand, the launch scalar that it depends on, or -1. Such a size is the scalar, and the
 * operand has its upper bound. Such a stride or offset is the operand's times the scalar. */
typedef struct tin_operand_scalars {
  int shape[TIN_MAX_RANK], strides[TIN_MAX_RANK], offset;
} tin_operand_scalars;

/** A named call (see docs/backends.md), or a user's kernel as source text. Operand i is in
 *  buffer i of the launch. Written operands, and all those of a user's kernel, are dense and row-major. */
typedef struct tin_call_site {
  const char *name;
  const char *source; /* NULL for a named call */
  int n_attributes;
  const tin_scalar *attributes;
  int n_operands;
  const tin_operand *operands;
  int n_scalars;
  const tin_operand_scalars *at_launch; /* for each operand, or NULL if all their numbers are constant */
} tin_call_site;

/** Something to compile: one of the two is set. Both outlive the program made from them. */
typedef struct tin_job {
  const tin_kernel *kernel;
  const tin_call_site *call;
} tin_job;

typedef struct tin_launch {
  void *program;
  const tin_memory *buffers;
  const tin_scalar *scalars;
} tin_launch;

typedef struct tin_backend {
  int abi;          /* TIN_BACKEND_ABI */
  const char *name; /* "CUDA" serves the devices "CUDA", "CUDA:1", ... */

  /* Opens device number `ordinal`, once for the life of the process. The other functions get `*device`. */
  tin_status (*open)(int ordinal, void **device, tin_target *target);

  /* Memory is aligned to 64 bytes. The runtime keeps freed blocks for reuse, so these need not be quick. */
  tin_status (*allocate)(void *device, size_t bytes, void **base);
  void (*free)(void *device, void *base, size_t bytes);
  /* The host memory may be reused as soon as these return. */
  tin_status (*upload)(void *device, tin_memory to, const void *from, size_t bytes);
  tin_status (*download)(void *device, void *to, tin_memory from, size_t bytes);

  /* Makes one program for each job, or none at all. Whatever a launch needs beyond its buffers is reserved here. */
  tin_status (*compile)(void *device, const tin_job *jobs, int n_jobs, void **programs);
  void (*discard)(void *device, void *program);
  tin_status (*launch)(void *device, const tin_launch *launch);

  /* The rest may be NULL. */

  /* Waits for all work given so far. */
  tin_status (*synchronize)(void *device);
  /* Launches, waits, and reports the time on the device's own clock. */
  tin_status (*launch_timed)(void *device, const tin_launch *launch, double *seconds);
  /* Whether `compile` takes this named call whole. Strides are not final yet: it must then take any. */
  bool (*claims)(void *device, const tin_call_site *call);
  /* Runs a list of launches as one unit. `*batch` starts as NULL and is the back end's to keep between runs of the
   * same programs, whose buffers and scalars may change, as may the number of times a loop repeats them. */
  tin_status (*launch_batch)(void *device, void **batch, const tin_launch *launches, int n_launches);
  void (*discard_batch)(void *device, void *batch);
  /* Copies from another device of this back end, in the order of both devices' work. */
  tin_status (*copy)(void *device, tin_memory to, void *from_device, tin_memory from, size_t bytes);
  /* The most float32 operations, and bytes of main memory traffic, that the device can do in a second. Asked only for
   * a profile's table, so it may take a moment to measure them. */
  void (*peaks)(void *device, double *flops, double *bytes);
} tin_backend;

/** Adds a back end, which must stay valid for the life of the process. Fails if its name is taken.
 *  A back end NAME also joins, when a device of its name is first asked for, if the system's loader finds a
 *  libtinsmith_name.so that exports its table as `const tin_backend tin_plugin_backend`. */
TIN_API tin_status tin_backend_register(const tin_backend *backend);
/** The interpreter's table. A back end whose memory is the host's can pass it whatever it does not do itself. */
TIN_API const tin_backend *tin_backend_interpreter(void);

#endif
