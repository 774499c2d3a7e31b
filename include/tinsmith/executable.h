/* A graph that is compiled once, and then runs on memory and on a CUDA stream that belong to the caller. This is how
 * another framework, with its own allocator and its own autograd, runs Tinsmith's kernels.
 *
 * An executable has a forward pass, and may have a backward pass that runs later. The two are scheduled together, and
 * all that the first leaves for the second is one block of *saved* memory. */
#ifndef TINSMITH_EXECUTABLE_H
#define TINSMITH_EXECUTABLE_H

#include "tensor.h"

typedef struct tin_executable tin_executable;

/** Schedules `results`, which are built from `inputs`, for `device`: a CPU or a CUDA device. The first forward pass
 *  compiles the kernels of both passes.
 *
 *  Input i is a tin_param for slot i on that device. If it has been assigned to, the forward pass writes its memory.
 *  The last `n_backward` results are those of the backward pass. Other tensors that the results read are constants,
 * with the values that they have now. `rounded` lists results of products and convolutions that may round their float32
 *  operands to TF32. Fails with TIN_ERR_UNSUPPORTED for other devices.
 *
 *  Sizes may be symbolic. Each of their variables is then an input too, as tin_from_dim gives it, and has a value once
 *  tin_executable_at has set it.
 *  @python _core.executable(device, inputs, results, n_backward, rounded) waits */
TIN_API tin_executable *tin_executable_new(const char *device, tin_tensor *const *inputs, int n_inputs,
                                           tin_tensor *const *results, int n_results, int n_backward,
                                           tin_tensor *const *rounded, int n_rounded);

/** The same executable, with the inputs `slots` bound to `constants`: tensors from tin_from_memory, of the same size in
 *  bytes. Runs ignore the addresses of those inputs. The caller promises that this memory does not change for as long
 *  as any executable that is bound to these tensors is run, and makes new tensors once it has.
 *
 *  What depends on them alone, such as a cast or a packed copy, is computed by the first run. It is shared by all
 *  executables that have the same tensors, and freed with those. Fails if `executable` has a backward pass or writes
 *  one of these inputs.
 *  @python _core.executable_bind(executable, slots, constants) */
TIN_API tin_executable *tin_executable_bind(tin_executable *executable, const int64_t *slots, int n_slots,
                                            tin_tensor *const *constants, int n_constants);

/** The same executable, with `values` for its variables in the order of the inputs. It compiles nothing. Fails with
 *  TIN_ERR_VALUE if a value is outside its bounds, or takes a slice outside its tensor.
 *  @python _core.executable_at(executable, values) */
TIN_API tin_executable *tin_executable_at(tin_executable *executable, const int64_t *values, int n_values);

/** The size of the saved memory.
 *  @python _core.executable_saved_bytes(executable) */
TIN_API int64_t tin_executable_saved_bytes(const tin_executable *executable);
/** The size of the workspace of one pass.
 *  @python _core.executable_workspace_bytes(executable, backward) */
TIN_API int64_t tin_executable_workspace_bytes(const tin_executable *executable, bool backward);
/** Whether a pass reads or writes the memory at position `slot` of tin_executable_run's addresses.
 *  @python _core.executable_uses(executable, backward, slot) */
TIN_API bool tin_executable_uses(const tin_executable *executable, bool backward, int slot);
/** Whether this thread's options that change generated code, such as ALLOW_TF32, are those it was made with.
 *  @python _core.executable_is_current(executable) */
TIN_API bool tin_executable_is_current(const tin_executable *executable);

/** Runs one pass. `addresses` has each input, each result, the saved memory and the workspace, in that order. Tensors
 *  are dense and row-major, and none that is written overlaps another. What the pass does not use may be 0. The
 * backward pass overwrites the saved memory, and needs the inputs and results that it uses as the forward pass left
 * them.
 *
 *  On a CPU, inputs may be at any address, the rest at multiples of 64, and a workspace of 0 is one of the library's.
 *  The pass runs on OpenMP's threads if the process has those. On CUDA the multiples are 16 and 256, and the pass is
 *  queued on the CUstream `stream`: as one graph once its addresses recur, or kernel by kernel. The caller may be
 *  capturing that stream.
 *
 *  The forward pass checks positions and other data for both. Bad data is an error of the same call. So on CUDA
 *  a pass with checks runs those first and waits for them, though not for the rest. In a graph that the caller
 * captured, bad data fails a device-side assertion.
 *  @python _core.executable_run(executable, backward, addresses, stream) waits */
TIN_API tin_status tin_executable_run(tin_executable *executable, bool backward, const int64_t *addresses,
                                      int n_addresses, uint64_t stream);

#endif
