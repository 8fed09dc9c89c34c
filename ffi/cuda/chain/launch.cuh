// Lays a plan out on the grid and in shared memory, and launches it.
#pragma once

#include "cuda/chain/kernel.cuh"
#include "cuda/chain/sizing.cuh"
#include "cuda/gemm/tensor_map.h"

namespace jx::chain {

inline constexpr int kPrefetchBytes = 64 << 10;  // For each SM.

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
    grid.team_shift = TeamShift(stage);
    grid.writers = stage.kind == Kind::kRow ? Min(plan.rows, sms) : grid.schedule.blocks;
    grid.counter = CounterSlot(plan, s);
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
  int blocks = 0;
  for (int s = 0; s < plan.stages; s++) {
    const Stage& stage = plan.stage[s];
    maps.inputs[s] = gemm::InputMap(stage.x, plan.rows, stage.k, kRows, Step::kBoxK);
    blocks = Max(blocks, Max(layout.stage[s].schedule.blocks, layout.stage[s].writers));
  }
  MapWeights(plan, maps.weights);

  const Rings rings = RingsFor<kRows, Shared>(plan);
  for (int s = 0; s < plan.stages; s++) {
    layout.stage[s].in_flight = Min(SlotsInFlight(plan, layout.stage[s]), rings.most_in_flight);
  }

  const cuda::Grid grid{unsigned(blocks), kThreads, rings.shared_bytes};
  cuda::Launch<MatmulChain<T, kRows>>(context, grid, FirstOf(plan.matrix[0].weight, blocks),
                                      context.peers, rings.weights, rings.input, parameters, maps);
}

template <class Format>
void Launch(const cuda::Context& context, const Plan& plan) {
  using T = cuda::Number<Format>;
  WithTileRows(plan.rows, [&]<int kRows>() { LaunchRows<T, kRows>(context, plan); });
}

}  // namespace jx::chain
