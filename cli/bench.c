/* `tinsmith bench` times a model. Inputs that are not given are made up. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>

#include "model.h"

enum { USUAL_SIZE = 128, MOST_RUNS = 100000, WARM_UP_RUNS = 4 };

typedef struct benchmark {
  model m;
  model_inputs inputs;
  text_list axes;
  bool is_axis_used[64];
  tin_array arrays[256]; /* the inputs of a compiled model, which is timed as a program would call it */
} benchmark;

static double milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

/* Making up inputs. */

/* The size that --axis gives, by the axis's name or as INPUT.NUMBER; or -1. */
static int64_t size_asked(benchmark *b, const model_port *port, int axis) {
  char numbered[512];
  snprintf(numbered, sizeof numbered, "%s.%d", port->name, axis);
  for (int i = 0; i < b->axes.count; i++) {
    const char *setting = b->axes.at[i], *equals = strrchr(setting, '=');
    char *end = NULL;
    int64_t size = equals ? strtoll(equals + 1, &end, 10) : -1;
    if (size < 0 || end == equals + 1 || *end) usage_error(&bench_verb, "--axis takes NAME=SIZE, not \"%s\"", setting);
    const char *names[] = {port->axis_names[axis], numbered};
    for (int j = 0; j < COUNT(names); j++)
      if (strlen(names[j]) == (size_t)(equals - setting) && strncmp(setting, names[j], strlen(names[j])) == 0)
        return b->is_axis_used[i] = true, size;
  }
  return -1;
}

static tin_tensor *given_input(const benchmark *b, const char *name) {
  for (int i = 0; i < b->inputs.count; i++)
    if (strcmp(b->inputs.names[i], name) == 0) return b->inputs.tensors[i];
  return NULL;
}

/* The size of an axis of that name in an input that is already there, or -1. */
static int64_t size_elsewhere(const benchmark *b, const char *axis_name) {
  for (int i = 0; *axis_name && i < b->m.n_inputs; i++) {
    model_port port = port_of(&b->m, false, i);
    tin_tensor *x = given_input(b, port.name);
    for (int axis = 0; x && axis < port.rank && axis < tin_rank(x); axis++)
      if (strcmp(port.axis_names[axis], axis_name) == 0) return tin_size(x, axis);
  }
  return -1;
}

static int64_t choose_size(benchmark *b, const model_port *port, int axis) {
  int64_t size = size_asked(b, port, axis);
  if (size < 0) size = size_elsewhere(b, port->axis_names[axis]);
  if (size >= 0) return size;
  size = axis == 0 || strstr(port->axis_names[axis], "batch") ? 1 : USUAL_SIZE;
  return size < port->least[axis]                           ? port->least[axis]
         : port->most[axis] >= 0 && size > port->most[axis] ? port->most[axis]
                                                            : size;
}

/* Floats from 0 to 1. Integers are 1, which is a valid token, length and mask. */
static tin_status make_up_input(benchmark *b, const model_port *port) {
  if (port->rank < 0 || port->dtype == TIN_AUTO || b->inputs.count == COUNT(b->inputs.names))
    return tin_fail(TIN_ERR_VALUE, "the input %s cannot be made up; give it as a .npy file", port->name);
  tin_dim shape[TIN_MAX_RANK];
  size_t count = 1;
  for (int axis = 0; axis < port->rank; axis++)
    if (__builtin_mul_overflow(count, shape[axis] = choose_size(b, port, axis), &count))
      return tin_fail(TIN_ERR_VALUE, "the input %s is too large", port->name);
  void *data = tin_allocate(count, (size_t)tin_dtype_size(port->dtype));
  if (!data) return TIN_ERR_MEMORY;
  for (size_t i = 0; i < count && !tin_dtype_is_complex(port->dtype); i++)
    tin_scalar_store(port->dtype, data, (int64_t)i,
                     tin_dtype_is_float(port->dtype) ? (tin_scalar){.f = (uint32_t)(i * 2654435761u) / 0x1p32}
                                                     : (tin_scalar){.i = 1});
  b->inputs.names[b->inputs.count] = port->name;
  tin_tensor *x = b->inputs.tensors[b->inputs.count++] = tin_from_data(data, shape, port->rank, port->dtype, NULL);
  tin_free(data);
  return x ? TIN_OK : tin_error_kind();
}

static tin_status complete_inputs(benchmark *b) {
  for (int i = 0; i < b->m.n_inputs; i++) {
    model_port port = port_of(&b->m, false, i);
    if (!given_input(b, port.name)) TRY(make_up_input(b, &port));
    tin_tensor *x = given_input(b, port.name);
    printf("%-12s", i ? "" : "inputs");
    print_safely(port.name, PATH_MAX);
    for (int axis = 0; axis < tin_rank(x); axis++) printf("%s%lld", axis ? ", " : " (", (long long)tin_size(x, axis));
    printf("%s\n", tin_rank(x) ? ")" : "");
  }
  for (int i = 0; i < b->axes.count; i++)
    if (!b->is_axis_used[i])
      usage_error(&bench_verb, "--axis %s names no axis of an input that is made up; `tinsmith inspect` lists them",
                  b->axes.at[i]);
  return TIN_OK;
}

static tin_status make_arrays(benchmark *b) {
  for (int i = 0; b->m.compiled && i < b->inputs.count; i++) {
    const tin_compiled_port *port =
        tin_compiled_input(b->m.compiled, tin_compiled_find_input(b->m.compiled, b->inputs.names[i]));
    tin_tensor *x = port ? tin_clone(tin_cast(b->inputs.tensors[i], port->dtype), "CPU") : NULL;
    tin_layout layout;
    if (!port) return tin_fail(TIN_ERR_VALUE, "the model has no input %s", b->inputs.names[i]);
    TRY(tin_expose(x, &layout));
    b->arrays[i] = (tin_array){port->name, (char *)layout.base + layout.offset * tin_dtype_size(port->dtype),
                               port->dtype, tin_shape(x), tin_rank(x)};
  }
  return TIN_OK;
}

/* Timing. */

/* Negative after a failure. */
static double time_run(const benchmark *b) {
  double start = milliseconds();
  tin_scope scope = tin_scope_begin();
  bool ok = b->m.compiled ? tin_compiled_run(b->m.compiled, b->arrays, b->inputs.count) != NULL
                          : call_model(&b->m, b->inputs.names, b->inputs.tensors, b->inputs.count) &&
                                tin_device_synchronize(NULL) == TIN_OK;
  tin_scope_end(scope);
  return ok ? milliseconds() - start : -1;
}

static int compare_times(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static tin_status time_runs(const benchmark *b, double seconds, int64_t runs) {
  static double times[MOST_RUNS];
  for (int i = 0; i < WARM_UP_RUNS; i++) {
    double time = time_run(b);
    if (time < 0) return tin_error_kind();
    if (i == 0) printf("first run   %.3f ms\n", time);
  }
  int count = 0;
  for (double end = milliseconds() + seconds * 1e3;
       count < MOST_RUNS && (runs ? count < runs : count < 3 || milliseconds() < end);)
    if ((times[count++] = time_run(b)) < 0) return tin_error_kind();
  qsort(times, (size_t)count, sizeof *times, compare_times);
  printf("median      %.3f ms of %d runs; the quickest %.3f ms, and 9 in 10 within %.3f ms\n", times[count / 2], count,
         times[0], times[count * 9 / 10]);
  struct rusage usage;
  if (getrusage(RUSAGE_SELF, &usage) == 0) printf("peak memory %.0f MB\n", (double)usage.ru_maxrss * 1024 / 1e6);
  return TIN_OK;
}

static int bench(int argc, char **argv) {
  static benchmark b;
  double seconds = 2;
  int64_t runs = 0, threads = 0;
  const verb_option options[] = {
      {"axis", "NAME=SIZE", "the size of a dynamic axis; by default 1 for a batch, and else 128", .texts = &b.axes},
      {"seconds", "S", "how long to go on, 2 by default", .real = &seconds},
      {"runs", "N", "or else how many runs to time", .integer = &runs, .least = 1},
      {"threads", "N", "by default one for each core", .integer = &threads, .least = 1},
  };
  char **operands = parse_options(&bench_verb, options, COUNT(options), argc, argv);
  if (threads && tin_option_set("NUM_CPU_THREADS", threads) != TIN_OK) return report_failure();
  double start = milliseconds();
  if (!open_model(&b.m, operands[0], true)) return 1;
  double load = milliseconds() - start;
  if (!read_inputs(&bench_verb, &b.m, operands + 1, &b.inputs)) return 1;
  if (complete_inputs(&b) != TIN_OK || make_arrays(&b) != TIN_OK) return report_failure();
  printf("runs on     %s\nload        %.3f ms\n",
         b.m.compiled ? tin_compiled_chosen_set(b.m.compiled) : tin_device_description(NULL), load);
  return time_runs(&b, seconds, runs) == TIN_OK ? 0 : report_failure();
}

const verb bench_verb = {"bench", "MODEL [[NAME=]INPUT.npy...]", "time an ONNX or compiled model", bench, 1, INT_MAX};
