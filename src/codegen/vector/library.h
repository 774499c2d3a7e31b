/* The helpers that generated vector code calls, kept as templates in the folder library/.
 *
 * Generated code just names what it needs, such as the type `f32x16` or the function `exp_f32x16`. A name ends in an
 * element type and a count of lanes, and may hold numbers between underscores before that. It is defined by the
 * function of the library that first has it, with marks in place of those parts. These marks are then filled in:
 *
 *   $V  the vector type, f32x16     $E  its element, f32           $N  its lanes
 *   $B  its bytes                   $W  the bits of an element     $F  1 for floats, else 0
 *   $M  the type of its masks       $I  signed integers like it    $R  what holds it in registers: narrow types widen
 *   $1  the first number, to $4     $L  LANE(0), LANE(1), ...      $P, $S, $D, $X  suffixes of x86 instructions */
#ifndef TN_VECTOR_LIBRARY_H
#define TN_VECTOR_LIBRARY_H

#include "base/containers.h"

/* Appends a whole C file to `out`: the types and helpers that `body` needs, then `body`. */
void tn_vector_source(tn_text *out, const char *body);

/* Helpers marked SHARED take long to compile, so a process can compile each once and link it to all that call it. */
typedef struct tn_helper_name {
  char text[64];
} tn_helper_name;
typedef TN_LIST(tn_helper_name) tn_helper_names;

/* Appends the shared helpers that `body` calls to `names`. False if memory ran out. */
bool tn_list_shared_helpers(const char *body, tn_helper_names *names);
/* Like tn_vector_source, but a shared helper is only a global pointer of its name, which the loader must set. */
void tn_linked_source(tn_text *out, const char *body);
/* Appends a body that defines the shared helper `name` as the function NAME_0. */
void tn_shared_helper(tn_text *out, const char *name);

/* Adds to `digest` all that these may put around a body. */
void tn_digest_library(tn_digest *digest);

#endif
