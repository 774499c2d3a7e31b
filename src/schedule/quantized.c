/* Finds quantized factors by their structure: small integers, called codes, that are widened and then scaled or shifted
 * by values that many of them share.
 *
 * A product reads such a factor through its expression, so only the codes are ever in memory. Codes that are fields of
 * stored integers, as in a GGUF block, are unpacked there too. Any others are stored first. src/codegen/quantized.h
 * takes the factor apart again. */
#include "schedule/scheduler.h"

enum {
  MIN_SHARING = 4,      /* codes to each scale */
  MAX_TABLE = 256,      /* values that codes look up */
  MAX_REUSE = 64,       /* beyond which a target that wants plain operands unpacks a factor beforehand */
  MIN_PACKED = 1 << 16, /* elements of a factor that is worth unpacking tile by tile for a product of floats */
};

static bool is_field(const tn_value *v) {
  if (v->array || v->n_src == 0 || v->op == TIN_OP_CONTIGUOUS) return true;
  if (v->op == TIN_OP_GATHER) return v->src[0]->is_field;
  if (!tn_is_movement(v->op) && (!tn_is_elementwise(v->op) || tn_op_row(v->op)->cost > 1)) return false;
  for (int i = 0; i < v->n_src; i++)
    if (!v->src[i]->is_field || (tn_is_float(v->src[i]->node->dtype) && !tn_is_movement(v->op))) return false;
  return true;
}

static bool has_few_values(const tn_value *v) {
  tin_dtype dtype = v->node->dtype;
  if (dtype == TIN_BOOL || dtype == TIN_INDEX || !tn_has_values(dtype)) return false;
  const tn_node *mask = v->op == TIN_OP_AND ? v->src[1]->base->node : NULL;
  return tn_size_of(dtype) == 1 || (mask && mask->op == TIN_OP_CONST && mask->lo >= 0 && mask->hi < MAX_TABLE);
}

/* Whether operand `i` has codes, and the other is shared by several of them. */
static bool scales(const tn_value *v, int i) {
  return v->src[i]->coding && v->src[!i]->base->elements <= v->elements / MIN_SHARING;
}

static tn_coding coding_of(const tn_value *v) {
  if (tn_is_movement(v->op)) return v->src[0]->coding ? TN_DECODED : TN_NOT_CODED;
  if (has_few_values(v)) return v->is_field ? TN_DECODED : TN_COMPUTED_CODES;
  bool decodes = false;
  switch (v->op) {
  case TIN_OP_CAST: decodes = v->src[0]->coding; break;
  case TIN_OP_GATHER:
    decodes = v->src[0]->coding || (v->src[1]->coding && v->src[0]->base->elements <= MAX_TABLE);
    break;
  case TIN_OP_ADD:
  case TIN_OP_SUB:
  case TIN_OP_MUL: decodes = scales(v, 0) || scales(v, 1); break;
  case TIN_OP_DIV: decodes = scales(v, 0); break;
  default: break;
  }
  return decodes ? TN_DECODED : TN_NOT_CODED;
}

void tn_find_coding(tn_value *v) {
  bool is_view = tn_is_movement(v->op);
  v->base = is_view ? v->src[0]->base : v;
  v->has_windows = v->op == TIN_OP_WINDOW || ((is_view || v->op == TIN_OP_CAST) && v->src[0]->has_windows);
  v->is_field = is_field(v);
  v->coding = coding_of(v);
}

/* The terms of `product` that share each element of `factor`. */
static double count_reuse(const tn_value *factor, const tn_value *product) {
  double reuse = 1;
  for (int axis = 0; axis < product->node->rank; axis++)
    if (!(factor->varies >> axis & 1)) reuse *= (double)tn_dim_hi(product->node->shape[axis]);
  return reuse;
}

void tn_find_quantized_factors(const tn_scheduler *s, tn_value *sum, tn_value *product) {
  bool is_plain = sum->contracts && tn_target(s, sum->device)->plain_operands && tn_is_float(product->node->dtype);
  if (!s->fuses) return;
  bool are_both_coded = !is_plain && product->src[0]->coding && product->src[1]->coding;
  bool has_windows = product->src[0]->has_windows || product->src[1]->has_windows;
  for (int i = 0; i < 2; i++) {
    tn_value *factor = product->src[i];
    if (is_plain && count_reuse(factor, product) > MAX_REUSE) continue;
    bool runs_on_integers = are_both_coded && (sum->contracts || !has_windows);
    if (runs_on_integers || (factor->coding && !factor->has_windows && factor->base->elements >= MIN_PACKED))
      sum->is_quantized = factor->in_quantized = true;
  }
}
