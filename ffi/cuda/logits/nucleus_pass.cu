#include "core/logits/nucleus_pass.h"
#include "cuda/logits/one_pass.h"
#include "cuda/logits/warp_roles.cuh"
#include "cuda/occupancy.h"

namespace jx::cuda {
namespace {

constexpr int kBlocks = 3, kMostTiles = 128;

__global__ __launch_bounds__(WarpRoles::kMostThreads, kBlocks) void SampleNucleus(
    logits::BlockMap block_map, const __grid_constant__ logits::NucleusPass op,
    const __grid_constant__ logits::NucleusPass::Plan plan, const __grid_constant__ Peers peers) {
  __shared__ logits::PartMemory<kMostTiles> memory;
  op.Run<WarpRoles>(peers, plan, block_map.RowOf(blockIdx.x), block_map.PartOf(blockIdx.x), memory);
}

}  // namespace

void SampleNucleusInOnePass(const Call& call, const Context& context) {
  const auto op = logits::NucleusPass::Of(call, context.peers);
  const int workers = WarpRoles::WorkersFor(op.shard.rows, context);
  const unsigned threads = WarpRoles::Threads(workers);
  const int resident =
      BlocksThatFit<SampleNucleus>(context, WarpRoles::kMostBlocks, threads) * context.sm_count();
  const auto plan = op.PlanFor(context.peers, resident, workers, kMostTiles);
  if (plan.tiles > kMostTiles) {
    throw std::invalid_argument("this device has too few SMs for a row of logits");
  }
  const Grid grid{unsigned(plan.teams.blocks), threads};
  Launch<SampleNucleus>(context, grid, logits::BlockMap(plan.teams.blocks_per_row), op, plan,
                        context.peers);
}

}  // namespace jx::cuda
