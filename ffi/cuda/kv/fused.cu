// A small send or receive, whose time is mostly that of its launches, as one cluster. The first
// block opens and closes the call, and the others copy. Cluster barriers take the place of the
// kernel boundaries.
#include <cooperative_groups.h>

#include "core/kv/receive.h"
#include "core/kv/send.h"
#include "cuda/kv/block.cuh"
#include "cuda/kv/fused.h"

namespace jx::cuda {
namespace {

constexpr unsigned kBlocks = 8, kCopyingThreads = (kBlocks - 1) * kKvThreads;
// For each copying thread. That is 1.75 MiB in all, which holds a page of 80 layers on 4 ranks.
constexpr unsigned kMostSteps = 4;

// It releases and acquires at the cluster's scope.
JX_DEVICE void SyncCluster() { JX_WITH_CLUSTERS(cooperative_groups::this_cluster().sync()); }

// To an `Exchange`, the first block is the whole grid. It makes two, and the first of them moves
// the epoch on, so the second must not read a cached one.
struct FirstBlock : KvBlock {
  static JX_DEVICE int Index() { return 0; }
  static JX_DEVICE int Count() { return 1; }
  template <class T>
  static JX_DEVICE T LoadSinceLaunch(const T* from) {
    return Load(from);
  }
  static JX_DEVICE void AwaitCopies() { SyncCluster(); }
};

}  // namespace

template <class Open, class Close>
__global__ void __launch_bounds__(kKvThreads, 1)
    KvFused(const __grid_constant__ kv::Transfer transfer,
            const __grid_constant__ kv::CopyDescriptor copy, kv::Divisor steps) {
  if (blockIdx.x == 0) {
    Open::template Run<FirstBlock>(transfer);
    SyncCluster();
    // The warp that sends the second exchange's handshake orders the first exchange before it.
    if (threadIdx.x >= kKvThreads - Block::kLanes) Block::Fence();
    return Close::template Run<FirstBlock>(transfer);
  }
  SyncCluster();
  const uint32_t pieces = copy.work->count, most = transfer.max_pieces * copy.steps;
  JX_NO_UNROLL
  for (uint32_t at = (blockIdx.x - 1) * kKvThreads + threadIdx.x; at < most;
       at += kCopyingThreads) {
    uint32_t listed = at;
    const uint32_t index = steps.Remainder(listed);
    const kv::Piece piece = copy.work->pieces()[listed];  // In flight together with the count.
    if (listed < pieces) copy.Run<Vector, Vector, GlobalMemory>(copy.Find(piece, index));
  }
  SyncCluster();
}

bool LaunchFused(const Context& context, const kv::Transfer& transfer,
                 const kv::CopyDescriptor& copy) {
  const bool is_small = int64_t(transfer.max_pieces) * copy.steps <= kMostSteps * kCopyingThreads;
  if (!is_small || copy.element != sizeof(Vector) || !HasHopperFeatures(context)) return false;
  const Grid grid{.blocks = kBlocks, .threads = kKvThreads, .cluster = kBlocks};
  const auto steps = kv::Divisor::Of(copy.steps);
  if (transfer.side == kv::kSource) {
    Launch<KvFused<kv::OpenSend, kv::CloseSend>>(context, grid, transfer, copy, steps);
  } else {
    Launch<KvFused<kv::OpenReceive, kv::CloseReceive>>(context, grid, transfer, copy, steps);
  }
  return true;
}

}  // namespace jx::cuda
