/* The file readers and the writer from C, on files that are whole, cut off anywhere, or short of memory.
 * tests/python holds them against the formats' own packages. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

#include <cmocka.h>

#include "base/base.h"
#include "tinsmith.h"

static char folder[] = "/tmp/tinsmith-files-XXXXXX", path[64];
static tin_scope test_scope;

static int make_folder(void **state) {
  (void)state;
  test_scope = tin_scope_begin();
  return !mkdtemp(folder) || snprintf(path, sizeof path, "%s/file", folder) < 0;
}

/* Fails if a save left a draft behind. */
static int remove_folder(void **state) {
  (void)state;
  tin_scope_end(test_scope);
  return unlink(path) != 0 || rmdir(folder) != 0;
}

/* `mode` is zlib's: "wT" writes the bytes as they are. */
static void write_file(const void *bytes, size_t size, const char *mode) {
  unlink(path);
  gzFile stream = gzopen(path, mode);
  assert_int_equal(gzwrite(stream, bytes, (unsigned)size), size);
  assert_int_equal(gzclose(stream), Z_OK);
}

static void expect_values(tin_tensor *x, const void *expected, size_t bytes) {
  char values[256];
  if (tin_read(x, values, bytes) != TIN_OK) fail_msg("%s", tin_error_message());
  assert_memory_equal(values, expected, bytes);
}

static void *load_idx(void) { return tin_idx_load(path); }
static void *load_archive(void) { return tin_archive_load(path); }

static void expect_every_cut_refused(void *(*load)(void)) {
  FILE *stream = fopen(path, "r");
  fseek(stream, 0, SEEK_END);
  long size = ftell(stream);
  fclose(stream);
  while (size-- > 0) {
    assert_int_equal(truncate(path, size), 0);
    assert_null(load());
    assert_int_equal(tin_error_kind(), TIN_ERR_FORMAT);
    assert_non_null(strstr(tin_error_message(), path));
  }
}

/* Fails each allocation in turn, until there is none left to fail. LeakSanitizer finds what is not freed. */
static void expect_shortage_reported(void *(*work)(void)) {
  for (int64_t allowed = 0;; allowed++) {
    tin_scope scope = tin_scope_begin();
    tin_error_clear();
    tn_alloc_fail_after(allowed);
    void *result = work();
    bool struck = tn_alloc_fail_after(-1) < 0;
    tin_scope_end(scope);
    if (!result && (!struck || tin_error_kind() != TIN_ERR_MEMORY)) fail_msg("%s", tin_error_message());
    if (!struck) return;
  }
}

static void idx_plain_and_gzipped(void **state) {
  (void)state;
  const uint8_t file[] = {0, 0, 0x0b, 2, 0, 0, 0, 1, 0, 0, 0, 2, 0x01, 0x02, 0xff, 0xfe};
  const char *modes[] = {"wT", "w"};
  for (int i = 0; i < TN_COUNT(modes); i++) {
    write_file(file, sizeof file, modes[i]);
    tin_tensor *x = tin_idx_load(path);
    assert_true(tin_dtype_of(x) == TIN_INT16 && tin_rank(x) == 2 && tin_size(x, 1) == 2);
    expect_values(x, (int16_t[]){258, -2}, 4);
    expect_shortage_reported(load_idx);
    expect_every_cut_refused(load_idx);
  }
}

static void idx_that_promises_a_terabyte(void **state) {
  (void)state;
  write_file((uint8_t[]){0, 0, 8, 2, 0, 16, 0, 0, 0, 16, 0, 0, 7}, 13, "wT");
  assert_null(tin_idx_load(path));
  assert_non_null(strstr(tin_error_message(), "cut off after 13 bytes"));
}

static void idx_over_the_limits(void **state) {
  (void)state;
  write_file((uint8_t[]){0, 0, 8, 25}, 4, "w");
  assert_null(tin_idx_load(path));
  assert_non_null(strstr(tin_error_message(), "25 axes; the limit is 24"));
  write_file((uint8_t[]){0, 0, 8, 2, 0, 16, 0, 0, 0, 16, 0, 1}, 12, "w");
  assert_null(tin_idx_load(path));
  assert_non_null(strstr(tin_error_message(), "over 2^40 bytes"));
}

static void *save_pair(void) {
  tin_tensor *narrow = tin_from_data((int8_t[]){1, 2, 3}, TIN_DIMS(3), TIN_INT8, NULL);
  tin_tensor *wide = tin_from_data((double[]){0.5, 1.5}, TIN_DIMS(2, 1), TIN_FLOAT64, NULL);
  tin_status status = tin_safetensors_save(path, TIN_LIST(const char *, "narrow", "wide"), TIN_TENSORS(narrow, wide),
                                           TIN_LIST(const char *, "key", "value"));
  return status == TIN_OK ? path : NULL;
}

static void safetensors_round_trip(void **state) {
  (void)state;
  expect_shortage_reported(save_pair);
  tin_scope scope = tin_scope_begin();
  tin_archive *archive = tin_archive_load(path);
  assert_int_equal(tin_archive_count(archive), 2);
  assert_string_equal(tin_archive_name(archive, 1), "wide");
  assert_string_equal(tin_archive_type(archive, "wide"), "F64");
  assert_string_equal(tin_archive_text(archive, "key"), "value");
  assert_null(tin_archive_get(archive, "absent"));
  tin_tensor *wide = tin_scope_return(scope, tin_archive_get(archive, "wide"));

  /* The tensor outlives its archive, and its file. */
  assert_int_equal(tin_safetensors_save(path, TIN_LIST(const char *, "wide"), TIN_TENSORS(tin_neg(wide)), NULL, 0), 0);
  expect_values(wide, (double[]){0.5, 1.5}, 16);
  expect_values(tin_archive_get(tin_archive_load(path), "wide"), (double[]){-0.5, -1.5}, 16);

  assert_non_null(save_pair());
  expect_shortage_reported(load_archive);
  expect_every_cut_refused(load_archive);
}

static void an_overwritten_file_changes_no_tensor(void **state) {
  (void)state;
  assert_non_null(save_pair());
  tin_archive *archive = tin_archive_load(path);
  tin_tensor *wide = tin_archive_get(archive, "wide");
  expect_values(tin_archive_get(tin_archive_map(path), "wide"), (double[]){0.5, 1.5}, 16);

  FILE *stream = fopen(path, "r+");
  fseek(stream, -19, SEEK_END);
  fwrite((char[19]){0}, 1, 19, stream);
  fclose(stream);
  for (int emptied = 0; emptied < 2; emptied++) {
    expect_values(wide, (double[]){0.5, 1.5}, 16);
    assert_null(tin_archive_get(archive, "narrow"));
    assert_int_equal(tin_error_kind(), TIN_ERR_IO);
    assert_int_equal(truncate(path, 0), 0);
  }
  expect_values(wide, (double[]){0.5, 1.5}, 16);
}

static void gguf_with_one_quantized_block(void **state) {
  (void)state;
  /* clang-format off */
  uint8_t file[96 + 34] = {
      'G', 'G', 'U', 'F', 3, 0, 0, 0,  1, 0, 0, 0, 0, 0, 0, 0,  1, 0, 0, 0, 0, 0, 0, 0, /* version, tensors, keys */
      1, 0, 0, 0, 0, 0, 0, 0, 'k',  8, 0, 0, 0,  1, 0, 0, 0, 0, 0, 0, 0, 'v',           /* "k": the string "v" */
      1, 0, 0, 0, 0, 0, 0, 0, 'w',  1, 0, 0, 0,  32, 0, 0, 0, 0, 0, 0, 0,  8, 0, 0, 0,  /* "w": 32 of Q8_0, at 0 */
      [96] = 0x00, 0x38, 6, 0xfc,                                                       /* 0.5 * (6, -4, 0, ...) */
  };
  /* clang-format on */
  write_file(file, sizeof file, "wT");
  tin_archive *archive = tin_archive_load(path);
  assert_string_equal(tin_archive_metadata(archive), "{\"k\": \"v\"}");
  assert_int_equal(tin_numel(tin_archive_get_stored(archive, "w")), 34);
  expect_values(tin_archive_get(archive, "w"), (float[32]){3, -2}, sizeof(float[32]));
  expect_shortage_reported(load_archive);
  expect_every_cut_refused(load_archive);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(idx_plain_and_gzipped),         cmocka_unit_test(idx_that_promises_a_terabyte),
      cmocka_unit_test(idx_over_the_limits),           cmocka_unit_test(safetensors_round_trip),
      cmocka_unit_test(gguf_with_one_quantized_block), cmocka_unit_test(an_overwritten_file_changes_no_tensor),
  };
  return cmocka_run_group_tests(tests, make_folder, remove_folder);
}
