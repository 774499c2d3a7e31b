/* Memory for the devices that compute in the host's own address space. */
#include "backend/builtin.h"
#include "base/base.h"
#include "base/system.h"

#include <string.h>

tin_status tn_host_allocate(void *device, size_t bytes, void **base) {
  (void)device;
  *base = tn_alloc_aligned(bytes);
  if (!*base) return TIN_ERR_MEMORY;
  tn_advise_huge_pages(*base, bytes);
  return TIN_OK;
}

void tn_host_free(void *device, void *base, size_t bytes) {
  (void)device;
  tn_free_pages(base, bytes);
}

tin_status tn_host_upload(void *device, tin_memory to, const void *from, size_t bytes) {
  (void)device;
  memcpy(tn_host_address(to), from, bytes);
  return TIN_OK;
}

tin_status tn_host_download(void *device, void *to, tin_memory from, size_t bytes) {
  (void)device;
  memcpy(to, tn_host_address(from), bytes);
  return TIN_OK;
}
