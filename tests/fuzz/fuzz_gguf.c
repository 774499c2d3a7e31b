/* The GGUF parser on any bytes. */
#include "as_file.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  return size >= 4 && memcmp(data, "GGUF", 4) == 0 ? read_archive(data, size) : 0;
}
