// The float32 input and sums of the CPU's matmuls.
#pragma once

#include <functional>
#include <memory>

#include "core/chain/plan.h"
#include "cpu/chain/matmul.h"

namespace jx::cpu {

// A thread's memory, which its calls share.
struct Scratch {
  std::vector<float> x;
  PanelRow sums[2][chain::kMaxRows];

  static Scratch& OfThread() {
    thread_local const auto scratch = std::make_unique_for_overwrite<Scratch>();
    return *scratch;
  }

  // Row i is the input's row `row_of(i)`. The rows start at cache lines.
  template <class T, class RowOf = std::identity>
  PaddedRows Widen(const std::byte* input, int rows, int k, RowOf row_of = {}) {
    const int stride = PaddedRows::StrideFor(k);
    x.assign(size_t(rows) * stride + 16, 0);
    float* data = x.data() + -reinterpret_cast<uintptr_t>(x.data()) % 64 / sizeof(float);
    for (size_t row = 0; row < size_t(rows); row++) {
      const size_t first = size_t(row_of(row)) * k;
      for (int i = 0; i < k; i++) data[row * stride + i] = LoadElement<T>(input, first + i);
    }
    return {data, rows, stride};
  }
};

}  // namespace jx::cpu
