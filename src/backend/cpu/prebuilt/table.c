#include "backend/cpu/prebuilt/table.h"

#include <string.h>

#ifdef TN_HAS_PREBUILT
/* Each ends with a NULL name. */
extern const struct tn_prebuilt {
  const char *name;
  void (*function)(void);
} tn_prebuilt_avx2[], tn_prebuilt_avx512[];
#endif

tn_phase_function *tn_find_prebuilt(int vector_bytes, const char *name) {
#ifdef TN_HAS_PREBUILT
  const struct tn_prebuilt *each = vector_bytes == 64   ? tn_prebuilt_avx512
                                   : vector_bytes == 32 ? tn_prebuilt_avx2
                                                        : NULL;
  for (; each && each->name; each++)
    if (strcmp(each->name, name) == 0) return (tn_phase_function *)each->function;
#endif
  (void)vector_bytes, (void)name;
  return NULL;
}
