/* `tinsmith devices` tries each device with a small computation and says what happened. */
#include "tinsmith.h"

#include <stdio.h>
#include <string.h>

#include "verbs.h"

enum { MOST_DEVICES_LISTED = 16 };

/* Opening a device proves little: its compiler may be missing. */
static tin_status try_a_kernel(const char *device) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *x = tin_from_data((const float[]){1, 2, 3}, TIN_DIMS(3), TIN_FLOAT32, device);
  double sum = 0;
  tin_status status = tin_item_float(tin_sum(tin_mul(x, x), TIN_ALL_AXES, TIN_DROP_DIMS), &sum);
  tin_scope_end(scope);
  if (status == TIN_OK && sum != 14) return tin_fail(TIN_ERR_DEVICE, "a test kernel gave %g instead of 14", sum);
  return status;
}

static void print_missing_dtypes(const char *device) {
  const char *separator = "; lacks ";
  for (tin_dtype dtype = TIN_BOOL; dtype < TIN_DTYPE_COUNT; dtype++) {
    bool is_real = tin_device_supports("INTERP", dtype) && !tin_dtype_is_complex(dtype);
    if (!is_real || tin_device_supports(device, dtype)) continue;
    printf("%s%s", separator, tin_dtype_name(dtype));
    separator = ", ";
  }
}

static void print_device(const char *device, const char *default_device) {
  printf("%c %-9s ", default_device && strcmp(device, default_device) == 0 ? '*' : ' ', device);
  if (!tin_device_name(device) || try_a_kernel(device) != TIN_OK) {
    printf("unavailable: %s\n", tin_error_message());
    return;
  }
  printf("works: %s", tin_device_description(device));
  print_missing_dtypes(device);
  printf("\n");
}

static bool opens(const char *backend, int ordinal, char *name, size_t capacity) {
  snprintf(name, capacity, "%s:%d", backend, ordinal);
  return tin_device_name(name) != NULL;
}

/* A back end that opens under any number, as the CPU does, is listed once. */
static void print_backend(const char *backend, const char *default_device) {
  char name[64];
  print_device(backend, default_device);
  if (opens(backend, MOST_DEVICES_LISTED, name, sizeof(name))) return;
  for (int ordinal = 1; ordinal < MOST_DEVICES_LISTED && opens(backend, ordinal, name, sizeof(name)); ordinal++)
    print_device(name, default_device);
}

static int list_devices(int argc, char **argv) {
  parse_options(&devices_verb, NULL, 0, argc, argv);
  tin_option_set("INTERPRET", 0);
  const char *default_device = tin_device_name(NULL);
  if (!default_device) fprintf(stderr, "There is no default device: %s\n", tin_error_message());
  for (int i = 0; tin_backend_name(i); i++) print_backend(tin_backend_name(i), default_device);
  return default_device ? 0 : 1;
}

const verb devices_verb = {"devices", "", "list the devices that work, and why the rest do not; * marks the default",
                           list_devices};
