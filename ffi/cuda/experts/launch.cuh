// Chooses the tiles of a launch with experts, and launches it.
#pragma once

#include "cuda/experts/kernel.cuh"

namespace jx::experts {

// A tile of under 64 KiB would take less time to load than to finish, so it is made wide.
template <int kRows>
Tiling TilingOf(const Stage& stage, const Matrix& matrix, bool has_room_to_split) {
  constexpr int kGroups = gemm::kWarpgroups<kRows>;
  const bool is_wide = kHasWideTiles<kRows> && stage.activation == Activation::kNone &&
                       stage.k * Min(matrix.weight.itemsize(), 2) < 8 * gemm::kStepK;
  const int width = is_wide ? kGroups : 1;
  return {width, CeilDiv(matrix.columns, width * kTileColumns), stage.k,
          is_wide ? kGroups : MatricesAtOnce(stage),
          has_room_to_split && !is_wide ? kMaxSlices : 1};
}

template <class T, int kRows>
void LaunchRows(const cuda::Context& context, const Plan& plan, const Routing& routing) {
  const int sms = context.sm_count();
  const Rings rings = RingsFor<kRows, Shared<kRows>>(plan);
  Parameters parameters{plan};
  Tilings tilings{};
  // At most one slice falls to each SM.
  const int64_t split_slots =
      SlotsOfSplitK({.split_tiles = sms, .slices = 1}, Min(kRows, plan.rows));
  int64_t slots = plan.slots + kCounterSlots;
  for (int s = 0; s < kStages; s++) {
    const Stage& stage = plan.stage[Min(s, plan.stages - 1)];
    const Matrix& matrix = plan.matrix[stage.first_matrix];
    const bool has_room = slots + split_slots <= int64_t(context.peers.layout.slots());
    tilings.stage[s] = TilingOf<kRows>(stage, matrix, has_room);
    StageGrid& grid = parameters.layout.stage[s];
    grid.in_flight = Min(CeilDiv(kLongBytesInFlight, kStepElements * matrix.weight.itemsize()),
                         rings.most_in_flight);
    grid.team_shift = TeamShift(stage);
    grid.writers = Min(plan.rows, sms);
    grid.counter = CounterSlot(plan, s);
    grid.slice_slots = slots;
    slots += split_slots;
  }
  WeightMaps maps;
  MapWeights(plan, maps.weights);
  cuda::Launch<GroupedMatmuls<T, kRows>>(context, {unsigned(sms), kThreads, rings.shared_bytes},
                                         routing, tilings, context.peers, rings.weights,
                                         rings.input, parameters, maps);
}

// A tile has room for twice the rows of an average expert, and for at least 16 if there are so
// many.
template <class Format>
void Launch(const cuda::Context& context, const Plan& plan, const Routing& routing) {
  const int rows = Min(plan.rows, Max(16, 2 * routing.choices() / routing.all_experts));
  WithTileRows(
      rows, [&]<int kRows>() { LaunchRows<cuda::Number<Format>, kRows>(context, plan, routing); });
}

}  // namespace jx::experts
