/* base/system.h for Linux. */
#include "base/system.h"

#ifdef __linux__
#include <limits.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/base.h"

enum { LINE = 512, MAX_WRAPPERS = 8, HUGE_PAGE_BYTES = 2 << 20 };

long tn_level2_cache_bytes(void) {
#ifdef _SC_LEVEL2_CACHE_SIZE
  return sysconf(_SC_LEVEL2_CACHE_SIZE);
#else
  return 0;
#endif
}

/* The numbers in these two are the kernel's, which older headers lack. */
bool tn_request_tile_registers(void) {
#ifdef __x86_64__
  enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
  return false;
#endif
}

tn_arm_features tn_find_arm_features(void) {
  unsigned long first = getauxval(AT_HWCAP), second = getauxval(AT_HWCAP2);
  return (tn_arm_features){.dot = first >> 20 & 1, .i8mm = second >> 13 & 1, .bf16 = second >> 14 & 1};
}

void tn_advise_huge_pages(void *block, size_t bytes) {
  size_t lead = -(uintptr_t)block % HUGE_PAGE_BYTES;
  if (bytes < lead + HUGE_PAGE_BYTES) return;
  madvise((char *)block + lead, (bytes - lead) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES, MADV_HUGEPAGE);
}

void tn_discard_pages(void *block, size_t bytes) {
  size_t page = (size_t)sysconf(_SC_PAGESIZE), lead = -(uintptr_t)block % page;
  if (bytes >= lead + 16 * page) madvise((char *)block + lead, (bytes - lead) / page * page, MADV_DONTNEED);
}

void tn_name_thread(pthread_t thread, const char *name) { pthread_setname_np(thread, name); }

int tn_thread_id(void) { return gettid(); }

const char *tn_secure_getenv(const char *name) { return secure_getenv(name); }

char **tn_environment(void) { return environ; }

struct timespec tn_modification_time(const struct stat *file) {
  return file->st_mtim;
}

clockid_t tn_file_clock(void) { return CLOCK_REALTIME_COARSE; }

bool tn_may_hold_code(const char *folder) {
  struct statvfs disk;
  return statvfs(folder, &disk) == 0 && !(disk.f_flag & ST_NOEXEC);
}

/* Leaves `line` empty if there is no such file. */
static void read_line(const char *folder, const char *name, char line[LINE]) {
  char path[PATH_MAX + LINE];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE *file = fopen(path, "re");
  if (!file || !fgets(line, LINE, file)) line[0] = '\0';
  if (file) fclose(file);
}

bool tn_may_be_forked(void) {
  enum { PF_FORKNOEXEC = 0x40, FIELDS_BEFORE_FLAGS = 7 }; /* counted from the name, which ends in ')' */
  char line[LINE];
  read_line("/proc/self", "stat", line);
  const char *field = strrchr(line, ')');
  for (int i = 0; field && i < FIELDS_BEFORE_FLAGS; i++) field = strchr(field + 1, ' ');
  return !field || strtoul(field, NULL, 10) & PF_FORKNOEXEC;
}

/* Control groups. */

/* A group may run for `quota` in each `period`. Version 2 has both in one file; "max" or -1 means no limit. */
static long long quota_in(const char *folder) {
  char line[LINE], *rest;
  read_line(folder, "cpu.max", line);
  long long quota = strtoll(line, &rest, 10), period = strtoll(rest, NULL, 10);
  if (!line[0]) {
    read_line(folder, "cpu.cfs_quota_us", line);
    quota = strtoll(line, NULL, 10);
    read_line(folder, "cpu.cfs_period_us", line);
    period = strtoll(line, NULL, 10);
  }
  return quota > 0 && period > 0 ? (quota - 1) / period + 1 : TN_MAX_THREADS;
}

/* The groups above this one limit it too. In a container only the top of the path exists. */
static int least_quota(const char *root, const char *mount, const char *group) {
  char folder[PATH_MAX];
  size_t top = strlen(root) + strlen(mount);
  snprintf(folder, sizeof folder, "%s%s%.*s/", root, mount, (int)strcspn(group, "\n"), group);
  long long least = TN_MAX_THREADS;
  for (char *slash; (slash = strrchr(folder, '/')) && slash >= folder + top;) {
    *slash = '\0';
    long long quota = quota_in(folder);
    least = TN_MIN(least, quota);
  }
  return (int)least;
}

/* Each line of the list is "number:controllers:group", with no controllers in version 2. */
int tn_quota_of_cores(const char *root) {
  char line[PATH_MAX];
  snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
  FILE *groups = fopen(line, "re");
  int least = TN_MAX_THREADS;
  while (groups && fgets(line, sizeof line, groups)) {
    const char *controllers = strchr(line, ':'), *group = controllers ? strchr(controllers + 1, ':') : NULL;
    bool is_unified = group && group == controllers + 1;
    if (!is_unified && !(group && (strstr(line, ":cpu,") || strstr(line, ":cpu:") || strstr(line, ",cpu:")))) continue;
    int quota = least_quota(root, is_unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu", group + 1);
    least = TN_MIN(least, quota);
  }
  if (groups) fclose(groups);
  return least;
}

/* Ranks. Unasked, Open MPI binds each of one or two ranks to a single core, as suits programs with no threads. */

static struct {
  int share, ranks; /* the latter is 0 unless they divide `wide` among them */
  bool widens;
  cpu_set_t bound, wide; /* the mask that mpirun gave, and its own */
} limits;

static bool binding_was_asked_for(void) {
  const char *policy = getenv("OMPI_MCA_hwloc_base_binding_policy"),
             *map = getenv("OMPI_MCA_rmaps_base_mapping_policy");
  return (policy && strncmp(policy, "none", strlen("none")) != 0) || (map && strcasestr(map, "pe=")) ||
         getenv("OMPI_MCA_hwloc_base_cpu_set") || getenv("OMPI_MCA_hwloc_base_cpu_list") ||
         getenv("OMPI_MCA_orte_rankfile") || getenv("OMPI_MCA_rmaps_rank_file_path");
}

/* Scripts may stand between this process and mpirun, or its daemon on another machine. */
static bool find_launchers_mask(cpu_set_t *mask) {
  pid_t process = getppid();
  for (int i = 0; i < MAX_WRAPPERS && process > 1; i++) {
    char folder[32], line[LINE];
    snprintf(folder, sizeof folder, "/proc/%d", (int)process);
    read_line(folder, "stat", line); /* "pid (name) state parent ..." */
    if (strstr(line, " (mpirun") || strstr(line, " (mpiexec") || strstr(line, " (orte") || strstr(line, " (hydra_"))
      return sched_getaffinity(process, sizeof *mask, mask) == 0;
    const char *name_end = strrchr(line, ')');
    process = name_end ? (pid_t)strtol(name_end + strlen(") S"), NULL, 10) : 0;
  }
  return false;
}

static void find_limits(void) {
  limits.share = tn_quota_of_cores("");
  const char *text = getenv("OMPI_COMM_WORLD_LOCAL_SIZE");
  bool is_mpich = !text;
  if (is_mpich) text = getenv("MPI_LOCALNRANKS");
  long ranks = text ? strtol(text, NULL, 10) : 0;
  if (ranks < 1 || binding_was_asked_for() || !find_launchers_mask(&limits.wide)) return;
  if (sched_getaffinity(0, sizeof limits.bound, &limits.bound) != 0) return;
  if (is_mpich && !CPU_EQUAL(&limits.bound, &limits.wide)) return; /* it binds only when asked */
  limits.share = (int)(TN_MIN(CPU_COUNT(&limits.wide), limits.share) / ranks);
  limits.ranks = (int)ranks;
  limits.widens = getenv("OMPI_MCA_orte_bound_at_launch") && CPU_COUNT(&limits.bound) < limits.share;
}

/* Threads and compilers take their mask from the thread that starts them, which asks here first. */
int tn_count_processors(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, find_limits);
  cpu_set_t allowed;
  bool is_known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  if (is_known && limits.widens && CPU_EQUAL(&allowed, &limits.bound) &&
      sched_setaffinity(0, sizeof limits.wide, &limits.wide) == 0)
    allowed = limits.wide;
  long count = is_known ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN);
  return (int)TN_MAX(TN_MIN(count, limits.share), 1);
}

/* Cores. */

int tn_first_sibling(const char *root, int processor) {
  char folder[PATH_MAX], line[LINE];
  snprintf(folder, sizeof folder, "%s/sys/devices/system/cpu/cpu%d/topology", root, processor);
  read_line(folder, "thread_siblings_list", line); /* "3,67" or "6-7" */
  long first = line[0] ? strtol(line, NULL, 10) : processor;
  return first >= 0 && first < processor ? (int)first : processor;
}

static int cores_among(const cpu_set_t *processors) {
  static atomic_int siblings[CPU_SETSIZE]; /* one more than the first, or 0 until it is known */
  cpu_set_t cores;
  CPU_ZERO(&cores);
  for (int i = 0; i < CPU_SETSIZE; i++) {
    if (!CPU_ISSET(i, processors)) continue;
    if (!siblings[i]) siblings[i] = tn_first_sibling("", i) + 1;
    CPU_SET(siblings[i] - 1, &cores);
  }
  return CPU_COUNT(&cores);
}

int tn_count_cores(void) {
  int count = tn_count_processors();
  cpu_set_t allowed;
  int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? cores_among(&allowed) : count;
  int share = limits.ranks ? cores_among(&limits.wide) / limits.ranks : count;
  return TN_MAX(TN_MIN(TN_MIN(count, cores), share), 1);
}
#endif
