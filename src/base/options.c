/* Process-wide integer options. Each starts from the environment variable of its name, if that holds an integer. */
#include "base/base.h"
#include "tinsmith/dtype.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define OPTION_NAME(name, initial) #name,
#define OPTION_INITIAL(name, initial) initial,
static const char *const names[TN_N_OPTIONS] = {TN_OPTIONS(OPTION_NAME)};
static _Atomic int64_t values[TN_N_OPTIONS] = {TN_OPTIONS(OPTION_INITIAL)};

static pthread_once_t environment_once = PTHREAD_ONCE_INIT;
static atomic_bool environment_read;

static void read_environment(void) {
  for (int id = 0; id < TN_N_OPTIONS; id++) {
    const char *text = getenv(names[id]);
    if (!text) continue;
    char *end;
    int64_t value = strtoll(text, &end, 10);
    if (end != text && *end == '\0') values[id] = value;
  }
  environment_read = true;
}

static _Atomic int64_t *option(int id) {
  if (!atomic_load_explicit(&environment_read, memory_order_acquire)) pthread_once(&environment_once, read_environment);
  return &values[id];
}

int64_t tn_option(tn_option_id id) { return atomic_load_explicit(option(id), memory_order_relaxed); }

static _Atomic int64_t *option_named(const char *op, const char *name) {
  if (!name) return tn_fail(TIN_ERR_VALUE, "%s: the name is NULL", op);
  for (int id = 0; id < TN_N_OPTIONS; id++)
    if (strcmp(names[id], name) == 0) return option(id);
  return tn_fail(TIN_ERR_VALUE, "%s: there is no option \"%s\"", op, name);
}

tin_status tin_option_get(const char *name, int64_t *value) {
  if (!value) return tin_fail(TIN_ERR_VALUE, "option_get: the place for the value is NULL");
  _Atomic int64_t *found = option_named("option_get", name);
  if (!found) return TIN_ERR_VALUE;
  *value = *found;
  return TIN_OK;
}

tin_status tin_option_set(const char *name, int64_t value) {
  _Atomic int64_t *found = option_named("option_set", name);
  if (!found) return TIN_ERR_VALUE;
  *found = value;
  return TIN_OK;
}
