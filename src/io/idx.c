/* The IDX reader. A file is two zero bytes, a type, a rank, the sizes and the elements, all big-endian. zlib reads it
 * whether or not it is gzipped. */
#include <string.h>
#include <zlib.h>

#include "tensor/tensor.h"
#include "tinsmith/io.h"

#define MAX_BYTES ((int64_t)1 << 40)
#define FIRST_READ ((size_t)1 << 20)

typedef struct idx_header {
  tin_dtype dtype;
  int rank;
  tin_dim shape[TIN_MAX_RANK];
  size_t bytes;
} idx_header;

/* Reports why a read came up short. */
static tin_status fail_read(gzFile stream, const char *path) {
  int code;
  gzerror(stream, &code);
  if (code == Z_ERRNO) return tin_fail(TIN_ERR_IO, "cannot read %s: %m", path);
  if (code == Z_MEM_ERROR) return tin_fail(TIN_ERR_MEMORY, "out of memory while reading %s", path);
  if (code == Z_DATA_ERROR) return tin_fail(TIN_ERR_FORMAT, "%s: the compressed data is damaged", path);
  return tin_fail(TIN_ERR_FORMAT, "%s: the file is cut off after %lld bytes", path, (long long)gztell(stream));
}

static tin_status read_exactly(gzFile stream, const char *path, void *to, size_t bytes) {
  return gzfread(to, 1, bytes, stream) == bytes ? TIN_OK : fail_read(stream, path);
}

static tin_dtype dtype_for(uint8_t code) {
  switch (code) {
  case 0x08: return TIN_UINT8;
  case 0x09: return TIN_INT8;
  case 0x0b: return TIN_INT16;
  case 0x0c: return TIN_INT32;
  case 0x0d: return TIN_FLOAT32;
  case 0x0e: return TIN_FLOAT64;
  default: return TIN_VOID;
  }
}

static tin_status read_header(gzFile stream, const char *path, idx_header *header) {
  uint8_t word[4];
  TN_TRY(read_exactly(stream, path, word, sizeof word));
  header->dtype = dtype_for(word[2]);
  header->rank = word[3];
  if (memcmp(word, "vers", 4) == 0)
    return tin_fail(TIN_ERR_FORMAT, "%s: this looks like a Git LFS pointer, not the file itself", path);
  if (word[0] != 0 || word[1] != 0 || header->dtype == TIN_VOID)
    return tin_fail(TIN_ERR_FORMAT, "%s: this is not an IDX file", path);
  if (header->rank > TIN_MAX_RANK)
    return tin_fail(TIN_ERR_FORMAT, "%s: it has %d axes; the limit is %d", path, header->rank, TIN_MAX_RANK);

  int64_t bytes = tin_dtype_size(header->dtype);
  bool empty = false;
  for (int axis = 0; axis < header->rank; axis++) {
    TN_TRY(read_exactly(stream, path, word, sizeof word));
    int64_t size = (int64_t)word[0] << 24 | word[1] << 16 | word[2] << 8 | word[3];
    if (size > MAX_BYTES / bytes) return tin_fail(TIN_ERR_FORMAT, "%s: its sizes come to over 2^40 bytes", path);
    header->shape[axis] = size;
    bytes *= TN_MAX(size, 1);
    empty |= size == 0;
  }
  header->bytes = empty ? 0 : (size_t)bytes;
  return TIN_OK;
}

/* The block grows as data arrives, so a header that promises too much costs no memory. */
static tin_status read_elements(gzFile stream, const char *path, size_t bytes, uint8_t **data) {
  size_t done = 0;
  do {
    size_t end = TN_MIN(bytes, TN_MAX(2 * done, FIRST_READ));
    uint8_t *grown = tn_realloc(*data, TN_MAX(end, 1), 1);
    if (!grown) return TIN_ERR_MEMORY;
    *data = grown;
    TN_TRY(read_exactly(stream, path, grown + done, end - done));
    done = end;
  } while (done < bytes);

  /* Reading to the end also makes zlib compare the checksum. */
  int code;
  if (gzgetc(stream) >= 0) return tin_fail(TIN_ERR_FORMAT, "%s: it has more data than its header says", path);
  gzerror(stream, &code);
  return code == Z_OK ? TIN_OK : fail_read(stream, path);
}

static void reverse_bytes_of_each(uint8_t *data, size_t bytes, size_t width) {
  for (size_t start = 0; width > 1 && start < bytes; start += width)
    for (size_t low = start, high = start + width - 1; low < high; low++, high--) {
      uint8_t byte = data[low];
      data[low] = data[high];
      data[high] = byte;
    }
}

tin_tensor *tin_idx_load(const char *path) {
  if (!path) return tn_fail(TIN_ERR_VALUE, "idx_load: the path is NULL");
  gzFile stream = gzopen(path, "rbe");
  if (!stream) return tn_fail(TIN_ERR_IO, "cannot open %s: %m", path);
  idx_header header = {0};
  uint8_t *data = NULL;
  tin_status status = read_header(stream, path, &header);
  if (status == TIN_OK) status = read_elements(stream, path, header.bytes, &data);
  gzclose(stream);

  tin_tensor *x = NULL;
  if (status == TIN_OK) {
    reverse_bytes_of_each(data, header.bytes, (size_t)tin_dtype_size(header.dtype));
    x = tin_from_data(data, header.shape, header.rank, header.dtype, "CPU");
  }
  tn_free(data);
  return x;
}
