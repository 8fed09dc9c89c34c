// One row's arrays, and the arithmetic on one vector of it from input to normalised output.
#pragma once

#include "core/all_reduce/arguments.h"
#include "core/exchange.h"

namespace jx::all_reduce {

struct Moments {
  float mean, inverse_deviation;
};

// Unless the launch is aligned by its `Config`, a row's last vector may be short, and reads as
// zeros past its end. `kOnce` rows, which are aligned, are the first to leave the GPU's cache.
template <NumberLike T, BlockLike Block, class Config, bool kOnce = false>
class Row {
 public:
  static constexpr int N = T::kPerVector;

  // A vector's worth of a `Parameter` as it was loaded, so that nothing waits for it yet.
  struct Loaded {
    Vector halves[N / 4];
  };

  JX_DEVICE Row(const Arguments& a, int index)
      : a_(a), index_(index), length_(index == a.rows - 1 ? a.last_hidden : a.hidden) {}

  JX_DEVICE int index() const { return index_; }
  JX_DEVICE int vectors() const { return CeilDiv(uint32_t(length_), N); }
  JX_DEVICE bool layer_norm() const { return !Config::kStatic && a_.layer_norm; }
  JX_DEVICE bool has_experts() const { return !Config::kStatic && a_.experts.present; }
  JX_DEVICE bool has_norm_bias() const { return !Config::kStatic && a_.norm_bias.data; }

  // A launch fits the workspace, so 32 bits can count its elements.
  template <class Byte>
  JX_DEVICE Byte* Address(Byte* array, int v) const {
    return array + size_t(uint32_t(index_ * a_.hidden + v * N)) * sizeof(Bits);
  }

  JX_DEVICE Vector Load(const std::byte* array, int v) const {
    if constexpr (kOnce) return Block::LoadOnce(reinterpret_cast<const Vector*>(Address(array, v)));
    return Read<T>(Address(array, v), v * N);
  }

  JX_DEVICE void Store(std::byte* array, int v, const Vector& vector) const {
    auto* to = reinterpret_cast<Bits*>(Address(array, v));
    if constexpr (kOnce) return Block::StoreOnce(reinterpret_cast<Vector*>(to), vector);
    if (Config::kAligned || a_.aligned) {
      *reinterpret_cast<Vector*>(to) = vector;
    } else {
      JX_UNROLL
      for (int i = 0; i < N; i++) {
        if (Has(v, i)) to[i] = vector.words[i / T::kPerWord] >> 16 * (i % T::kPerWord);
      }
    }
  }

  // This rank's partial sum.
  JX_DEVICE Vector Part(int v) const { return has_experts() ? Combine<1>(v) : Load(a_.x, v); }

  // The weighted sum over a token's experts, with `kBatch` loads in flight. An expert row that does
  // not exist makes the token NaN.
  template <int kBatch>
  JX_DEVICE Vector Combine(int v) const {
    const Experts& experts = a_.experts;
    Floats<T> total{};
    JX_NO_UNROLL
    for (int first = 0; first < experts.per_token; first += kBatch) {
      Vector parts[kBatch] = {};
      uint32_t gates[kBatch] = {};  // As they were loaded, so that nothing waits for them yet.
      bool missing = false;
      JX_UNROLL
      for (int k = 0; k < kBatch; k++) {
        const size_t at = size_t(index_) * experts.per_token + first + k;
        const int32_t row = first + k < experts.per_token ? experts.rows[at] : -1;
        const bool exists = row >= 0 && row < experts.count;
        missing |= !exists && row != -1;
        if (!exists) continue;
        gates[k] = experts.gates.fp32 ? reinterpret_cast<const uint32_t*>(experts.gates.data)[at]
                                      : reinterpret_cast<const Bits*>(experts.gates.data)[at];
        parts[k] = Read<T>(a_.x + (size_t(row) * a_.hidden + v * N) * sizeof(Bits), v * N);
      }
      if (missing) return SentinelVector();
      JX_UNROLL
      for (int k = 0; k < kBatch; k++) {
        const float gate = experts.gates.fp32 ? BitCast<float>(gates[k]) : T::Widen(gates[k]);
        const Floats<T> values = Unpack<T>(parts[k]);
        JX_UNROLL
        for (int i = 0; i < N; i++) total[i] += gate * values[i];
      }
    }
    return Pack(experts.shared ? total + Unpack<T>(Load(experts.shared, v)) : total);
  }

  JX_DEVICE Vector Residual(int v) const { return a_.residual ? Load(a_.residual, v) : Vector{}; }

  JX_DEVICE Vector Biased(int v, const Vector& sum) const {
    return !Config::kStatic && a_.bias.data ? Pack(Unpack<T>(sum) + Widen(a_.bias, v)) : sum;
  }

  // The new residual.
  JX_DEVICE Vector Accumulate(int v, Vector sum, const Vector& residual) const {
    sum = Biased(v, sum);
    return a_.residual ? Plus<T>(sum, residual) : sum;
  }

  // Here and below, `h` is a `Vector` or its `Floats`.
  template <class H>
  JX_DEVICE float Total(const H& h) const {
    Floats<T> values = FloatsOf(h);
    float total = 0;
    JX_UNROLL
    for (int i = 0; i < N; i++) total += values[i];
    return total;
  }

  JX_DEVICE float Mean(float total) const { return total / a_.hidden; }

  // `mean` is 0 under RMS normalisation.
  template <class H>
  JX_DEVICE float Squares(int v, const H& h, float mean) const {
    Floats<T> values = Centre(h, mean);
    float total = 0;
    JX_UNROLL
    for (int i = 0; i < N; i++) {
      if (Has(v, i)) total = Block::MultiplyAdd(values[i], values[i], total);
    }
    return total;
  }

  JX_DEVICE float InverseDeviation(float squares) const {
    return Block::InverseSqrt(fmaf(squares, a_.inverse_hidden, a_.eps));
  }

  JX_DEVICE Loaded Weight(int v) const { return Fetch(a_.weight, v); }

  JX_DEVICE Floats<T> NormWeight(const Loaded& weight) const {
    return NormWeight(a_.weight, weight);
  }

  // The norm weight comes before the deviation. So this needs no reduction under RMS normalisation,
  // and its largest magnitude is the result's, unless a bias follows.
  template <class H>
  JX_DEVICE Floats<T> Weigh(const H& h, float mean, const Floats<T>& norm_weight) const {
    Floats<T> values = Centre(h, mean);
    JX_UNROLL
    for (int i = 0; i < N; i++) values[i] *= norm_weight[i];
    return values;
  }

  JX_DEVICE Vector Normalise(int v, Floats<T> weighed, float inverse_deviation) const {
    JX_UNROLL
    for (float& value : weighed.values) value *= inverse_deviation;
    return Pack(has_norm_bias() ? weighed + Widen(a_.norm_bias, v) : weighed);
  }

  // The rest is for `ExtendedConfig` launches, which hold the new residual as floats.

  JX_DEVICE Loaded PostWeight(int v) const {
    return a_.post_weight.data ? Fetch(a_.post_weight, v) : Loaded{};
  }

  JX_DEVICE Vector PostNormalise(const Vector& sum, const Loaded& weight, Moments moments) const {
    Floats<T> values = Weigh(sum, moments.mean, NormWeight(a_.post_weight, weight));
    JX_UNROLL
    for (float& value : values.values) value *= moments.inverse_deviation;
    return Pack(values);
  }

  JX_DEVICE Loaded OldResidual(int v) const {
    return a_.residual ? Fetch(LikeResidual(a_.residual), v) : Loaded{};
  }

  // Stores and returns the new residual.
  JX_DEVICE Floats<T> AddResidual(int v, const Vector& sum, const Loaded& residual) const {
    Floats<T> h = Unpack<T>(sum);
    if (a_.residual) h = h + Widen(LikeResidual(a_.residual), residual);
    const Vector rounded = Pack(h);
    Store(a_.sum, v, rounded);
    if (!a_.wide_sum) return Unpack<T>(rounded);
    float* to = reinterpret_cast<float*>(a_.wide_sum) + uint32_t(index_ * a_.hidden + v * N);
    if (Config::kAligned) {
      *reinterpret_cast<Loaded*>(to) = BitCast<Loaded>(h);
    } else {
      JX_UNROLL
      for (int i = 0; i < N; i++) {
        if (Has(v, i)) to[i] = h[i];
      }
    }
    return h;
  }

  JX_DEVICE Floats<T> NewResidual(int v) const {
    return Widen(LikeResidual(a_.wide_sum ? a_.wide_sum : a_.sum), v);
  }

 private:
  using Bits = typename T::Bits;

  static JX_DEVICE Floats<T> FloatsOf(const Vector& h) { return Unpack<T>(h); }
  static JX_DEVICE Floats<T> FloatsOf(const Floats<T>& h) { return h; }

  JX_DEVICE Parameter LikeResidual(const std::byte* data) const {
    return {data, a_.wide_sum != nullptr, uint32_t(a_.hidden)};
  }

  JX_DEVICE Floats<T> NormWeight(const Parameter& parameter, const Loaded& weight) const {
    Floats<T> norm_weight = Widen(parameter, weight);
    JX_UNROLL
    for (float& value : norm_weight.values) value += a_.weight_offset;
    return norm_weight;
  }

  JX_DEVICE bool Has(int v, int i) const { return Config::kAligned || v * N + i < length_; }

  // The vector of U at `address`, which is `column` elements into its row.
  template <class U>
  JX_DEVICE Vector Read(const std::byte* address, int column) const {
    if (Config::kAligned || a_.aligned) return *reinterpret_cast<const Vector*>(address);
    const auto* from = reinterpret_cast<const typename U::Bits*>(address);
    Vector vector{};
    JX_UNROLL
    for (int i = 0; i < U::kPerVector; i++) {
      if (column + i >= length_) break;
      vector.words[i / U::kPerWord] |= uint32_t(from[i]) << 16 * (i % U::kPerWord);
    }
    return vector;
  }

  JX_DEVICE Loaded Fetch(const Parameter& parameter, int v) const {
    const size_t at = uint32_t((Config::kStatic ? 0 : index_ * parameter.stride) + v * N);
    if (!parameter.fp32) return {Read<T>(parameter.data + at * sizeof(Bits), v * N)};
    Loaded loaded;
    JX_UNROLL
    for (int i = 0; i < N; i += 4) {
      loaded.halves[i / 4] = Read<Float32>(parameter.data + (at + i) * sizeof(float), v * N + i);
    }
    return loaded;
  }

  static JX_DEVICE Floats<T> Widen(const Parameter& parameter, const Loaded& loaded) {
    return parameter.fp32 ? BitCast<Floats<T>>(loaded) : Unpack<T>(loaded.halves[0]);
  }
  JX_DEVICE Floats<T> Widen(const Parameter& parameter, int v) const {
    return Widen(parameter, Fetch(parameter, v));
  }

  template <class H>
  JX_DEVICE Floats<T> Centre(const H& h, float mean) const {
    Floats<T> values = FloatsOf(h);
    if (layer_norm()) {
      JX_UNROLL
      for (int i = 0; i < N; i++) values[i] -= mean;
    }
    return values;
  }

  const Arguments& a_;
  const int index_, length_;
};

}  // namespace jx::all_reduce
