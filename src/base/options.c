/* Integer options. Each has a value for the process, which starts from the environment variable of its name, and a
 * thread may have a value of its own, which hides that one. */
#include "base/base.h"
#include "tinsmith/dtype.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define OPTION_ROW(name, initial, least, most) {#name, least, most},
#define OPTION_INITIAL(name, initial, least, most) initial,
static const struct {
  const char *name;
  int64_t least, most;
} options[TN_N_OPTIONS] = {TN_OPTIONS(OPTION_ROW)};

static _Atomic int64_t process_values[TN_N_OPTIONS] = {TN_OPTIONS(OPTION_INITIAL)};
static _Thread_local tn_thread_option thread_values[TN_N_OPTIONS];

/* What the environment held in place of a value. That is an error until the program sets the option. */
static atomic_bool is_malformed[TN_N_OPTIONS];
static char malformed_text[TN_N_OPTIONS][40];

static bool holds_dtype(int id) {
  return id == TN_OPTION_DEFAULT_FLOAT || id == TN_OPTION_DEFAULT_INT || id == TN_OPTION_AUTOCAST;
}

static bool is_in_range(int id, int64_t value) {
  if (id == TN_OPTION_AUTOCAST && value != TIN_AUTO && value < TIN_FLOAT16) return false;
  return value >= options[id].least && value <= options[id].most;
}

static tin_status reject(const char *source, int id, const char *text) {
  const char *name = options[id].name;
  int64_t least = options[id].least, most = options[id].most;
  if (id == TN_OPTION_AUTOCAST) least = TIN_FLOAT16;
  if (holds_dtype(id))
    return tin_fail(TIN_ERR_VALUE, "%s: %s must be a dtype from %s to %s, not %s", source, name,
                    tin_dtype_name((tin_dtype)least), tin_dtype_name((tin_dtype)most), text);
  return tin_fail(TIN_ERR_VALUE, "%s: %s must be an integer from %" PRId64 " to %" PRId64 ", not %s", source, name,
                  least, most, text);
}

static bool parse(int id, const char *text, int64_t *value) {
  if (holds_dtype(id))
    for (*value = options[id].least; *value <= options[id].most; ++*value)
      if (strcasecmp(text, tin_dtype_name((tin_dtype)*value)) == 0) return is_in_range(id, *value);
  char *end;
  *value = strtoll(text, &end, 10);
  return end != text && end[strspn(end, " \t\r\n")] == '\0' && is_in_range(id, *value);
}

static pthread_once_t environment_once = PTHREAD_ONCE_INIT;
static atomic_bool environment_read;

static void parse_environment(void) {
  for (int id = 0; id < TN_N_OPTIONS; id++) {
    const char *text = getenv(options[id].name);
    if (!text || !text[0]) continue;
    int64_t value;
    is_malformed[id] = !parse(id, text, &value);
    if (is_malformed[id])
      snprintf(malformed_text[id], sizeof malformed_text[id], "\"%.32s\"", text);
    else
      process_values[id] = value;
  }
  environment_read = true;
}

static void read_environment(void) {
  if (!atomic_load_explicit(&environment_read, memory_order_acquire))
    pthread_once(&environment_once, parse_environment);
}

static tin_status check_environment(int id) {
  return is_malformed[id] ? reject("the environment", id, malformed_text[id]) : TIN_OK;
}

tin_status tn_check_options(void) {
  read_environment();
  for (int id = 0; id < TN_N_OPTIONS; id++) TN_TRY(check_environment(id));
  return TIN_OK;
}

int64_t tn_option(tn_option_id id) {
  if (thread_values[id].is_set) return thread_values[id].value;
  read_environment();
  return atomic_load_explicit(&process_values[id], memory_order_relaxed);
}

tn_thread_option tn_swap_option(tn_option_id id, tn_thread_option replacement) {
  tn_thread_option earlier = thread_values[id];
  thread_values[id] = replacement;
  return earlier;
}

static tin_status find_option(const char *op, const char *name, int *id) {
  read_environment();
  for (*id = 0; name && *id < TN_N_OPTIONS; ++*id)
    if (strcmp(options[*id].name, name) == 0) return TIN_OK;
  *id = 0;
  if (!name) return tin_fail(TIN_ERR_VALUE, "%s: the name is NULL", op);
  return tin_fail(TIN_ERR_VALUE, "%s: there is no option \"%s\"", op, name);
}

static tin_status check_value(const char *op, int id, int64_t value) {
  if (is_in_range(id, value)) return TIN_OK;
  char text[24];
  snprintf(text, sizeof text, "%" PRId64, value);
  return reject(op, id, text);
}

const char *tin_option_name(int index) { return index >= 0 && index < TN_N_OPTIONS ? options[index].name : NULL; }

tin_status tin_option_get(const char *name, int64_t *value) {
  if (!value) return tin_fail(TIN_ERR_VALUE, "option_get: the place for the value is NULL");
  int id;
  TN_TRY(find_option("option_get", name, &id));
  TN_TRY(check_environment(id));
  *value = tn_option(id);
  return TIN_OK;
}

tin_status tin_option_set(const char *name, int64_t value) {
  int id;
  TN_TRY(find_option("option_set", name, &id));
  TN_TRY(check_value("option_set", id, value));
  process_values[id] = value;
  is_malformed[id] = false;
  return TIN_OK;
}

tin_status tin_option_set_for_thread(const char *name, int64_t value) {
  int id;
  TN_TRY(find_option("option_set_for_thread", name, &id));
  TN_TRY(check_value("option_set_for_thread", id, value));
  thread_values[id].is_set = true;
  thread_values[id].value = value;
  return TIN_OK;
}

tin_status tin_option_unset_for_thread(const char *name) {
  int id;
  TN_TRY(find_option("option_unset_for_thread", name, &id));
  thread_values[id].is_set = false;
  return TIN_OK;
}
