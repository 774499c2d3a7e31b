/* Tinsmith: lazy tensors, gradients and fused kernels. This header brings in the whole API for users; a back end
 * includes tinsmith/backend.h as well. Start reading at tinsmith/core.h, which has the rules that every call follows. */
#ifndef TINSMITH_H
#define TINSMITH_H

#include "tinsmith/autograd.h"
#include "tinsmith/core.h"
#include "tinsmith/device.h"
#include "tinsmith/dim.h"
#include "tinsmith/dtype.h"
#include "tinsmith/io.h"
#include "tinsmith/jit.h"
#include "tinsmith/nn.h"
#include "tinsmith/op.h"
#include "tinsmith/optim.h"
#include "tinsmith/primitives.h"
#include "tinsmith/tensor.h"

#endif
