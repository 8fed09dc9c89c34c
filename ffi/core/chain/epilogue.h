// From the float32 sums of a matmul's tile to its stage's result: the scale, the bias and the
// activation, and then a store, or under `Kind::kRow` a send.
#pragma once

#include "core/chain/all_reduce.h"

namespace jx::chain {

// A thread finishes two neighbouring columns, which make one word of the result.
struct alignas(8) Pair {
  float of[2];
  JX_HOST_DEVICE Pair operator+(const Pair& other) const {
    return {of[0] + other.of[0], of[1] + other.of[1]};
  }
};

struct PairChannels {
  Pair scale, bias;
};

// One channel's scale or bias as it was loaded, so that nothing waits for the load yet.
template <NumberLike T>
class LoadedChannel {
 public:
  // `absent` stands in for a vector that the matrix lacks, and past the matrix's edge.
  JX_DEVICE LoadedChannel(const Channels& channels, int column, int columns, float absent)
      : fp32_(channels.fp32), bits_(BitCast<uint32_t>(absent)) {
    const int at = channels.scalar ? 0 : column;
    if (!channels.data || column >= columns) {
      fp32_ = true;
    } else if (fp32_) {
      bits_ = reinterpret_cast<const uint32_t*>(channels.data)[at];
    } else {
      bits_ = reinterpret_cast<const uint16_t*>(channels.data)[at];
    }
  }

  JX_DEVICE float value() const { return fp32_ ? BitCast<float>(bits_) : T::Widen(bits_); }

 private:
  bool fp32_;
  uint32_t bits_;
};

inline constexpr float kNoScale = 1.0f, kNoBias = -0.0f;

// Every activation keeps a NaN, which is how a failure reaches the chain's results.
JX_DEVICE float Gelu(float x) { return 0.5f * x * erfcf(-0.70710678f * x); }

// The other three, with no branch.
template <BlockLike Block>
JX_DEVICE float Activate(Activation activation, float x) {
  // The tanh GELU is x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x^3)).
  const float slope = activation == Activation::kSilu ? -1 : -1.59576912f - 0.07135481f * x * x;
  const float smooth = Block::OverOnePlusExp(x, x * slope);
  return activation != Activation::kRelu ? smooth : x < 0 ? 0 : x;
}

// It copies what it needs of the plan, so that on a GPU all of that is loaded at once.
template <NumberLike T, BlockLike Block>
class PairEpilogue {
 public:
  JX_DEVICE PairEpilogue(Exchange<Block>& exchange, const Stage& stage, const Matrix& matrix,
                         int column, const PairChannels& first, const PairChannels& up)
      : exchange_(exchange),
        slots_(stage.slots),
        first_(first),
        up_(up),
        result_(matrix.result),
        word_(uint32_t(column) / 2),
        row_words_(uint32_t(matrix.columns) / 2),
        kind_(stage.kind),
        activation_(stage.activation),
        fp32_result_(matrix.fp32_result) {}

  JX_DEVICE bool in_matrix() const { return word_ < row_words_; }

  // Finishes those of N rows that are `wanted`. `ups` is read under `Kind::kGated` alone. After a
  // failure the sums may be stale, and give NaN.
  template <int N, class Wanted>
  JX_DEVICE void operator()(const int (&rows)[N], Pair (&sums)[N], const Pair (&ups)[N],
                            Wanted wanted) const {
    auto update = [&](auto function) {
      JX_UNROLL
      for (int i = 0; i < 2 * N; i++) sums[i / 2].of[i % 2] = function(sums[i / 2].of[i % 2], i);
    };
    auto affine = [](float x, const PairChannels& of, int i) {
      return x * of.scale.of[i % 2] + of.bias.of[i % 2];
    };
    update([&](float x, int i) { return exchange_.ok() ? affine(x, first_, i) : NaN(); });
    if (activation_ == Activation::kGelu) {
      update([](float x, int) { return Gelu(x); });
    } else if (activation_ != Activation::kNone) {
      update([&](float x, int) { return Activate<Block>(activation_, x); });
    }
    if (kind_ == Kind::kGated) {
      update([&](float x, int i) { return x * affine(ups[i / 2].of[i % 2], up_, i); });
    }

    uint32_t words[N];
    JX_UNROLL
    for (int i = 0; i < N; i++) words[i] = T::Narrow(sums[i].of);
    if (kind_ == Kind::kRow) return SendPartials(exchange_, slots_, rows, word_, words, wanted);
    JX_UNROLL
    for (int i = 0; i < N; i++) {
      const size_t at = size_t(rows[i]) * row_words_ + word_;
      if (wanted(i) && fp32_result_) reinterpret_cast<Pair*>(result_)[at] = sums[i];
      if (wanted(i) && !fp32_result_) reinterpret_cast<uint32_t*>(result_)[at] = words[i];
    }
  }

 private:
  Exchange<Block>& exchange_;
  const SumSlots slots_;
  const PairChannels first_, up_;
  std::byte* const result_;
  const uint32_t word_, row_words_;
  const Kind kind_;
  const Activation activation_;
  const bool fp32_result_;
};

}  // namespace jx::chain
