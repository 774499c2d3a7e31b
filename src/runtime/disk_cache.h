/* Compiled code kept between runs, under $XDG_CACHE_HOME/tinsmith (or ~/.cache/tinsmith).
 *
 * The cache only ever saves time. An entry that is missing, damaged or of another format is a miss, a write that cannot
 * be done is dropped, and neither records an error. It is off with CACHELEVEL=0, and where another user could write to
 * the folder. Entries appear whole or not at all, and the least recently used go when the folder outgrows CACHE_MB.
 *
 * A key must cover all that its entry depends on: source, compiler, flags and hardware. Any thread may call these, with
 * or without the library's lock. */
#ifndef TN_DISK_CACHE_H
#define TN_DISK_CACHE_H

#include "base/containers.h"

#include <limits.h>

typedef struct tn_path {
  char text[PATH_MAX];
} tn_path;

/* The bytes stored under `key`, followed by a NUL, for the caller to tn_free; NULL for a miss. */
void *tn_cache_read(tn_digest key, size_t *length);
void tn_cache_write(tn_digest key, const void *bytes, size_t length);

/* Checks the entry for `key` and gives the file that holds it, for dlopen: the stored bytes come first, and a trailer
 * that loaders ignore follows. Another process may remove the file at any time, so treat a failed load as a miss. */
bool tn_cache_find_file(tn_digest key, tn_path *path);
/* Stores the contents of the file at `path`, and leaves that file alone. */
void tn_cache_write_file(tn_digest key, const char *path);

/* Makes an empty folder that only this user can enter, for a compiler's files: in the cache if that has room, else
 * under $TMPDIR. Fails with TIN_ERR_IO. */
tin_status tn_scratch_make(tn_path *folder);
/* Removes such a folder and the files in it. */
void tn_scratch_remove(const tn_path *folder);

#endif
