#pragma once

#include "core/kv/copy_descriptor.h"
#include "cuda/launch.h"

namespace jx::cuda {

// The number of pieces is known only on the device. `max_pieces` bounds the grid.
void LaunchCopy(const Context& context, const kv::CopyDescriptor& copy, int64_t max_pieces,
                uint32_t* claims);

}  // namespace jx::cuda
