/* Unpacking. It is not generated code, so a weight that exists only as panels can be read back with no compiler. */
#include "codegen/packing.h"

#include <string.h>

#include "codegen/nest.h"

enum { COLUMNS_AT_ONCE = 16 };

static int64_t count_points(const tn_packed_axis *axes, int count) {
  int64_t points = 1;
  for (int i = 0; i < count; i++) points *= axes[i].size;
  return points;
}

static int64_t offset_of(const tn_packed_axis *axes, int count, int64_t position) {
  int64_t offset = 0;
  for (int i = count - 1; i >= 0; position /= axes[i--].size) offset += position % axes[i].size * axes[i].stride;
  return offset;
}

/* Cuts the axes down to their block `number`, and returns the offset of its first point. */
static int64_t cut_to_block(tn_packed_axis *axes, int count, int64_t number) {
  int64_t offset = 0;
  for (int i = count - 1; i >= 0; i--) {
    int64_t blocks = tn_ceil_div(axes[i].size, axes[i].block), start = number % blocks * axes[i].block;
    number /= blocks;
    offset += start * axes[i].stride;
    axes[i].size = TN_MIN(axes[i].block, axes[i].size - start);
  }
  return offset;
}

static inline void copy_element(char *to, const char *from, int bytes) {
  memcpy(to, from, bytes == 4 ? 4 : bytes == 2 ? 2 : (size_t)bytes);
}

/* Unpacks all the panels of one block of depth. */
static void unpack_block(const tn_packing *p, const tn_packed_axis *depth, char *source, const char *packed) {
  const tn_packed_axis *columns = p->axes + p->n_batch;
  int64_t n_columns = count_points(columns, p->n_columns), n_steps = count_points(depth, p->n_depth);
  for (int64_t first = 0, count; first < n_columns; first += count) {
    int64_t offsets[COLUMNS_AT_ONCE], within = first % p->panel;
    count = TN_MIN(TN_MIN(COLUMNS_AT_ONCE, p->panel - within), n_columns - first);
    for (int i = 0; i < count; i++) offsets[i] = offset_of(columns, p->n_columns, first + i) * p->element_bytes;
    for (int64_t step = 0; step < n_steps; step++) {
      char *to = source + offset_of(depth, p->n_depth, step) * p->element_bytes;
      const char *word = packed + (first - within) * p->steps + (step / 4 * p->panel + within) * 4 + step % 4;
      for (int64_t i = 0; p->element_bytes == 1 && i < count; i++) to[offsets[i]] = (char)(word[4 * i] ^ p->flip);
      if (p->element_bytes == 1) continue;
      const char *from = packed + ((first - within) * p->steps + step * p->panel + within) * p->element_bytes;
      for (int64_t i = 0; i < count; i++) copy_element(to + offsets[i], from + i * p->element_bytes, p->element_bytes);
    }
  }
}

void tn_unpack(const tn_packing *packing, void *source, const void *packed) {
  const tn_packed_axis *columns = packing->axes + packing->n_batch, *depth = columns + packing->n_columns;
  int64_t n_blocks = 1, width = tn_round_up(count_points(columns, packing->n_columns), packing->panel);
  for (int i = 0; i < packing->n_depth; i++) n_blocks *= tn_ceil_div(depth[i].size, depth[i].block);
  for (int64_t i = 0; i < count_points(packing->axes, packing->n_batch) * n_blocks; i++) {
    tn_packed_axis block[TIN_MAX_AXES];
    memcpy(block, depth, (size_t)packing->n_depth * sizeof *block);
    int64_t start = offset_of(packing->axes, packing->n_batch, i / n_blocks);
    start += cut_to_block(block, packing->n_depth, i % n_blocks);
    unpack_block(packing, block, (char *)source + start * packing->element_bytes,
                 (const char *)packed + i * width * packing->steps * packing->element_bytes);
  }
}
