/* Streams: the stretches of memory that a factor reads for one row as K goes by, such as the row's quantized blocks.
 *
 * A warp copies a *step* of each stream of its rows to a stage in shared memory, in whole aligned chunks. The factor's
 * expressions then run as they are, with their loads redirected there, so no layout of a block is known here. */
#ifndef TN_GPU_STREAMS_H
#define TN_GPU_STREAMS_H

#include "codegen/gpu/pass.h"

enum { TN_MAX_STREAMS = 4, TN_MAX_ADDENDS = 12, TN_MAX_STREAMED_ROWS = 32 };

/* A part of an address: the sum of some expressions, each times a constant. */
typedef struct tn_addends {
  int count;
  struct {
    int64_t expr, times;
  } at[TN_MAX_ADDENDS];
} tn_addends;

typedef struct tn_row_stream {
  const tin_expr *load; /* one of those that read it */
  tn_addends by_row;
  int64_t stride;            /* along the first axis of K; this and what follows are in bytes */
  int64_t first, end;        /* of what is read while that axis is 0 */
  bool is_skewed;            /* its steps do not all start at a chunk */
  int chunks, pitch, offset; /* that a row has in a step; from one row to the next; of its rows in a stage */
} tn_row_stream;

typedef struct tn_streams {
  const tin_kernel *kernel;
  tn_nest rows, k;
  int count;
  tn_row_stream at[TN_MAX_STREAMS];
  int8_t *of_load; /* for each expression, 1 + its stream, or 0 */
  int trips, step; /* of the first axis of K in a step, and the positions that makes */
  int n_rows, stage_bytes;
} tn_streams;

/* Finds the streams of `factor`, and a step that is a multiple of `unit`. False if there are none. */
bool tn_find_streams(tn_writer *w, tn_streams *s, int factor, int unit);
void tn_lay_out_stage(tn_streams *s, int n_rows);

/* A row that a thread reads or copies. */
typedef struct tn_streamed_row {
  tn_iteration at;
  tn_formula *number;                 /* in the stage */
  tn_formula *starts[TN_MAX_STREAMS]; /* bytes into each stream's buffer */
} tn_streamed_row;
/* Rows past the last stand on it. */
tn_streamed_row tn_streamed_row_at(tn_writer *w, const tn_streams *s, const tn_iteration *outer, tn_formula *first,
                                   tn_formula *number);

/* The rows whose chunks this thread copies, and the statements that start those copies. */
tn_streamed_row *tn_rows_to_copy(tn_writer *w, const tn_streams *s, const tn_iteration *outer, tn_formula *first);
void tn_copy_step(tn_writer *w, const tn_streams *s, tn_streamed_row *rows, tn_formula *stage, tn_formula *step);

/* A position of a row, within a step that is staged. */
typedef struct tn_staged_point {
  const tn_streamed_row *row;
  tn_formula *stage, *step, *trip;
  tn_iteration at;
} tn_staged_point;
tn_staged_point tn_staged_point_at(tn_writer *w, const tn_streams *s, const tn_streamed_row *row, tn_formula *stage,
                                   tn_formula *step, tn_formula *position);
tn_formula *tn_staged_value(tn_writer *w, const tn_streams *s, tn_staged_point *point, int expr);
/* Sets `words` to the values of `expr`, of one or two bytes, at `length` positions from there on. */
void tn_staged_words(tn_writer *w, const tn_streams *s, tn_staged_point *point, tn_formula *position, int expr,
                     int length, tn_formula **words);

#endif
