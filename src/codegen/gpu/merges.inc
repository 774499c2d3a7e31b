/* A stable merge sort of unsigned keys and their positions, for CUDA and OpenCL. library.c explains the marks.
 *
 * A block has slots in shared memory, and each thread owns $1 neighbouring ones, its share. To merge two sorted runs, a
 * thread finds by bisection how many elements of each come before its share, and merges on from there. */

/* Gaps keep the shares out of each other's memory banks. */
HELPER i32 padded_i32(i32 slot) { return slot + slot / 32; }

/* How many of the first `count` merged elements come from the left of two runs that follow each other from `start` on,
 * in the address space $2 and with gaps if $1. The left goes first in a tie. */
HELPER i32 merge_path_$1_$2_$E($2 const $E *keys, i32 start, i32 n_left, i32 n_right, i32 count) {
  i32 taken = max(0, count - n_right);
  for (i32 most = min(count, n_left); taken < most;) {
    const i32 middle = taken + (most - taken) / 2, left = start + middle, right = start + n_left + (count - 1 - middle);
    if (keys[$1 ? $padded_i32(left) : left] <= keys[$1 ? $padded_i32(right) : right])
      taken = middle + 1;
    else
      most = middle;
  }
  return taken;
}

HELPER void write_share_$1_$E(i32 thread, LOCAL $E *keys, LOCAL i32 *positions, $E *own_keys, i32 *own_positions) {
  EACH (i, $1)
    keys[$padded_i32(thread * $1 + i)] = own_keys[i], positions[$padded_i32(thread * $1 + i)] = own_positions[i];
  BARRIER();
}

/* Merges the slots from `start` to `split` with those from there to `end`, among which the thread's share lies. */
HELPER void merge_$1_$E(i32 thread, LOCAL $E *keys, LOCAL i32 *positions, i32 start, i32 split, i32 end) {
  const i32 before = thread * $1 - start, taken = merge_path_1_LOCAL_$E(keys, start, split - start, end - split, before);
  /* The key just past a run is read but not used. */
  i32 left = start + taken, right = split + before - taken, own_positions[$1];
  $E left_key = keys[$padded_i32(left)], right_key = keys[$padded_i32(right)], own_keys[$1];
  EACH (i, $1) {
    const bool is_left = right == end || (left < split && left_key <= right_key);
    const i32 source = is_left ? left : right;
    const $E next = keys[$padded_i32(source + 1)];
    own_keys[i] = is_left ? left_key : right_key, own_positions[i] = positions[$padded_i32(source)];
    left += is_left, right += !is_left;
    left_key = is_left ? next : left_key, right_key = is_left ? right_key : next;
  }
  BARRIER();
  write_share_$1_$E(thread, keys, positions, own_keys, own_positions);
}

/* Sorts each `run` of the block's slots, a power of two: first within a share, in registers, by odd-even exchanges. */
HELPER void sort_slots_$1_$E(i32 thread, LOCAL $E *keys, LOCAL i32 *positions, i32 run) {
  $E own_keys[$1];
  i32 own_positions[$1];
  BARRIER();
  EACH (i, $1)
    own_keys[i] = keys[$padded_i32(thread * $1 + i)], own_positions[i] = positions[$padded_i32(thread * $1 + i)];
  EACH (step, $1 * $1) {
    const i32 i = step % $1, next = (i + 1) % $1, low = own_positions[i], high = own_positions[next];
    if (i % 2 != step / $1 % 2 || (i + 1) % min(run, $1) == 0) continue;
    const $E low_key = own_keys[i], high_key = own_keys[next];
    const bool swaps = high_key < low_key;
    own_keys[i] = swaps ? high_key : low_key, own_keys[next] = swaps ? low_key : high_key;
    own_positions[i] = swaps ? high : low, own_positions[next] = swaps ? low : high;
  }
  write_share_$1_$E(thread, keys, positions, own_keys, own_positions);
  for (i32 length = $1; length < run; length *= 2) {
    const i32 start = thread * $1 & -2 * length;
    merge_$1_$E(thread, keys, positions, start, start + length, start + 2 * length);
  }
}

/* Where the sorted keys stop being equal to the one at `first`, found by doubling a step and then halving it. */
HELPER i32 segment_end_$E(GLOBAL const $E *keys, i32 first, i32 count) {
  i32 end = first + 1, step = 1;
  for (; step <= count - end && keys[end + step - 1] == keys[first]; step *= 2) end += step;
  for (step /= 2; step > 0; step /= 2) end += step <= count - end && keys[end + step - 1] == keys[first] ? step : 0;
  return end;
}
