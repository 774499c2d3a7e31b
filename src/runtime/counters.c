/* Reading and resetting what the devices have counted. */
#include "runtime/device.h"

int64_t tn_n_schedules;

static void add_counters(tin_counters *sum, const tn_device *device) {
  const tn_block *workspace = device->allocator.workspace;
  sum->kernels += device->counters.kernels;
  sum->compiles += device->counters.compiles;
  sum->ops += device->counters.ops;
  sum->bytes += device->counters.bytes;
  sum->seconds += device->counters.seconds;
  sum->memory_used += device->counters.memory_used;
  sum->memory_peak += device->counters.memory_peak;
  sum->memory_kept += (int64_t)(device->allocator.kept + (workspace ? workspace->capacity : 0));
}

tin_status tin_device_counters(const char *device, tin_counters *counters) {
  if (!counters) return tn_failure("device_counters");
  tn_entry entry = tn_enter();
  *counters = (tin_counters){.schedules = tn_n_schedules};
  int number = tn_device_find(device);
  if (number >= 0) add_counters(counters, tn_devices[number]);
  tn_leave(entry);
  return number < 0 ? tn_failure("device_counters") : TIN_OK;
}

tin_status tin_counters_total(tin_counters *counters) {
  if (!counters) return tn_failure("counters_total");
  tn_entry entry = tn_enter();
  *counters = (tin_counters){.schedules = tn_n_schedules};
  for (int i = 0; i < tn_n_devices; i++) add_counters(counters, tn_devices[i]);
  tn_leave(entry);
  return TIN_OK;
}

void tin_counters_reset(void) {
  tn_entry entry = tn_enter();
  tn_n_schedules = 0;
  for (int i = 0; i < tn_n_devices; i++) {
    int64_t used = tn_devices[i]->counters.memory_used;
    tn_devices[i]->counters = (tin_counters){.memory_used = used, .memory_peak = used};
  }
  tn_leave(entry);
}
