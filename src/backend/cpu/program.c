/* Generates each job's source, looks for it in the disk cache, and compiles the rest.
 *
 * Starting a compiler costs as much as several kernels, so the kernels are dealt into one file for each core. The cache
 * holds each such library once, and for each kernel the key of a library that has it. */
#include "backend/cpu/program.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "backend/cpu/compiler.h"
#include "backend/cpu/host.h"
#include "backend/cpu/pool.h"
#include "codegen/vector/library.h"
#include "runtime/call.h"

enum { TEXT_PER_COMPILER = 3000 }; /* the bytes of kernels that make another compiler worth starting */

typedef struct build_entry {
  const tin_job *job;
  tn_cpu_program *program;
  char name[96];
  tn_digest key;
  int file; /* that it is compiled in, or -1 */
} build_entry;

typedef struct build_state {
  tn_cpu cpu;
  tn_compiler compiler;
  int n_entries, n_files;
  build_entry *entries;
  tn_text *files;
} build_state;

void tn_cpu_program_free(tn_cpu_program *program) {
  if (!program) return;
  if (program->library) dlclose(program->library);
  tn_text_free(&program->code.text);
  tn_free(program);
}

static bool is_users(const build_entry *entry) { return entry->job->call && entry->job->call->source; }

/* A user's function takes a pointer for each tensor and then a 64-bit integer for each scalar. */
static tin_status wrap_source(const tin_call_site *call, const char *name, tn_cpu_code *code) {
  *code = (tn_cpu_code){.n_phases = 1, .n_tasks = {1}};
  tn_text *text = &code->text;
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

static uint64_t hash_call(const tin_call_site *call) {
  tn_digest digest = {0};
  tn_digest_call_site(&digest, call);
  return digest.word[0];
}

static tin_status generate(const build_state *build, build_entry *entry) {
  const tin_kernel *kernel = entry->job->kernel;
  const tin_call_site *call = entry->job->call;
  tn_cpu_program *program = entry->program;
  program->threads = build->cpu.threads;
  program->n_buffers = kernel ? kernel->n_buffers : call->n_operands;
  if (kernel) {
    snprintf(entry->name, sizeof entry->name, "%.60s_%016" PRIx64, kernel->name, kernel->digest[0]);
    return tn_generate_kernel(kernel, &build->cpu, entry->name, &program->code);
  }
  snprintf(entry->name, sizeof entry->name, "%.60s_%016" PRIx64, call->source ? "tin_custom" : call->name,
           hash_call(call));
  if (call->source) return wrap_source(call, entry->name, &program->code);
  return tn_generate_call(call, &build->cpu, entry->name, &program->code);
}

static bool load(build_entry *entry, const char *path) {
  tn_cpu_program *program = entry->program;
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  for (int i = 0; library && i < program->code.n_phases; i++) {
    char symbol[sizeof entry->name + 16];
    snprintf(symbol, sizeof symbol, "%s_%d", entry->name, i);
    program->phases[i] = (tn_phase_function *)dlsym(library, symbol);
    if (program->phases[i]) continue;
    dlclose(library);
    return false;
  }
  program->library = library;
  return library != NULL;
}

/* A user's source is never cached, since it may include files that change. */
static void load_from_cache(const build_state *build, build_entry *entry) {
  if (is_users(entry)) return;
  entry->key = build->compiler.identity;
  tn_digest_library(&entry->key);
  tn_digest_bytes(&entry->key, entry->program->code.text.at, entry->program->code.text.length);
  size_t length;
  tn_digest *library = tn_cache_read(entry->key, &length);
  tn_path path;
  if (library && length == sizeof *library && tn_cache_find_file(*library, &path)) load(entry, path.text);
  tn_free(library);
}

static const build_entry *find_twin(const build_state *build, const build_entry *wanted) {
  for (int i = 0; i < build->n_entries; i++)
    if (build->entries[i].file >= 0 && tn_digest_equal(build->entries[i].key, wanted->key)) return &build->entries[i];
  return NULL;
}

static build_entry *longest_left(const build_state *build) {
  build_entry *longest = NULL;
  for (int i = 0; i < build->n_entries; i++) {
    build_entry *next = &build->entries[i];
    if (next->file >= 0 || next->program->library || is_users(next)) continue;
    if (!longest || next->program->code.text.length > longest->program->code.text.length) longest = next;
  }
  return longest;
}

/* Gives each kernel, longest first, to the file that has least so far. A user's source has a file to itself. */
static void deal_to_files(build_state *build) {
  size_t total = 0;
  for (int i = 0; i < build->n_entries; i++)
    if (!build->entries[i].program->library) total += build->entries[i].program->code.text.length;
  int width = (int)TN_MIN((size_t)tn_count_cores(), total / TEXT_PER_COMPILER + 1);
  for (build_entry *next; (next = longest_left(build));) {
    const build_entry *twin = find_twin(build, next);
    next->file = twin ? twin->file : build->n_files < width ? build->n_files++ : 0;
    if (twin) continue;
    for (int i = 0; i < build->n_files; i++)
      if (build->files[i].length < build->files[next->file].length) next->file = i;
    tn_text_add(&build->files[next->file], "%s\n", next->program->code.text.at);
  }
  for (int i = 0; i < build->n_files; i++) {
    tn_text body = build->files[i];
    build->files[i] = (tn_text){.failed = body.failed};
    if (!body.failed) tn_vector_source(&build->files[i], body.at);
    tn_text_free(&body);
  }
  for (int i = 0; i < build->n_entries; i++) {
    build_entry *next = &build->entries[i];
    if (!is_users(next)) continue;
    next->file = build->n_files++;
    tn_text_add(&build->files[next->file], "%s", next->program->code.text.at);
  }
}

/* Loads from the cache's copy where there is one, because profilers look for symbols in the file later. */
static tin_status load_file(build_state *build, const tn_path *folder, int file) {
  tn_path made = tn_compiler_output(folder, file), cached;
  tn_digest key = build->compiler.identity;
  tn_digest_bytes(&key, build->files[file].at, build->files[file].length);
  bool is_stored = false, is_cached = false;
  for (int i = 0; i < build->n_entries; i++) {
    build_entry *next = &build->entries[i];
    if (next->file != file) continue;
    if (!is_stored && !is_users(next)) {
      tn_cache_write_file(key, made.text);
      is_cached = tn_cache_find_file(key, &cached);
      is_stored = true;
    }
    if (!(is_cached && load(next, cached.text)) && !load(next, made.text)) {
      const char *reason = dlerror();
      return tin_fail(TIN_ERR_COMPILE, "cannot load a compiled kernel: %s", reason ? reason : "it lacks its function");
    }
    if (is_cached) tn_cache_write(next->key, &key, sizeof key);
  }
  return TIN_OK;
}

static tin_status compile_files(build_state *build) {
  for (int i = 0; i < build->n_files; i++)
    if (build->files[i].failed) return TIN_ERR_MEMORY;
  tn_path folder;
  TN_TRY(tn_scratch_make(&folder));
  tin_status status = tn_compiler_run(&build->compiler, &folder, build->files, build->n_files, tn_count_cores());
  for (int i = 0; i < build->n_files && status == TIN_OK; i++) status = load_file(build, &folder, i);
  tn_scratch_remove(&folder);
  return status;
}

static tin_status build_all(build_state *build, const tin_job *jobs, tn_cpu_program **programs) {
  const tn_instruction_set *set = tn_host_instruction_set();
  build->cpu = tn_host_cpu(set);
  TN_TRY(tn_compiler_find(&build->compiler, set->flags));
  for (int i = 0; i < build->n_entries; i++) {
    build_entry *next = &build->entries[i];
    *next = (build_entry){&jobs[i], programs[i] = TN_NEW(tn_cpu_program, 1), .file = -1};
    if (!next->program) return TIN_ERR_MEMORY;
    TN_TRY(generate(build, next));
    if (tn_option(TN_OPTION_DEBUG) >= 4) tn_log("%s", next->program->code.text.at);
    load_from_cache(build, next);
  }
  deal_to_files(build);
  return build->n_files ? compile_files(build) : TIN_OK;
}

tin_status tn_cpu_build(const tin_job *jobs, int n_jobs, tn_cpu_program **programs) {
  memset(programs, 0, (size_t)n_jobs * sizeof *programs);
  build_state build = {.n_entries = n_jobs, .entries = TN_NEW(build_entry, n_jobs), .files = TN_NEW(tn_text, n_jobs)};
  tin_status status = build.entries && build.files ? build_all(&build, jobs, programs) : TIN_ERR_MEMORY;
  for (int i = 0; i < n_jobs; i++) {
    if (status == TIN_OK) {
      tn_text_free(&programs[i]->code.text);
    } else {
      tn_cpu_program_free(programs[i]);
      programs[i] = NULL;
    }
  }
  for (int i = 0; i < build.n_files; i++) tn_text_free(&build.files[i]);
  tn_compiler_free(&build.compiler);
  tn_free(build.entries);
  tn_free(build.files);
  return status;
}
