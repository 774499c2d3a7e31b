/* What base/containers.c and the models need of src/base, on the public API. Only the shared models library has this
 * file, since the shared core hides those names. Any other internal name then fails to link. */
#include "base/base.h"
#include "tinsmith/objects.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void *tn_alloc(size_t count, size_t size) { return tin_allocate(count, size); }

void *tn_realloc(void *block, size_t count, size_t size) { return tin_reallocate(block, count, size); }

void tn_free(void *block) { tin_free(block); }

char *tn_strdup(const char *text) {
  size_t size = strlen(text) + 1;
  char *copy = tin_allocate(size, 1);
  return copy ? memcpy(copy, text, size) : NULL;
}

void *tn_fail(tin_status kind, const char *format, ...) {
  char message[4096];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  tin_fail(kind, "%s", message);
  return NULL;
}

tin_status tn_failure(const char *op) {
  return tin_error_kind() != TIN_OK ? tin_error_kind() : tin_fail(TIN_ERR_VALUE, "%s: an argument is NULL", op);
}
