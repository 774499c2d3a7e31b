/* Prints a kernel's scalar expressions as C, CUDA or OpenCL C that needs no header.
 *
 * A schedule writes the loops and asks for the values it wants inside them. A frame holds the names that are in scope
 * at one point of the kernel: asking for a value prints those of its operands that have no name yet, each as one
 * `const` variable. To compute a value in its own way (a REDUCE, a vector load), a schedule names it in the frame.
 *
 * The text uses the types i8 to u64, f32 and f64, calls buffer n `bn` and launch scalar n `sn` (of any type that holds
 * it), and calls helpers that tn_print_prelude defines. A bool is a u8; a float narrower than f32 is its bits. An INDEX
 * is an i32 where its bounds allow. When memory runs out the printer goes on harmlessly and `text.failed` is set. */
#ifndef TN_PRINTER_H
#define TN_PRINTER_H

#include "codegen/unit.h"
#include "tinsmith/kernel.h"

/* tree.h has functions of these names. No file includes both. */
#define tn_format tn_text_format
#define tn_let tn_text_let
#define tn_literal tn_text_literal
#define tn_combine_stored tn_text_combine_stored

/* Starts as {.kernel = ..., .dialect = ...}. Strings and frames live until tn_printer_free. */
typedef struct tn_printer {
  const tin_kernel *kernel; /* may be NULL for text that has no expressions */
  tn_dialect dialect;
  tn_text text;
  int depth; /* of open blocks */
  int n_variables;
  tn_arena arena;
} tn_printer;

/* Frees the text too, so move it out first to keep it. */
void tn_printer_free(tn_printer *printer);

/* A string that the printer owns. Never NULL. */
const char *tn_format(tn_printer *printer, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Prints one indented line. A line that ends in `{` opens a block, and one that starts with `}` closes it. */
void tn_line(tn_printer *printer, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Prints `const TYPE vN = VALUE;` and returns the new name. */
const char *tn_let(tn_printer *printer, const char *type, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* The type that holds a `dtype`, in memory and in variables; i64 for TIN_INDEX. */
const char *tn_type_name(tin_dtype dtype);
/* The type of an expression's variable. */
const char *tn_expr_type(const tin_expr *expr);
/* The narrower of i32 and i64 that counts to `bound`, with room to step past it. */
const char *tn_counter_type(int64_t bound);

/* These give the text of a value without printing. Operands are names, or text that binds as tightly (`acc[3]`). */
const char *tn_literal(tn_printer *printer, tin_dtype dtype, tin_scalar value);
/* The value that leaves the other operand of ADD, MUL, MAX, MIN, AND or OR as it is. */
const char *tn_identity_text(tn_printer *printer, tin_op combine, tin_dtype dtype);
const char *tn_cast_text(tn_printer *printer, tin_dtype to, tin_dtype from, const char *x);
/* An elementwise op on one or two operands of type `dtype`, but not CAST or BITCAST. `b` is NULL if there is one. */
const char *tn_apply_text(tn_printer *printer, tin_op op, tin_dtype dtype, const char *a, const char *b);

typedef struct tn_frame {
  const char *axes[TIN_MAX_AXES]; /* the text of each loop counter, or NULL */
  const char **names;             /* for each expression, or NULL; the array is NULL once memory has run out */
} tn_frame;

/* A frame with no names. */
tn_frame tn_frame_new(tn_printer *printer);
/* A copy for an inner block or another lane, whose new names do not reach `outer`. */
tn_frame tn_frame_copy(tn_printer *printer, const tn_frame *outer);
/* Moves the frame to another point along `axis`, and forgets the values that vary along it. */
void tn_frame_set_axis(tn_printer *printer, tn_frame *frame, int axis, const char *counter);
void tn_frame_name(tn_frame *frame, int expr, const char *name);
bool tn_frame_has(const tn_frame *frame, int expr);

/* The name of `expr`, printed first if the frame lacks it. Any REDUCE, SCAN or ARGSORT on the way must have a name. */
const char *tn_print_value(tn_printer *printer, tn_frame *frame, int expr);
/* Prints what `expr` needs that varies along none of `axes` and waits for no unnamed REDUCE, SCAN or ARGSORT. Call it
 * before opening loops over `axes`, which must not be empty, to keep that work out of them. */
void tn_print_invariants(tn_printer *printer, tn_frame *frame, int expr, uint32_t axes);
/* Prints the STOREs in `stores`: first all their operands, then the writes. */
void tn_print_stores(tn_printer *printer, tn_frame *frame, const int *stores, int n_stores);
/* The trip count of `axis`. */
const char *tn_print_extent(tn_printer *printer, tn_frame *frame, int axis);
/* Prints the whole body of a LOOPS kernel. */
void tn_print_loops(tn_printer *printer);

/* A definition that is printed only if its name is used. It may use those before it in its table. */
typedef struct tn_text_helper {
  const char *name;
  const char *text;
} tn_text_helper;

/* Appends to `out` the types and helpers that `body` needs, from `extra` (which may be NULL) and the printer's own.
 * A helper's text starts a function with the macro HELPER. */
void tn_print_prelude(tn_text *out, tn_dialect dialect, const tn_text_helper *extra, int n_extra, const char *body);
/* Adds the printer's own helpers to `digest`, for a cache that is keyed by bodies alone. */
void tn_digest_prelude(tn_digest *digest);

#endif
