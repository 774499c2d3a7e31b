/* RNN, GRU and LSTM. Each direction is one loop over the steps, after one product for the inputs of all steps. */
#include "models/onnx/operator.h"

enum { X, W, R, B, LENGTHS, HIDDEN, CELL, PEEPHOLES, W_SCALE, W_ZERO, R_SCALE, R_ZERO }; /* the inputs */

typedef struct direction direction;

typedef struct cell_kind {
  /* Replaces the states, the hidden one first. `fed` is the input's product, with its bias. */
  void (*step)(const direction *d, tin_tensor *fed, tin_tensor **states);
  int n_gates, n_states, n_activations;
  const char *activations[3]; /* by default */
  bool is_quantized;
} cell_kind;

struct direction {
  const cell_kind *kind;
  tin_dim size;             /* of a state */
  tin_tensor *weight;       /* (size, gates * size) */
  tin_tensor *scale, *zero; /* if that is quantized */
  tin_tensor *bias;         /* of the product with it; or NULL */
  tin_tensor *peepholes;    /* or NULL */
  tin_tensor *lengths;      /* (batch, 1), or NULL */
  tn_onnx_activation activations[3];
  double clip;
  bool couples_gates, linear_before_reset;
};

static tin_tensor *gates(const direction *d, tin_tensor *x, int first, int count) {
  return tin_narrow(x, -1, tin_dim_mul(first, d->size), tin_dim_mul(count, d->size));
}

static tin_tensor *product(tin_tensor *x, tin_tensor *weight, tin_tensor *scale, tin_tensor *zero) {
  return scale ? tn_onnx_dynamic_matmul(x, weight, scale, zero) : tin_matmul(x, weight);
}

/* The hidden state's part of the scores of `count` gates. */
static tin_tensor *recur(const direction *d, tin_tensor *hidden, int first, int count) {
  tin_tensor *scores = product(hidden, gates(d, d->weight, first, count), d->scale, d->zero);
  return d->bias ? tin_add(scores, gates(d, d->bias, first, count)) : scores;
}

static tin_tensor *activate(const direction *d, int which, tin_tensor *scores) {
  return tn_onnx_activate(d->activations[which],
                          d->clip > 0 ? tin_clamp(scores, tin_float(-d->clip), tin_float(d->clip)) : scores);
}

static void rnn_step(const direction *d, tin_tensor *fed, tin_tensor **states) {
  states[0] = activate(d, 0, tin_add(fed, recur(d, states[0], 0, 1)));
}

/* The gates are update, reset and candidate. */
static void gru_step(const direction *d, tin_tensor *fed, tin_tensor **states) {
  tin_tensor *hidden = states[0], *scores = recur(d, hidden, 0, d->linear_before_reset ? 3 : 2);
  tin_tensor *update = activate(d, 0, tin_add(gates(d, fed, 0, 1), gates(d, scores, 0, 1)));
  tin_tensor *reset = activate(d, 0, tin_add(gates(d, fed, 1, 1), gates(d, scores, 1, 1)));
  tin_tensor *kept =
      d->linear_before_reset ? tin_mul(reset, gates(d, scores, 2, 1)) : recur(d, tin_mul(reset, hidden), 2, 1);
  states[0] = tin_lerp(activate(d, 1, tin_add(gates(d, fed, 2, 1), kept)), hidden, update);
}

static tin_tensor *peeping_gate(const direction *d, tin_tensor *scores, int gate, tin_tensor *cell) {
  scores = gates(d, scores, gate, 1);
  return activate(d, 0, d->peepholes ? tin_add(scores, tin_mul(gates(d, d->peepholes, gate, 1), cell)) : scores);
}

/* The gates are input, output, forget and candidate. */
static void lstm_step(const direction *d, tin_tensor *fed, tin_tensor **states) {
  tin_tensor *scores = tin_add(fed, recur(d, states[0], 0, 4)), *input = peeping_gate(d, scores, 0, states[1]);
  tin_tensor *forget = d->couples_gates ? tin_sub(tin_int(1), input) : peeping_gate(d, scores, 2, states[1]);
  states[1] = tin_add(tin_mul(forget, states[1]), tin_mul(input, activate(d, 1, gates(d, scores, 3, 1))));
  states[0] = tin_mul(peeping_gate(d, scores, 1, states[1]), tn_onnx_activate(d->activations[2], states[1]));
}

/* Takes the states, the step's scores and perhaps its number. Past its length a sequence keeps its states, and gives 0.
 */
static tin_tuple *step(void *context, tin_tensor *const *arguments, int n_arguments) {
  const direction *d = context;
  int n_states = d->kind->n_states;
  tin_tensor *results[3] = {arguments[0], arguments[1]};
  d->kind->step(d, arguments[n_states], results);
  results[n_states] = results[0];
  tin_tensor *is_running = d->lengths ? tin_lt(arguments[n_arguments - 1], d->lengths) : NULL;
  for (int i = 0; d->lengths && i <= n_states; i++)
    results[i] = tin_where(is_running, results[i], i < n_states ? arguments[i] : tin_int(0));
  return tin_tuple_of(results, n_states + 1);
}

/* One direction's part of an optional input. */
static tin_tensor *part_of(tn_onnx_call *c, int position, int axis, int number) {
  return tn_onnx_has(c, position) ? tn_onnx_checked(c, tn_onnx_select(tn_onnx_input(c, position), axis, number)) : NULL;
}

static tin_tensor *weight_of(tn_onnx_call *c, const cell_kind *kind, int position, int number) {
  tin_tensor *weight = tn_onnx_select(tn_onnx_input(c, position), 0, number);
  return kind->is_quantized ? weight : tin_transpose(weight, 0, 1);
}

/* Gives the last states, and then the hidden states of all steps. `x` is (steps, batch, inputs). */
static tin_tuple *run_direction(tn_onnx_call *c, direction *d, tin_tensor *x, int number, bool reverse) {
  const cell_kind *kind = d->kind;
  d->weight = weight_of(c, kind, R, number);
  if (!tn_onnx_has_rank(c, d->weight, 2, 2)) return NULL;
  d->size = tin_size(d->weight, 0);
  d->scale = part_of(c, R_SCALE, 0, number);
  d->zero = part_of(c, R_ZERO, 0, number);
  d->peepholes = part_of(c, PEEPHOLES, 0, number);
  tin_tensor *biases = part_of(c, B, 0, number);
  tin_tensor *fed =
      product(x, weight_of(c, kind, W, number), part_of(c, W_SCALE, 0, number), part_of(c, W_ZERO, 0, number));
  if (biases) {
    fed = tin_add(fed, gates(d, biases, 0, kind->n_gates));
    d->bias = tn_onnx_checked(c, gates(d, biases, kind->n_gates, kind->n_gates));
    if (!d->linear_before_reset) fed = tin_add(fed, d->bias), d->bias = NULL;
  }

  tin_tensor *states[2];
  for (int i = 0; i < kind->n_states; i++) {
    states[i] = part_of(c, HIDDEN + i, tn_onnx_int(c, "layout", 0) != 0, number);
    if (!states[i]) states[i] = tin_zeros(TIN_DIMS(tin_size(x, 1), d->size), tin_dtype_of(x), c->run->model->device);
  }
  tin_tensor *sequences[] = {fed, tin_iota(tin_size(x, 0), TIN_INT32)};
  if (c->failure != TIN_OK) return NULL;
  return tin_scan_loop(step, d, states, kind->n_states, sequences, d->lengths ? 2 : 1, TIN_NONE, reverse);
}

static bool recurrent(tn_onnx_call *c) {
  enum { FORWARD, REVERSE, BIDIRECTIONAL };
  const cell_kind *kind = c->node->op->detail;
  bool batch_first = tn_onnx_int(c, "layout", 0);
  int way = tn_onnx_choice(c, "direction", "forward reverse bidirectional"),
      n_directions = way == BIDIRECTIONAL ? 2 : 1;
  tin_tensor *x = batch_first ? tin_transpose(tn_onnx_input(c, X), 0, 1) : tn_onnx_input(c, X), *results[3][2];
  if (!tn_onnx_has_rank(c, x, 3, 3)) return false;

  const tn_onnx_attribute *names = tn_onnx_find_attribute(c, "activations");
  tn_onnx_parameters alphas = tn_onnx_parameters_of(c, "activation_alpha"),
                     betas = tn_onnx_parameters_of(c, "activation_beta");
  for (int number = 0; number < n_directions; number++) {
    direction d = {kind,
                   .lengths =
                       tn_onnx_has(c, LENGTHS) ? tn_onnx_checked(c, tin_unsqueeze(tn_onnx_input(c, LENGTHS), 1)) : NULL,
                   .clip = tn_onnx_float(c, "clip", 0), .couples_gates = tn_onnx_int(c, "input_forget", 0),
                   .linear_before_reset = tn_onnx_int(c, "linear_before_reset", 0)};
    for (int i = 0, at = number * kind->n_activations; i < kind->n_activations; i++, at++)
      d.activations[i] = tn_onnx_find_activation(
          c, names && at < names->strings.count ? names->strings.at[at] : kind->activations[i], &alphas, &betas);
    tin_tuple *made = run_direction(c, &d, x, number, way == REVERSE || number == 1);
    if (!made) return false;
    for (int i = 0; i <= kind->n_states; i++) results[i][number] = tin_tuple_get(made, i);
    for (int i = 0; d.lengths && i < kind->n_states; i++) /* as in ONNX Runtime, an empty sequence ends in zeros */
      results[i][number] = tin_where(tin_gt(d.lengths, tin_int(0)), results[i][number], tin_int(0));
  }
  for (int i = 0; i < kind->n_states; i++) tn_onnx_give(c, 1 + i, tin_stack(results[i], n_directions, batch_first));
  tin_tensor *y = tin_stack(results[kind->n_states], n_directions, 1);
  return tn_onnx_give(c, 0, batch_first ? tn_onnx_move_axis(y, 2, 0) : y);
}

#define SHARED "activation_alpha activation_beta activations clip direction hidden_size layout"

const tn_onnx_operator tn_onnx_recurrent_operators[] = {
    {"RNN", 6, SHARED, .build = recurrent, .detail = &(const cell_kind){rnn_step, 1, 1, 1, {"Tanh"}},
     .settings = TN_ONNX_AT(HIDDEN)},
    {"GRU", 6, SHARED " linear_before_reset", .build = recurrent,
     .detail = &(const cell_kind){gru_step, 3, 1, 2, {"Sigmoid", "Tanh"}}, .settings = TN_ONNX_AT(HIDDEN)},
    {"LSTM", 8, SHARED " input_forget", .build = recurrent,
     .detail = &(const cell_kind){lstm_step, 4, 2, 3, {"Sigmoid", "Tanh", "Tanh"}},
     .settings = TN_ONNX_AT(HIDDEN) | TN_ONNX_AT(CELL)},
    {"com.microsoft.DynamicQuantizeLSTM", 12, SHARED " input_forget", .build = recurrent,
     .detail = &(const cell_kind){lstm_step, 4, 2, 3, {"Sigmoid", "Tanh", "Tanh"}, .is_quantized = true},
     .settings = TN_ONNX_AT(HIDDEN) | TN_ONNX_AT(CELL) | TN_ONNX_FROM(W_SCALE)},
    {0},
};
