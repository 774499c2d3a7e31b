/* What the file formats share: the types they store, and the archive that a parser fills. */
#ifndef TN_ARCHIVE_H
#define TN_ARCHIVE_H

#include <jansson.h>

#include "base/containers.h"
#include "io/file.h"
#include "tinsmith/io.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "safetensors and GGUF are read in the host's byte order");

#define TN_MAX_HEADER_BYTES 100000000  /* safetensors' own limit */
#define TN_MAX_HEADER_VALUES (1 << 22) /* each costs some 60 bytes; the largest vocabularies need a third of this */

/* Elements are stored in blocks. A plain type has blocks of one element, and no `unpack`. One that can only be
 * listed has TIN_AUTO for its dtype. */
typedef struct tn_stored_type {
  const char *name;
  int gguf_id; /* -1 if GGUF lacks it */
  tin_dtype dtype;
  int block_length, block_bytes;
  tin_tensor *(*unpack)(tin_tensor *blocks); /* (n, block_bytes) of uint8 -> n * block_length of float32 */
} tn_stored_type;

/* These give NULL, and record nothing, if there is none. */
const tn_stored_type *tn_stored_type_named(const char *name);
const tn_stored_type *tn_stored_type_in_gguf(uint32_t id);
const tn_stored_type *tn_stored_type_of(tin_dtype dtype);

typedef struct tn_archive_entry {
  const char *name;
  const tn_stored_type *type;
  int rank;
  const tin_dim *shape; /* in elements */
  tn_file *file;
  uint64_t offset, bytes;
  const char *foreign_type; /* the name of a type that has no dtype */
} tn_archive_entry;

struct tin_archive {
  tn_object object;
  tn_arena arena; /* the entries' names and shapes */
  TN_LIST(tn_archive_entry) entries;
  json_t *positions; /* from a name to its place in `entries` */
  json_t *metadata;
  json_t *bits;        /* of the numbers that JSON cannot hold: see metadata.c */
  char *metadata_text; /* made when first asked for */
};

/* Checks the name and the shape of `entry`, sets its `bytes` and adds a copy. The parser checks where it lies. */
tin_status tn_archive_add(tin_archive *archive, tn_archive_entry *entry);
/* Checks that the entries from number `first` on do not overlap, and that they cover the file from `start`. */
tin_status tn_archive_check_places(const tin_archive *archive, int first, const tn_file *file, uint64_t start,
                                   bool may_have_gaps);
/* The entry called `name`, or NULL. */
const tn_archive_entry *tn_archive_find(const tin_archive *archive, const char *name);
/* Keeps the bits of a double or a uint64 that is value number `index` under `key`, and that JSON cannot hold. */
tin_status tn_archive_keep_bits(tin_archive *archive, const char *key, int64_t index, uint64_t bits);

/* Each adds the tensors and the metadata of `file` to `archive`. */
tin_status tn_gguf_parse(tin_archive *archive, tn_file *file);
tin_status tn_safetensors_parse(tin_archive *archive, tn_file *file);
tin_status tn_safetensors_parse_index(tin_archive *archive, tn_file *file);

/* How many values JSON text holds, without parsing it. The count stops just past TN_MAX_HEADER_VALUES. */
uint64_t tn_json_count_values(const uint8_t *text, uint64_t length);
/* Jansson allocates by itself, and says nothing when that fails. */
static inline tin_status tn_json_no_memory(void) { return tin_fail(TIN_ERR_MEMORY, "out of memory for JSON"); }

#endif
