/* The named calls "attention" and "attention_backward". Their code is library/attend.inc; this describes the
 * operands to it, and chooses its tile, tasks and scratch memory. */
#include <inttypes.h>
#include <string.h>

#include "codegen/vector/writer.h"

enum {
  MIN_QUERIES = 8, /* with fewer, most lanes would idle, and the scores are small enough to be a tensor */
  BLOCK_KEYS = 64,
  SPARE_ROWS = 16, /* that each array in scratch memory has at its end */
};

typedef struct attention_sizes {
  int64_t batch, heads, groups, queries, keys, width, value_width;
} attention_sizes;

static attention_sizes sizes_of(const tin_call_site *call) {
  const int64_t *q = call->operands[0].shape, *v = call->operands[2].shape;
  return (attention_sizes){q[0], q[1], v[1], q[2], v[2], q[3], v[3]};
}

static const char *stored_name(tin_dtype dtype) {
  static const char *const names[TIN_DTYPE_COUNT] = {[TIN_FLOAT32] = "STORED_F32",
                                                     [TIN_BFLOAT16] = "STORED_BF16",
                                                     [TIN_FLOAT16] = "STORED_F16",
                                                     [TIN_BOOL] = "STORED_BOOL"};
  return names[dtype];
}

static bool is_backward(const tin_call_site *call) { return strcmp(call->name, "attention_backward") == 0; }

bool tn_can_generate_call(const tin_call_site *call) {
  if (strcmp(call->name, "attention") != 0 && !is_backward(call)) return false;
  return stored_name(call->operands[0].dtype) && sizes_of(call).queries >= MIN_QUERIES;
}

static void describe(tn_printer *printer, const tin_call_site *call, const char *name, int64_t n_splits) {
  static const char *const roles[] = {"q", "k", "v", "mask", "out", "lse", "d_out", "d_q", "d_k", "d_v"};
  attention_sizes size = sizes_of(call);
  bool is_masked = call->attributes[2].i;
  tn_line(printer, "static const attention %s = {", name);
  tn_line(printer, "%" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 ",", size.heads,
          size.groups, size.queries, size.keys, size.width, size.value_width);
  tn_line(printer, ".causal = %d, .masked = %d, .n_splits = %" PRId64 ", .scale = %s,", call->attributes[0].i != 0,
          is_masked, n_splits, tn_literal(printer, TIN_FLOAT32, call->attributes[1]));
  for (int i = 0; i < call->n_operands; i++) {
    const tin_operand *operand = &call->operands[i];
    const char *strides = "";
    for (int axis = 0; axis < operand->rank; axis++)
      strides = tn_format(printer, "%s%" PRId64 ", ", strides, operand->shape[axis] > 1 ? operand->strides[axis] : 0);
    tn_line(printer, ".%s = {%d, %s, %" PRId64 ", {%s}},", roles[i < 3 || is_masked ? i : i + 1], i,
            stored_name(operand->dtype), operand->offset, strides);
  }
  tn_line(printer, "};");
}

static void write_phase(tn_writer *writer, int64_t n_tasks, const char *statement) {
  tn_line(writer->printer, "PHASE(%s_%d) {", writer->name, writer->code->n_phases);
  tn_line(writer->printer, "for (i64 task = first; task < last; task++) %s;", statement);
  tn_line(writer->printer, "}");
  writer->code->n_tasks[writer->code->n_phases++] = n_tasks;
}

static void write_attention(tn_writer *writer, const tin_call_site *call) {
  tn_printer *printer = writer->printer;
  const char *name = writer->name;
  attention_sizes size = sizes_of(call);
  int lanes = writer->cpu->vector_bytes / 4, most = writer->cpu->vector_registers / 8;
  int vectors = (int)tn_even_block(tn_ceil_div(size.queries, lanes), most, 1);
  int across = (int)tn_even_block(tn_ceil_div(TN_MAX(size.width, size.value_width), lanes), most, 1);
  int rows = most <= 2 ? 6 : TN_MAX(vectors, across) <= 2 ? 8 : 4;
  int64_t blocks = tn_ceil_div(size.queries, (int64_t)vectors * lanes);

  /* A bound on the arrays of one block: at most ten, none longer than these rows or wider than a block or a head. */
  int64_t strides =
      tn_round_up(size.width, (int64_t)across * lanes) + tn_round_up(size.value_width, (int64_t)across * lanes);
  int64_t block_floats = (BLOCK_KEYS + SPARE_ROWS) * (4 * strides + 6 * (int64_t)BLOCK_KEYS);
  writer->code->local_bytes = (size_t)block_floats * 4;
  if (!is_backward(call)) {
    describe(printer, call, name, 1);
    write_phase(writer, size.batch * size.heads * blocks,
                tn_format(printer, "attend_%d_%d_f32x%d(&%s, buffers, local, task)", rows, vectors, lanes, name));
    return;
  }

  int64_t groups = size.batch * size.groups, threads = writer->cpu->threads, sums = (size.keys + SPARE_ROWS) * strides;
  int64_t n_splits = groups >= 4 * threads || groups % threads == 0 ? 1 : tn_ceil_div(2 * threads, groups);
  n_splits = TN_MIN(n_splits, blocks * (size.heads / size.groups));
  describe(printer, call, name, n_splits);
  write_phase(writer, groups * n_splits,
              tn_format(printer, "attend_back_%d_%d_%d_f32x%d(&%s, buffers, shared, local, task)", rows, vectors,
                        across, lanes, name));
  if (n_splits == 1) {
    writer->code->local_bytes += (size_t)tn_round_up((sums + SPARE_ROWS) * 4, 64);
    return;
  }
  tn_take_shared(writer, groups * n_splits * sums * 4);
  write_phase(writer, groups,
              tn_format(printer, "write_sums_%d_f32x%d(&%s, buffers, (f32 *)shared + task * %" PRId64 ", task)", across,
                        lanes, name, n_splits * sums));
}

tin_status tn_generate_call(const tin_call_site *call, const tn_cpu *cpu, const char *name, tn_cpu_code *code) {
  *code = (tn_cpu_code){0};
  tn_printer printer = {.dialect = TN_DIALECT_C};
  tn_writer writer = {.printer = &printer, .cpu = cpu, .name = name, .code = code};
  write_attention(&writer, call);
  return tn_finish_writing(&writer);
}
