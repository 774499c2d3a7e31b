/* The part of Jinja that chat templates use, with the settings of transformers. A model's own template is run, not
 * recognized, so one that differs from its family's by a word is still right. Whatever would not give what Jinja gives
 * is refused by name when it is reached, so a template's branches for tools may hold anything that parses.
 *
 * All memory comes from one arena. A failure therefore has nothing to undo, and leaves by longjmp. */
#ifndef TN_TEXT_JINJA_H
#define TN_TEXT_JINJA_H

#include "models/text/unicode.h"

#include <setjmp.h>

enum { TN_JINJA_MOST_BYTES = 1 << 30, TN_JINJA_MOST_WORK = 1 << 28, TN_JINJA_MOST_DEPTH = 256 };

/* One rendering. The template comes from a model's file, so its memory, time and stack are bounded. */
typedef struct tn_jinja {
  tn_arena arena;
  jmp_buf failure; /* for the caller to set; the failure has been recorded by then */
  size_t bytes;
  int64_t work;
  int depth;
} tn_jinja;

/* Where Jinja fails too. */
_Noreturn void tn_jinja_fail(tn_jinja *j, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Where it may not, as for the filter `name`. */
_Noreturn void tn_jinja_refuse(tn_jinja *j, const char *what, tn_str name);
void *tn_jinja_alloc(tn_jinja *j, size_t count, size_t size);
void tn_jinja_spend(tn_jinja *j, size_t work);
/* Goes one level deeper. Decrement `depth` to come back. */
void tn_jinja_descend(tn_jinja *j);

/* Makes room for `count` items in a TN_LIST. */
void tn_jinja_reserve(tn_jinja *j, void *at_pointer, int *capacity, size_t count, size_t size);
#define TN_JINJA_PUSH(j, list, ...)                                                                                    \
  (tn_jinja_reserve(j, &(list)->at, &(list)->capacity, (size_t)(list)->count + 1, sizeof *(list)->at),                 \
   (list)->at[(list)->count] = (__VA_ARGS__), (list)->count++)

typedef TN_LIST(char) tn_jinja_text;
void tn_jinja_write(tn_jinja *j, tn_jinja_text *text, tn_str more);

/* Values. */

typedef enum tn_jinja_type {
  TN_JINJA_UNDEFINED, /* `text` is the name that was missing */
  TN_JINJA_NONE,
  TN_JINJA_BOOL,
  TN_JINJA_INT,
  TN_JINJA_STRING,
  TN_JINJA_LIST,
  TN_JINJA_TUPLE,
  TN_JINJA_GENERATOR, /* its items are all there, but it is true even with none */
  TN_JINJA_DICT,
  TN_JINJA_NAMESPACE, /* also a `loop` */
  TN_JINJA_FUNCTION,  /* a built-in one, named by `text` */
  TN_JINJA_MACRO,
} tn_jinja_type;

typedef struct tn_jinja_value {
  tn_jinja_type type;
  bool *is_spent; /* of a generator, which Python can go through only once */
  union {
    int64_t number;
    tn_str text;
    TN_LIST(struct tn_jinja_value) items;
    struct tn_jinja_table *table;
    struct {
      const struct tn_jinja_node *definition;
      struct tn_jinja_table *scope;
    } macro;
  };
} tn_jinja_value;

typedef struct tn_jinja_entry {
  tn_jinja_value key, value;
} tn_jinja_entry;

/* A dict, a namespace or a scope of variables. */
typedef struct tn_jinja_table {
  TN_LIST(tn_jinja_entry) entries;
  struct tn_jinja_table *outer;
} tn_jinja_table;

static inline tn_jinja_value tn_jinja_bool(bool truth) { return (tn_jinja_value){TN_JINJA_BOOL, .number = truth}; }
static inline tn_jinja_value tn_jinja_int(int64_t number) { return (tn_jinja_value){TN_JINJA_INT, .number = number}; }
static inline tn_jinja_value tn_jinja_string(tn_str text) { return (tn_jinja_value){TN_JINJA_STRING, .text = text}; }
static inline tn_jinja_value tn_jinja_undefined(tn_str name) {
  return (tn_jinja_value){TN_JINJA_UNDEFINED, .text = name};
}
static inline tn_jinja_value tn_jinja_written(tn_jinja_text text) {
  return tn_jinja_string((tn_str){text.count ? text.at : "", (size_t)text.count});
}
static inline bool tn_jinja_is_number(tn_jinja_value x) { return x.type == TN_JINJA_BOOL || x.type == TN_JINJA_INT; }
static inline bool tn_jinja_is_array(tn_jinja_value x) { return x.type == TN_JINJA_LIST || x.type == TN_JINJA_TUPLE; }
/* An empty dict or namespace. */
tn_jinja_value tn_jinja_table_new(tn_jinja *j, tn_jinja_type type);

/* NULL if the table lacks the key. */
tn_jinja_value *tn_jinja_find(tn_jinja *j, const tn_jinja_table *table, tn_jinja_value key);
void tn_jinja_set(tn_jinja *j, tn_jinja_table *table, tn_jinja_value key, tn_jinja_value value);
void tn_jinja_define(tn_jinja *j, tn_jinja_table *table, const char *name, tn_jinja_value value);

/* What Python does with values. */
bool tn_jinja_truth(tn_jinja_value x);
bool tn_jinja_equal(tn_jinja *j, tn_jinja_value a, tn_jinja_value b);
tn_str tn_jinja_print(tn_jinja *j, tn_jinja_value x);
/* A list of what a loop over `x` takes. */
tn_jinja_value tn_jinja_iterate(tn_jinja *j, tn_jinja_value x);
/* x[key], or x.key */
tn_jinja_value tn_jinja_item(tn_jinja *j, tn_jinja_value x, tn_jinja_value key, bool is_attribute);
tn_jinja_value tn_jinja_slice(tn_jinja *j, tn_jinja_value x, const tn_jinja_value bounds[3]);
/* `sign` is one of + - * // % ~ == != < <= > >= in */
tn_jinja_value tn_jinja_operate(tn_jinja *j, tn_str sign, tn_jinja_value a, tn_jinja_value b);
/* These fail for a value of another type. */
tn_str tn_jinja_as_string(tn_jinja *j, tn_jinja_value x);
int64_t tn_jinja_as_int(tn_jinja *j, tn_jinja_value x);
_Noreturn void tn_jinja_misuse(tn_jinja *j, tn_jinja_value x, const char *use);
/* Without the characters of `set` at its ends, or without spaces if that is NULL. */
tn_str tn_jinja_strip(tn_str text, const tn_str *set, bool left, bool right);

/* Calls. */

enum { TN_JINJA_MOST_ARGUMENTS = 16 };
typedef struct tn_jinja_call {
  tn_jinja *jinja;
  tn_str name;
  tn_jinja_value self; /* what a filter, a test or a method is applied to */
  int count;
  tn_jinja_value arguments[TN_JINJA_MOST_ARGUMENTS];
  tn_str keywords[TN_JINJA_MOST_ARGUMENTS]; /* empty for an argument given by position */
  uint32_t taken;                           /* a bit for each argument that has been read */
} tn_jinja_call;

/* The argument at `position` or with this `keyword`; NULL if there is none. */
const tn_jinja_value *tn_jinja_argument(tn_jinja_call *call, int position, tn_str keyword);
/* Refuses a call with an argument that nothing has read. */
void tn_jinja_check_taken(const tn_jinja_call *call);
tn_jinja_value tn_jinja_filter(tn_jinja_call *call);
tn_jinja_value tn_jinja_test(tn_jinja_call *call);
tn_jinja_value tn_jinja_method(tn_jinja_call *call);
tn_jinja_value tn_jinja_function(tn_jinja_call *call);
bool tn_jinja_is_function(tn_str name);

/* The syntax tree. */

typedef enum tn_jinja_kind {
  TN_JINJA_CONSTANT,    /* value */
  TN_JINJA_VARIABLE,    /* name */
  TN_JINJA_COLLECTION,  /* of the type of `value`, with `items`; a dict's keys and values alternate */
  TN_JINJA_ATTRIBUTE,   /* a.name */
  TN_JINJA_ITEM,        /* a[b] */
  TN_JINJA_SLICE,       /* a[items], of which any may be NULL */
  TN_JINJA_CALL,        /* a(items) */
  TN_JINJA_FILTER,      /* a | name(items) */
  TN_JINJA_TEST,        /* a is name(items) */
  TN_JINJA_NOT,         /* not a */
  TN_JINJA_AND,         /* a and b */
  TN_JINJA_OR,          /* a or b */
  TN_JINJA_OPERATOR,    /* a name b */
  TN_JINJA_CHOICE,      /* b if a else c */
  TN_JINJA_CAPTURE,     /* the text that the statement a prints */
  TN_JINJA_UNSUPPORTED, /* name */
  TN_JINJA_BLOCK,       /* the statements `items` */
  TN_JINJA_PRINT,       /* {{ a }} */
  TN_JINJA_IF,          /* if a: b, else c */
  TN_JINJA_FOR,         /* for target in a if condition: b, else c */
  TN_JINJA_SET,         /* set target = a */
  TN_JINJA_DEFINE,      /* macro name(items): a; each item has a keyword, and may have a default in its own `a` */
  TN_JINJA_BREAK,
  TN_JINJA_CONTINUE,
} tn_jinja_kind;

typedef struct tn_jinja_node {
  tn_jinja_kind kind;
  tn_str name, keyword;
  tn_jinja_value value;
  struct tn_jinja_node *a, *b, *c, *target, *condition;
  TN_LIST(struct tn_jinja_node *) items;
} tn_jinja_node;

tn_jinja_node *tn_jinja_parse(tn_jinja *j, tn_str source);
/* What `tree` prints, given these variables. */
tn_str tn_jinja_render(tn_jinja *j, const tn_jinja_node *tree, tn_jinja_table *variables);

#endif
