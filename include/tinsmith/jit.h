/* Capture and replay of a function over tensors.
 *
 * For each key, the first call runs the function, the second runs it and records its plans, and later ones replay the
 * plans without calling it. The key is the arguments' shapes, dtypes, devices, views and aliasing, and the options.
 * The values of bound variables are no part of it: pass a variable as tin_from_dim(n), or in an argument's shape. */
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
/** tin_jit_call for a function that depends on more than its tensors. `context` replaces the JIT's own for this call,
 *  and `key` joins the key. Sets `*entry` to the key's place, below TIN_JIT_CAPACITY, which it keeps for as long as it
 *  is replayed: a binding can note there how to rebuild its own result from the tuple. It is -1 if the
 *  function ran outside the cache, with JIT=0 or inside another JIT. */
TIN_API tin_tuple *tin_jit_call_keyed(tin_jit *jit, tin_tensor *const *arguments, int n_arguments, void *context,
                                      int64_t key, int *entry);
/** Forgets every key and plan. */
TIN_API void tin_jit_reset(tin_jit *jit);
/** How many calls `jit` has served by replay since it was made or reset. */
TIN_API int64_t tin_jit_replays(const tin_jit *jit);

#endif
