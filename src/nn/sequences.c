/* Recurrent layers over whole sequences. The products with the input are one large one before the loop, so a trip has
 * only the product with the hidden state. The loop's own gradient makes each weight's a single product too. */
#include "ops/ops.h"

typedef struct layer {
  tin_cell kind;
  tin_tensor *recurrence; /* the hidden weight, transposed */
  tin_tensor *hidden_bias, *candidate_weight, *peepholes, *projection;
  bool has_lengths;
} layer;

static int count_parts(tin_cell kind) {
  return kind == TIN_CELL_LSTM ? 4 : kind == TIN_CELL_GRU || kind == TIN_CELL_GRU_RESET_FIRST ? 3 : 1;
}

static int count_states(tin_cell kind) { return kind == TIN_CELL_LSTM ? 2 : 1; }

static void advance(const layer *l, tin_tensor *const *state, tin_tensor *from_input, tin_tensor **next) {
  tin_tensor *from_hidden = tin_linear(state[0], l->recurrence, l->hidden_bias, TIN_AUTO);
  switch (l->kind) {
  case TIN_CELL_LSTM:
    tin_lstm_step(tin_add(from_input, from_hidden), state[1], l->peepholes, &next[0], &next[1]);
    if (l->projection) next[0] = tin_nn_linear(next[0], l->projection, NULL);
    break;
  case TIN_CELL_TANH: next[0] = tin_tanh(tin_add(from_input, from_hidden)); break;
  case TIN_CELL_RELU: next[0] = tin_relu(tin_add(from_input, from_hidden)); break;
  default: next[0] = tin_gru_step(from_input, from_hidden, state[0], l->candidate_weight);
  }
}

/* Gets the states, this step's product with the input, and perhaps which sequences last so long. */
static tin_tuple *step(void *context, tin_tensor *const *arguments, int n_arguments) {
  const layer *l = context;
  int n_states = count_states(l->kind);
  tin_tensor *next[3] = {0}, *lasts = l->has_lengths ? arguments[n_arguments - 1] : NULL;
  advance(l, arguments, arguments[n_states], next);
  for (int i = 0; i < n_states; i++) next[i] = tin_cast(next[i], tin_dtype_of(arguments[i]));
  next[n_states] = lasts ? tin_where(lasts, next[0], tin_int(0)) : next[0];
  for (int i = 0; lasts && i < n_states; i++) next[i] = tin_where(lasts, next[i], arguments[i]);
  return tin_tuple_of(next, n_states + 1);
}

static bool check_operand(const char *name, const tin_tensor *x, const tin_dim *shape, int rank) {
  bool fits = !x || tin_rank(x) == rank;
  for (int axis = 0; x && fits && axis < rank; axis++) fits = tin_size(x, axis) == shape[axis];
  return fits || tn_fail(TIN_ERR_VALUE, "recurrent: %s has shape %s, but needs %s", name, tn_shape_of(x).text,
                         tn_shape_text(shape, rank).text);
}

static tin_tensor *sum_of_biases(tin_tensor *a, tin_tensor *b) { return a && b ? tin_add(a, b) : a ? a : b; }

static tin_tensor *first_state(tin_tensor *given, const tin_tensor *from_input, tin_dim width) {
  tin_dtype dtype = tin_dtype_of(from_input);
  if (given) return tin_cast(given, tin_dtype_promote(tin_dtype_of(given), dtype));
  return tin_expand(tin_cast(tin_int(0), dtype), TIN_DIMS(tin_size(from_input, 1), width));
}

static tin_tensor *required_lengths(tin_tensor *lengths, const tin_tensor *x) {
  tin_tensor *fits = tin_bitwise_and(tin_ge(lengths, tin_int(0)), tin_le(lengths, tin_from_dim(tin_size(x, 0))));
  return tin_require(lengths, fits, lengths, "recurrent: a length must be between 0 and the number of steps");
}

tin_status tin_nn_recurrent(tin_cell kind, tin_tensor *x, tin_tensor *input_weight, tin_tensor *hidden_weight,
                            tin_tensor *input_bias, tin_tensor *hidden_bias, tin_tensor *hidden, tin_tensor *cell,
                            tin_tensor *peepholes, tin_tensor *projection, tin_tensor *lengths, bool reverse,
                            tin_tensor **outputs, tin_tensor **last_hidden, tin_tensor **last_cell) {
  tin_tensor *unwanted;
  if (!last_cell) last_cell = &unwanted;
  TN_TRY(TN_CLEAR_RESULTS("recurrent", outputs, last_hidden, last_cell));
  if (!tn_check_tensors("recurrent", TIN_TENSORS(x, input_weight, hidden_weight))) return tn_failure("recurrent");
  if ((unsigned)kind > TIN_CELL_RELU) return tin_fail(TIN_ERR_VALUE, "recurrent: no cell is %d", kind);
  if (kind != TIN_CELL_LSTM && (cell || peepholes || projection))
    return tin_fail(TIN_ERR_VALUE, "recurrent: only an LSTM has a cell, peepholes or a projection");
  if (tin_rank(x) != 3 || tin_rank(hidden_weight) != 2)
    return tin_fail(TIN_ERR_VALUE, "recurrent: the input needs three axes and the hidden weight two, not %s and %s",
                    tn_shape_of(x).text, tn_shape_of(hidden_weight).text);

  tin_scope scope = tin_scope_begin();
  tin_dim batch = tin_size(x, 1), n_outputs = tin_size(hidden_weight, 1);
  tin_dim width = projection ? tin_size(projection, -1) : n_outputs, rows = tin_dim_mul(count_parts(kind), width);
  if (!check_operand("the input weight", input_weight, TIN_DIMS(rows, tin_size(x, 2))) ||
      !check_operand("the hidden weight", hidden_weight, TIN_DIMS(rows, n_outputs)) ||
      !check_operand("the input bias", input_bias, &rows, 1) ||
      !check_operand("the hidden bias", hidden_bias, &rows, 1) ||
      !check_operand("the hidden state", hidden, TIN_DIMS(batch, n_outputs)) ||
      !check_operand("the cell", cell, TIN_DIMS(batch, width)) ||
      !check_operand("the projection", projection, TIN_DIMS(n_outputs, width)) ||
      !check_operand("lengths", lengths, &batch, 1))
    return TN_RETURN_ALL(scope, outputs, last_hidden);

  layer l = {kind, .peepholes = peepholes, .projection = projection, .has_lengths = lengths != NULL};
  if (kind == TIN_CELL_GRU)
    l.hidden_bias = hidden_bias; /* the reset gate scales a part of it */
  else
    input_bias = sum_of_biases(input_bias, hidden_bias);
  if (kind == TIN_CELL_GRU_RESET_FIRST) {
    l.candidate_weight = tin_narrow(hidden_weight, 0, tin_dim_mul(2, width), width);
    hidden_weight = tin_narrow(hidden_weight, 0, 0, tin_dim_mul(2, width));
  }
  l.recurrence = tin_contiguous(tin_transpose(tn_autocast(hidden_weight), 0, 1));

  tin_tensor *sequences[2] = {tin_nn_linear(x, input_weight, input_bias)}; /* (steps, batch, rows) */
  if (lengths) sequences[1] = tin_lt(tn_positions(tin_size(x, 0), 2), tin_unsqueeze(required_lengths(lengths, x), 1));
  tin_tensor *states[] = {first_state(hidden, sequences[0], n_outputs), first_state(cell, sequences[0], width)};
  int n_states = count_states(kind);
  bool is_built = l.recurrence && (input_bias || !hidden_bias || kind == TIN_CELL_GRU);
  tin_tuple *results =
      is_built ? tin_scan_loop(step, &l, states, n_states, sequences, 1 + l.has_lengths, TIN_NONE, reverse) : NULL;
  *last_hidden = tin_tuple_get(results, 0);
  *outputs = tin_tuple_get(results, n_states);
  if (kind != TIN_CELL_LSTM) return TN_RETURN_ALL(scope, outputs, last_hidden);
  *last_cell = tin_tuple_get(results, 1);
  return TN_RETURN_ALL(scope, outputs, last_hidden, last_cell);
}
