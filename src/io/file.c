/* Reading goes through a descriptor, never through a mapping, which would kill the process if the file were shortened.
 * The file's size and time of change tell whether it is still what was opened. */
#include "io/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/containers.h"
#include "base/system.h"
#include "tensor/tensor.h"

enum { FIRST_FETCH = 1 << 16 };

static void destroy_file(tn_object *object) {
  tn_file *file = (tn_file *)object;
  if (file->kind != TN_FILE_MAPPED)
    tn_free(file->data);
  else if (file->data)
    munmap(file->data, file->size);
  if (file->descriptor >= 0) close(file->descriptor);
  tn_free(file->path);
  tn_free(file);
}

static tn_file *new_file(const char *path, tn_file_kind kind) {
  static const tn_class file_class = {"file", destroy_file};
  tn_entry entry = tn_enter();
  tn_file *file = tn_object_new(&file_class, sizeof(tn_file));
  if (file) file->descriptor = -1;
  file = tn_to_scope(file);
  tn_leave(entry);
  if (!file || !(file->path = tn_strdup(path))) return NULL;
  file->kind = kind;
  return file;
}

tin_status tn_file_refuse(const tn_file *file, const char *format, ...) {
  char cause[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(cause, sizeof cause, format, arguments);
  va_end(arguments);
  return tin_fail(TIN_ERR_FORMAT, "%s: %s", file->path, cause);
}

/* Opening. */

static tin_status measure(tn_file *file) {
  struct stat facts;
  if (fstat(file->descriptor, &facts) != 0) return tin_fail(TIN_ERR_IO, "cannot read %s: %m", file->path);
  if (!S_ISREG(facts.st_mode)) return tin_fail(TIN_ERR_IO, "cannot read %s: it is not a regular file", file->path);
  if (facts.st_size == 0) return tn_file_refuse(file, "the file is empty");
  file->size = (size_t)facts.st_size;
  file->modified = tn_modification_time(&facts);
  return TIN_OK;
}

static tin_status map(tn_file *file) {
  void *data = mmap(NULL, file->size, PROT_READ, MAP_PRIVATE, file->descriptor, 0);
  if (data == MAP_FAILED)
    return tin_fail(errno == ENOMEM ? TIN_ERR_MEMORY : TIN_ERR_IO, "cannot map %s: %m", file->path);
  file->data = data;
  file->fetched = file->size;
  close(file->descriptor);
  file->descriptor = -1;
  return TIN_OK;
}

tn_file *tn_file_open(const char *path, tn_file_kind kind) {
  tn_file *file = new_file(path, kind);
  if (!file) return NULL;
  file->descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe must not make this wait */
  if (file->descriptor < 0) return tn_fail(TIN_ERR_IO, "cannot open %s: %m", path);
  return measure(file) == TIN_OK && (kind != TN_FILE_MAPPED || map(file) == TIN_OK) ? file : NULL;
}

tn_file *tn_file_open_beside(const tn_file *file, const char *name) {
  const char *slash = strrchr(file->path, '/');
  tn_text path = {0};
  tn_text_add(&path, "%.*s%s", slash ? (int)(slash + 1 - file->path) : 0, file->path, name);
  tn_file *other = path.failed ? NULL : tn_file_open(path.at, file->kind);
  tn_text_free(&path);
  return other;
}

tn_file *tn_file_of_bytes(const char *op, tin_tensor *bytes) {
  int64_t size;
  if (!tn_check_tensor(op, bytes) || tin_dim_value(tin_numel(bytes), &size) != TIN_OK) return NULL;
  if (tin_dtype_of(bytes) != TIN_UINT8)
    return tn_fail(TIN_ERR_TYPE, "%s: the bytes must be uint8, not %s", op, tin_dtype_name(tin_dtype_of(bytes)));
  tn_file *file = new_file(op, TN_FILE_IN_MEMORY);
  if (!file || !(file->data = tn_alloc_aligned((size_t)size))) return NULL;
  file->size = file->fetched = (size_t)size;
  return tin_read(bytes, file->data, file->size) == TIN_OK ? file : NULL;
}

/* Files are stamped by a clock that moves in ticks, so a second write within the tick of the first would not show. */
void tn_file_settle(tn_file *file) {
  if (file->kind != TN_FILE_READ) return;
  tn_free(file->data);
  file->data = NULL;
  file->fetched = 0;
  struct timespec now, tick;
  clock_getres(tn_file_clock(), &tick);
  for (int waits = 0; waits < 3 && clock_gettime(tn_file_clock(), &now) == 0; waits++)
    if (now.tv_sec == file->modified.tv_sec && now.tv_nsec <= file->modified.tv_nsec) nanosleep(&tick, NULL);
}

/* Reading. */

static bool is_unchanged(const tn_file *file) {
  struct stat facts;
  return fstat(file->descriptor, &facts) == 0 && (size_t)facts.st_size == file->size &&
         tn_modification_time(&facts).tv_sec == file->modified.tv_sec &&
         tn_modification_time(&facts).tv_nsec == file->modified.tv_nsec;
}

static tin_status read_at(const tn_file *file, uint64_t offset, uint8_t *to, size_t bytes) {
  size_t done = 0;
  for (ssize_t count = 1; done < bytes && count != 0; done += (size_t)TN_MAX(count, 0)) {
    count = pread(file->descriptor, to + done, bytes - done, (off_t)(offset + done));
    if (count < 0 && errno != EINTR) return tin_fail(TIN_ERR_IO, "cannot read %s: %m", file->path);
  }
  if (done == bytes && is_unchanged(file)) return TIN_OK;
  return tin_fail(TIN_ERR_IO, "%s has changed since it was opened; load it again", file->path);
}

tin_status tn_file_fetch(tn_file *file, size_t end) {
  if (end <= file->fetched) return TIN_OK;
  end = TN_MIN(TN_MAX(end, 2 * file->fetched + FIRST_FETCH), file->size);
  uint8_t *grown = tn_realloc(file->data, end, 1);
  if (!grown) return TIN_ERR_MEMORY;
  file->data = grown;
  TN_TRY(read_at(file, file->fetched, grown + file->fetched, end - file->fetched));
  file->fetched = end;
  return TIN_OK;
}

typedef struct place {
  const tn_file *file;
  uint64_t offset;
} place;

static tin_status read_place(const void *context, void *to, size_t bytes) {
  const place *from = context;
  return read_at(from->file, from->offset, to, bytes);
}

tin_tensor *tn_file_tensor(tn_file *file, uint64_t offset, const tin_dim *shape, int rank, tin_dtype dtype) {
  if (file->kind == TN_FILE_READ) return tn_from_reader(read_place, &(place){file, offset}, shape, rank, dtype);
  uint8_t *data = file->data + offset;
  if (file->kind == TN_FILE_IN_MEMORY || (uintptr_t)data % (uintptr_t)tin_dtype_size(dtype) != 0)
    return tin_from_data(data, shape, rank, dtype, "CPU");
  tin_tensor *x = tin_from_memory(data, shape, rank, dtype, "CPU", false, tin_release, file);
  if (x) tin_retain(file);
  tn_mark_mapped(x);
  return x;
}
