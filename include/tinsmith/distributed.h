/* Training across processes, on MPI. Every process, or rank, runs the same program.
 *
 * Collectives are lazy ops like any other: they have gradients, and a JIT replays them. All ranks must build the same
 * ones in the same order, and compute them together. Where they do not, each gets TIN_ERR_STATE. */
#ifndef TINSMITH_DISTRIBUTED_H
#define TINSMITH_DISTRIBUTED_H

#include "optim.h"

typedef enum tin_collect { TIN_COLLECT_SUM, TIN_COLLECT_MEAN } tin_collect;

/** Joins the job that mpirun started, until the process exits. A process that was started alone is a job of one rank,
 *  and needs no MPI. Fails with TIN_ERR_UNSUPPORTED if the launcher's library, Open MPI or MPICH, is not found, and
 *  under a launcher that cannot join the ranks, such as torchrun.
 *  @python _core.distributed_init() waits */
TIN_API tin_status tin_distributed_init(void);
/** The number of this process, and how many there are: 0 and 1 until tin_distributed_init.
 *  @python _core.world_rank() */
TIN_API int tin_world_rank(void);
/** @python _core.world_size() */
TIN_API int tin_world_size(void);

/** The ranks as a list of devices, such as "CPU@RANKS", in which this rank takes part with `device`. It serves as any
 *  list does (see shard.h), but each process holds only its own part. A whole copy of a rank's own tensor has rank 0's
 *  values. In a job of one rank this is the device itself.
 *  @python _core.ranks(device=None) */
TIN_API const char *tin_ranks(const char *device);

/** The sum or the mean of `x` over the ranks.
 *  @python _core.all_reduce(x, op="sum") */
TIN_API tin_tensor *tin_all_reduce(tin_tensor *x, tin_collect op);
/** The same for each of `tensors`, which are on one device. They go in buckets of BUCKET_KB, from the last to the
 * first, each as soon as it is computed.
 *  @python _core.all_reduce_many(tensors, op="sum") */
TIN_API tin_tuple *tin_all_reduce_many(tin_tensor *const *tensors, int n_tensors, tin_collect op);
/** Every rank's `x`, joined along `axis` in the order of the ranks.
 *  @python _core.all_gather(x, axis=0) */
TIN_API tin_tensor *tin_all_gather(tin_tensor *x, int axis);
/** This rank's equal share, along `axis`, of what tin_all_reduce gives.
 *  @python _core.reduce_scatter(x, axis=0, op="sum") */
TIN_API tin_tensor *tin_reduce_scatter(tin_tensor *x, int axis, tin_collect op);
/** The `x` of rank `root`.
 *  @python _core.broadcast(x, root=0) */
TIN_API tin_tensor *tin_broadcast(tin_tensor *x, int root);

/* Data-parallel training. All ranks make these calls together. */

/** Like tin_manual_seed, but every rank gets other numbers. Those of rank 0 are the ones that tin_manual_seed gives.
 *  @python _core.seed_each_rank(seed=0) */
TIN_API tin_status tin_seed_each_rank(int64_t seed);
/** This rank's equal share of `x` along `axis`, as a view. Fails with TIN_ERR_VALUE if there is no equal share.
 *  @python _core.own_share(x, axis=0) */
TIN_API tin_tensor *tin_own_share(tin_tensor *x, int axis);
/** Gives every rank's `tensors` the values that those of rank 0 have, now.
 *  @python _core.copy_from_first_rank(tensors) waits */
TIN_API tin_status tin_copy_from_first_rank(tin_tensor *const *tensors, int n_tensors);
/** Moves each of `tensors` onto tin_ranks, now, split along its first axis that divides evenly. One that has no such
 *  axis stays as it is.
 *  @python _core.split_across_ranks(tensors) waits */
TIN_API tin_status tin_split_across_ranks(tin_tensor *const *tensors, int n_tensors);
/** Makes training data-parallel: copies the parameters and the state from rank 0, and has each later step use the mean
 *  of all ranks' gradients. With `split_state`, each rank keeps and updates only its share of the state. */
TIN_API tin_status tin_optim_distribute(tin_optim *optim, bool split_state);

/** Has rank 0 write its `tensors` to a safetensors file, with those that are split across ranks gathered. With no
 *  `names` they are called "0", "1" and so on. `path` keeps its old contents until the new are whole on disk. Every
 *  rank gets the outcome.
 *  @python _core.checkpoint_save(path, names, tensors) waits */
TIN_API tin_status tin_checkpoint_save(const char *path, const char *const *names, int n_names,
                                       tin_tensor *const *tensors, int n_tensors);
/** Has rank 0 read such a file, which any number of ranks may have written, and assigns its values to every rank's
 *  `tensors`. If a name is missing, or a shape or dtype differs, every rank fails and no tensor changes.
 *  @python _core.checkpoint_load(path, names, tensors) waits */
TIN_API tin_status tin_checkpoint_load(const char *path, const char *const *names, int n_names,
                                       tin_tensor *const *tensors, int n_tensors);

#endif
