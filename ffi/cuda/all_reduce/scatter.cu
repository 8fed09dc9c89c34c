// Chooses a kernel and a grid for the ops in which each rank adds up only its own shard.
#include "core/all_reduce/signature.h"
#include "cuda/all_reduce/launch.cuh"
#include "cuda/all_reduce/scatter.cuh"

namespace jx::all_reduce {
namespace {

// False, with nothing launched, unless this instance can take the launch.
template <class T, class Config, int K>
bool LaunchIfFit(const cuda::Context& context, const Arguments& a) {
  constexpr auto kKernel = AllReduceScatter<T, Config, K>;
  const int chunks = a.slot_map.row_slots / kChunk;
  const TeamPlan plan{0, CeilDiv(chunks, K), chunks};
  if constexpr (Config::kStatic) {
    if (!Config::Describes(context.peers, a) || plan.warps * kChunk > kPipelinedThreads)
      return false;
  }
  const cuda::Grid grid = PipelinedGrid<kKernel>(context, plan, a.rows, 0);
  cuda::Launch<kKernel>(context, grid, plan, context.peers, a);
  return true;
}

// A turn sends a row to every peer. With more ranks a thread holds less, so that what is in flight
// stays in the cache.
template <class T>
void LaunchScatter(const cuda::Context& context, const Arguments& a) {
  if (a.extended() || !FitsRegisters<T>(a)) {
    return LaunchGeneric<T, true, Sends::kScatter>(context, a);
  }
  if constexpr (std::is_base_of_v<BFloat16, T>) {
    if (LaunchIfFit<T, StaticConfig<2, false>, 4>(context, a)) return;
    if (LaunchIfFit<T, StaticConfig<4, false>, 2>(context, a)) return;
    if (LaunchIfFit<T, StaticConfig<8, false>, 1>(context, a)) return;
    if (LaunchIfFit<T, StaticConfig<8, false>, 2>(context, a)) return;
  }
  LaunchIfFit<T, DynamicConfig<true>, kPipelinedVectors>(context, a);
}

void Run(const Call& call, const cuda::Context& context) {
  WithFloatType(call[out::sum].dtype, [&]<class T>(T) {
    ForEachPiece(call, context.peers,
                 [&](const Arguments& a) { LaunchScatter<cuda::Number<T>>(context, a); });
  });
}

const Op<cuda::Context> registered[] = {{op::kScatter, Run}, {op::kScatterNorm, Run}};

}  // namespace
}  // namespace jx::all_reduce
