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
/* Makes a unit with no functions that lists the helpers which float32 products and attention may call. */
tin_status tn_cpu_usual_helpers(const tn_cpu *cpu, tn_unit *unit);
/* Which of the `constant_operands` of a contraction is best packed ahead, if any, and how it then lies. */
tin_status tn_cpu_plan_packing(const tn_cpu *cpu, const tin_kernel *kernel, tn_packing *packing);

#endif
