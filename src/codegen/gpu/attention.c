/* Takes the named calls "attention" and "attention_backward", and fits attention_tensor.cu or attention_fma.cu to their
 * shapes and strides. */
#include <string.h>

#include "codegen/gpu/contraction.h"

extern const char tn_embedded_attention_tensor[], tn_embedded_attention_fma[];

enum { CAUSAL, SCALE, MASKED };          /* attributes */
enum { Q, K, V, MASK };                  /* operands */
enum { OUT, LSE, D_OUT, D_Q, D_K, D_V }; /* the later operands, from the first after those */
enum { BATCH, HEAD, ROW, COLUMN };       /* axes */
enum { WIDEST = 128, WIDEST_ON_HOPPER = 256, FEWEST_QUERIES = 16, BAND_BYTES = 16 << 20 };

static bool is_forward(const tin_call_site *call) { return strcmp(call->name, "attention") == 0; }

static bool is_masked(const tin_call_site *call) { return call->attributes[MASKED].i != 0; }

static int later_slot(const tn_writer *writer, int which) { return MASK + is_masked(writer->job->call) + which; }

static int64_t widest(const tin_call_site *call) {
  return TN_MAX(call->operands[Q].shape[COLUMN], call->operands[V].shape[COLUMN]);
}

/* How attention_fma.cu cuts up the work. */
typedef struct fma_shape {
  int side, tile, span;
} fma_shape;

/* Three tiles forward, and four tiles and their scores backward. */
static int fma_shared_bytes(fma_shape shape, bool forward) {
  return 4 * shape.tile * (forward ? 3 * (shape.span + 4) : 4 * (shape.span + 4) + shape.tile + 4);
}

/* The largest tiles that fit in shared memory; a tile of 0 if none do. */
static fma_shape choose_fma_shape(const tn_gpu *gpu, const tin_call_site *call, bool forward) {
  for (int tile = gpu->max_threads >= 256 ? 64 : 32; tile >= 16; tile /= 2) {
    int side = tile == 64 ? 16 : 8;
    fma_shape shape = {side, tile, (int)tn_round_up(widest(call), 4 * side)};
    if (fma_shared_bytes(shape, forward) <= gpu->shared_bytes) return shape;
  }
  return (fma_shape){0};
}

static bool uses_tensor_cores(const tn_gpu *gpu, const tin_call_site *call) {
  tin_dtype dtype = call->operands[Q].dtype;
  return gpu->architecture >= 80 && (dtype == TIN_FLOAT16 || dtype == TIN_BFLOAT16);
}

/* Wider heads fit only Hopper's shared memory, and their gradients do not fit its registers. */
static bool has_room(const tn_gpu *gpu, const tin_call_site *call) {
  int64_t width = widest(call);
  if (width <= WIDEST) return choose_fma_shape(gpu, call, false).tile;
  return width <= WIDEST_ON_HOPPER && gpu->architecture == 90 && uses_tensor_cores(gpu, call) && is_forward(call);
}

bool tn_gpu_claims(const tn_gpu *gpu, const tin_call_site *call) {
  if (!is_forward(call) && strcmp(call->name, "attention_backward") != 0) return false;
  const tin_operand *q = &call->operands[Q], *v = &call->operands[V];
  if (q->dtype == TIN_FLOAT64 || !has_room(gpu, call)) return false;
  /* A few queries would leave the tiles empty, and their scores are small enough to store. */
  return q->shape[ROW] >= FEWEST_QUERIES && TN_MAX(q->shape[ROW], v->shape[ROW]) < 1 << 30;
}

static int64_t stride_of(const tin_operand *operand, int axis) {
  return axis < operand->rank && operand->shape[axis] > 1 ? operand->strides[axis] : 0;
}

static const char *strides_text(tn_writer *writer, const tin_operand *operand) {
  const char *text = "";
  for (int axis = BATCH; axis <= COLUMN; axis++)
    text = TEXT("%s, %s", text, tn_gpu_number(writer, stride_of(operand, axis)));
  return text;
}

static void print_sizes(tn_writer *writer) {
  const tin_call_site *call = writer->job->call;
  const int64_t *q = call->operands[Q].shape, *v = call->operands[V].shape;
  LINE("#define HEADS %d\n#define KEY_HEADS %d", (int)q[HEAD], (int)v[HEAD]);
  LINE("#define QUERIES %d\n#define KEYS %d", (int)q[ROW], (int)v[ROW]);
  LINE("#define KEY_WIDTH %d\n#define VALUE_WIDTH %d", (int)q[COLUMN], (int)v[COLUMN]);
  LINE("#define CAUSAL %d\n#define MASKED %d", call->attributes[CAUSAL].i != 0, is_masked(call));
  LINE("#define SCALE %s", tn_literal(writer->printer, TIN_FLOAT32, call->attributes[SCALE]));
  LINE("typedef %s element;", tn_type_name(call->operands[Q].dtype));
  LINE("HELPER f32 widen(element x) { return %s; }",
       tn_cast_text(writer->printer, TIN_FLOAT32, call->operands[Q].dtype, "x"));
}

/* A pass with a block for every `own` rows of each head of an operand. Declares `task`, which counts through those as
 * (batch, head, tile), with a head's longest tiles first.
 *
 * Causal tiles differ in length, and a long one that starts late keeps the device waiting. So the tiles of a band of
 * heads, as many as the cache holds, go longest first together. Bands are counted from the end, to keep the last whole.
 */
static void begin_pass(tn_writer *writer, int slot, int own, int threads, int shared_bytes) {
  const tin_call_site *call = writer->job->call;
  const int64_t *shape = call->operands[slot].shape;
  int64_t heads = shape[BATCH] * shape[HEAD], tiles = tn_ceil_div(shape[ROW], own);
  tn_gpu_begin_pass(writer, heads * tiles, threads, shared_bytes);
  if (!call->attributes[CAUSAL].i || heads * tiles == 0) {
    LINE("const i32 task = block;");
    return;
  }
  int64_t head_bytes = 2 * call->operands[K].shape[ROW] * widest(call) * tin_dtype_size(call->operands[K].dtype);
  int band = (int)TN_MIN(TN_MAX(BAND_BYTES / TN_MAX(head_bytes, 1), 1), heads), last = (int)(heads * tiles - 1);
  LINE("const i32 band = (%d - block) / %d * %d, within = (%d - block) %% %d;", last, band * (int)tiles, band, last,
       band * (int)tiles);
  LINE("const i32 height = min(%d, %d - band);", band, (int)heads);
  LINE("const i32 task = %d - (band + within %% height) * %d - within / height;", last, (int)tiles);
}

static const char *tensor_operand(tn_writer *writer, int slot) {
  const tin_operand *operand = &writer->job->call->operands[slot];
  bool in_chunks = writer->gpu->aligned && stride_of(operand, COLUMN) == 1 && operand->shape[COLUMN] % 8 == 0 &&
                   operand->offset % 8 == 0;
  for (int axis = BATCH; axis < COLUMN; axis++) in_chunks &= stride_of(operand, axis) % 8 == 0;
  return TEXT("Operand<%s%s, %d>{b%d + %s}", tn_type_name(operand->dtype), strides_text(writer, operand), in_chunks,
              slot, tn_gpu_number(writer, operand->offset));
}

static void attend_on_tensor_cores(tn_writer *writer) {
  const tin_call_site *call = writer->job->call;
  const int64_t *q = call->operands[Q].shape;
  int value_span = tn_power_of_two(call->operands[V].shape[COLUMN], 64, WIDEST_ON_HOPPER);
  /* Narrower keys would leave room for a second block, which would take registers that the widest values need. */
  int key_span = tn_power_of_two(q[COLUMN], value_span > WIDEST ? WIDEST : 64, WIDEST_ON_HOPPER);
  int key_bytes = 2 * key_span, pair_bytes = key_bytes + 2 * value_span;
  const char *inputs =
      TEXT("task, shared, %s, %s, %s, %s", tensor_operand(writer, Q), tensor_operand(writer, K),
           tensor_operand(writer, V), is_masked(call) ? tensor_operand(writer, MASK) : "Operand<u8, 0, 0, 0, 0, 0>{}");
  LINE("#define ALIGNED %d", writer->gpu->aligned);
  LINE("#define KEY_SPAN %d\n#define VALUE_SPAN %d", key_span, value_span);
  tn_gpu_print_tile_library(writer, call->operands[Q].dtype);
  tn_text_add(&writer->printer->text, "%s", tn_embedded_attention_tensor);

  if (is_forward(call)) {
    int own = widest(call) > 64 ? 128 : 64, other = 64;
    begin_pass(writer, Q, own, 2 * own, own * key_bytes + 2 * other * pair_bytes);
    LINE("attend<%d, %d>(%s, b%d, b%d);", own, other, inputs, later_slot(writer, OUT), later_slot(writer, LSE));
    tn_gpu_end_pass(writer);
    return;
  }
  int own = 64, other = 64;
  const char *notes = tn_gpu_scratch(writer, TIN_FLOAT32, 2 * q[BATCH] * q[HEAD] * tn_round_up(q[ROW], 128));
  const char *d_out = tensor_operand(writer, later_slot(writer, D_OUT));
  begin_pass(writer, Q, own, 2 * own, (own + 2 * other) * pair_bytes);
  LINE("differentiate_queries<%d, %d>(%s, %s, %s, %s, b%d, (Note *)%s);", own, other, inputs,
       tensor_operand(writer, later_slot(writer, OUT)), tensor_operand(writer, later_slot(writer, LSE)), d_out,
       later_slot(writer, D_Q), notes);
  tn_gpu_end_pass(writer);
  begin_pass(writer, K, own, 2 * own, (own + 2 * other) * pair_bytes + 2048);
  LINE("differentiate_keys<%d, %d>(%s, %s, b%d, b%d, (Note *)%s);", own, other, inputs, d_out, later_slot(writer, D_K),
       later_slot(writer, D_V), notes);
  tn_gpu_end_pass(writer);
}

static const char *fma_operand(tn_writer *writer, int slot) {
  const tin_operand *operand = &writer->job->call->operands[slot];
  return LET("Operand", "{b%d, %s%s}", slot, tn_gpu_number(writer, operand->offset), strides_text(writer, operand));
}

/* Starts a pass, and gives the arguments that all three have in common. */
static const char *begin_fma_pass(tn_writer *writer, int slot, fma_shape shape) {
  begin_pass(writer, slot, shape.tile, shape.side * shape.side, fma_shared_bytes(shape, is_forward(writer->job->call)));
  const char *arguments = "thread, task, (LOCAL f32 *)shared";
  for (int input = Q; input <= MASK; input++)
    arguments =
        TEXT("%s, %s", arguments, fma_operand(writer, input < MASK || is_masked(writer->job->call) ? input : Q));
  return arguments;
}

static void attend_with_fma(tn_writer *writer) {
  const tin_call_site *call = writer->job->call;
  const int64_t *q = call->operands[Q].shape;
  fma_shape shape = choose_fma_shape(writer->gpu, call, is_forward(call));
  const char *masked = "score";
  if (is_masked(call))
    masked = call->operands[MASK].dtype == TIN_BOOL
                 ? "((GLOBAL const u8 *)mask)[place] ? score : -f32_from_bits(0x7f800000u)"
                 : "score + ((GLOBAL const f32 *)mask)[place]";
  LINE("#define SIDE %d\n#define TILE %d\n#define SPAN %d", shape.side, shape.tile, shape.span);
  LINE("HELPER element narrow(f32 x) { return %s; }",
       tn_cast_text(writer->printer, call->operands[Q].dtype, TIN_FLOAT32, "x"));
  LINE("HELPER f32 with_mask(f32 score, GLOBAL const void *mask, i64 place) { return %s; }", masked);
  tn_text_add(&writer->printer->text, "%s", tn_embedded_attention_fma);

  const char *inputs = begin_fma_pass(writer, Q, shape);
  if (is_forward(call)) {
    LINE("attend(%s, b%d, b%d);", inputs, later_slot(writer, OUT), later_slot(writer, LSE));
    tn_gpu_end_pass(writer);
    return;
  }
  const char *dots = tn_gpu_scratch(writer, TIN_FLOAT32, q[BATCH] * q[HEAD] * q[ROW]);
  for (int which = OUT; which <= D_OUT; which++)
    inputs = TEXT("%s, %s", inputs, fma_operand(writer, later_slot(writer, which)));
  LINE("differentiate_queries(%s, b%d, %s);", inputs, later_slot(writer, D_Q), dots);
  tn_gpu_end_pass(writer);
  inputs = begin_fma_pass(writer, K, shape);
  for (int which = LSE; which <= D_OUT; which++)
    inputs = TEXT("%s, %s", inputs, fma_operand(writer, later_slot(writer, which)));
  LINE("differentiate_keys(%s, b%d, b%d, %s);", inputs, later_slot(writer, D_K), later_slot(writer, D_V), dots);
  tn_gpu_end_pass(writer);
}

void tn_gpu_attention(tn_writer *writer) {
  print_sizes(writer);
  if (uses_tensor_cores(writer->gpu, writer->job->call))
    attend_on_tensor_cores(writer);
  else
    attend_with_fma(writer);
}
