/* What this machine's CPU can do. */
#ifndef TN_CPU_HOST_H
#define TN_CPU_HOST_H

#include "codegen/vector/generate.h"

typedef struct tn_instruction_set {
  char name[64];
  int vector_bytes, vector_registers;
  uint32_t features;
  char flags[192]; /* that let a C compiler use it */
} tn_instruction_set;

/* The widest set that the CPU has and the option CPU_VECTOR_BITS allows. */
const tn_instruction_set *tn_host_instruction_set(void);
/* The CPU as the schedules see it, under the current options. */
tn_cpu tn_host_cpu(const tn_instruction_set *set);

#endif
