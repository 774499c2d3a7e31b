/* The .npy reader on any bytes. */
#include "as_file.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *x = tin_npy_load(as_file(data, size));
  if (x) read_values(x);
  tin_scope_end(scope);
  return 0;
}
