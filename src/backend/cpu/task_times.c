/* Times the tasks of a phase, for DEBUG=5. The clock is the thread's own, so other programs add little. */
#include "backend/cpu/task_times.h"

#include "base/containers.h"

enum { MOST_PER_THREAD = 32 }; /* times; more tasks are timed in groups */

static double microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

void tn_time_tasks(tn_pool_function *function, void *context, int64_t n_tasks, int threads) {
  threads = (int)TN_MAX(TN_MIN(threads, n_tasks), 1);
  int64_t n_groups = TN_MIN(n_tasks, (int64_t)MOST_PER_THREAD * threads);
  double before = microseconds(), reading = microseconds() - before;
  tn_text line = {0};
  for (int thread = 0; thread < threads; thread++)
    for (int64_t group = n_groups * thread / threads; group < n_groups * (thread + 1) / threads; group++) {
      double start = microseconds();
      function(context, thread, n_tasks * group / n_groups, n_tasks * (group + 1) / n_groups);
      double taken = microseconds() - start - reading;
      tn_text_add(&line, " %.2f", TN_MAX(taken, 0));
    }
  if (line.at && !line.failed) tn_log("phase %d%s", threads, line.at);
  tn_text_free(&line);
}
