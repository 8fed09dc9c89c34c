// A GPU's warp roles. core/logits/warp_roles.h explains each member.
#pragma once

#include "core/logits/warp_roles.h"
#include "cuda/launch.h"
#include "cuda/logits/block.cuh"

namespace jx::cuda {

struct AllButLastWarp : Block {
  static JX_DEVICE int Threads() { return blockDim.x - kLanes; }
  static JX_DEVICE void Sync() { ptx::NamedBarrier(1, Threads()); }
  // These would wait for the control warp, so they have no body.
  static __device__ bool All(bool vote);
  template <class T, class Combine>
  static __device__ T Reduce(T value, Combine combine);
};

struct LastWarp : WholeWarps {
  static JX_DEVICE int Thread() { return Lane(); }
  static JX_DEVICE int Threads() { return kLanes; }
  static JX_DEVICE void Sync() { __syncwarp(); }
  static JX_DEVICE bool All(bool vote) { return Sync(), __all_sync(~0u, vote); }
  template <class T, class Combine>
  static JX_DEVICE T Reduce(T value, Combine combine) {
    return Sync(), WarpReduce(value, combine);
  }
};

struct WarpRoles {
  using Workers = LogitsBlockOf<AllButLastWarp>;
  using ControlWarp = LogitsBlockOf<LastWarp>;
  static constexpr bool kAlone = false;
  static constexpr int kMostThreads = (logits::kMostWorkers + 1) * Block::kLanes;
  static constexpr int kMostBlocks = 4;  // On an SM.

  // For a kernel of which only three full blocks fit. With many rows, four smaller ones are faster.
  static int WorkersFor(int rows, const Context& context) {
    return rows > context.sm_count() ? logits::kMostWorkers * 3 / 4 : logits::kMostWorkers;
  }
  static unsigned Threads(int workers) { return (workers + 1) * Block::kLanes; }
  // The vote shows the compiler that a warp has one role.
  static JX_DEVICE bool IsControlWarp() {
    return __any_sync(~0u, threadIdx.x >= Workers::Threads());
  }
  static JX_DEVICE void SyncRoles() { ptx::NamedBarrier(0, blockDim.x); }
};

static_assert(logits::WarpRolesLike<WarpRoles>);

}  // namespace jx::cuda
