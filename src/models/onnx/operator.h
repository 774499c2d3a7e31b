/* What an operator is written with. Each file of operators/ has the functions of one topic, and ends in their table.
 *
 * Reading an input or an attribute can fail. That marks the call, and gives a harmless value, so that an operator reads
 * like its formula and needs no check after each step. */
#ifndef TN_ONNX_OPERATOR_H
#define TN_ONNX_OPERATOR_H

#include "models/onnx/model.h"

/* One run of one node. */
typedef struct tn_onnx_call {
  tn_onnx_run *run;
  const tn_onnx_node *node;
  tn_arena *arena;
  const tn_onnx_value **inputs, **outputs;
  int n_inputs, n_outputs;
  tin_status failure; /* the first, with its cause */
  char cause[400];
} tn_onnx_call;

enum { TN_ONNX_ANY_NUMBER = INT32_MAX };
#define TN_ONNX_FROM(position) (~0u << (position))
#define TN_ONNX_AT(position) (1u << (position))

typedef struct tn_onnx_operator {
  const char *name; /* with its domain in front, unless that is the standard one */
  int most_inputs;
  const char *attributes; /* that it knows, with spaces between */
  /* The first of these four that it has is called. */
  tin_tensor *(*apply)(tn_onnx_call *c); /* returns output 0, and gives any others */
  bool (*build)(tn_onnx_call *c);        /* gives the outputs, which need not be tensors */
  tin_tensor *(*unary)(tin_tensor *x);
  tin_tensor *(*binary)(tin_tensor *a, tin_tensor *b); /* folded over all inputs */
  const void *detail;                                  /* for a function that serves several operators */
  uint32_t settings;      /* a bit for each input that training must leave alone, such as a shape or a scale */
  bool keeps_host_values; /* given only those, it gives those */
  bool is_random;
} tn_onnx_operator;

/* Each ends in a row with no name. */
extern const tn_onnx_operator tn_onnx_arithmetic_operators[], tn_onnx_reduction_operators[],
    tn_onnx_movement_operators[], tn_onnx_indexing_operators[], tn_onnx_window_operators[],
    tn_onnx_normalization_operators[], tn_onnx_recurrent_operators[], tn_onnx_resampling_operators[],
    tn_onnx_attention_operators[], tn_onnx_quantized_operators[], tn_onnx_control_operators[],
    tn_onnx_sequence_operators[], tn_onnx_random_operators[], tn_onnx_signal_operators[], tn_onnx_detection_operators[];
const tn_onnx_operator *tn_onnx_find_operator(const char *name);

/* call.c. Where a function takes a position and a name, it reads that input, or else the attribute that it was in
 * earlier opsets. A position of TN_ONNX_NO_INPUT, or a name of NULL, says that there is no such thing. */

enum { TN_ONNX_NO_INPUT = -1 };

/* Marks the call as failed, unless it is already, and returns NULL. */
void *tn_onnx_refuse(tn_onnx_call *c, tin_status kind, const char *format, ...) __attribute__((format(printf, 3, 4)));
/* Returns `result`, and marks the call with the library's failure if that is NULL: for where NULL would pass for a
 * tensor that is left out. */
void *tn_onnx_checked(tn_onnx_call *c, const void *result);
static inline bool tn_onnx_has(const tn_onnx_call *c, int position) {
  return position >= 0 && position < c->n_inputs && c->inputs[position];
}
static inline bool tn_onnx_wants(const tn_onnx_call *c, int output) {
  return output < c->n_outputs && c->node->outputs.at[output];
}
/* An input that is no sequence. If it is missing, the call is marked and this is a number. */
const tn_onnx_value *tn_onnx_input_value(tn_onnx_call *c, int position);
tin_tensor *tn_onnx_input(tn_onnx_call *c, int position);
/* NULL if it is left out. */
tin_tensor *tn_onnx_optional(tn_onnx_call *c, int position);
tin_tensor *tn_onnx_tensor(tn_onnx_call *c, const tn_onnx_value *x);
/* Sets an output, if the node has it. Marks the call for NULL. */
bool tn_onnx_give(tn_onnx_call *c, int output, tin_tensor *x);
bool tn_onnx_give_value(tn_onnx_call *c, int output, const tn_onnx_value *x);

/* Whether the values of tensors may be read now. If not, this blocks the node. */
bool tn_onnx_may_read(tn_onnx_call *c);
/* `x` as a host value, which is read if it may be, and else blocks the node. NULL after a failure. */
const tn_onnx_value *tn_onnx_host(tn_onnx_call *c, const tn_onnx_value *x);
/* The same for an input or an attribute; NULL too if it is left out. */
const tn_onnx_value *tn_onnx_setting(tn_onnx_call *c, int position, const char *name);

const tn_onnx_attribute *tn_onnx_find_attribute(const tn_onnx_call *c, const char *name);
int64_t tn_onnx_int_at(tn_onnx_call *c, int position, const char *name, int64_t otherwise);
double tn_onnx_float_setting(tn_onnx_call *c, int position, const char *name, double otherwise);
static inline int64_t tn_onnx_int(tn_onnx_call *c, const char *name, int64_t otherwise) {
  return tn_onnx_int_at(c, TN_ONNX_NO_INPUT, name, otherwise);
}
static inline double tn_onnx_float(tn_onnx_call *c, const char *name, double otherwise) {
  return tn_onnx_float_setting(c, TN_ONNX_NO_INPUT, name, otherwise);
}
/* A size or a count: from 1 to INT32_MAX. With an `otherwise` of 0 it is required. */
int64_t tn_onnx_count(tn_onnx_call *c, int position, const char *name, int64_t otherwise);
/* A list, which is empty if it is left out. Only that of tn_onnx_sizes may be symbolic. */
tn_onnx_dims tn_onnx_ints(tn_onnx_call *c, int position, const char *name);
tn_onnx_dims tn_onnx_sizes(tn_onnx_call *c, int position, const char *name);
const char *tn_onnx_string(tn_onnx_call *c, const char *name, const char *otherwise);
/* The position of a string attribute among `choices`, which have spaces between them. The first is the default. */
int tn_onnx_choice(tn_onnx_call *c, const char *name, const char *choices);
/* The dtype that an attribute names. The packed integers are refused, unless `bits` is there to say which. */
tin_dtype tn_onnx_dtype_attribute(tn_onnx_call *c, const char *name, tin_dtype otherwise, int *bits);
/* `axis`, counted from the front. */
int tn_onnx_axis(tn_onnx_call *c, int64_t axis, int rank);
/* Whether `x` has a rank from `least` to `most`. */
bool tn_onnx_has_rank(tn_onnx_call *c, const tin_tensor *x, int least, int most);

/* Small formulas that many operators share. */

/* The axes from `first` up to but without `end`. */
tn_onnx_dims tn_onnx_axes(int first, int end);
/* `x` with `count` more axes of size 1 at its end. */
tin_tensor *tn_onnx_with_trailing_axes(tin_tensor *x, int count);
tin_tensor *tn_onnx_move_axis(tin_tensor *x, int from, int to);
/* Position `index` of `axis`, which is dropped. */
tin_tensor *tn_onnx_select(tin_tensor *x, int axis, tin_dim index);
/* `x` in float32, if it is a narrower float. */
tin_tensor *tn_onnx_widen(tin_tensor *x);
static inline tin_tensor *tn_onnx_add_optional(tin_tensor *x, tin_tensor *term) { return term ? tin_add(x, term) : x; }

/* fold.c */

const struct tn_onnx_fold *tn_onnx_find_fold(const char *name);
/* Works out an elementwise node whose inputs are host values. False if it takes tensors after all. */
bool tn_onnx_try_fold(tn_onnx_call *c);

/* views.c: movement of values, which stay on the host if they are there and the result is small. */

const tn_onnx_value *tn_onnx_reshape(tn_onnx_call *c, const tn_onnx_value *x, tn_onnx_dims shape);
const tn_onnx_value *tn_onnx_permute(tn_onnx_call *c, const tn_onnx_value *x, const tn_onnx_dims *order);
/* Broadcasts `x` and `shape` against each other. */
const tn_onnx_value *tn_onnx_broadcast(tn_onnx_call *c, const tn_onnx_value *x, const tn_onnx_dims *shape);
/* `count` positions of `axis`, `step` apart, from `start`. */
const tn_onnx_value *tn_onnx_slice(tn_onnx_call *c, const tn_onnx_value *x, int axis, tin_dim start, tin_dim count,
                                   int64_t step);
const tn_onnx_value *tn_onnx_concat(tn_onnx_call *c, const tn_onnx_value *const *parts, int count, int axis);
/* The positions `indices` of `axis`, which may count from the end. */
const tn_onnx_value *tn_onnx_take(tn_onnx_call *c, const tn_onnx_value *x, int axis, const tn_onnx_value *indices);

/* Parts of operators that fused and quantized ones reuse. They read the attributes of `c`. */

#define TN_ONNX_WINDOW "auto_pad dilations kernel_shape pads strides" /* the attributes of convolutions and pools */

/* What is left of a list of floats. */
typedef struct tn_onnx_parameters {
  const tin_scalar *at;
  int count;
} tn_onnx_parameters;
typedef struct tn_onnx_activation {
  const struct tn_onnx_activation_kind *kind;
  double alpha, beta;
} tn_onnx_activation;
tn_onnx_parameters tn_onnx_parameters_of(const tn_onnx_call *c, const char *name);
/* The activation that ONNX calls `name`. It takes what it needs from the front of the lists, which may be NULL. */
tn_onnx_activation tn_onnx_find_activation(tn_onnx_call *c, const char *name, tn_onnx_parameters *alphas,
                                           tn_onnx_parameters *betas);
tin_tensor *tn_onnx_activate(tn_onnx_activation activation, tin_tensor *x);
/* A cast that takes what is too large for an fp8 type to its limits. */
tin_tensor *tn_onnx_saturated(tin_tensor *x, tin_dtype dtype);
/* `x` with its last two axes swapped, if the attribute `name` is set. */
tin_tensor *tn_onnx_transposed_if(tn_onnx_call *c, const char *name, tin_tensor *x);
tin_tensor *tn_onnx_convolve(tn_onnx_call *c, tin_tensor *x, tin_tensor *weight, tin_tensor *bias, tin_dtype dtype);
tin_tensor *tn_onnx_average_pool(tn_onnx_call *c, tin_tensor *x);
/* The softmax along the attribute "axis", as that opset understands it. */
tin_tensor *tn_onnx_softmax(tn_onnx_call *c, tin_tensor *x, int64_t opset);
/* `x` rounded to uint8 codes that span its range, as DynamicQuantizeLinear does, times codes with their own scale. */
tin_tensor *tn_onnx_dynamic_matmul(tin_tensor *x, tin_tensor *codes, tin_tensor *scale, tin_tensor *zero);
/* The float product of two matrices of codes. Those of `b` may have a scale and a zero point for each column. */
tin_tensor *tn_onnx_integer_matmul(tin_tensor *a, tin_tensor *a_zero, tin_tensor *b, tin_tensor *b_zero,
                                   tin_tensor *scale);

#endif
