// The TMA descriptors of a GEMM's operands. Making one only fills a struct on the host.
#pragma once

#include <cuda.h>

#include "core/weight_view.h"

namespace jx::gemm {

// Its axes are the contiguous inner one, the other inner one, N's outer, K's outer and the layers.
CUtensorMap WeightMap(const WeightView& view);

// A 16-bit `[rows, k]`, in boxes of `box_rows` x `box_k`.
CUtensorMap InputMap(const std::byte* data, int rows, int k, int box_rows, int box_k);

}  // namespace jx::gemm
