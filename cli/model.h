/* A model as `run`, `bench` and `inspect` see it: a compiled one or, with the models library, an ONNX file. */
#ifndef CLI_MODEL_H
#define CLI_MODEL_H

#include "tinsmith.h"
#include "verbs.h"

typedef struct model_port {
  const char *name;
  tin_dtype dtype;
  int rank;                                        /* or -1 if it is not known */
  int64_t least[TIN_MAX_RANK], most[TIN_MAX_RANK]; /* `most` is -1 for an axis of any size */
  const char *axis_names[TIN_MAX_RANK];            /* "" for none */
} model_port;

typedef struct model {
  tin_compiled *compiled;
  struct tin_onnx *onnx;
  int n_inputs, n_outputs;
} model;

/* Reports a failure, and returns false. The model belongs to the current scope. */
bool open_model(model *m, const char *path, bool will_run);
model_port port_of(const model *m, bool is_output, int position);
tin_tuple *call_model(const model *m, const char *const *names, tin_tensor *const *inputs, int n_inputs);

typedef struct model_inputs {
  const char *names[256];
  tin_tensor *tensors[256];
  int count;
} model_inputs;

/* Reads operands of the form NAME=FILE, or FILE for the inputs in their order. A FILE may also be a number. */
bool read_inputs(const verb *v, const model *m, char **operands, model_inputs *inputs);

/* Prints text from a file so that it stays on its line and cannot steer the terminal. Returns its width. */
int print_safely(const char *text, int most_bytes);
void print_ports(const model *m);

#endif
