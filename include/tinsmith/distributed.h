/* Training across processes, on MPI. Every process, or rank, runs the same program.
 *
 * Collectives are lazy ops like any other: they have gradients, and a JIT replays them. All ranks must build the same
 * ones in the same order, and compute them together. Where they do not, each gets TIN_ERR_STATE. */
#ifndef TINSMITH_DISTRIBUTED_H
#define TINSMITH_DISTRIBUTED_H

#include "optim.h"

typedef enum tin_collect { TIN_COLLECT_SUM, TIN_COLLECT_MEAN } tin_collect;

/** Joins the job that mpirun started, until the process exits. A process that was started alone is a job of one rank,
 *  and needs no MPI. Fails with TIN_ERR_UNSUPPORTED if Open MPI is needed and not installed.
 *  @python _core.distributed_init() waits */
TIN_API tin_status tin_distributed_init(void);
/** The number of this process, and how many there are: 0 and 1 until tin_distributed_init.
 *  @python _core.world_rank() */
TIN_API int tin_world_rank(void);
/** @python _core.world_size() */
TIN_API int tin_world_size(void);

/** The sum or the mean of `x` over the ranks.
 *  @python _core.all_reduce(x, op="sum") */
TIN_API tin_tensor *tin_all_reduce(tin_tensor *x, tin_collect op);
/** The same for each of `tensors`, which are on one device, in a single exchange.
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

/** Gives every rank's `tensors` the values that those of rank 0 have, now.
 *  @python _core.copy_from_first_rank(tensors) waits */
TIN_API tin_status tin_copy_from_first_rank(tin_tensor *const *tensors, int n_tensors);
/** Makes training data-parallel: copies the parameters and the state from rank 0, and has each later step use the mean
 *  of all ranks' gradients. */
TIN_API tin_status tin_optim_distribute(tin_optim *optim);

#endif
