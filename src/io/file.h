/* The bytes of a file that holds tensors. They are read into the tensors' own memory, unless the file is mapped. */
#ifndef TN_FILE_H
#define TN_FILE_H

#include <time.h>

#include "base/base.h"
#include "tinsmith/tensor.h"

typedef enum tn_file_kind { TN_FILE_READ, TN_FILE_MAPPED, TN_FILE_IN_MEMORY } tn_file_kind;

typedef struct tn_file {
  tn_object object;
  tn_file_kind kind;
  char *path;
  size_t size;
  uint8_t *data; /* the first `fetched` bytes; all of them unless the kind is TN_FILE_READ */
  size_t fetched;
  int descriptor;           /* of a file that is read, or -1 */
  struct timespec modified; /* when it was opened */
} tn_file;

/* These three give a file that belongs to the current scope. */
tn_file *tn_file_open(const char *path, tn_file_kind kind);
/* The file called `name` in the folder of `file`, opened in the same way. */
tn_file *tn_file_open_beside(const tn_file *file, const char *name);
/* A copy of the uint8 tensor `bytes`. */
tn_file *tn_file_of_bytes(const char *op, tin_tensor *bytes);

/* Makes `data` reach `end`, which is within the file. It may move. */
tin_status tn_file_fetch(tn_file *file, size_t end);
/* Call this once the header is parsed. From then on a change to the file is noticed. */
void tn_file_settle(tn_file *file);
/* The dense elements at `offset`, on the CPU. Fails if the file has changed since it was opened. */
tin_tensor *tn_file_tensor(tn_file *file, uint64_t offset, const tin_dim *shape, int rank, tin_dtype dtype);
/* Fails with TIN_ERR_FORMAT, and puts the file's name before the message. */
tin_status tn_file_refuse(const tn_file *file, const char *format, ...) __attribute__((format(printf, 2, 3)));

#endif
