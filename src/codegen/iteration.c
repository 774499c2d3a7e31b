/* The order in which a kernel's expressions are computed. scalar.c spells each op. */
#include "codegen/iteration.h"

#include <string.h>

tn_iteration tn_iteration_new(tn_writer *w, const tin_kernel *kernel) {
  return (tn_iteration){kernel, .values = NEW(tn_formula *, kernel->n_exprs)};
}

tn_iteration tn_iteration_copy(tn_writer *w, const tn_iteration *outer) {
  tn_iteration at = *outer;
  at.values = memcpy(NEW(tn_formula *, at.kernel->n_exprs), at.values, (size_t)at.kernel->n_exprs * sizeof *at.values);
  return at;
}

void tn_move(tn_iteration *at, int axis, tn_formula *counter) {
  at->counters[axis] = counter;
  for (int i = 0; i < at->kernel->n_exprs; i++)
    if (at->kernel->exprs[i].axes >> axis & 1) at->values[i] = NULL;
}

void tn_borrow(const tin_kernel *kernel, tn_formula **to, tn_formula *const *values, uint32_t axes) {
  for (int i = 0; i < kernel->n_exprs; i++)
    if (values[i] && !(kernel->exprs[i].axes & axes)) to[i] = values[i];
}

tn_formula *tn_pick(tn_writer *w, const tn_iteration *at, const tin_expr *access, tn_formula *const *choices) {
  tn_formula *picked = choices[0];
  for (int i = 1; i < tn_count_choices(at->kernel, access); i++)
    picked = F("$ >= $ ? $ : $", at->counters[0], at->kernel->first_strips[i], choices[i], picked);
  return picked;
}

tn_formula *tn_buffer_at(tn_writer *w, const tn_iteration *at, const tin_expr *access) {
  return tn_pick(w, at, access, w->buffers + access->slot);
}

/* One expression whose operands all have values. */
static tn_formula *compute(tn_writer *w, tn_iteration *at, const tin_expr *expr) {
  tn_type type = tn_type_of(tn_held_dtype(expr));
  switch (expr->op) {
  case TIN_OP_CONST: return tn_literal(w, expr->dtype, expr->value);
  case TIN_OP_AXIS: return tn_let(w, type, at->counters[expr->slot]);
  case TIN_OP_SCALAR: return tn_let(w, type, F("($)$", type, w->scalars[expr->slot]));
  case TIN_OP_LOAD:
    return tn_let(
        w, type,
        F("$ ? $[$] : 0", tn_value_at(w, at, expr->src[1]), tn_buffer_at(w, at, expr), at->values[expr->src[0]]));
  default: return tn_let(w, type, tn_elementwise_at(w, at, expr));
  }
}

tn_formula *tn_value_at(tn_writer *w, tn_iteration *at, int expr) {
  if (expr < 0 || at->values[expr]) return expr < 0 ? NULL : at->values[expr];
  const bool *needed = tn_reach(w, at->kernel, TN_ROOT(expr), at->values);
  for (int i = 0; i <= expr; i++)
    if (needed[i]) at->values[i] = compute(w, at, &at->kernel->exprs[i]);
  return at->values[expr];
}

tn_formula *tn_address_at(tn_writer *w, tn_iteration *at, const tin_expr *access) {
  return F("$ + $", tn_buffer_at(w, at, access), tn_value_at(w, at, access->src[0]));
}

void tn_hoist(tn_writer *w, tn_iteration *at, int expr, uint32_t axes) {
  const bool *needed = tn_reach(w, at->kernel, TN_ROOT(expr), at->values);
  for (int i = 0; i <= expr; i++) {
    const tin_expr *value = &at->kernel->exprs[i];
    bool is_ready = needed[i] && !(value->axes & axes) && value->op != TIN_OP_STORE && !tn_spans_inner_axes(value->op);
    for (int s = 0; s < 3; s++) is_ready &= value->src[s] < 0 || at->values[value->src[s]];
    if (is_ready && (value->op != TIN_OP_AXIS || at->counters[value->slot])) at->values[i] = compute(w, at, value);
  }
}

void tn_store_at(tn_writer *w, tn_iteration *at, tn_roots stores) {
  for (int i = 0; i < stores.count; i++)
    for (int s = 0; s < 3; s++) tn_value_at(w, at, at->kernel->exprs[stores.at[i]].src[s]);
  for (int i = 0; i < stores.count; i++) {
    const tin_expr *store = &at->kernel->exprs[stores.at[i]];
    tn_formula *element = F("$[$]", tn_buffer_at(w, at, store), at->values[store->src[0]]);
    tn_formula *value = at->values[store->src[1]];
    if (store->combine)
      value = tn_combine_stored(w, store->combine, at->kernel->buffers[store->slot].dtype, element, value);
    IF ("$", tn_value_at(w, at, store->src[2])) DO("$ = $", element, value);
  }
}

tn_formula *tn_extent(tn_writer *w, tn_iteration *at, int axis) {
  const tin_axis *about = &at->kernel->axes[axis];
  return about->extent >= 0 ? tn_value_at(w, at, about->extent) : tn_number(w, about->size);
}

tn_formula *tn_nest_extent(tn_writer *w, tn_iteration *at, const tn_nest *nest, tn_type type) {
  if (!nest->is_symbolic) return tn_number(w, nest->size);
  tn_formula *product = F("($)1", type);
  for (int i = 0; i < nest->count; i++) product = F("$ * $", product, tn_extent(w, at, nest->loops[i].axis));
  return product;
}

void tn_move_to_position(tn_writer *w, tn_iteration *at, const tn_nest *nest, tn_formula *position, tn_type type) {
  tn_type word = tin_dtype_size(type.dtype) == 4 ? U32 : U64;
  for (int i = nest->count - 1; i > 0; i--) {
    tn_formula *extent = nest->size ? tn_extent(w, at, nest->loops[i].axis) : F("1");
    tn_move(at, nest->loops[i].axis, tn_let(w, type, F("($)$ % ($)$", word, position, word, extent)));
    position = tn_let(w, type, F("($)$ / ($)$", word, position, word, extent));
  }
  if (nest->count > 0) tn_move(at, nest->loops[0].axis, position);
}

/* A statement may read what the one before it wrote, so each starts from an iteration that has only the counters. A
 * chain of statements may be long, so they wait on a stack, each with the block that it goes in. */
void tn_write_loops(tn_writer *w, const tin_kernel *kernel) {
  typedef struct {
    int expr;
    tn_statement *block;
    const tn_iteration *counters;
  } statement;
  statement *waiting = NEW(statement, kernel->n_stores + kernel->n_exprs), *top = waiting;
  tn_iteration outside = tn_iteration_new(w, kernel);
  for (int i = kernel->n_stores - 1; i >= 0; i--) *top++ = (statement){kernel->stores[i], w->block, &outside};
  while (top > waiting) {
    statement next = *--top;
    const tin_expr *expr = &kernel->exprs[next.expr];
    w->block = next.block;
    if (expr->op == TIN_OP_STORE || expr->slot >= 0) {
      tn_iteration at = tn_iteration_copy(w, next.counters), *inside = NEW(tn_iteration, 1);
      if (expr->op == TIN_OP_STORE) {
        tn_store_at(w, &at, TN_ROOT(next.expr));
        continue;
      }
      *inside = *next.counters;
      inside->counters[expr->slot] = tn_open_for(w, "axis", I64, F("0"), tn_extent(w, &at, expr->slot), F("1"));
      next.counters = inside;
    }
    for (int s = 1; s >= 0; s--)
      if (expr->src[s] >= 0) *top++ = (statement){expr->src[s], w->block, next.counters};
  }
}
