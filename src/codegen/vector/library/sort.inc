/* Sorting. */

/* Stably sorts `count` keys of type $E. `keys` and `order` each have room for twice as many. Returns the place in
 * `order` that holds the keys' first positions. Short rows are sorted by insertion, long ones a byte at a time. */
SHARED const i32 *sort_$E($E *keys, i32 *order, i64 count) {
  if (count <= 48) {
    for (i64 i = 0, j; i < count; i++) {
      for (j = i; j > 0 && keys[order[j - 1]] > keys[i]; j--) order[j] = order[j - 1];
      order[j] = i;
    }
    return order;
  }
  for (i64 i = 0; i < count; i++) order[i] = i;
  i64 from = 0;
  for (int shift = 0; shift < $W; shift += 8) {
    u32 place[256] = {0};
    for (i64 i = from; i < from + count; i++) place[keys[i] >> shift & 255]++;
    if (place[keys[from] >> shift & 255] == count) continue;
    for (u32 digit = 0, start = count - from; digit < 256; digit++) {
      const u32 size = place[digit];
      place[digit] = start;
      start += size;
    }
    for (i64 i = from; i < from + count; i++) {
      const u32 to = place[keys[i] >> shift & 255]++;
      keys[to] = keys[i];
      order[to] = order[i];
    }
    from = count - from;
  }
  return order + from;
}

/* Equal keys are told apart by their positions, so the buckets are even however many there are. */
HELPER void choose_bounds_$E(const sorted_row *row) {
  enum { PER_BUCKET = 8, MOST = 256 * PER_BUCKET };
  $E samples[2 * MOST];
  i32 order[2 * MOST], positions[MOST];
  const i64 count = row->n_buckets * PER_BUCKET, apart = row->length / count;
  for (i64 i = 0; i < count; i++) {
    positions[i] = i * apart + ((u64)(u32)(i * 2654435761u) * apart >> 32); /* out of step with any pattern */
    samples[i] = (($E *)row->keys)[positions[i]];
  }
  const i32 *sorted = sort_$E(samples, order, count);
  for (i64 i = 0; i < row->n_buckets; i++) row->bounds[i] = positions[sorted[i * PER_BUCKET]];
}

/* Searches for several keys at once, since each step waits for the last. */
HELPER void count_buckets_$E(const sorted_row *row, i64 part) {
  enum { AT_ONCE = 4 };
  const i64 n = row->n_buckets, end = row->length * (part + 1) / n;
  const $E *keys = row->keys;
  u8 *buckets = row->buckets;
  typedef __typeof__(__builtin_choose_expr($W == 32, (u64)0, (unsigned __int128)0)) pair; /* a key and its position */
  pair bounds[256];
  i32 counts[256] = {0};
  for (i64 i = 0; i < n; i++) bounds[i] = (pair)keys[row->bounds[i]] << $W | row->bounds[i];
  for (i64 first = row->length * part / n; first < end; first += AT_ONCE) {
    pair own[AT_ONCE];
    u64 found[AT_ONCE] = {0};
    UNROLL for (int j = 0; j < AT_ONCE; j++) own[j] = (pair)keys[least(first + j, end - 1)] << $W | (first + j);
    for (u64 step = n / 2; step; step /= 2) UNROLL for (int j = 0; j < AT_ONCE; j++) {
        found[j] += step & -(u64)(own[j] >= bounds[found[j] + step]);
      }
    UNROLL for (int j = 0; j < AT_ONCE; j++) if (first + j < end) counts[buckets[first + j] = found[j]]++;
  }
  for (i64 i = 0; i < n; i++) row->counts[part * n + i] = counts[i];
}

HELPER i64 start_of_bucket_$E(const sorted_row *row, i64 bucket) {
  i64 start = 0;
  for (i64 part = 0; part < row->n_buckets; part++)
    for (i64 i = 0; i < bucket; i++) start += row->counts[part * row->n_buckets + i];
  return start;
}

HELPER void deal_keys_$E(const sorted_row *row, i64 part) {
  const sorted_row r = *row;
  i64 sizes[256] = {0}, places[256] = {0}, starts[256];
  for (i64 other = 0; other < r.n_buckets; other++)
    for (i64 i = 0; i < r.n_buckets; i++) {
      if (other == part) places[i] = sizes[i];
      sizes[i] += r.counts[other * r.n_buckets + i];
    }
  for (i64 i = 0, start = 0; i < r.n_buckets; start += sizes[i++]) places[i] += starts[i] = start;
  for (i64 i = r.length * part / r.n_buckets; i < r.length * (part + 1) / r.n_buckets; i++) {
    const i64 bucket = r.buckets[i], place = places[bucket]++;
    (($E *)r.dealt)[starts[bucket] + place] = (($E *)r.keys)[i];
    r.positions[place] = i;
  }
}
