#ifndef TN_CPU_TASK_TIMES_H
#define TN_CPU_TASK_TIMES_H

#include "backend/cpu/pool.h"

/* Does each thread's stretch in turn on the caller's, and logs how long the tasks took. */
tn_pool_runner tn_time_tasks;

#endif
