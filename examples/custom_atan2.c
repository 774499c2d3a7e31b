/* An op of your own: atan2 as a custom kernel, with source for three back ends, a host function for the rest, and a
 * gradient. It runs under the JIT on transposed inputs, and is checked against the built-in op. */
#include <tinsmith.h>

#include <math.h>
#include <stdio.h>

static const char c_source[] = "#include <math.h>\n"
                               "void angle(float *out, const float *y, const float *x, long long count) {\n"
                               "  for (long long i = 0; i < count; i++) out[i] = atan2f(y[i], x[i]);\n"
                               "}\n";

/* A GPU runs one thread for each element of the first tensor. */
static const char cuda_source[] =
    "extern \"C\" __global__ void angle(float *out, const float *y, const float *x, long long count) {\n"
    "  int i = blockIdx.x * blockDim.x + threadIdx.x;\n"
    "  out[i] = atan2f(y[i], x[i]);\n"
    "}\n";

static const char opencl_source[] =
    "kernel void angle(global float *out, global const float *y, global const float *x, long count) {\n"
    "  size_t i = get_global_id(0);\n"
    "  out[i] = atan2(y[i], x[i]);\n"
    "}\n";

static tin_status angle_on_host(void *context, const tin_host_array *arrays, int n_arrays, const int64_t *integers,
                                int n_integers) {
  (void)context, (void)n_arrays, (void)n_integers;
  float *out = arrays[0].data;
  const float *y = arrays[1].data, *x = arrays[2].data;
  for (int64_t i = 0; i < integers[0]; i++) out[i] = atan2f(y[i], x[i]);
  return TIN_OK;
}

/* Given the output's gradient and the arguments (out, y, x, count), gives a gradient for each argument. */
static tin_tuple *angle_gradient(void *context, tin_tensor *const *given, int n_given) {
  (void)context, (void)n_given;
  tin_tensor *y = given[2], *x = given[3];
  tin_tensor *scale = tin_div(given[0], tin_add(tin_square(y), tin_square(x)));
  return tin_tuple_of(TIN_TENSORS(tin_int(0), tin_mul(scale, x), tin_neg(tin_mul(scale, y)), tin_int(0)));
}

static tin_custom *make_kernel(void) {
  tin_custom *kernel = tin_custom_new("angle", 1);
  bool ok = tin_custom_set_source(kernel, "CPU", c_source) == TIN_OK &&
            tin_custom_set_source(kernel, "CUDA", cuda_source) == TIN_OK &&
            tin_custom_set_source(kernel, "CL", opencl_source) == TIN_OK &&
            tin_custom_set_host(kernel, angle_on_host, NULL, NULL) == TIN_OK &&
            tin_custom_set_gradient(kernel, angle_gradient, NULL, NULL) == TIN_OK;
  return ok ? kernel : NULL;
}

static tin_tensor *angle(tin_custom *kernel, tin_tensor *y, tin_tensor *x) {
  tin_tensor *out = tin_empty(tin_shape(y), tin_rank(y), TIN_FLOAT32, tin_device_of(y));
  return tin_custom_run(kernel, TIN_TENSORS(out, y, x, tin_from_dim(tin_numel(y))), TIN_NO_INTS) == TIN_OK ? out : NULL;
}

static tin_tensor *largest_difference(tin_tensor *a, tin_tensor *b) {
  return tin_max(tin_abs(tin_sub(a, b)), TIN_ALL_AXES, TIN_DROP_DIMS);
}

/* How far the custom op is from the built-in one, in value and in gradient. */
static tin_tuple *compare(void *kernel, tin_tensor *const *inputs, int n_inputs) {
  tin_tensor *results[] = {angle(kernel, inputs[0], inputs[1]), tin_atan2(inputs[0], inputs[1])};
  tin_tensor *gradients[2][2] = {{NULL}};
  for (int i = 0; i < 2; i++)
    tin_gradient(tin_mean(results[i], TIN_ALL_AXES, TIN_DROP_DIMS), NULL, inputs, n_inputs, gradients[i]);
  tin_tensor *gradient_error = tin_maximum(largest_difference(gradients[0][0], gradients[1][0]),
                                           largest_difference(gradients[0][1], gradients[1][1]));
  return tin_tuple_of(TIN_TENSORS(largest_difference(results[0], results[1]), gradient_error));
}

static tin_tensor *random_transposed(void) {
  return tin_permute(tin_randn(TIN_DIMS(4, 6), TIN_FLOAT32, NULL), TIN_INTS(1, 0));
}

int main(void) {
  tin_scope run = tin_scope_begin();
  tin_jit *jit = tin_jit_new(compare, make_kernel());
  tin_status status = TIN_OK;
  for (int call = 1; call <= 5 && status == TIN_OK; call++) {
    tin_tensor *y = random_transposed();
    tin_tensor *x = random_transposed();
    tin_tuple *errors = tin_jit_call(jit, TIN_TENSORS(y, x));
    double value_error, gradient_error;
    status = tin_item_float(tin_tuple_get(errors, 0), &value_error);
    if (status == TIN_OK) status = tin_item_float(tin_tuple_get(errors, 1), &gradient_error);
    if (status == TIN_OK) printf("call %d: value error %.1e, gradient error %.1e\n", call, value_error, gradient_error);
  }
  if (status == TIN_OK)
    printf("%d calls were replayed on %s\n", (int)tin_jit_replays(jit), tin_device_name(NULL));
  else
    fprintf(stderr, "custom_atan2: %s\n", tin_error_message());
  tin_scope_end(run);
  return status != TIN_OK;
}
