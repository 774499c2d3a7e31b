/* The helpers that generated code calls, which are templates in the .inc files of each dialect's library.
 *
 * A template is a function or typedef that starts in the first column, and ends before the next blank line that is not
 * followed by an indented one. Its name is a stem, up to four arguments and a type: swap_$1_$V serves swap<4, f32x16>,
 * and exp_f32x$N is for float32 alone. These marks are filled in:
 *
 *   $V  the vector type, f32x16     $E  its element, f32           $N  its lanes
 *   $B  its bytes                   $W  the bits of an element     $F  1 for floats, else 0
 *   $M  the type of its masks       $I  signed integers like it    $R  what holds it in registers: narrow types widen
 *   $1  the first argument, to $4   $L  LANE(0), LANE(1), ...      $P, $S, $D, $X  suffixes of x86 instructions
 *
 * A name that ends in a marked type asks for that helper or type in turn. Any other helper is asked for with a mark in
 * front: $max_f32(a, b). */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "codegen/tree.h"

static const char shared[] = "SHARED ";

static const char *fill_mark(tn_writer *w, char mark, const tn_instance *of) {
  const char *element = of->element;
  int bits = (int)strtol(element + (*element != 0), NULL, 10), lanes = of->lanes;
  bool is_float = element[0] == 'f', is_unsigned = element[0] == 'u';
  const char *packed = bits == 64 ? "pd" : "ps", *width = bits == 64 ? "q" : bits == 32 ? "d" : bits == 16 ? "w" : "b";
  char *list = mark == 'L' ? NEW(char, 12 * lanes) : NULL;
  switch (mark) {
  case 'V': return tn_format(w, "%sx%d", element, lanes);
  case 'E': return element;
  case 'N': return tn_format(w, "%d", lanes);
  case 'B': return tn_format(w, "%d", bits / 8 * lanes);
  case 'W': return tn_format(w, "%d", bits);
  case 'F': return is_float ? "1" : "0";
  case 'M': return tn_format(w, "maskx%d", lanes);
  case 'I': return tn_format(w, "i%dx%d", bits, lanes);
  case 'R': return tn_format(w, "%sx%d", bits < 32 ? "i32" : element, lanes);
  case 'P': return packed;
  case 'S': return tn_format(w, "%s%s", is_unsigned ? "u" : "", is_float ? packed : width);
  case 'D': return width;
  case 'X': return tn_format(w, "%s%s", is_unsigned ? "zx" : "sx", width);
  case 'L':
    for (int lane = 0, at = 0; lane < lanes; lane++) at += sprintf(list + at, ", LANE(%d)", lane);
    return list + 2;
  case '0': return "$0"; /* an immediate in assembly */
  default: return mark >= '1' && mark <= '4' ? of->arguments[mark - '1'] : tn_format(w, "%c", mark);
  }
}

static void append(char *to, size_t size, const char *text, size_t length) {
  strncat(to, text, TN_MIN(length, size - strlen(to) - 1));
}

/* Asks for what a word of the template of `user` names, if that is a helper or a type. */
static void request_word(tn_writer *w, const char *word, const char *end, const tn_instance *user) {
  tn_instance wanted = {0};
  const char *type = end;
  while (type > word && type[-1] != '_') type--;
  if (word[0] == '$' && islower((unsigned char)word[1])) {
    bool has_type = type > word && end - type == 3 && strchr("fiu", *type) && strchr("36", type[1]);
    append(wanted.stem, sizeof wanted.stem, word + 1, (size_t)((has_type ? type - 1 : end) - word - 1));
    append(wanted.element, sizeof wanted.element, type, has_type ? 3 : 0);
    tn_request(w, &wanted);
    return;
  }
  char mark = end[-2] == '$' ? end[-1] : '\0';
  if (mark == 'N' && end - type > 3 && end[-3] == 'x')
    append(wanted.element, sizeof wanted.element, type, (size_t)(end - 3 - type));
  else if (end - type != 2 || !strchr(type > word ? "VMIRE" : "VMIR", mark))
    return;
  else if (mark == 'I')
    snprintf(wanted.element, sizeof wanted.element, "i%.2s", user->element + 1);
  else
    append(wanted.element, sizeof wanted.element,
           mark == 'M'                                               ? "mask"
           : mark == 'R' && strtol(user->element + 1, NULL, 10) < 32 ? "i32"
                                                                     : user->element,
           4);
  wanted.lanes = mark == 'E' ? 0 : user->lanes;
  int n_arguments = 0;
  for (const char *part = word, *next; part < type; part = next + 1) {
    next = strchr(part, '_');
    const char *text = *part == '$' ? fill_mark(w, part[1], user) : part;
    size_t length = *part == '$' ? strlen(text) : (size_t)(next - part);
    if (part > word && (n_arguments > 0 || *part == '$' || isdigit((unsigned char)*part))) {
      append(wanted.arguments[n_arguments++ % TN_COUNT(wanted.arguments)], sizeof *wanted.arguments, text, length);
      continue;
    }
    append(wanted.stem, sizeof wanted.stem, "_", part > word);
    append(wanted.stem, sizeof wanted.stem, text, length);
  }
  tn_request(w, &wanted);
}

static bool is_in_word(char c) { return c == '$' || tn_is_word_character(c); }

static const char *end_of_word(const char *at) {
  while (is_in_word(*at)) at++;
  return at;
}

/* Asks for what a stretch of a template needs. */
static void request_marked(tn_writer *w, const char *from, const char *end, const tn_instance *user) {
  for (const char *word; (word = memchr(from, '$', (size_t)(end - from))); from = end_of_word(word)) {
    while (word > from && is_in_word(word[-1])) word--;
    request_word(w, word, end_of_word(word), user);
  }
}

static void fill(tn_writer *w, tn_text *out, const char *from, const char *end, const tn_instance *of) {
  for (const char *mark; (mark = memchr(from, '$', (size_t)(end - from))); from = mark + 2) {
    const char *text = fill_mark(w, mark[1], of);
    tn_text_add_bytes(out, from, (size_t)(mark - from));
    tn_text_add_bytes(out, text, strlen(text));
  }
  tn_text_add_bytes(out, from, (size_t)(end - from));
}

void tn_expand(tn_writer *w, tn_text *out, const char *text) {
  request_marked(w, text, text + strlen(text), &(tn_instance){0});
  fill(w, out, text, text + strlen(text), &(tn_instance){0});
}

static bool starts_with_name(const char *text, const char *name) {
  size_t length = strlen(name);
  return strncmp(text, name, length) == 0 && (text[length] == '(' || text[length] == ';');
}

/* Looks for the first template whose name is `exact` or `general`, which both start with `stem`. */
static bool find_template(const tn_syntax *syntax, const char *stem, const char *exact, const char *general,
                          tn_helper *helper) {
  for (const char *const *file = syntax->library; *file; file++)
    for (const char *at = *file; (at = strstr(at, *stem ? stem : general)); at++) {
      if ((at[-1] != ' ' && at[-1] != '*') || (!starts_with_name(at, exact) && !starts_with_name(at, general)))
        continue;
      const char *line = at, *after = end_of_word(at);
      while (line > *file && line[-1] != '\n') line--;
      if (!isalpha((unsigned char)*line) || memchr(line, '{', (size_t)(at - line))) continue;
      const char *end = strstr(line, "\n\n");
      while (end && end[2] == ' ') end = strstr(end + 2, "\n\n");
      helper->start = line, helper->title = at, helper->end = end ? end + 1 : line + strlen(line);
      helper->is_shared = strncmp(line, shared, strlen(shared)) == 0;
      helper->n_parameters = strncmp(after, "(void)", 6) != 0;
      for (; *after != ';' && *after != '{'; after++) helper->n_parameters += *after == ',';
      return true;
    }
  return false;
}

/* The end of what a file has of a helper, which for a pointer to it is only its signature. */
static bool is_linked(const tn_writer *w, const tn_helper *helper) { return helper->is_shared && !w->defines_shared; }
static const char *end_of(const tn_writer *w, const tn_helper *helper) {
  return is_linked(w, helper) ? strstr(helper->title, " {") : helper->end;
}

static const tn_helper *find_helper(const tn_unit *unit, const tn_instance *instance) {
  for (int i = 0; i < unit->helpers.count; i++)
    if (memcmp(&unit->helpers.at[i].instance, instance, sizeof *instance) == 0) return &unit->helpers.at[i];
  return NULL;
}

const tn_helper *tn_request(tn_writer *w, const tn_instance *instance) {
  const tn_helper *known = find_helper(w->unit, instance);
  if (known) return known;
  tn_helper helper = {*instance};
  const char *element = instance->element, *stem = instance->stem;
  for (int i = 0; i < TN_COUNT(instance->arguments) && *instance->arguments[i]; i++)
    stem = tn_format(w, "%s_$%d", stem, i + 1);
  if (*stem && *element) stem = tn_format(w, "%s_", stem);
  const char *exact = tn_format(w, "%s%s%s", stem, element, instance->lanes ? "x$N" : "");
  const char *general = tn_format(w, "%s%s", stem, !instance->lanes ? "$E" : *element == 'm' ? "$M" : "$V");
  for (const char *at = exact; *at; at += 1 + (*at == '$'))
    append(helper.name, sizeof helper.name, *at == '$' ? fill_mark(w, at[1], instance) : at, *at == '$' ? SIZE_MAX : 1);
  if (!find_template(w->syntax, stem, exact, *element ? general : exact, &helper))
    tn_give_up(w, tin_fail(TIN_ERR_COMPILE, "the library of kernels has no helper %s", helper.name));

  request_marked(w, helper.start, helper.title, instance);
  request_marked(w, end_of_word(helper.title), end_of(w, &helper), instance);
  if (!TN_PUSH(&w->unit->helpers, helper)) tn_give_up(w, TIN_ERR_MEMORY);
  return &w->unit->helpers.at[w->unit->helpers.count - 1];
}

/* Prints a helper under the name that `format` makes of its own. */
static void print_helper(tn_writer *w, const tn_helper *helper, const char *format, bool is_global) {
  tn_text *out = &w->unit->text;
  fill(w, out, helper->start + (is_global ? strlen(shared) : 0), helper->title, &helper->instance);
  tn_text_add(out, format, helper->name);
  fill(w, out, end_of_word(helper->title), end_of(w, helper), &helper->instance);
}

static void build_shared_helper(tn_writer *w, const void *subject) {
  const tn_helper *helper = subject;
  request_marked(w, helper->start, helper->title, &helper->instance);
  request_marked(w, end_of_word(helper->title), helper->end, &helper->instance);
  w->defines_shared = true;
  print_helper(w, helper, "%s_0", true);
}

tin_status tn_write_shared_helper(tn_unit *unit, const tn_helper *helper) {
  return tn_write_unit(&(tn_writer){&tn_syntaxes[TN_DIALECT_C]}, build_shared_helper, helper, unit);
}

static void build_prelude(tn_writer *w, const void *subject) {
  const tn_unit *unit = subject;
  const tn_syntax *syntax = w->syntax;
  tn_text_add(&w->unit->text, "#define HELPER %s\n#define GLOBAL %s\n#define LOCAL %s\n#define BARRIER() %s\n%s%s\n",
              syntax->helper, syntax->spaces[TN_GLOBAL], syntax->spaces[TN_LOCAL], syntax->barrier, syntax->preamble[0],
              syntax->preamble[1]);
  for (int i = 0; w->defines_shared && i < unit->helpers.count; i++) tn_request(w, &unit->helpers.at[i].instance);
  if (w->defines_shared) unit = w->unit;
  for (const tn_helper *helper = unit->helpers.at; helper && helper < unit->helpers.at + unit->helpers.count;
       helper++) {
    print_helper(w, helper, is_linked(w, helper) ? "(*%s)" : "%s", is_linked(w, helper));
    if (is_linked(w, helper)) tn_text_add(&w->unit->text, ";\n");
  }
}

tin_status tn_write_file(tn_text *file, tn_dialect dialect, const tn_unit *unit, bool links_shared) {
  tn_unit prelude = {0};
  if (unit->text.failed) return TIN_ERR_MEMORY;
  TN_TRY(tn_write_unit(&(tn_writer){&tn_syntaxes[dialect], .defines_shared = !links_shared}, build_prelude, unit,
                       &prelude));
  tn_text_add(file, "%s\n%s", prelude.text.at, unit->text.at ? unit->text.at : "");
  tn_unit_free(&prelude);
  return file->failed ? TIN_ERR_MEMORY : TIN_OK;
}

void tn_unit_append(tn_unit *unit, const tn_unit *more) {
  tn_text_add(&unit->text, "%s\n", more->text.at);
  for (int i = 0; i < more->helpers.count; i++)
    if (!find_helper(unit, &more->helpers.at[i].instance) && !TN_PUSH(&unit->helpers, more->helpers.at[i]))
      unit->text.failed = true;
}

void tn_unit_free(tn_unit *unit) {
  tn_text_free(&unit->text);
  tn_free(unit->helpers.at);
  *unit = (tn_unit){0};
}

void tn_digest_library(tn_digest *digest, tn_dialect dialect) {
  const tn_syntax *syntax = &tn_syntaxes[dialect];
  tn_digest_bytes(digest, TIN_VERSION, sizeof TIN_VERSION);
  for (int i = 0; i < 2; i++) tn_digest_bytes(digest, syntax->preamble[i], strlen(syntax->preamble[i]));
  for (const char *const *file = syntax->library; *file; file++) tn_digest_bytes(digest, *file, strlen(*file));
}
