/* Attention and its gradient, a block of keys against a block of queries at a time.
 *
 * The lanes are queries: a block of scores is held as (key, query). So the softmax runs down whole vectors, and keys
 * and values are the broadcast side of every product, which is read where it lies. The register tile is $1 rows by $2
 * vectors, which makes a block $2 * $N queries wide. A block has KEYS keys, the most whole tiles that 64 holds.
 *
 * The last parameter of a pass is the instruction of its products: see attend_products.inc.
 *
 * A term that varies along both queries and keys is staged: each block of it is transposed to lie as the scores do. */

HELPER matrix matrix_at_$V(void *const *buffers, const operand *of, i64 batch, i64 head, i64 row) {
  const i64 offset = of->offset + batch * of->strides[0] + head * of->strides[1] + row * of->strides[2];
  return (matrix){buffers[of->buffer], of->stored, offset, of->strides[2], of->strides[3]};
}

/* Up to a vector of `count` elements of a row, and then zeros. A bool is 0 or 1. */
SHARED $V read_any_$V(const matrix *from, i64 at, i64 count) {
  const $M mask = first_$M(count);
  const int size = from->stored == STORED_F32 ? 4 : from->stored == STORED_BOOL ? 1 : 2;
  const char *start = (const char *)from->base + at * size;
  i32x$N bits = {0};
  if (from->column_step == 1 && size == 2) {
    bits = load_where_u16x$N(start, mask);
  } else if (from->column_step == 1 && size == 1) {
    bits = load_where_u8x$N(start, mask);
  } else {
    for (i64 lane = 0; lane < least(count, $N); lane++, start += from->column_step * size)
      bits[lane] = size == 4 ? *(const i32 *)start : size == 2 ? *(const u16 *)start : *start;
  }
  if (size == 1) return __builtin_convertvector(bits, $V);
  return size == 4 ? ($V)bits : from->stored == STORED_BF16 ? from_bf16_$V(bits) : from_f16_$V(bits);
}

HELPER $V read_vector_$V(const matrix *from, i64 row, i64 column, i64 n_columns) {
  const i64 at = from->offset + row * from->row_step + column * from->column_step;
  if (from->stored == STORED_BF16 && from->column_step == 1 && n_columns - column >= $N)
    return from_bf16_$V(load_u16x$N((const u16 *)from->base + at));
  if (from->stored != STORED_F32 || from->column_step != 1) return read_any_$V(from, at, n_columns - column);
  const f32 *start = (const f32 *)from->base + at;
  return n_columns - column >= $N ? load_$V(start) : load_where_$V(start, first_$M(n_columns - column));
}

/* Copies rows to float32, times `scale`, and pads them with zeros to `stride`. */
SHARED void read_rows_$V(f32 *to, i64 stride, matrix from, i64 n_rows, i64 n_columns, f32 scale) {
  for (i64 row = 0; row < n_rows; row++)
    for (i64 column = 0; column < stride; column += $N)
      store_$V(to + row * stride + column, read_vector_$V(&from, row, column, n_columns) * scale);
}

/* Likewise, but each row becomes a lane of `to`, which is `vectors` wide. It fills whole squares. */
SHARED void read_transposed_$V($V *to, int vectors, matrix from, i64 n_rows, i64 n_columns, f32 scale) {
  for (int j = 0; j < vectors; j++)
    for (i64 column = 0; column < n_columns; column += $N) {
      $V square[$N];
      for (int i = 0; i < $N; i++)
        square[i] = j * $N + i < n_rows ? read_vector_$V(&from, j * $N + i, column, n_columns) * scale : ($V){0};
      transpose_$V(square);
      for (int i = 0; i < $N; i++) to[(column + i) * vectors + j] = square[i];
    }
}

HELPER void write_vector_$V(const matrix *to, i64 row, i64 column, i64 n_columns, $V x) {
  const i64 at = to->offset + row * to->row_step + column;
  const $M mask = first_$M(n_columns - column);
  if (to->stored == STORED_F32 && n_columns - column >= $N)
    store_$V((f32 *)to->base + at, x);
  else if (to->stored == STORED_F32)
    store_where_$V((f32 *)to->base + at, x, mask);
  else
    store_where_u16x$N((u16 *)to->base + at, to->stored == STORED_BF16 ? to_bf16_$V(x) : to_f16_$V(x), mask);
}

/* The inverse of read_transposed, with a scale for each row. */
SHARED void write_transposed_$V(matrix to, i64 n_rows, i64 n_columns, const $V *from, int vectors, const $V *scales) {
  for (int j = 0; j * $N < n_rows; j++)
    for (i64 column = 0; column < n_columns; column += $N) {
      $V square[$N];
      for (int i = 0; i < $N; i++) square[i] = from[least(column + i, n_columns - 1) * vectors + j] * scales[j];
      transpose_$V(square);
      for (int i = 0; i < least($N, n_rows - j * $N); i++)
        write_vector_$V(&to, j * $N + i, column, n_columns, square[i]);
    }
}

/* Takes rows of scratch memory, and 16 more, so that tiles and squares may run past the end. */
HELPER void *take_$V(char **scratch, i64 rows, i64 stride) {
  void *taken = *scratch;
  *scratch += ((rows + 16) * stride * 4 + 63) / 64 * 64;
  return taken;
}

HELPER i64 padded_$V(i64 size, i64 unit) { return (size + unit - 1) / unit * unit; }

/* The rows as a product takes them: where they lie if it can, else as float32 in `room`. */
HELPER matrix as_operand_$V(const attention *a, matrix from, i64 n_rows, i64 n_columns, f32 *room) {
  if (from.stored == STORED_F32 || a->is_paired) return from;
  read_rows_$V(room, padded_$V(n_columns, $N), from, n_rows, n_columns, 1);
  return (matrix){room, STORED_F32, 0, padded_$V(n_columns, $N), 1};
}

/* Queries that are multiplied as bfloat16 must stay exact, so then the products are scaled. */
HELPER f32 query_scale_$V(const attention *a) { return a->is_paired ? 1 : a->scale; }

HELPER matrix transposed_$V(matrix m) { return (matrix){m.base, m.stored, m.offset, m.column_step, m.row_step}; }

/* The statistics of a block's queries, as one row. */
HELPER matrix statistics_$V(void *const *buffers, const operand *of, const score_block *at) {
  return transposed_$V(matrix_at_$V(buffers, of, at->batch, at->head, at->query));
}

/* Moves on to the next block of at most `count` keys in which something may be visible; false if there is none. A new
 * `at` has no keys. */
SHARED int next_keys_$V(const attention *a, void *const *buffers, score_block *at, i64 count) {
  const i64 last_query = at->query + at->n_queries - 1, end = least(a->keys, last_query + a->last_diagonal + 1);
  const matrix seen = matrix_at_$V(buffers, &a->seen, at->batch, at->head, 0);
  at->key += at->n_keys;
  if (at->key < at->query + a->first_diagonal) at->key = at->query + a->first_diagonal;
  for (; at->key < end; at->key += count) {
    at->n_keys = least(count, end - at->key);
    if (!a->has_seen) return 1;
    for (i64 row = at->query / 64; row <= last_query / 64; row++)
      for (i64 column = at->key / 64; column <= (at->key + at->n_keys - 1) / 64; column++)
        if (((const u8 *)seen.base)[seen.offset + row * seen.row_step + column * seen.column_step]) return 1;
  }
  return 0;
}

/* Sets the values outside the band to `fill`. */
SHARED void hide_keys_$V(const attention *a, const score_block *at, $V *values, int vectors, f32 fill) {
  const i64 lead = at->key - at->query;
  if (lead + at->n_keys - 1 <= a->last_diagonal && lead - (at->n_queries - 1) >= a->first_diagonal) return;
  for (i64 key = 0; key < at->n_keys; key++)
    for (int j = 0; j < vectors; j++) {
      const i64 diagonal = lead + key - j * $N; /* of the first lane */
      const $M shown = first_$M(diagonal - a->first_diagonal + 1) & ~first_$M(diagonal - a->last_diagonal);
      values[key * vectors + j] = select_$V(shown, values[key * vectors + j], splat_$V(fill));
    }
}

/* Sets `scores`, which are `products` themselves if there is no expression. */
SHARED void find_scores_$V(const attention *a, void *const *buffers, const score_block *at, $V *scores,
                           const $V *products, int vectors) {
  for (int i = 0; i < a->n_staged; i++) {
    matrix term = matrix_at_$V(buffers, &a->staged[i], at->batch, at->head, at->query);
    term.offset += at->key * term.column_step;
    read_transposed_$V(($V *)at->terms + i * 64 * vectors, vectors, term, at->n_queries, at->n_keys, 1);
  }
  if (a->score) a->score(buffers, at, (f32 *)scores, (const f32 *)products, 0);
  hide_keys_$V(a, at, scores, vectors, -__builtin_inff());
}

/* Whether any query has a weight, given their sums. A mask such as -1e9 often leaves a block with none. */
HELPER int has_weight_$V(const score_block *at, const $V *sums, int vectors) {
  for (int j = 0; j < vectors; j++)
    if (any_$M(ne_$V(sums[j], ($V){0}) & first_$M(at->n_queries - j * $N))) return 1;
  return 0;
}

/* e^x, but zero where that would be so small as to make slow subnormals of its products. */
HELPER $V weight_$V($V x) {
  const $M vanishes = lt_$V(x, splat_$V(-80));
  return select_$V(vanishes, ($V){0}, moderate_exp_$V(greater_$V(splat_$V(-80), x)));
}

/* A task is one block of the queries of one head. */
SHARED void attend_$1_$2_$3_$V(const attention *a, void *const *buffers, char *local, i64 task) {
  enum { WIDE = $2 * $N, KEYS = 64 / $1 * $1 };
  const i64 blocks = (a->queries + WIDE - 1) / WIDE, first = task % blocks * WIDE;
  const i64 batch = task / blocks / a->heads, head = task / blocks % a->heads, group = head / (a->heads / a->groups);
  f32 *terms = take_$V(&local, a->n_staged * 64, WIDE);
  score_block at = {batch, head, first, 0, least(WIDE, a->queries - first), 0, terms, a->scalars};
  $V *queries = take_$V(&local, a->width, WIDE), *out = take_$V(&local, a->value_width, WIDE);
  $V *scores = take_$V(&local, KEYS, WIDE), *factors = take_$V(&local, KEYS, WIDE);
  f32 *room = (f32 *)local;
  read_transposed_$V(queries, $2, matrix_at_$V(buffers, &a->q, batch, head, first), at.n_queries, a->width, query_scale_$V(a));

  const $V lowest = splat_$V(-__builtin_inff()), zero = {0};
  $V peak[$2], total[$2];
  for (int j = 0; j < $2; j++) peak[j] = lowest, total[j] = zero;
  __builtin_memset(out, 0, (a->value_width + $1) * WIDE * 4);
  while (next_keys_$V(a, buffers, &at, KEYS)) {
    const i64 key = at.key, n_keys = at.n_keys;
    const matrix keys = as_operand_$V(a, matrix_at_$V(buffers, &a->k, batch, group, key), n_keys, a->width, room);
    $3_product_$1_$2_$V(scores, keys, queries, n_keys, a->width, WIDE, 0, a->scale);
    find_scores_$V(a, buffers, &at, scores, scores, $2);

    $V highest[$2], shift[$2], fade[$2], sum[$2];
    UNROLL for (int j = 0; j < $2; j++) highest[j] = peak[j];
    for (i64 i = 0; i < n_keys; i++) {
      UNROLL for (int j = 0; j < $2; j++) highest[j] = greater_$V(scores[i * $2 + j], highest[j]);
    }
    for (int j = 0; j < $2; j++) {
      shift[j] = select_$V(eq_$V(highest[j], lowest), zero, highest[j]);
      fade[j] = weight_$V(peak[j] - shift[j]);
      peak[j] = highest[j];
      sum[j] = zero;
    }
    for (i64 i = 0; i < n_keys; i++) {
      UNROLL for (int j = 0; j < $2; j++) sum[j] += scores[i * $2 + j] = weight_$V(scores[i * $2 + j] - shift[j]);
    }
    UNROLL for (int j = 0; j < $2; j++) total[j] = total[j] * fade[j] + sum[j];
    if (!has_weight_$V(&at, sum, $2)) continue;
    if (a->factor) a->factor(buffers, &at, (f32 *)factors, 0, 0);
    for (i64 i = 0; a->factor && i < n_keys * $2; i++) scores[i] *= factors[i];
    for (i64 i = 0; key > 0 && i < a->value_width; i++) {
      UNROLL for (int j = 0; j < $2; j++) out[i * $2 + j] *= fade[j];
    }
    const matrix values = as_operand_$V(a, matrix_at_$V(buffers, &a->v, batch, group, key), n_keys, a->value_width, room);
    $3_product_$1_$2_$V(out, transposed_$V(values), scores, a->value_width, n_keys, WIDE, 1, 1);
  }

  const matrix peaks = statistics_$V(buffers, &a->peak, &at), log_totals = statistics_$V(buffers, &a->log_total, &at);
  const $V masked_factor = splat_$V(a->masked_is_nan ? __builtin_nanf("") : 0);
  for (int j = 0; j < $2; j++) {
    const $M is_masked = eq_$V(total[j], zero);
    write_vector_$V(&peaks, 0, j * $N, at.n_queries, select_$V(is_masked, zero, peak[j]));
    write_vector_$V(&log_totals, 0, j * $N, at.n_queries, select_$V(is_masked, masked_factor - lowest, log_$V(total[j])));
    total[j] = select_$V(is_masked, masked_factor, 1 / total[j]);
  }
  write_transposed_$V(matrix_at_$V(buffers, &a->out, batch, head, first), at.n_queries, a->value_width, out, $2, total);
}

/* Sets a block of `weights`, times their factors, and of the expression `gradient`. Gives false in their place if all
 * are zero. `notes` are the queries' peaks, log totals and dots. */
SHARED int differentiate_scores_$1_$2_$3_$V(const attention *a, void *const *buffers, char *local, const score_block *at,
                                         matrix keys, const $V *queries, const $V *d_out, const $V *notes, $V *weights,
                                         $V *gradients) {
  enum { WIDE = $2 * $N };
  const i64 n_keys = at->n_keys, group = at->head / (a->heads / a->groups);
  $V *products = a->score ? take_$V(&local, 64, WIDE) : weights, *factors = take_$V(&local, 64, WIDE);
  $3_product_$1_$2_$V(products, keys, queries, n_keys, a->width, WIDE, 0, a->scale);
  find_scores_$V(a, buffers, at, weights, products, $2);
  $V peak[$2], log_total[$2], dot[$2], sum[$2];
  UNROLL for (int j = 0; j < $2; j++)
    peak[j] = notes[j], log_total[j] = notes[$2 + j], dot[j] = notes[2 * $2 + j], sum[j] = ($V){0};
  for (i64 i = 0; i < n_keys; i++) {
    UNROLL for (int j = 0; j < $2; j++)
      sum[j] += weights[i * $2 + j] = weight_$V(weights[i * $2 + j] - peak[j] - log_total[j]);
  }
  if (!has_weight_$V(at, sum, $2)) return 0;

  const matrix values = matrix_at_$V(buffers, &a->v, at->batch, group, at->key);
  $3_product_$1_$2_$V(gradients, as_operand_$V(a, values, n_keys, a->value_width, (f32 *)local), d_out, n_keys, a->value_width,
                   WIDE, 0, 1);
  if (a->factor) a->factor(buffers, at, (f32 *)factors, 0, 0);
  for (i64 i = 0; a->factor && i < n_keys * $2; i++) gradients[i] *= factors[i];
  for (i64 i = 0; i < n_keys; i++) {
    UNROLL for (int j = 0; j < $2; j++) gradients[i * $2 + j] = weights[i * $2 + j] * (gradients[i * $2 + j] - dot[j]);
  }
  for (i64 i = 0; a->factor && i < n_keys * $2; i++) weights[i] *= factors[i];
  if (!a->gradient) return 1;
  a->gradient(buffers, at, (f32 *)gradients, (const f32 *)products, (const f32 *)gradients);
  hide_keys_$V(a, at, gradients, $2, 0);
  return 1;
}

/* Reads the first `count` of the peaks, log totals and dots of a block's queries. */
SHARED void read_notes_$V(const attention *a, void *const *buffers, const score_block *at, $V *notes, int vectors,
                          int count) {
  const operand *sources[] = {&a->peak, &a->log_total, &a->dot};
  for (int i = 0; i < count; i++) {
    const matrix row = statistics_$V(buffers, sources[i], at);
    for (int j = 0; j < vectors; j++) notes[i * vectors + j] = read_vector_$V(&row, 0, j * $N, at->n_queries);
  }
}

/* Writes d_q for one block of a head's queries, and adds its share to `d_keys` and `d_values`. Those two have rows of
 * whole tiles of $3 vectors. */
static void attend_back_block_$1_$2_$3_$4_$V(const attention *a, void *const *buffers, char *local, i64 batch, i64 head,
                                          i64 first, f32 *d_keys, f32 *d_values) {
  enum { WIDE = $2 * $N, KEYS = 64 / $1 * $1 };
  const i64 n_queries = least(WIDE, a->queries - first), group = head / (a->heads / a->groups);
  const i64 key_stride = padded_$V(a->width, $3 * $N), value_stride = padded_$V(a->value_width, $3 * $N);
  score_block at = {batch, head, first, 0, n_queries, 0, take_$V(&local, a->n_staged * 64, WIDE), a->scalars};
  $V *queries = take_$V(&local, a->width, WIDE), *d_queries = take_$V(&local, a->width, WIDE);
  $V *d_out = take_$V(&local, a->value_width, WIDE), *out = take_$V(&local, a->value_width, WIDE);
  $V *weights = take_$V(&local, KEYS, WIDE), *d_products = take_$V(&local, KEYS, WIDE);
  f32 *query_rows = take_$V(&local, WIDE, key_stride), *d_out_rows = take_$V(&local, WIDE, value_stride);
  f32 *key_room = take_$V(&local, KEYS, key_stride);
  read_rows_$V(query_rows, key_stride, matrix_at_$V(buffers, &a->q, batch, head, first), n_queries, a->width, query_scale_$V(a));
  read_rows_$V(d_out_rows, value_stride, matrix_at_$V(buffers, &a->d_out, batch, head, first), n_queries,
               a->value_width, 1);
  read_transposed_$V(queries, $2, (matrix){query_rows, STORED_F32, 0, key_stride, 1}, n_queries, a->width, 1);
  read_transposed_$V(d_out, $2, (matrix){d_out_rows, STORED_F32, 0, value_stride, 1}, n_queries, a->value_width, 1);
  read_transposed_$V(out, $2, matrix_at_$V(buffers, &a->out, batch, head, first), n_queries, a->value_width, 1);

  const matrix dots = statistics_$V(buffers, &a->dot, &at);
  $V notes[3 * $2], scales[$2];
  read_notes_$V(a, buffers, &at, notes, $2, 2);
  for (int j = 0; j < $2; j++) {
    $V dot = {0};
    for (i64 i = 0; i < a->value_width; i++) dot += d_out[i * $2 + j] * out[i * $2 + j];
    write_vector_$V(&dots, 0, j * $N, n_queries, notes[2 * $2 + j] = dot);
    scales[j] = splat_$V(a->scale);
  }
  __builtin_memset(d_queries, 0, (a->width + $1) * WIDE * 4);
  while (next_keys_$V(a, buffers, &at, KEYS)) {
    /* The products below add to whole tiles of rows, so the keys of the last must all be real or past the end. */
    const i64 key = at.key, n_keys = at.n_keys = least(padded_$V(at.n_keys, $1), a->keys - key);
    const matrix keys = as_operand_$V(a, matrix_at_$V(buffers, &a->k, batch, group, key), n_keys, a->width, key_room);
    if (!differentiate_scores_$1_$2_$4_$V(a, buffers, local, &at, keys, queries, d_out, notes, weights, d_products))
      continue;
    $4_product_$1_$2_$V(d_queries, transposed_$V(keys), d_products, a->width, n_keys, WIDE, 1, 1);
    $4_product_$1_$3_$V(d_keys + key * key_stride, (matrix){d_products, STORED_F32, 0, WIDE, 1}, query_rows, n_keys,
                     n_queries, key_stride, 1, a->scale);
    $4_product_$1_$3_$V(d_values + key * value_stride, (matrix){weights, STORED_F32, 0, WIDE, 1}, d_out_rows, n_keys,
                     n_queries, value_stride, 1, 1);
  }
  write_transposed_$V(matrix_at_$V(buffers, &a->d_q, batch, head, first), n_queries, a->width, d_queries, $2, scales);
}

/* A task is one block of the queries of one matrix of a term's gradient. */
SHARED void attend_back_to_term_$1_$2_$3_$V(const attention *a, void *const *buffers, char *local, i64 task) {
  enum { WIDE = $2 * $N, KEYS = 64 / $1 * $1 };
  const i64 blocks = (a->queries + WIDE - 1) / WIDE, first = task % blocks * WIDE;
  const i64 n_queries = least(WIDE, a->queries - first), summed = a->sums_heads ? a->heads : 1;
  const i64 part = task / blocks / (a->heads / summed), first_head = task / blocks % (a->heads / summed);
  $V *sums = take_$V(&local, a->keys, WIDE), notes[3 * $2], ones[$2];
  $V *queries = take_$V(&local, a->width, WIDE), *d_out = take_$V(&local, a->value_width, WIDE);
  $V *weights = take_$V(&local, KEYS, WIDE), *d_terms = take_$V(&local, KEYS, WIDE);
  f32 *terms = take_$V(&local, a->n_staged * 64, WIDE), *key_room = take_$V(&local, KEYS, padded_$V(a->width, $N));
  __builtin_memset(sums, 0, a->keys * WIDE * 4);
  for (i64 term = 0; term < a->batch / a->parts * summed; term++) {
    const i64 batch = part + term / summed * a->parts;
    score_block at = {batch, first_head + term % summed, first, 0, n_queries, 0, terms, a->scalars};
    const matrix q = matrix_at_$V(buffers, &a->q, at.batch, at.head, first);
    const matrix d_out_rows = matrix_at_$V(buffers, &a->d_out, at.batch, at.head, first);
    read_transposed_$V(queries, $2, q, n_queries, a->width, query_scale_$V(a));
    read_transposed_$V(d_out, $2, d_out_rows, n_queries, a->value_width, 1);
    read_notes_$V(a, buffers, &at, notes, $2, 3);
    while (next_keys_$V(a, buffers, &at, KEYS)) {
      const matrix stored = matrix_at_$V(buffers, &a->k, at.batch, at.head / (a->heads / a->groups), at.key);
      const matrix keys = as_operand_$V(a, stored, at.n_keys, a->width, key_room);
      if (!differentiate_scores_$1_$2_$3_$V(a, buffers, local, &at, keys, queries, d_out, notes, weights, d_terms)) continue;
      for (i64 i = 0; i < at.n_keys * $2; i++) sums[at.key * $2 + i] += d_terms[i];
    }
  }
  for (int j = 0; j < $2; j++) ones[j] = splat_$V(1);
  write_transposed_$V(matrix_at_$V(buffers, &a->d_term, part, first_head, first), n_queries, a->keys, sums, $2, ones);
}

/* The elements that one task's sums for d_k and d_v take. */
HELPER i64 sums_size_$1_$V(const attention *a) {
  return (a->keys + 16) * (padded_$V(a->width, $1 * $N) + padded_$V(a->value_width, $1 * $N));
}

/* Adds up the splits' sums for one group of heads, numbered within the whole batch, and writes its d_k and d_v. */
SHARED void write_sums_$1_$V(const attention *a, void *const *buffers, const f32 *sums, i64 group) {
  for (int is_values = 0; is_values < 2; is_values++) {
    const matrix to = matrix_at_$V(buffers, is_values ? &a->d_v : &a->d_k, group / a->groups, group % a->groups, 0);
    const i64 width = is_values ? a->value_width : a->width, stride = padded_$V(width, $1 * $N);
    for (i64 key = 0; key < a->keys; key++)
      for (i64 column = 0; column < width; column += $N) {
        $V total = {0};
        for (int split = 0; split < a->n_splits; split++)
          total += load_$V(sums + split * sums_size_$1_$V(a) + key * stride + column);
        write_vector_$V(&to, key, column, width, total);
      }
    sums += (a->keys + 16) * stride;
  }
}

/* A task is one group of heads, or every `n_splits`-th of its blocks of queries. */
SHARED void attend_back_$1_$2_$3_$4_$V(const attention *a, void *const *buffers, char *shared, char *local, i64 task) {
  const i64 size = sums_size_$3_$V(a), group = task / a->n_splits, sharers = a->heads / a->groups;
  const i64 blocks = (a->queries + $2 * $N - 1) / ($2 * $N);
  f32 *sums = a->n_splits > 1 ? (f32 *)shared + task * size : take_$V(&local, size, 1);
  __builtin_memset(sums, 0, size * 4);
  for (i64 block = task % a->n_splits; block < sharers * blocks; block += a->n_splits)
    attend_back_block_$1_$2_$3_$4_$V(a, buffers, local, group / a->groups, group % a->groups * sharers + block / blocks,
                                  block % blocks * $2 * $N, sums, sums + (a->keys + 16) * padded_$V(a->width, $3 * $N));
  if (a->n_splits == 1) write_sums_$3_$V(a, buffers, sums, group);
}
