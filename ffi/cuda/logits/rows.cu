// `sample`, `top_k` and `log_probs` on CUDA.
#include "core/logits/cutoff.h"
#include "core/logits/sample.h"
#include "cuda/logits/one_pass.h"
#include "cuda/logits/rows.cuh"

namespace jx::cuda {
namespace {

template <bool kOnce>
__global__ __launch_bounds__(kStatsThreads, kStatsBlocks) void StatsOfLogits(
    const __grid_constant__ logits::TileStats stats, unsigned blocks_per_row) {
  ForOwnTile(stats.shard.tiles, blocks_per_row, [&](int row, int tile) {
    logits::ComputeTileStats<LogitsBlock, kOnce>(stats, row, tile, row);
  });
}

template <class RowOp>
void Run(const Call& call, const Context& context) {
  const RowOp op = RowOp::Of(call, context.peers);
  const logits::Shard& shard = op.stats.shard;
  LaunchStats<StatsOfLogits<false>, StatsOfLogits<true>>(context, op.stats, shard.rows, shard.tiles,
                                                         call[logits::in::logits].nbytes());
  LaunchRows(context, op, shard.rows, 2, true);
}

template <bool kDraws>
void RunSample(const Call& call, const Context& context) {
  switch (call[logits::setting::sampler]) {
    case logits::Sampler::kFromSupport:
      return Run<logits::SampleFromSupport>(call, context);
    case logits::Sampler::kFromStats:
      return Run<logits::Sample<kDraws>>(call, context);
    case logits::Sampler::kNucleusPass:
      return SampleNucleusInOnePass(call, context);
    case logits::Sampler::kOnePass:
      return SampleInOnePass(call, context, kDraws);
  }
}

void RunTopK(const Call& call, const Context& context) {
  if (call.Has(logits::setting::argmax)) return ArgmaxInOnePass(call, context);
  Run<logits::TopK>(call, context);
}

const Op<Context> sample(logits::op::kSample, RunSample<true>);
const Op<Context> greedy(logits::op::kGreedy, RunSample<false>);
const Op<Context> cutoff(logits::op::kCutoff, Run<logits::Cutoff>);
const Op<Context> top_k(logits::op::kTopK, RunTopK);
const Op<Context> log_probs(logits::op::kLogProbs, Run<logits::LogProbs>);

}  // namespace
}  // namespace jx::cuda
