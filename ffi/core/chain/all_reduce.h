// The all-reduce of a row-parallel stage. The blocks that finish the matmul's tiles send them to
// the Lamport buffers of the ranks, their own rank included. One team of threads then takes each
// whole row, adds up the ranks' partial sums, and applies the bias, the residual and the norm.
//
// The arithmetic and its order are those of `all_reduce_norm`, and so are the bits.
#pragma once

#include "core/all_reduce/row.h"
#include "core/chain/plan.h"

namespace jx::chain {

// One word of this rank's partial sums of each of the rows that are `wanted`.
template <BlockLike Block, int N, class Wanted>
JX_DEVICE void SendPartials(Exchange<Block>& exchange, const SumSlots& slots, const int (&rows)[N],
                            int word, const uint32_t (&values)[N], Wanted wanted) {
  uint32_t words[N], sanitized[N];
  JX_UNROLL
  for (int i = 0; i < N; i++) {
    words[i] = 4 * slots.Partial(rows[i], exchange.rank()) + word;
    sanitized[i] = Min(values[i], kSentinel - 1);
    if (slots.two_shot && wanted(i))
      exchange.SendWord(slots.owner(rows[i]), words[i], sanitized[i]);
  }
  const int peers = slots.two_shot ? 0 : exchange.size();
  JX_NO_UNROLL
  for (int peer = 0; peer < peers; peer++) {
    JX_UNROLL
    for (int i = 0; i < N; i++) {
      if (wanted(i)) exchange.SendWord(peer, words[i], sanitized[i]);
    }
  }
}

// One vector of a row's sum, added in rank order and rounded once. After a failure it is NaN.
template <NumberLike T, BlockLike Block>
JX_DEVICE Vector ReceiveSum(Exchange<Block>& exchange, const SumSlots& slots, int row, int v) {
  constexpr int kBatch = 4;  // The ranks whose loads are in flight at once.
  const int ranks = exchange.size(), rank = exchange.rank(), owner = slots.owner(row);
  const bool adds = !slots.two_shot || owner == rank;
  const int count = adds ? ranks : 1;
  Floats<T> total;
  JX_UNROLL
  for (float& value : total.values) value = -0.0f;
  JX_NO_UNROLL
  for (int first = 0; first < count; first += kBatch) {
    constexpr uint32_t kZeros = 0x80008000;  // -0.0, which changes no sum.
    Vector parts[kBatch];
    JX_UNROLL
    for (Vector& part : parts) part = {kZeros, kZeros, kZeros, kZeros};
    exchange.ReceiveAll(parts, adds ? first + (first == rank && first + 1 < ranks) : owner,
                        (adds ? slots.Partial(row, first) : slots.Total(row)) + v, slots.row_slots,
                        [&](int i) { return first + i < count; });
    JX_UNROLL
    for (const Vector& part : parts) total = total + Unpack<T>(part);
  }
  if (!exchange.ok()) return SentinelVector();
  const Vector sum = Sanitize(Pack(total));
  if (slots.two_shot && adds) {
    JX_NO_UNROLL
    for (int peer = 0; peer < ranks; peer++) {
      if (peer != rank) exchange.Send(peer, slots.Total(row) + v, sum);
    }
  }
  return sum;
}

// `team` is the threads that hold the row. `team.ForEach(body)` calls `body(k, v)` for each of this
// thread's vectors, where k < Team::kVectors counts them and v is the place in the row.
// `team.Sum(term)` adds up `term(k, v)` over the row. All ranks must take their rows in one order.
template <NumberLike T, BlockLike Block, class Team>
JX_DEVICE void FinishRow(Exchange<Block>& exchange, const Stage& stage, int index, Team& team) {
  using Row = all_reduce::Row<T, Block, all_reduce::ExtendedConfig>;
  const all_reduce::Arguments& a = stage.all_reduce;
  const SumSlots& slots = stage.slots;
  const Row row(a, index);
  auto moments_of = [&](const auto& h) {
    float mean = 0;
    if (a.layer_norm) mean = row.Mean(team.Sum([&](int k, int) { return row.Total(h[k]); }));
    const float squares = team.Sum([&](int k, int v) { return row.Squares(v, h[k], mean); });
    return all_reduce::Moments{mean, row.InverseDeviation(squares)};
  };

  Vector sum[Team::kVectors] = {};
  using Loaded = typename Row::Loaded;
  Vector residual{};
  Loaded weight{};
  team.ForEach([&](int k, int v) {
    // A thread's first vector has these two loads in flight during the wait.
    if (k == 0 && !a.wide_sum) residual = row.Residual(v);
    if (k == 0 && a.weight.data) weight = row.Weight(v);
    sum[k] = row.Biased(v, ReceiveSum<T>(exchange, slots, index, v));
  });
  if (a.post_weight.data) {
    const auto moments = moments_of(sum);
    team.ForEach(
        [&](int k, int v) { sum[k] = row.PostNormalise(sum[k], row.PostWeight(v), moments); });
  }
  Floats<T> h[Team::kVectors] = {};
  team.ForEach([&](int k, int v) {
    h[k] = row.AddResidual(v, sum[k], k || a.wide_sum ? row.OldResidual(v) : Loaded{residual});
  });
  if (!a.normed) return;
  const auto moments = moments_of(h);
  team.ForEach([&](int k, int v) {
    Floats<T> factors{1, 1, 1, 1, 1, 1, 1, 1};
    if (a.weight.data) factors = row.NormWeight(k ? row.Weight(v) : weight);
    const Floats<T> weighed = row.Weigh(h[k], moments.mean, factors);
    row.Store(a.normed, v, row.Normalise(v, weighed, moments.inverse_deviation));
  });
}

}  // namespace jx::chain
