/* What this machine's CPU can do. */
#ifndef TN_CPU_HOST_H
#define TN_CPU_HOST_H

#include "codegen/vector/generate.h"

#define TN_AVX2_FLAGS "-mavx2 -mfma -mf16c -mbmi2"
#define TN_AVX512_FLAGS TN_AVX2_FLAGS " -mavx512f -mavx512vl -mavx512bw -mavx512dq"

typedef struct tn_instruction_set {
  char name[64];
  int vector_bytes, vector_registers;
  uint32_t features;
  char flags[192]; /* that let a C compiler use it */
} tn_instruction_set;

/* The widest set that the CPU has and the option CPU_VECTOR_BITS allows. */
const tn_instruction_set *tn_host_instruction_set(void);
/* Whether that one or a narrower one has vectors of this size, with these features. */
bool tn_host_has(int vector_bytes, uint32_t features);
/* The threads that kernels use, under the current options. */
int tn_host_threads(void);
/* The CPU as the schedules see it, under the current options. */
tn_cpu tn_host_cpu(const tn_instruction_set *set);

#endif
