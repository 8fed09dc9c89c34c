// `verify` on CUDA.
#include "core/logits/verify.h"
#include "cuda/logits/rows.cuh"

namespace jx::cuda {
namespace {

template <bool kOnce>
__global__ __launch_bounds__(kStatsThreads, kStatsBlocks) void StatsOfDrafts(
    const __grid_constant__ logits::VerifyArguments op, unsigned blocks_per_row) {
  ForOwnTile(op.stats.shard.tiles, blocks_per_row,
             [&](int row, int tile) { op.ComputeTileStats<LogitsBlock, kOnce>(row, tile); });
}

void Run(const Call& call, const Context& context) {
  const auto op = logits::VerifyArguments::Of(call, context.peers);
  const size_t bytes = call[logits::in::logits].nbytes() + call[logits::in::draft_logits].nbytes();
  LaunchStats<StatsOfDrafts<false>, StatsOfDrafts<true>>(context, op, op.rows(),
                                                         op.stats.shard.tiles, bytes);
  LaunchRows(context, logits::WeighDrafts{op}, op.rows(), 4, true);
  LaunchRows(context, logits::SettleDrafts{op}, op.requests(), 2, false);
}

const Op<Context> verify(logits::op::kVerify, Run);

}  // namespace
}  // namespace jx::cuda
