/* The shared helpers that are compiled with the library, so that no process waits for them. write.c makes their source.
 */
#ifndef TN_CPU_PREBUILT_H
#define TN_CPU_PREBUILT_H

#include "codegen/vector/generate.h"

/* The helper of this name for the instruction set whose vectors have that size, or NULL. */
tn_phase_function *tn_find_prebuilt(int vector_bytes, const char *name);

#endif
