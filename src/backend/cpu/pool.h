/* The threads that run kernels. They start on first use and last as long as the process. */
#ifndef TN_CPU_POOL_H
#define TN_CPU_POOL_H

#include <stdint.h>

#include "base/system.h"

/* Runs the tasks from `first` up to `end` on the thread numbered `thread`. No two run at once with one number. */
typedef void tn_pool_function(void *context, int thread, int64_t first, int64_t end);

/* Runs every task once, on at most `threads` threads, and returns when all are done. It cannot fail: where threads
 * cannot be started, or are busy for another caller, the caller does the work itself. */
typedef void tn_pool_runner(tn_pool_function *function, void *context, int64_t n_tasks, int threads);
tn_pool_runner tn_pool_run;
/* The threads that there are to be had: those of the host's pool, or else one for each core. */
int tn_pool_threads(void);

#endif
