/* Attention for any GPU, in the C that CUDA and OpenCL share. It goes as attention_tensor.cu does, in float32.
 *
 * The threads form a SIDE by SIDE square. Of a TILE by TILE block of scores, each holds HELD rows and HELD columns that
 * lie SIDE apart; of a TILE by SPAN block of results, the same rows and some groups of four columns.
 *
 * The text before this defines those, the sizes (HEADS, KEY_HEADS, QUERIES, KEYS, KEY_WIDTH, VALUE_WIDTH), CAUSAL,
 * MASKED, SCALE, the type `element`, and `widen`, `narrow` and `with_mask`. */

#define HELD (TILE / SIDE)
#define SHARE (SPAN / SIDE)
#define PITCH (SPAN + 4)
#define SCORE_PITCH (TILE + 4)
#define SHARING (HEADS / KEY_HEADS)
#define HIDDEN (-f32_from_bits(0x7f800000u))
#define EACH(i, count) _Pragma("unroll") for (i32 i = 0; i < (count); i++)
#define MY_ROW(i) (thread / SIDE + (i)*SIDE)
#define MY_COLUMN(j) (thread % SIDE + (j)*SIDE)

typedef struct Operand {
  GLOBAL const void *data;
  i64 offset, by_batch, by_head, by_row, by_column;
} Operand;

HELPER i64 place_in(Operand x, i32 batch, i32 head, i32 row, i32 column) {
  return x.offset + batch * x.by_batch + head * x.by_head + row * x.by_row + column * x.by_column;
}

HELPER f32 read_element(Operand x, i32 batch, i32 head, i32 row, i32 column) {
  return widen(((GLOBAL const element *)x.data)[place_in(x, batch, head, row, column)]);
}

/* Fills a tile with the rows from `first` on, and with zeros beyond the `rows` by `width` that there are. */
HELPER void fetch(i32 thread, LOCAL f32 *tile, Operand x, i32 batch, i32 head, i32 first, i32 rows, i32 width) {
#pragma unroll 8
  for (i32 i = 0; i < TILE * SPAN; i += SIDE * SIDE) {
    const i32 line = (i + thread) / SPAN, column = (i + thread) % SPAN;
    tile[line * PITCH + column] =
        first + line < rows && column < width ? read_element(x, batch, head, first + line, column) : 0;
  }
}

HELPER float4 four_at(LOCAL const f32 *tile, i32 place) { return *(LOCAL const float4 *)(tile + place); }

/* sums = a * b^T */
HELPER void compare_rows(i32 thread, f32 sums[HELD][HELD], LOCAL const f32 *a, LOCAL const f32 *b, i32 width) {
  EACH (i, HELD)
    EACH (j, HELD) sums[i][j] = 0;
#pragma unroll 4
  for (i32 k = 0; k < width; k += 4) {
    float4 x[HELD], y[HELD];
    EACH (i, HELD) x[i] = four_at(a, MY_ROW(i) * PITCH + k), y[i] = four_at(b, MY_COLUMN(i) * PITCH + k);
    EACH (i, HELD)
      EACH (j, HELD) {
        sums[i][j] = sums[i][j] + x[i].x * y[j].x + x[i].y * y[j].y + x[i].z * y[j].z + x[i].w * y[j].w;
      }
  }
}

/* sums += weights * b. The weights pass through `exchange`, since each thread needs whole rows of them. */
HELPER void mix_rows(i32 thread, f32 sums[HELD][SHARE], f32 weights[HELD][HELD], LOCAL f32 *exchange,
                     LOCAL const f32 *b) {
  BARRIER();
  EACH (i, HELD)
    EACH (j, HELD) exchange[MY_ROW(i) * SCORE_PITCH + MY_COLUMN(j)] = weights[i][j];
  BARRIER();
#pragma unroll 8
  for (i32 k = 0; k < TILE; k++) {
    EACH (j, SHARE / 4) {
      const float4 y = four_at(b, k * PITCH + 4 * MY_COLUMN(j));
      EACH (i, HELD) {
        const f32 x = exchange[MY_ROW(i) * SCORE_PITCH + k];
        sums[i][4 * j] += x * y.x, sums[i][4 * j + 1] += x * y.y;
        sums[i][4 * j + 2] += x * y.z, sums[i][4 * j + 3] += x * y.w;
      }
    }
  }
}

/* Replaces each of the thread's values with the sum, or the maximum, over the threads that share its row. */
HELPER void combine_rows(i32 thread, f32 values[HELD], LOCAL f32 *exchange, bool by_maximum) {
#ifdef __CUDACC_RTC__
  EACH (i, HELD)
    for (i32 distance = 1; distance < SIDE; distance *= 2) {
      const f32 other = __shfl_xor_sync(~0u, values[i], distance);
      values[i] = by_maximum ? fmax(values[i], other) : values[i] + other;
    }
#else
  BARRIER();
  EACH (i, HELD) exchange[MY_ROW(i) * SCORE_PITCH + thread % SIDE] = values[i];
  BARRIER();
  EACH (i, HELD) {
    LOCAL const f32 *row = exchange + MY_ROW(i) * SCORE_PITCH;
    values[i] = row[0];
    EACH (j, SIDE - 1) values[i] = by_maximum ? fmax(values[i], row[j + 1]) : values[i] + row[j + 1];
  }
#endif
}

HELPER f32 score_of(f32 product, Operand mask, i32 batch, i32 head, i32 query, i32 key) {
  if (query >= QUERIES || key >= KEYS || (CAUSAL && key > query)) return HIDDEN;
  return with_mask(product * SCALE, mask.data, place_in(mask, batch, head, query, key));
}

HELPER void write_rows(i32 thread, GLOBAL element *to, f32 sums[HELD][SHARE], f32 factor, i32 first, i32 rows,
                       i32 width) {
  EACH (i, HELD)
    EACH (j, SHARE) {
      const i32 row = first + MY_ROW(i), column = 4 * MY_COLUMN(j / 4) + j % 4;
      if (row < rows && column < width) to[(i64)row * width + column] = narrow(sums[i][j] * factor);
    }
}

#define QUERY_TILES ((QUERIES + TILE - 1) / TILE)
#define KEY_TILES ((KEYS + TILE - 1) / TILE)

HELPER void attend(i32 thread, i32 task, LOCAL f32 *shared, Operand q, Operand k, Operand v, Operand mask,
                   GLOBAL element *out, GLOBAL f32 *lse) {
  /* The keys are done with by the time of the exchange. Reusing their memory leaves room for a second block. */
  LOCAL f32 *queries = shared, *values = queries + TILE * PITCH, *keys = values + TILE * PITCH, *exchange = keys;
  const i32 first = (QUERY_TILES - 1 - task % QUERY_TILES) * TILE, batch = task / QUERY_TILES / HEADS,
            head = task / QUERY_TILES % HEADS;
  const i64 rows_before = (i64)(task / QUERY_TILES) * QUERIES;
  f32 outputs[HELD][SHARE] = {{0}}, totals[HELD] = {0}, peaks[HELD];
  EACH (i, HELD) peaks[i] = HIDDEN;
  fetch(thread, queries, q, batch, head, first, QUERIES, KEY_WIDTH);

  for (i32 key = 0; key < (CAUSAL ? min(KEYS, first + TILE) : KEYS); key += TILE) {
    f32 scores[HELD][HELD], higher[HELD];
    BARRIER();
    fetch(thread, keys, k, batch, head / SHARING, key, KEYS, KEY_WIDTH);
    fetch(thread, values, v, batch, head / SHARING, key, KEYS, VALUE_WIDTH);
    BARRIER();
    compare_rows(thread, scores, queries, keys, KEY_WIDTH);
    EACH (i, HELD) {
      higher[i] = peaks[i];
      EACH (j, HELD) {
        scores[i][j] = score_of(scores[i][j], mask, batch, head, first + MY_ROW(i), key + MY_COLUMN(j));
        higher[i] = fmax(higher[i], scores[i][j]);
      }
    }
    combine_rows(thread, higher, exchange, true);
    EACH (i, HELD) {
      const f32 reference = higher[i] == HIDDEN ? 0 : higher[i], shrink = exp(peaks[i] - reference);
      peaks[i] = higher[i];
      totals[i] *= shrink;
      EACH (j, SHARE) outputs[i][j] *= shrink;
      EACH (j, HELD) totals[i] += scores[i][j] = exp(scores[i][j] - reference);
    }
    mix_rows(thread, outputs, scores, exchange, values);
  }

  combine_rows(thread, totals, exchange, false);
  EACH (i, HELD) {
    const i32 row = first + MY_ROW(i);
    if (thread % SIDE == 0 && row < QUERIES) lse[rows_before + row] = totals[i] == 0 ? 0 : peaks[i] + log(totals[i]);
    EACH (j, SHARE) outputs[i][j] = totals[i] == 0 ? 0 : outputs[i][j] / totals[i];
  }
  write_rows(thread, out + rows_before * VALUE_WIDTH, outputs, 1, first, QUERIES, VALUE_WIDTH);
}

HELPER f32 read_lse(Operand lse, i32 batch, i32 head, i32 query) {
  return ((GLOBAL const f32 *)lse.data)[place_in(lse, batch, head, min(query, QUERIES - 1), 0)];
}

/* Also leaves each query's sum(d_out * out) in `dots`, for the next pass. */
HELPER void differentiate_queries(i32 thread, i32 task, LOCAL f32 *shared, Operand q, Operand k, Operand v,
                                  Operand mask, Operand out, Operand lse, Operand d_out, GLOBAL element *d_q,
                                  GLOBAL f32 *dots) {
  LOCAL f32 *queries = shared, *gradients = queries + TILE * PITCH, *keys = gradients + TILE * PITCH;
  LOCAL f32 *values = keys + TILE * PITCH, *exchange = values + TILE * PITCH;
  const i32 first = (QUERY_TILES - 1 - task % QUERY_TILES) * TILE, batch = task / QUERY_TILES / HEADS,
            head = task / QUERY_TILES % HEADS;
  const i64 rows_before = (i64)(task / QUERY_TILES) * QUERIES;
  f32 sums[HELD][SHARE] = {{0}}, my_dots[HELD] = {0}, references[HELD];
  fetch(thread, queries, q, batch, head, first, QUERIES, KEY_WIDTH);
  fetch(thread, gradients, d_out, batch, head, first, QUERIES, VALUE_WIDTH);
  fetch(thread, values, out, batch, head, first, QUERIES, VALUE_WIDTH);
  BARRIER();
  EACH (i, HELD) {
    references[i] = read_lse(lse, batch, head, first + MY_ROW(i));
    EACH (j, SHARE)
      my_dots[i] += gradients[MY_ROW(i) * PITCH + MY_COLUMN(j)] * values[MY_ROW(i) * PITCH + MY_COLUMN(j)];
  }
  combine_rows(thread, my_dots, exchange, false);
  EACH (i, HELD)
    if (thread % SIDE == 0 && first + MY_ROW(i) < QUERIES) dots[rows_before + first + MY_ROW(i)] = my_dots[i];

  for (i32 key = 0; key < (CAUSAL ? min(KEYS, first + TILE) : KEYS); key += TILE) {
    f32 scores[HELD][HELD], d_weights[HELD][HELD];
    BARRIER();
    fetch(thread, keys, k, batch, head / SHARING, key, KEYS, KEY_WIDTH);
    fetch(thread, values, v, batch, head / SHARING, key, KEYS, VALUE_WIDTH);
    BARRIER();
    compare_rows(thread, scores, queries, keys, KEY_WIDTH);
    compare_rows(thread, d_weights, gradients, values, VALUE_WIDTH);
    EACH (i, HELD)
      EACH (j, HELD) {
        const f32 score = score_of(scores[i][j], mask, batch, head, first + MY_ROW(i), key + MY_COLUMN(j));
        scores[i][j] = exp(score - references[i]) * (d_weights[i][j] - my_dots[i]);
      }
    mix_rows(thread, sums, scores, exchange, keys);
  }
  write_rows(thread, d_q + rows_before * KEY_WIDTH, sums, SCALE, first, QUERIES, KEY_WIDTH);
}

HELPER void differentiate_keys(i32 thread, i32 task, LOCAL f32 *shared, Operand q, Operand k, Operand v, Operand mask,
                               Operand lse, Operand d_out, GLOBAL element *d_k, GLOBAL element *d_v,
                               GLOBAL const f32 *dots) {
  LOCAL f32 *queries = shared, *gradients = queries + TILE * PITCH, *keys = gradients + TILE * PITCH;
  LOCAL f32 *values = keys + TILE * PITCH, *exchange = values + TILE * PITCH;
  const i32 first = task % KEY_TILES * TILE, batch = task / KEY_TILES / KEY_HEADS,
            key_head = task / KEY_TILES % KEY_HEADS;
  const i32 first_tile = CAUSAL ? first / TILE : 0;
  const i64 rows_before = (i64)(task / KEY_TILES) * KEYS;
  f32 key_sums[HELD][SHARE] = {{0}}, value_sums[HELD][SHARE] = {{0}};
  fetch(thread, keys, k, batch, key_head, first, KEYS, KEY_WIDTH);
  fetch(thread, values, v, batch, key_head, first, KEYS, VALUE_WIDTH);

  for (i32 turn = first_tile * SHARING; turn < QUERY_TILES * SHARING; turn++) {
    const i32 head = key_head * SHARING + turn % SHARING, first_query = turn / SHARING * TILE;
    f32 weights[HELD][HELD], d_scores[HELD][HELD];
    BARRIER();
    fetch(thread, queries, q, batch, head, first_query, QUERIES, KEY_WIDTH);
    fetch(thread, gradients, d_out, batch, head, first_query, QUERIES, VALUE_WIDTH);
    BARRIER();
    compare_rows(thread, weights, keys, queries, KEY_WIDTH);
    compare_rows(thread, d_scores, values, gradients, VALUE_WIDTH);
    EACH (j, HELD) {
      const i32 query = first_query + MY_COLUMN(j);
      const f32 reference = read_lse(lse, batch, head, query);
      const f32 dot_product = dots[(i64)(batch * HEADS + head) * QUERIES + min(query, QUERIES - 1)];
      EACH (i, HELD) {
        weights[i][j] = exp(score_of(weights[i][j], mask, batch, head, query, first + MY_ROW(i)) - reference);
        d_scores[i][j] = weights[i][j] * (d_scores[i][j] - dot_product);
      }
    }
    mix_rows(thread, value_sums, weights, exchange, gradients);
    mix_rows(thread, key_sums, d_scores, exchange, queries);
  }
  write_rows(thread, d_k + rows_before * KEY_WIDTH, key_sums, SCALE, first, KEYS, KEY_WIDTH);
  write_rows(thread, d_v + rows_before * VALUE_WIDTH, value_sums, 1, first, KEYS, VALUE_WIDTH);
}
