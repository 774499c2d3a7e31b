/* `tinsmith run` runs a model once, from .npy files to .npy files. */
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "model.h"

enum { LONGEST_STEM = 200, SHOWN_VALUES = 6 };

typedef struct file_name {
  char text[LONGEST_STEM + 32];
} file_name;

/* An output's name comes from the model, so it may not lead out of the folder, hide the file or repeat another's. */
static void name_file(const char *output, int position, file_name *names) {
  char stem[LONGEST_STEM + 1];
  snprintf(stem, sizeof stem, "%s", *output ? output : "output");
  for (char *c = stem; *c; c++)
    if ((unsigned char)*c < ' ' || *c == 0x7f || strchr("/\\:", *c) || (c == stem && strchr(".-", *c))) *c = '_';
  snprintf(names[position].text, sizeof names->text, "%s.npy", stem);
  for (int i = 0, attempt = 1; i < position; i++) {
    if (strcasecmp(names[i].text, names[position].text) != 0) continue;
    snprintf(names[position].text, sizeof names->text, "%s.%d.npy", stem, attempt++);
    i = -1;
  }
}

static tin_status print_output(const char *name, tin_tensor *x) {
  print_safely(name, PATH_MAX);
  printf("  %s (", tin_dtype_name(tin_dtype_of(x)));
  for (int i = 0; i < tin_rank(x); i++) printf("%s%lld", i ? ", " : "", (long long)tin_size(x, i));
  printf(") ");
  int64_t count = tin_dtype_is_complex(tin_dtype_of(x)) ? 0 : tin_numel(x),
          shown = count < SHOWN_VALUES ? count : SHOWN_VALUES;
  double values[SHOWN_VALUES];
  tin_tensor *first = tin_shrink(tin_reshape(x, TIN_DIMS(tin_numel(x))), TIN_DIMS(0, shown));
  if (shown > 0 && tin_read(tin_cast(first, TIN_FLOAT64), values, (size_t)shown * sizeof *values) != TIN_OK)
    return tin_error_kind();
  for (int i = 0; i < shown; i++) printf(tin_dtype_is_float(tin_dtype_of(x)) ? " %g" : " %.0f", values[i]);
  printf("%s\n", shown < count ? " ..." : "");
  return TIN_OK;
}

static tin_status save_outputs(const model *m, tin_tuple *outputs, const char *folder, file_name *names) {
  TRY(make_folders(folder));
  for (int i = 0; i < m->n_outputs; i++) {
    char path[PATH_MAX];
    name_file(port_of(m, true, i).name, i, names);
    if (snprintf(path, sizeof path, "%s/%s", folder, names[i].text) >= (int)sizeof path)
      return tin_fail(TIN_ERR_IO, "the path of the folder is too long");
    TRY(tin_npy_save(path, tin_tuple_get(outputs, i)));
    TRY(print_output(path, tin_tuple_get(outputs, i)));
  }
  return TIN_OK;
}

static int run(int argc, char **argv) {
  const char *folder = NULL;
  int64_t threads = 0;
  const verb_option options[] = {
      {"output", "FOLDER", "save each output there as NAME.npy; without it, they are only shown", .text = &folder},
      {"threads", "N", "by default one for each core", .integer = &threads, .least = 1},
  };
  char **operands = parse_options(&run_verb, options, COUNT(options), argc, argv);
  if (threads && tin_option_set("NUM_CPU_THREADS", threads) != TIN_OK) return report_failure();
  model m;
  model_inputs inputs = {0};
  if (!open_model(&m, operands[0], true) || !read_inputs(&run_verb, &m, operands + 1, &inputs)) return 1;
  tin_tuple *outputs = call_model(&m, inputs.names, inputs.tensors, inputs.count);
  if (!outputs) return report_failure();

  tin_status status = TIN_OK;
  for (int i = 0; !folder && i < m.n_outputs && status == TIN_OK; i++)
    status = print_output(port_of(&m, true, i).name, tin_tuple_get(outputs, i));
  file_name *names = tin_allocate((size_t)m.n_outputs, sizeof *names);
  if (folder) status = names ? save_outputs(&m, outputs, folder, names) : TIN_ERR_MEMORY;
  tin_free(names);
  return status == TIN_OK ? 0 : report_failure();
}

const verb run_verb = {"run", "MODEL [NAME=]INPUT.npy...", "run an ONNX or compiled model once", run, 1, INT_MAX};
