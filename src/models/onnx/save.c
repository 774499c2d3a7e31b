/* Writes a model again: its file's skeleton, with each tensor as it is now. */
#include "models/onnx/model.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pb_encode.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LEAST_EXTERNAL_BYTES = 1024, EXTERNAL_ALIGNMENT = 4096 };

typedef struct writer {
  const tn_onnx_file *file;
  size_t *sizes;        /* of the message that each mark starts */
  const char *location; /* of the external data, or NULL if there is none */
  FILE *external;       /* NULL while only sizes are worked out */
  size_t external_size;
  bool has_reported; /* a failure other than one to write */
} writer;

static bool write_bytes(pb_ostream_t *stream, const pb_byte_t *bytes, size_t count) {
  return fwrite(bytes, 1, count, stream->state) == count;
}

static bool write_int(pb_ostream_t *stream, uint32_t number, uint64_t value) {
  return pb_encode_tag(stream, PB_WT_VARINT, number) && pb_encode_varint(stream, value);
}

static bool write_length(pb_ostream_t *stream, uint32_t number, size_t length) {
  return pb_encode_tag(stream, PB_WT_STRING, number) && pb_encode_varint(stream, length);
}

static bool write_text(pb_ostream_t *stream, uint32_t number, const char *text) {
  return write_length(stream, number, strlen(text)) && pb_write(stream, (const pb_byte_t *)text, strlen(text));
}

static bool write_entry(pb_ostream_t *stream, const char *key, const char *text) {
  pb_ostream_t sizing = PB_OSTREAM_SIZING;
  return write_text(&sizing, 1, key) && write_text(&sizing, 2, text) &&
         write_length(stream, 13, sizing.bytes_written) && write_text(stream, 1, key) && write_text(stream, 2, text);
}

static bool write_number_entry(pb_ostream_t *stream, const char *key, size_t number) {
  char text[24];
  snprintf(text, sizeof text, "%zu", number);
  return write_entry(stream, key, text);
}

static bool write_data(writer *w, pb_ostream_t *stream, const tn_onnx_stored *stored, size_t size) {
  if (!stream->callback || !stored->value.tensor) return pb_write(stream, stored->bytes, size);
  void *bytes = tn_alloc(size, 1);
  tin_scope scope = tin_scope_begin();
  w->has_reported = !bytes || tin_read(tin_cast(stored->value.tensor, stored->value.dtype), bytes, size) != TIN_OK;
  tin_scope_end(scope);
  bool ok = !w->has_reported && pb_write(stream, bytes, size);
  tn_free(bytes);
  return ok;
}

/* The fields of a TensorProto. */
static bool write_tensor(writer *w, pb_ostream_t *stream, const tn_onnx_stored *stored) {
  size_t size = tn_onnx_stored_size(&stored->value);
  for (int i = 0; i < stored->value.rank; i++)
    if (!write_int(stream, 1, (uint64_t)stored->value.shape[i])) return false;
  if (!write_int(stream, 2, (uint64_t)stored->type) || (stored->name && !write_text(stream, 8, stored->name->text)))
    return false;
  if (!w->location || size < LEAST_EXTERNAL_BYTES)
    return write_length(stream, 9, size) && write_data(w, stream, stored, size);

  size_t offset = (w->external_size + EXTERNAL_ALIGNMENT - 1) / EXTERNAL_ALIGNMENT * EXTERNAL_ALIGNMENT;
  w->external_size = offset + size;
  if (w->external && (fseeko(w->external, (off_t)offset, SEEK_SET) != 0 ||
                      !write_data(w, &(pb_ostream_t){write_bytes, w->external, SIZE_MAX}, stored, size)))
    return false;
  return write_entry(stream, "location", w->location) && write_number_entry(stream, "offset", offset) &&
         write_number_entry(stream, "length", size) && write_int(stream, 14, 1);
}

/* Writes from `*position` in the skeleton to the end of the message that is open at mark `*next`. A stream with no
 * callback only counts; such a pass comes first, and finds the sizes that the second writes. */
static bool write_message(writer *w, pb_ostream_t *stream, size_t *position, int *next) {
  const tn_onnx_file *file = w->file;
  for (;;) {
    int index = (*next)++;
    tn_onnx_mark mark =
        index < file->marks.count ? file->marks.at[index] : (tn_onnx_mark){TN_ONNX_MESSAGE_END, file->skeleton.length};
    if (!pb_write(stream, (const pb_byte_t *)file->skeleton.at + *position, mark.position - *position)) return false;
    *position = mark.position + mark.skipped;
    if (mark.kind == TN_ONNX_MESSAGE_END) return true;

    if (stream->callback && !pb_encode_varint(stream, w->sizes[index])) return false;
    size_t start = stream->bytes_written;
    if (mark.stored ? !write_tensor(w, stream, mark.stored) : !write_message(w, stream, position, next)) return false;
    w->sizes[index] = stream->bytes_written - start;
    if (!stream->callback && !pb_encode_varint(stream, w->sizes[index])) return false;
  }
}

static bool write_model(writer *w, pb_ostream_t *stream) {
  w->external_size = 0;
  return write_message(w, stream, &(size_t){0}, &(int){0});
}

/* A file that takes the place of `path` once it is whole. */
typedef struct draft {
  char path[PATH_MAX], temporary[PATH_MAX + 48];
  FILE *stream;
} draft;

static bool open_draft(draft *d) {
  snprintf(d->temporary, sizeof d->temporary, "%s.%ld.%p.tmp", d->path, (long)getpid(), (void *)d);
  struct stat old;
  bool replaces = stat(d->path, &old) == 0;
  int descriptor = open(d->temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, replaces ? old.st_mode & 0777 : 0666);
  if (descriptor >= 0 && !(d->stream = fdopen(descriptor, "wb"))) close(descriptor), unlink(d->temporary);
  return d->stream;
}

static bool flush_draft(draft *d) { return !d->stream || (fflush(d->stream) == 0 && fsync(fileno(d->stream)) == 0); }

static bool close_draft(draft *d, bool keeps) {
  if (!d->stream) return keeps;
  int cause = errno;
  fclose(d->stream);
  if (keeps && rename(d->temporary, d->path) == 0) return true;
  cause = keeps ? errno : cause;
  unlink(d->temporary);
  errno = cause;
  return false;
}

/* External data takes a name that is not in use, since the old model needs the old data until it is replaced. */
static bool name_external_data(const char *path, draft *d) {
  errno = ENAMETOOLONG;
  if (snprintf(d->path, PATH_MAX, "%s.data", path) >= PATH_MAX) return false;
  for (int number = 2; access(d->path, F_OK) == 0; number++)
    if (snprintf(d->path, PATH_MAX, "%s.data%d", path, number) >= PATH_MAX) return false;
  return true;
}

static bool write_files(writer *w, const char *path) {
  draft model = {0}, data = {0};
  pb_ostream_t sizing = PB_OSTREAM_SIZING;
  errno = ENAMETOOLONG;
  bool ok = snprintf(model.path, PATH_MAX, "%s", path) < PATH_MAX && write_model(w, &sizing);
  if (ok && sizing.bytes_written > INT32_MAX) { /* the most that protobuf's own readers take */
    ok = name_external_data(path, &data) && open_draft(&data);
    w->location = strrchr(data.path, '/') ? strrchr(data.path, '/') + 1 : data.path;
    ok = ok && write_model(w, &sizing);
    w->external = data.stream;
  }
  ok = ok && open_draft(&model) && write_model(w, &(pb_ostream_t){write_bytes, model.stream, SIZE_MAX}) &&
       flush_draft(&data) && flush_draft(&model);
  w->location = NULL;
  return close_draft(&model, close_draft(&data, ok));
}

tin_status tin_onnx_save(tin_onnx *model, const char *path) {
  if (!model || !path) return tn_failure("onnx_save");
  for (int i = 0; i < model->file.stored.count; i++)
    if (model->file.stored.at[i]->value.dtype == TIN_AUTO)
      return tin_fail(TIN_ERR_UNSUPPORTED, "ONNX: cannot save a tensor of element type %lld",
                      (long long)model->file.stored.at[i]->type);
  writer w = {&model->file, TN_NEW(size_t, model->file.marks.count)};
  if (!w.sizes) return tn_failure("onnx_save");
  bool ok = write_files(&w, path);
  if (!ok && !w.has_reported) tin_fail(TIN_ERR_IO, "ONNX: cannot write %s: %s", path, strerror(errno));
  tn_free(w.sizes);
  return ok ? TIN_OK : tn_failure("onnx_save");
}
