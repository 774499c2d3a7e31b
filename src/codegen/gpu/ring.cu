/* The pipeline of a persistent product on Hopper; persistent.c has the design. The text before this has tiles.cu
 * and copy_engine.cu. */

/* ROWS rows of an operand from `first` on. Each of the blocks that share them copies some lines of every panel. */
template <i32 ROWS, bool ALONG_K, i32 SHARERS> struct Source {
  static constexpr i32 LINES = ALONG_K ? ROWS : PANEL, BYTES = ROWS * 128;
  const TensorMap *map;
  i32 first, offset;

  /* The copy at `address`, from position `k` on. */
  __device__ static Tile<LINES, ALONG_K> from(u32 address, i32 k) { return {address + k * (ALONG_K ? ELEMENT_BYTES : 128)}; }

  __device__ void copy(u32 to, i32 k, Barrier full) const {
    const i32 line = blockIdx.x % SHARERS * (LINES / SHARERS);
    EACH (panel, ROWS / LINES)
      copy_box<SHARERS>(to + (panel * LINES + line) * 128, map, ALONG_K ? k : first + panel * PANEL,
                        (ALONG_K ? first : k) + line, offset, full);
  }
};

/* The stages, which the producer fills and the consumers empty in the same order, and after them their barriers.
 *
 * If LAST is less than PANEL, every task ends with the last tile along K, which has only that many new positions. It is
 * moved back to end where K does, and the positions that it repeats are not multiplied. */
template <class Tall, class Wide, i32 STAGES, i32 CLUSTER, bool ALTERNATES, i32 LAST> struct Ring {
  static constexpr i32 STAGE_BYTES = Tall::BYTES + Wide::BYTES;
  u32 base;
  u32 group; /* of this warp */
  Cursor<STAGES> next;

  __device__ Ring(u8 *shared) : base(shared_address(shared)), group(own_group()) {}

  __device__ u32 stage() const { return base + next.slot * STAGE_BYTES; }
  __device__ Barrier barrier(u32 number) const { return {base + STAGES * STAGE_BYTES + 8 * number}; }
  __device__ Barrier full(u32 slot) const { return barrier(slot); }
  __device__ Barrier empty(u32 slot) const { return barrier(STAGES + slot); }
  __device__ Barrier turn(u32 whose) const { return barrier(2 * STAGES + whose); }

  __device__ void set_up() const {
    if (threadIdx.x == 0) {
      EACH (i, STAGES) full(i).set_up(1), empty(i).set_up((ALTERNATES ? 4 : 8) * CLUSTER);
      EACH (i, 2) turn(i).set_up(4);
      publish_barriers();
    }
    if constexpr (CLUSTER > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
    BARRIER();
  }

  __device__ void produce(Tall tall, Wide wide, i32 first_tile, i32 end_tile) {
#pragma unroll 1
    for (i32 tile = first_tile; tile < end_tile; tile++, next.advance()) {
      const i32 k = tile * PANEL - (tile == end_tile - 1 ? PANEL - LAST : 0);
      empty(next.slot).await(next.phase - 1);
      full(next.slot).announce(STAGE_BYTES);
      tall.copy(stage(), k, full(next.slot));
      wide.copy(stage() + Tall::BYTES, k, full(next.slot));
    }
  }

  /* A block must outlive the other blocks' arrivals at its barriers. */
  __device__ void drain() {
    for (i32 i = 0; CLUSTER > 1 && i < STAGES; i++, next.advance()) empty(next.slot).await(next.phase - 1);
  }

  __device__ void release(u32 slot) const {
    if (CLUSTER == 1 && lane() == 0) empty(slot).arrive();
    if (CLUSTER > 1 && lane() < CLUSTER) empty(slot).arrive_in(lane());
  }

  __device__ void skip(i32 tiles) { next.advance(max(tiles, 0)); }

  /* Starts to sum the last DEPTH positions of the next stage, and releases the `busy` one, if that is not -1. A slab is
   * 64 rows. */
  template <i32 DEPTH, i32 SLABS, i32 N> __device__ void consume_stage(Sum (&sums)[SLABS][N], i32 &busy) {
    const u32 tall = uniform(stage()), wide = tall + Tall::BYTES;
    full(next.slot).await(next.phase);
    EACH (slab, SLABS)
      multiply<DEPTH>(sums[slab], Tall::from(tall, PANEL - DEPTH), ((ALTERNATES ? 0 : group * SLABS) + slab) * 64,
                      Wide::from(wide, PANEL - DEPTH), true);
    await_products<SLABS>();
    if (busy >= 0) release(busy);
    busy = next.slot;
    next.advance();
  }

  /* Sums the next `tiles` stages for the block's task number `round`. */
  template <i32 SLABS, i32 N> __device__ void consume(Sum (&sums)[SLABS][N], i32 tiles, u32 round) {
    i32 busy = -1;
    EACH (i, SLABS * N) sums[i / N][i % N] = 0;
    if (ALTERNATES) turn(group).await(round / 2 + group - 1);
#pragma unroll 1
    for (i32 tile = 0; tile < tiles - (LAST < PANEL); tile++) consume_stage<PANEL>(sums, busy);
    if constexpr (LAST < PANEL) consume_stage<LAST>(sums, busy);
    if (ALTERNATES && lane() == 0) turn(1 - group).arrive();
    await_products<0>();
    EACH (slab, SLABS) pin(sums[slab]);
    if (busy >= 0) release(busy);
  }
};

/* A warp's own shared memory, through which its sums pass a piece at a time to become vectors along the rows. A piece is
 * 16 rows by COLUMNS. Their order is shuffled so that neither writes nor reads meet in a bank. */
template <i32 COLUMNS> struct Piece {
  Sum *memory;

  __device__ Sum *at(u32 row, u32 column) const {
    return memory + row * COLUMNS + (column ^ row % 4 * 8 ^ column / 32 * 4);
  }

  /* Registers have no addresses, so each piece has code of its own. */
  template <i32 SLABS, i32 N> __device__ void fill(const Sum (&sums)[SLABS][N], i32 number) const {
    constexpr i32 EACH_HAS = COLUMNS / 2, PER_SLAB = (N + EACH_HAS - 1) / EACH_HAS;
    __syncwarp();
    EACH (piece, SLABS * PER_SLAB)
      if (piece == number)
        EACH (pair, EACH_HAS / 2) {
          const i32 slab = piece / PER_SLAB, i = piece % PER_SLAB * EACH_HAS + 2 * pair;
          if (i < N)
            asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(shared_address(at(lane() / 4 + pair % 2 * 8, sum_column(2 * pair)))),
                         SUM_REGISTER(sums[slab][i % N]), SUM_REGISTER(sums[slab][i % N + 1]) : "memory");
        }
    __syncwarp();
  }
};

/* The same for sums that are first rounded to the operands' 16 bits, which halves what shared memory has to carry. */
template <i32 COLUMNS> struct RoundedPiece {
  u16 *memory;

  __device__ u16 *at(u32 row, u32 column) const {
    return memory + row * COLUMNS + (column ^ row * COLUMNS / 64 % (COLUMNS / 8) * 8);
  }

  template <i32 SLABS, i32 N> __device__ void fill(const Sum (&sums)[SLABS][N], i32 number) const {
    constexpr i32 EACH_HAS = COLUMNS / 2, PER_SLAB = (N + EACH_HAS - 1) / EACH_HAS;
    __syncwarp();
    EACH (piece, SLABS * PER_SLAB)
      if (piece == number)
        EACH (square, COLUMNS / 16) {
          const i32 i = piece % PER_SLAB * EACH_HAS + 8 * square;
          const Sum *own = &sums[piece / PER_SLAB][i % N];
          if (i < N)
            asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                         ::"r"(shared_address(at(lane() % 16, 16 * square + lane() / 16 * 8))),
                         "r"(narrow_pair(own[0], own[1])), "r"(narrow_pair(own[2], own[3])),
                         "r"(narrow_pair(own[4], own[5])), "r"(narrow_pair(own[6], own[7])) : "memory");
        }
    __syncwarp();
  }
};
