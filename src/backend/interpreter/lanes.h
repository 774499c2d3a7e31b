/* The interpreter's inner loops. Each works on `count` lanes, which are values laid out as they are in a buffer. */
#ifndef TN_LANES_H
#define TN_LANES_H

#include "tinsmith/kernel.h"

/* An elementwise op. `operand_dtype` is that of `a`; operands that the op lacks may be anything. */
void tn_lanes_compute(const tin_expr *expr, tin_dtype operand_dtype, void *out, const void *a, const void *b,
                      const void *c, int count);
/* Copies the first lane, of `size` bytes, to the others. */
void tn_lanes_spread(void *lanes, int size, int count);

/* Where the lanes of a load or store lie in their buffer. */
typedef struct tn_access {
  char *buffer;
  const int64_t *addresses; /* one for each lane; or NULL, and they are first, first + stride, ... */
  int64_t first, stride;
  const uint8_t *predicates; /* NULL if every lane is open */
} tn_access;

void tn_lanes_load(const tn_access *access, int size, void *out, int count);
/* Lanes act in order, so several may share an address. */
void tn_lanes_store(const tn_access *access, tin_dtype dtype, tin_op combine, const void *values, int count);

/* A reduction under way. A float32 sum is kept in a double, and a float64 sum with its rounding error. */
typedef struct tn_total {
  tin_scalar value;
  double error;
} tn_total;

void tn_totals_start(const tin_expr *reduce, tn_total *totals, int count);
/* Adds lane i to totals[i]. */
void tn_totals_add_each(const tin_expr *reduce, tn_total *totals, const void *values, int count);
/* Adds every lane to one total. */
void tn_totals_add_all(const tin_expr *reduce, tn_total *total, const void *values, int count);
/* Likewise, and writes the total after each lane to `out`. */
void tn_totals_scan(const tin_expr *scan, tn_total *total, const void *values, void *out, int count);
void tn_totals_read(const tin_expr *reduce, const tn_total *totals, void *out, int count);

/* One element of a row that is being sorted. */
typedef struct tn_sort_item {
  uint64_t key;
  int64_t position;
} tn_sort_item;

/* Turns lanes into the items from position `first` on, with keys whose order as integers is the order wanted. */
void tn_sort_collect(tin_dtype dtype, bool descending, const void *values, tn_sort_item *row, int64_t first, int count);
void tn_sort_row(tn_sort_item *row, int64_t length);

#endif
