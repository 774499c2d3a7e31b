/* A program that gives the library its memory and takes its messages. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tensor_checks.h"

enum { HEADER = 64, N = 300, MESSAGES = 200 };

/* Blocks start past a header, so one that went to the C library's free, or came from its malloc, would not go unseen.
 */
static struct heap { _Atomic size_t bytes, limit; } heap = {.limit = SIZE_MAX};

static size_t *header_of(void *block) { return (size_t *)((char *)block - HEADER); }

static void *allocate(void *context, size_t bytes, size_t alignment) {
  struct heap *from = context;
  void *start;
  if (bytes == 0 || HEADER % alignment) abort();
  if (bytes > from->limit || posix_memalign(&start, HEADER, HEADER + bytes) != 0) return NULL;
  memset(start, 0xA5, HEADER + bytes);
  *(size_t *)start = bytes;
  from->bytes += bytes;
  return (char *)start + HEADER;
}

static void deallocate(void *context, void *block) {
  ((struct heap *)context)->bytes -= *header_of(block);
  free(header_of(block));
}

static void *reallocate(void *context, void *block, size_t bytes) {
  void *moved = allocate(context, bytes, 1);
  if (!moved) return NULL;
  memcpy(moved, block, bytes < *header_of(block) ? bytes : *header_of(block));
  deallocate(context, block);
  return moved;
}

static const tin_allocator allocator = {allocate, reallocate, deallocate, &heap};

static tin_tensor *ones(tin_dim rows) { return tin_contiguous(tin_ones(TIN_DIMS(rows, N), TIN_FLOAT32, "CPU")); }

static double value_of(tin_tensor *x) {
  double value = 0;
  assert_int_equal(tin_item_float(total_of(x), &value), TIN_OK);
  return value;
}

static void tensors_live_in_the_programs_memory(void **state) {
  (void)state;
  tin_tensor *x = ones(N);
  assert_true(value_of(tin_relu(tin_matmul(x, x))) == (double)N * N * N);
  assert_true(heap.bytes >= sizeof(float) * N * N);
}

static void a_refusal_is_an_error_that_passes(void **state) {
  (void)state;
  tin_tensor *x = ones(10000);
  heap.limit = 1 << 20;
  assert_int_equal(tin_realize(TIN_TENSORS(x)), TIN_ERR_MEMORY);
  heap.limit = SIZE_MAX;
  assert_true(value_of(x) == 10000.0 * N);
}

static void the_allocator_cannot_change(void **state) {
  (void)state;
  assert_int_equal(tin_set_allocator(&allocator), TIN_ERR_STATE);
  assert_int_equal(tin_set_allocator(&(tin_allocator){allocate}), TIN_ERR_VALUE);
  assert_int_equal(tin_set_allocator(NULL), TIN_ERR_VALUE);
}

typedef struct journal {
  int counts[TIN_LOG_WARNING + 1];
  size_t last_length;
} journal;

static void note(void *context, tin_log_level level, const char *message) {
  journal *j = context;
  j->counts[level]++;
  j->last_length = strlen(message);
}

static void reports_and_warnings_reach_the_callback_and_not_stderr(void **state) {
  (void)state;
  journal j = {0};
  FILE *printed = tmpfile();
  assert_non_null(printed);
  int saved = dup(STDERR_FILENO);
  dup2(fileno(printed), STDERR_FILENO);
  tin_set_log_callback(note, &j);
  tin_option_set("DEBUG", 4);
  tin_tensor *x = tin_from_data((float[]){1, 2}, TIN_DIMS(2), TIN_FLOAT32, "CHERRY");
  tin_status status = tin_realize(TIN_TENSORS(tin_sin(x), tin_relu(x))); /* the machine has no sine */
  tin_option_set("DEBUG", 0);
  tin_set_log_callback(NULL, NULL);
  tin_log_message(TIN_LOG_WARNING, "back %s", "again");
  dup2(saved, STDERR_FILENO);
  close(saved);

  char text[64] = "";
  assert_true(pread(fileno(printed), text, sizeof text - 1, 0) > 0);
  fclose(printed);
  assert_int_equal(status, TIN_OK);
  assert_string_equal(text, "tinsmith: back again\n");
  assert_true(j.counts[TIN_LOG_INFO] > 2);
  assert_int_equal(j.counts[TIN_LOG_WARNING], 1);
}

static void *log_long_messages(void *unused) {
  for (int i = 0; i < MESSAGES; i++) tin_log_message(TIN_LOG_INFO, "%5000d", i);
  return unused;
}

static void messages_come_whole_and_one_at_a_time(void **state) {
  (void)state;
  journal j = {0};
  pthread_t other;
  tin_set_log_callback(note, &j);
  assert_int_equal(pthread_create(&other, NULL, log_long_messages, NULL), 0);
  log_long_messages(NULL);
  pthread_join(other, NULL);
  tin_set_log_callback(NULL, NULL);
  assert_int_equal(j.counts[TIN_LOG_INFO], 2 * MESSAGES);
  assert_int_equal(j.last_length, 5000);
}

int main(void) {
  if (tin_set_allocator(&allocator) != TIN_OK) return 1;
  tin_scope scope = tin_scope_begin();
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(tensors_live_in_the_programs_memory),
      cmocka_unit_test(a_refusal_is_an_error_that_passes),
      cmocka_unit_test(the_allocator_cannot_change),
      cmocka_unit_test(reports_and_warnings_reach_the_callback_and_not_stderr),
      cmocka_unit_test(messages_come_whole_and_one_at_a_time),
  };
  int failures = cmocka_run_group_tests(tests, NULL, NULL);
  tin_scope_end(scope);
  return failures;
}
