/* Hopper's copy engine (TMA), and the barriers by which specialised warps hand each other what it copies. The text before
 * this has tiles.cu. */

/* CUtensorMap. Its dimensions are the elements of a line, the lines, and the matrix's offset in chunks. */
struct __align__(64) TensorMap {
  u64 opaque[16];
};

HELPER void prefetch_map(const TensorMap *map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); }

/* An mbarrier. A phase ends when all its arrivals have come, and all the bytes that they announced. */
struct Barrier {
  u32 address;

  __device__ void set_up(i32 arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  __device__ void arrive() const { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory"); }

  /* At the same barrier of another block of the cluster. */
  __device__ void arrive_in(u32 block) const {
    asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
                 "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(address), "r"(block) : "memory");
  }

  __device__ void announce(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  /* Only the parity of `phase` counts, so it must be the current phase or the one before. Phase -1 has ended. */
  __device__ void await(u32 phase) const {
    asm volatile("{ .reg .pred ended; again: mbarrier.try_wait.parity.shared.b64 ended, [%0], %1; @!ended bra again; }"
                 ::"r"(address), "r"(phase % 2) : "memory");
  }
};

/* A place in a ring of SLOTS, and the phase of its barriers. Dividing a count instead slows a main loop by up to 7%. */
template <u32 SLOTS> struct Cursor {
  u32 slot = 0, phase = 0;

  __device__ void advance() { if (++slot == SLOTS) slot = 0, phase ^= 1; }
  __device__ void advance(u32 count) { phase ^= (slot + count) / SLOTS % 2, slot = (slot + count) % SLOTS; }
};

HELPER void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

/* Starts to copy a box to the same place in each of the cluster's SHARERS blocks. What is outside the matrix is 0. */
template <i32 SHARERS>
HELPER void copy_box(u32 to, const TensorMap *map, i32 element, i32 line, i32 offset, Barrier full) {
  if constexpr (SHARERS == 1)
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4}], [%5];"
                 ::"r"(to), "l"(map), "r"(element), "r"(line), "r"(offset), "r"(full.address) : "memory");
  else
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes.multicast::cluster "
                 "[%0], [%1, {%2, %3, %4}], [%5], %6;"
                 ::"r"(to), "l"(map), "r"(element), "r"(line), "r"(offset), "r"(full.address), "h"((u16)((1 << SHARERS) - 1))
                 : "memory");
}

/* The same for a multiple of 16 bytes in a row, and one block. */
HELPER void copy_bytes(u32 to, const void *from, u32 bytes, Barrier full) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "l"(from), "r"(bytes), "r"(full.address) : "memory");
}

/* The producer's warpgroup gives up registers to the two that consume. */
HELPER void become_producer() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }
HELPER void become_consumer() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }
