/* Choosing among a custom kernel's implementations, and calling the one that is a host function. */
#include "runtime/custom.h"

#include "backend/builtin.h"
#include "runtime/call.h"

#include <strings.h>

tin_status tn_custom_choose(const tin_custom *custom, const tn_device *device, const char **source) {
  *source = NULL;
  for (int i = 0; i < custom->sources.count; i++)
    if (strcasecmp(custom->sources.at[i].backend, device->backend->name) == 0) *source = custom->sources.at[i].text;
  if (*source || custom->function) return TIN_OK;
  return tin_fail(TIN_ERR_UNSUPPORTED, "custom kernel %s has no source for %s and no host function", custom->name,
                  device->backend->name);
}

static tin_memory memory_of(const tn_step *step, const tin_launch *launch, int position) {
  const tin_operand *operand = &step->operands[position];
  tin_memory memory = launch->buffers[position];
  memory.offset += (size_t)operand->offset * (size_t)tin_dtype_size(operand->dtype);
  return memory;
}

/* Written arrays are downloaded too, since the function may leave parts of them as they are. */
static tin_status download_arrays(tn_arena *arena, const tn_device *device, const tn_step *step,
                                  const tin_launch *launch, bool in_place, tin_host_array *arrays) {
  for (int i = 0; i < step->n_buffers; i++) {
    const tin_operand *operand = &step->operands[i];
    size_t bytes = tn_operand_bytes(operand);
    void *data = in_place ? tn_host_address(memory_of(step, launch, i)) : tn_arena_alloc(arena, bytes, 1);
    if (!data) return TIN_ERR_MEMORY;
    arrays[i] = (tin_host_array){data, operand->dtype, operand->rank, operand->shape, operand->written};
    if (!in_place && bytes > 0)
      TN_TRY(device->backend->download(device->handle, data, memory_of(step, launch, i), bytes));
  }
  return TIN_OK;
}

static tin_status call_with_arena(tn_arena *arena, const tn_device *device, const tn_step *step,
                                  const tin_launch *launch) {
  const tin_custom *custom = ((const tn_runtime_call *)step->call->payload)->custom;
  tin_host_array *arrays = TN_ARENA_NEW(arena, tin_host_array, step->n_buffers);
  int64_t *integers = TN_ARENA_NEW(arena, int64_t, step->n_scalars);
  if (!arrays || !integers) return TIN_ERR_MEMORY;
  for (int i = 0; i < step->n_scalars; i++) integers[i] = launch->scalars[i].i;
  TN_TRY(download_arrays(arena, device, step, launch, device->target.host_memory || custom->on_device, arrays));
  if (custom->on_device) return custom->on_device(custom->context, device->handle, arrays, step->n_buffers, integers);

  tin_scope scope = tin_scope_begin();
  tin_status status = custom->function(custom->context, arrays, step->n_buffers, integers, step->n_scalars);
  tin_scope_end(scope);
  if (status != TIN_OK)
    return status == tin_error_kind() ? status : tin_fail(status, "custom kernel %s failed", custom->name);

  for (int i = 0; i < step->n_buffers && !device->target.host_memory; i++) {
    size_t bytes = tn_operand_bytes(&step->operands[i]);
    if (arrays[i].written && bytes > 0)
      TN_TRY(device->backend->upload(device->handle, memory_of(step, launch, i), arrays[i].data, bytes));
  }
  return TIN_OK;
}

tin_status tn_custom_call_host(const tn_device *device, const tn_step *step, const tin_launch *launch) {
  tn_arena arena = {0};
  tin_status status = call_with_arena(&arena, device, step, launch);
  tn_arena_free(&arena);
  return status;
}
