#include "core/logits/one_pass.h"
#include "cuda/logits/one_pass.h"
#include "cuda/logits/warp_roles.cuh"
#include "cuda/occupancy.h"

namespace jx::cuda {
namespace {

using logits::OnePass, logits::Scored;

// As many as their registers allow on an SM.
template <Scored kScored>
constexpr int kBlocks = !OnePass<kScored>::kDraws ? 4
                        : kScored == Scored::kFew ? 3
                                                  : 2;

template <Scored kScored>
__global__ __launch_bounds__(WarpRoles::kMostThreads, kBlocks<kScored>) void SampleParts(
    logits::BlockMap block_map, const __grid_constant__ OnePass<kScored> op,
    const __grid_constant__ logits::Parts parts, const __grid_constant__ Peers peers) {
  __shared__ typename OnePass<kScored>::Memory memory;
  op.template Run<WarpRoles>(peers, parts, block_map.RowOf(blockIdx.x),
                             block_map.PartOf(blockIdx.x), memory);
}

// A part has at least `least` tiles. If it would have more than `most`, this launches nothing and
// is false.
template <Scored kScored>
bool LaunchParts(const Call& call, const Context& context, int workers, int least,
                 int most = logits::kLastId) {
  const auto op = OnePass<kScored>::Of(call, context.peers);
  const unsigned threads = WarpRoles::Threads(workers);
  const int resident =
      BlocksThatFit<SampleParts<kScored>>(context, WarpRoles::kMostBlocks, threads) *
      context.sm_count();
  logits::Parts parts{};
  do {
    parts = op.Plan(parts.end, context.peers, resident, least);
    if (parts.tiles > most) return false;
    const Grid grid{unsigned(parts.at_once * parts.each), threads};
    Launch<SampleParts<kScored>>(context, grid, logits::BlockMap(parts.each), op, parts,
                                 context.peers);
  } while (parts.end < op.shard.rows);
  return true;
}

}  // namespace

void ArgmaxInOnePass(const Call& call, const Context& context) {
  LaunchParts<Scored::kArgmax>(call, context, logits::kMostWorkers, logits::kMostWorkers);
}

void SampleInOnePass(const Call& call, const Context& context, bool draws) {
  constexpr int kWorkers = logits::kMostWorkers;
  constexpr int kQuadEach = 4 * kWorkers * Block::kLanes / logits::kTile;  // In tiles.
  if (!draws) {
    LaunchParts<Scored::kNone>(call, context, kWorkers, kWorkers);
  } else if (!LaunchParts<Scored::kAll>(call, context, kWorkers, kQuadEach, 2 * kQuadEach)) {
    const int rows = logits::Shard::Of(call, context.peers).rows;
    LaunchParts<Scored::kFew>(call, context, WarpRoles::WorkersFor(rows, context), kWorkers);
  }
}

}  // namespace jx::cuda
