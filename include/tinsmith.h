/* Tinsmith: lazy tensors, gradients and fused kernels. This header brings in the whole API for users; a back end
 * includes tinsmith/backend.h as well. Start reading at tinsmith/core.h, which has the rules that every call follows.
 */
#ifndef TINSMITH_H
#define TINSMITH_H

#include "tinsmith/activations.h"
#include "tinsmith/autograd.h"
#include "tinsmith/call.h"
#include "tinsmith/cherry.h"
#include "tinsmith/complex_numbers.h"
#include "tinsmith/core.h"
#include "tinsmith/creation.h"
#include "tinsmith/custom.h"
#include "tinsmith/device.h"
#include "tinsmith/dim.h"
#include "tinsmith/distributed.h"
#include "tinsmith/dtype.h"
#include "tinsmith/elementwise.h"
#include "tinsmith/executable.h"
#include "tinsmith/export.h"
#include "tinsmith/fft.h"
#include "tinsmith/graph.h"
#include "tinsmith/hooks.h"
#include "tinsmith/indexing.h"
#include "tinsmith/io.h"
#include "tinsmith/jit.h"
#include "tinsmith/linalg.h"
#include "tinsmith/losses.h"
#include "tinsmith/movement.h"
#include "tinsmith/network.h"
#include "tinsmith/nn.h"
#include "tinsmith/op.h"
#include "tinsmith/optim.h"
#include "tinsmith/primitives.h"
#include "tinsmith/random.h"
#include "tinsmith/reductions.h"
#include "tinsmith/shard.h"
#include "tinsmith/special.h"
#include "tinsmith/tensor.h"
#include "tinsmith/training.h"
#include "tinsmith/transforms.h"

#endif
