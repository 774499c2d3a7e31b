/* Random shapes, data and operands. */
#include "generator.h"

#include "ir/evaluate.h"
#include "tinsmith/device.h"

shape shape_of(const twin *x) {
  shape result = {rank_of(x)};
  for (int i = 0; i < result.rank; i++) result.at[i] = tin_shape(x->tensor)[i];
  return result;
}

shape with_axis(shape old, int axis, tin_dim size) {
  for (int i = old.rank++; i > axis; i--) old.at[i] = old.at[i - 1];
  old.at[axis] = size;
  return old;
}

int64_t most_elements(shape of) {
  int64_t count = 1;
  for (int i = 0; i < of.rank; i++) count *= TN_MAX(tin_dim_hi(of.at[i]), 1);
  return count;
}

tin_dtype any_dtype(generator *g) {
  tin_dtype dtype = one_in(g, 2) ? TIN_FLOAT32 : (tin_dtype)(TIN_BOOL + below(g, TIN_FLOAT64 - TIN_BOOL + 1));
  bool is_fp8 = dtype >= TIN_FP8E4M3 && dtype <= TIN_FP8E5M2FNUZ;
  if (is_fp8 && !one_in(g, 3)) dtype = (tin_dtype)PICK(g, TIN_FLOAT16, TIN_BFLOAT16, TIN_INT32, TIN_FLOAT64);
  return tin_device_supports(NULL, dtype) ? dtype : TIN_FLOAT32;
}

tin_dim any_size(generator *g, int64_t elements, int64_t budget) {
  tin_dim size = PICK(g, 1, 2, 3, 3, 4, 5, 7, 8, 12, 16, 17, 31, 32, 33, 64, 67, 96, 130, 257, 1024, 2051, 40000);
  if (one_in(g, 150)) size = 0;
  if (one_in(g, g->program->is_plain ? 2 : 12)) size = g->variables[below(g, N_VARIABLES)];
  return tin_dim_hi(size) * elements <= budget ? size : 1 + below(g, TN_MIN(budget / elements, 9));
}

shape any_shape(generator *g) {
  shape result = {0};
  for (int rank = PICK(g, 0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4); rank > 0; rank--) {
    tin_dim size = any_size(g, most_elements(result), g->budget);
    result = with_axis(result, below(g, result.rank + 1), size);
  }
  return result;
}

/* Data. Most is coarse, so that most results are exact and the least fault shows. */

typedef enum flavour { SMALL_INTEGERS, QUARTERS, FINE, EXTREME } flavour;

static tin_scalar any_value(uint64_t *state, tin_dtype dtype, flavour kind) {
  static const double special[] = {NAN, INFINITY, -INFINITY, -0.0, 1e-40, 3e38, -70000, 2147483648.0, 100.5, -1e19};
  uint64_t bits = next_random(state), fresh = next_random(state);
  if (dtype == TIN_BOOL) return (tin_scalar){.i = (int64_t)(bits & 1)};
  if (!tn_is_float(dtype)) {
    int64_t edge = (int64_t)((UINT64_C(1) << (8 * tn_size_of(dtype) - 1)) - bits % 2);
    int64_t value = (int64_t)(bits % 13) - 4;
    if (kind >= FINE && fresh % 3 == 0) value = kind == FINE ? (int64_t)bits : edge;
    return (tin_scalar){.i = tn_wrap(dtype, value)};
  }
  double value = kind == SMALL_INTEGERS ? (double)(bits % 7) - 3 : ((double)(bits % 25) - 12) / 4;
  if (kind == FINE) value = (double)(int64_t)bits * 0x1p-62;
  if (kind == EXTREME && fresh % 8 == 0) value = special[bits % TN_COUNT(special)];
  return (tin_scalar){.f = tn_round_to(dtype, value)};
}

static flavour any_flavour(generator *g) {
  return (flavour)PICK(g, SMALL_INTEGERS, SMALL_INTEGERS, SMALL_INTEGERS, QUARTERS, QUARTERS, FINE, FINE, EXTREME);
}

/* Symbolic sizes are cut from their bounds. */
twin *new_data_below(generator *g, tin_dtype dtype, shape wanted, int64_t limit) {
  int64_t bounds[TIN_MAX_RANK];
  for (int i = 0; i < wanted.rank; i++) bounds[i] = tin_dim_hi(wanted.at[i]);
  reference *values = reference_zeros(&g->run.arena, dtype, bounds, wanted.rank);
  flavour kind = g->small_integers ? SMALL_INTEGERS : any_flavour(g);
  uint64_t state = next_random(&g->state);
  for (int64_t i = 0; i < values->count; i++) {
    values->cells[i]->value = any_value(&state, dtype, kind);
    if (limit >= 0) values->cells[i]->value.i = tn_wrap(dtype, (int64_t)(next_random(&state) % (limit + 2)) - 1);
  }
  twin *x = twin_from(&g->run, values);
  for (int i = 0; i < wanted.rank; i++)
    if (tin_dim_is_symbolic(wanted.at[i])) x = twin_narrow(&g->run, x, i, 0, wanted.at[i]);
  return g->devices ? twin_shard(&g->run, x, g->devices, -1) : x;
}

twin *new_data(generator *g, tin_dtype dtype, shape wanted) { return new_data_below(g, dtype, wanted, -1); }

static bool broadcasts_to(shape from, shape to) {
  for (int i = 1; i <= from.rank; i++)
    if (i > to.rank || (from.at[from.rank - i] != 1 && from.at[from.rank - i] != to.at[to.rank - i])) return false;
  return true;
}

twin *partner(generator *g, tin_dtype dtype, shape wanted) {
  int kind = below(g, 10), first = below(g, MOST_STATEMENTS);
  if (g->plain_operands) return new_data(g, dtype, wanted);
  for (int i = 0; kind < 6 && i < g->n_results; i++) {
    twin *earlier = g->results[(first + i) % g->n_results];
    if (earlier && broadcasts_to(shape_of(earlier), wanted)) return twin_cast(&g->run, earlier, dtype);
  }
  if (kind == 6) return twin_const(&g->run, dtype, any_value(&g->state, dtype, first % 4));
  if (kind == 7 && first % 4 == 0) return twin_from_dim(&g->run, g->variables[first / 4 % N_VARIABLES], dtype);
  if (kind == 7 && wanted.rank > 0 && dtype != TIN_BOOL) return twin_iota(&g->run, wanted.at[wanted.rank - 1], dtype);
  for (int i = 0; i < wanted.rank; i++)
    if (one_in(g, 4)) wanted.at[i] = 1;
  return new_data(g, dtype, wanted);
}

twin *full_partner(generator *g, tin_dtype dtype, shape wanted) {
  twin *x = partner(g, dtype, wanted);
  return broadcasts_to(wanted, shape_of(x)) ? x : twin_expand(&g->run, x, wanted.at, wanted.rank);
}
