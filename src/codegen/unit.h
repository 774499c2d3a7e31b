/* Generated code as a back end gets it: some functions, and the list of the library's helpers that they call. */
#ifndef TN_UNIT_H
#define TN_UNIT_H

#include "base/containers.h"

typedef enum tn_dialect { TN_DIALECT_C, TN_DIALECT_CUDA, TN_DIALECT_OPENCL } tn_dialect;

/* A template of the library with its parameters, such as swap<4, f32x16>. library.c says how templates are written. */
typedef struct tn_helper {
  char name[64];                   /* swap_4_f32x16 */
  const char *start, *title, *end; /* of the template, and the name in it */
  int n_parameters;
  bool is_shared; /* it takes long to compile, so a process may compile it once and link it to all that call it */
} tn_helper;

typedef struct tn_unit {
  tn_text text;
  TN_LIST(tn_helper) helpers; /* each after those that it calls; what only shared ones call is left out */
} tn_unit;

void tn_unit_free(tn_unit *unit);
/* Adds the functions and helpers of `more`. Sets `text.failed` if memory runs out. */
void tn_unit_append(tn_unit *unit, const tn_unit *more);
/* Appends to `file` a whole source that needs no header. With `links_shared`, a shared helper is only a global pointer
 * of its name, which the loader must set. */
tin_status tn_write_file(tn_text *file, tn_dialect dialect, const tn_unit *unit, bool links_shared);
/* Appends the helpers and functions of a unit in C, to a file that tn_write_file has started. The helpers' names get
 * `suffix`, unless that is NULL, so that the file can have them again for another instruction set. */
tin_status tn_write_part(tn_text *file, const tn_unit *unit, const char *suffix);
/* Makes the unit that defines a shared helper, as the C function NAME_0. */
tin_status tn_write_shared_helper(tn_unit *unit, const tn_helper *helper);
/* Adds to `digest` all that tn_write_file may put around a unit. */
void tn_digest_library(tn_digest *digest, tn_dialect dialect);

#endif
