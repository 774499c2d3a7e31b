/* Attention and its gradient, a block of keys against a block of queries at a time.
 *
 * The lanes are queries: a block of scores is held as (key, query). So the softmax runs down whole vectors, and keys
 * and values are the broadcast side of every product, which is read where it lies. The register tile is $1 rows by $2
 * vectors, which makes a block $2 * $N queries wide. A block has KEYS keys, the most whole tiles that 64 holds. */

HELPER matrix matrix_at_$V(void *const *buffers, const operand *of, i64 batch, i64 head, i64 row) {
  const i64 offset = of->offset + batch * of->strides[0] + head * of->strides[1] + row * of->strides[2];
  return (matrix){buffers[of->buffer], of->stored, offset, of->strides[2], of->strides[3]};
}

/* Up to a vector of `count` elements of a row, and then zeros. A false bool is -inf and a true one 0. */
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
  if (size == 1) return select_$V(eq_i32x$N(bits, (i32x$N){0}), splat_$V(-__builtin_inff()), ($V){0});
  return size == 4 ? ($V)bits : from->stored == STORED_BF16 ? from_bf16_$V(bits) : from_f16_$V(bits);
}

HELPER $V read_vector_$V(const matrix *from, i64 row, i64 column, i64 n_columns) {
  const i64 at = from->offset + row * from->row_step + column * from->column_step;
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
SHARED void read_turned_$V($V *to, int vectors, matrix from, i64 n_rows, i64 n_columns, f32 scale) {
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

/* The inverse of read_turned, with a scale for each row. */
SHARED void write_turned_$V(matrix to, i64 n_rows, i64 n_columns, const $V *from, int vectors, const $V *scales) {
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

/* The rows as float32: where they lie if they are that already, else in `room`. */
HELPER matrix as_floats_$V(matrix from, i64 n_rows, i64 n_columns, f32 *room) {
  if (from.stored == STORED_F32) return from;
  read_rows_$V(room, padded_$V(n_columns, $N), from, n_rows, n_columns, 1);
  return (matrix){room, STORED_F32, 0, padded_$V(n_columns, $N), 1};
}

HELPER matrix turned_$V(matrix m) { return (matrix){m.base, m.stored, m.offset, m.column_step, m.row_step}; }

/* Reads a block of the mask as terms to add to the scores. Returns whether it leaves any key in sight. */
static __attribute__((noinline)) int read_mask_$V($V *terms, int vectors, matrix mask, i64 first_key, i64 n_queries,
                                                  i64 n_keys) {
  mask.offset += first_key * mask.column_step;
  read_turned_$V(terms, vectors, mask, n_queries, n_keys, 1);
  for (i64 key = 0; key < n_keys; key++)
    for (int j = 0; j < vectors; j++)
      if (any_$M(ne_$V(terms[key * vectors + j], splat_$V(-__builtin_inff())) & first_$M(n_queries - j * $N))) return 1;
  return 0;
}

/* Applies the mask's `terms`, or the causal rule to keys that start `lead` places after the queries do. */
static __attribute__((noinline)) void hide_keys_$V(const attention *a, $V *scores, int vectors, const $V *terms,
                                                   i64 n_keys, i64 lead) {
  const $V hidden = splat_$V(-__builtin_inff());
  for (i64 i = 0; a->masked && i < n_keys * vectors; i++)
    scores[i] =
        a->mask.stored == STORED_BOOL ? select_$V(eq_$V(terms[i], hidden), hidden, scores[i]) : scores[i] + terms[i];
  for (i64 key = 0; a->causal && lead + n_keys > 1 && key < n_keys; key++)
    for (int j = 0; j < vectors; j++)
      scores[key * vectors + j] = select_$V(first_$M(lead + key - j * $N), hidden, scores[key * vectors + j]);
}

/* e^x, but zero where that would be so small as to make slow subnormals of its products. */
HELPER $V weight_$V($V x) {
  const $M vanishes = lt_$V(x, splat_$V(-80));
  return select_$V(vanishes, ($V){0}, moderate_exp_$V(greater_$V(splat_$V(-80), x)));
}

/* A task is one block of the queries of one head. */
SHARED void attend_$1_$2_$V(const attention *a, void *const *buffers, char *local, i64 task) {
  enum { WIDE = $2 * $N, KEYS = 64 / $1 * $1 };
  const i64 blocks = (a->queries + WIDE - 1) / WIDE, first = task % blocks * WIDE,
            n_queries = least(WIDE, a->queries - first);
  const i64 batch = task / blocks / a->heads, head = task / blocks % a->heads, group = head / (a->heads / a->groups);
  $V *queries = take_$V(&local, a->width, WIDE), *out = take_$V(&local, a->value_width, WIDE);
  $V *scores = take_$V(&local, KEYS, WIDE), *terms = take_$V(&local, KEYS, WIDE);
  f32 *room = (f32 *)local;
  read_turned_$V(queries, $2, matrix_at_$V(buffers, &a->q, batch, head, first), n_queries, a->width, a->scale);

  const $V lowest = splat_$V(-__builtin_inff()), zero = {0};
  $V peak[$2], total[$2];
  for (int j = 0; j < $2; j++) peak[j] = lowest, total[j] = zero;
  __builtin_memset(out, 0, (a->value_width + $1) * WIDE * 4);
  const i64 end = a->causal ? least(a->keys, first + n_queries) : a->keys;
  for (i64 key = 0; key < end; key += KEYS) {
    const i64 n_keys = least(KEYS, end - key);
    if (a->masked &&
        !read_mask_$V(terms, $2, matrix_at_$V(buffers, &a->mask, batch, head, first), key, n_queries, n_keys))
      continue;
    const matrix keys = as_floats_$V(matrix_at_$V(buffers, &a->k, batch, group, key), n_keys, a->width, room);
    product_$1_$2_$V(scores, keys, queries, n_keys, a->width, WIDE, 0);
    hide_keys_$V(a, scores, $2, terms, n_keys, key - first);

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
    for (i64 i = 0; key > 0 && i < a->value_width; i++) {
      UNROLL for (int j = 0; j < $2; j++) out[i * $2 + j] *= fade[j];
    }
    const matrix values = as_floats_$V(matrix_at_$V(buffers, &a->v, batch, group, key), n_keys, a->value_width, room);
    product_$1_$2_$V(out, turned_$V(values), scores, a->value_width, n_keys, WIDE, 1);
  }

  const matrix lse = matrix_at_$V(buffers, &a->lse, batch, head, first);
  for (int j = 0; j < $2; j++) {
    const $M sees_none = eq_$V(total[j], zero);
    write_vector_$V(&lse, 0, j * $N, n_queries, select_$V(sees_none, zero, peak[j] + log_$V(total[j])));
    total[j] = select_$V(sees_none, zero, 1 / total[j]);
  }
  write_turned_$V(matrix_at_$V(buffers, &a->out, batch, head, first), n_queries, a->value_width, out, $2, total);
}

/* Writes d_q for one block of a head's queries, and adds its share to `d_keys` and `d_values`. Those two have rows of
 * whole tiles of $3 vectors. */
static void attend_back_block_$1_$2_$3_$V(const attention *a, void *const *buffers, char *local, i64 batch, i64 head,
                                          i64 first, f32 *d_keys, f32 *d_values) {
  enum { WIDE = $2 * $N, KEYS = 64 / $1 * $1 };
  const i64 n_queries = least(WIDE, a->queries - first), group = head / (a->heads / a->groups);
  const i64 key_stride = padded_$V(a->width, $3 * $N), value_stride = padded_$V(a->value_width, $3 * $N);
  $V *queries = take_$V(&local, a->width, WIDE), *d_queries = take_$V(&local, a->width, WIDE);
  $V *d_out = take_$V(&local, a->value_width, WIDE), *out = take_$V(&local, a->value_width, WIDE);
  $V *scores = take_$V(&local, KEYS, WIDE), *d_scores = take_$V(&local, KEYS, WIDE);
  f32 *query_rows = take_$V(&local, WIDE, key_stride), *d_out_rows = take_$V(&local, WIDE, value_stride);
  f32 *key_room = take_$V(&local, KEYS, key_stride), *value_room = (f32 *)local;
  read_rows_$V(query_rows, key_stride, matrix_at_$V(buffers, &a->q, batch, head, first), n_queries, a->width, a->scale);
  read_rows_$V(d_out_rows, value_stride, matrix_at_$V(buffers, &a->d_out, batch, head, first), n_queries,
               a->value_width, 1);
  read_turned_$V(queries, $2, (matrix){query_rows, STORED_F32, 0, key_stride, 1}, n_queries, a->width, 1);
  read_turned_$V(d_out, $2, (matrix){d_out_rows, STORED_F32, 0, value_stride, 1}, n_queries, a->value_width, 1);
  read_turned_$V(out, $2, matrix_at_$V(buffers, &a->out, batch, head, first), n_queries, a->value_width, 1);

  const matrix lse_row = turned_$V(matrix_at_$V(buffers, &a->lse, batch, head, first));
  $V lse[$2], mean[$2], scales[$2];
  for (int j = 0; j < $2; j++) {
    lse[j] = read_vector_$V(&lse_row, 0, j * $N, n_queries);
    scales[j] = splat_$V(a->scale);
    mean[j] = ($V){0};
    for (i64 i = 0; i < a->value_width; i++) mean[j] += d_out[i * $2 + j] * out[i * $2 + j];
  }
  __builtin_memset(d_queries, 0, (a->width + $1) * WIDE * 4);
  const i64 end = a->causal ? least(a->keys, padded_$V(first + n_queries, $1)) : a->keys;
  for (i64 key = 0; key < end; key += KEYS) {
    const i64 n_keys = least(KEYS, end - key);
    if (a->masked &&
        !read_mask_$V(d_scores, $2, matrix_at_$V(buffers, &a->mask, batch, head, first), key, n_queries, n_keys))
      continue;
    const matrix keys = as_floats_$V(matrix_at_$V(buffers, &a->k, batch, group, key), n_keys, a->width, key_room);
    const matrix values =
        as_floats_$V(matrix_at_$V(buffers, &a->v, batch, group, key), n_keys, a->value_width, value_room);
    product_$1_$2_$V(scores, keys, queries, n_keys, a->width, WIDE, 0);
    hide_keys_$V(a, scores, $2, d_scores, n_keys, key - first);
    product_$1_$2_$V(d_scores, values, d_out, n_keys, a->value_width, WIDE, 0);
    for (i64 i = 0; i < n_keys; i++) UNROLL for (int j = 0; j < $2; j++) {
        scores[i * $2 + j] = weight_$V(scores[i * $2 + j] - lse[j]);
        d_scores[i * $2 + j] = scores[i * $2 + j] * (d_scores[i * $2 + j] - mean[j]);
      }
    product_$1_$2_$V(d_queries, turned_$V(keys), d_scores, a->width, n_keys, WIDE, 1);
    product_$1_$3_$V(d_keys + key * key_stride, (matrix){d_scores, STORED_F32, 0, WIDE, 1}, query_rows, n_keys,
                     n_queries, key_stride, 1);
    product_$1_$3_$V(d_values + key * value_stride, (matrix){scores, STORED_F32, 0, WIDE, 1}, d_out_rows, n_keys,
                     n_queries, value_stride, 1);
  }
  write_turned_$V(matrix_at_$V(buffers, &a->d_q, batch, head, first), n_queries, a->width, d_queries, $2, scales);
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
SHARED void attend_back_$1_$2_$3_$V(const attention *a, void *const *buffers, char *shared, char *local, i64 task) {
  const i64 size = sums_size_$3_$V(a), group = task / a->n_splits, sharers = a->heads / a->groups;
  const i64 blocks = (a->queries + $2 * $N - 1) / ($2 * $N);
  f32 *sums = a->n_splits > 1 ? (f32 *)shared + task * size : take_$V(&local, size, 1);
  __builtin_memset(sums, 0, size * 4);
  for (i64 block = task % a->n_splits; block < sharers * blocks; block += a->n_splits)
    attend_back_block_$1_$2_$3_$V(a, buffers, local, group / a->groups, group % a->groups * sharers + block / blocks,
                                  block % blocks * $2 * $N, sums, sums + (a->keys + 16) * padded_$V(a->width, $3 * $N));
  if (a->n_splits == 1) write_sums_$3_$V(a, buffers, sums, group);
}
