/* A recorded function on its way to standalone C: export.c records it and places its memory, source.c writes the code,
 * and files.c the header and the weights. */
#ifndef TN_EXPORT_MODEL_H
#define TN_EXPORT_MODEL_H

#include "codegen/vector/generate.h"
#include "realize/recording.h"

#define TN_WEIGHTS_MAGIC "TINSMITH"
enum { TN_WEIGHTS_VERSION = 1, TN_EXPORT_ALIGNMENT = 64 };

/* Where one allocation of the recording lies when the exported function runs. */
typedef struct tn_site {
  enum { TN_SITE_NONE, TN_SITE_INPUT, TN_SITE_OUTPUT, TN_SITE_WEIGHTS, TN_SITE_WORKSPACE } kind;
  size_t at;         /* the number of the input or output, or else an offset */
  tn_buffer *buffer; /* what the weights file holds there */
} tn_site;

/* A tensor parameter of the exported function. */
typedef struct tn_port {
  const tn_node *form; /* its dtype and shape */
  int number, allocation;
  bool written;
} tn_port;

/* State that the function leaves in other memory than it found it in. */
typedef struct tn_carry {
  int from, to;
  size_t bytes;
} tn_carry;

typedef struct tn_model {
  const char *name;
  tn_cpu cpu;
  const tn_recording *recording;
  tn_trace trace;         /* of the inputs: its variables are the function's */
  TN_LIST(tn_site) sites; /* for each allocation of the recording, and then for each result of a setup */
  tn_step_record *steps;  /* the recording's, less their setups */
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

/* source.c. Adds the kernels' own needs to the workspace, and sets the identity. */
tin_status tn_model_source(tn_model *model, tn_text *source);
/* `int NAME_run(...)` */
void tn_model_signature(const tn_model *model, tn_text *text);

/* files.c */
tin_status tn_model_save(const tn_model *model, const tn_text *source, const char *folder);

#endif
