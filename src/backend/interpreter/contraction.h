/* Contractions in float32, a tile at a time, so that each operand is evaluated once for many products. */
#ifndef TN_INTERPRETER_CONTRACTION_H
#define TN_INTERPRETER_CONTRACTION_H

#include "backend/interpreter/routine.h"

typedef struct tn_tile_routines {
  tn_routine a, b, finish; /* their lanes run along M, N and N */
  int depth;               /* of a tile, along K */
  size_t bytes;            /* of the memory for tiles */
} tn_tile_routines;

bool tn_is_tiled(const tin_kernel *kernel);
bool tn_tiling_build(tn_arena *arena, const tin_kernel *kernel, tn_tile_routines *tiling);
void tn_tiling_run(const tn_tile_routines *tiling, const tin_kernel *kernel, tn_machine *machine, void *memory);

#endif
