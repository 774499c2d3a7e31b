/* Making a model from a GGUF file, a Hugging Face folder, or tensors. */
#include "models/llm/model.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "models/text/json_file.h"

static void destroy_model(void *object) {
  tin_llm *model = object;
  tin_release(model->step);
  tn_cache_free(&model->cache);
  for (int i = 0; i < model->kept.count; i++) tin_release(model->kept.at[i]);
  tn_free(model->kept.at);
  tn_free(model->layers);
  tn_free(model->device);
  tn_free_settings(&model->settings);
  pthread_mutex_destroy(&model->turn);
  pthread_mutex_destroy(&model->cache.lock);
}

static tin_llm *new_model(tin_dtype dtype, const char *device) {
  if (dtype != TIN_AUTO && dtype != TIN_FLOAT32 && dtype != TIN_FLOAT16 && dtype != TIN_BFLOAT16)
    return tn_fail(TIN_ERR_TYPE, "a language model computes in float32, float16 or bfloat16");
  device = tin_device_name(device);
  tin_llm *model = device ? tin_object_new(sizeof *model, destroy_model) : NULL;
  if (!model) return NULL;
  pthread_mutex_init(&model->turn, NULL);
  pthread_mutex_init(&model->cache.lock, NULL);
  model->dtype = dtype;
  model->on_gpu = strncmp(device, "CUDA", 4) == 0;
  return (model->device = tn_strdup(device)) ? model : NULL;
}

static void choose_dtypes(tin_llm *model) {
  const tn_weight *typical = &model->layers[0].up;
  tin_dtype stored = tin_dtype_of(typical->stored);
  model->cache.dtype = model->dtype;
  if (model->dtype != TIN_AUTO) return;
  model->rounds_to_int8 = !model->on_gpu;
  if (model->on_gpu && stored != TIN_FLOAT32) {
    model->dtype = model->cache.dtype = stored == TIN_FLOAT16 ? TIN_FLOAT16 : TIN_BFLOAT16;
  } else {
    model->dtype = TIN_FLOAT32;
    model->cache.dtype = *typical->quantization ? TIN_FLOAT16 : TIN_FLOAT32;
  }
}

/* For a model that has its settings. */
static tin_status complete(tin_llm *model, const tn_named_tensor *tensors, int n_tensors) {
  const tn_llm_settings *settings = &model->settings;
  TN_TRY(tn_place_weights(model, tensors, n_tensors));
  choose_dtypes(model);
  for (tn_reach reach = 0; reach < TN_N_REACHES && settings->rotaries[reach].n_pairs; reach++) {
    const tn_rotary *rotary = &settings->rotaries[reach];
    tin_tensor *all =
        tin_from_data(rotary->frequencies, TIN_DIMS(2, TN_MAX_HEAD_WIDTH / 2), TIN_FLOAT32, model->device);
    if (!(model->frequencies[reach] = tn_keep(model, tin_narrow(all, 1, 0, rotary->n_pairs)))) return tin_error_kind();
  }
  model->cache.layers = settings->layers;
  model->cache.cell_width = 2 * settings->kv_heads * settings->head_width;
  model->cache.device = model->device;
  model->cache.on_host = strncmp(model->device, "CPU", 3) == 0;
  return (model->cache.reader = model->step = tin_retain(tn_step_jit())) ? TIN_OK : tin_error_kind();
}

static tin_status complete_from_archive(tin_llm *model, tin_archive *archive) {
  int count = tin_archive_count(archive);
  tn_named_tensor *tensors = archive ? TN_NEW(tn_named_tensor, count + 1) : NULL;
  tin_status status = tensors ? TIN_OK : tin_error_kind();
  for (int i = 0; i < count && tensors && status == TIN_OK; i++) {
    const char *name = tin_archive_name(archive, i);
    tin_tensor *stored = tin_archive_get_stored(archive, name);
    /* Getting the values of bytes, which are lazy, refuses a type that cannot be unpacked. */
    tin_tensor *values = tin_dtype_of(stored) == TIN_UINT8 ? tin_archive_get(archive, name) : stored;
    bool is_quantized = tin_dtype_of(values) != tin_dtype_of(stored);
    tensors[i] = (tn_named_tensor){name, is_quantized ? tin_archive_type(archive, name) : "", stored};
    if (!values) status = tin_error_kind();
  }
  if (status == TIN_OK) status = complete(model, tensors, count);
  tn_free(tensors);
  return status;
}

/* Folders. */

typedef struct location {
  char text[FILENAME_MAX];
  bool exists;
} location;

static location file_in(const char *folder, const char *name) {
  location result;
  struct stat about;
  result.exists =
      snprintf(result.text, sizeof result.text, "%s/%s", folder, name) < FILENAME_MAX && stat(result.text, &about) == 0;
  return result;
}

static tin_status read_json(tn_llm_settings *settings, location file,
                            tin_status (*read)(tn_llm_settings *, const json_t *)) {
  json_t *config = tn_read_json_object(file.text);
  if (!config) return tin_error_kind();
  tin_status status = read(settings, config);
  json_decref(config);
  return status;
}

static tin_status load_folder(tin_llm *model, const char *folder) {
  TN_TRY(read_json(&model->settings, file_in(folder, "config.json"), tn_read_settings));
  location generation = file_in(folder, "generation_config.json");
  if (generation.exists) TN_TRY(read_json(&model->settings, generation, tn_add_turn_ends));
  location whole = file_in(folder, "model.safetensors"), index = file_in(folder, "model.safetensors.index.json");
  return complete_from_archive(model, tin_archive_map(index.exists && !whole.exists ? index.text : whole.text));
}

static tin_status load_gguf(tin_llm *model, const char *file) {
  tin_archive *archive = tin_archive_map(file);
  if (!archive) return tin_error_kind();
  if (!tin_archive_text(archive, "general.architecture"))
    return tin_fail(TIN_ERR_FORMAT, "%s is not a GGUF model; for safetensors, name the folder that has config.json",
                    file);
  TN_TRY(tn_read_gguf_settings(&model->settings, archive));
  return complete_from_archive(model, archive);
}

tin_llm *tin_llm_load(const char *path, tin_dtype dtype, const char *device) {
  if (!path) return tn_fail(TIN_ERR_VALUE, "llm_load: the path is NULL");
  tin_scope scope = tin_scope_begin();
  tin_llm *model = new_model(dtype, device);
  bool loaded = model && (file_in(path, ".").exists ? load_folder : load_gguf)(model, path) == TIN_OK;
  return tin_scope_return(scope, loaded ? model : NULL);
}

/* Tensors. */

static tin_status load_tensors(tin_llm *model, const char *config, const tn_named_tensor *tensors, int n_tensors) {
  for (int i = 0; i < n_tensors; i++)
    if (!tensors[i].name || !tensors[i].quantization || !tensors[i].stored) return tn_failure("llm_from_tensors");
  json_error_t error;
  json_t *values = json_loads(config, 0, &error);
  if (!values) return tin_fail(TIN_ERR_FORMAT, "llm_from_tensors: line %d of the settings: %s", error.line, error.text);
  tin_status status = tn_read_settings(&model->settings, values);
  json_decref(values);
  return status == TIN_OK ? complete(model, tensors, n_tensors) : status;
}

tin_llm *tin_llm_from_tensors(const char *config, const char *const *names, int n_names, tin_tensor *const *tensors,
                              int n_tensors, const char *const *types, int n_types, tin_dtype dtype,
                              const char *device) {
  if (!config || !names || !tensors || !types || n_tensors < 1 || n_names != n_tensors || n_types != n_tensors)
    return tn_fail(TIN_ERR_VALUE, "llm_from_tensors: needs settings, and a name and a type for each tensor");
  tin_scope scope = tin_scope_begin();
  tin_llm *model = new_model(dtype, device);
  tn_named_tensor *named = model ? TN_NEW(tn_named_tensor, n_tensors) : NULL;
  for (int i = 0; named && i < n_tensors; i++)
    named[i] = (tn_named_tensor){names[i], types[i], tin_clone(tin_detach(tensors[i]), NULL)};
  bool loaded = named && load_tensors(model, config, named, n_tensors) == TIN_OK;
  tn_free(named);
  return tin_scope_return(scope, loaded ? model : NULL);
}

int64_t tin_llm_context(const tin_llm *model) { return model ? model->settings.context : 0; }

int64_t tin_llm_vocabulary_size(const tin_llm *model) { return model ? model->vocabulary_size : 0; }

bool tin_llm_ends_turn(const tin_llm *model, int64_t token) {
  for (int i = 0; model && i < model->settings.turn_ends.count; i++)
    if (model->settings.turn_ends.at[i] == token) return true;
  return false;
}
