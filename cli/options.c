/* The options of a verb, and its help, from one table. */
#include "tinsmith.h"

#include <errno.h>
#include <getopt.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "verbs.h"

enum { MOST_OPTIONS = 32, FIRST_OPTION = 256, HELP_COLUMN = 28 };

void usage_error(const verb *v, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fprintf(stderr, "tinsmith %s: ", v->name);
  vfprintf(stderr, format, arguments);
  fprintf(stderr, "\nUsage: tinsmith %s %s\n`tinsmith %s --help` says more.\n", v->name, v->operands, v->name);
  va_end(arguments);
  exit(2);
}

int report_failure(void) {
  fprintf(stderr, "tinsmith: %s\n", tin_error_message());
  return 1;
}

tin_status make_folders(const char *path) {
  char part[PATH_MAX];
  for (size_t length = 1; length <= strlen(path) && length < sizeof part; length++) {
    if (path[length] && path[length] != '/') continue;
    snprintf(part, sizeof part, "%.*s", (int)length, path);
    if (mkdir(part, 0777) != 0 && errno != EEXIST) return tin_fail(TIN_ERR_IO, "cannot make the folder %s: %m", part);
  }
  return *path ? TIN_OK : tin_fail(TIN_ERR_VALUE, "the folder's name is empty");
}

static _Noreturn void print_help(const verb *v, const verb_option *options, int n_options) {
  printf("Usage: tinsmith %s %s\n  %s\n%s", v->name, v->operands, v->summary, n_options ? "\n" : "");
  for (int i = 0; i < n_options; i++) {
    int width = printf("  --%s %s", options[i].name, options[i].value_name ? options[i].value_name : "");
    printf("%*s%s\n", width < HELP_COLUMN ? HELP_COLUMN - width : 1, "", options[i].help);
  }
  exit(0);
}

static void store(const verb *v, const verb_option *option, const char *value) {
  char *end = NULL;
  errno = 0;
  if (option->flag)
    *option->flag = true;
  else if (option->text)
    *option->text = value;
  else if (option->integer)
    *option->integer = strtoll(value, &end, 10);
  else if (option->real)
    *option->real = strtod(value, &end);
  else if (option->texts->count < COUNT(option->texts->at))
    option->texts->at[option->texts->count++] = value;
  else
    usage_error(v, "--%s is given over %d times", option->name, COUNT(option->texts->at));

  bool is_malformed = end && (end == value || *end || errno);
  if (option->integer && (is_malformed || *option->integer < option->least))
    usage_error(v, "--%s takes an integer from %lld on, not \"%s\"", option->name, (long long)option->least, value);
  if (is_malformed) usage_error(v, "--%s takes a number, not \"%s\"", option->name, value);
}

char **parse_options(const verb *v, const verb_option *options, int n_options, int argc, char **argv) {
  struct option table[MOST_OPTIONS + 2] = {{"help", no_argument, NULL, 'h'}};
  for (int i = 0; i < n_options && i < MOST_OPTIONS; i++)
    table[i + 1] =
        (struct option){options[i].name, options[i].flag ? no_argument : required_argument, NULL, FIRST_OPTION + i};

  int output = 0; /* which may also be -o */
  while (output < n_options && strcmp(options[output].name, "output") != 0) output++;

  for (int found; (found = getopt_long(argc, argv, output < n_options ? ":ho:" : ":h", table, NULL)) != -1;) {
    if (found == 'o') found = FIRST_OPTION + output;
    if (found == 'h') print_help(v, options, n_options);
    if (found == ':') usage_error(v, "%s needs a value", argv[optind - 1]);
    if (found == '?' && optopt > 0 && optopt < FIRST_OPTION)
      usage_error(v, "there is no option -%c; put -- before an operand that starts with a dash", optopt);
    if (found == '?') usage_error(v, "there is no option %s", argv[optind - 1]);
    store(v, &options[found - FIRST_OPTION], optarg);
  }
  if (argc - optind < v->least_operands) usage_error(v, "an operand is missing");
  if (argc - optind > v->most_operands)
    usage_error(v, "\"%s\" is one operand too many", argv[optind + v->most_operands]);
  return argv + optind;
}
