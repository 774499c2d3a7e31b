/* Counted blocks of device memory, and copies to, from and between them. */
#include "backend/builtin.h"
#include "runtime/constants.h"
#include "runtime/fault.h"
#include "runtime/report.h"

#include <string.h>

enum {
  BRIEF_COPY = 1 << 15,    /* bytes that take less time to copy than the lock takes to change hands */
  STAGING_BYTES = 4 << 20, /* of host memory, for a copy between two devices that cannot reach each other */
};

static void destroy_buffer(tn_object *object) {
  tn_buffer *buffer = (tn_buffer *)object;
  tn_device *device = tn_devices[buffer->device];
  tn_faults_forget(buffer);
  tn_constants_forget(buffer);
  if (buffer->block) tn_block_give_back(device, buffer->block, buffer->bytes);
  if (buffer->release) {
    /* The owner may reuse the memory at once, outside the device's order of work. */
    if (device->backend->synchronize) device->backend->synchronize(device->handle);
    buffer->release(buffer->owner);
  }
  tn_free(buffer);
}

static const tn_class buffer_class = {"buffer", destroy_buffer};

tn_buffer *tn_buffer_wrap(int device, void *base, size_t bytes, void (*release)(void *owner), void *owner) {
  tn_buffer *buffer = tn_object_new(&buffer_class, sizeof(tn_buffer));
  if (!buffer) return NULL;
  buffer->device = device;
  buffer->bytes = bytes;
  buffer->memory.base = base;
  buffer->release = release;
  buffer->owner = owner;
  return buffer;
}

tn_buffer *tn_buffer_new(int device, size_t bytes) {
  tn_block *block = tn_block_take(tn_devices[device], bytes);
  if (!block) return NULL;
  tn_buffer *buffer = tn_buffer_wrap(device, block->base, bytes, NULL, NULL);
  if (!buffer) {
    tn_block_give_back(tn_devices[device], block, bytes);
    return NULL;
  }
  buffer->block = block;
  return buffer;
}

static tin_memory advanced(tin_memory memory, size_t bytes) { return (tin_memory){memory.base, memory.offset + bytes}; }

/* Uploads from `source` if that is given, else downloads to `target`. */
static tin_status transfer(tn_buffer *buffer, size_t offset, const void *source, void *target, size_t bytes) {
  if (offset > buffer->bytes || bytes > buffer->bytes - offset)
    return tin_fail(TIN_ERR_INDEX, "%zu bytes at offset %zu do not fit a buffer of %zu", bytes, offset, buffer->bytes);
  if (bytes == 0) return TIN_OK;
  TN_TRY(source ? tn_buffer_changes(buffer) : tn_buffer_restore(buffer));

  const tn_device *device = tn_devices[buffer->device];
  tin_memory memory = advanced(buffer->memory, offset);
  bool brief = device->target.host_memory && bytes <= BRIEF_COPY;
  double start = tn_span_begin();
  tn_ref(buffer);
  buffer->constancy.pins++;
  int depth = brief ? 0 : tn_unlock();
  tin_status status = source ? device->backend->upload(device->handle, memory, source, bytes)
                             : device->backend->download(device->handle, target, memory, bytes);
  if (!brief) tn_relock(depth);
  buffer->constancy.pins--;
  tn_unref(buffer);
  tn_span_end(start, device, source ? "upload" : "download", "bytes", (int64_t)bytes);
  return status;
}

tin_status tn_buffer_upload(tn_buffer *to, size_t offset, const void *from, size_t bytes) {
  return transfer(to, offset, from, NULL, bytes);
}

tin_status tn_buffer_download(tn_buffer *from, size_t offset, void *to, size_t bytes) {
  TN_TRY(transfer(from, offset, NULL, to, bytes));
  return tn_buffer_verify(from);
}

static tin_status copy_through_host(const tn_device *to_device, tin_memory to, const tn_device *from_device,
                                    tin_memory from, size_t bytes) {
  void *staging = tn_alloc_aligned(TN_MIN(bytes, STAGING_BYTES));
  tin_status status = staging ? TIN_OK : TIN_ERR_MEMORY;
  for (size_t done = 0; done < bytes && status == TIN_OK; done += STAGING_BYTES) {
    size_t part = TN_MIN(bytes - done, STAGING_BYTES);
    status = from_device->backend->download(from_device->handle, staging, advanced(from, done), part);
    if (status == TIN_OK) status = to_device->backend->upload(to_device->handle, advanced(to, done), staging, part);
  }
  tn_free(staging);
  return status;
}

tin_status tn_device_copy(const tn_device *to_device, tin_memory to, const tn_device *from_device, tin_memory from,
                          size_t bytes) {
  if (bytes == 0) return TIN_OK;
  if (from_device->target.host_memory)
    return to_device->backend->upload(to_device->handle, to, tn_host_address(from), bytes);
  if (to_device->target.host_memory)
    return from_device->backend->download(from_device->handle, tn_host_address(to), from, bytes);
  if (to_device->backend == from_device->backend && to_device->backend->copy)
    return to_device->backend->copy(to_device->handle, to, from_device->handle, from, bytes);
  return copy_through_host(to_device, to, from_device, from, bytes);
}
