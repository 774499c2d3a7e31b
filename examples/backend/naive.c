/* A whole back end, NAIVE, built outside the library. docs/backends.md walks through it.
 *
 * It runs elementwise kernels itself, a point at a time, and passes every other kind to the interpreter. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tinsmith/backend.h>

typedef struct program {
  const tin_kernel *kernel;
  void *interpreted; /* NULL if this back end runs the kernel */
} program;

static tin_status open_device(int ordinal, void **device, tin_target *target) {
  tin_status status = tin_backend_interpreter()->open(ordinal, device, target);
  snprintf(target->description, sizeof target->description, "one point at a time");
  return status;
}

static tin_status allocate(void *device, size_t bytes, void **base) {
  (void)device;
  *base = aligned_alloc(64, (bytes / 64 + 1) * 64);
  return *base ? TIN_OK : tin_fail(TIN_ERR_MEMORY, "NAIVE: cannot allocate %zu bytes", bytes);
}

static void release(void *device, void *base, size_t bytes) {
  (void)device, (void)bytes;
  free(base);
}

static void *address_of(tin_memory memory) { return (char *)memory.base + memory.offset; }

static tin_status upload(void *device, tin_memory to, const void *from, size_t bytes) {
  (void)device;
  memcpy(address_of(to), from, bytes);
  return TIN_OK;
}

static tin_status download(void *device, void *to, tin_memory from, size_t bytes) {
  (void)device;
  memcpy(to, address_of(from), bytes);
  return TIN_OK;
}

static void discard(void *device, void *handle) {
  program *made = handle;
  if (made->interpreted) tin_backend_interpreter()->discard(device, made->interpreted);
  free(made);
}

static tin_status compile_one(void *device, const tin_job *job, void **handle) {
  if (!job->kernel) return tin_fail(TIN_ERR_UNSUPPORTED, "NAIVE takes no source text");
  program *made = *handle = calloc(1, sizeof *made);
  if (!made) return tin_fail(TIN_ERR_MEMORY, "NAIVE: out of memory");
  made->kernel = job->kernel;
  if (job->kernel->kind == TIN_KERNEL_MAP) return TIN_OK;
  tin_status status = tin_backend_interpreter()->compile(device, job, 1, &made->interpreted);
  if (status != TIN_OK) free(made);
  return status;
}

static tin_status compile(void *device, const tin_job *jobs, int n_jobs, void **programs) {
  for (int i = 0; i < n_jobs; i++) {
    tin_status status = compile_one(device, &jobs[i], &programs[i]);
    if (status == TIN_OK) continue;
    while (i-- > 0) discard(device, programs[i]);
    return status;
  }
  return TIN_OK;
}

/* `values` has those of the expressions before `expr`. */
static tin_scalar evaluate(const tin_kernel *kernel, const tin_expr *expr, const tin_scalar *values,
                           const int64_t *point, const tin_launch *launch) {
  tin_scalar in[3] = {{.i = 1}, {.i = 1}, {.i = 1}}; /* a gate that is absent is open */
  for (int i = 0; i < 3; i++)
    if (expr->src[i] >= 0) in[i] = values[expr->src[i]];
  switch (expr->op) {
  case TIN_OP_CONST: return expr->value;
  case TIN_OP_AXIS: return (tin_scalar){.i = point[expr->slot]};
  case TIN_OP_SCALAR: return launch->scalars[expr->slot];
  case TIN_OP_LOAD:
    return in[1].i ? tin_scalar_load(expr->dtype, address_of(launch->buffers[expr->slot]), in[0].i) : (tin_scalar){0};
  case TIN_OP_STORE: return (tin_scalar){0};
  default: return tin_op_evaluate(expr->op, expr->dtype, kernel->exprs[expr->src[0]].dtype, in);
  }
}

static void run_point(const tin_kernel *kernel, const int64_t *point, const tin_launch *launch, tin_scalar *values) {
  for (int i = 0; i < kernel->n_exprs; i++) values[i] = evaluate(kernel, &kernel->exprs[i], values, point, launch);
  for (int i = 0; i < kernel->n_stores; i++) {
    const tin_expr *store = &kernel->exprs[kernel->stores[i]];
    if (store->src[2] >= 0 && !values[store->src[2]].i) continue;
    tin_scalar_store(kernel->buffers[store->slot].dtype, address_of(launch->buffers[store->slot]),
                     values[store->src[0]].i, values[store->src[1]]);
  }
}

static tin_status launch_program(void *device, const tin_launch *launch) {
  const program *made = launch->program;
  if (made->interpreted)
    return tin_backend_interpreter()->launch(device,
                                             &(tin_launch){made->interpreted, launch->buffers, launch->scalars});

  const tin_kernel *kernel = made->kernel;
  int64_t sizes[TIN_MAX_AXES], point[TIN_MAX_AXES], n_points = 1;
  for (int i = 0; i < kernel->n_axes; i++) {
    const tin_axis *axis = &kernel->axes[i];
    sizes[i] = axis->extent < 0 ? axis->size : tin_kernel_evaluate(kernel, axis->extent, launch->scalars);
    n_points *= sizes[i] > 0 ? sizes[i] : 0;
  }
  tin_scalar *values = calloc((size_t)kernel->n_exprs, sizeof *values);
  if (!values) return tin_fail(TIN_ERR_MEMORY, "NAIVE: out of memory");
  for (int64_t flat = 0; flat < n_points; flat++) {
    int64_t rest = flat;
    for (int i = kernel->n_axes - 1; i >= 0; rest /= sizes[i--]) point[i] = rest % sizes[i];
    run_point(kernel, point, launch, values);
  }
  free(values);
  return TIN_OK;
}

const tin_backend tin_plugin_backend = {
    .abi = TIN_BACKEND_ABI,
    .name = "NAIVE",
    .open = open_device,
    .allocate = allocate,
    .free = release,
    .upload = upload,
    .download = download,
    .compile = compile,
    .discard = discard,
    .launch = launch_program,
};
