/* Fails each allocation in turn, alone and with all that follow. The work must then give an error or the right answer,
 * leak nothing, and work again. */
#include "backend/builtin.h"
#include "codegen/gpu/gpu.h"
#include "realize/families.h"
#include "small_model.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum { MOST_FAULTS = 20 };

typedef tin_status (*work)(double *result);

/* Plans go too, so that every attempt schedules afresh. */
static int64_t live_blocks(void) {
  tn_entry entry = tn_enter();
  tn_plans_forget();
  tn_families_forget();
  tn_leave(entry);
  tin_device_trim();
  return tn_alloc_balance();
}

static bool is_clean(tin_status status, double result, double expected) {
  return status == TIN_OK ? result == expected : status == TIN_ERR_MEMORY && tin_error_kind() == TIN_ERR_MEMORY;
}

/* Fails that allocation and all after it. */
static bool survives_lasting_shortage(work attempt, int countdown, double expected) {
  double result = 0;
  live_blocks();
  tin_error_clear();
  tn_alloc_keep_failing(true);
  tn_alloc_fail_after(countdown);
  tin_status status = attempt(&result);
  tn_alloc_fail_after(-1);
  tn_alloc_keep_failing(false);
  return is_clean(status, result, expected);
}

static void fail_each_allocation(work attempt) {
  double expected, result;
  assert_int_equal(attempt(&expected), TIN_OK);
  int n_errors = 0, n_faults = 0;
  bool reached = true;
  for (int countdown = 0; reached && n_faults < MOST_FAULTS; countdown++) {
    int64_t blocks = live_blocks();
    tin_error_clear();
    tn_alloc_fail_after(countdown);
    tin_status status = attempt(&result);
    reached = tn_alloc_fail_after(-1) < 0;
    n_errors += status != TIN_OK;
    bool clean = is_clean(status, result, expected);
    clean &= survives_lasting_shortage(attempt, countdown, expected);
    if (countdown % 16 == 0) clean &= attempt(&result) == TIN_OK && result == expected;
    int leaked = (int)(live_blocks() - blocks);
    if (clean && leaked == 0) continue;
    print_error("allocation %d: status %d, result %g, %d blocks leaked, message: %s\n", countdown, status, result,
                leaked, tin_error_message());
    n_faults++;
  }
  assert_int_equal(n_faults, 0);
  assert_true(n_errors > 0);
}

static tin_status train_with_replay(double *loss) { return small_model_train(3, true, loss); }

static void through_training(void **state) {
  (void)state;
  assert_int_equal(tin_device_set_default("INTERP"), TIN_OK);
  fail_each_allocation(train_with_replay);
}

static tin_status use_the_other_kinds(double *result) {
  tin_scope scope = tin_scope_begin();
  tin_dim length = tin_bind(tin_variable("length", 1, 4), 3);
  tin_tensor *x = tin_from_data((const float[]){3, 1, 2, 8, 6, 7, 5, 4}, TIN_DIMS(2, 4), TIN_FLOAT32, NULL);
  tin_tensor *order = tin_argsort(x, 1, false);
  tin_tensor *sums = tin_scatter_with(x, 1, order, tin_scan(tin_gather(x, 1, order), 1, TIN_OP_ADD), TIN_OP_ADD);
  tin_tensor *part = tin_narrow(sums, 1, 0, length);
  part = tin_to(tin_assign(part, tin_flip(part, TIN_INTS(0))), "INTERP:1");
  tin_status status = tin_item_float(tin_sum(part, TIN_ALL_AXES, TIN_DROP_DIMS), result);
  tin_scope_end(scope);
  return status;
}

static void through_sorts_writes_and_copies(void **state) {
  (void)state;
  assert_int_equal(tin_device_set_default("INTERP"), TIN_OK);
  fail_each_allocation(use_the_other_kinds);
}

static tin_status keep_work_on_a_weight(double *result) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *w = tin_clone(tin_reshape(tin_iota(1 << 15, TIN_FLOAT32), TIN_DIMS(64, 512)), "INTERP");
  tin_status status = tin_realize(&w, 1);
  for (int i = 0; status == TIN_OK && i < 3; i++) {
    tin_tensor *x = tin_from_data(&(float){2}, TIN_DIMS(1), TIN_FLOAT32, NULL);
    tin_tensor *peaks = tin_max(tin_sqrt(w), TIN_INTS(0), TIN_DROP_DIMS);
    status = tin_item_float(tin_sum(tin_mul(x, tin_flip(peaks, TIN_INTS(0))), TIN_ALL_AXES, TIN_DROP_DIMS), result);
  }
  tin_scope_end(scope);
  return status;
}

static void through_a_setup(void **state) {
  (void)state;
  assert_int_equal(tin_device_set_default("INTERP"), TIN_OK);
  fail_each_allocation(keep_work_on_a_weight);
}

static tin_status use_two_devices(double *result) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *x = tin_from_data((const float[]){3, 1, 2, 8, 6, 7, 5, 4}, TIN_DIMS(2, 4), TIN_FLOAT32, NULL);
  tin_tensor *rows = tin_shard(x, "INTERP,INTERP:1", 0), *columns = tin_shard(x, "INTERP,INTERP:1", 1);
  tin_tensor *written = tin_assign(tin_narrow(rows, 0, 1, 1), tin_max(columns, TIN_INTS(0), TIN_KEEP_DIMS));
  tin_tensor *total =
      tin_add(tin_matmul(rows, tin_permute(columns, TIN_INTS(1, 0))), tin_sum(written, TIN_ALL_AXES, TIN_DROP_DIMS));
  tin_status status = tin_item_float(tin_sum(total, TIN_ALL_AXES, TIN_DROP_DIMS), result);
  tin_scope_end(scope);
  return status;
}

static void through_sharding(void **state) {
  (void)state;
  assert_int_equal(tin_device_set_default("INTERP"), TIN_OK);
  fail_each_allocation(use_two_devices);
}

static tin_status negate_on_host(void *context, const tin_host_array *arrays, int n_arrays, const int64_t *integers,
                                 int n_integers) {
  (void)context, (void)n_arrays, (void)integers, (void)n_integers;
  for (int64_t i = 0; i < arrays[0].shape[0]; i++) ((float *)arrays[0].data)[i] *= -1;
  return TIN_OK;
}

static tin_custom *negate;

/* Squares the first `count` elements with loops, and then negates them all with a host function. */
static tin_tensor *run_custom_kernels(tin_tensor *x, tin_dim count) {
  tin_dim counter = tin_variable("i", 0, 3);
  tin_tensor *element = tin_element(tin_as_param(x, 0), TIN_TENSORS(tin_from_dim(counter)));
  tin_custom *square =
      tin_custom_from_loops("square", tin_for(counter, count, tin_set_element(element, tin_square(element))));
  bool ok =
      tin_custom_run(square, &x, 1, TIN_NO_INTS) == TIN_OK && tin_custom_run(negate, &x, 1, TIN_NO_INTS) == TIN_OK;
  return ok ? x : NULL;
}

static tin_tuple *softly(void *context, tin_tensor *const *arguments, int n_arguments) {
  (void)context, (void)n_arguments;
  return tin_tuple_of(TIN_TENSORS(tin_softmax(arguments[0], TIN_ALL_AXES, TIN_AUTO)));
}

static tin_status use_calls_and_custom_kernels(double *result) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *x = tin_from_data((const float[]){3, 1, 2, 8}, TIN_DIMS(4), TIN_FLOAT32, NULL);
  x = run_custom_kernels(x, tin_bind(tin_variable("count", 0, 4), 3));
  x = tin_tuple_get(tin_call(softly, NULL, &x, 1, &(tin_call_options){.precompile = true}), 0);
  tin_status status = tin_item_float(tin_max(x, TIN_ALL_AXES, TIN_DROP_DIMS), result);
  tin_scope_end(scope);
  return status;
}

static void through_calls_and_custom_kernels(void **state) {
  (void)state;
  assert_int_equal(tin_device_set_default("INTERP"), TIN_OK);
  negate = tin_custom_new("negate", 1);
  assert_int_equal(tin_custom_set_host(negate, negate_on_host, NULL, NULL), TIN_OK);
  fail_each_allocation(use_calls_and_custom_kernels);
}

static tin_status compile_a_product(double *result) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *x = tin_from_data((const float[]){3, 1, 2, 8, 6, 7}, TIN_DIMS(2, 3), TIN_FLOAT32, NULL);
  tin_tensor *gram = tin_matmul(x, tin_permute(x, TIN_INTS(1, 0)));
  tin_status status = tin_item_float(tin_max(gram, TIN_ALL_AXES, TIN_DROP_DIMS), result);
  tin_scope_end(scope);
  return status;
}

static void through_the_compiler(void **state) {
  (void)state;
  assert_int_equal(tin_device_set_default("CPU"), TIN_OK);
  tin_option_set("INTERPRET", 0);
  fail_each_allocation(compile_a_product);
}

static tin_status differentiate_spelled_attention(double *result) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *x = tin_from_data((const float[192 * 2]){3, 1, 2}, TIN_DIMS(192, 2), TIN_FLOAT32, NULL);
  tin_tensor *mask = tin_from_data((const float[192]){0, -1e9f}, TIN_DIMS(192, 1), TIN_FLOAT32, NULL);
  tin_tensor *scores = tin_add(tin_mul(tin_matmul(x, tin_transpose(x, 0, 1)), tin_float(0.5)), mask);
  tin_tensor *out = tin_matmul(tin_softmax(scores, TIN_INTS(1), TIN_AUTO), x), *gradient = NULL;
  tin_status status = tin_gradient(tin_sum(out, TIN_ALL_AXES, TIN_DROP_DIMS), NULL, TIN_TENSORS(x), &gradient);
  if (status == TIN_OK) status = tin_item_float(tin_max(tin_add(gradient, out), TIN_ALL_AXES, TIN_DROP_DIMS), result);
  tin_scope_end(scope);
  return status;
}

static void through_fused_attention(void **state) {
  (void)state;
  assert_int_equal(tin_device_set_default("CPU"), TIN_OK);
  tin_option_set("INTERPRET", 0);
  fail_each_allocation(differentiate_spelled_attention);
}

/* The interpreter, but it also writes each kernel as CUDA. */
static tin_status write_cuda_then_compile(void *device, const tin_job *jobs, int n_jobs, void **programs) {
  const tn_gpu hopper = {TN_DIALECT_CUDA, 90, 132, 1024, 227 * 1024, true, true, true};
  for (int i = 0; i < n_jobs; i++) {
    tn_gpu_code code = {0};
    tin_status status = tn_gpu_generate(&hopper, &jobs[i], &code);
    tn_gpu_code_free(&code);
    TN_TRY(status);
  }
  return tn_interpreter_backend.compile(device, jobs, n_jobs, programs);
}

static tin_status multiply_and_normalize(double *result) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *x = tin_from_data((const float[40 * 41]){3, 1, 2}, TIN_DIMS(40, 41), TIN_FLOAT32, NULL);
  tin_tensor *weights = tin_softmax(tin_matmul(x, tin_permute(x, TIN_INTS(1, 0))), TIN_INTS(1), TIN_AUTO);
  tin_status status = tin_item_float(tin_max(weights, TIN_ALL_AXES, TIN_DROP_DIMS), result);
  tin_scope_end(scope);
  return status;
}

static void through_the_gpu_schedules(void **state) {
  (void)state;
  static tin_backend backend;
  backend = tn_interpreter_backend;
  backend.name = "WRITER";
  backend.compile = write_cuda_then_compile;
  assert_int_equal(tin_backend_register(&backend), TIN_OK);
  assert_int_equal(tin_device_set_default(backend.name), TIN_OK);
  fail_each_allocation(use_the_other_kinds);
  fail_each_allocation(multiply_and_normalize);
}

static tin_status run_an_executable(double *result) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *x = tin_param(0, TIN_DIMS(2), TIN_FLOAT32, "INTERP");
  tin_tensor *y = tin_softmax(tin_add(x, tin_from_data((const float[]){1, 2}, TIN_DIMS(2), TIN_FLOAT32, "INTERP")),
                              TIN_INTS(0), TIN_AUTO);
  tin_executable *executable = tin_executable_new("INTERP", &x, 1, TIN_TENSORS(y, tin_mul(y, x)), 1, NULL, 0);
  _Alignas(64) float memory[4][256] = {{3, 5}};
  int64_t addresses[5] = {0};
  for (int i = 0; i < 4; i++) addresses[i] = (int64_t)(intptr_t)memory[i];
  tin_status status = tin_executable_run(executable, false, addresses, 5, 0);
  if (status == TIN_OK) status = tin_executable_run(executable, true, addresses, 5, 0);
  *result = memory[2][1];
  tin_scope_end(scope);
  return status;
}

static void through_an_executable(void **state) {
  (void)state;
  fail_each_allocation(run_an_executable);
}

static tin_tuple *square(void *unused, tin_tensor *const *x, int count) {
  (void)unused, (void)count;
  return tin_tuple_of(TIN_TENSORS(tin_mul(x[0], x[0])));
}

static tin_tuple *halve(void *unused, tin_tensor *const *x, int count) {
  (void)unused, (void)count;
  return tin_tuple_of(TIN_TENSORS(tin_mul(x[0], tin_float(0.5))));
}

static tin_tuple *is_large(void *unused, tin_tensor *const *x, int count) {
  (void)unused, (void)count;
  return tin_tuple_of(TIN_TENSORS(tin_gt(x[0], tin_float(1))));
}

/* The context holds a weight and a count of the trips. */
static tin_tuple *recur(void *context, tin_tensor *const *x, int count) {
  (void)count;
  tin_tensor *const *outside = context;
  if (!tin_assign(outside[1], tin_add(outside[1], tin_float(1)))) return NULL;
  return tin_tuple_of(TIN_TENSORS(tin_add(tin_matmul(x[0], outside[0]), x[1])));
}

static tin_status loop_and_branch(double *result) {
  tin_scope scope = tin_scope_begin();
  tin_tensor *w = tin_from_data((const float[]){1, 2, 3, 4}, TIN_DIMS(2, 2), TIN_FLOAT32, "INTERP");
  tin_tensor *outside[] = {w, tin_from_data((const float[]){0}, NULL, 0, TIN_FLOAT32, "INTERP")};
  tin_tensor *last = tin_tuple_get(tin_scan_loop(recur, outside, &w, 1, &w, 1, TIN_NONE, false), 0), *gradient = NULL;
  tin_status status = tin_gradient(tin_sum(last, TIN_ALL_AXES, TIN_DROP_DIMS), NULL, &w, 1, &gradient);
  tin_tensor *x = tin_sum(gradient, TIN_ALL_AXES, TIN_DROP_DIMS);
  x = tin_tuple_get(tin_while_loop(is_large, halve, NULL, &x, 1, TIN_NONE), 0);
  x = tin_tuple_get(tin_cond(outside[1], square, halve, NULL, &x, 1), 0);
  if (status == TIN_OK) status = tin_item_float(x, result);
  tin_scope_end(scope);
  return status;
}

static tin_tuple *select_large(void *unused, tin_tensor *const *x, int count) {
  (void)unused, (void)count;
  return tin_tuple_of(TIN_TENSORS(tin_masked_select(x[0], tin_gt(x[0], tin_float(1)), TIN_NONE, NULL)));
}

static tin_status replay_a_selection(double *result) {
  tin_scope scope = tin_scope_begin();
  tin_jit *jit = tin_jit_new(select_large, NULL);
  tin_status status = TIN_OK;
  for (int i = 0; i < 3 && status == TIN_OK; i++) {
    tin_tensor *x = tin_from_data((const float[]){3, (float)i}, TIN_DIMS(2), TIN_FLOAT32, "INTERP");
    tin_tensor *selected = tin_tuple_get(tin_jit_call(jit, &x, 1), 0);
    status = tin_item_float(tin_sum(selected, TIN_ALL_AXES, TIN_DROP_DIMS), result);
  }
  tin_scope_end(scope);
  return status;
}

static void through_loops_and_branches(void **state) {
  (void)state;
  fail_each_allocation(replay_a_selection);
  fail_each_allocation(loop_and_branch);
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(through_sorts_writes_and_copies),
                                     cmocka_unit_test(through_a_setup),
                                     cmocka_unit_test(through_sharding),
                                     cmocka_unit_test(through_calls_and_custom_kernels),
                                     cmocka_unit_test(through_loops_and_branches),
                                     cmocka_unit_test(through_training),
                                     cmocka_unit_test(through_an_executable),
                                     cmocka_unit_test(through_the_compiler),
                                     cmocka_unit_test(through_fused_attention),
                                     cmocka_unit_test(through_the_gpu_schedules)};
  if (getenv("ONLY")) cmocka_set_test_filter(getenv("ONLY"));
  return cmocka_run_group_tests(tests, NULL, NULL);
}
