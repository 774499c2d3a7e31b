/* The safetensors parser on any header and data, which a zero byte divides. Setting the header's length here lets a
 * change to the JSON reach the parser. The input is also tried as it is, as a file. */
#include "as_file.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  tin_scope scope = tin_scope_begin();
  tin_archive_load(as_file(data, size));
  tin_scope_end(scope);

  uint64_t length = strnlen((const char *)data, size);
  size_t rest = length < size ? size - length - 1 : 0;
  uint8_t *file = malloc(sizeof length + length + rest);
  memcpy(file, &length, sizeof length);
  memcpy(file + sizeof length, data, length);
  memcpy(file + sizeof length + length, data + size - rest, rest);
  read_archive(file, sizeof length + length + rest);
  free(file);
  return 0;
}
