/* A program that the build runs, and no part of the library: `write_prebuilt SET FILE` writes the source of the usual
 * shared helpers for one of the named sets, and their table. */
#include <stdio.h>
#include <string.h>

#include "backend/cpu/named_sets.h"

static tin_status write_source(const tn_named_set *set, tn_text *source) {
  tn_unit unit = {0};
  TN_TRY(tn_cpu_usual_helpers(&set->cpu, &unit));
  tin_status status = tn_write_file(source, TN_DIALECT_C, &unit, false);
  tn_text_add(source, "const struct tn_prebuilt { const char *name; void (*function)(void); } tn_prebuilt_%s[] = {\n",
              set->name);
  for (int i = 0; i < unit.helpers.count; i++) {
    const char *name = unit.helpers.at[i].name;
    if (unit.helpers.at[i].is_shared) tn_text_add(source, "  {\"%s\", (void (*)(void))%s},\n", name, name);
  }
  tn_text_add(source, "  {0}};\n");
  tn_unit_free(&unit);
  return source->failed ? TIN_ERR_MEMORY : status;
}

int main(int argc, char **argv) {
  for (int i = 0; argc == 3 && i < TN_N_NAMED_SETS; i++) {
    if (strcmp(tn_named_sets[i].name, argv[1]) != 0) continue;
    tn_text source = {0};
    if (write_source(&tn_named_sets[i], &source) != TIN_OK) {
      fprintf(stderr, "%s\n", tin_error_message());
      return 1;
    }
    FILE *file = fopen(argv[2], "w");
    bool is_written = file && fputs(source.at, file) >= 0;
    if (file && fclose(file) != 0) is_written = false;
    if (!is_written) perror(argv[2]);
    tn_text_free(&source);
    return !is_written;
  }
  fputs("usage: write_prebuilt SET FILE\n", stderr);
  return 2;
}
