/* Errors, objects, scopes, options and containers. */
#include "ir_fixture.h"

#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct chain {
  tn_object object;
  struct chain *next;
} chain;

static int destroyed;

static void destroy_chain(tn_object *object) {
  destroyed++;
  tn_unref(((chain *)object)->next);
  tn_free(object);
}

static const tn_class chain_class = {"chain", destroy_chain};

static chain *scoped_chain(int length) {
  tn_entry entry = tn_enter();
  chain *head = NULL;
  for (int i = 0; i < length; i++) {
    chain *link = tn_object_new(&chain_class, sizeof *link);
    link->next = head;
    head = link;
  }
  head = tn_to_scope(head);
  tn_leave(entry);
  return head;
}

static void a_message_can_quote_the_last_one(void **state) {
  (void)state;
  tin_fail(TIN_ERR_IO, "no such file");
  assert_int_equal(tin_fail(TIN_ERR_FORMAT, "load: %s", tin_error_message()), TIN_ERR_FORMAT);
  bool earlier = tn_mute_errors(true);
  tin_fail(TIN_ERR_VALUE, "harmless");
  tn_mute_errors(earlier);
  assert_int_equal(tn_failure("op"), TIN_ERR_FORMAT);
  assert_string_equal(tin_error_message(), "load: no such file");
  tin_error_clear();
  assert_int_equal(tn_failure("op"), TIN_ERR_VALUE);
}

static void scopes_free_what_nobody_kept(void **state) {
  (void)state;
  destroyed = 0;
  tin_scope outer = tin_scope_begin();
  chain *retained = tin_retain(scoped_chain(1));
  tin_scope inner = tin_scope_begin();
  scoped_chain(1000000);
  chain *returned = tin_scope_return(inner, scoped_chain(1));
  assert_int_equal(destroyed, 1000000);

  tin_release(returned);
  assert_int_equal(tin_error_kind(), TIN_ERR_STATE);
  tin_scope_end(outer);
  assert_int_equal(destroyed, 1000001);
  tin_release(retained);
  assert_int_equal(destroyed, 1000002);
}

static void *leave_a_scope_open(void *unused) {
  scoped_chain(3);
  tin_fail(TIN_ERR_IO, "only this thread sees it");
  return unused;
}

static void a_thread_cleans_up_when_it_exits(void **state) {
  (void)state;
  destroyed = 0;
  tin_error_clear();
  pthread_t thread;
  assert_int_equal(pthread_create(&thread, NULL, leave_a_scope_open, NULL), 0);
  pthread_join(thread, NULL);
  assert_int_equal(destroyed, 3);
  assert_int_equal(tin_error_kind(), TIN_OK);
}

static void *hold_the_lock(void *barrier) {
  tn_entry entry = tn_enter();
  pthread_barrier_wait(barrier);
  usleep(20000);
  tn_leave(entry);
  return NULL;
}

static void a_child_gets_the_lock_that_another_thread_held(void **state) {
  (void)state;
  pthread_barrier_t held;
  pthread_barrier_init(&held, NULL, 2);
  pthread_t thread;
  assert_int_equal(pthread_create(&thread, NULL, hold_the_lock, &held), 0);
  pthread_barrier_wait(&held);
  pid_t child = fork();
  if (child == 0) {
    alarm(20);
    tn_leave(tn_enter());
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  pthread_join(thread, NULL);
  pthread_barrier_destroy(&held);
  assert_int_equal(status, 0);
}

static void options_are_found_by_name(void **state) {
  (void)state;
  int64_t value = 0;
  assert_int_equal(tin_option_set("BEAM", 3), TIN_OK);
  assert_int_equal(tin_option_get("BEAM", &value), TIN_OK);
  assert_true(value == 3 && tn_option(TN_OPTION_BEAM) == 3);
  assert_int_equal(tin_option_get("BEAN", &value), TIN_ERR_VALUE);
  assert_int_equal(tin_option_set(NULL, 0), TIN_ERR_VALUE);
}

static void *read_beam(void *value) {
  tin_option_get("BEAM", value);
  return NULL;
}

static void a_thread_has_options_of_its_own(void **state) {
  (void)state;
  assert_int_equal(tin_option_set("BEAM", 1), TIN_OK);
  assert_int_equal(tin_option_set_for_thread("BEAM", 2), TIN_OK);
  int64_t elsewhere = 0;
  pthread_t thread;
  assert_int_equal(pthread_create(&thread, NULL, read_beam, &elsewhere), 0);
  pthread_join(thread, NULL);
  assert_true(elsewhere == 1 && tn_option(TN_OPTION_BEAM) == 2);
  assert_int_equal(tin_option_unset_for_thread("BEAM"), TIN_OK);
  assert_int_equal(tn_option(TN_OPTION_BEAM), 1);
  assert_int_equal(tin_option_set_for_thread("INTERPRET", 2), TIN_ERR_VALUE);
  assert_int_equal(tin_option_set("DEFAULT_FLOAT", 0), TIN_ERR_VALUE);
}

static void allocations_fail_on_request_and_on_overflow(void **state) {
  (void)state;
  int64_t before = tn_alloc_balance();
  tn_alloc_fail_after(1);
  void *first = tn_alloc(0, 8), *second = tn_alloc_aligned(8), *third = tn_alloc_aligned(8);
  assert_true(first && !second && third && (uintptr_t)third % 64 == 0);
  assert_null(tn_alloc(SIZE_MAX / 2, 4));
  assert_int_equal(tin_error_kind(), TIN_ERR_MEMORY);
  tn_free(first);
  tn_free(third);
  assert_int_equal(tn_alloc_balance(), before);
}

static void a_map_agrees_with_an_array(void **state) {
  (void)state;
  static char keys[300];
  void *expected[TN_COUNT(keys)] = {0};
  tn_map map = {0};
  for (int step = 0; step < 20000; step++) {
    int64_t i = pick(0, TN_COUNT(keys) - 1), probe = pick(0, TN_COUNT(keys) - 1);
    expected[i] = pick(0, 1) ? &keys[probe] : NULL;
    if (expected[i])
      assert_true(tn_map_set(&map, &keys[i], expected[i]));
    else
      tn_map_remove(&map, &keys[i]);
    assert_ptr_equal(tn_map_get(&map, &keys[probe]), expected[probe]);
  }
  tn_map_free(&map);
}

static void lists_and_text_grow(void **state) {
  (void)state;
  tn_arena arena = {0};
  TN_LIST(int) numbers = {0};
  tn_text text = {0};
  for (int i = 0; i < 50000; i++) assert_true(TN_ARENA_PUSH(&arena, &numbers, i));
  for (int i = 0; i < numbers.count; i++) assert_int_equal(numbers.at[i], i);
  tn_arena_free(&arena);

  tn_text_add(&text, "%1000d", 7);
  tn_text_add_bytes(&text, "abc", 2);
  assert_string_equal(text.at + 998, " 7ab");
  tn_alloc_fail_after(0);
  tn_text_add(&text, "%9000d", 7);
  tn_text_add(&text, "x");
  assert_true(text.failed && text.length == 1002 && strlen(text.at) == 1002);
  tn_text_free(&text);
}

static void digests_see_order_and_boundaries(void **state) {
  (void)state;
  static const char *const pairs[][2] = {{"ab", "c"}, {"a", "bc"}, {"c", "ab"}, {"abc", ""}};
  tn_digest digests[TN_COUNT(pairs)] = {0};
  for (int i = 0; i < TN_COUNT(pairs); i++) {
    for (int j = 0; j < 2; j++) tn_digest_bytes(&digests[i], pairs[i][j], strlen(pairs[i][j]));
    for (int j = 0; j < i; j++) assert_false(tn_digest_equal(digests[i], digests[j]));
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_message_can_quote_the_last_one),
      cmocka_unit_test(scopes_free_what_nobody_kept),
      cmocka_unit_test(a_thread_cleans_up_when_it_exits),
      cmocka_unit_test(a_child_gets_the_lock_that_another_thread_held),
      cmocka_unit_test(options_are_found_by_name),
      cmocka_unit_test(a_thread_has_options_of_its_own),
      cmocka_unit_test(allocations_fail_on_request_and_on_overflow),
      cmocka_unit_test(a_map_agrees_with_an_array),
      cmocka_unit_test(lists_and_text_grow),
      cmocka_unit_test(digests_see_order_and_boundaries),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
