/* Trains a small convolutional network on Fashion-MNIST, then tests it on images that it has not seen.
 *
 * Usage: train_fashion [FOLDER], where FOLDER holds the data set's four files, gzipped or not. */
#include <math.h>
#include <stdio.h>
#include <tinsmith.h>
#include <unistd.h>

enum { BLOCKS = 3, CLASSES = 10, BATCH = 128, STEPS = 800, TEST_BATCH = 500 };
static const int channels[BLOCKS + 1] = {1, 32, 64, 64};
static const double peak_rate = 0.005;

typedef struct model {
  tin_tensor *filter[BLOCKS], *scale[BLOCKS], *shift[BLOCKS], *weight, *bias; /* learned */
  tin_tensor *mean[BLOCKS], *variance[BLOCKS];                                /* running statistics */
  tin_optim *optimizer;
} model;

static model new_model(void) {
  model m = {0};
  for (int i = 0; i < BLOCKS; i++) {
    m.filter[i] = tin_kaiming_uniform(TIN_DIMS(channels[i + 1], channels[i], 3, 3), 0, TIN_AUTO, NULL);
    m.scale[i] = tin_ones(TIN_DIMS(channels[i + 1]), TIN_AUTO, NULL);
    m.shift[i] = tin_zeros(TIN_DIMS(channels[i + 1]), TIN_AUTO, NULL);
    m.mean[i] = tin_zeros(TIN_DIMS(channels[i + 1]), TIN_AUTO, NULL);
    m.variance[i] = tin_ones(TIN_DIMS(channels[i + 1]), TIN_AUTO, NULL);
  }
  tin_nn_init_linear(channels[BLOCKS] * 7 * 7, CLASSES, true, &m.weight, &m.bias);
  m.optimizer = tin_adamw(TIN_TENSORS(m.filter[0], m.scale[0], m.shift[0], m.filter[1], m.scale[1], m.shift[1],
                                      m.filter[2], m.scale[2], m.shift[2], m.weight, m.bias),
                          peak_rate);
  return m;
}

/* (n, 28, 28) bytes -> (n, CLASSES) scores */
static tin_tensor *classify(model *m, tin_tensor *images, bool training) {
  tin_tensor *x = tin_unsqueeze(tin_div(images, tin_int(255)), 1);
  for (int i = 0; i < BLOCKS; i++) {
    x = tin_conv(x, m->filter[i], NULL, 1, TIN_INTS(1), TIN_INTS(1), TIN_INTS(1), TIN_AUTO);
    if (i < 2) x = tin_max_pool(x, TIN_INTS(2, 2), TIN_INTS(2), TIN_INTS(1), TIN_INTS(0), false);
    x = tin_relu(tin_nn_batch_norm(x, m->scale[i], m->shift[i], m->mean[i], m->variance[i], training, 0.1, 1e-5));
  }
  return tin_nn_linear(tin_flatten(x, 1, -1), m->weight, m->bias);
}

/* One step on a random batch. The JIT runs this twice, and from then on replays its kernels. */
static tin_tuple *train_step(void *context, tin_tensor *const *arguments, int count) {
  model *m = context;
  if (count != 3 || !tin_assign(tin_optim_rate(m->optimizer), arguments[2])) return NULL;
  tin_tensor *images = arguments[0], *labels = arguments[1];
  tin_tensor *picks = tin_randint(TIN_DIMS(BATCH), 0, tin_size(images, 0), TIN_AUTO, NULL);
  tin_tensor *scores = classify(m, tin_embedding(images, picks), true);
  tin_tensor *loss = tin_cross_entropy(scores, tin_embedding(labels, picks), TIN_REDUCE_MEAN, 0.1);
  return tin_minimize(m->optimizer, loss) == TIN_OK ? tin_tuple_of(TIN_TENSORS(loss)) : NULL;
}

static tin_status train(model *m, tin_tensor *images, tin_tensor *labels) {
  tin_jit *jit = tin_jit_new(train_step, m);
  tin_status status = TIN_OK;
  for (int i = 1; i <= STEPS && status == TIN_OK; i++) {
    tin_scope step = tin_scope_begin();
    double progress = (double)i / STEPS, loss;
    float rate = (float)(peak_rate * fmin(progress / 0.1, (1 - progress) / 0.9)); /* quickly up, slowly down */
    tin_tensor *next_rate = tin_from_data(&rate, TIN_DIMS(1), TIN_FLOAT32, NULL);
    status = tin_item_float(tin_tuple_get(tin_jit_call(jit, TIN_TENSORS(images, labels, next_rate)), 0), &loss);
    if (status == TIN_OK && i % 20 == 0) fprintf(stderr, "\rstep %4d of %d   loss %.3f", i, STEPS, loss);
    tin_scope_end(step);
  }
  fprintf(stderr, "\n");
  return status;
}

static tin_status test(model *m, tin_tensor *images, tin_tensor *labels) {
  int64_t total = tin_size(images, 0), right = 0;
  tin_status status = TIN_OK;
  for (int64_t start = 0; start < total && status == TIN_OK; start += TEST_BATCH) {
    tin_scope step = tin_scope_begin();
    int64_t size = tin_dim_min(TEST_BATCH, total - start), hits = 0;
    tin_tensor *guesses = tin_argmax(classify(m, tin_narrow(images, 0, start, size), false), 1, TIN_DROP_DIMS);
    tin_tensor *is_right = tin_eq(guesses, tin_narrow(labels, 0, start, size));
    status = tin_item_int(tin_sum(is_right, TIN_ALL_AXES, TIN_DROP_DIMS), &hits);
    right += hits;
    tin_scope_end(step);
  }
  if (status == TIN_OK) printf("test accuracy %.1f%%\n", 100.0 * (double)right / (double)total);
  return status;
}

static tin_tensor *load(const char *folder, const char *name) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s-ubyte", folder, name);
  if (access(path, F_OK) != 0) snprintf(path, sizeof path, "%s/%s-ubyte.gz", folder, name);
  return tin_to(tin_idx_load(path), NULL);
}

int main(int argc, char **argv) {
  const char *folder = argc > 1 ? argv[1] : "/usr/share/datasets/fashion-mnist";
  tin_scope run = tin_scope_begin();
  tin_manual_seed(0);
  model m = new_model();
  tin_tensor *images = load(folder, "train-images-idx3"), *labels = load(folder, "train-labels-idx1");
  tin_tensor *test_images = load(folder, "t10k-images-idx3"), *test_labels = load(folder, "t10k-labels-idx1");
  bool ready = m.optimizer && images && labels && test_images && test_labels;
  bool done = ready && train(&m, images, labels) == TIN_OK && test(&m, test_images, test_labels) == TIN_OK;
  if (!done) fprintf(stderr, "train_fashion: %s\n", tin_error_message());
  tin_scope_end(run);
  return done ? 0 : 1;
}
