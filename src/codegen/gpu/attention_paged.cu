/* Attention of one query over listed rows, in the C that CUDA and OpenCL share. It is bound by memory, so it needs no
 * tensor cores.
 *
 * A block takes OWN_HEADS heads that share their keys, and every SPLITS-th tile of one sequence's keys. A *team* of
 * threads takes HELD keys of a tile, and each of its threads CHUNK of their SPAN features. A team keeps a softmax of its
 * own, and the teams are joined at the end. A block leaves a *share* for each head: its highest score, the sum of its
 * weights, and the weighted sums of its values.
 *
 * The text before this defines those sizes, Heads, the functions that read them, and `narrow`. */

#define TEAM (SPAN / CHUNK)
#define TEAMS (THREADS / TEAM)
#define TILE (TEAMS * HELD)
#define HIDDEN (-$f32_from_bits(0x7f800000u))

/* What is left of a weight when the highest score is not its own. */
HELPER f32 fading(f32 own, f32 highest) { return own == HIDDEN ? 0.0f : exp(own - highest); }

HELPER element finished(f32 sum, f32 total) { return narrow(total == 0 ? 0.0f : sum / total); }

/* One past the last key of a block's tiles whose row exists. Lists that are padded to one length then cost little. */
HELPER i32 end_of_keys(i32 thread, i32 split, LOCAL i32 *ends, GLOBAL const i32 *rows, i64 by_key, i32 n_keys) {
  i32 end = 0;
#pragma unroll 4
  for (i32 i = thread; i < (n_keys + SPLITS * TILE - 1) / (SPLITS * TILE) * TILE; i += THREADS) {
    const i32 key = min((i / TILE * SPLITS + split) * TILE + i % TILE, n_keys - 1);
    end = (u32)rows[key * by_key] < N_ROWS ? key + 1 : end;
  }
  ends[thread] = end;
  BARRIER();
  EACH (i, THREADS / 16) end = max(end, ends[i * 16 + thread % 16]);
  if (thread < 16) ends[THREADS + thread] = end;
  BARRIER();
  EACH (i, 16) end = max(end, ends[THREADS + i]);
  return end;
}

HELPER void attend_to_rows(i32 thread, i32 block, LOCAL f32 *shared, Heads q, Heads k, Heads v, GLOBAL const i32 *rows,
                           i64 by_batch, i64 by_key, i32 n_keys, GLOBAL f32 *shares, GLOBAL element *out) {
  const i32 first_head = block % (HEADS / OWN_HEADS) * OWN_HEADS, split = block / (HEADS / OWN_HEADS) % SPLITS;
  const i32 batch = block / (HEADS / OWN_HEADS) / SPLITS, team = thread / TEAM, column = thread % TEAM * CHUNK;
  shared += THREADS + 16; /* for end_of_keys */
  LOCAL f32 *scores = shared, *parts = shared + OWN_HEADS * TILE; /* (head, key) and (head, key, TEAM + 1) */
  f32 queries[OWN_HEADS][CHUNK], sums[OWN_HEADS][CHUNK], peaks[OWN_HEADS], totals[OWN_HEADS];
  EACH (h, OWN_HEADS) {
    read_query(queries[h], q, batch, first_head + h, column);
    peaks[h] = HIDDEN, totals[h] = 0;
    EACH (c, CHUNK) sums[h][c] = 0;
  }

  rows += batch * by_batch;
  n_keys = end_of_keys(thread, split, (LOCAL i32 *)shared - THREADS - 16, rows, by_key, n_keys);
  for (i32 first = split * TILE; first < n_keys; first += SPLITS * TILE) {
    f32 keys[HELD][CHUNK], values[HELD][CHUNK];
    i32 own_rows[HELD];
    EACH (i, HELD) {
      const i32 key = first + i * TEAMS + team, row = rows[min(key, n_keys - 1) * by_key];
      own_rows[i] = key < n_keys && row < N_ROWS ? row : -1;
    }
    EACH (i, HELD) read_key(keys[i], k, max(own_rows[i], 0), first_head / SHARING, column);
    EACH (i, HELD) read_value(values[i], v, max(own_rows[i], 0), first_head / SHARING, column);
    EACH (h, OWN_HEADS)
      EACH (i, HELD) {
        f32 part = 0;
        EACH (c, CHUNK) part += queries[h][c] * keys[i][c];
        parts[(h * TILE + i * TEAMS + team) * (TEAM + 1) + thread % TEAM] = part;
      }
    BARRIER();
    for (i32 place = thread; place < OWN_HEADS * TILE; place += THREADS) {
      f32 product = 0;
      EACH (i, TEAM) product += parts[place * (TEAM + 1) + i];
      scores[place] = CAP != 0 ? CAP * tanh(product * (SCALE / (CAP != 0 ? CAP : 1))) : product * SCALE;
    }
    BARRIER();
    EACH (h, OWN_HEADS) {
      f32 own[HELD], highest = peaks[h];
      EACH (i, HELD) {
        own[i] = own_rows[i] < 0 ? HIDDEN : scores[h * TILE + i * TEAMS + team];
        highest = fmax(highest, own[i]);
      }
      const f32 fade = fading(peaks[h], highest);
      peaks[h] = highest, totals[h] *= fade;
      EACH (c, CHUNK) sums[h][c] *= fade;
      EACH (i, HELD) {
        const f32 weight = fading(own[i], highest);
        totals[h] += weight;
        EACH (c, CHUNK) sums[h][c] += weight * (own_rows[i] < 0 ? 0.0f : values[i][c]);
      }
    }
  }

  /* The teams' peaks and totals are (head, team), and their sums (team, head, feature). */
  LOCAL f32 *all_peaks = shared, *all_totals = shared + OWN_HEADS * TEAMS, *all_sums = shared + 2 * OWN_HEADS * TEAMS;
  BARRIER();
  EACH (h, OWN_HEADS)
    if (column == 0) all_peaks[h * TEAMS + team] = peaks[h];
  BARRIER();
  EACH (h, OWN_HEADS) {
    f32 highest = HIDDEN;
    EACH (i, TEAMS) highest = fmax(highest, all_peaks[h * TEAMS + i]);
    const f32 fade = fading(peaks[h], highest);
    peaks[h] = highest;
    if (column == 0) all_totals[h * TEAMS + team] = totals[h] * fade;
    EACH (c, CHUNK) sums[h][c] *= fade;
  }
  /* Two heads at a time fit the least shared memory. */
  EACH (pair, (OWN_HEADS + 1) / 2) {
    EACH (i, 2)
      EACH (c, CHUNK) all_sums[(team * 2 + i) * SPAN + column + c] = sums[2 * pair + i < OWN_HEADS ? 2 * pair + i : 0][c];
    BARRIER();
    for (i32 place = thread; place < 2 * SPAN && 2 * pair + place / SPAN < OWN_HEADS; place += THREADS) {
      const i32 h = 2 * pair + place / SPAN, feature = place % SPAN;
      const i64 query = (i64)batch * HEADS + first_head + h;
      f32 sum = 0, total = 0;
      EACH (i, TEAMS) sum += all_sums[i * 2 * SPAN + place], total += all_totals[h * TEAMS + i];
      if (SPLITS == 1 && feature < VALUE_WIDTH) out[query * VALUE_WIDTH + feature] = finished(sum, total);
      GLOBAL f32 *share = shares + (query * SPLITS + split) * (2 + SPAN);
      if (SPLITS > 1) share[2 + feature] = sum;
      if (SPLITS > 1 && feature == 0) share[0] = place < SPAN ? peaks[2 * pair] : peaks[(2 * pair + 1) % OWN_HEADS], share[1] = total;
    }
    BARRIER();
  }
}

/* A block takes one query, and a thread one feature. */
HELPER void join_shares(i32 feature, i32 query, GLOBAL const f32 *shares, GLOBAL element *out) {
  shares += (i64)query * SPLITS * (2 + SPAN);
  f32 highest = HIDDEN, sum = 0, total = 0;
  EACH (i, SPLITS) highest = fmax(highest, shares[i * (2 + SPAN)]);
  EACH (i, SPLITS) {
    GLOBAL const f32 *share = shares + i * (2 + SPAN);
    const f32 fade = fading(share[0], highest);
    sum += share[2 + feature] * fade, total += share[1] * fade;
  }
  if (feature < VALUE_WIDTH) out[(i64)query * VALUE_WIDTH + feature] = finished(sum, total);
}
