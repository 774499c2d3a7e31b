/* Runs a small residual network on the simulated Cherry accelerator, and prints what each kernel cost it. */
#include <stdio.h>
#include <tinsmith.h>

enum { BATCH = 4, IMAGE = 32, CLASSES = 10, STAGES = 3 };
static const int widths[STAGES] = {16, 32, 64};

static void print_row(void *context, const char *kernel, const tin_cherry_counters *c) {
  (void)context;
  printf("%-44.44s %9lld %12lld %8lld %8.0f", kernel, (long long)c->cycles, (long long)c->instructions,
         (long long)c->matmuls, (double)c->dma_bytes / 1024);
  if (c->possible_products > 0) printf(" %10.0f%%", 100.0 * (double)c->useful_products / (double)c->possible_products);
  printf("\n");
}

/* Weights are drawn on the CPU, so that the table shows the network alone. */
static tin_tensor *weights(const tin_dim *shape, int rank) {
  return tin_to(tin_kaiming_uniform(shape, rank, 0, TIN_FLOAT32, "CPU"), "CHERRY");
}

/* A convolution with batch normalisation folded into its weights and bias, as for inference. */
static tin_tensor *conv(tin_tensor *x, int outputs, int size, int stride) {
  tin_tensor *filter = weights(TIN_DIMS(outputs, tin_size(x, 1), size, size));
  tin_tensor *bias = tin_flatten(weights(TIN_DIMS(1, outputs)), 0, -1);
  return tin_conv(x, filter, bias, 1, TIN_INTS(stride), TIN_INTS(1), TIN_INTS(size / 2), TIN_AUTO);
}

static tin_tensor *residual_block(tin_tensor *x, int outputs, int stride) {
  tin_tensor *shortcut = stride == 1 ? x : conv(x, outputs, 1, stride);
  tin_tensor *hidden = tin_relu(conv(x, outputs, 3, stride));
  return tin_relu(tin_add(conv(hidden, outputs, 3, 1), shortcut));
}

int main(void) {
  tin_scope run = tin_scope_begin();
  tin_manual_seed(0);
  tin_tensor *x = tin_relu(conv(weights(TIN_DIMS(BATCH, 3, IMAGE, IMAGE)), widths[0], 3, 1));
  for (int stage = 0; stage < STAGES; stage++) x = residual_block(x, widths[stage], stage == 0 ? 1 : 2);
  tin_tensor *features = tin_mean(x, TIN_INTS(2, 3), TIN_DROP_DIMS);
  tin_tensor *scores = tin_nn_linear(features, weights(TIN_DIMS(CLASSES, widths[STAGES - 1])), NULL);

  printf("%-44s %9s %12s %8s %8s %11s\n", "kernel", "cycles", "instructions", "matmuls", "DMA KiB", "utilization");
  tin_cherry_observe(print_row, NULL);
  tin_cherry_counters total;
  bool done = tin_realize(TIN_TENSORS(tin_softmax(scores, TIN_INTS(-1), TIN_AUTO))) == TIN_OK &&
              tin_cherry_take_counters(&total) == TIN_OK;
  if (done) {
    print_row(NULL, "total", &total);
    printf("%.3f ms at 1 GHz, with %lld float operations on the host\n", (double)total.cycles / 1e6,
           (long long)total.host_float_ops);
  } else {
    fprintf(stderr, "cherry_resnet: %s\n", tin_error_message());
  }
  tin_scope_end(run);
  return done ? 0 : 1;
}
