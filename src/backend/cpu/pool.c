/* A pool that hands out work within a microsecond, and does not depend on any worker being awake.
 *
 * Each thread is dealt an equal stretch of the tasks, so from one kernel to the next it finds its data in its own
 * cache. It takes from the front of its stretch, and when that is empty from the back of the others'. The caller works
 * too, and waits only for tasks that have been taken: a worker that is asleep, or has lost its core, delays nothing.
 * Idle threads spin for a moment, since the next kernel is usually close, and then sleep.
 *
 * A job costs each thread about the same however many there are: they wake one another along a tree, and a mask tells
 * which stretches still have tasks. A host's pool can take the place of the threads; the dealing stays the same. */
#include "backend/cpu/pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <string.h>

#include "base/base.h"
#include "tinsmith/hooks.h"

enum {
  MAX_CHUNKS = 1 << 20,
  FAN_OUT = 8, /* the threads that each one wakes */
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

typedef struct job {
  tn_pool_function *function;
  void *context;
  int64_t n_tasks, chunk;
  alignas(64) _Atomic uint64_t has_tasks[TN_MAX_THREADS / 64]; /* a bit for each stretch */
  struct {
    alignas(64) _Atomic stretch left;
  } dealt[TN_MAX_THREADS];
} job;

static struct {
  atomic_bool busy;
  int n_started; /* the caller's place included */
  job job;
  awaited_number unfinished;           /* chunks */
  awaited_number jobs[TN_MAX_THREADS]; /* for each worker, counts those that it was asked to join */
} pool;

static struct {
  atomic_int threads; /* 0 if there is none */
  pthread_rwlock_t in_use;
  tin_thread_pool pool;
} host = {.in_use = PTHREAD_RWLOCK_INITIALIZER};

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

/* Sharing out a job. */

/* Gives the count of chunks. */
static int64_t deal(job *j, tn_pool_function *function, void *context, int64_t n_tasks, int threads) {
  j->function = function;
  j->context = context;
  j->n_tasks = n_tasks;
  j->chunk = (n_tasks - 1) / MAX_CHUNKS + 1;
  int64_t chunks = (n_tasks - 1) / j->chunk + 1;
  for (int i = 0; i < threads; i += 64)
    atomic_store_explicit(&j->has_tasks[i / 64], UINT64_MAX >> TN_MAX(i + 64 - threads, 0), memory_order_relaxed);
  for (int i = 0; i < threads; i++)
    atomic_store_explicit(&j->dealt[i].left, ((stretch){chunks * i / threads, chunks * (i + 1) / threads, threads}),
                          memory_order_release);
  return chunks;
}

/* Takes a part of what is left of the stretch of `owner`. The parts shrink, so that the threads end together. */
static bool take(job *j, int owner, int thread, stretch *taken) {
  _Atomic stretch *dealt = &j->dealt[owner].left;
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
  if (left.first == left.end) j->has_tasks[owner / 64] &= ~((uint64_t)1 << owner % 64);
  return true;
}

/* The first stretch from `owner` on that has tasks, or else `end`. */
static int next_with_tasks(job *j, int owner, int end) {
  for (; owner < end; owner = (owner / 64 + 1) * 64) {
    uint64_t bits = atomic_load_explicit(&j->has_tasks[owner / 64], memory_order_relaxed) >> owner % 64;
    if (bits) return TN_MIN(owner + __builtin_ctzll(bits), end);
  }
  return end;
}

/* Empties the stretches from `first` up to `end`, and gives the count of chunks that it ran. */
static int64_t drain(job *j, int thread, int first, int end) {
  int64_t done = 0;
  for (int owner = first; (owner = next_with_tasks(j, owner, end)) < end; owner++)
    for (stretch taken; take(j, owner, thread, &taken); done += taken.end - taken.first)
      j->function(j->context, thread, taken.first * j->chunk, TN_MIN(taken.end * j->chunk, j->n_tasks));
  return done;
}

static int count_threads(job *j, int thread) { return ((stretch)j->dealt[thread].left).threads; }

static int64_t work(job *j, int thread) {
  int64_t done = drain(j, thread, thread, count_threads(j, thread));
  return done + drain(j, thread, 0, thread);
}

/* The library's own threads. */

static void join_in(int thread) {
  int end = TN_MIN((thread + 1) * FAN_OUT + 1, count_threads(&pool.job, thread));
  for (int i = thread * FAN_OUT + 1; i < end; i++) add_to(&pool.jobs[i], 1);
  int64_t done = work(&pool.job, thread);
  if (done) add_to(&pool.unfinished, -done);
}

static void *serve(void *place) {
  awaited_number *jobs = place;
  for (int64_t seen = 0;;) {
    seen = await_change(jobs, seen);
    join_in((int)(jobs - pool.jobs));
  }
  return NULL;
}

/* A forked child has none of the threads, the host's included, and starts its own when it needs them. */
static void forget_threads(void) {
  for (int i = 0; i < pool.n_started; i++) pool.job.dealt[i].left = (stretch){0};
  pool.n_started = 0;
  pool.busy = false;
  host.threads = 0;
  pthread_rwlock_init(&host.in_use, NULL);
}

static void register_for_forks(void) { pthread_atfork(NULL, NULL, forget_threads); }

static void watch_forks(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, register_for_forks);
}

static void start_threads(int wanted) {
  watch_forks();
  tn_count_processors(); /* which frees this thread from a launcher's default binding */
  if (pool.n_started == 0) {
    start_beacon(&pool.unfinished);
    pool.n_started = 1;
  }
  for (; pool.n_started < wanted; pool.n_started++) {
    start_beacon(&pool.jobs[pool.n_started]);
    if (!tn_start_thread(serve, &pool.jobs[pool.n_started])) break;
  }
}

static void run_on_own_threads(tn_pool_function *function, void *context, int64_t n_tasks, int threads) {
  if (pool.n_started < threads) start_threads(threads);
  /* A worker that is late for the last job may finish chunks of this one before they are counted. */
  pool.unfinished.value += deal(&pool.job, function, context, n_tasks, TN_MIN(threads, pool.n_started));
  join_in(0);
  for (int64_t left = pool.unfinished.value; left > 0;) left = await_change(&pool.unfinished, left);
}

/* A host's threads. */

tin_status tin_set_thread_pool(const tin_thread_pool *given) {
  if (given && (!given->run || given->threads < 1))
    return tin_fail(TIN_ERR_VALUE, "set_thread_pool: a pool needs its function `run`, and 1 thread or more, not %d",
                    given->threads);
  watch_forks();
  host.threads = 0; /* so that no stream of new jobs keeps the lock from this */
  pthread_rwlock_wrlock(&host.in_use);
  if (given) host.pool = *given;
  host.threads = given ? TN_MIN(given->threads, TN_MAX_THREADS) : 0;
  pthread_rwlock_unlock(&host.in_use);
  return TIN_OK;
}

int tn_pool_threads(void) {
  int threads = host.threads;
  return threads ? threads : tn_count_cores();
}

static void work_for_host(void *j, int thread) { work(j, thread); }

static bool run_on_host(tn_pool_function *function, void *context, int64_t n_tasks, int threads) {
  pthread_rwlock_rdlock(&host.in_use);
  int offered = host.threads;
  if (offered > 0) {
    job own;
    threads = TN_MIN(threads, offered);
    deal(&own, function, context, n_tasks, threads);
    host.pool.run(host.pool.context, work_for_host, &own, threads);
  }
  pthread_rwlock_unlock(&host.in_use);
  return offered > 0;
}

void tn_pool_run(tn_pool_function *function, void *context, int64_t n_tasks, int threads) {
  threads = (int)TN_MIN(threads, n_tasks);
  if (threads > 1 && host.threads > 0 && run_on_host(function, context, n_tasks, threads)) return;
  if (threads <= 1 || atomic_exchange(&pool.busy, true)) {
    function(context, 0, 0, n_tasks);
    return;
  }
  run_on_own_threads(function, context, n_tasks, threads);
  atomic_store_explicit(&pool.busy, false, memory_order_release);
}
