/* Devices: which there are, which is the default, and what they have done.
 *
 * A device is named by its back end and a number: "CPU", "CPU:1", "CUDA", "CL", "INTERP". Case does not matter, ":0"
 * may be left out, and NULL means the default device. A device opens on first use; a call fails with TIN_ERR_DEVICE,
 * and says why, if it cannot. Text that these functions return is valid for the life of the process. */
#ifndef TINSMITH_DEVICE_H
#define TINSMITH_DEVICE_H

#include "dtype.h"

/** The name of back end number `index`, whether or not it works here; NULL past the last. */
TIN_API const char *tin_backend_name(int index);

/** The usual spelling of a device's name, such as "CUDA" for "cuda:0". */
TIN_API const char *tin_device_name(const char *device);
/** The same without opening the device, which need not exist. The text lasts until this thread's next such call.
 *  @python _core.device_spelling(device) */
TIN_API const char *tin_device_spelling(const char *device);
/** What the device is, for people: "NVIDIA H100, sm_90". */
TIN_API const char *tin_device_description(const char *device);
/** Whether the device opens and computes with `dtype`. */
TIN_API bool tin_device_supports(const char *device, tin_dtype dtype);
/** Makes `device` the default for the whole process. NULL goes back to the first choice: the device that the
 *  environment variable DEV names, else CUDA where it is present, else CPU. */
TIN_API tin_status tin_device_set_default(const char *device);
/** Gives the calling thread a default device of its own, which hides the process's. NULL ends that. */
TIN_API tin_status tin_device_set_default_for_thread(const char *device);
/** Has NVRTC, cuBLASLt and NCCL looked for in the folder `path` too. Call it before CUDA is first used.
 *  @python _core.add_library_folder(path) */
TIN_API tin_status tin_add_library_folder(const char *path);
/** Waits for all work given to the device. */
TIN_API tin_status tin_device_synchronize(const char *device);
/** Gives back the memory that every device keeps for reuse. */
TIN_API void tin_device_trim(void);

/** Has long computations ask `wants_to_stop` between kernels, on the thread that started them; NULL ends that. On true
 *  they fail with TIN_ERR_CALLBACK, and their tensors can be computed later. Those that write in place, call a host
 *  function or replay do not ask, since they could not be taken up again. */
TIN_API void tin_set_interrupt_check(bool (*wants_to_stop)(void));

/** Work done since the last reset, and memory held now. */
typedef struct tin_counters {
  int64_t kernels;     /* launches, calls and copies between devices */
  int64_t compiles;    /* programs asked of a back end, which may have found them in the disk cache */
  int64_t schedules;   /* graphs that had to be scheduled; not kept for each device */
  int64_t ops, bytes;  /* estimates of the arithmetic and of the memory traffic */
  double seconds;      /* inside kernels; counted only with DEBUG=2 or PROFILE=1 */
  int64_t memory_used; /* bytes, in tensors and in the workspace for intermediate values */
  int64_t memory_peak;
  int64_t memory_kept; /* bytes that are free and kept for reuse */
} tin_counters;

/** Reads one device's counters. */
TIN_API tin_status tin_device_counters(const char *device, tin_counters *counters);
/** Reads the sums over all devices. Opens none. */
TIN_API tin_status tin_counters_total(tin_counters *counters);
/** Sets every count of work to zero, and every peak to the memory now in use. */
TIN_API void tin_counters_reset(void);

/** Under PROFILE=1, puts `label` in the names of the kernels for the ops that this thread builds from now on, and for
 *  their gradients. NULL ends that. */
TIN_API void tin_profile_label(const char *label);
/** Writes what has been recorded under PROFILE=1 as a trace that Perfetto opens, prints a table of where the time went
 *  to stderr, and starts afresh. NULL is "tinsmith-trace.json", where whatever is left goes when the process exits.
 *  @python _core.profile_save(path=None) waits */
TIN_API tin_status tin_profile_save(const char *path);

#endif
