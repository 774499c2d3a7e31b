/* Capture and replay of a function over tensors.
 *
 * For each key, the first call runs the function, the second runs it and records its plans, and later ones replay the
 * plans without calling it. The key is the arguments' shapes, dtypes, devices, views and aliasing, the default device
 * and the options. The values of bound variables are no part of it: pass a variable as tin_from_dim(n), or in an
 * argument's shape.
 *
 * A replay sees all that the library holds: the arguments' values, what every other handle that the function used
 * holds now, their gradients, the random stream, and optimizers' settings. Where the plans no longer fit these, the
 * function is recorded again.
 *
 * The library cannot see your own memory: which handle a pointer names, a C number or flag, an array that the function
 * gives to tin_from_data. Pass what changes as a tensor, update state with tin_assign or tin_replace, or put it in the
 * `key` of tin_jit_call_with. Once a function replays, no change there is seen. Before that, these mistakes show, and
 * the function then runs in every call, with one warning: it has numbers, data or offsets of slices that its last run
 * had not; it uses other handles in place of its last run's; it uses a variable that was bound outside it. */
#ifndef TINSMITH_JIT_H
#define TINSMITH_JIT_H

#include "tensor.h"

#define TIN_JIT_CAPACITY 32 /* keys that one JIT remembers */

typedef struct tin_jit tin_jit;

/** A JIT for `function`. `context` is passed to it, and must outlive the JIT. The function must use the handles
 *  that it is given for its arguments: any other that it did not make is a closure, which replays read again. */
TIN_API tin_jit *tin_jit_new(tin_function function, void *context);
/** Runs or replays the function, and returns its results, realized. Every write that it made is carried out. Reading a
 *  value during the second call fails with TIN_ERR_STATE. */
TIN_API tin_tuple *tin_jit_call(tin_jit *jit, tin_tensor *const *arguments, int n_arguments);

/** What a function depends on besides its tensors. All zero means nothing. */
typedef struct tin_jit_request {
  void *context;   /* replaces the JIT's own for this call */
  int64_t key;     /* joins the key */
  int64_t variant; /* must match for a replay too, but a new one is recorded at once if the key has been seen */
  /* This many arguments, the last ones, are handles that the function finds for itself, as in a field of `context`.
   * Unlike a closure, each may be another handle in the next call. */
  int n_reached;
  /* The function may set this while it runs, as to say how to rebuild a result from the tuple. A replay sets it to what
   * it was then. A negative tag keeps the run from being replayed. */
  int64_t tag;
} tin_jit_request;

/** tin_jit_call for a function that depends on more than its tensors. */
TIN_API tin_tuple *tin_jit_call_with(tin_jit *jit, tin_tensor *const *arguments, int n_arguments,
                                     tin_jit_request *request);
/** tin_jit_call_with for a `context` and a `key` alone. Sets `*entry` to the key's place, below TIN_JIT_CAPACITY, or to
 *  -1 if the JIT is bypassed. A later call, on any thread, may give the place to another key. */
TIN_API tin_tuple *tin_jit_call_keyed(tin_jit *jit, tin_tensor *const *arguments, int n_arguments, void *context,
                                      int64_t key, int *entry);
/** Whether a JIT that this thread called now would only run its function: with JIT=0, or inside another JIT or a
 *  transform.
 *  @python _core.jit_is_bypassed() */
TIN_API bool tin_jit_is_bypassed(void);
/** Whether this thread is in a run of a function that is being recorded. The first run for a key is not.
 *  @python _core.jit_is_recording() */
TIN_API bool tin_jit_is_recording(void);
/** Whether this thread is inside a function that a JIT or a transform is running, where values should not be read.
 *  @python _core.is_tracing() */
TIN_API bool tin_is_tracing(void);
/** Forgets every key and plan. */
TIN_API void tin_jit_reset(tin_jit *jit);
/** How many calls `jit` has served by replay since it was made or reset. */
TIN_API int64_t tin_jit_replays(const tin_jit *jit);

#endif
