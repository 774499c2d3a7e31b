/* The tensors of a file: their element types, their data, and external data. */
#include "models/onnx/file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_READS = 4 }; /* how often tensors may share the bytes of an external file, on average */

/* By TensorProto.DataType. */
static const struct {
  tin_dtype dtype;
  int bits;
} element_types[] = {
    [1] = {TIN_FLOAT32},      [2] = {TIN_UINT8},     [3] = {TIN_INT8},         [4] = {TIN_UINT16},
    [5] = {TIN_INT16},        [6] = {TIN_INT32},     [7] = {TIN_INT64},        [9] = {TIN_BOOL},
    [10] = {TIN_FLOAT16},     [11] = {TIN_FLOAT64},  [12] = {TIN_UINT32},      [13] = {TIN_UINT64},
    [16] = {TIN_BFLOAT16},    [17] = {TIN_FP8E4M3},  [18] = {TIN_FP8E4M3FNUZ}, [19] = {TIN_FP8E5M2},
    [20] = {TIN_FP8E5M2FNUZ}, [21] = {TIN_UINT8, 4}, [22] = {TIN_INT8, 4},     [25] = {TIN_UINT8, 2},
    [26] = {TIN_INT8, 2},
};

tin_dtype tn_onnx_dtype(int64_t type, int *bits) {
  if (type < 0 || type >= TN_COUNT(element_types)) type = 0;
  *bits = element_types[type].bits;
  return element_types[type].dtype;
}

size_t tn_onnx_stored_size(const tn_onnx_value *value) {
  size_t count = 1;
  for (int i = 0; i < value->rank; i++) count *= (size_t)value->shape[i];
  return value->bits ? (count * (size_t)value->bits + 7) / 8 : count * (size_t)tin_dtype_size(value->dtype);
}

/* External data. */

static const char *external_field(const tn_onnx_contents *contents, const char *key) {
  for (int i = 0; i < contents->external.count; i++)
    if (strcmp(contents->external.at[i].key, key) == 0) return contents->external.at[i].text;
  return NULL;
}

/* Leaves `*number` as it is if there is no such field. */
static bool external_number(const tn_onnx_contents *contents, const char *key, uint64_t *number) {
  const char *text = external_field(contents, key);
  char *end;
  if (!text) return true;
  *number = strtoull(text, &end, 10);
  if (*text >= '0' && *text <= '9' && !*end) return true;
  return tn_fail(TIN_ERR_FORMAT, "the %s of external data is \"%.40s\", which is no number", key, text);
}

static bool lies_in(const char *real_path, const char *folder) {
  char real_folder[PATH_MAX];
  if (!folder || !realpath(folder, real_folder)) return false;
  size_t length = strlen(real_folder);
  return strncmp(real_path, real_folder, length) == 0 && (length == 1 || real_path[length] == '/');
}

static bool climbs_out(const char *location) {
  int depth = 0;
  for (const char *part = location; *part && depth >= 0; part += strspn(part, "/")) {
    size_t length = strcspn(part, "/");
    depth += length == 2 && part[0] == '.' && part[1] == '.' ? -1 : length == 1 && part[0] == '.' ? 0 : 1;
    part += length;
  }
  return depth < 0 || *location == '/';
}

/* A link may lead to where the model's own file really lies, as those of Hugging Face's cache do. */
static bool locate(const tn_onnx_source *source, const char *location, char *real_path) {
  char path[PATH_MAX];
  if (!location) return tn_fail(TIN_ERR_FORMAT, "external data has no location");
  if (!source->folder) return tn_fail(TIN_ERR_FORMAT, "the model has external data, so it must be loaded by its path");
  if (!climbs_out(location)) {
    errno = ENAMETOOLONG;
    if (snprintf(path, sizeof path, "%s/%s", source->folder, location) >= PATH_MAX || !realpath(path, real_path))
      return tn_fail(TIN_ERR_IO, "cannot open the external data %s: %s", location, strerror(errno));
    if (lies_in(real_path, source->folder) || lies_in(real_path, source->target_folder)) return true;
  }
  return tn_fail(TIN_ERR_FORMAT, "the external data %s lies outside the model's folder", location);
}

/* Without this, a small model could name the same bytes until memory ran out. */
static bool count_read(tn_onnx_file *file, tn_onnx_source *source, const struct stat *status, size_t size) {
  int i = 0;
  const struct tn_onnx_external_file *known = source->external_files.at;
  while (i < source->external_files.count &&
         (known[i].device != (uint64_t)status->st_dev || known[i].inode != status->st_ino))
    i++;
  if (i == source->external_files.count &&
      !TN_ONNX_PUSH(file, &source->external_files,
                    (struct tn_onnx_external_file){(uint64_t)status->st_dev, status->st_ino}))
    return false;
  if ((source->external_files.at[i].bytes_read += size) <= MOST_READS * (uint64_t)status->st_size) return true;
  return tn_fail(TIN_ERR_FORMAT, "its tensors take over %d times the bytes of their external file", MOST_READS);
}

static bool read_range(int descriptor, uint64_t offset, size_t size, tn_text *bytes) {
  tn_free(bytes->at);
  *bytes = (tn_text){tn_alloc(size, 1)};
  while (bytes->at && bytes->length < size) {
    ssize_t count = pread(descriptor, bytes->at + bytes->length, size - bytes->length, (off_t)(offset + bytes->length));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0)
      return tn_fail(TIN_ERR_IO, "cannot read external data: %s", count ? strerror(errno) : "it has shrunk");
    bytes->length += (size_t)count;
  }
  return bytes->at;
}

static bool read_external(tn_onnx_file *file, tn_onnx_source *source, tn_onnx_contents *contents, size_t size) {
  const char *location = external_field(contents, "location");
  char path[PATH_MAX];
  uint64_t offset = 0, length = size;
  if (!locate(source, location, path) || !external_number(contents, "offset", &offset) ||
      !external_number(contents, "length", &length))
    return false;
  if (length != size && length != 0)
    return tn_fail(TIN_ERR_FORMAT, "a tensor of %zu bytes has %" PRIu64 " in %s", size, length, location);
  int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOFOLLOW);
  if (descriptor < 0) return tn_fail(TIN_ERR_IO, "cannot open the external data %s: %s", location, strerror(errno));
  struct stat status;
  bool ok = fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode) && offset <= (uint64_t)status.st_size &&
            size <= (uint64_t)status.st_size - offset;
  if (!ok)
    tn_fail(TIN_ERR_FORMAT, "the external data %s is cut short: it lacks %zu bytes at %" PRIu64, location, size,
            offset);
  ok = ok && count_read(file, source, &status, size) && read_range(descriptor, offset, size, &contents->bytes);
  close(descriptor);
  return ok;
}

/* Values. */

/* Each integer of the typed fields holds the bits of one element, or one byte of packed ones. */
static void narrow_varints(tn_text *varints, size_t item_size) {
  size_t count = varints->length / sizeof(uint64_t);
  for (size_t i = 0; i < count; i++)
    memmove(varints->at + i * item_size, varints->at + i * sizeof(uint64_t), item_size);
  varints->length = count * item_size;
}

static tin_scalar load_element(const tn_onnx_value *value, const uint8_t *bytes, int index) {
  if (!value->bits) return tin_scalar_load(value->dtype, bytes, index);
  int bit = index * value->bits, range = 1 << value->bits, field = bytes[bit / 8] >> bit % 8 & (range - 1);
  return (tin_scalar){.i = value->dtype == TIN_INT8 && field >= range / 2 ? field - range : field};
}

static bool make_host_value(tn_onnx_file *file, const tn_text *data, tn_onnx_stored *stored) {
  tn_onnx_value *value = &stored->value;
  tn_onnx_dims shape = tn_onnx_dims_of(value->shape, value->rank);
  value->count = (int)tn_onnx_product(&shape, 0, shape.count);
  tin_scalar *numbers = TN_ONNX_NEW(file, tin_scalar, value->count);
  if (!numbers || !(stored->bytes = TN_ONNX_NEW(file, char, data->length))) return false;
  if (data->length) memcpy(stored->bytes, data->at, data->length);
  for (int i = 0; i < value->count; i++) numbers[i] = load_element(value, stored->bytes, i);
  value->numbers = numbers;
  return true;
}

static bool make_tensor(const tn_text *data, const char *device, tn_onnx_value *value) {
  tin_scope scope = tin_scope_begin();
  const char *bytes = data->at ? data->at : "";
  value->tensor = tin_retain(value->bits ? tin_from_data(bytes, TIN_DIMS((tin_dim)data->length), value->dtype, device)
                                         : tin_from_data(bytes, value->shape, value->rank, value->dtype, device));
  tin_scope_end(scope);
  return value->tensor;
}

static bool is_possible(const tn_onnx_dims *shape) {
  int64_t count = 1;
  for (int i = 0; i < shape->count; i++)
    if (shape->at[i] < 0 || __builtin_mul_overflow(count, TN_MAX(shape->at[i], 1), &count)) return false;
  return shape->count <= TIN_MAX_RANK && count < (int64_t)1 << 56;
}

bool tn_onnx_make_stored(tn_onnx_file *file, tn_onnx_source *source, tn_onnx_contents *contents,
                         tn_onnx_stored *stored) {
  tn_onnx_value *value = &stored->value;
  const char *name = stored->name ? stored->name->text : "of a node";
  value->dtype = tn_onnx_dtype(stored->type, &value->bits);
  if (value->dtype == TIN_AUTO) return true;
  if (!is_possible(&contents->shape)) return tn_fail(TIN_ERR_FORMAT, "the tensor %s has an impossible shape", name);
  tin_dim *shape = TN_ONNX_NEW(file, tin_dim, value->rank = contents->shape.count);
  if (!shape) return false;
  value->shape = memcpy(shape, contents->shape.at, (size_t)value->rank * sizeof *shape);

  size_t size = tn_onnx_stored_size(value);
  if (contents->is_external && !read_external(file, source, contents, size)) return false;
  narrow_varints(&contents->varints, (size_t)tin_dtype_size(value->dtype));
  tn_text *data = contents->bytes.length ? &contents->bytes : &contents->varints;
  if (data->length != size)
    return tn_fail(TIN_ERR_FORMAT, "the tensor %s has %zu bytes, where its shape takes %zu", name, data->length, size);
  if (value->dtype == TIN_BOOL)
    for (size_t i = 0; i < size; i++) data->at[i] = data->at[i] != 0;
  if (tn_onnx_is_small(value->shape, value->rank, TN_ONNX_HOST_LIMIT)) return make_host_value(file, data, stored);
  return make_tensor(data, source->device, value);
}
