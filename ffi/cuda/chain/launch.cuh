// Lays a plan out on the grid and in shared memory, and launches it.
#pragma once

#include <bit>

#include "cuda/chain/kernel.cuh"
#include "cuda/gemm/tensor_map.h"

namespace jx::chain {

// Of compute capabilities 9.0 and 10.0. The static part is rounded up to the swizzle's alignment.
inline constexpr int kDynamicSharedBytes = (227 << 10) - RoundUp(sizeof(Shared) + 64, 1024);

inline constexpr int kStepElements = gemm::kBox * gemm::kStepK;

// For each SM. These were tuned on an H200, whole and split four ways.
inline constexpr int kBytesInFlight = 48 << 10, kPrefetchBytes = 64 << 10;
// In a long stage, bandwidth counts for more than the latency of the exchanges round it.
inline constexpr int kLongStageBytes = 512 << 10, kLongBytesInFlight = 64 << 10;
inline constexpr int kBoxesToSave = 12;  // For split-K to pay.

inline FirstWeights FirstOf(const WeightView& view, int blocks) {
  const int64_t elements = int64_t(view.k.size()) * view.n.size();
  const int64_t span = view.k.OffsetOf(view.k.size() - 1) + view.n.OffsetOf(view.n.size() - 1) + 1;
  const int64_t most = span == elements ? int64_t(blocks) * kPrefetchBytes : 0;
  const uint32_t bytes = Min(elements * view.itemsize(), most);
  return {view.data,   view.layer, view.layer_stride * view.itemsize(),
          view.layers, bytes,      RoundUp(CeilDiv(bytes, blocks), 128)};
}

inline void ScheduleStages(const Plan& plan, int sms, int64_t room, GridLayout& layout) {
  int64_t slots = plan.slots + kCounterSlots;
  for (int s = 0; s < plan.stages; s++) {
    const Stage& stage = plan.stage[s];
    const int matrices = MatricesAtOnce(stage);
    auto schedule = [&](int max_slices) {
      return gemm::Schedule::Of(stage.tiles, stage.k, matrices, sms, max_slices, kBoxesToSave);
    };
    StageGrid& grid = layout.stage[s];
    grid.schedule = schedule(kMaxSlices);
    if (slots + SlotsOfSplitK(grid.schedule, plan.rows) > room) grid.schedule = schedule(1);
    grid.index = s;
    grid.slice_of = RowModulus::Of(grid.schedule.slices);
    const unsigned warps = Min(CeilDiv(stage.all_reduce.vectors, 32), kConsumerWarps);
    grid.team_shift = std::countr_zero(std::bit_ceil(warps));
    grid.writers = stage.kind == Kind::kRow ? Min(plan.rows, sms) : grid.schedule.blocks;
    grid.counter = plan.slots + s * (kCounterSlots / kMaxStages);
    grid.slice_slots = slots;
    slots += SlotsOfSplitK(grid.schedule, plan.rows);
  }
}

inline int SlotsInFlight(const Plan& plan, const StageGrid& grid) {
  const Stage& stage = plan.stage[grid.index];
  const int step_bytes = kStepElements * plan.matrix[stage.first_matrix].weight.itemsize();
  int64_t steps = 0;
  grid.schedule.ForEach(0, [&](const gemm::Work& work) { steps += work.steps; });
  const bool is_long = steps * MatricesAtOnce(stage) * step_bytes > kLongStageBytes;
  return CeilDiv(is_long ? kLongBytesInFlight : kBytesInFlight, step_bytes);
}

template <class T, int kRows>
void LaunchRows(const cuda::Context& context, const Plan& plan) {
  using Step = gemm::InputStep<kRows>;
  Parameters parameters{plan};
  GridLayout& layout = parameters.layout;
  ScheduleStages(plan, context.sm_count(), context.peers.layout.slots(), layout);

  TensorMaps maps{};
  int blocks = 0, itemsize = 1, matrices = 0;
  for (int s = 0; s < plan.stages; s++) {
    const Stage& stage = plan.stage[s];
    maps.inputs[s] = gemm::InputMap(stage.x, plan.rows, stage.k, kRows, Step::kBoxK);
    blocks = Max(blocks, Max(layout.stage[s].schedule.blocks, layout.stage[s].writers));
    matrices += stage.matrices;
  }
  for (int m = 0; m < kMaxMatrices; m++) {  // The kernel prefetches them all.
    maps.weights[m] = m < matrices ? gemm::WeightMap(plan.matrix[m].weight) : maps.weights[0];
    if (m < matrices) itemsize = Max(itemsize, plan.matrix[m].weight.itemsize());
  }

  constexpr int kGroups = gemm::kWarpgroups<kRows>;
  constexpr gemm::PipelineShape input{kRows <= 16 ? 8 : kRows == 32 ? 6 : 4, Step::kBytes};
  static_assert(input.slots % kGroups == 0, "a slot of the input always has the same warpgroup");
  constexpr int others = input.slots * input.slot_bytes + sizeof(gemm::TileSums<kRows>);
  static_assert(others + kGroups * kStepElements * sizeof(float) <= kDynamicSharedBytes);
  gemm::PipelineShape weights{0, kStepElements * itemsize};
  weights.slots = Min((kDynamicSharedBytes - others) / weights.slot_bytes, gemm::kMaxSlots);
  if (gemm::MaxInFlight(weights.slots, kGroups) * weights.slot_bytes < kBytesInFlight) {
    weights.slots -= weights.slots % kGroups;
  }
  for (int s = 0; s < plan.stages; s++) {
    const int most = gemm::MaxInFlight(weights.slots, kGroups);
    layout.stage[s].in_flight = Min(SlotsInFlight(plan, layout.stage[s]), most);
  }

  const cuda::Grid grid{unsigned(blocks), kThreads, size_t(weights.bytes() + others)};
  cuda::Launch<MatmulChain<T, kRows>>(context, grid, FirstOf(plan.matrix[0].weight, blocks),
                                      context.peers, weights, input, parameters, maps);
}

template <class Format>
void Launch(const cuda::Context& context, const Plan& plan) {
  using T = cuda::Number<Format>;
  if (plan.rows <= 8) return LaunchRows<T, 8>(context, plan);
  if (plan.rows <= 16) return LaunchRows<T, 16>(context, plan);
  if (plan.rows <= 32) return LaunchRows<T, 32>(context, plan);
  LaunchRows<T, kMaxRows>(context, plan);
}

}  // namespace jx::chain
