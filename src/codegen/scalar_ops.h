/* What scalar_ops.c offers beyond printer.h, to those who print whole expressions and stores. */
#ifndef TN_SCALAR_OPS_H
#define TN_SCALAR_OPS_H

#include "codegen/printer.h"

/* The text of an elementwise expression, given the names of all expressions before it. */
const char *tn_elementwise_text(tn_printer *printer, const tin_expr *expr, const char *const *names);
/* combine(old, value) for any type that a buffer can hold, narrow floats too. */
const char *tn_combine_stored(tn_printer *printer, tin_op combine, tin_dtype dtype, const char *old, const char *value);

#endif
