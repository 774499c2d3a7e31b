/* Where NVIDIA's libraries are looked for, besides the driver. */
#ifndef TN_CUDA_LIBRARIES_H
#define TN_CUDA_LIBRARIES_H

#include <stdbool.h>

/* Decides whether an open library will do. */
typedef bool tn_library_test(void *library, void *context);

/* Opens the first library called `file` that `accepts`, which may be NULL, takes; NULL if there is none. */
void *tn_cuda_find_library(const char *file, tn_library_test *accepts, void *context);
/* The same for lib`stem`.so of each CUDA release in turn, from `newest_major` back to 12. */
void *tn_cuda_find_release(const char *stem, int newest_major, tn_library_test *accepts, void *context);

#endif
