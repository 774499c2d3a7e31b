/* Running a user's kernel that is source text or a host function. */
#ifndef TN_RUNTIME_CUSTOM_H
#define TN_RUNTIME_CUSTOM_H

#include "runtime/device.h"
#include "tinsmith/custom.h"

typedef struct tn_custom_source {
  const char *backend, *text;
} tn_custom_source;

/* It never changes once a call holds it. */
struct tin_custom {
  tn_object object;
  const char *name;
  TN_LIST(tn_custom_source) sources;
  tin_host_function function;
  void *context;
  /* The library's own kernels may set this, to run in place of `function` on the device's addresses, with no copies. */
  tin_status (*on_device)(void *context, void *device, const tin_host_array *arrays, int n_arrays,
                          const int64_t *integers);
};

/* Sets `*source` to the kernel's text for `device`, or to NULL if its host function is to run instead. */
tin_status tn_custom_choose(const tin_custom *custom, const tn_device *device, const char **source);
/* Runs the host function of a CALL step, with copies of its buffers if the host cannot reach them. Needs no lock. */
tin_status tn_custom_call_host(const tn_device *device, const tn_step *step, const tin_launch *launch);

#endif
