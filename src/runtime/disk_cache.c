/* The disk cache: one file for each key, written under a temporary name and renamed into place.
 *
 * A file is its bytes and then a trailer with their length and checksum. The checksum also covers the key, so a file
 * under the wrong name is a miss. Nothing is synced: a file that a crash cuts short fails its checksum. Reading an
 * entry sets its modification time, which orders eviction. */
#include "runtime/disk_cache.h"
#include "base/system.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

#define ENTRY_FORMAT "tincach1"
#define SCRATCH_PREFIX "scratch-"

enum {
  KEY_LENGTH = 32,           /* hex digits in an entry's name */
  ABANDONED_SECONDS = 86400, /* after which a scratch folder is taken to be a dead process's */
  SCRATCH_ROOM = 64 << 20,   /* the free bytes that a compiler should have */
  SWEEPS_PER_CAPACITY = 16,  /* how often the size is checked while the cache fills once */
};

typedef struct trailer {
  char format[8];
  uint64_t length;
  tn_digest checksum;
} trailer;

/* The folder. */

static bool join(tn_path *path, const char *folder, const char *name) {
  return (size_t)snprintf(path->text, sizeof(path->text), "%s/%s", folder, name) < sizeof(path->text);
}

static void make_folders(tn_path *path) {
  for (char *slash = strchr(path->text + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
    *slash = '\0';
    mkdir(path->text, 0700);
    *slash = '/';
  }
  mkdir(path->text, 0700);
}

/* Where each user has a group of their own, folders such as ~/.cache are often writable by that group. */
static bool others_can_write(const struct stat *status) {
  bool own_group = status->st_gid == getegid() && getegid() == geteuid();
  return status->st_mode & (own_group ? S_IWOTH : S_IWOTH | S_IWGRP);
}

/* Whoever can write to a folder above could swap ours for their own, unless that folder is sticky, as /tmp is. */
static bool ancestors_are_safe(tn_path path) {
  for (char *slash = strrchr(path.text, '/'); slash; slash = strrchr(path.text, '/')) {
    *slash = '\0';
    struct stat status;
    if (stat(slash == path.text ? "/" : path.text, &status) != 0) return false;
    if (status.st_uid != geteuid() && status.st_uid != 0) return false;
    if (others_can_write(&status) && !(status.st_mode & S_ISVTX)) return false;
  }
  return true;
}

/* Root's counts too, as when a cache was warmed while an image was built. */
static bool is_private(const struct stat *status) {
  return (status->st_uid == geteuid() || status->st_uid == 0) && !(status->st_mode & (S_IWGRP | S_IWOTH));
}

/* Gives the cache's folder, free of symbolic links, if it exists or can be made and is ours alone. */
static bool find_folder(tn_path *folder) {
  if (tn_option(TN_OPTION_CACHELEVEL) <= 0) return false;
  const char *caches = tn_secure_getenv("XDG_CACHE_HOME"), *home = tn_secure_getenv("HOME");
  tn_path wanted;
  bool named = caches && caches[0] == '/' ? join(&wanted, caches, "tinsmith")
                                          : home && home[0] == '/' && join(&wanted, home, ".cache/tinsmith");
  if (!named) return false;
  if (access(wanted.text, F_OK) != 0) make_folders(&wanted);

  struct stat status;
  return realpath(wanted.text, folder->text) && stat(folder->text, &status) == 0 && S_ISDIR(status.st_mode) &&
         is_private(&status) && ancestors_are_safe(*folder);
}

static bool entry_path(tn_path *path, const tn_path *folder, tn_digest key) {
  char name[KEY_LENGTH + 1];
  snprintf(name, sizeof(name), "%016" PRIx64 "%016" PRIx64, key.word[0], key.word[1]);
  return join(path, folder->text, name);
}

/* Reading. */

static trailer trailer_for(tn_digest key, const void *bytes, size_t length) {
  trailer end = {.length = length, .checksum = key};
  memcpy(end.format, ENTRY_FORMAT, sizeof(end.format));
  tn_digest_bytes(&end.checksum, bytes, length);
  return end;
}

static char *read_whole(FILE *file, struct stat *status) {
  if (fstat(fileno(file), status) != 0 || !S_ISREG(status->st_mode)) return NULL;
  size_t length = (size_t)status->st_size;
  bool muted = tn_mute_errors(true);
  char *bytes = tn_alloc_aligned(length);
  tn_mute_errors(muted);
  if (bytes && fread(bytes, 1, length, file) == length) return bytes;
  tn_free(bytes);
  return NULL;
}

static bool is_intact(tn_digest key, const char *bytes, size_t file_length) {
  if (file_length < sizeof(trailer)) return false;
  size_t length = file_length - sizeof(trailer);
  trailer expected = trailer_for(key, bytes, length);
  return memcmp(bytes + length, &expected, sizeof(expected)) == 0;
}

static void *read_entry(tn_digest key, tn_path *path, size_t *length) {
  tn_path folder;
  if (!find_folder(&folder) || !entry_path(path, &folder, key)) return NULL;
  FILE *file = fopen(path->text, "rbe");
  if (!file) return NULL;
  struct stat status;
  char *bytes = read_whole(file, &status);
  futimens(fileno(file), NULL);
  fclose(file);

  if (!bytes || !is_private(&status) || !is_intact(key, bytes, (size_t)status.st_size)) {
    tn_free(bytes);
    return NULL;
  }
  *length = (size_t)status.st_size - sizeof(trailer);
  bytes[*length] = '\0';
  return bytes;
}

void *tn_cache_read(tn_digest key, size_t *length) {
  tn_path path;
  return read_entry(key, &path, length);
}

bool tn_cache_find_file(tn_digest key, tn_path *path) {
  size_t length;
  void *bytes = read_entry(key, path, &length);
  bool found = bytes != NULL;
  tn_free(bytes);
  return found;
}

/* Keeping to the size cap. */

typedef struct stored_file {
  char name[KEY_LENGTH + 8]; /* an entry's, or that and the suffix of one being written */
  int64_t bytes;
  struct timespec used;
} stored_file;
typedef TN_LIST(stored_file) stored_files;

static int compare_by_use(const void *left, const void *right) {
  struct timespec a = ((const stored_file *)left)->used, b = ((const stored_file *)right)->used;
  if (a.tv_sec != b.tv_sec) return a.tv_sec < b.tv_sec ? -1 : 1;
  return (a.tv_nsec > b.tv_nsec) - (a.tv_nsec < b.tv_nsec);
}

static void remove_if_abandoned(const tn_path *folder, const char *name, const struct stat *status) {
  tn_path scratch;
  if (strncmp(name, SCRATCH_PREFIX, strlen(SCRATCH_PREFIX)) != 0) return;
  if (time(NULL) - status->st_mtime > ABANDONED_SECONDS && join(&scratch, folder->text, name))
    tn_scratch_remove(&scratch);
}

/* Lists the files that the cache made, and nothing that a user may have put beside them. Returns their bytes. */
static int64_t list_files(const tn_path *folder, DIR *listing, stored_files *files) {
  int64_t total = 0;
  for (struct dirent *item = readdir(listing); item; item = readdir(listing)) {
    struct stat status;
    if (fstatat(dirfd(listing), item->d_name, &status, AT_SYMLINK_NOFOLLOW) != 0) continue;
    if (S_ISDIR(status.st_mode)) remove_if_abandoned(folder, item->d_name, &status);

    stored_file file = {.bytes = status.st_size, .used = tn_modification_time(&status)};
    size_t length = strlen(item->d_name);
    bool ours = strspn(item->d_name, "0123456789abcdef") == KEY_LENGTH && length < sizeof(file.name);
    if (!ours || !S_ISREG(status.st_mode)) continue;
    memcpy(file.name, item->d_name, length);
    if (!TN_PUSH(files, file)) break;
    total += file.bytes;
  }
  return total;
}

static void evict_down_to(const tn_path *folder, int64_t limit) {
  DIR *listing = opendir(folder->text);
  if (!listing) return;
  stored_files files = {0};
  bool muted = tn_mute_errors(true);
  int64_t total = list_files(folder, listing, &files);
  tn_mute_errors(muted);

  if (files.count > 0) qsort(files.at, (size_t)files.count, sizeof(stored_file), compare_by_use);
  for (int i = 0; i < files.count && total > limit; i++) {
    unlinkat(dirfd(listing), files.at[i].name, 0);
    total -= files.at[i].bytes;
  }
  tn_free(files.at);
  closedir(listing);
}

/* Listing the folder is slow, so each sweep frees room for many writes. Returns false for what can never fit. */
static bool make_room(const tn_path *folder, int64_t bytes) {
  static _Atomic int64_t room, room_capacity;
  int64_t capacity = TN_MIN(TN_MAX(tn_option(TN_OPTION_CACHE_MB), 0), INT32_MAX) << 20;
  if (bytes > capacity) return false;
  bool same_capacity = atomic_exchange(&room_capacity, capacity) == capacity;
  if (same_capacity && atomic_fetch_sub(&room, bytes) >= bytes) return true;

  int64_t spare = capacity / SWEEPS_PER_CAPACITY;
  evict_down_to(folder, capacity - bytes - spare);
  room = TN_MIN(spare, capacity - bytes);
  return true;
}

/* Writing. */

static bool write_and_close(int descriptor, const void *bytes, size_t length, const trailer *end) {
  FILE *file = fdopen(descriptor, "wb");
  if (!file) {
    close(descriptor);
    return false;
  }
  bool written = fwrite(bytes, 1, length, file) == length && fwrite(end, sizeof(*end), 1, file) == 1;
  return fclose(file) == 0 && written;
}

void tn_cache_write(tn_digest key, const void *bytes, size_t length) {
  tn_path folder, path;
  if (!find_folder(&folder) || !entry_path(&path, &folder, key)) return;
  if (!make_room(&folder, (int64_t)(length + sizeof(trailer)))) return;

  char temporary[sizeof(path.text) + 8];
  snprintf(temporary, sizeof(temporary), "%s.XXXXXX", path.text);
  int descriptor = mkostemp(temporary, O_CLOEXEC);
  if (descriptor < 0) return;
  trailer end = trailer_for(key, bytes, length);
  if (!write_and_close(descriptor, bytes, length, &end) || rename(temporary, path.text) != 0) unlink(temporary);
}

void tn_cache_write_file(tn_digest key, const char *path) {
  FILE *file = fopen(path, "rbe");
  if (!file) return;
  struct stat status;
  char *bytes = read_whole(file, &status);
  fclose(file);
  if (bytes) tn_cache_write(key, bytes, (size_t)status.st_size);
  tn_free(bytes);
}

/* Scratch folders. */

static bool has_room_for_code(const char *folder) {
  struct statvfs disk;
  return statvfs(folder, &disk) == 0 && tn_may_hold_code(folder) && disk.f_bavail * disk.f_frsize >= SCRATCH_ROOM;
}

tin_status tn_scratch_make(tn_path *folder) {
  tn_path cache;
  if (find_folder(&cache) && has_room_for_code(cache.text) && join(folder, cache.text, SCRATCH_PREFIX "XXXXXX") &&
      mkdtemp(folder->text))
    return TIN_OK;

  const char *temporary = tn_secure_getenv("TMPDIR");
  tn_path parent;
  if (!temporary || !realpath(temporary, parent.text)) strcpy(parent.text, P_tmpdir);
  if (!join(folder, parent.text, "tinsmith-XXXXXX") || !ancestors_are_safe(*folder))
    return tin_fail(TIN_ERR_IO, "cannot compile in %s: another user can write to it; set TMPDIR", parent.text);
  if (!mkdtemp(folder->text))
    return tin_fail(TIN_ERR_IO, "cannot make a folder in %s: %s; set TMPDIR", parent.text, strerror(errno));
  return TIN_OK;
}

void tn_scratch_remove(const tn_path *folder) {
  DIR *listing = opendir(folder->text);
  if (!listing) return;
  for (struct dirent *item = readdir(listing); item; item = readdir(listing)) unlinkat(dirfd(listing), item->d_name, 0);
  closedir(listing);
  rmdir(folder->text);
}
