/* `tinsmith compile` makes an ONNX model one file of kernels and weights. */
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "../model.h"
#include "tinsmith/models/onnx.h"

static bool is_same_file(const char *a, const char *b) {
  struct stat first, second;
  return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
         first.st_ino == second.st_ino;
}

static int compile(int argc, char **argv) {
  const char *output = NULL, *cpu = NULL;
  text_list axes = {0};
  int64_t threads = 0;
  const verb_option options[] = {
      {"output", "FILE", "by default the model's name with .tin, in this folder", .text = &output},
      {"axis", "NAME=SIZES", "a size, LEAST:MOST, or several such as 1,2:64. By default 1:1024", .texts = &axes},
      {"cpu", "LIST", "of avx512, avx2, neon and portable; by default all for this architecture", .text = &cpu},
      {"threads", "N", "to tune for, by default as many as here. Any number can run it", .integer = &threads,
       .least = 1},
  };
  const char *path = parse_options(&compile_verb, options, COUNT(options), argc, argv)[0];
  char named[PATH_MAX];
  const char *base = strrchr(path, '/') ? strrchr(path, '/') + 1 : path, *dot = strrchr(base, '.');
  snprintf(named, sizeof named, "%.*s.tin", (int)(dot && dot > base ? dot - base : NAME_MAX), base);
  if (!output) output = named;
  if (is_same_file(path, output)) usage_error(&compile_verb, "the output %s is the model itself", output);
  if (tin_is_compiled_file(path)) usage_error(&compile_verb, "%s is already compiled", path);

  tin_onnx *onnx = tin_device_set_default("CPU") == TIN_OK ? tin_onnx_load(path, NULL) : NULL;
  if (tin_onnx_compile(onnx, output, axes.at, axes.count, cpu, threads < INT_MAX ? (int)threads : INT_MAX) != TIN_OK)
    return report_failure();
  printf("wrote %s\n", output);
  return inspect_model(output);
}

const verb compile_verb = {"compile", "MODEL.onnx", "make one file that runs with no compiler", compile, 1, 1};
