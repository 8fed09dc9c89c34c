// The CPU's matmul of a few rows, in loops that the compiler vectorises.
#pragma once

#include "core/weight_view.h"

namespace jx::cpu {

inline constexpr int kPanelColumns = 512;

// sums[row][i] becomes the product of row `row` of `x`, which is [rows, K], and column `first + i`
// of the weights, for i < columns. The weights are first rounded to `dtype`, as a cast would.
// Each sum is taken in the order of K.
void MultiplyPanel(DType dtype, const float* x, int rows, const WeightView& weight, int first,
                   int columns, float (*sums)[kPanelColumns]);

}  // namespace jx::cpu
