/* A machine often has several copies of a library. They are tried in this order: the one that the loader gives, those
 * in LD_LIBRARY_PATH, in the folders that the program has added, and in the toolkits. */
#include "backend/cuda/libraries.h"

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/base.h"
#include "base/system.h"
#include "tinsmith/device.h"

enum { OLDEST_MAJOR = 12 };

typedef struct folder {
  struct folder *_Atomic next;
  char path[];
} folder;

static folder *_Atomic added_folders; /* only grows, under the library's lock, and is read without it */

tin_status tin_add_library_folder(const char *path) {
  if (!path) return tin_fail(TIN_ERR_VALUE, "add_library_folder: the path is NULL");
  folder *added = tn_alloc(1, sizeof(folder) + strlen(path) + 1);
  if (!added) return TIN_ERR_MEMORY;
  memcpy(added->path, path, strlen(path) + 1);
  tn_entry entry = tn_enter();
  folder *_Atomic *end = &added_folders;
  while (*end) end = &(*end)->next;
  *end = added;
  tn_leave(entry);
  return TIN_OK;
}

typedef struct library_search {
  const char *file;
  tn_library_test *accepts;
  void *context, *found;
} library_search;

/* Tries the folder that is the first `length` characters of `path`, and then `below`. */
static void try_folder(library_search *s, const char *path, size_t length, const char *below) {
  char file[PATH_MAX];
  if (s->found || snprintf(file, sizeof file, "%.*s%s%s", (int)length, path, below, s->file) >= PATH_MAX) return;
  void *library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
  if (library && (!s->accepts || s->accepts(library, s->context)))
    s->found = library;
  else if (library)
    dlclose(library);
}

static void try_listed(library_search *s, const char *variable, const char *below) {
  for (const char *at = tn_secure_getenv(variable); at && *at; at += *at == ':') {
    size_t length = strcspn(at, ":");
    if (length > 0) try_folder(s, at, length, below);
    at += length;
  }
}

void *tn_cuda_find_library(const char *file, tn_library_test *accepts, void *context) {
  library_search s = {file, accepts, context};
  try_folder(&s, "", 0, "");
  try_listed(&s, "LD_LIBRARY_PATH", "/");
  for (const folder *f = added_folders; f; f = f->next) try_folder(&s, f->path, strlen(f->path), "/");
  try_listed(&s, "CUDA_HOME", "/lib64/");
  glob_t toolkits = {0};
  if (!s.found) glob("/usr/local/cuda*", 0, NULL, &toolkits);
  for (size_t i = 0; i < toolkits.gl_pathc; i++)
    try_folder(&s, toolkits.gl_pathv[i], strlen(toolkits.gl_pathv[i]), "/lib64/");
  globfree(&toolkits);
  return s.found;
}

void *tn_cuda_find_release(const char *stem, int newest_major, tn_library_test *accepts, void *context) {
  void *library = NULL;
  for (int major = newest_major; major >= OLDEST_MAJOR && !library; major--) {
    char file[64];
    snprintf(file, sizeof file, "lib%s.so.%d", stem, major);
    library = tn_cuda_find_library(file, accepts, context);
  }
  return library;
}
