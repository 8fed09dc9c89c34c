// The launches of the ops that work from tile statistics: a warp a tile for those, then a block a
// row.
#pragma once

#include "core/logits/row_block.h"
#include "cuda/logits/block.cuh"
#include "cuda/occupancy.h"

namespace jx::cuda {

inline constexpr int kStatsWarps = 4, kStatsThreads = kStatsWarps * Block::kLanes;
inline constexpr int kStatsBlocks = 12;
// An SM runs this many threads on rows, as one block or, with many rows, as a few.
inline constexpr int kRowThreads = 512;
// An op that only sums takes small blocks, which find room and start while the statistics pass
// still runs.
inline constexpr int kSummingThreads = 256, kSummingBlocks = 4;

// Logits of more bytes than this leave the cache before they can be read again.
inline constexpr size_t kMostCached = 32 << 20;

// The body of a statistics pass's kernel. It calls `stats(row, tile)` on each warp.
template <class ComputeTileStats>
JX_DEVICE void ForOwnTile(int tiles, unsigned blocks_per_row, ComputeTileStats stats) {
  ptx::LetNextKernelStart();
  const int tile = blockIdx.x % blocks_per_row * kStatsWarps + threadIdx.x / Block::kLanes;
  if (tile < tiles) stats(blockIdx.x / blocks_per_row, tile);
}

// `Uncached` is the kernel for logits that do not fit in the cache.
template <auto Cached, auto Uncached, class TileStats>
void LaunchStats(const Context& context, const TileStats& stats, int rows, int tiles,
                 size_t bytes) {
  const unsigned blocks_per_row = CeilDiv(tiles, kStatsWarps);
  const Grid grid{rows * blocks_per_row, kStatsThreads};
  if (bytes > kMostCached) {
    Launch<Uncached>(context, grid, stats, blocks_per_row);
  } else if (rows > 0) {
    Launch<Cached>(context, grid, stats, blocks_per_row);
  }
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

// At most `sharers` blocks share an SM. `after_stats` says that the last launch was
// one.
template <class RowOp>
void LaunchRows(const Context& context, const RowOp& op, int rows, int sharers, bool after_stats) {
  auto threads = [](int blocks) -> unsigned {
    return RowOp::kSearches ? kRowThreads / blocks / Block::kLanes * Block::kLanes
                            : kSummingThreads;
  };
  const int sm_count = context.sm_count();
  const int most = BlocksThatFit<FinishRows<RowOp>>(context, sharers, threads(sharers));
  const auto teams =
      logits::Teams::Plan(rows, op.LongestMessage(), context.peers, most * sm_count, sm_count);
  Grid grid{unsigned(teams.blocks), threads(CeilDiv(teams.blocks, sm_count))};
  grid.starts_early = after_stats && rows > 0 && HasHopperFeatures(context);
  Launch<FinishRows<RowOp>>(context, grid, op, context.peers, teams);
}

}  // namespace jx::cuda
