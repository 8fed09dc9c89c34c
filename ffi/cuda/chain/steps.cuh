// The steps that the chain's kernel and the experts' have in common.
#pragma once

#include "cuda/chain/shared.cuh"
#include "cuda/chain/split_k.cuh"

namespace jx::chain {

// These two come before the block's barrier. The first is for the consumers.
JX_DEVICE void CopyParameters(Shared& shared, const Parameters& given) {
  static_assert(sizeof(Parameters) <= kConsumerThreads * sizeof(Vector));
  if (threadIdx.x >= sizeof(Parameters) / sizeof(Vector)) return;
  reinterpret_cast<Vector*>(&shared.parameters)[threadIdx.x] =
      reinterpret_cast<const Vector*>(&given)[threadIdx.x];
}

template <int kMaps>
JX_DEVICE void PrepareWeights(Shared& shared, const Parameters& given,
                              const CUtensorMap (&maps)[kMaps], const gemm::Pipeline& pipeline,
                              int lane) {
  if (lane < kMaps) gemm::ptx::PrefetchTensorMap(&maps[lane]);
  if (lane < kMaxMatrices) {
    const WeightView& view = given.plan.matrix[lane].weight;
    shared.layers[lane] = ReadLayer(view.layer, view.layers);
  }
  pipeline.Init(lane, gemm::kWeightArrivals);
}

// By the consumers, between the block's barrier and one of their own.
JX_DEVICE void SelectLayers(Shared& shared) {
  Plan& plan = shared.parameters.plan;
  const int index = Consumers::Lane();
  if (Consumers::Warp() == 0 && index < kMaxMatrices) {
    SelectLayer(plan.matrix[index], shared.layers[index]);
  }
  if (Consumers::Warp() == 1 && index < plan.stages) {
    SelectLayer(plan.stage[index], shared.layers[plan.stage[index].first_matrix]);
  }
}

// Runs the main loop, and leaves the tile's sums and channels in shared memory for all consumers.
// The last two warpgroups start `load(matrix, is_bias, column, wanted)` first, which gives a
// `LoadedChannel`, and store its value once the main loop is over.
template <int kRows, class Multiply, class Load>
JX_DEVICE void MultiplyTile(TileChannels (&channels)[2], Multiply multiply, Load load) {
  constexpr uint32_t kChannels = sizeof(channels) / sizeof(float);
  constexpr bool kAllMultiply = gemm::kWarpgroups<kRows> == 4;
  const uint32_t index = gemm::ptx::FreshThreadIndex() - (kConsumerThreads - kChannels);
  if (kAllMultiply || index < kChannels) {
    const auto channel = load(index / (2 * kTileColumns), index / kTileColumns % 2,
                              index % kTileColumns, index < kChannels);
    kAllMultiply ? multiply() : Consumers::Sync();
    if (index < kChannels) reinterpret_cast<float*>(channels)[index] = channel.value();
  } else {
    multiply();
  }
  Consumers::Sync();
}

template <int kRows>
JX_DEVICE Pair ReadSums(const gemm::TileSums<kRows>& sums, int warpgroup, int row, int lane) {
  return reinterpret_cast<const Pair*>(sums.of[warpgroup][row])[lane];
}

template <int kRows>
JX_DEVICE LaneSums ReadSums(const gemm::TileSums<kRows>& sums, int row, int lane) {
  auto of = [&](int warpgroup) { return ReadSums(sums, warpgroup, row, lane); };
  if constexpr (gemm::kWarpgroups<kRows> == 4) return {of(0) + of(2), of(1) + of(3)};
  return {of(0), of(1)};
}

// Team t of block b takes row t * blocks + b, and so on. The block has sent all its partial sums.
template <class T>
JX_DEVICE void FinishRows(Exchange<Consumers>& exchange, Shared& shared, const Stage& stage,
                          const StageGrid& grid) {
  const Plan& plan = shared.parameters.plan;
  int turn = 0;
  JX_NO_UNROLL
  for (int first = blockIdx.x; first < plan.rows;
       first += grid.writers * (kConsumerWarps >> grid.team_shift)) {
    const int rows = plan.rows, shift = grid.team_shift, blocks = grid.writers;
    const uint32_t thread = gemm::ptx::FreshThreadIndex();
    const int row = first + (thread / 32 >> shift) * blocks;
    RowTeam team(shared.chunk_sums, turn, thread, shift, row < rows ? stage.all_reduce.vectors : 0);
    FinishRow<T>(exchange, stage, row, team);
  }
}

}  // namespace jx::chain
