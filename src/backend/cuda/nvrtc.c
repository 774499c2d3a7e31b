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
  const char *name;
  tn_digest key;
  void *program; /* NVRTC's; NULL if there is nothing to compile */
  void *image;
  int result;
  bool is_done;
} task;

struct tn_nvrtc_queue {
  const nvrtc_release *by;
  char target[32];
  const char *options[4];
  int n_options;
  pthread_t helpers[MAX_THREADS];
  int n_helpers, most_helpers;

  pthread_mutex_t lock; /* guards what follows, and `is_done` */
  pthread_cond_t has_work, has_result;
  int count, next; /* the first that no thread has taken */
  bool is_closed;
  task tasks[];
};

tn_nvrtc_queue *tn_nvrtc_queue_new(int architecture, int capacity) {
  tn_nvrtc_queue *q = tn_alloc(1, sizeof *q + (size_t)capacity * sizeof(task));
  if (!q) return NULL;
  *q = (tn_nvrtc_queue){compiler_for(architecture), .options = {q->target, "-std=c++17", "-w"}, .n_options = 3};
  /* The `a` allows Hopper's own instructions. */
  snprintf(q->target, sizeof q->target, "-arch=sm_%d%s", architecture, architecture == 90 ? "a" : "");
  /* From 12.9 on, NVRTC would keep a second copy of each result in the driver's cache. */
  if (q->by->version[0] * 100 + q->by->version[1] >= 1209) q->options[q->n_options++] = "-no-cache";
  q->most_helpers = capacity > 1 ? TN_MIN(tn_count_processors(), MAX_THREADS) : 0;
  pthread_mutex_init(&q->lock, NULL);
  pthread_cond_init(&q->has_work, NULL);
  pthread_cond_init(&q->has_result, NULL);
  return q;
}

/* Lets go of the queue's lock meanwhile. */
static void compile_next(tn_nvrtc_queue *q) {
  task *t = &q->tasks[q->next++];
  if (t->is_done) return;
  pthread_mutex_unlock(&q->lock);
  t->result = q->by->nvrtc.nvrtcCompileProgram(t->program, q->n_options, q->options);
  pthread_mutex_lock(&q->lock);
  t->is_done = true;
  pthread_cond_signal(&q->has_result);
}

static void *help(void *queue) {
  tn_nvrtc_queue *q = queue;
  pthread_mutex_lock(&q->lock);
  while (!q->is_closed)
    if (q->next < q->count)
      compile_next(q);
    else
      pthread_cond_wait(&q->has_work, &q->lock);
  pthread_mutex_unlock(&q->lock);
  return NULL;
}

static tin_status start_task(const tn_nvrtc_queue *q, task *t, const char *text) {
  if (tn_option(TN_OPTION_DEBUG) >= 4) tn_log("%s", text);
  tn_digest_bytes(&t->key, q->by->version, sizeof q->by->version);
  for (int i = 0; i < q->n_options; i++) tn_digest_bytes(&t->key, q->options[i], strlen(q->options[i]) + 1);
  tn_digest_bytes(&t->key, text, strlen(text));
  size_t length;
  t->image = tn_cache_read(t->key, &length);
  int result = t->image ? 0 : q->by->nvrtc.nvrtcCreateProgram(&t->program, text, t->name, 0, NULL, NULL);
  if (!result) return TIN_OK;
  return tin_fail(TIN_ERR_COMPILE, "NVRTC could not take %s: %s", t->name, q->by->nvrtc.nvrtcGetErrorString(result));
}

tin_status tn_nvrtc_add(tn_nvrtc_queue *q, tn_cuda_source source) {
  task added = {source.name};
  if (source.text) TN_TRY(start_task(q, &added, source.text));
  added.is_done = !added.program;
  pthread_mutex_lock(&q->lock);
  q->tasks[q->count++] = added;
  pthread_cond_signal(&q->has_work);
  pthread_mutex_unlock(&q->lock);
  if (added.program && q->n_helpers < q->most_helpers)
    q->n_helpers += pthread_create(&q->helpers[q->n_helpers], NULL, help, q) == 0;
  return TIN_OK;
}

static tin_status report_log(const tn_nvrtc_queue *q, const task *t) {
  size_t size = 0;
  q->by->nvrtc.nvrtcGetProgramLogSize(t->program, &size);
  char *log = TN_NEW(char, size + 1);
  if (!log) return TIN_ERR_MEMORY;
  q->by->nvrtc.nvrtcGetProgramLog(t->program, log);
  tin_fail(TIN_ERR_COMPILE, "NVRTC could not compile %s (%s):\n%s", t->name,
           q->by->nvrtc.nvrtcGetErrorString(t->result), log);
  tn_free(log);
  return TIN_ERR_COMPILE;
}

static tin_status take_image(const tn_nvrtc_queue *q, task *t) {
  size_t size = 0;
  if (t->result || q->by->nvrtc.nvrtcGetCUBINSize(t->program, &size)) return report_log(q, t);
  if (!(t->image = tn_alloc_aligned(size))) return TIN_ERR_MEMORY;
  if (q->by->nvrtc.nvrtcGetCUBIN(t->program, t->image)) return report_log(q, t);
  tn_cache_write(t->key, t->image, size);
  return TIN_OK;
}

tin_status tn_nvrtc_await(tn_nvrtc_queue *q, int number, const void **image) {
  task *t = &q->tasks[number];
  pthread_mutex_lock(&q->lock);
  while (!t->is_done)
    if (q->n_helpers == 0)
      compile_next(q);
    else
      pthread_cond_wait(&q->has_result, &q->lock);
  pthread_mutex_unlock(&q->lock);
  if (t->program && !t->image) TN_TRY(take_image(q, t));
  *image = t->image;
  return TIN_OK;
}

void tn_nvrtc_queue_free(tn_nvrtc_queue *q) {
  if (!q) return;
  pthread_mutex_lock(&q->lock);
  q->is_closed = true;
  pthread_cond_broadcast(&q->has_work);
  pthread_mutex_unlock(&q->lock);
  while (q->n_helpers > 0) pthread_join(q->helpers[--q->n_helpers], NULL);
  for (task *t = q->tasks; t < q->tasks + q->count; t++) {
    if (t->program) q->by->nvrtc.nvrtcDestroyProgram(&t->program);
    tn_free(t->image);
  }
  pthread_cond_destroy(&q->has_work);
  pthread_cond_destroy(&q->has_result);
  pthread_mutex_destroy(&q->lock);
  tn_free(q);
}

tin_status tn_nvrtc_compile(int architecture, tn_cuda_source source, void **image) {
  tn_nvrtc_queue *q = tn_nvrtc_queue_new(architecture, 1);
  tin_status status = q ? tn_nvrtc_add(q, source) : TIN_ERR_MEMORY;
  if (status == TIN_OK) status = tn_nvrtc_await(q, 0, (const void **)image);
  if (status == TIN_OK) q->tasks[0].image = NULL;
  tn_nvrtc_queue_free(q);
  return status;
}
