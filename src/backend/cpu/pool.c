/* A pool that hands out work within a microsecond, and does not depend on any worker being awake.
 *
 * Each thread is dealt an equal stretch of the tasks, so from one kernel to the next it finds its data in its own
 * cache. It takes from the front of its stretch, and when that is empty from the back of the others'. The caller works
 * too, and waits only for tasks that have been taken: a worker that is asleep, or has lost its core, delays nothing.
 * Idle threads spin for a moment, since the next kernel is usually close, and then sleep. */
#include "backend/cpu/pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <string.h>

#include "base/base.h"

enum {
  MAX_CHUNKS = 1 << 20,
  SPINS_PER_YIELD = 128,
  SPINS_BEFORE_SLEEP = 64 * SPINS_PER_YIELD,
};

/* Chunks that nobody has taken, in one word. A job cannot end while a chunk of it is out, so whoever takes one may read
 * the job. The count of threads is here so that a worker left over from a wider job takes none. */
typedef struct stretch {
  uint64_t first : 24, end : 24, threads : 16;
} stretch;

/* A number that threads wait on. */
typedef struct awaited_number {
  alignas(64) _Atomic int64_t value;
  atomic_int sleepers;
  pthread_mutex_t lock;
  pthread_cond_t changed;
} awaited_number;

typedef struct worker {
  alignas(64) _Atomic stretch dealt;
  awaited_number jobs; /* counts those that it was asked to join */
} worker;

static struct {
  atomic_bool busy;
  int n_started; /* the caller's place included */
  tn_pool_function *function;
  void *context;
  int64_t n_tasks, chunk;
  awaited_number unfinished; /* chunks */
  worker workers[TN_MAX_THREADS];
} pool;

static void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

static void start_beacon(awaited_number *beacon) {
  beacon->value = 0;
  beacon->sleepers = 0;
  pthread_mutex_init(&beacon->lock, NULL);
  pthread_cond_init(&beacon->changed, NULL);
}

/* Waits until the value is other than `seen`, and returns it. Yielding lets threads with work have a crowded core. */
static int64_t await_change(awaited_number *beacon, int64_t seen) {
  for (int spins = 1; spins < SPINS_BEFORE_SLEEP && beacon->value == seen; spins++) {
    if (spins % SPINS_PER_YIELD == 0) sched_yield();
    relax();
  }
  if (beacon->value == seen) {
    pthread_mutex_lock(&beacon->lock);
    beacon->sleepers++;
    while (beacon->value == seen) pthread_cond_wait(&beacon->changed, &beacon->lock);
    beacon->sleepers--;
    pthread_mutex_unlock(&beacon->lock);
  }
  return beacon->value;
}

static void add_to(awaited_number *beacon, int64_t change) {
  beacon->value += change;
  if (beacon->sleepers == 0) return;
  pthread_mutex_lock(&beacon->lock);
  pthread_cond_signal(&beacon->changed);
  pthread_mutex_unlock(&beacon->lock);
}

/* Takes a part of what is left of the stretch of `owner`. The parts shrink, so that the threads end together. */
static bool take(int owner, int thread, stretch *taken) {
  _Atomic stretch *dealt = &pool.workers[owner].dealt;
  stretch seen = *dealt, left;
  do {
    if (seen.first == seen.end || thread >= (int)seen.threads) return false;
    int count = ((int)seen.end - (int)seen.first + 3) / 4;
    *taken = left = seen;
    if (owner == thread)
      left.first = taken->end = seen.first + count;
    else
      left.end = taken->first = seen.end - count;
  } while (!atomic_compare_exchange_weak(dealt, &seen, left));
  return true;
}

static void work(int thread) {
  stretch own = pool.workers[thread].dealt, taken;
  int64_t done = 0;
  for (int i = 0; i < (int)own.threads; i++)
    while (take((thread + i) % own.threads, thread, &taken)) {
      pool.function(pool.context, thread, taken.first * pool.chunk, TN_MIN(taken.end * pool.chunk, pool.n_tasks));
      done += taken.end - taken.first;
    }
  if (done) add_to(&pool.unfinished, -done);
}

static void *serve(void *place) {
  worker *self = place;
  for (int64_t seen = 0;;) {
    seen = await_change(&self->jobs, seen);
    work((int)(self - pool.workers));
  }
  return NULL;
}

/* A forked child has none of the threads, and starts its own when it needs them. */
static void forget_threads(void) {
  for (int i = 0; i < pool.n_started; i++) pool.workers[i].dealt = (stretch){0};
  pool.n_started = 0;
  pool.busy = false;
}

static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_threads); }

static void start_threads(int wanted) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, watch_forks);
  tn_count_cores(); /* which frees this thread from a launcher's default binding */
  if (pool.n_started == 0) {
    start_beacon(&pool.unfinished);
    pool.n_started = 1;
  }
  for (; pool.n_started < wanted; pool.n_started++) {
    start_beacon(&pool.workers[pool.n_started].jobs);
    if (!tn_start_thread(serve, &pool.workers[pool.n_started])) break;
  }
}

void tn_pool_run(tn_pool_function *function, void *context, int64_t n_tasks, int threads) {
  threads = (int)TN_MIN(threads, n_tasks);
  if (threads <= 1 || atomic_exchange(&pool.busy, true)) {
    function(context, 0, 0, n_tasks);
    return;
  }
  if (pool.n_started < threads) start_threads(threads);
  threads = TN_MIN(threads, pool.n_started);
  pool.function = function;
  pool.context = context;
  pool.n_tasks = n_tasks;
  pool.chunk = (n_tasks - 1) / MAX_CHUNKS + 1;
  int64_t chunks = (n_tasks - 1) / pool.chunk + 1;
  pool.unfinished.value = chunks;
  for (int i = 0; i < threads; i++)
    atomic_store_explicit(&pool.workers[i].dealt,
                          ((stretch){chunks * i / threads, chunks * (i + 1) / threads, threads}), memory_order_release);
  for (int i = 1; i < threads; i++) add_to(&pool.workers[i].jobs, 1);
  work(0);
  for (int64_t left = pool.unfinished.value; left > 0;) left = await_change(&pool.unfinished, left);
  atomic_store_explicit(&pool.busy, false, memory_order_release);
}
