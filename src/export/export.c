/* tin_export, which saves the source, the header and NAME.weights.
 *
 * The weights file is the memory that the code reads. Its first 64 bytes hold "TINSMITH", then the format's version and
 * the identity of the code as little-endian 64-bit numbers. Each tensor follows at a multiple of 64. */
#include <string.h>

#include "export/model.h"
#include "io/replace.h"

enum { MAX_NAME = 40 };

static void write_padded(FILE *file, const void *data, size_t bytes) {
  static const char zeros[TN_EXPORT_ALIGNMENT];
  if (bytes > 0) fwrite(data, 1, bytes, file);
  fwrite(zeros, 1, tn_export_aligned(bytes) - bytes, file);
}

static tin_status write_weights(FILE *file, const void *context) {
  const tn_model *model = context;
  uint64_t header[3] = {0, TN_WEIGHTS_VERSION, model->identity};
  memcpy(header, TN_WEIGHTS_MAGIC, sizeof header[0]);
  write_padded(file, header, sizeof header);
  for (int i = 0; i < model->sites.count; i++) {
    tn_buffer *buffer = model->sites.at[i].buffer;
    const void *bytes = buffer ? tn_weight_bytes(buffer) : NULL;
    if (buffer && !bytes) return tn_failure("export");
    if (buffer) write_padded(file, bytes, buffer->bytes);
  }
  return TIN_OK;
}

static tin_status write_text(FILE *file, const void *text) {
  fputs(text, file);
  return TIN_OK;
}

/* Saves `text`, or without one the weights. */
static tin_status save(const tn_model *model, const char *folder, const char *extension, const tn_text *text) {
  tn_text path = {0};
  tn_text_add(&path, "%s/%s.%s", folder, model->name, extension);
  tin_status status = TIN_ERR_MEMORY;
  if (!path.failed)
    status = text ? tn_replace_file(path.at, write_text, text->at) : tn_replace_file(path.at, write_weights, model);
  tn_text_free(&path);
  return status;
}

static tin_status write_files(tn_model *model, const char *folder, const tin_export_options *options,
                              const tn_targets *targets) {
  tn_model_lay_out(model);
  tn_text source = {0}, header = {0};
  tin_status status = tn_model_source(model, targets, &source);
  if (status == TIN_OK) status = tn_model_header(model, options, targets->threads, &header);
  if (status == TIN_OK) status = save(model, folder, "weights", NULL);
  if (status == TIN_OK) status = save(model, folder, "c", &source);
  if (status == TIN_OK) status = save(model, folder, "h", &header);
  tn_text_free(&source);
  tn_text_free(&header);
  return status;
}

tin_status tin_export_with(tin_function function, void *context, tin_tensor *const *arguments, int n_arguments,
                           const char *folder, const char *name, const tin_export_options *options) {
  static const tin_export_options none;
  if (!function || !folder || !name) return tn_failure("export");
  if (!tn_is_identifier(name) || strlen(name) > MAX_NAME)
    return tin_fail(TIN_ERR_VALUE, "export: the name \"%s\" is not a C identifier of at most %d characters", name,
                    MAX_NAME);
  if (!options) options = &none;
  tn_targets targets;
  TN_TRY(tn_choose_targets(&targets, options, TN_ANY_ARCHITECTURE));

  tn_entry entry = tn_enter();
  tin_scope scope = tin_scope_begin();
  tn_model model = {.name = name};
  tin_status status = tn_model_record(&model, function, context, arguments, n_arguments);
  if (status == TIN_OK) status = tn_model_place(&model);
  if (status == TIN_OK) status = write_files(&model, folder, options, &targets);
  tn_model_free(&model);
  tin_scope_end(scope);
  return tn_leave_status(entry, status);
}

tin_status tin_export(tin_function function, void *context, tin_tensor *const *arguments, int n_arguments,
                      const char *folder, const char *name, const char *cpu, int threads) {
  return tin_export_with(function, context, arguments, n_arguments, folder, name, &(tin_export_options){cpu, threads});
}
