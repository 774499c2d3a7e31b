/* Realizing: choose which pending versions to store, run one plan for them all, and fill them in. Nothing changes until
 * the plan has run, so a failure before that leaves every tensor as it was. */
#include "realize/realize.h"

#include "realize/capture.h"
#include "tensor/journal.h"

/* The largest tensor that is stored merely because it is needed a second time. */
#define MAX_REUSED_BYTES ((size_t)256 << 20)

enum { CACHE_LINE = 64 };

static bool add_to_trace(tn_job *job, tn_node *node) {
  if (!tn_trace_add(&job->trace, node)) return false;
  while (job->roles.bits.count < job->trace.order.nodes.count)
    if (!TN_PUSH(&job->roles.bits, 0)) return false;
  return true;
}

static bool want(tn_job *job, tn_node *node) {
  if (!add_to_trace(job, node)) return false;
  const tn_version *version = tn_version_of(node);
  if (tn_is_pending(version) && !tn_is_constant(version)) *tn_role_at(&job->roles, node) |= TN_ROLE_WANTED;
  return true;
}

/* A call with side effects runs once, so all that it writes is part of the job. */
static bool add_siblings(tn_job *job) {
  for (int i = 0; i < job->trace.pending.count; i++) {
    const tn_version *sibling = tn_version_of(job->trace.pending.at[i])->sibling;
    if (sibling && !add_to_trace(job, sibling->node)) return false;
  }
  return true;
}

static void mark_writes(tn_job *job) {
  for (int i = 0; i < job->trace.pending.count; i++) {
    const tn_node *node = job->trace.pending.at[i];
    const tn_version *previous = tn_version_of(node)->previous;
    if (!previous) continue;
    uint8_t *earlier = tn_role_at(&job->roles, previous->node);
    bool in_place = tn_is_computed(previous) ? !tn_is_read_only(previous) : *earlier & TN_ROLE_IN_PLACE;
    if (in_place) *tn_role_at(&job->roles, node) |= TN_ROLE_IN_PLACE;
    if (!tn_is_lost(previous)) *earlier |= in_place ? TN_ROLE_OVERWRITTEN : TN_ROLE_SUPERSEDED;
  }
}

bool *tn_find_costly(const tn_order *order) {
  bool *costly = TN_SCRATCH(bool, order->nodes.count);
  for (int i = 0; costly && i < order->nodes.count; i++) {
    tn_node *node = order->nodes.at[i], *edge;
    costly[i] = tn_is_costly(node);
    for (int e = 0; (edge = tn_value_edge(NULL, node, e)); e++) costly[i] |= costly[tn_order_find(order, edge)];
  }
  return costly;
}

static bool must_be_stored(const tn_version *version, uint8_t role) {
  if (role & TN_ROLE_WANTED) return true;
  if (role & (TN_ROLE_OVERWRITTEN | TN_ROLE_SUPERSEDED)) return false;
  if (role & TN_ROLE_IN_PLACE) return true;
  if (version->sibling) return version->node->placement && (tn_is_write(version) || version->storage);
  return version->storage &&
         (tn_is_write(version) || (version->is_contiguous && tn_storage_is_retained(version->storage)));
}

bool tn_is_small_enough_to_keep(const tn_node *node) {
  return tn_stored_bytes(node, tn_strong_dtype(node->dtype)) <= MAX_REUSED_BYTES;
}

/* Weights that were drawn at random and never realized, say: the user holds them, and each plan computes them anew. */
static bool is_reused(const tn_node *node) {
  const tn_version *version = tn_version_of(node);
  return version->was_used && version->storage && node->placement && tn_storage_is_retained(version->storage) &&
         tn_is_small_enough_to_keep(node);
}

static bool mark_stored(tn_job *job) {
  const bool *costly = NULL;
  for (int i = 0; i < job->trace.pending.count; i++) {
    tn_node *node = job->trace.pending.at[i];
    int position = tn_order_find(&job->trace.order, node);
    bool stored = must_be_stored(tn_version_of(node), job->roles.bits.at[position]);
    if (!stored && is_reused(node)) {
      if (!costly && !(costly = tn_find_costly(&job->trace.order))) return false;
      stored = costly[position];
    }
    if (stored) job->roles.bits.at[position] |= TN_ROLE_STORED;
  }
  return true;
}

static bool is_effect(uint8_t role) { return role & TN_ROLE_IN_PLACE && !(role & TN_ROLE_OVERWRITTEN); }

static bool list_effects(tn_job *job) {
  job->effects.count = job->targets.count = 0;
  for (int i = 0; i < job->roles.bits.count; i++) {
    if (!is_effect(job->roles.bits.at[i])) continue;
    tn_node *node = job->trace.order.nodes.at[i];
    const tn_version *target = tn_version_of(node);
    while (!tn_is_computed(target)) target = target->previous;
    if (!TN_PUSH(&job->effects, node) || !TN_PUSH(&job->targets, target->node)) return false;
  }
  return true;
}

static bool assign_roles(tn_job *job) {
  if (!add_siblings(job)) return false;
  for (int i = 0; i < job->roles.bits.count; i++) job->roles.bits.at[i] &= TN_ROLE_WANTED;
  mark_writes(job);
  if (!mark_stored(job) || !list_effects(job)) return false;
  tn_keep_for_history(job);
  return true;
}

/* Sets `*grew` if readers joined the job, which may bring writes of their own. */
static bool add_readers(tn_job *job, bool *grew) {
  tn_readers readers = {0};
  bool ok = tn_find_readers(&job->targets, &job->roles, INT64_MAX, true, &readers);
  *grew = readers.run_first.count > 0;
  for (int i = 0; ok && i < readers.run_first.count; i++) ok = want(job, readers.run_first.at[i]);
  for (int i = 0; ok && i < readers.copies.count; i++) *tn_role_at(&job->roles, readers.copies.at[i]) |= TN_ROLE_STORED;
  for (int i = 0; ok && i < readers.discarded.count; i++)
    if ((ok = TN_PUSH(&job->discarded, readers.discarded.at[i]))) tn_ref(readers.discarded.at[i]);
  tn_readers_free(&readers);
  return ok;
}

static bool list_results(tn_job *job) {
  for (int i = 0; i < job->roles.bits.count; i++) {
    uint8_t role = job->roles.bits.at[i];
    if (role & TN_ROLE_STORED && !is_effect(role) && !TN_PUSH(&job->results, job->trace.order.nodes.at[i]))
      return false;
  }
  return true;
}

/* While the job waited, another thread may have computed a version, written to its storage or freed it. */
static bool is_still_wanted(const tn_job *job, const tn_version *version) {
  return !tn_is_computed(version) && (version->storage || job->purpose == TN_TO_READ);
}

static bool choose_outputs(tn_job *job, bool with_readers) {
  bool ok = true;
  for (int i = 0; ok && i < job->n_wanted; i++)
    if (is_still_wanted(job, tn_version_of(job->wanted[i]))) ok = want(job, job->wanted[i]);
  for (bool grew = true; ok && grew;) {
    grew = false;
    ok = assign_roles(job) && (job->effects.count == 0 || !with_readers || add_readers(job, &grew));
  }
  return ok && list_results(job);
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
  tn_version *earlier = effect->previous;
  tn_version_fill(effect, target->buffers, target->stored);
  bool trained = false;
  for (tn_version *next; earlier; earlier = next) {
    next = earlier->previous;
    trained |= earlier->history.differentiated;
    tn_version_overwrite(earlier);
  }
  return trained;
}

static void mark_used(const tn_nodes *nodes) {
  for (int i = 0; i < nodes->count; i++) tn_version_of(nodes->at[i])->was_used = true;
}

/* By loads, since GCC drops a call of a function that only prefetches. */
static void prefetch(const void *object, size_t bytes) {
  const volatile char *start = object;
  for (size_t offset = 0; offset < bytes; offset += CACHE_LINE) (void)start[offset];
  (void)start[bytes - 1];
}

/* A model's kernels push its graph out of the caches. The walks that trim and free it would then wait for one node at a
 * time, where the trace can ask for all at once. */
static void prefetch_graph(const tn_trace *trace) {
  for (int i = 0; i < trace->order.nodes.count; i++) prefetch(trace->order.nodes.at[i], sizeof(tn_node));
  for (int i = 0; i < trace->pending.count; i++) prefetch(tn_version_of(trace->pending.at[i]), sizeof(tn_version));
  for (int i = 0; i < trace->leaves.count; i++) prefetch(tn_version_of(trace->leaves.at[i]), sizeof(tn_version));
}

static void commit(tn_job *job, int first_result_slot) {
  prefetch_graph(&job->trace);
  bool trained = false;
  for (int i = 0; i < job->effects.count; i++)
    trained |= commit_effect(tn_version_of(job->effects.at[i]), tn_version_of(job->targets.at[i]));
  for (int i = 0, slot = first_result_slot; i < job->results.count; i++) {
    tn_version *version = tn_version_of(job->results.at[i]);
    /* Another thread may have been quicker. */
    if (!tn_is_computed(version)) tn_version_fill(version, &job->slots.at[slot], tn_strong_dtype(version->node->dtype));
    slot += version->n_buffers;
  }
  tn_order_yield(&job->trace.order);
  tn_trim_histories(job, trained);
  mark_used(&job->trace.leaves);
  mark_used(&job->trace.pending);
}

static void invalidate(const tn_nodes *nodes) {
  for (int i = 0; i < nodes->count; i++) tn_version_invalidate(tn_version_of(nodes->at[i]));
}

/* Weights that are being trained are no constants, however often they are read between two steps. */
static void note_training(const tn_job *job, tn_plan *plan) {
  for (int i = 0; i < job->trace.pending.count; i++)
    if (tn_version_of(job->trace.pending.at[i])->history.uses_gradient) tn_plan_forgo_setup(plan);
  for (int i = 0; i < job->trace.leaves.count; i++) {
    const tn_version *version = tn_version_of(job->trace.leaves.at[i]);
    for (int part = 0; version->history.differentiated && part < version->n_buffers; part++)
      tn_buffer_varies(version->buffers[part]);
  }
}

static tn_plan *runnable_plan(tn_job *job) {
  tn_plan *plan = tn_job_plan(job);
  if (!plan || !tn_plan_lacks_call(plan)) return plan;
  job->scalars.count = 0;
  tn_thread_option earlier = tn_swap_option(TN_OPTION_INTERPRET, (tn_thread_option){.is_set = true, .value = 1});
  plan = tn_job_plan(job);
  tn_swap_option(TN_OPTION_INTERPRET, earlier);
  return plan;
}

static tin_status run(tn_job *job) {
  int first_result_slot = job->slots.count;
  tn_plan *plan = runnable_plan(job);
  if (!plan || !allocate_results(job) || !tn_record_job(job, plan)) return tn_failure(job->op);
  bool may_stop = job->effects.count == 0; /* everything is then as lazy as it was */
  note_training(job, plan);
  tn_binding bound = {plan,
                      job->slots.at,
                      job->scalars.at,
                      .compiles_all = tn_current_observer != NULL,
                      .n_new_slots = job->slots.count - first_result_slot,
                      .may_start_early = true};
  tin_status status = tn_plan_bind(&bound);
  if (status == TIN_OK) status = tn_plan_admit(plan, job->slots.at);
  if (status == TIN_OK) status = tn_run_unobserved(&bound, may_stop);
  if (status != TIN_OK && bound.has_written) {
    invalidate(&job->targets);
    invalidate(&job->effects);
  }
  tn_plan_unbind(&bound);
  if (status == TIN_OK) {
    commit(job, first_result_slot);
    status = tn_plan_verdict();
  }
  tn_record_job_end(job, status == TIN_OK);
  return status;
}

static void clear_job(tn_job *job) {
  while (job->slots.count > 0) tn_unref(job->slots.at[--job->slots.count]);
  while (job->discarded.count > 0) tn_unref(job->discarded.at[--job->discarded.count]);
  job->effects.count = job->targets.count = job->results.count = job->written.count = job->scalars.count = 0;
  job->roles.bits.count = 0;
  tn_trace_clear(&job->trace);
}

/* Lazy tensors from before a recording are no part of the function, so those that read what it overwrites are computed
 * by a plan of their own. Then the job starts again, with its own readers. */
static tin_status run_outside_readers(tn_job *job) {
  bool computed;
  TN_TRY(tn_run_readers(job->op, &job->targets, tn_current_observer->start, &computed));
  clear_job(job);
  return choose_outputs(job, true) ? TIN_OK : tn_failure(job->op);
}

static tin_status verify_versions(const tn_nodes *nodes) {
  for (int i = 0; i < nodes->count; i++)
    if (nodes->at[i]->op == TIN_OP_BUFFER) TN_TRY(tn_verify_version(tn_version_of(nodes->at[i])));
  return TIN_OK;
}

/* Leaves `*done` false if another thread was in the way. */
static tin_status attempt(tn_job *job, bool *done) {
  *done = true;
  if (!choose_outputs(job, !tn_current_observer)) return tn_failure(job->op);
  if (tn_current_observer && job->effects.count > 0) TN_TRY(run_outside_readers(job));
  if (tn_option(TN_OPTION_VERIFY)) TN_TRY(verify_versions(&job->trace.order.nodes));
  if (job->trace.obstacle) return tn_explain_obstacle(job->op, job->trace.obstacle);
  if (job->effects.count + job->results.count == 0) return TIN_OK;
  if (!list_buffers(&job->trace.leaves, &job->slots, true) || !list_buffers(&job->targets, &job->written, false))
    return tn_failure(job->op);

  tn_buffer_lock lock = {.used = &job->slots, .written = &job->written};
  TN_TRY(tn_try_lock_buffers(job->op, &lock, done));
  if (!*done) return TIN_OK;
  tin_status status = run(job);
  tn_unlock_buffers(&lock);
  return status;
}

static void free_job(tn_job *job) {
  void *lists[] = {job->effects.at, job->targets.at, job->results.at, job->discarded.at,
                   job->slots.at,   job->written.at, job->scalars.at, job->roles.bits.at};
  for (int i = 0; i < TN_COUNT(lists); i++) tn_free(lists[i]);
  tn_trace_free(&job->trace);
}

static tin_status materialize(const char *op, tn_purpose purpose, tn_node *const *nodes, int n_nodes) {
  tn_job job = {.op = op, .purpose = purpose, .wanted = nodes, .n_wanted = n_nodes, .default_device = -1};
  job.roles.order = &job.trace.order;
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
  if (!tn_journal_note_read(tn_current_journal, op, nodes, n_nodes)) return tn_failure(op);
  return materialize(op, TN_TO_READ, nodes, n_nodes);
}

static tin_status realize(tin_tensor *const *tensors, int n_tensors) {
  tn_node *few[8];
  tn_node **nodes = n_tensors <= TN_COUNT(few) ? few : TN_SCRATCH(tn_node *, n_tensors);
  if (!nodes) return tn_failure("realize");
  for (int i = 0; i < n_tensors; i++)
    if (!tn_report_use(tensors[i])) return tn_failure("realize");

  if (tn_current_journal) return TIN_OK; /* the body of a loop or branch is computed when that is */

  /* Numbers and dims are better left as they are than loaded from memory. */
  int n_nodes = 0;
  for (int i = 0; i < n_tensors; i++) {
    tn_node *node = tensors[i]->storage->node;
    if (tn_is_constant(tn_version_of(node)) || (!node->placement && tn_index_of(tensors[i]))) continue;
    if (!(nodes[n_nodes++] = tn_to_pool(tn_ref(node)))) return tn_failure("realize");
  }
  if (tn_is_transforming()) return tn_materialize_for_read("realize", nodes, n_nodes);
  size_t new_bytes = 0;
  for (int i = 0; i < n_nodes; i++)
    if (tn_version_of(nodes[i])->state == TN_STATE_LAZY)
      new_bytes += tn_stored_bytes(nodes[i], tn_strong_dtype(nodes[i]->dtype));
  TN_TRY(materialize("realize", TN_TO_REALIZE, nodes, n_nodes));
  tn_trim_realized(nodes, n_nodes);
  return tn_limit_backlog("realize", new_bytes);
}

tin_status tin_realize(tin_tensor *const *tensors, int n_tensors) {
  if (!tn_check_tensors("realize", tensors, n_tensors)) return tn_failure("realize");
  tn_entry entry = tn_enter();
  return tn_leave_status(entry, realize(tensors, n_tensors));
}
