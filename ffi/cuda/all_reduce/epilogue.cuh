// From a row's sum in registers to its stored results. The block agrees on the call at the
// barrier that the norm needs anyway.
#pragma once

#include "core/all_reduce/quantise.h"
#include "core/all_reduce/row.h"
#include "cuda/all_reduce/row_team.cuh"

namespace jx::all_reduce {

// What a kernel knows of its quantisation at compile time.
enum class Codes { kNone, kRowFp8, kAny };

constexpr Codes AtRunTime(Codes codes) { return codes == Codes::kNone ? codes : Codes::kAny; }

template <class T, Codes kCodes, class Row, class Team>
struct Epilogue {
  using Block = cuda::Block;
  using SumAndMax = cuda::SumAndMax;
  static constexpr int K = Team::kVectors, N = T::kPerVector;
  static constexpr bool kQuantise = kCodes != Codes::kNone;

  const Arguments& a;
  const Row& row;
  Team& team;
  Exchange<Block>& exchange;

  // `h` is the new residual, and `gain(k)` the norm's gain.
  template <class Gain>
  JX_DEVICE void Run(Vector (&h)[K], Gain gain) {
    if (!kQuantise && !a.weight.data) return void(AwaitHandshakeAndStore(h));
    float mean = 0;
    if (row.layer_norm())
      mean = row.Mean(team.Reduce(row, [&](int k) { return SumAndMax{row.Total(h[k])}; }).sum);
    Floats<T> weighed[K];
    team.Offer(row, [&](int k) {
      weighed[k] = row.Weigh(h[k], mean, gain(k));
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
      kCodes == Codes::kRowFp8 || a.coding.group == a.hidden ? QuantiseRow(h, largest)
                                                             : QuantiseGroups(h);
  }

 private:
  JX_DEVICE Coding coding() const {
    Coding known = a.coding;
    if (kCodes == Codes::kRowFp8) {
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
    const Scale scale = ScaleOf<Block>(coding(), row.index(), largest);
    team.ForEach(row, [&](int k, int v) { StoreCodes(v, normed[k], scale); });
    if (team.VectorAt(0) == 0) StoreScale(coding(), row.index(), scale);
  }

  // A group is a power of two of neighbouring lanes.
  JX_DEVICE void QuantiseGroups(const Vector (&normed)[K]) {
    uint32_t largest[K] = {};
    team.ForEach(row, [&](int k, int) { largest[k] = LargestMagnitude(Unpack<T>(normed[k])); });
    const int lanes = a.coding.group / N, shift = __ffs(lanes) - 1;
    for (int mask = lanes / 2; mask; mask /= 2) {
      JX_UNROLL
      for (uint32_t& own : largest) own = Max(own, Block::ShuffleXor(own, mask));
    }
    team.ForEach(row, [&](int k, int v) {
      const Scale scale = ScaleOf<Block>(coding(), row.index(), BitCast<float>(largest[k]));
      StoreCodes(v, normed[k], scale);
      if ((v & (lanes - 1)) == 0)
        StoreScale(coding(), (row.index() * a.vectors + v) >> shift, scale);
    });
  }

  JX_DEVICE void StoreCodes(int v, const Vector& normed, const Scale& scale) {
    const uint64_t codes = Encode<Block>(coding(), Unpack<T>(normed), scale);
    const uint32_t at = row.index() * a.vectors + v;
    using Bytes = std::conditional_t<N == 8, uint64_t, uint32_t>;
    using Nibbles = std::conditional_t<N == 8, uint32_t, uint16_t>;
    if (coding().code_bits() == 8) {
      reinterpret_cast<Bytes*>(a.coding.values)[at] = codes;
    } else {
      reinterpret_cast<Nibbles*>(a.coding.values)[at] = codes;
    }
  }
};

// With a post-norm or a float32 residual, for a team that holds a vector a thread. `sum` has its
// bias.
template <class T, class Row, class Team>
JX_DEVICE void ExtendedEpilogue(const Arguments& a, const Row& row, Team& team, Vector sum,
                                const typename Row::Loaded& post_weight,
                                const typename Row::Loaded& residual, const Floats<T>& gain) {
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
              row.Normalise(v, row.Weigh(h, moments.mean, gain), moments.inverse_deviation));
  });
}

}  // namespace jx::all_reduce
