// The kernels of one launch: an argmax, and `sample` with no filter or with top-p alone.
#pragma once

#include "cuda/launch.h"

namespace jx::cuda {

void ArgmaxInOnePass(const Call& call, const Context& context);

void SampleInOnePass(const Call& call, const Context& context, bool draws);

void SampleNucleusInOnePass(const Call& call, const Context& context);

}  // namespace jx::cuda
