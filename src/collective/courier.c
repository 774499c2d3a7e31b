/* The line of exchanges. They run one at a time, in the order in which they were started: on a thread of their own
 * while kernels go on, or on the thread that needs the result. */
#include "collective/exchange.h"

#include "base/base.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

typedef struct errand {
  tn_exchange exchange;
  struct errand *next;
  bool done;
  tin_status status;
  char message[512];
  tin_host_array arrays[];
} errand;

static struct {
  pthread_mutex_t lock;
  pthread_cond_t changed;
  errand *first; /* those that nobody has collected yet, done or not */
  bool busy, has_thread;
  atomic_int n_waiting;
} line = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

bool tn_exchange_outlasts_update(void) { return line.n_waiting > 0; }

/* Runs the next errand if it can, or else sleeps until something changes. The caller holds the lock. */
static void work_or_sleep(void) {
  errand *next = line.first;
  while (next && next->done) next = next->next;
  if (!next || line.busy) {
    pthread_cond_wait(&line.changed, &line.lock);
    return;
  }
  line.busy = true;
  pthread_mutex_unlock(&line.lock);
  next->status = tn_mpi_exchange(&next->exchange);
  if (next->status != TIN_OK) snprintf(next->message, sizeof next->message, "%s", tin_error_message());
  pthread_mutex_lock(&line.lock);
  next->done = true;
  line.busy = false;
  pthread_cond_broadcast(&line.changed);
}

static void *serve(void *unused) {
  pthread_mutex_lock(&line.lock);
  for (;;) work_or_sleep();
  return unused;
}

static errand **link_to(const errand *wanted) {
  errand **link = &line.first;
  while (*link != wanted) link = &(*link)->next;
  return link;
}

static tin_status collect(errand *wanted) {
  line.n_waiting++;
  while (!wanted->done) work_or_sleep();
  line.n_waiting--;
  *link_to(wanted) = wanted->next;
  return wanted->status == TIN_OK ? TIN_OK : tin_fail(wanted->status, "%s", wanted->message);
}

tin_status tn_exchange_run(const tn_exchange *exchange) {
  TN_TRY(tn_mpi_check_process(exchange->kind));
  errand own = {.exchange = *exchange};
  pthread_mutex_lock(&line.lock);
  *link_to(NULL) = &own;
  tin_status status = collect(&own);
  pthread_mutex_unlock(&line.lock);
  return status;
}

tin_status tn_exchange_start(const tn_exchange *exchange) {
  TN_TRY(tn_mpi_check_process(exchange->kind));
  size_t bytes = (size_t)exchange->count * sizeof(tin_host_array);
  errand *added = tn_alloc(1, sizeof *added + 2 * bytes);
  if (!added) return TIN_ERR_MEMORY;
  added->exchange = *exchange;
  added->exchange.inputs = memcpy(added->arrays, exchange->inputs, bytes);
  added->exchange.outputs = memcpy(added->arrays + exchange->count, exchange->outputs, bytes);
  pthread_mutex_lock(&line.lock);
  *link_to(NULL) = added;
  /* Without the thread, an errand runs when it is waited for. */
  if (!line.has_thread && tn_mpi_allows_threads()) line.has_thread = tn_start_thread(serve, NULL);
  pthread_cond_broadcast(&line.changed);
  pthread_mutex_unlock(&line.lock);
  return TIN_OK;
}

static bool was_started_as(const errand *candidate, const tn_exchange *exchange) {
  bool same = candidate->exchange.outputs == candidate->arrays + exchange->count;
  for (int i = 0; same && i < exchange->count; i++)
    same = candidate->exchange.outputs[i].data == exchange->outputs[i].data;
  return same;
}

tin_status tn_exchange_finish(const tn_exchange *exchange) {
  TN_TRY(tn_mpi_check_process(exchange->kind));
  pthread_mutex_lock(&line.lock);
  errand *found = line.first;
  while (found && !was_started_as(found, exchange)) found = found->next;
  tin_status status = found ? collect(found) : TIN_OK;
  pthread_mutex_unlock(&line.lock);
  tn_free(found);
  return status;
}
