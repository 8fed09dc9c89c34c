// `sample` in one launch: with no filter, and with top-p alone.
#pragma once

#include "cuda/launch.h"

namespace jx::cuda {

void SampleInOnePass(const Call& call, const Context& context, bool draws);

void SampleNucleusInOnePass(const Call& call, const Context& context);

}  // namespace jx::cuda
