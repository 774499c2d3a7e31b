/* base/system.h for macOS, which has no affinity masks, no control groups and no huge pages to ask for. */
#include "base/system.h"

#ifdef __APPLE__
#include <crt_externs.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <sys/sysctl.h>
#include <unistd.h>

#include "base/base.h"

static int share_of(long count) {
  const char *text = getenv("OMPI_COMM_WORLD_LOCAL_SIZE");
  if (!text) text = getenv("MPI_LOCALNRANKS");
  long ranks = text ? strtol(text, NULL, 10) : 1, share = count / TN_MAX(ranks, 1);
  return (int)TN_MAX(TN_MIN(share, TN_MAX_THREADS), 1);
}

int tn_count_processors(void) { return share_of(sysconf(_SC_NPROCESSORS_ONLN)); }

int tn_count_cores(void) {
  int cores;
  size_t size = sizeof cores;
  return sysctlbyname("hw.physicalcpu", &cores, &size, NULL, 0) == 0 ? share_of(cores) : tn_count_processors();
}

int tn_first_sibling(const char *root, int processor) {
  (void)root;
  return processor;
}

int tn_quota_of_cores(const char *root) {
  (void)root;
  return TN_MAX_THREADS;
}

bool tn_request_tile_registers(void) { return false; }

/* What all of Apple's processors have. */
tn_arm_features tn_find_arm_features(void) { return (tn_arm_features){.dot = true}; }

/* Apple's cores share theirs. */
long tn_level2_cache_bytes(void) { return 0; }

void tn_advise_huge_pages(void *block, size_t bytes) { (void)block, (void)bytes; }

void tn_discard_pages(void *block, size_t bytes) { (void)block, (void)bytes; }

void tn_name_thread(pthread_t thread, const char *name) { (void)thread, (void)name; }

int tn_thread_id(void) { return (int)pthread_mach_thread_np(pthread_self()); }

bool tn_may_be_forked(void) { return true; }

const char *tn_secure_getenv(const char *name) { return issetugid() ? NULL : getenv(name); }

char **tn_environment(void) { return *_NSGetEnviron(); }

struct timespec tn_modification_time(const struct stat *file) {
  return file->st_mtimespec;
}

clockid_t tn_file_clock(void) { return CLOCK_REALTIME; }

bool tn_may_hold_code(const char *folder) {
  struct statfs disk;
  return statfs(folder, &disk) == 0 && !(disk.f_flags & MNT_NOEXEC);
}
#endif
