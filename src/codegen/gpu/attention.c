/* Takes the named calls "attention" and "attention_backward", and fits attention.cu to their shapes and strides. */
#include <string.h>

#include "codegen/gpu/contraction.h"

extern const char tn_embedded_attention[];

enum { CAUSAL, SCALE, MASKED };    /* attributes */
enum { Q, K, V, MASK };            /* operands */
enum { BATCH, HEAD, ROW, COLUMN }; /* axes */
enum { WIDEST = 128, FEWEST_QUERIES = 16 };

bool tn_gpu_claims(const tn_gpu *gpu, const tin_call_site *call) {
  if (strcmp(call->name, "attention") != 0 && strcmp(call->name, "attention_backward") != 0) return false;
  const tin_operand *q = &call->operands[Q], *v = &call->operands[V];
  /* A few queries would leave the tiles empty, and their scores are small enough to store. */
  return gpu->architecture >= 80 && (q->dtype == TIN_FLOAT16 || q->dtype == TIN_BFLOAT16) &&
         q->shape[COLUMN] <= WIDEST && v->shape[COLUMN] <= WIDEST && q->shape[ROW] >= FEWEST_QUERIES &&
         TN_MAX(q->shape[ROW], v->shape[ROW]) < 1 << 30;
}

static const char *operand_text(tn_writer *writer, int slot) {
  const tin_operand *operand = &writer->job->call->operands[slot];
  bool in_chunks = writer->gpu->aligned && operand->rank == 4 && operand->strides[COLUMN] == 1 &&
                   operand->shape[COLUMN] % 8 == 0 && operand->offset % 8 == 0;
  const char *strides = "";
  for (int axis = BATCH; axis <= COLUMN; axis++) {
    int64_t stride = axis < operand->rank && operand->shape[axis] > 1 ? operand->strides[axis] : 0;
    if (axis != COLUMN && stride % 8) in_chunks = false;
    strides = TEXT("%s, %s", strides, tn_gpu_number(writer, stride));
  }
  return TEXT("Operand<%s%s, %d>{b%d + %s}", tn_type_name(operand->dtype), strides, in_chunks, slot,
              tn_gpu_number(writer, operand->offset));
}

static void print_library(tn_writer *writer) {
  const tin_call_site *call = writer->job->call;
  const int64_t *q = call->operands[Q].shape, *v = call->operands[V].shape;
  tn_gpu_print_tile_library(writer, call->operands[Q].dtype);
  LINE("constexpr i32 HEADS = %d, KEY_HEADS = %d, QUERIES = %d, KEYS = %d, KEY_WIDTH = %d, VALUE_WIDTH = %d;",
       (int)q[HEAD], (int)v[HEAD], (int)q[ROW], (int)v[ROW], (int)q[COLUMN], (int)v[COLUMN]);
  LINE("constexpr bool CAUSAL = %d, MASKED = %d, ALIGNED = %d;", call->attributes[CAUSAL].i != 0,
       call->attributes[MASKED].i != 0, writer->gpu->aligned);
  LINE("constexpr f32 SCALE = %s;", tn_literal(writer->printer, TIN_FLOAT32, call->attributes[SCALE]));
  LINE("HELPER f32 widen(u16 x) { return %s; }", tn_cast(writer->printer, TIN_FLOAT32, call->operands[Q].dtype, "x"));
  tn_text_add(&writer->printer->text, "%s", tn_embedded_attention);
}

/* A pass with a block for every `own` rows of each head of an operand. */
static void begin_pass(tn_writer *writer, int slot, int own, int shared_bytes) {
  const int64_t *shape = writer->job->call->operands[slot].shape;
  tn_gpu_begin_pass(writer, shape[BATCH] * shape[HEAD] * tn_ceil_div(shape[ROW], own), 2 * own, shared_bytes);
}

void tn_gpu_attention(tn_writer *writer) {
  const tin_call_site *call = writer->job->call;
  const int64_t *q = call->operands[Q].shape;
  bool is_masked = call->attributes[MASKED].i != 0;
  int out = MASK + is_masked, lse = out + 1, d_out = out + 2, d_q = out + 3;
  int key_bytes = 2 * (int)tn_round_up(q[COLUMN], 64);
  int pair_bytes = key_bytes + 2 * (int)tn_round_up(call->operands[V].shape[COLUMN], 64);
  const char *inputs =
      TEXT("shared, %s, %s, %s, %s", operand_text(writer, Q), operand_text(writer, K), operand_text(writer, V),
           is_masked ? operand_text(writer, MASK) : "Operand<u8, 0, 0, 0, 0, 0>{}");
  print_library(writer);

  if (strcmp(call->name, "attention") == 0) {
    int own = KNOB("OWN", 128), other = KNOB("OTHER", 64);
    begin_pass(writer, Q, own, own * key_bytes + 2 * other * pair_bytes);
    LINE("attend<%d, %d>(%s, b%d, b%d);", own, other, inputs, out, lse);
    tn_gpu_end_pass(writer);
    return;
  }
  int own = KNOB("BOWN", 64), other = 64;
  const char *notes = tn_gpu_scratch(writer, TIN_FLOAT32, 2 * q[BATCH] * q[HEAD] * tn_round_up(q[ROW], 128));
  begin_pass(writer, Q, own, (own + 2 * other) * pair_bytes);
  LINE("differentiate_queries<%d, %d>(%s, %s, %s, %s, b%d, (Note *)%s);", own, other, inputs, operand_text(writer, out),
       operand_text(writer, lse), operand_text(writer, d_out), d_q, notes);
  tn_gpu_end_pass(writer);
  begin_pass(writer, K, own, (own + 2 * other) * pair_bytes + 2048);
  LINE("differentiate_keys<%d, %d>(%s, %s, b%d, b%d, (Note *)%s);", own, other, inputs, operand_text(writer, d_out),
       d_q + 1, d_q + 2, notes);
  tn_gpu_end_pass(writer);
}
