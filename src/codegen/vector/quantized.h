/* The schedule of a quantized contraction, which multiplies codes as bytes and scales the sum of each group.
 *
 * As in a GEMM, one factor gives a tile's columns, as vectors, and the other its rows. The depth is read in words: four
 * codes that share a lane. Rows are packed. Columns, as a rule the weights, are read where they lie, and go straight to
 * the instruction if there are few rows, or else into panels.
 *
 * With a row a = sa (qa - za) and a column b = sb (qb - zb) + ob, a group adds to the total
 *
 *   sa sb (sum(qa qb) - zb A - za B) + sa A ob,   where A = sum(qa - za) and B = sum(qb).
 *
 * So each group of a row is followed by the four terms -A, za, sa and sa A, and each of a column by zb, B, sb and ob.
 * If zb is the same in all columns, the row's first term is -zb A, and the sums start from it. */
#ifndef TN_VECTOR_QUANTIZED_H
#define TN_VECTOR_QUANTIZED_H

#include "codegen/quantized.h"
#include "codegen/vector/gemm.h"

enum { TN_WORD_CODES = 4, TN_GROUP_TERMS = 4, TN_KEYS = 16 };
enum { TN_FEW_ROWS = 4 }; /* that multiply columns as they are unpacked */
/* Which terms count. library/preamble.inc has the same flags. */
enum { TN_HAS_COLUMN_ZERO = 1, TN_HAS_ROW_ZERO = 2, TN_HAS_SCALES = 4, TN_HAS_OFFSET = 8 };

typedef struct tn_coded_side {
  tn_gemm_side side;
  tn_quantized factor;
  int bias; /* 0, 128 or -128: added to the codes and the zero point, to give them the instruction's sign */
} tn_coded_side;

typedef struct tn_quantized_gemm {
  /* NULL if the rows are floats. The columns are then dequantized as they are read, and groups have no terms. */
  const tn_matrix_instruction *instruction;
  const tn_matrix_instruction *word_instruction; /* the same, or one for a single row and word, with the same signs */
  tn_coded_side rows, columns;
  int key; /* a byte whose low four bits alone decide the columns' codes, which then come from a table; or -1 */
  uint32_t batch;
  tn_nest depth; /* first the axes along which any term varies, and last that of the words */
  int n_group_axes;
  int64_t n_groups, steps; /* the words of a group */
  int flags;
  int lanes, tile_rows, tile_vectors;
  bool is_dense; /* neighbouring columns are neighbours in memory */
  bool has_panels, packs_rows_first, stores_transposed;
  double cost;
} tn_quantized_gemm;

/* The words of one group of a packed row or column, and of all of it. A float is a word. */
static inline int64_t tn_group_words(const tn_quantized_gemm *gemm) {
  return gemm->instruction ? gemm->steps + TN_GROUP_TERMS : gemm->steps * TN_WORD_CODES;
}
static inline int64_t tn_packed_words(const tn_quantized_gemm *gemm) { return gemm->n_groups * tn_group_words(gemm); }
static inline int64_t tn_panel_vectors(const tn_quantized_gemm *gemm) {
  return tn_packed_words(gemm) * gemm->tile_vectors;
}

/* In words. A packed row has room for a vector that spills past its end. */
static inline int64_t tn_row_stride(const tn_quantized_gemm *gemm) {
  return tn_spread_stride(tn_packed_words(gemm) + TN_CACHE_LINE / 4);
}

/* instructions.c. The quickest for columns of such codes, and so many rows and terms of each sum. */
const tn_matrix_instruction *tn_choose_byte_instruction(const tn_cpu *cpu, tn_code_range columns, int64_t rows,
                                                        int64_t depth);
/* quantized_plan.c. The cost is infinite if the kernel is no such contraction. */
tn_quantized_gemm tn_plan_quantized(tn_writer *w, const tin_kernel *kernel);

/* quantized_rows.c */

/* Packs the tile of rows from `m`. */
void tn_pack_tile(tn_writer *w, tn_simd *task, const tn_quantized_gemm *gemm, tn_formula *m, tn_formula *tile);
/* Writes a phase that packs all the tiles to shared scratch, and gives that. */
tn_formula *tn_write_row_packing(tn_writer *w, const tin_kernel *kernel, const tn_quantized_gemm *gemm,
                                 tn_nest *batches);
/* The tile from row `m` among `all` those. */
tn_formula *tn_find_tile(tn_writer *w, const tn_simd *task, const tn_quantized_gemm *gemm, tn_formula *all,
                         tn_formula *batch, tn_formula *m);

/* unpack.c: reads one vector of columns along the whole depth. */

typedef struct tn_column_reader tn_column_reader;

/* What is done with them. Groups and steps are numbered from the start of the depth and of their group. */
typedef struct tn_column_visitor {
  void *context;
  void (*start_group)(tn_writer *w, void *context, tn_formula *group);
  /* `count` is how many of the word's codes lie within the depth. */
  void (*visit_word)(tn_writer *w, void *context, tn_column_reader *reader, tn_formula *step, int count);
  void (*end_group)(tn_writer *w, void *context, tn_column_reader *reader, tn_formula *group); /* or NULL */
} tn_column_visitor;

/* Visits the columns from `first`. Lanes past the last column repeat it. */
void tn_read_columns(tn_writer *w, const tn_simd *task, const tn_quantized_gemm *gemm, tn_formula *first,
                     const tn_column_visitor *visitor);
/* A reader at the same depth of the columns from `first`, for the open block. */
tn_column_reader *tn_reader_beside(tn_writer *w, const tn_column_reader *reader, tn_formula *first);
/* The current word, with its bias. Codes past the depth are 0. */
tn_formula *tn_read_word(tn_writer *w, tn_column_reader *reader);
/* The value of `expr`, which is the same for the whole group, as `dtype`. */
tn_formula *tn_read_term(tn_writer *w, tn_column_reader *reader, int expr, tin_dtype dtype);
/* The factor itself, at code number `position` of the current word. */
tn_formula *tn_read_dequantized(tn_writer *w, tn_column_reader *reader, int position);

#endif
