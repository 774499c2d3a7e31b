/* The Cherry machine: its instructions, and a simulator that executes and counts them.
 *
 * Like everything in this folder, it uses only the library's public headers. */
#ifndef TN_CHERRY_MACHINE_H
#define TN_CHERRY_MACHINE_H

#include "tinsmith/cherry.h"

enum {
  CHERRY_SIDE = 32,
  CHERRY_TILE = CHERRY_SIDE * CHERRY_SIDE,
  CHERRY_SLOT = 1 << 21, /* float32 values; the four slots follow each other in one address space */
  CHERRY_SRAM = 4 * CHERRY_SLOT,
  CHERRY_DMA_BYTES_PER_CYCLE = 512,
};

typedef enum cherry_register {
  CHERRY_INPUT,
  CHERRY_WEIGHTS,
  CHERRY_OUTPUT,
  CHERRY_ZERO,
  CHERRY_REGISTERS
} cherry_register;

typedef enum cherry_opcode {
  CHERRY_NONE,
  CHERRY_DMA_IN,   /* from `memory` to SRAM */
  CHERRY_DMA_OUT,  /* from SRAM to `memory` */
  CHERRY_DMA_ZERO, /* zeros to SRAM */
  CHERRY_LOAD,     /* zeroes the rest of the register */
  CHERRY_STORE,
  CHERRY_MOVE,
  /* These add into OUTPUT. */
  CHERRY_MATMUL,
  CHERRY_MULACC,
  /* The rest overwrite it. Down the rows of INPUT, into the first row: */
  CHERRY_SUM,
  CHERRY_MAX,
  /* Of INPUT, then of INPUT and WEIGHTS: */
  CHERRY_RELU,
  CHERRY_EXP,
  CHERRY_LOG,
  CHERRY_GT0,
  CHERRY_ADD,
  CHERRY_SUB,
  CHERRY_MUL,
  CHERRY_DIV,
  CHERRY_POW,
  /* Extensions. A comparison gives 0 or 1. */
  CHERRY_SQRT,
  CHERRY_ABS,
  CHERRY_LESS,
  CHERRY_LESS_EQUAL,
  CHERRY_EQUAL,
  CHERRY_NOT_EQUAL,
  CHERRY_MAXIMUM,
  CHERRY_MINIMUM,
  CHERRY_SELECT, /* INPUT where OUTPUT is nonzero, else WEIGHTS */
  CHERRY_OPCODES
} cherry_opcode;

/* Element (row, column) is at start + row * row_stride + column * column_stride. A stride of 0 broadcasts. */
typedef struct cherry_pattern {
  int64_t start, row_stride, column_stride;
} cherry_pattern;

static inline int64_t cherry_at(cherry_pattern pattern, int64_t row, int64_t column) {
  return pattern.start + row * pattern.row_stride + column * pattern.column_stride;
}

/* A block of main memory. */
typedef struct cherry_memory {
  float *values;
  int64_t count;
} cherry_memory;

typedef struct cherry_instruction {
  cherry_opcode opcode;
  cherry_register reg, source; /* of a load or store, and of a move to `reg` */
  int64_t rows, columns;       /* up to CHERRY_SIDE, except for DMA */
  cherry_pattern sram, dram;
  cherry_memory memory;
} cherry_instruction;

typedef struct cherry_tile {
  float at[CHERRY_SIDE][CHERRY_SIDE];
  int64_t rows, columns; /* all else is known to be zero */
} cherry_tile;

typedef struct cherry_machine {
  cherry_tile registers[CHERRY_REGISTERS];
  tin_cherry_counters counters;
  tin_status fault;      /* after one, instructions are ignored */
  int64_t lines_to_list; /* this many more instructions are printed */
  float sram[CHERRY_SRAM];
} cherry_machine;

void tn_cherry_execute(cherry_machine *machine, const cherry_instruction *instruction);

#endif
