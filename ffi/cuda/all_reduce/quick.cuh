// The all-reduce for latency. A team takes one row, a vector a thread, and holds it in registers.
// It
// 1. loads all that it needs and sends its part,
// 2. in two-shot, adds up the vectors that are its own and sends those,
// 3. completes the sum and runs the epilogue.
// If the parts are `Posted`, `post` sends them and agrees, and there may be more teams than rows.
#pragma once

#include "core/all_reduce/shots.h"
#include "cuda/all_reduce/epilogue.cuh"

namespace jx::all_reduce {

inline constexpr int kQuickThreads = 512 + kChunk;

template <class T, class Known, Codes kCodes, bool kCluster, class Post>
JX_DEVICE void QuickRow(const TeamPlan& plan, const Peers& peers, const Arguments& a, Post post) {
  using Row = Row<T, cuda::Block, Known>;
  using Team = cuda::RowTeam<1, kCluster, kCodes != Codes::kNone, Known::kExtended ? 4 : 3>;
  __shared__ typename Team::Shared shared;
  Team team(shared, plan);
  const Row row(a, team.index());
  const int v = team.VectorAt(0);
  const bool has_row = !Known::kPosted || row.index() < a.rows,
             holds = has_row && v < row.vectors();

  Vector h[1], residual;
  typename Row::Loaded weight, post_weight, old_residual;
  if (holds) {
    h[0] = Known::kPosted ? Vector{} : row.Part(v);
    if constexpr (Known::kExtended) {
      post_weight = row.PostWeight(v), old_residual = row.OldResidual(v);
    } else {
      residual = row.Residual(v);
    }
    if (kCodes != Codes::kNone || a.weight.data) weight = row.Weight(v);
  }
  team.Open();
  Exchange<cuda::Block> exchange(peers);
  Shots<T, cuda::Block, Known> shots{exchange, a.slot_map};
  const Place place = shots.PlaceOf(row.index(), v);
  if constexpr (Known::kPosted) {
    post(shots);
  } else if (holds) {
    shots.Send(place, h[0] = Sanitize(h[0]));
  }
  team.Begin();
  if (!has_row) return;
  const Floats<T> gain = row.Gain(weight);
  if (holds) {
    if (shots.two_shot() && shots.Adds(place)) {
      h[0] = shots.Add(place, h[0]);
    } else {
      shots.Complete(place, h, [](int) { return true; });
    }
    h[0] = Known::kExtended ? row.Biased(v, h[0]) : row.Accumulate(v, h[0], residual);
  }
  if constexpr (Known::kExtended) {
    // After a failure NaN spoils the row, for the team's other blocks too.
    const Vector sum = exchange.AwaitHandshake() ? h[0] : SentinelVector();
    ExtendedEpilogue<T>(a, row, team, sum, post_weight, old_residual, gain);
  } else {
    Epilogue<T, kCodes, Row, Team>{a, row, team, exchange}.Run(h, [&](int) { return gain; });
  }
}

template <class T, class Known, Codes kCodes, bool kCluster>
__global__ void __launch_bounds__(kQuickThreads, 1)
    AllReduceQuick(const __grid_constant__ TeamPlan plan, const __grid_constant__ Peers peers,
                   const __grid_constant__ Arguments a) {
  QuickRow<T, Known, kCodes, kCluster>(plan, peers, a, nullptr);
}

}  // namespace jx::all_reduce
