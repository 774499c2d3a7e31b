/* The helpers that generated code calls, which are templates in the .inc files of each dialect's library.
 *
 * A template is a function or typedef that starts in the first column, and ends with that line or else with a brace in
 * that column. Its name is a stem, up to four arguments, of which the first is a number, and a type: swap_$1_$V serves
 * swap<4, f32x16>, and exp_f32x$N is for float32 alone. These marks are filled in:
 *
 *   $V  the vector type, f32x16     $E  its element, f32           $N  its lanes
 *   $B  its bytes                   $W  the bits of an element     $F  1 for floats, else 0
 *   $M  the type of its masks       $I  signed integers like it    $R  what holds it in registers: narrow types widen
 *   $H  twice its lanes             $$  a dollar sign              $P, $S, $D, $X  suffixes of x86 instructions
 *   $1  the first argument, to $4
 *   $L{...}  a list with that text for each lane, in which $# is the lane's number: $L{$# * 2} is 0 * 2, 1 * 2, ...
 *
 * A name that ends in a marked type asks for that helper or type in turn. Any other helper is asked for with a mark in
 * front: $max_f32(a, b). */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "codegen/tree.h"

static const char shared[] = "SHARED ";

/* The parameters that a helper's name gives its template. */
typedef struct binding {
  const char *stem; /* swap_$1_ */
  const char *arguments[4], *element;
  int lanes, lane;
} binding;

static binding parse_name(tn_writer *w, const char *name) {
  binding of = {""};
  char *part = strcpy(NEW(char, strlen(name) + 1), name), *end;
  for (int n = 0; (end = strchr(part, '_')); part = end + 1) {
    *end = '\0';
    bool is_argument = (n > 0 || isdigit((unsigned char)*part)) && n < TN_COUNT(of.arguments);
    if (is_argument) of.arguments[n++] = part;
    of.stem = is_argument ? tn_format(w, "%s$%d_", of.stem, n) : tn_format(w, "%s%s_", of.stem, part);
  }
  of.element = part;
  if ((end = strchr(part, 'x')) && (of.lanes = (int)strtol(end + 1, NULL, 10))) *end = '\0';
  return of;
}

static const char *fill_mark(tn_writer *w, char mark, const binding *of) {
  const char *element = of->element;
  int bits = (int)strtol(element + (*element != 0), NULL, 10), lanes = of->lanes;
  bool is_float = element[0] == 'f', is_unsigned = element[0] == 'u';
  const char *packed = bits == 64 ? "pd" : "ps", *width = bits == 64 ? "q" : bits == 32 ? "d" : bits == 16 ? "w" : "b";
  switch (mark) {
  case 'V': return tn_format(w, "%sx%d", element, lanes);
  case 'E': return element;
  case 'N': return tn_format(w, "%d", lanes);
  case 'H': return tn_format(w, "%d", 2 * lanes);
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
  case '#': return tn_format(w, "%d", of->lane);
  default: return mark >= '1' && mark <= '4' ? of->arguments[mark - '1'] : tn_format(w, "%c", mark);
  }
}

static void fill(tn_writer *w, const char *from, const char *end, const binding *of) {
  for (const char *mark; (mark = memchr(from, '$', (size_t)(end - from)));) {
    tn_text_add_bytes(&w->unit->text, from, (size_t)(mark - from));
    from = mark[1] == 'L' ? strchr(mark, '}') + 1 : mark + 2;
    const char *text = mark[1] == 'L' ? "" : fill_mark(w, mark[1], of);
    tn_text_add_bytes(&w->unit->text, text, strlen(text));
    for (binding each = *of; mark[1] == 'L' && each.lane < of->lanes; each.lane++) {
      if (each.lane > 0) tn_text_add(&w->unit->text, ", ");
      fill(w, mark + 3, from - 1, &each);
    }
  }
  tn_text_add_bytes(&w->unit->text, from, (size_t)(end - from));
}

static bool is_in_word(char c) { return c == '$' || tn_is_word_character(c); }

static const char *end_of_word(const char *at) {
  while (is_in_word(*at)) at++;
  return at;
}

/* Asks for the helpers and types that a stretch of a template marks. */
static void request_marked(tn_writer *w, const char *from, const char *end, const binding *of) {
  for (const char *word; (word = memchr(from, '$', (size_t)(end - from)));) {
    while (word > from && is_in_word(word[-1])) word--;
    from = end_of_word(word);
    bool ends_in_type = from[-2] == '$' && (strchr("VMIR", from[-1]) || (strchr("NHB", from[-1]) && from[-3] == 'x') ||
                                            (from[-1] == 'E' && from[-3] == '_'));
    if (!ends_in_type && !(*word == '$' && islower((unsigned char)word[1]))) continue;
    char name[2 * sizeof(tn_helper)] = "", *last = name;
    for (; word < from && last < name + sizeof(tn_helper); word++)
      last = stpcpy(last, *word == '$' ? fill_mark(w, *++word, of) : (char[]){*word, 0});
    tn_request(w, name);
  }
}

void tn_expand(tn_writer *w, const char *text) {
  request_marked(w, text, text + strlen(text), &(binding){.element = ""});
  fill(w, text, text + strlen(text), &(binding){.element = ""});
}

static bool starts_with_name(const char *text, const char *name) {
  size_t length = strlen(name);
  return strncmp(text, name, length) == 0 && (text[length] == '(' || text[length] == ';');
}

/* Looks for the first template of the stem that is for this very element type, or for any. */
static bool find_template(tn_writer *w, const binding *of, tn_helper *helper) {
  const char *exact = tn_format(w, "%s%s%s", of->stem, of->element, of->lanes ? "x$N" : "");
  const char *general = tn_format(w, "%s%s", of->stem, !of->lanes ? "$E" : *of->element == 'm' ? "$M" : "$V");
  for (const char *const *file = w->syntax->library; *file; file++)
    for (const char *at = *file; (at = strstr(at, *of->stem ? of->stem : general)); at++) {
      if ((at[-1] != ' ' && at[-1] != '*') || (!starts_with_name(at, exact) && !starts_with_name(at, general)))
        continue;
      const char *line = at, *after = end_of_word(at);
      while (line > *file && line[-1] != '\n') line--;
      if (!isalpha((unsigned char)*line) || memchr(line, '{', (size_t)(at - line))) continue;
      const char *end = strchr(line, '\n');
      helper->start = line;
      helper->title = at;
      helper->end = end[-1] == '}' || end[-1] == ';' ? end + 1 : strstr(line, "\n}\n") + 3;
      helper->is_shared = strncmp(line, shared, strlen(shared)) == 0;
      helper->n_parameters = strncmp(after, "(void)", 6) != 0;
      for (; *after != ';' && *after != '{'; after++) helper->n_parameters += *after == ',';
      return true;
    }
  return false;
}

static bool is_linked(const tn_writer *w, const tn_helper *helper) { return helper->is_shared && !w->defines_shared; }

static const tn_helper *find_helper(const tn_unit *unit, const char *name) {
  for (int i = 0; i < unit->helpers.count; i++)
    if (strcmp(unit->helpers.at[i].name, name) == 0) return &unit->helpers.at[i];
  return NULL;
}

const tn_helper *tn_request(tn_writer *w, const char *name) {
  const tn_helper *known = find_helper(w->unit, name);
  if (known) return known;
  tn_helper helper = {0};
  binding of = parse_name(w, name);
  if (strlen(name) >= sizeof helper.name || !find_template(w, &of, &helper))
    tn_give_up(w, tin_fail(TIN_ERR_COMPILE, "the library of kernels has no helper %s", name));
  strcpy(helper.name, name);
  request_marked(w, helper.start, helper.title, &of);
  request_marked(w, end_of_word(helper.title), is_linked(w, &helper) ? strstr(helper.title, " {") : helper.end, &of);
  if (!TN_PUSH(&w->unit->helpers, helper)) tn_give_up(w, TIN_ERR_MEMORY);
  return &w->unit->helpers.at[w->unit->helpers.count - 1];
}

/* Prints a template from `start` to `end`, under the name that `format` makes of the helper's. */
static void print_helper(tn_writer *w, const tn_helper *helper, const char *start, const char *format,
                         const char *end) {
  binding of = parse_name(w, helper->name);
  fill(w, start, helper->title, &of);
  tn_text_add(&w->unit->text, format, helper->name);
  fill(w, end_of_word(helper->title), end, &of);
}

static void build_shared_helper(tn_writer *w, const void *subject) {
  const tn_helper *helper = subject;
  binding of = parse_name(w, helper->name);
  request_marked(w, helper->start, helper->title, &of);
  request_marked(w, end_of_word(helper->title), helper->end, &of);
  print_helper(w, helper, helper->start + strlen(shared), "%s_0", helper->end);
}

tin_status tn_write_shared_helper(tn_unit *unit, const tn_helper *helper) {
  return tn_write_unit(&(tn_writer){&tn_syntaxes[TN_DIALECT_C]}, build_shared_helper, helper, unit);
}

static void build_helpers(tn_writer *w, const void *subject) {
  const tn_unit *unit = subject;
  for (int i = 0; w->defines_shared && i < unit->helpers.count; i++) tn_request(w, unit->helpers.at[i].name);
  if (w->defines_shared) unit = w->unit;
  for (int i = 0; i < unit->helpers.count; i++) {
    const tn_helper *helper = &unit->helpers.at[i];
    if (is_linked(w, helper)) {
      print_helper(w, helper, helper->start + strlen(shared), "(*%s)", strstr(helper->title, " {"));
      tn_text_add(&w->unit->text, ";\n");
    } else {
      print_helper(w, helper, helper->start, "%s", helper->end);
    }
  }
}

static void build_prelude(tn_writer *w, const void *subject) {
  const tn_syntax *syntax = w->syntax;
  tn_text_add(&w->unit->text, "#define HELPER %s\n#define GLOBAL %s\n#define LOCAL %s\n#define BARRIER() %s\n%s%s\n",
              syntax->helper, syntax->spaces[TN_GLOBAL], syntax->spaces[TN_LOCAL], syntax->barrier, syntax->preamble[0],
              syntax->preamble[1]);
  build_helpers(w, subject);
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

tin_status tn_write_part(tn_text *file, const tn_unit *unit, const char *suffix) {
  tn_unit all = {0};
  if (unit->text.failed) return TIN_ERR_MEMORY;
  TN_TRY(tn_write_unit(&(tn_writer){&tn_syntaxes[TN_DIALECT_C], .defines_shared = true}, build_helpers, unit, &all));
  for (int i = 0; suffix && i < all.helpers.count; i++)
    tn_text_add(file, "#define %s %s_%s\n", all.helpers.at[i].name, all.helpers.at[i].name, suffix);
  tn_text_add(file, "%s\n%s", all.text.at ? all.text.at : "", unit->text.at ? unit->text.at : "");
  for (int i = 0; suffix && i < all.helpers.count; i++) tn_text_add(file, "#undef %s\n", all.helpers.at[i].name);
  tn_unit_free(&all);
  return file->failed ? TIN_ERR_MEMORY : TIN_OK;
}

void tn_unit_append(tn_unit *unit, const tn_unit *more) {
  tn_text_add(&unit->text, "%s\n", more->text.at);
  for (int i = 0; i < more->helpers.count; i++)
    if (!find_helper(unit, more->helpers.at[i].name) && !TN_PUSH(&unit->helpers, more->helpers.at[i]))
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
