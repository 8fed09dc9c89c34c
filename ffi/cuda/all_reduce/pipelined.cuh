// The all-reduce for throughput. A block strides over rows, and in each turn it
// 1. sends its partial sum of a later row,
// 2. in two-shot, adds up its own vectors of the next row and sends those,
// 3. completes the sum of this row and runs the epilogue.
// All that a turn waits for was sent in the turn before, by the same block of a peer.
#pragma once

#include "core/all_reduce/shots.h"
#include "cuda/all_reduce/epilogue.cuh"

namespace jx::all_reduce {

inline constexpr int kPipelinedThreads = 512, kPipelinedVectors = 4;

// What a thread keeps in shared memory from turn to turn.
template <class T>
class SharedStash {
 public:
  static constexpr int K = kPipelinedVectors;
  static constexpr int kNormWeightVectors = sizeof(Floats<T>) / sizeof(Vector);
  static constexpr int kVectors = K + K * kNormWeightVectors;

  JX_DEVICE SharedStash() {
    extern __shared__ Vector stashes[];
    const uint32_t thread = cuda::Block::Thread();
    first_ = stashes + thread / kChunk * kVectors * kChunk + thread % kChunk;
  }

  JX_DEVICE Vector& operator[](int i) const { return first_[i * kChunk]; }

  JX_DEVICE void PutNormWeight(int k, const Floats<T>& norm_weight) const {
    JX_UNROLL
    for (int i = 0; i < kNormWeightVectors; i++)
      (*this)[K + k * kNormWeightVectors + i] = BitCast<NormWeight>(norm_weight).vectors[i];
  }

  JX_DEVICE Floats<T> GetNormWeight(int k) const {
    NormWeight norm_weight;
    JX_UNROLL
    for (int i = 0; i < kNormWeightVectors; i++)
      norm_weight.vectors[i] = (*this)[K + k * kNormWeightVectors + i];
    return BitCast<Floats<T>>(norm_weight);
  }

 private:
  struct NormWeight {
    Vector vectors[kNormWeightVectors];
  };
  Vector* first_;
};

template <class T, class Config, QuantMode kQuantMode>
__global__ void __launch_bounds__(kPipelinedThreads, 1)
    AllReducePipelined(const __grid_constant__ TeamPlan plan, const __grid_constant__ Peers peers,
                       const __grid_constant__ Arguments a) {
  using Block = cuda::Block;
  // Two-shot has the most in flight through the workspace, and gains from leaving it the cache.
  using Row = Row<T, Block, Config, Config::kTwoShot>;
  constexpr int K = kPipelinedVectors;
  using Team = cuda::RowTeam<K, false, kQuantMode != QuantMode::kNone>;
  __shared__ typename Team::Shared shared;
  Team team(shared, plan);
  const SharedStash<T> stash;

  Vector parts[K];
  auto load_parts = [&](const Row& row) {
    JX_UNROLL
    for (Vector& part : parts) part = {};
    if (row.index() < a.rows) team.ForEach(row, [&](int k, int v) { parts[k] = row.Part(v); });
  };
  load_parts(Row(a, team.index()));
  Exchange<Block> exchange(peers);
  Shots<T, Block, Config> shots{exchange, a.slot_map};
  const int stride = Block::Count(), lead = shots.two_shot() ? 2 : 1;

  for (int i = team.index() - lead * stride, odd = 0; i < a.rows; i += stride, odd ^= 1) {
    team.Forget();
    const Row sent(a, i + lead * stride), added(a, i + stride), row(a, i);
    // Where a vector that this rank adds up rests. Two-shot has two rows there, but at most every
    // other vector of each.
    auto own = [&](int ahead, int k) -> Vector& {
      return stash[shots.two_shot() ? (k & ~1) + (odd ^ ahead % 2) : k];
    };

    Vector residual[K] = {}, h[K] = {};
    auto load_residual = [&] {
      if (i >= 0) team.ForEach(row, [&](int k, int v) { residual[k] = row.Residual(v); });
    };
    auto send = [&] {
      if (sent.index() >= a.rows) return;
      team.ForEach(sent, [&](int k, int v) {
        const Place place = shots.PlaceOf(sent.index(), v);
        const Vector part = Sanitize(parts[k]);
        shots.Send(place, part);
        if (shots.Adds(place)) own(lead, k) = part;
      });
    };
    auto complete = [&] {
      if (i >= 0)
        shots.Complete(shots.PlaceOf(i, team.VectorAt(0)), h,
                       [&](int k) { return team.Holds(row, k); });
    };
    if (i >= 0) {
      team.ForEach(row, [&](int k, int v) {
        if (shots.Adds(shots.PlaceOf(i, v))) h[k] = own(0, k);
      });
    }
    // The first order has all its loads in flight at once. The second needs fewer registers.
    if constexpr (Config::kStatic) {
      load_residual(), complete(), send();
    } else {
      send(), complete(), load_residual();
    }
    if (i >= 0)
      team.ForEach(row, [&](int k, int v) { h[k] = row.Accumulate(v, h[k], residual[k]); });
    if (shots.two_shot() && added.index() >= 0 && added.index() < a.rows) {
      auto place = [&](int k) { return shots.PlaceOf(added.index(), team.VectorAt(k)); };
      JX_NO_UNROLL
      for (int k = shots.ChunksUntilOwn(place(0)); k < K && team.Holds(added, k);
           k += shots.size()) {
        own(1, k) = shots.Add(place(k), own(1, k));
      }
    }
    if (i >= 0) {
      Epilogue<T, kQuantMode, Row, Team>{a, row, team, exchange}.Run(
          h, [&](int k) { return stash.GetNormWeight(k); });
    }

    // The norm weight is fetched while the first row is on its way. Under vmap each row has its
    // own.
    const bool own_weight = !Config::kStatic && a.weight.stride;
    if (a.weight.data && added.index() >= 0 && added.index() < a.rows && (i < 0 || own_weight)) {
      typename Row::Loaded weights[K] = {};
      team.ForEach(added, [&](int k, int v) { weights[k] = added.Weight(v); });
      team.ForEach(added,
                   [&](int k, int) { stash.PutNormWeight(k, added.NormWeight(weights[k])); });
    }
    load_parts(Row(a, sent.index() + stride));
  }
}

}  // namespace jx::all_reduce
