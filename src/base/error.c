/* Each thread's latest failure, and the library's only way to read the clock. */
#include "base/base.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

/* A fixed buffer, so that running out of memory can be reported too. Longer messages are cut. */
enum { MESSAGE_SIZE = 4096 };
static _Thread_local bool muted;
static _Thread_local tin_status latest_kind;
static _Thread_local char latest_message[MESSAGE_SIZE];

tin_status tin_error_kind(void) { return latest_kind; }

const char *tin_error_message(void) { return latest_message; }

void tin_error_clear(void) {
  latest_kind = TIN_OK;
  latest_message[0] = '\0';
}

bool tn_mute_errors(bool mute) {
  bool earlier = muted;
  muted = mute;
  return earlier;
}

/* Formats apart from the latest message, which may be one of the arguments. */
__attribute__((format(printf, 2, 0))) static void record(tin_status kind, const char *format, va_list arguments) {
  if (muted) return;
  char message[MESSAGE_SIZE] = "";
  if (format) vsnprintf(message, sizeof message, format, arguments);
  memcpy(latest_message, message, sizeof message);
  latest_kind = kind;
}

tin_status tin_fail(tin_status kind, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  record(kind, format, arguments);
  va_end(arguments);
  return kind;
}

void *tn_fail(tin_status kind, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  record(kind, format, arguments);
  va_end(arguments);
  return NULL;
}

tin_status tn_failure(const char *op) {
  if (latest_kind != TIN_OK) return latest_kind;
  return tin_fail(TIN_ERR_VALUE, "%s: an argument is NULL", op);
}

double tn_seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}
