/* CPU quotas and cores, read from folders laid out as the kernel's are. */
#include <ftw.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include <cmocka.h>

#include "base/system.h"

static char root[64];

static int make_root(void **state) {
  (void)state;
  snprintf(root, sizeof root, "/tmp/tinsmith-cores-XXXXXX");
  return !mkdtemp(root);
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place) {
  (void)facts, (void)kind, (void)place;
  return remove(path);
}

static int remove_root(void **state) {
  (void)state;
  return nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static void put(const char *name, const char *text) {
  char path[256];
  snprintf(path, sizeof path, "%s%s", root, name);
  for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/'));) {
    *slash = '\0';
    mkdir(path, 0700);
    *slash = '/';
  }
  FILE *file = fopen(path, "w");
  assert_non_null(file);
  fputs(text, file);
  fclose(file);
}

static void the_tightest_group_on_the_way_up_counts(void **state) {
  (void)state;
  assert_int_equal(tn_quota_of_cores(root), TN_MAX_THREADS);
  put("/proc/self/cgroup", "0::/jobs/one\n");
  put("/sys/fs/cgroup/jobs/one/cpu.max", "max 100000\n");
  assert_int_equal(tn_quota_of_cores(root), TN_MAX_THREADS);
  put("/sys/fs/cgroup/jobs/cpu.max", "250000 100000\n");
  assert_int_equal(tn_quota_of_cores(root), 3);
  put("/sys/fs/cgroup/cpu.max", "50000 100000\n");
  assert_int_equal(tn_quota_of_cores(root), 1);
}

static void processors_on_one_core_have_one_first_sibling(void **state) {
  (void)state;
  put("/sys/devices/system/cpu/cpu67/topology/thread_siblings_list", "3,67\n");
  put("/sys/devices/system/cpu/cpu7/topology/thread_siblings_list", "6-7\n");
  assert_int_equal(tn_first_sibling(root, 67), 3);
  assert_int_equal(tn_first_sibling(root, 7), 6);
  assert_int_equal(tn_first_sibling(root, 9), 9);
  assert_in_range(tn_count_cores(), 1, tn_count_processors());
}

static void version_1_in_a_container(void **state) {
  (void)state;
  put("/proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n0::/\n");
  put("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  put("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  assert_int_equal(tn_quota_of_cores(root), TN_MAX_THREADS);
  put("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000\n");
  assert_int_equal(tn_quota_of_cores(root), 2);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test_setup_teardown(the_tightest_group_on_the_way_up_counts, make_root, remove_root),
      cmocka_unit_test_setup_teardown(version_1_in_a_container, make_root, remove_root),
      cmocka_unit_test_setup_teardown(processors_on_one_core_have_one_first_sibling, make_root, remove_root),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
