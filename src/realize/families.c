/* When a family gets a general plan, and when a member leaves it. All of it goes by counts.
 *
 * A job belongs to two families. The first goes by its trace, so a member finds its plan without building a node: that
 * plan is the general form of the trace itself, lowered with symbolic sizes, and so computes any trace that has the
 * structure and fits the pattern. The second goes by the lowered graph, and takes what the first cannot, such as loops
 * and a user's functions. */
#include "realize/families.h"

#include "realize/realize.h"
#include "runtime/plan.h"
#include "tensor/observer.h"
#include "transform/generalize.h"

#include <string.h>

enum {
  N_FAMILIES = 512,
  N_MEMBERS = 1024,
  N_PROBES = 4,
  FEWEST_SAMPLES = 3,
  MOST_SAMPLES = 8,
  MOST_GENERAL_PLANS = 8,
  MOST_FAILURES = 3,
  RARE = 32, /* a member with less than one in so many of its family's runs stays general */
};

/* The elements that a CPU computes in the time that one kernel takes to compile, and how many more a GPU does. */
static const double WORK_OF_A_COMPILE = 5e9, GPU_FACTOR = 300;

/* The start of what a table holds. */
typedef struct table_entry {
  tn_object object;
  tn_digest key;
  int64_t last_used;
} table_entry;

typedef struct general_plan {
  tn_pattern pattern;
  tn_digest key;      /* in the cache of plans, */
  tn_plan *passes[2]; /* or else those of an executable */
  size_t saved_bytes;
} general_plan;

typedef struct family {
  table_entry entry;
  int64_t *samples[MOST_SAMPLES]; /* of its numbers */
  int n_samples, n_generals, n_failures, n_specialized;
  int64_t serial;                            /* of its latest plan for one size */
  general_plan generals[MOST_GENERAL_PLANS]; /* a later one serves more, or larger sizes */
  int n_programs;                            /* of its latest plan */
  bool is_on_host;
  double cost; /* of interpreting its members' own plans once each; infinite if they were compiled */
  int64_t runs;
} family;

struct tn_member {
  table_entry entry;
  family *family;
  tn_digest plan;
  int64_t runs, family_runs_before;
  double work; /* of one run */
  bool is_due;
  int n_scalars;
  tin_scalar scalars[];
};

static table_entry *families[N_FAMILIES], *members[N_MEMBERS];

/* The place of the entry with `key`, or else the one to replace. */
static table_entry **find_place(table_entry **table, int size, tn_digest key) {
  table_entry **oldest = NULL;
  for (uint64_t probe = 0; probe < N_PROBES; probe++) {
    table_entry **place = &table[(key.word[0] + probe) % (uint64_t)size];
    if (!*place || tn_digest_equal((*place)->key, key)) return place;
    if (!oldest || (*place)->last_used < (*oldest)->last_used) oldest = place;
  }
  return oldest;
}

static void *find_entry(table_entry **table, int size, tn_digest key) {
  static int64_t clock;
  table_entry *entry = *find_place(table, size, key);
  if (!entry || !tn_digest_equal(entry->key, key)) return NULL;
  entry->last_used = ++clock;
  return tn_to_pool(tn_ref(entry));
}

static void *add_entry(table_entry **table, int size, tn_digest key, const tn_class *cls, size_t bytes) {
  table_entry **place = find_place(table, size, key), *entry = tn_object_new(cls, bytes);
  if (!entry) return NULL;
  entry->key = key;
  tn_unref(*place);
  *place = entry;
  return find_entry(table, size, key);
}

void tn_families_forget(void) {
  for (int i = 0; i < N_MEMBERS; i++) tn_unref(members[i]);
  for (int i = 0; i < N_FAMILIES; i++) tn_unref(families[i]);
  memset(members, 0, sizeof members);
  memset(families, 0, sizeof families);
}

static void free_general(general_plan *general) {
  tn_pattern_free(&general->pattern);
  for (int i = 0; i < 2; i++) tn_unref(general->passes[i]);
}

static void destroy_family(tn_object *object) {
  family *f = (family *)object;
  for (int i = 0; i < f->n_samples; i++) tn_free(f->samples[i]);
  for (int i = 0; i < f->n_generals; i++) free_general(&f->generals[i]);
  tn_free(f);
}

static void destroy_member(tn_object *object) {
  tn_unref(((tn_member *)object)->family);
  tn_free(object);
}

static const tn_class family_class = {"family of graphs", destroy_family}, member_class = {"member", destroy_member};

static bool is_enabled(void) { return tn_option(TN_OPTION_DYNAMIC) && !tn_option(TN_OPTION_BEAM); }

/* Members. */

static bool outweighs_compiling(const family *f, double work) {
  return work >= f->n_programs * WORK_OF_A_COMPILE * (f->is_on_host ? 1 : GPU_FACTOR);
}

/* The count grows with each member that has left, so that layers which repeat each new size a few times stop doing so.
 */
bool tn_member_runs_again(tn_member *member) {
  family *f = member->family;
  if (member->is_due) return false;
  member->runs++;
  f->runs++;
  bool is_frequent = member->runs * RARE >= f->runs - member->family_runs_before;
  bool has_waited = member->runs > FEWEST_SAMPLES + f->n_programs + 2 * f->n_specialized;
  member->is_due = is_frequent && (has_waited || outweighs_compiling(f, member->work * (double)member->runs));
  f->n_specialized += member->is_due;
  return !member->is_due;
}

static tn_plan *serve(tn_member *member, tn_scalars *scalars, tn_member **served) {
  tn_plan *plan = tn_plan_find(member->plan);
  if (!plan || !tn_member_runs_again(member)) return NULL;
  int given = scalars->count;
  for (int i = 0; i < member->n_scalars; i++)
    if (!TN_PUSH(scalars, member->scalars[i])) return scalars->count = given, NULL;
  *served = member;
  return plan;
}

tn_plan *tn_family_find(tn_digest key, tn_scalars *scalars, tn_member **member) {
  tn_member *known = is_enabled() ? find_entry(members, N_MEMBERS, key) : NULL;
  return known ? serve(known, scalars, member) : NULL;
}

/* `scalars` has those of the general plan last. */
static tn_member *join(family *f, const general_plan *general, tn_digest key, double work, const tin_scalar *scalars) {
  const tn_pattern *pattern = &general->pattern;
  size_t bytes = (size_t)pattern->n_scalars * sizeof *scalars;
  tn_member *member = add_entry(members, N_MEMBERS, key, &member_class, sizeof *member + bytes);
  if (!member) return NULL;
  member->family = tn_ref(f);
  member->plan = general->key;
  member->family_runs_before = f->runs;
  member->work = work;
  member->n_scalars = pattern->n_scalars;
  memcpy(member->scalars, scalars + pattern->first_scalar, bytes);
  return member;
}

/* Families. */

/* The first samples stay, since all later plans should serve them too. */
static bool add_sample(family *f, const tn_numbers *numbers) {
  size_t bytes = (size_t)numbers->count * sizeof(int64_t);
  int place = 0;
  while (place < f->n_samples && bytes && memcmp(f->samples[place], numbers->at, bytes) != 0) place++;
  if (place == MOST_SAMPLES) place--;
  if (place == f->n_samples && !(f->samples[place] = TN_NEW(int64_t, numbers->count))) return false;
  f->n_samples += place == f->n_samples;
  int64_t *sample = f->samples[place];
  f->samples[place] = f->samples[f->n_samples - 1];
  f->samples[f->n_samples - 1] = bytes ? memcpy(sample, numbers->at, bytes) : sample;
  return true;
}

/* With `compiles`, no kernel will be interpreted. */
static void note_plan(family *f, const tn_plan *plan, bool compiles) {
  if (!f || !plan) return;
  f->n_programs = plan->programs.count;
  f->serial = plan->serial;
  f->is_on_host = true;
  for (int i = 0; i < plan->programs.count; i++) {
    const tn_program *program = plan->programs.at[i];
    f->is_on_host &= program->device->target.host_memory;
    if (program->may_compile)
      f->cost += compiles || !program->may_interpret ? TN_WORTH_A_COMPILE : (double)program->cost * plan->uses.at[i];
  }
}

/* One graph that is looking for a general plan. */
typedef struct request {
  const tn_graph *graph;   /* lowered, */
  const tn_job *job;       /* or else this job's trace */
  const tn_device *device; /* of an executable */
  int n_scalars;           /* that it has already */
  tn_outline outline;
  family *family;
  tin_scalar *scalars; /* those and the general plan's, in the pool */
} request;

static bool schedule_general(const request *r, const tn_graph *graph, general_plan *general) {
  if (graph->has_passes) return tn_plan_make_passes(graph, r->device, general->passes, &general->saved_bytes);
  tn_plan *plan = tn_plan_make(general->key, graph);
  if (plan) plan->serial = r->family->serial; /* the weights that it reads are being read again, and so are constants */
  return plan && (r->family->is_on_host || tn_plan_compile(plan, false) == TIN_OK);
}

static bool make_general(const request *r, general_plan *general) {
  tn_generalizer g = {r->family->samples, r->family->n_samples, r->outline.numbers.count, &general->pattern};
  tn_graph graph = r->graph ? *r->graph : (tn_graph){0};
  tn_arena arena = {0};
  bool ok = tn_generalizer_start(&g) &&
            (r->graph ? tn_generalize(&g, &graph) : tn_lower_job(r->job, &g, &graph, &arena)) &&
            schedule_general(r, &graph, general);
  tn_generalizer_free(&g);
  tn_arena_free(&arena);
  return ok;
}

/* Nothing is lost where a graph cannot be made general, or a back end cannot take it so, and so that is no error. */
static const general_plan *add_general(const request *r) {
  static uint64_t n_made;
  family *f = r->family;
  general_plan made = {{.first_scalar = r->n_scalars}, f->entry.key};
  tn_digest_int(&made.key, ++n_made);
  bool was_muted = tn_mute_errors(true), is_made = make_general(r, &made);
  tn_mute_errors(was_muted);
  if (!is_made) {
    free_general(&made);
    return NULL;
  }
  if (f->n_generals == MOST_GENERAL_PLANS) {
    free_general(f->generals);
    memmove(f->generals, f->generals + 1, (size_t)--f->n_generals * sizeof made);
  }
  f->generals[f->n_generals] = made;
  return &f->generals[f->n_generals++];
}

static bool fits(request *r, const general_plan *general) {
  r->scalars = TN_SCRATCH(tin_scalar, r->n_scalars + general->pattern.n_scalars);
  return r->scalars && tn_pattern_matches(&general->pattern, &r->outline.numbers, r->scalars) &&
         (general->passes[0] || tn_plan_find(general->key));
}

static const general_plan *choose_general(request *r) {
  family *f = r->family;
  if (f->n_samples > 0 && outweighs_compiling(f, r->outline.work)) return NULL;
  for (int i = 0; i < f->n_generals; i++)
    if (fits(r, &f->generals[i])) return &f->generals[i];
  if (!add_sample(f, &r->outline.numbers)) return NULL;
  if (f->n_samples < FEWEST_SAMPLES || f->cost < TN_WORTH_A_COMPILE || f->n_failures >= MOST_FAILURES) return NULL;
  const general_plan *general = add_general(r);
  if (general && fits(r, general)) return general;
  f->n_failures++;
  return NULL;
}

static bool make_outline(request *r) {
  const tn_job *job = r->job;
  if (!job) return tn_outline_graph(r->graph, &r->outline);
  tn_digest_int(&r->outline.structure,
                (uint64_t)job->default_device << 16 | tn_default_float() << 8 | tn_default_int());
  return tn_outline_trace(&job->trace, job->varies, &job->results, &job->effects, &r->outline);
}

/* Sets the request's family, if it has one. */
static const general_plan *find_general(request *r) {
  if (is_enabled() && make_outline(r) && r->outline.is_plain) {
    tn_digest key = r->outline.structure;
    tn_digest_int(&key, (uint64_t)r->n_scalars);
    tn_digest_options(&key);
    r->family = find_entry(families, N_FAMILIES, key);
    if (!r->family) r->family = add_entry(families, N_FAMILIES, key, &family_class, sizeof(family));
  }
  const general_plan *general = r->family ? choose_general(r) : NULL;
  tn_free(r->outline.numbers.at);
  return general;
}

static tn_plan *general_plan_for(request *r, tn_digest key, tn_job *job) {
  const tn_member *known = find_entry(members, N_MEMBERS, key);
  const general_plan *general = known && known->is_due ? NULL : find_general(r);
  tn_member *member = general ? join(r->family, general, key, r->outline.work, r->scalars) : NULL;
  return member ? serve(member, &job->scalars, &job->member) : NULL;
}

static tn_plan *plan_after_lowering(tn_digest key, tn_job *job) {
  tn_graph graph;
  tn_arena arena = {0};
  request r = {&graph, .n_scalars = job->scalars.count};
  tn_plan *plan = NULL;
  if (tn_lower_job(job, NULL, &graph, &arena) && !(plan = general_plan_for(&r, key, job)))
    note_plan(r.family, plan = tn_plan_make(key, &graph), tn_current_observer);
  tn_arena_free(&arena);
  return plan;
}

tn_plan *tn_family_plan(tn_digest key, tn_job *job) {
  request r = {.job = job, .n_scalars = job->scalars.count};
  tn_plan *plan = general_plan_for(&r, key, job);
  if (!plan) note_plan(r.family, plan = plan_after_lowering(key, job), tn_current_observer);
  return plan;
}

bool tn_family_passes(const tn_graph *graph, const tn_device *device, tn_plan *passes[2], size_t *saved_bytes,
                      tn_scalars *scalars) {
  request r = {graph, .device = device, scalars->count};
  const general_plan *general = find_general(&r);
  if (!general) {
    bool is_made = tn_plan_make_passes(graph, device, passes, saved_bytes);
    if (is_made) note_plan(r.family, passes[0], true);
    return is_made;
  }
  for (int i = 0; i < 2; i++) passes[i] = tn_ref(general->passes[i]);
  *saved_bytes = general->saved_bytes;
  for (int i = 0; i < general->pattern.n_scalars; i++)
    if (!TN_PUSH(scalars, r.scalars[r.n_scalars + i])) return false;
  return true;
}
