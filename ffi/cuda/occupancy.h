// How many blocks a GPU holds at once. A grid whose blocks wait for other ranks must have no more.
#pragma once

#include "cuda/launch.h"

namespace jx::cuda {

// The most blocks of this shape, up to `wanted`, that fit on one SM. The ranks of a
// workspace have one architecture, so all get the same answer. The driver is asked only once.
int BlocksThatFit(const void* kernel, const Context& context, int wanted, unsigned threads,
                  size_t shared_bytes);

template <auto Kernel>
int BlocksThatFit(const Context& context, int wanted, unsigned threads, size_t shared_bytes = 0) {
  if (wanted == 1) return 1;  // Or the launch is refused.
  return BlocksThatFit(reinterpret_cast<const void*>(Kernel), context, wanted, threads,
                       shared_bytes);
}

}  // namespace jx::cuda
