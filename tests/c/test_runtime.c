/* Devices, the allocator and plans, mostly through a back end of the test's own. */
#include "backend/builtin.h"
#include "ir/node.h"
#include "small_model.h"

#include <jansson.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

/* "TOY" is the interpreter behind memory that claims not to be the host's, with a limit, and no float64. */

static struct {
  size_t bytes, limit;
  int allocations, compile_batches, launch_batches;
  tin_status compile_status, launch_status;
} toy = {.limit = SIZE_MAX};

static tin_status toy_open(int ordinal, void **device, tin_target *target) {
  if (ordinal > 1) return tin_fail(TIN_ERR_DEVICE, "there are only two toys");
  tn_interpreter_backend.open(ordinal, device, target);
  target->host_memory = false;
  target->dtypes &= ~(1u << TIN_FLOAT64);
  return TIN_OK;
}

static tin_status toy_allocate(void *device, size_t bytes, void **base) {
  if (toy.bytes + bytes > toy.limit) return tin_fail(TIN_ERR_MEMORY, "the toy is full");
  toy.bytes += bytes;
  toy.allocations++;
  return tn_host_allocate(device, bytes, base);
}

static void toy_free(void *device, void *base, size_t bytes) {
  toy.bytes -= bytes;
  tn_host_free(device, base, bytes);
}

static tin_status toy_compile(void *device, const tin_job *jobs, int n_jobs, void **programs) {
  if (toy.compile_status != TIN_OK) return tin_fail(toy.compile_status, "the toy's compiler broke");
  toy.compile_batches++;
  return tn_interpreter_backend.compile(device, jobs, n_jobs, programs);
}

static tin_status toy_launch(void *device, const tin_launch *launch) {
  if (toy.launch_status != TIN_OK) return tin_fail(toy.launch_status, "the toy broke");
  return tn_interpreter_backend.launch(device, launch);
}

static tin_status toy_launch_batch(void *device, void **batch, const tin_launch *launches, int n_launches) {
  toy.launch_batches++;
  *batch = &toy;
  for (int i = 0; i < n_launches; i++) TN_TRY(toy_launch(device, &launches[i]));
  return TIN_OK;
}

static void toy_discard_batch(void *device, void *batch) { (void)device, (void)batch; }

static tin_backend toy_backend;

static int register_toy(void **state) {
  (void)state;
  toy_backend = tn_interpreter_backend;
  toy_backend.name = "TOY";
  toy_backend.open = toy_open;
  toy_backend.allocate = toy_allocate;
  toy_backend.free = toy_free;
  toy_backend.compile = toy_compile;
  toy_backend.launch = toy_launch;
  toy_backend.launch_batch = toy_launch_batch;
  toy_backend.discard_batch = toy_discard_batch;
  return tin_backend_register(&toy_backend);
}

static tin_scope test_scope;

static int set_up(void **state) {
  (void)state;
  test_scope = tin_scope_begin();
  tin_counters_reset();
  return tin_device_set_default("TOY");
}

static int tear_down(void **state) {
  (void)state;
  tin_scope_end(test_scope);
  tin_device_trim();
  toy.limit = SIZE_MAX;
  toy.compile_status = toy.launch_status = TIN_OK;
  return 0;
}

static tin_counters counters_of(const char *device) {
  tin_counters counters;
  assert_int_equal(tin_device_counters(device, &counters), TIN_OK);
  return counters;
}

static tin_tensor *ones(int64_t length, const char *device) {
  tin_tensor *x = tin_full(TIN_DIMS(length), tin_float(1), TIN_FLOAT32, device);
  return tin_realize(&x, 1) == TIN_OK ? x : NULL;
}

static double sum_of(tin_tensor *x) {
  double sum = NAN;
  tin_item_float(tin_sum(x, TIN_ALL_AXES, TIN_DROP_DIMS), &sum);
  return sum;
}

static void names_have_one_spelling(void **state) {
  (void)state;
  assert_string_equal(tin_device_name("cpu:0"), "CPU");
  assert_string_equal(tin_device_name("Cpu:01"), "CPU:1");
  assert_string_equal(tin_device_name("python"), "INTERP");
  assert_string_equal(tin_device_name(NULL), "TOY");
  static const char *const bad[] = {"",     ":1",     "CPU:", "CPU:-1", "CPU:1:2", "CPU:99999999999",
                                    "../x", "ABSENT", "TOY:2"};
  for (int i = 0; i < TN_COUNT(bad); i++) {
    assert_int_equal(tin_device_set_default(bad[i]), TIN_ERR_DEVICE);
    assert_string_equal(tin_device_name(NULL), "TOY");
  }
  assert_string_equal(tin_error_message(), "there are only two toys");
}

static void the_environment_chooses_the_default(void **state) {
  (void)state;
  setenv("DEV", "interp:3", 1);
  assert_int_equal(tin_device_set_default(NULL), TIN_OK);
  assert_string_equal(tin_device_name(NULL), "INTERP:3");
  unsetenv("DEV");
  setenv("PYTHON", "1", 1);
  assert_int_equal(tin_device_set_default(NULL), TIN_OK);
  assert_string_equal(tin_device_name(NULL), "INTERP");
  unsetenv("PYTHON");
}

static void bad_back_ends_are_refused(void **state) {
  (void)state;
  tin_backend other = toy_backend;
  assert_int_equal(tin_backend_register(&other), TIN_ERR_VALUE);
  other.name = "TOY:3";
  assert_int_equal(tin_backend_register(&other), TIN_ERR_VALUE);
  other.name = "OTHER";
  other.launch = NULL;
  assert_int_equal(tin_backend_register(&other), TIN_ERR_VALUE);
  other.abi++;
  assert_int_equal(tin_backend_register(&other), TIN_ERR_UNSUPPORTED);
}

/* A back end that is already built steps through arrays of these, so their sizes change only with TIN_BACKEND_ABI. */
static void arrays_keep_their_strides(void **state) {
  (void)state;
  assert_int_equal(TIN_BACKEND_ABI, 1);
  assert_int_equal(sizeof(tin_launch), 3 * sizeof(void *));
  assert_int_equal(sizeof(tin_job), 2 * sizeof(void *));
  assert_int_equal(sizeof(tin_memory), 2 * sizeof(void *));
  assert_int_equal(sizeof(tin_kernel_buffer), 3 * sizeof(int64_t));
}

static void freed_memory_is_reused(void **state) {
  (void)state;
  int allocations = toy.allocations;
  for (int i = 0; i < 20; i++) {
    tin_scope scope = tin_scope_begin();
    assert_non_null(ones(1000 + i, NULL));
    assert_int_equal(counters_of("TOY").memory_used, 4 * (1000 + i));
    tin_scope_end(scope);
  }
  assert_int_equal(toy.allocations, allocations + 1);
  assert_int_equal(counters_of("TOY").memory_used, 0);
  assert_int_equal(counters_of("TOY").memory_peak, 4 * 1019);
  assert_int_equal(counters_of("TOY").memory_kept, toy.bytes);
  tin_device_trim();
  assert_int_equal(toy.bytes, 0);
}

static void kept_memory_is_bounded(void **state) {
  (void)state;
  for (int64_t megabytes = 1; megabytes <= 64; megabytes++) {
    tin_scope scope = tin_scope_begin();
    tin_tensor *x = tin_empty(TIN_DIMS(megabytes << 20), TIN_UINT8, NULL);
    assert_int_equal(tin_realize(&x, 1), TIN_OK);
    tin_scope_end(scope);
  }
  assert_in_range(toy.bytes, 64 << 20, 128 << 20);
}

static void running_out_gives_back_and_then_fails_cleanly(void **state) {
  (void)state;
  toy.limit = 1 << 20;
  tin_scope scope = tin_scope_begin();
  assert_non_null(ones(150000, NULL));
  tin_scope_end(scope);
  tin_tensor *x = ones(200000, NULL), *twice = tin_add(x, x);
  assert_non_null(x);

  assert_int_equal(tin_realize(&twice, 1), TIN_ERR_MEMORY);
  assert_non_null(strstr(tin_error_message(), "TOY is out of memory"));
  toy.limit = SIZE_MAX;
  assert_int_equal(tin_realize(&twice, 1), TIN_OK);
  assert_true(sum_of(twice) == 400000);
}

static void a_failed_compile_changes_nothing(void **state) {
  (void)state;
  tin_tensor *x = ones(7, NULL);
  tin_assign(x, tin_add(x, x));
  toy.compile_status = TIN_ERR_COMPILE;
  assert_int_equal(tin_realize(&x, 1), TIN_ERR_COMPILE);
  toy.compile_status = TIN_OK;
  assert_true(sum_of(x) == 14);
}

static void a_failed_launch_gives_no_stale_value(void **state) {
  (void)state;
  tin_tensor *x = ones(7, NULL);
  tin_assign(x, tin_add(x, x));
  toy.launch_status = TIN_ERR_DEVICE;
  assert_int_equal(tin_realize(&x, 1), TIN_ERR_DEVICE);
  toy.launch_status = TIN_OK;
  assert_true(isnan(sum_of(x)));
  assert_true(sum_of(ones(7, NULL)) == 7);
}

static void an_unsupported_dtype_is_named(void **state) {
  (void)state;
  assert_false(tin_device_supports("TOY", TIN_FLOAT64));
  assert_true(isnan(sum_of(tin_cast(ones(3, NULL), TIN_FLOAT64))));
  assert_int_equal(tin_error_kind(), TIN_ERR_UNSUPPORTED);
  assert_non_null(strstr(tin_error_message(), "float64"));
}

static void copies_cross_between_any_devices(void **state) {
  (void)state;
  enum { LENGTH = 1100000 }; /* more than is staged at once */
  static const char *const route[] = {"INTERP", "TOY", "TOY:1", "INTERP:1"};
  tin_tensor *x = tin_iota(LENGTH, TIN_INT32);
  for (int i = 0; i < TN_COUNT(route); i++) x = tin_add(tin_clone(x, route[i]), tin_int(1));
  assert_true(sum_of(tin_eq(x, tin_add(tin_iota(LENGTH, TIN_INT32), tin_int(4)))) == LENGTH);
  assert_true(counters_of("TOY:1").kernels > 0);
}

static void a_step_compiles_once_and_replays_as_a_batch(void **state) {
  (void)state;
  double replayed, plain;
  int compile_batches = toy.compile_batches;
  assert_int_equal(small_model_train(3, false, &plain), TIN_OK);
  assert_in_range(toy.compile_batches - compile_batches, 1, counters_of("TOY").schedules);
  tin_counters_reset();
  assert_int_equal(small_model_train(8, false, &plain), TIN_OK);
  assert_int_equal(counters_of("TOY").compiles, 0);

  int launch_batches = toy.launch_batches;
  assert_int_equal(small_model_train(8, true, &replayed), TIN_OK);
  assert_true(fabs(replayed - plain) < 1e-5);
  assert_true(toy.launch_batches >= launch_batches + 5);
}

static void plans_share_their_kernels(void **state) {
  (void)state;
  tin_tensor *x = ones(11, NULL), *once = tin_sqrt(x);
  assert_int_equal(tin_realize(&once, 1), TIN_OK);
  tin_counters_reset();
  tin_tensor *twice = tin_sqrt(tin_to(tin_to(x, "TOY:1"), "TOY"));
  assert_int_equal(tin_realize(&twice, 1), TIN_OK);
  assert_int_equal(counters_of("TOY").schedules, 1);
  assert_int_equal(counters_of("TOY").compiles, 0);
}

/* Counting this one. */
static uint64_t count_nodes_ever_made(void) {
  tn_entry entry = tn_enter();
  uint64_t count = tn_const_int(TIN_INT64, 0x5e71a1)->serial;
  tn_leave(entry);
  return count;
}

static void a_new_size_finds_its_plan_without_making_a_node(void **state) {
  (void)state;
  for (int length = 20; length < 26; length++) {
    tin_tensor *x = tin_mul(ones(length, NULL), tin_int(length));
    x = tin_max_pool(tin_unsqueeze(x, 0), TIN_INTS(3), TIN_INTS(1), TIN_INTS(1), TIN_INTS(0), false);
    uint64_t before = count_nodes_ever_made();
    assert_int_equal(tin_realize(&x, 1), TIN_OK);
    if (length >= 23) assert_int_equal(count_nodes_ever_made(), before + 1);
    assert_true(sum_of(x) == length * (length - 2));
  }
}

static void the_cpu_compiles_once_the_work_pays(void **state) {
  (void)state;
  tin_tensor *x = ones(10000, "CPU");
  int runs = 0;
  for (; counters_of("CPU").compiles == 0 && runs < 1000; runs++) assert_true(sum_of(tin_sqrt(x)) == 10000);
  assert_in_range(runs, 5, 999);
}

static bool always(void) { return true; }

static void an_interrupt_loses_nothing(void **state) {
  (void)state;
  tin_tensor *x = ones(5, NULL), *y = tin_add(tin_to(x, "TOY:1"), tin_int(1));
  tin_set_interrupt_check(always);
  assert_int_equal(tin_realize(&y, 1), TIN_ERR_CALLBACK);
  tin_assign(x, tin_add(tin_to(y, "TOY"), x));
  assert_int_equal(tin_realize(&x, 1), TIN_OK);
  tin_set_interrupt_check(NULL);
  assert_true(sum_of(x) == 15);
}

static void a_profile_is_json_with_every_kernel(void **state) {
  (void)state;
  char path[] = "/tmp/tinsmith \"trace\" XXXXXX";
  close(mkstemp(path));
  tin_option_set("PROFILE", 1);
  double loss;
  assert_int_equal(small_model_train(2, false, &loss), TIN_OK);
  tin_option_set("PROFILE", 0);
  assert_true(counters_of("TOY").seconds > 0);
  assert_int_equal(tin_profile_save("/no/such/folder/trace.json"), TIN_ERR_IO);
  assert_int_equal(tin_profile_save(path), TIN_OK);

  json_t *trace = json_load_file(path, 0, NULL), *events = json_object_get(trace, "traceEvents");
  int64_t n_kernels = 0;
  for (size_t i = 0; i < json_array_size(events); i++) {
    json_t *event = json_array_get(events, i);
    n_kernels += json_object_get(event, "dur") && json_integer_value(json_object_get(event, "pid")) > 0;
  }
  assert_int_equal(n_kernels, counters_of("TOY").kernels);
  json_decref(trace);
  unlink(path);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(names_have_one_spelling),
      TEST(the_environment_chooses_the_default),
      TEST(bad_back_ends_are_refused),
      TEST(arrays_keep_their_strides),
      TEST(freed_memory_is_reused),
      TEST(kept_memory_is_bounded),
      TEST(running_out_gives_back_and_then_fails_cleanly),
      TEST(a_failed_compile_changes_nothing),
      TEST(a_failed_launch_gives_no_stale_value),
      TEST(an_unsupported_dtype_is_named),
      TEST(copies_cross_between_any_devices),
      TEST(a_step_compiles_once_and_replays_as_a_batch),
      TEST(plans_share_their_kernels),
      TEST(a_new_size_finds_its_plan_without_making_a_node),
      TEST(the_cpu_compiles_once_the_work_pays),
      TEST(an_interrupt_loses_nothing),
      TEST(a_profile_is_json_with_every_kernel),
  };
  return cmocka_run_group_tests(tests, register_toy, NULL);
}
