/* The tinsmith command. */
#include "tinsmith.h"

#include <stdio.h>
#include <string.h>

#include "verbs.h"

static const verb *const verbs[] = {
    &devices_verb, &inspect_verb, &run_verb,  &bench_verb,
#ifdef TINSMITH_MODELS
    &compile_verb, &export_verb,  &chat_verb, &generate_verb,
#endif
};

enum { SUMMARY_COLUMN = 51 };

static void print_usage(FILE *file) {
  for (int i = 0; i < COUNT(verbs); i++) {
    int width = fprintf(file, "%s tinsmith %s %s", i ? "      " : "Usage:", verbs[i]->name, verbs[i]->operands);
    fprintf(file, "%*s%s\n", width < SUMMARY_COLUMN ? SUMMARY_COLUMN - width : 1, "", verbs[i]->summary);
  }
  fputs("       tinsmith VERB --help\n       tinsmith --version\n", file);
}

int main(int argc, char **argv) {
  const char *first = argc > 1 ? argv[1] : "";
  for (int i = 0; i < COUNT(verbs); i++) {
    if (strcmp(first, verbs[i]->name) != 0) continue;
    tin_scope scope = tin_scope_begin();
    int status = verbs[i]->run(argc - 1, argv + 1);
    tin_scope_end(scope);
    return status;
  }
  if (strcmp(first, "--version") == 0) return puts("tinsmith " TIN_VERSION) < 0;
  bool is_asked = strcmp(first, "--help") == 0;
  print_usage(is_asked ? stdout : stderr);
  return is_asked ? 0 : 2;
}
