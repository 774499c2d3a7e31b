/* Each source is its own module and its own entry in the disk cache, so a kernel is compiled once whatever plans it
 * turns up in. Helper threads call NVRTC and nothing else. */
#include "backend/cuda/nvrtc.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "backend/cuda/api.h"
#include "backend/cuda/libraries.h"
#include "base/system.h"
#include "runtime/disk_cache.h"
#include "tinsmith/hooks.h"

enum { MAX_THREADS = 32, MAX_ARCHITECTURES = 64, MAX_COMPILERS = 16 };

#define TARGET_FUNCTIONS(X) X(int, nvrtcGetNumSupportedArchs, int *) X(int, nvrtcGetSupportedArchs, int *)

/* The NVRTC that serves one architecture. */
typedef struct nvrtc_release {
  int architecture, version[2];
  struct {
    TN_NVRTC_FUNCTIONS(TN_FUNCTION_FIELD) TARGET_FUNCTIONS(TN_FUNCTION_FIELD)
  } nvrtc;
} nvrtc_release;

static nvrtc_release compilers[MAX_COMPILERS];
static atomic_int n_compilers;
static char unserved[384]; /* why the last GPU that got none did not */

static const nvrtc_release *compiler_for(int architecture) {
  for (int i = 0; i < n_compilers; i++)
    if (compilers[i].architecture == architecture) return &compilers[i];
  return NULL;
}

/* Choosing one. */

typedef struct choice {
  nvrtc_release candidate;
  char refusal[96]; /* of the first that was found */
} choice;

static bool serves_architecture(void *library, void *context) {
  static const char *const names[] = {TN_NVRTC_FUNCTIONS(TN_FUNCTION_NAME) TARGET_FUNCTIONS(TN_FUNCTION_NAME)};
  choice *made = context;
  nvrtc_release *c = &made->candidate;
  int count = 0, known[MAX_ARCHITECTURES];
  if (tn_find_functions(library, names, TN_COUNT(names), &c->nvrtc) || c->nvrtc.nvrtcGetNumSupportedArchs(&count) ||
      count < 1 || count > MAX_ARCHITECTURES || c->nvrtc.nvrtcGetSupportedArchs(known))
    return false;
  c->nvrtc.nvrtcVersion(&c->version[0], &c->version[1]);
  for (int i = 0; i < count; i++)
    if (known[i] == c->architecture) return true;
  if (!made->refusal[0])
    snprintf(made->refusal, sizeof made->refusal, "NVRTC %d.%d compiles for sm_%d to sm_%d", c->version[0],
             c->version[1], known[0], known[count - 1]);
  return false;
}

/* NVRTC opens its other half by name at its first compile, and not every release looks beside itself. */
static void load_builtins(void *library, const nvrtc_release *c) {
  Dl_info found;
  const char *slash = dladdr(dlsym(library, "nvrtcVersion"), &found) ? strrchr(found.dli_fname, '/') : NULL;
  if (!slash) return;
  char file[PATH_MAX + 64];
  snprintf(file, sizeof file, "%.*s/libnvrtc-builtins.so.%d.%d", (int)(slash - found.dli_fname), found.dli_fname,
           c->version[0], c->version[1]);
  dlopen(file, RTLD_NOW | RTLD_LOCAL);
}

tin_status tn_nvrtc_load(int newest_major, int architecture, const char *gpu) {
  if (compiler_for(architecture)) return TIN_OK;
  if (n_compilers == MAX_COMPILERS) return tin_fail(TIN_ERR_DEVICE, "there are over %d kinds of GPU", MAX_COMPILERS);
  choice made = {{architecture}};
  void *library = tn_cuda_find_release("nvrtc", newest_major, serves_architecture, &made);
  if (!library) {
    snprintf(unserved, sizeof unserved,
             "the GPU %s (sm_%d) needs an NVRTC from CUDA 12 to %d that supports it, and %s; install Tinsmith's extra "
             "[cuda] with pip, or "
             "put one's folder in LD_LIBRARY_PATH",
             gpu, architecture, newest_major, made.refusal[0] ? made.refusal : "none was found");
    return tin_fail(TIN_ERR_DEVICE, "%s", unserved);
  }
  load_builtins(library, &made.candidate);
  compilers[n_compilers] = made.candidate;
  n_compilers++;
  return TIN_OK;
}

void tn_nvrtc_warn_of_unserved_gpu(void) {
  static bool warned;
  if (unserved[0] && !warned) tin_log_message(TIN_LOG_WARNING, "the default device is the CPU, since %s", unserved);
  warned |= unserved[0] != '\0';
}

/* Compiling. */

typedef struct task {
  tn_digest key;
  void *program; /* NULL if the cache had it */
  int result;
} task;

typedef struct compile_queue {
  const nvrtc_release *by;
  task *tasks;
  int count;
  atomic_int next;
  const char *options[4];
  int n_options;
} compile_queue;

static void *compile_tasks(void *argument) {
  compile_queue *w = argument;
  for (int i; (i = atomic_fetch_add(&w->next, 1)) < w->count;)
    if (w->tasks[i].program)
      w->tasks[i].result = w->by->nvrtc.nvrtcCompileProgram(w->tasks[i].program, w->n_options, w->options);
  return NULL;
}

static void compile_together(compile_queue *w, int n_programs) {
  int cores = tn_count_processors();
  int wanted = TN_MIN(TN_MIN(cores, n_programs), MAX_THREADS) - 1, started = 0;
  pthread_t helpers[MAX_THREADS];
  while (started < wanted && pthread_create(&helpers[started], NULL, compile_tasks, w) == 0) started++;
  compile_tasks(w);
  while (started > 0) pthread_join(helpers[--started], NULL);
}

static tin_status start_task(const compile_queue *w, task *t, tn_cubin *cubin) {
  if (!cubin->source) return TIN_OK;
  if (tn_option(TN_OPTION_DEBUG) >= 4) tn_log("%s", cubin->source);
  tn_digest_bytes(&t->key, w->by->version, sizeof w->by->version);
  for (int i = 0; i < w->n_options; i++) tn_digest_bytes(&t->key, w->options[i], strlen(w->options[i]) + 1);
  tn_digest_bytes(&t->key, cubin->source, strlen(cubin->source));
  size_t length;
  cubin->image = tn_cache_read(t->key, &length);
  int result =
      cubin->image ? 0 : w->by->nvrtc.nvrtcCreateProgram(&t->program, cubin->source, cubin->name, 0, NULL, NULL);
  return result ? tin_fail(TIN_ERR_COMPILE, "NVRTC could not take %s: %s", cubin->name,
                           w->by->nvrtc.nvrtcGetErrorString(result))
                : TIN_OK;
}

static tin_status report_log(const compile_queue *w, const task *t, const char *name) {
  size_t size = 0;
  w->by->nvrtc.nvrtcGetProgramLogSize(t->program, &size);
  char *log = TN_NEW(char, size + 1);
  if (!log) return TIN_ERR_MEMORY;
  w->by->nvrtc.nvrtcGetProgramLog(t->program, log);
  tin_fail(TIN_ERR_COMPILE, "NVRTC could not compile %s (%s):\n%s", name, w->by->nvrtc.nvrtcGetErrorString(t->result),
           log);
  tn_free(log);
  return TIN_ERR_COMPILE;
}

static tin_status finish_task(const compile_queue *w, const task *t, tn_cubin *cubin) {
  size_t size = 0;
  if (!t->program) return TIN_OK;
  if (t->result || w->by->nvrtc.nvrtcGetCUBINSize(t->program, &size)) return report_log(w, t, cubin->name);
  cubin->image = tn_alloc_aligned(size);
  if (!cubin->image) return TIN_ERR_MEMORY;
  if (w->by->nvrtc.nvrtcGetCUBIN(t->program, cubin->image)) return report_log(w, t, cubin->name);
  tn_cache_write(t->key, cubin->image, size);
  return TIN_OK;
}

tin_status tn_nvrtc_compile(int architecture, tn_cubin *cubins, int count) {
  char target[32]; /* the `a` allows Hopper's own instructions */
  snprintf(target, sizeof target, "-arch=sm_%d%s", architecture, architecture == 90 ? "a" : "");
  const nvrtc_release *by = compiler_for(architecture);
  compile_queue w = {by, TN_NEW(task, count), count, .options = {target, "-std=c++17", "-w"}, .n_options = 3};
  /* From 12.9 on, NVRTC would keep a second copy of each result in the driver's cache. */
  if (by->version[0] * 100 + by->version[1] >= 1209) w.options[w.n_options++] = "-no-cache";
  if (!w.tasks) return TIN_ERR_MEMORY;
  tin_status status = TIN_OK;
  int n_programs = 0;
  for (int i = 0; i < count && status == TIN_OK; i++) {
    status = start_task(&w, &w.tasks[i], &cubins[i]);
    n_programs += w.tasks[i].program != NULL;
  }
  if (status == TIN_OK) compile_together(&w, n_programs);
  for (int i = 0; i < count; i++) {
    if (status == TIN_OK) status = finish_task(&w, &w.tasks[i], &cubins[i]);
    if (w.tasks[i].program) by->nvrtc.nvrtcDestroyProgram(&w.tasks[i].program);
  }
  tn_free(w.tasks);
  return status;
}
