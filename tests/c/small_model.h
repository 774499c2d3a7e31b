/* A tiny convnet with its data and optimizer, for tests that need a whole training step. It draws no random numbers. */
#ifndef TESTS_SMALL_MODEL_H
#define TESTS_SMALL_MODEL_H

#include "tinsmith.h"

typedef struct small_model {
  tin_tensor *filters, *weight;
  tin_optim *optim;
  tin_jit *jit; /* NULL if steps are not replayed */
} small_model;

/* Everything belongs to the current scope, and `model` must not move. */
tin_status small_model_start(small_model *model, bool replay);
tin_status small_model_step(small_model *model, double *loss);
/* The loss after some steps from the start, in a scope of its own. */
tin_status small_model_train(int steps, bool replay, double *loss);

#endif
