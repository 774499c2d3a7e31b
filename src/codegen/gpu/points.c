/* Which points a thread computes, and how their loads and stores join into vectors.
 *
 * A thread that falls past the end of a space is moved back onto its last points and only its writes are dropped. Loads
 * then need no branch, and the compiler can issue them all before it waits for the first. */
#include <stdlib.h>

#include "codegen/gpu/writer.h"
#include "codegen/scalar_ops.h"

static uint32_t first_axes(int count) { return (uint32_t)((UINT64_C(1) << count) - 1); }

uint32_t tn_kept_axes(const tin_kernel *kernel) { return first_axes(kernel->n_kept); }

uint32_t tn_inner_axes(const tin_kernel *kernel) { return first_axes(kernel->n_axes) & ~tn_kept_axes(kernel); }

tn_space tn_space_of(const tin_kernel *kernel, uint32_t mask, int last) {
  tn_space space = {.mask = mask, .size = 1};
  for (int axis = 0; axis < kernel->n_axes; axis++) {
    if (!(mask >> axis & 1)) continue;
    if (axis != last) space.axes[space.n_axes++] = axis;
    space.size *= kernel->axes[axis].size;
    space.symbolic |= kernel->axes[axis].extent >= 0;
  }
  if (last >= 0 && mask >> last & 1) space.axes[space.n_axes++] = last;
  return space;
}

int tn_space_last(const tn_space *space) { return space->n_axes ? space->axes[space->n_axes - 1] : -1; }

void tn_gpu_measure(tn_writer *writer, tn_frame *frame, tn_space *space, bool leave_if_empty) {
  space->count = tn_gpu_number(writer, space->size);
  if (!space->symbolic) return;
  const char *type = tn_counter_type(space->size), *product = TEXT("(%s)1", type);
  for (int i = 0; i < space->n_axes; i++)
    product = TEXT("%s * %s", product, tn_print_extent(writer->printer, frame, space->axes[i]));
  space->count = LET(type, "%s", product);
  if (leave_if_empty) LINE("if (%s <= 0) return;", space->count);
}

void tn_gpu_place(tn_writer *writer, tn_frame *frame, const tn_space *space, const char *position) {
  const char *type = space->size <= INT32_MAX ? "u32" : "u64";
  const char *rest = space->n_axes ? LET(type, "%s", position) : NULL;
  for (int i = space->n_axes - 1; i >= 0; i--) {
    const char *counter = rest;
    if (i > 0) {
      const char *extent = space->size ? tn_print_extent(writer->printer, frame, space->axes[i]) : "1";
      counter = LET(type, "%s %% (%s)%s", rest, type, extent);
      rest = LET(type, "%s / (%s)%s", rest, type, extent);
    }
    tn_frame_set_axis(writer->printer, frame, space->axes[i], counter);
  }
}

const char *tn_gpu_position(tn_writer *writer, tn_frame *frame, const tn_space *space) {
  const char *position = TEXT("(%s)0", tn_counter_type(space->size));
  for (int i = 0; i < space->n_axes; i++)
    position = TEXT("(%s * %s + (%s))", position, tn_print_extent(writer->printer, frame, space->axes[i]),
                    frame->axes[space->axes[i]]);
  return position;
}

/* Marks `roots` and what they need, short of the values that `frame`, if there is one, has names for. */
static const bool *find_needed(tn_writer *writer, const tn_frame *frame, const int *roots, int n_roots) {
  const tin_kernel *kernel = writer->kernel;
  bool *needed = tn_gpu_allocate(writer, (size_t)kernel->n_exprs, sizeof(bool));
  if (!needed) return NULL;
  for (int i = 0; i < n_roots; i++) needed[roots[i]] = true;
  for (int i = kernel->n_exprs - 1; i >= 0; i--) {
    if (frame && tn_frame_has(frame, i)) needed[i] = false;
    for (int s = 0; needed[i] && s < 3; s++)
      if (kernel->exprs[i].src[s] >= 0) needed[kernel->exprs[i].src[s]] = true;
  }
  return needed;
}

static bool is_access(const tin_expr *expr) { return expr->op == TIN_OP_LOAD || expr->op == TIN_OP_STORE; }

static int element_size(const tin_kernel *kernel, const tin_expr *access) {
  return tin_dtype_size(kernel->buffers[access->slot].dtype);
}

static double bytes_touched(const tin_kernel *kernel, const tin_expr *access) {
  int64_t points = tn_space_of(kernel, kernel->exprs[access->src[0]].axes, -1).size;
  return (double)TN_MIN(points, kernel->buffers[access->slot].size) * element_size(kernel, access);
}

int tn_gpu_densest_axis(tn_writer *writer, const int *roots, int n_roots, uint32_t candidates) {
  const tin_kernel *kernel = writer->kernel;
  const bool *needed = find_needed(writer, NULL, roots, n_roots);
  double score[TIN_MAX_AXES] = {0};
  for (int i = 0; needed && i < kernel->n_exprs; i++) {
    const tin_expr *access = &kernel->exprs[i];
    if (!needed[i] || !is_access(access)) continue;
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
static const int8_t *find_zero_bits(tn_writer *writer, int axis) {
  enum { ENOUGH = 8 };
  if (writer->zero_bits[axis]) return writer->zero_bits[axis];
  int8_t *bits = writer->zero_bits[axis] = tn_gpu_allocate(writer, (size_t)writer->kernel->n_exprs, 1);
  for (int i = 0; bits && i < writer->kernel->n_exprs; i++) {
    const tin_expr *expr = &writer->kernel->exprs[i];
    const int *src = expr->src;
    int known = 0;
    switch (expr->dtype == TIN_INDEX ? expr->op : TIN_OP_NONE) {
    case TIN_OP_CONST: known = __builtin_ctzll((uint64_t)expr->value.i | 1u << ENOUGH); break;
    case TIN_OP_AXIS: known = expr->slot == axis ? ENOUGH : 0; break;
    case TIN_OP_MUL: known = TN_MIN(bits[src[0]] + bits[src[1]], ENOUGH); break;
    case TIN_OP_ADD:
    case TIN_OP_MAX:
    case TIN_OP_MIN: known = TN_MIN(bits[src[0]], bits[src[1]]); break;
    case TIN_OP_WHERE: known = TN_MIN(bits[src[1]], bits[src[2]]); break;
    default: break;
    }
    bits[i] = (int8_t)known;
  }
  return bits;
}

static int gate_of(const tin_expr *access) { return access->src[access->op == TIN_OP_LOAD ? 1 : 2]; }

bool tn_gpu_is_contiguous(tn_writer *writer, int access, int axis, int width) {
  const tin_kernel *kernel = writer->kernel;
  const tin_expr *expr = &kernel->exprs[access];
  if (!writer->gpu->aligned || axis < 0 || width < 2 || !is_access(expr)) return false;
  if (kernel->axes[axis].extent >= 0 || kernel->axes[axis].size % width) return false;
  if (gate_of(expr) >= 0 && kernel->exprs[gate_of(expr)].axes >> axis & 1) return false;
  tin_affine address = tin_kernel_affine(kernel, expr->src[0]);
  if (address.stride[axis] != 1 || address.irregular >> axis & 1) return false;
  const int8_t *zero_bits = find_zero_bits(writer, axis);
  return zero_bits && 1 << zero_bits[expr->src[0]] >= width;
}

int tn_gpu_vector_width(tn_writer *writer, const int *roots, int n_roots, int axis) {
  const tin_kernel *kernel = writer->kernel;
  const bool *needed = find_needed(writer, NULL, roots, n_roots);
  double heaviest = 0;
  int best = 1;
  for (int i = 0; needed && i < kernel->n_exprs; i++) {
    const tin_expr *access = &kernel->exprs[i];
    if (!needed[i] || !is_access(access) || bytes_touched(kernel, access) <= heaviest) continue;
    int width = TN_MIN(TN_MAX_LANES, TN_GPU_VECTOR_BYTES / element_size(kernel, access));
    while (width > 1 && !tn_gpu_is_contiguous(writer, i, axis, width)) width /= 2;
    if (width == 1) continue;
    best = width;
    heaviest = bytes_touched(kernel, access);
  }
  return best;
}

tn_run tn_gpu_run(tn_writer *writer, const tn_frame *outer, const tn_space *space, const char *position, int width,
                  bool may_overrun) {
  tn_run run = {.axis = tn_space_last(space), .width = width};
  if (may_overrun || space->symbolic) {
    position = LET(tn_counter_type(space->size), "%s", position);
    run.valid = LET("bool", "%s < %s", position, space->count);
    position = TEXT("%s ? %s : %s - %d", run.valid, position, space->count, width);
  }
  run.lanes[0] = tn_frame_copy(writer->printer, outer);
  tn_gpu_place(writer, &run.lanes[0], space, position);
  for (int lane = 1; lane < width; lane++) {
    run.lanes[lane] = tn_frame_copy(writer->printer, &run.lanes[0]);
    tn_frame_set_axis(writer->printer, &run.lanes[lane], run.axis, TEXT("%s + %d", run.lanes[0].axes[run.axis], lane));
  }
  return run;
}

tn_run tn_gpu_move_run(tn_writer *writer, const tn_run *run, const tn_space *space, const char *position) {
  tn_run moved = *run;
  for (int lane = 0; lane < run->width; lane++) {
    moved.lanes[lane] = tn_frame_copy(writer->printer, &run->lanes[lane]);
    if (lane == 0) tn_gpu_place(writer, &moved.lanes[0], space, position);
    for (int i = 0; lane > 0 && i < space->n_axes; i++)
      tn_frame_set_axis(writer->printer, &moved.lanes[lane], space->axes[i], moved.lanes[0].axes[space->axes[i]]);
  }
  return moved;
}

void tn_gpu_share_names(const tn_writer *writer, const tn_frame *from, tn_frame *to, uint32_t axes) {
  for (int i = 0; from->names && i < writer->kernel->n_exprs; i++)
    if (!(writer->kernel->exprs[i].axes & axes) && !tn_frame_has(to, i)) tn_frame_name(to, i, from->names[i]);
}

const char *tn_gpu_both(tn_writer *writer, const char *a, const char *b) {
  return a && b ? TEXT("%s && %s", a, b) : a ? a : b;
}

/* Vectors travel as 32-bit words, which both dialects have in twos and fours. */
static const char *vector_type(int bytes) {
  return bytes == 16 ? "uint4" : bytes == 8 ? "uint2" : bytes == 4 ? "u32" : "u16";
}

static const char *word_of(tn_writer *writer, const char *vector, int bytes, int word) {
  return bytes <= 4 ? vector : TEXT("%s.%c", vector, "xyzw"[word]);
}

static const char *unpack(tn_writer *writer, const char *vector, int bytes, tin_dtype dtype, int lane) {
  int size = tin_dtype_size(dtype), word = lane * size / 4;
  const char *bits = word_of(writer, vector, bytes, word), *type = tn_type_name(dtype);
  if (size == 8) bits = TEXT("(%s | (u64)%s << 32)", bits, word_of(writer, vector, bytes, word + 1));
  if (size < 4) bits = TEXT("(%s >> %d)", bits, lane * size % 4 * 8);
  return LET(type, dtype == TIN_FLOAT32 || dtype == TIN_FLOAT64 ? "%s_from_bits(%s)" : "(%s)%s", type, bits);
}

void tn_gpu_read_vector(tn_writer *writer, const char *space, const char *pointer, tin_dtype dtype, int width,
                        const char *gate, const char **values) {
  int size = tin_dtype_size(dtype), lanes = TN_MIN(width, TN_GPU_VECTOR_BYTES / size), bytes = lanes * size;
  const char *type = width == 1 ? tn_type_name(dtype) : vector_type(bytes);
  const char *zero = width == 1 || bytes <= 4 ? "0" : bytes == 8 ? "make_uint2(0, 0)" : "make_uint4(0, 0, 0, 0)";
  for (int first = 0; first < width; first += lanes) {
    const char *read = TEXT("((%s const %s *)(%s))[%d]", space, type, pointer, first / lanes);
    const char *vector = gate ? LET(type, "%s ? %s : %s", gate, read, zero) : LET(type, "%s", read);
    for (int lane = 0; lane < lanes; lane++)
      values[first + lane] = width == 1 ? vector : unpack(writer, vector, bytes, dtype, lane);
  }
}

/* Word number `word` of the memory that holds `values`. */
static const char *pack(tn_writer *writer, const char *const *values, int width, tin_dtype dtype, int word) {
  int size = tin_dtype_size(dtype), first = word * 4 / size;
  if (size >= 4) {
    const char *bits = values[first];
    if (tin_dtype_is_float(dtype)) bits = TEXT("bits_from_%s(%s)", tn_type_name(dtype), bits);
    return size == 8 ? TEXT("(u32)((u64)%s >> %d)", bits, word % 2 * 32) : TEXT("(u32)%s", bits);
  }
  const char *bits = TEXT("(u32)(u%d)%s", 8 * size, values[first]);
  for (int i = 1; i < 4 / size && first + i < width; i++)
    bits = TEXT("%s | (u32)(u%d)%s << %d", bits, 8 * size, values[first + i], 8 * size * i);
  return bits;
}

void tn_gpu_write_vector(tn_writer *writer, const char *space, const char *pointer, tin_dtype dtype, int width,
                         const char *const *values) {
  if (width == 1) {
    LINE("*(%s) = %s;", pointer, values[0]);
    return;
  }
  int size = tin_dtype_size(dtype), lanes = TN_MIN(width, TN_GPU_VECTOR_BYTES / size), bytes = lanes * size;
  for (int first = 0; first < width; first += lanes) {
    const char *words = pack(writer, values + first, lanes, dtype, 0);
    for (int word = 1; word < bytes / 4; word++)
      words = TEXT("%s, %s", words, pack(writer, values + first, lanes, dtype, word));
    if (bytes > 4) words = TEXT("make_%s(%s)", vector_type(bytes), words);
    LINE("((%s %s *)(%s))[%d] = %s;", space, vector_type(bytes), pointer, first / lanes, words);
  }
}

static const char *pointer_of(tn_writer *writer, tn_frame *frame, const tin_expr *access) {
  return TEXT("b%d + %s", access->slot, tn_print_value(writer->printer, frame, access->src[0]));
}

static const char *gate_text(tn_writer *writer, tn_frame *frame, const tin_expr *access) {
  return gate_of(access) < 0 ? NULL : tn_print_value(writer->printer, frame, gate_of(access));
}

void tn_gpu_load(tn_writer *writer, tn_run *run, const int *roots, int n_roots) {
  if (run->width == 1) return;
  tn_frame *first = &run->lanes[0];
  for (int i = 0; i < n_roots; i++) tn_print_invariants(writer->printer, first, roots[i], 1u << run->axis);
  for (int lane = 1; lane < run->width; lane++) tn_gpu_share_names(writer, first, &run->lanes[lane], 1u << run->axis);

  const bool *needed = find_needed(writer, first, roots, n_roots);
  for (int i = 0; needed && i < writer->kernel->n_exprs; i++) {
    const tin_expr *load = &writer->kernel->exprs[i];
    if (!needed[i] || load->op != TIN_OP_LOAD || !tn_gpu_is_contiguous(writer, i, run->axis, run->width)) continue;
    const char *values[TN_MAX_LANES], *pointer = pointer_of(writer, first, load);
    tn_gpu_read_vector(writer, "GLOBAL", pointer, load->dtype, run->width, gate_text(writer, first, load), values);
    for (int lane = 0; lane < run->width; lane++) tn_frame_name(&run->lanes[lane], i, values[lane]);
  }
}

void tn_gpu_compute(tn_writer *writer, tn_run *run, const int *stores, int n_stores) {
  tn_gpu_load(writer, run, stores, n_stores);
  for (int i = 0; i < n_stores; i++) {
    const tin_expr *store = &writer->kernel->exprs[stores[i]];
    bool is_vector = tn_gpu_is_contiguous(writer, stores[i], run->axis, run->width);
    for (int lane = 0; lane < run->width; lane++)
      for (int s = 0; s < 3; s++)
        if (store->src[s] >= 0 && (s == 1 || lane == 0 || !is_vector))
          tn_print_value(writer->printer, &run->lanes[lane], store->src[s]);
  }
}

static void write_store(tn_writer *writer, tn_run *run, int expr) {
  const tin_expr *store = &writer->kernel->exprs[expr];
  if (!tn_gpu_is_contiguous(writer, expr, run->axis, run->width)) {
    for (int lane = 0; lane < run->width; lane++) tn_print_stores(writer->printer, &run->lanes[lane], &expr, 1);
    return;
  }
  const char *values[TN_MAX_LANES], *gate = gate_text(writer, &run->lanes[0], store);
  for (int lane = 0; lane < run->width; lane++)
    values[lane] = tn_print_value(writer->printer, &run->lanes[lane], store->src[1]);
  if (gate) LINE("if (%s) {", gate);
  const char *pointer = pointer_of(writer, &run->lanes[0], store);
  tin_dtype dtype = writer->kernel->buffers[store->slot].dtype;
  if (store->combine != TIN_OP_NONE) {
    const char *old[TN_MAX_LANES];
    tn_gpu_read_vector(writer, "GLOBAL", pointer, dtype, run->width, NULL, old);
    for (int lane = 0; lane < run->width; lane++)
      values[lane] = tn_combine_stored(writer->printer, store->combine, dtype, old[lane], values[lane]);
  }
  tn_gpu_write_vector(writer, "GLOBAL", pointer, dtype, run->width, values);
  if (gate) LINE("}");
}

void tn_gpu_store(tn_writer *writer, tn_run *run, const int *stores, int n_stores) {
  tn_gpu_compute(writer, run, stores, n_stores);
  if (run->valid) LINE("if (%s) {", run->valid);
  for (int i = 0; i < n_stores; i++) write_store(writer, run, stores[i]);
  if (run->valid) LINE("}");
}
