// `Row`'s arithmetic for a residual and an RMS norm, word by word along the row.
#pragma once

#include "core/all_reduce/row.h"
#include "cpu/block.h"

namespace jx::cpu {

template <NumberLike T>
class RmsNormRow {
 public:
  RmsNormRow(const all_reduce::Arguments& a, int index) : a_(a), row_(a, index) {}

  void Finish() const {
    if (a_.residual) {
      const uint32_t* residual = WordsOf(a_.residual);
      Map(a_.sum, [=](float h, int i, int j) { return h + Element(residual, i, j); });
    }
    const float inverse_deviation = row_.InverseDeviation(Squares()), offset = a_.weight_offset;
    auto normalise = [&](auto weight) {
      Map(a_.normed,
          [=](float h, int i, int j) { return h * (weight(i, j) + offset) * inverse_deviation; });
    };
    const size_t first = size_t(row_.index()) * a_.weight.stride;
    if (const auto* words = reinterpret_cast<const uint32_t*>(a_.weight.data); a_.weight.fp32) {
      normalise([=](int i, int j) { return BitCast<float>(words[first + i * T::kPerWord + j]); });
    } else {
      normalise([=](int i, int j) { return Element(words + first / T::kPerWord, i, j); });
    }
  }

 private:
  static float Element(const uint32_t* words, int i, int j) { return T::Widen(words[i] >> 16 * j); }

  const uint32_t* WordsOf(const std::byte* array) const {
    return reinterpret_cast<const uint32_t*>(row_.Address(array, 0));
  }

  // `value` gets element j of word i of the sum, with i and j.
  template <class Value>
  void Map(std::byte* array, Value value) const {
    const uint32_t* from = WordsOf(a_.sum);
    auto* to = reinterpret_cast<uint32_t*>(row_.Address(array, 0));
    const int words = a_.hidden / T::kPerWord;
#pragma GCC ivdep
    for (int i = 0; i < words; i++) {
      float word[T::kPerWord];
      for (int j = 0; j < T::kPerWord; j++) word[j] = value(Element(from, i, j), i, j);
      to[i] = T::Narrow(word);
    }
  }

  // Each vector's in float32, and those in float64, as `Generic` adds them.
  float Squares() const {
    constexpr int kBatch = 64;
    double total = 0;
    for (int first = 0; first < a_.vectors; first += kBatch) {
      const uint32_t* words = WordsOf(a_.sum) + 4 * first;
      const int count = Min(kBatch, a_.vectors - first);
      float each[kBatch];
      for (int v = 0; v < count; v++) {
        each[v] = 0;
#pragma GCC unroll 8
        for (int i = 0; i < T::kPerVector; i++) {
          const float h = Element(words, 4 * v + i / T::kPerWord, i % T::kPerWord);
          each[v] = Block::MultiplyAdd(h, h, each[v]);
        }
      }
      for (int v = 0; v < count; v++) total += each[v];
    }
    return total;
  }

  const all_reduce::Arguments& a_;
  const all_reduce::Row<T, Block, all_reduce::DynamicConfig<true>> row_;
};

}  // namespace jx::cpu
