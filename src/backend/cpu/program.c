/* Generates each job's source, looks for it in the disk cache, and compiles the rest.
 *
 * What is built is a list of units: the kernels, and the shared helpers that they call and that are neither prebuilt
 * nor loaded. Starting a compiler costs as much as several units, so a file has many. The first units of a long list go
 * to compilers while the rest are generated, and can run while those compile. The rest are dealt into one file for each
 * core.
 *
 * The cache holds each file's library once, and for each unit the libraries that have it, one for each compiler. Where
 * there is no compiler, any of them serves. A unit calls a shared helper through a pointer, which is set once that
 * helper can run. */
#include "backend/cpu/program.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "backend/cpu/compiler.h"
#include "backend/cpu/host.h"
#include "backend/cpu/pool.h"
#include "backend/cpu/prebuilt/table.h"
#include "runtime/call.h"

enum {
  TEXT_PER_COMPILER = 3000, /* the bytes of units that make another compiler worth starting */
  USUAL_WEIGHT = 4000,      /* of a kernel */
  STARTING_WEIGHT = 12000,  /* the bytes that compile in the time that a compiler takes to start and link */
  HELPER_WEIGHT = 8,        /* how much longer a helper's text takes to compile than a kernel's, as it is unrolled */
  MAX_KNOWN_HELPERS = 1024,
  MAX_EDITIONS = 4,
};

typedef enum unit_kind { KERNEL, USERS_SOURCE, SHARED_HELPER } unit_kind;

typedef struct build_unit {
  unit_kind kind;
  tn_cpu_program *program;
  char name[128];
  tn_digest key;
  int job;  /* or -1 for a helper */
  int file; /* that it is compiled in, or -1 */
  bool is_linked;
} build_unit;

/* What one core compiles: perhaps an early file, and then its part of the rest. */
typedef struct core_share {
  size_t weight;
  tn_unit body; /* of the file that is being filled */
  int file;     /* its number */
} core_share;

typedef struct cached_library {
  tn_digest key;
  tn_path path;
} cached_library;

/* What one compiler made of a unit. A unit's entry in the cache is a list of these, the latest first. */
typedef struct edition {
  tn_digest compiler, library;
} edition;

typedef struct build_state {
  const tn_instruction_set *set;
  bool has_compiler;
  tn_compiler compiler;
  tn_digest context; /* all that code depends on besides its own text and the compiler */
  TN_LIST(build_unit) units;
  TN_LIST(cached_library) libraries; /* those found intact */
  void **linked;                     /* for each job its program, once that can run */

  int n_cores, n_early_files;
  core_share *cores;
  tn_path folder;
  tn_compile_queue queue;
  TN_LIST(tn_digest) file_keys;
} build_state;

/* The shared helpers that this process has loaded, which stay loaded. An entry is ready once it has its function. */
static struct {
  tn_digest key;
  tn_phase_function *_Atomic function;
} known_helpers[MAX_KNOWN_HELPERS];
static atomic_int n_known_helpers;

void tn_cpu_program_free(tn_cpu_program *program) {
  if (!program) return;
  if (program->library) dlclose(program->library);
  tn_unit_free(&program->code.unit);
  tn_free(program);
}

/* Writing units. */

static build_unit *add_unit(build_state *build, unit_kind kind, int job) {
  tn_cpu_program *program = TN_NEW(tn_cpu_program, 1);
  if (program && TN_PUSH(&build->units, (build_unit){kind, program, .job = job, .file = -1}))
    return &build->units.at[build->units.count - 1];
  tn_free(program);
  return NULL;
}

/* A user's function takes a pointer for each tensor and then a 64-bit integer for each scalar. */
static tin_status wrap_source(const tin_call_site *call, const char *name, tn_cpu_code *code) {
  *code = (tn_cpu_code){.n_phases = 1, .n_tasks = {1}};
  tn_text *text = &code->unit.text;
  tn_text_add(text, "%s\n\nvoid %s_0(void *const *tin_buffers, const long long *tin_scalars) {\n  %s(", call->source,
              name, call->name);
  for (int i = 0; i < call->n_operands; i++) {
    int64_t offset = call->operands[i].offset * tin_dtype_size(call->operands[i].dtype);
    tn_text_add(text, "%s(void *)((char *)tin_buffers[%d] + %" PRId64 ")", i ? ", " : "", i, offset);
  }
  for (int i = 0; i < call->n_scalars; i++) tn_text_add(text, ", tin_scalars[%d]", i);
  tn_text_add(text, ");\n}\n");
  return text->failed ? TIN_ERR_MEMORY : TIN_OK;
}

static tin_status add_job(build_state *build, const tin_job *job, int number, const tn_cpu *cpu) {
  const tin_kernel *kernel = job->kernel;
  const tin_call_site *call = job->call;
  build_unit *unit = add_unit(build, !kernel && call->source ? USERS_SOURCE : KERNEL, number);
  if (!unit) return TIN_ERR_MEMORY;
  tn_cpu_program *program = unit->program;
  program->threads = cpu->threads;
  program->n_buffers = kernel ? kernel->n_buffers : call->n_operands;
  tn_digest digest = {0};
  if (kernel) digest.word[0] = kernel->digest[0];
  if (!kernel) tn_digest_call_site(&digest, call);
  tn_digest_int(&digest, (uint64_t)cpu->cache_bytes + (uint64_t)cpu->rank); /* variants may share a file */
  const char *title = kernel ? kernel->name : call->source ? "tin_custom" : call->name;
  snprintf(unit->name, sizeof unit->name, "%.60s_%016" PRIx64, title, digest.word[0]);
  return unit->kind == USERS_SOURCE ? wrap_source(call, unit->name, &program->code)
                                    : tn_cpu_generate(cpu, job, unit->name, &program->code);
}

static tn_digest key_of(const build_state *build, const char *text) {
  tn_digest key = build->context;
  tn_digest_bytes(&key, text, strlen(text));
  return key;
}

static tn_digest key_with_compiler(const build_state *build, const char *text) {
  tn_digest key = key_of(build, text);
  tn_digest_bytes(&key, &build->compiler.identity, sizeof key);
  return key;
}

static tn_phase_function *find_known_helper(const build_state *build, const char *name) {
  tn_digest key = key_with_compiler(build, name);
  for (int i = 0; i < TN_MIN(n_known_helpers, MAX_KNOWN_HELPERS); i++)
    if (known_helpers[i].function && tn_digest_equal(known_helpers[i].key, key)) return known_helpers[i].function;
  return tn_find_prebuilt(build->set->vector_bytes, name);
}

static build_unit *find_unit(const build_state *build, const char *name) {
  for (int i = 0; i < build->units.count; i++)
    if (strcmp(build->units.at[i].name, name) == 0) return &build->units.at[i];
  return NULL;
}

static tin_status add_helper(build_state *build, const tn_helper *helper) {
  if (!helper->is_shared || find_known_helper(build, helper->name) || find_unit(build, helper->name)) return TIN_OK;
  build_unit *unit = add_unit(build, SHARED_HELPER, -1);
  if (!unit) return TIN_ERR_MEMORY;
  snprintf(unit->name, sizeof unit->name, "%s", helper->name);
  unit->program->code.n_phases = 1;
  return tn_write_shared_helper(&unit->program->code.unit, helper);
}

/* Loading. */

static bool load(build_unit *unit, const char *path) {
  tn_cpu_program *program = unit->program;
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  for (int i = 0; library && i < program->code.n_phases; i++) {
    char symbol[sizeof unit->name + 16];
    snprintf(symbol, sizeof symbol, "%s_%d", unit->name, i);
    program->phases[i] = (tn_phase_function *)dlsym(library, symbol);
    if (program->phases[i]) continue;
    dlclose(library);
    return false;
  }
  program->library = library;
  return library != NULL;
}

/* Many units share a library, and checking it reads all of it, so a build checks each once. */
static tin_status load_library(build_state *build, build_unit *unit, tn_digest key) {
  int i = 0;
  while (i < build->libraries.count && !tn_digest_equal(build->libraries.at[i].key, key)) i++;
  if (i == build->libraries.count) {
    cached_library library = {.key = key};
    if (!tn_cache_find_file(key, &library.path)) return TIN_OK;
    if (!TN_PUSH(&build->libraries, library)) return TIN_ERR_MEMORY;
  }
  load(unit, build->libraries.at[i].path.text);
  return TIN_OK;
}

/* A miss is no failure: it leaves the unit to be compiled. */
static tin_status load_from_cache(build_state *build, build_unit *unit) {
  size_t length = 0;
  edition *editions = tn_cache_read(unit->key, &length);
  tin_status status = TIN_OK;
  for (size_t i = 0; editions && i < length / sizeof *editions && status == TIN_OK && !unit->program->library; i++)
    if (!build->has_compiler || tn_digest_equal(editions[i].compiler, build->compiler.identity))
      status = load_library(build, unit, editions[i].library);
  tn_free(editions);
  return status;
}

static void add_edition(const build_unit *unit, edition latest) {
  size_t length = 0, count = 1;
  edition *earlier = tn_cache_read(unit->key, &length), all[MAX_EDITIONS] = {latest};
  for (size_t i = 0; earlier && i < length / sizeof *earlier && count < MAX_EDITIONS; i++)
    if (!tn_digest_equal(earlier[i].compiler, latest.compiler)) all[count++] = earlier[i];
  tn_free(earlier);
  tn_cache_write(unit->key, all, count * sizeof *all);
}

/* Loads from the cache's copy where there is one, because profilers look for symbols in the file later. */
static tin_status load_file(build_state *build, int file) {
  tn_path made = tn_compiler_output(&build->folder, file), cached;
  tn_digest key = build->file_keys.at[file];
  bool is_stored = false, is_cached = false;
  for (int i = 0; i < build->units.count; i++) {
    build_unit *unit = &build->units.at[i];
    if (unit->file != file) continue;
    if (!is_stored && unit->kind != USERS_SOURCE) {
      tn_cache_write_file(key, made.text);
      is_cached = tn_cache_find_file(key, &cached);
      is_stored = true;
    }
    if (!(is_cached && load(unit, cached.text)) && !load(unit, made.text)) {
      const char *reason = dlerror();
      return tin_fail(TIN_ERR_COMPILE, "cannot load a compiled kernel: %s", reason ? reason : "it lacks its function");
    }
    if (is_cached) add_edition(unit, (edition){build->compiler.identity, key});
  }
  return TIN_OK;
}

static void keep_helper(const build_state *build, const build_unit *unit) {
  unit->program->library = NULL; /* so it is never closed */
  int place = n_known_helpers < MAX_KNOWN_HELPERS ? n_known_helpers++ : MAX_KNOWN_HELPERS;
  if (place >= MAX_KNOWN_HELPERS) return;
  known_helpers[place].key = key_with_compiler(build, unit->name);
  known_helpers[place].function = unit->program->phases[0];
}

/* Callees come first, and stay loaded even if the build fails: another program may have the same library, and run what
 * is linked. Returns whether the unit can run. */
static bool link_unit(build_state *build, build_unit *unit) {
  if (unit->is_linked || !unit->program->library) return unit->is_linked;
  const tn_unit *code = &unit->program->code.unit;
  for (int i = 0; i < code->helpers.count; i++) {
    if (!code->helpers.at[i].is_shared) continue;
    const char *name = code->helpers.at[i].name;
    build_unit *helper = find_unit(build, name);
    if (helper && !link_unit(build, helper)) return false;
    tn_phase_function *_Atomic *pointer = dlsym(unit->program->library, name);
    if (pointer && !*pointer) *pointer = helper ? helper->program->phases[0] : find_known_helper(build, name);
  }
  if (unit->kind == SHARED_HELPER)
    keep_helper(build, unit);
  else
    build->linked[unit->job] = unit->program;
  return unit->is_linked = true;
}

/* Compiling. */

static size_t weight_left(const build_unit *unit) {
  if (unit->file >= 0 || unit->program->library || unit->kind == USERS_SOURCE) return 0;
  return unit->program->code.unit.text.length * (unit->kind == SHARED_HELPER ? HELPER_WEIGHT : 1);
}

static size_t total_weight_left(const build_state *build) {
  size_t total = 0;
  for (int i = 0; i < build->units.count; i++) total += weight_left(&build->units.at[i]);
  return total;
}

static build_unit *heaviest_left(const build_state *build) {
  build_unit *heaviest = NULL;
  for (int i = 0; i < build->units.count; i++)
    if (weight_left(&build->units.at[i]) > (heaviest ? weight_left(heaviest) : 0)) heaviest = &build->units.at[i];
  return heaviest;
}

static tin_status start_file(build_state *build, const tn_text *source) {
  if (!build->has_compiler)
    TN_TRY(tn_compiler_find(&build->compiler, build->set->flags)); /* which says what is missing */
  if (!build->queue.folder) {
    TN_TRY(tn_scratch_make(&build->folder));
    build->queue = (tn_compile_queue){&build->folder, build->n_cores};
  }
  if (!TN_PUSH(&build->file_keys, key_with_compiler(build, source->at))) return TIN_ERR_MEMORY;
  return tn_queue_add(&build->queue, &build->compiler, source);
}

static tin_status start_share(build_state *build, core_share *core) {
  tn_text source = {0};
  tin_status status = tn_write_file(&source, TN_DIALECT_C, &core->body, true);
  if (status == TIN_OK) status = start_file(build, &source);
  tn_text_free(&source);
  tn_unit_free(&core->body);
  return status;
}

static void give_to_core(build_state *build, build_unit *unit, core_share *core) {
  const build_unit *twin = find_unit(build, unit->name);
  if (twin->file < 0) {
    core->weight += weight_left(unit);
    tn_unit_append(&core->body, &unit->program->code.unit);
  }
  unit->file = twin->file < 0 ? core->file : twin->file;
}

/* Starts on the units so far if they look like a core's share of all. That is a guess, so half of the cores are left
 * to even it out. */
static tin_status start_early_file(build_state *build, int n_generated, int n_jobs) {
  if (build->n_early_files == build->n_cores / 2 || n_generated == n_jobs) return TIN_OK;
  size_t left = total_weight_left(build), total = left;
  for (int i = 0; i < build->n_early_files; i++) total += build->cores[i].weight - STARTING_WEIGHT;
  size_t full = TN_MIN(total / (size_t)n_generated, USUAL_WEIGHT) * (size_t)n_jobs / (size_t)build->n_cores;
  if (left < (full = TN_MAX(full, STARTING_WEIGHT))) return TIN_OK;
  core_share *core = &build->cores[build->n_early_files];
  core->file = build->n_early_files++;
  for (int i = 0; i < build->units.count && core->weight < full; i++)
    if (weight_left(&build->units.at[i])) give_to_core(build, &build->units.at[i], core);
  core->weight += STARTING_WEIGHT;
  return start_share(build, core);
}

/* Gives each unit, heaviest first, to the core that has least so far. So files get their numbers, and start, in the
 * order in which their cores come free. */
static tin_status start_other_files(build_state *build) {
  size_t wanted = (size_t)build->n_early_files + total_weight_left(build) / TEXT_PER_COMPILER + 1;
  int width = (int)TN_MIN((size_t)build->n_cores, wanted), n_files = build->n_early_files;
  for (build_unit *unit; (unit = heaviest_left(build));) {
    core_share *lightest = build->cores;
    for (int i = 0; i < width; i++)
      if (build->cores[i].weight < lightest->weight) lightest = &build->cores[i];
    if (!lightest->body.text.length) lightest->file = n_files;
    give_to_core(build, unit, lightest);
    if (lightest->body.text.failed) return TIN_ERR_MEMORY;
    n_files += unit->file == n_files;
  }
  for (int file = build->n_early_files; file < n_files; file++)
    for (int i = 0; i < width; i++)
      if (build->cores[i].file == file && build->cores[i].body.text.length)
        TN_TRY(start_share(build, &build->cores[i]));
  for (int i = 0; i < build->units.count; i++) {
    build_unit *unit = &build->units.at[i];
    if (unit->kind != USERS_SOURCE) continue;
    unit->file = n_files++;
    TN_TRY(start_file(build, &unit->program->code.unit.text));
  }
  return TIN_OK;
}

static void link_loaded(build_state *build) {
  for (int i = 0; i < build->units.count; i++) link_unit(build, &build->units.at[i]);
}

static tin_status finish_files(build_state *build, const tn_meanwhile *meanwhile) {
  link_loaded(build);
  while (build->queue.n_finished < build->queue.tasks.count) {
    bool has_stepped = meanwhile && meanwhile->step(meanwhile->context, build->linked);
    int file;
    TN_TRY(tn_queue_poll(&build->queue, !has_stepped, &file));
    if (file < 0) continue;
    TN_TRY(load_file(build, file));
    link_loaded(build);
  }
  return TIN_OK;
}

/* Each thread takes scratch memory, so a program asks for no more than it has tasks for. */
static void limit_threads(tn_cpu_program *program) {
  int64_t most = 1;
  for (int i = 0; i < program->code.n_phases; i++) most = TN_MAX(most, program->code.n_tasks[i]);
  program->threads = (int)TN_MIN(program->threads, most);
}

/* Adds the helpers that a unit calls, and loads it if it is cached. A user's source never is, since it may include
 * files that change. */
static tin_status prepare_unit(build_state *build, int number) {
  build_unit *unit = &build->units.at[number];
  const char *text = unit->program->code.unit.text.at;
  if (tn_option(TN_OPTION_DEBUG) >= 4 && unit->kind != SHARED_HELPER) tn_log("%s", text);
  limit_threads(unit->program);
  if (unit->kind == USERS_SOURCE) return TIN_OK;
  unit->key = key_of(build, text);
  TN_TRY(load_from_cache(build, unit));
  const tn_unit *code = &unit->program->code.unit; /* adding a unit may move `unit`, but not its program */
  for (int i = 0; i < code->helpers.count; i++) TN_TRY(add_helper(build, &code->helpers.at[i]));
  return TIN_OK;
}

static tin_status start_all(build_state *build, const tin_job *jobs, const tn_cpu *cpus, int n_jobs) {
  const tn_instruction_set *set = tn_host_instruction_set();
  tn_cpu host = tn_host_cpu(set);
  build->set = set;
  if ((build->has_compiler = tn_compiler_exists())) TN_TRY(tn_compiler_find(&build->compiler, set->flags));
  tn_digest_bytes(&build->context, set->flags, strlen(set->flags));
  tn_digest_library(&build->context, TN_DIALECT_C);
  for (int job = 0, unit = 0; job < n_jobs; job++) {
    TN_TRY(add_job(build, &jobs[job], job, cpus ? &cpus[job] : &host));
    while (unit < build->units.count) TN_TRY(prepare_unit(build, unit++));
    TN_TRY(start_early_file(build, job + 1, n_jobs));
  }
  return start_other_files(build);
}

static void free_build(build_state *build) {
  tn_queue_free(&build->queue);
  if (build->queue.folder) tn_scratch_remove(&build->folder);
  for (int i = 0; build->cores && i < build->n_cores; i++) tn_unit_free(&build->cores[i].body);
  tn_compiler_free(&build->compiler);
  void *lists[] = {build->units.at, build->libraries.at, build->linked, build->cores, build->file_keys.at};
  for (int i = 0; i < TN_COUNT(lists); i++) tn_free(lists[i]);
}

tin_status tn_cpu_build(const tin_job *jobs, const tn_cpu *cpus, int n_jobs, const tn_meanwhile *meanwhile,
                        tn_cpu_program **programs) {
  int n_cores = tn_count_processors();
  build_state build = {.linked = TN_NEW(void *, n_jobs), .n_cores = n_cores, .cores = TN_NEW(core_share, n_cores)};
  tin_status status = build.linked && build.cores ? start_all(&build, jobs, cpus, n_jobs) : TIN_ERR_MEMORY;
  if (status == TIN_OK) status = finish_files(&build, meanwhile);
  for (int i = 0; i < build.units.count; i++) {
    build_unit *unit = &build.units.at[i];
    tn_unit_free(&unit->program->code.unit);
    if (status == TIN_OK && unit->job >= 0)
      programs[unit->job] = unit->program;
    else
      tn_cpu_program_free(unit->program);
  }
  free_build(&build);
  return status;
}
