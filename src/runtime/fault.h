/* Faults: bad data that a kernel meets, such as a position out of range, and how they reach the host.
 *
 * A plan with checks (src/transform/checks.c) has a fault record: a few words, which its kernels set if a check fails
 * and otherwise leave as they are. The plan runs to its end either way. A buffer that it computed from the bad data is
 * then faulted, and each use of it raises the error again. On a device that works in the background the host learns
 * this only at the next read or wait; until then the run is unsettled, and whatever follows from it is suspect.
 *
 * Call all of this under the library's lock. */
#ifndef TN_FAULT_H
#define TN_FAULT_H

#include "runtime/plan.h"

/* TIN_OK for no fault. */
tin_status tn_raise_fault(tn_fault fault);
/* The text of a check, or NULL if no check has that number. */
const char *tn_check_text(int64_t number);

/* Running a plan. */

typedef struct tn_checked_run {
  tin_memory record;
  tn_fault on_host; /* the record, where the device's memory is the host's */
  int ticket;       /* else its number among the unsettled or the awaited runs, or -1 */
} tn_checked_run;

/* Sets up the fault records of a device, once. */
tin_status tn_faults_prepare(int device);
/* These bracket the launches. The first may let go of the lock. */
tin_status tn_faults_begin_run(const tn_plan *plan, tn_checked_run *run);
void tn_faults_end_run(const tn_plan *plan, tn_buffer *const *slots, const tn_checked_run *run);
/* In its place, for a run whose launches were undone. May let go of the lock. */
void tn_faults_abandon_run(const tn_checked_run *run);
/* For a buffer that is dying. */
void tn_faults_forget(tn_buffer *buffer);

/* A run on another library's stream. That library's reads and waits cannot raise our errors, so the run itself does: it
 * waits for its record, which the plan sets before all other work, and leaves that work running. Inside a graph of the
 * stream's owner nobody is there to wait, and a fault stops the device. These bracket the launches, which ended with
 * `status`, and both may let go of the lock. */
tin_status tn_faults_begin_on_stream(tn_device *device, void *stream, tn_checked_run *run);
tin_status tn_faults_end_on_stream(tn_device *device, void *stream, const tn_checked_run *run, tin_status status);

#endif
