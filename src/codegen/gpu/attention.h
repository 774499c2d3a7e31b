/* What attention.c shares with attention_definitions.c, which tells the templates of a call. */
#ifndef TN_GPU_ATTENTION_H
#define TN_GPU_ATTENTION_H

#include "codegen/gpu/contraction.h"
#include "ir/attention.h"

/* One call that is being written. */
typedef struct tn_gpu_attention_call {
  tn_attention_site site;
  const tn_score_kernel *expressions;
  const tn_matrix_instruction *instruction;
  const char *staged[TN_MAX_TERMS]; /* the type of a term's stage, or NULL */
  int stage_bytes;                  /* of each warp */
  int key_tile;
} tn_gpu_attention_call;

/* Whether the rows of an operand can be read 16 bytes at a time. */
bool tn_attention_in_chunks(const tn_gpu *gpu, const tn_attention_site *site, int role);
/* The LOAD of a term, or -1. */
int tn_load_of_term(const tn_gpu_attention_call *a, int term);

/* An operand and its numbers. Symbolic ones come from the Place `at`. */
tn_formula *tn_attention_operand(tn_writer *w, const tn_gpu_attention_call *a, tn_formula *at, int role,
                                 tn_formula *buffer);
tn_formula *tn_attention_offset(tn_writer *w, tn_formula *at, const tn_attention_site *site, int role);
tn_formula *tn_attention_size(tn_writer *w, tn_formula *at, const tn_attention_site *site, int role, int axis);

/* The first also includes attention_common.cu. */
void tn_define_attention_sizes(tn_writer *w, const tn_gpu_attention_call *a);
void tn_define_attention_expressions(tn_writer *w, const tn_gpu_attention_call *a);

#endif
