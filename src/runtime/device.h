/* An open device, as the files of the runtime share it. All that changes does so under the library's lock. */
#ifndef TN_RUNTIME_DEVICE_H
#define TN_RUNTIME_DEVICE_H

#include "backend/builtin.h"
#include "runtime/allocator.h"
#include "runtime/runtime.h"
#include "tinsmith/device.h"

typedef struct tn_device {
  char name[48];
  const tin_backend *backend;
  const tn_stream_backend *streams;     /* or NULL */
  tn_ordered_compile *compile_in_order; /* or NULL */
  void *handle;                         /* what the back end's `open` gave */
  int ordinal;
  tin_target target;
  bool can_interpret; /* kernels may run on the interpreter until they are worth compiling */
  tin_counters counters;
  tn_allocator allocator;
  void *records;                     /* the base of its fault records, once a plan needs them, */
  volatile tn_fault *mapped_records; /* and their address, if the host can read them in place */
  uint64_t awaited_records;          /* a bit for each that a run on a stream has taken */
} tn_device;

/* Devices are numbered in the order in which they opened, and never close. */
extern tn_device *tn_devices[];
extern int tn_n_devices;
/* The `schedules` of tin_counters. */
extern int64_t tn_n_schedules;

typedef struct tn_device_spelling {
  char text[64]; /* longer than any device's name */
} tn_device_spelling;
/* As tin_device_spelling. */
tn_device_spelling tn_spell_device(const char *name);
/* What DEV=CUDA, or the older CUDA=1, asks for; or NULL. */
const char *tn_device_in_environment(void);

/* These wait for the device's own work, and for that on every stream if it has streams. They need no lock. */
static inline tin_status tn_device_wait(const tn_device *device) {
  return device->backend->synchronize ? device->backend->synchronize(device->handle) : TIN_OK;
}
static inline tin_status tn_device_wait_for_streams(const tn_device *device) {
  return device->streams ? device->streams->wait_for_all(device->handle) : TIN_OK;
}

/* Copies between any two devices. Needs no lock. */
tin_status tn_device_copy(const tn_device *to_device, tin_memory to, const tn_device *from_device, tin_memory from,
                          size_t bytes);

/* The bytes of an operand's elements, if they were dense. */
static inline size_t tn_operand_bytes(const tin_operand *operand) {
  size_t bytes = (size_t)tin_dtype_size(operand->dtype);
  for (int i = 0; i < operand->rank; i++) bytes *= (size_t)operand->shape[i];
  return bytes;
}

#endif
