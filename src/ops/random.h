/* What the files that draw random numbers share, and what vmap tells them. */
#ifndef TN_RANDOM_H
#define TN_RANDOM_H

#include "tinsmith/tensor.h"

/* The bits that a float type stores of its mantissa. */
int tn_mantissa_bits(tin_dtype dtype);
/* The default integer type, or int64 for bounds past 32 bits. */
tin_dtype tn_int_dtype_between(int64_t least, int64_t most);
/* A standard normal number from two that are uniform in [0, 1). */
tin_tensor *tn_box_muller(tin_tensor *turn, tin_tensor *tail);

/* A function is being built for one of `count` examples, whose number is the uint64 scalar `position`. */
typedef struct tn_example {
  tin_tensor *position;
  int64_t count;
  const struct tn_example *outer; /* of the vmap around this one */
} tn_example;

/* Between these two, each draw of this thread gives every example numbers of its own. They nest. */
void tn_example_begin(tn_example *example);
void tn_example_end(const tn_example *example);

#endif
