/* What DEBUG prints and PROFILE records. Call these under the library's lock. */
#ifndef TN_REPORT_H
#define TN_REPORT_H

#include "runtime/device.h"

/* Work on the host, such as scheduling or compiling. The start is 0 when nobody is watching. `device` may be NULL. */
double tn_span_begin(void);
void tn_span_end(double start, const tn_device *device, const char *activity, const char *unit, int64_t amount);

/* One action of a plan that has run. */
typedef struct tn_timing {
  const tn_device *device;
  const char *name, *origin;
  const tin_kernel *kernel; /* or NULL */
  bool interpreted;
  int64_t flops, bytes;
  double seconds, end;
} tn_timing;

/* Whether actions should be run one at a time, and timed. */
bool tn_report_wants_timings(void);
void tn_report_timing(const tn_timing *timing);

/* Prints a kernel's axes, buffers and expressions. */
void tn_report_kernel(const tin_kernel *kernel);
/* Writes the picture for VIZ=1. */
void tn_report_picture(const tn_schedule *schedule);

#endif
