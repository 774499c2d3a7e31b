/* Allocation, errors, counted objects, the library lock, threads and options. */
#ifndef TN_BASE_H
#define TN_BASE_H

#include "tinsmith/core.h"

#define TN_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define TN_MIN(a, b) ((a) < (b) ? (a) : (b))
#define TN_MAX(a, b) ((a) > (b) ? (a) : (b))

/* Returns early with the status of a call that failed. */
#define TN_TRY(call)                                                                                                   \
  do {                                                                                                                 \
    tin_status tn_status_ = (call);                                                                                    \
    if (tn_status_ != TIN_OK) return tn_status_;                                                                       \
  } while (0)

/* tin_fail for functions that return a pointer: always NULL. */
void *tn_fail(tin_status kind, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* The status to pass on after getting NULL: the recorded failure, or a new one that says `op` was given NULL. */
tin_status tn_failure(const char *op);
/* While muted, this thread records no failure: for attempts that may fail harmlessly. Returns the earlier setting. */
bool tn_mute_errors(bool mute);
/* Logs at TIN_LOG_INFO. Only for what the user asked to see, as with DEBUG. */
void tn_log(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Seconds on a monotonic clock. For reports only: no choice may depend on it. */
double tn_seconds(void);

/* All host memory comes from here, so that tests can fail any allocation. Failure records TIN_ERR_MEMORY. */
void *tn_alloc(size_t count, size_t size); /* zeroed; not NULL for a count of 0 */
void *tn_alloc_aligned(size_t bytes);      /* not zeroed; aligned to 64 bytes */
void *tn_realloc(void *block, size_t count, size_t size);
char *tn_strdup(const char *text);
void tn_free(void *block);
#define TN_NEW(type, count) ((type *)tn_alloc((size_t)(count), sizeof(type)))
/* Likewise under the library's lock, for the small blocks that graphs are made of. Give both the same size. */
void *tn_alloc_recycled(size_t bytes);
void tn_recycle(void *block, size_t bytes);
/* Makes the allocation `countdown` calls from now fail; a negative value turns that off. Returns what was left. */
int64_t tn_alloc_fail_after(int64_t countdown);
/* Whether the allocations after that one fail too. */
void tn_alloc_keep_failing(bool keeps);
/* The blocks that this thread has allocated, less those it has freed. */
int64_t tn_alloc_balance(void);

/* Nodes, tensors, buffers, optimizers and the like start with a tn_object. Counts change only under the lock. */
typedef struct tn_object tn_object;
typedef struct tn_class {
  const char *name;
  void (*destroy)(tn_object *object); /* drops what it holds and frees it */
} tn_class;
struct tn_object {
  const tn_class *cls;
  int32_t references;
  int32_t retains; /* how many of the references came from tin_retain */
  tn_object *next_dead;
};

/* A zeroed object of `size` bytes with one reference, which is the caller's. */
void *tn_object_new(const tn_class *cls, size_t size);
/* The same from tn_alloc_recycled. */
void *tn_object_recycled(const tn_class *cls, size_t size);
static inline void *tn_ref(void *object) {
  if (object) ((tn_object *)object)->references++;
  return object;
}
/* For tn_unref. Objects freed in turn are queued, so a long chain needs no deep stack. */
void tn_destroy(tn_object *object);
/* Drops a reference. NULL is ignored. */
static inline void tn_unref(void *object) {
  if (object && --((tn_object *)object)->references == 0) tn_destroy(object);
}
/* Gives the caller's reference to the user's innermost scope. On failure drops it and returns NULL. */
void *tn_to_scope(void *object);
/* Gives the caller's reference to the pool of temporaries. On failure drops it and returns NULL. */
void *tn_to_pool(void *object);
/* A zeroed array that lives as long as the pool's temporaries do. */
void *tn_scratch(int count, size_t size);
#define TN_SCRATCH(type, count) ((type *)tn_scratch(count, sizeof(type)))

/* Brackets all work on objects. tn_enter takes the library's lock, which nests. tn_leave drops the temporaries made
 * since its tn_enter. */
typedef size_t tn_entry;
tn_entry tn_enter(void);
void tn_leave(tn_entry entry);
/* Brackets a wait inside tn_enter: a compile, a launch or a callback. Lets go of the lock at any depth. */
int tn_unlock(void);
void tn_relock(int depth);

/* Runs `serve` on a detached thread, which blocks every signal, so that the program's handlers run on its own threads.
 * Gives false, with no failure recorded, if the system has no thread to give. */
bool tn_start_thread(void *(*serve)(void *), void *context);

/* The name of each option, its default, and its least and greatest values. */
#define TN_OPTIONS(X)                                                                                                  \
  X(DEBUG, 0, 0, INT32_MAX)                                                                                            \
  X(JIT, 1, 0, INT32_MAX)                                                                                              \
  X(NOOPT, 0, 0, INT32_MAX) /* no fusion: every op is a kernel */                                                      \
  X(BEAM, 0, 0, INT32_MAX)                                                                                             \
  X(TRAINING, 0, 0, INT32_MAX)                                                                                         \
  X(NO_GRAD, 0, 0, 1)             /* results have no gradient history */                                               \
  X(HISTORY_MB, 64, 0, INT32_MAX) /* what old graphs may hold */                                                       \
  X(ALLOW_TF32, 0, 0, INT32_MAX)                                                                                       \
  X(CUBLAS, 1, 0, INT32_MAX)          /* 0: only generated kernels on CUDA */                                          \
  X(CUDA_CAPABILITY, 0, 0, INT32_MAX) /* such as 80: schedule as for that one; 0: the GPU's own */                     \
  X(GPU_TILING, 0, 0, INT32_MAX)      /* n: the nth best tiling of each product, with its costs in the source */       \
  X(NCCL, 1, 0, 2) /* collectives on CUDA: 0 through the host, 1 on NCCL, 2 even in a job of one rank */               \
  X(BUCKET_KB, 4096, 0, INT32_MAX)    /* how much ranks exchange at a time */                                          \
  X(NUM_CPU_THREADS, 0, 0, INT32_MAX) /* 0: as many as the affinity mask allows */                                     \
  X(DYNAMIC, 1, 0, 1)                 /* sizes and offsets that change become arguments of one plan */                 \
  X(WINO, 0, 0, INT32_MAX)            /* large convolutions on the CPU may use Winograd's method */                    \
  X(CPU_VECTOR_BITS, 0, 0, INT32_MAX) /* 0: the widest that the CPU has */                                             \
  X(CACHELEVEL, 2, 0, INT32_MAX)      /* 0: no disk cache */                                                           \
  X(PROFILE, 0, 0, INT32_MAX)                                                                                          \
  X(VIZ, 0, -1, INT32_MAX)                                                                                             \
  X(CACHE_MB, 1024, 0, INT32_MAX)    /* the size cap of the disk cache */                                              \
  X(CONSTANTS_MB, 512, 0, INT32_MAX) /* the cap on what is kept of work on constants; 0: none is */                    \
  X(INTERPRET, -1, -1, 1) /* on the CPU: 1 always, 0 never, -1 until a kernel has done enough work to compile */       \
  X(DEFAULT_FLOAT, TIN_FLOAT32, TIN_FP8E4M3, TIN_FLOAT64)                                                              \
  X(DEFAULT_INT, TIN_INT32, TIN_INT8, TIN_UINT64)                                                                      \
  X(AUTOCAST, TIN_AUTO, TIN_AUTO, TIN_FLOAT32) /* the dtype of products, or 0 */                                       \
  X(VERIFY, 0, 0, INT32_MAX)                   /* check the IR after each stage */

#define TN_OPTION_ID(name, initial, least, most) TN_OPTION_##name,
typedef enum tn_option_id { TN_OPTIONS(TN_OPTION_ID) TN_N_OPTIONS } tn_option_id;
/* The value for the calling thread. Work that is handed to another thread must take along those that it needs. */
int64_t tn_option(tn_option_id id);
/* A thread's own value for an option. */
typedef struct tn_thread_option {
  bool is_set;
  int64_t value;
} tn_thread_option;
/* Sets it, and returns the earlier one to put back. */
tn_thread_option tn_swap_option(tn_option_id id, tn_thread_option replacement);
/* Fails if the environment holds a malformed option. No device opens until it passes. */
tin_status tn_check_options(void);

#endif
