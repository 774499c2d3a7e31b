/* Each source is its own module and its own entry in the disk cache, so a kernel is compiled once whatever plans it
 * turns up in. Helper threads call NVRTC and nothing else. */
#include "backend/cuda/nvrtc.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "backend/cuda/api.h"
#include "runtime/disk_cache.h"

enum { OLDEST_MAJOR = 12, MAX_THREADS = 32 };

static struct { TN_NVRTC_FUNCTIONS(TN_FUNCTION_FIELD) } nvrtc;
static int version[2];

void *tn_cuda_open_library(const char *stem, int newest_major) {
  static const char *const folders[] = {"", "/usr/local/cuda/lib64/"};
  for (int major = newest_major; major >= OLDEST_MAJOR; major--)
    for (int i = 0; i < TN_COUNT(folders); i++) {
      char file[96];
      snprintf(file, sizeof file, "%slib%s.so.%d", folders[i], stem, major);
      void *library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
      if (library) return library;
    }
  return NULL;
}

tin_status tn_nvrtc_load(int newest_major) {
  static const char *const names[] = {TN_NVRTC_FUNCTIONS(TN_FUNCTION_NAME)};
  if (version[0]) return TIN_OK;
  void *library = tn_cuda_open_library("nvrtc", newest_major);
  if (!library)
    return tin_fail(TIN_ERR_DEVICE, "CUDA needs libnvrtc.so.%d: install NVRTC, and put its folder in LD_LIBRARY_PATH",
                    newest_major);
  const char *missing = tn_find_functions(library, names, TN_COUNT(names), &nvrtc);
  if (missing) return tin_fail(TIN_ERR_DEVICE, "this NVRTC has no %s", missing);
  nvrtc.nvrtcVersion(&version[0], &version[1]);
  return TIN_OK;
}

typedef struct task {
  tn_digest key;
  void *program; /* NULL if the cache had it */
  int result;
} task;

typedef struct compile_queue {
  task *tasks;
  int count;
  atomic_int next;
  const char *options[4];
} compile_queue;

static void *compile_tasks(void *argument) {
  compile_queue *w = argument;
  for (int i; (i = atomic_fetch_add(&w->next, 1)) < w->count;)
    if (w->tasks[i].program)
      w->tasks[i].result = nvrtc.nvrtcCompileProgram(w->tasks[i].program, TN_COUNT(w->options), w->options);
  return NULL;
}

static void compile_together(compile_queue *w, int n_programs) {
  cpu_set_t allowed;
  int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  int wanted = TN_MIN(TN_MIN(cores, n_programs), MAX_THREADS) - 1, started = 0;
  pthread_t helpers[MAX_THREADS];
  while (started < wanted && pthread_create(&helpers[started], NULL, compile_tasks, w) == 0) started++;
  compile_tasks(w);
  while (started > 0) pthread_join(helpers[--started], NULL);
}

static tin_status start_task(const compile_queue *w, task *t, tn_cubin *cubin) {
  if (!cubin->source) return TIN_OK;
  if (tn_option(TN_OPTION_DEBUG) >= 4) tn_log("%s", cubin->source);
  tn_digest_bytes(&t->key, version, sizeof version);
  for (int i = 0; i < TN_COUNT(w->options); i++) tn_digest_bytes(&t->key, w->options[i], strlen(w->options[i]) + 1);
  tn_digest_bytes(&t->key, cubin->source, strlen(cubin->source));
  size_t length;
  cubin->image = tn_cache_read(t->key, &length);
  int result = cubin->image ? 0 : nvrtc.nvrtcCreateProgram(&t->program, cubin->source, cubin->name, 0, NULL, NULL);
  return result
             ? tin_fail(TIN_ERR_COMPILE, "NVRTC could not take %s: %s", cubin->name, nvrtc.nvrtcGetErrorString(result))
             : TIN_OK;
}

static tin_status report_log(const task *t, const char *name) {
  size_t size = 0;
  nvrtc.nvrtcGetProgramLogSize(t->program, &size);
  char *log = TN_NEW(char, size + 1);
  if (!log) return TIN_ERR_MEMORY;
  nvrtc.nvrtcGetProgramLog(t->program, log);
  tin_fail(TIN_ERR_COMPILE, "NVRTC could not compile %s (%s):\n%s", name, nvrtc.nvrtcGetErrorString(t->result), log);
  tn_free(log);
  return TIN_ERR_COMPILE;
}

static tin_status finish_task(const task *t, tn_cubin *cubin) {
  size_t size = 0;
  if (!t->program) return TIN_OK;
  if (t->result || nvrtc.nvrtcGetCUBINSize(t->program, &size)) return report_log(t, cubin->name);
  cubin->image = tn_alloc_aligned(size);
  if (!cubin->image) return TIN_ERR_MEMORY;
  if (nvrtc.nvrtcGetCUBIN(t->program, cubin->image)) return report_log(t, cubin->name);
  tn_cache_write(t->key, cubin->image, size);
  return TIN_OK;
}

tin_status tn_nvrtc_compile(int architecture, tn_cubin *cubins, int count) {
  char target[32]; /* the `a` allows Hopper's own instructions */
  snprintf(target, sizeof target, "-arch=sm_%d%s", architecture, architecture == 90 ? "a" : "");
  /* From 12.9 on, NVRTC would keep a second copy of each result in the driver's cache. */
  const char *uncached = version[0] * 100 + version[1] >= 1209 ? "-no-cache" : "-w";
  compile_queue w = {.tasks = TN_NEW(task, count), .count = count, .options = {target, "-std=c++17", "-w", uncached}};
  if (!w.tasks) return TIN_ERR_MEMORY;
  tin_status status = TIN_OK;
  int n_programs = 0;
  for (int i = 0; i < count && status == TIN_OK; i++) {
    status = start_task(&w, &w.tasks[i], &cubins[i]);
    n_programs += w.tasks[i].program != NULL;
  }
  if (status == TIN_OK) compile_together(&w, n_programs);
  for (int i = 0; i < count; i++) {
    if (status == TIN_OK) status = finish_task(&w.tasks[i], &cubins[i]);
    if (w.tasks[i].program) nvrtc.nvrtcDestroyProgram(&w.tasks[i].program);
  }
  tn_free(w.tasks);
  return status;
}
