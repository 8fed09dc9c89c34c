#include "core/logits/nucleus_pass.h"
#include "cuda/logits/crew.cuh"
#include "cuda/logits/one_pass.h"
#include "cuda/occupancy.h"

namespace jx::cuda {
namespace {

constexpr int kBlocks = 3, kMostTiles = 128;

__global__ __launch_bounds__(Crew::kMostThreads, kBlocks) void SampleNucleus(
    logits::Dealer dealer, const __grid_constant__ logits::NucleusPass op,
    const __grid_constant__ logits::NucleusPass::Plan plan, const __grid_constant__ Peers peers) {
  __shared__ logits::PartMemory<kMostTiles> memory;
  op.Run<Crew>(peers, plan, dealer.RowOf(blockIdx.x), dealer.PartOf(blockIdx.x), memory);
}

}  // namespace

void SampleNucleusInOnePass(const Call& call, const Context& context) {
  const auto op = logits::NucleusPass::Of(call, context.peers);
  const int workers = Crew::WorkersFor(op.shard.rows, context);
  const unsigned threads = Crew::Threads(workers);
  const int resident =
      BlocksThatFit<SampleNucleus>(context, Crew::kMostBlocks, threads) * context.sm_count();
  const auto plan = op.PlanFor(context.peers, resident, workers, kMostTiles);
  if (plan.tiles > kMostTiles) {
    throw std::invalid_argument("this device has too few SMs for a row of logits");
  }
  const Grid grid{unsigned(plan.teams.blocks), threads};
  Launch<SampleNucleus>(context, grid, logits::Dealer(plan.teams.twins), op, plan, context.peers);
}

}  // namespace jx::cuda
