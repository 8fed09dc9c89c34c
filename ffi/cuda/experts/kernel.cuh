// A mixture of experts, or a `ragged_dot`, as one persistent kernel with the chain's warp roles.
//
// Each block first sorts the rows by expert. A tile is then up to `kRows` rows of one expert, so
// the weights of an expert that no row chose are never loaded. docs/internals/experts.md has the
// rest.
#pragma once

#include "cuda/chain/sizing.cuh"
#include "cuda/experts/consumer.cuh"
#include "cuda/experts/loaders.cuh"
#include "cuda/experts/top_k.cuh"

namespace jx::experts {

// By one lane for each stage.
template <int kRows>
JX_DEVICE void ScheduleStage(Shared<kRows>& shared, const Routing& routing, int s, int row_blocks) {
  const Tiling& tiling = shared.tilings[s];
  StageGrid& grid = shared.parameters.layout.stage[s];
  grid.schedule = gemm::Schedule::Of(row_blocks * tiling.tiles, tiling.k, tiling.matrices,
                                     gridDim.x, tiling.max_slices, kBoxesToSave);
  grid.slice_of = RowModulus::Of(grid.schedule.slices);
  UseRouting(shared.parameters.plan.stage[s], routing, shared.sorted.positions,
             shared.sorted.gates);
}

template <class T, int kRows>
__global__ void __launch_bounds__(kThreads, 1)
    GroupedMatmuls(const __grid_constant__ Routing routing, const Tilings tilings,
                   const __grid_constant__ Peers peers, const gemm::PipelineShape weight_shape,
                   const gemm::PipelineShape input_shape,
                   const __grid_constant__ Parameters parameters,
                   const __grid_constant__ WeightMaps maps) {
#ifdef JX_HAS_GEMM
  if (__CUDA_ARCH__ != 900 && kRows > 16) __trap();  // Those sizes are XLA's there.
  __shared__ Shared<kRows> shared;
  extern __shared__ __align__(1024) std::byte dynamic[];
  const uint32_t base = gemm::ptx::SharedAddress(dynamic);
  const gemm::Pipeline weights(weight_shape, base, shared.weights, peers.timeout_ns),
      input(input_shape, base + weight_shape.bytes(), shared.input, peers.timeout_ns);
  const int warp = __shfl_sync(~0u, cuda::Block::Warp(), 0);
  auto lane = [] { return gemm::ptx::FreshThreadIndex() % 32; };
  const Parameters& given = *cuda::ptx::Opaque(&parameters);

  // Every role reads the epoch before the barrier, and so before this block can move it on.
  if (warp == kWeightWarp) {
    PrepareWeights(shared, given, maps.weights, weights, lane());
    SyncAllRoles();
    if (gemm::ptx::ElectOne()) LoadWeights(shared, maps, weights);
  } else if (warp == kInputWarp) {
    Exchange<InputLoader> exchange(peers);
    shared.stale_input = false, shared.progress = {}, shared.routing = routing;
    input.Init(lane(), gemm::kInputArrivals<kRows>, gemm::kGatherArrivals);
    SyncAllRoles();
    GatherInputs(exchange, shared, input, peers.timeout_ns, lane());
  } else {
    PrefetchLogits(routing);
    Sorter sorter(routing);
    CopyParameters(shared, given);
    if (threadIdx.x == 0)
      shared.tilings[0] = tilings.stage[0], shared.tilings[1] = tilings.stage[1];
    Exchange<Consumers> exchange(peers);
    if (routing.logits) ChooseExperts<T>(routing, shared.sorted.positions, shared.sorted.gates);
    // The input's ring is idle until the barrier.
    static_assert(sizeof(SortScratch) <= 8 * gemm::InputStep<8>::kBytes);
    const int row_blocks =
        sorter.Sort(shared.sorted, *reinterpret_cast<SortScratch*>(dynamic + weight_shape.bytes()));
    if (warp == kConsumerWarps - 1 && lane() < kStages)
      ScheduleStage(shared, routing, lane(), row_blocks);
    SyncAllRoles();
    // The first weights take longer to come than this does.
    if (routing.logits && int(threadIdx.x) < routing.rows) {
      Softmax(shared.sorted.gates + threadIdx.x * routing.per_row, routing.per_row);
    }
    auto* sums = dynamic + weight_shape.bytes() + input_shape.bytes();
    Consumer<T, kRows>(exchange, shared, *reinterpret_cast<gemm::TileSums<kRows>*>(sums), weights,
                       input)
        .Run();
  }
#else
  __trap();
#endif
}

}  // namespace jx::experts
