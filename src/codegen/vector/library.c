/* Finds the helpers that a text names, and those that they name, and fills in their templates. */
#include "codegen/vector/library.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "codegen/printer.h"

extern const char tn_embedded_preamble[], tn_embedded_basics[], tn_embedded_math[], tn_embedded_algorithms[],
    tn_embedded_attend[], tn_embedded_winograd[];
static const char *const templates[] = {tn_embedded_basics, tn_embedded_math, tn_embedded_algorithms,
                                        tn_embedded_attend, tn_embedded_winograd};

static const char vector_type[] = "typedef $E $V __attribute__((vector_size($B)));\n";
static const char loose_type[] = "typedef $E loose_$V __attribute__((vector_size($B), aligned(1), may_alias));\n";
static const char mask_type[] = "MASK_TYPE($M, $N);\n";

static const char shared[] = "SHARED ";

enum { MAX_NAME = sizeof(tn_helper_name), MAX_NUMBERS = 4 };

/* A name such as multiply_6_4_f32x16, taken apart. */
typedef struct instance {
  char stem[2 * MAX_NAME]; /* multiply_$1_$2_ */
  char element[8];
  int bits, lanes;
  int numbers[MAX_NUMBERS];
} instance;

typedef struct expansion {
  tn_text *out;
  tn_helper_names *pointers; /* or NULL, if shared helpers are defined like the rest */
  tn_map seen;               /* keyed by a hash of the name */
} expansion;

static bool parse_type(const char *word, instance *helper) {
  const char *cross = strrchr(word, 'x');
  if (!cross || cross - word >= (int)sizeof helper->element || !isdigit((unsigned char)cross[1])) return false;
  memcpy(helper->element, word, (size_t)(cross - word));
  helper->lanes = (int)strtol(cross + 1, NULL, 10);
  helper->bits = strchr("fiu", word[0]) ? (int)strtol(word + 1, NULL, 10) : 0;
  return helper->bits > 0 || strcmp(helper->element, "mask") == 0;
}

static bool parse_name(const char *name, instance *helper) {
  const char *type = strrchr(name, '_') ? strrchr(name, '_') + 1 : name;
  char *stem = helper->stem;
  for (int n_numbers = 0; name < type; name++) {
    if (name[0] == '_' && isdigit((unsigned char)name[1]) && n_numbers < MAX_NUMBERS) {
      char *end;
      helper->numbers[n_numbers++] = (int)strtol(name + 1, &end, 10);
      stem += sprintf(stem, "_$%d", n_numbers);
      name = end - 1;
    } else {
      *stem++ = *name;
    }
  }
  return parse_type(type, helper);
}

static void fill_mark(tn_text *out, char mark, const instance *helper) {
  const char *element = helper->element;
  int bits = helper->bits, lanes = helper->lanes;
  bool is_float = element[0] == 'f', is_unsigned = element[0] == 'u';
  const char *packed = bits == 64 ? "pd" : "ps", *width = bits == 64 ? "q" : bits == 32 ? "d" : bits == 16 ? "w" : "b";
  switch (mark) {
  case 'V': tn_text_add(out, "%sx%d", element, lanes); break;
  case 'E': tn_text_add(out, "%s", element); break;
  case 'N': tn_text_add(out, "%d", lanes); break;
  case 'B': tn_text_add(out, "%d", bits / 8 * lanes); break;
  case 'W': tn_text_add(out, "%d", bits); break;
  case 'F': tn_text_add(out, "%d", is_float); break;
  case 'M': tn_text_add(out, "maskx%d", lanes); break;
  case 'I': tn_text_add(out, "i%dx%d", bits, lanes); break;
  case 'R': tn_text_add(out, "%sx%d", bits < 32 ? "i32" : element, lanes); break;
  case 'P': tn_text_add(out, "%s", packed); break;
  case 'S': tn_text_add(out, "%s%s", is_unsigned ? "u" : "", is_float ? packed : width); break;
  case 'D': tn_text_add(out, "%s", width); break;
  case 'X': tn_text_add(out, "%s%s", is_unsigned ? "zx" : "sx", width); break;
  case 'L':
    for (int lane = 0; lane < lanes; lane++) tn_text_add(out, "%sLANE(%d)", lane ? ", " : "", lane);
    break;
  case '0': tn_text_add(out, "$0"); break; /* an immediate in assembly */
  default: tn_text_add(out, "%d", helper->numbers[mark - '1']);
  }
}

static void fill_template(tn_text *out, const char *from, const char *end, const instance *helper) {
  for (const char *mark; (mark = memchr(from, '$', (size_t)(end - from))); from = mark + 2) {
    tn_text_add_bytes(out, from, (size_t)(mark - from));
    fill_mark(out, mark[1], helper);
  }
  tn_text_add_bytes(out, from, (size_t)(end - from));
}

/* The first line of the paragraph that has ` STEM TYPE(` on a line that starts a function, or NULL. */
static const char *find_definition(const char *stem, const char *type) {
  char pattern[3 * MAX_NAME];
  snprintf(pattern, sizeof pattern, "%s%s(", stem, type);
  for (int i = 0; i < TN_COUNT(templates); i++)
    for (const char *at = templates[i]; (at = strstr(at, pattern)); at++) {
      const char *line = at;
      while (line[-1] != '\n') line--;
      if ((at[-1] == ' ' || at[-1] == '*') && line[0] != ' ' && !memchr(line, '{', (size_t)(at - line))) return line;
    }
  return NULL;
}

static void instantiate(tn_text *out, const instance *helper) {
  bool is_mask = helper->bits == 0;
  if (!helper->stem[0] || strcmp(helper->stem, "loose_") == 0) {
    const char *text = is_mask ? mask_type : helper->stem[0] ? loose_type : vector_type;
    fill_template(out, text, text + strlen(text), helper);
    return;
  }
  char exact[16];
  snprintf(exact, sizeof exact, "%sx$N", helper->element);
  const char *text = find_definition(helper->stem, exact);
  if (!text) text = find_definition(helper->stem, is_mask ? "$M" : "$V");
  if (!text) return;
  const char *end = strstr(text, "\n\n");
  while (end && end[2] == ' ') end = strstr(end + 2, "\n\n"); /* a blank line inside the function */
  fill_template(out, text, end ? end + 1 : text + strlen(text), helper);
}

static bool is_new(expansion *state, const char *name, size_t length) {
  tn_digest digest = {0};
  tn_digest_bytes(&digest, name, length);
  void *key = (void *)(uintptr_t)(digest.word[0] | 1);
  if (tn_map_get(&state->seen, key)) return false;
  if (!tn_map_set(&state->seen, key, key)) state->out->failed = true;
  return !state->out->failed;
}

static bool is_shared(const tn_text *definition) {
  return definition->at && strncmp(definition->at, shared, strlen(shared)) == 0;
}

/* Appends a shared helper's definition with its name between `before` and `after`, up to `end`. */
static void respell(tn_text *out, const char *definition, const char *name, const char *before, const char *after,
                    const char *end) {
  const char *type = definition + strlen(shared), *place = strstr(type, name), *rest = place + strlen(name);
  tn_text_add(out, "%.*s%s%s%s%.*s", (int)(place - type), type, before, name, after, (int)(end - rest), rest);
}

static void make_pointer(expansion *state, tn_text *definition, const char *name) {
  tn_text pointer = {0};
  respell(&pointer, definition->at, name, "(*", ")", strstr(definition->at, " {"));
  tn_text_add(&pointer, ";\n");
  tn_helper_name listed;
  snprintf(listed.text, sizeof listed.text, "%s", name);
  if (!TN_PUSH(state->pointers, listed)) pointer.failed = true;
  tn_text_free(definition);
  *definition = pointer;
}

void tn_shared_helper(tn_text *out, const char *name) {
  instance helper = {0};
  tn_text definition = {0};
  if (parse_name(name, &helper)) instantiate(&definition, &helper);
  if (definition.failed)
    out->failed = true;
  else
    respell(out, definition.at, name, "", "_0", definition.at + definition.length);
  tn_text_free(&definition);
}

/* The depth of this recursion is that of calls within the library. */
static void define_names(expansion *state, const char *text) {
  for (size_t length; text && *text; text += TN_MAX(length, 1)) {
    length = tn_word_length(text);
    if (length < 4 || length >= MAX_NAME || !memchr(text, 'x', length) || !is_new(state, text, length)) continue;
    char name[MAX_NAME] = {0};
    memcpy(name, text, length);
    instance helper = {0};
    if (!parse_name(name, &helper)) continue;
    tn_text definition = {0};
    instantiate(&definition, &helper);
    if (state->pointers && !definition.failed && is_shared(&definition)) make_pointer(state, &definition, name);
    define_names(state, definition.at);
    if (definition.failed) state->out->failed = true;
    if (definition.at) tn_text_add_bytes(state->out, definition.at, definition.length);
    tn_text_free(&definition);
  }
}

void tn_digest_library(tn_digest *digest) {
  tn_digest_bytes(digest, TIN_VERSION, sizeof TIN_VERSION);
  tn_digest_bytes(digest, tn_embedded_preamble, strlen(tn_embedded_preamble));
  for (int i = 0; i < TN_COUNT(templates); i++) tn_digest_bytes(digest, templates[i], strlen(templates[i]));
  tn_digest_prelude(digest);
}

static void write_source(tn_text *out, const char *body, tn_helper_names *pointers) {
  tn_text rest = {0};
  expansion state = {.out = &rest, .pointers = pointers};
  tn_text_add(&rest, "%s\n", tn_embedded_preamble);
  define_names(&state, body);
  tn_text_add(&rest, "\n%s", body);
  tn_map_free(&state.seen);
  if (rest.failed) {
    out->failed = true;
  } else {
    tn_print_prelude(out, TN_DIALECT_C, NULL, 0, rest.at);
    tn_text_add_bytes(out, rest.at, rest.length);
  }
  tn_text_free(&rest);
}

void tn_vector_source(tn_text *out, const char *body) { write_source(out, body, NULL); }

void tn_linked_source(tn_text *out, const char *body) {
  tn_helper_names pointers = {0};
  write_source(out, body, &pointers);
  tn_free(pointers.at);
}

bool tn_list_shared_helpers(const char *body, tn_helper_names *names) {
  tn_text unused = {0};
  expansion state = {.out = &unused, .pointers = names};
  define_names(&state, body);
  bool failed = unused.failed;
  tn_map_free(&state.seen);
  tn_text_free(&unused);
  return !failed;
}
