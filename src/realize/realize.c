/* Realizing: choose which pending versions to store, run one plan for them all, and fill them in. Nothing changes until
 * the plan has run, so a failure before that leaves every tensor as it was. */
#include "realize/realize.h"

#include "realize/capture.h"

/* The largest tensor that is stored merely because it is needed a second time. */
#define MAX_REUSED_BYTES ((size_t)256 << 20)

static bool has_role(const tn_node *node, uint8_t role) { return tn_version_of(node)->role & role; }

static bool want(tn_job *job, tn_node *node) {
  if (!tn_trace_add(&job->trace, node)) return false;
  if (tn_is_pending(tn_version_of(node))) tn_version_of(node)->role |= TN_ROLE_WANTED;
  return true;
}

/* A call with side effects runs once, so all that it writes is part of the job. */
static bool add_siblings(tn_job *job) {
  for (int i = 0; i < job->trace.pending.count; i++) {
    const tn_version *sibling = tn_version_of(job->trace.pending.at[i])->sibling;
    if (sibling && !tn_trace_add(&job->trace, sibling->node)) return false;
  }
  return true;
}

static void keep_roles(const tn_nodes *nodes, uint8_t mask) {
  for (int i = 0; i < nodes->count; i++) tn_version_of(nodes->at[i])->role &= mask;
}

static void mark_writes(tn_job *job) {
  for (int i = 0; i < job->trace.pending.count; i++) {
    tn_version *version = tn_version_of(job->trace.pending.at[i]), *previous = version->previous;
    if (!previous) continue;
    bool in_place = tn_is_computed(previous) ? !previous->read_only : previous->role & TN_ROLE_IN_PLACE;
    if (in_place) version->role |= TN_ROLE_IN_PLACE;
    if (!tn_is_lost(previous)) previous->role |= in_place ? TN_ROLE_OVERWRITTEN : TN_ROLE_SUPERSEDED;
  }
}

/* For each node of the trace, whether it takes costly work. */
static bool *find_costly(const tn_order *order) {
  bool *costly = TN_SCRATCH(bool, order->nodes.count);
  for (int i = 0; costly && i < order->nodes.count; i++) {
    tn_node *node = order->nodes.at[i], *edge;
    costly[i] = tn_is_costly(node);
    for (int e = 0; (edge = tn_value_edge(NULL, node, e)); e++) costly[i] |= costly[tn_order_find(order, edge)];
  }
  return costly;
}

static bool must_be_stored(const tn_version *version) {
  if (version->role & TN_ROLE_WANTED) return true;
  if (version->role & (TN_ROLE_OVERWRITTEN | TN_ROLE_SUPERSEDED)) return false;
  if (version->role & TN_ROLE_IN_PLACE) return true;
  if (version->sibling) return version->node->placement && (version->written || version->storage);
  return version->storage && (version->written || (version->dense && tn_storage_is_retained(version->storage)));
}

/* Weights that were drawn at random and never realized, say: the user holds them, and each plan computes them anew. */
static bool is_reused(const tn_node *node) {
  const tn_version *version = tn_version_of(node);
  return version->evaluated && version->storage && node->placement && tn_storage_is_retained(version->storage) &&
         tn_stored_bytes(node, tn_strong_dtype(node->dtype)) <= MAX_REUSED_BYTES;
}

static bool mark_stored(tn_job *job) {
  const bool *costly = NULL;
  for (int i = 0; i < job->trace.pending.count; i++) {
    tn_node *node = job->trace.pending.at[i];
    bool stored = must_be_stored(tn_version_of(node));
    if (!stored && is_reused(node)) {
      if (!costly && !(costly = find_costly(&job->trace.order))) return false;
      stored = costly[tn_order_find(&job->trace.order, node)];
    }
    if (stored) tn_version_of(node)->role |= TN_ROLE_STORED;
  }
  return true;
}

static bool is_effect(const tn_node *node) {
  return has_role(node, TN_ROLE_IN_PLACE) && !has_role(node, TN_ROLE_OVERWRITTEN);
}

static bool list_effects(tn_job *job) {
  job->effects.count = job->targets.count = 0;
  for (int i = 0; i < job->trace.pending.count; i++) {
    tn_node *node = job->trace.pending.at[i];
    if (!is_effect(node)) continue;
    const tn_version *target = tn_version_of(node);
    while (!tn_is_computed(target)) target = target->previous;
    if (!TN_PUSH(&job->effects, node) || !TN_PUSH(&job->targets, target->node)) return false;
  }
  return true;
}

static bool assign_roles(tn_job *job) {
  if (!add_siblings(job)) return false;
  keep_roles(&job->trace.leaves, 0);
  keep_roles(&job->trace.pending, TN_ROLE_WANTED);
  mark_writes(job);
  if (!mark_stored(job) || !list_effects(job)) return false;
  tn_keep_for_history(job);
  return true;
}

/* Sets `*grew` if readers joined the job, which may bring writes of their own. */
static bool settle_readers(tn_job *job, bool *grew) {
  tn_readers readers = {0};
  bool ok = tn_find_readers(&job->targets, INT64_MAX, true, &readers);
  *grew = readers.run_first.count > 0;
  for (int i = 0; ok && i < readers.run_first.count; i++) ok = want(job, readers.run_first.at[i]);
  for (int i = 0; ok && i < readers.copies.count; i++) tn_version_of(readers.copies.at[i])->role |= TN_ROLE_STORED;
  for (int i = 0; ok && i < readers.dropped.count; i++)
    if ((ok = TN_PUSH(&job->dropped, readers.dropped.at[i]))) tn_ref(readers.dropped.at[i]);
  tn_readers_free(&readers);
  return ok;
}

static bool list_results(tn_job *job, const tn_nodes *nodes) {
  for (int i = 0; i < nodes->count; i++) {
    tn_node *node = nodes->at[i];
    if (has_role(node, TN_ROLE_STORED) && !is_effect(node) && !TN_PUSH(&job->results, node)) return false;
  }
  return true;
}

/* While the job waited, another thread may have computed a version, written to its storage or dropped it. */
static bool is_still_wanted(const tn_job *job, const tn_version *version) {
  return !tn_is_computed(version) && (version->storage || job->purpose == TN_TO_READ);
}

static bool choose_outputs(tn_job *job, bool with_readers) {
  bool ok = true;
  for (int i = 0; ok && i < job->n_wanted; i++)
    if (is_still_wanted(job, tn_version_of(job->wanted[i]))) ok = want(job, job->wanted[i]);
  for (bool grew = true; ok && grew;) {
    grew = false;
    ok = assign_roles(job) && (job->effects.count == 0 || !with_readers || settle_readers(job, &grew));
  }
  ok = ok && list_results(job, &job->trace.leaves) && list_results(job, &job->trace.pending);
  keep_roles(&job->trace.leaves, 0);
  keep_roles(&job->trace.pending, 0);
  return ok;
}

static bool list_buffers(const tn_nodes *nodes, tn_buffers *buffers, bool with_references) {
  for (int i = 0; i < nodes->count; i++) {
    const tn_version *version = tn_version_of(nodes->at[i]);
    for (int part = 0; part < version->n_buffers; part++) {
      if (!TN_PUSH(buffers, version->buffers[part])) return false;
      if (with_references) tn_ref(version->buffers[part]);
    }
  }
  return true;
}

static bool allocate_results(tn_job *job) {
  for (int i = 0; i < job->results.count; i++) {
    const tn_node *node = job->results.at[i];
    size_t bytes = tn_stored_bytes(node, tn_strong_dtype(node->dtype));
    for (int part = 0; part < tn_version_of(node)->n_buffers; part++) {
      tn_buffer *buffer = tn_buffer_new(node->placement ? node->placement->devices[part] : job->default_device, bytes);
      if (buffer && TN_PUSH(&job->slots, buffer)) continue;
      tn_unref(buffer);
      return false;
    }
  }
  return true;
}

/* Returns whether a weight was overwritten. */
static bool commit_effect(tn_version *effect, tn_version *target) {
  bool trained = false;
  for (tn_version *earlier = effect->previous, *next; earlier; earlier = next) {
    next = earlier->previous;
    earlier->previous = NULL;
    earlier->in_memory = false;
    earlier->overwritten = true;
    trained |= earlier->differentiated;
  }
  tn_version_fill(effect, target->buffers, target->stored);
  tn_version_vacate(target);
  return trained;
}

static void commit(tn_job *job, int first_result_slot) {
  bool trained = false;
  for (int i = 0; i < job->effects.count; i++)
    trained |= commit_effect(tn_version_of(job->effects.at[i]), tn_version_of(job->targets.at[i]));
  for (int i = 0, slot = first_result_slot; i < job->results.count; i++) {
    tn_version *version = tn_version_of(job->results.at[i]);
    /* Another thread may have been quicker. */
    if (!tn_is_computed(version)) tn_version_fill(version, &job->slots.at[slot], tn_strong_dtype(version->node->dtype));
    slot += version->n_buffers;
  }
  for (int i = 0; i < job->trace.pending.count; i++) tn_version_of(job->trace.pending.at[i])->evaluated = true;
  tn_trim_histories(job, trained);
}

static void invalidate(const tn_nodes *nodes) {
  for (int i = 0; i < nodes->count; i++) {
    tn_version *version = tn_version_of(nodes->at[i]);
    tn_version_vacate(version);
    tn_version_forget(version);
    version->failed = true;
  }
}

static tin_status run(tn_job *job) {
  int first_result_slot = job->slots.count;
  tn_plan *plan = tn_job_plan(job);
  if (!plan || !allocate_results(job) || !tn_capture_record(job, plan, first_result_slot)) return tn_failure(job->op);
  bool may_stop = job->effects.count == 0; /* everything is then as lazy as it was */
  tin_status status = tn_plan_prepare(plan, tn_capture_serial() != 0);
  if (status == TIN_OK) status = tn_plan_admit(plan, job->slots.at);
  if (status == TIN_OK && (status = tn_run_unwatched(plan, job->slots.at, job->scalars.at, may_stop)) != TIN_OK) {
    invalidate(&job->targets);
    invalidate(&job->effects);
  }
  if (status == TIN_OK) {
    commit(job, first_result_slot);
    status = tn_plan_verdict();
  }
  tn_capture_conclude(job, status == TIN_OK);
  return status;
}

static void clear_job(tn_job *job) {
  while (job->slots.count > 0) tn_unref(job->slots.at[--job->slots.count]);
  while (job->dropped.count > 0) tn_unref(job->dropped.at[--job->dropped.count]);
  job->effects.count = job->targets.count = job->results.count = job->written.count = job->scalars.count = 0;
  tn_trace_clear(&job->trace);
}

/* Lazy tensors from before a recording are no part of the function, so those that read what it overwrites are computed
 * by a plan of their own. */
static tin_status run_outside_readers(tn_job *job) {
  bool computed;
  tin_status status = choose_outputs(job, false) ? TIN_OK : tn_failure(job->op);
  if (status == TIN_OK) status = tn_run_readers(job->op, &job->targets, tn_capture_start(), &computed);
  clear_job(job);
  return status;
}

/* Leaves `*done` false if another thread was in the way. */
static tin_status attempt(tn_job *job, bool *done) {
  *done = true;
  if (tn_capture_serial()) TN_TRY(run_outside_readers(job));
  if (!choose_outputs(job, true)) return tn_failure(job->op);
  if (job->trace.obstacle) return tn_trace_explain(job->op, job->trace.obstacle);
  if (job->effects.count + job->results.count == 0) return TIN_OK;
  if (!list_buffers(&job->trace.leaves, &job->slots, true) || !list_buffers(&job->targets, &job->written, false))
    return tn_failure(job->op);

  tn_flight flight = {.used = &job->slots, .written = &job->written};
  TN_TRY(tn_flight_begin(job->op, &flight, done));
  if (!*done) return TIN_OK;
  tin_status status = run(job);
  tn_flight_end(&flight);
  return status;
}

static void free_job(tn_job *job) {
  void *lists[] = {job->effects.at, job->targets.at, job->results.at, job->dropped.at,
                   job->slots.at,   job->written.at, job->scalars.at};
  for (int i = 0; i < TN_COUNT(lists); i++) tn_free(lists[i]);
  tn_trace_free(&job->trace);
}

static tin_status materialize(const char *op, tn_purpose purpose, tn_node *const *nodes, int n_nodes) {
  tn_job job = {.op = op, .purpose = purpose, .wanted = nodes, .n_wanted = n_nodes, .default_device = -1};
  bool done = true;
  for (int i = 0; i < n_nodes; i++) {
    if (tn_is_computed(tn_version_of(nodes[i]))) continue;
    done = false;
    if (!tn_to_pool(tn_ref(nodes[i]))) return tn_failure(op);
  }
  for (int i = 0; !done && i < n_nodes && job.default_device < 0; i++)
    if (!nodes[i]->placement && (job.default_device = tn_device_find(NULL)) < 0) return tn_failure(op);

  tin_status status = TIN_OK;
  while (status == TIN_OK && !done) {
    status = attempt(&job, &done);
    clear_job(&job);
  }
  free_job(&job);
  return status;
}

tin_status tn_materialize(const char *op, tn_node *const *nodes, int n_nodes) {
  return materialize(op, TN_TO_COMPUTE, nodes, n_nodes);
}

tin_status tn_materialize_for_read(const char *op, tn_node *const *nodes, int n_nodes) {
  return materialize(op, TN_TO_READ, nodes, n_nodes);
}

static tin_status realize(tin_tensor *const *tensors, int n_tensors) {
  tn_node *few[8];
  tn_node **nodes = n_tensors <= TN_COUNT(few) ? few : TN_SCRATCH(tn_node *, n_tensors);
  if (!nodes) return tn_failure("realize");
  for (int i = 0; i < n_tensors; i++)
    if (!tn_capture_touch(tensors[i])) return tn_failure("realize");

  /* Numbers and dims are better left as they are than loaded from memory. */
  int n_nodes = 0;
  for (int i = 0; i < n_tensors; i++) {
    tn_node *node = tensors[i]->storage->node;
    if (tn_version_of(node)->constant || (!node->placement && tn_index_of(tensors[i]))) continue;
    if (!(nodes[n_nodes++] = tn_to_pool(tn_ref(node)))) return tn_failure("realize");
  }
  if (tn_is_transforming()) return tn_materialize_for_read("realize", nodes, n_nodes);
  size_t new_bytes = 0;
  for (int i = 0; i < n_nodes; i++)
    if (!tn_version_of(nodes[i])->in_memory) new_bytes += tn_stored_bytes(nodes[i], tn_strong_dtype(nodes[i]->dtype));
  TN_TRY(materialize("realize", TN_TO_REALIZE, nodes, n_nodes));
  tn_trim_realized(nodes, n_nodes);
  return tn_limit_backlog("realize", new_bytes);
}

tin_status tin_realize(tin_tensor *const *tensors, int n_tensors) {
  if (!tn_check_tensors("realize", tensors, n_tensors)) return tn_failure("realize");
  tn_entry entry = tn_enter();
  return tn_leave_status(entry, realize(tensors, n_tensors));
}
