/* A contraction with a constant operand, as a kernel that packs the operand and a kernel that reads it packed. */
#include "backend/builtin.h"
#include "runtime/constants.h"

#include <string.h>

enum { LEAST_FLOPS = 1 << 20, LEAST_BYTES = 64 << 10 }; /* either pays for two more compiles */

bool tn_might_pack(const tn_action *action) {
  const tin_kernel *kernel = action->step->kernel;
  return kernel && kernel->contraction.n && (kernel->flops >= LEAST_FLOPS || kernel->bytes >= LEAST_BYTES) &&
         action->device->backend == &tn_cpu_backend && kernel->n_buffers < action->device->target.max_buffers &&
         action->program->may_compile && action->program->retry_at == 0 && !tn_option(TN_OPTION_BEAM);
}

bool tn_find_loads(const tin_kernel *kernel, int root, int except, bool *loaded) {
  bool *reached = TN_SCRATCH(bool, kernel->n_exprs);
  if (!reached) return false;
  for (int i = kernel->n_exprs - 1; i >= 0; i--) {
    const tin_expr *expr = &kernel->exprs[i];
    if (i == except || !(reached[i] || i == root || (root < 0 && expr->op == TIN_OP_STORE))) continue;
    if (expr->op == TIN_OP_LOAD) loaded[expr->slot] = true;
    for (int j = 0; j < 3; j++)
      if (expr->src[j] >= 0) reached[expr->src[j]] = true;
  }
  return true;
}

/* Whether anything but the product uses the operand, as the epilogue may. */
static bool has_other_users(const tin_kernel *kernel, int operand) {
  for (int i = operand + 1; i < kernel->n_exprs; i++) {
    const tin_expr *expr = &kernel->exprs[i];
    bool is_user = expr->src[0] == operand || expr->src[1] == operand || expr->src[2] == operand;
    if (is_user && i > kernel->contraction.sum) return true;
  }
  return false;
}

static bool derive_kernel(tn_packed_launch *launch, const tn_step *step, bool only_packs) {
  const tin_kernel *plain = launch->plain->job.kernel;
  int n = plain->n_buffers, operand = launch->packing.operand;
  tin_kernel_buffer *buffers = &launch->buffers[only_packs ? n + 1 : 0];
  bool *loaded = TN_SCRATCH(bool, n);
  int except = only_packs || has_other_users(plain, operand) ? -1 : operand;
  if (!loaded || !tn_find_loads(plain, only_packs ? operand : -1, except, loaded)) return false;
  for (int i = 0; i < n; i++) {
    buffers[i] = plain->buffers[i];
    buffers[i].written &= !only_packs;
    buffers[i].read &= loaded[i] || buffers[i].written;
  }
  buffers[n] = (tin_kernel_buffer){TIN_UINT8, (int64_t)launch->packing.bytes, !only_packs, only_packs};

  tin_kernel *kernel = &launch->kernels[only_packs];
  *kernel = *plain;
  kernel->n_buffers = n + 1;
  kernel->buffers = buffers;
  kernel->constant_operands = launch->operands;
  kernel->only_packs = only_packs;
  const tn_cpu *cpu = kernel->packing_cpu = &launch->packing.cpu;
  if (only_packs) kernel->name = "pack", kernel->flops = 0, kernel->bytes = 2 * buffers[n].size;
  tn_digest digest = {{plain->digest[0], plain->digest[1]}};
  int64_t facts[] = {launch->operands, only_packs,   cpu->vector_bytes, cpu->vector_registers,
                     cpu->cache_bytes, cpu->threads, cpu->features,     cpu->follows_long_rows};
  tn_digest_bytes(&digest, facts, sizeof facts);
  tn_digest_bytes(&digest, &launch->packing.digest, sizeof digest);
  memcpy(kernel->digest, digest.word, sizeof kernel->digest);

  launch->steps[only_packs] = *step;
  launch->steps[only_packs].kernel = kernel;
  launch->steps[only_packs].n_buffers = n + 1;
  launch->steps[only_packs].buffers = NULL;
  return true;
}

static void destroy_launch(tn_object *object) {
  tn_unref(((tn_packed_launch *)object)->plain);
  tn_free(object);
}

tn_packed_launch *tn_plan_packed_launch(const tn_action *action, int operands, const tn_cpu *cpu,
                                        const tn_packing *packing) {
  static const tn_class launch_class = {"packed launch", destroy_launch};
  tin_kernel kernel = *action->program->job.kernel;
  size_t buffers_bytes = 2 * ((size_t)kernel.n_buffers + 1) * sizeof(tin_kernel_buffer);
  tn_packed_launch *launch = tn_object_new(&launch_class, sizeof *launch + buffers_bytes);
  if (!launch) return NULL;
  launch->operands = kernel.constant_operands = operands;
  launch->plain = tn_ref(action->program);
  if (packing) launch->packing = *packing;
  bool ok = packing || tn_host_plan_packing(cpu, &kernel, &launch->packing) == TIN_OK;
  for (int i = 0; ok && launch->packing.bytes && i < 2; i++) ok = derive_kernel(launch, action->step, i);
  if (ok) return launch;
  tn_unref(launch);
  return NULL;
}
