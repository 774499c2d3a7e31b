/* SCAN kernels. A long row is cut into parts: one phase finds the total of each, and the next starts each part from the
 * totals before it. */
#include "codegen/vector/ordered.h"

/* Scanning within a vector regroups the terms, which may only change how they round in float64. */
static bool can_regroup(const tin_expr *scan) {
  bool is_exact = !tin_dtype_is_float(scan->dtype) && scan->dtype != TIN_BOOL;
  return is_exact || (scan->dtype == TIN_FLOAT32 && scan->combine == TIN_OP_ADD);
}

/* A product that is regrouped may overflow where it would not have. */
static bool can_split(const tin_expr *scan) { return can_regroup(scan) || scan->combine != TIN_OP_MUL; }

typedef struct scanning {
  const tin_kernel *kernel;
  const tin_expr *scan;
  tin_dtype wide; /* of the running value */
  tn_vector_choice vectors;
  tn_nest kept;
  int64_t n_parts;
  tn_formula *totals; /* a vector for each task */
} scanning;

static tn_formula *identity_of(tn_writer *w, const scanning *s, const tn_simd *at) {
  return tn_simd_splat(w, at, s->wide, tn_identity_literal(w, s->scan->combine, s->wide));
}

static tn_formula *term_of(tn_writer *w, const scanning *s, tn_simd *at) {
  return tn_simd_convert(w, at, s->wide, s->scan->dtype, tn_simd_value(w, at, s->scan->src[0]));
}

static void accumulate(tn_writer *w, const scanning *s, const tn_simd *at, tn_formula *running, tn_formula *next) {
  DO("$ = $", running, tn_simd_operate(w, at, s->scan->combine, s->wide, running, next));
}

static tn_formula *total_of(tn_writer *w, const scanning *s, const tn_simd *at, tn_formula *task) {
  return F("*($ *)($ + $ * $)", tn_simd_type(at, s->wide), s->totals, task, w->cpu->vector_bytes / 8);
}

static void write_totals(tn_writer *w, scanning *s) {
  s->totals = tn_take_shared(w, U64, tn_count_blocks(s->kernel, &s->kept) * s->n_parts * w->cpu->vector_bytes / 8);
  tn_row_task task = tn_open_row_tasks(w, s->kernel, s->vectors, &s->kept, s->n_parts);
  tn_simd *at = &task.at;
  NOTE("scan in parts");
  tn_open_block(w, at, &s->kept, task.block);
  tn_type type = tn_simd_type(at, s->wide);
  bool is_along_row = at->axis == s->kernel->n_kept;
  VAR(total, type, "$", identity_of(w, s, at));
  SCOPE {
    tn_simd inner = tn_simd_copy(w, at);
    tn_open_row(w, &inner, task.part, s->n_parts);
    tn_formula *term = tn_let(w, type, term_of(w, s, &inner));
    if (is_along_row && inner.mask)
      term = tn_let(w, type, tn_simd_select(w, &inner, s->wide, inner.mask, term, identity_of(w, s, at)));
    accumulate(w, s, &inner, total, term);
  }
  if (is_along_row) total = tn_simd_splat(w, at, s->wide, tn_simd_reduce(w, at, s->scan->combine, s->wide, total));
  DO("$ = $", total_of(w, s, at, w->phase->task), total);
}

void tn_write_scan(tn_writer *w, const tin_kernel *kernel) {
  int number = tn_find_op(kernel, TIN_OP_SCAN);
  const tin_expr *scan = &kernel->exprs[number];
  /* A running sum cannot be blocked, so it is kept in float64 instead. */
  tin_dtype wide = scan->dtype == TIN_FLOAT32 && scan->combine == TIN_OP_ADD ? TIN_FLOAT64 : scan->dtype;
  tn_vector_choice vectors =
      tn_choose_vectors(w, kernel, scan->axes & (can_regroup(scan) ? UINT32_MAX : tn_kept_axes(kernel)));
  if (wide == TIN_FLOAT64 && vectors.axis >= 0) vectors.lanes = w->cpu->vector_bytes / 8;

  scanning s = {kernel, scan, wide, vectors, tn_cut_kept(w, kernel, vectors, 1)};
  tn_nest steps = s.kept;
  tn_cut_nest(kernel, &steps, 1);
  s.n_parts = can_split(scan) ? tn_count_row_parts(w, kernel, &steps, vectors.cost) : 1;
  if (s.n_parts > 1) {
    s.kept = steps;
    write_totals(w, &s);
  }

  tn_row_task task = tn_open_row_tasks(w, kernel, vectors, &s.kept, s.n_parts);
  tn_simd *at = &task.at;
  tn_open_block(w, at, &s.kept, task.block);
  tn_type type = tn_simd_type(at, wide);
  tn_formula *identity = identity_of(w, &s, at);
  VAR(running, type, "$", identity);
  if (s.n_parts > 1)
    FOR (earlier, I64, F("$ - $", w->phase->task, task.part), w->phase->task, 1) {
      accumulate(w, &s, at, running, tn_let(w, type, total_of(w, &s, at, earlier)));
    }
  tn_open_row(w, at, task.part, s.n_parts);
  tn_formula *next = term_of(w, &s, at);
  if (at->axis == kernel->n_kept) {
    NOTE("scan within a vector");
    next = tn_let(w, type, next);
    for (int distance = 1; distance < at->lanes; distance *= 2) {
      tn_formula *earlier = F("shift<$, $>($, $)", distance, type, next, identity);
      next = tn_let(w, type, tn_simd_operate(w, at, scan->combine, wide, earlier, next));
    }
    DO("$ = splat<$>($[$])", running, type, running, at->lanes - 1);
  }
  accumulate(w, &s, at, running, next);
  tn_formula *result = tn_simd_convert(w, at, scan->dtype, wide, running);
  tn_simd_set(at, number, tn_let(w, tn_simd_type(at, scan->dtype), result));
  tn_simd_store(w, at, tn_stores_of(kernel));
}
