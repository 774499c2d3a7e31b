/* What POSIX leaves out. linux.c and macos.c each define all of it. */
#ifndef TN_SYSTEM_H
#define TN_SYSTEM_H

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/stat.h>
#include <time.h>

#define TN_MAX_THREADS 256

/* The logical processors that this process may use: those of its affinity mask, but no more than its control group's
 * quota pays for, nor than its share among the ranks on this machine. */
int tn_count_processors(void);
/* The same in physical cores, since two threads on one core share its vector units and its caches. */
int tn_count_cores(void);
/* The lowest-numbered processor on the core of `processor`. `root` goes before /sys. */
int tn_first_sibling(const char *root, int processor);
/* That quota in cores, rounded up, or TN_MAX_THREADS for none. `root` goes before /proc and /sys. */
int tn_quota_of_cores(const char *root);
/* The size of a core's second-level cache, or at most 0 if the system does not tell. */
long tn_level2_cache_bytes(void);
/* Asks for leave to use AMX's tile registers, for good and in all threads. False if the system refuses. */
bool tn_request_tile_registers(void);
/* The optional instructions of an ARM processor. */
typedef struct tn_arm_features {
  bool dot, i8mm, bf16;
} tn_arm_features;
tn_arm_features tn_find_arm_features(void);
/* Huge pages spare a large tensor most of its page faults and TLB misses. It is only advice, so it cannot fail. */
void tn_advise_huge_pages(void *block, size_t bytes);
/* Gives the whole pages of a large block back to the system, which `free` may not. Their contents are lost. */
void tn_discard_pages(void *block, size_t bytes);
/* tn_free, after that for a block of malloc's. It is in alloc.c. */
void tn_free_pages(void *block, size_t bytes);
/* For debuggers and profilers, where one thread can name another. */
void tn_name_thread(pthread_t thread, const char *name);
/* The number that those show for the calling thread. */
int tn_thread_id(void);
/* False if the system tells that this process has begun with an exec, and so has every thread that it knows of. */
bool tn_may_be_forked(void);

/* getenv for what picks code to run: NULL in a set-user-ID program, whose environment is a stranger's. */
const char *tn_secure_getenv(const char *name);
/* The process's variables, for a child. */
char **tn_environment(void);

struct timespec tn_modification_time(const struct stat *file);
/* The clock that those times come from. */
clockid_t tn_file_clock(void);
/* False if `folder` is missing, or mounted so that no library in it can be loaded. */
bool tn_may_hold_code(const char *folder);

#endif
