/* The fix-up of a tile whose K is split in two, inside a persistent product. The text before this has tiles.cu. */

/* Where the two warps that have the same results meet. Whichever comes first leaves its sums in `memory`. The other adds
 * them to its own, and alone gives true. Addition commutes, so the order changes no bit. A warp waits only for one that
 * is already writing, so blocks need not be resident together.
 *
 * Nothing clears scratch memory. Instead a `state` means that nobody has come unless it is one of two 64-bit marks, which
 * the second warp erases. Their halves are signalling NaNs, which no arithmetic leaves behind. */
template <i32 SLABS, i32 N> HELPER bool fix_up(Sum (&sums)[SLABS][N], u64 *state, Sum *memory) {
  constexpr u64 CLAIMED = 0xff9c5e317fa3d2b7, WRITTEN = 0x7f8b64e9ffb1a70d;
  struct __align__(16) Four {
    Sum at[4];
  } *fours = (Four *)memory + lane();
  u64 found;
  if (lane() == 0)
    asm volatile("atom.acquire.gpu.global.exch.b64 %0, [%1], %2;" : "=l"(found) : "l"(state), "l"(CLAIMED) : "memory");
  if (!__any_sync(~0u, lane() == 0 && (found == CLAIMED || found == WRITTEN))) {
    EACH (i, SLABS * N / 4) {
      const Sum *four = &sums[4 * i / N][4 * i % N];
      asm volatile("st.global.cg.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(fours + 32 * i), SUM_REGISTER(four[0]),
                   SUM_REGISTER(four[1]), SUM_REGISTER(four[2]), SUM_REGISTER(four[3]) : "memory");
    }
    __syncwarp();
    if (lane() == 0) asm volatile("st.release.gpu.global.b64 [%0], %1;" ::"l"(state), "l"(WRITTEN) : "memory");
    return false;
  }
  if (lane() == 0) {
    while (found != WRITTEN) asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(found) : "l"(state) : "memory");
    asm volatile("st.relaxed.gpu.global.b64 [%0], 0;" ::"l"(state) : "memory");
  }
  __syncwarp();
  EACH (i, SLABS * N / 4) {
    Four other;
    asm volatile("ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=" SUM_REGISTER(other.at[0]), "=" SUM_REGISTER(other.at[1]), "=" SUM_REGISTER(other.at[2]),
                   "=" SUM_REGISTER(other.at[3]) : "l"(fours + 32 * i) : "memory");
    EACH (j, 4) sums[4 * i / N][4 * i % N + j] += other.at[j];
  }
  return true;
}
