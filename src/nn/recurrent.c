/* Recurrent cells. A step takes the products with the weights, so a caller can make those for a whole sequence at once.
 */
#include "ops/ops.h"

enum { INPUT_GATE, FORGET_GATE, CANDIDATE, OUTPUT_GATE, N_LSTM_PARTS };
enum { RESET_GATE, UPDATE_GATE, N_GRU_PARTS = 3 }; /* and CANDIDATE */

/* Part `number` of the last axis of `parts`, each of which is as wide as `state`. */
static tin_tensor *part(tin_tensor *parts, int number, const tin_tensor *state) {
  tin_dim width = tin_size(state, -1);
  return tin_narrow(parts, -1, tin_dim_mul(number, width), width);
}

static bool check_parts(const char *op, const tin_tensor *parts, int count, const tin_tensor *state) {
  if (!tn_check_rank(op, parts, 1) || !tn_check_rank(op, state, 1)) return false;
  return tin_size(parts, -1) == tin_dim_mul(count, tin_size(state, -1)) ||
         tn_fail(TIN_ERR_VALUE, "%s: shape %s does not hold %d parts for a state of shape %s", op,
                 tn_shape_of(parts).text, count, tn_shape_of(state).text);
}

/* `seen` is the cell that the gate's peephole looks at. The candidate has no peephole. */
static tin_tensor *lstm_gate(tin_tensor *scores, int number, tin_tensor *peepholes, tin_tensor *seen) {
  if (!seen) return NULL;
  tin_tensor *score = part(scores, number, seen);
  if (peepholes) score = tin_add(score, tin_mul(part(peepholes, number - (number > CANDIDATE), seen), seen));
  return tin_sigmoid(score);
}

tin_status tin_lstm_step(tin_tensor *scores, tin_tensor *cell, tin_tensor *peepholes, tin_tensor **next_hidden,
                         tin_tensor **next_cell) {
  TN_TRY(TN_CLEAR_RESULTS("lstm_step", next_hidden, next_cell));
  if (!check_parts("lstm_step", scores, N_LSTM_PARTS, cell) ||
      (peepholes && !check_parts("lstm_step", peepholes, N_LSTM_PARTS - 1, cell)))
    return tn_failure("lstm_step");
  tin_scope scope = tin_scope_begin();
  tin_tensor *kept = tin_mul(lstm_gate(scores, FORGET_GATE, peepholes, cell), cell);
  tin_tensor *added = tin_mul(lstm_gate(scores, INPUT_GATE, peepholes, cell), tin_tanh(part(scores, CANDIDATE, cell)));
  *next_cell = tin_add(kept, added);
  *next_hidden = tin_mul(lstm_gate(scores, OUTPUT_GATE, peepholes, *next_cell), tin_tanh(*next_cell));
  return TN_RETURN_ALL(scope, next_hidden, next_cell);
}

tin_status tin_nn_lstm_cell(tin_tensor *x, tin_tensor *input_weight, tin_tensor *hidden_weight, tin_tensor *input_bias,
                            tin_tensor *hidden_bias, tin_tensor *hidden, tin_tensor *cell, tin_tensor **next_hidden,
                            tin_tensor **next_cell) {
  TN_TRY(TN_CLEAR_RESULTS("lstm_cell", next_hidden, next_cell));
  tin_tensor *from_input = tin_nn_linear(x, input_weight, input_bias); /* (batch, 4 * width) */
  if (!check_parts("lstm_cell", from_input, N_LSTM_PARTS, hidden_weight)) return tn_failure("lstm_cell");
  tin_tensor *zeros = tin_const_like(part(from_input, 0, hidden_weight), tin_int(0), TIN_AUTO);
  tin_tensor *scores = tin_add(from_input, tin_nn_linear(hidden ? hidden : zeros, hidden_weight, hidden_bias));
  return tin_lstm_step(scores, cell ? cell : zeros, NULL, next_hidden, next_cell);
}

tin_tensor *tin_gru_step(tin_tensor *from_input, tin_tensor *from_hidden, tin_tensor *hidden,
                         tin_tensor *candidate_weight) {
  if (!check_parts("gru_step", from_input, N_GRU_PARTS, hidden) ||
      !check_parts("gru_step", from_hidden, N_GRU_PARTS - (candidate_weight != NULL), hidden))
    return NULL;
  tin_scope scope = tin_scope_begin();
  tin_tensor *reset = tin_sigmoid(tin_add(part(from_input, RESET_GATE, hidden), part(from_hidden, RESET_GATE, hidden)));
  tin_tensor *update =
      tin_sigmoid(tin_add(part(from_input, UPDATE_GATE, hidden), part(from_hidden, UPDATE_GATE, hidden)));
  tin_tensor *recalled = candidate_weight ? tin_nn_linear(tin_mul(reset, hidden), candidate_weight, NULL)
                                          : tin_mul(reset, part(from_hidden, CANDIDATE, hidden));
  tin_tensor *candidate = tin_tanh(tin_add(part(from_input, CANDIDATE, hidden), recalled));
  return tin_scope_return(scope, tin_lerp(candidate, hidden, update));
}
