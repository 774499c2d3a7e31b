/* Hands a fuzzer's input to a reader as a file, and computes what the reader accepted. */
#ifndef TESTS_FUZZ_AS_FILE_H
#define TESTS_FUZZ_AS_FILE_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <tinsmith.h>
#include <unistd.h>

static inline const char *as_file(const uint8_t *data, size_t size) {
  static int descriptor = -1;
  static char path[64];
  if (descriptor < 0) {
    descriptor = memfd_create("input", 0);
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
  }
  if (ftruncate(descriptor, (off_t)size) != 0 || pwrite(descriptor, data, size, 0) != (ssize_t)size) abort();
  return path;
}

/* A tensor of a file that was accepted must be readable. */
static inline void read_values(tin_tensor *x) {
  size_t bytes = (size_t)tin_numel(x) * (size_t)tin_dtype_size(tin_dtype_of(x));
  void *values = malloc(bytes + 1);
  if (tin_read(x, values, bytes) != TIN_OK) {
    fprintf(stderr, "%s\n", tin_error_message());
    abort();
  }
  free(values);
}

/* Parses a copy on the heap, where ASan sees a read past the end, as it would not in a mapped file. */
static inline int read_archive(const uint8_t *data, size_t size) {
  tin_option_set("INTERPRET", 1);
  tin_scope scope = tin_scope_begin();
  tin_archive *archive = tin_archive_parse(tin_from_data(data, TIN_DIMS((tin_dim)size), TIN_UINT8, "CPU"));
  if (archive && !tin_archive_metadata(archive)) abort();
  for (int i = 0; i < tin_archive_count(archive); i++)
    read_values(tin_archive_get_stored(archive, tin_archive_name(archive, i)));
  tin_scope_end(scope);
  return 0;
}

#endif
