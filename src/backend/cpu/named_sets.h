/* The instruction sets that code is made for when it will run on other machines. */
#ifndef TN_CPU_NAMED_SETS_H
#define TN_CPU_NAMED_SETS_H

#include "codegen/vector/generate.h"

typedef enum tn_architecture { TN_ANY_ARCHITECTURE, TN_X86_64, TN_ARM64 } tn_architecture;

#if defined(__x86_64__)
#define TN_HOST_ARCHITECTURE TN_X86_64
#elif defined(__aarch64__)
#define TN_HOST_ARCHITECTURE TN_ARM64
#else
#define TN_HOST_ARCHITECTURE TN_ANY_ARCHITECTURE
#endif

typedef struct tn_named_set {
  const char *name;   /* as compiled files store it */
  const char *family; /* as users ask for it. The last set of a family runs wherever the others do */
  tn_architecture architecture;
  tn_cpu cpu;
  const char *flags; /* that let a C compiler use it */

  /* For exported source, which is built with its user's flags. A set with no `is_built` is left out of that. */
  const char *is_built;   /* the preprocessor's condition for compiling it */
  const char *is_given;   /* and the one under which the flags already demand it, so that no later set is needed */
  const char *target;     /* what its functions are compiled for, or NULL for what the flags say */
  const char *macros;     /* those of the library of kernels that are then 1 */
  const char *is_present; /* the C expression that tests for it */
} tn_named_set;

enum { TN_N_NAMED_SETS = 10 };
/* The quickest first. */
extern const tn_named_set tn_named_sets[TN_N_NAMED_SETS];

/* Whether this machine can run it, and the option CPU_VECTOR_BITS allows that. */
bool tn_host_runs(const tn_named_set *set);

#endif
