/* Packs the rows of a quantized contraction: each group's codes in the order of the depth, and then its terms. */
#include "codegen/vector/quantized.h"

/* A term that is the same in all columns, as a scalar. */
static tn_formula *scalar_term(tn_writer *w, tn_simd *at, int expr, tin_dtype dtype, const char *absent) {
  if (expr < 0) return F(absent);
  return tn_convert(w, dtype, at->first.kernel->exprs[expr].dtype, tn_value_at(w, &at->first, expr));
}

static tn_formula *zero_point(tn_writer *w, tn_simd *at, const tn_coded_side *side) {
  return F("(u32)$ + $", scalar_term(w, at, side->factor.zero, TIN_INT32, "0"), side->bias);
}

/* The rows' codes with their bias, or their floats. Lanes past the end are 0. */
static tn_formula *row_values(tn_writer *w, const tn_quantized_gemm *gemm, tn_simd *at) {
  const tn_quantized *factor = &gemm->rows.factor;
  tin_dtype dtype = gemm->instruction ? TIN_INT32 : TIN_FLOAT32;
  tn_formula *values = tn_simd_value(w, at, gemm->instruction ? factor->codes : gemm->rows.side.operand);
  if (gemm->instruction && factor->predicate >= 0) {
    tn_formula *zero = tn_simd_splat(w, at, dtype, scalar_term(w, at, factor->zero, dtype, "0"));
    values = tn_simd_select(w, at, dtype, tn_simd_value(w, at, factor->predicate), values, zero);
  }
  values = F("$ + $", values, gemm->rows.bias);
  if (at->mask) values = tn_simd_select(w, at, dtype, at->mask, values, tn_simd_splat(w, at, dtype, F("0")));
  return tn_constant(w, "values", tn_simd_type(at, dtype), values);
}

static void write_row_terms(tn_writer *w, const tn_quantized_gemm *gemm, tn_simd *at, tn_formula *terms,
                            tn_formula *sums) {
  LET(zero, U32, "$", zero_point(w, at, &gemm->rows));
  LET(sum, U32, "$ - $ * $", tn_simd_reduce(w, at, TIN_OP_ADD, TIN_INT32, sums), zero,
      gemm->depth.size / gemm->n_groups);
  DO("$[0] = -$ * $", terms, sum, gemm->flags & TN_HAS_COLUMN_ZERO ? F("1") : zero_point(w, at, &gemm->columns));
  DO("$[1] = $", terms, zero);
  if (!(gemm->flags & TN_HAS_SCALES)) return;
  LET(scale, F32, "$", scalar_term(w, at, gemm->rows.factor.scale, TIN_FLOAT32, "1"));
  DO("((f32 *)$)[2] = $", terms, scale);
  DO("((f32 *)$)[3] = $ * (i32)$", terms, gemm->columns.factor.subtracts_offset ? F("-$", scale) : scale, sum);
}

/* Each run along the axis of the words is padded with zeros to whole words, and may spill onto what comes next. */
static void pack_row(tn_writer *w, const tn_simd *task, const tn_quantized_gemm *gemm, tn_formula *row,
                     tn_formula *array) {
  const tn_nest *depth = &gemm->depth;
  tn_simd at = tn_simd_along(w, task, tn_last_axis(depth), gemm->lanes);
  tn_simd_locate(w, &at, &gemm->rows.side.nest, row);
  tn_type element = gemm->instruction ? tn_type_of(TIN_INT8) : F32;
  VAR(to, tn_pointer_to(element), "($ *)$", element, array);
  const tn_quantized *factor = &gemm->rows.factor;
  int needed[] = {gemm->instruction ? factor->codes : gemm->rows.side.operand, factor->predicate};
  tn_roots roots = {needed, 1 + (gemm->instruction && factor->predicate >= 0)};
  tn_box box = tn_find_block(w, &at, depth, F("0"));
  for (int i = 0; i < gemm->n_group_axes; i++) tn_open_loop(w, &at, &depth->loops[i], &box);
  VAR(sums, tn_simd_type(&at, TIN_INT32), "$", tn_simd_splat(w, &at, TIN_INT32, F("0")));
  SCOPE {
    tn_simd within = tn_simd_copy(w, &at);
    tn_loop run = depth->loops[depth->count - 1];
    run.step = gemm->lanes;
    /* A short run is one vector, whose masks the loops around it can share. */
    tn_formula *counter = run.block <= run.step ? tn_open_loop(w, &within, &run, &box) : NULL;
    uint32_t left = 0;
    for (int i = gemm->n_group_axes; i < depth->count - !!counter; i++) left |= 1u << depth->loops[i].axis;
    for (int i = gemm->n_group_axes; i < depth->count - 1; i++) {
      tn_simd_hoist(w, &within, roots, left);
      tn_open_loop(w, &within, &depth->loops[i], &box);
      left &= ~(1u << depth->loops[i].axis);
    }
    SCOPE {
      if (!counter) counter = tn_open_loop(w, &within, &run, &box);
      tn_formula *values = row_values(w, gemm, &within);
      DO("store<$>($ + $, $)", ((tn_type){element.dtype, gemm->lanes}), to, counter, values);
      if (gemm->instruction) DO("$ += $", sums, values);
    }
    DO("$ += $", to, tn_round_up(run.block, TN_WORD_CODES));
  }
  if (!gemm->instruction) return;
  write_row_terms(w, gemm, &at, F("(u32 *)$", to), sums);
  DO("$ += $", to, 4 * TN_GROUP_TERMS);
}

/* Rows that only fill up a tile are multiplied and dropped. Left as they were, they might hold slow subnormals. */
void tn_pack_tile(tn_writer *w, tn_simd *task, const tn_quantized_gemm *gemm, tn_formula *m, tn_formula *tile) {
  NOTE("pack rows");
  LET(count, I64, "min($, $ - $)", gemm->tile_rows, tn_nest_extent(w, &task->first, &gemm->rows.side.nest, I64), m);
  FOR (row, I64, 0, count, 1)
    pack_row(w, task, gemm, tn_let(w, I64, F("$ + $", m, row)), F("$ + $ * $", tile, row, tn_row_stride(gemm)));
  IF ("$ < $", count, gemm->tile_rows)
    DO("memset($ + $ * $, 0, ($ - $) * $)", tile, count, tn_row_stride(gemm), gemm->tile_rows, count,
       4 * tn_row_stride(gemm));
}

tn_formula *tn_find_tile(tn_writer *w, const tn_simd *task, const tn_quantized_gemm *gemm, tn_formula *all,
                         tn_formula *batch, tn_formula *m) {
  tn_iteration at = tn_iteration_copy(w, &task->first);
  int64_t unit = gemm->tile_rows;
  tn_formula *rows = tn_nest_extent(w, &at, &gemm->rows.side.nest, I64);
  return F("$ + ($ * (($ + $) / $ * $) + $) * $", all, batch, rows, unit - 1, unit, unit, m, tn_row_stride(gemm));
}

tn_formula *tn_write_row_packing(tn_writer *w, const tin_kernel *kernel, const tn_quantized_gemm *gemm,
                                 tn_nest *batches) {
  int64_t tiles = tn_ceil_div(gemm->rows.side.nest.size, gemm->tile_rows);
  tn_gemm_side rows = gemm->rows.side;
  rows.block = tn_even_block(tiles, 4 * TN_TASK_COST / tn_row_stride(gemm) / gemm->tile_rows, 1) * gemm->tile_rows;
  tn_formula *all = tn_take_shared(w, U32, batches->size * tiles * gemm->tile_rows * tn_row_stride(gemm));
  tn_simd task = tn_begin_phase(w, kernel);
  tn_formula *blocks = tn_count_ranges(w, &task, &rows);
  tn_open_tasks(w, batches->size * tn_ceil_div(rows.nest.size, rows.block),
                F("$ * $", tn_count_blocks_in_use(w, &task, batches), blocks));
  LET(batch, I64, "(u64)$ / $", w->phase->task, blocks);
  tn_interval range = tn_find_range(w, &task, &rows, "row", F("1"));
  tn_open_block(w, &task, batches, batch);
  FOR (m, I64, range.start, range.end, gemm->tile_rows)
    tn_pack_tile(w, &task, gemm, m, tn_find_tile(w, &task, gemm, all, batch, m));
  return all;
}
