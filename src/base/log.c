/* The library's only way to print. */
#include "base/base.h"
#include "tinsmith/hooks.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>

enum { SHORT_MESSAGE = 1024 };

static struct {
  pthread_mutex_t lock; /* held while the callback runs */
  tin_log_callback callback;
  void *context;
} sink = {PTHREAD_MUTEX_INITIALIZER};

/* The thread that held it does not exist in a forked child. */
static void reset_lock(void) { pthread_mutex_init(&sink.lock, NULL); }

static void watch_forks(void) { pthread_atfork(NULL, NULL, reset_lock); }

static void lock_sink(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, watch_forks);
  pthread_mutex_lock(&sink.lock);
}

void tin_set_log_callback(tin_log_callback callback, void *context) {
  lock_sink();
  sink.callback = callback;
  sink.context = context;
  pthread_mutex_unlock(&sink.lock);
}

/* With no memory for a long message, its start is still delivered. */
__attribute__((format(printf, 2, 0))) static void deliver(tin_log_level level, const char *format, va_list arguments) {
  char start[SHORT_MESSAGE] = "";
  va_list again;
  va_copy(again, arguments);
  int length = format ? vsnprintf(start, sizeof start, format, arguments) : 0;
  bool was_muted = tn_mute_errors(true);
  char *whole = length >= SHORT_MESSAGE ? tn_alloc((size_t)length + 1, 1) : NULL;
  tn_mute_errors(was_muted);
  if (whole) vsnprintf(whole, (size_t)length + 1, format, again);
  va_end(again);

  const char *message = whole ? whole : start;
  lock_sink();
  if (sink.callback)
    sink.callback(sink.context, level, message);
  else
    fprintf(stderr, "%s%s\n", level == TIN_LOG_WARNING ? "tinsmith: " : "", message);
  pthread_mutex_unlock(&sink.lock);
  tn_free(whole);
}

void tin_log_message(tin_log_level level, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  deliver(level, format, arguments);
  va_end(arguments);
}

void tn_log(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  deliver(TIN_LOG_INFO, format, arguments);
  va_end(arguments);
}
