/* The verbs of the tinsmith command. Each has a file, and a row in main.c. */
#ifndef CLI_VERBS_H
#define CLI_VERBS_H

#include <stdbool.h>
#include <stdint.h>

#include "tinsmith/core.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
/* Returns early with the status of a call that failed. */
#define TRY(call)                                                                                                      \
  do {                                                                                                                 \
    tin_status status_ = (call);                                                                                       \
    if (status_ != TIN_OK) return status_;                                                                             \
  } while (0)

typedef struct verb {
  const char *name, *operands, *summary; /* as the help shows them */
  int (*run)(int argc, char **argv);     /* gets the arguments from the verb on, and returns the exit status */
  int least_operands, most_operands;
} verb;

extern const verb devices_verb, inspect_verb, run_verb, bench_verb, compile_verb, export_verb, chat_verb, generate_verb;

typedef struct text_list {
  const char *at[64];
  int count;
} text_list;

/* A long option, and where its value goes: exactly one of the pointers is set. */
typedef struct verb_option {
  const char *name, *value_name, *help; /* a flag has no `value_name` */
  bool *flag;
  int64_t *integer;
  double *real;
  const char **text;
  text_list *texts; /* for an option that may be repeated */
  int64_t least;    /* of an integer */
} verb_option;

/* Stores the options among the arguments, and returns the operands, which end in NULL. Exits after --help, and with
 * status 2 after a mistake. */
char **parse_options(const verb *v, const verb_option *options, int n_options, int argc, char **argv);
/* Reports a mistake in the arguments, and exits with status 2. */
_Noreturn void usage_error(const verb *v, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Reports the library's latest failure, and returns the exit status 1. */
int report_failure(void);
/* Makes a folder, and those above it. */
tin_status make_folders(const char *path);
/* Prints what an ONNX or compiled model declares, and returns the exit status. */
int inspect_model(const char *path);

#endif
