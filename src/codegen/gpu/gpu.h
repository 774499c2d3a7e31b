/* Turns a kernel into CUDA or OpenCL source, and says how to launch it.
 *
 * Both dialects share every schedule but those for tensor cores. A kernel becomes one or more passes, which run in
 * order and hand values on through scratch memory. No sum depends on timing, so results repeat bit for bit. */
#ifndef TN_GPU_H
#define TN_GPU_H

#include "codegen/unit.h"
#include "tinsmith/backend.h"

/* What the schedules may count on. */
typedef struct tn_gpu {
  tn_dialect dialect;
  int architecture;    /* CUDA's compute capability, such as 90; 0 for OpenCL */
  int multiprocessors; /* or compute units */
  int max_threads;     /* in a block; a power of two, 64 at least */
  int shared_bytes;    /* for a block; 32 KiB at least */
  bool has_float64;    /* without it, float scalars are passed as f32 */
  bool allow_tf32;
  int tiling;    /* the option GPU_TILING */
  bool overlaps; /* a pass may start before those that it follows have ended, and must wait for them itself */
  bool aligned;  /* every buffer starts at a multiple of TN_GPU_VECTOR_BYTES */
} tn_gpu;

enum { TN_GPU_VECTOR_BYTES = 16 };

/* What to tell the scheduler of such a device, but for its description. */
tin_target tn_gpu_target(const tn_gpu *gpu, int max_buffers);

/* A factor of a grid that follows symbolic sizes: the spans that cover `times` the points of `axes`. */
typedef struct tn_gpu_cut {
  uint32_t axes;
  int64_t times, span;
} tn_gpu_cut;

/* One launch, on a one-dimensional grid. Every pass takes the same parameters: the job's buffers, the scratch memory,
 * its scalars in 8 bytes each, and then the tensor maps if it needs them. In OpenCL a buffer is two parameters, a
 * memory object and a 64-bit byte offset. */
typedef struct tn_gpu_pass {
  char entry[80];
  int64_t blocks; /* at the upper bounds */
  tn_gpu_cut cuts[3];
  int n_cuts;
  int threads;
  int shared_bytes;             /* CUDA asks for them at launch; OpenCL source declares them */
  int cluster, resident_blocks; /* the source declares these, if they are not 0: blocks that run together, and that a
                                   multiprocessor must have registers for */
} tn_gpu_pass;

/* A constant, times a kernel's expression or a call's scalar unless `of` is -1. */
typedef struct tn_gpu_multiple {
  int64_t times;
  int of;
} tn_gpu_multiple;

/* How Hopper's copy engine sees an operand: as a matrix of dense lines, which may start any multiple of 16 bytes after
 * `offset`. A box of it arrives with the swizzle of 128 bytes. */
typedef struct tn_gpu_tensor_map {
  int slot; /* of the parameter that holds its memory */
  tn_gpu_multiple offset;
  int element_bytes;
  int64_t line_bytes;
  tn_gpu_multiple dimensions[2]; /* the elements of a line, and the lines */
  int box[2];
} tn_gpu_tensor_map;
enum { TN_GPU_MAX_MAPS = TIN_MAX_SIBLINGS + 1 }; /* of siblings, and the factor that they share */

typedef struct tn_gpu_code {
  tn_text source;
  TN_LIST(tn_gpu_pass) passes;
  size_t scratch_bytes;
  int n_buffers, n_scalars, n_maps;
  tn_gpu_tensor_map maps[TN_GPU_MAX_MAPS];
} tn_gpu_code;

/* These fill in `code`, which starts as {0} and is the caller's to free even after a failure. */
tin_status tn_gpu_generate(const tn_gpu *gpu, const tin_job *job, tn_gpu_code *code);
/* Only the stores of a contraction, whose sums somebody else has left at the start of the scratch memory, dense and
 * in the order batch, M, N. */
tin_status tn_gpu_generate_epilogue(const tn_gpu *gpu, const tin_kernel *kernel, tn_gpu_code *code);
void tn_gpu_code_free(tn_gpu_code *code);
/* The blocks to launch with these scalars, one at least. */
tin_status tn_gpu_count_blocks(const tn_gpu_pass *pass, const tin_kernel *kernel, const tin_scalar *scalars,
                               unsigned *count);

/* Whether tn_gpu_generate takes this named call. */
bool tn_gpu_claims(const tn_gpu *gpu, const tin_call_site *call);

#endif
