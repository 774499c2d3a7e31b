/* Attention of one query over listed rows, $N keys at a time, so that their scores are the lanes of a vector.
 *
 * A head is $1 vectors of keys' features and $2 of values'. A task leaves a *share* for each head: a vector of its
 * highest score, one of sums of its weights, and the weighted sums of its values. */

/* Lists the next rows that exist, at most $N from `*key` on and before `end`, and gives their count. */
HELPER int next_rows_$V(const paged_attention *a, const i32 *listed, i64 *key, i64 end, i64 *rows) {
  int count = 0;
  for (; *key < end && count < $N; ++*key) {
    rows[count] = listed[*key * a->rows.strides[3]];
    count += rows[count] >= 0 && rows[count] < a->n_rows;
  }
  return count;
}

/* One head of each of `rows` as floats. The same head of the rows `ahead` is prefetched. */
SHARED void read_heads_$1_$V($V *to, void *const *buffers, const operand *of, i64 head, i64 width, const i64 *rows,
                             int count, const i64 *ahead, int n_ahead) {
  const int size = of->stored == STORED_F32 ? 4 : 2, stored = of->stored;
  const matrix all = {buffers[of->buffer], stored, of->offset + head * of->strides[1], of->strides[0], of->strides[3]};
  const char *base = (const char *)all.base + all.offset * size;
  for (int j = 0; j < count; j++, to += $1) {
    const char *from = base + rows[j] * all.row_step * size;
    for (i64 byte = 0; j < n_ahead && byte < width * size; byte += 64)
      __builtin_prefetch(base + ahead[j] * all.row_step * size + byte, 0, 2);
    if (all.column_step != 1 || width != $1 * $N) {
      for (int i = 0; i < $1; i++) to[i] = read_vector_$V(&all, rows[j], i * $N, width);
    } else if (stored == STORED_F32) {
      UNROLL for (int i = 0; i < $1; i++) to[i] = load_$V(from + i * $B);
    } else if (stored == STORED_F16) {
      UNROLL for (int i = 0; i < $1; i++) to[i] = from_f16_$V(load_u16x$N(from + i * $B / 2));
    } else {
      UNROLL for (int i = 0; i < $1; i++) to[i] = from_bf16_$V(load_u16x$N(from + i * $B / 2));
    }
  }
}

/* Lane j is the product of `query` and key j. Each step of the sums adds neighbouring lanes, and halves the vectors. */
HELPER $V products_with_$1_$V(const $V *query, const $V *keys) {
  $V sums[$N];
  UNROLL for (int j = 0; j < $N; j++) sums[j] = query[0] * keys[j * $1];
  for (int i = 1; i < $1; i++) {
    UNROLL for (int j = 0; j < $N; j++) sums[j] += query[i] * keys[j * $1 + i];
  }
  UNROLL for (int count = $N / 2; count > 0; count /= 2) {
    UNROLL for (int j = 0; j < $N / 2; j++)
      if (j < count)
        sums[j] = SHUFFLE($I, sums[2 * j], sums[2 * j + 1], $L{$# * 2}) +
                  SHUFFLE($I, sums[2 * j], sums[2 * j + 1], $L{$# * 2 + 1});
  }
  return sums[0];
}

/* What is left of a weight when the highest score rises from `own`. */
HELPER $V fading_$V($V own, $V highest) { return select_$V(eq_$V(own, highest), splat_$V(1), weight_$V(own - highest)); }

HELPER void add_to_share_$1_$V($V *share, $V scores, const $V *values, int count) {
  if (any_$M(lt_$V(share[0], scores))) {
    $V highest = share[0];
    for (int j = 0; j < $N; j++) highest = greater_$V(splat_$V(scores[j]), highest);
    const $V fade = fading_$V(share[0], highest);
    for (int i = 1; i < 2 + $1; i++) share[i] *= fade;
    share[0] = highest;
  }
  const $M is_hidden = eq_$V(scores, splat_$V(-__builtin_inff()));
  f32 weights[$N];
  store_$V(weights, select_$V(is_hidden, ($V){0}, weight_$V(scores - share[0])));
  share[1] += load_$V(weights);
  $V sums[$1];
  UNROLL for (int i = 0; i < $1; i++) sums[i] = ($V){0};
  for (int j = 0; j < count; j++) {
    UNROLL for (int i = 0; i < $1; i++) sums[i] += weights[j] * values[j * $1 + i];
  }
  UNROLL for (int i = 0; i < $1; i++) share[2 + i] += sums[i];
}

SHARED void attend_to_rows_$1_$2_$V(const paged_attention *a, void *const *buffers, f32 *all_shares, f32 *queries, i64 task) {
  const i64 batch = task / a->n_splits, sharers = a->heads / a->groups;
  const i64 length = padded_$V((a->keys + a->n_splits - 1) / a->n_splits, $N);
  i64 key = task % a->n_splits * length, rows[2][$N];
  const i64 end = least(key + length, a->keys);
  const i32 *listed = (const i32 *)buffers[a->rows.buffer] + a->rows.offset + batch * a->rows.strides[0];
  const $V lowest = splat_$V(-__builtin_inff());
  $V *shares = ($V *)all_shares + task * a->heads * (2 + $2), keys[$N * $1], values[$N * $2];
  __builtin_memset(keys, 0, sizeof keys);
  __builtin_memset(shares, 0, a->heads * (2 + $2) * $B);
  for (i64 head = 0; head < a->heads; head++) shares[head * (2 + $2)] = lowest;
  matrix query = matrix_at_$V(buffers, &a->q, batch, 0, 0);
  query.row_step = a->q.strides[1];
  read_rows_$V(queries, $1 * $N, query, a->heads, a->width, a->cap ? a->scale / a->cap : a->scale);

  for (int now = 0, count = next_rows_$V(a, listed, &key, end, rows[0]), n_ahead; count > 0; now ^= 1, count = n_ahead) {
    n_ahead = next_rows_$V(a, listed, &key, end, rows[!now]);
    for (i64 group = 0; group < a->groups; group++) {
      read_heads_$1_$V(keys, buffers, &a->k, group, a->width, rows[now], count, rows[!now], n_ahead);
      read_heads_$2_$V(values, buffers, &a->v, group, a->value_width, rows[now], count, rows[!now], n_ahead);
      for (i64 head = group * sharers; head < (group + 1) * sharers; head++) {
        $V scores = products_with_$1_$V((const $V *)queries + head * $1, keys);
        if (a->cap) scores = tanh_$V(scores) * a->cap;
        add_to_share_$2_$V(shares + head * (2 + $2), select_$V(first_$M(count), scores, lowest), values, count);
      }
    }
  }
}

SHARED void join_shares_$1_$V(const paged_attention *a, void *const *buffers, const f32 *all_shares, i64 batch) {
  const i64 step = a->heads * (2 + $1);
  for (i64 head = 0; head < a->heads; head++) {
    const $V *shares = (const $V *)all_shares + batch * a->n_splits * step + head * (2 + $1);
    $V highest = shares[0], sums[1 + $1] = {0};
    for (i64 split = 1; split < a->n_splits; split++) highest = greater_$V(shares[split * step], highest);
    for (i64 split = 0; split < a->n_splits; split++) {
      const $V fade = fading_$V(shares[split * step], highest);
      for (int i = 0; i < 1 + $1; i++) sums[i] += shares[split * step + 1 + i] * fade;
    }
    f32 total = 0;
    for (int j = 0; j < $N; j++) total += sums[0][j];
    const matrix out = matrix_at_$V(buffers, &a->out, batch, head, 0);
    for (int i = 0; i < $1; i++) write_vector_$V(&out, 0, i * $N, a->value_width, sums[1 + i] * (total == 0 ? 0 : 1 / total));
  }
}
