/* What every composed op owes a C caller: one entry in its scope, NULL for NULL, and a clean failure whenever memory
 * runs out. Their values are tested against PyTorch, in tests/python/test_ops.py. */
#include "ir_fixture.h"
#include "tinsmith.h"

#include <math.h>

/* Operands: an image of shape (2, 4, 4, 4), a matrix of shape (4, 4), and a vector of 4 positions. */
typedef struct operands {
  tin_tensor *x, *m, *i, *mask;
} operands;

#define POOL TIN_INTS(3, 3), TIN_INTS(2), TIN_INTS(1), TIN_INTS(1)
#define FIRST_OF(call) (call == TIN_OK ? first : NULL)

#define OPS(X)                                                                                                         \
  X(tin_zeros_like(x, TIN_AUTO, NULL))                                                                                 \
  X(tin_const_like(x, m, TIN_AUTO))                                                                                    \
  X(tin_sign(x))                                                                                                       \
  X(tin_pow(x, m))                                                                                                     \
  X(tin_copysign(x, m))                                                                                                \
  X(tin_lerp(x, m, m))                                                                                                 \
  X(tin_clamp(x, m, NULL))                                                                                             \
  X(tin_sinh(x))                                                                                                       \
  X(tin_acosh(x))                                                                                                      \
  X(tin_allclose(x, m, 0, 0, true))                                                                                    \
  X(tin_gelu(x, TIN_GELU_TANH))                                                                                        \
  X(tin_softplus(x, 2))                                                                                                \
  X(tin_elu(x, 2))                                                                                                     \
  X(tin_celu(x, 2))                                                                                                    \
  X(tin_elu_with(x, m))                                                                                                \
  X(tin_hardsigmoid_with(x, m, m))                                                                                     \
  X(tin_hardswish(x))                                                                                                  \
  X(tin_argmax(x, TIN_NONE, TIN_DROP_DIMS))                                                                            \
  X(FIRST_OF(tin_std_mean(x, TIN_INTS(1), TIN_DROP_DIMS, 1, &first, &second)))                                         \
  X(tin_logsumexp(x, TIN_ALL_AXES, TIN_DROP_DIMS))                                                                     \
  X(tin_softmax(x, TIN_INTS(-1), TIN_AUTO))                                                                            \
  X(FIRST_OF(tin_cummax(x, 1, &first, &second)))                                                                       \
  X(tin_logcumsumexp(x, 1))                                                                                            \
  X(tin_diagonal(x, 1, 1, 3))                                                                                          \
  X(tin_rearrange(x, "a b ... -> (b a) ...", NULL, 0, TIN_NO_INTS))                                                    \
  X(tin_stack(TIN_TENSORS(x, x, x, x, x, x, x, x, x), 1))                                                              \
  X(tin_pad(x, TIN_DIMS(1, -1), false, TIN_PAD_REFLECT, NULL))                                                         \
  X(tin_roll(x, TIN_INTS(1), TIN_ALL_AXES))                                                                            \
  X(tin_repeat(x, TIN_DIMS(2, 1, 1, 1, 3)))                                                                            \
  X(tin_tril(x, 0))                                                                                                    \
  X(tin_getitem(x, TIN_ITEMS(TIN_SLICE(TIN_NONE, TIN_NONE, -1), TIN_PICK(i), TIN_WHOLE, TIN_PICK(i))))                 \
  X(tin_embedding(x, i))                                                                                               \
  X(tin_scatter_reduce(m, 0, tin_unsqueeze(i, 1), m, TIN_COMBINE_MEAN, false))                                         \
  X(tin_masked_select(x, mask, 5, NULL))                                                                               \
  X(tin_nonzero(x, 5, 0))                                                                                              \
  X(FIRST_OF(tin_topk(x, 2, 1, true, &first, &second)))                                                                \
  X(tin_linear(x, m, m, TIN_AUTO))                                                                                     \
  X(tin_einsum("abcc,cd,de->ae", TIN_TENSORS(x, m, m), TIN_AUTO))                                                      \
  X(FIRST_OF(tin_qr(m, &first, &second)))                                                                              \
  X(FIRST_OF(tin_svd(tin_narrow(m, 0, 0, 2), true, &first, &second, &third)))                                          \
  X(tin_newton_schulz(x, 1, TIN_LIST(const double, 2, -1.5, 0.5), 0))                                                  \
  X(tin_conv(x, x, NULL, 1, TIN_INTS(2), TIN_INTS(1), TIN_INTS(1), TIN_AUTO))                                          \
  X(tin_conv_transpose(tin_transpose(x, 0, 1), x, NULL, 1, TIN_INTS(2), TIN_INTS(1), TIN_INTS(1), TIN_INTS(0)))        \
  X(tin_avg_pool(x, POOL, true, false))                                                                                \
  X(tin_max_pool(x, POOL, true))                                                                                       \
  X(tin_argmax_pool(x, POOL, true))                                                                                    \
  X(tin_interpolate(x, TIN_INTS(3, 7), TIN_RESAMPLE_LINEAR, false))                                                    \
  X(tin_batchnorm(x, i, i, i, i, TIN_INTS(1)))                                                                         \
  X(tin_layernorm(x, TIN_INTS(-1), 1e-5))                                                                              \
  X(tin_normalize(x, 3, 1, 0))                                                                                         \
  X(tin_attention(x, x, x, mask, 0, false, false, NAN))                                                                \
  X(tin_cross_entropy(m, i, TIN_REDUCE_MEAN, 0.1))                                                                     \
  X(tin_nll_loss(m, i, i, 0, TIN_REDUCE_MEAN))                                                                         \
  X(tin_binary_crossentropy(x, m, TIN_REDUCE_SUM))                                                                     \
  X(tin_binary_crossentropy_logits(x, m, TIN_REDUCE_SUM, m))

#define OP_TEXT(call) #call,
static const char *const op_texts[] = {OPS(OP_TEXT)};

static tin_tensor *apply_op(int number, const operands *given) {
  tin_tensor *x = given->x, *m = given->m, *i = given->i, *mask = given->mask, *first, *second, *third;
#define OP_CASE(call)                                                                                                  \
  if (number-- == 0) return call;
  OPS(OP_CASE)
  return NULL;
}

static operands make_operands(void) {
  return (operands){tin_empty(TIN_DIMS(2, 4, 4, 4), TIN_FLOAT32, NULL), tin_empty(TIN_DIMS(4, 4), TIN_FLOAT32, NULL),
                    tin_empty(TIN_DIMS(4), TIN_INT32, NULL), tin_empty(TIN_DIMS(4, 4), TIN_BOOL, NULL)};
}

static void only_results_reach_the_scope(void **state) {
  (void)state;
  tin_scope scope = tin_scope_begin();
  operands given = make_operands();
  for (int op = 0; op < TN_COUNT(op_texts); op++) {
    tin_scope before = tin_scope_begin();
    if (!apply_op(op, &given)) fail_msg("%s: %s", op_texts[op], tin_error_message());
    /* At most three results, and one operand made in the call above. */
    if (tin_scope_begin() - before > 4) fail_msg("%s left its temporaries", op_texts[op]);
  }
  tin_scope_end(scope);
}

static void null_in_gives_null_out_and_keeps_the_message(void **state) {
  (void)state;
  tin_scope scope = tin_scope_begin();
  for (int op = 0; op < TN_COUNT(op_texts); op++) {
    tin_fail(TIN_ERR_IO, "the first failure");
    if (apply_op(op, &(operands){0}) || tin_error_kind() != TIN_ERR_IO)
      fail_msg("%s: %s", op_texts[op], tin_error_message());
  }
  tin_scope_end(scope);
}

/* Builds an op and its gradient, with one allocation failing. Gives false once that allocation is never reached. */
static bool survives_failure_at(int op, const operands *given, int64_t allocation) {
  tin_scope scope = tin_scope_begin();
  tin_error_clear();
  tn_alloc_fail_after(allocation);
  tin_tensor *result = apply_op(op, given), *gradient;
  bool consistent = tin_error_kind() == (result ? TIN_OK : TIN_ERR_MEMORY);
  if (tin_dtype_is_float(tin_dtype_of(result)) && tin_gradient(result, result, &given->x, 1, &gradient) != TIN_OK)
    consistent &= tin_error_kind() == TIN_ERR_MEMORY;
  bool reached = tn_alloc_fail_after(-1) < 0;
  if (!consistent)
    fail_msg("%s gave %s at allocation %d: %s", op_texts[op], result ? "a result" : "NULL", (int)allocation,
             tin_error_message());
  tin_scope_end(scope);
  return reached;
}

static void any_allocation_may_fail(void **state) {
  (void)state;
  tin_scope scope = tin_scope_begin();
  operands given = make_operands();
  for (int op = 0; op < TN_COUNT(op_texts); op++)
    for (int64_t allocation = 0; survives_failure_at(op, &given, allocation);) allocation += 1 + allocation / 300;
  tin_scope_end(scope);
}

static void draws_that_only_a_scope_holds_survive_later_draws(void **state) {
  (void)state;
  float values[2][2];
  for (int backwards = 0; backwards < 2; backwards++) {
    tin_scope scope = tin_scope_begin();
    tin_manual_seed(3);
    tin_tensor *drawn[2];
    for (int i = 0; i < 2; i++) drawn[i] = tin_randn(TIN_DIMS(1), TIN_FLOAT32, NULL);
    for (int i = 0; i < 2; i++)
      assert_int_equal(tin_read(drawn[i ^ backwards], &values[backwards][i ^ backwards], sizeof(float)), TIN_OK);
    tin_scope_end(scope);
  }
  assert_memory_equal(values[0], values[1], sizeof values[0]);
  assert_true(values[0][0] != values[0][1]);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(only_results_reach_the_scope),
      cmocka_unit_test(null_in_gives_null_out_and_keeps_the_message),
      cmocka_unit_test(any_allocation_may_fail),
      cmocka_unit_test(draws_that_only_a_scope_holds_survive_later_draws),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
