// The all-reduce in which each rank adds up, and normalises, only its own shard of the rows. A
// block strides over the rows of a shard, and in each turn it
// 1. sends each peer its partial sum of a later row of that peer's shard,
// 2. completes the sum of this row of its own, runs the epilogue, and sends what it normalised,
// 3. stores an earlier row that each peer has normalised.
// All that a turn waits for was sent in the turn before, by the same block of a peer.
#pragma once

#include "cuda/all_reduce/pipelined.cuh"

namespace jx::all_reduce {

// A thread holds K vectors of a row.
template <class T, class Config, int K>
__global__ void __launch_bounds__(kPipelinedThreads, 1)
    AllReduceScatter(const __grid_constant__ TeamPlan plan, const __grid_constant__ Peers peers,
                     const __grid_constant__ Arguments a) {
  using Block = cuda::Block;
  using Row = Row<T, Block, Config, true>;
  using Team = cuda::RowTeam<K, false, false>;
  // How many ranks' vectors are in flight at once.
  constexpr int kBatch = Config::kStatic ? Config::kRanks : 2;
  __shared__ typename Team::Shared shared;
  Team team(shared, plan);
  Exchange<Block> exchange(peers);
  Shots<T, Block, Config> shots{exchange, a.slot_map};
  auto shard_of = [&](int rank) { return (rank - peers.rank) * a.shard_bytes; };

  auto send = [&](const Row& row) {
    JX_NO_UNROLL
    for (int first = 1; first < shots.size(); first += kBatch) {
      Vector parts[kBatch][K] = {};
      auto for_each = [&](auto body) {
        JX_UNROLL
        for (int i = 0; i < kBatch; i++) {
          if (first + i >= shots.size()) break;
          team.ForEach(row, [&](int k, int v) { body(shots.After(first + i), v, parts[i][k]); });
        }
      };
      for_each([&](int peer, int v, Vector& part) { part = row.Load(a.x + shard_of(peer), v); });
      for_each([&](int peer, int v, const Vector& part) {
        shots.SendTo(peer, shots.PlaceOf(row.index(), v), Sanitize(part));
      });
    }
  };
  auto add = [&](const Row& row) {
    Vector h[K] = {}, residual[K] = {};
    team.ForEach(row,
                 [&](int k, int v) { h[k] = row.Load(a.x, v), residual[k] = row.Residual(v); });
    JX_UNROLL
    for (Vector& part : h) part = Sanitize(part);
    shots.Complete(shots.PlaceOf(row.index(), team.VectorAt(0)), h,
                   [&](int k) { return team.Holds(row, k); });
    team.ForEach(row, [&](int k, int v) { h[k] = row.Accumulate(v, h[k], residual[k]); });
    Epilogue<T, QuantMode::kNone, Row, Team>{a, row, team, exchange}.Run(
        h, [&](int k) { return row.NormWeight(row.Weight(Min(team.VectorAt(k), a.vectors - 1))); });
    if (!a.normed) return;
    team.ForEach(row, [&](int k, int v) {
      shots.Send(shots.PlaceOf(a.rows + row.index(), v), Sanitize(h[k]));
    });
  };
  auto collect = [&](const Row& row) {
    auto place = [&](int v) { return shots.PlaceOf(a.rows + row.index(), v); };
    if constexpr (kBatch > K) {
      team.ForEach(row, [&](int, int v) {
        Vector normed[kBatch];
        shots.ReceiveFromAll(place(v), normed);
        JX_UNROLL
        for (int peer = 0; peer < kBatch; peer++) {
          if (peer != peers.rank) row.Store(a.normed + shard_of(peer), v, normed[peer]);
        }
      });
    } else {
      JX_NO_UNROLL
      for (int step = 1; step < shots.size(); step++) {
        const int peer = shots.After(step);
        Vector normed[K];
        shots.ReceiveFrom(peer, place(team.VectorAt(0)), normed,
                          [&](int k) { return team.Holds(row, k); });
        team.ForEach(row,
                     [&](int k, int v) { row.Store(a.normed + shard_of(peer), v, normed[k]); });
      }
    }
  };

  const int stride = Block::Count();
  for (int i = team.index() - stride; i - stride < a.rows; i += stride) {
    team.Forget();
    if (i + stride < a.rows) send(Row(a, i + stride));
    if (i >= 0 && i < a.rows) add(Row(a, i));
    if (i >= stride && a.normed) collect(Row(a, i - stride));
  }
}

}  // namespace jx::all_reduce
