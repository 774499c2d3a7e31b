/* A stable merge sort of keys and their positions, in the C that CUDA and OpenCL share.
 *
 * A block has SLOTS elements in shared memory, and each thread owns SHARE neighbouring slots. To merge two sorted
 * stretches, a thread finds by bisection how many elements of each come before its share, and merges on from there.
 *
 * The text before this defines SLOTS, SHARE and the unsigned type `key_type`. */

#define EACH(i) _Pragma("unroll") for (i32 i = 0; i < SHARE; i++)
/* Gaps keep the shares out of each other's memory banks. */
#define SLOT(i) ((i) + (i) / 32)

/* Sets `taken` to how many of the first `count` merged elements come from the left. It goes first in a tie. */
#define BISECT(taken, count, n_left, n_right, LEFT, RIGHT)                                                             \
  i32 taken = max(0, (count) - (n_right));                                                                             \
  for (i32 most = min(count, n_left); taken < most;) {                                                                 \
    const i32 middle = taken + (most - taken) / 2;                                                                     \
    if (LEFT(middle) <= RIGHT((count) - 1 - middle))                                                                   \
      taken = middle + 1;                                                                                              \
    else                                                                                                               \
      most = middle;                                                                                                   \
  }

/* The same for two stretches that lie one after the other in global memory. */
HELPER i32 taken_from_left(GLOBAL const key_type *keys, i32 n_left, i32 n_right, i32 count) {
#define GLOBAL_LEFT(i) keys[i]
#define GLOBAL_RIGHT(i) keys[n_left + (i)]
  BISECT(taken, count, n_left, n_right, GLOBAL_LEFT, GLOBAL_RIGHT)
  return taken;
}

/* Merges the slots from `start` to `split` with those from there to `end`, among which the thread's share lies. */
HELPER void merge(i32 thread, LOCAL key_type *keys, LOCAL i32 *positions, i32 start, i32 split, i32 end) {
#define LOCAL_LEFT(i) keys[SLOT(start + (i))]
#define LOCAL_RIGHT(i) keys[SLOT(split + (i))]
  const i32 before = thread * SHARE - start;
  BISECT(taken, before, split - start, end - split, LOCAL_LEFT, LOCAL_RIGHT)
  /* The key just past a stretch is read but not used. */
  i32 left = start + taken, right = split + before - taken, own_positions[SHARE];
  key_type left_key = keys[SLOT(left)], right_key = keys[SLOT(right)], own_keys[SHARE];
  EACH(i) {
    const bool is_left = right == end || (left < split && left_key <= right_key);
    const i32 source = is_left ? left : right;
    const key_type next = keys[SLOT(source + 1)];
    own_keys[i] = is_left ? left_key : right_key, own_positions[i] = positions[SLOT(source)];
    left += is_left, right += !is_left;
    left_key = is_left ? next : left_key, right_key = is_left ? right_key : next;
  }
  BARRIER();
  EACH(i) keys[SLOT(thread * SHARE + i)] = own_keys[i], positions[SLOT(thread * SHARE + i)] = own_positions[i];
  BARRIER();
}

/* Sorts each `stretch` of the thread's share in registers, by exchanging neighbours. */
HELPER void sort_share(i32 thread, LOCAL key_type *keys, LOCAL i32 *positions, i32 stretch) {
  key_type own_keys[SHARE];
  i32 own_positions[SHARE];
  EACH(i) own_keys[i] = keys[SLOT(thread * SHARE + i)], own_positions[i] = positions[SLOT(thread * SHARE + i)];
  EACH(turn) EACH(i) {
    if (i % 2 != turn % 2 || (i + 1) % min(stretch, SHARE) == 0) continue;
    const key_type low_key = own_keys[i], high_key = own_keys[(i + 1) % SHARE];
    const i32 low = own_positions[i], high = own_positions[(i + 1) % SHARE];
    const bool swaps = high_key < low_key;
    own_keys[i] = swaps ? high_key : low_key, own_keys[(i + 1) % SHARE] = swaps ? low_key : high_key;
    own_positions[i] = swaps ? high : low, own_positions[(i + 1) % SHARE] = swaps ? low : high;
  }
  EACH(i) keys[SLOT(thread * SHARE + i)] = own_keys[i], positions[SLOT(thread * SHARE + i)] = own_positions[i];
}

/* Sorts each `stretch` of the block's slots. It is a power of two. */
HELPER void sort_slots(i32 thread, LOCAL key_type *keys, LOCAL i32 *positions, i32 stretch) {
  BARRIER();
  sort_share(thread, keys, positions, stretch);
  BARRIER();
  for (i32 length = SHARE; length < stretch; length *= 2) {
    const i32 start = thread * SHARE & -2 * length;
    merge(thread, keys, positions, start, start + length, start + 2 * length);
  }
}
