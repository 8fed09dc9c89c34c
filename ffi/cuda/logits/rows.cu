// `sample`, `top_k` and `log_probs` on CUDA: a warp a tile for the digest, then a block a row.
#include <bit>

#include "core/logits/row_ops.h"
#include "cuda/logits/block.cuh"
#include "cuda/occupancy.h"

namespace jx::cuda {
namespace {

constexpr int kDigestWarps = 4, kDigestThreads = kDigestWarps * Block::kLanes;
// A multiprocessor runs this many threads on rows, as one block or, with many rows, as two.
constexpr int kRowThreads = 512, kMostRowBlocks = 2;
// An op that only sums takes small blocks, which find room and start while the digest still runs.
constexpr int kSummingThreads = 256, kSummingBlocks = 4;

// Logits of more bytes than this leave the cache before they can be read again.
constexpr size_t kMostCached = 32 << 20;

template <bool kOnce>
__global__ __launch_bounds__(kDigestThreads,
                             12) void DigestLogits(const __grid_constant__ logits::Digest digest,
                                                   unsigned blocks_per_row) {
  ptx::LetNextKernelStart();
  const int tile = blockIdx.x % blocks_per_row * kDigestWarps + threadIdx.x / Block::kLanes;
  if (tile >= digest.shard.tiles) return;
  logits::DigestTile<LogitsBlock, kOnce>(digest, blockIdx.x / blocks_per_row, tile);
}

template <class RowOp>
__global__ __launch_bounds__(
    RowOp::kSearches ? kRowThreads : kSummingThreads,
    RowOp::kSearches
        ? 1
        : kSummingBlocks) void FinishRows(const __grid_constant__ RowOp op,
                                          const __grid_constant__ Peers peers,
                                          const __grid_constant__ logits::Teams teams) {
  __shared__ logits::Scratch scratch;
  logits::ForEachRow<LogitsBlock>(op, peers, teams, scratch);
}

template <class RowOp>
void Run(const Call& call, const Context& context) {
  const RowOp op = RowOp::Of(call, context.peers);
  const logits::Shard& shard = op.digest.shard;
  const unsigned blocks_per_row = CeilDiv(shard.tiles, kDigestWarps);
  const Grid tiles{shard.rows * blocks_per_row, kDigestThreads};
  if (call[logits::in::logits].nbytes() > kMostCached) {
    Launch<DigestLogits<true>>(context, tiles, op.digest, blocks_per_row);
  } else if (shard.rows > 0) {
    Launch<DigestLogits<false>>(context, tiles, op.digest, blocks_per_row);
  }
  const int multiprocessors = context.multiprocessors();
  const int most = BlocksThatFit<FinishRows<RowOp>>(
      context, kMostRowBlocks, RowOp::kSearches ? kRowThreads / kMostRowBlocks : kSummingThreads);
  const auto teams =
      logits::Teams::Plan(shard.rows, op.LongestMessage(), context.peers, most * multiprocessors,
                          RowOp::kUsesTwins ? multiprocessors : 0);
  const unsigned sharers = std::bit_ceil(unsigned(CeilDiv(teams.blocks, multiprocessors)));
  Grid grid{unsigned(teams.blocks), RowOp::kSearches ? kRowThreads / sharers : kSummingThreads};
  grid.starts_early = shard.rows > 0 && HasHopperFeatures(context);
  Launch<FinishRows<RowOp>>(context, grid, op, context.peers, teams);
}

const Op<Context> sample(logits::op::kSample, Run<logits::Sample<true>>);
const Op<Context> greedy(logits::op::kGreedy, Run<logits::Sample<false>>);
const Op<Context> top_k(logits::op::kTopK, Run<logits::TopK>);
const Op<Context> log_probs(logits::op::kLogProbs, Run<logits::LogProbs>);

}  // namespace
}  // namespace jx::cuda
