/* From jobs to functions in memory. */
#ifndef TN_CPU_PROGRAM_H
#define TN_CPU_PROGRAM_H

#include "backend/builtin.h"
#include "codegen/vector/generate.h"

typedef struct tn_cpu_program {
  tn_cpu_code code; /* with an empty unit, once it is built */
  tn_phase_function *phases[TN_MAX_PHASES];
  void *library;
  int n_buffers, threads;
} tn_cpu_program;

/* Makes a program for each job, or none at all. `cpus` is NULL, or for each job a variant of the host to plan it for.
 */
tin_status tn_cpu_build(const tin_job *jobs, const tn_cpu *cpus, int n_jobs, const tn_meanwhile *meanwhile,
                        tn_cpu_program **programs);
void tn_cpu_program_free(tn_cpu_program *program);

#endif
