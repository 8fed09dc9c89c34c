// The CPU's matmul of a few rows, in the widest vectors that the processor has.
#pragma once

#include "core/weight_view.h"

namespace jx::cpu {

inline constexpr int kPanelColumns = 2048;

// A row's sums. The padding spreads the rows over the cache's sets.
struct alignas(64) PanelRow {
  float of[kPanelColumns + 16];
};

// The input in float32. Each row is followed by zeros, up to `stride`.
struct PaddedRows {
  const float* data;
  int rows, stride;

  static int StrideFor(int k) { return RoundUp(k, 16); }
};

// `sums[row].of[i]` becomes the product of that row of `x` and column `first + i` of the weights,
// for i < columns. The weights are first rounded to `dtype`, as a cast would.
void MultiplyPanel(DType dtype, PaddedRows x, const WeightView& weight, int first, int columns,
                   PanelRow* sums);

}  // namespace jx::cpu
