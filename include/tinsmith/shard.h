/* Tensors on several devices.
 *
 * Wherever a function takes a device, a list such as "CPU:0,CPU:1" means a whole copy on each. A tensor may instead be
 * split evenly along one axis, and then each device holds and computes only its part. Ops, calls and gradients keep a
 * split where they can, and exchange data where they must. The operands of an op must be on the same list. */
#ifndef TINSMITH_SHARD_H
#define TINSMITH_SHARD_H

#include "tensor.h"

/** A copy of `x` on the list `device`, split along `axis`, or whole on each for TIN_NONE; `x` itself if it lies so
 * already. Fails with TIN_ERR_VALUE unless the size of that axis is a constant multiple of the number of devices.
 *  @python _core.shard(x, device, axis=None) */
TIN_API tin_tensor *tin_shard(tin_tensor *x, const char *device, int axis);
/** `x` on the devices of `like`, split along the same axis; `x` itself if `like` has no device.
 *  @python _core.shard_like(x, y) */
TIN_API tin_tensor *tin_shard_like(tin_tensor *x, tin_tensor *like);
/** The axis along which `x` is split, or TIN_NONE.
 *  @python _core.shard_axis(x) */
TIN_API int tin_shard_axis(tin_tensor *x);

#endif
