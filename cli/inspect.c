/* `tinsmith inspect`. Text from the file is printed as JSON spells it, so it stays on its line and cannot steer the
 * terminal. */
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "model.h"

#ifdef TINSMITH_MODELS
#include "tinsmith/models/onnx.h"
#endif

enum { MOST_CHARACTERS = 100, MOST_ITEMS = 6 };

static void print_value(const json_t *value) {
  char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(7));
  if (!text) return;
  int length = (int)strnlen(text, MOST_CHARACTERS);
  while ((text[length] & 0xc0) == 0x80) length++; /* finish the character */
  printf("%.*s%s", length, text, text[length] ? "..." : "");
  free(text);
}

static void print_name(const char *name) {
  json_t *string = json_string(name);
  char *quoted = json_dumps(string, JSON_ENCODE_ANY);
  if (quoted) printf("  %-44.*s ", (int)strlen(quoted) - 2, quoted + 1);
  free(quoted);
  json_decref(string);
}

static void print_long_array(const json_t *array) {
  for (size_t i = 0; i < MOST_ITEMS; i++) {
    printf(i ? ", " : "[");
    print_value(json_array_get(array, i));
  }
  printf(", ...] (%zu items)", json_array_size(array));
}

static void print_metadata(const char *text) {
  json_t *metadata = json_loads(text, JSON_ALLOW_NUL, NULL), *value;
  const char *key;
  if (json_object_size(metadata) > 0) printf("metadata\n");
  json_object_foreach(metadata, key, value) {
    print_name(key);
    (json_array_size(value) > MOST_ITEMS ? print_long_array : print_value)(value);
    printf("\n");
  }
  json_decref(metadata);
}

static bool print_tensors(tin_archive *archive) {
  double values = 0, bytes = 0;
  printf("tensors\n");
  for (int i = 0; i < tin_archive_count(archive); i++) {
    tin_scope scope = tin_scope_begin();
    const char *name = tin_archive_name(archive, i);
    tin_tensor *stored = tin_archive_get_stored(archive, name); /* NULL for a type whose size is unknown */
    if (!stored && tin_error_kind() != TIN_ERR_UNSUPPORTED) return false;
    int rank;
    const tin_dim *shape = tin_archive_shape(archive, name, &rank);
    long long count = 1;
    print_name(name);
    printf("%-8s (", tin_archive_type(archive, name));
    for (int axis = 0; axis < rank; axis++) {
      printf("%s%lld", axis ? ", " : "", (long long)shape[axis]);
      count *= shape[axis];
    }
    printf(")\n");
    values += (double)count;
    if (stored) bytes += (double)tin_numel(stored) * tin_dtype_size(tin_dtype_of(stored));
    tin_scope_end(scope);
  }
  printf("%d tensors, %.0f values, %.1f MB\n", tin_archive_count(archive), values, bytes / 1e6);
  return true;
}

static void print_entry(int position, const char *key, const char *value) {
  printf("%s  ", position ? "" : "metadata\n");
  int width = print_safely(key, MOST_CHARACTERS);
  printf("%*s ", width < 32 ? 32 - width : 0, "");
  print_safely(value, MOST_CHARACTERS);
  printf("\n");
}

static void print_compiled(const tin_compiled *compiled) {
  const char *text, *chosen = tin_compiled_chosen_set(compiled);
  for (int i = 0; (text = tin_compiled_metadata_key(compiled, i)); i++)
    print_entry(i, text, tin_compiled_metadata(compiled, text));
  printf("instruction sets\n");
  for (int i = 0; (text = tin_compiled_instruction_set(compiled, i)); i++) {
    printf("  ");
    print_safely(text, MOST_CHARACTERS);
    printf("%s\n", text == chosen ? ", which runs here" : "");
  }
}

#ifdef TINSMITH_MODELS
static void print_onnx(const tin_onnx *onnx) {
  const char *key;
  for (int i = 0; (key = tin_onnx_metadata_key(onnx, i)); i++) print_entry(i, key, tin_onnx_metadata(onnx, key));
  double values = 0;
  for (int i = 0; i < tin_onnx_weight_count(onnx); i++) values += (double)tin_numel(tin_onnx_weights(onnx)[i]);
  printf("%d float weights, %.0f values\n", tin_onnx_weight_count(onnx), values);
}
#endif

int inspect_model(const char *path) {
  model m;
  if (tin_device_set_default("CPU") != TIN_OK) return report_failure();
  if (!open_model(&m, path, false)) return 1;
  print_ports(&m);
  if (m.compiled) print_compiled(m.compiled);
#ifdef TINSMITH_MODELS
  if (m.onnx) print_onnx(m.onnx);
#endif
  return 0;
}

/* ONNX has no magic word. A file starts with its first field, the version of the format, and then another field. */
static bool looks_like_onnx(const char *path) {
  const char *dot = strrchr(path, '.');
  if (dot && strcasecmp(dot, ".onnx") == 0) return true;
  unsigned char start[9] = {0};
  struct stat about;
  FILE *file = stat(path, &about) == 0 && S_ISREG(about.st_mode) ? fopen(path, "rb") : NULL;
  bool is_read = file && fread(start, sizeof start, 1, file) == 1;
  if (file) fclose(file);
  return is_read && start[0] == 8 && start[2] != 0 && start[8] != '{';
}

static int inspect(int argc, char **argv) {
  const char *path = parse_options(&inspect_verb, NULL, 0, argc, argv)[0];
  if (tin_is_compiled_file(path) || looks_like_onnx(path)) return inspect_model(path);
  tin_archive *archive = tin_archive_map(path);
  const char *metadata = tin_archive_metadata(archive);
  if (metadata) print_metadata(metadata);
  return metadata && print_tensors(archive) ? 0 : report_failure();
}

const verb inspect_verb = {"inspect", "FILE", "describe an ONNX, compiled, safetensors or GGUF file", inspect, 1, 1};
