/* From a job to its plan. A graph seen before finds the plan by its key, and a new one asks its family.
 *
 * Constants are part of the code until the same graph comes with other values. Those that differ are SCALARs from then
 * on, so a number that changes at every step compiles twice, not forever. */
#include "ir/evaluate.h"
#include "realize/realize.h"
#include "tensor/build.h"

enum { N_REMEMBERED_GRAPHS = 1024, N_PROBES = 4 };

typedef struct constant_record {
  int64_t first_value;
  bool varies;
} constant_record;

typedef struct graph_record {
  tn_digest structure;
  int64_t last_used;
  constant_record *constants;
} graph_record;

static graph_record remembered[N_REMEMBERED_GRAPHS];

/* The record for a structure, or else the one to replace. */
static graph_record *find_record(tn_digest structure) {
  graph_record *oldest = NULL;
  for (uint64_t probe = 0; probe < N_PROBES; probe++) {
    graph_record *record = &remembered[(structure.word[0] + probe) % N_REMEMBERED_GRAPHS];
    if (record->constants && tn_digest_equal(record->structure, structure)) return record;
    if (!oldest || record->last_used < oldest->last_used) oldest = record;
  }
  return oldest;
}

/* Notes the constants of a trace, and returns what is known of each, valid while the lock is held. */
static const constant_record *observe_constants(const tn_trace *trace) {
  static int64_t clock;
  graph_record *record = find_record(trace->structure);
  bool is_new = !record->constants || !tn_digest_equal(record->structure, trace->structure);
  if (is_new) {
    constant_record *constants = TN_NEW(constant_record, trace->constants.count);
    if (!constants) return NULL;
    tn_free(record->constants);
    *record = (graph_record){.structure = trace->structure, .constants = constants};
  }
  record->last_used = ++clock;
  for (int i = 0; i < trace->constants.count; i++) {
    const tn_node *number = trace->constants.at[i];
    constant_record *constant = &record->constants[i];
    int64_t value = tn_number_value(number).i;
    if (is_new) constant->first_value = value;
    /* A SCALAR has one width, but a weak number may be needed in two. */
    if (value != constant->first_value && !(trace->widens && tn_is_weak(number->dtype))) constant->varies = true;
  }
  return record->constants;
}

static void digest_positions(tn_trace *trace, const tn_nodes *nodes) {
  tn_digest_int(&trace->structure, (uint64_t)nodes->count);
  for (int i = 0; i < nodes->count; i++)
    tn_digest_int(&trace->structure, (uint64_t)tn_order_find(&trace->order, nodes->at[i]));
}

/* The key when some constants vary, whose values join the job's scalars. */
static bool key_without_varying(tn_job *job, const constant_record *constants, tn_digest *key) {
  if (!(job->varies = TN_SCRATCH(bool, job->trace.constants.count))) return false;
  *key = job->trace.structure;
  int n_varying = 0;
  for (int i = 0; i < job->trace.constants.count; i++) {
    const tn_node *number = job->trace.constants.at[i];
    tin_scalar value = tn_number_value(number);
    tn_digest_int(key, constants[i].varies ? 0 : (uint64_t)value.i);
    if (!(job->varies[i] = constants[i].varies)) continue;
    n_varying++;
    if (!TN_PUSH(&job->scalars, tn_evaluate_cast(tn_strong_dtype(number->dtype), number->dtype, value))) return false;
  }
  for (int i = 0; n_varying > 0 && i < job->trace.constants.count; i++) tn_digest_int(key, constants[i].varies);
  return true;
}

static tn_plan *find_plan(tn_job *job, tn_digest key) {
  tn_plan *plan = tn_plan_find(key);
  return plan ? plan : tn_family_find(key, &job->scalars, &job->member);
}

tn_plan *tn_job_plan(tn_job *job) {
  job->member = NULL;
  job->varies = NULL;
  tn_trace *trace = &job->trace;
  digest_positions(trace, &job->results);
  digest_positions(trace, &job->effects);
  tn_digest_int(&trace->structure, (uint64_t)job->default_device << 16 | tn_default_float() << 8 | tn_default_int());
  for (int i = 0; i < trace->variables.count; i++)
    if (!TN_PUSH(&job->scalars, (tin_scalar){.i = tn_bound_value(trace->variables.at[i])})) return NULL;

  tn_digest key = tn_trace_key(trace);
  tn_plan *plan = find_plan(job, key);
  if (plan) return plan;
  if (trace->constants.count == 0) return tn_family_plan(key, job);

  const constant_record *constants = observe_constants(trace);
  if (!constants || !key_without_varying(job, constants, &key)) return NULL;
  plan = find_plan(job, key);
  return plan ? plan : tn_family_plan(key, job);
}
