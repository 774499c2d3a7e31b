/* Attention of one query over listed rows, in one launch. Its time is latency, so warps work apart until the end.
 *
 * A warp reads 16 keys and their values straight into registers. They are the rows of the first product, whose columns
 * are up to 8 heads that share them; the second has the values transposed. The SPLITS blocks of a cluster share out a
 * sequence's keys, and the first joins their results through its shared memory.
 *
 * The text before this has tiles.cu, and defines the sizes, SCALE, CAP and Heads. */

constexpr i32 AHEAD = WIDTH <= 64 ? 4 : 2, WARPS = THREADS / 32,
              RUNS = WIDTH / 32; /* a lane has 8 features of each run of 32 */
#define HIDDEN (-__int_as_float(0x7f800000))

/* Of a softmax over some of the keys. */
struct Share {
  f32 peaks[OWN_HEADS], totals[OWN_HEADS], sums[OWN_HEADS][WIDTH + 4];
};

HELPER f32 fading(f32 own, f32 highest) { return own == HIDDEN ? 0 : expf(own - highest); }

HELPER u32 transposed(u32 square) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(square));
  return square;
}

HELPER void read_features(u32 (&words)[4 * RUNS], Heads of, i32 row, i32 head, bool exists) {
  const uint4 *from = (const uint4 *)((const u16 *)of.data + row * of.by_row + head * of.by_head) + lane() % 4;
  EACH (run, RUNS) {
    const uint4 some = exists ? __ldg(from + 4 * run) : uint4{};
    EACH (i, 4) words[4 * run + i] = (&some.x)[i];
  }
}

HELPER void prefetch_features(Heads of, i32 row, i32 head) {
  EACH (line, (WIDTH + 63) / 64)
    asm volatile("prefetch.global.L2 [%0];" ::"l"((const u16 *)of.data + row * of.by_row + head * of.by_head + 64 * line));
}

/* Calls `take` with the head, the feature and the joined peak, total and sum, for each of the thread's results. */
template <i32 COUNT, class Take> HELPER void join(const Share *shares, Take take) {
  for (i32 place = threadIdx.x; place < OWN_HEADS * WIDTH; place += THREADS) {
    const i32 head = place / WIDTH, feature = place % WIDTH;
    f32 peak = HIDDEN, total = 0, sum = 0;
    EACH (i, COUNT) peak = fmaxf(peak, shares[i].peaks[head]);
    EACH (i, COUNT) {
      const f32 fade = fading(shares[i].peaks[head], peak);
      total += shares[i].totals[head] * fade, sum += shares[i].sums[head][feature] * fade;
    }
    take(head, feature, peak, total, sum);
  }
}

HELPER void attend_in_cluster(u8 *shared, Heads q, Heads k, Heads v, const i32 *rows, i64 by_batch, i64 by_key,
                              i32 n_keys, u16 *out) {
  const i32 split = blockIdx.x % SPLITS, first_head = blockIdx.x / SPLITS % (HEADS / OWN_HEADS) * OWN_HEADS;
  const i32 batch = blockIdx.x / SPLITS / (HEADS / OWN_HEADS), warp = threadIdx.x / 32, own = lane() / 4;
  const i32 start = (warp * SPLITS + split) * 16, stride = WARPS * SPLITS * 16;
  const auto row_of = [&](i32 key) { return key < n_keys ? (u32)__ldg(rows + batch * by_batch + key * by_key) : ~0u; };
  if (SPLITS > 1) asm volatile("barrier.cluster.arrive.relaxed;");
  u32 queries[4 * RUNS];
  read_features(queries, q, batch, first_head + own, own < OWN_HEADS);
  i32 end = 0; /* lists that are padded to one length then cost little */
#pragma unroll 8
  for (i32 first = start; first < n_keys; first += stride) end = row_of(first + lane() % 16) < N_ROWS ? first + 1 : end;
  end = __reduce_max_sync(~0u, end);

  /* Registers hold one trip's keys, too few to keep memory busy, so the cache is asked for those of the next AHEAD. */
  const auto prefetch = [&](i32 first) {
    const u32 row = first < end ? row_of(first + lane() % 16) : ~0u;
    if (row < N_ROWS) prefetch_features(lane() < 16 ? k : v, row, first_head / SHARING);
  };
  for (i32 trip = 1; trip < AHEAD; trip++) prefetch(start + trip * stride);

  f32 sums[2 * RUNS][4] = {}, peaks[2] = {HIDDEN, HIDDEN}, totals[2] = {};
#pragma unroll 1
  for (i32 first = start; first < end; first += stride) {
    const u32 at[2] = {row_of(first + own), row_of(first + own + 8)};
    u32 keys[2][4 * RUNS], values[2][4 * RUNS];
    EACH (half, 2) read_features(keys[half], k, at[half], first_head / SHARING, at[half] < N_ROWS);
    EACH (half, 2) read_features(values[half], v, at[half], first_head / SHARING, at[half] < N_ROWS);
    prefetch(first + AHEAD * stride);
    f32 scores[4] = {};
    EACH (i, 2 * RUNS)
      mma(scores, {keys[0][2 * i], keys[1][2 * i], keys[0][2 * i + 1], keys[1][2 * i + 1]}, queries[2 * i],
          queries[2 * i + 1]);
    EACH (i, 4) {
      const f32 score = CAP != 0 ? CAP * tanhf(scores[i] * (SCALE / (CAP != 0 ? CAP : 1))) : scores[i] * SCALE;
      scores[i] = at[i / 2] < N_ROWS ? score : HIDDEN;
    }
    EACH (head, 2) {
      f32 peak = fmaxf(peaks[head], fmaxf(scores[head], scores[2 + head]));
      EACH (i, 3) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 4 << i));
      const f32 fade = fading(peaks[head], peak);
      EACH (half, 2) scores[2 * half + head] = fading(scores[2 * half + head], peak);
      peaks[head] = peak, totals[head] = totals[head] * fade + scores[head] + scores[2 + head];
      EACH (i, 4 * RUNS) sums[i / 2][i % 2 * 2 + head] *= fade;
    }
    const u32 weights[2] = {transposed(narrow_pair(scores[0], scores[1])), transposed(narrow_pair(scores[2], scores[3]))};
    EACH (i, 2 * RUNS)
      mma(sums[i],
          {transposed(values[0][2 * i]), transposed(values[0][2 * i + 1]), transposed(values[1][2 * i]),
           transposed(values[1][2 * i + 1])},
          weights[0], weights[1]);
  }

  Share *of_warps = (Share *)shared, *of_blocks = of_warps + WARPS;
  EACH (h, 2) {
    const i32 head = lane() % 4 * 2 + h;
    EACH (i, 3) totals[h] += __shfl_xor_sync(~0u, totals[h], 4 << i);
    if (head >= OWN_HEADS) continue;
    if (own == 0) of_warps[warp].peaks[head] = peaks[h], of_warps[warp].totals[head] = totals[h];
    EACH (word, 4 * RUNS)
      of_warps[warp].sums[head][word / 4 * 32 + own / 2 * 8 + word % 4 * 2 + own % 2] =
          sums[word / 2][word % 2 * 2 + h];
  }
  BARRIER();
  const auto finish = [&](i32 head, i32 feature, f32, f32 total, f32 sum) {
    out[((i64)batch * HEADS + first_head + head) * WIDTH + feature] = narrow_pair(total == 0 ? 0 : sum / total, 0);
  };
  if (SPLITS == 1) return join<WARPS>(of_warps, finish);
  Share *to;
  asm volatile("barrier.cluster.wait; mapa.u64 %0, %1, 0;" : "=l"(to) : "l"(of_blocks + split) : "memory");
  join<WARPS>(of_warps, [&](i32 head, i32 feature, f32 peak, f32 total, f32 sum) {
    to->sums[head][feature] = sum;
    if (feature == 0) to->peaks[head] = peak, to->totals[head] = total;
  });
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  if (split == 0) join<SPLITS>(of_blocks, finish);
}
