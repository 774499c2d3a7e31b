/* Which expressions become vectors, in what order, and how loads and stores reach memory: whole vectors where the
 * address steps by one along the lanes, else a gather or a scatter. */
#include "codegen/vector/simd.h"

#include <stdlib.h>
#include <string.h>

enum { PREFETCH_BYTES = 4096 };

static const tin_expr *expr_at(const tn_simd *at, int expr) { return &at->first.kernel->exprs[expr]; }

tn_simd tn_simd_along(tn_writer *w, const tn_simd *outer, int axis, int lanes) {
  return (tn_simd){tn_iteration_copy(w, &outer->first), NEW(tn_formula *, outer->first.kernel->n_exprs), axis,
                   axis < 0 ? 1 : lanes, .walks_in_order = outer->walks_in_order};
}

tn_simd tn_simd_within(tn_writer *w, const tn_simd *outer, const tin_kernel *derived) {
  tn_simd at = tn_simd_along(w, outer, outer->axis, outer->lanes);
  at.first.kernel = derived;
  at.mask = outer->mask;
  at.is_tail = outer->is_tail;
  tn_borrow(derived, at.vectors, outer->vectors, 0);
  return at;
}

tn_simd tn_simd_copy(tn_writer *w, const tn_simd *outer) { return tn_simd_within(w, outer, outer->first.kernel); }

static void forget_vectors(tn_simd *at, uint32_t axes) {
  for (int i = 0; i < at->first.kernel->n_exprs; i++)
    if (expr_at(at, i)->axes & axes) at->vectors[i] = NULL;
}

void tn_simd_mask(tn_writer *w, tn_simd *at, tn_formula *count) {
  tn_type type = tn_simd_type(at, TIN_BOOL);
  forget_vectors(at, 1u << at->axis);
  at->mask = count ? tn_constant(w, "mask", type, F("first<$>($)", type, count)) : NULL;
}

void tn_simd_move(tn_writer *w, tn_simd *at, int axis, tn_formula *counter) {
  const tin_axis *about = &at->first.kernel->axes[axis];
  tn_move(&at->first, axis, counter);
  if (axis != at->axis)
    forget_vectors(at, 1u << axis);
  else if (about->extent < 0 && about->size % at->lanes == 0)
    tn_simd_mask(w, at, NULL);
  else
    tn_simd_mask(w, at, F("$ ? $ - $ : $", at->is_tail, tn_extent(w, &at->first, axis), counter, at->lanes));
}

void tn_simd_locate(tn_writer *w, tn_simd *at, const tn_nest *nest, tn_formula *position) {
  tn_move_to_position(w, &at->first, nest, position, tn_counter_type(nest->size));
  forget_vectors(at, nest->axes);
}

bool tn_simd_varies(const tn_simd *at, int expr) {
  return expr >= 0 && at->axis >= 0 && (expr_at(at, expr)->axes >> at->axis & 1);
}

void tn_simd_set(tn_simd *at, int expr, tn_formula *value) {
  (tn_simd_varies(at, expr) ? at->vectors : at->first.values)[expr] = value;
}

/* An operand whose vector, if it varies, has been computed. */
static tn_formula *operand(tn_writer *w, tn_simd *at, int expr) {
  if (expr < 0) return NULL;
  if (tn_simd_varies(at, expr)) return at->vectors[expr];
  return tn_simd_splat(w, at, tn_held_dtype(expr_at(at, expr)), tn_value_at(w, &at->first, expr));
}

static bool is_irregular(const tn_simd *at, int address) {
  return tn_simd_varies(at, address) && (tin_kernel_affine(at->first.kernel, address).irregular >> at->axis & 1);
}

/* The terms of a predicate. Those that are the same in all lanes make a branch, and only the rest a mask. */
typedef struct conditions {
  int count, exprs[16];
} conditions;

static conditions split_predicate(const tn_simd *at, int predicate) {
  conditions all = {predicate >= 0, {predicate}};
  for (int i = 0; i < all.count; i++)
    while (expr_at(at, all.exprs[i])->op == TIN_OP_AND && tn_simd_varies(at, all.exprs[i]) &&
           !at->vectors[all.exprs[i]] && all.count < TN_COUNT(all.exprs)) {
      all.exprs[all.count++] = expr_at(at, all.exprs[i])->src[1];
      all.exprs[i] = expr_at(at, all.exprs[i])->src[0];
    }
  return all;
}

/* Where the lanes of a LOAD or STORE are. */
typedef struct access {
  tn_formula *pointer;
  tn_formula *mask, *predicate; /* a vector and a scalar; either may be NULL */
  tn_formula *index;            /* of each lane from the pointer, or NULL if they are consecutive */
  int64_t stride;               /* between the lanes, if it is constant */
} access;

static access find_access(tn_writer *w, tn_simd *at, const tin_expr *expr) {
  access lanes = {w->buffers[expr->slot], at->mask};
  int address = expr->src[0];
  if (is_irregular(at, address)) {
    lanes.index = tn_simd_convert(w, at, TIN_INT32, tn_held_dtype(expr_at(at, address)), operand(w, at, address));
  } else {
    lanes.stride = tin_kernel_affine(at->first.kernel, address).stride[at->axis];
    lanes.pointer = tn_address_at(w, &at->first, expr);
    if (lanes.stride != 1) lanes.index = F("iota<$>() * $", tn_simd_type(at, TIN_INT32), lanes.stride);
  }
  conditions all = split_predicate(at, tn_predicate_of(expr));
  for (int i = 0; i < all.count; i++) {
    if (tn_simd_varies(at, all.exprs[i]))
      lanes.mask = F("$ & $", lanes.mask, operand(w, at, all.exprs[i]));
    else
      lanes.predicate = F("$ & $", lanes.predicate, tn_value_at(w, &at->first, all.exprs[i]));
  }
  if (lanes.index && !lanes.mask) lanes.mask = tn_simd_splat(w, at, TIN_BOOL, F("1"));
  return lanes;
}

static tn_type stored_type(const tn_simd *at, tin_dtype dtype) {
  return (tn_type){dtype == TIN_BOOL ? TIN_UINT8 : dtype, at->lanes};
}

static tn_formula *read_lanes(tn_writer *w, const tn_simd *at, tin_dtype dtype, access from) {
  tn_type type = stored_type(at, dtype);
  const char *helper = from.index ? "gather" : from.mask ? "load_where" : "load";
  if (from.stride == -1 || (from.stride == 2 && tin_dtype_size(dtype) == 4)) {
    helper = from.stride == 2 ? "load_alternate" : "load_backward";
    from.index = NULL;
  }
  /* A reversed load whose lanes are all masked, as inside a reflected border, would still wait for its cold lines. */
  if (from.stride == -1) from.predicate = F("$ & any<$>($)", from.predicate, tn_simd_type(at, TIN_BOOL), from.mask);
  tn_formula *value = F("$<$>($, $, $)", helper, type, from.pointer, from.index, from.mask);
  if (from.predicate) value = F("$ ? $ : $", from.predicate, value, tn_simd_splat(w, at, type.dtype, F("0")));
  return tn_simd_convert(w, at, dtype, type.dtype, value);
}

static void write_lanes(tn_writer *w, const tn_simd *at, tin_dtype dtype, access to, tn_formula *value) {
  tn_type type = stored_type(at, dtype);
  const char *helper = to.index ? "scatter" : to.mask ? "store_where" : "store";
  if (to.stride == 2 && tin_dtype_size(dtype) == 4) helper = "store_alternate", to.index = NULL;
  value = tn_simd_convert(w, at, type.dtype, dtype, value);
  IF ("$", to.predicate) DO("$<$>($, $, $, $)", helper, type, to.pointer, to.index, value, to.mask);
}

void tn_simd_write(tn_writer *w, const tn_simd *at, tin_dtype dtype, tn_formula *to, tn_formula *value) {
  if (at->axis < 0)
    DO("*$ = $", to, value);
  else
    write_lanes(w, at, dtype, (access){to, at->mask}, value);
}

static bool shares_lines(const tin_kernel *kernel, const tin_expr *a, const tin_expr *b) {
  if (a->op != b->op || a->slot != b->slot) return false;
  tin_affine first = tin_kernel_affine(kernel, a->src[0]), second = tin_kernel_affine(kernel, b->src[0]);
  return memcmp(first.stride, second.stride, sizeof first.stride) == 0 &&
         llabs(first.offset - second.offset) * tin_dtype_size(kernel->buffers[a->slot].dtype) < TN_CACHE_LINE;
}

/* Masked loads and stores do not train the prefetcher of AMD's processors. Of those to the same lines, the last
 * prefetches for them all. */
static access prefetch_masked(tn_writer *w, tn_simd *at, const tin_expr *expr) {
  const tin_kernel *kernel = at->first.kernel;
  const tin_kernel_buffer *buffer = &kernel->buffers[expr->slot];
  int size = tin_dtype_size(buffer->dtype);
  access lanes = find_access(w, at, expr);
  if (!at->walks_in_order || !lanes.mask || lanes.stride < 1 || lanes.stride > 2) return lanes;
  if (buffer->size * size < TN_MIN_PREFETCHED_BYTES) return lanes;
  for (const tin_expr *later = expr + 1; later < kernel->exprs + kernel->n_exprs; later++)
    if (shares_lines(kernel, expr, later)) return lanes;
  for (int byte = 0; byte < lanes.stride * at->lanes * size; byte += TN_CACHE_LINE)
    DO("prefetch($ + $)", lanes.pointer, (byte + PREFETCH_BYTES) / size);
  return lanes;
}

/* A product with several users must have one value for them all: in softmax(x * s), x * s - max(x * s) has to be
 * exactly zero at the peak, which a fused multiply-add would spoil. */
static bool is_shared_product(const tin_kernel *kernel, int expr) {
  if (kernel->exprs[expr].op != TIN_OP_MUL || !tin_dtype_is_float(kernel->exprs[expr].dtype)) return false;
  int users = 0;
  for (int i = expr + 1; i < kernel->n_exprs; i++)
    users += kernel->exprs[i].src[0] == expr || kernel->exprs[i].src[1] == expr || kernel->exprs[i].src[2] == expr;
  return users > 1;
}

static tn_formula *compute_vector(tn_writer *w, tn_simd *at, int number) {
  const tin_expr *expr = expr_at(at, number);
  tn_type type = tn_simd_type(at, tn_held_dtype(expr));
  if (expr->op == TIN_OP_AXIS) return F("iota<$>() + $", type, tn_value_at(w, &at->first, number));
  if (expr->op == TIN_OP_LOAD) return read_lanes(w, at, expr->dtype, prefetch_masked(w, at, expr));
  /* Bytes read as signed are loaded so, in one instruction. The plain load, which brings the operands, is dead code. */
  const tin_expr *source = expr_at(at, expr->src[0]);
  if (expr->op == TIN_OP_BITCAST && expr->dtype == TIN_INT8 && source->op == TIN_OP_LOAD && source->dtype == TIN_UINT8)
    return read_lanes(w, at, TIN_INT8, find_access(w, at, source));
  tn_formula *operands[3];
  for (int s = 0; s < 3; s++) operands[s] = operand(w, at, expr->src[s]);
  tn_formula *value = tn_simd_elementwise(w, at, expr, operands);
  return is_shared_product(at->first.kernel, number) ? F("rounded<$>($)", type, value) : value;
}

static void mark_vector_operands(const tn_simd *at, const tin_expr *user, bool *needed) {
  int predicate = user->op == TIN_OP_LOAD ? 1 : user->op == TIN_OP_STORE ? 2 : -1;
  for (int s = 0; s < 3; s++) {
    bool is_address = s == 0 && predicate >= 0;
    conditions parts = s == predicate ? split_predicate(at, user->src[s]) : (conditions){1, {user->src[s]}};
    for (int i = 0; i < parts.count; i++)
      if (is_address ? is_irregular(at, parts.exprs[i]) : tn_simd_varies(at, parts.exprs[i]))
        needed[parts.exprs[i]] = true;
  }
}

/* Computes the vectors that `root` needs and lacks, but for those that vary along `except`. */
static void compute_vectors(tn_writer *w, tn_simd *at, int root, uint32_t except) {
  bool *needed = NEW(bool, root + 1);
  needed[root] = tn_simd_varies(at, root);
  for (int i = root; i >= 0; i--) {
    needed[i] &= !at->vectors[i];
    if (needed[i]) mark_vector_operands(at, expr_at(at, i), needed);
  }
  for (int i = 0; i <= root; i++) {
    const tin_expr *expr = expr_at(at, i);
    if (needed[i] && !(expr->axes & except) && expr->op != TIN_OP_STORE)
      at->vectors[i] = tn_let(w, tn_simd_type(at, tn_held_dtype(expr)), compute_vector(w, at, i));
  }
}

tn_formula *tn_simd_value(tn_writer *w, tn_simd *at, int expr) {
  compute_vectors(w, at, expr, 0);
  return operand(w, at, expr);
}

/* The first lane must not look through a vector that the schedule set, so it gets the scalars one by one. */
static void hoist_scalars(tn_writer *w, tn_simd *at, int root, uint32_t axes) {
  bool *needed = NEW(bool, root + 1);
  needed[root] = true;
  for (int i = root; i >= 0; i--) {
    const tin_expr *expr = expr_at(at, i);
    if (!needed[i] || at->vectors[i] || at->first.values[i]) continue;
    if (!tn_simd_varies(at, i) && !(expr->axes & axes) && expr->op != TIN_OP_STORE) {
      tn_value_at(w, &at->first, i);
      continue;
    }
    for (int s = 0; s < 3; s++)
      if (expr->src[s] >= 0) needed[expr->src[s]] = true;
  }
}

void tn_simd_hoist(tn_writer *w, tn_simd *at, tn_roots roots, uint32_t axes) {
  for (int i = 0; i < roots.count; i++) {
    hoist_scalars(w, at, roots.at[i], axes);
    compute_vectors(w, at, roots.at[i], axes);
  }
}

void tn_simd_store(tn_writer *w, tn_simd *at, tn_roots stores) {
  tn_simd_hoist(w, at, stores, 0);
  for (int i = 0; i < stores.count; i++) {
    const tin_expr *store = expr_at(at, stores.at[i]);
    if (!tn_simd_varies(at, stores.at[i])) {
      tn_store_at(w, &at->first, TN_ROOT(stores.at[i]));
      continue;
    }
    tin_dtype dtype = at->first.kernel->buffers[store->slot].dtype;
    access to = prefetch_masked(w, at, store);
    tn_formula *value = operand(w, at, store->src[1]);
    if (store->combine) {
      tin_dtype wide = tin_dtype_is_float(dtype) && dtype != TIN_FLOAT64 ? TIN_FLOAT32 : dtype;
      tn_formula *old = tn_constant(w, "old", tn_simd_type(at, dtype), read_lanes(w, at, dtype, to));
      old = tn_simd_convert(w, at, wide, dtype, old);
      value = tn_simd_operate(w, at, store->combine, wide, old, tn_simd_convert(w, at, wide, dtype, value));
      value = tn_simd_convert(w, at, dtype, wide, value);
    }
    write_lanes(w, at, dtype, to, value);
  }
}
