/* What the runtime needs of the interpreter beyond its table in builtin.h, whose functions accept any `device`. */
#ifndef TN_INTERPRETER_H
#define TN_INTERPRETER_H

#include "backend/builtin.h"

/* About how many nanoseconds one run of `kernel` takes. It follows from the kernel alone, never from a clock. */
int64_t tn_interpreter_cost(const tin_kernel *kernel);

#endif
