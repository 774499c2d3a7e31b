/* NumPy's .npy files: a magic word and a version, the length of a header, the header as a Python dictionary, and the
 * elements. */
#include <stdlib.h>
#include <string.h>

#include "base/containers.h"
#include "io/file.h"
#include "io/replace.h"
#include "tinsmith.h"

#define MAGIC "\x93NUMPY"
enum { MAGIC_BYTES = 6, LONGEST_HEADER = 1 << 16, ALIGNMENT = 64 };

static const char *const codes[TIN_DTYPE_COUNT] = {
    [TIN_BOOL] = "b1",    [TIN_INT8] = "i1",    [TIN_UINT8] = "u1",     [TIN_INT16] = "i2",      [TIN_UINT16] = "u2",
    [TIN_INT32] = "i4",   [TIN_UINT32] = "u4",  [TIN_INT64] = "i8",     [TIN_UINT64] = "u8",     [TIN_FLOAT16] = "f2",
    [TIN_FLOAT32] = "f4", [TIN_FLOAT64] = "f8", [TIN_COMPLEX64] = "c8", [TIN_COMPLEX128] = "c16"};

typedef struct npy_header {
  tin_dtype dtype;
  bool is_big_endian, is_column_major;
  tin_dim shape[TIN_MAX_RANK];
  int rank;
  size_t start, bytes; /* of the elements */
} npy_header;

/* Where the value of `key` starts, or "". */
static const char *find_value(const char *text, const char *key) {
  const char *at = strstr(text, key);
  return at ? at + strlen(key) + strspn(at + strlen(key), "'\": ") : "";
}

static tin_status parse_dtype(const tn_file *file, const char *value, npy_header *header) {
  int length = (int)strcspn(value, "'\"");
  header->is_big_endian = *value == '>';
  for (int i = 0; length > 1 && strchr("<>|=", *value) && i < TIN_DTYPE_COUNT; i++)
    if (codes[i] && (int)strlen(codes[i]) == length - 1 && strncmp(value + 1, codes[i], (size_t)length - 1) == 0)
      header->dtype = (tin_dtype)i;
  if (header->dtype != TIN_AUTO) return TIN_OK;
  return tn_file_refuse(file, "it holds no plain numbers, but objects, text, dates, records or long doubles");
}

static tin_status parse_shape(const tn_file *file, const char *at, npy_header *header) {
  if (*at++ != '(') return tn_file_refuse(file, "its header has no shape");
  header->bytes = (size_t)tin_dtype_size(header->dtype);
  for (char *end; *(at += strspn(at, " ,L")) != ')'; at = end) {
    long long size = strtoll(at, &end, 10);
    if (end == at || size < 0 || size > INT64_MAX / 16 || header->rank == TIN_MAX_RANK ||
        __builtin_mul_overflow(header->bytes, size, &header->bytes))
      return tn_file_refuse(file, "its shape is damaged, or has over %d axes", TIN_MAX_RANK);
    header->shape[header->rank++] = size;
  }
  return TIN_OK;
}

static tin_status read_header(tn_file *file, npy_header *header) {
  TN_TRY(tn_file_fetch(file, TN_MIN(file->size, LONGEST_HEADER)));
  const uint8_t *data = file->data;
  if (file->size >= 2 && memcmp(data, "PK", 2) == 0)
    return tn_file_refuse(file, "this is an archive, as numpy.savez writes; save each array with numpy.save");
  if (file->size < 12 || memcmp(data, MAGIC, MAGIC_BYTES) != 0) return tn_file_refuse(file, "this is not a .npy file");
  if (data[6] < 1 || data[6] > 3) return tn_file_refuse(file, "version %d of the .npy format is unknown", data[6]);
  size_t length = 0, start = data[6] == 1 ? 10 : 12;
  memcpy(&length, data + 8, start - 8);
  header->start = start + length;
  if (header->start > TN_MIN(file->size, LONGEST_HEADER))
    return tn_file_refuse(file, "its header is cut off or too long");
  char *text = TN_SCRATCH(char, length + 1);
  if (!text) return TIN_ERR_MEMORY;
  memcpy(text, data + start, length);
  header->is_column_major = *find_value(text, "fortran_order") == 'T';
  TN_TRY(parse_dtype(file, find_value(text, "descr"), header));
  TN_TRY(parse_shape(file, find_value(text, "shape"), header));
  if (header->bytes <= file->size - header->start) return TIN_OK;
  return tn_file_refuse(file, "it is cut off: %zu of its %zu bytes of elements are there", file->size - header->start,
                        header->bytes);
}

/* Rewrites the elements in place as little-endian, and as bools of 0 or 1. */
static void normalize(const npy_header *header, uint8_t *data) {
  size_t width = (size_t)tin_dtype_size(header->dtype) / (tin_dtype_is_complex(header->dtype) ? 2 : 1);
  for (size_t at = 0; header->dtype == TIN_BOOL && at < header->bytes; at++) data[at] = data[at] != 0;
  for (size_t at = 0; header->is_big_endian && at < header->bytes; at += width)
    for (size_t low = at, high = at + width - 1; low < high; low++, high--) {
      uint8_t byte = data[low];
      data[low] = data[high];
      data[high] = byte;
    }
}

static tin_tensor *load(tn_file *file) {
  npy_header header = {0};
  if (!file || read_header(file, &header) != TIN_OK || tn_file_fetch(file, header.start + header.bytes) != TIN_OK)
    return NULL;
  normalize(&header, file->data + header.start);
  if (!header.is_column_major)
    return tin_from_data(file->data + header.start, header.shape, header.rank, header.dtype, "CPU");
  tin_dim reversed[TIN_MAX_RANK];
  int64_t order[TIN_MAX_RANK];
  for (int i = 0; i < header.rank; i++) reversed[i] = header.shape[order[i] = header.rank - 1 - i];
  return tin_permute(tin_from_data(file->data + header.start, reversed, header.rank, header.dtype, "CPU"), order,
                     header.rank);
}

tin_tensor *tin_npy_load(const char *path) {
  if (!path) return tn_failure("npy_load"), NULL;
  tin_scope scope = tin_scope_begin();
  tn_entry entry = tn_enter();
  tin_tensor *x = load(tn_file_open(path, TN_FILE_READ));
  tn_leave(entry);
  return tin_scope_return(scope, x);
}

static tin_status write_array(FILE *stream, const void *context) {
  tin_tensor *x = (tin_tensor *)context;
  size_t bytes = (size_t)tin_dtype_size(tin_dtype_of(x));
  char text[ALIGNMENT * 12];
  int length = sprintf(text, "{'descr': '%c%s', 'fortran_order': False, 'shape': (", bytes == 1 ? '|' : '<',
                       codes[tin_dtype_of(x)]);
  for (int i = 0; i < tin_rank(x); i++) {
    int64_t size;
    TN_TRY(tin_dim_value(tin_size(x, i), &size));
    length += sprintf(text + length, "%s%lld", i ? ", " : "", (long long)size);
    bytes *= (size_t)size;
  }
  length += sprintf(text + length, "%s), }", tin_rank(x) == 1 ? "," : "");
  int padded = (10 + length + ALIGNMENT) / ALIGNMENT * ALIGNMENT - 10;
  fprintf(stream, MAGIC "\1%c%c%c%-*s\n", 0, padded & 255, padded >> 8, padded - 1, text);
  void *data = tn_alloc_aligned(TN_MAX(bytes, 1));
  tin_status status = data ? tin_read(x, data, bytes) : TIN_ERR_MEMORY;
  if (status == TIN_OK) fwrite(data, 1, bytes, stream);
  tn_free(data);
  return status;
}

tin_status tin_npy_save(const char *path, tin_tensor *x) {
  if (!path || !x) return tn_failure("npy_save");
  tin_scope scope = tin_scope_begin();
  tin_dtype dtype = tin_dtype_of(x);
  if (!codes[dtype]) x = tin_cast(x, tin_dtype_is_float(dtype) ? TIN_FLOAT32 : TIN_INT64);
  tin_status status = x ? tn_replace_file(path, write_array, x) : tn_failure("npy_save");
  tin_scope_end(scope);
  return status;
}
