/* A draft beside the target, synced and then renamed. */
#include "io/replace.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static tin_status cannot_write(const char *path) { return tin_fail(TIN_ERR_IO, "cannot write %s: %m", path); }

/* Creates a file of a new name in the folder of `target`. Unlike mkstemp, this lets the umask set its mode. */
static FILE *create_beside(const char *target, char *draft, size_t capacity) {
  const char *slash = strrchr(target, '/');
  for (int attempt = 0;; attempt++) {
    snprintf(draft, capacity, "%.*s.tinsmith-%d-%d.part", slash ? (int)(slash + 1 - target) : 0, target, (int)getpid(),
             attempt);
    FILE *stream = fopen(draft, "wxe");
    if (stream || errno != EEXIST) return stream;
  }
}

tin_status tn_replace_file(const char *path, tin_status (*fill)(FILE *stream, const void *context),
                           const void *context) {
  /* A link stays a link, and the file that it names is replaced. */
  char resolved[PATH_MAX], draft[PATH_MAX + 64];
  const char *target = realpath(path, resolved) ? resolved : path;
  struct stat old;
  bool exists = stat(target, &old) == 0;
  if (exists && !S_ISREG(old.st_mode)) return tin_fail(TIN_ERR_IO, "cannot write %s: it is not a regular file", path);
  if (exists && access(target, W_OK) != 0) return cannot_write(path);

  FILE *stream = create_beside(target, draft, sizeof draft);
  if (!stream) return cannot_write(path);
  if (exists) fchmod(fileno(stream), old.st_mode & 0777);
  tin_status status = fill(stream, context);
  if (status == TIN_OK && (ferror(stream) || fflush(stream) != 0 || fsync(fileno(stream)) != 0))
    status = cannot_write(path);
  if (fclose(stream) != 0 && status == TIN_OK) status = cannot_write(path);
  if (status == TIN_OK && rename(draft, target) != 0) status = cannot_write(path);
  if (status != TIN_OK) unlink(draft);
  return status;
}
