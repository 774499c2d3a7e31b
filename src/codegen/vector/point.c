/* Which expressions become vectors, in what order, and how loads and stores reach memory: whole vectors where the
 * address steps by one along the lanes, else a gather or a scatter. */
#include "codegen/vector/point.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { FETCH_BYTES = 4096 };

void *tn_printer_alloc(tn_printer *printer, int64_t count, size_t size) {
  void *block = tn_arena_alloc(&printer->arena, (size_t)count, size);
  if (!block) printer->text.failed = true;
  return printer->text.failed ? NULL : block;
}

static const tin_expr *expr_at(const tn_point *point, int expr) { return &point->printer->kernel->exprs[expr]; }
static bool has_failed(const tn_point *point) { return point->printer->text.failed; }

tn_point tn_point_new(tn_printer *printer) {
  tn_point point = {.printer = printer, .scalars = tn_frame_new(printer), .axis = -1, .lanes = 1};
  point.vectors = tn_printer_alloc(printer, printer->kernel->n_exprs, sizeof(char *));
  return point;
}

tn_point tn_point_along(const tn_point *outer, int axis, int lanes) {
  tn_printer *printer = outer->printer;
  tn_point point = {printer, tn_frame_copy(printer, &outer->scalars), .axis = axis, .lanes = axis < 0 ? 1 : lanes};
  point.walks_in_order = outer->walks_in_order;
  point.vectors = tn_printer_alloc(printer, printer->kernel->n_exprs, sizeof(char *));
  return point;
}

tn_point tn_point_copy(const tn_point *outer) {
  tn_point point = tn_point_along(outer, outer->axis, outer->lanes);
  point.mask = outer->mask;
  point.is_last_turn = outer->is_last_turn;
  if (!has_failed(outer))
    memcpy(point.vectors, outer->vectors, (size_t)outer->printer->kernel->n_exprs * sizeof(char *));
  return point;
}

static void set_axis(tn_point *point, int axis, const char *counter) {
  tn_frame_set_axis(point->printer, &point->scalars, axis, counter);
  for (int i = 0; !has_failed(point) && i < point->printer->kernel->n_exprs; i++)
    if (expr_at(point, i)->axes >> axis & 1) point->vectors[i] = NULL;
}

void tn_point_move_lanes(tn_point *point, const char *counter, const char *count) {
  const char *type = tn_lanes_type(point, TIN_BOOL);
  set_axis(point, point->axis, counter);
  point->mask = count ? tn_let(point->printer, type, "first_%s(%s)", type, count) : NULL;
}

void tn_point_move(tn_point *point, int axis, const char *counter) {
  if (axis != point->axis) {
    set_axis(point, axis, counter);
    return;
  }
  const tin_axis *about = &point->printer->kernel->axes[axis];
  const char *extent = tn_print_extent(point->printer, &point->scalars, axis);
  bool is_whole = about->extent < 0 && about->size % point->lanes == 0;
  const char *count = tn_format(point->printer, "%s - %s", extent, counter);
  if (point->is_last_turn) count = tn_format(point->printer, "%s ? %s : %d", point->is_last_turn, count, point->lanes);
  tn_point_move_lanes(point, counter, is_whole ? NULL : count);
}

bool tn_point_varies(const tn_point *point, int expr) {
  return expr >= 0 && point->axis >= 0 && (expr_at(point, expr)->axes >> point->axis & 1);
}

void tn_point_name(tn_point *point, int expr, const char *name) {
  if (!tn_point_varies(point, expr))
    tn_frame_name(&point->scalars, expr, name);
  else if (!has_failed(point))
    point->vectors[expr] = name;
}

void tn_point_borrow(tn_point *point, const tn_point *other, uint32_t axes) {
  for (int i = 0; !has_failed(point) && i < point->printer->kernel->n_exprs; i++) {
    if (expr_at(point, i)->axes & axes) continue;
    if (other->vectors[i]) point->vectors[i] = other->vectors[i];
    if (other->scalars.names[i]) point->scalars.names[i] = other->scalars.names[i];
  }
}

static const char *scalar_value(tn_point *point, int expr) {
  return tn_print_value(point->printer, &point->scalars, expr);
}

/* An operand whose vector, if it varies, has been printed. */
static const char *operand(tn_point *point, int expr) {
  if (expr < 0) return NULL;
  if (tn_point_varies(point, expr)) return point->vectors[expr];
  return tn_lanes_splat(point, tn_lanes_dtype(expr_at(point, expr)), scalar_value(point, expr));
}

static bool is_irregular(const tn_point *point, int address) {
  return tn_point_varies(point, address) &&
         (tin_kernel_affine(point->printer->kernel, address).irregular >> point->axis & 1);
}

/* The terms of a gate. Those that are the same in all lanes make a branch, and only the rest a mask. */
typedef struct conditions {
  int count, exprs[16];
} conditions;

static conditions split_gate(const tn_point *point, int gate) {
  conditions all = {gate >= 0, {gate}};
  for (int i = 0; i < all.count; i++)
    while (expr_at(point, all.exprs[i])->op == TIN_OP_AND && tn_point_varies(point, all.exprs[i]) &&
           !point->vectors[all.exprs[i]] && all.count < TN_COUNT(all.exprs)) {
      all.exprs[all.count++] = expr_at(point, all.exprs[i])->src[1];
      all.exprs[i] = expr_at(point, all.exprs[i])->src[0];
    }
  return all;
}

static const char *both(tn_printer *printer, const char *a, const char *b) {
  return a ? tn_format(printer, "%s & %s", a, b) : b;
}

/* Where the lanes of a LOAD or STORE are. */
typedef struct access {
  const char *type; /* of the vector in memory */
  const char *pointer;
  const char *index; /* of each lane from the pointer, or NULL if they are consecutive */
  const char *mask;  /* or NULL */
  int64_t stride;    /* between the lanes, if it is constant */
  const char *gate;  /* a scalar, or NULL */
} access;

static const char *memory_type(const tn_point *point, tin_dtype dtype) {
  return tn_format(point->printer, "%sx%d", tn_type_name(dtype), point->lanes);
}

static access find_access(tn_point *point, int slot, int address, int gate) {
  tn_printer *printer = point->printer;
  access place = {.type = memory_type(point, printer->kernel->buffers[slot].dtype), .mask = point->mask};
  if (is_irregular(point, address)) {
    place.pointer = tn_format(printer, "b%d", slot);
    place.index = tn_lanes_cast(point, TIN_INT32, tn_lanes_dtype(expr_at(point, address)), operand(point, address));
  } else {
    place.stride = tin_kernel_affine(printer->kernel, address).stride[point->axis];
    place.pointer = tn_format(printer, "b%d + %s", slot, scalar_value(point, address));
    if (place.stride != 1) place.index = tn_format(printer, "iota_i32x%d() * %" PRId64, point->lanes, place.stride);
  }
  conditions all = split_gate(point, gate);
  for (int i = 0; i < all.count; i++) {
    if (tn_point_varies(point, all.exprs[i]))
      place.mask = both(printer, place.mask, operand(point, all.exprs[i]));
    else
      place.gate = both(printer, place.gate, scalar_value(point, all.exprs[i]));
  }
  if (place.index && !place.mask) place.mask = tn_lanes_splat(point, TIN_BOOL, "1");
  return place;
}

static const char *read_lanes(tn_point *point, tin_dtype dtype, const access *from) {
  tn_printer *printer = point->printer;
  tin_dtype stored = dtype == TIN_BOOL ? TIN_UINT8 : dtype;
  const char *value =
      from->index  ? tn_format(printer, "gather_%s(%s, %s, %s)", from->type, from->pointer, from->index, from->mask)
      : from->mask ? tn_format(printer, "load_where_%s(%s, %s)", from->type, from->pointer, from->mask)
                   : tn_format(printer, "load_%s(%s)", from->type, from->pointer);
  if (from->stride == -1) value = tn_format(printer, "load_backward_%s(%s, %s)", from->type, from->pointer, from->mask);
  if (from->stride == 2 && tin_dtype_size(dtype) == 4)
    value = tn_format(printer, "load_alternate_%s(%s, %s)", from->type, from->pointer, from->mask);
  const char *gate = from->gate;
  /* A reversed load whose lanes are all shut, as inside a reflected border, would still wait for its cold lines. */
  if (from->stride == -1) gate = both(printer, gate, tn_format(printer, "any_maskx%d(%s)", point->lanes, from->mask));
  if (gate) value = tn_format(printer, "(%s ? %s : %s)", gate, value, tn_lanes_splat(point, stored, "0"));
  return tn_lanes_cast(point, dtype, stored, value);
}

static void write_lanes(tn_point *point, tin_dtype dtype, const access *to, const char *value) {
  tn_printer *printer = point->printer;
  const char *gate = to->gate ? tn_format(printer, "if (%s) ", to->gate) : "";
  if (dtype == TIN_BOOL) value = tn_lanes_cast(point, TIN_UINT8, TIN_BOOL, value);
  if (to->stride == 2 && tin_dtype_size(dtype) == 4)
    tn_line(printer, "%sstore_alternate_%s(%s, %s, %s);", gate, to->type, to->pointer, value, to->mask);
  else if (to->index)
    tn_line(printer, "%sscatter_%s(%s, %s, %s, %s);", gate, to->type, to->pointer, to->index, value, to->mask);
  else if (to->mask)
    tn_line(printer, "%sstore_where_%s(%s, %s, %s);", gate, to->type, to->pointer, value, to->mask);
  else
    tn_line(printer, "%sstore_%s(%s, %s);", gate, to->type, to->pointer, value);
}

void tn_point_write(tn_point *point, tin_dtype dtype, const char *to, const char *value) {
  if (point->axis < 0)
    tn_line(point->printer, "*(%s) = %s;", to, value);
  else
    write_lanes(point, dtype, &(access){memory_type(point, dtype), to, .mask = point->mask}, value);
}

static bool shares_lines(const tin_kernel *kernel, const tin_expr *a, const tin_expr *b) {
  if (a->op != b->op || a->slot != b->slot) return false;
  tin_affine first = tin_kernel_affine(kernel, a->src[0]), second = tin_kernel_affine(kernel, b->src[0]);
  return memcmp(first.stride, second.stride, sizeof first.stride) == 0 &&
         llabs(first.offset - second.offset) * tin_dtype_size(kernel->buffers[a->slot].dtype) < TN_CACHE_LINE;
}

/* Masked loads and stores do not train the prefetcher of AMD's processors. Of those to the same lines, the last
 * fetches for them all. */
static void fetch_masked(tn_point *point, int number, const access *place) {
  const tin_kernel *kernel = point->printer->kernel;
  const tin_expr *expr = expr_at(point, number);
  const tin_kernel_buffer *buffer = &kernel->buffers[expr->slot];
  int size = tin_dtype_size(buffer->dtype);
  if (!point->walks_in_order || !place->mask || place->stride < 1 || place->stride > 2) return;
  if (buffer->size * size < TN_MIN_FETCHED_BYTES) return;
  for (int i = number + 1; i < kernel->n_exprs; i++)
    if (shares_lines(kernel, expr, &kernel->exprs[i])) return;
  for (int at = 0; at < place->stride * point->lanes * size; at += TN_CACHE_LINE)
    tn_line(point->printer, "__builtin_prefetch(%s + %d);", place->pointer, (at + FETCH_BYTES) / size);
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

/* Bytes read as signed are loaded so, in one instruction. The plain load, which also brings the operands, is dead code.
 */
static bool is_signed_load(const tn_point *point, const tin_expr *expr) {
  return expr->op == TIN_OP_BITCAST && expr->dtype == TIN_INT8 && expr_at(point, expr->src[0])->op == TIN_OP_LOAD &&
         expr_at(point, expr->src[0])->dtype == TIN_UINT8;
}

static const char *vector_text(tn_point *point, int number) {
  const tin_expr *expr = expr_at(point, number);
  const char *type = tn_lanes_type(point, tn_lanes_dtype(expr));
  if (expr->op == TIN_OP_AXIS) return tn_format(point->printer, "iota_%s() + %s", type, scalar_value(point, number));
  if (expr->op == TIN_OP_LOAD) {
    access from = find_access(point, expr->slot, expr->src[0], expr->src[1]);
    fetch_masked(point, number, &from);
    return read_lanes(point, expr->dtype, &from);
  }
  if (is_signed_load(point, expr)) {
    const tin_expr *load = expr_at(point, expr->src[0]);
    access from = find_access(point, load->slot, load->src[0], load->src[1]);
    from.type = memory_type(point, expr->dtype);
    return read_lanes(point, expr->dtype, &from);
  }
  const char *operands[3];
  for (int s = 0; s < 3; s++) operands[s] = operand(point, expr->src[s]);
  const char *value = tn_lanes_elementwise(point, expr, operands);
  return is_shared_product(point->printer->kernel, number) ? tn_format(point->printer, "rounded_%s(%s)", type, value)
                                                           : value;
}

static void mark_vector_operands(const tn_point *point, const tin_expr *user, bool *needed) {
  int gate = user->op == TIN_OP_LOAD ? 1 : user->op == TIN_OP_STORE ? 2 : -1;
  for (int s = 0; s < 3; s++) {
    bool is_address = s == 0 && gate >= 0;
    conditions parts = s == gate ? split_gate(point, user->src[s]) : (conditions){1, {user->src[s]}};
    for (int i = 0; i < parts.count; i++)
      if (is_address ? is_irregular(point, parts.exprs[i]) : tn_point_varies(point, parts.exprs[i]))
        needed[parts.exprs[i]] = true;
  }
}

/* Prints the vectors that `root` needs and lacks, but for those that vary along `except`. */
static void print_vectors(tn_point *point, int root, uint32_t except) {
  bool *needed = tn_printer_alloc(point->printer, root + 1, sizeof(bool));
  if (!needed) return;
  needed[root] = tn_point_varies(point, root);
  for (int i = root; i >= 0; i--) {
    needed[i] &= !point->vectors[i];
    if (needed[i]) mark_vector_operands(point, expr_at(point, i), needed);
  }
  for (int i = 0; i <= root && !has_failed(point); i++) {
    const tin_expr *expr = expr_at(point, i);
    if (!needed[i] || (expr->axes & except) || expr->op == TIN_OP_STORE) continue;
    point->vectors[i] = tn_let(point->printer, tn_lanes_type(point, tn_lanes_dtype(expr)), "%s", vector_text(point, i));
  }
}

const char *tn_point_value(tn_point *point, int expr) {
  print_vectors(point, expr, 0);
  return has_failed(point) ? "" : operand(point, expr);
}

/* The scalar printer must not look through a vector that the schedule named, so it gets the scalars one by one. */
static void hoist_scalars(tn_point *point, int root, uint32_t axes) {
  bool *needed = tn_printer_alloc(point->printer, root + 1, sizeof(bool));
  if (!needed) return;
  needed[root] = true;
  for (int i = root; i >= 0; i--) {
    const tin_expr *expr = expr_at(point, i);
    if (!needed[i] || point->vectors[i] || tn_frame_has(&point->scalars, i)) continue;
    if (!tn_point_varies(point, i) && !(expr->axes & axes) && expr->op != TIN_OP_STORE) {
      scalar_value(point, i);
      continue;
    }
    for (int s = 0; s < 3; s++)
      if (expr->src[s] >= 0) needed[expr->src[s]] = true;
  }
}

void tn_point_hoist(tn_point *point, int expr, uint32_t axes) {
  hoist_scalars(point, expr, axes);
  print_vectors(point, expr, axes);
}

static const char *combine_with_stored(tn_point *point, const tin_expr *store, const access *place, const char *value) {
  tin_dtype dtype = point->printer->kernel->buffers[store->slot].dtype;
  tin_dtype wide = tin_dtype_is_float(dtype) && dtype != TIN_FLOAT64 ? TIN_FLOAT32 : dtype;
  const char *type = tn_lanes_type(point, dtype);
  const char *old =
      tn_lanes_cast(point, wide, dtype, tn_let(point->printer, type, "%s", read_lanes(point, dtype, place)));
  const char *both = tn_lanes_apply(point, store->combine, wide, old, tn_lanes_cast(point, wide, dtype, value));
  return tn_lanes_cast(point, dtype, wide, both);
}

void tn_point_store(tn_point *point, const int *stores, int n_stores) {
  for (int i = 0; i < n_stores; i++) tn_point_hoist(point, stores[i], 0);
  for (int i = 0; i < n_stores && !has_failed(point); i++) {
    const tin_expr *store = expr_at(point, stores[i]);
    if (!tn_point_varies(point, stores[i])) {
      tn_print_stores(point->printer, &point->scalars, &stores[i], 1);
      continue;
    }
    access to = find_access(point, store->slot, store->src[0], store->src[2]);
    fetch_masked(point, stores[i], &to);
    const char *value = operand(point, store->src[1]);
    if (store->combine != TIN_OP_NONE) value = combine_with_stored(point, store, &to, value);
    write_lanes(point, point->printer->kernel->buffers[store->slot].dtype, &to, value);
  }
}
