// `all_gather` on CUDA.
#include "core/all_gather/gather.h"
#include "core/all_gather/signature.h"
#include "cuda/all_gather/gather.h"
#include "cuda/block.cuh"
#include "cuda/occupancy.h"

namespace jx::cuda {
namespace {

// While one block waits for its peers, the others on its SM copy.
constexpr int kThreads = 256, kBlocksPerSm = 4;
constexpr size_t kLeastPiece = 4 << 10, kMostPiece = 16 << 10;

struct GatherBlock : Block {
  static JX_DEVICE void Discard(void* address, int bytes) {
    constexpr int kLine = 128;
    Sync();
    JX_NO_UNROLL
    for (int at = Thread() * kLine; at < bytes; at += Threads() * kLine) {
      ptx::DiscardLine(static_cast<std::byte*>(address) + at);
    }
  }
};

template <class Unit>
__global__ __launch_bounds__(kThreads, kBlocksPerSm) void GatherPieces(
    const __grid_constant__ all_gather::Gather gather, const __grid_constant__ Peers peers) {
  all_gather::GatherPieces<GatherBlock, Unit>(gather, peers);
}

}  // namespace

void AllGather(const Buffer& shard, const Buffer& whole, const Context& context) {
  // All instances have the same launch bounds and no shared memory, so one answers for them.
  const int resident =
      context.sm_count() * BlocksThatFit<GatherPieces<Vector>>(context, kBlocksPerSm, kThreads);
  const auto gather =
      all_gather::Gather::Plan(shard, whole, context.peers, resident, kLeastPiece, kMostPiece);
  all_gather::WithUnit(gather.unit_bytes, [&](auto unit) {
    Launch<GatherPieces<decltype(unit)>>(context, {unsigned(gather.blocks), kThreads}, gather,
                                         context.peers);
  });
}

namespace {

void Run(const Call& call, const Context& context) {
  AllGather(call[all_gather::in::x], call[all_gather::out::whole], context);
}

const Op<Context> gather(all_gather::kGather, Run);

}  // namespace
}  // namespace jx::cuda
