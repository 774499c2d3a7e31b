/* The pipeline of a persistent product on Hopper; persistent.c has the design. The text before this has tiles.cu
 * and copy_engine.cu. */

/* ROWS rows of an operand from `first` on. Each of the blocks that share them copies some lines of every panel. */
template <i32 ROWS, bool ALONG_K, i32 SHARERS> struct Source {
  static constexpr i32 LINES = ALONG_K ? ROWS : PANEL, BYTES = ROWS * 128;
  typedef Tile<LINES, ALONG_K> Staged;
  const TensorMap *map;
  i32 first, offset;

  __device__ void copy(u32 to, i32 k, Barrier full) const {
    const i32 line = blockIdx.x % SHARERS * (LINES / SHARERS);
    EACH (panel, ROWS / LINES)
      copy_box<SHARERS>(to + (panel * LINES + line) * 128, map, ALONG_K ? k : first + panel * PANEL,
                        (ALONG_K ? first : k) + line, offset, full);
  }
};

/* The stages, which the producer fills and the consumers empty in the same order, and after them their barriers. */
template <class Tall, class Wide, i32 STAGES, i32 CLUSTER, bool ALTERNATES> struct Ring {
  static constexpr i32 STAGE_BYTES = Tall::BYTES + Wide::BYTES;
  u32 base;
  u32 group; /* of this warp */
  u32 count; /* of the stages that this thread has passed */

  __device__ Ring(u8 *shared) : base(shared_address(shared)), group(own_group()), count(0) {}

  __device__ u32 stage() const { return base + count % STAGES * STAGE_BYTES; }
  __device__ Barrier barrier(u32 number) const { return {base + STAGES * STAGE_BYTES + 8 * number}; }
  __device__ Barrier full(u32 at) const { return barrier(at % STAGES); }
  __device__ Barrier empty(u32 at) const { return barrier(STAGES + at % STAGES); }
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
    for (i32 tile = first_tile; tile < end_tile; tile++, count++) {
      empty(count).await(count / STAGES - 1);
      full(count).announce(STAGE_BYTES);
      tall.copy(stage(), tile * PANEL, full(count));
      wide.copy(stage() + Tall::BYTES, tile * PANEL, full(count));
    }
  }

  /* A block must outlive the other blocks' arrivals at its barriers. */
  __device__ void drain() {
    for (i32 i = 0; CLUSTER > 1 && i < STAGES; i++, count++) empty(count).await(count / STAGES - 1);
  }

  __device__ void release(u32 at) const {
    if (CLUSTER == 1 && lane() == 0) empty(at).arrive();
    if (CLUSTER > 1 && lane() < CLUSTER) empty(at).arrive_in(lane());
  }

  __device__ void skip(i32 tiles) { count += max(tiles, 0); }

  /* Sums the next `tiles` stages for the block's task number `round`. A slab is 64 rows. */
  template <i32 SLABS, i32 N> __device__ void consume(Sum (&sums)[SLABS][N], i32 tiles, u32 round) {
    EACH (i, SLABS * N) sums[i / N][i % N] = 0;
    if (ALTERNATES) turn(group).await(round / 2 + group - 1);
#pragma unroll 1
    for (i32 tile = 0; tile < tiles; tile++, count++) {
      full(count).await(count / STAGES);
      EACH (slab, SLABS)
        multiply<PANEL>(sums[slab], typename Tall::Staged{stage()}, ((ALTERNATES ? 0 : group * SLABS) + slab) * 64,
                        typename Wide::Staged{stage() + Tall::BYTES}, true);
      await_products<SLABS>();
      if (tile > 0) release(count - 1);
    }
    if (ALTERNATES && lane() == 0) turn(1 - group).arrive();
    await_products<0>();
    EACH (slab, SLABS) pin(sums[slab]);
    if (tiles > 0) release(count - 1);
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
