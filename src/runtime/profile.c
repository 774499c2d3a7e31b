/* Events are kept in memory, and added up by name. They are written in the Trace Event Format, which Perfetto opens,
 * with one track for each thread's work on the host and one for each device. */
#include "runtime/profile.h"

#include "base/system.h"
#include "runtime/program.h"
#include "tinsmith/hooks.h"

#include <errno.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DEFAULT_PATH "tinsmith-trace.json"

enum { MOST_EVENTS = 1 << 20, TABLE_ROWS = 25 };

/* All the events of one name on one device. */
typedef struct activity {
  tn_event kind;
  int64_t count;
  double seconds;
} activity;

typedef struct occurrence {
  const activity *of;
  double start, seconds;
  int thread;
} occurrence;

static struct {
  tn_arena arena;
  tn_map by_digest;
  TN_LIST(activity *) activities;
  TN_LIST(occurrence) occurrences; /* the first MOST_EVENTS */
} record;
static pid_t recording_process;

/* Recording. */

static void save_at_exit(void) {
  bool is_forked_child = getpid() != recording_process;
  if (record.activities.count > 0 && !is_forked_child && tin_profile_save(NULL) != TIN_OK)
    tin_log_message(TIN_LOG_WARNING, "%s", tin_error_message());
}

static activity *activity_of(const tn_event *event) {
  tn_digest digest = {0};
  size_t length = strlen(event->name);
  tn_digest_bytes(&digest, event->name, length);
  tn_digest_int(&digest, (uintptr_t)event->device);
  tn_digest_int(&digest, (uint64_t)event->flops);
  tn_digest_int(&digest, (uint64_t)event->bytes);
  activity *found = tn_map_get(&record.by_digest, tn_digest_word(digest));
  if (found) return found;

  found = TN_ARENA_NEW(&record.arena, activity, 1);
  char *name = TN_ARENA_NEW(&record.arena, char, length + 1);
  if (!found || !name || !TN_PUSH(&record.activities, found)) return NULL;
  found->kind = *event;
  found->kind.name = memcpy(name, event->name, length);
  tn_map_set(&record.by_digest, tn_digest_word(digest), found);
  return found;
}

void tn_profile_record(const tn_event *event) {
  if (!recording_process) {
    recording_process = getpid();
    atexit(save_at_exit);
  }
  bool muted = tn_mute_errors(true);
  activity *kind = activity_of(event);
  if (kind) {
    kind->count++;
    kind->seconds += event->seconds;
    if (record.occurrences.count < MOST_EVENTS)
      (void)TN_PUSH(&record.occurrences, (occurrence){kind, event->start, event->seconds, tn_thread_id()});
  }
  tn_mute_errors(muted);
}

/* Nodes and plans point to their labels, so those are kept for good, each once. */
static const char *intern(const char *label) {
  static tn_map labels;
  tn_digest digest = {0};
  tn_digest_bytes(&digest, label, strlen(label));
  char *kept = tn_map_get(&labels, tn_digest_word(digest));
  if (kept) return kept;
  kept = tn_strdup(label);
  if (kept && tn_map_set(&labels, tn_digest_word(digest), kept)) return kept;
  tn_free(kept);
  return NULL;
}

void tin_profile_label(const char *label) {
  tn_entry entry = tn_enter();
  bool muted = tn_mute_errors(true);
  tn_use_origin(label && tn_option(TN_OPTION_PROFILE) ? intern(label) : NULL);
  tn_mute_errors(muted);
  tn_leave(entry);
}

static void forget(void) {
  tn_arena_free(&record.arena);
  tn_map_free(&record.by_digest);
  tn_free(record.activities.at);
  tn_free(record.occurrences.at);
  memset(&record, 0, sizeof(record));
}

/* The trace. The format's "processes" are the tracks: 0 is the host, and the devices follow. */

static int track_of(const tn_event *kind) {
  for (int i = 0; kind->on_device && i < tn_n_devices; i++)
    if (tn_devices[i] == kind->device) return i + 1;
  return 0;
}

/* An event that is NULL, as for a name that is not UTF-8, is left out. */
static void write_event(FILE *file, json_t *event, const char *separator) {
  if (!event) return;
  fputs(separator, file);
  json_dumpf(event, file, JSON_COMPACT | JSON_REAL_PRECISION(15));
  json_decref(event);
}

static json_t *track_name(int track, const char *name) {
  return json_pack("{ss ss si s{ss}}", "ph", "M", "name", "process_name", "pid", track, "args", "name", name);
}

static json_t *slice(const occurrence *event) {
  const tn_event *kind = &event->of->kind;
  return json_pack("{ss ss si si sf sf s{sI sI}}", "ph", "X", "name", kind->name, "pid", track_of(kind), "tid",
                   event->thread, "ts", event->start * 1e6, "dur", event->seconds * 1e6, "args", "flops",
                   (json_int_t)kind->flops, "bytes", (json_int_t)kind->bytes);
}

static tin_status write_trace(const char *path) {
  FILE *file = fopen(path, "we");
  if (!file) return tin_fail(TIN_ERR_IO, "cannot write the trace %s: %s", path, strerror(errno));
  fputs("{\"traceEvents\":[", file);
  write_event(file, track_name(0, "host"), "\n");
  for (int i = 0; i < tn_n_devices; i++) write_event(file, track_name(i + 1, tn_devices[i]->name), ",\n");
  for (int i = 0; i < record.occurrences.count; i++) write_event(file, slice(&record.occurrences.at[i]), ",\n");
  fputs("\n]}\n", file);
  bool failed = ferror(file);
  if (fclose(file) != 0 || failed) return tin_fail(TIN_ERR_IO, "cannot write the trace %s: %s", path, strerror(errno));
  return TIN_OK;
}

/* The table. */

static int compare_by_time(const void *left, const void *right) {
  double a = (*(activity *const *)left)->seconds, b = (*(activity *const *)right)->seconds;
  return (a < b) - (a > b);
}

typedef struct peaks {
  const tn_device *device;
  double flops, bytes; /* per second; 0 if unknown */
} peaks;

/* The time that the work would take at the device's arithmetic or memory limit, whichever binds. 0 if unknown. */
static double least_seconds(const tn_event *kind, peaks *known) {
  const tn_device *device = kind->device;
  if (!kind->on_device || !device->backend->peaks) return 0;
  if (known->device != device) {
    *known = (peaks){device};
    device->backend->peaks(device->handle, &known->flops, &known->bytes);
  }
  if (known->flops <= 0 || known->bytes <= 0) return 0;
  return TN_MAX((double)kind->flops / known->flops, (double)kind->bytes / known->bytes);
}

static void print_row(const activity *row, double all_seconds, peaks *known) {
  double each = TN_MAX(row->seconds / (double)row->count, 1e-9), least = least_seconds(&row->kind, known);
  char share[16] = "-";
  if (least > 0) snprintf(share, sizeof(share), "%.0f%%", 100 * least / each);
  tn_log("%5.1f%% %10.3f %8" PRId64 " %10.1f %9.1f %8.1f %7s  %-7s %s", 100 * row->seconds / all_seconds,
         row->seconds * 1e3, row->count, each * 1e6, (double)row->kind.flops / each / 1e9,
         (double)row->kind.bytes / each / 1e9, share, row->kind.device ? row->kind.device->name : "", row->kind.name);
}

static void print_table(const char *path) {
  int count = record.activities.count;
  if (count > 0) qsort(record.activities.at, (size_t)count, sizeof(activity *), compare_by_time);
  double all_seconds = 1e-9;
  for (int i = 0; i < count; i++) all_seconds += record.activities.at[i]->seconds;

  peaks known = {0};
  tn_log("%6s %10s %8s %10s %9s %8s %7s  %-7s %s", "time", "ms", "runs", "us each", "GFLOP/s", "GB/s", "of peak",
         "device", "name");
  for (int i = 0; i < TN_MIN(count, TABLE_ROWS); i++) print_row(record.activities.at[i], all_seconds, &known);
  tn_log("%.3f ms in all. The trace is in %s; open it at https://ui.perfetto.dev", all_seconds * 1e3, path);
}

tin_status tin_profile_save(const char *path) {
  if (!path) path = DEFAULT_PATH;
  tn_entry entry = tn_enter();
  tin_status status = write_trace(path);
  if (status == TIN_OK) {
    print_table(path);
    forget();
  }
  tn_leave(entry);
  return status;
}
