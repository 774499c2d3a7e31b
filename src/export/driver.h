/* The source of a compiled model for one instruction set. */
#ifndef TN_EXPORT_DRIVER_H
#define TN_EXPORT_DRIVER_H

#include "export/model.h"

#define TN_DRIVER_ENTRY "describe_code"

typedef struct tn_weight {
  tn_buffer *buffer;
  bool is_written; /* by some variant */
} tn_weight;

/* The recordings of one function at several sizes, which share their weights. */
typedef struct tn_variants {
  tn_model *at;
  int count;
  TN_LIST(tn_weight) weights;
  tn_map weight_numbers; /* by buffer, plus one */
} tn_variants;

tin_status tn_write_driver(const tn_variants *variants, const tn_cpu *cpu, tn_text *source);

#endif
