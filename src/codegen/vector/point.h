/* Prints a kernel's expressions for one vector of neighbouring points.
 *
 * A point is a frame of the scalar printer with lanes along one axis. What does not vary along that axis stays a
 * scalar, and so does a regular address, which is that of the first lane. With no such axis everything is a scalar, so
 * a schedule that goes through these functions works either way.
 *
 * In a vector a bool is a mask, and anything else narrower than 32 bits sits in an i32 lane. */
#ifndef TN_VECTOR_POINT_H
#define TN_VECTOR_POINT_H

#include "codegen/printer.h"

typedef struct tn_point {
  tn_printer *printer;
  tn_frame scalars;
  const char **vectors;     /* the name of each expression's vector, or NULL */
  int axis, lanes;          /* -1 and 1 for no vectors */
  const char *mask;         /* the lanes that are real points, or NULL for all */
  const char *is_last_turn; /* a variable that is false while the loop along the lanes needs no mask, or NULL */
  bool walks_in_order;      /* the loops around it go through memory more or less from start to end */
} tn_point;

enum {
  TN_CACHE_LINE = 64,
  TN_MIN_FETCHED_BYTES = 1 << 16, /* a smaller buffer is taken to be in cache */
};

/* Zeroed memory that the printer owns. If there is none it is NULL, and the printer's text has failed. */
void *tn_printer_alloc(tn_printer *printer, int64_t count, size_t size);

tn_point tn_point_new(tn_printer *printer);
/* A copy for an inner block, whose new names do not reach `outer`. */
tn_point tn_point_copy(const tn_point *outer);
/* Likewise, with `lanes` along another axis. */
tn_point tn_point_along(const tn_point *outer, int axis, int lanes);
/* Moves to `counter` along `axis`. Along the lanes' own axis, masks off those past its end. */
void tn_point_move(tn_point *point, int axis, const char *counter);
/* Likewise along the lanes' own axis, but masks off all but `count` lanes; none if that is NULL. */
void tn_point_move_lanes(tn_point *point, const char *counter, const char *count);
bool tn_point_varies(const tn_point *point, int expr);
/* Names a value that the schedule computed itself: a vector if it varies along the lanes, else a scalar. */
void tn_point_name(tn_point *point, int expr, const char *name);
/* Takes the names that `other`, which is elsewhere along `axes`, has for values that vary along none of them. */
void tn_point_borrow(tn_point *point, const tn_point *other, uint32_t axes);

/* The value of `expr` in every lane, printed first if need be. */
const char *tn_point_value(tn_point *point, int expr);
/* Prints what `expr` needs that varies along none of `axes`. Call it before opening loops over them. */
void tn_point_hoist(tn_point *point, int expr, uint32_t axes);
/* Prints the STOREs in `stores`: first all their operands, then the writes. */
void tn_point_store(tn_point *point, const int *stores, int n_stores);
/* Writes the lanes of `value` to consecutive elements from the address `to`. */
void tn_point_write(tn_point *point, tin_dtype dtype, const char *to, const char *value);

/* lanes.c: the text of single operations on all lanes. Operands are names. */

const char *tn_lanes_type(const tn_point *point, tin_dtype dtype);
/* The dtype that an expression's lanes have: an INDEX is an int32 or an int64. */
tin_dtype tn_lanes_dtype(const tin_expr *expr);
const char *tn_lanes_splat(const tn_point *point, tin_dtype dtype, const char *scalar);
const char *tn_lanes_select(const tn_point *point, tin_dtype dtype, const char *mask, const char *yes, const char *no);
const char *tn_lanes_cast(const tn_point *point, tin_dtype to, tin_dtype from, const char *x);
const char *tn_lanes_apply(const tn_point *point, tin_op op, tin_dtype dtype, const char *a, const char *b);
/* An elementwise expression, given the vectors of its operands. */
const char *tn_lanes_elementwise(const tn_point *point, const tin_expr *expr, const char *const *operands);
/* The scalar that `combine` makes of all the lanes of `x`, or the first lane for TIN_OP_NONE. */
const char *tn_lanes_reduce(const tn_point *point, tin_op combine, tin_dtype dtype, const char *x);
/* Whether `op` on vectors of `dtype` falls back on a loop over the lanes. */
bool tn_lanes_are_looped(tin_op op, tin_dtype dtype);

#endif
