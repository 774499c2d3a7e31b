/* Loops and branches that are part of the graph: a plan runs them, the JIT replays them, and they are exported.
 *
 * Each function that they are given runs only to build its graph, on placeholders, so it cannot read the values of its
 * arguments. It may use any tensor from outside, and nest further loops and branches. Its random draws and its writes
 * to tensors from outside happen each time that its graph runs, and not otherwise. */
#ifndef TINSMITH_CONTROL_H
#define TINSMITH_CONTROL_H

#include "tensor.h"

/** Runs `body` once for each position along the first axis of `sequences`, from the last if `reverse`. It gets the
 *  carries and then that row of each sequence. It returns the next carries, with the same shapes and dtypes, and then
 *  any number of values to collect. `n_trips` is the length of the sequences, and may be TIN_NONE if there are any.
 *  Gives the last carries, and then each collected value, stacked along a new first axis in the order of the rows. */
TIN_API tin_tuple *tin_scan_loop(tin_function body, void *context, tin_tensor *const *carries, int n_carries,
                                 tin_tensor *const *sequences, int n_sequences, tin_dim n_trips, bool reverse);

/** Runs `body` for as long as `condition` gives an element that is not zero, but at most `max_trips` times unless that
 *  is TIN_NONE. Both get the carries. The body returns the next carries, and then any number of values to collect.
 *  Gives the last carries, and then each collected value with one row for each trip, a size that depends on values.
 *  Collecting takes memory for `max_trips` rows; with no such limit the loop runs twice, first to count. */
TIN_API tin_tuple *tin_while_loop(tin_function condition, tin_function body, void *context, tin_tensor *const *carries,
                                  int n_carries, tin_dim max_trips);

/** The results of `if_true` on the operands if the one element of `predicate` is not zero, and else those of
 *  `if_false`. Only that branch is computed. The two must give the same shapes and dtypes. */
TIN_API tin_tuple *tin_cond(tin_tensor *predicate, tin_function if_true, tin_function if_false, void *context,
                            tin_tensor *const *operands, int n_operands);

/** The one integer of `count` as a size, which must lie between 0 and `most` unless that is TIN_NONE. It is computed
 * now. Outside a JIT it is a plain integer. While one records it is a variable, which each replay sets.
 *  @python _core.size_from(count, most=None) waits */
TIN_API tin_dim tin_size_from(tin_tensor *count, tin_dim most);
/** Whether this thread's JIT is recording, and has such a variable. The function may then read values, which makes it
 *  run again in the next call.
 *  @python _core.jit_has_found_sizes() */
TIN_API bool tin_jit_has_found_sizes(void);
/** Whether `x` is a symbolic integer that depends on such a variable.
 *  @python _core.is_found_size(x) */
TIN_API bool tin_is_found_size(tin_tensor *x);

#endif
