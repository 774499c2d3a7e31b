/* The JIT's cache. A key comes from the arguments; it may have several recordings, since the closures can differ too.
 */
#include "tinsmith/jit.h"

#include "ir/evaluate.h"
#include "realize/capture.h"
#include "realize/recording.h"
#include "tinsmith/hooks.h"

#include <stdlib.h>

enum { DISCARDS_BEFORE_WARNING = 8 };

typedef struct jit_entry {
  tn_digest key, variant;
  int64_t last_used;       /* 0 for a free entry */
  tn_recording *recording; /* NULL after the first call */
  int64_t tag;             /* that goes with the recording */
  tn_footprint footprint;  /* of the last run, while there is no recording */
  bool is_first_run;
  uint64_t shapes; /* a hash of those of the arguments */
} jit_entry;

struct tin_jit {
  tn_object object;
  tin_function function;
  void *context;
  int64_t clock, replays;
  int evictions, discards; /* since the last replay */
  bool has_warned;
  jit_entry entries[TIN_JIT_CAPACITY];
};

static void clear_entry(jit_entry *entry) {
  tn_unref(entry->recording);
  tn_footprint_free(&entry->footprint);
  *entry = (jit_entry){0};
}

void tin_jit_reset(tin_jit *jit) {
  if (!jit) return;
  tn_entry entry = tn_enter();
  for (int i = 0; i < TIN_JIT_CAPACITY; i++) clear_entry(&jit->entries[i]);
  jit->replays = jit->evictions = jit->discards = 0;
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
  if (tn_is_constant(number)) tn_version_fill(number, &buffer, stored);
  return TIN_OK;
}

/* Computes the arguments, all but the dims. */
static tin_status compute_arguments(tin_tensor *const *arguments, int count) {
  tn_node **nodes = TN_SCRATCH(tn_node *, count);
  if (!nodes) return tn_failure("jit");
  for (int i = 0; i < count; i++) {
    tn_version *version = tn_version_of(arguments[i]->storage->node);
    if (tn_is_constant(version)) TN_TRY(upload_number(version));
  }
  int n_nodes = 0;
  for (int i = 0; i < count; i++)
    if (!tn_index_of(arguments[i])) nodes[n_nodes++] = arguments[i]->storage->node;
  TN_TRY(tn_materialize("jit", nodes, n_nodes));
  /* An argument is no constant, even where a caller passes the same one again. */
  for (int i = 0; i < count; i++) {
    const tn_version *version = tn_version_of(arguments[i]->storage->node);
    for (int part = 0; tn_is_computed(version) && part < version->n_buffers; part++)
      tn_buffer_varies(version->buffers[part]);
  }
  return TIN_OK;
}

static tin_status make_key(tin_tensor *const *arguments, int count, int64_t extra, tn_digest *key) {
  int device = tn_device_find(NULL);
  tn_trace trace = {0};
  bool ok = device >= 0;
  for (int i = 0; ok && i < count; i++) ok = tn_trace_input(&trace, arguments[i], tn_peek(arguments[i]));
  *key = tn_trace_key(&trace);
  tn_trace_free(&trace);
  tn_digest_int(key, (uint64_t)extra);
  tn_digest_int(key, (uint64_t)device);
  for (int id = 0; id < TN_N_OPTIONS; id++)
    if (id != TN_OPTION_DEBUG) tn_digest_int(key, (uint64_t)tn_option(id));
  return ok ? TIN_OK : tn_failure("jit");
}

/* Adds which of the arguments from `first` on are the same handle as an earlier one. */
static void digest_aliases(tn_digest *digest, tin_tensor *const *arguments, int first, int count) {
  for (int i = first; i < count; i++) {
    int earliest = 0;
    while (arguments[earliest] != arguments[i]) earliest++;
    tn_digest_int(digest, (uint64_t)earliest);
  }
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

static void warn_once(tin_jit *jit, const char *message) {
  if (!jit->has_warned) tin_log_message(TIN_LOG_WARNING, "a JIT function never replays, because %s.", message);
  jit->has_warned = true;
}

/* Where to note a call of the function: the key's entry from its first call, or else the least recently used.
 * New shapes earn no warning, since they share a general plan. */
static jit_entry *entry_to_fill(tin_jit *jit, tn_digest key, uint64_t shapes) {
  jit_entry *oldest = jit->entries;
  bool has_known_shapes = false;
  for (jit_entry *entry = jit->entries; entry < jit->entries + TIN_JIT_CAPACITY; entry++) {
    if (has_key(entry, key) && !entry->recording) return entry;
    if (entry->last_used < oldest->last_used) oldest = entry;
    has_known_shapes |= entry->shapes == shapes;
  }
  if (oldest->last_used > 0 && has_known_shapes && ++jit->evictions >= TIN_JIT_CAPACITY)
    warn_once(jit, "it keeps meeting new slices or numbers. Pass what changes as a tensor or a bound variable");
  clear_entry(oldest);
  return oldest;
}

static int compare_hashes(const void *a, const void *b) {
  uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;
  return (x > y) - (x < y);
}

/* Sorts `all`. */
static bool is_subset(const tn_hashes *some, tn_hashes *all) {
  if (all->count == 0) return some->count == 0;
  qsort(all->at, (size_t)all->count, sizeof *all->at, compare_hashes);
  for (int i = 0; i < some->count; i++)
    if (!bsearch(&some->at[i], all->at, (size_t)all->count, sizeof *all->at, compare_hashes)) return false;
  return true;
}

/* One call. */
typedef struct jit_call {
  tin_tensor *const *arguments;
  int count;
  tin_jit_request *request;
  tn_digest key, variant;
  int position; /* of the entry that served it */
} jit_call;

/* Why a replay of `run` would go stale, or NULL. `earlier` has the run before it, if there was one. A first run creates
 * state, so it may well have more literals than the next, and fewer closures. */
static const char *why_stale(const jit_call *call, tn_captured_run *run, jit_entry *earlier) {
  if (run->uses_outer_variable) return "it uses a variable that was bound outside it. Pass that as an argument";
  bool is_comparable = earlier->is_first_run || tn_digest_equal(earlier->variant, call->variant);
  if (earlier->last_used == 0 || !is_comparable) return NULL;

  tn_footprint *now = &run->footprint, *before = &earlier->footprint;
  if (!is_subset(&now->literals, &before->literals))
    return "its own numbers, data or slices change in every call. Pass them as tensors or bound variables";
  if (!is_subset(&now->closures, &before->closures) && !is_subset(&before->closures, &now->closures))
    return "it finds other tensors in every call. Pass them as arguments, or update them with assign";
  return NULL;
}

static void note_run(tin_jit *jit, jit_call *call, tn_captured_run *run) {
  uint64_t shapes = 0;
  for (int i = 0; i < call->count - call->request->n_reached; i++)
    for (int axis = 0; axis < tin_rank(call->arguments[i]); axis++)
      shapes = tn_mix(shapes, (uint64_t)tn_dim_hi(tin_size(call->arguments[i], axis)));
  jit_entry *entry = entry_to_fill(jit, call->key, shapes);
  const char *reason = why_stale(call, run, entry);
  if (reason && ++jit->discards >= DISCARDS_BEFORE_WARNING) warn_once(jit, reason);
  clear_entry(entry);
  call->position = (int)(entry - jit->entries);
  /* The next run starts afresh. Its variable might equal an argument by chance, and a recording would mix them up. */
  if (run->uses_outer_variable) return;

  *entry = (jit_entry){
      call->key,       call->variant, ++jit->clock, .tag = call->request->tag, .is_first_run = !run->records,
      .shapes = shapes};
  if (run->recording && !reason && entry->tag >= 0) {
    entry->recording = tn_ref(run->recording);
  } else {
    entry->footprint = run->footprint;
    run->footprint = (tn_footprint){0};
  }
}

static tin_tuple *run_function(tin_jit *jit, jit_call *call, bool records) {
  tn_captured_run run = {jit->function, call->request->context,   call->arguments,
                         call->count,   call->request->n_reached, records};
  tin_tuple *results = tn_run_captured(&run);
  if (results) note_run(jit, call, &run);
  tn_footprint_free(&run.footprint);
  return results;
}

/* Leaves `*results` NULL if the entry does not fit the call. */
static tin_status replay_entry(tin_jit *jit, jit_call *call, jit_entry *entry, tin_tuple **results) {
  if (!entry->recording || !tn_digest_equal(entry->variant, call->variant)) return TIN_OK;
  int64_t tag = entry->tag; /* another thread may take the entry while the plans run */
  TN_TRY(tn_replay(entry->recording, call->arguments, results));
  if (!*results) return TIN_OK;
  if (has_key(entry, call->key)) entry->last_used = ++jit->clock;
  jit->replays++;
  jit->evictions = jit->discards = 0;
  call->request->tag = tag;
  call->position = (int)(entry - jit->entries);
  return TIN_OK;
}

static tin_tuple *call_cached(tin_jit *jit, jit_call *call) {
  int n_given = call->count - call->request->n_reached;
  if (compute_arguments(call->arguments, call->count) != TIN_OK) return NULL;
  if (make_key(call->arguments, n_given, call->request->key, &call->key) != TIN_OK) return NULL;
  digest_aliases(&call->key, call->arguments, 0, n_given);
  tn_digest_int(&call->variant, (uint64_t)call->request->variant);
  digest_aliases(&call->variant, call->arguments, n_given, call->count);

  tin_tuple *results = NULL;
  bool is_known = false;
  jit_entry *entry;
  for (int64_t time = INT64_MAX; !results && (entry = latest_before(jit, call->key, time));) {
    is_known = true;
    time = entry->last_used;
    if (replay_entry(jit, call, entry, &results) != TIN_OK) return NULL;
  }
  return results ? results : run_function(jit, call, is_known);
}

bool tin_is_tracing(void) { return tn_current_observer || tn_is_transforming(); }

bool tin_jit_is_bypassed(void) { return tin_is_tracing() || tn_option(TN_OPTION_JIT) == 0; }

/* With the JIT off, inside another, whose recording takes in this function's work, or inside a transform. */
static tin_tuple *call_plainly(tin_jit *jit, const jit_call *call) {
  int n_given = call->count - call->request->n_reached;
  tin_tuple *results = tn_run_function("jit", jit->function, call->request->context, call->arguments, n_given);
  return results && (tn_is_transforming() || tin_realize(results->at, results->count) == TIN_OK) ? results : NULL;
}

static tin_tuple *serve(tin_jit *jit, jit_call *call) {
  if (!jit || !call->request) return tn_failure("jit"), NULL;
  if (!tn_check_tensors("jit", call->arguments, call->count)) return NULL;
  if (call->request->n_reached < 0 || call->request->n_reached > call->count)
    return tn_fail(TIN_ERR_VALUE, "jit: n_reached is %d, for %d arguments", call->request->n_reached, call->count);
  tn_entry library = tn_enter();
  tin_scope scope = tin_scope_begin();
  tin_tuple *results = tin_jit_is_bypassed() ? call_plainly(jit, call) : call_cached(jit, call);
  return tn_leave_with(library, tin_scope_return(scope, results));
}

tin_tuple *tin_jit_call_with(tin_jit *jit, tin_tensor *const *arguments, int n_arguments, tin_jit_request *request) {
  return serve(jit, &(jit_call){arguments, n_arguments, request});
}

tin_tuple *tin_jit_call_keyed(tin_jit *jit, tin_tensor *const *arguments, int n_arguments, void *context, int64_t key,
                              int *entry) {
  if (!entry) return tn_failure("jit"), NULL;
  jit_call call = {arguments, n_arguments, &(tin_jit_request){.context = context, .key = key}, .position = -1};
  tin_tuple *results = serve(jit, &call);
  *entry = call.position;
  return results;
}

tin_tuple *tin_jit_call(tin_jit *jit, tin_tensor *const *arguments, int n_arguments) {
  return tin_jit_call_with(jit, arguments, n_arguments, &(tin_jit_request){.context = jit ? jit->context : NULL});
}
