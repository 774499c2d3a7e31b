/* The record behind PROFILE=1. Call these under the library's lock; a failure only loses an event. */
#ifndef TN_PROFILE_H
#define TN_PROFILE_H

#include "runtime/device.h"

typedef struct tn_event {
  const tn_device *device; /* or NULL */
  const char *name;
  bool on_device; /* a kernel or copy, as against the host's work of scheduling and compiling */
  int64_t flops, bytes;
  double start, seconds;
} tn_event;

void tn_profile_record(const tn_event *event);

#endif
