/* The state of a random program while it is built, and its choices of dtypes, shapes, data and operands. No choice may
 * depend on the value of a variable. */
#ifndef TESTS_GENERATOR_H
#define TESTS_GENERATOR_H

#include "random_program.h"
#include "twins.h"

enum { MOST_RANK = 5, N_VARIABLES = 2 };

typedef struct generator {
  trial run;
  const random_program *program;
  uint64_t state;
  bool plain_operands, small_integers;
  const char *devices; /* where operands must be, if not on the default device */
  int64_t budget;      /* of elements in a tensor */
  tin_dim variables[N_VARIABLES];
  twin *results[MOST_STATEMENTS];
  int n_results;
} generator;

typedef struct shape {
  int rank;
  tin_dim at[TIN_MAX_RANK];
} shape;

static inline uint64_t next_random(uint64_t *state) { return tn_mix(*state += 0x9e3779b97f4a7c15, 0); }
static inline int below(generator *g, int64_t limit) {
  return (int)(next_random(&g->state) % (uint64_t)TN_MAX(limit, 1));
}
static inline bool one_in(generator *g, int odds) { return below(g, odds) == 0; }
#define PICK(g, ...) ((const int[]){__VA_ARGS__})[below(g, sizeof((const int[]){__VA_ARGS__}) / sizeof(int))]

static inline tin_dtype dtype_of(const twin *x) { return x->expected->dtype; }
static inline int rank_of(const twin *x) { return x->expected->rank; }
shape shape_of(const twin *x);
shape with_axis(shape old, int axis, tin_dim size);
int64_t most_elements(shape of);

tin_dtype any_dtype(generator *g);
/* A size that keeps `elements` times it within `budget`. */
tin_dim any_size(generator *g, int64_t elements, int64_t budget);
shape any_shape(generator *g);

twin *new_data(generator *g, tin_dtype dtype, shape wanted);
/* Positions, of which a few lie outside `limit`. */
twin *new_data_below(generator *g, tin_dtype dtype, shape wanted, int64_t limit);
/* Another operand, which broadcasts to `wanted`: an earlier result where one fits. */
twin *partner(generator *g, tin_dtype dtype, shape wanted);
twin *full_partner(generator *g, tin_dtype dtype, shape wanted);

#endif
