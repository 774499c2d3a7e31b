/* Which points a thread computes, and how their loads and stores join into vectors.
 *
 * A thread that falls past the end of a nest is moved back onto its last points and only its writes are dropped. Loads
 * then need no branch, and the compiler can issue them all before it waits for the first. */
#include <stdlib.h>

#include "codegen/gpu/pass.h"

void tn_measure(tn_writer *w, tn_iteration *at, tn_nest *nest, bool leave_if_empty) {
  nest->points = tn_nest_extent(w, at, nest, tn_counter_type(nest->size));
  if (!nest->is_symbolic) return;
  nest->points = tn_constant(w, "points", tn_counter_type(nest->size), nest->points);
  if (leave_if_empty)
    IF ("$ <= 0", nest->points) ADD(TN_RETURN);
}

void tn_locate(tn_writer *w, tn_iteration *at, const tn_nest *nest, tn_formula *position) {
  tn_type type = nest->size <= INT32_MAX ? U32 : U64;
  if (nest->count) tn_move_to_position(w, at, nest, tn_constant(w, "position", type, position), type);
}

tn_iteration tn_begin_pass_by_points(tn_writer *w, const tin_kernel *kernel, tn_nest *kept, tn_nest *inner,
                                     int threads) {
  tn_begin_pass(w, tn_ceil_div(kept->size, threads), threads, 0);
  tn_cut_grid(w, kernel, kept, 1, threads);
  tn_iteration at = tn_iteration_new(w, kernel);
  tn_measure(w, &at, kept, true);
  tn_measure(w, &at, inner, true);
  LET(point, I64, "(i64)$ * $ + $", w->grid->block, threads, w->grid->thread);
  IF ("$ >= $", point, kept->points) ADD(TN_RETURN);
  tn_locate(w, &at, kept, point);
  return at;
}

tn_formula *tn_position_in(tn_writer *w, tn_iteration *at, const tn_nest *nest) {
  tn_formula *position = F("($)0", tn_counter_type(nest->size));
  for (int i = 0; i < nest->count; i++)
    position = F("$ * $ + $", position, tn_extent(w, at, nest->loops[i].axis), at->counters[nest->loops[i].axis]);
  return position;
}

static int element_size(const tin_kernel *kernel, const tin_expr *access) {
  return tin_dtype_size(kernel->buffers[access->slot].dtype);
}

static double bytes_touched(const tin_kernel *kernel, const tin_expr *access) {
  int64_t points = tn_count_points(kernel, kernel->exprs[access->src[0]].axes);
  return (double)TN_MIN(points, kernel->buffers[access->slot].size) * element_size(kernel, access);
}

int tn_densest_axis(tn_writer *w, const tin_kernel *kernel, tn_roots roots, uint32_t candidates) {
  const bool *needed = tn_reach(w, kernel, roots, NULL);
  double score[TIN_MAX_AXES] = {0};
  for (int i = 0; i < kernel->n_exprs; i++) {
    const tin_expr *access = &kernel->exprs[i];
    if (!needed[i] || !tn_is_access(access)) continue;
    tin_affine address = tin_kernel_affine(kernel, access->src[0]);
    for (int axis = 0; axis < kernel->n_axes; axis++) {
      /* An axis too short to fill a memory sector counts for less. */
      double filled = (double)TN_MIN(kernel->axes[axis].size, 8) / 8;
      if (address.stride[axis])
        score[axis] += filled * bytes_touched(kernel, access) / (double)llabs(address.stride[axis]);
    }
  }
  int best = -1;
  for (int axis = 0; axis < kernel->n_axes; axis++)
    if (candidates >> axis & 1 && score[axis] > 0 && (best < 0 || score[axis] >= score[best])) best = axis;
  return best;
}

/* For each INDEX value, how many of its low bits are known to be zero while those of `axis` are. */
static const int8_t *find_zero_bits(tn_writer *w, const tin_kernel *kernel, int axis) {
  enum { ENOUGH = 8 };
  if (w->grid->zero_bits[axis]) return w->grid->zero_bits[axis];
  int8_t *bits = w->grid->zero_bits[axis] = NEW(int8_t, kernel->n_exprs);
  for (int i = 0; i < kernel->n_exprs; i++) {
    const tin_expr *expr = &kernel->exprs[i];
    const int *src = expr->src;
    int known = 0;
    switch (expr->dtype == TIN_INDEX ? expr->op : TIN_OP_NONE) {
    case TIN_OP_CONST: known = __builtin_ctzll((uint64_t)expr->value.i | 1u << ENOUGH); break;
    case TIN_OP_AXIS: known = expr->slot == axis && !w->grid->peeled[axis] ? ENOUGH : 0; break;
    case TIN_OP_MUL: known = TN_MIN(bits[src[0]] + bits[src[1]], ENOUGH); break;
    case TIN_OP_ADD:
    case TIN_OP_MAX:
    case TIN_OP_MIN: known = TN_MIN(bits[src[0]], bits[src[1]]); break;
    case TIN_OP_WHERE: known = TN_MIN(bits[src[1]], bits[src[2]]); break;
    default: break;
    }
    bits[i] = (int8_t)(expr == w->grid->peeled[axis] ? ENOUGH : known);
  }
  return bits;
}

int64_t tn_even_stride(const tin_kernel *kernel, const tin_affine *address, const tn_nest *nest) {
  for (int i = 1; i < nest->count; i++) {
    const tin_axis *axis = &kernel->axes[nest->loops[i].axis];
    if (axis->extent >= 0 ||
        address->stride[nest->loops[i - 1].axis] != address->stride[nest->loops[i].axis] * axis->size)
      return 0;
  }
  return address->irregular & nest->axes ? 0 : address->stride[tn_last_axis(nest)];
}

bool tn_is_aligned(tn_writer *w, const tin_kernel *kernel, int access, int axis, int width) {
  return w->gpu->aligned && 1 << find_zero_bits(w, kernel, axis)[kernel->exprs[access].src[0]] >= width;
}

bool tn_is_contiguous(tn_writer *w, const tin_kernel *kernel, int access, int axis, int width) {
  const tin_expr *expr = &kernel->exprs[access];
  if (axis < 0 || width < 2 || !tn_is_access(expr)) return false;
  if (kernel->axes[axis].extent >= 0 || (kernel->axes[axis].size % width && !w->grid->peeled[axis])) return false;
  if (tn_predicate_of(expr) >= 0 && kernel->exprs[tn_predicate_of(expr)].axes >> axis & 1) return false;
  tin_affine address = tin_kernel_affine(kernel, expr->src[0]);
  if (address.stride[axis] != 1 || address.irregular >> axis & 1) return false;
  return tn_is_aligned(w, kernel, access, axis, width);
}

int tn_widest_access(tn_writer *w, const tin_kernel *kernel, int access, int axis) {
  int width = TN_MIN(TN_MAX_LANES, TN_GPU_VECTOR_BYTES / element_size(kernel, &kernel->exprs[access]));
  while (width > 1 && !tn_is_contiguous(w, kernel, access, axis, width)) width /= 2;
  return width;
}

int tn_vector_width(tn_writer *w, const tin_kernel *kernel, tn_roots roots, int axis) {
  const bool *needed = tn_reach(w, kernel, roots, NULL);
  double heaviest = 0;
  int best = 1;
  for (int i = 0; i < kernel->n_exprs; i++) {
    const tin_expr *access = &kernel->exprs[i];
    if (!needed[i] || !tn_is_access(access) || bytes_touched(kernel, access) <= heaviest) continue;
    int width = tn_widest_access(w, kernel, i, axis);
    if (width == 1) continue;
    best = width;
    heaviest = bytes_touched(kernel, access);
  }
  return best;
}

tn_packet tn_packet_at(tn_writer *w, const tn_iteration *outer, const tn_nest *nest, tn_formula *position, int width,
                       bool may_overrun) {
  tn_packet packet = {tn_last_axis(nest), width, {tn_iteration_copy(w, outer)}};
  if (may_overrun || nest->is_symbolic) {
    position = tn_let(w, tn_counter_type(nest->size), position);
    packet.valid = tn_constant(w, "valid", (tn_type){.name = "bool"}, F("$ < $", position, nest->points));
    position = F("$ ? $ : $ - $", packet.valid, position, nest->points, width);
  }
  tn_locate(w, &packet.lanes[0], nest, position);
  for (int lane = 1; lane < width; lane++) {
    packet.lanes[lane] = tn_iteration_copy(w, &packet.lanes[0]);
    tn_move(&packet.lanes[lane], packet.axis, F("$ + $", packet.lanes[0].counters[packet.axis], lane));
  }
  return packet;
}

tn_packet tn_packet_moved(tn_writer *w, const tn_packet *packet, const tn_nest *nest, tn_formula *position) {
  tn_packet moved = *packet;
  for (int lane = 0; lane < packet->width; lane++) {
    moved.lanes[lane] = tn_iteration_copy(w, &packet->lanes[lane]);
    if (lane == 0) tn_locate(w, &moved.lanes[0], nest, position);
    for (int i = 0; lane > 0 && i < nest->count; i++)
      tn_move(&moved.lanes[lane], nest->loops[i].axis, moved.lanes[0].counters[nest->loops[i].axis]);
  }
  return moved;
}

/* Vectors travel as 32-bit words, which both dialects have in twos and fours. */
static tn_type words_type(int bytes) {
  return bytes > 4 ? (tn_type){.name = bytes == 16 ? "uint4" : "uint2"} : bytes == 4 ? U32 : tn_type_of(TIN_UINT16);
}

static tn_formula *join_words(tn_writer *w, tn_formula *const *words, int bytes) {
  return bytes > 4 ? F("$($)", bytes == 16 ? "make_uint4" : "make_uint2", tn_series(w, words, bytes / 4)) : words[0];
}

static tn_formula *word_of(tn_writer *w, tn_formula *vector, int bytes, int word) {
  return bytes <= 4 ? vector : F("$.$", vector, ((const char *[]){"x", "y", "z", "w"})[word]);
}

static tn_formula *unpack(tn_writer *w, tn_formula *vector, int bytes, tin_dtype dtype, int lane) {
  int size = tin_dtype_size(dtype), word = lane * size / 4;
  tn_formula *bits = word_of(w, vector, bytes, word);
  if (size == 8) bits = F("$ | (u64)$ << 32", bits, word_of(w, vector, bytes, word + 1));
  if (size < 4) bits = F("$ >> $", bits, lane * size % 4 * 8);
  return tn_let(w, tn_type_of(dtype), tn_reinterpret(w, dtype == TIN_BOOL ? TIN_UINT8 : dtype, TIN_UINT32, bits));
}

void tn_read_vector(tn_writer *w, tn_address_space space, tn_formula *pointer, tin_dtype dtype, int width,
                    tn_formula *predicate, tn_formula **values) {
  int size = tin_dtype_size(dtype), lanes = TN_MIN(width, TN_GPU_VECTOR_BYTES / size), bytes = lanes * size;
  tn_type type = width == 1 ? tn_type_of(dtype) : words_type(bytes), source = tn_pointer_to_const(type);
  source.space = space;
  tn_formula *zero = F("0");
  if (width > 1) zero = join_words(w, (tn_formula *[]){zero, zero, zero, zero}, bytes);
  for (int first = 0; first < width; first += lanes) {
    tn_formula *vector = tn_let(w, type, F("$ ? (($)$)[$] : $", predicate, source, pointer, first / lanes, zero));
    for (int lane = 0; lane < lanes; lane++)
      values[first + lane] = width == 1 ? vector : unpack(w, vector, bytes, dtype, lane);
  }
}

/* Word number `word` of the memory that holds `values`. */
static tn_formula *pack(tn_writer *w, tn_formula *const *values, int width, tin_dtype dtype, int word) {
  int size = tin_dtype_size(dtype), first = word * 4 / size;
  if (size == 4) return tn_reinterpret(w, TIN_UINT32, dtype, values[first]);
  if (size == 8) return F("(u32)($ >> $)", tn_reinterpret(w, TIN_UINT64, dtype, values[first]), word % 2 * 32);
  tn_type narrow = tn_type_of(size == 1 ? TIN_UINT8 : TIN_UINT16);
  tn_formula *bits = F("(u32)($)$", narrow, values[first]);
  for (int i = 1; i < 4 / size && first + i < width; i++)
    bits = F("$ | (u32)($)$ << $", bits, narrow, values[first + i], 8 * size * i);
  return bits;
}

void tn_write_vector(tn_writer *w, tn_address_space space, tn_formula *pointer, tin_dtype dtype, int width,
                     tn_formula *const *values) {
  int size = tin_dtype_size(dtype), lanes = TN_MIN(width, TN_GPU_VECTOR_BYTES / size), bytes = lanes * size;
  tn_type target = tn_pointer_to(words_type(bytes));
  target.space = space;
  if (width == 1) DO("*$ = $", pointer, values[0]);
  for (int first = 0; width > 1 && first < width; first += lanes) {
    tn_formula *words[TN_GPU_VECTOR_BYTES / 4] = {0};
    for (int word = 0; word * 4 < bytes; word++) words[word] = pack(w, values + first, lanes, dtype, word);
    DO("(($)$)[$] = $", target, pointer, first / lanes, join_words(w, words, bytes));
  }
}

void tn_packet_load(tn_writer *w, tn_packet *packet, tn_roots roots) {
  tn_load_joins(w, packet, roots);
  if (packet->width == 1) return;
  tn_iteration *first = &packet->lanes[0];
  const tin_kernel *kernel = first->kernel;
  for (int i = 0; i < roots.count; i++) tn_hoist(w, first, roots.at[i], 1u << packet->axis);
  for (int lane = 1; lane < packet->width; lane++)
    tn_borrow(kernel, packet->lanes[lane].values, first->values, 1u << packet->axis);

  const bool *needed = tn_reach(w, kernel, roots, first->values);
  for (int i = 0; i < kernel->n_exprs; i++) {
    const tin_expr *load = &kernel->exprs[i];
    if (!needed[i] || load->op != TIN_OP_LOAD || !tn_is_contiguous(w, kernel, i, packet->axis, packet->width)) continue;
    tn_formula *values[TN_MAX_LANES], *pointer = tn_address_at(w, first, load);
    tn_read_vector(w, TN_GLOBAL, pointer, load->dtype, packet->width, tn_value_at(w, first, load->src[1]), values);
    for (int lane = 0; lane < packet->width; lane++) packet->lanes[lane].values[i] = values[lane];
  }
}

void tn_packet_compute(tn_writer *w, tn_packet *packet, tn_roots stores) {
  const tin_kernel *kernel = packet->lanes[0].kernel;
  tn_packet_load(w, packet, stores);
  for (int i = 0; i < stores.count; i++) {
    bool is_vector = tn_is_contiguous(w, kernel, stores.at[i], packet->axis, packet->width);
    for (int lane = 0; lane < packet->width; lane++)
      for (int s = 0; s < 3; s++)
        if (s == 1 || lane == 0 || !is_vector) tn_value_at(w, &packet->lanes[lane], kernel->exprs[stores.at[i]].src[s]);
  }
}

static void write_store(tn_writer *w, tn_packet *packet, int expr) {
  const tin_kernel *kernel = packet->lanes[0].kernel;
  const tin_expr *store = &kernel->exprs[expr];
  if (!tn_is_contiguous(w, kernel, expr, packet->axis, packet->width)) {
    for (int lane = 0; lane < packet->width; lane++) tn_store_at(w, &packet->lanes[lane], TN_ROOT(expr));
    return;
  }
  tn_formula *values[TN_MAX_LANES], *pointer = tn_address_at(w, &packet->lanes[0], store);
  tin_dtype dtype = kernel->buffers[store->slot].dtype;
  IF ("$", tn_value_at(w, &packet->lanes[0], store->src[2])) {
    if (store->combine) tn_read_vector(w, TN_GLOBAL, pointer, dtype, packet->width, NULL, values);
    for (int lane = 0; lane < packet->width; lane++) {
      tn_formula *value = packet->lanes[lane].values[store->src[1]];
      values[lane] = store->combine ? tn_combine_stored(w, store->combine, dtype, values[lane], value) : value;
    }
    tn_write_vector(w, TN_GLOBAL, pointer, dtype, packet->width, values);
  }
}

void tn_packet_store(tn_writer *w, tn_packet *packet, tn_roots stores) {
  tn_packet_compute(w, packet, stores);
  IF ("$", packet->valid)
    for (int i = 0; i < stores.count; i++) write_store(w, packet, stores.at[i]);
}
