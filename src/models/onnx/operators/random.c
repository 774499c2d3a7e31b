/* Random operators. A node draws from the library's stream, or from one of its own if it has a seed. */
#include "models/onnx/operator.h"

#include <string.h>

/* A key for this run of a seeded node. Each load of the model gives the same keys in turn. */
static tin_tensor *next_key(tn_onnx_call *c) {
  double seed = tn_onnx_float(c, "seed", 0);
  tin_scalar bits;
  memcpy(&bits, &seed, sizeof bits);
  tin_tensor *key = tin_threefry(c->node->draws, tin_const(bits, TIN_UINT64));
  return tin_assign(c->node->draws, tin_add(c->node->draws, tin_int(1))) ? key : NULL;
}

static tin_tensor *draw(tn_onnx_call *c, const tn_onnx_dims *shape, bool is_normal, tin_dtype dtype) {
  if (c->failure != TIN_OK) return NULL;
  dtype = dtype == TIN_FLOAT64 ? dtype : TIN_FLOAT32;
  if (c->node->draws)
    return (is_normal ? tin_keyed_randn : tin_keyed_rand)(next_key(c), 0, TN_ONNX_DIMS(*shape), dtype);
  return (is_normal ? tin_randn : tin_rand)(TN_ONNX_DIMS(*shape), dtype, c->run->model->device);
}

/* Takes the shape and the default dtype from the input, if there is one. */
static tin_tensor *draw_spread(tn_onnx_call *c, bool is_normal, double offset, double scale) {
  tin_tensor *like = c->node->op->most_inputs ? tn_onnx_input(c, 0) : NULL;
  tn_onnx_dims shape = like ? tn_onnx_shape_of(like) : tn_onnx_ints(c, TN_ONNX_NO_INPUT, "shape");
  tin_dtype dtype = tn_onnx_dtype_attribute(c, "dtype", like ? tin_dtype_of(like) : TIN_FLOAT32, NULL);
  return tin_cast(tin_add(tin_mul(draw(c, &shape, is_normal, dtype), tin_float(scale)), tin_float(offset)), dtype);
}

static tin_tensor *normal(tn_onnx_call *c) {
  return draw_spread(c, true, tn_onnx_float(c, "mean", 0), tn_onnx_float(c, "scale", 1));
}

static tin_tensor *uniform(tn_onnx_call *c) {
  double low = tn_onnx_float(c, "low", 0);
  return draw_spread(c, false, low, tn_onnx_float(c, "high", 1) - low);
}

static tin_tensor *bernoulli(tn_onnx_call *c) {
  tin_tensor *chance = tn_onnx_input(c, 0);
  tn_onnx_dims shape = tn_onnx_shape_of(chance);
  return tin_cast(tin_lt(draw(c, &shape, false, tin_dtype_of(chance)), chance),
                  tn_onnx_dtype_attribute(c, "dtype", tin_dtype_of(chance), NULL));
}

static tin_tensor *multinomial(tn_onnx_call *c) {
  tin_tensor *chances = tin_softmax(tn_onnx_input(c, 0), TIN_INTS(-1), TIN_FLOAT32);
  int64_t count = tn_onnx_count(c, TN_ONNX_NO_INPUT, "sample_size", 1);
  tin_tensor *drawn = c->node->draws ? tin_keyed_multinomial(next_key(c), 0, chances, count, true)
                                     : tin_multinomial(chances, count, true);
  return tin_cast(drawn, tn_onnx_dtype_attribute(c, "dtype", TIN_INT32, NULL));
}

static tin_tensor *dropout(tn_onnx_call *c) {
  tin_tensor *x = tn_onnx_input(c, 0);
  double ratio = tn_onnx_int_at(c, 2, NULL, 0) ? tn_onnx_float_setting(c, 1, "ratio", 0.5) : 0;
  tn_onnx_dims shape = tn_onnx_shape_of(x);
  tin_tensor *is_kept = ratio == 0 ? tin_const_like(x, tin_bool(true), TIN_BOOL)
                                   : tin_ge(draw(c, &shape, false, TIN_FLOAT32), tin_float(ratio));
  tn_onnx_give(c, 1, c->node->opset < 10 ? tin_cast(is_kept, tin_dtype_of(x)) : is_kept);
  return ratio == 0 ? x : tin_where(is_kept, tin_mul(x, tin_float(1 / (1 - ratio))), tin_int(0));
}

const tn_onnx_operator tn_onnx_random_operators[] = {
    {"RandomNormal", 0, "dtype mean scale seed shape", normal, .is_random = true},
    {"RandomNormalLike", 1, "dtype mean scale seed", normal, .settings = TN_ONNX_AT(0), .is_random = true},
    {"RandomUniform", 0, "dtype high low seed shape", uniform, .is_random = true},
    {"RandomUniformLike", 1, "dtype high low seed", uniform, .settings = TN_ONNX_AT(0), .is_random = true},
    {"Bernoulli", 1, "dtype seed", bernoulli, .is_random = true},
    {"Multinomial", 1, "dtype sample_size seed", multinomial, .is_random = true},
    {"Dropout", 3, "ratio seed is_test", dropout, .settings = TN_ONNX_FROM(1), .is_random = true},
    {0},
};
