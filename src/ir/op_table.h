/* The one table of what is known about each op. It is in a header so that a question about a constant op folds away. */
#ifndef TN_OP_TABLE_H
#define TN_OP_TABLE_H

#include "ir/dtype_table.h"
#include "tinsmith/op.h"

typedef enum tn_op_class {
  TN_CLASS_OTHER,
  TN_CLASS_LEAF,
  TN_CLASS_ELEMENTWISE,
  TN_CLASS_COMPARISON, /* elementwise, and gives bool */
  TN_CLASS_MOVEMENT,
  TN_CLASS_ACROSS, /* an element of the result comes from many, or from one that data picks */
} tn_op_class;

enum { TN_TAKES_NOTHING, TN_TAKES_BOOL = 1, TN_TAKES_INTS = 2, TN_TAKES_FLOATS = 4 };
enum { TN_TAKES_BITS = TN_TAKES_BOOL | TN_TAKES_INTS, TN_TAKES_ANY = TN_TAKES_BITS | TN_TAKES_FLOATS };

enum {
  TN_COMMUTES = 1,
  TN_MATH_FUNCTION = 2, /* a kernel calls a function for it, of many instructions */
};

/* The columns, after the name. */
typedef struct tn_op_info {
  uint8_t op_class;
  uint8_t arity, takes;     /* of an elementwise op: how many operands, and of which dtypes */
  int8_t first_dim;         /* the args from this one on may be symbolic dims; -1 if none may */
  uint8_t cost;             /* of one element in compiled code, in additions */
  uint8_t interpreted_cost; /* likewise in the interpreter */
  uint8_t flags;
} tn_op_info;

/* clang-format off */
#define TN_OPS(X)                                                                                                      \
  X(NONE,                OTHER,       0, NOTHING, -1,   0,  1, 0)                                                      \
  X(CONST,               LEAF,        0, NOTHING, -1,   0,  0, 0)                                                      \
  X(BUFFER,              LEAF,        0, NOTHING,  0,   0,  1, 0)                                                      \
  X(PARAM,               LEAF,        0, NOTHING,  1,   0,  1, 0)                                                      \
  X(EMPTY,               LEAF,        0, NOTHING,  1,   0,  1, 0)                                                      \
  X(IOTA,                LEAF,        0, NOTHING,  0,   0,  1, 0)                                                      \
  X(VARIABLE,            LEAF,        0, NOTHING, -1,   0,  1, 0)                                                      \
  X(SCALAR,              LEAF,        0, NOTHING, -1,   0,  1, 0)                                                      \
  X(AXIS,                LEAF,        0, NOTHING,  1,   0,  1, 0)                                                      \
  X(CAST,                ELEMENTWISE, 1, ANY,     -1,   1,  3, 0)                                                      \
  X(BITCAST,             ELEMENTWISE, 1, ANY,     -1,   1,  1, 0)                                                      \
  X(NEG,                 ELEMENTWISE, 1, ANY,     -1,   1,  1, 0)                                                      \
  X(ABS,                 ELEMENTWISE, 1, ANY,     -1,   1,  1, 0)                                                      \
  X(SQRT,                ELEMENTWISE, 1, FLOATS,  -1,   4, 20, 0)                                                      \
  X(EXP,                 ELEMENTWISE, 1, FLOATS,  -1,  12, 20, TN_MATH_FUNCTION)                                       \
  X(EXP2,                ELEMENTWISE, 1, FLOATS,  -1,  12, 20, TN_MATH_FUNCTION)                                       \
  X(EXPM1,               ELEMENTWISE, 1, FLOATS,  -1,  12, 20, TN_MATH_FUNCTION)                                       \
  X(LOG,                 ELEMENTWISE, 1, FLOATS,  -1,  12, 20, TN_MATH_FUNCTION)                                       \
  X(LOG2,                ELEMENTWISE, 1, FLOATS,  -1,  12, 20, TN_MATH_FUNCTION)                                       \
  X(LOG1P,               ELEMENTWISE, 1, FLOATS,  -1,  12, 20, TN_MATH_FUNCTION)                                       \
  X(SIN,                 ELEMENTWISE, 1, FLOATS,  -1,  12, 20, TN_MATH_FUNCTION)                                       \
  X(COS,                 ELEMENTWISE, 1, FLOATS,  -1,  12, 20, TN_MATH_FUNCTION)                                       \
  X(TANH,                ELEMENTWISE, 1, FLOATS,  -1,  12, 20, TN_MATH_FUNCTION)                                       \
  X(ERF,                 ELEMENTWISE, 1, FLOATS,  -1,  12, 20, TN_MATH_FUNCTION)                                       \
  X(FLOOR,               ELEMENTWISE, 1, ANY,     -1,   1, 20, 0)                                                      \
  X(TRUNC,               ELEMENTWISE, 1, ANY,     -1,   1, 20, 0)                                                      \
  X(ROUND,               ELEMENTWISE, 1, ANY,     -1,   1, 20, 0)                                                      \
  X(RELU,                ELEMENTWISE, 1, ANY,     -1,   1,  1, 0)                                                      \
  X(SIGMOID,             ELEMENTWISE, 1, FLOATS,  -1,  12,  1, 0)                                                      \
  X(ADD,                 ELEMENTWISE, 2, ANY,     -1,   1,  1, TN_COMMUTES)                                            \
  X(SUB,                 ELEMENTWISE, 2, ANY,     -1,   1,  1, 0)                                                      \
  X(MUL,                 ELEMENTWISE, 2, ANY,     -1,   1,  1, TN_COMMUTES)                                            \
  X(DIV,                 ELEMENTWISE, 2, FLOATS,  -1,   4,  1, 0)                                                      \
  X(FLOORDIV,            ELEMENTWISE, 2, INTS,    -1,   4, 30, 0)                                                      \
  X(MOD,                 ELEMENTWISE, 2, INTS,    -1,   4, 30, 0)                                                      \
  X(FMOD,                ELEMENTWISE, 2, FLOATS,  -1,  40, 30, TN_MATH_FUNCTION)                                       \
  X(POW,                 ELEMENTWISE, 2, FLOATS,  -1,  40, 30, TN_MATH_FUNCTION)                                       \
  X(ATAN2,               ELEMENTWISE, 2, FLOATS,  -1,  40, 30, TN_MATH_FUNCTION)                                       \
  X(MAX,                 ELEMENTWISE, 2, ANY,     -1,   1,  1, TN_COMMUTES)                                            \
  X(MIN,                 ELEMENTWISE, 2, ANY,     -1,   1,  1, TN_COMMUTES)                                            \
  X(LT,                  COMPARISON,  2, ANY,     -1,   1,  1, 0)                                                      \
  X(LE,                  COMPARISON,  2, ANY,     -1,   1,  1, 0)                                                      \
  X(EQ,                  COMPARISON,  2, ANY,     -1,   1,  1, TN_COMMUTES)                                            \
  X(NE,                  COMPARISON,  2, ANY,     -1,   1,  1, TN_COMMUTES)                                            \
  X(AND,                 ELEMENTWISE, 2, BITS,    -1,   1,  1, TN_COMMUTES)                                            \
  X(OR,                  ELEMENTWISE, 2, BITS,    -1,   1,  1, TN_COMMUTES)                                            \
  X(XOR,                 ELEMENTWISE, 2, BITS,    -1,   1,  1, TN_COMMUTES)                                            \
  X(SHL,                 ELEMENTWISE, 2, INTS,    -1,   1,  1, 0)                                                      \
  X(SHR,                 ELEMENTWISE, 2, INTS,    -1,   1,  1, 0)                                                      \
  X(THREEFRY,            ELEMENTWISE, 2, INTS,    -1, 100,  1, 0)                                                      \
  X(WHERE,               ELEMENTWISE, 3, ANY,     -1,   1,  1, 0)                                                      \
  X(COMPLEX,             ELEMENTWISE, 2, NOTHING, -1,   0,  1, 0)                                                      \
  X(REAL,                ELEMENTWISE, 1, NOTHING, -1,   0,  1, 0)                                                      \
  X(IMAG,                ELEMENTWISE, 1, NOTHING, -1,   0,  1, 0)                                                      \
  X(RESHAPE,             MOVEMENT,    0, NOTHING,  0,   0,  1, 0)                                                      \
  X(EXPAND,              MOVEMENT,    0, NOTHING,  0,   0,  1, 0)                                                      \
  X(PERMUTE,             MOVEMENT,    0, NOTHING, -1,   0,  1, 0)                                                      \
  X(FLIP,                MOVEMENT,    0, NOTHING, -1,   0,  1, 0)                                                      \
  X(SHRINK,              MOVEMENT,    0, NOTHING,  0,   0,  1, 0)                                                      \
  X(PAD,                 MOVEMENT,    0, NOTHING,  0,   0,  1, 0)                                                      \
  X(WINDOW,              MOVEMENT,    0, NOTHING,  1,   0,  1, 0)                                                      \
  X(STRIDED,             MOVEMENT,    0, NOTHING,  0,   0,  1, 0)                                                      \
  X(REDUCE,              ACROSS,      0, NOTHING, -1,   1,  3, 0)                                                      \
  X(FOLD,                ACROSS,      0, NOTHING,  1,   1,  1, 0)                                                      \
  X(GATHER,              ACROSS,      0, NOTHING, -1,  40,  1, 0)                                                      \
  X(SCATTER,             ACROSS,      0, NOTHING, -1,   1,  1, 0)                                                      \
  X(SCAN,                ACROSS,      0, NOTHING, -1,   1,  3, 0)                                                      \
  X(ARGSORT,             ACROSS,      0, NOTHING, -1,   1,  1, 0)                                                      \
  X(CONTIGUOUS,          OTHER,       0, NOTHING, -1,   1,  1, 0)                                                      \
  X(CONTIGUOUS_BACKWARD, OTHER,       0, NOTHING, -1,   1,  1, 0)                                                      \
  X(DETACH,              OTHER,       0, NOTHING, -1,   1,  1, 0)                                                      \
  X(COPY,                OTHER,       0, NOTHING, -1,   1,  1, 0)                                                      \
  X(LOAD,                OTHER,       0, NOTHING, -1,   1,  1, 0)                                                      \
  X(STORE,               OTHER,       0, NOTHING, -1,   1,  1, 0)                                                      \
  X(AFTER,               OTHER,       0, NOTHING, -1,   1,  1, 0)                                                      \
  X(CALL,                OTHER,       0, NOTHING, -1,   1,  1, 0)                                                      \
  X(END,                 OTHER,       0, NOTHING, -1,   1,  1, 0)                                                      \
  X(SINK,                OTHER,       0, NOTHING, -1,   1,  1, 0)                                                      \
  X(CHECK,               OTHER,       0, NOTHING,  1,   1,  1, 0)
/* clang-format on */

#define TN_OP_ROW(name, op_class, arity, takes, ...)                                                                   \
  [TIN_OP_##name] = {TN_CLASS_##op_class, arity, TN_TAKES_##takes, __VA_ARGS__},
static const tn_op_info tn_op_table[TIN_OP_COUNT] = {TN_OPS(TN_OP_ROW)};

/* What is no op has the row of NONE. */
TN_INLINE const tn_op_info *tn_op_row(tin_op op) {
  return &tn_op_table[(unsigned)op < TIN_OP_COUNT ? op : TIN_OP_NONE];
}

TN_INLINE int tn_arity(tin_op op) { return tn_op_row(op)->arity; }
TN_INLINE bool tn_is_elementwise(tin_op op) { return tn_arity(op) > 0; }
TN_INLINE bool tn_is_comparison(tin_op op) { return tn_op_row(op)->op_class == TN_CLASS_COMPARISON; }
TN_INLINE bool tn_is_movement(tin_op op) { return tn_op_row(op)->op_class == TN_CLASS_MOVEMENT; }
TN_INLINE bool tn_works_across(tin_op op) { return tn_op_row(op)->op_class == TN_CLASS_ACROSS; }
TN_INLINE bool tn_is_commutative(tin_op op) { return tn_op_row(op)->flags & TN_COMMUTES; }
TN_INLINE bool tn_is_math_function(tin_op op) { return tn_op_row(op)->flags & TN_MATH_FUNCTION; }

#endif
