/* The registry: back ends by name, the devices that are open, and which of them is the default. */
#include "runtime/device.h"

#include "backend/builtin.h"
#include "runtime/call.h"
#include "runtime/fault.h"

#include <ctype.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { MAX_BACKENDS = 32, MAX_DEVICES = 256, MAX_NAME_LENGTH = 31, MAX_ORDINAL_DIGITS = 6 };

/* The list ends at the first NULL; tin_backend_register fills the rest. */
static const tin_backend *backends[MAX_BACKENDS + 1] = {
    &tn_cuda_backend, &tn_opencl_backend, &tn_cpu_backend, &tn_interpreter_backend, &tn_cherry_backend,
};

tn_device *tn_devices[MAX_DEVICES];
int tn_n_devices;
static int default_device = -1;
static _Thread_local int thread_default_device = -1;

/* Back ends. */

static size_t name_length(const char *name) {
  return strspn(name, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_");
}

static const tin_backend *registered_backend(const char *name) {
  for (int i = 0; backends[i]; i++)
    if (strcasecmp(backends[i]->name, name) == 0) return backends[i];
  return NULL;
}

static tin_status add_backend(const tin_backend *backend) {
  if (backend->abi != TIN_BACKEND_ABI)
    return tin_fail(TIN_ERR_UNSUPPORTED, "a back end has interface version %d, and this library has version %d",
                    backend->abi, TIN_BACKEND_ABI);
  const char *name = backend->name ? backend->name : "";
  if (!name[0] || name[name_length(name)] || strlen(name) > MAX_NAME_LENGTH)
    return tin_fail(TIN_ERR_VALUE, "a back end's name is 1 to %d letters, digits and underscores, not \"%s\"",
                    MAX_NAME_LENGTH, name);
  if (!backend->open || !backend->allocate || !backend->free || !backend->upload || !backend->download ||
      !backend->compile || !backend->discard || !backend->launch || !backend->launch_batch != !backend->discard_batch)
    return tin_fail(TIN_ERR_VALUE, "back end %s lacks a function that it must have", name);
  if (registered_backend(tn_spell_device(name).text))
    return tin_fail(TIN_ERR_VALUE, "there is already a back end named %s", name);

  int count = 0;
  while (backends[count]) count++;
  if (count == MAX_BACKENDS) return tin_fail(TIN_ERR_STATE, "there can be at most %d back ends", MAX_BACKENDS);
  backends[count] = backend;
  return TIN_OK;
}

static const tin_backend *no_such_backend(const char *name) {
  tn_text known = {0};
  for (int i = 0; backends[i]; i++) tn_text_add(&known, "%s%s", i ? ", " : "", backends[i]->name);
  if (!known.failed)
    tin_fail(TIN_ERR_DEVICE, "there is no device named %s (there are %s): %s", name, known.at, dlerror());
  tn_text_free(&known);
  return NULL;
}

/* A back end must call this very copy of the library, which may be part of a module that was loaded privately, as
 * Python's is. */
static void share_own_functions(void) {
  Dl_info self;
  if (dladdr(backends, &self)) dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_GLOBAL);
}

/* The back end NAME may live in libtinsmith_name.so, wherever the system's loader looks. */
static const tin_backend *load_backend(const char *name) {
  char file[MAX_NAME_LENGTH + sizeof("libtinsmith_.so")];
  snprintf(file, sizeof(file), "libtinsmith_%s.so", name);
  for (char *letter = file; *letter; letter++) *letter = (char)tolower((unsigned char)*letter);
  share_own_functions();
  void *library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
  if (!library) return no_such_backend(name);

  const tin_backend *backend = dlsym(library, "tin_plugin_backend");
  if (!backend || (backend->abi == TIN_BACKEND_ABI && (!backend->name || strcasecmp(backend->name, name) != 0)))
    tin_fail(TIN_ERR_DEVICE, "%s has no tin_plugin_backend named %s", file, name);
  else if (add_backend(backend) == TIN_OK)
    return backend;
  dlclose(library);
  return NULL;
}

tin_status tin_backend_register(const tin_backend *backend) {
  if (!backend) return tn_failure("backend_register");
  tn_entry entry = tn_enter();
  tin_status status = add_backend(backend);
  tn_leave(entry);
  return status;
}

const tin_backend *tin_backend_interpreter(void) { return &tn_interpreter_backend; }

const char *tin_backend_name(int index) {
  tn_entry entry = tn_enter();
  const tin_backend *backend = index >= 0 && index < MAX_BACKENDS ? backends[index] : NULL;
  tn_leave(entry);
  return backend ? backend->name : NULL;
}

/* Devices. */

static int open_device(const tin_backend *backend, int ordinal) {
  for (int i = 0; i < tn_n_devices; i++)
    if (tn_devices[i]->backend == backend && tn_devices[i]->ordinal == ordinal) return i;
  if (tn_check_options() != TIN_OK) return -1;
  if (tn_n_devices == MAX_DEVICES) {
    tin_fail(TIN_ERR_DEVICE, "at most %d devices can be open", MAX_DEVICES);
    return -1;
  }
  tn_device *device = TN_NEW(tn_device, 1);
  if (!device || backend->open(ordinal, &device->handle, &device->target) != TIN_OK) {
    tn_free(device);
    return -1;
  }
  snprintf(device->name, sizeof(device->name), ordinal ? "%s:%d" : "%s", backend->name, ordinal);
  device->backend = backend;
  device->streams = backend == &tn_cuda_backend ? &tn_cuda_streams : NULL;
  device->compile_in_order = backend == &tn_cpu_backend      ? tn_cpu_compile
                             : backend == &tn_cuda_backend   ? tn_cuda_compile
                             : backend == &tn_opencl_backend ? tn_opencl_compile
                                                             : NULL;
  device->ordinal = ordinal;
  device->can_interpret = strcmp(backend->name, "CPU") == 0;
  tn_devices[tn_n_devices] = device;
  return tn_n_devices++;
}

static int find_named(const char *given) {
  tn_device_spelling spelling = tn_spell_device(given);
  const char *name = spelling.text;
  size_t length = name_length(name);
  const char *number = name[length] == ':' ? name + length + 1 : "0";
  size_t digits = strspn(number, "0123456789");
  bool name_fits = length > 0 && length <= MAX_NAME_LENGTH && (name[length] == ':' || !name[length]);
  if (!name_fits || digits == 0 || digits > MAX_ORDINAL_DIGITS || number[digits]) {
    tin_fail(TIN_ERR_DEVICE, "\"%s\" does not name a device, as \"CPU\" and \"CUDA:1\" do", given);
    return -1;
  }
  char backend_name[MAX_NAME_LENGTH + 1] = {0};
  memcpy(backend_name, name, length);
  const tin_backend *backend = registered_backend(backend_name);
  if (!backend) backend = load_backend(backend_name);
  return backend ? open_device(backend, (int)strtol(number, NULL, 10)) : -1;
}

static int first_choice(void) {
  const char *name = tn_device_in_environment();
  if (name) return find_named(name);
  const tin_backend *cuda = registered_backend("CUDA");
  bool muted = tn_mute_errors(true);
  int device = cuda ? open_device(cuda, 0) : -1;
  tn_mute_errors(muted);
  if (device < 0) tn_nvrtc_warn_of_unserved_gpu();
  return device >= 0 ? device : find_named("CPU");
}

int tn_device_find(const char *name) {
  if (!name) {
    if (thread_default_device >= 0) return thread_default_device;
    if (default_device < 0) default_device = first_choice();
    return default_device;
  }
  for (int i = 0; i < tn_n_devices; i++)
    if (strcmp(tn_devices[i]->name, name) == 0) return i;
  return find_named(name);
}

const char *tn_device_name(int device) { return tn_devices[device]->name; }

const tin_target *tn_device_target(int device) { return &tn_devices[device]->target; }

bool tn_device_claims(int number, const tin_call_site *call) {
  const tn_device *device = tn_devices[number];
  if (device->can_interpret && tn_option(TN_OPTION_INTERPRET) == 1) return false;
  if (call->at_launch && !device->target.symbolic_calls) return false;
  return device->backend->claims && device->backend->claims(device->handle, call);
}

/* What a device says of itself never changes, so it can be read after the lock is let go. */
static const tn_device *open_by_name(const char *name) {
  tn_entry entry = tn_enter();
  int number = tn_device_find(name);
  tn_leave(entry);
  return number < 0 ? NULL : tn_devices[number];
}

const char *tin_device_name(const char *name) {
  const tn_device *device = open_by_name(name);
  return device ? device->name : NULL;
}

const char *tin_device_description(const char *name) {
  const tn_device *device = open_by_name(name);
  return device ? device->target.description : NULL;
}

bool tin_device_supports(const char *name, tin_dtype dtype) {
  const tn_device *device = open_by_name(name);
  return device && tn_is_storable(dtype) && device->target.dtypes >> dtype & 1;
}

tin_status tin_device_set_default(const char *name) {
  tn_entry entry = tn_enter();
  int number = name ? tn_device_find(name) : first_choice();
  if (number >= 0) default_device = number;
  tn_leave(entry);
  return number < 0 ? tn_failure("device_set_default") : TIN_OK;
}

tin_status tin_device_set_default_for_thread(const char *name) {
  tn_entry entry = tn_enter();
  int number = name ? tn_device_find(name) : -1;
  tn_leave(entry);
  if (name && number < 0) return tn_failure("device_set_default_for_thread");
  thread_default_device = number;
  return TIN_OK;
}

tin_status tin_device_synchronize(const char *name) {
  tn_entry entry = tn_enter();
  int number = tn_device_find(name);
  tin_status status = number < 0 ? tn_failure("device_synchronize") : tn_device_synchronize(number);
  tn_leave(entry);
  return status;
}

void tin_device_trim(void) {
  tn_entry entry = tn_enter();
  tn_allocator_trim();
  tn_leave(entry);
}
