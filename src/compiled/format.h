/* The file of a compiled model, and the interface between its code and the library. docs/shipping.md describes both,
 * src/export/compile.c writes the one and src/export/driver.c spells out the other. A change needs a new version. */
#ifndef TN_COMPILED_FORMAT_H
#define TN_COMPILED_FORMAT_H

#include "backend/cpu/named_sets.h"

#define TN_COMPILED_MAGIC "TINMODEL"
enum { TN_COMPILED_VERSION = 1 };

typedef struct tn_checksum {
  uint64_t sums[4];
} tn_checksum;
/* Fletcher-4 over 32-bit words, with zeros added to fill the last. */
tn_checksum tn_checksum_of(const void *bytes, size_t length);

/* The table of sections follows the header, and their bytes follow that. */
typedef struct tn_compiled_header {
  char magic[8];
  uint64_t version, n_sections;
  tn_checksum checksum; /* of the table */
} tn_compiled_header;

/* The first is the description, then comes a shared object for each instruction set, and then each weight. */
typedef struct tn_section {
  uint64_t bytes;
  tn_checksum checksum;
} tn_section;

/* What the code's functions return. The first six are those of exported C. */
typedef enum tn_outcome {
  TN_RAN,
  TN_CALLBACK_FAILED,
  TN_BAD_WEIGHTS,
  TN_BAD_SIZE,
  TN_BAD_INDEX,
  TN_BAD_VALUE,
  TN_SIZES_NOT_COMPILED,
} tn_outcome;

typedef struct tn_code_phase {
  tn_phase_function *run;
  int64_t n_tasks;
} tn_code_phase;

typedef struct tn_code_program {
  int64_t shared_bytes, local_bytes, n_phases;
  const tn_code_phase *phases;
} tn_code_program;

/* What the code is given. A *constant* is a weight or, after those, something computed from weights at load. A *block*
 * is an output or, after those, memory that lasts for one run. */
typedef struct tn_code_context tn_code_context;
struct tn_code_context {
  void (*launch)(tn_code_context *, const tn_code_program *, void *const *buffers, const tin_scalar *scalars);
  char *(*take)(tn_code_context *, int64_t block, int64_t bytes);
  char *(*hold)(tn_code_context *, int64_t constant, int64_t bytes); /* reads a weight, or makes room for another */
  void (*drop)(tn_code_context *, int64_t constant);                 /* undoes one `hold` */
  char **constants;
  const void **inputs;
  const int64_t **input_shapes;
  int64_t **output_shapes;
  int64_t fault[3];
};

/* What the entry point of a shared object returns. */
typedef struct tn_code {
  int64_t n_constants, n_blocks, n_programs;
  const tn_code_program *programs;
  int (*prepare)(tn_code_context *), (*run)(tn_code_context *);
} tn_code;

/* image.c */

typedef struct tn_image {
  char *base;
  size_t bytes;
  const tn_code *(*entry)(void);
} tn_image;

/* The processor that a shared object is for. */
tn_architecture tn_image_architecture(const void *object, size_t bytes);
/* Fails unless tn_image_map could link it. It may be for another processor. */
tin_status tn_image_check(const void *object, size_t bytes);
/* Unmap it even after a failure. */
tin_status tn_image_map(tn_image *image, const void *object, size_t bytes);
void tn_image_unmap(tn_image *image);

#endif
