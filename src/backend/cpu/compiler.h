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

/* Sources that are being compiled to shared libraries in `folder`, by up to `width` compilers at once. They are
 * numbered from 0, and start in that order. */
typedef struct tn_compile_queue {
  const tn_path *folder;
  int width;
  TN_LIST(struct tn_compile_task) tasks;
  int n_started, n_finished;
} tn_compile_queue;

tin_status tn_queue_add(tn_compile_queue *queue, tn_compiler *compiler, const tn_text *source);
/* Sets `*finished` to the number of a source whose library is newly there, or to -1. With `may_wait`, it is -1 only if
 * none is left. */
tin_status tn_queue_poll(tn_compile_queue *queue, bool may_wait, int *finished);
/* Waits for the compilers that still run, and starts no more. */
void tn_queue_free(tn_compile_queue *queue);

/* Compiles each source with its own one of `compilers`, on up to `width` cores. */
tin_status tn_compiler_run(tn_compiler *compilers, const tn_path *folder, const tn_text *sources, int count, int width);
/* Where the library of source number `index` is left. */
tn_path tn_compiler_output(const tn_path *folder, int index);

#endif
