// From a row's sum in registers to its stored results. The block awaits the handshake at the
// barrier that the norm needs anyway.
#pragma once

#include "core/all_reduce/quantise.h"
#include "core/all_reduce/row.h"
#include "cuda/all_reduce/row_team.cuh"

namespace jx::all_reduce {

// What a kernel knows of its quantisation at compile time.
enum class QuantMode { kNone, kRowFp8, kAny };

constexpr QuantMode AtRunTime(QuantMode mode) {
  return mode == QuantMode::kNone ? mode : QuantMode::kAny;
}

template <class T, QuantMode kQuantMode, class Row, class Team>
struct Epilogue {
  using Block = cuda::Block;
  using SumAndMax = cuda::SumAndMax;
  static constexpr int K = Team::kVectors, N = T::kPerVector;
  static constexpr bool kQuantise = kQuantMode != QuantMode::kNone;

  const Arguments& a;
  const Row& row;
  Team& team;
  Exchange<Block>& exchange;

  // `h` is the new residual, and `norm_weight(k)` the norm weight.
  template <class WeightAt>
  JX_DEVICE void Run(Vector (&h)[K], WeightAt norm_weight) {
    if (!kQuantise && !a.weight.data) return void(AwaitHandshakeAndStore(h));
    float mean = 0;
    if (row.layer_norm())
      mean = row.Mean(team.Reduce(row, [&](int k) { return SumAndMax{row.Total(h[k])}; }).sum);
    Floats<T> weighed[K];
    team.Offer(row, [&](int k) {
      weighed[k] = row.Weigh(h[k], mean, norm_weight(k));
      const float squares = row.Squares(team.VectorAt(k), h[k], mean);
      // A failure spoils the row for the team's other blocks too.
      return SumAndMax{exchange.ok() ? squares : NaN(),
                       kQuantise ? LargestMagnitude(weighed[k]) : 0};
    });
    const bool ok = AwaitHandshakeAndStore(h);
    const SumAndMax whole = team.Result();
    const float inverse_deviation = row.InverseDeviation(ok ? whole.sum : NaN());
    const float largest = BitCast<float>(whole.largest) * inverse_deviation;

    team.ForEach(row, [&](int k, int v) {
      h[k] = row.Normalise(v, weighed[k], inverse_deviation);
      if (!kQuantise || a.normed) row.Store(a.normed, v, h[k]);
    });
    if constexpr (kQuantise)
      kQuantMode == QuantMode::kRowFp8 || a.quant.group == a.hidden ? QuantiseRow(h, largest)
                                                                    : QuantiseGroups(h);
  }

 private:
  JX_DEVICE QuantParams quant() const {
    QuantParams known = a.quant;
    if (kQuantMode == QuantMode::kRowFp8) {
      known.format = Format::kFp8, known.scale.data = nullptr, known.power_of_two = false;
    }
    return known;
  }

  JX_DEVICE bool AwaitHandshakeAndStore(const Vector (&h)[K]) {
    const bool ok = exchange.AwaitHandshake();
    team.ForEach(row, [&](int k, int v) { row.Store(a.sum, v, ok ? h[k] : SentinelVector()); });
    return ok;
  }

  // `largest` is the row's largest magnitude before any bias and rounding.
  JX_DEVICE void QuantiseRow(const Vector (&normed)[K], float largest) {
    largest = Rounded<T>(largest);
    if (row.has_norm_bias()) {
      auto term = [&](int k) { return SumAndMax{0, LargestMagnitude(Unpack<T>(normed[k]))}; };
      largest = BitCast<float>(team.Reduce(row, term).largest);
    }
    const Scale scale = ScaleOf<Block>(quant(), row.index(), largest);
    team.ForEach(row, [&](int k, int v) { StoreQuantised(v, normed[k], scale); });
    if (team.VectorAt(0) == 0) StoreScale(quant(), row.index(), scale);
  }

  // A group is a power of two of neighbouring lanes.
  JX_DEVICE void QuantiseGroups(const Vector (&normed)[K]) {
    uint32_t largest[K] = {};
    team.ForEach(row, [&](int k, int) { largest[k] = LargestMagnitude(Unpack<T>(normed[k])); });
    const int lanes = a.quant.group / N, shift = __ffs(lanes) - 1;
    for (int mask = lanes / 2; mask; mask /= 2) {
      JX_UNROLL
      for (uint32_t& own : largest) own = Max(own, Block::ShuffleXor(own, mask));
    }
    team.ForEach(row, [&](int k, int v) {
      const Scale scale = ScaleOf<Block>(quant(), row.index(), BitCast<float>(largest[k]));
      StoreQuantised(v, normed[k], scale);
      if ((v & (lanes - 1)) == 0)
        StoreScale(quant(), (row.index() * a.vectors + v) >> shift, scale);
    });
  }

  JX_DEVICE void StoreQuantised(int v, const Vector& normed, const Scale& scale) {
    const uint64_t quantised = Encode<Block>(quant(), Unpack<T>(normed), scale);
    const uint32_t at = row.index() * a.vectors + v;
    using Bytes = std::conditional_t<N == 8, uint64_t, uint32_t>;
    using Nibbles = std::conditional_t<N == 8, uint32_t, uint16_t>;
    if (quant().value_bits() == 8) {
      reinterpret_cast<Bytes*>(a.quant.values)[at] = quantised;
    } else {
      reinterpret_cast<Nibbles*>(a.quant.values)[at] = quantised;
    }
  }
};

// With a post-norm or a float32 residual, for a team that holds a vector a thread. `sum` has its
// bias.
template <class T, class Row, class Team>
JX_DEVICE void ExtendedEpilogue(const Arguments& a, const Row& row, Team& team, Vector sum,
                                const typename Row::Loaded& post_weight,
                                const typename Row::Loaded& residual,
                                const Floats<T>& norm_weight) {
  auto total = [&](float term) {
    return team.Reduce(row, [&](int) { return cuda::SumAndMax{term}; }).sum;
  };
  auto moments_of = [&](const auto& h) {
    const float mean = row.layer_norm() ? row.Mean(total(row.Total(h))) : 0;
    return Moments{mean, row.InverseDeviation(total(row.Squares(team.VectorAt(0), h, mean)))};
  };
  if (a.post_weight.data) sum = row.PostNormalise(sum, post_weight, moments_of(sum));
  Floats<T> h{};
  team.ForEach(row, [&](int, int v) { h = row.AddResidual(v, sum, residual); });
  const Moments moments = moments_of(h);
  team.ForEach(row, [&](int, int v) {
    row.Store(a.normed, v,
              row.Normalise(v, row.Weigh(h, moments.mean, norm_weight), moments.inverse_deviation));
  });
}

}  // namespace jx::all_reduce
