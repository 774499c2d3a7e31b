/* The JIT's cache. A key comes from the arguments; it may have several recordings, since the closures can differ too.
 */
#include "tinsmith/jit.h"

#include "ir/evaluate.h"
#include "realize/capture.h"
#include "realize/recording.h"

typedef struct jit_entry {
  tn_digest key;
  int64_t last_used;       /* 0 for a free entry */
  tn_recording *recording; /* NULL after the first call */
} jit_entry;

struct tin_jit {
  tn_object object;
  tin_function function;
  void *context;
  int64_t clock, replays;
  int evictions; /* since the last replay */
  bool has_warned;
  jit_entry entries[TIN_JIT_CAPACITY];
};

void tin_jit_reset(tin_jit *jit) {
  if (!jit) return;
  tn_entry entry = tn_enter();
  for (int i = 0; i < TIN_JIT_CAPACITY; i++) {
    tn_unref(jit->entries[i].recording);
    jit->entries[i] = (jit_entry){0};
  }
  jit->replays = jit->evictions = 0;
  tn_leave(entry);
}

static void destroy_jit(tn_object *object) {
  tin_jit_reset((tin_jit *)object);
  tn_free(object);
}

tin_jit *tin_jit_new(tin_function function, void *context) {
  static const tn_class jit_class = {"JIT", destroy_jit};
  if (!function) return tn_fail(TIN_ERR_VALUE, "jit_new: the function is NULL");
  tn_entry entry = tn_enter();
  tin_jit *jit = tn_object_new(&jit_class, sizeof *jit);
  if (jit) jit->function = function;
  if (jit) jit->context = context;
  return tn_leave_with(entry, tn_to_scope(jit));
}

int64_t tin_jit_replays(const tin_jit *jit) {
  tn_entry entry = tn_enter();
  int64_t replays = jit ? jit->replays : 0;
  tn_leave(entry);
  return replays;
}

/* A number that is passed as a tensor is an argument like any other, so it needs memory. */
static tin_status upload_number(tn_version *number) {
  tin_dtype dtype = number->node->dtype, stored = tn_strong_dtype(dtype);
  uint64_t bits = tn_scalar_to_bits(stored, tn_evaluate_cast(stored, dtype, number->value));
  size_t bytes = (size_t)tin_dtype_size(stored);
  int device = tn_to_pool(tn_ref(number->node)) ? tn_device_find(NULL) : -1;
  tn_buffer *buffer = device < 0 ? NULL : tn_to_pool(tn_buffer_new(device, bytes));
  if (!buffer) return tn_failure("jit");
  TN_TRY(tn_buffer_upload(buffer, 0, &bits, bytes));
  if (number->constant) tn_version_fill(number, &buffer, stored);
  number->constant = false;
  return TIN_OK;
}

/* Computes the arguments, all but the dims. */
static tin_status settle_arguments(tin_tensor *const *arguments, int count) {
  tn_node **nodes = TN_SCRATCH(tn_node *, count);
  if (!nodes) return tn_failure("jit");
  for (int i = 0; i < count; i++) {
    tn_version *version = tn_version_of(arguments[i]->storage->node);
    if (version->constant) TN_TRY(upload_number(version));
  }
  int n_nodes = 0;
  for (int i = 0; i < count; i++)
    if (!tn_index_of(arguments[i])) nodes[n_nodes++] = arguments[i]->storage->node;
  return tn_materialize("jit", nodes, n_nodes);
}

static tin_status make_key(tin_tensor *const *arguments, int count, int64_t extra, tn_digest *key) {
  int device = tn_device_find(NULL);
  tn_trace trace = {0};
  bool ok = device >= 0;
  for (int i = 0; ok && i < count; i++) {
    int first = 0;
    while (arguments[first] != arguments[i]) first++;
    tn_digest_int(&trace.structure, (uint64_t)first);
    ok = tn_trace_input(&trace, arguments[i], tn_peek(arguments[i]));
  }
  *key = tn_trace_key(&trace);
  tn_trace_free(&trace);
  tn_digest_int(key, (uint64_t)extra);
  tn_digest_int(key, (uint64_t)device);
  for (int id = 0; id < TN_N_OPTIONS; id++)
    if (id != TN_OPTION_DEBUG) tn_digest_int(key, (uint64_t)tn_option(id));
  return ok ? TIN_OK : tn_failure("jit");
}

static bool has_key(const jit_entry *entry, tn_digest key) {
  return entry->last_used > 0 && tn_digest_equal(entry->key, key);
}

/* The entry with `key` that was used last before `time`, or NULL. */
static jit_entry *latest_before(tin_jit *jit, tn_digest key, int64_t time) {
  jit_entry *latest = NULL;
  for (jit_entry *entry = jit->entries; entry < jit->entries + TIN_JIT_CAPACITY; entry++)
    if (has_key(entry, key) && entry->last_used < time && (!latest || entry->last_used > latest->last_used))
      latest = entry;
  return latest;
}

/* Where to note a call of the function: the key's entry from its first call, or else the least recently used. */
static jit_entry *entry_to_fill(tin_jit *jit, tn_digest key) {
  jit_entry *oldest = jit->entries;
  for (jit_entry *entry = jit->entries; entry < jit->entries + TIN_JIT_CAPACITY; entry++) {
    if (has_key(entry, key) && !entry->recording) return entry;
    if (entry->last_used < oldest->last_used) oldest = entry;
  }
  if (oldest->last_used > 0 && ++jit->evictions >= TIN_JIT_CAPACITY && !jit->has_warned) {
    jit->has_warned = true;
    tn_log("tinsmith: a JIT function keeps being called with new shapes, slices or numbers, so it never replays. "
           "Pass what changes as a tensor or a bound variable.");
  }
  return oldest;
}

static tin_tuple *call_cached(tin_jit *jit, tin_tensor *const *arguments, int count, void *context, int64_t extra,
                              int *position) {
  tn_digest key;
  if (settle_arguments(arguments, count) != TIN_OK || make_key(arguments, count, extra, &key) != TIN_OK) return NULL;

  tin_tuple *results = NULL;
  bool is_known = false;
  jit_entry *entry;
  for (int64_t time = INT64_MAX; !results && (entry = latest_before(jit, key, time));) {
    is_known = true;
    time = entry->last_used;
    if (entry->recording && tn_replay(entry->recording, arguments, &results) != TIN_OK) return NULL;
  }
  if (results) {
    jit->replays++;
    jit->evictions = 0;
  } else {
    tn_recording *recording = NULL;
    if (!(results = tn_capture_call(jit->function, context, arguments, count, is_known ? &recording : NULL)))
      return NULL;
    entry = entry_to_fill(jit, key);
    tn_unref(entry->recording);
    *entry = (jit_entry){.key = key, .recording = tn_ref(recording)};
  }
  entry->last_used = ++jit->clock;
  *position = (int)(entry - jit->entries);
  return results;
}

/* With the JIT off, inside another, whose recording takes in this function's work, or inside a transform. */
static tin_tuple *call_plainly(tin_jit *jit, tin_tensor *const *arguments, int count, void *context) {
  tin_tuple *results = tn_run_function("jit", jit->function, context, arguments, count);
  return results && (tn_is_transforming() || tin_realize(results->at, results->count) == TIN_OK) ? results : NULL;
}

tin_tuple *tin_jit_call_keyed(tin_jit *jit, tin_tensor *const *arguments, int n_arguments, void *context, int64_t key,
                              int *entry) {
  if (!jit || !entry) tn_failure("jit");
  if (!jit || !entry || !tn_check_tensors("jit", arguments, n_arguments)) return NULL;
  tn_entry library = tn_enter();
  tin_scope scope = tin_scope_begin();
  *entry = -1;
  tin_tuple *results = tn_capture_serial() || tn_is_transforming() || tn_option(TN_OPTION_JIT) == 0
                           ? call_plainly(jit, arguments, n_arguments, context)
                           : call_cached(jit, arguments, n_arguments, context, key, entry);
  return tn_leave_with(library, tin_scope_return(scope, results));
}

tin_tuple *tin_jit_call(tin_jit *jit, tin_tensor *const *arguments, int n_arguments) {
  int entry;
  return tin_jit_call_keyed(jit, arguments, n_arguments, jit ? jit->context : NULL, 0, &entry);
}
