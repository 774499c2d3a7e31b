/* Attention on Hopper, with specialised warps. The text before this has attention_tensor.cu and copy_engine.cu.
 *
 * As in persistent.c, a block takes task after task, and one thread starts all its copies. GROUPS warpgroups own 64
 * queries (or keys) each, and wait only for what is copied, so one's products run beside another's exponentials.
 *
 * The text before this also defines SHARED_BYTES, IN_PAIRS and TURNS. */

constexpr i32 GROUPS = 2, OWN = 64 * GROUPS;

/* An operand, and its tensor map, whose boxes have 64 rows. */
template <i32 SPAN, class T> struct Mapped {
  T operand;
  const TensorMap *map;

  template <i32 LINES> __device__ void copy(Tile<LINES, true> tile, i32 batch, i32 head, i32 row, Barrier full) const {
    EACH (panel, SPAN / PANEL)
      EACH (box, LINES / 64)
        copy_box<1>(tile.at(64 * box, panel * PANEL), map, panel * PANEL, row + 64 * box,
                    operand.offset(batch, head) / CHUNK, full);
  }
};

/* SLOTS places in shared memory, which are filled and emptied in order. */
template <i32 SLOTS, i32 BYTES> struct Slots {
  u32 base, barriers;
  u32 count = 0; /* of those that this thread has filled, or awaited */

  __device__ Barrier full(u32 number) const { return {barriers + number % SLOTS * 16}; }
  __device__ Barrier empty(u32 number) const { return {barriers + number % SLOTS * 16 + 8}; }
  __device__ void set_up(i32 threads) const { EACH (i, SLOTS) full(i).set_up(1), empty(i).set_up(threads); }

  /* `copy` is given the next slot, and the barrier at which `bytes` are to arrive. */
  template <class Copy> __device__ void fill(u32 bytes, Copy copy) {
    empty(count).await(count / SLOTS - 1);
    full(count).announce(bytes);
    copy(base + count % SLOTS * BYTES, full(count));
    count++;
  }

  template <i32 LINES, i32 SPAN, class T> __device__ void fill(Mapped<SPAN, T> from, i32 batch, i32 head, i32 row) {
    fill(LINES * SPAN * 2, [&](u32 slot, Barrier full) { from.copy(Tile<LINES, true>{slot}, batch, head, row, full); });
  }

  __device__ u32 await() {
    full(count).await(count / SLOTS);
    return base + count++ % SLOTS * BYTES;
  }

  /* The one that was awaited `back` before the last. */
  __device__ void release(i32 back = 0) const { empty(count - 1 - back).arrive(); }
};

/* The slots of what a task owns and of what streams past it, as many as fit in SHARED_BYTES. */
template <i32 OWN_BYTES, i32 OTHER_BYTES, i32 FEWEST> struct Pipeline {
  static constexpr i32 ROOM = SHARED_BYTES - 256, OWN_SLOTS = 2 * OWN_BYTES + FEWEST * OTHER_BYTES <= ROOM ? 2 : 1;
  static constexpr i32 FITTING = (ROOM - OWN_SLOTS * OWN_BYTES) / OTHER_BYTES, OTHER_SLOTS = FITTING < 8 ? FITTING : 8;
  Slots<OWN_SLOTS, OWN_BYTES> own;
  Slots<OTHER_SLOTS, OTHER_BYTES> others;
  u32 group;

  __device__ Pipeline(u8 *shared) : group(own_group()) {
    const u32 base = shared_address(shared);
    own = {base, base + ROOM}, others = {base + OWN_SLOTS * OWN_BYTES, base + ROOM + 16 * OWN_SLOTS};
    if (threadIdx.x == 0) own.set_up(128 * GROUPS), others.set_up(128 * GROUPS), publish_barriers();
    BARRIER();
  }

  /* Calls `work` for the block's tasks, with the batch, the head and the first of the `rows` that it owns. If IN_PAIRS, the
   * block takes a tile from each end, which together have the same work under a causal mask. */
  template <i32 N_HEADS, class Work> __device__ void for_each_task(i32 batch, i32 rows, Work work) {
    const i32 tiles = TILES_OF(rows, OWN), per_head = IN_PAIRS ? TILES_OF(tiles, 2) : tiles;
#pragma unroll 1
    for (u32 round = 0;; round++) {
      const u32 task = blockIdx.x + (IN_PAIRS ? round / 2 : round) * gridDim.x, tile = task % per_head;
      if (task >= batch * N_HEADS * per_head) return;
      const bool is_second = IN_PAIRS && round % 2;
      if (is_second && 2 * tile + 1 == tiles) continue;
      work(task / per_head / N_HEADS, task / per_head % N_HEADS, (is_second ? tile : tiles - 1 - tile) * OWN);
    }
  }

  template <i32 N_HEADS, class Produce, class Consume>
  __device__ void run(i32 batch, i32 rows, Produce produce, Consume consume) {
    if (group == GROUPS) {
      become_producer();
      if (threadIdx.x % 128 == 0) for_each_task<N_HEADS>(batch, rows, produce);
    } else {
      become_consumer();
      if (group == GROUPS - 1) pass_turn();
      for_each_task<N_HEADS>(batch, rows, consume);
    }
  }

  /* The groups take turns to start their products, which keeps them out of step. */
  __device__ void take_turn() const { if (TURNS) asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); }
  __device__ void pass_turn() const { if (TURNS) asm volatile("bar.arrive %0, 256;" ::"r"(1 + (group + 1) % GROUPS) : "memory"); }
};

/* The products of a tile's keys start together with those of the last tile's values. */
template <i32 OTHER, class Q, class K, class V, class Out, class Peak, class LogTotal>
HELPER void attend_persistently(u32, u8 *shared, Place at, Q q, K k, V v, Out out, Peak peak, LogTotal log_total,
                                const TensorMap *q_map, const TensorMap *k_map, const TensorMap *v_map) {
  typedef Tile<OTHER, true> Other;
  Pipeline<OWN * KEY_SPAN * 2, OTHER * (KEY_SPAN > VALUE_SPAN ? KEY_SPAN : VALUE_SPAN) * 2, 4> p(shared);
  const auto produce = [&](i32 batch, i32 head, i32 first) {
    at.batch = batch, at.head = head;
    const Range sight = keys_in_sight(at, first, OWN, OTHER);
    if (sight.end == 0) return;
    p.own.template fill<OWN>(Mapped<KEY_SPAN, Q>{q, q_map}, batch, head, first);
#pragma unroll 1
    for (i32 key = sight.first; key < sight.end + OTHER; key += OTHER) {
      if (key < sight.end) p.others.template fill<OTHER>(Mapped<KEY_SPAN, K>{k, k_map}, batch, head / SHARING, key);
      if (key > sight.first)
        p.others.template fill<OTHER>(Mapped<VALUE_SPAN, V>{v, v_map}, batch, head / SHARING, key - OTHER);
    }
  };
  p.template run<HEADS>(BATCH, QUERIES, produce, [&](i32 batch, i32 head, i32 first) {
    at.batch = batch, at.head = head;
    const Range sight = keys_in_sight(at, first, OWN, OTHER);
    at.query = first + p.group * 64, at.key = sight.first;
    f32 outputs[VALUE_SPAN / 2] = {}, levels[OTHER / 2];
    u32 weights[OTHER / STEP][4];
    Softmax softmax;
    if (sight.end > 0) {
      const Tile<OWN, true> queries{p.own.await()};
      multiply<KEY_SPAN>(levels, queries, p.group * 64, Other{p.others.await()}, false);
      await_products<0>(), pin(levels);
      p.others.release();
      softmax.weigh(Scores<false>{at}, levels);
      /* The wait for the values' product starts the next trip: within one, the compiler would move it before the softmax. */
      const auto end_last_tile = [&] {
        await_products<0>(), pin(outputs), pin(weights);
        if (at.key > sight.first + OTHER) p.others.release();
        narrow(weights, levels);
      };
#pragma unroll 1
      for (at.key += OTHER; at.key < sight.end; at.key += OTHER) {
        end_last_tile();
        const Other keys{p.others.await()}, values{p.others.await()};
        p.take_turn();
        multiply<KEY_SPAN>(levels, queries, p.group * 64, keys, false);
        softmax.rescale(outputs);
        multiply(outputs, weights, values.transposed(), true);
        p.pass_turn();
        await_products<1>(), pin(levels);
        p.others.release(1);
        softmax.weigh(Scores<false>{at}, levels);
      }
      p.own.release();
      end_last_tile();
      softmax.rescale(outputs);
      multiply(outputs, weights, Other{p.others.await()}.transposed(), true);
      await_products<0>(), pin(outputs);
      p.others.release();
    }
    softmax.finish(outputs, QUERIES, at.query, out.of(batch, head), peak.of(batch, head), log_total.of(batch, head));
  });
}

/* A slot of the backward passes: rows of q and of d_out, or of k and of v. */
template <i32 LINES> struct Pair {
  static constexpr i32 BYTES = LINES * (KEY_SPAN + VALUE_SPAN) * 2;
  Tile<LINES, true> first, second;

  __device__ Pair(u32 slot) : first{slot}, second{slot + LINES * KEY_SPAN * 2} {}

  template <class A, class B> __device__ void copy(A a, B b, i32 batch, i32 head, i32 row, Barrier full) const {
    a.copy(first, batch, head, row, full), b.copy(second, batch, head, row, full);
  }
};

template <i32 OTHER, class Q, class K, class V, class Out, class Peak, class LogTotal, class Dots, class Gradient,
          class DQ>
HELPER void differentiate_queries_persistently(u32, u8 *shared, Place at, Q q, K k, V v, Out out, Peak peak,
                                               LogTotal log_total, Dots dots, Gradient d_out, DQ d_q, void *notes,
                                               const TensorMap *q_map, const TensorMap *k_map, const TensorMap *v_map,
                                               const TensorMap *d_out_map) {
  Pipeline<Pair<OWN>::BYTES, Pair<OTHER>::BYTES, 3> p(shared);
  const auto produce = [&](i32 batch, i32 head, i32 first) {
    at.batch = batch, at.head = head;
    const Range sight = keys_in_sight(at, first, OWN, OTHER);
    if (sight.end == 0) return;
    p.own.fill(Pair<OWN>::BYTES, [&](Pair<OWN> slot, Barrier full) {
      slot.copy(Mapped<KEY_SPAN, Q>{q, q_map}, Mapped<VALUE_SPAN, Gradient>{d_out, d_out_map}, batch, head, first, full);
    });
#pragma unroll 1
    for (i32 key = sight.first; key < sight.end; key += OTHER)
      p.others.fill(Pair<OTHER>::BYTES, [&](Pair<OTHER> slot, Barrier full) {
        slot.copy(Mapped<KEY_SPAN, K>{k, k_map}, Mapped<VALUE_SPAN, V>{v, v_map}, batch, head / SHARING, key, full);
      });
  };
  p.template run<HEADS>(BATCH, QUERIES, produce, [&](i32 batch, i32 head, i32 first) {
    at.batch = batch, at.head = head;
    const Range sight = keys_in_sight(at, first, OWN, OTHER);
    at.query = first + p.group * 64, at.key = sight.first;
    Note mine[2];
    take_notes(mine, at, out, peak, log_total, dots, d_out, notes);
    f32 sums[KEY_SPAN / 2] = {}, weights[OTHER / 2], d_products[OTHER / 2];
    u32 parts[OTHER / STEP][4];
    if (sight.end > 0) {
      const Pair<OWN> own = p.own.await();
      const auto start_scores = [&](Pair<OTHER> other) {
        multiply<KEY_SPAN>(weights, own.first, p.group * 64, other.first, false);
        multiply<VALUE_SPAN>(d_products, own.second, p.group * 64, other.second, false);
      };
      Pair<OTHER> last = p.others.await();
      start_scores(last);
      await_products<0>(), pin(weights), pin(d_products);
      differentiate_scores(Scores<false>{at}, mine, weights, d_products);
      const auto end_last_tile = [&] {
        await_products<0>(), pin(sums), pin(parts);
        if (at.key > sight.first + OTHER) p.others.release(1);
        narrow(parts, d_products);
      };
#pragma unroll 1
      for (at.key += OTHER; at.key < sight.end; at.key += OTHER) {
        end_last_tile();
        const Pair<OTHER> next = p.others.await();
        p.take_turn();
        start_scores(next);
        multiply(sums, parts, last.first.transposed(), true);
        p.pass_turn();
        await_products<1>(), pin(weights), pin(d_products);
        differentiate_scores(Scores<false>{at}, mine, weights, d_products);
        last = next;
      }
      p.own.release();
      end_last_tile();
      multiply(sums, parts, last.first.transposed(), true);
      await_products<0>(), pin(sums);
      p.others.release();
    }
    write<KEY_WIDTH>(d_q.of(batch, head), QUERIES, at.query, sums, SCALE, SCALE);
  });
}

template <i32 OTHER, class Q, class K, class V, class Gradient, class DK, class DV>
HELPER void differentiate_keys_persistently(u32, u8 *shared, Place at, Q q, K k, V v, Gradient d_out, DK d_k, DV d_v,
                                            const void *notes, const TensorMap *q_map, const TensorMap *k_map,
                                            const TensorMap *v_map, const TensorMap *d_out_map) {
  constexpr i32 NOTE_BYTES = OTHER * sizeof(Note);
  Pipeline<Pair<OWN>::BYTES, Pair<OTHER>::BYTES + TILES_OF(NOTE_BYTES, 1024) * 1024, 3> p(shared);
  const auto produce = [&](i32 batch, i32 key_head, i32 first) {
    at.batch = batch, at.head = key_head * SHARING;
    const Range sight = queries_in_sight(at, first, OWN, OTHER);
    p.own.fill(Pair<OWN>::BYTES, [&](Pair<OWN> slot, Barrier full) {
      slot.copy(Mapped<KEY_SPAN, K>{k, k_map}, Mapped<VALUE_SPAN, V>{v, v_map}, batch, key_head, first, full);
    });
#pragma unroll 1
    for (u32 trip = 0; trip < TILES_OF(sight.end - sight.first, OTHER) * SHARING; trip++)
      p.others.fill(Pair<OTHER>::BYTES + NOTE_BYTES, [&](u32 slot, Barrier full) {
        const i32 head = at.head + trip % SHARING, query = sight.first + trip / SHARING * OTHER;
        Pair<OTHER>(slot).copy(Mapped<KEY_SPAN, Q>{q, q_map}, Mapped<VALUE_SPAN, Gradient>{d_out, d_out_map}, batch,
                               head, query, full);
        copy_bytes(slot + Pair<OTHER>::BYTES, (const Note *)notes + (i64)(batch * HEADS + head) * NOTED + query,
                   NOTE_BYTES, full);
      });
  };
  p.template run<KEY_HEADS>(BATCH, KEYS, produce, [&](i32 batch, i32 key_head, i32 first) {
    at.batch = batch, at.head = key_head * SHARING;
    const Range sight = queries_in_sight(at, first, OWN, OTHER);
    const Pair<OWN> own = p.own.await();
    at.key = first + p.group * 64;
    f32 key_sums[KEY_SPAN / 2] = {}, value_sums[VALUE_SPAN / 2] = {};
#pragma unroll 1
    for (u32 trip = 0; trip < TILES_OF(sight.end - sight.first, OTHER) * SHARING; trip++) {
      f32 weights[OTHER / 2], d_products[OTHER / 2];
      u32 weight_parts[OTHER / STEP][4], gradient_parts[OTHER / STEP][4];
      const u32 slot = p.others.await();
      const Pair<OTHER> other = slot;
      at.head = key_head * SHARING + trip % SHARING, at.query = sight.first + trip / SHARING * OTHER;
      multiply<KEY_SPAN>(weights, own.first, p.group * 64, other.first, false);
      multiply<VALUE_SPAN>(d_products, own.second, p.group * 64, other.second, false);
      await_products<0>(), pin(weights), pin(d_products);
      differentiate_scores(Scores<true>{at}, (const Note *)(shared + (slot + other.BYTES - p.own.base)), weights,
                           d_products);
      narrow(weight_parts, weights), narrow(gradient_parts, d_products);
      multiply(value_sums, weight_parts, other.second.transposed(), true);
      multiply(key_sums, gradient_parts, other.first.transposed(), true);
      await_products<0>(), pin(value_sums), pin(key_sums);
      p.others.release();
    }
    p.own.release();
    write<KEY_WIDTH>(d_k.of(batch, key_head), KEYS, at.key, key_sums, SCALE, SCALE);
    write<VALUE_WIDTH>(d_v.of(batch, key_head), KEYS, at.key, value_sums, 1, 1);
  });
}
