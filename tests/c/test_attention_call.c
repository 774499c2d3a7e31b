/* A back end that takes the calls "attention" and "attention_backward", written from docs/backends.md alone. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tensor_checks.h"
#include "tinsmith/backend.h"

enum { CAUSAL, SCALE, MASKED };
enum { Q, K, V, MASK, OUT, LSE, D_OUT, D_Q, D_K, D_V };

typedef struct program {
  const tin_call_site *call;
  void *interpreted;
} program;

static int n_calls;

static bool claims(void *device, const tin_call_site *call) {
  (void)device;
  return strcmp(call->name, "attention") == 0 || strcmp(call->name, "attention_backward") == 0;
}

static tin_status compile(void *device, const tin_job *jobs, int n_jobs, void **programs) {
  for (int i = 0; i < n_jobs; i++) {
    program *made = programs[i] = calloc(1, sizeof *made);
    assert_non_null(made);
    made->call = jobs[i].call;
    if (!made->call) assert_ok(tin_backend_interpreter()->compile(device, &jobs[i], 1, &made->interpreted));
  }
  return TIN_OK;
}

static void discard(void *device, void *compiled) {
  program *made = compiled;
  if (made->interpreted) tin_backend_interpreter()->discard(device, made->interpreted);
  free(made);
}

/* One head of a launch. */
typedef struct head {
  const tin_call_site *call;
  const tin_memory *buffers;
  int64_t batch, number;
} head;

static void *element(const head *h, int role, int64_t row, int64_t column) {
  int slot = role - (role > MASK && !h->call->attributes[MASKED].i);
  const tin_operand *x = &h->call->operands[slot];
  int64_t place[] = {h->batch, h->number * x->shape[1] / h->call->operands[Q].shape[1], row, column}, at = x->offset;
  for (int axis = 0; axis < x->rank && axis < 4; axis++) at += x->shape[axis] > 1 ? place[axis] * x->strides[axis] : 0;
  return (char *)h->buffers[slot].base + h->buffers[slot].offset + at * tin_dtype_size(x->dtype);
}
#define AT(role, row, column) (*(float *)element(h, role, row, column))

static float dot(const head *h, int a, int64_t a_row, int b, int64_t b_row) {
  float sum = 0;
  for (int64_t i = 0; i < h->call->operands[Q].shape[3]; i++) sum += AT(a, a_row, i) * AT(b, b_row, i);
  return sum;
}

static float score(const head *h, int64_t t, int64_t s) {
  const tin_scalar *given = h->call->attributes;
  if ((given[CAUSAL].i && s > t) || (given[MASKED].i && !*(bool *)element(h, MASK, t, s))) return -INFINITY;
  return (float)given[SCALE].f * dot(h, Q, t, K, s);
}

static void attend(const head *h, int64_t t, bool is_backward) {
  int64_t keys = h->call->operands[K].shape[2], width = h->call->operands[Q].shape[3];
  float total = 0, scale = (float)h->call->attributes[SCALE].f;
  for (int64_t s = 0; s < keys; s++) total += expf(score(h, t, s));
  if (!is_backward) AT(LSE, t, 0) = total == 0 ? 0 : logf(total);
  for (int64_t s = 0; s < keys; s++) {
    float p = expf(score(h, t, s) - AT(LSE, t, 0));
    float d_score = is_backward ? p * (dot(h, D_OUT, t, V, s) - dot(h, D_OUT, t, OUT, t)) : 0;
    for (int64_t i = 0; i < width && !is_backward; i++) AT(OUT, t, i) += p * AT(V, s, i);
    for (int64_t i = 0; i < width && is_backward; i++) {
      AT(D_Q, t, i) += scale * d_score * AT(K, s, i);
      AT(D_K, s, i) += scale * d_score * AT(Q, t, i);
      AT(D_V, s, i) += p * AT(D_OUT, t, i);
    }
  }
}

static tin_status launch(void *device, const tin_launch *given) {
  const program *made = given->program;
  const tin_call_site *call = made->call;
  if (!call)
    return tin_backend_interpreter()->launch(device, &(tin_launch){made->interpreted, given->buffers, given->scalars});
  for (int i = 0; i < call->n_operands; i++) {
    size_t bytes = sizeof(float);
    for (int axis = 0; axis < call->operands[i].rank; axis++) bytes *= (size_t)call->operands[i].shape[axis];
    if (call->operands[i].written) memset((char *)given->buffers[i].base + given->buffers[i].offset, 0, bytes);
  }
  const int64_t *q = call->operands[Q].shape;
  for (int64_t i = 0; i < q[0] * q[1] * q[2]; i++)
    attend(&(head){call, given->buffers, i / q[2] / q[1], i / q[2] % q[1]}, i % q[2],
           strcmp(call->name, "attention") != 0);
  n_calls++;
  return TIN_OK;
}

typedef enum masking { PLAIN, BY_POSITION, BY_BOOLS, BY_ADDING } masking;

/* The result and the gradients, in one vector. The first query sees no key under either mask. */
static tin_tensor *results_on(const char *device, masking how) {
  assert_ok(tin_manual_seed(1));
  tin_tensor *inputs[3], *all[4];
  for (int i = 0; i < 3; i++) inputs[i] = tin_randn(TIN_DIMS(2, 3, i == Q ? 4 : 2, 5), TIN_FLOAT32, device);
  tin_tensor *mask = tin_from_data((const bool[9]){0, 0, 0, 1, 0, 1, 1, 1, 0}, TIN_DIMS(3, 3), TIN_BOOL, device);
  if (how == BY_ADDING) mask = tin_where(mask, tin_float(0), tin_float(-1e9));
  all[0] = tin_attention(tin_transpose(inputs[Q], 1, 2), tin_transpose(inputs[K], 1, 2), tin_transpose(inputs[V], 1, 2),
                         how >= BY_BOOLS ? mask : NULL, 0, how == BY_POSITION, true, NAN);
  assert_ok(tin_gradient(total_of(tin_sin(all[0])), NULL, inputs, 3, all + 1));
  for (int i = 0; i < 4; i++) all[i] = tin_flatten(all[i], 0, -1);
  return tin_to(tin_cat(all, 4, 0), "INTERP");
}

static void a_back_end_gets_the_documented_calls(void **state) {
  (void)state;
  static tin_backend backend;
  backend = *tin_backend_interpreter();
  backend.name = "ATTENDS";
  backend.claims = claims;
  backend.compile = compile;
  backend.discard = discard;
  backend.launch = launch;
  assert_ok(tin_backend_register(&backend));
  for (masking how = PLAIN; how <= BY_ADDING; how++) {
    n_calls = 0;
    tin_tensor *ours = results_on(backend.name, how);
    tin_tensor *errors = tin_abs(tin_sub(ours, results_on("INTERP", how)));
    double error;
    assert_ok(tin_item_float(tin_max(errors, TIN_ALL_AXES, TIN_DROP_DIMS), &error));
    assert_true(error < 1e-5);
    assert_int_equal(n_calls, how == BY_ADDING ? 0 : 2);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {SCOPED_TEST(a_back_end_gets_the_documented_calls)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
