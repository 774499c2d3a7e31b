/* BEAM: picks the schedules of contractions by timing them. */
#ifndef TN_CPU_SEARCH_H
#define TN_CPU_SEARCH_H

#include "backend/cpu/program.h"

/* Like tn_cpu_build, with the quickest variant of each kernel. */
tin_status tn_cpu_build_searching(const tin_job *jobs, int n_jobs, tn_cpu_program **programs);

#endif
