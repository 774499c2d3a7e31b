/* Writes a kernel as C for a CPU with vectors.
 *
 * The code is one or more phases that run in turn. A phase is a function that runs a range of its tasks. Tasks are
 * independent, so any thread may take any range, and the result is the same however they are shared out. The code
 * allocates nothing: it gets scratch memory that all threads share, and some that is local to the thread. */
#ifndef TN_VECTOR_GENERATE_H
#define TN_VECTOR_GENERATE_H

#include "codegen/packing.h"
#include "codegen/unit.h"
#include "tinsmith/backend.h"

/* Features, which the rows of instructions.c ask for. */
enum {
  TN_CPU_BF16_DOT = 1 << 0,   /* AVX512_BF16 */
  TN_CPU_BYTE_PAIRS = 1 << 1, /* AVX2 */
  TN_CPU_VNNI = 1 << 2,       /* of AVX-512 or AVX, whichever the vectors are */
  TN_CPU_AMX = 1 << 3,
  TN_CPU_NEON_DOT = 1 << 4,
  TN_CPU_NEON_I8MM = 1 << 5,
  TN_CPU_NEON_BF16 = 1 << 6,
};

/* What the schedules need to know of a CPU. */
typedef struct tn_cpu {
  int vector_bytes;
  int vector_registers;
  int64_t cache_bytes; /* of the largest cache that a core has to itself */
  int threads;
  uint32_t features;
  bool follows_long_rows; /* its own prefetcher does, when several are read side by side, and ours would hinder it */
  int rank;               /* of the schedule that a contraction takes, from 0 for the one that is priced lowest */
} tn_cpu;

/* Scratch memory is aligned to 64 bytes. The first 8 bytes of `local` must be zero when a thread starts on a phase. */
typedef void tn_phase_function(void *const *buffers, const tin_scalar *scalars, char *shared, char *local,
                               int64_t first_task, int64_t end_task);

#define TN_MAX_PHASES 6

typedef struct tn_cpu_code {
  tn_unit unit; /* defines NAME_0, NAME_1 and so on */
  int n_phases;
  int64_t n_tasks[TN_MAX_PHASES];
  size_t shared_bytes, local_bytes;
} tn_cpu_code;

/* Whether a named call has code of its own. */
bool tn_can_generate_call(const tin_call_site *call);
/* Fills `code`, whose unit the caller frees. */
tin_status tn_cpu_generate(const tn_cpu *cpu, const tin_job *job, const char *name, tn_cpu_code *code);
/* Which of the `constant_operands` of a contraction is best packed ahead, if any, and how it then lies. */
tin_status tn_cpu_plan_packing(const tn_cpu *cpu, const tin_kernel *kernel, tn_packing *packing);

#endif
