/* A pool that hands out work within a microsecond, and does not depend on any worker being awake.
 *
 * Each thread is dealt an equal stretch of the tasks, so from one kernel to the next it finds its data in its own
 * cache. It takes from the front of its stretch, and when that is empty from the back of the others'. The caller works
 * too, and waits only for tasks that have been taken: a worker that is asleep, or has lost its core, delays nothing.
 * Idle threads spin for a moment, since the next kernel is usually close, and then sleep.
 *
 * A job costs each thread about the same however many there are: they wake one another along a tree, and a mask tells
 * which stretches still have tasks. A host's pool can take the place of the threads, and so can OpenMP's; the dealing
 * stays the same. */
#include "backend/cpu/pool.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <string.h>

#include "backend/builtin.h"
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

typedef struct team {
  int size; /* the caller included */
  job job;
  awaited_number unfinished;           /* chunks */
  awaited_number jobs[TN_MAX_THREADS]; /* for each worker, counts those that it was asked to join */
} team;

static team own;
static atomic_bool is_own_busy;
static _Thread_local team *borrowed; /* that this thread's jobs go to */

static struct {
  atomic_int threads; /* 0 if there is none */
  pthread_rwlock_t in_use;
  tin_thread_pool pool;
} host = {.in_use = PTHREAD_RWLOCK_INITIALIZER};

/* The process's OpenMP library, if it has one. */
static struct {
  void (*parallel)(void (*body)(void *), void *data, unsigned threads, unsigned flags);
  int (*max_threads)(void), (*num_threads)(void), (*thread_num)(void);
} openmp;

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

static void end_beacon(awaited_number *beacon) {
  pthread_mutex_destroy(&beacon->lock);
  pthread_cond_destroy(&beacon->changed);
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

/* A team at work. */

static void join_in(team *t, int thread) {
  int end = TN_MIN((thread + 1) * FAN_OUT + 1, count_threads(&t->job, thread));
  for (int i = thread * FAN_OUT + 1; i < end; i++) add_to(&t->jobs[i], 1);
  int64_t done = work(&t->job, thread);
  if (done) add_to(&t->unfinished, -done);
}

static void run_on_team(team *t, tn_pool_function *function, void *context, int64_t n_tasks, int threads) {
  /* A worker that is late for the last job may finish chunks of this one before they are counted. */
  t->unfinished.value += deal(&t->job, function, context, n_tasks, TN_MIN(threads, t->size));
  join_in(t, 0);
  for (int64_t left = t->unfinished.value; left > 0;) left = await_change(&t->unfinished, left);
}

/* Until its count of jobs turns negative. */
static void serve(team *t, int thread) {
  for (int64_t seen = 0; (seen = await_change(&t->jobs[thread], seen)) >= 0;) join_in(t, thread);
}

/* The library's own threads. */

static void *serve_own(void *place) {
  serve(&own, (int)((awaited_number *)place - own.jobs));
  return NULL;
}

/* A forked child has none of the threads, the host's and OpenMP's included, and starts its own when it needs them. */
static void forget_threads(void) {
  for (int i = 0; i < own.size; i++) own.job.dealt[i].left = (stretch){0};
  own.size = 0;
  is_own_busy = false;
  openmp.parallel = NULL;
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
  if (own.size == 0) {
    start_beacon(&own.unfinished);
    own.size = 1;
  }
  for (; own.size < wanted; own.size++) {
    start_beacon(&own.jobs[own.size]);
    if (!tn_start_thread(serve_own, &own.jobs[own.size])) break;
  }
}

/* OpenMP's threads. They are a team for the length of one parallel region, so a job needs no barrier of OpenMP's. */

typedef struct region {
  team team;
  int threads;
  void (*lead)(void *);
  void *context;
} region;

/* In a forked child, a region would wait for threads that are gone. */
static void find_openmp(void) {
  openmp.max_threads = (int (*)(void))dlsym(RTLD_DEFAULT, "omp_get_max_threads");
  openmp.num_threads = (int (*)(void))dlsym(RTLD_DEFAULT, "omp_get_num_threads");
  openmp.thread_num = (int (*)(void))dlsym(RTLD_DEFAULT, "omp_get_thread_num");
  if (openmp.max_threads && openmp.num_threads && openmp.thread_num && !tn_may_be_forked())
    openmp.parallel = (void (*)(void (*)(void *), void *, unsigned, unsigned))dlsym(RTLD_DEFAULT, "GOMP_parallel");
}

/* The region has as many threads as the program allows OpenMP, or one if it is inside another. */
static void take_part(void *data) {
  region *r = data;
  int thread = openmp.thread_num(), planned = r->threads;
  if (thread > 0) {
    if (thread < planned) serve(&r->team, thread);
    return;
  }
  r->team.size = TN_MIN(planned, openmp.num_threads());
  borrowed = &r->team;
  r->lead(r->context);
  borrowed = NULL;
  for (int i = 1; i < planned; i++) add_to(&r->team.jobs[i], INT64_MIN);
}

void tn_pool_borrow_openmp(void (*lead)(void *), void *context, int threads) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, find_openmp);
  watch_forks();
  bool may_borrow = threads > 1 && openmp.parallel && host.threads == 0;
  if (!may_borrow || tn_option(TN_OPTION_NUM_CPU_THREADS) > openmp.max_threads()) {
    lead(context);
    return;
  }
  region r;
  r.lead = lead, r.context = context, r.threads = threads;
  start_beacon(&r.team.unfinished);
  for (int i = 0; i < threads; i++) {
    start_beacon(&r.team.jobs[i]);
    r.team.job.dealt[i].left = (stretch){0};
  }
  openmp.parallel(take_part, &r, 0, 0); /* of the usual size: one of another would end or start threads */
  for (int i = 0; i < threads; i++) end_beacon(&r.team.jobs[i]);
  end_beacon(&r.team.unfinished);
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
    job dealt;
    threads = TN_MIN(threads, offered);
    deal(&dealt, function, context, n_tasks, threads);
    host.pool.run(host.pool.context, work_for_host, &dealt, threads);
  }
  pthread_rwlock_unlock(&host.in_use);
  return offered > 0;
}

void tn_pool_run(tn_pool_function *function, void *context, int64_t n_tasks, int threads) {
  threads = (int)TN_MIN(threads, n_tasks);
  if (threads > 1 && host.threads > 0 && run_on_host(function, context, n_tasks, threads)) return;
  if (threads > 1 && borrowed) {
    run_on_team(borrowed, function, context, n_tasks, threads);
  } else if (threads > 1 && !atomic_exchange(&is_own_busy, true)) {
    if (own.size < threads) start_threads(threads);
    run_on_team(&own, function, context, n_tasks, threads);
    atomic_store_explicit(&is_own_busy, false, memory_order_release);
  } else {
    function(context, 0, 0, n_tasks);
  }
}
