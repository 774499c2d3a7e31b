/* How many threads are worth running. */
#ifndef TN_CORES_H
#define TN_CORES_H

#define TN_MAX_THREADS 256

/* The cores that this process may use: those of its affinity mask, but no more than its control group's quota pays for,
 * nor than its share among the ranks on this machine. */
int tn_count_cores(void);
/* That quota in cores, rounded up, or TN_MAX_THREADS for none. `root` goes before /proc and /sys. */
int tn_quota_of_cores(const char *root);

#endif
