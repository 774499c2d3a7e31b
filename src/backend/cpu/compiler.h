/* Runs the system's C compiler: $CC, which may have arguments, or else the first of cc, gcc and clang on the PATH. */
#ifndef TN_CPU_COMPILER_H
#define TN_CPU_COMPILER_H

#include "runtime/disk_cache.h"

#define TN_MAX_ARGUMENTS 64

typedef struct tn_compiler {
  tn_path program;
  tn_text words; /* of the command, each ending in NUL */
  int n_arguments;
  char *arguments[TN_MAX_ARGUMENTS];
  char *library;      /* the argument that follows the files */
  tn_digest identity; /* of the program's file and its arguments */
} tn_compiler;

bool tn_compiler_exists(void);
/* Fails with TIN_ERR_UNSUPPORTED if there is none. Free it even then. */
tin_status tn_compiler_find(tn_compiler *compiler, const char *flags);
/* The same for another command than $CC. */
tin_status tn_compiler_find_other(tn_compiler *compiler, const char *command, const char *flags);
void tn_compiler_free(tn_compiler *compiler);

/* Compiles each source to a shared library in `folder`, with up to `width` compilers running at once. There is one
 * of `compilers` for all, or one for each. */
tin_status tn_compiler_run(tn_compiler *compilers, int n_compilers, const tn_path *folder, const tn_text *sources,
                           int count, int width);
/* Where that leaves the library of source number `index`. */
tn_path tn_compiler_output(const tn_path *folder, int index);

#endif
