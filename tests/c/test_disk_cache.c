/* The disk cache under damage, sharing, a full or read-only disk, and folders that others can write. */
#include "runtime/disk_cache.h"

#include <ftw.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

enum { ENTRY_BYTES = 100000, NOBODY = 65534 };

static char home[64], folder[128];
static char contents[ENTRY_BYTES];
static int64_t bytes_found;

static int remove_path(const char *path, const struct stat *status, int kind, struct FTW *place) {
  (void)status, (void)kind, (void)place;
  return remove(path);
}

static int count_bytes(const char *path, const struct stat *status, int kind, struct FTW *place) {
  (void)path, (void)place;
  if (kind == FTW_F) bytes_found += status->st_size;
  return 0;
}

static int64_t bytes_on_disk(void) {
  bytes_found = 0;
  nftw(home, count_bytes, 8, FTW_PHYS);
  return bytes_found;
}

static int set_up(void **state) {
  (void)state;
  strcpy(home, "/tmp/it's a \"cache\" XXXXXX");
  if (!mkdtemp(home)) return -1;
  snprintf(folder, sizeof(folder), "%s/tinsmith", home);
  tin_option_set("CACHELEVEL", 2);
  tin_option_set("CACHE_MB", 1024);
  return setenv("XDG_CACHE_HOME", home, 1);
}

static int tear_down(void **state) {
  (void)state;
  chmod(folder, 0700);
  return nftw(home, remove_path, 8, FTW_DEPTH | FTW_PHYS);
}

static tn_digest key(int number) {
  tn_digest digest = {0};
  tn_digest_int(&digest, (uint64_t)number);
  return digest;
}

static void store(int number) {
  memset(contents, number, sizeof(contents));
  tn_cache_write(key(number), contents, sizeof(contents));
}

/* 1 for the right bytes, 0 for a miss and -1 for anything else. */
static int look_up(int number) {
  size_t length;
  char *bytes = tn_cache_read(key(number), &length);
  if (!bytes) return 0;
  memset(contents, number, sizeof(contents));
  bool right = length == sizeof(contents) && memcmp(bytes, contents, length) == 0 && bytes[length] == '\0';
  tn_free(bytes);
  return right ? 1 : -1;
}

static tn_path file_of(int number) {
  tn_path path;
  assert_true(tn_cache_find_file(key(number), &path));
  return path;
}

static pid_t start_child(bool (*body)(void)) {
  pid_t child = fork();
  if (child == 0) _exit(!body());
  return child;
}

static void expect_success(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  assert_int_equal(status, 0);
}

static void entries_come_back(void **state) {
  (void)state;
  assert_int_equal(look_up(1), 0);
  store(1);
  assert_int_equal(look_up(1), 1);
  assert_int_equal(look_up(2), 0);

  tn_path scratch;
  assert_int_equal(tn_scratch_make(&scratch), TIN_OK);
  char path[sizeof(scratch.text) + 8];
  snprintf(path, sizeof(path), "%s/a.so", scratch.text);
  FILE *file = fopen(path, "w");
  memset(contents, 2, sizeof(contents));
  fwrite(contents, 1, sizeof(contents), file);
  fclose(file);
  tn_cache_write_file(key(2), path);
  tn_scratch_remove(&scratch);
  assert_int_equal(look_up(2), 1);
  assert_int_not_equal(access(scratch.text, F_OK), 0);
}

static void damage_is_a_miss(void **state) {
  (void)state;
  for (int i = 1; i <= 4; i++) store(i);
  FILE *file = fopen(file_of(1).text, "r+");
  fseek(file, ENTRY_BYTES / 2, SEEK_SET);
  fputc(0, file);
  fclose(file);
  assert_int_equal(truncate(file_of(2).text, 10), 0);
  assert_int_equal(rename(file_of(3).text, file_of(4).text), 0);

  tin_error_clear();
  for (int i = 1; i <= 4; i++) {
    assert_int_equal(look_up(i), 0);
    store(i);
    assert_int_equal(look_up(i), 1);
  }
  assert_int_equal(tin_error_kind(), TIN_OK);
}

static void level_zero_touches_nothing(void **state) {
  (void)state;
  tin_option_set("CACHELEVEL", 0);
  store(1);
  assert_int_equal(look_up(1), 0);
  assert_int_not_equal(access(folder, F_OK), 0);
}

static void what_others_can_write_is_not_trusted(void **state) {
  (void)state;
  store(1);
  tn_path entry = file_of(1);
  const char *paths[] = {entry.text, folder, home};
  for (int i = 0; i < TN_COUNT(paths); i++) {
    chmod(paths[i], 0777);
    assert_int_equal(look_up(1), 0);
    chmod(paths[i], 0700);
    assert_int_equal(look_up(1), 1);
  }
  chmod(folder, 0777);
  tn_path scratch;
  assert_int_equal(tn_scratch_make(&scratch), TIN_OK);
  assert_null(strstr(scratch.text, folder));
  tn_scratch_remove(&scratch);
}

static void the_oldest_go_at_the_cap(void **state) {
  (void)state;
  store(1);
  char bystander[sizeof(folder) + 16];
  snprintf(bystander, sizeof(bystander), "%s/notes", folder);
  fclose(fopen(bystander, "w"));

  tin_option_set("CACHE_MB", 1);
  for (int i = 2; i < 40; i++) {
    usleep(5000); /* file times are coarse */
    assert_int_equal(look_up(1), 1);
    store(i);
    assert_in_range(bytes_on_disk(), 1, 1 << 20);
  }
  assert_int_equal(look_up(2), 0);
  assert_int_equal(look_up(39), 1);
  assert_int_equal(access(bystander, F_OK), 0);
}

/* Permissions do not bind root, so the child gives that up. */
static bool use_read_only_cache(void) {
  if (geteuid() == 0 && (chown(home, NOBODY, NOBODY) != 0 || setuid(NOBODY) != 0)) return false;
  store(1);
  chmod(folder, 0500);
  store(2);
  tn_path scratch;
  if (tn_scratch_make(&scratch) != TIN_OK) return false;
  tn_scratch_remove(&scratch);
  return look_up(1) == 1 && look_up(2) == 0;
}

static void a_read_only_cache_still_serves(void **state) {
  (void)state;
  unsetenv("TMPDIR");
  expect_success(start_child(use_read_only_cache));
}

static bool use_full_disk(void) {
  signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &(struct rlimit){ENTRY_BYTES / 2, ENTRY_BYTES / 2});
  store(1);
  return look_up(1) == 0 && tin_error_kind() == TIN_OK;
}

static void a_failed_write_leaves_nothing(void **state) {
  (void)state;
  tin_error_clear();
  expect_success(start_child(use_full_disk));
  assert_int_equal(bytes_on_disk(), 0);
}

/* An entry that has once appeared must never be seen half replaced. */
static bool rewrite_the_same_entries(void) {
  for (int round = 0; round < 100; round++) {
    store(round % 5);
    for (int i = 0; i <= TN_MIN(round, 4); i++)
      if (look_up(i) != 1) return false;
  }
  return true;
}

static void processes_share_one_cache(void **state) {
  (void)state;
  pid_t children[4];
  for (int i = 0; i < TN_COUNT(children); i++) children[i] = start_child(rewrite_the_same_entries);
  for (int i = 0; i < TN_COUNT(children); i++) expect_success(children[i]);
  assert_in_range(bytes_on_disk(), 5 * ENTRY_BYTES, 6 * ENTRY_BYTES - 1);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(entries_come_back),
      TEST(damage_is_a_miss),
      TEST(level_zero_touches_nothing),
      TEST(what_others_can_write_is_not_trusted),
      TEST(the_oldest_go_at_the_cap),
      TEST(a_read_only_cache_still_serves),
      TEST(a_failed_write_leaves_nothing),
      TEST(processes_share_one_cache),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
