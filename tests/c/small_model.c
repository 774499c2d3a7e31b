#include "small_model.h"

#include <math.h>

enum { BATCH = 4, SIDE = 6, CHANNELS = 2, CLASSES = 3, FEATURES = CHANNELS * 2 * 2 };

static tin_tensor *waves(const tin_dim *shape, int rank) {
  float values[BATCH * SIDE * SIDE];
  for (int i = 0; i < BATCH * SIDE * SIDE; i++) values[i] = sinf((float)(i * i + rank)) / 2;
  return tin_from_data(values, shape, rank, TIN_FLOAT32, NULL);
}

static tin_tuple *learn(void *context, tin_tensor *const *batch, int count) {
  (void)count;
  small_model *model = context;
  tin_tensor *x = tin_conv(batch[0], model->filters, NULL, 1, TIN_INTS(1), TIN_INTS(1), TIN_INTS(0), TIN_AUTO);
  x = tin_max_pool(tin_relu(x), TIN_INTS(2, 2), TIN_INTS(2), TIN_INTS(1), TIN_INTS(0), false);
  tin_tensor *logits = tin_matmul(tin_reshape(x, TIN_DIMS(BATCH, FEATURES)), model->weight);
  tin_tensor *loss = tin_cross_entropy(logits, batch[1], TIN_REDUCE_MEAN, 0);
  return tin_minimize(model->optim, loss) == TIN_OK ? tin_tuple_of(&loss, 1) : NULL;
}

tin_status small_model_start(small_model *model, bool replay) {
  model->filters = waves(TIN_DIMS(CHANNELS, 1, 3, 3));
  model->weight = waves(TIN_DIMS(FEATURES, CLASSES));
  model->optim = tin_adam(TIN_TENSORS(model->filters, model->weight), 0.02);
  model->jit = replay ? tin_jit_new(learn, model) : NULL;
  return model->optim && (model->jit || !replay) ? TIN_OK : tin_error_kind();
}

tin_status small_model_step(small_model *model, double *loss) {
  tin_scope step = tin_scope_begin();
  tin_tensor *batch[] = {waves(TIN_DIMS(BATCH, 1, SIDE, SIDE)),
                         tin_from_data((const int32_t[]){0, 1, 2, 1}, TIN_DIMS(BATCH), TIN_INT32, NULL)};
  tin_tuple *results = model->jit ? tin_jit_call(model->jit, batch, 2) : learn(model, batch, 2);
  tin_status status = tin_item_float(tin_tuple_get(results, 0), loss);
  tin_scope_end(step);
  return status;
}

tin_status small_model_train(int steps, bool replay, double *loss) {
  tin_scope scope = tin_scope_begin();
  small_model model;
  tin_status status = small_model_start(&model, replay);
  for (int i = 0; i < steps && status == TIN_OK; i++) status = small_model_step(&model, loss);
  tin_scope_end(scope);
  return status;
}
