/* The back ends that are part of the library. Each joins through its line in src/runtime/device.c. */
#ifndef TN_BUILTIN_H
#define TN_BUILTIN_H

#include "tinsmith/backend.h"

/* Work to do while compilers run. `step` is called again and again with a program for each job, or NULL for one that is
 * not built yet. It does a little with those, and returns false if it cannot until more are built. */
typedef struct tn_meanwhile {
  bool (*step)(void *context, void *const *programs);
  void *context;
} tn_meanwhile;
/* A back end's `compile` that builds the first jobs soonest. `meanwhile` may be NULL. */
typedef tin_status tn_ordered_compile(void *device, const tin_job *jobs, int n_jobs, const tn_meanwhile *meanwhile,
                                      void **programs);

extern const tin_backend tn_interpreter_backend; /* "INTERP" */
/* "CPU". Its `compile` fails with TIN_ERR_UNSUPPORTED where there is no C compiler and the disk cache lacks a job; the
 * runtime then warns once and interprets. */
extern const tin_backend tn_cpu_backend;
/* How "CPU" would pack one of a contraction's `constant_operands` ahead: for `cpu`, or with NULL for this one
 * under the current options. */
struct tn_packing;
tin_status tn_host_plan_packing(const struct tn_cpu *cpu, const tin_kernel *kernel, struct tn_packing *packing);
bool tn_cpu_has_compiler(void);
tn_ordered_compile tn_cpu_compile;
/* The threads that "CPU" plans for, and those that one of its programs can keep busy. */
int tn_cpu_threads(void);
int tn_cpu_width(const void *program);
/* Runs the `chosen` ones among `launches`, which must be independent, each on one of `threads` threads. */
tin_status tn_cpu_launch_together(const tin_launch *launches, const int *chosen, int count, int threads);
/* Calls lead(context). If the process has OpenMP, up to `threads` of its threads run the kernels in place of the
 * library's own: after an op of PyTorch's they spin for milliseconds, and would take half of each core. */
void tn_pool_borrow_openmp(void (*lead)(void *), void *context, int threads);

extern const tin_backend tn_cuda_backend;   /* "CUDA" */
extern const tin_backend tn_opencl_backend; /* "CL" */
extern const tin_backend tn_cherry_backend; /* "CHERRY" */
tn_ordered_compile tn_cuda_compile, tn_opencl_compile;

/* Pinned host memory that a CUDA device reaches as `*base`. It is never freed. */
tin_status tn_cuda_allocate_mapped(void *device, size_t bytes, void **address, void **base);
/* Says once why no NVRTC could serve a GPU, if none could: it would otherwise go unused without a word. */
void tn_nvrtc_warn_of_unserved_gpu(void);

/* Entries for the table of any back end whose memory is the host's. */
tin_status tn_host_allocate(void *device, size_t bytes, void **base);
void tn_host_free(void *device, void *base, size_t bytes);
tin_status tn_host_upload(void *device, tin_memory to, const void *from, size_t bytes);
tin_status tn_host_download(void *device, void *to, tin_memory from, size_t bytes);

static inline void *tn_host_address(tin_memory memory) { return (char *)memory.base + memory.offset; }

#endif
