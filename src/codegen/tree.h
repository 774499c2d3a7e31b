/* The tree of statements that every schedule builds, and that print.c spells in a dialect.
 *
 * Statements are added to the end of the writer's open block. What they compute is a formula: a tree of operators over
 * typed variables, which is written in C's notation with `$` for each operand. This sums a row by vectors:
 *
 *   VAR(total, f32x8, "splat<$>(0)", f32x8);
 *   FOR(column, I32, 0, width, 8) DO("$ += load<$>($ + $)", total, f32x8, row, column);
 *
 * An operand is a formula, an integer, a tn_type, or a string that stands for an operator or a helper's name. The text
 * itself has no variables: a name in it is a scalar type, one of the dialect's intrinsics, or a helper of the library,
 * with the parameters of its template in angle brackets. A condition may be NULL, which is always true.
 *
 * The macros use the writer `w`. No function here returns from a failure, such as an unknown helper or a lack of
 * memory: tn_write_unit does, with the error set. So schedules check nothing, and keep all they need in the arena. */
#ifndef TN_TREE_H
#define TN_TREE_H

#include <setjmp.h>

#include "codegen/unit.h"
#include "tinsmith/dtype.h"

typedef enum tn_address_space { TN_PRIVATE, TN_GLOBAL, TN_LOCAL } tn_address_space;

/* The type of a variable. A bool is a u8, or in a vector a mask. A float narrower than f32 is its bits. */
typedef struct tn_type {
  tin_dtype dtype;
  int lanes, pointers;    /* 0 for a scalar, and for no pointer */
  tn_address_space space; /* that is pointed to */
  bool is_const, is_restrict;
  const char *name; /* in place of the dtype, for a type of the dialect's or the library's own */
} tn_type;

#define I32 ((tn_type){TIN_INT32})
#define U32 ((tn_type){TIN_UINT32})
#define I64 ((tn_type){TIN_INT64})
#define U64 ((tn_type){TIN_UINT64})
#define F32 ((tn_type){TIN_FLOAT32})
#define CHAR ((tn_type){.name = "char"})
static inline tn_type tn_type_of(tin_dtype dtype) { return (tn_type){dtype}; }
static inline tn_type tn_pointer_to(tn_type type) { return type.pointers++, type; }
static inline tn_type tn_pointer_to_const(tn_type type) { return type.is_const = true, tn_pointer_to(type); }

typedef enum tn_formula_kind {
  TN_NUMBER,   /* `number` */
  TN_VARIABLE, /* of `type`, printed as `text` and `number` */
  TN_WORD,     /* `text`: a literal, or a name that the dialect or the library has */
  TN_SYMBOL,   /* `text`: a string among the operands of F */
  TN_TYPE,     /* `type` */
  TN_PREFIX,   /* the operator `text` */
  TN_INFIX,    /* likewise, whose precedence is `number` */
  TN_SELECT,
  TN_CONVERT, /* to `type` */
  TN_ELEMENT,
  TN_MEMBER, /* `text` */
  TN_CALL,   /* of the first operand on the second */
  TN_SERIES, /* any number of operands, with commas between */
  TN_BRACES,
} tn_formula_kind;

typedef struct tn_formula {
  tn_formula_kind kind;
  int count;
  const char *text;
  int64_t number;
  tn_type type;
  struct tn_formula *operands[];
} tn_formula;

typedef enum tn_statement_kind {
  TN_FUNCTION, /* named by `variable`, after the qualifiers `text`; `value` is the series of its parameters */
  TN_LOOP,     /* `variable` starts at `value`, or goes on if that is NULL, and gains `step` while `condition` holds */
  TN_BRANCH,
  TN_DECLARE, /* `variable`, an array if it has a `length`, with the first `value` if there is one */
  TN_EFFECT,  /* `value` is an assignment or a call */
  TN_BARRIER,
  TN_RETURN,
  TN_BREAK,
  TN_CONTINUE,
  TN_COMMENT, /* `text` */
  TN_DEFINE,  /* the macro `text` as `value`, for hand-written code */
  TN_INCLUDE, /* the hand-written code `text` */
} tn_statement_kind;

enum { TN_UNROLL_ALL = -1 };

typedef struct tn_statement {
  tn_statement_kind kind;
  tn_formula *variable, *value, *condition, *step;
  const char *text;
  int64_t length;
  int unroll; /* the iterations that the compiler should join, or 0 to leave that to it */
  bool is_constant, is_static;
  struct tn_statement *parent, *next, *first, *last; /* the last two are its body */
} tn_statement;

/* A row of the table in dialects.c. */
typedef struct tn_syntax {
  const char *preamble[2];
  const char *library[12];  /* the files of templates */
  const char *entry;        /* what precedes a kernel's name, given its threads and the blocks to leave room for */
  const char *helper;       /* and a helper's type */
  const char *spaces[3];    /* by tn_address_space */
  const char *restricted;   /* a pointer that nothing aliases */
  const char *shared_array; /* declares the memory of a block of threads, given a name and a count of 16 bytes */
  const char *barrier;      /* between the threads of a block */
  const char *unroll[2];    /* before a loop: by a count, and wholly */
  const char *math[2];      /* the name of a function of <math.h>, for f32 and f64 */
  const char *thread, *block;
  const char *intrinsics[8][2]; /* a name in formulas, and its spelling */
  int warp;                     /* the threads that the intrinsic shuffle_xor reaches; 0 if there is none */
  bool has_pointers;            /* else a buffer is passed as a memory object and an offset */
  bool ends_in_barrier;         /* a kernel with shared memory has to */
} tn_syntax;
extern const tn_syntax tn_syntaxes[];

typedef struct tn_writer {
  const tn_syntax *syntax;
  tn_statement *block;             /* that is open */
  tn_formula **buffers, **scalars; /* the variables for the job's arguments, in the open function */
  const struct tn_cpu *cpu;        /* the target, and what its schedules keep: see vector/phase.h */
  struct tn_phase *phase;
  const struct tn_gpu *gpu; /* or gpu/pass.h */
  struct tn_grid *grid;

  tn_unit *unit;
  bool defines_shared; /* helpers, like the rest */
  int n_variables;
  tn_arena arena;
  tin_status status;
  jmp_buf exit;
} tn_writer;

/* Runs `build` on a writer that has its syntax and target, and prints the tree to `unit`. Frees that on failure. */
tin_status tn_write_unit(tn_writer *w, void (*build)(tn_writer *, const void *), const void *subject, tn_unit *unit);
_Noreturn void tn_give_up(tn_writer *w, tin_status status);

/* Zeroed memory and strings that last as long as the writer. */
void *tn_writer_alloc(tn_writer *w, int64_t count, size_t size);
#define NEW(type, count) ((type *)tn_writer_alloc(w, count, sizeof(type)))
const char *tn_format(tn_writer *w, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* formula.c */

/* Takes up to 12 operands. Arguments of a call that are NULL are left out, and those that are series are spliced in. */
#define F(...) TN_PARSE(__VA_ARGS__, TN_FOUR_ENDS, TN_FOUR_ENDS, TN_FOUR_ENDS, TN_FOUR_ENDS)
tn_formula *tn_number(tn_writer *w, int64_t value);
tn_formula *tn_word(tn_writer *w, const char *text);
/* For the arguments of a call, or what is between braces. */
tn_formula *tn_series(tn_writer *w, tn_formula *const *items, int count);
#define SERIES(...) F("", __VA_ARGS__)
/* Not yet declared. Its name is only a hint: a number makes it unique. */
tn_formula *tn_new_variable(tn_writer *w, const char *name, tn_type type);

/* tree.c */

tn_statement *tn_add_statement(tn_writer *w, tn_statement statement);
/* Each of these declares a variable and returns it. A `value` may be NULL where the variable can change. */
tn_formula *tn_constant(tn_writer *w, const char *name, tn_type type, tn_formula *value);
tn_formula *tn_mutable(tn_writer *w, const char *name, tn_type type, tn_formula *value);
tn_formula *tn_declare_array(tn_writer *w, const char *name, tn_type type, int64_t length, tn_formula *values);
static inline tn_formula *tn_let(tn_writer *w, tn_type type, tn_formula *value) {
  return tn_constant(w, "v", type, value);
}
#define LET(name, type, ...) tn_formula *name = tn_constant(w, #name, type, F(__VA_ARGS__))
#define VAR(name, type, ...) tn_formula *name = tn_mutable(w, #name, type, F(__VA_ARGS__))
/* An assignment or a call; any statement, by its fields; and a comment, such as the name of a schedule. */
#define DO(...) tn_add_statement(w, (tn_statement){TN_EFFECT, .value = F(__VA_ARGS__)})
#define ADD(...) tn_add_statement(w, (tn_statement){__VA_ARGS__})
#define NOTE(...) ADD(TN_COMMENT, .text = tn_format(w, __VA_ARGS__))

/* These open a block, which stays open to the end of the FOR, IF or SCOPE around the call, or else of the function. */
void tn_open_function(tn_writer *w, const char *qualifiers, const char *name, tn_formula *parameters);
tn_formula *tn_open_for(tn_writer *w, const char *name, tn_type type, tn_formula *start, tn_formula *end,
                        tn_formula *step);
void tn_open_if(tn_writer *w, tn_formula *condition);
#define OPEN_FOR(name, type, start, end, step)                                                                         \
  tn_formula *name = tn_open_for(w, #name, type, TN_OPERAND(start), TN_OPERAND(end), TN_OPERAND(step))
void tn_close_function(tn_writer *w);

/* Each of these takes a C statement, and closes all the blocks that were opened in it. Do not jump out of one. */
#define SCOPE TN_SCOPE(TN_JOIN(outer, __COUNTER__), (void)0)
#define IF(...) TN_SCOPE(TN_JOIN(outer, __COUNTER__), tn_open_if(w, F(__VA_ARGS__)))
#define FOR(name, ...)                                                                                                 \
  SCOPE                                                                                                                \
    for (OPEN_FOR(name, __VA_ARGS__); name; name = NULL)

/* library.c. Asks for a helper or a vector type, and those that it needs. The result is good until the next request. */
const tn_helper *tn_request(tn_writer *w, const char *name);
/* Copies hand-written code to the unit, and asks for the helpers that it marks. */
void tn_expand(tn_writer *w, const char *text);

/* print.c. A type without its pointers and qualifiers, such as f32x16. */
const char *tn_type_text(tn_writer *w, tn_type type);
void tn_print(tn_writer *w, const tn_statement *root);

/* The workings of the macros. */
#define TN_SCOPE(outer, open)                                                                                          \
  for (tn_statement *outer = w->block; outer && (open, true); w->block = outer, outer = NULL)
#define TN_JOIN(a, b) TN_PASTE(a, b)
#define TN_PASTE(a, b) a##b
#define TN_OPERAND(x)                                                                                                  \
  _Generic((x), tn_formula *: tn_as_is, void *: tn_as_is, tn_type: tn_type_operand, char *: tn_symbol,                 \
      const char *: tn_symbol, default: tn_number)(w, x)
#define TN_FOUR(a, b, c, d) TN_OPERAND(a), TN_OPERAND(b), TN_OPERAND(c), TN_OPERAND(d)
#define TN_FOUR_ENDS (void *)&tn_no_more, (void *)&tn_no_more, (void *)&tn_no_more, (void *)&tn_no_more
#define TN_PARSE(...) TN_PARSE_12(__VA_ARGS__)
#define TN_PARSE_12(text, a, b, c, d, e, f, g, h, i, j, k, l, end, ...)                                                \
  tn_parse(w, text,                                                                                                    \
           (tn_formula *[]){TN_FOUR(a, b, c, d), TN_FOUR(e, f, g, h), TN_FOUR(i, j, k, l), _Generic(end, void *: end)})
extern tn_formula tn_no_more;
tn_formula *tn_parse(tn_writer *w, const char *text, tn_formula *const *operands);
tn_formula *tn_symbol(tn_writer *w, const char *text);
tn_formula *tn_type_operand(tn_writer *w, tn_type type);
static inline tn_formula *tn_as_is(tn_writer *w, tn_formula *x) { return (void)w, x; }

#endif
