#ifndef TN_VECTOR_CPU_H
#define TN_VECTOR_CPU_H

#include <stdbool.h>
#include <stdint.h>

/* Features, which the rows of instructions.c ask for. */
enum {
  TN_CPU_BF16_DOT = 1 << 0,   /* AVX512_BF16 */
  TN_CPU_BYTE_PAIRS = 1 << 1, /* AVX2 */
  TN_CPU_VNNI = 1 << 2,       /* of AVX-512 or AVX, whichever the vectors are */
  TN_CPU_AMX = 1 << 3,
  TN_CPU_NEON_DOT = 1 << 4,
  TN_CPU_NEON_I8MM = 1 << 5,
  TN_CPU_NEON_BF16 = 1 << 6,
};

/* What the schedules need to know of a CPU. */
typedef struct tn_cpu {
  int vector_bytes;
  int vector_registers;
  int64_t cache_bytes; /* of the largest cache that a core has to itself */
  int threads;
  uint32_t features;
  bool follows_long_rows; /* its own prefetcher does, when several are read side by side, and ours would hinder it */
  int rank;               /* of the schedule that a contraction takes, from 0 for the one that is priced lowest */
} tn_cpu;

#endif
