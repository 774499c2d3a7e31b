/* For a program that embeds the library: where its messages go, and where its memory and its threads come from. */
#ifndef TINSMITH_HOOKS_H
#define TINSMITH_HOOKS_H

#include "core.h"

typedef enum tin_log_level {
  TIN_LOG_INFO,    /* what an option such as DEBUG or PROFILE asked to see */
  TIN_LOG_WARNING, /* the work goes on, but is slower than it could be, or a report is lost */
} tin_log_level;

/** Gets one message, which may have several lines but no final newline, and is valid until the call returns. Calls come
 *  from any thread, one at a time. It must not call the library. */
typedef void (*tin_log_callback)(void *context, tin_log_level level, const char *message);
/** Sends all that the library would print on stderr to `callback`; NULL goes back to stderr. Once this returns, the
 *  earlier callback is not running and gets no more calls. Failures are not logged: see tin_error_message. */
TIN_API void tin_set_log_callback(tin_log_callback callback, void *context);
/** Logs a message. For back ends. */
TIN_API void tin_log_message(tin_log_level level, const char *format, ...) __attribute__((format(printf, 2, 3)));

/** A source of host memory. Its functions are called from any thread, at the same time, until the process ends, and
 * must not call the library. `bytes` is never 0 and `block` never NULL. Returning NULL makes the library's call fail
 * with TIN_ERR_MEMORY. */
typedef struct tin_allocator {
  void *(*allocate)(void *context, size_t bytes, size_t alignment); /* a power of two, from malloc's up to 64 */
  void *(*reallocate)(void *context, void *block, size_t bytes);    /* as realloc, for blocks of malloc's alignment */
  void (*deallocate)(void *context, void *block);
  void *context;
} tin_allocator;
/** Takes the library's host memory, that of tensors on the CPU included, from a copy of `allocator`. Call it once,
 * before any other function but tin_set_log_callback: it fails with TIN_ERR_STATE when the library has allocated
 * already. */
TIN_API tin_status tin_set_allocator(const tin_allocator *allocator);

/** Threads for kernels on the CPU. `run` calls work(job, i) once for each i from 0 up to `count`, which is at most
 *  `threads`, and returns when all those calls have. They may run in any order, on any threads, the caller's included,
 *  and never wait for each other: whichever start early take over the others' share. `run` is called from any thread
 *  that computes, from several at once, and must not call the library. */
typedef struct tin_thread_pool {
  int threads;
  void (*run)(void *context, void (*work)(void *job, int i), void *job, int count);
  void *context;
} tin_thread_pool;
/** Runs kernels on a copy of `pool` in place of the library's own threads; NULL goes back to those, as a forked child
 *  does. Once this returns, the earlier pool is not running and gets no more calls. Unless NUM_CPU_THREADS is set, the
 *  kernels that are compiled from now on are cut up for its `threads`. */
TIN_API tin_status tin_set_thread_pool(const tin_thread_pool *pool);

#endif
