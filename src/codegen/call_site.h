/* The numbers of a named call's operands as formulas. Some are known only at launch, and come from `w->scalars`. */
#ifndef TN_CODEGEN_CALL_SITE_H
#define TN_CODEGEN_CALL_SITE_H

#include "codegen/tree.h"
#include "tinsmith/backend.h"

static inline tn_formula *tn_operand_size(tn_writer *w, const tin_call_site *call, int slot, int axis) {
  int scalar = call->at_launch ? call->at_launch[slot].shape[axis] : -1;
  return scalar < 0 ? tn_number(w, call->operands[slot].shape[axis]) : w->scalars[scalar];
}

/* The stride of `axis`, or the offset for an axis of -1. */
static inline tn_formula *tn_operand_step(tn_writer *w, const tin_call_site *call, int slot, int axis) {
  int64_t step = axis < 0 ? call->operands[slot].offset : call->operands[slot].strides[axis];
  int scalar = !call->at_launch ? -1 : axis < 0 ? call->at_launch[slot].offset : call->at_launch[slot].strides[axis];
  return scalar < 0 ? tn_number(w, step) : F("$ * $", w->scalars[scalar], step);
}

#endif
