/* From jobs to functions in memory. */
#ifndef TN_CPU_PROGRAM_H
#define TN_CPU_PROGRAM_H

#include "codegen/vector/generate.h"

typedef struct tn_cpu_program {
  tn_cpu_code code; /* with no text, once it is built */
  tn_phase_function *phases[TN_MAX_PHASES];
  void *library;
  int n_buffers, threads;
} tn_cpu_program;

/* Variant 0 of a kernel is the cost model's choice. A contraction has others: for each schedule in order of price, its
 * blocks as cut for the whole cache, a half and a quarter. */
enum { TN_BLOCK_VARIANTS = 3 };

/* Makes a program for each job, or none at all. `variants` has one for each job, or is NULL. */
tin_status tn_cpu_build(const tin_job *jobs, const int *variants, int n_jobs, tn_cpu_program **programs);
void tn_cpu_program_free(tn_cpu_program *program);

#endif
