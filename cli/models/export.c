/* `tinsmith export` writes an ONNX model as standalone C. */
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "../model.h"
#include "tinsmith/models/onnx.h"

static bool is_set(const text_list *axes, const char *name) {
  for (int i = 0; i < axes->count; i++)
    if (strncmp(axes->at[i], name, strlen(name)) == 0 && axes->at[i][strlen(name)] == '=') return true;
  return false;
}

static bool has_axis(const tin_onnx *onnx, int input, int n_axes, const char *name) {
  for (int axis = 0; axis < n_axes; axis++) {
    const char *own = tin_onnx_axis_name(onnx, input, axis);
    if (own && strcmp(own, name) == 0) return true;
  }
  return false;
}

static void tell_of_fixed_axes(const tin_onnx *onnx, const text_list *axes) {
  for (int i = 0; i < tin_onnx_input_count(onnx); i++)
    for (int axis = 0; axis < tin_onnx_input(onnx, i)->rank; axis++) {
      const char *name = tin_onnx_axis_name(onnx, i, axis);
      bool is_new = name && !is_set(axes, name) && !strchr(name, '+');
      for (int j = 0; is_new && j <= i; j++) is_new = !has_axis(onnx, j, j < i ? TIN_MAX_RANK : axis, name);
      if (!is_new) continue;
      printf("The axis ");
      print_safely(name, PATH_MAX);
      printf(" is fixed at 1. For other sizes, pass --axis NAME=LEAST:MOST.\n");
    }
}

static int export(int argc, char **argv) {
  const char *folder = ".", *name = "model", *cpu = NULL;
  text_list axes = {0};
  int64_t threads = 0;
  const verb_option options[] = {
      {"folder", "FOLDER", "where the three files go", .text = &folder},
      {"output", "FOLDER", "the same", .text = &folder},
      {"name", "NAME", "of the files and the C function, by default model", .text = &name},
      {"axis", "NAME=SIZES", "a size or LEAST:MOST for a dynamic axis. By default 1", .texts = &axes},
      {"cpu", "LIST", "of avx512, avx2, neon and portable; by default all, chosen at run time", .text = &cpu},
      {"threads", "N", "to split the work for, by default as many as here", .integer = &threads, .least = 1},
  };
  const char *path = parse_options(&export_verb, options, COUNT(options), argc, argv)[0];
  if (tin_is_compiled_file(path))
    usage_error(&export_verb, "%s is compiled; export the ONNX file that it came from", path);
  tin_onnx *onnx = tin_device_set_default("CPU") == TIN_OK ? tin_onnx_load(path, NULL) : NULL;
  if (!onnx || make_folders(folder) != TIN_OK ||
      tin_onnx_export(onnx, folder, name, axes.at, axes.count, cpu, threads < INT_MAX ? (int)threads : INT_MAX) !=
          TIN_OK)
    return report_failure();
  tell_of_fixed_axes(onnx, &axes);
  printf("wrote %s/%s.c, %s.h and %s.weights\n", folder, name, name, name);
  return 0;
}

const verb export_verb = {"export", "MODEL.onnx", "write a model as C that needs no library", export, 1, 1};
