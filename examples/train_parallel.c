/* Data-parallel training on Fashion-MNIST: `mpirun -n 2 train_parallel` prints the losses that one process prints.
 *
 * Usage: train_parallel [FOLDER [STEPS [BATCH [CHECKPOINT]]]], where FOLDER holds the data set's gzipped files. Any
 * number of ranks can go on from a checkpoint. */
#include <stdio.h>
#include <stdlib.h>
#include <tinsmith.h>
#include <unistd.h>

enum { CLASSES = 10, FIRST = 16, SECOND = 32, SAVE_EVERY = 50, MAX_SAVED = 32 };

typedef struct model {
  tin_tensor *filter[2], *shift[2], *weight, *bias;
  tin_optim *optimizer;
  tin_tensor *steps_done;
} model;

static model new_model(void) {
  model m = {0};
  tin_nn_init_conv(1, FIRST, TIN_INTS(3, 3), 1, false, true, &m.filter[0], &m.shift[0]);
  tin_nn_init_conv(FIRST, SECOND, TIN_INTS(3, 3), 1, false, true, &m.filter[1], &m.shift[1]);
  tin_nn_init_linear(SECOND * 7LL * 7, CLASSES, true, &m.weight, &m.bias);
  m.optimizer = tin_adam(TIN_TENSORS(m.filter[0], m.shift[0], m.filter[1], m.shift[1], m.weight, m.bias), 0.002);
  m.steps_done = tin_zeros(TIN_DIMS(1), TIN_INT64, NULL);
  return m;
}

/* One step on this rank's images and labels. Gives the loss over all ranks' images. */
static tin_tuple *train_step(void *context, tin_tensor *const *batch, int count) {
  model *m = context;
  tin_tensor *x = count == 2 ? tin_unsqueeze(tin_div(batch[0], tin_int(255)), 1) : NULL;
  for (int i = 0; i < 2; i++) {
    x = tin_conv(x, m->filter[i], m->shift[i], 1, TIN_INTS(1), TIN_INTS(1), TIN_INTS(1), TIN_AUTO);
    x = tin_relu(tin_max_pool(x, TIN_INTS(2, 2), TIN_INTS(2), TIN_INTS(1), TIN_INTS(0), false));
  }
  tin_tensor *scores = tin_nn_linear(tin_flatten(x, 1, -1), m->weight, m->bias);
  tin_tensor *loss = tin_cross_entropy(scores, batch[1], TIN_REDUCE_MEAN, 0);
  if (tin_minimize(m->optimizer, loss) != TIN_OK) return NULL;
  return tin_tuple_of(TIN_TENSORS(tin_all_reduce(loss, TIN_COLLECT_MEAN)));
}

/* Saves or loads all that training changes. */
static tin_status checkpoint(model *m, const char *path, bool save) {
  tin_tensor *all[MAX_SAVED] = {m->steps_done, m->filter[0], m->shift[0], m->filter[1],
                                m->shift[1],   m->weight,    m->bias};
  int count = 7;
  tin_tuple *state = tin_optim_state(m->optimizer);
  for (int i = 0; i < tin_tuple_count(state); i++) all[count++] = tin_tuple_get(state, i);
  return (save ? tin_checkpoint_save : tin_checkpoint_load)(path, NULL, 0, all, count);
}

static tin_status train(model *m, tin_tensor *images, tin_tensor *labels, long steps, long batch, const char *path) {
  if (batch < 1 || batch > tin_size(images, 0))
    return tin_fail(TIN_ERR_VALUE, "a batch of %ld is empty, or larger than the data set", batch);
  tin_jit *jit = tin_jit_new(train_step, m);
  tin_dim where = tin_variable("start", 0, tin_size(images, 0) - batch);
  int64_t i = 0, n_batches = tin_size(images, 0) / batch;
  tin_status status = tin_optim_distribute(m->optimizer, true);
  if (status == TIN_OK && path && access(path, F_OK) == 0) status = checkpoint(m, path, false);
  if (status == TIN_OK) status = tin_item_int(m->steps_done, &i);
  for (; i < steps && status == TIN_OK; i++) {
    tin_scope step = tin_scope_begin();
    tin_dim start = tin_bind(where, i % n_batches * batch);
    tin_tensor *x = tin_own_share(tin_narrow(images, 0, start, batch), 0);
    tin_tensor *y = tin_own_share(tin_narrow(labels, 0, start, batch), 0);
    double loss;
    status = tin_item_float(tin_tuple_get(tin_jit_call(jit, TIN_TENSORS(x, y)), 0), &loss);
    if (status == TIN_OK && tin_world_rank() == 0 && i % 5 == 0) printf("step %4ld   loss %.4f\n", (long)i, loss);
    if (status == TIN_OK && path && ((i + 1) % SAVE_EVERY == 0 || i + 1 == steps))
      status = tin_assign(m->steps_done, tin_int(i + 1)) ? checkpoint(m, path, true) : tin_error_kind();
    tin_scope_end(step);
  }
  return status;
}

static tin_tensor *load(const char *folder, const char *name) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s-ubyte.gz", folder, name);
  return tin_to(tin_idx_load(path), NULL);
}

int main(int argc, char **argv) {
  const char *folder = argc > 1 ? argv[1] : "/usr/share/datasets/fashion-mnist";
  long steps = argc > 2 ? strtol(argv[2], NULL, 10) : 200, batch = argc > 3 ? strtol(argv[3], NULL, 10) : 120;
  const char *path = argc > 4 ? argv[4] : NULL;
  tin_scope run = tin_scope_begin();
  bool joined = tin_distributed_init() == TIN_OK && tin_seed_each_rank(0) == TIN_OK;
  model m = new_model();
  tin_tensor *images = load(folder, "train-images-idx3"), *labels = load(folder, "train-labels-idx1");
  bool done = joined && m.optimizer && images && labels && train(&m, images, labels, steps, batch, path) == TIN_OK;
  if (!done) fprintf(stderr, "train_parallel: %s\n", tin_error_message());
  tin_scope_end(run);
  return done ? 0 : 1;
}
