// The low-latency all-reduce. A team holds one row in registers, a vector a thread. It
// 1. loads all that it needs and sends its partial sum,
// 2. in two-shot, adds up the vectors that are its own and sends those,
// 3. completes the sum and runs the epilogue.
#pragma once

#include "core/all_reduce/shots.h"
#include "cuda/all_reduce/epilogue.cuh"

namespace jx::all_reduce {

inline constexpr int kLowLatencyThreads = 512 + kChunk;

template <class T, class Config, QuantMode kQuantMode, bool kCluster>
__global__ void __launch_bounds__(kLowLatencyThreads, 1)
    AllReduceLowLatency(const __grid_constant__ TeamPlan plan, const __grid_constant__ Peers peers,
                        const __grid_constant__ Arguments a) {
  using Row = Row<T, cuda::Block, Config>;
  using Team =
      cuda::RowTeam<1, kCluster, kQuantMode != QuantMode::kNone, Config::kExtended ? 4 : 3>;
  __shared__ typename Team::Shared shared;
  Team team(shared, plan);
  const Row row(a, team.index());
  const int v = team.VectorAt(0);
  const bool holds = v < row.vectors();

  Vector h[1], residual;
  typename Row::Loaded weight, post_weight, old_residual;
  if (holds) {
    h[0] = row.Part(v);
    if constexpr (Config::kExtended) {
      post_weight = row.PostWeight(v), old_residual = row.OldResidual(v);
    } else {
      residual = row.Residual(v);
    }
    if (kQuantMode != QuantMode::kNone || a.weight.data) weight = row.Weight(v);
  }
  team.Open();
  Exchange<cuda::Block> exchange(peers);
  Shots<T, cuda::Block, Config> shots{exchange, a.slot_map};
  const Place place = shots.PlaceOf(row.index(), v);
  if (holds) shots.Send(place, h[0] = Sanitize(h[0]));
  team.Begin();
  const Floats<T> norm_weight = row.NormWeight(weight);
  if (holds) {
    if (shots.two_shot() && shots.Adds(place)) {
      h[0] = shots.Add(place, h[0]);
    } else {
      shots.Complete(place, h, [](int) { return true; });
    }
    h[0] = Config::kExtended ? row.Biased(v, h[0]) : row.Accumulate(v, h[0], residual);
  }
  if constexpr (Config::kExtended) {
    // After a failure NaN spoils the row, for the team's other blocks too.
    const Vector sum = exchange.AwaitHandshake() ? h[0] : SentinelVector();
    ExtendedEpilogue<T>(a, row, team, sum, post_weight, old_residual, norm_weight);
  } else {
    Epilogue<T, kQuantMode, Row, Team>{a, row, team, exchange}.Run(
        h, [&](int) { return norm_weight; });
  }
}

}  // namespace jx::all_reduce
