/* Attention for any GPU, in the C that CUDA and OpenCL share. It goes as attention_tensor.cu does, in float32.
 *
 * The threads form a SIDE by SIDE square. Of a TILE by TILE block of scores, each holds HELD rows and HELD columns that
 * lie SIDE apart; of a TILE by SPAN block of results, the same rows and some groups of four columns.
 *
 * The text before this has attention_common.cu, and defines those, the type `Element`, and `widen` and `narrow_one`. */

#define HELD (TILE / SIDE)
#define SHARE (SPAN / SIDE)
#define STRIDE (SPAN + 4)
#define SCORE_STRIDE (TILE + 4)
#define MY_ROW(i) (thread / SIDE + (i)*SIDE)
#define MY_COLUMN(j) (thread % SIDE + (j)*SIDE)

typedef struct Strided {
  GLOBAL const void *data;
  i64 offset, by_batch, by_head, by_row, by_column;
} Strided;

HELPER i64 offset_in(Strided x, i32 batch, i32 head, i32 row, i32 column) {
  return x.offset + batch * x.by_batch + head * x.by_head + row * x.by_row + column * x.by_column;
}

HELPER f32 read_element(Strided x, i32 batch, i32 head, i32 row, i32 column) {
  return widen(((GLOBAL const Element *)x.data)[offset_in(x, batch, head, row, column)]);
}

/* Fills a tile with the rows from `first` on, and with zeros beyond the `rows` by `width` that there are. */
HELPER void load_tile(i32 thread, LOCAL f32 *tile, Strided x, i32 batch, i32 head, i32 first, i32 rows, i32 width) {
#pragma unroll 8
  for (i32 i = 0; i < TILE * SPAN; i += SIDE * SIDE) {
    const i32 line = (i + thread) / SPAN, column = (i + thread) % SPAN;
    tile[line * STRIDE + column] =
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
    EACH (i, HELD) x[i] = four_at(a, MY_ROW(i) * STRIDE + k), y[i] = four_at(b, MY_COLUMN(i) * STRIDE + k);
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
    EACH (j, HELD) exchange[MY_ROW(i) * SCORE_STRIDE + MY_COLUMN(j)] = weights[i][j];
  BARRIER();
#pragma unroll 8
  for (i32 k = 0; k < TILE; k++) {
    EACH (j, SHARE / 4) {
      const float4 y = four_at(b, k * STRIDE + 4 * MY_COLUMN(j));
      EACH (i, HELD) {
        const f32 x = exchange[MY_ROW(i) * SCORE_STRIDE + k];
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
  EACH (i, HELD) exchange[MY_ROW(i) * SCORE_STRIDE + thread % SIDE] = values[i];
  BARRIER();
  EACH (i, HELD) {
    LOCAL const f32 *row = exchange + MY_ROW(i) * SCORE_STRIDE;
    values[i] = row[0];
    EACH (j, SIDE - 1) values[i] = by_maximum ? fmax(values[i], row[j + 1]) : values[i] + row[j + 1];
  }
#endif
}

HELPER Place at_score(Place at, i32 query, i32 key) {
  at.query = min(query, QUERIES - 1), at.key = min(key, KEYS - 1);
  return at;
}

HELPER void write_rows(i32 thread, Strided to, i32 batch, i32 head, f32 sums[HELD][SHARE], f32 factor, i32 first,
                       i32 rows, i32 width) {
  EACH (i, HELD)
    EACH (j, SHARE) {
      const i32 row = first + MY_ROW(i), column = 4 * MY_COLUMN(j / 4) + j % 4;
      if (row < rows && column < width)
        ((GLOBAL Element *)to.data)[offset_in(to, batch, head, row, column)] = narrow_one(sums[i][j] * factor);
    }
}

HELPER GLOBAL f32 *statistic(Strided x, Place at, i32 query) {
  return (GLOBAL f32 *)x.data + offset_in(x, at.batch, at.head, min(query, QUERIES - 1), 0);
}

#define QUERY_TILES TILES_OF(QUERIES, TILE)
#define KEY_TILES TILES_OF(KEYS, TILE)

HELPER void attend(i32 thread, i32 task, LOCAL f32 *shared, Place at, Strided q, Strided k, Strided v, Strided out,
                   Strided peak, Strided log_total) {
  /* The keys are done with by the time of the exchange. Reusing their memory leaves room for a second block. */
  LOCAL f32 *queries = shared, *values = queries + TILE * STRIDE, *keys = values + TILE * STRIDE, *exchange = keys;
  const i32 first = (QUERY_TILES - 1 - task % QUERY_TILES) * TILE;
  at.batch = task / QUERY_TILES / HEADS, at.head = task / QUERY_TILES % HEADS;
  f32 outputs[HELD][SHARE] = {{0}}, totals[HELD] = {0}, peaks[HELD];
  EACH (i, HELD) peaks[i] = HIDDEN;
  load_tile(thread, queries, q, at.batch, at.head, first, QUERIES, KEY_WIDTH);

  const Range sight = keys_in_sight(at, first, TILE, TILE);
  for (i32 first_key = sight.first; first_key < sight.end; first_key += TILE) {
    f32 scores[HELD][HELD], higher[HELD];
    BARRIER();
    load_tile(thread, keys, k, at.batch, at.head / SHARING, first_key, KEYS, KEY_WIDTH);
    load_tile(thread, values, v, at.batch, at.head / SHARING, first_key, KEYS, VALUE_WIDTH);
    BARRIER();
    compare_rows(thread, scores, queries, keys, KEY_WIDTH);
    EACH (i, HELD) {
      higher[i] = peaks[i];
      EACH (j, HELD) {
        const i32 query = first + MY_ROW(i), key = first_key + MY_COLUMN(j);
        const f32 score = score_of(at_score(at, query, key), scores[i][j] * SCALE, 0);
        scores[i][j] = is_hidden(at, query, key) ? HIDDEN : score;
        higher[i] = fmax(higher[i], scores[i][j]);
      }
    }
    combine_rows(thread, higher, exchange, true);
    EACH (i, HELD) {
      const f32 reference = higher[i] == HIDDEN ? 0 : higher[i], shrink = exp(peaks[i] - reference);
      peaks[i] = higher[i];
      totals[i] *= shrink;
      EACH (j, SHARE) outputs[i][j] *= shrink;
      EACH (j, HELD) {
        totals[i] += scores[i][j] = exp(scores[i][j] - reference);
        scores[i][j] *= factor_of(at_score(at, first + MY_ROW(i), first_key + MY_COLUMN(j)), 0, 0);
      }
    }
    mix_rows(thread, outputs, scores, exchange, values);
  }

  combine_rows(thread, totals, exchange, false);
  EACH (i, HELD) {
    const i32 row = first + MY_ROW(i);
    if (thread % SIDE == 0 && row < QUERIES) {
      *statistic(peak, at, row) = totals[i] == 0 ? 0 : peaks[i];
      *statistic(log_total, at, row) = totals[i] == 0 ? MASKED_LOG_TOTAL : log(totals[i]);
    }
    EACH (j, SHARE) outputs[i][j] = totals[i] == 0 ? MASKED_FACTOR : outputs[i][j] / totals[i];
  }
  write_rows(thread, out, at.batch, at.head, outputs, 1, first, QUERIES, VALUE_WIDTH);
}

/* What the backward passes know of a query. */
typedef struct Note {
  f32 peak, log_total, dot;
} Note;

HELPER Note read_note(Strided peak, Strided log_total, Place at, i32 query, f32 dot_product) {
  const Note note = {*statistic(peak, at, query), *statistic(log_total, at, query), dot_product};
  return note;
}

/* Turns q . k into the weight times its factor, and d_out . v into the expression `gradient`. */
HELPER void differentiate_score(Place at, i32 query, i32 key, Note note, f32 *product, f32 *d_weight) {
  at = at_score(at, query, key);
  const f32 scaled = *product * SCALE, factor = factor_of(at, 0, 0);
  const f32 weight = exp(score_of(at, scaled, 0) - note.peak - note.log_total);
  const f32 gradient = gradient_of(at, scaled, weight * (factor * *d_weight - note.dot));
  *product = is_hidden(at, query, key) ? 0 : weight * factor;
  *d_weight = is_hidden(at, query, key) ? 0 : gradient;
}

/* Also writes `dots`, for the later passes. */
HELPER void differentiate_queries(i32 thread, i32 task, LOCAL f32 *shared, Place at, Strided q, Strided k, Strided v,
                                  Strided out, Strided peak, Strided log_total, Strided dots, Strided d_out,
                                  Strided d_q) {
  LOCAL f32 *queries = shared, *gradients = queries + TILE * STRIDE, *keys = gradients + TILE * STRIDE;
  LOCAL f32 *values = keys + TILE * STRIDE, *exchange = values + TILE * STRIDE;
  const i32 first = (QUERY_TILES - 1 - task % QUERY_TILES) * TILE;
  at.batch = task / QUERY_TILES / HEADS, at.head = task / QUERY_TILES % HEADS;
  f32 sums[HELD][SHARE] = {{0}}, my_dots[HELD] = {0};
  load_tile(thread, queries, q, at.batch, at.head, first, QUERIES, KEY_WIDTH);
  load_tile(thread, gradients, d_out, at.batch, at.head, first, QUERIES, VALUE_WIDTH);
  load_tile(thread, values, out, at.batch, at.head, first, QUERIES, VALUE_WIDTH);
  BARRIER();
  EACH (i, HELD)
    EACH (j, SHARE)
      my_dots[i] += gradients[MY_ROW(i) * STRIDE + MY_COLUMN(j)] * values[MY_ROW(i) * STRIDE + MY_COLUMN(j)];
  combine_rows(thread, my_dots, exchange, false);
  Note notes[HELD];
  EACH (i, HELD) {
    notes[i] = read_note(peak, log_total, at, first + MY_ROW(i), my_dots[i]);
    if (thread % SIDE == 0 && first + MY_ROW(i) < QUERIES) *statistic(dots, at, first + MY_ROW(i)) = my_dots[i];
  }

  const Range sight = keys_in_sight(at, first, TILE, TILE);
  for (i32 key = sight.first; key < sight.end; key += TILE) {
    f32 weights[HELD][HELD], d_products[HELD][HELD];
    BARRIER();
    load_tile(thread, keys, k, at.batch, at.head / SHARING, key, KEYS, KEY_WIDTH);
    load_tile(thread, values, v, at.batch, at.head / SHARING, key, KEYS, VALUE_WIDTH);
    BARRIER();
    compare_rows(thread, weights, queries, keys, KEY_WIDTH);
    compare_rows(thread, d_products, gradients, values, VALUE_WIDTH);
    EACH (i, HELD)
      EACH (j, HELD)
        differentiate_score(at, first + MY_ROW(i), key + MY_COLUMN(j), notes[i], &weights[i][j], &d_products[i][j]);
    mix_rows(thread, sums, d_products, exchange, keys);
  }
  write_rows(thread, d_q, at.batch, at.head, sums, SCALE, first, QUERIES, KEY_WIDTH);
}

HELPER void differentiate_keys(i32 thread, i32 task, LOCAL f32 *shared, Place at, Strided q, Strided k, Strided v,
                               Strided peak, Strided log_total, Strided dots, Strided d_out, Strided d_k, Strided d_v) {
  LOCAL f32 *queries = shared, *gradients = queries + TILE * STRIDE, *keys = gradients + TILE * STRIDE;
  LOCAL f32 *values = keys + TILE * STRIDE, *exchange = values + TILE * STRIDE;
  const i32 first = task % KEY_TILES * TILE, key_head = task / KEY_TILES % KEY_HEADS;
  at.batch = task / KEY_TILES / KEY_HEADS, at.head = key_head * SHARING;
  f32 key_sums[HELD][SHARE] = {{0}}, value_sums[HELD][SHARE] = {{0}};
  load_tile(thread, keys, k, at.batch, key_head, first, KEYS, KEY_WIDTH);
  load_tile(thread, values, v, at.batch, key_head, first, KEYS, VALUE_WIDTH);

  const Range sight = queries_in_sight(at, first, TILE, TILE);
  for (i32 trip = sight.first / TILE * SHARING; trip < TILES_OF(sight.end, TILE) * SHARING; trip++) {
    const i32 first_query = trip / SHARING * TILE;
    at.head = key_head * SHARING + trip % SHARING;
    f32 weights[HELD][HELD], d_products[HELD][HELD];
    BARRIER();
    load_tile(thread, queries, q, at.batch, at.head, first_query, QUERIES, KEY_WIDTH);
    load_tile(thread, gradients, d_out, at.batch, at.head, first_query, QUERIES, VALUE_WIDTH);
    BARRIER();
    compare_rows(thread, weights, keys, queries, KEY_WIDTH);
    compare_rows(thread, d_products, values, gradients, VALUE_WIDTH);
    EACH (j, HELD) {
      const i32 query = first_query + MY_COLUMN(j);
      const Note note = read_note(peak, log_total, at, query, *statistic(dots, at, query));
      EACH (i, HELD) differentiate_score(at, query, first + MY_ROW(i), note, &weights[i][j], &d_products[i][j]);
    }
    mix_rows(thread, value_sums, weights, exchange, gradients);
    mix_rows(thread, key_sums, d_products, exchange, queries);
  }
  write_rows(thread, d_k, at.batch, key_head, key_sums, SCALE, first, KEYS, KEY_WIDTH);
  write_rows(thread, d_v, at.batch, key_head, value_sums, 1, first, KEYS, VALUE_WIDTH);
}

HELPER void differentiate_term(i32 thread, i32 task, LOCAL f32 *shared, Place at, Strided q, Strided k, Strided v,
                               Strided peak, Strided log_total, Strided dots, Strided d_out, Strided d_term) {
  LOCAL f32 *queries = shared, *gradients = queries + TILE * STRIDE, *keys = gradients + TILE * STRIDE;
  LOCAL f32 *values = keys + TILE * STRIDE;
  const i32 first_key = task % KEY_TILES * TILE, first = task / KEY_TILES % QUERY_TILES * TILE;
  const i32 matrix = task / KEY_TILES / QUERY_TILES;
  f32 sums[HELD][HELD] = {{0}};
  for (i32 trip = 0; trip < TERM_TRIPS; trip++) {
    at = at_term_trip(at, matrix, trip);
    f32 weights[HELD][HELD], d_terms[HELD][HELD];
    BARRIER();
    load_tile(thread, queries, q, at.batch, at.head, first, QUERIES, KEY_WIDTH);
    load_tile(thread, gradients, d_out, at.batch, at.head, first, QUERIES, VALUE_WIDTH);
    load_tile(thread, keys, k, at.batch, at.head / SHARING, first_key, KEYS, KEY_WIDTH);
    load_tile(thread, values, v, at.batch, at.head / SHARING, first_key, KEYS, VALUE_WIDTH);
    BARRIER();
    compare_rows(thread, weights, queries, keys, KEY_WIDTH);
    compare_rows(thread, d_terms, gradients, values, VALUE_WIDTH);
    EACH (i, HELD) {
      const i32 query = first + MY_ROW(i);
      const Note note = read_note(peak, log_total, at, query, *statistic(dots, at, query));
      EACH (j, HELD) {
        differentiate_score(at, query, first_key + MY_COLUMN(j), note, &weights[i][j], &d_terms[i][j]);
        sums[i][j] += d_terms[i][j];
      }
    }
  }
  EACH (i, HELD)
    EACH (j, HELD) {
      const i32 query = first + MY_ROW(i), key = first_key + MY_COLUMN(j);
      if (query < QUERIES && key < KEYS)
        ((GLOBAL f32 *)d_term.data)[offset_in(d_term, matrix / TERM_HEADS, matrix % TERM_HEADS, query, key)] = sums[i][j];
    }
}
