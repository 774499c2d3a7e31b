/* The spellings of a device's name, and the one that the environment gives. */
#include "runtime/device.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* Names that tinygrad has had for what is one back end here. */
static const struct {
  const char *alias, *name;
} aliases[] = {{"CLANG", "CPU"}, {"LLVM", "CPU"}, {"NPY", "CPU"},      {"NULL", "CPU"},
               {"GPU", "CL"},    {"NV", "CUDA"},  {"PYTHON", "INTERP"}};

tn_device_spelling tn_spell_device(const char *name) {
  const char *rest = name + strcspn(name, ":@");
  for (const char *letter = name; letter < rest; letter++)
    if (*letter == '+') name = letter + 1; /* tinygrad's interface, as in "PCI+NV" */
  int length = (int)(rest - name);
  for (int i = 0; i < TN_COUNT(aliases); i++) {
    if (strncasecmp(aliases[i].alias, name, (size_t)length) != 0 || aliases[i].alias[length]) continue;
    name = aliases[i].name;
    length = (int)strlen(name);
    break;
  }
  bool names_renderer = rest[0] == ':' && isalpha((unsigned char)rest[1]) && rest[2]; /* tinygrad's, as in "CPU:LLVM" */
  if (names_renderer || strcmp(rest, ":0") == 0) rest = "";

  tn_device_spelling spelling;
  snprintf(spelling.text, sizeof spelling.text, "%.*s%s", length, name, rest);
  for (char *letter = spelling.text; *letter; letter++)
    if (*letter >= 'a' && *letter <= 'z') *letter += 'A' - 'a';
  return spelling;
}

const char *tin_device_spelling(const char *device) {
  static _Thread_local tn_device_spelling spelling;
  if (!device) return tin_device_name(NULL);
  spelling = tn_spell_device(device);
  return spelling.text;
}

static bool is_switched_on(const char *variable) {
  const char *value = getenv(variable);
  return value && strcmp(value, "1") == 0;
}

const char *tn_device_in_environment(void) {
  const char *name = getenv("DEV");
  if (name && name[0]) return name;
  for (int i = 0; (name = tin_backend_name(i)); i++)
    if (is_switched_on(name)) return name;
  for (int i = 0; i < TN_COUNT(aliases); i++)
    if (is_switched_on(aliases[i].alias)) return aliases[i].name;
  return NULL;
}
