#pragma once

#include "core/kv/arguments.h"
#include "core/kv/copy_descriptor.h"
#include "cuda/launch.h"

namespace jx::cuda {

// A whole send or receive as one launch. False, with nothing launched, unless the call is small.
bool LaunchFused(const Context& context, const kv::Transfer& transfer,
                 const kv::CopyDescriptor& copy);

}  // namespace jx::cuda
