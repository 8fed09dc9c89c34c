#include "core/watchdog.h"
#include "cuda/block.cuh"
#include "cuda/first_run.h"

namespace jx::cuda {

__global__ void FailRank(const __grid_constant__ Peers peers, Failure failure) {
  if (GiveUp<Block>(peers)) Publish<Block>(peers, failure);
}

void LaunchFailure(const Context& context, const Failure& failure) {
  Launch<FailRank>(context, {1, 1}, context.peers, failure);
}

}  // namespace jx::cuda
