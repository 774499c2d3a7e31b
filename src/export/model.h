/* A recorded function on its way to standalone C, or to a compiled model.
 *
 *   record.c    records it, and places its memory
 *   state.c     puts back what those runs changed
 *   options.c   the instruction sets and the names that the caller asks for
 *   steps.c     its plans as C statements, and their kernels
 *   layout.c    the offsets of the weights and the workspace
 *   source.c    NAME.c
 *   header.c    NAME.h
 *   export.c    NAME.weights, and tin_export
 *   driver.c    the source of a compiled model
 *   compile.c   its file, and tin_compile */
#ifndef TN_EXPORT_MODEL_H
#define TN_EXPORT_MODEL_H

#include "backend/cpu/named_sets.h"
#include "realize/recording.h"
#include "tinsmith/export.h"

#define TN_WEIGHTS_MAGIC "TINSMITH"
enum { TN_WEIGHTS_VERSION = 1, TN_EXPORT_ALIGNMENT = 64 };

/* Where one allocation of the recording lies when the exported function runs. */
typedef struct tn_site {
  enum { TN_SITE_NONE, TN_SITE_INPUT, TN_SITE_OUTPUT, TN_SITE_WEIGHTS, TN_SITE_WORKSPACE } kind;
  size_t at;         /* the number of the input or output, or else an offset */
  tn_buffer *buffer; /* what the weights hold there */
  bool is_written;
} tn_site;

/* A tensor parameter of the exported function. */
typedef struct tn_port {
  const tn_node *form; /* its dtype and shape */
  int number, allocation;
  bool written;
  int argument; /* of an input. Variables are counted here, and not in `number` */
} tn_port;

/* State that the function leaves in other memory than it found it in. */
typedef struct tn_carry {
  int from, to;
  size_t bytes;
} tn_carry;

typedef struct tn_model {
  const char *name;
  tin_tensor **arguments;
  int n_arguments;
  const tn_recording *recording;
  tn_trace trace;         /* of the inputs: its variables are the function's */
  TN_LIST(tn_site) sites; /* for each allocation of the recording */
  TN_LIST(tn_port) inputs, outputs;
  TN_LIST(tn_carry) carries;
  bool writes_weights;
  size_t weights_bytes, workspace_bytes;
  uint64_t identity; /* of the code, repeated in the weights file */
} tn_model;

static inline size_t tn_export_aligned(size_t bytes) {
  return (bytes + TN_EXPORT_ALIGNMENT - 1) / TN_EXPORT_ALIGNMENT * TN_EXPORT_ALIGNMENT;
}

/* Whether the shape of an output may depend on values, so that the function must tell it to its caller. */
static inline bool tn_reports_shape(const tn_model *model, const tn_port *output) {
  return model->recording->found_sizes.count > 0 && tn_has_symbolic_size(output->form);
}

/* record.c. What these make is in the pool and the current scope. Free the model even after a failure. */
tin_status tn_model_record(tn_model *model, tin_function function, void *context, tin_tensor *const *examples,
                           int count);
/* Finds the memory that the function's closures have now, and the kind of each site. */
tin_status tn_model_place(tn_model *model);
/* The allocation that holds a tensor, or -1. */
int tn_allocation_of(const tn_model *model, const tin_tensor *x);
/* The values of a weight. */
const void *tn_weight_bytes(tn_buffer *buffer);
void tn_model_free(tn_model *model);

/* options.c */

typedef struct tn_targets {
  const tn_named_set *sets[TN_N_NAMED_SETS]; /* the quickest first */
  int count, threads;
} tn_targets;
/* With no `cpu` in the options, takes the sets of `architecture`, or of all. */
tin_status tn_choose_targets(tn_targets *targets, const tin_export_options *options, tn_architecture architecture);
tn_cpu tn_target_cpu(const tn_targets *targets, int number);
/* Whether they are all of one family. If so, sets the CPU that exported C is then made for. */
bool tn_find_sole_cpu(const tn_targets *targets, tn_cpu *cpu);
/* These give the caller's name, or else one like "input0". They are in the pool, and NULL if memory runs out. */
const char *tn_input_name(const tin_export_options *options, int argument, int number);
const char *tn_output_name(const tin_export_options *options, int number);

/* layout.c */
void tn_model_lay_out(tn_model *model);

/* source.c. Adds the kernels' own needs to the workspace, and sets the identity. */
tin_status tn_model_source(tn_model *model, const tn_targets *targets, tn_text *source);

/* header.c */
tin_status tn_model_header(const tn_model *model, const tin_export_options *options, int threads, tn_text *text);
/* `int NAME_run(...)`. `names` has one for each parameter after the workspace, or is NULL for numbered ones. */
void tn_model_signature(const tn_model *model, const char *const *names, tn_text *text);

#endif
